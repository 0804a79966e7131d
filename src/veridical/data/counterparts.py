"""Counterparts ("twins" in files): pairs of similar frames that differ in one property."""

import csv
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from veridical.core.errors import InputError
from veridical.data.io.tables import NameMatcher, normalize_label, read_table

IllusionMeaning = Literal["error", "prior", "choice"]
"""How to interpret a prediction of the depicted depth: a missed cue, a prior, or a valid choice."""


@dataclass(frozen=True)
class CounterpartRecord:
    """One frame's row in a `twins` table.

    Attributes:
        twin: The name of the counterpart frame.
        illusion: The illusion type.
        view: The name of the viewpoint.
        role: Whether this frame contains the illusion or is its control.
        judged_by: "shape" ignores the overall distance of the changed region.
    """

    twin: str
    illusion: str
    view: str
    role: Literal["illusion", "control"]
    meaning: IllusionMeaning
    judged_by: Literal["distance", "shape"] = "distance"


COLUMNS = ("frame", *(field.name for field in fields(CounterpartRecord)))
REQUIRED_COLUMNS = COLUMNS[:-1]


def write_counterparts(path: Path, records: Mapping[str, CounterpartRecord]) -> None:
    """Write a `twins` table from `records`, which is keyed by frame name."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows({"frame": name} | asdict(record) for name, record in records.items())


def read_counterparts(path: Path, match_frame: NameMatcher) -> dict[str, CounterpartRecord]:
    """Read a `twins` table by frame name. `match_frame` resolves the names in its cells."""
    records: dict[str, CounterpartRecord] = {}
    for line, cells in read_table(
        path, set(REQUIRED_COLUMNS).issubset, ", ".join(REQUIRED_COLUMNS)
    ):
        frame, twin = match_frame(cells["frame"]), match_frame(cells["twin"])
        if frame is None or twin is None:
            unmatched_name = cells["twin" if frame else "frame"]
            raise InputError(f"{path}, line {line}: no frame is named {unmatched_name}")
        if frame in records:
            raise InputError(f"{path}, line {line}: frame {frame} is listed twice")
        try:
            values = {name: normalize_label(text) for name, text in cells.items() if text} | {
                "twin": twin
            }
            records[frame] = TypeAdapter(CounterpartRecord).validate_python(values)
        except ValidationError as error:
            issue = error.errors()[0]
            raise InputError(f"{path}, line {line}: {issue['loc'][0]}: {issue['msg']}") from None
    return records
