"""KITTI Odometry and KITTI-360: posed frames with depth projected from LiDAR scans."""

from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from veridical.core.arrays import Floats, Map, Size
from veridical.core.camera import Camera
from veridical.data.datasets.common import (
    CalibrationFile,
    DatasetBuilder,
    Sources,
    make_depth_source,
    make_pose_source,
)
from veridical.data.datasets.kitti import DEPTH_SCALE
from veridical.data.io import annotations
from veridical.data.io.files import File, FileTree
from veridical.data.options import DataOptions
from veridical.data.sample import Dataset, Source
from veridical.geometry.projection import (
    make_rigid_transform,
    make_transform_from_rows,
    project_to_depth_map,
)


def read_kitti_odometry(path: Path | None, options: DataOptions) -> Dataset:
    """KITTI Odometry: the left colour camera if present, otherwise the grey one, with poses."""
    options.resolve_split("all")
    builder = DatasetBuilder(tree := FileTree(path, "kitti-odometry"))
    image_matches = tree.match_paths(r"(\d\d)/image_([02])/(\d+)\.png")
    for (prefix, sequence), group in groupby(image_matches, lambda match: (match[1], match[2])):
        matches, directory = list(group), prefix + sequence
        camera_id = max(match[3] for match in matches)
        calibration = CalibrationFile(tree.require_file(f"{directory}/calib.txt"))
        projection = calibration.get_matrix(f"P{camera_id}", 3, 4)
        # Poses refer to the grey camera, from which the colour camera is offset.
        camera_to_gray = make_rigid_transform(
            translation=-np.linalg.solve(projection[:, :3], projection[:, 3])
        )
        poses_file = tree.find_file(f"poses/{sequence}.txt")
        poses = _read_pose_rows(poses_file, 12) if poses_file else np.empty((0, 12))

        for match in (match for match in matches if match[3] == camera_id):
            frame, sources = match[4], Sources()
            if poses_file and int(frame) < len(poses):
                pose = make_transform_from_rows(poses[int(frame)]) @ camera_to_gray
                sources["pose"] = make_pose_source(poses_file, pose)
            depth_file = tree.get(f"{directory}/image_depth_annotated/{frame}.png")
            if depth_file and camera_id == "2":
                sources["depth"] = make_depth_source(depth_file, DEPTH_SCALE)
            elif scan := tree.get(f"{directory}/velodyne/{frame}.bin"):
                lidar_to_gray = make_transform_from_rows(calibration.get_matrix("Tr", 12))
                sources["depth"] = _make_lidar_source(scan, projection @ lidar_to_gray)
            image, camera = tree[match[0]], Camera.from_matrix(projection)
            builder.add(f"{sequence}/{frame}", image, sequence, sources, camera)
    return builder.build(family="kitti-odometry", protocol="kitti-full")


def read_kitti_360(path: Path | None, options: DataOptions) -> Dataset:
    """KITTI-360: the left rectified camera, with poses and instance ids where available."""
    options.resolve_split("all")
    builder = DatasetBuilder(tree := FileTree(path, "kitti-360"))
    image_matches = tree.match_paths(r"data_2d_raw/([^/]+)/image_00/data_rect/(\d+)\.png")
    for (root, drive), matches in groupby(image_matches, lambda match: (match[1], match[2])):
        calibration = CalibrationFile(tree.require_file(f"{root}calibration/perspective.txt"))
        projection = calibration.get_matrix("P_rect_00", 3, 4)
        rectification = make_rigid_transform(calibration.get_matrix("R_rect_00", 3, 3))
        poses = _read_360_poses(tree, root, drive, rectification)
        lidar_to_camera = None
        if extrinsics := tree.get(f"{root}calibration/calib_cam_to_velo.txt"):
            camera_to_lidar = make_transform_from_rows(_read_pose_rows(extrinsics, 12)[0])
            lidar_to_camera = rectification @ np.linalg.inv(camera_to_lidar)

        for match in matches:
            frame, sources = match[3], Sources()
            if int(frame) in poses:
                sources["pose"] = poses[int(frame)]
            scan = tree.get(f"{root}data_3d_raw/{drive}/velodyne_points/data/{frame}.bin")
            if scan and lidar_to_camera is not None:
                sources["depth"] = _make_lidar_source(scan, projection @ lidar_to_camera)
            ids_path = f"{root}data_2d_semantics/train/{drive}/image_00/instance/{frame}.png"
            if ids := tree.get(ids_path):
                sources["instances"] = Source(ids, _read_instance_ids)
            image, camera = tree[match[0]], Camera.from_matrix(projection)
            builder.add(f"{drive}/{frame}", image, drive, sources, camera)
    return builder.build(family="kitti-360", protocol="kitti-full")


def _read_360_poses(
    tree: FileTree, root: str, drive: str, rectification: Floats
) -> dict[int, Source]:
    """Return the rectified camera's poses by frame number. Stationary frames have no pose."""
    to_body = np.eye(4)
    if not (file := tree.get(f"{root}data_poses/{drive}/cam0_to_world.txt")):
        if not (file := tree.get(f"{root}data_poses/{drive}/poses.txt")):
            return {}
        # poses.txt holds vehicle poses, not camera poses.
        extrinsics = CalibrationFile(tree.require_file(f"{root}calibration/calib_cam_to_pose.txt"))
        to_body = make_transform_from_rows(extrinsics.get_matrix("image_00", 12)) @ np.linalg.inv(
            rectification
        )
    rows = _read_pose_rows(file, 13)
    return {
        int(row[0]): make_pose_source(file, make_transform_from_rows(row[1:]) @ to_body)
        for row in rows
    }


def _read_pose_rows(file: File, column_count: int) -> Floats:
    with annotations.wrap_read_errors(file):
        return annotations.read_numbers(file).take(range(column_count), axis=1)


def _make_lidar_source(file: File, projection: Floats) -> Source:
    return Source(file, _read_lidar_depth, {"projection": projection.tolist()}, needs_camera=True)


def _read_lidar_depth(file: File, size: Size, camera: Camera, projection: list[list[float]]) -> Map:
    with annotations.wrap_read_errors(file):
        points = np.frombuffer(file.read_bytes(), "<f4").reshape(-1, 4)[:, :3]
    return project_to_depth_map(points.astype(np.float64), np.array(projection), size)


def _read_instance_ids(file: File) -> NDArray[np.int32]:
    ids = annotations.read_ids(
        file
    )  # 1000 * class + instance. Instance 0 is background, e.g. road.
    return np.where(ids % 1000 > 0, ids, 0)
