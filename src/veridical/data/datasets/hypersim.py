"""Hypersim: rendered interiors, many with a tilt-shift camera."""

from collections.abc import Mapping
from itertools import groupby
from pathlib import Path

import numpy as np
import scipy.linalg

from veridical.core.arrays import Floats, Image, Map
from veridical.core.camera import Camera
from veridical.core.errors import InputError
from veridical.data.datasets.common import DatasetBuilder, Sources, make_pose_source
from veridical.data.io import annotations
from veridical.data.io.files import File, FileTree
from veridical.data.io.tables import read_table
from veridical.data.options import DataOptions
from veridical.data.sample import Dataset, Layer, Source
from veridical.geometry.projection import compute_ray_lengths, make_rigid_transform
from veridical.geometry.resampling import get_size

CAMERA_TABLE = "metadata_camera_parameters.csv"
SPLIT_TABLE = "metadata_images_split_scene_v1.csv"
FRAME_COUNTS = {"all": None, "train": 59_543, "val": 7_386, "test": 7_690}
NYU40_LABELS = (
    "unlabelled,wall,floor,cabinet,bed,chair,sofa,table,door,window,bookshelf,picture,counter,"
    "blinds,desk,shelves,curtain,dresser,pillow,mirror,floor mat,clothes,ceiling,books,"
    "refrigerator,television,paper,towel,shower curtain,box,whiteboard,person,night stand,toilet,"
    "sink,lamp,bathtub,bag,other structure,other furniture,other prop"
)


def read_hypersim(path: Path | None, options: DataOptions) -> Dataset:
    """Hypersim: z depth, intrinsics and poses, derived from each scene's ray matrix."""
    split = options.resolve_split(*FRAME_COUNTS)
    builder = DatasetBuilder(tree := FileTree(path, "hypersim"))
    camera_rows = {row["scene_name"]: row for row in _read_table_rows(tree, CAMERA_TABLE)}
    split_frames = {
        (row["scene_name"], row["camera_name"], int(row["frame_id"]))
        for row in (_read_table_rows(tree, SPLIT_TABLE) if split != "all" else ())
        if row["split_partition_name"] == split
    }
    depth_matches = tree.match_paths(
        r"(ai_\d+_\d+)/images/scene_(cam_\d+)_geometry_hdf5/frame\.(\d+)\.depth_meters\.hdf5"
    )
    for (prefix, scene, trajectory), matches in groupby(depth_matches, lambda m: m.groups()[:3]):
        if scene not in camera_rows:
            raise InputError(f"{CAMERA_TABLE} has no row for {scene}")
        intrinsics, rotation = _decompose_camera(camera_rows[scene])
        poses = _read_poses(tree, prefix + scene, trajectory, camera_rows[scene], rotation)
        stem = f"{prefix}{scene}/images/scene_{trajectory}"
        for match in matches:
            frame_id = match[4]
            if split != "all" and (scene, trajectory, int(frame_id)) not in split_frames:
                continue
            settings = {"intrinsics": intrinsics.tolist()}
            sources: Sources = {"depth": Source(tree[match[0]], _read_depth, settings)}
            if int(frame_id) < len(poses):
                sources["pose"] = poses[int(frame_id)]
            suffixes: dict[Layer, str] = {"labels": "semantic", "instances": "semantic_instance"}
            for layer, suffix in suffixes.items():
                if id_file := tree.get(f"{stem}_geometry_hdf5/frame.{frame_id}.{suffix}.hdf5"):
                    sources[layer] = Source(id_file, annotations.read_ids)
            name, camera = f"{scene}/{trajectory}/{frame_id}", Camera.from_matrix(intrinsics)
            builder.add(name, _find_image(tree, stem, frame_id), scene, sources, camera)
    label_names = tuple(NYU40_LABELS.split(","))
    return builder.build(
        family="hypersim", expected_count=FRAME_COUNTS[split], label_names=label_names
    )


def _read_table_rows(tree: FileTree, name: str) -> list[dict[str, str]]:
    if not (table := tree.find_file(name)):
        raise InputError(f"{tree.root} needs {name} from the Hypersim repository")
    return [cells for _, cells in read_table(table, {"scene_name"}.issubset, "scene_name")]


def _decompose_camera(row: Mapping[str, str]) -> tuple[Floats, Floats]:
    """Return the intrinsics K and the rotation from Hypersim's camera axes to OpenCV's.

    A tilt-shift camera is equivalent to a rotated pinhole camera. After the rotation, z is
    perpendicular to the image plane, so depth, K and pose are exactly consistent.
    """
    to_ray = np.array([[float(row[f"m_cam_from_uv_{i}{j}"]) for j in range(3)] for i in range(3)])
    height, width = (float(row[f"settings_output_img_{side}"]) for side in ("height", "width"))
    to_uv = np.array([[2 / width, 0, 1 / width - 1], [0, -2 / height, 1 - 1 / height], [0, 0, 1]])
    intrinsics, rotation = scipy.linalg.rq(np.linalg.inv(to_ray @ to_uv))
    signs = np.diag(np.sign(np.diag(intrinsics)))
    return intrinsics @ signs / abs(intrinsics[2, 2]), signs @ rotation


def _read_poses(
    tree: FileTree, directory: str, trajectory: str, row: Mapping[str, str], rotation: Floats
) -> list[Source]:
    positions_file, orientations_file = (
        tree.get(f"{directory}/_detail/{trajectory}/camera_keyframe_{suffix}.hdf5")
        for suffix in ("positions", "orientations")
    )
    if not (positions_file and orientations_file):
        return []
    scale = row["settings_units_info_meters_scale"]
    if table := tree.get(f"{directory}/_detail/metadata_scene.csv"):
        rows = read_table(table, {"parameter_name"}.issubset, "parameter_name")
        parameters = {cells["parameter_name"]: cells["parameter_value"] for _, cells in rows}
        scale = parameters.get("meters_per_asset_unit", scale)
    positions, orientations = map(annotations.read_array, (positions_file, orientations_file))
    return [
        make_pose_source(
            positions_file, make_rigid_transform(orientation @ rotation.T, position * float(scale))
        )
        for position, orientation in zip(positions, orientations, strict=True)
    ]


def _find_image(tree: FileTree, stem: str, frame_id: str) -> Source | File:
    if radiance := tree.get(f"{stem}_final_hdf5/frame.{frame_id}.color.hdf5"):
        return Source(radiance, _read_tone_mapped)
    preview = f"{stem}_final_preview/frame.{frame_id}.tonemap.jpg"
    return tree.get(preview, tree.root.parent / preview)


def _read_tone_mapped(file: File) -> Image:
    """Apply Hypersim's tone mapping: the 90th luminance percentile maps to 0.8, with gamma 2.2."""
    radiance = np.nan_to_num(annotations.read_array(file).astype(np.float32), posinf=1e6).clip(0)
    luminance = max(float(np.percentile(radiance @ np.array([0.3, 0.59, 0.11]), 90)), 1e-4)
    tone_mapped = (radiance * (0.8**2.2 / luminance)) ** (1 / 2.2)
    return np.asarray(np.rint(255 * tone_mapped.clip(0, 1)), np.uint8)


def _read_depth(file: File, intrinsics: list[list[float]]) -> Map:
    lengths = annotations.read_depth(file, 1.0)  # `depth_meters` stores ray lengths, not z.
    return np.asarray(lengths / compute_ray_lengths(np.array(intrinsics), get_size(lengths)))
