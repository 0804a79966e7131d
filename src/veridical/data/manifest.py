"""Read a directory that has a `dataset.toml` manifest, or a directory of such directories."""

import glob
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from veridical.core.arrays import Map
from veridical.core.camera import Camera
from veridical.core.errors import InputError
from veridical.core.options import Options
from veridical.core.paths import is_hidden
from veridical.data.counterparts import CounterpartRecord, read_counterparts
from veridical.data.io import annotations
from veridical.data.io.annotations import METRES_PER_UNIT
from veridical.data.io.files import get_natural_sort_key, sanitize_filename
from veridical.data.io.images import SUFFIXES, has_exif_flip, read_image
from veridical.data.io.tables import (
    NameMatcher,
    make_name_matcher,
    normalize_label,
    read_table,
    read_toml,
)
from veridical.data.outputs import is_contact_sheet, is_output_directory
from veridical.data.pair_datasets import attach_pairs
from veridical.data.sample import Dataset, Layer, RelatedFrames, Sample, Source, Unit

FILE_NAME = "dataset.toml"


class _Intrinsics(Options):
    fx: float = Field(gt=0)
    fy: float = Field(gt=0)
    cx: float
    cy: float
    distortion: tuple[float, ...] = ()

    @field_validator("distortion")
    @classmethod
    def _check_coefficient_count(cls, coefficients: tuple[float, ...]) -> tuple[float, ...]:
        if len(coefficients) not in {0, 4, 5, 8, 12, 14}:
            raise ValueError("OpenCV's distortion has 4, 5, 8, 12 or 14 coefficients")
        return coefficients


class _Manifest(Options):
    images: str
    depth: str | None = None
    depth_unit: float | Literal["unknown"] | None = None
    labels: str | None = None
    label_names: str | None = None
    depth_filled: bool = False
    ignore: str | None = None
    scenes: str | None = None
    instances: str | None = None
    poses: str | None = None
    camera: dict[str, Any] | str | None = None
    rendered: bool = False
    depicted_depth: str | None = None
    twins: str | None = None
    pairs: str | None = None

    @field_validator("depth_unit", mode="before")
    @classmethod
    def _parse_depth_unit(cls, unit: object) -> object:
        if isinstance(unit, str):
            unit = METRES_PER_UNIT.get(unit.strip().lower(), unit.strip().lower())
        if unit == "unknown" or (isinstance(unit, int | float) and unit > 0):
            return unit
        raise ValueError('use "m", "cm", "mm", a depth scale in metres, or "unknown"')

    @model_validator(mode="after")
    def _check_dependent_keys(self) -> Self:
        if self.depth and self.depth_unit is None:
            raise ValueError('depth needs a depth_unit, such as "mm" or "unknown"')
        if self.twins and not (self.depth and self.depicted_depth):
            raise ValueError("twins needs depth and depicted_depth")
        return self


