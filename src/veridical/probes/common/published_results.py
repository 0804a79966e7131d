"""The published tables of the three papers, loaded from `studies.toml`."""

from functools import cache
from pathlib import Path
from typing import Any

from pydantic import Field

from veridical.core.model_types import Preprocessing
from veridical.core.options import Options
from veridical.data.io.tables import read_toml
from veridical.results.findings import PublishedValue
from veridical.results.schema import DataRecord, ModelRecord

NO_MODEL = "none"
"""The placeholder model of a table that measures only the stimuli."""


class PaperTableRow(Options):
    """The published results of one model on one dataset.

    Attributes:
        model_source: The `ModelRecord.source` that it applies to, or `NO_MODEL` for any.
        citation: The paper, and the table or section.
        protocol: The accuracy protocol, if any.
        preprocessing: The `model.preprocessing`, if the model is a transformers depth model.
        options: The model's options, as `--set` takes them.
        published: Values or (low, high) ranges, by `Finding.key`.
    """

    model_source: str | None
    citation: str
    data_name: str
    protocol: str | None = None
    preprocessing: Preprocessing | None = None
    options: dict[str, Any] = Field(default_factory=dict)
    published: dict[str, float | tuple[float, float]] = Field(default_factory=dict)

    def get_point_values(self) -> dict[str, float]:
        """Return the published values that are not ranges."""
        return {key: value for key, value in self.published.items() if isinstance(value, float)}


class PaperTable(Options):
    """One table of a paper, and the recipe that reproduces it.

    Attributes:
        source: The paper, and the table or section.
        probe: The probe that measures it, or None if it is about fine-tuning `tuned_model`.
        data: The name of the dataset's reader. `data_name` is the dataset's display name.
        unit_count: The number of units that the paper measured.
        data_options: The options that apply only to that dataset.
        preprocessing: The `model.preprocessing` of every transformers depth model in it.
        deviations: The differences from the paper that remain with its data and models.
        models: The rows by model alias, or for fine-tuning by variant name.
    """

    about: str
    source: str
    probe: str | None = None
    tuned_model: str | None = None
    data: str | None = None
    data_name: str
    unit_count: int
    data_options: dict[str, Any] = Field(default_factory=dict)
    options: dict[str, Any] = Field(default_factory=dict)
    preprocessing: Preprocessing | None = None
    deviations: str | None = None
    models: dict[str, PaperTableRow]


@cache
def load_paper_tables() -> dict[str, PaperTable]:
    """Return the tables by study name."""
    document = read_toml(Path(__file__).with_name("studies.toml"))
    model_sources = document.pop("sources") | {NO_MODEL: NO_MODEL}
    for table in document.values():
        for alias, row in table["models"].items():
            row.update(
                model_source=model_sources.get(alias),
                citation=table["source"],
                data_name=table["data_name"],
                protocol=table.get("data_options", {}).get("accuracy.protocol"),
                preprocessing=table.get("preprocessing"),
            )
    return {name: PaperTable.model_validate(table) for name, table in document.items()}


def find_table_rows(probe: str, model: ModelRecord) -> list[PaperTableRow]:
    """Return the rows for `model` in the tables of `probe`."""
    return [
        row
        for table in load_paper_tables().values()
        for row in table.models.values()
        if table.probe == probe and row.model_source in (NO_MODEL, model.source)
    ]


def find_published_values(
    probe: str, model: ModelRecord, data: DataRecord
) -> dict[str, PublishedValue]:
    """Return the values for `model` from one table, preferring a KITTI table for KITTI data."""
    if not (rows := find_table_rows(probe, model)):
        return {}
    is_kitti = str(data.family).startswith("kitti")
    best = min(rows, key=lambda row: (row.data_name == "KITTI") != is_kitti)
    return {
        key: PublishedValue(value=value, data=best.data_name, source=best.citation)
        for key, value in best.get_point_values().items()
    }
