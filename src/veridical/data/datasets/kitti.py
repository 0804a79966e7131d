"""KITTI raw drives with improved depth: the Eigen test split and the depth benchmark."""

from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path

from veridical.core.camera import Camera
from veridical.core.errors import InputError
from veridical.data.datasets.common import CalibrationFile, DatasetBuilder, make_depth_source
from veridical.data.io.files import File, FileTree, read_text
from veridical.data.options import DataOptions
from veridical.data.sample import Dataset

EIGEN_SPLIT_FILE = "eigen_test_files_with_gt.txt"
EIGEN_FRAME_COUNT = 652
DEPTH_SCALE = 1 / 256
DRIVE_PATTERN = r"(\d{4}_\d\d_\d\d_drive_\d{4}_sync)"
IMAGE_PATTERN = DRIVE_PATTERN + r"/(image_0[23])/data/(\d+)\.(?:png|jpg)"
DEPTH_PATTERN = DRIVE_PATTERN + r"/proj_depth/groundtruth/(image_0[23])/(\d+)\.png"

FrameKey = tuple[str, ...]
"""(drive, camera, frame number)."""


def read_kitti_eigen(path: Path | None, options: DataOptions) -> Dataset:
    """KITTI Eigen test split: the 652 of its 697 frames that have improved depth."""
    options.resolve_split("test")
    tree = FileTree(path, "kitti-eigen")
    if not (split_file := tree.find_file(EIGEN_SPLIT_FILE)):
        raise InputError(f"{tree.root} needs {EIGEN_SPLIT_FILE}: run veridical fetch kitti-eigen")
    focal_lengths: dict[FrameKey, float | None] = {}
    for number, line in enumerate(read_text(split_file).splitlines(), 1):
        try:
            if tokens := line.split():
                drive, camera_name, _, file = tokens[0].split("/")[-4:]
                focal_length = float(tokens[2]) if tokens[2:] else None
                focal_lengths[drive, camera_name, Path(file).stem] = focal_length
        except ValueError:
            raise InputError(f"{split_file}, line {number}: expected IMAGE DEPTH FOCAL") from None
    builder = _collect_frames(tree, focal_lengths.items())
    return builder.build(family="kitti", protocol="paper-kitti", expected_count=EIGEN_FRAME_COUNT)


def read_kitti_depth(path: Path | None, options: DataOptions) -> Dataset:
    """KITTI depth benchmark: by default the 6,852 validation frames of both colour cameras."""
    split = options.resolve_split("val", "train")
    tree = FileTree(path, "kitti-depth")
    requested = (
        (match.groups()[1:], None) for match in tree.match_paths(f"{split}/{DEPTH_PATTERN}")
    )
    expected_count = 6852 if split == "val" else None
    builder = _collect_frames(tree, requested)
    return builder.build(family="kitti-depth", protocol="kitti-full", expected_count=expected_count)


def _collect_frames(
    tree: FileTree, requested: Iterable[tuple[FrameKey, float | None]]
) -> DatasetBuilder:
    image_files, depth_files = (
        {match.groups()[1:]: tree[match[0]] for match in tree.match_paths(pattern)}
        for pattern in (IMAGE_PATTERN, DEPTH_PATTERN)
    )
    calibrations = {m[2]: tree[m[0]] for m in tree.match_paths(r"([\d_]+)/calib_cam_to_cam\.txt")}

    @cache
    def read_camera(file: File, camera_name: str) -> Camera:
        return Camera.from_matrix(
            CalibrationFile(file).get_matrix(f"P_rect_{camera_name[-2:]}", 3, 4)
        )

    builder = DatasetBuilder(tree)
    for frame, focal_length in requested:
        (drive, camera_name, _), name = frame, "/".join(frame)
        if frame not in depth_files or frame not in image_files:
            absent = "image" if frame in depth_files else "improved depth"
            builder.missing[name] = f"has no {absent}"
            continue
        calibration = calibrations.get(drive[:10])
        # The split file has only the focal length, so assume a centred principal point.
        fallback_camera = partial(Camera.from_focal, focal_length) if focal_length else None
        camera = read_camera(calibration, camera_name) if calibration else fallback_camera
        depth = make_depth_source(depth_files[frame], DEPTH_SCALE)
        builder.add(name, image_files[frame], drive, {"depth": depth}, camera)
    return builder
