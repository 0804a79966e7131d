"""Distributes a model's units to Ray actors, and requeues them when an actor dies."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, cast

import ray
from ray.exceptions import GetTimeoutError, OutOfMemoryError, RayActorError, RayTaskError

from veridical.core.errors import InputError
from veridical.core.model_options import ServerOptions
from veridical.core.model_types import Backend, Precision
from veridical.data.selection import SelectedUnit
from veridical.engine.cluster.connection import ClusterOptions
from veridical.engine.cluster.worker import ModelPayload, Worker, list_worker_backends
from veridical.engine.examples import RenderedExample
from veridical.engine.executor import ActivityCallback, Executor, ResultCallback
from veridical.engine.journal import UnitResult
from veridical.engine.predictor import ResolvedModel
from veridical.engine.resumption import Verification
from veridical.engine.scheduler import get_max_concurrency
from veridical.models.base import Model
from veridical.probes.base import Probe
from veridical.results.schema import PassCounts, ReferenceOutput, RuntimeInfo
from veridical.results.visualizations import Example

MAX_WORKER_CRASHES = 3
"""The limit on crashes during one unit, and on consecutive crashes during startup."""
GPU_CAPACITY = 32
CLOSE_TIMEOUT_SECONDS = 10
CRASH_ERRORS = (RayActorError, OutOfMemoryError)


@dataclass(frozen=True)
class Cluster:
    """The connected cluster, split into `worker_count` workers of `cpus` cores and `gpus` GPUs."""

    worker_count: int
    cpus: int
    gpus: float
    timeout_seconds: float
    device: str
    precision: Precision

    @classmethod
    def from_options(cls, options: ClusterOptions, device: str, precision: Precision) -> Self:
        """Resolve `options`. The default is one worker per GPU, or per node if there is no GPU."""
        resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        nodes = [(int(node.get("CPU", 0)), node.get("GPU", 0)) for node in resources]
        gpus = options.gpus
        if gpus is None:
            gpus = int(device != "cpu" and any(gpu_count for _, gpu_count in nodes))
        slots = [(cores, int(gpu_count / gpus) if gpus else 1) for cores, gpu_count in nodes]
        slots = [(cores, slot_count) for cores, slot_count in slots if cores and slot_count]
        workers_per_node = math.ceil((options.workers or 1) / max(1, len(slots)))
        core_counts = (cores // (count if gpus else workers_per_node) for cores, count in slots)
        cpus = options.cpus or max(1, min(core_counts, default=1))
        capacity = sum(min(cores // cpus, count if gpus else cores) for cores, count in slots)
        worker_count = options.workers or capacity or 1
        return cls(worker_count, cpus, gpus, options.wait_seconds, device, precision)

    @property
    def resources(self) -> dict[str, Any]:
        """The Ray resources of one worker."""
        return {"num_cpus": self.cpus, "num_gpus": self.gpus}

    def list_backends(self, model: Model) -> list[Backend]:
        """Return the backends of `model` on a node."""
        remote_function = ray.remote(list_worker_backends).options(**self.resources)
        future = remote_function.remote(self.pack_model(model))
        try:
            return list[Backend](_get_result(future, self.timeout_seconds))
        except GetTimeoutError:
            ray.cancel(future)
            raise self.make_timeout_error() from None

    def pack_model(self, model: Model) -> ModelPayload:
        """Return the payload of `model`, after checking that Ray can serialise it."""
        payload = ModelPayload.from_model(model, self.device, self.precision)
        try:
            ray.put(payload)
        except TypeError as error:
            raise InputError(
                f"{model.name} cannot be serialised for the workers: pass it as file.py:name"
            ) from error
        return payload

    def make_timeout_error(self) -> InputError:
        """Return the error for a cluster that has scheduled no worker."""
        return InputError(
            f"the cluster scheduled no worker with cluster.cpus={self.cpus} and "
            f"cluster.gpus={self.gpus:g} within {self.timeout_seconds:g} s (cluster.wait_seconds)"
        )

    def open_executor(
        self,
        model: ResolvedModel,
        probes: Sequence[Probe],
        seed: int,
        _temp_directory: Path,
        log: Callable[[str], None],
        _on_activity: ActivityCallback,
    ) -> AbstractContextManager[Executor]:
        """Start the workers of `model`. This is an `ExecutorFactory`."""
        log(f"Starting {self.worker_count:,} {'worker' if self.worker_count == 1 else 'workers'}")
        return closing(_RayExecutor(self, model, probes, seed, log))


@dataclass(eq=False)
class _WorkerHandle:
    """An actor and its pending calls.

    Attributes:
        scheduled: Resolves when Ray has placed the actor on a node.
        startup: Resolves when it has opened the model. None once that result is collected.
        units: The units in flight, by future.
    """

    actor: Any
    scheduled: Any
    startup: Any
    units: dict[Any, SelectedUnit] = field(default_factory=dict)
    passes: PassCounts = field(default_factory=PassCounts)


class _RayExecutor:
    """An `Executor` on a cluster. It replaces a dead worker and requeues that worker's units."""

    def __init__(
        self,
        cluster: Cluster,
        model: ResolvedModel,
        probes: Sequence[Probe],
        seed: int,
        log: Callable[[str], None],
    ) -> None:
        self._cluster, self._log, self._label = cluster, log, model.adapter.name
        self._start_arguments = cluster.pack_model(model.adapter), model.info, probes, seed
        options = model.adapter.options
        capacity = options.concurrency if isinstance(options, ServerOptions) else 1
        capacity = GPU_CAPACITY if cluster.gpus else capacity
        self._max_in_flight = get_max_concurrency(capacity, cluster.cpus)
        self._first_backend: Backend | None = None
        self._workers = [self._start_worker() for _ in range(cluster.worker_count)]
        self._dead_workers: list[_WorkerHandle] = []
        self._worker_by_unit: dict[str, _WorkerHandle] = {}
        self._retry_queue = deque[SelectedUnit]()
        self._crash_counts = Counter[str]()
        self._startup_crash_count = self._failed_unit_count = 0

    def measure_all(self, units: Iterable[SelectedUnit], on_result: ResultCallback) -> None:
        queue = iter(units)
        next_unit = next(queue, None)
        while next_unit or self._retry_queue or any(worker.units for worker in self._workers):
            for worker in self._list_ready_workers():
                # A unit that was in flight during a crash runs alone, to isolate the cause.
                if self._retry_queue and not worker.units:
                    self._submit_unit(worker, self._retry_queue.popleft())
                while next_unit and not self._retry_queue and self._has_capacity(worker):
                    self._submit_unit(worker, next_unit)
                    next_unit = next(queue, None)
            self._handle_next_event(on_result)

    def render_example(
        self, probe_name: str, example: Example, unit: SelectedUnit
    ) -> RenderedExample:
        worker = self._worker_by_unit.get(example.unit)  # Its cache holds the predictions.
        rendered = self._call_worker(worker, "render_example", probe_name, example, unit)
        return cast("RenderedExample", rendered)

    def verify_reference(self, reference: ReferenceOutput, unit: SelectedUnit) -> Verification:
        return cast("Verification", self._call_worker(None, "verify_reference", reference, unit))

    def get_usage(self) -> tuple[PassCounts, RuntimeInfo]:
        counts = [worker.passes for worker in [*self._workers, *self._dead_workers]]
        passes = PassCounts(
            made=sum(count.made for count in counts), reused=sum(count.reused for count in counts)
        )
        busiest = max(self._workers, key=lambda worker: worker.passes.made)
        return passes, self._call_worker(busiest, "get_runtime_info")

    def close(self) -> None:
        futures = [worker.actor.close.remote() for worker in self._list_ready_workers()]
        ray.wait(futures, num_returns=len(futures), timeout=CLOSE_TIMEOUT_SECONDS)
        for worker in self._workers:
            ray.kill(worker.actor)

    def _start_worker(self) -> _WorkerHandle:
        # The extra thread lets `close` run while all the others are measuring.
        options = {"max_concurrency": self._max_in_flight + 1, **self._cluster.resources}
        actor: Any = ray.remote(Worker).options(**options).remote()
        scheduled = actor.__ray_ready__.remote()
        return _WorkerHandle(actor, scheduled, actor.start.remote(*self._start_arguments))

    def _list_ready_workers(self) -> list[_WorkerHandle]:
        return [worker for worker in self._workers if worker.startup is None]

    def _has_capacity(self, worker: _WorkerHandle) -> bool:
        is_isolating = any(unit.unit.name in self._crash_counts for unit in worker.units.values())
        return len(worker.units) < self._max_in_flight and not is_isolating

    def _submit_unit(self, worker: _WorkerHandle, unit: SelectedUnit) -> None:
        worker.units[worker.actor.measure.remote(unit)] = unit

    def _handle_next_event(self, on_result: ResultCallback) -> None:
        """Wait until a unit finishes, or a worker starts or dies, and handle that event."""
        workers = {
            future: worker
            for worker in self._workers
            for future in worker.units or [worker.startup]
            if future
        }
        scheduled = [worker.scheduled for worker in self._workers]
        deadline = time.monotonic() + self._cluster.timeout_seconds
        while not (done := ray.wait([*workers], timeout=1)[0]):
            if time.monotonic() > deadline and not ray.wait(scheduled, timeout=0)[0]:
                raise self._cluster.make_timeout_error()
        future = done[0]
        worker = workers[future]
        try:
            if worker.startup:
                self._require_same_precision(_get_result(future).backend)
                worker.startup, self._startup_crash_count = None, 0
            else:
                self._collect_unit(worker, future, on_result)
        except CRASH_ERRORS:
            self._replace_worker(worker, on_result)

    def _collect_unit(self, worker: _WorkerHandle, future: Any, on_result: ResultCallback) -> None:
        results, passes = _get_result(future)
        self._worker_by_unit[worker.units.pop(future).unit.name] = worker
        # The counts are cumulative, and can arrive out of order.
        worker.passes = max(worker.passes, passes, key=lambda count: count.made + count.reused)
        on_result(results)

    def _replace_worker(self, worker: _WorkerHandle, on_result: ResultCallback) -> None:
        ray.kill(worker.actor)
        for future in [*worker.units]:
            try:  # Some units may have finished before the crash.
                self._collect_unit(worker, future, on_result)
            except CRASH_ERRORS:
                self._requeue_unit(worker.units[future], on_result)
        if worker.startup:
            self._startup_crash_count += 1
        if self._startup_crash_count >= MAX_WORKER_CRASHES:
            raise InputError(
                f"{MAX_WORKER_CRASHES} workers died while opening the model: check that they have "
                "enough memory"
            )
        self._log("A worker died. Its units are requeued, and a replacement is starting")
        self._dead_workers.append(worker)
        self._workers[self._workers.index(worker)] = self._start_worker()

    def _requeue_unit(self, unit: SelectedUnit, on_result: ResultCallback) -> None:
        """Requeue a dead worker's unit, or record a failure after `MAX_WORKER_CRASHES` crashes."""
        name = unit.unit.name
        self._crash_counts[name] += 1
        if self._crash_counts[name] < MAX_WORKER_CRASHES:
            self._retry_queue.append(unit)
            return
        self._failed_unit_count += 1
        if self._failed_unit_count >= MAX_WORKER_CRASHES and not self._worker_by_unit:
            raise InputError(
                f"{MAX_WORKER_CRASHES} workers died on {name}, and no unit has completed: check "
                "that they have enough memory"
            )
        failure = f"crashed {MAX_WORKER_CRASHES} workers"
        on_result(
            [UnitResult(self._label, probe, name, failure=failure) for probe in unit.probe_names]
        )

    def _require_same_precision(self, backend: Backend) -> None:
        first = self._first_backend = self._first_backend or backend
        if first.precision != backend.precision:
            raise InputError(
                f"one worker would run in {first.precision} on {first.hardware}, and another in "
                f"{backend.precision} on {backend.hardware}: set --precision"
            )

    def _call_worker(self, preferred: _WorkerHandle | None, method: str, *arguments: Any) -> Any:
        """Call `method` on `preferred` if it is alive, or on any worker. No unit is in flight."""
        for _ in range(len(self._workers) + MAX_WORKER_CRASHES):
            while not (ready_workers := self._list_ready_workers()):
                self._handle_next_event(lambda _: None)
            worker = preferred if preferred in ready_workers else ready_workers[0]
            try:
                return _get_result(getattr(worker.actor, method).remote(*arguments))
            except CRASH_ERRORS:
                self._replace_worker(worker, lambda _: None)
        raise InputError(f"workers died repeatedly in {method}: check that they have enough memory")


def _get_result(future: Any, timeout_seconds: float | None = None) -> Any:
    """Return the result of a remote call. A remote `InputError` is raised without Ray's wrapper."""
    try:
        return ray.get(future, timeout=timeout_seconds)
    except RayTaskError as error:
        if isinstance(error.cause, InputError):
            raise error.cause from None
        raise
