"""Converts a whole prediction to depth by fitting it to trusted pixels."""

from collections.abc import Sequence

import numpy as np

from veridical.core.arrays import Map, Mask
from veridical.core.model_types import Prediction
from veridical.probes.accuracy.protocol import ProtocolOptions
from veridical.probes.accuracy.scoring import align_prediction, select_alignment

ROBUST_FIT = ProtocolOptions(scaling="scale", solver="weighted-l1", disparity_solver="weighted-l1")
LEAST_SQUARES_FIT = ProtocolOptions(scaling="scale")


def align_to_anchors(
    prediction: Prediction,
    anchors: Map,
    extent: Sequence[Map],
    options: ProtocolOptions = ROBUST_FIT,
) -> Map:
    """Align `prediction` in its own space, with a scale even if it is metric, (H, W).

    Args:
        prediction: The prediction.
        anchors: Ground-truth depth on the pixels to fit, and NaN elsewhere.
        extent: Depth maps. The result is clipped to half their minimum and twice their maximum.
        options: Selects the solver.
    """
    alignment = select_alignment(prediction.output, options, scale_free=True)
    fitted = align_prediction(prediction, anchors, options, alignment).fit(prediction.values)
    near, far = float(min(map(np.nanmin, extent))) / 2, float(max(map(np.nanmax, extent))) * 2
    if alignment == "disparity":
        return np.asarray(np.reciprocal(fitted.clip(1 / far, 1 / near)))
    return fitted.clip(near, far)


def get_anchor_alignment(prediction: Prediction) -> str:
    """Return the alignment that `align_to_anchors` applies to `prediction` by default."""
    return select_alignment(prediction.output, ROBUST_FIT, scale_free=True)


def get_affine_space(prediction: Prediction) -> str:
    """Return the space in which `fit_scale_and_shift` aligns `prediction`."""
    return "disparity" if prediction.output == "disparity" else "depth"


def fit_scale_and_shift(prediction: Prediction, ground_truth: Map, *, exclude: Mask) -> Map:
    """Return depth, (H, W), from a least-squares scale and shift that ignores `exclude`.

    A metric model is fitted too, so that its scale error is not attributed to any surface.
    """
    anchors = np.where(exclude, np.float32("nan"), ground_truth)
    if prediction.output != "disparity":
        prediction = Prediction(prediction.values, "depth")
    return align_to_anchors(prediction, anchors, [ground_truth], LEAST_SQUARES_FIT)
