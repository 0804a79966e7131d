"""The adapter for an ONNX or OpenVINO file, which runs as stored, without conversion."""

import mmap
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from veridical.core.errors import InputError, describe_error
from veridical.core.hashing import hash_file, hash_json
from veridical.core.model_options import ExportOptions
from veridical.core.model_types import Backend, DepthOutput, ModelInfo, Precision, Request
from veridical.core.options import suggest_name
from veridical.core.plugins import get_install_command, get_package_version, import_extra
from veridical.geometry.resampling import get_size
from veridical.models.adapters.external import WorkerRunner
from veridical.models.adapters.file_precision import read_onnx_precision, read_openvino_precision
from veridical.models.base import Model, Runner
from veridical.models.runtime.openvino_import import import_openvino
from veridical.models.runtime.preprocessing import (
    describe_input_options,
    preprocess_image,
    upsample_output,
)
from veridical.models.source import ModelSource

SUFFIXES = (".onnx", ".xml")
OPENVINO_TYPES = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}


@dataclass(frozen=True)
class _Graph:
    """A loaded file.

    Attributes:
        input_shapes: The shape of each input, with None for a dynamic axis.
        input_dtype: The dtype of the first input.
        run: Maps a batch and an output's name to that output.
    """

    input_shapes: list[list[int | None]]
    input_dtype: np.dtype[Any]
    output_names: list[str]
    run: Callable[[NDArray[Any], str], NDArray[Any]]


