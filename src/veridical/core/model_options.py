"""The options of each adapter. Set as `model.OPTION`, or for one model as `model.LABEL.OPTION`."""

import json
import operator
from enum import Enum, auto
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from veridical.core.model_types import OutputKind, Preprocessing
from veridical.core.options import COMMA_SEPARATED, ImageSize, Options

Pooling = Literal["mean", "last"]
Normalization = Literal["none", "imagenet", "half", "bytes"]
ChannelValues = Annotated[tuple[float, float, float], COMMA_SEPARATED]


class OptionRole(Enum):
    """How an option relates to outputs, declared as `Annotated[int, OptionRole.INERT]`.

    An option without a role defines the model, and enters the cache key.

    Attributes:
        WRAPPER: Defines the model, but is applied above the cache.
        DECLARATION: States a fact about the model, which `ModelInfo` records.
        EXECUTION: Selects how the same model runs. It can change rounding, so it enters the key.
        INERT: Never changes an output.
    """

    WRAPPER = auto()
    DECLARATION = auto()
    EXECUTION = auto()
    INERT = auto()


class ModelOptions(Options):
    """The options of every model."""

    output: Annotated[OutputKind | None, OptionRole.DECLARATION] = None
    """What the values mean: disparity, depth, scaled-depth, metres, segments or text."""
    revision: Annotated[str | None, OptionRole.DECLARATION] = None
    """A hub model's branch or commit. For your own code, a version that you change with it."""
    licence: Annotated[str | None, OptionRole.INERT] = None
    """The licence to show in the report."""
    python: Annotated[str | None, OptionRole.EXECUTION] = None
    """Run the model in another environment: its directory, or its python executable."""
    guard: Annotated[bool, OptionRole.WRAPPER] = False
    """Inpaint physically implausible edges in each image before the model receives it."""
    flip: Annotated[bool, OptionRole.WRAPPER] = Field(False, exclude_if=operator.not_)
    """Average each prediction with that of the horizontally flipped image. Doubles the passes."""
    timeout_seconds: Annotated[float | None, OptionRole.INERT] = Field(None, gt=0)
    """The time limit of one pass. By default 50 times the slowest pass, and at least 300."""

    @field_validator("output", mode="before")
    @classmethod
    def _accept_meters(cls, output: object) -> object:
        return "metres" if output == "meters" else output

    @classmethod
    def list_names(cls, *roles: OptionRole) -> set[str]:
        """Return the names of the options that have one of `roles`."""
        fields = cls.model_fields.items()
        return {name for name, field in fields if any(role in field.metadata for role in roles)}

    def dump_for_cache_key(self) -> dict[str, Any]:
        """Return the options that can change a forward pass, as JSON values."""
        # The key has `ModelInfo.revision` instead, in which a branch is resolved to a commit.
        excluded = {"revision", *self.list_names(OptionRole.WRAPPER, OptionRole.INERT)}
        return self.model_dump(mode="json", exclude=excluded)


def list_option_names(*roles: OptionRole) -> set[str]:
    """Return the names of the options with one of `roles`, in any subclass of `ModelOptions`."""
    names, pending = set[str](), [ModelOptions]
    while pending:
        names |= (options_type := pending.pop()).list_names(*roles)
        pending += options_type.__subclasses__()
    return names


class NetworkOptions(ModelOptions):
    """The options of every torch network."""

    batch_size: Annotated[int | None, OptionRole.EXECUTION] = Field(None, ge=1, le=1024)
    """Images in one pass on a GPU. By default, as many as fit in 2.4 megapixels, up to 16."""
    compile: bool = Field(False, exclude_if=operator.not_)
    """Apply torch.compile, which takes a minute or more for each input size."""


class WeightsOptions(ModelOptions):
    """The options of every transformers checkpoint."""

    allow_pickle: Annotated[bool, OptionRole.EXECUTION] = False
    """If there are no safetensors, load pytorch_model.bin with torch's restricted unpickler."""


class CheckpointOptions(NetworkOptions, WeightsOptions):
    """The options of a transformers depth model."""

    preprocessing: Preprocessing | None = None
    """authors (the default for ZoeDepth and Depth Anything), transformers, or paper (letterbox)."""

    @field_validator("preprocessing", mode="before")
    @classmethod
    def _accept_own_as_transformers(cls, preprocessing: object) -> object:
        return "transformers" if preprocessing == "own" else preprocessing


