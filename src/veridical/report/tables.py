"""Exports a run's tables as Markdown, LaTeX or CSV, escaping all text for that format."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Literal, get_args

from veridical.core.errors import InputError
from veridical.core.options import suggest_name
from veridical.core.redaction import replace_unprintable
from veridical.report import formatting, pivot_tables
from veridical.report.paths import shorten_paths
from veridical.results.alignments import is_variant
from veridical.results.findings import Finding
from veridical.results.run import Run, ensure_run
from veridical.results.schema import ProbeRecord

Format = Literal["markdown", "latex", "csv"]
CSV_COLUMNS = [
    "probe", "model", "versus", "name", "group", "value", "low", "high", "n", "clusters", "failed",
    "p_bonferroni", "published", "reason", "sentence", "alignment",
]  # fmt: skip
LATEX_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "#$%&_{}"},
        # Without braces, these would be parsed as an option of the previous row's \\.
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "×": r"$\times$",
        "−": "$-$",
        "–": "--",
        "δ": r"$\delta$",
        "Δ": r"$\Delta$",
    }
)


@dataclass(frozen=True)
class _TextTable:
    """Unescaped cells. The first row is the header."""

    caption: str
    rows: Sequence[Sequence[str]]

    def escape(self, escape_text: Callable[[str], str], separator: str) -> list[str]:
        """Return the escaped caption, then each row's escaped cells joined by `separator`."""
        rows = [[self.caption], *self.rows]
        return [separator.join(escape_text(_clean_text(cell)) for cell in row) for row in rows]


def export(run: Run | str | PathLike[str], format: Format, *, probe: str | None = None) -> str:
    """Return the tables of a run's report as text.

    Args:
        run: A run, or its directory.
        format: "markdown"; "latex", which needs the packages booktabs and longtable; or "csv",
            which has one row per finding, with unrounded numbers.
        probe: The name of the probe to export. By default, all are exported.
    """
    run, formats = ensure_run(run), get_args(Format)
    if format not in formats:
        raise InputError(f"{format} is not a format; {suggest_name(format, formats)}")
    records = [run.get_probe(probe)] if probe else run.record.probes
    return join_exports([export_probe(run, record) for record in records], format)


def export_probe(run: Run, probe: ProbeRecord) -> dict[Format, str]:
    """Return the tables of `probe` in every format, as input for `join_exports`."""
    findings = [finding for finding in run.finding_list if finding.probe == probe.name]
    tables = list(_build_tables(probe.title, findings))
    return {
        "markdown": "\n".join(map(_format_markdown, tables)),
        "latex": "\n".join(map(_format_latex, tables)),
        "csv": _format_csv_rows(findings),
    }


def join_exports(exports: Sequence[Mapping[Format, str]], format: Format) -> str:
    """Join results of `export_probe` into one document."""
    parts = [texts[format] for texts in exports if texts[format]]
    return "".join([",".join(CSV_COLUMNS), "\n", *parts]) if format == "csv" else "\n".join(parts)


def _build_tables(title: str, probe_findings: Sequence[Finding]) -> Iterator[_TextTable]:
    by_label = defaultdict(list)
    for finding in probe_findings:
        by_label[formatting.format_models(finding)].append(finding)
    per_model = [findings for findings in by_label.values() if not findings[0].versus]
    if len(per_model) > 1:
        pivots = pivot_tables.pivot_by_model(
            [finding for findings in per_model for finding in findings]
        )
        yield from (_convert_pivot(title, pivot) for pivot in pivots)
        if not any(is_variant(pivot.findings[0]) for pivot in pivots):
            for findings in per_model:
                for pivot in pivot_tables.pivot_by_group([*filter(is_variant, findings)]):
                    yield _convert_pivot(f"{title}: {findings[0].model}", pivot)
    for label, findings in by_label.items():
        if len(per_model) == 1 or findings[0].versus:
            caption = f"{title}: {label}"
            if headlines := [finding for finding in findings if not finding.group]:
                columns = formatting.format_columns(headlines).items()
                filled = ([heading, *cells] for heading, cells in columns if any(cells))
                yield _TextTable(caption, [*zip(*filled, strict=True)])
            yield from (
                _convert_pivot(caption, pivot) for pivot in pivot_tables.pivot_by_group(findings)
            )


def _convert_pivot(caption: str, pivot: pivot_tables.PivotTable) -> _TextTable:
    columns = pivot.columns
    rows = [
        [label, *(_format_cell(cells[column]) if column in cells else "" for column in columns)]
        for label, cells in pivot.rows.items()
    ]
    return _TextTable(f"{caption}, with 95% intervals", [[pivot.heading, *columns], *rows])


def _format_cell(finding: Finding) -> str:
    text = formatting.format_finding_value(finding)
    text += "" if finding.low is None else f" ({formatting.format_interval(finding)})"
    text += f", n = {formatting.format_sample_size(finding)}" if finding.failed else ""
    return text + (f", paper {formatting.format_published(finding)}" if finding.published else "")


def _format_markdown(table: _TextTable) -> str:
    # Besides markup, escape a colon inside a word and the dot of "www.", which trigger autolinks.
    special = re.compile(r"[\\`*_\[\]<>|&~$@]|:(?=\S)|(?<=www)\.")
    caption, *rows = table.escape(lambda text: special.sub(r"\\\g<0>", text), " | ")
    header, *body = (f"| {row} |" for row in rows)
    delimiter = "|---|" + "--:|" * (len(table.rows[0]) - 1)
    return "\n".join([f"### {caption}", "", header, delimiter, *body, ""])


def _format_latex(table: _TextTable) -> str:
    caption, *rows = table.escape(lambda text: text.translate(LATEX_ESCAPES), " & ")
    header, *body = (rf"{row} \\" for row in rows)
    begin = rf"\begin{{longtable}}{{l{'r' * (len(table.rows[0]) - 1)}}}"
    head = [begin, rf"\caption{{{caption}}} \\", r"\toprule", header, r"\midrule", r"\endfirsthead"]
    return "\n".join([*head, *body, r"\bottomrule", r"\end{longtable}", ""])


def _format_csv_rows(findings: Sequence[Finding]) -> str:
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    for finding in findings:
        published = finding.published.value if finding.published else None
        fields = dict(finding, group=formatting.format_group(finding), published=published)
        writer.writerow(_escape_formula(fields[name]) for name in CSV_COLUMNS)
    return stream.getvalue()


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if not isinstance(cell, str):
        return cell
    # In locales whose list separator is a semicolon, a new cell starts after each semicolon.
    return re.sub(r"(?:^|(?<=;))(?=[\s\"]*[=+\-@])", "'", _clean_text(cell))


def _clean_text(text: str) -> str:
    return replace_unprintable(shorten_paths(text))
