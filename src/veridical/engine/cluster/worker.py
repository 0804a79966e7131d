"""The Ray actor: a `LocalExecutor` that verifies that its model and data match the driver's."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Self

from veridical.core.errors import InputError
from veridical.core.model_types import Backend, ModelInfo, Precision
from veridical.data.selection import SelectedUnit, hash_file_if_readable, hash_source
from veridical.engine.examples import RenderedExample
from veridical.engine.executor import LocalExecutor, open_local_executor
from veridical.engine.journal import UnitResult
from veridical.engine.predictor import ResolvedModel
from veridical.engine.resumption import Verification
from veridical.models.adapters.function import CodeModel
from veridical.models.base import Model
from veridical.models.registry import open_model
from veridical.probes.base import Probe
from veridical.results.schema import BackendSelection, PassCounts, ReferenceOutput, RuntimeInfo
from veridical.results.visualizations import Example


@dataclass(frozen=True)
class ModelPayload:
    """A model in the form that is sent to a node.

    Attributes:
        model: A copy without the state cached on the driver, such as the path of its weights. For
            code in a file, only its name, source and options, so that each node imports the file.
        working_directory: The driver's, against which relative paths are resolved.
    """

    model: Model | tuple[str, str, dict[str, object]]
    device: str
    precision: Precision
    working_directory: str

    @classmethod
    def from_model(cls, model: Model, device: str, precision: Precision) -> Self:
        """Build the payload of `model`."""
        if isinstance(model, CodeModel) and model.source:
            spec = model.name, model.source, model.options.model_dump(exclude_unset=True)
            return cls(spec, device, precision, str(Path.cwd()))
        return cls(replace(model), device, precision, str(Path.cwd()))

    def unpack_model(self) -> tuple[Model, list[Backend]]:
        """Return the model and its backends on this node. Call this only in a Ray worker."""
        with suppress(OSError):  # Absolute paths still work, and relative ones are rejected later.
            os.chdir(self.working_directory)
        model = self.model
        if isinstance(model, tuple):
            name, source, options = model
            model = replace(open_model(source).with_options(options), name=name)
        return model, model.list_backends(self.device, self.precision)


def list_worker_backends(payload: ModelPayload) -> list[Backend]:
    """Return a model's backends on this node, whose hardware may differ from the driver's."""
    return payload.unpack_model()[1]


class Worker:
    """A Ray actor. Its methods are called on several threads at once."""

    _executor: LocalExecutor

    def start(
        self, payload: ModelPayload, expected_info: ModelInfo, probes: Sequence[Probe], seed: int
    ) -> BackendSelection:
        """Open the model, and return its selected backend. Call this before any other method."""
        adapter, backends = payload.unpack_model()
        info = adapter.get_info()
        actual = dict(info.identity, revision=info.revision)
        for name, expected in dict(expected_info.identity, revision=expected_info.revision).items():
            if actual.get(name) != expected:
                raise InputError(
                    f"{adapter.name} differs on a worker: its {name} is {actual.get(name)} there, "
                    f"and {expected} on the driver"
                )
        self._hash_file, self._stack = lru_cache(4096)(hash_file_if_readable), ExitStack()
        temp_directory = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        model = ResolvedModel(adapter, info, backends)
        self._executor = self._stack.enter_context(
            open_local_executor(model, probes, seed, temp_directory, lambda _: None)
        )
        return self._executor.predictor.backend_selection

    def measure(self, selected: SelectedUnit) -> tuple[list[UnitResult], PassCounts]:
        """Return the results of one unit, and this worker's cumulative pass counts."""
        hashes = selected.content_hashes
        for name, source in [("image", selected.unit.image), *selected.unit.layers.items()]:
            # Otherwise a node without the data would skip its units as corrupt, with no error.
            if name in hashes and hash_source(source, self._hash_file) != hashes[name]:
                raise InputError(
                    f"{source.file} is missing on a worker, or differs there: every node needs "
                    "the data at the same path"
                )
        return self._executor.measure(selected), self._executor.predictor.pass_counts

    def render_example(
        self, probe_name: str, example: Example, unit: SelectedUnit
    ) -> RenderedExample:
        return self._executor.render_example(probe_name, example, unit)

    def verify_reference(self, reference: ReferenceOutput, unit: SelectedUnit) -> Verification:
        return self._executor.verify_reference(reference, unit)

    def get_runtime_info(self) -> RuntimeInfo:
        return self._executor.predictor.get_runtime_info()

    def close(self) -> None:
        """Unload the model, and delete its temporary cache."""
        self._executor.predictor.stop()
        self._stack.close()
