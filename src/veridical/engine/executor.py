"""Measures units with one model: loads each unit, and calls its probes with a `Predict`."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from veridical.core.errors import InputError, ModelFailure, NotApplicable, Skip
from veridical.core.model_types import Frame, Predict, PredictDepth, Request, make_predict
from veridical.data.sample import Sample, describe_requirement
from veridical.data.selection import SelectedUnit
from veridical.engine.batcher import report_activity
from veridical.engine.examples import RenderedExample, encode_example
from veridical.engine.journal import UnitResult
from veridical.engine.predictor import Predictor, ResolvedModel, open_predictor
from veridical.engine.resumption import Verification, summarize_result, verify_output
from veridical.engine.scheduler import count_usable_cores, get_max_concurrency, run_in_threads
from veridical.engine.stub_model import StubModel
from veridical.probes.base import Probe
from veridical.repairs.guard import guard
from veridical.results.schema import PassCounts, ReferenceOutput, RuntimeInfo
from veridical.results.visualizations import Example

ResultCallback = Callable[[Sequence[UnitResult]], None]
ActivityCallback = Callable[[str, int], None]
"""Receives a unit's name and 1 or -1 as its requests enter and leave a model in this process."""

# Until it is resized, a large image takes a hundred times the memory of the rest of its unit.
_full_size_slots = threading.BoundedSemaphore(min(count_usable_cores(), 8))


class Executor(Protocol):
    """Runs one model, locally or on a cluster. It writes nothing to the run directory."""

    def measure_all(self, units: Iterable[SelectedUnit], on_result: ResultCallback) -> None:
        """Measure `units` in any order, and call `on_result` on this thread once per unit."""

    def render_example(
        self, probe_name: str, example: Example, unit: SelectedUnit
    ) -> RenderedExample:
        """Render one example for the report, from cached predictions where possible."""

    def verify_reference(self, reference: ReferenceOutput, unit: SelectedUnit) -> Verification:
        """Recompute the `reference` output for `unit`, and compare."""

    def get_usage(self) -> tuple[PassCounts, RuntimeInfo]:
        """Return the model's forward passes and cost so far."""


ExecutorFactory = Callable[
    [ResolvedModel, Sequence[Probe], int, Path, Callable[[str], None], ActivityCallback],
    AbstractContextManager[Executor],
]
"""A function with the parameters of `open_local_executor`."""


class LocalExecutor:
    """An `Executor` on threads of this process. Each cluster worker also holds one."""

    def __init__(
        self,
        model: ResolvedModel,
        predictor: Predictor,
        probes: Sequence[Probe],
        seed: int,
        on_activity: ActivityCallback = lambda _unit, _change: None,
    ) -> None:
        self.predictor, self._model, self._probes = predictor, model, probes
        self._seed, self._on_activity = seed, on_activity
        self._label, self._is_guarded = model.adapter.name, model.adapter.options.guard
        self._predict = make_predict(model.info, predictor.run)
        self._needs_reference = model.requires_verification

    def measure(self, unit: SelectedUnit) -> list[UnitResult]:
        """Measure one unit. This is thread-safe."""
        reference = None

        def run_and_record(requests: Sequence[Request]) -> list[Any]:
            nonlocal reference
            outputs = self._predict.run(requests)
            if requests and reference is None:
                reference = ReferenceOutput(
                    unit=unit.unit.name,
                    probes=list(unit.probe_names),
                    request_digest=self.predictor.hash_request(requests[0]),
                    summary=summarize_result(outputs[0]),
                )
            return outputs

        run = run_and_record if self._needs_reference else self._predict.run
        with report_activity(partial(self._on_activity, unit.unit.name)):
            results = self._run_probes(unit, replace(self._predict, run=run))
        if reference:
            self._needs_reference = False
            results[0] = replace(results[0], reference=reference.model_dump())
        return results

    def measure_all(self, units: Iterable[SelectedUnit], on_result: ResultCallback) -> None:
        run_in_threads(
            units,
            self.measure,
            on_result,
            self.predictor.stop,
            # The capacity is known only after the model has loaded.
            max_in_flight=lambda: get_max_concurrency(self.predictor.capacity),
        )

    def render_example(
        self, probe_name: str, example: Example, unit: SelectedUnit
    ) -> RenderedExample:
        probe = next(probe for probe in self._probes if probe.name == probe_name)
        try:
            sample = _load_samples(unit, [probe], self._seed)[probe.selection.pixel_count]
            render = probe.measure(sample, apply_guard(self._is_guarded, self._predict)).render
            grid = render() if render else ()
        except (Skip, ModelFailure):
            grid = ()  # The input or the output is no longer available. Its rows remain valid.
        return encode_example(example, grid, self._label, is_synthetic=unit.unit.rendered)

    def verify_reference(self, reference: ReferenceOutput, unit: SelectedUnit) -> Verification:
        matches: list[Request] = []

        def match_request(request: Request) -> None:
            if not matches and self.predictor.hash_request(request) == reference.request_digest:
                matches.append(request)

        # Only the request's hash is stored, so the probes are run again to rebuild it.
        stub = StubModel(name=self._label, info=self._model.info, on_request=match_request)
        self._run_probes(replace(unit, probe_names=tuple(reference.probes)), stub.make_predict())
        if not matches:
            return "unavailable"
        try:
            return verify_output(self.predictor, matches[0], reference.summary)
        except ModelFailure as failure:
            raise InputError(
                f"{self._label} cannot be verified against its stored run: on {reference.unit}, "
                f"where it succeeded then, it {failure}"
            ) from None

    def get_usage(self) -> tuple[PassCounts, RuntimeInfo]:
        return self.predictor.pass_counts, self.predictor.get_runtime_info()

    def _run_probes(self, unit: SelectedUnit, predict: Predict[Any, Any]) -> list[UnitResult]:
        predict = apply_guard(self._is_guarded, predict)
        return measure_unit(unit, self._probes, self._label, predict, self._seed)


