"""The interface between the engine and an adapter."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from veridical.core.errors import InputError
from veridical.core.model_options import ModelOptions
from veridical.core.model_types import (
    Backend,
    DepthOutput,
    DepthRequest,
    ModelInfo,
    OutputKind,
    Precision,
    Request,
    SegmentationOutput,
    SegmentationRequest,
    TextOutput,
    VlmRequest,
)
from veridical.models.source import ModelSource


class UndeclaredOutputError(InputError):
    """A model declares no output kind, and `model.output` is not set."""


class Runner[RequestT: Request, OutputT](ABC):
    """A loaded model, which maps a `RequestT` to an `OutputT` in three steps.

    `preprocess` and `postprocess` run on many threads at once, so that `forward` only has to keep
    the device busy.

    Attributes:
        stream_count: The maximum number of concurrent `forward` calls.
        batch_size: The maximum number of inputs in one `forward` call.
        parameter_count: The number of weights, if known.
        preprocessing: A description of the preprocessing, as JSON values.
        process_id: The process that holds the model, if not this one.
        enforces_timeout: `forward` has its own timeout, so the engine applies none.
    """

    stream_count: int = 1
    batch_size: int = 1
    parameter_count: int | None = None
    preprocessing: Mapping[str, Any] | None = None
    process_id: int | None = None
    enforces_timeout: bool = False

    def preprocess(self, request: RequestT) -> Any:
        """Convert `request` to an input of `forward`."""
        return request

    def get_batch_key(self, prepared: Any) -> Hashable:
        """Return a value that is equal for inputs that can share a batch."""
        return None

    @abstractmethod
    def forward(self, batch: Sequence[Any]) -> Sequence[Any]:
        """Return one raw output for each input in `batch`."""

    def postprocess(self, raw: Any, request: RequestT) -> OutputT:
        """Convert a raw output of `forward` to the output for `request`."""
        return raw  # type: ignore[no-any-return]

    def abandon_call(self, thread: threading.Thread) -> None:  # noqa: B027 (optional)
        """Release or replace whatever the timed-out `forward` call on `thread` holds.

        Python cannot stop a thread, so that call may continue, and its result is discarded. The
        engine waits for it for one more timeout, and then resumes calling `forward` regardless.
        """

    def close(self) -> None:  # noqa: B027 (optional)
        """Release the model, and undo any change that loading made to the process."""


@dataclass(frozen=True, kw_only=True)
class Model(ABC):
    """An adapter: a model before it is loaded. Constructing one must be cheap.

    Subclass `DepthModel`, `VisionLanguageModel` or `Segmenter`, unless the kind depends on the
    model's options or files.

    Attributes:
        name: The model's label in a run.
        source: The MODEL argument that reopens it. Empty for a model created in Python.
        options: The values of `model.OPTION`.
    """

    name: str
    source: str = ""
    options: ModelOptions = field(default_factory=ModelOptions)

    @classmethod
    def from_source(cls, source: ModelSource) -> Self | None:
        """Return the model that `source` names, or None if this adapter does not handle it."""
        return None

    @abstractmethod
    def get_info(self) -> ModelInfo:
        """Describe the model. This may download the weights, but must not load them."""

    @abstractmethod
    def load(self, backend: Backend) -> Runner[Any, Any]:
        """Load the weights for one of `list_backends`."""

    def list_backends(self, device: str, precision: Precision) -> list[Backend]:
        """List the usable backends, fastest first. For "auto", the last is the reference."""
        return [Backend()]

    @property
    def supports_int8(self) -> bool:
        """Whether the model can run in int8."""
        return False

    @property
    def output_is_inferred(self) -> bool:
        """Whether the output kind comes from the architecture, so fine-tuning may falsify it."""
        return False

    @property
    def requires_verification(self) -> bool:
        """Whether outputs can change while the `identity` and `revision` of `get_info` do not."""
        return False

    def with_options(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with the options in `values` overridden."""
        return replace(self, options=self.options.with_overrides(values, prefix="model."))

    def resolve_defaults(self) -> Self:
        """Return the model with the options set whose defaults depend on its files."""
        return self

    def get_declared_output(self) -> OutputKind:
        """Return `model.output`, for a model whose files do not state its output kind."""
        if self.options.output is None:
            raise UndeclaredOutputError(
                f"{self.name} does not say what it predicts: set model.output to disparity, depth, "
                "scaled-depth or metres, or pass it to @veridical.depth_model"
            )
        return self.options.output

    def needs_worker(self) -> bool:
        """Return whether the model is to be wrapped to run in the environment `model.python`."""
        return bool(self.options.python)

    def get_worker_precision(self, precision: Precision) -> str:
        """Resolve `precision` for a worker process, where it is not checked against fp32."""
        default = "bf16" if self.get_info().kind == "vlm" else "fp32"
        return default if precision == "auto" else precision

    def get_worker_loader(self, backend: Backend) -> dict[str, Any]:
        """Return the `loader` of `standalone/worker.py` that loads the model, and its keywords."""
        return {
            "loader": "adapter",
            "source": self.source,
            "options": self.options.model_dump(mode="json", exclude_unset=True, exclude={"python"}),
            "device": backend.device,
            "precision": backend.computed_precision,
        }


class DepthModel(Model):
    """An adapter whose output kind is disparity, depth, scaled-depth or metres."""

    @abstractmethod
    def load(self, backend: Backend) -> Runner[DepthRequest, DepthOutput]:
        """Load the weights for one of `list_backends`."""


class VisionLanguageModel(Model):
    """An adapter whose output kind is text."""

    @abstractmethod
    def load(self, backend: Backend) -> Runner[VlmRequest, TextOutput]:
        """Load the weights for one of `list_backends`."""


class Segmenter(Model):
    """An adapter whose output kind is segments."""

    @abstractmethod
    def load(self, backend: Backend) -> Runner[SegmentationRequest, SegmentationOutput]:
        """Load the weights for one of `list_backends`."""
