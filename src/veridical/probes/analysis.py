"""How a probe's rows become findings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import pandas as pd

from veridical.results.findings import Finding, NumberStyle, Verdict
from veridical.results.visualizations import RowFilter, filter_rows
from veridical.stats.mean_statistics import Statistic
from veridical.stats.pooled_statistics import PooledStatistic


@dataclass(frozen=True)
class MetricSpec:
    """The definition of a finding. The engine adds its interval and its paired comparisons.

    Attributes:
        name: The finding's name.
        title: Its label in tables.
        statistic: How it is computed from the rows. A pooled statistic may return several groups.
        sentence: A format string that explains it. `{value}` is the number; columns may be named.
        style: How the number is formatted.
        group_by: Columns. Each combination of their values gets its own finding.
        row_filter: Which rows to use.
        cluster_column: The column that identifies each row's independent unit.
        comparable_by: The column that names the rows' alignment. Two models are compared under the
            least one that both have, among these rows and those marked `variant`, or not at all.
        better: The better direction, if there is one. `compare` checks these for regressions.
        tested: Test the value against 0.
        optional: A model without matching rows gets no finding, instead of an undefined one.
        rank_test: Use Wilcoxon's test on the statistic's first term instead of Student's.
        about: "one" model; "two", where the second model's columns start with `other_`; or "all",
            whose rows `Analysis.finalize_rows` adds under the label `ALL_MODELS`.
        compared: Which pairs of models get a paired difference. "same-space" requires that both
            predict disparity, or both predict depth.
    """

    name: str
    title: str
    statistic: Statistic | PooledStatistic
    sentence: str
    style: NumberStyle = "number"
    group_by: tuple[str, ...] = ()
    row_filter: RowFilter = None
    cluster_column: str = "cluster"
    comparable_by: str | None = None
    better: Literal["lower", "higher"] | None = None
    tested: bool = False
    optional: bool = False
    rank_test: bool = False
    about: Literal["one", "two", "all"] = "one"
    compared: Literal["always", "same-space", "never"] = "always"


@dataclass(frozen=True)
class Analysis:
    """The statistics of a probe.

    Attributes:
        metrics: The findings to compute. The first is the headline.
        judge: Returns a verdict from one model's findings, by `Finding.key`. It is called only if
            the headline has an interval.
        finalize_rows: Adds the rows and columns that depend on all units or all models, and sets
            the order of the rows, which the findings follow. At least one row is not a failure.
        may_be_unparsed: Selects the rows whose `reply` may be unparsed without failing a gate.
    """

    metrics: Sequence[MetricSpec]
    judge: Callable[[Mapping[str, Finding]], Verdict | None] | None = None
    finalize_rows: Callable[[pd.DataFrame], pd.DataFrame] | None = None
    may_be_unparsed: RowFilter = None

    def select_responses(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the `rows` that hold a VLM response which must be parsed."""
        if not {"reply", "parsed"} <= set(rows):
            return rows.head(0)
        responses = rows.dropna(subset="reply")
        if not self.may_be_unparsed:
            return responses
        return responses.drop(filter_rows(responses, self.may_be_unparsed).index)
