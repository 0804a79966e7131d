"""A model with plausible outputs, for finding the requests of a probe without a real model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from veridical.core.arrays import Image, Map
from veridical.core.model_types import (
    Backend,
    DepthOutput,
    ModelInfo,
    ModelOutput,
    OutputKind,
    Predict,
    Prediction,
    Request,
    SegmentationOutput,
    TextOutput,
    make_predict,
)
from veridical.models.base import Model, Runner


@dataclass(frozen=True, kw_only=True)
class StubModel(Model):
    """Returns valid outputs, since a probe makes no further request after an invalid one.

    Attributes:
        info: The model that it imitates.
        on_request: Called with each request that it receives, from any thread.
    """

    info: ModelInfo
    on_request: Callable[[Request], object] = lambda _: None

    def get_info(self) -> ModelInfo:
        return self.info

    def load(self, backend: Backend) -> Runner[Request, ModelOutput]:
        return _StubRunner(self)

    def make_predict(self) -> Predict[Any, Any]:
        """Return the stub as a probe sees it, with no cache or batching in between."""

        def run(requests: Sequence[Request]) -> list[Any]:
            outputs = [*map(self.compute_output, requests)]
            if self.info.kind == "vlm":
                return outputs
            stacks = (output.values for output in outputs if not isinstance(output, TextOutput))
            maps = [values for stack in stacks for values in stack.reshape(-1, *stack.shape[-2:])]
            if self.info.kind == "segmenter":
                return maps
            return [Prediction(values, self.info.output) for values in maps]

        return make_predict(self.info, run)

    def compute_output(self, request: Request) -> ModelOutput:
        """Report `request` to `on_request`, and return an output of the imitated kind."""
        self.on_request(request)
        if self.info.kind == "vlm":
            return TextOutput("1 metre")
        maps = [_make_map(frame.image, self.info.output) for frame in request.frames]
        values = maps[0] if len(maps) == 1 else np.stack(maps)
        return DepthOutput(values) if self.info.kind == "depth" else SegmentationOutput(values)


class _StubRunner(Runner[Request, ModelOutput]):
    def __init__(self, model: StubModel) -> None:
        self._model = model

    def forward(self, batch: Sequence[Request]) -> list[ModelOutput]:
        return [*map(self._model.compute_output, batch)]


def _make_map(image: Image, output: OutputKind) -> Map:
    """Return a ground plane with a trace of the image's texture, or four labels, (H, W)."""
    gray = cv2.cvtColor(np.ascontiguousarray(image), cv2.COLOR_RGB2GRAY)
    if output == "segments":
        return (gray // 64).astype(np.float32)
    ramp = np.linspace(0.2, 0.8, len(gray), dtype=np.float32)[:, None]
    disparity: Map = ramp + gray / np.float32(1e4)
    return disparity if output == "disparity" else np.reciprocal(disparity)
