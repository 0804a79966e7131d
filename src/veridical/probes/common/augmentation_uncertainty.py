"""Estimates a depth model's uncertainty from its disagreement under test-time augmentation."""

from dataclasses import dataclass

import numpy as np

from veridical.core.arrays import Map
from veridical.core.model_types import DepthRequest, PredictDepth, Prediction
from veridical.data.sample import Sample
from veridical.metrics.uncertainty import compute_disagreement, compute_uncertainty
from veridical.stimuli.view_transforms import ViewTransform

AUGMENTATIONS = {
    "flips": [ViewTransform(mirrored=True)],
    "scales": [ViewTransform(0.8, reflected_border=True), ViewTransform(resolution_fraction=0.25)],
    "crops": [ViewTransform(1.75, (x, y), mirrored=x == y) for x in (0, 1) for y in (0, 1)],
}
COMBINED = "combined"
UNCERTAINTY_FULL_SCALE = 0.15
"""The uncertainty at the top of the colour scale."""


@dataclass(frozen=True, eq=False)
class UncertaintyResult:
    """A prediction and its uncertainty maps.

    Attributes:
        maps: One map, (H, W), for each kind of augmentation, and `COMBINED` for all but "seeds".
    """

    prediction: Prediction
    maps: dict[str, Map]


def estimate_uncertainty(
    sample: Sample, predict: PredictDepth, *, seeds: int = 1
) -> UncertaintyResult:
    """Predict `sample` under each augmentation, and with `seeds` seeds if the model takes one."""
    image, camera, variants = sample.image, sample.camera, []
    for kind, transforms in AUGMENTATIONS.items():
        for transform in transforms:
            request = DepthRequest.from_image(
                transform.transform_image(image),
                transform.transform_camera(camera, sample.size) if camera else None,
                allow_constant=transform.zoom > 1,
            )
            variants.append((kind, transform, request))
    for offset in range(1, seeds if "seed" in predict.model_info.inputs else 0):
        request = DepthRequest.from_image(image, camera, seed=sample.seed + offset)
        variants.append(("seeds", ViewTransform(), request))
    clean, *augmented = predict(
        DepthRequest.from_image(image, camera, name=sample.name),
        *(request for *_, request in variants),
    )

    differences: dict[str, list[Map]] = {COMBINED: []}
    reference = _to_comparison_space(clean)
    for (kind, transform, _), prediction in zip(variants, augmented, strict=True):
        difference = compute_disagreement(
            transform.restore_map(_to_comparison_space(prediction)), reference
        )
        differences.setdefault(kind, []).append(difference)
        if kind in AUGMENTATIONS:
            differences[COMBINED].append(difference)
    return UncertaintyResult(
        clean, {kind: compute_uncertainty(maps, sample.size) for kind, maps in differences.items()}
    )


def _to_comparison_space(prediction: Prediction) -> Map:
    """Return disparity unless the shift is unknown. In depth, far pixels would dominate."""
    if prediction.output in ("disparity", "depth"):
        return prediction.values
    depth = prediction.to_relative_depth()
    return np.reciprocal(np.maximum(depth, 0.1 * np.median(depth[::8, ::8])))
