"""Everything that the engine does differently for depth models, segmenters and VLMs."""

import re
from abc import ABC, abstractmethod
from typing import Any

import cv2
import numpy as np

from veridical.core.arrays import Map
from veridical.core.errors import InputError
from veridical.core.model_types import (
    DepthOutput,
    DepthRequest,
    Frame,
    ModelInfo,
    ModelKind,
    ModelOutput,
    Prediction,
    Request,
    SegmentationOutput,
    SegmentationRequest,
    TextOutput,
    VlmRequest,
)
from veridical.core.redaction import redact_secrets
from veridical.engine.validation import find_output_error, validate_map
from veridical.geometry.resampling import get_size, resize, resize_nearest

GRID_SIZE = 12

Signature = tuple[object, Any, float]
"""A JSON value to compare exactly, and an array and a focal length to compare approximately."""


class KindHandler[RequestT: Request, OutputT, ResultT](ABC):
    """Takes the output of one kind of model from its runner to the probe."""

    kind: ModelKind
    request_type: type[RequestT]
    output_type: type[OutputT]

    @abstractmethod
    def validate(self, output: object, request: RequestT) -> OutputT:
        """Convert what a runner returned to its cacheable form, or raise `InputError`."""

    @abstractmethod
    def find_error(self, output: OutputT, request: RequestT) -> str | None:
        """Return a `ModelFailure` message if `output` is well-formed but unusable."""

    @abstractmethod
    def convert(self, output: OutputT, request: RequestT, info: ModelInfo) -> list[ResultT]:
        """Return what the probe receives: one map for each frame, or one response."""

    @abstractmethod
    def compute_signature(self, output: OutputT) -> Signature:
        """Reduce `output` to a few numbers, with which a changed model can be detected."""


class _DepthHandler(KindHandler[DepthRequest, DepthOutput, Prediction]):
    kind, request_type, output_type = "depth", DepthRequest, DepthOutput

    def validate(self, output: object, request: DepthRequest) -> DepthOutput:
        values, focal_pixels, maps = _as_depth_output(output)
        frame_count = len(request.frames)
        return DepthOutput(
            validate_map(values, frame_count),
            float(focal_pixels) if focal_pixels else None,
            {name: validate_map(array, frame_count) for name, array in maps.items()},
        )

    def find_error(self, output: DepthOutput, request: DepthRequest) -> str | None:
        errors = (
            find_output_error(values, may_be_constant=request.allow_constant)
            for values in _split_frames(output.values)
        )
        return next(filter(None, errors), None)

    def convert(
        self, output: DepthOutput, request: DepthRequest, info: ModelInfo
    ) -> list[Prediction]:
        predictions = []
        for index, frame in enumerate(request.frames):
            values = _extract_frame(output.values, index, frame)
            if info.scales_with_focal and output.focal_pixels and (camera := frame.camera):
                values = values * ((camera.fx + camera.fy) / 2 / output.focal_pixels)
            maps = {
                name: _extract_frame(array, index, frame) for name, array in output.maps.items()
            }
            for array in (values, *maps.values()):
                array.flags.writeable = False  # Another thread may hold the same array.
            predictions.append(Prediction(values, info.output, output.focal_pixels, maps))
        return predictions

    def compute_signature(self, output: DepthOutput) -> Signature:
        return output.values.shape, _sample_grids(output.values), output.focal_pixels or 0


class _SegmentationHandler(KindHandler[SegmentationRequest, SegmentationOutput, Map]):
    kind, request_type, output_type = "segmenter", SegmentationRequest, SegmentationOutput

    def validate(self, output: object, request: SegmentationRequest) -> SegmentationOutput:
        values = _as_depth_output(output).values
        return SegmentationOutput(validate_map(values, len(request.frames)))

    def find_error(self, output: SegmentationOutput, request: SegmentationRequest) -> str | None:
        return find_output_error(output.values, may_be_constant=True)

    def convert(
        self, output: SegmentationOutput, request: SegmentationRequest, info: ModelInfo
    ) -> list[Map]:
        pairs = zip(_split_frames(output.values), request.frames, strict=True)
        label_maps = [resize_nearest(labels, get_size(frame.image)) for labels, frame in pairs]
        for labels in label_maps:
            labels.flags.writeable = False
        return label_maps

    def compute_signature(self, output: SegmentationOutput) -> Signature:
        return output.values.shape, _sample_grids(output.values), 0


class _TextHandler(KindHandler[VlmRequest, TextOutput, TextOutput]):
    kind, request_type, output_type = "vlm", VlmRequest, TextOutput

    def validate(self, output: object, request: VlmRequest) -> TextOutput:
        if not isinstance(output, TextOutput):
            raise InputError(
                f"model.output is text, but the model returned {type(output).__name__}"
            )
        # A lone surrogate could not be written to any file.
        return output._replace(text=redact_secrets(output.text.encode(errors="replace").decode()))

    def find_error(self, output: TextOutput, request: VlmRequest) -> str | None:
        if re.fullmatch(r"!{4,}", output.text):  # Token 0, from NaN logits.
            return "replied with nothing but '!', as when half precision overflows"
        return None

    def convert(self, output: TextOutput, request: VlmRequest, info: ModelInfo) -> list[TextOutput]:
        return [output]

    def compute_signature(self, output: TextOutput) -> Signature:
        state = np.ravel(() if output.hidden_state is None else output.hidden_state)
        return output.text, state[: GRID_SIZE**2], 0


_HANDLERS: list[KindHandler[Any, Any, Any]] = [
    _DepthHandler(),
    _SegmentationHandler(),
    _TextHandler(),
]


def get_handler(value: Request | ModelOutput) -> KindHandler[Any, Any, Any]:
    """Return the handler for the kind of a request or an output."""
    for handler in _HANDLERS:
        if isinstance(value, handler.request_type | handler.output_type):
            return handler
    raise TypeError(f"no kind of model takes or returns a {type(value).__name__}")


def _as_depth_output(output: object) -> DepthOutput:
    """Accept a map in any form: a file or function returns labels as it would return depth."""
    if isinstance(output, DepthOutput):
        return output
    return DepthOutput(output.values if isinstance(output, SegmentationOutput) else output)


def _split_frames(values: Map) -> list[Map]:
    return list(values) if values.ndim == 3 else [values]


def _extract_frame(values: Map, index: int, frame: Frame) -> Map:
    return resize(_split_frames(values)[index], get_size(frame.image))


def _sample_grids(values: Map) -> list[Any]:
    """Return a grid of block means and a grid of pixels, with the frames stacked vertically."""
    stacked = values.reshape(-1, values.shape[-1])
    return [
        cv2.resize(stacked, (GRID_SIZE, GRID_SIZE), interpolation=interpolation)
        for interpolation in (cv2.INTER_AREA, cv2.INTER_NEAREST_EXACT)
    ]
