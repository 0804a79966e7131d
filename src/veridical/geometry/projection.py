"""Rigid transforms and projection. Camera axes are x right, y down and z forward."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from veridical.core.arrays import Floats, Map, Size


def make_rigid_transform(rotation: ArrayLike | None = None, translation: ArrayLike = 0) -> Floats:
    """Build a (4, 4) transform from `rotation`, (3, 3), and `translation`, (3,)."""
    transform = np.eye(4)
    transform[:3, :3] = np.eye(3) if rotation is None else rotation
    transform[:3, 3] = translation
    return transform


def make_transform_from_rows(values: Floats) -> Floats:
    """Build a (4, 4) transform from the first 12 `values`, a row-major [R | t]."""
    rows = values[:12].reshape(3, 4)
    return make_rigid_transform(rows[:, :3], rows[:, 3])


def make_transform_from_quaternion(xyzw: ArrayLike, translation: ArrayLike) -> Floats:
    """Build a (4, 4) transform from a scalar-last quaternion and a translation."""
    rotation = Rotation.from_quat(np.asarray(xyzw, float))
    return make_rigid_transform(rotation.as_matrix(), translation)


def compute_ray_lengths(intrinsics: Floats, size: Size) -> Map:
    """Compute the length of each pixel's ray at z = 1, (H, W). `intrinsics` may have skew."""
    x, y = np.arange(size[1], dtype=np.float32), np.arange(size[0], dtype=np.float32)[:, None]
    inverse = np.linalg.inv(intrinsics).astype(np.float32)
    return np.asarray(np.sqrt(sum((a * x + b * y + c) ** 2 for a, b, c in inverse)), np.float32)


def project_to_depth_map(points: Floats, projection: Floats, size: Size) -> Map:
    """Project `points`, (N, 3), with `projection`, (3, 4), to a z-buffer that is NaN if empty."""
    x, y, z = projection[:, :3] @ points.T + projection[:, 3:]
    x, y, z = x[z > 0], y[z > 0], z[z > 0]
    columns, rows = np.rint(x / z), np.rint(y / z)
    inside = (columns >= 0) & (columns < size[1]) & (rows >= 0) & (rows < size[0])
    depth = np.full(size, np.nan, np.float32)
    np.fmin.at(depth, (rows[inside].astype(int), columns[inside].astype(int)), z[inside])
    return depth
