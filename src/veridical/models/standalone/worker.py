"""Serves one model from another Python environment, over standard input and output.

This file runs there as a script, and needs only NumPy and Python 3.9. A message is a line of JSON,
followed by the bytes of each array in it. The adapters share `call_function` with it, so that a
function behaves identically in both processes.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import inspect
import json
import os
import sys
import types
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import IO, Any

import numpy as np

Predict = Callable[[Any, dict[str, Any]], dict[str, Any]]
"""Maps an image and the request's other fields to the fields of the output."""

DEPTH_PARAMETERS, VLM_PARAMETERS = ("camera", "seed"), ("regions",)


def send_message(stream: IO[bytes], message: dict[str, Any]) -> None:
    """Write `message`, which holds JSON values and arrays."""
    arrays = []

    def encode_array(array: Any) -> Any:
        if isinstance(array, np.generic):
            return array.item()
        arrays.append(array)
        return {"__array__": [array.shape, array.dtype.str]}

    stream.write(json.dumps(message, default=encode_array).encode() + b"\n")
    stream.writelines(array.tobytes() for array in arrays)
    stream.flush()


def receive_message(stream: IO[bytes]) -> dict[str, Any]:
    """Read a message, or raise `EOFError` if the other process has closed `stream`."""

    def decode_array(node: dict[str, Any]) -> Any:
        if "__array__" not in node:
            return node
        array = np.empty(*node["__array__"])
        if len(content := stream.read(array.nbytes)) < array.nbytes:
            raise EOFError
        array.ravel()[:] = np.frombuffer(content, array.dtype)
        return array

    if not (line := stream.readline()).endswith(b"\n"):
        raise EOFError
    return dict(json.loads(line, object_hook=decode_array))


