"""iBims-1: 100 laser-scanned indoor scenes."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

from veridical.core.arrays import Floats
from veridical.core.camera import Camera
from veridical.data.datasets.common import DatasetBuilder, Sources, make_depth_source
from veridical.data.io import annotations
from veridical.data.io.files import File, FileTree
from veridical.data.options import DataOptions
from veridical.data.sample import Dataset, Source

DEPTH_SCALE = 50 / 65535
VALIDITY_MASKS = ("mask_invalid", "mask_transp")
"""Despite their names, both masks are non-zero on valid pixels."""


def read_ibims(path: Path | None, options: DataOptions) -> Dataset:
    """iBims-1: the PNG directories if present, otherwise the .mat files."""
    options.resolve_split("test")
    builder = DatasetBuilder(tree := FileTree(path, "ibims"))
    sources: Sources
    png_matches = tree.match_paths(r"rgb/([^/]+)\.png")
    for prefix, name in (match.groups() for match in png_matches):
        paths = (
            f"{prefix}{directory}/{name}.png" for directory in ("rgb", "depth", *VALIDITY_MASKS)
        )
        if files := builder.find_files(name, *paths):
            sources = {
                "depth": make_depth_source(files[1], DEPTH_SCALE),
                "ignore": Source(files[2], annotations.read_ignore_mask, extra_files=(files[3],)),
            }
            camera = None
            if calibration := tree.get(f"{prefix}calib/{name}.txt"):
                with annotations.wrap_read_errors(calibration):
                    fx, fy, cx, cy = annotations.read_numbers(calibration).ravel().tolist()
                camera = Camera(fx, fy, cx - 1, cy - 1)
            builder.add(name, files[0], None, sources, camera)
    for match in () if png_matches else tree.match_paths(r"([^/]+)\.mat"):
        image, depth, ignore = (
            Source(tree[match[0]], _read_mat_field, {"part": part})
            for part in ("rgb", "depth", "ignore")
        )
        camera = _convert_matlab_camera(_read_mat_field(tree[match[0]], "calib"))
        builder.add(match[2], image, None, {"depth": depth, "ignore": ignore}, camera)
    return builder.build(family="ibims", protocol="paper-ibims", expected_count=100)


def _convert_matlab_camera(matrix: Floats) -> Camera:
    """Convert from MATLAB's convention: K is transposed and pixel coordinates start at 1."""
    return Camera.from_matrix(matrix.T - np.array([[0, 0, 1], [0, 0, 1], [0, 0, 0]]))


def _read_mat_field(file: File, part: str) -> Any:
    with annotations.wrap_read_errors(file), file.open("rb") as stream:
        data = scipy.io.loadmat(stream, simplify_cells=True)["data"]
        if part == "ignore":
            return (data[VALIDITY_MASKS[0]] == 0) | (data[VALIDITY_MASKS[1]] == 0)
        values = np.ascontiguousarray(data[part])
    return annotations.convert_to_depth(values) if part == "depth" else values
