"""The adapter for a Python function."""

import inspect
import sys
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, overload

from veridical.core.arrays import Image
from veridical.core.errors import InputError
from veridical.core.hashing import hash_file, hash_json
from veridical.core.model_types import (
    Backend,
    DepthOutput,
    ModelInfo,
    OutputKind,
    Request,
    TextOutput,
)
from veridical.models.adapters.weights_files import hash_referenced_weights
from veridical.models.base import Model, Runner
from veridical.models.standalone.worker import call_function, inspect_parameters


@dataclass(frozen=True, kw_only=True)
class CodeModel(Model):
    """A model defined by user code, whose dependencies may change undetected between runs.

    Attributes:
        code: A hash of the visible part of that code.
    """

    code: str = ""

    @property
    def requires_verification(self) -> bool:
        return True

    def needs_worker(self) -> bool:
        if self.options.python:
            raise InputError(f"to run {self.name} in another environment, name it as file.py:name")
        return False

    def with_source_file(self, file: Path, name: str) -> Self:
        """Return a copy whose `code` covers all of `file`, and the weights files that it names."""
        weights = hash_referenced_weights(getattr(self, "function", None), file)
        return replace(self, code=hash_json([name, hash_file(file), *weights]))

    def make_info(self, identity: Mapping[str, Any]) -> ModelInfo:
        """Build the `ModelInfo`, with `identity` added to the model's name and code."""
        return make_code_info(self, {"code": self.code, **identity}, {})


def make_code_info(
    model: Model, identity: Mapping[str, Any], parameters: Mapping[str, bool]
) -> ModelInfo:
    """Build the `ModelInfo` of user code. `parameters` is the result of `inspect_parameters`."""
    return ModelInfo(
        model.get_declared_output(),
        {"name": model.name, **identity},  # Closures can share their source and revision.
        model.options.revision,
        model.options.licence,
        inputs=frozenset(parameters),
        requires_camera=parameters.get("camera", False),
        marks="regions" if "regions" in parameters else "drawn",
    )


@dataclass(frozen=True, kw_only=True)
class FunctionModel(CodeModel):
    """A function from an image to a map or a response. It remains callable."""

    function: Callable[..., Any]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)

    def get_info(self) -> ModelInfo:
        identity: dict[str, Any] = {"code": self.code}
        # For file.py:name, `code` already covers the weights files.
        if ":" not in self.source and (weights := hash_referenced_weights(self.function)):
            identity["weights"] = weights
        return make_code_info(self, identity, self._check_parameters())

    def load(self, backend: Backend) -> "FunctionRunner":
        return FunctionRunner(self.function, [*self._check_parameters()])

    def _check_parameters(self) -> dict[str, bool]:
        is_vlm = self.get_declared_output() == "text"
        parameters = inspect_parameters(self.function, is_vlm)
        try:
            inspect.signature(self.function).bind(*range(2 if is_vlm else 1), **parameters)
        except TypeError as error:
            required = "an image and a prompt" if is_vlm else "an image"
            optional = "regions" if is_vlm else "camera and seed"
            raise InputError(
                f"{self.name} must take {required}, and may take {optional}: {error}"
            ) from None
        return parameters


class CallRunner(Runner[Request, DepthOutput | TextOutput]):
    """Runs one request at a time, in the calling convention of `worker.call_function`."""

    def forward(self, batch: Sequence[Request]) -> list[DepthOutput | TextOutput]:
        (request,) = batch
        arguments = {name: value for name, value in vars(request).items() if name != "frames"}
        fields = self.call_model(request.frame.image, arguments | {"camera": request.frame.camera})
        return [TextOutput(**fields) if "text" in fields else DepthOutput(**fields)]

    @abstractmethod
    def call_model(self, image: Image, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the fields of the output for `image` and the request's other `arguments`."""


class FunctionRunner(CallRunner):
    """Calls `function` with the keywords in `parameter_names`, from one thread at a time."""

    def __init__(self, function: Callable[..., Any], parameter_names: Sequence[str]) -> None:
        self._function, self._parameter_names = function, parameter_names

    def call_model(self, image: Image, arguments: dict[str, Any]) -> dict[str, Any]:
        # The function may write into its input.
        return call_function(self._function, self._parameter_names, image.copy(), arguments)


def wrap_callable(target: object) -> Model:
    """Wrap a function or a `torch.nn.Module` in its adapter. Return an adapter unchanged."""
    if isinstance(target, Model):
        return target
    if isinstance(target, type) or not callable(target):
        raise InputError(f"{target!r:.80} is not a model: pass a function or a module's instance")
    name = getattr(target, "__name__", type(target).__name__).strip("<>")
    torch = sys.modules.get("torch")  # If `target` is a module, torch is already imported.
    if torch and isinstance(target, torch.nn.Module):
        from veridical.models.adapters.torch_module import ModuleModel

        return ModuleModel(name=name, module=target, code=_hash_source(type(target)))
    return FunctionModel(name=name, function=target, code=_hash_source(target))


@overload
def depth_model(*, output: OutputKind, **options: Any) -> Callable[[Callable[..., Any]], Any]: ...
@overload
def depth_model(target: Callable[..., Any], /, *, output: OutputKind, **options: Any) -> Any: ...
def depth_model(
    target: Callable[..., Any] | None = None, /, *, output: OutputKind | None = None, **options: Any
) -> Any:
    """Make a function or a `torch.nn.Module` a model that can be audited.

    A function takes a uint8 RGB image, (H, W, 3), and returns a float map of any size, (h, w). It
    may also take `seed` and `camera`: a `Camera`, or None if the data has none. If `camera` has a
    default, a metric model is scored both with and without it. To add named maps, return a dict
    such as `{"depth": map, "confidence": map}`. To add the estimated focal length in pixels of the
    image, return `(map, focal)`. The function is called from one thread at a time, unless a call
    that timed out is still running after a second timeout period (at most 300 s).

    A module takes a float batch, (N, 3, h, w), and returns (N, h, w) or (N, 1, h, w).

    Args:
        target: The function or module. Omit it to use this as a decorator.
        output: "disparity" or "depth" (both up to scale and shift), "scaled-depth" or "metres".
        **options: Other model options: `revision` and `licence`; for a module also `size`,
            `multiple_of` and `normalise`.

    Example:
        >>> @depth_model(output="disparity")
        ... def bright_is_near(image):
        ...     return image.mean(axis=2)
        >>> bright_is_near.get_info().output
        'disparity'
    """
    if output is None:
        raise InputError('depth_model requires the output kind: depth_model(output="disparity")')

    def decorate(target: Callable[..., Any]) -> Model:
        return wrap_callable(target).with_options({"output": output, **options})

    return decorate if target is None else decorate(target)


def vision_language_model(target: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a function a vision-language model that can be audited.

    It takes a uint8 RGB image, (H, W, 3), with the markers drawn on it, and a prompt. It returns
    the response as text, or `(text, state)` with a vector for the hidden-state analysis. If it also
    takes `regions`, nothing is drawn, and it receives each region as (left, top, right, bottom).

    Args:
        target: The function. Omit it to pass options to the decorator.
        **options: `revision` and `licence`.

    Example:
        >>> @vision_language_model
        ... def guess_distance(image, prompt):
        ...     return "About two metres."
        >>> guess_distance.get_info().output
        'text'
    """
    decorate = depth_model(output="text", **options)
    return decorate if target is None else decorate(target)


def _hash_source(target: Callable[..., Any]) -> str:
    try:
        return hash_json(inspect.getsource(target))
    except (OSError, TypeError):  # Defined interactively, or not a plain function.
        return ""
