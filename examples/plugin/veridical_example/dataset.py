"""A robot's recordings: one directory for each trip, with N.color.png and N.depth.png in it."""

from pathlib import Path

from veridical import Camera, InputError
from veridical.data import DataOptions, Dataset, Source, Unit, read_depth, read_image

DEPTH_SCALE_METRES = 0.001
CAMERA = Camera(fx=615, fy=615, cx=319.5, cy=239.5)


def read_recordings(path: Path | None, options: DataOptions) -> Dataset:
    """The robot's trips, with depth in millimetres."""
    if path is None:
        raise InputError("recordings needs a path, as in recordings:/data/robot")
    units, missing = [], {}
    for image_file in sorted(path.glob("*/*.color.png")):
        trip, frame = image_file.parent.name, image_file.name.removesuffix(".color.png")
        depth_file = image_file.with_name(f"{frame}.depth.png")
        if not depth_file.exists():
            missing[f"{trip}/{frame}"] = "has no depth"
            continue
        # Nothing is read here. A source is a file and its reader, for when a probe needs it.
        depth = Source(depth_file, read_depth, {"metres_per_count": DEPTH_SCALE_METRES})
        units.append(
            Unit(
                f"{trip}/{frame}",
                Source(image_file, read_image),
                scene=trip,  # The frames of one trip are not independent.
                layers={"depth": depth},
                camera=CAMERA,
            )
        )
    return Dataset(tuple(units), metric=True, missing=missing)