@contextmanager
def open_local_executor(
    model: ResolvedModel,
    probes: Sequence[Probe],
    seed: int,
    temp_directory: Path,
    log: Callable[[str], None],
    on_activity: ActivityCallback = lambda _unit, _change: None,
) -> Iterator[LocalExecutor]:
    """Open `model` in this process. If it has no revision, its cache is in `temp_directory`."""
    with open_predictor(model, temp_directory, seed, log) as predictor:
        yield LocalExecutor(model, predictor, probes, seed, on_activity)


def measure_unit(
    selected: SelectedUnit,
    probes: Sequence[Probe],
    label: str,
    predict: Predict[Any, Any],
    seed: int,
    *,
    render: bool = False,
) -> list[UnitResult]:
    """Run those of `probes` that `selected.probe_names` lists, with the model called `label`.

    With `render`, also render and discard each example, so that `predict` receives its requests.
    """
    unit, results, runnable = selected.unit, list[UnitResult](), list[Probe]()

    def add_result(probe: Probe, **fields: Any) -> None:
        results.append(UnitResult(label, probe.name, unit.name, **fields))

    for probe in (probe for probe in probes if probe.name in selected.probe_names):
        required = sorted(probe.selection.layers - probe.selection.optional)
        if missing := [describe_requirement(layer) for layer in required if not unit.has(layer)]:
            add_result(probe, skipped=f"has no {missing[0]}", not_applicable=True)
        else:
            runnable.append(probe)
    try:
        samples = _load_samples(selected, runnable, seed) if runnable else {}
    except Skip as skip:
        if len(runnable) == 1:
            not_applicable = isinstance(skip, NotApplicable)
            add_result(runnable[0], skipped=str(skip), not_applicable=not_applicable)
        else:  # The unreadable layer may be one that only some of the probes need.
            for probe in runnable:
                results += measure_unit(selected, [probe], label, predict, seed, render=render)
        return results

    for probe in runnable:
        sample = samples[probe.selection.pixel_count]
        try:
            measurement = probe.measure(sample, predict)
            if render and measurement.render:
                measurement.render()
            add_result(probe, rows=[dict(row) for row in measurement.rows])
            del measurement  # Its closure holds the stimuli and predictions.
        except Skip as skip:
            # A depth map with no valid value is a data error, whatever reason the probe reports.
            depth = sample.depth if "depth" in probe.selection.layers else None
            is_empty = depth is not None and bool(np.isnan(depth).all())
            not_applicable = isinstance(skip, NotApplicable) and not is_empty
            add_result(probe, skipped=str(skip), not_applicable=not_applicable)
        except ModelFailure as failure:
            add_result(probe, failure=str(failure))
    return results


def _load_samples(
    selected: SelectedUnit, probes: Sequence[Probe], seed: int
) -> dict[int | None, Sample]:
    """Read a unit once, and return it at each `pixel_count` that `probes` select."""
    layers = {layer for probe in probes for layer in probe.selection.layers}
    with _full_size_slots:
        full_size = selected.unit.load(layers, index=selected.index, seed=seed)
        samples = {
            pixel_count: full_size.resize_to_area(pixel_count) if pixel_count else full_size
            for pixel_count in {probe.selection.pixel_count for probe in probes}
        }
    for sample in samples.values():
        sample.image.flags.writeable = False  # Probes share the array.
    return samples


def apply_guard[PredictT: Predict[Any, Any]](is_enabled: bool, predict: PredictT) -> PredictT:
    """If `is_enabled`, wrap `predict` in `model.guard`, which inpaints implausible edges.

    The guard is above the cache, so an unchanged image shares the unguarded model's forward pass.
    """
    if not is_enabled:
        return predict

    def run(requests: Sequence[Request]) -> list[Any]:
        return predict.run([*map(_guard_request, requests)])

    bypass: dict[str, Any] = {"unguarded": predict} if isinstance(predict, PredictDepth) else {}
    return replace(predict, run=run, **bypass)


def _guard_request(request: Request) -> Request:
    frames = []
    for frame in request.frames:
        image = guard(frame.image)
        frames.append(frame if image is frame.image else Frame(image, frame.camera))
    return replace(request, frames=tuple(frames))