def import_code(location: str) -> types.ModuleType:
    """Import a .py file or a module name, with its sibling modules importable as for a script."""
    path = Path(location).expanduser()
    directory = str(path.resolve().parent if location.endswith(".py") else Path.cwd())
    if directory not in sys.path:
        sys.path.append(directory)
    if not location.endswith(".py"):
        return importlib.import_module(location)
    # Compile from source, because cached bytecode can miss an edit made within the same second.
    module = types.ModuleType(f"veridical_model_{abs(hash(path.resolve()))}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def inspect_parameters(function: Callable[..., Any], is_vlm: bool) -> dict[str, bool]:
    """Map each recognized keyword parameter of `function` to whether it is required."""
    parameters = inspect.signature(function).parameters
    return {
        name: parameters[name].default is inspect.Parameter.empty
        for name in (VLM_PARAMETERS if is_vlm else DEPTH_PARAMETERS)
        if name in parameters
    }


def call_function(
    function: Callable[..., Any],
    parameter_names: Iterable[str],
    image: Any,
    arguments: dict[str, Any],
) -> dict[str, Any]:
    """Call a model function, and return the fields of a `TextOutput` or a `DepthOutput`."""
    keywords = {name: arguments[name] for name in parameter_names}
    if "prompt" in arguments:
        return _parse_text_result(function(image, arguments["prompt"], **keywords))
    return _parse_map_result(function(image, **keywords))


def _parse_map_result(result: Any) -> dict[str, Any]:
    """Parse `values` or `(values, focal)`, where `values` is a map or a dict with a "depth" map."""
    if hasattr(result, "focal_pixels"):  # A DepthOutput.
        result = {**result.maps, "depth": result.values}, result.focal_pixels
    is_pair = isinstance(result, tuple) and len(result) == 2 and not getattr(result[1], "ndim", 0)
    values, focal = result if is_pair else (result, None)
    maps = values if isinstance(values, dict) and "depth" in values else {"depth": values}
    return {
        "values": _copy_to_cpu(maps["depth"]),
        "focal_pixels": float(focal) if focal else None,
        "maps": {name: _copy_to_cpu(array) for name, array in maps.items() if name != "depth"},
    }


def _parse_text_result(result: Any) -> dict[str, Any]:
    """Parse `text`, `(text, hidden_state)` or `(text, truncated, hidden_state)`."""
    text, *extras = result if isinstance(result, tuple) else (result,)
    if not isinstance(text, str):
        raise TypeError(f"the response is a {type(text).__name__}, not text")
    state = _copy_to_cpu(extras[-1]) if extras else None
    return {
        "text": text,
        "truncated": len(extras) == 2 and bool(extras[0]),
        "hidden_state": None if state is None else np.array(state, np.float32).ravel(),
    }


def _copy_to_cpu(values: Any) -> Any:
    """Copy an array or tensor, since the function may reuse its memory in the next call."""
    if hasattr(values, "detach"):
        values = values.detach().float().cpu().numpy()
    return values.copy() if hasattr(values, "copy") else values


def _import_target(source: str) -> tuple[Any, dict[str, Any], str | None]:
    """Import `file.py:name`. Return the object, the options of its decorator, and its file."""
    options_by_id = {}

    def depth_model(target: Any = None, **options: Any) -> Any:
        if target is None:
            return partial(depth_model, **options)
        options_by_id[id(target)] = options
        return target

    # Veridical need not be installed here, since a model uses only these three names.
    stub = sys.modules["veridical"] = types.ModuleType("veridical")
    vars(stub).update(
        depth_model=depth_model,
        vision_language_model=partial(depth_model, output="text"),
        Camera=types.SimpleNamespace,
    )
    location, name = source.rsplit(":", 1)
    module = import_code(location)
    target = attrgetter(name)(module)
    return target, options_by_id.get(id(target), {}), module.__file__


def _describe_environment(source: str | None) -> dict[str, Any]:
    distributions = importlib.metadata.distributions()
    packages = sorted(f"{package.metadata['Name']} {package.version}" for package in distributions)
    description: dict[str, Any] = {"environment": [sys.version, *packages]}
    if source:
        target, options, file = _import_target(source)
        parameters = inspect_parameters(target, options.get("output") == "text")
        is_module = hasattr(target, "state_dict")
        description.update(options=options, file=file, parameters=parameters, is_module=is_module)
    return description


def _load_function(source: str, parameter_names: list[str]) -> tuple[Predict, Any]:
    return partial(call_function, _import_target(source)[0], parameter_names), None


def _load_standalone(
    module_name: str, parameter_names: list[str], settings: dict[str, Any]
) -> tuple[Predict, Any]:
    """Call `load` in a module of this directory."""
    path = Path(__file__).with_name(f"{module_name}.py")
    spec: Any = importlib.util.spec_from_file_location(module_name, path)
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return partial(call_function, module.load(**settings), parameter_names), None


def _load_adapter(
    source: str, options: dict[str, Any], device: str, precision: str
) -> tuple[Predict, Any]:
    """Run a Veridical adapter from its source files, with this environment's libraries."""
    # A bare package, so that this environment needs none of the imports of `__init__.py`.
    package = sys.modules["veridical"] = types.ModuleType("veridical")
    package.__path__ = [str(Path(__file__).parents[2])]
    models = importlib.import_module("veridical.models")
    model = importlib.import_module("veridical.models.registry").open_model(source)
    model = model.with_options(options)
    runner = model.load(model.list_backends(device, precision)[-1])

    def run_request(request: Any) -> Any:
        return runner.postprocess(runner.forward([runner.preprocess(request)])[0], request)

    def predict(image: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        if "prompt" in arguments:
            return _parse_text_result(run_request(models.VlmRequest.from_image(image, **arguments)))
        # Only a depth request has `allow_constant`.
        is_depth = "allow_constant" in arguments
        request_type = models.DepthRequest if is_depth else models.SegmentationRequest
        output = run_request(request_type.from_image(image, **arguments))
        is_labels = isinstance(output, models.SegmentationOutput)
        return _parse_map_result(output.values if is_labels else output)

    return predict, runner.preprocessing and dict(runner.preprocessing)


_LOADERS: dict[str, Callable[..., tuple[Predict, Any]]] = {
    "function": _load_function,
    "standalone": _load_standalone,
    "adapter": _load_adapter,
}
"""Each returns the model's function, and the description of its preprocessing or None."""


def _run_prediction(predict: Predict, image: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    if arguments["camera"]:
        arguments["camera"] = types.SimpleNamespace(**arguments["camera"])
    if "regions" in arguments:
        arguments["regions"] = tuple(map(tuple, arguments["regions"]))
    fields = predict(image, arguments)
    if "values" in fields:
        fields["values"] = np.asarray(fields["values"], np.float32)
        fields["maps"] = {name: np.asarray(v, np.float32) for name, v in fields["maps"].items()}
    return fields


def _serve_requests(requests: IO[bytes], responses: IO[bytes]) -> None:
    predict: Any = None
    while True:
        message = receive_message(requests)
        command = message.pop("command")
        try:
            if command == "describe":
                response = _describe_environment(**message)
            elif command == "load":
                predict, preprocessing = _LOADERS[message.pop("loader")](**message)
                response = {"preprocessing": preprocessing}
            else:
                response = _run_prediction(predict, **message)
            send_message(responses, response)
        except Exception as error:
            send_message(responses, {"error": f"{type(error).__name__}: {error}"})


if __name__ == "__main__":
    del sys.path[0]  # This directory, whose modules must not shadow the model's.
    # Redirect stdout to stderr, so that nothing the model prints is parsed as a response.
    response_stream = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    try:
        _serve_requests(sys.stdin.buffer, response_stream)
    except (EOFError, KeyboardInterrupt, BrokenPipeError):
        sys.exit()
