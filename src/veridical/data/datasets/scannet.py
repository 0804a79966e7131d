"""ScanNet, in the layout of its official exporter."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from veridical.core.arrays import Image, Size
from veridical.core.camera import Camera
from veridical.core.errors import InputError
from veridical.data.datasets.common import DatasetBuilder, Sources, make_depth_source
from veridical.data.io import annotations
from veridical.data.io.files import File, FileTree, read_text
from veridical.data.io.images import read_image
from veridical.data.io.tables import read_table
from veridical.data.options import DataOptions
from veridical.data.sample import Dataset, Layer, Source
from veridical.geometry.resampling import resize, resize_nearest

DEPTH_SIZE = (480, 640)
"""Colour images are registered to the depth maps and downscaled to this size."""


def read_scannet(path: Path | None, options: DataOptions) -> Dataset:
    """ScanNet: exported scans at depth resolution, with poses, labels and instances if present."""
    split = options.resolve_split("all", "train", "val", "test")
    builder = DatasetBuilder(tree := FileTree(path, "scannet"))
    scans = None
    if split != "all":
        if not (split_file := tree.find_file(f"scannetv2_{split}.txt")):
            raise InputError(f"{tree.root} needs ScanNet's scannetv2_{split}.txt for that split")
        scans = set(read_text(split_file).split())

    read_camera = cache(lambda file: Camera.from_matrix(annotations.read_matrix(file, side=4)))
    for match in tree.match_paths(r"((scene\d+)_\d+)/color/(\d+)\.jpg"):
        prefix, scan, room, number = match.groups()
        directory, name = prefix + scan, f"{scan}/{number}"
        if scans is not None and scan not in scans:
            continue
        if not (files := builder.find_files(name, match[0], f"{directory}/depth/{number}.png")):
            continue
        sources: Sources = {"depth": make_depth_source(files[1], 0.001)}
        if pose := tree.get(f"{directory}/pose/{number}.txt"):
            sources["pose"] = Source(pose, annotations.read_pose)
        subdirectories: dict[Layer, str] = {"labels": "label-filt", "instances": "instance-filt"}
        for layer, subdirectory in subdirectories.items():
            if id_file := tree.get(f"{directory}/{subdirectory}/{number}.png"):
                sources[layer] = Source(id_file, _read_resized_ids, needs_camera=True)
        intrinsics = tree.get(f"{directory}/intrinsic/intrinsic_depth.txt")
        camera = read_camera(intrinsics) if intrinsics else None
        builder.add(name, Source(files[0], _read_resized_image), room, sources, camera)
    dataset = builder.build(family="scannet", protocol="marigold-scannet")
    table = tree.find_file("scannetv2-labels.combined.tsv")
    return replace(dataset, label_names=_read_label_names(table)) if table else dataset


def _read_resized_image(file: File) -> Image:
    return resize(read_image(file), DEPTH_SIZE)


def _read_resized_ids(file: File, size: Size, camera: Camera | None) -> NDArray[np.int32]:
    return resize_nearest(annotations.read_ids(file), size)


def _read_label_names(table: File) -> tuple[str, ...]:
    rows = read_table(table, {"id", "category"}.issubset, "id and category")
    with annotations.wrap_read_errors(table):
        names = {int(cells["id"]): cells["category"] for _, cells in rows}
    return tuple(names.get(label_id, "unlabelled") for label_id in range(max(names) + 1))
