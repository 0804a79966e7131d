"""Executes a plan: measures the units with each model, and writes the run directory."""

import gc
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

import pandas as pd

from veridical.core.errors import InputError
from veridical.core.progress import Progress
from veridical.data.selection import SelectedUnit
from veridical.engine.aggregation import add_verdicts, aggregate_findings, apply_bonferroni
from veridical.engine.crashes import CrashLog
from veridical.engine.early_stopping import StoppingRule, shuffle_units
from veridical.engine.examples import select_examples
from veridical.engine.executor import (
    ActivityCallback,
    Executor,
    ExecutorFactory,
    ResultCallback,
    open_local_executor,
)
from veridical.engine.journal import Journal, UnitResult
from veridical.engine.plan import Plan
from veridical.engine.predictor import ResolvedModel
from veridical.engine.resumption import (
    has_retryable_inputs,
    make_fingerprint_lookup,
    require_only_repairs,
)
from veridical.engine.row_table import build_row_table, find_inversion_error
from veridical.probes.base import Probe
from veridical.results.findings import Findings
from veridical.results.run import (
    FINDINGS_FILE,
    RECORD_FILE,
    REPORT_FILE,
    ROWS_DIRECTORY,
    VISUALIZATIONS_DIRECTORY,
    Run,
)
from veridical.results.run_directory import (
    JOURNAL_FILE,
    RunDirectory,
    get_default_directory,
    lock_run_directory,
)
from veridical.results.schema import (
    EarlyStoppingRecord,
    ModelRecord,
    PassCounts,
    ReferenceOutput,
    RunRecord,
    SkippedInput,
)
from veridical.results.visualizations import ExampleGrid, Visualizations
from veridical.stats.stopping import schedule_looks, should_stop


def execute_plan(
    plan: Plan,
    output_directory: Path | None,
    *,
    resume: bool,
    progress: Progress,
    executor_factory: ExecutorFactory = open_local_executor,
    render_examples: bool = True,
) -> Run:
    """Execute `plan`, or continue it if `output_directory` holds part of it. Write no report.

    With `resume`, failed and unreadable inputs are measured again, also in a finished run.
    A caller that needs only rows and findings can turn `render_examples` off.
    """
    path = output_directory or get_default_directory(plan.record, resume=resume)
    current = plan.record.model_copy(update={"origin": _get_relative_cwd(path)})
    with lock_run_directory(path, current, resume=resume) as (directory, earlier):
        record = earlier or current
        runner = _Runner(plan, directory, progress, executor_factory)
        if record.complete:
            directory.keep_work_directory = (directory.work_directory / JOURNAL_FILE).exists()
            run = Run(path, record)
            if not (resume and (directory.has_journal() or has_retryable_inputs(run))):
                runner.verify_models(record)
                progress.log(f"{path} holds this run already, so nothing was measured again")
                return run
        journal_path = path / directory.get_state_name(JOURNAL_FILE)
        with (
            closing(Journal(journal_path, make_fingerprint_lookup(plan))) as journal,
            closing(CrashLog(directory)) as crashes,
        ):
            require_only_repairs(record, current, journal, path)
            was_unused = journal.has_only_skips() and not record.complete
            if resume and (retry_count := journal.discard_retryable()):
                noun = "input" if retry_count == 1 else "inputs"
                progress.log(f"Retrying {retry_count:,} failed or unreadable {noun}")
            directory.keep_work_directory = True
            try:
                record = runner.run(record, journal, crashes, render_examples=render_examples)
            except BaseException:
                if was_unused and journal.has_only_skips():
                    directory.abandon()
                raise
        directory.finish_run(keep_state=bool(journal.retryable_keys))
    return Run(path, record)


def _get_relative_cwd(directory: Path) -> str:
    try:
        return os.path.relpath(Path.cwd(), directory.resolve())
    except ValueError:  # They are on different drives.
        return str(Path.cwd())


