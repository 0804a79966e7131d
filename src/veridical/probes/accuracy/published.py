"""Looks up the published accuracy that a run should reproduce."""

from pathlib import Path
from typing import Any

from pydantic import Field

from veridical.core.model_options import OptionRole, list_option_names
from veridical.core.options import Options, group_options
from veridical.data.io.tables import read_toml
from veridical.probes.common.published_results import PaperTableRow, find_table_rows
from veridical.results.findings import PublishedValue
from veridical.results.schema import ModelRecord

TOLERANCE = 0.003
"""The maximum absolute difference in AbsRel that counts as a reproduction."""


class _FileEntry(Options):
    model: str
    options: dict[str, Any] = Field(default_factory=dict)
    source: str
    protocols: dict[str, dict[str, float]]


class _FileFormat(Options):
    figures: list[_FileEntry]


def read_published_file(path: Path) -> list[PaperTableRow]:
    """Parse an `accuracy.published_figures` file into one row per entry and protocol."""
    return [
        PaperTableRow(
            model_source=entry.model,
            citation=entry.source,
            data_name=protocol,
            protocol=protocol,
            options={f"model.{name}": value for name, value in entry.options.items()},
            published=dict(values),
        )
        for entry in _FileFormat.parse(read_toml(path), prefix=f"{path}: ").figures
        for protocol, values in entry.protocols.items()
    ]


def find_protocol_values(
    path: Path | None, model: ModelRecord, protocol: str
) -> dict[str, PublishedValue]:
    """Return the values published for `model`, with its options, under `protocol`.

    They come from the file at `path`, or from the built-in tables if it is None.
    """
    return {
        name: PublishedValue(
            value=value,
            tolerance=TOLERANCE if name == "abs_rel" else None,
            data=protocol,
            source=row.citation,
        )
        for row in (read_published_file(path) if path else find_table_rows("accuracy", model))
        if (row.model_source, row.protocol) == (model.source, protocol) and _has_options(model, row)
        for name, value in row.get_point_values().items()
    }


def _has_options(model: ModelRecord, row: PaperTableRow) -> bool:
    """Compare the options that define a model. No stated preprocessing matches any but `paper`."""
    ignored = list_option_names(OptionRole.DECLARATION, OptionRole.EXECUTION, OptionRole.INERT)
    actual = {name: value for name, value in model.options.items() if name not in ignored}
    expected = dict(group_options(row.options).get("model", {}))
    if row.preprocessing and "preprocessing" in actual:
        expected.setdefault("preprocessing", row.preprocessing)
    if actual.get("preprocessing") in ("authors", "transformers"):
        expected.setdefault("preprocessing", actual["preprocessing"])
    return actual == expected
