"""The schema of `findings.json`: metric values with intervals, tests and verdicts."""

import math
from typing import Literal

from pydantic import ConfigDict, Field

from veridical.results.schema import StoredModel
from veridical.stats.pooled_statistics import Group

SIGNIFICANCE_LEVEL = 0.05
MIN_SCIENTIFIC = 1e6
"""The smallest magnitude that is formatted in scientific notation."""

ALL_MODELS = "all models"
"""The `model` of a row or a finding that pools all models of a run."""

NumberStyle = Literal["number", "ratio", "share", "change", "points"]
PERCENT_STYLES = ("share", "change", "points")


class PublishedValue(StoredModel):
    """A value from a paper, and the short name of the dataset that it was measured on.

    Attributes:
        tolerance: The maximum absolute difference. Set only if the run repeats the measurement.
    """

    value: float
    tolerance: float | None = None
    data: str
    source: str


class Verdict(StoredModel):
    """A probe's short conclusion about a model.

    Attributes:
        evidence: The `key` of the supporting finding, if that is not the headline.
        factor: How many times worse than the control the model is, for sorting failures.
            Optional if the supporting finding is a ratio or a relative change.
    """

    outcome: Literal["fails", "passes", "unclear"]
    text: str
    evidence: str | None = None
    factor: float | None = None


class Finding(StoredModel):
    """The value of one metric for one model, or for a pair of models.

    Attributes:
        versus: The other model of a paired comparison. The value is then `model` minus `versus`.
        joint: The value is not that difference, but a metric of the pair, such as agreement.
        group: Empty for a headline metric.
        alignment: How predictions were fitted to the ground truth, if the value depends on that.
        low: The lower bound of the 95% interval.
        n: The number of rows that the value was computed from.
        clusters: The number of independent units in those rows.
        failed: The number of units excluded because a model failed on them.
        reason: Why the value or the interval is None, or why a difference may mislead.
        t_statistic: Of the two-tailed test against 0, with `clusters - 1` degrees of freedom.
        p_value: Of that test or, if `t_statistic` is None, of a Wilcoxon test on cluster means.
        p_bonferroni: `p_value` times `comparisons`, the number of tests in the run.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    probe: str
    model: str
    versus: str | None = None
    joint: bool = False
    name: str
    group: Group = Field(default_factory=dict)
    alignment: str | None = None
    value: float | None
    low: float | None = None
    high: float | None = None
    n: int
    clusters: int
    failed: int = 0
    reason: str | None = None
    t_statistic: float | None = None
    p_value: float | None = None
    p_bonferroni: float | None = None
    comparisons: int | None = None
    title: str
    style: NumberStyle = "number"
    sentence: str
    published: PublishedValue | None = None
    verdict: Verdict | None = None

    @property
    def is_difference(self) -> bool:
        """Whether the value is `model` minus `versus`."""
        return self.versus is not None and not self.joint

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval, or (-inf, inf) if there is none."""
        if self.low is None or self.high is None:
            return -math.inf, math.inf
        return self.low, self.high

    @property
    def key(self) -> str:
        """The name and the group values, joined by slashes."""
        return "/".join([self.name, *map(str, self.group.values())])

    @property
    def published_gap(self) -> float | None:
        """The value minus the published value, if the run repeats that measurement."""
        if self.value is None or not (self.published and self.published.tolerance):
            return None
        return self.value - self.published.value

    @property
    def is_significant(self) -> bool:
        """Whether the corrected test is significant and the interval excludes 0."""
        if self.p_bonferroni is None or self.low is None or self.high is None:
            return False
        return self.p_bonferroni < SIGNIFICANCE_LEVEL and not self.low <= 0 <= self.high

    @property
    def direction(self) -> int:
        """1 if the value is significantly above 0, -1 if below, and otherwise 0."""
        return int(math.copysign(1, self.value)) if self.is_significant and self.value else 0

    def divide_by(self, other: "Finding") -> float:
        """Return the value divided by that of `other`, which must not be negative."""
        return (self.value or 0) / max(other.value or 0, 1e-9)

    def make_verdict(
        self, *, above: str, below: str, unclear: str, factor: float | None = None
    ) -> Verdict:
        """Return the verdict for a metric that fails when it is significantly above 0."""
        if not self.direction:
            return Verdict(outcome="unclear", text=unclear)
        if self.direction > 0:
            return Verdict(outcome="fails", text=above, factor=factor)
        return Verdict(outcome="passes", text=below)


class Findings(StoredModel):
    """The root object of `findings.json`."""

    format: Literal[1] = 1
    findings: list[Finding]


def format_value(number: float, style: NumberStyle, *, difference: bool = False) -> str:
    """Format `number` for display. A `difference` is signed, and in points if a percentage.

    >>> format_value(2.3456, "ratio"), format_value(0.0771, "number"), format_value(0.36, "share")
    ('2.35×', '0.0771', '36.0%')
    >>> format_value(-0.012, "share", difference=True), format_value(0.25, "change")
    ('−1.2 pp', '+25.0%')
    >>> format_value(2e29, "number"), format_value(2e29, "ratio"), format_value(-2e29, "change")
    ('2.00e29', '2.00e29×', '−2.00e31%')
    """
    difference |= style == "points"
    sign = "+" if difference or style == "change" else ""
    if style in PERCENT_STYLES:
        number, spec, unit = 100 * number, ".1f", " pp" if difference else "%"
    elif style == "ratio":
        spec, unit = ".2f", "" if difference else "×"
    else:
        spec, unit = ",.0f" if abs(number) >= 100 else "#.3g", ""
    text = format(number, sign + (".2e" if abs(number) >= MIN_SCIENTIFIC else spec))
    return text.replace("e+0", "e").replace("e+", "e").replace("-", "−") + unit