@dataclass(frozen=True, kw_only=True)
class ExportedModel(Model):
    """A file with one image input, and an output of depth or labels."""

    options: ExportOptions = field(default_factory=ExportOptions)

    @classmethod
    def from_source(cls, source: ModelSource) -> Self | None:
        if not (source.path.is_file() if source.path else source.text.lower().endswith(SUFFIXES)):
            return None
        if not Path(source.text).expanduser().exists():
            raise InputError(f"{source.text} does not exist")
        return cls(name=Path(source.text).stem, source=source.text)

    @property
    def _path(self) -> Path:
        return Path(self.source).expanduser()

    @property
    def _is_onnx(self) -> bool:
        return self._path.suffix.lower() == ".onnx"

    def get_info(self) -> ModelInfo:
        output = self.get_declared_output()
        if not self.options.model_fields_set & {"normalise", "mean", "std"}:
            raise InputError(
                f"{self.source} does not say how its input is scaled: set model.normalise to "
                "none (0 to 1), half (-1 to 1), imagenet or bytes (0 to 255)"
            )
        try:
            revision = hash_json([*map(hash_file, [self._path, *self._list_weights_files()])])
        except (OSError, ValueError) as error:
            raise InputError(f"{self.source} cannot be read ({describe_error(error)})") from error
        identity = {"adapter": 1, "pillow": get_package_version("pillow")}
        return ModelInfo(output, identity, revision, self.options.licence)

    def list_backends(self, device: str, precision: Precision) -> list[Backend]:
        library = "onnxruntime" if self._is_onnx else "openvino"
        if device not in {"auto", "cpu"} and not (self._is_onnx and device.startswith("cuda")):
            raise InputError(f"{library} cannot run {self.source} on {device}")
        device = "cpu" if device == "auto" else device
        version = get_package_version(library)
        return [Backend(library, device, self._resolve_precision(precision), version=version)]

    def get_worker_precision(self, precision: Precision) -> str:
        return self._resolve_precision(precision)

    def load(self, backend: Backend) -> Runner[Request, Any]:
        if self._is_onnx and os.environ.get("ORT_DISABLE_TELEMETRY") != "1":
            # ONNX Runtime sends an event as it initializes, before its API can disable telemetry.
            # Only this variable prevents that, so it is set in a child process.
            if not find_spec("onnxruntime"):
                raise InputError(f"the onnx extra is not installed: {get_install_command('onnx')}")
            return WorkerRunner(sys.executable, self.get_worker_loader(backend))
        try:
            graph = (_load_onnx if self._is_onnx else _load_openvino)(self._path, backend)
        except InputError:
            raise
        except Exception as error:  # Each runtime defines its own exception types.
            raise InputError(f"{self.source} cannot be loaded ({describe_error(error)})") from error
        return _GraphRunner(graph, self.options, self.source)

    def _resolve_precision(self, requested: Precision) -> str:
        """Return the file's precision. For a compressed OpenVINO file it is STORED+COMPUTED."""
        try:
            stored = (read_onnx_precision if self._is_onnx else read_openvino_precision)(self._path)
        except (OSError, ValueError) as error:
            raise InputError(f"{self.source} cannot be loaded ({describe_error(error)})") from error
        if not self._is_onnx:
            computed = "fp32" if requested == "auto" else requested
            return computed if stored == "fp32" else f"{stored}+{computed}"
        if requested not in {"auto", "fp32", stored}:
            raise InputError(f"{self.source} runs in the precision that it was exported in")
        return stored

    def _list_weights_files(self) -> list[Path]:
        if not self._is_onnx:
            return [self._path.with_suffix(".bin")]
        # A large model names external data files in protobuf entries with the key "location".
        with (
            self._path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            entries = re.findall(rb"\n\x08location\x12(.)(?=(.{1,127}))", data, re.DOTALL)
        names = {text[: length[0]].decode() for length, text in entries}
        return [self._path.parent / name for name in sorted(names)]


def _load_onnx(path: Path, backend: Backend) -> _Graph:
    runtime = import_extra("onnxruntime", extra="onnx")
    runtime.disable_telemetry_events()
    providers: list[Any] = ["CPUExecutionProvider"]
    if backend.device != "cpu":
        if "CUDAExecutionProvider" not in runtime.get_available_providers():
            raise InputError("this ONNX Runtime has no CUDA: install onnxruntime-gpu instead")
        device_id = int(str(backend.device).partition(":")[2] or 0)
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": device_id}))
    session = runtime.InferenceSession(path, providers=providers)
    inputs = session.get_inputs()
    type_name = inputs[0].type.removeprefix("tensor(").removesuffix(")")
    return _Graph(
        [[size if isinstance(size, int) else None for size in node.shape] for node in inputs],
        np.dtype("float32" if type_name == "float" else type_name),
        [node.name for node in session.get_outputs()],
        lambda batch, output_name: session.run([output_name], {inputs[0].name: batch})[0],
    )


def _load_openvino(path: Path, backend: Backend) -> _Graph:
    settings = {"INFERENCE_PRECISION_HINT": OPENVINO_TYPES[backend.computed_precision]}
    compiled = import_openvino().Core().compile_model(path, "CPU", settings)
    names = [min(port.names, default=str(index)) for index, port in enumerate(compiled.outputs)]
    shapes = [port.partial_shape for port in compiled.inputs]
    return _Graph(
        [[len(axis) if axis.is_static else None for axis in shape] for shape in shapes],
        compiled.inputs[0].element_type.to_dtype(),
        names,
        lambda batch, output_name: compiled([batch])[names.index(output_name)],
    )


class _GraphRunner(Runner[Request, DepthOutput]):
    def __init__(self, graph: _Graph, options: ExportOptions, source: str) -> None:
        if len(graph.input_shapes) != 1 or len(shape := graph.input_shapes[0]) != 4:
            raise InputError(f"{source} takes {graph.input_shapes}, not one batch of images")
        names = graph.output_names
        self._output_name = options.output_name or names[0]
        if self._output_name not in names or (len(names) > 1 and not options.output_name):
            hint = suggest_name(options.output_name or "", names)
            raise InputError(f"set model.output_name to the output of {source} to use; {hint}")
        if graph.input_dtype == np.uint8 and options.normalise != "bytes":
            raise InputError(f"{source} takes uint8: set model.normalise=bytes")

        layout = options.layout or ("nchw" if shape[1] == 3 else "nhwc" if shape[3] == 3 else None)
        if layout is None:
            raise InputError(f"{source} takes {shape}: set model.layout to nchw or nhwc")
        self._is_channels_last = layout == "nhwc"
        height, width = shape[1:3] if self._is_channels_last else shape[2:]
        if height and width:
            if options.size not in {None, (height, width)}:
                raise InputError(f"{source} takes only {width}x{height}: remove model.size")
            options = options.model_copy(update={"size": (height, width)})
        self._graph, self._options, self._static_batch_size = graph, options, shape[0] or 1
        self.preprocessing = describe_input_options(options) | {"layout": layout}

    def preprocess(self, request: Request) -> NDArray[Any]:
        values, dtype = (
            preprocess_image(request.frame.image, self._options),
            self._graph.input_dtype,
        )
        values = values.transpose(1, 2, 0) if self._is_channels_last else values
        values = values.round() if dtype == np.uint8 else values
        return np.repeat(values[None].astype(dtype), self._static_batch_size, axis=0)

    def forward(self, batch: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        output = self._graph.run(batch[0], self._output_name)
        return [output[0] if self._static_batch_size > 1 else output]

    def postprocess(self, raw: NDArray[Any], request: Request) -> DepthOutput:
        return DepthOutput(upsample_output(raw, get_size(request.frame.image), self._options))
