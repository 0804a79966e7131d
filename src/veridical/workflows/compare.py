"""`compare`: paired differences between two runs, and whether the second has regressed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from os import PathLike

import pandas as pd

from veridical.core import plugins
from veridical.core.errors import InputError
from veridical.core.options import parse_amount, suggest_name
from veridical.engine.estimation import estimate_differences
from veridical.probes.analysis import MetricSpec
from veridical.results.alignments import align_findings, get_label
from veridical.results.columns import FAILURE_RATE
from veridical.results.findings import SIGNIFICANCE_LEVEL, Finding
from veridical.results.run import Run, ensure_run
from veridical.results.schema import ModelRecord, ProbeRecord
from veridical.stats.inference import Estimate, compute_one_sided_p, holm, is_interval_beyond
from veridical.stats.mean_statistics import proportion
from veridical.workflows.coverage import (
    PARSE_RATE,
    UNREADABLE_RATE,
    Coverage,
    compute_coverage,
    describe_units,
    get_probe_class,
)

FAILURE_METRIC = MetricSpec(FAILURE_RATE, "Failure rate", proportion("failed"), "", better="lower")
# The names of the fields of `Estimate` in `Comparison.table`, in order.
ESTIMATE_COLUMNS = ("difference", "n", "clusters", "low", "high", "standard_error", "reason")


@dataclass(frozen=True)
class Change:
    """One finding in both runs.

    Attributes:
        difference: The second minus the first, over the units scored in both. None if unpaired.
        p_holm: The Holm-corrected p-value of a one-sided test for worsening beyond the margin.
        regressed: That test is significant and the interval agrees, the observed difference exceeds
            the margin where there is no test, or a value or an input is newly missing.
        observed: There is no test, so the observed difference was compared with the margin.
        reason: How `regressed` was decided, if not by that test.
    """

    first: Finding
    second: Finding
    difference: Estimate | None = None
    p_holm: float | None = None
    regressed: bool = False
    observed: bool = False
    reason: str | None = None

    @property
    def is_checked(self) -> bool:
        """Whether the difference was compared with the margin, by a test or as observed."""
        return self.observed or self.p_holm is not None


@dataclass(frozen=True)
class Comparison:
    """How a second run differs from a first.

    Attributes:
        precisions: The (first, second) precision of each model whose precision changed, by label.
        paired: False if the findings are only listed side by side, and nothing was checked.
        without_baseline: The probe and the model label of results that only the second run has.
    """

    changes: list[Change]
    precisions: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    paired: bool = True
    without_baseline: Sequence[tuple[str, str]] = ()

    @property
    def passed(self) -> bool:
        """Whether at least one metric was checked against the margin, and nothing has regressed."""
        return any(change.is_checked for change in self.changes) and not self.regressions

    @property
    def regressions(self) -> list[Change]:
        """The changes that regressed."""
        return [change for change in self.changes if change.regressed]

    @property
    def table(self) -> pd.DataFrame:
        """The changes as a data frame."""
        missing = Estimate(None, 0, 0, reason=None if self.paired else "unpaired")
        return pd.DataFrame(
            {
                **change.second.model_dump(include={"probe", "model", "name", "group"}),
                "alignment": change.second.alignment,
                "first": change.first.value,
                "second": change.second.value,
                **dict(zip(ESTIMATE_COLUMNS, astuple(change.difference or missing), strict=True)),
                "p_holm": change.p_holm,
                "regressed": change.regressed,
                "decision": change.reason,
            }
            for change in self.changes
        )


def compare(
    first: Run | str | PathLike[str],
    second: Run | str | PathLike[str],
    *,
    margin: str | float = "1%",
    unpaired: bool = False,
    probes: str | Sequence[str] | None = None,
    models: str | Sequence[str] | None = None,
) -> Comparison:
    """Compare a second run with a first, model by model.

    Models are matched by label, or with each other if each run has one.

    Args:
        first: The baseline.
        second: The run that may have regressed.
        margin: The tolerated regression: a percentage of the first value, or an absolute amount.
        unpaired: Only list the findings side by side. The data and options may then differ.
        probes: The probes of the baseline to compare. By default, all.
        models: The labels of the baseline's models to compare. By default, all.

    Raises:
        InputError: The runs differ in data, seed or options, or have nothing in common.
    """
    first_run, second_run = ensure_run(first), ensure_run(second)
    margin_value, is_relative = parse_amount(str(margin)), "%" in str(margin)
    if margin_value is None or not 0 <= margin_value < math.inf:
        raise InputError(f"the margin {margin} is not a percentage or a number of 0 or more")
    probe_names = _select_names(probes, [probe.name for probe in first_run.record.probes], "probe")
    labels = _select_names(models, [model.label for model in first_run.record.models], "model")
    label_pairs = _match_labels(labels, [model.label for model in second_run.record.models])
    shared = [probe for probe in second_run.record.probes if probe.name in probe_names]
    if not shared:
        raise InputError(f"{first_run.path} and {second_run.path} have no probe in common")
    for probe in () if unpaired else shared:
        _check_pairable(first_run, second_run, first_run.get_probe(probe.name), probe)

    candidates = {
        (c.probe, c.model): _ModelResults(second_run, c) for c in compute_coverage(second_run)
    }
    changes, precisions = list[Change](), dict[str, tuple[str, str]]()
    for coverage in compute_coverage(first_run):
        if coverage.probe not in probe_names or coverage.model not in labels:
            continue
        baseline = _ModelResults(first_run, coverage)
        candidate = candidates.pop((coverage.probe, label_pairs.get(coverage.model, "")), None)
        if unpaired:
            changes += _list_shared_findings(baseline, candidate) if candidate else []
        elif candidate is None:
            reason = (
                f"the second run has no {coverage.probe} results for {coverage.model}; "
                "--probe and --model select what to compare"
            )
            changes.append(baseline.make_unchecked_change(coverage.model, reason))
        else:
            changes += _compare_metrics(baseline, candidate, margin_value, is_relative=is_relative)
            changes += _compare_coverage(baseline, candidate)
        old, new = baseline.precision, candidate.precision if candidate else None
        if candidate and old and new and old != new:
            precisions[candidate.model.label] = old, new
    without_baseline = [] if probes or models else list(candidates)
    return Comparison(_apply_holm(changes), precisions, not unpaired, without_baseline)


@dataclass(frozen=True)
class _ModelResults:
    """The results of one model in one probe of one run."""

    run: Run
    coverage: Coverage

    @property
    def model(self) -> ModelRecord:
        return next(m for m in self.run.record.models if m.label == self.coverage.model)

    @property
    def precision(self) -> str | None:
        return self.model.facts.choice.backend.precision if self.model.facts else None

    @cached_property
    def rows(self) -> pd.DataFrame:
        rows = self.run.rows(self.coverage.probe)
        return rows[rows["model"] == self.coverage.model]

    @cached_property
    def findings(self) -> dict[tuple[str, str], Finding]:
        """The findings by name and group, the headline first."""
        return {
            (finding.name, str(finding.group)): finding
            for finding in self.run.finding_list
            if (finding.probe, finding.model) == (self.coverage.probe, self.coverage.model)
            and finding.versus is None
        }

    def make_rate_finding(self, name: str, title: str, value: float | None) -> Finding:
        """Return a finding for a rate that `findings.json` does not store."""
        probe, model = self.coverage.probe, self.coverage.model
        fields = {"name": name, "title": title, "value": value, "style": "share", "sentence": ""}
        return Finding.model_validate(
            fields | {"probe": probe, "model": model, "n": 0, "clusters": 0}
        )

    def make_unchecked_change(self, label: str, reason: str) -> Change:
        """Return a regression of the headline, for results that could not be checked at all."""
        headline = next(iter(self.findings.values()))
        return Change(headline, _make_undefined(headline, label), regressed=True, reason=reason)


def _make_undefined(finding: Finding, label: str) -> Finding:
    fields = finding.model_dump(include={"probe", "name", "group", "title", "style"})
    return Finding(**fields, model=label, value=None, n=0, clusters=0, sentence="")


def _select_names(requested: str | Sequence[str] | None, valid: list[str], kind: str) -> list[str]:
    names = [requested] if isinstance(requested, str) else list(requested or valid)
    for name in names:
        if name not in valid:
            raise InputError(f"the first run has no {kind} {name}; {suggest_name(name, valid)}")
    return names


def _match_labels(first: Sequence[str], second: Sequence[str]) -> dict[str, str]:
    if len(first) == len(second) == 1:
        return {first[0]: second[0]}
    if label_pairs := {label: label for label in first if label in second}:
        return label_pairs
    raise InputError(
        "the runs have no model label in common: give them matching labels with LABEL=MODEL"
    )


def _check_pairable(first_run: Run, second_run: Run, old: ProbeRecord, new: ProbeRecord) -> None:
    mismatches = [
        f"{old.name}.{name} ({old.options.get(name)} and {new.options.get(name)})"
        for name in {**old.options, **new.options}
        if old.options.get(name) != new.options.get(name)
    ]
    if old.data_fingerprint != new.data_fingerprint:
        mismatches.append("data")
    if old.seeded and first_run.record.seed != second_run.record.seed:
        mismatches.append("seed")
    if old.version != new.version:
        mismatches.append(f"version of {old.name}")
    if mismatches:
        raise InputError(
            f"the runs differ in their {', '.join(mismatches[:3])}, so they cannot be paired; "
            "--unpaired lists them side by side"
        )


def _align_results(*sides: _ModelResults) -> list[dict[tuple[str, str], Finding]]:
    """Return each side's `findings` under the common alignment with the fewest parameters."""
    aligned = align_findings([list(side.findings.values()) for side in sides])
    return [
        dict(zip(side.findings, findings, strict=True))
        for side, findings in zip(sides, aligned, strict=True)
    ]


