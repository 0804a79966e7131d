"""Attach the point pairs of a pairs file to the images that it references."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any

from veridical.core.arrays import Size
from veridical.core.camera import Camera
from veridical.core.errors import InputError
from veridical.core.hashing import hash_file, hash_json
from veridical.data.io.files import File
from veridical.data.io.images import SUFFIXES, make_image_unit
from veridical.data.io.tables import NameMatcher, make_name_matcher
from veridical.data.options import DataOptions
from veridical.data.pairs import Pair, read_pairs
from veridical.data.sample import Dataset, Source


def attach_pairs(dataset: Dataset, file: Path) -> Dataset:
    """Return `dataset` with the pairs in `file` replacing its existing pairs."""
    match_name = make_name_matcher((unit.name, unit.image.file.name) for unit in dataset.units)

    def find_unit_name(image_path: str) -> str | None:
        parts = PureWindowsPath(image_path).parts
        matches = (match_name("/".join(parts[start:])) for start in range(len(parts)))
        return next(filter(None, matches), None)

    pairs_by_image = _group_by_image(read_pairs(file), find_unit_name, file, "in the dataset")
    units = []
    for unit in dataset.units:
        layers = dict(unit.layers)
        layers.pop("pairs", None)
        if unit.name in pairs_by_image:
            layers["pairs"] = _make_pairs_source(file, unit.image, pairs_by_image[unit.name])
        units.append(replace(unit, layers=layers))
    return replace(dataset, units=tuple(units))


def read_pair_dataset(file: Path) -> Dataset:
    """Return a dataset of the images that the pairs `file` references, each with its pairs."""

    @cache
    def make_matcher(directory: Path) -> NameMatcher:
        names = (path.name for path in directory.glob("*") if path.suffix.lower() in SUFFIXES)
        return make_name_matcher((name, name) for name in names)

    def find_relative_path(image_path: str) -> str | None:
        path = Path(image_path.replace("\\", "/"))
        name = make_matcher(file.parent / path.parent)(path.name)
        return (path.parent / name).as_posix() if name else None

    pairs_by_image = _group_by_image(
        read_pairs(file, require_nonempty=True), find_relative_path, file, "relative to that file"
    )
    units = []
    for name, pairs in pairs_by_image.items():
        unit = make_image_unit(file.parent / name, name)
        units.append(replace(unit, layers={"pairs": _make_pairs_source(file, unit.image, pairs)}))
    return Dataset(tuple(units))


def read_da_2k(path: Path | None, options: DataOptions) -> Dataset:
    """DA-2K: 2,000 ordinal depth pairs in eight scene categories."""
    options.resolve_split("test")
    if path is None:
        raise InputError("da-2k requires a path, as in da-2k:/data/DA-2K")
    if path.is_file():
        candidates = [path]
    else:
        candidates = [*path.glob("annotations.json"), *sorted(path.glob("*/annotations.json"))]
    if not candidates:
        raise InputError(f"{path} contains no annotations.json")
    return replace(read_pair_dataset(candidates[0]), family="da-2k")


def _group_by_image(
    pairs: Iterable[Pair], find_name: NameMatcher, file: Path, search_scope: str
) -> dict[str, list[Pair]]:
    pairs_by_image = defaultdict(list)
    for pair in pairs:
        if not (name := find_name(pair.image)):
            raise InputError(f"{file} references {pair.image}, which was not found {search_scope}")
        pairs_by_image[name].append(pair)
    return pairs_by_image


def _make_pairs_source(file: Path, image: Source, pairs: Sequence[Pair]) -> Source:
    # The key "own" is part of the data fingerprint, so it cannot be renamed.
    settings = {"own": [pair.model_dump() for pair in pairs]}
    return Source(file, _load_pairs, settings, (image.file,), needs_camera=True)


def _load_pairs(
    file: Path, image: File, size: Size, camera: Camera | None, own: Sequence[Mapping[str, Any]]
) -> list[Pair]:
    image_hash = hash_file(image)
    pairs = [
        Pair(**record, id=hash_json([image_hash, sorted([record["a"], record["b"]])])[:12])
        for record in own
    ]
    height, width = size
    for x, y in (point for pair in pairs for point in (pair.a, pair.b)):
        if x > width or y > height:
            raise InputError(
                f"{file}: ({x:g}, {y:g}) is outside {image.name}, which is {width}x{height}; "
                "a point is (x, y) in pixels"
            )
    return pairs
