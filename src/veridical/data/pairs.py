"""Ordinal depth pair files: JSON Lines, CSV/TSV, Human vs Machine 3D Vision JSON and DA-2K."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat

from veridical.core.arrays import Size
from veridical.core.errors import InputError
from veridical.core.options import Options
from veridical.data.io.files import read_text
from veridical.data.io.tables import (
    IMAGE_HEADINGS,
    normalize_label,
    read_json_lines,
    read_number,
    read_table,
)

TABLE_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (*TABLE_SUFFIXES, ".json", ".jsonl")
COORDINATES = ("ax", "ay", "bx", "by")
POINT_ALIASES = {"a": "a", "1": "a", "first": "a", "b": "b", "2": "b", "second": "b"}


class Pair(Options):
    """Two points in an image, and which of them is closer to the camera."""

    image: str
    """The image path, relative to the directory of the pairs file."""
    a: tuple[NonNegativeFloat, NonNegativeFloat]
    """(x, y) in pixels of the upright image."""
    b: tuple[NonNegativeFloat, NonNegativeFloat]
    closer: Literal["a", "b"]
    category: str = "normal"
    misleading: bool = False
    """Whether the depicted depth has the opposite order."""
    why: str = ""
    id: str = Field("", exclude=True)
    """A hash of the image file and the points, set when the sample is loaded."""

    @property
    def closer_side(self) -> Literal["left", "right"]:
        """The side of the closer point. For equal x, the upper point counts as left."""
        return "left" if (self.a < self.b) == (self.closer == "a") else "right"

    def resize(self, old_size: Size, new_size: Size) -> Self:
        """Return the pair with its points mapped from an image of `old_size` to `new_size`."""
        scale_y, scale_x = new_size[0] / old_size[0], new_size[1] / old_size[1]
        a, b = (
            (max(0, (x + 0.5) * scale_x - 0.5), max(0, (y + 0.5) * scale_y - 0.5))
            for x, y in (self.a, self.b)
        )
        return self.model_copy(update={"a": a, "b": b})


def write_pairs(path: Path, pairs: Sequence[Pair]) -> None:
    """Write `pairs` as JSON Lines."""
    path.write_text("".join(f"{pair.model_dump_json()}\n" for pair in pairs), encoding="utf-8")


def read_pairs(path: Path, *, require_nonempty: bool = False) -> list[Pair]:
    """Read a pairs file in any supported format.

    An empty table is an error. Empty JSON is an error only with `require_nonempty`, because
    `render` writes an empty file for a scene that has no suitable pairs.
    """
    is_table = path.suffix.lower() in TABLE_SUFFIXES
    pairs = []
    for location, fields in _read_table_records(path) if is_table else _read_json_records(path):
        pair = Pair.parse(fields, prefix=f"{location}: ")
        if pair.a == pair.b:
            raise InputError(f"{location}: its two points are the same")
        pairs.append(pair)
    if not pairs and (is_table or require_nonempty):
        raise InputError(f"{path} contains no pairs")
    return pairs


def _read_json_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        document = json.loads(read_text(path))
    except (ValueError, RecursionError):
        document = None
    match document:
        case {"pairs": [*records]} | [*records]:
            for number, record in enumerate(records, 1):
                fields = _convert_paper_record(record) if isinstance(record, dict) else {}
                yield f"{path}, pair {number}", fields
        case {**annotations} if "closer" not in annotations:
            for image, entries in annotations.items():
                location = f"{path}, under {image}"
                for record in entries if isinstance(entries, list) else [None]:
                    yield location, _convert_da_2k_record(str(image), record, location)
        case {**single_record}:
            yield f"{path}, line 1", {str(name): value for name, value in single_record.items()}
        case _:
            yield from read_json_lines(path)


def _convert_paper_record(record: dict[str, Any]) -> dict[str, Any]:
    aliases, unused_keys = {"img": "image", "truth": "closer"}, {"id", "w", "h", "models"}
    return {aliases.get(key, key): value for key, value in record.items() if key not in unused_keys}


def _convert_da_2k_record(image: str, record: object, location: str) -> dict[str, Any]:
    match record:
        case {"point1": [ay, ax], "point2": [by, bx], "closer_point": "point1" | "point2" as point}:
            category = PurePosixPath(image).parent.name or "normal"
            a, b, closer = (ax, ay), (bx, by), POINT_ALIASES[point[-1]]
            return {"image": image, "a": a, "b": b, "closer": closer, "category": category}
    raise InputError(f"{location}: a pair needs point1, point2 and closer_point")


def _read_table_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    def is_header(cells: set[str]) -> bool:
        return {"image", "closer", *COORDINATES} <= set(map(_normalize_heading, cells))

    for line, row in read_table(path, is_header, "image, ax, ay, bx, by and closer"):
        location = f"{path}, line {line}"
        cells = {_normalize_heading(heading): cell for heading, cell in row.items()}
        for text in (cells[name] for name in COORDINATES):
            if re.fullmatch(r"[1-9]\.\d{3}", text):
                raise InputError(f"{location}: {text} could be thousands; write it without a point")
        ax, ay, bx, by = (read_number(cells[name], location) for name in COORDINATES)
        closer = re.sub(r"^point\s*", "", normalize_label(cells["closer"]))
        fields = {
            "image": cells["image"],
            "a": (ax, ay),
            "b": (bx, by),
            "closer": POINT_ALIASES.get(closer, closer),
            "category": normalize_label(cells.get("category", "")) or "normal",
            "misleading": cells.get("misleading") or False,
            "why": cells.get("why", ""),
        }
        yield location, fields


def _normalize_heading(heading: str) -> str:
    """Return the canonical name of a column.

    >>> [*map(_normalize_heading, ["a_x", "y 2", "xb", "photo", "nearer"])]
    ['ax', 'by', 'bx', 'image', 'closer']
    """
    name = re.sub(r"[\W_]", "", heading)
    if coordinate := re.fullmatch(r"(?=.?([xy]))(?=.?([ab12]))..", name):
        return POINT_ALIASES[coordinate[2]] + coordinate[1]
    return "image" if name in IMAGE_HEADINGS else {"nearer": "closer"}.get(name, name)
