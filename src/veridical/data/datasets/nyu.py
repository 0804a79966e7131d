"""NYU Depth V2: the labelled MATLAB file and the common PNG exports."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

from veridical.core.camera import Camera
from veridical.core.errors import InputError
from veridical.core.plugins import import_extra
from veridical.data.datasets.common import DatasetBuilder, Sources, make_depth_source
from veridical.data.io import annotations
from veridical.data.io.files import FileTree
from veridical.data.options import DataOptions
from veridical.data.sample import Dataset, Layer, Source, Unit

CAMERA = Camera(fx=518.8579, fy=519.4696, cx=325.5824, cy=253.7362)
FRAME_COUNTS = {"test": 654, "train": 795, "all": 1449}
MATLAB_FILE = "nyu_depth_v2_labeled.mat"


def read_nyu(path: Path | None, options: DataOptions) -> Dataset:
    """NYU Depth V2: the labelled .mat with splits.mat, or the BTS, Marigold or Hu export."""
    split = options.resolve_split(*FRAME_COUNTS)
    fields: dict[str, Any] = {"family": "nyu", "protocol": "paper-nyu"}
    fields["expected_count"] = FRAME_COUNTS[split]
    if path and path.suffix == ".mat":
        return _read_matlab(path, split, fields)
    tree = FileTree(path, "nyu")
    mat_file = tree.find_file(MATLAB_FILE)
    if isinstance(mat_file, Path) and mat_file.is_relative_to(tree.root):
        return _read_matlab(mat_file, split, fields)

    builder = DatasetBuilder(tree)
    matches = tree.match_paths(r"(?:(train|test)/)?([^/]+)/rgb_(\d+)\.(png|jpg)")
    for prefix, frame_split, scene, number, suffix in (match.groups() for match in matches):
        if frame_split and split not in {frame_split, "all"}:
            continue
        directory = f"{prefix}{frame_split}/{scene}" if frame_split else f"{prefix}{scene}"
        # BTS exports JPEGs numbered from 0. Marigold exports PNGs numbered from 1.
        depth = f"{directory}/{'sync_depth' if suffix == 'jpg' else 'depth'}_{number}.png"
        name = f"{scene}/{number}"
        if files := builder.find_files(name, f"{directory}/rgb_{number}.{suffix}", depth):
            sources: Sources = {"depth": make_depth_source(files[1], 0.001)}
            if filled := tree.get(f"{directory}/filled_{number}.png"):
                sources["filled_depth"] = make_depth_source(filled, 0.001)
            builder.add(name, files[0], scene, sources, CAMERA)
    for match in tree.match_paths(r"(\d+)_colors\.png") if split == "test" else ():
        if files := builder.find_files(match[2], match[0], f"{match[1]}{match[2]}_depth.png"):
            sources = {"depth": make_depth_source(files[1], 0.001)}
            builder.add(match[2], files[0], None, sources, CAMERA)

    # Exports do not declare whether their depth is inpainted, and Marigold's "filled" files hold
    # raw depth. Detect it from the first frame: raw sensor depth always has holes.
    first_layers = builder.units[0].layers if builder.units else {}
    dense = {layer for layer, source in first_layers.items() if not np.isnan(source.read()).any()}
    if "filled_depth" not in dense:
        builder.units = [
            replace(unit, layers={"depth": unit.layers["depth"]}) for unit in builder.units
        ]
    return builder.build(depth_filled="depth" in dense, **fields)


def _read_matlab(path: Path, split: str, fields: dict[str, Any]) -> Dataset:
    with (
        annotations.wrap_read_errors(path),
        import_extra("h5py", extra="hdf5").File(path, "r") as file,
    ):
        # MATLAB stores each string as a reference to its character codes.
        scenes, names = (
            ["".join(map(chr, file[reference][()].ravel())) for reference in file[key][()].ravel()]
            for key in ("scenes", "names")
        )
    indices = list(range(len(scenes)))
    if split != "all":
        if not (splits := path.with_name("splits.mat")).exists():
            raise InputError(f"{splits} is missing: it defines the official split")
        with annotations.wrap_read_errors(splits):
            indices = (scipy.io.loadmat(splits)[f"{split}Ndxs"].ravel().astype(int) - 1).tolist()

    def make_source(key: str, index: int) -> Source:
        return Source(path, _read_frame, {"key": key, "index": index})

    keys: dict[Layer, str] = {"depth": "rawDepths", "filled_depth": "depths", "labels": "labels"}
    units = tuple(
        Unit(
            f"{index + 1:04}",
            make_source("images", index),
            scenes[index],
            {layer: make_source(key, index) for layer, key in keys.items()},
            CAMERA,
        )
        for index in indices
        if index < len(scenes)
    )
    return Dataset(units, metric=True, label_names=("unlabelled", *names), **fields)


def _read_frame(path: Path, key: str, index: int) -> Any:
    with (
        annotations.wrap_read_errors(path),
        import_extra("h5py", extra="hdf5").File(path, "r") as file,
    ):
        values = np.ascontiguousarray(file[key][index].T)  # HDF5 reverses MATLAB's axes.
    if key == "images":
        return values
    return values.astype(np.int32) if key == "labels" else annotations.convert_to_depth(values)
