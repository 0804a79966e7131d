"""The evaluation datasets as packaged by Marigold and MoGe."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from veridical.core.arrays import Floats, Map, Size
from veridical.core.camera import Camera
from veridical.core.errors import InputError
from veridical.data.datasets.common import DatasetBuilder
from veridical.data.datasets.diode import read_diode
from veridical.data.datasets.eth3d import read_eth3d
from veridical.data.datasets.kitti import read_kitti_eigen
from veridical.data.datasets.nyu import read_nyu
from veridical.data.datasets.scannet import read_scannet
from veridical.data.io import annotations
from veridical.data.io.files import File, FileTree, read_text
from veridical.data.io.images import open_image
from veridical.data.options import DataOptions
from veridical.data.sample import Dataset, Source

MARIGOLD_READERS = {
    "nyu": read_nyu,
    "kitti": read_kitti_eigen,
    "eth3d": read_eth3d,
    "diode": read_diode,
    "scannet": read_scannet,
}
MOGE_DATASETS = {
    # Directory name: (family, frame count, whether depth is metric).
    "NYUv2": ("nyu", 654, True),
    "KITTI": ("kitti", 652, True),
    "ETH3D": ("eth3d", 454, True),
    "iBims-1": ("ibims", 100, True),
    "DIODE": ("diode", 771, True),
    "DDAD": ("ddad", None, True),
    "HAMMER": ("hammer", None, True),
    "GSO": ("gso", None, False),
    "Sintel": ("sintel", None, False),
    "Spring": ("spring", None, False),
}


def read_marigold(path: Path | None, options: DataOptions) -> Dataset:
    """One of Marigold's five tar archives, read without extraction and scored by its protocol."""
    family = next((name for name in MARIGOLD_READERS if path and name in path.name.lower()), None)
    if family is None:
        raise InputError(f"marigold:PATH must name an archive of {' or '.join(MARIGOLD_READERS)}")
    dataset = MARIGOLD_READERS[family](path, options)
    expected_count = 800 if family == "scannet" else dataset.expected_count
    return replace(dataset, protocol=f"marigold-{family}", expected_count=expected_count)


def read_moge(path: Path | None, options: DataOptions) -> Dataset:
    """One dataset in MoGe's format: a directory with .index.txt, such as NYUv2."""
    options.resolve_split("test")
    builder = DatasetBuilder(tree := FileTree(path, "moge"))
    root_name = tree.root.absolute().name
    for name in filter(None, map(str.strip, read_text(tree.root / ".index.txt").splitlines())):
        paths = (f"{root_name}/{name}/{file}" for file in ("image.jpg", "depth.png", "meta.json"))
        if files := builder.find_files(name, *paths):
            with annotations.wrap_read_errors(files[2]):
                intrinsics = np.array(json.loads(files[2].read_bytes())["intrinsics"]).reshape(3, 3)
            scene, depth = name.rpartition("/")[0] or None, Source(files[1], _read_log_depth)
            builder.add(name, files[0], scene, {"depth": depth}, partial(_make_camera, intrinsics))
    if len({unit.scene for unit in builder.units}) == 1:  # A common parent is not a scene.
        builder.units = [replace(unit, scene=None) for unit in builder.units]
    family, expected_count, metric = MOGE_DATASETS.get(root_name, (None, None, False))
    protocol = f"moge-{family or 'any'}"
    return builder.build(
        family=family, protocol=protocol, expected_count=expected_count, metric=metric
    )


def _make_camera(intrinsics: Floats, size: Size) -> Camera:
    """Convert MoGe's normalised `intrinsics` to pixels for an image of `size`."""
    unit_square = Camera.from_matrix(intrinsics)
    centered = replace(unit_square, cx=unit_square.cx - 0.5, cy=unit_square.cy - 0.5)
    return centered.rescale((1, 1), size)


def _read_log_depth(file: File) -> Map:
    """Decode log depth: values 1 to 65534 span `near` to `far`, 0 is invalid, 65535 infinite."""
    with annotations.wrap_read_errors(file), file.open("rb") as stream, open_image(stream) as image:
        encoded = np.asarray(image).astype(np.float64)
        near, far = float(image.info["near"]), float(image.info["far"])
        depth = near * (far / near) ** ((encoded - 1) / 65533) * float(image.info.get("unit", 1))
    return annotations.convert_to_depth(np.where((encoded == 0) | (encoded == 65535), 0, depth))
