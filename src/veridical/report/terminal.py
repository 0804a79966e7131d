"""Prints a summary of a run to the terminal."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Literal

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from veridical.core.redaction import replace_unprintable
from veridical.report import formatting, pivot_tables
from veridical.report.scorecard import build_scorecard
from veridical.results.alignments import is_variant
from veridical.results.findings import ALL_MODELS, Finding
from veridical.results.run import Run

VERDICT_STYLES = {"fails": "bold red", "passes": "bold green", "unclear": "bold yellow"}
MAX_SKIP_REASONS, MAX_HEADING_WIDTH = 5, 16
MAX_PIVOT_COLUMNS, MIN_PROBES_FOR_SUMMARY = 3, 3


def print_line(text: str, style: str = "") -> None:
    """Print `text` literally, without interpreting markup or control codes."""
    console = Console()
    # Do not wrap redirected output, so that a log can be searched for a whole line.
    console.print(_escape(text), style=style, soft_wrap=not console.is_terminal, highlight=False)


def print_columns(columns: Mapping[str, Sequence[str]]) -> None:
    """Print the non-empty `columns` as a table. All but the first are right-aligned."""
    filled = {heading: cells for heading, cells in columns.items() if any(cells)}
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for index, (heading, cells) in enumerate(filled.items()):
        justify: Literal["left", "right"] = "right" if index else "left"
        header = textwrap.fill(heading, max(MAX_HEADING_WIDTH, *map(len, cells)))
        table.add_column(_escape(header), justify=justify, no_wrap=index > 0, overflow="fold")
    for row in zip(*filled.values(), strict=True):
        table.add_row(*map(_escape, row))
    Console().print(table)


def print_run(run: Run) -> None:
    """Print the headline findings, the skipped inputs and the path of the report."""
    record = run.record
    blocks = defaultdict(list)
    for finding in run.finding_list:
        blocks[finding.probe, formatting.format_models(finding)].append(finding)
    for (probe_name, label), findings in blocks.items():
        _print_block(findings, label, run.get_probe(probe_name).setting)
    for probe in record.probes:
        _print_common_alignment([f for f in run.finding_list if f.probe == probe.name])
        for sentence in formatting.describe_early_stops(record, probe.name):
            print_line(f"{probe.name}: {sentence}")
    for model in formatting.list_models(record):
        items = (
            f"{name.lower()} {text}" for name, text in formatting.summarize_model(model).items()
        )
        print_line(f"{model.label}: {'; '.join(items)}", "dim")
    for name, reason in record.not_run.items():
        print_line(f"Not run: {name}, as {reason}", "dim")
    print_line(f"Inputs: {formatting.describe_inputs(record.data, record.skipped)}")
    units_by_reason = formatting.group_by_reason(
        (skip.reason, skip.unit) for skip in record.skipped
    )
    for reason, units in islice(units_by_reason.items(), MAX_SKIP_REASONS):
        suffix = f" and {len(units) - 1:,} more" if len(units) > 1 else ""
        print_line(f"  {units[0]}{suffix}: {reason}", "yellow")
    if len(units_by_reason) > MAX_SKIP_REASONS:
        print_line("  and others, listed in the report", "yellow")
    if len(record.probes) >= MIN_PROBES_FOR_SUMMARY:
        _print_failures(run)
    print_line(f"Report: {run.report}")


def print_findings_table(columns: Mapping[str, Sequence[str]], alignments: Sequence[str]) -> None:
    """Print `columns` with each row's alignment, without a column that would exceed 80 characters.

    The first of `alignments` is printed above the table, and any other in the "Finding" cell.
    """
    default = next(filter(None, alignments), "")
    titles = [
        title if alignment in ("", default) else f"{title} ({alignment})"
        for title, alignment in zip(columns["Finding"], alignments, strict=True)
    ]
    if default:
        print_line(f"Alignment: {default}")
    print_columns({**columns, "Finding": titles})


def _print_block(findings: Sequence[Finding], label: str, setting: str) -> None:
    """Print one probe's findings for the model or pair of models called `label`."""
    first = findings[0]
    headlines = {finding.name for finding in findings if not finding.group}
    # Breakdowns of headline metrics appear only in the report, except that of the first metric.
    pivots = [
        p for p in pivot_tables.pivot_by_group(findings) if {f.name for f in p.findings} - headlines
    ]
    pivoted = [finding for pivot in pivots for finding in pivot.findings]
    listed = [f for f in findings if not f.group or (f.name == first.name and f not in pivoted)]
    if first.versus and all(finding.value is None for finding in listed):
        return
    print_line(f"\n{first.probe}: {label}", "bold")
    if not first.versus and label != ALL_MODELS:
        if setting and listed[0].value is not None:
            print_line(f"{listed[0].sentence} {setting}")
        for verdict in formatting.list_verdicts(listed):
            print_line(verdict.text, VERDICT_STYLES[verdict.outcome])
    if rows := formatting.drop_redundant(listed):
        columns = formatting.format_columns(rows)
        del columns["Alignment"]
        alignments = ["" if is_variant(row) else formatting.format_alignment(row) for row in rows]
        print_findings_table(columns, alignments)
    if first.versus:
        for reason in dict.fromkeys(finding.reason for finding in listed if finding.reason):
            print_line(f"Note: {reason}.", "dim")
        return
    for pivot in pivots:
        if not pivot.is_long:
            _print_pivot(pivot)


