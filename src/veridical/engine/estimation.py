"""Selects the rows of a metric, and estimates it, or its paired difference between two models."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from veridical.probes.analysis import MetricSpec
from veridical.results.alignments import get_label, name_selection, select_alignments, split_rows
from veridical.results.columns import drop_synthetic_rows
from veridical.results.visualizations import filter_rows
from veridical.stats import inference
from veridical.stats.inference import Estimate
from veridical.stats.mean_statistics import Statistic
from veridical.stats.pooled_statistics import Group, PooledStatistic


class _LazyColumns(dict[str, NDArray[Any]]):
    """A table's columns as arrays, converted on first access. A missing column is all NaN."""

    def __init__(self, table: pd.DataFrame, dtype: type | None = np.float64) -> None:
        self._table, self._dtype = table, dtype

    def __missing__(self, column: str) -> NDArray[Any]:
        cells = self._table.get(column, pd.Series(np.nan, self._table.index))
        self[column] = cells.to_numpy(self._dtype, na_value=np.nan)
        return self[column]


def find_failed_units(rows: pd.DataFrame) -> set[str]:
    """Return the names of the units that have a failure in `rows`."""
    return set(rows.loc[rows["failure"].notna(), "unit"])


def select_metric_rows(metric: MetricSpec, rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that `metric` is computed from."""
    valid_rows = _filter_valid_rows(metric, rows)
    # Synthetic images must not replace real ones on which the model failed.
    return drop_synthetic_rows(valid_rows) if _has_valid_output(rows) else valid_rows.head(0)


def estimate_metric(
    metric: MetricSpec, rows: pd.DataFrame
) -> Iterator[tuple[Group, Estimate, pd.DataFrame]]:
    """Yield each group of one model's `rows`, with its estimate of `metric` and its rows."""
    groups = [*_split_groups(metric, rows)]
    if not metric.group_by:  # The synthetic rows that the headline excludes form their own group.
        synthetic_rows = _filter_valid_rows(metric, rows).drop(groups[0][1].index)
        if len(synthetic_rows):
            groups.append(({"images": "rendered"}, synthetic_rows))
    for group, table in groups:
        if len(table):
            for subgroup, estimate in _estimate_statistic(metric, table):
                yield group | subgroup, estimate, table
        elif not metric.optional:
            if _has_valid_output(rows):
                reason = metric.statistic.undefined
            else:
                reason = (
                    "the model failed on every input" if len(rows) else "no input could be tested"
                )
            yield group, Estimate(None, 0, 0, reason=reason), table


def compute_signed_rank_p(metric: MetricSpec, table: pd.DataFrame) -> float | None:
    """Return the p-value of Wilcoxon's signed-rank test, for a `metric` that is a mean."""
    values = cast("Statistic", metric.statistic).terms(_LazyColumns(table))[0]
    return inference.run_signed_rank_test(values, table[metric.cluster_column].to_numpy(str))


def estimate_differences(
    metric: MetricSpec, first: pd.DataFrame, second: pd.DataFrame, outputs: tuple[str, str]
) -> Iterator[tuple[Group, Estimate, str | None]]:
    """Estimate `metric` on `first` minus `second`, or on both jointly, for each shared group.

    `outputs` holds the output kinds of the two models. Each estimate is yielded with the weakest
    alignment that suits both.
    """
    second_groups = list(_split_groups(metric, second))
    for group, first_table in _split_groups(metric, first):
        for second_table in (table for key, table in second_groups if key == group):
            tables, alignment, reason = [first_table, second_table], None, None
            defaults = [get_alignment(metric, table) for table in tables]
            if metric.comparable_by in group:  # The group itself names the alignment.
                alignment = defaults[0]
            elif metric.comparable_by and all(defaults):
                splits = [
                    split_rows(table, rows, metric.comparable_by)
                    for table, rows in zip(tables, (first, second), strict=True)
                ]
                if selection := select_alignments([list(split) for split in splits]):
                    tables = [split[name] for split, name in zip(splits, selection, strict=True)]
                    alignment = name_selection(selection)
                else:
                    reason = (
                        f"they share no alignment: {' against '.join(map(get_label, defaults))}"
                    )
            if metric.compared == "same-space" and outputs.count("disparity") == 1:
                reason = f"one predicts {outputs[0]} and the other {outputs[1]}"
            for subgroup, estimate in _estimate_paired(metric, *tables):
                if reason:
                    counts = estimate.row_count, estimate.cluster_count
                    estimate = Estimate(None, *counts, reason=reason)
                yield group | subgroup, estimate, alignment


def get_alignment(metric: MetricSpec, table: pd.DataFrame) -> str | None:
    """Return the alignment of a metric's rows in `table`, or None if they record none."""
    if not metric.comparable_by or metric.comparable_by not in table or table.empty:
        return None
    alignment = table[metric.comparable_by].iloc[0]
    return alignment if isinstance(alignment, str) else None


def _has_valid_output(rows: pd.DataFrame) -> bool:
    return bool(drop_synthetic_rows(rows)["failure"].isna().any())


def _filter_valid_rows(metric: MetricSpec, rows: pd.DataFrame) -> pd.DataFrame:
    return filter_rows(rows[rows["failure"].isna()], metric.row_filter)


def _split_groups(metric: MetricSpec, rows: pd.DataFrame) -> Iterator[tuple[Group, pd.DataFrame]]:
    rows = select_metric_rows(metric, rows)
    if not metric.group_by:
        yield {}, rows
    elif len(rows) and set(metric.group_by) <= set(rows):
        for values, table in rows.groupby(list(metric.group_by), sort=False):
            yield dict(zip(metric.group_by, map(_normalize_key, values), strict=True)), table


def _normalize_key(value: object) -> Any:
    """Return a Python scalar, undoing the integer-to-float cast that a failure's NaN causes."""
    item = np.asarray(value).item()
    return int(item) if isinstance(item, float) and item.is_integer() else item


def _estimate_statistic(
    metric: MetricSpec, table: pd.DataFrame, baseline: pd.DataFrame | None = None
) -> Iterator[tuple[Group, Estimate]]:
    """Estimate the statistic on `table`, minus that on the paired rows of `baseline` if given."""
    statistic, clusters = metric.statistic, table[metric.cluster_column].to_numpy(str)
    if isinstance(statistic, PooledStatistic):
        baseline_columns = None if baseline is None else _LazyColumns(baseline, None)
        yield from statistic.estimate_groups(clusters, _LazyColumns(table, None), baseline_columns)
    elif baseline is None:
        yield {}, inference.estimate_statistic(statistic, _LazyColumns(table), clusters)
    else:
        first, second = _LazyColumns(table), _LazyColumns(baseline)
        yield {}, inference.estimate_difference(statistic, first, second, clusters)


def _estimate_paired(
    metric: MetricSpec, first: pd.DataFrame, second: pd.DataFrame
) -> Iterator[tuple[Group, Estimate]]:
    """Compare the units that are in both tables, pairing the rows of a unit by position."""
    statistic = metric.statistic
    inputs = list(statistic.required_columns) if isinstance(statistic, PooledStatistic) else []
    if not inputs and first["unit"].tolist() == second["unit"].tolist():
        second = second.set_axis(first.index)  # The usual case needs no join, which is slow.
    else:
        first, second = (
            table.assign(row_in_unit=table.groupby("unit").cumcount())
            .set_index(["unit", "row_in_unit"])
            .dropna(subset=table.columns.intersection(inputs))
            for table in (first, second)
        )
        first, second = first.align(second, join="inner", axis=0)
    if first.empty:
        if not metric.optional:
            yield {}, Estimate(None, 0, 0, reason="no input has a valid output from both")
    elif metric.about == "two":
        yield from _estimate_statistic(metric, first.join(second.add_prefix("other_")))
    else:
        yield from _estimate_statistic(metric, first, second)
