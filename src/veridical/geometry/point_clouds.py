"""Surface normals and flying-pixel removal for back-projected depth maps."""

import math

import cv2
import numpy as np

from veridical.core.arrays import Map, Mask, Values
from veridical.core.camera import Camera

MAX_INCIDENCE_DEGREES = 85
"""A surface at a larger angle of incidence is most likely a blurred depth discontinuity."""


def compute_surface_normals(depth: Map, camera: Camera) -> Values:
    """Compute camera-facing unit normals in camera coordinates, (H, W, 3)."""
    dy, dx = np.gradient(camera.backproject_depth(depth), axis=(0, 1))
    normals = np.cross(dy, dx)
    return np.asarray(normals / np.linalg.norm(normals, axis=2, keepdims=True).clip(min=1e-30))


def is_surface(depth: Map, camera: Camera) -> Mask:
    """Return a mask that excludes the flying pixels at depth discontinuities."""
    rays = camera.backproject_depth(np.ones_like(depth))
    dots = -(compute_surface_normals(depth, camera) * rays).sum(axis=2)
    is_facing = dots / np.linalg.norm(rays, axis=2) > math.cos(math.radians(MAX_INCIDENCE_DEGREES))
    return np.asarray(cv2.erode(is_facing.view(np.uint8), np.ones((3, 3), np.uint8)) > 0)