class TextOptions(ModelOptions):
    """The options of a vision-language model whose generation Veridical controls."""

    max_tokens: int = Field(256, ge=1)
    """The maximum length of a response. A truncated response counts as unparsed."""
    marks: Literal["drawn", "arrow"] | None = None
    """How a location is marked: by drawn boxes and rings or, as for DepthLM, by an arrow."""


class ChatOptions(TextOptions, WeightsOptions):
    """The options of a transformers image-text model."""

    tiling: bool | None = None
    """Whether SmolVLM or InternVL also splits the image into tiles. By default, as saved."""
    pooling: Pooling = "mean"
    """The hidden state is the last layer's mean over the prompt, or its value at the last token."""


class ServerOptions(TextOptions):
    """The options of a model behind an OpenAI-compatible server."""

    concurrency: Annotated[int, OptionRole.INERT] = Field(8, ge=1, le=256)
    """The maximum number of concurrent requests."""
    retries: Annotated[int, OptionRole.INERT] = Field(8, ge=0, le=50)
    """The maximum number of retries after a 429, a 5xx or a lost connection."""
    backoff_seconds: Annotated[float, OptionRole.INERT] = Field(0.5, ge=0)
    """The initial delay of the exponential backoff, unless the server sends Retry-After."""
    timeout_seconds: Annotated[float, OptionRole.INERT] = Field(120, gt=0)
    """The time limit of one response."""
    extra: dict[str, Any] = Field(default_factory=dict)
    """Additional fields for each request's body, as JSON. A null removes a default field."""

    @field_validator("extra", mode="before")
    @classmethod
    def _parse_json(cls, fields: object) -> object:
        return json.loads(fields) if isinstance(fields, str) else fields


class SegmenterOptions(CheckpointOptions):
    """The options of Segment Anything."""

    points_per_side: int = Field(32, ge=1, le=128)
    """Segment Anything is prompted at each point of a square grid with this many to a side."""


class InputOptions(ModelOptions):
    """The preprocessing of a network that has no processor."""

    size: ImageSize | None = None
    """The input size, as 384 or WIDTHxHEIGHT. By default the file's, or else the image's."""
    multiple_of: int = Field(1, ge=1)
    """Round the input's sides to a multiple of this."""
    normalise: Normalization = "none"
    """RGB as none (0 to 1), half (-1 to 1), imagenet, or bytes (0 to 255)."""
    mean: ChannelValues | None = None
    """Instead of normalise: subtract these three numbers from RGB in [0, 1]."""
    std: ChannelValues | None = None
    """Then divide by these three."""
    channels: Literal["rgb", "bgr"] = "rgb"
    """The channel order of the input."""
    upsampling: Literal["bilinear", "bicubic"] = "bilinear"
    """The interpolation that resizes the output to the image's size."""


class ModuleOptions(NetworkOptions, InputOptions):
    """The options of a `torch.nn.Module`."""


class ExportOptions(InputOptions):
    """The options of an ONNX or OpenVINO file."""

    layout: Literal["nchw", "nhwc"] | None = None
    """The input's axis order. By default, as the file declares it."""
    output_name: str | None = None
    """The output that holds the map, if the file has several."""


class SavedOptions(ModelOptions):
    """The options of precomputed predictions."""

    unit: float | None = Field(None, gt=0)
    """The depth scale of saved files in metres, such as 0.001. Required for integer metres."""


class ResearchOptions(ModelOptions):
    """The options of the models that run in their authors' libraries. Each takes a subset."""

    steps: int | None = Field(None, ge=1)
    """Marigold's or DepthFM's number of steps."""
    ensemble: int | None = Field(None, ge=1)
    """The number of seeded samples that Marigold or DepthFM combines."""
    resolution: int | None = Field(None, ge=0)
    """The long side at which Marigold (0: the image's) or Depth Anything 3 runs."""
    tokens: int | None = Field(None, ge=1)
    """MoGe-2's number of tokens."""
    weights: str | None = None
    """A research model's weights, if not the hub's: a directory, or DepthFM's .ckpt file."""
    code: Annotated[str | None, OptionRole.EXECUTION] = None
    """A clone of the repository of MiDaS or DepthFM."""
    allow_remote_code: Annotated[bool, OptionRole.EXECUTION] = False
    """Run the code that comes with MiDaS or MiniCPM-V, or allow a checkpoint to be unpickled."""


class ResearchVlmOptions(ResearchOptions):
    """The options of a vision-language model that runs in its authors' library."""

    max_tokens: int | None = Field(None, ge=1)
    """The maximum length of a response, by default 256. A truncated one counts as unparsed."""
    pooling: Pooling | None = None
    """The hidden state is the last layer's mean over the prompt, or its value at the last token."""
