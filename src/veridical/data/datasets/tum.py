"""TUM RGB-D: colour, depth and pose streams, associated by timestamp."""

from pathlib import Path

import numpy as np

from veridical.core.arrays import Floats
from veridical.core.camera import Camera
from veridical.data.datasets.common import (
    DatasetBuilder,
    Sources,
    make_depth_source,
    make_pose_source,
)
from veridical.data.io import annotations
from veridical.data.io.files import File, FileTree, read_text
from veridical.data.options import DataOptions
from veridical.data.sample import Dataset
from veridical.geometry.projection import make_transform_from_quaternion

CAMERAS = {
    "freiburg1": Camera(517.3, 516.5, 318.6, 255.3),
    "freiburg2": Camera(520.9, 521.0, 325.1, 249.7),
    "freiburg3": Camera(535.4, 539.2, 320.1, 247.6),
}
DEPTH_SCALE = 1 / 5000
MAX_TIME_OFFSET_SECONDS = 0.02


def read_tum(path: Path | None, options: DataOptions) -> Dataset:
    """TUM RGB-D: each image with the depth map and pose recorded within 20 ms of it."""
    options.resolve_split("all")
    builder = DatasetBuilder(tree := FileTree(path, "tum"))
    for match in tree.match_paths(r"([^/]+)/rgb\.txt"):
        directory, sequence = match[1] + match[2], match[2].removeprefix("rgbd_dataset_")
        camera = next((CAMERAS[name] for name in CAMERAS if name in sequence), None)
        depth_times, depth_names = _read_timestamps(tree.require_file(f"{directory}/depth.txt"))
        trajectory = tree.get(f"{directory}/groundtruth.txt")
        poses = annotations.read_numbers(trajectory) if trajectory else np.empty((0, 8))
        for time, image_name in zip(*_read_timestamps(tree[match[0]]), strict=True):
            name = f"{sequence}/{Path(image_name).stem}"
            if (depth_index := _find_nearest_time(depth_times, time)) is None:
                builder.missing[name] = "has no depth within 20 ms"
            elif files := builder.find_files(
                name, f"{directory}/{image_name}", f"{directory}/{depth_names[depth_index]}"
            ):
                sources: Sources = {"depth": make_depth_source(files[1], DEPTH_SCALE)}
                pose_index = _find_nearest_time(poses[:, 0], depth_times[depth_index])
                if trajectory and pose_index is not None:
                    with annotations.wrap_read_errors(trajectory):
                        pose = make_transform_from_quaternion(
                            poses[pose_index, 4:], poses[pose_index, 1:4]
                        )
                    sources["pose"] = make_pose_source(trajectory, pose)
                builder.add(name, files[0], sequence, sources, camera)
    return builder.build(family="tum")


def _read_timestamps(file: File) -> tuple[Floats, list[str]]:
    lines = (line.partition("#")[0].split() for line in read_text(file).splitlines())
    with annotations.wrap_read_errors(file):
        entries = [(float(tokens[0]), tokens[1]) for tokens in lines if tokens]
    return np.array([time for time, _ in entries]), [name for _, name in entries]


def _find_nearest_time(times: Floats, time: float) -> int | None:
    offsets = np.abs(times - time)
    return int(offsets.argmin()) if offsets.min(initial=np.inf) <= MAX_TIME_OFFSET_SECONDS else None
