"""The built-in `sample` dataset: scikit-image's sample images and some rendered scenes."""

from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import numpy as np

from veridical.core.arrays import Map
from veridical.core.camera import Camera
from veridical.core.errors import InputError
from veridical.data.io.annotations import convert_to_depth
from veridical.data.io.images import make_image_unit
from veridical.data.manifest import FILE_NAME, read_manifest, read_scenes
from veridical.data.options import DataOptions
from veridical.data.sample import Dataset, Requirement, Source, Unit

BUILTIN_IMAGES = {
    "motorcycle": "motorcycle_left.png",
    "astronaut": "astronaut.png",
    "cat": "chelsea.png",
    "coffee": "coffee.png",
    "rocket": "rocket.jpg",
    "cameraman": "camera.png",
    "coins": "coins.png",
    "brick": "brick.png",
    "grass": "grass.png",
    "gravel": "gravel.png",
}

RENDERED_DIRECTORY = Path(__file__).with_name("rendered")
RESERVED_REQUIREMENTS: dict[str, Requirement] = {"room": "depth", "views": "next_frame"}
"""The requirement that each rendered scene kind is reserved for. Other kinds default to "twin"."""

# Middlebury 2014's calibration at quarter size, as `skimage.data.stereo_motorcycle` documents it.
MOTORCYCLE_CAMERA = Camera(fx=994.978, fy=994.978, cx=311.193, cy=254.877)
MOTORCYCLE_BASELINE_METRES = 0.193001
MOTORCYCLE_DISPARITY_OFFSET = 31.086


def get_builtin_image(name: str) -> Unit:
    """Return the unit for `name`, a key of `BUILTIN_IMAGES`."""
    return make_image_unit(_get_skimage_path(BUILTIN_IMAGES[name]), name)


def get_builtin_room() -> Unit:
    """Return the unit of the first rendered room."""
    return read_manifest(RENDERED_DIRECTORY / "room-7-0000" / FILE_NAME).units[0]


def read_sample(path: Path | None, options: DataOptions) -> Dataset:
    """Ten real images (the Middlebury motorcycle has ground truth) and some rendered scenes."""
    if path or options.split:
        raise InputError("sample is built in, and has no path or split")
    motorcycle, *other_images = map(get_builtin_image, BUILTIN_IMAGES)
    depth = Source(_get_skimage_path("motorcycle_disp.npz"), _read_motorcycle_depth)
    motorcycle = replace(motorcycle, layers={"depth": depth}, camera=MOTORCYCLE_CAMERA)
    scenes = read_scenes(RENDERED_DIRECTORY)
    rendered_units = (
        replace(unit, reserved_for=RESERVED_REQUIREMENTS.get(unit.name.partition("-")[0], "twin"))
        for unit in scenes.units
    )
    return replace(scenes, units=(motorcycle, *other_images, *rendered_units), ignored=())


def _get_skimage_path(name: str) -> Path:
    return Path(str(files("skimage") / "data" / name))


def _read_motorcycle_depth(path: Path) -> Map:
    with np.load(path) as archive:
        disparity = archive["arr_0"] + MOTORCYCLE_DISPARITY_OFFSET
    return convert_to_depth(MOTORCYCLE_BASELINE_METRES * MOTORCYCLE_CAMERA.fx / disparity)
