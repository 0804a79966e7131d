"""The requests that each kind of model takes, and the outputs that it returns.

| Kind        | Request               | Adapter's output     | What a probe receives |
|-------------|-----------------------|----------------------|-----------------------|
| `depth`     | `DepthRequest`        | `DepthOutput`        | `Prediction`          |
| `vlm`       | `VlmRequest`          | `TextOutput`         | `TextOutput`          |
| `segmenter` | `SegmentationRequest` | `SegmentationOutput` | A label map           |
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from veridical.core.arrays import Box, Image, Map, Values, normalize_min_max
from veridical.core.camera import Camera
from veridical.core.errors import ModelFailure

ModelKind = Literal["depth", "vlm", "segmenter"]

OutputKind = Literal["disparity", "depth", "scaled-depth", "metres", "segments", "text"]
"""Inverse depth or depth up to scale and shift; depth up to scale; metres; labels; or text."""

MarkerStyle = Literal["drawn", "regions", "arrow"]
"""How a VLM is shown a location: drawn boxes or rings, box coordinates, or DepthLM's arrow."""

Preprocessing = Literal["authors", "transformers", "paper"]
"""The authors' evaluation code; the checkpoint's processor; or Geometric Collapse's letterbox."""

Precision = Literal["auto", "fp32", "bf16", "fp16", "int8"]

DEFAULT_DEPTH_RANGE = 4
"""The ratio of farthest to nearest depth that is assumed when a model's shift is unknown."""


@dataclass(frozen=True, eq=False)
class Frame:
    """One image of a request.

    Attributes:
        image: RGB, uint8 (H, W, 3).
        camera: The intrinsics, if known.
        name: The unit's name, only if `image` is that unit's unmodified image.
    """

    image: Image
    camera: Camera | None = None
    name: str | None = None


@dataclass(frozen=True, eq=False)
class Request:
    """The input of one forward pass.

    Every field enters the cache key, unless its metadata sets `affects_output` to False.

    Attributes:
        frames: In temporal order. Several require a model with `ModelInfo.multi_frame`.
        seed: The seed of a stochastic model. None selects the run's seed.
    """

    frames: tuple[Frame, ...]
    seed: int | None = field(default=None, kw_only=True)

    @classmethod
    def from_image(
        cls, image: Image, camera: Camera | None = None, *, name: str | None = None, **fields: Any
    ) -> Self:
        """Build a single-frame request. `fields` are the other fields of the subclass."""
        return cls((Frame(image, camera, name),), **fields)

    @property
    def frame(self) -> Frame:
        """The only frame of a single-frame request."""
        (frame,) = self.frames
        return frame


@dataclass(frozen=True, eq=False)
class DepthRequest(Request):
    """A request to a depth model.

    Attributes:
        allow_constant: A constant output is not a failure, as on a crop of one flat wall.
    """

    allow_constant: bool = field(default=False, metadata={"affects_output": False})


@dataclass(frozen=True, eq=False)
class VlmRequest(Request):
    """A request to a vision-language model.

    Attributes:
        prompt: The question.
        regions: The boxes that `prompt` calls Region[0], Region[1] and so on, if not drawn.
    """

    prompt: str = ""
    regions: tuple[Box, ...] = ()


@dataclass(frozen=True, eq=False)
class SegmentationRequest(Request):
    """A request for the automatic masks of an image."""


class DepthOutput(NamedTuple):
    """The output of a depth model's adapter.

    Attributes:
        values: The depth map, of any size, (h, w). For a request of T frames, (T, h, w).
        focal_pixels: The focal length that the model assumed, in pixels of the request's image.
        maps: Further maps by name, such as "confidence", each (h, w) or (T, h, w) of any size.
    """

    values: Any
    focal_pixels: float | None = None
    maps: Mapping[str, Any] = MappingProxyType({})


class SegmentationOutput(NamedTuple):
    """The output of a segmenter's adapter.

    Attributes:
        values: Labels with 0 for no segment, of any size, (h, w). For T frames, (T, h, w).
    """

    values: Any


class TextOutput(NamedTuple):
    """The response of a vision-language model.

    Attributes:
        truncated: Generation stopped at the token limit.
        hidden_state: The last layer's state pooled over the prompt, if exposed, (width,).
    """

    text: str
    truncated: bool = False
    hidden_state: Values | None = None


ModelOutput = DepthOutput | TextOutput | SegmentationOutput


