"""`--fail-if`: thresholds on headline findings, for use in CI.

A gate passes only what it checked, so each rate of unscored inputs has an implicit threshold.
"""

import math
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from veridical.core import plugins
from veridical.core.errors import InputError
from veridical.core.options import parse_amount, suggest_name
from veridical.results.columns import FAILURE_RATE
from veridical.results.findings import Finding
from veridical.results.run import Run
from veridical.workflows.coverage import (
    PARSE_RATE,
    UNREADABLE_RATE,
    Coverage,
    compute_coverage,
    describe_units,
    get_probe_class,
)

REPRODUCTION_GAP = "reproduction_gap"
"""The absolute difference between a run's value and the published value that it reproduces."""
OPERATORS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
IMPLICIT_THRESHOLDS = {FAILURE_RATE: (">", 0), UNREADABLE_RATE: (">", 0), PARSE_RATE: ("<", 1)}
"""The comparison and the limit that apply to each rate unless the user sets a threshold on it."""


@dataclass(frozen=True)
class _Measurement:
    """The value that a threshold is applied to, for one model in one probe.

    Attributes:
        detail: Why the value is None, or which inputs a rate counts.
        interval: The 95% interval, only where `--until` left inputs unmeasured.
    """

    value: float | None
    detail: str = ""
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class Threshold:
    """A test such as `abs_rel>0.1`, `delta1<90%` or `collapse.failure_rate>0`."""

    text: str
    probe: str | None
    name: str
    comparator: str
    limit: float

    @classmethod
    def parse(cls, text: str, findings: Sequence[Finding] = ()) -> Self:
        """Parse a test on a metric of an installed probe, or on one of `findings`.

        Raises:
            InputError: The probe or the metric is unknown, the limit is outside the metric's
                range, or no value in that range would fail the test.
        """
        match = re.fullmatch(r"\s*(?:([\w-]+)\.)?(\w+)\s*([<>]=?)(.*)", text)
        if not match or (limit := parse_amount(match[4])) is None or math.isinf(limit):
            raise InputError(f"{text} is not a test: write it in quotes, as in 'abs_rel>0.1'")
        threshold = cls(text, match[1], match[2].lower(), match[3], limit)
        threshold._validate_limit(*threshold._get_bounds(findings))
        return threshold

    def _get_bounds(self, findings: Sequence[Finding]) -> tuple[float, float]:
        """Return the metric's range, from its definition in every probe that the test covers."""
        installed = plugins.list_entry_points("probes")
        probes = dict.fromkeys([*installed, *(finding.probe for finding in findings)])
        if self.probe and self.probe not in probes:
            raise InputError(
                f"{self.text}: {self.probe} is not a probe; {suggest_name(self.probe, probes)}"
            )
        if self.name in IMPLICIT_THRESHOLDS:
            return 0, 1
        if self.name == REPRODUCTION_GAP:
            return 0, math.inf
        specs = [
            spec
            for probe in installed
            if self.probe in {None, probe}
            for spec in get_probe_class(probe)().analysis.metrics
        ]
        metrics = [
            (s.name, s.statistic.bounds) for s in specs if s.about == "one" and not s.group_by
        ]
        metrics += [
            (finding.name, (-math.inf, math.inf))
            for finding in findings
            if finding.probe not in installed and self.probe in {None, finding.probe}
        ]
        if ranges := [bounds for name, bounds in metrics if name == self.name]:
            return min(low for low, _ in ranges), max(high for _, high in ranges)
        if any(spec.name == self.name for spec in specs):
            raise InputError(
                f"{self.text}: {self.name} is reported only by group or for several models, and "
                "a threshold needs one value for each model"
            )
        names = sorted({REPRODUCTION_GAP, *IMPLICIT_THRESHOLDS, *(name for name, _ in metrics)})
        raise InputError(
            f"{self.text}: no finding is called {self.name}; {suggest_name(self.name, names)}"
        )

    def _validate_limit(self, low: float, high: float) -> None:
        if low <= self.limit <= high and any(map(self.is_breached_by, (low, high))):
            return
        problem = "can never fail" if low <= self.limit <= high else "is out of range"
        message = f"{self.text} {problem}: {self.name} ranges from {low:g} to {high:g}"
        if "%" not in self.text and high == 1 and 1 <= self.limit < 100:
            message += f"; did you mean {self.limit:g}%?"
        raise InputError(message)

    def is_breached_by(self, value: float) -> bool:
        """Return whether a value of the metric fails the test."""
        return bool(OPERATORS[self.comparator](value, self.limit))

    def overrides(self, implicit: "Threshold") -> bool:
        """Return whether this test bounds the rate of `implicit` in the same direction."""
        same_direction = (self.name, self.comparator[0]) == (implicit.name, implicit.comparator)
        return same_direction and self.probe in {None, implicit.probe}

    def measure_metric(self, run: Run, coverage: Coverage) -> list[_Measurement]:
        """Return the metric's values for one model in one probe: none if it does not apply."""
        if self.probe not in {None, coverage.probe}:
            return []
        findings = [
            finding
            for finding in run.finding_list
            if (finding.probe, finding.model) == (coverage.probe, coverage.model)
            and not (finding.versus or finding.group)
        ]
        if self.name == REPRODUCTION_GAP:
            return [
                _Measurement(abs(f.published_gap)) for f in findings if f.published_gap is not None
            ]
        findings = [finding for finding in findings if finding.name == self.name]
        if self.name in IMPLICIT_THRESHOLDS:
            return self._measure_rate(findings, coverage)
        model = next(model for model in run.record.models if model.label == coverage.model)
        stop = model.drawn.get(coverage.probe)
        stopped_early = stop is not None and stop.units < stop.of
        return [
            _Measurement(None, str(finding.reason))
            if finding.value is None
            else _Measurement(finding.value, interval=finding.interval if stopped_early else None)
            for finding in findings
        ]

    def _measure_rate(self, findings: Sequence[Finding], coverage: Coverage) -> list[_Measurement]:
        values = [finding.value for finding in findings]
        reasons = coverage.failed
        if self.name == UNREADABLE_RATE:
            values, reasons = [coverage.unreadable_rate], coverage.unreadable
        elif self.name == PARSE_RATE:
            # The headline finding omits ablations, whose responses are scored too.
            values.append(coverage.parse_rate)
            reasons = dict.fromkeys(coverage.unparsed, "has an unparsed reply")
        # A rate is undefined where the probe applies to no input, which is not a breach.
        if not (defined := [value for value in values if value is not None]):
            return []
        worst = max(defined) if self.comparator[0] == ">" else min(defined)
        return [_Measurement(worst, describe_units(reasons) if reasons else "")]

    def describe_breach(self, measurement: _Measurement) -> str | None:
        """Describe how a measurement fails the test, or return None if it passes."""
        if measurement.value is None:
            return f"{self.name} is undefined, as {measurement.detail}"
        statement = f"{self.name} is {measurement.value:.4g}"
        if self.is_breached_by(measurement.value):
            detail = f" ({measurement.detail})" if measurement.detail else ""
            return f"{statement}{detail}, so {self.text}"
        if measurement.interval and any(map(self.is_breached_by, measurement.interval)):
            low, high = measurement.interval
            return (
                f"{statement}, but --until stopped with an interval of {low:.4g} to {high:.4g}, "
                f"which does not rule out {self.text}; use a smaller --until, or none"
            )
        return None


