"""ETH3D's high-resolution training scenes."""

from functools import cache
from pathlib import Path

import numpy as np

from veridical.core.arrays import Map, Size
from veridical.core.camera import Camera
from veridical.core.errors import InputError
from veridical.data.datasets.common import DatasetBuilder, Sources, make_pose_source
from veridical.data.io import annotations
from veridical.data.io.files import File, FileTree, read_text
from veridical.data.options import DataOptions
from veridical.data.sample import Dataset, Source
from veridical.geometry.projection import make_transform_from_quaternion


def read_eth3d(path: Path | None, options: DataOptions) -> Dataset:
    """ETH3D: the 454 distorted DSLR images that its depth maps are registered to."""
    options.resolve_split("train")
    builder = DatasetBuilder(tree := FileTree(path, "eth3d"))
    image_files, depth_files = (
        {(m[2], m[3]): tree[m[0]] for m in tree.match_paths(rf"([^/]+)/{kind}/dslr_images/([^/]+)")}
        for kind in ("images", "ground_truth_depth")
    )
    read_views = cache(lambda scene: _read_colmap(tree, scene))
    for scene, file in sorted(image_files.keys() | depth_files.keys()):
        name = f"{scene}/{Path(file).stem}"
        image_file, depth_file = image_files.get((scene, file)), depth_files.get((scene, file))
        if not (image_file and depth_file):
            builder.missing[name] = f"has no {'depth' if image_file else 'distorted image'}"
            continue
        sources: Sources = {"depth": Source(depth_file, _read_raw_depth, needs_camera=True)}
        camera = None
        if view := read_views(scene).get(file):
            camera, sources["pose"] = view
        builder.add(name, image_file, scene, sources, camera)
    return builder.build(family="eth3d", protocol="paper-eth3d", expected_count=454)


def _read_raw_depth(file: File, size: Size, camera: Camera | None) -> Map:
    """Read raw float32 depth. The file is not a JPEG, despite its .JPG suffix."""
    content = file.read_bytes()
    if len(content) != 4 * size[0] * size[1]:
        raise InputError(f"{file} is not float32 depth for its {size[1]}x{size[0]} image")
    return annotations.convert_to_depth(np.frombuffer(content, "<f4").reshape(size))


def _read_colmap(tree: FileTree, scene: str) -> dict[str, tuple[Camera, Source]]:
    """Return the camera and pose by image name, without fisheye terms (`Camera` has none)."""
    cameras_file, images_file = (
        tree.find_file(f"{scene}/dslr_calibration_jpg/{name}.txt") for name in ("cameras", "images")
    )
    if not (cameras_file and images_file):
        return {}
    with annotations.wrap_read_errors(cameras_file):
        cameras = {}
        for tokens in _read_token_rows(cameras_file):
            fx, fy, cx, cy = map(float, tokens[4:8])
            # COLMAP puts pixel centres at half-integer coordinates.
            cameras[tokens[0]] = Camera(fx, fy, cx - 0.5, cy - 0.5)
    views = {}
    with annotations.wrap_read_errors(images_file):
        # Image lines have 10 fields. The others list 2D points, with 3 fields per point.
        for tokens in (tokens for tokens in _read_token_rows(images_file) if len(tokens) == 10):
            w, x, y, z, *translation = map(float, tokens[1:8])
            pose = np.linalg.inv(make_transform_from_quaternion([x, y, z, w], translation))
            views[Path(tokens[9]).name] = cameras[tokens[8]], make_pose_source(images_file, pose)
    return views


def _read_token_rows(file: File) -> list[list[str]]:
    return [
        line.split() for line in read_text(file).splitlines() if line.strip() and line[0] != "#"
    ]