def _list_shared_findings(baseline: _ModelResults, candidate: _ModelResults) -> list[Change]:
    first, second = _align_results(baseline, candidate)
    return [Change(first[key], second[key]) for key in first if key in second]


def _compare_metrics(
    baseline: _ModelResults, candidate: _ModelResults, margin: float, *, is_relative: bool
) -> list[Change]:
    """Return a change for each metric of the baseline. `p_holm` is not yet corrected."""
    probe, label = baseline.coverage.probe, candidate.model.label
    if probe not in plugins.list_entry_points("probes"):
        raise InputError(f"the probe {probe} must be installed to compare its rows")
    outputs = candidate.model.output, baseline.model.output
    # Which groups exist depends on the kind of output, the probe's version and the sampled units.
    has_same_groups = (
        outputs[0] == outputs[1]
        and baseline.run.get_probe(probe).version == candidate.run.get_probe(probe).version
        and not candidate.run.record.until
    )
    metrics = [spec for spec in get_probe_class(probe)().analysis.metrics if spec.about == "one"]
    changes, is_gated = list[Change](), False
    first_findings, second_findings = _align_results(baseline, candidate)
    for metric in metrics:
        matches = [first for first in first_findings.values() if first.name == metric.name]
        if not (matches and (metric.better or metric.compared == "always")):
            continue
        paired = estimate_differences(metric, candidate.rows, baseline.rows, outputs)
        estimates = {str(group): estimate for group, estimate, _ in paired}
        for first in matches:
            difference = estimates.get(str(first.group))
            if not difference and set(first.group) != set(metric.group_by):
                continue  # This finding belongs to another metric with the same name.
            second = second_findings.get((first.name, str(first.group)))
            change = Change(first, second or _make_undefined(first, label), difference)
            is_gated |= metric.better is not None
            is_expected = (
                second is not None or has_same_groups or not (first.group or metric.optional)
            )
            if first.value is not None and change.second.value is None:
                if is_expected and (metric.better or metric is metrics[0]):
                    detail = f", as {second.reason}" if second else ""
                    change = replace(change, regressed=True, reason=f"now undefined{detail}")
            elif metric.better and len({first.alignment, change.second.alignment} - {None}) > 1:
                labels = map(get_label, (first.alignment, change.second.alignment))
                reason = "not checked, as {} and {} are not comparable".format(*labels)
                change = replace(change, regressed=True, reason=reason)
            elif metric.better and first.value is not None and difference:
                tolerance = margin * (abs(first.value) if is_relative else 1)
                change = _decide_change(
                    change, difference, tolerance, upwards=metric.better == "lower"
                )
            if difference or change.regressed:
                changes.append(change)
    # A probe that applies to no input has nothing to check.
    has_inputs = len(baseline.rows) or len(candidate.rows) or baseline.coverage.unreadable
    if is_gated and has_inputs and not any(c.regressed or c.is_checked for c in changes):
        reason = f"no metric of {probe} could be compared; --probe selects what to compare"
        changes.append(baseline.make_unchecked_change(label, reason))
    return changes


