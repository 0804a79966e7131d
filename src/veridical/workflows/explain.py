"""`explain`: rescores a run's predictions under other protocol choices, to show their effects."""

import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from veridical.core.errors import InputError, ModelFailure, Skip
from veridical.core.model_types import ModelInfo, PredictDepth
from veridical.core.options import suggest_name
from veridical.core.progress import Progress
from veridical.data.sample import Sample
from veridical.engine.plan import Plan, make_plan
from veridical.engine.request import resolve_request
from veridical.engine.runner import execute_plan
from veridical.metrics.accuracy import compute_abs_rel, compute_depth_metrics
from veridical.models.adapters.hf_depth import CheckpointModel
from veridical.probes import Analysis, Measurement, ReportSection, Selection
from veridical.probes.accuracy.metric_specs import HEADLINES
from veridical.probes.accuracy.probe import Accuracy
from veridical.probes.accuracy.protocol import load_builtin_protocols
from veridical.probes.accuracy.published import TOLERANCE
from veridical.probes.accuracy.scoring import align_prediction, make_scoring_view, select_alignment
from veridical.probes.analysis import MetricSpec
from veridical.results.columns import drop_synthetic_rows
from veridical.results.run import Run, ensure_run
from veridical.stats.inference import estimate_difference
from veridical.stats.mean_statistics import mean
from veridical.workflows.stored_runs import (
    extend_import_path,
    resolve_data_source,
    resolve_options,
    restore_models,
)

AS_RUN = "as run"
MAX_CHANGE_COUNT = 3
VIEW_OPTIONS = ("depth", "shrink", "warp", "input_crop", "crop", "crop_of")
"""The protocol options that determine a `ScoringView`."""
METADATA_COLUMNS = {"model", "unit", "cluster", "failure"}

Overrides = dict[str, Any]


@dataclass(frozen=True)
class Explanation:
    """The values of one metric under alternative protocol choices.

    Attributes:
        figure: The metric's name.
        published: The target value, if any.
        table: One row per model and choice, with the columns `model`, `choice`, `changes` (their
            number; 0 for a whole protocol or the run's), `value`, `n`, `shift` (the paired
            difference from the run's value), `low`, `high` and `matches`.
    """

    figure: str
    published: float | None
    table: pd.DataFrame


