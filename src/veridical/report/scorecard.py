"""The summary at the top of a report: each probe's verdicts, worst failures first."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from veridical.report import formatting, pivot_tables
from veridical.results.alignments import RAW
from veridical.results.columns import FAILURE_RATE
from veridical.results.findings import Finding
from veridical.results.run import Run

ScorecardOutcome = Literal["fails", "unclear", "passes", "measured"]
HEADINGS: dict[ScorecardOutcome, str] = {
    "fails": "Fails",
    "unclear": "Unclear",
    "passes": "Passes",
    "measured": "No verdict",
}


@dataclass(frozen=True)
class ScorecardRow:
    """One verdict on one or more models.

    Attributes:
        anchor: The HTML id of the section that contains the evidence.
        topic: The title of that section.
        evidence: The supporting finding of each model.
        factor: How many times worse than the probe's control the worst model is.
    """

    outcome: ScorecardOutcome
    text: str
    anchor: str
    topic: str
    evidence: Sequence[Finding]
    factor: float = 1


def build_scorecard(run: Run) -> list[ScorecardRow]:
    """Return one row per distinct verdict, merging the models that have the same one."""
    merged: dict[tuple[str, str, str | None], ScorecardRow] = {}
    for row in [*_list_failure_rows(run), *_list_verdict_rows(run)]:
        key = row.anchor, row.text, row.evidence[0].alignment
        if previous := merged.get(key):
            evidence = [*previous.evidence, *row.evidence]
            row = replace(row, evidence=evidence, factor=max(row.factor, previous.factor))
        merged[key] = row
    return sorted(merged.values(), key=lambda row: ([*HEADINGS].index(row.outcome), -row.factor))


def _list_failure_rows(run: Run) -> Iterator[ScorecardRow]:
    """Yield a row per model that failed on some input, citing the probe with the most failures."""
    for model in run.record.models:
        rates = [f for f in run.finding_list if (f.model, f.name) == (model.label, FAILURE_RATE)]
        if (worst := max(rates, key=lambda rate: rate.failed, default=None)) and worst.failed:
            text = f"Gives no valid output for {'any input' if worst.value == 1 else 'some inputs'}"
            yield ScorecardRow(
                "fails", text, "excluded", run.get_probe(worst.probe).title, [worst], math.inf
            )


def _list_verdict_rows(run: Run) -> Iterator[ScorecardRow]:
    for probe in run.record.probes:
        anchor = f"probe-{probe.name}"
        comparable = pivot_tables.list_comparable(
            [f for f in run.finding_list if f.probe == probe.name and f.name != FAILURE_RATE]
        )
        per_model = [[f for f in comparable if f.model == m.label] for m in run.record.models]
        headlines = [(findings[0], findings) for findings in per_model if findings]
        headlines += [
            (extra, findings) for _, findings in headlines for extra in _list_extras(findings)
        ]
        for headline, findings in headlines:
            if not (verdict := headline.verdict):
                yield ScorecardRow(
                    "measured", formatting.format_title(headline), anchor, probe.title, [headline]
                )
                continue
            evidence = next((f for f in findings if f.key == verdict.evidence), headline)
            is_failure = verdict.outcome == "fails"
            factor = (verdict.factor or _compute_factor(evidence)) if is_failure else 1
            yield ScorecardRow(
                verdict.outcome, verdict.text, anchor, probe.title, [evidence], factor
            )


def _list_extras(findings: Sequence[Finding]) -> list[Finding]:
    """If `findings[0]` is aligned, return the next headline in raw metres or with a verdict."""
    if findings[0].alignment in (None, RAW):
        return []
    return [f for f in findings[1:] if not f.group and (f.alignment == RAW or f.verdict)][:1]


def _compute_factor(finding: Finding) -> float:
    value = finding.value or 0
    if finding.style == "change":  # Halving a score ranks the same as doubling an error.
        return max(1 + value, 1 / max(1 + value, 1e-9))
    return value if finding.style == "ratio" else 1