def _print_common_alignment(findings: Sequence[Finding]) -> None:
    """Print one probe's models side by side, if their default alignments differ."""
    headlines = [f for f in findings if f.name == findings[0].name and not (f.group or f.versus)]
    alignments = [finding.alignment for finding in headlines if finding.alignment]
    if len(set(alignments)) < 2:
        return
    pivot = next(
        pivot for pivot in pivot_tables.pivot_by_model(findings) if pivot.findings[0].alignment
    )
    if len(pivot.columns) == len(alignments):
        alignment = formatting.format_alignment(pivot.findings[0])
        print_line(f"\n{findings[0].probe}: all models under {alignment}", "bold")
        values = {
            model: _format_column(pivot, model, formatting.format_finding_value)
            for model in pivot.columns
        }
        print_columns({"Finding": list(pivot.rows), **values})


def _print_failures(run: Run) -> None:
    failures = [row for row in build_scorecard(run) if row.outcome == "fails"]
    print_line(
        "\nThe failures, worst first:" if failures else "\nNo probe found a clear failure.", "bold"
    )
    for row in failures:
        for finding in row.evidence:
            metric = (
                f"{formatting.format_title(finding)} {formatting.format_finding_value(finding)}"
            )
            metric += f", {formatting.format_alignment(finding)}" if finding.alignment else ""
            print_line(f"  {finding.model}: {row.text} ({metric})", "red")


def _print_pivot(pivot: pivot_tables.PivotTable) -> None:
    first, *others = pivot.columns[:MAX_PIVOT_COLUMNS]
    published_heading = formatting.format_published_heading(pivot.findings)
    print_columns(
        {
            pivot.heading: list(pivot.rows),
            first: _format_column(pivot, first, formatting.format_finding_value),
            "95% interval": _format_column(pivot, first, formatting.format_interval),
            published_heading: _format_column(pivot, first, formatting.format_published),
            **{
                column: _format_column(pivot, column, formatting.format_finding_value)
                for column in others
            },
        }
    )


def _format_column(
    pivot: pivot_tables.PivotTable, column: str, formatter: Callable[[Finding], str]
) -> list[str]:
    return [formatter(cells[column]) if column in cells else "" for cells in pivot.rows.values()]


def _escape(text: str) -> Text:
    """Prevent `text` from being interpreted as Rich markup or terminal control codes."""
    return Text("\n".join(replace_unprintable(line, "?") for line in text.split("\n")))
