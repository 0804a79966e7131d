"""Prints the results of commands other than `audit` and `report`."""

import shlex
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import pandas as pd
from rich.filesize import decimal

from veridical.data.tracks.builder import FILTER_STAGES, TrackBuildResult
from veridical.engine.dry_run import Forecast
from veridical.probes.accuracy.published import TOLERANCE
from veridical.report.formatting import (
    MISSING,
    describe_inputs,
    format_alignment,
    format_count,
    format_duration,
    format_finding_value,
    format_interval,
    format_title,
    group_by_reason,
)
from veridical.report.terminal import print_columns, print_findings_table, print_line
from veridical.results.columns import FAILURE_RATE
from veridical.results.findings import MIN_SCIENTIFIC, NumberStyle, format_value
from veridical.results.run import Run
from veridical.workflows.compare import Change, Comparison
from veridical.workflows.explain import AS_RUN, Explanation
from veridical.workflows.reproduce import Reproduction
from veridical.workflows.tuning.tune import TuningResult

MAX_MATCHES = 15


def print_comparison(comparison: Comparison) -> None:
    """Print each finding in both runs, and then the outcome."""
    groups = groupby(comparison.changes, lambda c: (c.first.probe, c.first.model, c.second.model))
    for (probe, first_label, second_label), changes in groups:
        heading = f"\n{probe}: {first_label}"
        if second_label != first_label:
            heading += f" to {second_label}"
        if precisions := comparison.precisions.get(second_label):
            heading += ", from {} to {}".format(*precisions)
        print_line(heading, "bold")
        _print_changes(list(changes), is_paired=comparison.paired)
    _print_comparison_outcome(comparison)


def _print_changes(changes: Sequence[Change], *, is_paired: bool) -> None:
    first, second = [change.first for change in changes], [change.second for change in changes]
    columns = {"Finding": [*map(format_title, first)]}
    for heading, findings in {"First": first, "Second": second}.items():
        columns[heading] = [*map(format_finding_value, findings)]
        if not is_paired:
            columns[f"95%, {heading.lower()}"] = [*map(format_interval, findings)]
    if is_paired:
        columns["Change"] = [_format_difference(change, "value") for change in changes]
        columns["95% interval"] = [_format_difference(change, "low", "high") for change in changes]
        columns[" "] = ["worse" if change.regressed else "" for change in changes]
    alignments = [
        " / ".join(dict.fromkeys(filter(None, map(format_alignment, pair))))
        for pair in zip(first, second, strict=True)
    ]
    print_findings_table(columns, alignments)
    reasons = (change.difference.reason for change in changes if change.difference)
    for reason in dict.fromkeys(filter(None, reasons)):
        print_line(f"Note: {reason}.", "dim")


def _format_difference(change: Change, *fields: str) -> str:
    numbers = [getattr(change.difference, name) for name in fields if change.difference]
    if not numbers or None in numbers:
        return MISSING
    return " to ".join(
        format_value(number, change.first.style, difference=True) for number in numbers
    )


def _print_comparison_outcome(comparison: Comparison) -> None:
    if not comparison.paired:
        print_line("Not checked: the runs are not paired, so this tests nothing.", "bold yellow")
        return
    for probe, label in comparison.without_baseline:
        print_line(f"Not compared: the first run has no {probe} results for {label}.", "yellow")
    for change in comparison.regressions:
        evidence = change.reason or f"Holm's p = {change.p_holm:.2g}"
        title = format_title(change.second)
        print_line(f"Regression: {change.second.model}, {title} ({evidence})", "bold red")
    if observed_count := sum(change.observed for change in comparison.changes):
        print_line(
            f"Decided on the observed difference: {format_count(observed_count, 'metric')} with "
            "too few independent units or no variance for a test.",
            "yellow",
        )
    if comparison.passed:
        metrics = format_count(sum(change.is_checked for change in comparison.changes), "metric")
        print_line(f"No regression past the margin, in {metrics}.", "bold green")
    elif not comparison.regressions:
        print_line(
            "Not checked: no metric of these runs has a better direction to test.", "bold yellow"
        )


def print_forecasts(
    forecasts: Sequence[Forecast], *, until: str | None, cluster: str | None
) -> None:
    """Print the estimated forward passes, time and disk space of each model."""
    print_columns(
        {
            "Model": [forecast.model for forecast in forecasts],
            "Inputs": [f"{forecast.units:,}" for forecast in forecasts],
            "Passes": [f"{forecast.passes:,}" for forecast in forecasts],
            "Reused": [f"{forecast.reused:,}" for forecast in forecasts],
            "Time": [
                "unknown" if f.seconds is None else format_duration(f.seconds) for f in forecasts
            ],
            "Cache": [decimal(forecast.cache_bytes) for forecast in forecasts],
            "Rows": [decimal(forecast.row_bytes) for forecast in forecasts],
        }
    )
    inputs = format_count(max(forecast.rehearsed for forecast in forecasts), "input")
    print_line(f"Estimated from {inputs}, excluding model loading and the report.")
    if until:
        print_line(f"This covers all inputs. --until {until} may stop much earlier.")
    if cluster:
        print_line("The time is for this machine alone. The cluster was not contacted.")