def read_manifest(path: Path) -> Dataset:
    """Return the dataset that the manifest at `path` describes, pairing files by stem."""
    manifest = _Manifest.parse(read_toml(path), prefix=f"{path}: ")
    images = _glob_by_stem(path, "images", manifest.images, SUFFIXES)
    missing: dict[str, str] = {}

    def pair_files(key: str, pattern: str, *, allow_shared: bool = False) -> dict[str, Path]:
        files = _glob_by_stem(path, key, pattern)
        if allow_shared and not glob.has_magic(pattern):
            return dict.fromkeys(images, *files.values())
        if unpaired := [image for stem, image in images.items() if stem not in files]:
            raise InputError(f'{unpaired[0]} has no file of the same stem in {key} = "{pattern}"')
        for stem in sorted(files.keys() - images.keys()):
            reason = f"{sanitize_filename(files[stem].name)} in {key} has no image"
            missing.setdefault(sanitize_filename(stem), reason)
        return files

    depth_scale = manifest.depth_unit if isinstance(manifest.depth_unit, float) else 1.0
    depth_settings = {"metres_per_count": depth_scale}
    readers: dict[Layer, tuple[str | None, Callable[..., Any], dict[str, float]]] = {
        "depth": (manifest.depth, _read_paired_depth, depth_settings),
        "depicted_depth": (manifest.depicted_depth, annotations.read_depth, depth_settings),
        "labels": (manifest.labels, annotations.read_ids, {}),
        "instances": (manifest.instances, annotations.read_ids, {}),
        "ignore": (manifest.ignore, annotations.read_mask, {}),
        "pose": (manifest.poses, annotations.read_pose, {}),
    }
    sources: dict[str, dict[Layer, Source]] = {stem: {} for stem in images}
    for layer, (pattern, reader, settings) in readers.items():
        if pattern:
            files = pair_files(layer, pattern, allow_shared=layer == "ignore")
            for stem in images:
                extra_files = (images[stem],) if layer == "depth" else ()
                sources[stem][layer] = Source(files[stem], reader, settings, extra_files)

    if manifest.twins:
        records = read_counterparts(path.parent / manifest.twins, _make_frame_matcher(images))
        for stem, record in records.items():
            sources[stem]["twin"] = Source(images[record.twin], _read_twin, asdict(record))

    cameras: dict[str, Camera] = {}
    if isinstance(manifest.camera, str):
        files = pair_files("camera", manifest.camera, allow_shared=True)
        cameras = {stem: annotations.read_camera(files[stem]) for stem in images}
    elif manifest.camera is not None:
        intrinsics = _Intrinsics.parse(manifest.camera, prefix=f"{path}: camera.")
        cameras = dict.fromkeys(images, Camera(**dict(intrinsics)))

    scenes: dict[str, str] = {}
    if manifest.scenes:
        scenes = _read_scene_table(path.parent / manifest.scenes, images)
    elif manifest.poses:  # Poses in one world frame are views of one scene.
        scenes = dict.fromkeys(images, "scene")

    label_names = (
        annotations.read_label_names(path.parent / manifest.label_names)
        if manifest.label_names
        else ()
    )
    dataset = Dataset(
        tuple(
            Unit(
                sanitize_filename(stem),
                Source(image, read_image),
                scenes.get(stem),
                sources[stem],
                cameras.get(stem),
                f"{path}: camera",
                rendered=manifest.rendered,
            )
            for stem, image in images.items()
        ),
        metric=isinstance(manifest.depth_unit, float),
        depth_filled=manifest.depth_filled,
        label_names=label_names,
        missing=missing,
    )
    return attach_pairs(dataset, path.parent / manifest.pairs) if manifest.pairs else dataset


def _read_twin(photo: Path, **kinship: Any) -> RelatedFrames:
    return RelatedFrames([Sample(read_image(photo))], CounterpartRecord(**kinship))


def _make_frame_matcher(images: Mapping[str, Path]) -> NameMatcher:
    return make_name_matcher((stem, image.name) for stem, image in images.items())


def find_scene_manifests(root: Path) -> list[Path]:
    """Return the manifests in the immediate subdirectories of `root`, in natural order."""
    paths = root.glob(f"*/{FILE_NAME}")
    return sorted(
        (path for path in paths if not is_hidden(path.parent.name)), key=get_natural_sort_key
    )


def read_scenes(root: Path) -> Dataset:
    """Merge the subdirectories of `root` that have a manifest into one multi-scene dataset."""
    paths = find_scene_manifests(root)
    datasets = {sanitize_filename(path.parent.name): read_manifest(path) for path in paths}
    label_names = max((dataset.label_names for dataset in datasets.values()), key=len)
    units, missing = [], dict[str, str]()
    for directory, dataset in datasets.items():
        # A list that is a prefix of another assigns no id a conflicting name.
        if dataset.label_names != label_names[: len(dataset.label_names)]:
            raise InputError(f"the scenes in {root} have different label_names")
        is_multi_scene = len({unit.scene for unit in dataset.units}) > 1
        for unit in dataset.units:
            scene = f"{directory}/{unit.scene}" if is_multi_scene else directory
            units.append(replace(unit, name=f"{directory}/{unit.name}", scene=scene))
        missing |= {f"{directory}/{name}": reason for name, reason in dataset.missing.items()}
    ignored = set(root.iterdir()) - {path.parent for path in paths}
    return Dataset(
        tuple(units),
        metric=all(dataset.metric for dataset in datasets.values() if dataset.provides("depth")),
        depth_filled=any(dataset.depth_filled for dataset in datasets.values()),
        missing=missing,
        label_names=label_names,
        ignored=tuple(
            sorted(sanitize_filename(path.name) for path in ignored if not is_hidden(path.name))
        ),
    )


