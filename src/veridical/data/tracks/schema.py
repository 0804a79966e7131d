"""The tracks file format (JSON Lines, one track per line)."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat

from veridical.core.arrays import Box
from veridical.core.errors import InputError
from veridical.core.options import Options
from veridical.data.io.files import read_text
from veridical.data.io.tables import read_json_lines

FILE_NAME = "tracks.jsonl"


def _validate_box(box: Box) -> Box:
    if box[0] >= box[2] or box[1] >= box[3]:
        raise ValueError("a box must be [left, top, right, bottom], in pixels")
    return box


_Coordinate = NonNegativeInt
_Box = Annotated[
    tuple[_Coordinate, _Coordinate, _Coordinate, _Coordinate], AfterValidator(_validate_box)
]


class ThirdObject(Options):
    """A third object in a view, to which an intervention can move the second box."""

    instance: int | None = None
    box: _Box
    metres: PositiveFloat
    """Distance from the first object."""


class TrackView(Options):
    """One query: an image and the boxes of two objects."""

    frame: str
    """A unit name in the track's `data`, or without `data` an image path relative to the file."""
    boxes: tuple[_Box, _Box]
    metres: PositiveFloat
    """Ground-truth distance between the two objects, measured in this view."""
    third: ThirdObject | None = None


class Track(Options):
    """Two objects in several views."""

    format: Literal[1] = 1
    track: str
    """The name, unique within its `source`."""
    scene: str | None = None
    source: str = "own"
    """The dataset name used in reports."""
    data: str | None = None
    """The dataset of its frames, as for `--data`. A path is relative to the file's directory."""
    data_options: dict[str, Any] = Field(default_factory=dict)
    instances: tuple[int, int] | None = None
    views: tuple[TrackView, ...] = Field(min_length=1)


def serialize_tracks(tracks: Sequence[Track]) -> str:
    """Serialise `tracks` as JSON Lines."""
    return "".join(f"{track.model_dump_json(exclude_none=True)}\n" for track in tracks)


def is_tracks_file(path: Path) -> bool:
    """Return whether a JSON Lines file contains tracks rather than point pairs."""
    return '"views"' in read_text(path).lstrip().partition("\n")[0]


def read_tracks(path: Path) -> list[Track]:
    """Read and validate a tracks file."""
    tracks: dict[tuple[str, str], Track] = {}
    for location, fields in read_json_lines(path):
        if fields.get("format", 1) != 1:
            raise InputError(f"{location} has format {fields['format']}: upgrade Veridical")
        track = Track.parse(fields, prefix=f"{location}: ")
        if tracks.setdefault((track.source, track.track), track) is not track:
            raise InputError(f"{location}: duplicate track name {track.track} in {track.source}")
    return list(tracks.values())
