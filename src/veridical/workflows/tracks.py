"""`tracks`: builds ViewDiag's benchmark from a dataset, and writes it with a contact sheet."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import PIL.Image
from PIL import ImageDraw

from veridical.core.errors import InputError
from veridical.core.options import check_option_groups, group_options
from veridical.data.registry import (
    get_source_name,
    make_source_relative,
    open_dataset_with_settings,
)
from veridical.data.sample import Unit
from veridical.data.selection import check_limit, select_evenly, select_units
from veridical.data.tracks.builder import TRACK_REQUIREMENTS, TrackBuildResult, build_tracks
from veridical.data.tracks.filters import TrackFilters
from veridical.data.tracks.schema import FILE_NAME, Track, serialize_tracks
from veridical.stimuli.visual_prompts import draw_boxes

MAX_SHEET_ROWS, CELL_WIDTH, CELL_HEIGHT, CAPTION_HEIGHT = 24, 192, 144, 16


def tracks(
    data: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    limit: int | None = None,
) -> TrackBuildResult:
    """Find object pairs that are visible in several posed RGB-D views, with their distances.

    Args:
        data: As for `audit`. It must have metric depth, intrinsics, poses and instance ids.
        out: A `.jsonl` file, or a directory for `tracks.jsonl`. A contact sheet is written beside
            it as a `.png`. If None, nothing is written.
        options: As `--set` takes them: `{"tracks.min_views": 2, "data.sequences": "a,b"}`.
        limit: The maximum number of tracks, selected evenly over the data.

    Raises:
        InputError: The data lacks a layer, no track passes the filters, or `out` has other content.
    """
    settings = group_options(options or {})
    check_option_groups(settings, ["tracks", "views"], allow_models=False)
    check_limit(limit)
    values = {**settings.get("views", {}), **settings.get("tracks", {})}
    filters = TrackFilters.parse(values, prefix="tracks.")
    dataset, data_options = open_dataset_with_settings(data, settings)
    dataset = replace(
        dataset, units=tuple(unit for _, unit in select_units(dataset, data_options, None))
    )
    if missing := dataset.list_missing(TRACK_REQUIREMENTS):
        raise InputError(f"tracks need {' and '.join(missing)}, which the data does not have")

    source = get_source_name(fspath(data), dataset)
    result = build_tracks(dataset, filters.apply_preset(dataset.family), source, limit)
    if not result.tracks:
        raise InputError(result.describe_rejections())
    if out is not None:
        path = resolve_tracks_path(out)
        provenance = {
            "data": make_source_relative(fspath(data), path.parent),
            "data_options": data_options.model_dump(mode="json", exclude_defaults=True),
        }
        text = serialize_tracks([track.model_copy(update=provenance) for track in result.tracks])
        sheet = _draw_contact_sheet(result.tracks, {unit.name: unit for unit in dataset.units})
        _write_new_files({path: text.encode(), path.with_suffix(".png"): sheet})
    return result


def resolve_tracks_path(out: str | PathLike[str]) -> Path:
    """Return the tracks file for `out`, which is a file or a directory."""
    path = Path(out).expanduser()
    return path if path.suffix.lower() in (".jsonl", ".json") else path / FILE_NAME


def _write_new_files(contents: Mapping[Path, bytes]) -> None:
    for path, content in contents.items():
        if path.exists() and path.read_bytes() != content:
            raise InputError(f"{path} holds something else: remove it, or choose another --out")
    for path, content in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def _draw_contact_sheet(all_tracks: Sequence[Track], frames: Mapping[str, Unit]) -> bytes:
    """Return a PNG with one row of views per track, for up to `MAX_SHEET_ROWS` tracks."""
    selected = [all_tracks[index] for index in select_evenly(len(all_tracks), MAX_SHEET_ROWS)]
    step_x, step_y = CELL_WIDTH + 4, CELL_HEIGHT + 2 * CAPTION_HEIGHT + 4
    column_count = max(len(track.views) for track in selected)
    sheet = PIL.Image.new("RGB", (column_count * step_x, len(selected) * step_y), "white")
    draw = ImageDraw.Draw(sheet)
    for row, track in enumerate(selected):
        draw.text((2, row * step_y + 2), track.track, "black", font_size=12)
        for column, view in enumerate(track.views):
            left, top = column * step_x + 2, row * step_y + CAPTION_HEIGHT
            cell = PIL.Image.fromarray(draw_boxes(frames[view.frame].image.read(), view.boxes))
            cell.thumbnail((CELL_WIDTH, CELL_HEIGHT))
            sheet.paste(cell, (left, top))
            caption = f"{view.metres:.2f} m"
            draw.text((left, top + cell.height + 1), caption, "dimgrey", font_size=12)
    sheet.save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()