def print_reproduction(result: Reproduction) -> None:
    """Print the measured values beside the published ones, and each deviation from the paper."""
    study, data = result.study, result.runs[0].record.data
    print_line(f"{study.about}: {study.source}", "bold")
    for model, table in result.table.groupby("model", sort=False):
        rows = [row for _, row in table.iterrows()]
        heading = "Ours*" if result.substituted else "Ours"
        print_columns(
            {
                str(model): [row.figure for row in rows],
                heading: [_format_range(row["style"], row.ours) for row in rows],
                "95% interval": [_format_range(row["style"], row.low, row.high) for row in rows],
                "Theirs": [_format_range(r["style"], r.theirs, r.theirs_up_to) for r in rows],
            }
        )
    for substitution in result.substituted:
        print_line(f"* Substituted: {substitution}", "yellow")
    for model, reason in result.left_out.items():
        print_line(f"Not run: {model}: {reason}", "yellow")
    if study.data and data.source == "sample":
        print_line(f"For the paper's data, see veridical fetch {study.data}", "yellow")
    for run in result.runs:
        _print_failure_rates(run)
    if study.deviations:
        print_line(f"Note: {study.deviations}.", "dim")
    print_line(f"Inputs: {describe_inputs(data, result.runs[0].record.skipped)}")
    for run in result.runs:
        print_line(f"Report: {run.report}")


def _format_range(style: NumberStyle, *bounds: float) -> str:
    texts = (format_value(bound, style) for bound in bounds if not pd.isna(bound))
    return " to ".join(texts) or MISSING


def _print_failure_rates(run: Run) -> None:
    for finding in run.finding_list:
        if finding.name == FAILURE_RATE and finding.failed:
            print_line(f"{finding.model}: {finding.sentence} The table excludes those.", "bold red")


def print_tracks(result: TrackBuildResult, path: Path) -> None:
    """Print how many candidates each filter removed, and a summary of the remaining tracks."""
    counts = result.counts
    filters = [(stage, name) for stage, names in FILTER_STAGES.items() for name in names]
    print_columns(
        {
            "Candidates": [
                f"{counts[stage]:,} {stage}" if name == FILTER_STAGES[stage][0] else ""
                for stage, name in filters
            ],
            "Filter": [name for _, name in filters],
            "Removed": [f"{counts[name]:,}" for _, name in filters],
        }
    )
    metres = [view.metres for track in result.tracks for view in track.views]
    scenes = format_count(len({track.scene for track in result.tracks}), "scene")
    print_line(
        f"{format_count(len(result.tracks), 'track')} of {scenes}, with "
        f"{format_count(len(metres), 'view')}, {min(metres):.2f} to {max(metres):.2f} m apart"
    )
    print_line(f"Contact sheet: {path.with_suffix('.png')}")
    print_line(f"Audit them with --data {shlex.quote(str(path))}")


def print_tuning_result(result: TuningResult) -> None:
    """Print each metric before and after tuning, and the excluded inputs."""
    rows = [row for _, row in result.table.iterrows()]
    print_columns(
        {
            "Metric": [row.figure for row in rows],
            "Before": [format_value(row.before, "number") for row in rows],
            "After": [format_value(row.after, "number") for row in rows],
            "Change": [format_value(row.change, "change") for row in rows],
            "95% interval": [_format_range("change", row.low, row.high) for row in rows],
            "Images": [f"{row.n:,}" for row in rows],
        }
    )
    if result.record.objective == "mirrors" and not any("Mirror" in row.figure for row in rows):
        print_line("No mirror was scored: none in the test data has a flat frame.", "bold yellow")
    _print_failure_rates(result.test)
    excluded = ((reason, name) for name, reason in result.record.left_out.items())
    for reason, names in group_by_reason(excluded).items():
        frames = format_count(len(names), "frame")
        print_line(f"Not trained on: {names[0]} ({frames}): {reason}", "yellow")
    print_line(
        f"Test inputs: {describe_inputs(result.test.record.data, result.test.record.skipped)}"
    )
    print_line(f"Report: {result.test.report}")
    print_line(f"Audit the model with veridical audit {shlex.quote(str(result.path))}")


def print_explanation(explanation: Explanation) -> None:
    """Print each protocol choice's effect on the metric, and the combinations that match."""
    for model, table in explanation.table.groupby("model", sort=False):
        print_line(f"\n{explanation.figure} of {model}, one choice at a time", "bold")
        single = table[table["changes"] <= 1]
        order = single["shift"].abs().mask(single["choice"] == AS_RUN, float("inf"))
        _print_choices(single.loc[order.sort_values(ascending=False).index], explanation.figure)
        if (published := explanation.published) is None:
            continue
        ranked = table.assign(gap=(table["value"] - published).abs())
        matches = ranked[ranked["matches"]].sort_values(["changes", "gap"])
        summary = f"{len(matches)} of {len(table)} protocol variants are within {TOLERANCE}"
        print_line(
            f"{summary} of {published:g}" + (":" if len(matches) else ". The nearest:"), "bold"
        )
        closest = matches.head(MAX_MATCHES) if len(matches) else ranked.nsmallest(3, "gap")
        _print_choices(closest, explanation.figure)
        print_line(
            "A match is not proof: some of so many variants match by chance, and the model's "
            "weights and split were not varied."
        )


def _print_choices(table: pd.DataFrame, metric: str) -> None:
    def format_number(number: float, sign: str = "+") -> str:
        if abs(number) >= MIN_SCIENTIFIC:
            return format_value(number, "number", difference=bool(sign))
        return f"{number:{sign}.4f}".replace("-", "−")

    rows = [row for _, row in table.iterrows()]
    print_columns(
        {
            "Choice": list(table["choice"]),
            metric: [format_number(value, sign="") for value in table["value"]],
            "Shift": ["" if row.choice == AS_RUN else format_number(row["shift"]) for row in rows],
            "95% interval": [
                ""
                if row.choice == AS_RUN or pd.isna(row.low)
                else f"{format_number(row.low)} to {format_number(row.high)}"
                for row in rows
            ],
            "n": [f"{row_count:,}" for row_count in table["n"]],
        }
    )