def explain(
    run: Run | str | PathLike[str],
    *,
    published: float | None = None,
    figure: str = "abs_rel",
    models: object = None,
    options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Explanation:
    """Rescore a run's predictions, changing one choice at a time. Cached predictions are reused.

    One choice is a checkpoint's other `model.preprocessing`, which costs one pass per image.

    Args:
        run: A run with the accuracy probe, whose data has not moved.
        published: Also try up to three changes at once, and mark those within 0.003 of this value.
        figure: The name of the metric.
        models: Replacements for the run's models, as `audit` takes them. Required for a model that
            was made in Python, and for one that runs code if you did not make the run here.
        options: Model options, as `--set` takes them. Those that run code, such as `model.python`,
            are read from the run only if you made it here.
        progress: Show progress on standard error.
    """
    run = ensure_run(run)
    record = run.record
    if not (accuracy := next((p for p in record.probes if p.name == Accuracy.name), None)):
        raise InputError(f"{run.path} has no accuracy findings to explain")
    all_rows = run.rows(Accuracy.name)
    original = drop_synthetic_rows(all_rows)
    original = original[original["failure"].isna()]
    names = [m.name for m in HEADLINES if m.name in original and m.name != "boundary_f1"]
    if figure not in names:
        raise InputError(f"{figure} cannot be explained in this run; {suggest_name(figure, names)}")

    reporter = Progress(enabled=progress)
    scored = [model for model in record.models if model.label in set(original["model"])]
    restored, settings = restore_models(run, scored, models, reporter)
    settings |= resolve_options(run, "data", record.data.options) | dict(options or {})
    protocol_options = {
        k: v for k, v in accuracy.options.items() if k not in {"protocol", "published_figures"}
    }
    unit_names = set(all_rows["unit"])  # A subset of the selected units, after --until.
    max_change_count = 1 if published is None else MAX_CHANGE_COUNT

    def plan_rescoring(overrides: Overrides, change_count: int) -> Plan:
        probe = _Rescoring(**protocol_options, metric=figure, max_change_count=change_count)
        request = resolve_request(
            resolve_data_source(run), [probe], settings | overrides, record.limit
        )
        arguments = record.model_dump(include={"seed", "precision", "device"})
        plan = make_plan(restored, request, **arguments)
        return replace(plan, units=[item for item in plan.units if item.unit.name in unit_names])

    with extend_import_path(run):
        plan = plan_rescoring({}, max_change_count)
        # A run that recorded no preprocessing used transformers', which was then the default.
        keys = [f"model.{model.name}.preprocessing" for model in _list_checkpoints(plan)]
        if unrecorded := {key: "transformers" for key in keys if key not in settings}:
            settings |= unrecorded
            plan = plan_rescoring({}, max_change_count)
        rows = _rescore(plan, reporter)
        for name in ("authors", "transformers"):
            if labels := [
                model.name
                for model in _list_checkpoints(plan)
                if name in model.list_preprocessings() and name != model.get_preprocessing()
            ]:
                overrides = {f"model.{label}.preprocessing": name for label in labels}
                variant = _restrict_models(plan_rescoring(overrides, max_change_count - 1), labels)
                rows = _merge_choices(rows, _rescore(variant, reporter), f"preprocessing={name}")

    table = pd.DataFrame(_summarize(rows.merge(original[["model", "unit"]].drop_duplicates())))
    _require_original_values(table, original, figure)
    gaps = (table["value"] - (math.nan if published is None else published)).abs()
    return Explanation(figure, published, table.assign(matches=gaps <= TOLERANCE))


def _list_checkpoints(plan: Plan) -> list[CheckpointModel]:
    adapters = (getattr(model.adapter, "inner", model.adapter) for model in plan.models)
    return [adapter for adapter in adapters if isinstance(adapter, CheckpointModel)]


def _restrict_models(plan: Plan, labels: Sequence[str]) -> Plan:
    records = [model for model in plan.record.models if model.label in labels]
    return replace(
        plan,
        models=[model for model in plan.models if model.adapter.name in labels],
        record=plan.record.model_copy(update={"models": records}),
    )


def _rescore(plan: Plan, progress: Progress) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as directory:
        run = execute_plan(
            plan, Path(directory), resume=False, render_examples=False, progress=progress
        )
        return drop_synthetic_rows(run.rows(_Rescoring.name))


def _merge_choices(rows: pd.DataFrame, variant_rows: pd.DataFrame, change: str) -> pd.DataFrame:
    """Add the choice columns of `variant_rows`, with `change` prefixed to their names."""
    names = {
        name: change if name == AS_RUN else f"{change}, {name}"
        for name in variant_rows
        if name not in METADATA_COLUMNS
    }
    return rows.merge(variant_rows[["model", "unit", *names]].rename(columns=names), how="left")


class _Rescoring(Accuracy):
    """One metric under many protocol choices: one row per unit, and one column per choice."""

    name = "rescoring"
    analysis = Analysis([MetricSpec(AS_RUN, "As run", mean(AS_RUN), "{value}")])
    section = ReportSection("Rescoring")

    metric: str = "abs_rel"
    max_change_count: int = 1

    @property
    def selection(self) -> Selection:
        return Selection(required={"depth", "filled_depth"} if self._has_both_depths else {"depth"})

    def measure(self, sample: Sample, predict: PredictDepth) -> Measurement:
        base, info = self.get_protocol_options(), predict.model_info
        views, predictions, row = {}, {}, dict[str, float]()
        for choice, overrides in self._iterate_choices(sample, info):
            with_camera = overrides.pop("intrinsics", None)
            options = base.model_copy(update=overrides)
            view_key = tuple(getattr(options, name) for name in VIEW_OPTIONS)
            try:
                if view_key not in views:
                    views[view_key] = make_scoring_view(sample, options, scale_free=self.scale_free)
                view = views[view_key]
                if with_camera is None:
                    with_camera = self.list_variants(view, info)[0][1]
                key = (options.shrink, options.warp, options.input_crop, with_camera)
                if key not in predictions:
                    (predictions[key],) = predict(view.make_request(with_camera=with_camera))
                alignment = select_alignment(info.output, options, scale_free=self.scale_free)
                aligned = align_prediction(
                    predictions[key], view.ground_truth, options, alignment, sparse=self.sparse
                )
            except (ModelFailure, Skip, InputError):
                if choice == AS_RUN:
                    raise
                row[choice] = math.nan  # This choice is not applicable to this image.
                continue
            pair = aligned.depth, aligned.ground_truth
            row[choice] = (
                compute_abs_rel(*pair)
                if self.metric == "abs_rel"
                else compute_depth_metrics(*pair)[self.metric]
            )
        return Measurement([row])

    def _iterate_choices(self, sample: Sample, info: ModelInfo) -> Iterator[tuple[str, Overrides]]:
        """Yield the run's options, each combination of changes, and the dataset's protocols."""
        yield AS_RUN, {}
        family = self._family or {"nyu": "nyu", "garg": "kitti", "eigen": "kitti"}.get(self.crop)
        family = family or ("nyu" if sample.size == (480, 640) and not self.sparse else None)
        changes = list(self._iterate_changes(sample, info, family))
        for count in range(1, self.max_change_count + 1):
            for combination in combinations(changes, count):
                overrides = dict(combination)
                if len(overrides) == count and self._are_all_effective(overrides, info):
                    yield ", ".join(f"{k}={_format_value(v)}" for k, v in combination), overrides
        if not (family and self.max_change_count):
            return
        for protocol in load_builtin_protocols().values():
            if protocol.family == family.partition("-")[0]:
                overrides = protocol.options.diff_options(self)
                if not self._has_both_depths:
                    overrides.pop("depth", None)
                if overrides:
                    yield f"protocol {protocol.name}", overrides

    def _iterate_changes(
        self, sample: Sample, info: ModelInfo, family: str | None
    ) -> Iterator[tuple[str, Any]]:
        """Yield each (option, value) that is applicable and differs from the run's."""
        is_kitti = str(family).startswith("kitti")
        alignments = ["median", "depth", "disparity"]
        if info.output in ("metres", "scaled-depth"):
            alignments.append("scale")
        if info.output == "metres" and not self.scale_free:
            alignments.append("none")
        dataset_crops = ["garg", "eigen"] if is_kitti else ["nyu"] if family == "nyu" else []
        solvers = ["least-squares", "weighted-l1"]
        candidates: dict[str, Sequence[Any]] = {
            "alignment": alignments,
            "crop": ["none", *dataset_crops],
            "input_crop": ["none", "kitti"] if is_kitti else ["none"],
            "crop_of": ["input", "photo"],
            "warp": [None],
            "depth": ["raw", "filled"] if self._has_both_depths else [],
            "max_depth": [None, 50.0, 80.0] if is_kitti else [None, 5.0, 10.0],
            "range_applies": ["both", "neither"],
            "solver": solvers,
            "disparity_solver": solvers,
            "floor": ["farthest", "cap", "fixed"],
            "stride": [1],
        }
        current = self.model_dump()
        current["alignment"] = select_alignment(info.output, self, scale_free=self.scale_free)
        for name, values in candidates.items():
            yield from ((name, value) for value in values if value != current[name])
        if info.uses_camera and sample.camera and not info.requires_camera:
            yield "intrinsics", info.output == "metres"

    def _are_all_effective(self, overrides: Overrides, info: ModelInfo) -> bool:
        """Return whether each of `overrides` can affect the result, given the others."""
        options = self.get_protocol_options().model_copy(update=overrides)
        alignment = select_alignment(info.output, options, scale_free=self.scale_free)
        floor_differs = {self.floor, options.floor} != {"cap", "fixed"} or bool(options.max_depth)
        is_effective = {
            "solver": alignment in ("depth", "scale"),
            "disparity_solver": alignment == "disparity",
            "floor": alignment == "disparity" and floor_differs,
            "crop_of": options.input_crop != "none" and options.crop != "none",
        }
        return all(is_effective.get(name, True) for name in overrides)


def _format_value(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def _summarize(rows: pd.DataFrame) -> Iterator[dict[str, Any]]:
    choices = [str(name) for name in rows if name not in METADATA_COLUMNS]
    for model, table in rows[rows["failure"].isna()].groupby("model", sort=False):
        clusters, baseline = table["cluster"].to_numpy(str), table[AS_RUN].to_numpy(float)
        for choice in choices:
            values = table[choice].to_numpy(float, na_value=np.nan)
            if valid_count := int(np.isfinite(values).sum()):
                shift = estimate_difference(mean("x"), {"x": values}, {"x": baseline}, clusters)
                yield {
                    "model": model,
                    "choice": choice,
                    "changes": choice.count("=") + choice.count(", protocol "),
                    "value": float(np.nanmean(values)),
                    "n": valid_count,
                    "shift": shift.value,
                    "low": shift.low,
                    "high": shift.high,
                }


def _require_original_values(table: pd.DataFrame, original: pd.DataFrame, metric: str) -> None:
    """Raise `InputError` unless rescoring with the run's options reproduces the stored values."""
    stored = original[original["headline"].eq(True)].groupby("model")[metric].mean()
    actual = {row["model"]: row["value"] for _, row in table.iterrows() if row["choice"] == AS_RUN}
    for model, expected in stored.items():
        if not math.isclose(actual.get(model, math.nan), expected, rel_tol=0.005, abs_tol=1e-6):
            raise InputError(
                f"{model} no longer reproduces the run's {metric} of {expected:.4g}: "
                "the model or the data has changed"
            )