@dataclass(frozen=True, eq=False)
class Prediction:
    """A validated depth prediction for one frame.

    Attributes:
        values: Finite values at the frame's size, (H, W).
        output: What `values` mean.
        focal_pixels: The focal length that the model estimated, if it estimates one.
        maps: Any further maps that the model returned, by name, each (H, W).
    """

    values: Map
    output: OutputKind
    focal_pixels: float | None = None
    maps: Mapping[str, Map] = field(default_factory=dict)

    @cached_property
    def normalized(self) -> Map:
        """`values` scaled to [0, 1]. Cached, since many predictions are compared with one."""
        return normalize_min_max(self.values)

    def to_relative_depth(self, depth_range: float = DEFAULT_DEPTH_RANGE) -> Map:
        """Return positive depth up to scale, (H, W).

        If the shift is unknown, the farthest depth is set to `depth_range` times the nearest.
        """
        if self.output in ("metres", "scaled-depth"):
            if not (farthest := self.values.max()) > 0:
                raise ModelFailure("returned no positive depth")
            return self.values.clip(min=1e-4 * farthest)
        stretched = 1 + np.float32(depth_range - 1) * normalize_min_max(self.values)
        return np.reciprocal(stretched) if self.output == "disparity" else stretched


@dataclass(frozen=True)
class ModelInfo:
    """What is known about a model without loading its weights.

    Attributes:
        output: What its output means.
        identity: JSON values that determine its outputs, for the cache key.
        revision: Its version. Outputs are cached across runs only if this is known.
        licence: Its licence, if declared.
        inputs: The optional inputs that it reads, of "camera", "name" and "seed".
        scales_with_focal: Its depth is proportional to the focal length that it assumed, so the
            true one can be applied afterwards without another forward pass.
        requires_camera: It cannot run without intrinsics.
        cacheable: Its outputs cost more to recompute than to cache.
        marks: How a VLM is shown a location.
        multi_frame: Its runner accepts a request with several frames.
    """

    output: OutputKind
    identity: Mapping[str, Any]
    revision: str | None = None
    licence: str | None = None
    inputs: frozenset[str] = frozenset()
    scales_with_focal: bool = False
    requires_camera: bool = False
    cacheable: bool = True
    marks: MarkerStyle = "drawn"
    multi_frame: bool = False

    @property
    def kind(self) -> ModelKind:
        """The kind of model."""
        kinds: dict[OutputKind, ModelKind] = {"text": "vlm", "segments": "segmenter"}
        return kinds.get(self.output, "depth")

    @property
    def uses_camera(self) -> bool:
        """Whether intrinsics change its output."""
        return self.scales_with_focal or "camera" in self.inputs


@dataclass(frozen=True)
class Backend:
    """One way to run a model. The default stands for user code that selects its own device.

    Attributes:
        library: The runtime, such as "torch", "openvino" or "python".
        device: A torch device, such as "cpu" or "cuda:0". "cuda" is every GPU like the first.
        precision: "fp32", "bf16", "fp16" or "int8". An exported file can have others, or the form
            "int8+fp32": the precision of its weights, and that of its floating-point operations.
        hardware: The name of the CPU or GPU.
        version: The version of `library`.
    """

    library: str = "python"
    device: str | None = None
    precision: str | None = None
    hardware: str | None = None
    version: str | None = None

    @property
    def computed_precision(self) -> str:
        """The precision to request from `library`."""
        return str(self.precision).rpartition("+")[2]


@dataclass(frozen=True)
class Predict[RequestT: Request, ResultT]:
    """A model as a probe sees it: a function from requests to results, plus its `model_info`."""

    model_info: ModelInfo
    run: Callable[[Sequence[RequestT]], list[ResultT]]

    def __call__(self, *requests: RequestT) -> list[ResultT]:
        """Return one result for each request, or raise `ModelFailure`.

        The requests of one call can share a batch, and a repeated request costs no forward pass.
        A depth model or segmenter returns one result for each frame of a multi-frame request.
        """
        return self.run(requests)


@dataclass(frozen=True)
class PredictDepth(Predict[DepthRequest, Prediction]):
    """The interface of a depth model. With `model.guard`, `unguarded` bypasses the guard."""

    unguarded: "PredictDepth | None" = None

    def predict_frames(self, frames: Sequence[Frame], seed: int | None = None) -> list[Prediction]:
        """Run `frames` through the model in one pass, and return a prediction for each.

        Raises:
            InputError: There are several frames, and `model_info.multi_frame` is false.
        """
        return self(DepthRequest(tuple(frames), seed=seed))


class PredictText(Predict[VlmRequest, TextOutput]):
    """The interface of a vision-language model."""


class PredictSegments(Predict[SegmentationRequest, Map]):
    """The interface of a segmenter. A result is a label map, (H, W), with 0 for no segment."""


def make_predict(model_info: ModelInfo, run: Callable[[Any], list[Any]]) -> Predict[Any, Any]:
    """Wrap `run` in the interface for the model's kind."""
    interfaces: dict[ModelKind, type[Predict[Any, Any]]] = {
        "depth": PredictDepth,
        "vlm": PredictText,
        "segmenter": PredictSegments,
    }
    return interfaces[model_info.kind](model_info, run)
