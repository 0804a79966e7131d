"""Runs a model in another Python environment, so that conflicting libraries can share a run."""

import os
import shutil
import subprocess
import threading
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from veridical.core.arrays import Image
from veridical.core.errors import InputError, ModelFailure, truncate_message
from veridical.core.hashing import hash_file, hash_json
from veridical.core.model_options import ModuleOptions
from veridical.core.model_types import Backend, ModelInfo, Precision
from veridical.models.adapters.function import CallRunner, make_code_info
from veridical.models.adapters.weights_files import hash_referenced_weights
from veridical.models.base import Model
from veridical.models.standalone import worker

LIBRARY = "another environment"
WORKER_ENVIRONMENT = {"HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}


def wrap_external_model(model: Model) -> Model:
    """Wrap `model` if it is to run in the environment `model.python`, or return it unchanged."""
    if not model.needs_worker():
        return model
    return ExternalModel(name=model.name, source=model.source, options=model.options, inner=model)


@dataclass(frozen=True, kw_only=True)
class ExternalModel(Model):
    """A proxy for the adapter `inner`, which a worker process loads."""

    inner: Model

    @cached_property
    def _environment_hash(self) -> str:
        return hash_json(_describe_environment(str(self.options.python))["environment"])

    def get_info(self) -> ModelInfo:
        environment_hash, info = self._environment_hash, self.inner.get_info()
        identity = {**info.identity, "environment": environment_hash}
        return replace(info, identity=identity, multi_frame=False)  # A message holds one image.

    @property
    def output_is_inferred(self) -> bool:
        return self.inner.output_is_inferred

    @property
    def supports_int8(self) -> bool:
        return self.inner.supports_int8

    @property
    def requires_verification(self) -> bool:
        return self.inner.requires_verification

    def needs_worker(self) -> bool:
        return False

    def list_backends(self, device: str, precision: Precision) -> list[Backend]:
        return [Backend(LIBRARY, device, self.inner.get_worker_precision(precision))]

    def load(self, backend: Backend) -> "WorkerRunner":
        return WorkerRunner(str(self.options.python), self.inner.get_worker_loader(backend))


@dataclass(frozen=True, kw_only=True)
class ExternalCodeModel(Model):
    """A `file.py:name` that only the environment `model.python` imports."""

    options: ModuleOptions = field(default_factory=ModuleOptions)

    @cached_property
    def _description(self) -> dict[str, Any]:
        if not self.options.python:
            raise InputError(f"{self.source} was to run in another environment: set model.python")
        return _describe_environment(self.options.python, self.source)

    def get_info(self) -> ModelInfo:
        file, declared_options = Path(self._description["file"]), self._description["options"]
        weights = hash_referenced_weights(None, file)
        identity = {
            "code": hash_json([self.source, hash_file(file), declared_options, *weights]),
            "environment": hash_json(self._description["environment"]),
        }
        model = self.with_options(declared_options | self.options.model_dump(exclude_unset=True))
        return make_code_info(model, identity, self._description["parameters"])

    @property
    def requires_verification(self) -> bool:
        return True

    def needs_worker(self) -> bool:
        return False  # It starts its own.

    def list_backends(self, device: str, precision: Precision) -> list[Backend]:
        if not self._description["is_module"]:
            return [Backend()]
        return [Backend(LIBRARY, device, self.get_worker_precision(precision))]

    def get_worker_loader(self, backend: Backend) -> dict[str, Any]:
        if self._description["is_module"]:
            return super().get_worker_loader(backend)
        names = [*self._description["parameters"]]
        return {"loader": "function", "source": self.source, "parameter_names": names}

    def load(self, backend: Backend) -> "WorkerRunner":
        return WorkerRunner(str(self.options.python), self.get_worker_loader(backend))


def _describe_environment(python: str, source: str | None = None) -> dict[str, Any]:
    with closing(_WorkerProcess(python)) as process:
        return process.call_setup("describe", source=source)


class _WorkerProcess:
    """`standalone/worker.py`, connected by pipes. `python` is an executable or an environment."""

    def __init__(self, python: str) -> None:
        path = Path(python).expanduser()
        candidates = (path, path / "bin" / "python", path / "Scripts" / "python.exe")
        if not (executable := next(filter(None, map(shutil.which, map(str, candidates))), None)):
            raise InputError(f"model.python={python} is not a Python executable or environment")
        self._python = python
        self._process: Any = subprocess.Popen(
            [executable, worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **WORKER_ENVIRONMENT},
        )
        self.pid: int = self._process.pid

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def call(self, command: str, **keywords: Any) -> dict[str, Any]:
        try:
            worker.send_message(self._process.stdin, {"command": command, **keywords})
            response = worker.receive_message(self._process.stdout)
        except (EOFError, OSError, ValueError):
            self.close()
            exit_code = self._process.returncode
            raise ModelFailure(f"ended its process with status {exit_code}") from None
        if "error" in response:
            raise ModelFailure(f"raised {truncate_message(response['error'])}")
        return response

    def call_setup(self, command: str, **keywords: Any) -> dict[str, Any]:
        """Like `call`, but a failure stops the run."""
        try:
            return self.call(command, **keywords)
        except ModelFailure as failure:
            self.close()
            raise InputError(f"in {self._python}, setting the model up {failure}") from None

    def close(self) -> None:
        with suppress(OSError):
            self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=5)
        self.kill()
        self._process.stdout.close()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


class WorkerRunner(CallRunner):
    """Runs the model of `loader`, a result of `Model.get_worker_loader`, in a child `python`."""

    def __init__(self, python: str, loader: dict[str, Any]) -> None:
        self._python, self._loader = python, loader
        self._start_process()

    def _start_process(self) -> None:
        self._process = _WorkerProcess(self._python)
        self.process_id = self._process.pid
        self.preprocessing = self._process.call_setup("load", **self._loader)["preprocessing"]

    def call_model(self, image: Image, arguments: dict[str, Any]) -> dict[str, Any]:
        if self._process.has_exited:  # A crash fails one input, not all that follow.
            self._start_process()
        if camera := arguments["camera"]:
            arguments = arguments | {"camera": asdict(camera) | {"matrix": camera.matrix}}
        return self._process.call("predict", image=image, arguments=arguments)

    def abandon_call(self, thread: threading.Thread) -> None:
        self._process.kill()

    def close(self) -> None:
        self._process.close()
