"""Attach a later frame to each posed frame, for probes that need two views."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from veridical.core.errors import Skip
from veridical.data.sample import Dataset, RelatedFrames, Requirement, Source, Unit

NEXT_FRAME_LAYERS: frozenset[Requirement] = frozenset({"pose", "depth"})


def attach_next_frames(
    indexed_units: Sequence[tuple[int, Unit]], dataset: Dataset, gap: int
) -> list[tuple[int, Unit]]:
    """Pair each unit with the unit `gap` indices later in its scene, selected or not."""
    paired_units = []
    for index, unit in indexed_units:
        target = dataset.units[index + gap] if index + gap < len(dataset.units) else None
        if target and _is_posed_view(target) and target.scene == unit.scene:
            unit = replace(unit, layers={**unit.layers, "next_frame": _make_frame_source(target)})
        paired_units.append((index, unit))
    return paired_units


def _is_posed_view(unit: Unit) -> bool:
    # Counterparts share a scene name, but their geometry differs.
    return unit.has("pose") and unit.has("camera") and not unit.has("twin")


def _make_frame_source(unit: Unit) -> Source:
    """Return a source that lists all files and settings of `unit`, for the data fingerprint."""
    sources = unit.get_sources(NEXT_FRAME_LAYERS)
    files = tuple(
        file for source in sources.values() for file in (source.file, *source.extra_files)
    )
    settings = {name: dict(source.settings) for name, source in sources.items()}
    return Source(unit.image.file, partial(_load, unit), settings, files)


def _load(unit: Unit, /, *files: object, **settings: object) -> RelatedFrames:
    try:
        return RelatedFrames([unit.load(NEXT_FRAME_LAYERS)])
    except Skip as reason:
        raise type(reason)(f"is followed by a frame that {reason}") from None