def _read_paired_depth(file: Path, image: Path, metres_per_count: float) -> Map:
    if has_exif_flip(image):
        raise InputError(
            f"{image} is flipped or rotated by its EXIF orientation tag, so the orientation of "
            f"{file.name} is ambiguous: save both upright, without the tag"
        )
    return annotations.read_depth(file, metres_per_count)


def _glob_by_stem(
    manifest: Path, key: str, pattern: str, suffixes: frozenset[str] | None = None
) -> dict[str, Path]:
    """Return the files that match `pattern`, by stem. The extension is case-insensitive."""
    prefix, dot, suffix = pattern.replace("\\", "/").rpartition(".")
    if suffix.isalnum():
        suffix = "".join(f"[{letter.lower()}{letter.upper()}]" for letter in suffix)
    root, glob_pattern = manifest.parent, prefix + dot + suffix
    # Unlike `Path.glob`, `glob.glob` excludes hidden files and accepts absolute patterns.
    matches = glob.glob(glob_pattern, root_dir=root, recursive=True)  # noqa: PTH207
    matches = _exclude_outputs(root, glob_pattern, matches)
    files: dict[str, Path] = {}
    for path in sorted((root / match for match in matches), key=get_natural_sort_key):
        if path.is_dir() or is_hidden(path.name):
            continue
        if suffixes and path.suffix.lower() not in suffixes:
            continue
        if files.setdefault(path.stem, path) != path:
            raise InputError(f"{files[path.stem]} and {path} have the same stem: rename one")
    if not files:
        raise InputError(f'{manifest}: {key} = "{pattern}" matches no file')
    return files


def _exclude_outputs(root: Path, pattern: str, matches: list[str]) -> list[str]:
    """Drop the matches that a wildcard found in Veridical's output. Literal names are kept."""
    literal_names = {"", *Path(pattern).parts}

    @cache
    def list_directory(directory: Path) -> tuple[dict[str, Path], list[str]]:
        _, subdirectories, names = next(os.walk(root / directory), ("", [], []))
        # A rendered scene is data, which another manifest may select from.
        names = [name for name in names if not is_hidden(name) and name != FILE_NAME]
        files = {name: root / directory / name for name in names}
        return files, [name for name in subdirectories if not is_hidden(name)]

    @cache
    def is_excluded(directory: Path) -> bool:
        return directory.name not in literal_names and is_output_directory(
            *list_directory(directory)
        )

    return [
        str(path)
        for path in map(Path, matches)
        if not any(map(is_excluded, path.parents))
        and not is_contact_sheet(path.name, list_directory(path.parent)[0])
    ]


def _read_scene_table(path: Path, images: Mapping[str, Path]) -> dict[str, str]:
    """Return the scene of each frame, from a table with the columns `frame` and `scene`."""
    match_frame = _make_frame_matcher(images)
    scenes: dict[str, str] = {}
    canonical_names: dict[str, str] = {}
    for _, cells in read_table(path, {"frame", "scene"}.issubset, "frame and scene"):
        if (scene := cells["scene"]) and cells["frame"] and (stem := match_frame(cells["frame"])):
            scene = canonical_names.setdefault(normalize_label(scene), scene)
            if scenes.setdefault(stem, scene) != scene:
                raise InputError(f"{path} assigns frame {stem} to both {scenes[stem]} and {scene}")
    if unassigned := [stem for stem in images if stem not in scenes]:
        raise InputError(f"{path} has no scene for frame {unassigned[0]}")
    return scenes