def _decide_change(
    change: Change, difference: Estimate, tolerance: float, *, upwards: bool
) -> Change:
    """Test a difference against `tolerance`, or compare it directly where there is no test."""
    if difference.value is None:
        return change
    if difference.standard_error:
        p_value = compute_one_sided_p(difference, tolerance, upwards=upwards)
        regressed = is_interval_beyond(difference, tolerance, upwards=upwards)
        return replace(change, p_holm=p_value, regressed=regressed)
    worsening = difference.value * (1 if upwards else -1)
    cause = "too few independent units" if difference.standard_error is None else "no variance"
    reason = f"decided on the observed difference: {cause} for a test"
    return replace(change, regressed=worsening > tolerance, observed=True, reason=reason)


def _apply_holm(changes: Sequence[Change]) -> list[Change]:
    """Correct the p-values together. A tested change regresses only if it stays significant."""
    corrected = list(changes)
    p_values = {index: c.p_holm for index, c in enumerate(changes) if c.p_holm is not None}
    for index, p_holm in zip(p_values, holm(list(p_values.values())), strict=True):
        regressed = changes[index].regressed and p_holm < SIGNIFICANCE_LEVEL
        corrected[index] = replace(changes[index], p_holm=p_holm, regressed=regressed)
    return corrected


def _compare_coverage(baseline: _ModelResults, candidate: _ModelResults) -> Iterator[Change]:
    """Yield the change in failure rate, and a regression per kind of newly unscored input."""
    old, new = baseline.coverage, candidate.coverage
    already_unscored = {*old.failed, *old.unreadable, *old.not_applicable}

    def flag_new_units(change: Change, reasons: Mapping[str, str], state: str) -> Change:
        units = {unit: text for unit, text in reasons.items() if unit not in already_unscored}
        if not units:
            return change
        return replace(change, regressed=True, reason=f"newly {state}: {describe_units(units)}")

    first_units, second_units = (
        side.rows.drop_duplicates("unit").assign(
            failed=lambda table: table["failure"].notna(), failure=None
        )
        for side in (baseline, candidate)
    )
    outputs = candidate.model.output, baseline.model.output
    ((_, difference, _),) = estimate_differences(FAILURE_METRIC, second_units, first_units, outputs)
    first, second = (side.findings[FAILURE_RATE, "{}"] for side in (baseline, candidate))
    yield flag_new_units(Change(first, second, difference), new.failed, "failed")

    # The data is the same, so only the model can have made a probe inapplicable to a scored input.
    skipped = {unit: text for unit, text in new.not_applicable.items() if unit in old.scored}
    first, second = (
        side.make_rate_finding(UNREADABLE_RATE, "Unreadable rate", side.coverage.unreadable_rate)
        for side in (baseline, candidate)
    )
    change = flag_new_units(Change(first, second), {**new.unreadable, **skipped}, "skipped")
    if change.regressed or new.unreadable:
        yield change

    unparsed = {
        unit: "has an unparsed reply"
        for unit, count in new.unparsed.items()
        if count > old.unparsed.get(unit, 0)
    }
    first, second = (
        side.make_rate_finding(PARSE_RATE, "Parse rate of all replies", side.coverage.parse_rate)
        for side in (baseline, candidate)
    )
    if (change := flag_new_units(Change(first, second), unparsed, "unparsed")).regressed:
        yield change