@dataclass
class _Runner:
    """Runs the models of a plan one at a time, so that only one is in memory."""

    plan: Plan
    directory: RunDirectory
    progress: Progress
    executor_factory: ExecutorFactory

    def verify_models(self, record: RunRecord) -> None:
        """Raise `InputError` if a model has changed since the finished run in `record`."""
        for model, model_record in zip(self.plan.models, record.models, strict=True):
            if model_record.reference:
                with self._open_executor(model, lambda _unit, _change: None) as executor:
                    self._verify_reference(executor, model_record.label, model_record.reference)
                gc.collect()

    def run(
        self, record: RunRecord, journal: Journal, crashes: CrashLog, *, render_examples: bool
    ) -> RunRecord:
        """Measure what `journal` lacks. A finished run stays valid until all of it is measured."""
        self._journal, self._crashes, self._is_retry = journal, crashes, record.complete
        self._examples = defaultdict[str, list[ExampleGrid]](list)
        self._model_errors: dict[str, str] = {}
        start_seconds = time.perf_counter()
        inputs = {"data": self.plan.record.data, "probes": self.plan.record.probes}
        origin = _get_relative_cwd(self.directory.path)
        record = record.model_copy(update=inputs | {"origin": origin, "complete": False})
        models = list(record.models)
        for index, model in enumerate(self.plan.models):
            if index:
                gc.collect()  # Reference cycles would keep the previous network in memory.
            models[index] = self._audit_model(model, models[index], render_examples)
            if not self._is_retry or index == len(models) - 1:
                self.directory.write(RECORD_FILE, record.model_copy(update={"models": models}))

        (self.directory.path / REPORT_FILE).unlink(missing_ok=True)
        self._write_results(models)
        update = {"models": models, "skipped": self._list_skipped(), "complete": True}
        record = record.model_copy(update=update | {"seconds": time.perf_counter() - start_seconds})
        self.directory.write(RECORD_FILE, record)
        return record

    @contextmanager
    def _open_executor(
        self, model: ResolvedModel, on_activity: ActivityCallback
    ) -> Iterator[Executor]:
        """Open an executor, and delete its temporary cache once the model is done."""
        cache_directory = self.directory.work_directory / "answers"
        probes, seed = self.plan.list_probes(model), self.plan.record.seed
        with self.executor_factory(
            model, probes, seed, cache_directory, self.progress.log, on_activity
        ) as executor:
            yield executor
        shutil.rmtree(cache_directory, ignore_errors=True)

    def _audit_model(
        self, model: ResolvedModel, record: ModelRecord, render_examples: bool
    ) -> ModelRecord:
        label, probes = record.label, self.plan.list_probes(model)
        probe_names = {probe.name for probe in probes}
        units = [unit for unit in self.plan.units if probe_names.intersection(unit.probe_names)]
        done_count = len(units) - sum(1 for _ in self._iterate_pending(label, units, probes))
        if 0 < done_count < len(units):
            self.progress.log(f"Continuing {label} after {done_count:,} of {len(units):,} inputs")

        with self._open_executor(model, partial(self._crashes.update_activity, label)) as executor:
            reference = record.reference or self._get_journal_reference(label)
            if reference and not self._verify_reference(executor, label, reference):
                reference = None
            with self.progress.show_bar(label, total=len(units), completed=done_count) as advance:

                def record_results(results: Sequence[UnitResult]) -> None:
                    for result in results:
                        self._journal.add(result)
                    advance()

                measure = partial(self._measure_units, executor, label, record_results)
                stops = {}
                if self.plan.stopping_rule:
                    stops = self._measure_until(self.plan.stopping_rule, label, probes, measure)
                else:
                    measure(units, probes)
            self._require_tested_input()
            self._check_output_kind(record, probes)
            passes, runtime_info = executor.get_usage()
            if render_examples:
                self._render_examples(executor, label, probes)
        reference = reference or self._get_journal_reference(label)
        update: dict[str, object] = {"drawn": stops, "reference": reference}
        if not record.facts or passes != PassCounts():
            update |= {"passes": passes, "resumed": done_count, "facts": runtime_info}
        return record.model_copy(update=update)

    def _get_journal_reference(self, label: str) -> ReferenceOutput | None:
        stored = self._journal.references.get(label)
        return ReferenceOutput.model_validate(stored) if stored else None

    def _verify_reference(self, executor: Executor, label: str, reference: ReferenceOutput) -> bool:
        """Reject a model that no longer returns `reference`. Return False if its input changed."""
        unit = next(unit for unit in self.plan.units if unit.unit.name == reference.unit)
        verification = executor.verify_reference(reference, unit)
        if verification == "changed":
            raise InputError(
                f"{label} has changed since the run in {self.directory.path}, as its output for "
                f"{reference.unit} now differs: choose another --out, or delete that run"
            )
        if verification == "nondeterministic":
            self.progress.log(
                f"{label} is nondeterministic, so a change within its noise cannot be detected"
            )
        return verification != "unavailable"

    def _iterate_pending(
        self, label: str, units: Sequence[SelectedUnit], probes: Sequence[Probe]
    ) -> Iterator[SelectedUnit]:
        """Yield the unfinished `units`, each restricted to the `probes` that the journal lacks."""
        probe_names = {probe.name for probe in probes}
        for unit in units:
            pending = tuple(
                name
                for name in unit.probe_names
                if name in probe_names and (label, name, unit.unit.name) not in self._journal
            )
            if pending:
                yield unit if pending == unit.probe_names else replace(unit, probe_names=pending)

    def _measure_units(
        self,
        executor: Executor,
        label: str,
        on_result: ResultCallback,
        units: Sequence[SelectedUnit],
        probes: Sequence[Probe],
    ) -> None:
        """Measure the pending `units`. Those in flight when a process died run first, alone."""
        suspects = [unit for unit in units if self._crashes.is_suspect(label, unit.unit.name)]
        for unit in self._iterate_pending(label, suspects, probes):
            name = unit.unit.name
            if failure := self._crashes.get_failure(label, name, is_retry=self._is_retry):
                self.progress.log(f"On {name}, {label} {failure}, which is recorded as a failure")
                on_result(
                    [UnitResult(label, probe, name, failure=failure) for probe in unit.probe_names]
                )
                continue
            self.progress.log(
                f"An earlier audit died while {label} was running on {name}, which now runs alone. "
                "If this audit dies too, the next --resume records that input as a failure"
            )
            with self._crashes.isolate_unit(label, name):
                executor.measure_all([unit], on_result)
        executor.measure_all(self._iterate_pending(label, units, probes), on_result)

    def _measure_until(
        self,
        rule: StoppingRule,
        label: str,
        probes: Sequence[Probe],
        measure: Callable[[Sequence[SelectedUnit], Sequence[Probe]], None],
    ) -> dict[str, EarlyStoppingRecord]:
        """Measure shuffled units until each probe meets `rule`, and return where each stopped.

        Each interim look uses a fixed prefix of the order, so timing or resuming moves no stop.
        """
        order, active_probes = shuffle_units(self.plan.units, self.plan.record.seed), list(probes)
        history = defaultdict[str, list[bool]](list)
        stops: dict[str, EarlyStoppingRecord] = {}
        start = 0
        for end in schedule_looks(rule.fewest, len(order)):
            measure(order[start:end], active_probes)
            for probe in [*active_probes]:
                is_assigned = [probe.name in unit.probe_names for unit in order]
                unit_count = sum(is_assigned[:end])
                if probe.name not in stops or unit_count > stops[probe.name].units:
                    is_met = rule.is_met(probe, self._build_rows(probe, [label], order[:end]))
                    history[probe.name].append(is_met)
                    stops[probe.name] = EarlyStoppingRecord(
                        units=unit_count, of=sum(is_assigned), reached=is_met
                    )
                if should_stop(history[probe.name]):
                    active_probes.remove(probe)
                    for unit in order[end:]:  # A retry can move the stop before measured units.
                        self._journal.discard((label, probe.name, unit.unit.name))
            start = end
        return stops

    def _require_tested_input(self) -> None:
        if self._journal.has_only_skips():
            first = next(skip for skip in self._list_skipped() if skip.probe)
            other_count = len(self.plan.units) - 1
            suffix = f", and the other {other_count:,} were skipped too" if other_count else ""
            raise InputError(f"nothing could be tested: {first.unit}: {first.reason}{suffix}")

    def _check_output_kind(self, model: ModelRecord, probes: Sequence[Probe]) -> None:
        """Fail a model's results in every probe if the data contradicts its output kind."""
        results = (
            result
            for probe in probes
            if probe.selection.layers & {"depth", "filled_depth", "twin"}
            for unit in self.plan.units
            if (result := self._journal.read((model.label, probe.name, unit.unit.name)))
        )
        if error := find_inversion_error(results, model.label, model.output):
            self._model_errors[model.label] = error

    def _render_examples(self, executor: Executor, label: str, probes: Sequence[Probe]) -> None:
        units = {unit.unit.name: unit for unit in self.plan.units}
        for probe in probes:
            rows = self._build_rows(probe, [label], self.plan.units)
            for example in select_examples(probe, rows):
                grid, files = executor.render_example(probe.name, example, units[example.unit])
                for name, content in files.items():
                    self.directory.write(name, content)
                if grid.panels:
                    self._examples[probe.name].append(grid)

    def _write_results(self, models: Sequence[ModelRecord]) -> None:
        findings = []
        for probe in self.plan.probes:
            labels = self.plan.list_model_labels(probe)
            rows = self._build_rows(probe, labels, self.plan.units)
            visualizations = Visualizations(
                charts=list(probe.section.charts),
                strips=self._examples[probe.name],
                literature=list(probe.section.human_baselines),
            )
            parquet = rows.to_parquet(index=False)
            self.directory.write(f"{ROWS_DIRECTORY}/{probe.name}.parquet", parquet)
            self.directory.write(f"{VISUALIZATIONS_DIRECTORY}/{probe.name}.json", visualizations)
            probe_models = [model for model in models if model.label in labels]
            findings += aggregate_findings(probe, rows, probe_models, self.plan.record.data)
        corrected, judged = apply_bonferroni(findings), []
        for probe in self.plan.probes:
            probe_findings = [finding for finding in corrected if finding.probe == probe.name]
            judged += add_verdicts(probe, probe_findings)
        self.directory.write(FINDINGS_FILE, Findings(findings=judged))

    def _build_rows(
        self, probe: Probe, labels: Sequence[str], units: Sequence[SelectedUnit]
    ) -> pd.DataFrame:
        has_synthetic, errors = bool(self.plan.record.data.rendered), self._model_errors
        return build_row_table(
            self._journal, probe, labels, units, has_synthetic=has_synthetic, model_errors=errors
        )

    def _list_skipped(self) -> list[SkippedInput]:
        skipped = list(self.plan.record.skipped)
        for probe in self.plan.probes:
            labels = self.plan.list_model_labels(probe)
            labels_by_cause = defaultdict(list)
            for label, unit in product(labels, self.plan.units):
                key = label, probe.name, unit.unit.name
                if (reason := self._journal.skips.get(key)) and (result := self._journal.read(key)):
                    labels_by_cause[result.unit, reason, result.not_applicable].append(label)
            skipped += [
                SkippedInput(
                    unit=name,
                    probe=probe.name,
                    reason=reason,
                    not_applicable=not_applicable,
                    models=None if skipped_labels == labels else skipped_labels,
                )
                for (name, reason, not_applicable), skipped_labels in labels_by_cause.items()
            ]
        return skipped
