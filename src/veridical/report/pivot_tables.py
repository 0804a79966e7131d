"""Pivot tables of findings, with one column per metric or per model."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from veridical.report import formatting
from veridical.results.alignments import RAW, align_findings, is_variant
from veridical.results.findings import Finding

MAX_ROWS, MAX_VISIBLE_TABLES = 30, 9


@dataclass(frozen=True)
class PivotTable:
    """Findings indexed by row label, then by column label. `index_name` describes the rows."""

    index_name: str
    rows: dict[str, dict[str, Finding]]

    @property
    def heading(self) -> str:
        """The heading of the first column."""
        return self.index_name[:1].upper() + self.index_name[1:]

    @property
    def columns(self) -> list[str]:
        """The column labels, in order of first appearance."""
        return list(dict.fromkeys(column for cells in self.rows.values() for column in cells))

    @property
    def findings(self) -> list[Finding]:
        """All cells, in row-major order."""
        return [finding for cells in self.rows.values() for finding in cells.values()]

    @property
    def has_headlines(self) -> bool:
        """Whether the rows are ungrouped findings."""
        return not self.findings[0].group

    @property
    def is_long(self) -> bool:
        """Whether there are more than `MAX_ROWS` rows, as for the points of a curve."""
        return len(self.rows) > MAX_ROWS


def select_visible(pivots: Sequence[PivotTable]) -> list[PivotTable]:
    """Return the tables that the report shows expanded. It collapses the others."""
    return [pivot for pivot in pivots if not pivot.is_long][:MAX_VISIBLE_TABLES]


def pivot_by_group(findings: Sequence[Finding]) -> list[PivotTable]:
    """Pivot one model's grouped findings: a table per set of group keys, a column per metric."""
    grouped = (finding for finding in findings if finding.group)
    return _pivot_findings(
        grouped, _join_group_keys, lambda finding: _label_alignment(finding.title, finding)
    )


def list_comparable(findings: Sequence[Finding]) -> list[Finding]:
    """Return one probe's single-model findings under the models' common alignment.

    Each model's aligned findings are followed by the originals that must stay visible: those in
    raw metres, and those with a verdict or a published value.
    """
    by_label = defaultdict(list)
    for finding in findings:
        if finding.versus is None:
            by_label[finding.model].append(finding)
    comparable: list[Finding] = []
    for originals, aligned_findings in zip(
        by_label.values(), align_findings([*by_label.values()]), strict=True
    ):
        comparable += aligned_findings
        comparable += (
            original
            for original, aligned in zip(originals, aligned_findings, strict=True)
            if (original.verdict, original.published) != (aligned.verdict, aligned.published)
            or original.alignment == RAW != aligned.alignment
        )
    return comparable


def pivot_by_model(findings: Sequence[Finding]) -> list[PivotTable]:
    """Pivot `findings` with a column per model: a table of headlines, and one per grouped metric.

    Values are in the same row only if they have the same alignment.
    """

    def get_index_name(finding: Finding) -> str:
        if finding.group:
            return _label_alignment(f"{finding.title}, by {_join_group_keys(finding)}", finding)
        return formatting.format_alignment(finding) or "Finding"

    comparable = list_comparable(findings)
    pivots = _pivot_findings(comparable, get_index_name, lambda finding: finding.model)
    # The per-model tables already list variants, so omit them here if only one model has any.
    if len({finding.model for finding in findings if is_variant(finding)}) == 1:
        pivots = [pivot for pivot in pivots if not is_variant(pivot.findings[0])]
    pivots.sort(key=lambda pivot: (not pivot.has_headlines, pivot.index_name == "Finding"))
    return pivots


def _label_alignment(heading: str, finding: Finding) -> str:
    """Append the alignment to `heading`, unless the row label of `finding` contains it."""
    return (
        heading if "alignment" in finding.group else formatting.append_alignment(heading, finding)
    )


def _join_group_keys(finding: Finding) -> str:
    return ", ".join(finding.group)


def _pivot_findings(
    findings: Iterable[Finding],
    get_index_name: Callable[[Finding], str],
    get_column: Callable[[Finding], str],
) -> list[PivotTable]:
    tables: dict[str, dict[str, dict[str, Finding]]] = defaultdict(dict)
    for finding in findings:
        row = formatting.format_group(finding, with_keys=False) or finding.title
        if "alignment" in finding.group and not is_variant(finding):
            row = formatting.append_alignment(row, finding)
        tables[get_index_name(finding)].setdefault(row, {})[get_column(finding)] = finding
    return [PivotTable(index_name, rows) for index_name, rows in tables.items()]
