"""Builds a probe's table of rows from the journal, and detects results that must be discarded."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import pandas as pd

from veridical.data.selection import SelectedUnit
from veridical.engine.journal import Journal, UnitResult
from veridical.probes.base import Probe
from veridical.results.columns import CORRELATION_COLUMN, NEGATIVE_SCALE_FAILURE, RENDERED_COLUMN

KEY_COLUMNS = ["model", "unit", "cluster", "failure"]
MAX_INVERTED_CORRELATION = -0.2
MIN_INVERTED_FRACTION, MIN_INVERTED_COUNT = 0.75, 2


def build_row_table(
    journal: Journal,
    probe: Probe,
    labels: Sequence[str],
    units: Sequence[SelectedUnit],
    *,
    has_synthetic: bool,
    model_errors: Mapping[str, str],
) -> pd.DataFrame:
    """Return the recorded rows in the order of `labels` and `units`, not that of completion.

    `has_synthetic` adds a column that marks synthetic units. `model_errors` maps a model's label
    to a failure that replaces all of its rows.
    """

    def iterate_rows() -> Iterator[dict[str, Any]]:
        for label, selected in product(labels, units):
            result = journal.read((label, probe.name, selected.unit.name))
            if result is None or result.skipped:
                continue
            failure = model_errors.get(label, result.failure)
            values = label, result.unit, selected.cluster, failure
            keys: dict[str, Any] = dict(zip(KEY_COLUMNS, values, strict=True))
            if has_synthetic:
                keys[RENDERED_COLUMN] = selected.unit.rendered
            yield from [keys] if failure else (keys | row for row in result.rows)

    table = _build_dataframe(iterate_rows()).astype({"failure": "string"})
    finalize = probe.analysis.finalize_rows
    return finalize(table) if finalize and table["failure"].isna().any() else table


def _build_dataframe(rows: Iterable[dict[str, Any]]) -> pd.DataFrame:
    """Accumulate `rows` by column, since a list of dictionaries takes several times the memory."""
    columns: dict[str, list[Any]] = {name: [] for name in KEY_COLUMNS}
    for row_index, row in enumerate(rows):
        for name in row:
            if name not in columns:
                columns[name] = [math.nan] * row_index
        for name, cells in columns.items():
            cells.append(row.get(name, math.nan))
    return pd.DataFrame(
        {name: pd.Series(columns.pop(name), dtype=object).infer_objects() for name in [*columns]}
    )


def find_inversion_error(results: Iterable[UnitResult], label: str, output: str) -> str | None:
    """Return a failure message if a model's depth is declared as disparity, or the reverse.

    Args:
        results: The model's results, from any probes.
        label: The model's label.
        output: Its declared output kind.
    """
    is_inverted: dict[str, bool] = {}
    for result in results:
        correlation = result.rows[0].get(CORRELATION_COLUMN, math.nan) if result.rows else math.nan
        if not math.isnan(correlation):
            is_inverted[result.unit] = correlation < MAX_INVERTED_CORRELATION
        elif result.failure == NEGATIVE_SCALE_FAILURE:
            is_inverted.setdefault(result.unit, True)
    inverted_count = sum(is_inverted.values())
    if inverted_count < max(MIN_INVERTED_COUNT, MIN_INVERTED_FRACTION * len(is_inverted)):
        return None
    expected = "depth, scaled-depth or metres" if output == "disparity" else "disparity"
    return (
        f"is anti-correlated with the ground truth on {inverted_count:,} of {len(is_inverted):,} "
        f"inputs, so near and far are swapped and its output kind is not {output}; set "
        f"model.{label}.output to {expected}, or check that the ground truth is not disparity"
    )
