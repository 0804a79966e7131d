"""Selects the alignment under which the errors of several models are comparable."""

from collections.abc import Mapping, Sequence

import pandas as pd

from veridical.results.findings import Finding

VARIANT = "variant"
"""The column that marks the rows of a unit that is scored under several alignments."""
RAW, AFFINE = "none", "affine"
"""No alignment; and a scale and shift fitted in each model's own output space."""
PARAMETER_COUNTS = {RAW: 0, "median": 1, "scale": 1, "depth": 2, "disparity": 2}
LABELS = {
    RAW: "raw metres",
    "median": "median scaling",
    "scale": "fitted scale",
    "depth": "scale+shift in depth",
    "disparity": "scale+shift in disparity",
    AFFINE: "scale+shift in own space",
    "to the truth": "fitted to ground truth",
}


def get_label(alignment: str | None) -> str:
    """Return the display name of `alignment`, or an empty string for None."""
    return LABELS.get(alignment, alignment) if alignment else ""


def select_alignments(available: Sequence[Sequence[str]]) -> list[str] | None:
    """Select one alignment for each model, or return None if they have no common one.

    This is the shared alignment with the fewest parameters. Affine depth and affine disparity
    share none, so each model is then fitted by scale and shift in its own output space.

    Args:
        available: For each model, the alignments that it was scored under, its default first.

    >>> select_alignments([["none", "median", "depth", "disparity"], ["disparity"]])
    ['disparity', 'disparity']
    >>> select_alignments([["depth"], ["disparity"]]), select_alignments([["none"], ["depth"]])
    (['depth', 'disparity'], None)
    """
    if shared := [name for name in available[0] if all(name in names for names in available)]:
        return [min(shared, key=lambda name: PARAMETER_COUNTS.get(name, 0))] * len(available)
    affine = [[name for name in names if PARAMETER_COUNTS.get(name) == 2] for names in available]
    return [names[0] for names in affine] if all(affine) else None


def name_selection(selection: Sequence[str]) -> str:
    """Return a single alignment name for a result of `select_alignments`."""
    return selection[0] if len(set(selection)) == 1 else AFFINE


def split_rows(
    headline_rows: pd.DataFrame, rows: pd.DataFrame, column: str
) -> dict[str, pd.DataFrame]:
    """Map each alignment of one model to its rows, starting with that of `headline_rows`.

    Args:
        headline_rows: The rows of a metric under the model's default alignment. Not empty.
        rows: The model's scored rows, of which the variants are used.
        column: The column that names the alignment.
    """
    tables = {str(headline_rows[column].iloc[0]): headline_rows}
    if VARIANT in rows:
        variants = rows[rows[VARIANT].eq(True) & rows["unit"].isin(headline_rows["unit"])]
        for name, table in variants.drop_duplicates(["unit", column]).groupby(column, sort=False):
            tables.setdefault(str(name), table)
    return tables


def is_variant(finding: Finding) -> bool:
    """Return whether `finding` repeats another under the alignment that its group names."""
    return finding.alignment is not None and finding.group.get("alignment") == finding.alignment


def align_findings(findings_by_model: Sequence[Sequence[Finding]]) -> list[list[Finding]]:
    """Replace each model's findings of one probe with those under the common alignment.

    The order is preserved. Variants, and findings without a common alignment, are unchanged.
    """
    indexes = [_index_by_alignment(findings) for findings in findings_by_model]

    def align_finding(finding: Finding, index: Mapping[str, Mapping[str, Finding]]) -> Finding:
        if finding.alignment is None or is_variant(finding):
            return finding
        others = [other for other in indexes if other is not index and finding.key in other]
        selection = select_alignments([list(entry[finding.key]) for entry in (index, *others)])
        if selection is None:
            return finding
        update = {"group": finding.group, "alignment": name_selection(selection)}
        return index[finding.key][selection[0]].model_copy(update=update)

    return [
        [align_finding(finding, index) for finding in findings]
        for findings, index in zip(findings_by_model, indexes, strict=True)
    ]


def restore_alignments(findings: Sequence[Finding], rows: pd.DataFrame) -> list[Finding]:
    """Add the alignments that version 0.1.0 stored in the `rows` of `accuracy` alone."""
    if "alignment" not in rows:
        return list(findings)
    by_model = rows.groupby("model")["alignment"].first().dropna().to_dict()
    return [
        finding.model_copy(
            update={"alignment": finding.group.get("alignment", by_model.get(finding.model))}
        )
        if (finding.probe, finding.versus) == ("accuracy", None)
        and finding.name not in {"floored_share", "failure_rate"}
        else finding
        for finding in findings
    ]


def _index_by_alignment(findings: Sequence[Finding]) -> dict[str, dict[str, Finding]]:
    """Map each finding's `key` to that finding and its variants, by alignment."""
    index: dict[str, dict[str, Finding]] = {}
    for finding in sorted(findings, key=is_variant):
        if finding.alignment is not None:
            ignored = {"alignment", "intrinsics"} if is_variant(finding) else set()
            values = (str(value) for key, value in finding.group.items() if key not in ignored)
            key = "/".join([finding.name, *values])
            index.setdefault(key, {}).setdefault(finding.alignment, finding)
    return index
