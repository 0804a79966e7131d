"""Sparse ground truth from a table of distances measured at single pixels."""

import math
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from veridical.core.arrays import Map, Size
from veridical.core.camera import Camera
from veridical.core.errors import InputError
from veridical.data.io.annotations import METRES_PER_UNIT
from veridical.data.io.files import File
from veridical.data.io.tables import IMAGE_HEADINGS, make_name_matcher, read_number, read_table
from veridical.data.sample import Dataset, Source

LENGTH_HEADING = re.compile(r"(distance|depth)[\s_(\[]*(\w*)[)\]]?")

MeasuredPoint = tuple[int, float, float, float]
"""The line number in the table, x, y, and the length in metres."""


def attach_sparse_depth(dataset: Dataset, table: Path) -> Dataset:
    """Return `dataset` with the measurements in `table` as its ground-truth depth.

    A `distance` column is measured along the ray, as by a tape or laser, and needs intrinsics for
    conversion to z. A `depth` column is z. The unit is a suffix of the heading or of each cell.
    """

    def is_header(cells: set[str]) -> bool:
        length_headings = [cell for cell in cells if LENGTH_HEADING.fullmatch(cell)]
        return {"x", "y"} <= cells and len(length_headings) == 1 and bool(IMAGE_HEADINGS & cells)

    match_name = make_name_matcher((unit.name, unit.image.file.name) for unit in dataset.units)
    points: dict[str, list[MeasuredPoint]] = defaultdict(list)
    along_ray = False
    for line, cells in read_table(table, is_header, "image, x, y and distance_m"):
        location = f"{table}, line {line}"
        image_name = next(cells[heading] for heading in cells if heading in IMAGE_HEADINGS)
        if not (name := match_name(image_name)):
            raise InputError(f"{location}: no unique image matches {image_name!r}")
        (heading,) = filter(None, map(LENGTH_HEADING.fullmatch, cells))
        along_ray = heading[1] == "distance"
        x, y = (read_number(cells[axis], location) for axis in "xy")
        points[name].append((line, x, y, _parse_metres(cells[heading[0]], heading[2], location)))
    if not points:
        raise InputError(f"{table} has no measurements")

    units = []
    for unit in dataset.units:
        layers = dict(unit.layers)
        layers.pop("depth", None)
        layers.pop("filled_depth", None)
        if unit.name in points:
            if along_ray and unit.camera is None:
                raise InputError(
                    f"{table} contains distances from the camera, which need intrinsics for "
                    "conversion to depth: set data.fov_degrees or data.focal_pixels"
                )
            settings = {"points": points[unit.name], "along_ray": along_ray}
            layers["depth"] = Source(table, _rasterize_points, settings, needs_camera=True)
        units.append(replace(unit, layers=layers))
    return Dataset(tuple(units), metric=True, sparse=True, ignored=dataset.ignored)


def _parse_metres(text: str, default_unit: str, location: str) -> float:
    match = re.fullmatch(r"(.*\d)\s*([a-z]+)", text.lower())
    number, unit = match.groups() if match else (text, default_unit)
    length = read_number(number, location)
    if unit not in METRES_PER_UNIT:
        raise InputError(f"{location}: {text} has no known unit; use a heading such as distance_m")
    if not length:
        raise InputError(f"{location}: a distance cannot be 0")
    return length * METRES_PER_UNIT[unit]


def _rasterize_points(
    table: File, size: Size, camera: Camera | None, points: list[MeasuredPoint], along_ray: bool
) -> Map:
    depth = np.full(size, np.nan, np.float32)
    for line, x, y, metres in points:
        if round(x) >= size[1] or round(y) >= size[0]:
            raise InputError(
                f"{table}, line {line}: ({x:g}, {y:g}) is outside its {size[1]}x{size[0]} image"
            )
        if along_ray and camera:
            metres /= math.hypot(*camera.backproject_pixel(x, y))
        depth[round(y), round(x)] = metres
    return depth