def find_breaches(run: Run, thresholds: Sequence[Threshold]) -> list[str]:
    """Apply `thresholds`, and the implicit ones that they do not override, to every model."""
    coverages = list(compute_coverage(run))
    breaches, checked_labels = list[str](), set[str]()
    for threshold in thresholds:
        measurements = [
            (coverage, measurement)
            for coverage in coverages
            for measurement in threshold.measure_metric(run, coverage)
        ]
        checked_labels |= {coverage.model for coverage, _ in measurements}
        breaches += [
            f"{coverage.model}, {coverage.probe}: {breach}"
            for coverage, measurement in measurements
            if (breach := threshold.describe_breach(measurement))
        ]
        if not measurements:
            is_gap = threshold.name == REPRODUCTION_GAP
            reason = "repeats no published measurement" if is_gap else "does not measure it"
            breaches.append(f"{threshold.name} is undefined, as this run {reason}")
    if checked_labels:
        breaches += [
            f"{model.label}: no threshold applies to this model"
            for model in run.record.models
            if model.label not in checked_labels
        ]
    for coverage in coverages:
        breaches += _find_implicit_breaches(run, coverage, thresholds)
    return breaches


def _find_implicit_breaches(
    run: Run, coverage: Coverage, thresholds: Sequence[Threshold]
) -> Iterator[str]:
    for name, (comparator, limit) in IMPLICIT_THRESHOLDS.items():
        text = f"{name}{comparator}{limit}"
        implicit = Threshold(text, coverage.probe, name, comparator, limit)
        if any(threshold.overrides(implicit) for threshold in thresholds):
            continue
        example = f"{name}{comparator}{'95%' if limit else '5%'}"
        for measurement in implicit.measure_metric(run, coverage):
            if breach := implicit.describe_breach(measurement):
                yield (
                    f"{coverage.model}, {coverage.probe}: {breach}; "
                    f"to tolerate some, add a threshold such as '{example}'"
                )


def check(run: Run, *tests: str) -> list[str]:
    """Apply tests such as "abs_rel>0.1" to each model's headline findings.

    Any failed, unreadable or unparsed input is a breach too, unless a test bounds `failure_rate`,
    `unreadable_rate` or `parse_rate` respectively.

    Returns:
        A sentence for each breach. An empty list means that the run passes.

    Raises:
        InputError: A test is malformed, is outside its metric's range, or can never fail.
    """
    return find_breaches(run, [Threshold.parse(test, run.finding_list) for test in tests])
