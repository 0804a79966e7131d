"""Single-image inference and camera selection, shared by `predict` and `measure`."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from veridical.core.arrays import Mask
from veridical.core.camera import Camera
from veridical.core.errors import InputError
from veridical.core.hashing import Readable
from veridical.core.model_types import (
    DEFAULT_DEPTH_RANGE,
    DepthRequest,
    Precision,
    PredictDepth,
    Prediction,
)
from veridical.core.options import Settings
from veridical.core.progress import Progress
from veridical.data.io.exif import read_exif_camera
from veridical.data.sample import DEFAULT_FOV_DEGREES, Sample
from veridical.engine.executor import apply_guard
from veridical.engine.model_resolution import resolve_models
from veridical.engine.predictor import Predictor, ResolvedModel, open_predictor
from veridical.repairs.planar_correction import flatten_prediction
from veridical.workflows.inference.masks import resize_mask

MAX_INFERENCE_PIXELS = 2_500_000
"""Larger images are downsampled first, since no model runs at a higher resolution."""

FocalSource = Literal["given", "exif", "model", "assumed"]
FOCAL_SOURCES: dict[FocalSource, str] = {
    "given": "as specified",
    "exif": "from EXIF",
    "model": "estimated by the model",
    "assumed": f"assumed, for a {DEFAULT_FOV_DEGREES}° field of view",
}


@dataclass(frozen=True, eq=False)
class InferenceResult:
    """An image and its prediction.

    Attributes:
        sample: The model's input, including the camera if one was passed.
        camera: The intrinsics for back-projection, at the size of `sample`.
        focal_source: The source of the focal length of `camera`.
        mask: The mirror and glass pixels, if the user supplied a mask.
        corrected_mask: The pixels of `mask` that were replaced by a fitted plane.
    """

    sample: Sample
    prediction: Prediction
    camera: Camera
    focal_source: FocalSource
    mask: Mask | None = None
    corrected_mask: Mask | None = None

    @property
    def mask_warning(self) -> str | None:
        """A warning if the mask is empty or over 1% of it is uncorrected."""
        if self.mask is None or self.corrected_mask is None:
            return None
        if not self.mask.any():
            return "The mask is empty: mark mirrors and glass in white, on black"
        if (fraction := 1 - self.corrected_mask.sum() / self.mask.sum()) > 0.01:
            return f"{fraction:.0%} of the mask is uncorrected: it is too small or has no frame"
        return None

    def apply_mask(
        self, mask: Mask, mask_name: str, depth_range: float = DEFAULT_DEPTH_RANGE
    ) -> Self:
        """Return a copy in which each region of `mask` lies on the plane of its frame."""
        mask = resize_mask(mask, self.sample.size, mask_name)
        prediction, corrected_mask = flatten_prediction(
            self.prediction, mask, depth_range=depth_range
        )
        return replace(self, prediction=prediction, mask=mask, corrected_mask=corrected_mask)


@dataclass(frozen=True)
class InferenceSession:
    """A depth model that is open for inference."""

    model: ResolvedModel
    predictor: Predictor

    @property
    def predict(self) -> PredictDepth:
        """The predictor, wrapped in the guard if `model.guard` is set."""
        unguarded = PredictDepth(self.model.info, self.predictor.run)
        return apply_guard(self.model.adapter.options.guard, unguarded)

    def infer_depth(self, sample: Sample, file: Readable) -> InferenceResult:
        """Predict depth for `sample`, which was read from `file`.

        The focal length comes from, in order: `sample`, EXIF, the model, the default field of view.
        """
        sample, focal_source = self._attach_camera(sample.limit_area(MAX_INFERENCE_PIXELS), file)
        (prediction,) = self.predict(
            DepthRequest.from_image(sample.image, sample.camera, name=sample.name)
        )
        if sample.camera is None and (focal_pixels := prediction.focal_pixels):
            return InferenceResult(
                sample, prediction, Camera.from_focal(focal_pixels, sample.size), "model"
            )
        return InferenceResult(sample, prediction, sample.camera_or_default, focal_source)

    def _attach_camera(self, sample: Sample, file: Readable) -> tuple[Sample, FocalSource]:
        if sample.camera:
            return sample, "given"
        if camera := read_exif_camera(file, sample.size):
            return replace(sample, camera=camera), "exif"
        if self.model.info.requires_camera:
            sample = replace(sample, camera=sample.camera_or_default)
        return sample, "assumed"


@contextmanager
def open_session(
    model: object, settings: Settings, precision: Precision, device: str, progress: Progress
) -> Iterator[InferenceSession]:
    """Open a depth model for inference. Its weights are loaded on the first cache miss."""
    (resolved,) = resolve_models([model], settings, precision=precision, device=device)
    if resolved.info.output in ("segments", "text"):
        raise InputError(f"{resolved.adapter.name} outputs {resolved.info.output}, not depth")
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        open_predictor(resolved, Path(temp_directory), 0, progress.log) as predictor,
    ):
        yield InferenceSession(resolved, predictor)
