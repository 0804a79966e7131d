"""Plane fitting, in camera coordinates and the unit of the depth map."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from numpy.random import Generator, default_rng
from numpy.typing import NDArray

from veridical.core.arrays import Floats, Map, Mask, Size, Values
from veridical.core.camera import Camera
from veridical.geometry.resampling import get_size

RANSAC_TRIALS, RANSAC_POINTS = 200, 3000
MIN_REGION_PIXELS, RING_WIDTH, MIN_RING_PIXELS = 300, 10, 200
"""In pixels at 640x480."""
RING_TOLERANCE_METRES = 0.03


def find_ransac_inliers(
    points: NDArray[np.floating],
    triples: NDArray[np.floating],
    tolerance: float,
    *,
    along_z: bool = False,
) -> Mask:
    """Run RANSAC for a plane, and return the inlier mask of the best hypothesis, (N,).

    Args:
        points: (N, 3).
        triples: The three sampled points of each trial, (trials, 3, 3).
        tolerance: Inlier threshold on the distance to the plane.
        along_z: Measure the distance along z, as for a height map, instead of along the normal.
    """
    if along_z:
        # Solve z = a x + b y + c. The pseudo-inverse also yields a plane for a collinear triple.
        design = np.dstack([triples[..., :2], np.ones(triples.shape[:2])])
        a, b, c = (np.linalg.pinv(design) @ triples[..., 2:]).swapaxes(0, 1)
        normals, offsets, norms = np.hstack([-a, -b, np.ones_like(c)]), c, 1
    else:
        first, second, third = triples.swapaxes(0, 1)
        normals = np.cross(second - first, third - first)
        offsets = (normals * first).sum(axis=1, keepdims=True)
        norms = np.linalg.norm(normals, axis=1, keepdims=True)
    inliers = np.abs(normals @ points.T - offsets) < tolerance * norms
    return np.asarray(inliers[inliers.sum(axis=1).argmax()])


@dataclass(frozen=True, eq=False)
class Plane:
    """The plane `normal @ p == offset`. The unit normal points away from the camera."""

    normal: Floats
    offset: float

    @classmethod
    def fit_least_squares(cls, points: NDArray[np.floating]) -> Self:
        """Fit a plane to `points`, (N, 3), by total least squares."""
        centroid = points.mean(axis=0, dtype=np.float64)
        centered = points - centroid
        normal = np.linalg.eigh(centered.T @ centered)[1][:, 0]
        normal = normal if normal @ centroid >= 0 else -normal
        return cls(normal, float(normal @ centroid))

    @classmethod
    def fit_ransac(cls, points: Values, tolerance: float, rng: Generator) -> Self:
        """Fit a plane to `points`, (N, 3), by RANSAC, and refit twice on the inliers."""
        triples = rng.choice(points, (3, RANSAC_TRIALS)).swapaxes(0, 1)
        inliers = find_ransac_inliers(points, triples, tolerance)
        plane = cls.fit_least_squares(points[inliers] if inliers.any() else points)
        inliers = plane.compute_distances(points) < tolerance
        return cls.fit_least_squares(points[inliers]) if inliers.any() else plane

    def compute_distances(self, points: Values) -> Values:
        """Compute the unsigned distance from the plane to each of `points`, (..., 3)."""
        return np.asarray(np.abs(points @ self.normal.astype(np.float32) - self.offset))

    def render_depth(self, camera: Camera, size: Size) -> Map:
        """Return the plane's z depth at each pixel, or NaN where the ray does not hit it."""
        dots = camera.backproject_depth(np.ones(size, np.float32)) @ self.normal.astype(np.float32)
        return np.asarray(self.offset / np.where(dots > 1e-6, dots, np.nan), np.float32)


def find_planes(
    points: Values, mask: Mask, tolerance: float, min_pixels: int
) -> Iterator[tuple[Plane, Mask]]:
    """Yield planes and their inlier masks by sequential RANSAC, largest first.

    Args:
        points: (H, W, 3), finite within `mask`.
        mask: The pixels to search.
        tolerance: Inlier threshold on the distance to a plane.
        min_pixels: Minimum number of inliers of a plane.
    """
    rng, remaining = default_rng(0), mask.copy()
    while np.count_nonzero(remaining) >= min_pixels:
        subset = points.reshape(-1, 3)[rng.choice(np.flatnonzero(remaining), RANSAC_POINTS)]
        plane = Plane.fit_ransac(subset, tolerance, rng)
        inliers = remaining & (plane.compute_distances(points) < tolerance)
        if np.count_nonzero(inliers) < min_pixels:
            return
        yield plane, inliers
        remaining &= ~inliers


def find_components(mask: Mask, min_pixels: int) -> Iterator[Mask]:
    """Yield each connected component of `mask` that has at least `min_pixels` pixels."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    for index in np.flatnonzero(stats[1:, cv2.CC_STAT_AREA] >= min_pixels):
        yield labels == index + 1


def fit_ring_plane(ring: Values, tolerance: float) -> Plane:
    """Fit a plane, deterministically, to the `ring` of points around a region, (N, 3)."""
    # RANSAC, because taps, lamps and the reflection itself are outliers in the ring.
    return Plane.fit_ransac(ring[:: 1 + len(ring) // RANSAC_POINTS], tolerance, default_rng(0))


def fit_frame_planes(mask: Mask, depth: Map, camera: Camera) -> Iterator[tuple[Mask, Map]]:
    """Fit a plane to the ring around each mirror or glass region, skipping non-planar rings.

    Args:
        mask: The mirror and glass pixels.
        depth: In metres, NaN where unreliable.
        camera: Intrinsics of `depth`.

    Yields:
        The mask of one region, and the depth of its plane over the whole image.
    """
    points, valid = camera.backproject_depth(depth), ~mask & ~np.isnan(depth)
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * RING_WIDTH + 1,) * 2)
    for region in find_components(mask, MIN_REGION_PIXELS):
        ring = points[valid & (cv2.dilate(region.view(np.uint8), kernel) > 0)]
        if len(ring) < MIN_RING_PIXELS:
            continue
        plane = fit_ring_plane(ring, RING_TOLERANCE_METRES)
        plane_depth = plane.render_depth(camera, get_size(depth))
        # A collinear ring fits a plane at any angle, including edge-on, so bound the depth.
        z = plane_depth[region]
        in_range = (z > ring[:, 2].min() / 2) & (z < 2 * ring[:, 2].max())
        if np.median(plane.compute_distances(ring)) <= RING_TOLERANCE_METRES and in_range.all():
            yield region, plane_depth
