"""Resolve a DATA argument to the reader that opens it."""

import json
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

from veridical.core import plugins
from veridical.core.errors import InputError
from veridical.core.options import Settings, suggest_name
from veridical.data import manifest, pairs
from veridical.data.io import images, video
from veridical.data.options import DataOptions
from veridical.data.pair_datasets import attach_pairs, read_pair_dataset
from veridical.data.sample import Dataset, Unit
from veridical.data.sparse_depth import attach_sparse_depth
from veridical.data.tracks.schema import FILE_NAME as TRACKS_FILE
from veridical.data.tracks.schema import Track, is_tracks_file, read_tracks
from veridical.data.tracks.units import make_track_units


def open_dataset(data: str | Path, options: DataOptions) -> Dataset:
    """Open a registered dataset (`NAME` or `NAME:PATH`), an image, a video or a directory.

    A registered name takes precedence over a directory of that name, which is written `./NAME`.
    """
    dataset = _override_camera(_read_dataset(data, options), options)
    if options.points:
        dataset = attach_sparse_depth(dataset, Path(options.points).expanduser())
    return attach_pairs(dataset, Path(options.pairs).expanduser()) if options.pairs else dataset


def open_dataset_with_settings(
    data: str | os.PathLike[str], settings: Settings
) -> tuple[Dataset, DataOptions]:
    """Open `data` with the `data.` options in `settings`. Return the parsed options too."""
    options = DataOptions.parse(settings.get("data", {}), prefix="data.")
    return open_dataset(data if isinstance(data, str) else Path(data), options), options


def get_source_name(data: str, dataset: Dataset) -> str:
    """Return a short display name for `data`."""
    name, path = _parse_source(data)
    return dataset.family or name or Path(path).resolve().name


def get_dataset_name(data: str) -> str:
    """Return the registered dataset name in `data`, or "" if `data` is a plain path."""
    return _parse_source(data)[0]


def make_source_relative(data: str, directory: Path) -> str:
    """Return `data` with its path, unless that is absolute, made relative to `directory`."""

    def make_relative(path: str) -> str:
        if Path(path).is_absolute():
            return path
        return os.path.relpath(Path(path).resolve(), directory.resolve())

    return transform_source_path(data, make_relative)


def _parse_source(data: str) -> tuple[str, str]:
    """Split `data` into a registered dataset name and a path. Either may be empty."""
    name, _, path = data.partition(":")
    if name not in plugins.list_entry_points("datasets"):
        name, path = "", data
    return name, str(Path(path).expanduser()) if path else ""


def transform_source_path(data: str, transform: Callable[[str], str]) -> str:
    """Apply `transform` to the path in `data`, if it has one."""
    name, path = _parse_source(data)
    if not path:
        return data
    path = Path(transform(path)).as_posix()
    if name:
        return f"{name}:{path}"
    # "./" distinguishes a directory from a registered dataset of the same name.
    return f"./{path}" if get_dataset_name(path) else path


def _read_track_dataset(file: Path) -> Dataset:
    """Return one unit per track in `file`, opening each referenced dataset once."""

    @cache
    def open_frames(data: str, options_json: str) -> dict[str, Unit]:
        options = DataOptions.parse(json.loads(options_json), prefix=f"{file}: data_options.")
        dataset = open_dataset(
            transform_source_path(data, lambda path: str(file.parent / path)), options
        )
        return {unit.name: unit for unit in dataset.units}

    def find_frame(track: Track, name: str) -> Unit:
        if track.data is None:
            return images.make_image_unit(file.parent / name, name)
        frames = open_frames(track.data, json.dumps(track.data_options))
        if name not in frames:
            raise InputError(f"{file}: {track.data} has no frame {name}")
        return frames[name]

    if not (tracks := read_tracks(file)):
        raise InputError(f"{file} contains no tracks")
    frames = [[find_frame(track, view.frame) for view in track.views] for track in tracks]
    return Dataset(tuple(make_track_units(tracks, frames)), metric=True)


def _override_camera(dataset: Dataset, options: DataOptions) -> Dataset:
    if not (make_camera := options.get_camera_factory()):
        return dataset
    option = "data.focal_pixels" if options.focal_pixels else "data.fov_degrees"
    units = (replace(unit, camera=make_camera, camera_origin=option) for unit in dataset.units)
    return replace(dataset, units=tuple(units))


def _read_dataset(data: str | Path, options: DataOptions) -> Dataset:
    readers = plugins.list_entry_points("datasets")
    name, root = _parse_source(str(data))
    if isinstance(data, str) and name:
        dataset: Dataset = readers[name].load()(Path(root) if root else None, options)
        if not dataset.units:
            details = (f"; {frame}: {reason}" for frame, reason in dataset.missing.items())
            raise InputError(f"{root} contains no frames in the {name} layout{next(details, '')}")
        return dataset

    path = Path(data).expanduser()
    if not data or not path.exists():
        name = str(data).partition(":")[0]
        hint = suggest_name(name, readers, fallback="see veridical list datasets")
        raise InputError(f"no file, directory or dataset is named {data}; {hint}")
    if options.split:
        raise InputError("data.split is for registered datasets; use data.sequences or data.frames")
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".json") and path.is_file() and is_tracks_file(path):
        return _read_track_dataset(path)
    if (path / manifest.FILE_NAME).exists():
        return manifest.read_manifest(path / manifest.FILE_NAME)
    if path.is_dir() and manifest.find_scene_manifests(path):
        return manifest.read_scenes(path)
    if (path / TRACKS_FILE).is_file():
        return _read_track_dataset(path / TRACKS_FILE)
    if path.is_dir() or suffix == ".tar":
        return images.read_image_directory(path)
    if suffix == ".toml":
        return manifest.read_manifest(path)
    if suffix in pairs.SUFFIXES:
        return read_pair_dataset(path)
    if suffix in video.SUFFIXES:
        return video.read_video(path, options)
    return Dataset((images.make_image_unit(path, path.name),))
