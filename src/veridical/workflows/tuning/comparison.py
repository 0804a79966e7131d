"""Compares each metric before and after tuning, paired over the test images."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

import pandas as pd

from veridical.probes.common.ground_truth import SURFACE_LABELS
from veridical.results.columns import drop_synthetic_rows
from veridical.results.run import Run
from veridical.stats.inference import Estimate, adjust_for_selection, estimate_statistic
from veridical.stats.mean_statistics import relative_change
from veridical.workflows.tuning.options import Objective
from veridical.workflows.tuning.perturbations import TRAINING_CONDITION

UNTUNED, TUNED = "untuned", "tuned"
IMAGE_KEY = ["unit", "cluster"]


@dataclass(frozen=True)
class _MetricChange:
    """A metric's mean before and after tuning, and its relative change."""

    label: str
    before: float
    after: float
    change: Estimate


def build_comparison_table(run: Run, objective: Objective) -> pd.DataFrame:
    """Return the columns figure, before, after, change, low, high, n and clusters."""
    metrics = _compare_mirrors(run) if objective == "mirrors" else _compare_edges(run)
    rows = [
        asdict(metric) | asdict(metric.change)
        for metric in metrics
        if metric.change.value is not None
    ]
    columns = ["label", "before", "after", "value", "low", "high", "row_count", "cluster_count"]
    table = pd.DataFrame(rows, columns=columns).astype({"low": float, "high": float})
    return table.rename(
        columns={
            "label": "figure",
            "value": "change",
            "row_count": "n",
            "cluster_count": "clusters",
        }
    )


def _compare_mirrors(run: Run) -> Iterator[_MetricChange]:
    rows = _read_rows(
        run, "surfaces", "surface", "class", "plane_error", "planarity", "masked_error"
    )
    mirrors = rows[rows["surface"] == "mirror"]
    yield _compare("Mirror AbsRel against the plane", mirrors, "plane_error")
    yield _compare("Mirror planarity", mirrors, "planarity")

    others = rows[rows["class"].notna() & ~rows["class"].isin(SURFACE_LABELS["mirror"])]
    if len(others):
        by_image = others.groupby(["model", *IMAGE_KEY], as_index=False)
        sums = by_image[["error_sum", "measured"]].sum()
        sums["error"] = sums["error_sum"] / sums["measured"]
        yield _compare("AbsRel of all other pixels", sums, "error")
        yield from _find_worst_class(others[others["named"].astype(bool)])

    untuned = mirrors[mirrors["model"] == UNTUNED]
    masked = untuned.assign(model=TUNED, plane_error=untuned["masked_error"])
    yield _compare(
        "Mirror AbsRel, untuned with a mask", pd.concat([untuned, masked]), "plane_error"
    )


def _find_worst_class(rows: pd.DataFrame) -> Iterator[_MetricChange]:
    """Yield the worst class that has an interval, with the interval adjusted for selection."""
    candidates = []
    for name, class_rows in rows[rows["measured"] > 0].groupby("class"):
        # Pixels have equal weight, as in the audit's per-class metric.
        errors = class_rows["error_sum"] / class_rows["measured"].mean()
        metric = _compare(f"Worst class: {name}", class_rows.assign(error=errors), "error")
        if metric.change.low is not None:
            candidates.append(metric)
    if candidates:
        worst = max(candidates, key=lambda metric: metric.change.value or 0)
        yield replace(
            worst, change=adjust_for_selection(worst.change, len(candidates), lower_bound=-1)
        )


def _compare_edges(run: Run) -> Iterator[_MetricChange]:
    rows = _read_rows(run, "perturbations", "condition", "rmse")
    is_trained = rows["condition"] == TRAINING_CONDITION
    held_out = rows[~is_trained]
    other_edges = held_out[held_out["condition"] != "noise"]
    yield _compare(f"RMSE, {TRAINING_CONDITION} (trained on)", rows[is_trained], "rmse")
    yield _compare("RMSE, all other false edges", other_edges, "rmse")
    for condition, condition_rows in held_out.groupby("condition", sort=False):
        yield _compare(f"RMSE, {condition}", condition_rows, "rmse")
    if any(probe.name == "accuracy" for probe in run.record.probes):
        clean = _read_rows(run, "accuracy", "boundary_f1", "abs_rel", "headline")
        clean = clean[clean["headline"].astype(bool)]
        yield _compare("Clean boundary F1", clean, "boundary_f1")
        yield _compare("Clean AbsRel", clean, "abs_rel")


def _read_rows(run: Run, probe: str, *columns: str) -> pd.DataFrame:
    """Return the rows without a failure. Any of `columns` that is missing is filled with NaN."""
    rows = drop_synthetic_rows(run.rows(probe))
    return rows[rows["failure"].isna()].reindex(columns=[*dict.fromkeys([*rows, *columns])])


def _compare(label: str, rows: pd.DataFrame, column: str) -> _MetricChange:
    means = rows.groupby([*IMAGE_KEY, "model"])[column].mean().unstack()
    paired = means.reindex(columns=[UNTUNED, TUNED]).dropna()
    change = estimate_statistic(
        relative_change(TUNED, UNTUNED),
        {model: paired[model].to_numpy(float) for model in (UNTUNED, TUNED)},
        paired.index.get_level_values("cluster").to_numpy(str),
    )
    return _MetricChange(label, paired[UNTUNED].mean(), paired[TUNED].mean(), change)
