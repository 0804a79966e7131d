"""`--dry-run`: measures a few units with a stub model, and extrapolates the cost of the run."""

import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from veridical.core.errors import ModelFailure
from veridical.core.model_options import ServerOptions
from veridical.core.model_types import ModelOutput, Request, TextOutput
from veridical.data.selection import SelectedUnit, select_evenly
from veridical.engine.cache import DiskCache
from veridical.engine.executor import LocalExecutor
from veridical.engine.journal import encode_result
from veridical.engine.plan import Plan
from veridical.engine.predictor import Predictor, ResolvedModel, open_predictor
from veridical.engine.scheduler import count_usable_cores
from veridical.engine.stub_model import StubModel
from veridical.engine.verification import OutputCache

MAX_UNITS_PER_STRATUM = 12
MAX_TIMED_PASSES = 4


@dataclass(frozen=True)
class Forecast:
    """The estimated cost of one model's audit on this machine: an upper bound with `--until`.

    Attributes:
        units: The number of units to measure, of which the dry run sampled `rehearsed`.
        passes: The number of forward passes.
        reused: The number of requests served by the cache or by an identical request.
        seconds: The time after loading. None for a server that no earlier run has timed.
        cache_bytes: The bytes written to the cache, up to its size limit.
        row_bytes: The size of the rows before compression.
    """

    model: str
    units: int
    rehearsed: int
    passes: int
    reused: int
    seconds: float | None
    cache_bytes: int
    row_bytes: int


def estimate_cost(plan: Plan, model: ResolvedModel, log: Callable[[str], None]) -> Forecast:
    """Estimate the cost of `model` with at most `MAX_TIMED_PASSES` + 1 passes, none on a server."""
    probes, seed = plan.list_probes(model), plan.record.seed
    strata = defaultdict(list)
    for unit in plan.units:
        if names := tuple(probe.name for probe in probes if probe.name in unit.probe_names):
            strata[names, unit.unit.rendered, *unit.content_hashes].append(unit)
    cache_misses: list[Request] = []

    def record_miss(request: Request) -> None:
        if len(cache_misses) < MAX_TIMED_PASSES:
            cache_misses.append(request)

    adapter = model.adapter
    stub = StubModel(
        name=adapter.name, options=adapter.options, info=model.info, on_request=record_miss
    )
    totals, sampled_count = np.zeros(5), 0
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        open_predictor(model, Path(temp_directory, "model"), seed, log) as predictor,
        closing(_OverlayCache(Path(temp_directory, "stub"), predictor.cache)) as overlay,
    ):
        predictor.cache.resolve_generation(verify=not isinstance(adapter.options, ServerOptions))
        stubbed = replace(model, adapter=stub, backends=[predictor.backend_selection.backend])
        with closing(Predictor(stubbed, overlay, overlay, seed, log)) as stub_predictor:
            executor = LocalExecutor(model, stub_predictor, probes, seed)
            for units in strata.values():
                indices = select_evenly(len(units), MAX_UNITS_PER_STRATUM)
                cost = _measure_cost(executor, overlay, [units[index] for index in indices])
                totals += cost * len(units) / len(indices)
                sampled_count += len(indices)
        seconds_per_pass = _measure_pass_seconds(predictor, model, cache_misses, log)

    pass_count, reused_count, cache_bytes, row_bytes, cpu_seconds = totals.tolist()
    seconds = None
    if seconds_per_pass is not None:
        durations = pass_count * seconds_per_pass, cpu_seconds / count_usable_cores()
        is_on_cpu = predictor.backend_selection.backend.device in (None, "cpu")
        seconds = sum(durations) if is_on_cpu else max(durations)
    return Forecast(
        model=adapter.name,
        units=sum(map(len, strata.values())),
        rehearsed=sampled_count,
        passes=round(pass_count),
        reused=round(reused_count),
        seconds=seconds,
        cache_bytes=min(round(cache_bytes), predictor.cache.max_bytes),
        row_bytes=round(row_bytes),
    )


def _measure_cost(
    executor: LocalExecutor, cache: "_OverlayCache", units: Sequence[SelectedUnit]
) -> NDArray[np.float64]:
    """Return the passes, reused requests, cache bytes, row bytes and CPU seconds of `units`."""

    def read_counters(row_bytes: int) -> NDArray[np.float64]:
        passes, cpu_seconds = executor.predictor.pass_counts, time.process_time()
        return np.array([passes.made, passes.reused, cache.written_bytes, row_bytes, cpu_seconds])

    start = read_counters(0)
    results = (result for unit in units for result in executor.measure(unit))
    return read_counters(sum(len(encode_result(result)) for result in results)) - start


def _measure_pass_seconds(
    predictor: Predictor,
    model: ResolvedModel,
    requests: Sequence[Request],
    log: Callable[[str], None],
) -> float | None:
    """Return the seconds per forward pass. The outputs of timed `requests` stay in the cache."""
    if not (requests and model.info.cacheable):
        return 0
    cost = predictor.get_runtime_info().cost
    if not (cost or isinstance(model.adapter.options, ServerOptions)):
        log(f"Timing {model.adapter.name} on {len(requests)} of the run's forward passes")
        try:
            predictor.run(requests)
        except ModelFailure:
            return None
        cost = predictor.get_runtime_info().cost
    return cost.seconds_per_image if cost else None


class _OverlayCache(DiskCache):
    """Reads through to the model's cache, and keeps the stub's outputs out of it."""

    def __init__(self, directory: Path, base: OutputCache) -> None:
        super().__init__(directory)
        self._base, self.written_bytes = base, 0

    def get_output(self, key: str) -> ModelOutput | None:
        return super().get_output(key) or self._base.get_output(key)

    def put_output(self, key: str, output: ModelOutput) -> None:
        self.written_bytes += (
            len(output.text) if isinstance(output, TextOutput) else output.values.nbytes
        )
        super().put_output(key, output)
