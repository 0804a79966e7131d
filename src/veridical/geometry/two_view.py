"""Two-view geometry with known poses: reprojection and triangulation."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from veridical.core.arrays import Floats, Image, Map, Mask, Size, Values
from veridical.core.camera import Camera
from veridical.geometry.projection import project_to_depth_map
from veridical.geometry.resampling import get_size

MAX_CORNERS = 2000
MAX_ERROR_PIXELS = 1.0
"""Limit on a corner's forward-backward tracking error and its distance to the epipolar line."""
MIN_PARALLAX_PIXELS = 2.0
"""Below this, tracking error dominates the triangulated depth."""


@dataclass(frozen=True, eq=False)
class Correspondences:
    """The projection of each pixel of the first view into the second. Maps have the first's size.

    Attributes:
        x: Column in the second view.
        y: Row in the second view.
        depth: z depth in the second camera's coordinates.
        is_visible: The point is in front of the second camera and inside its image.
    """

    x: Map
    y: Map
    depth: Map
    is_visible: Mask

    def warp_backward(self, values: Values, *, nearest: bool = False) -> Values:
        """Sample `values`, a float image or map of the second view, at each pixel of the first."""
        method = cv2.INTER_NEAREST if nearest else cv2.INTER_LINEAR
        warped = cv2.remap(values, self.x, self.y, method, None, cv2.BORDER_REPLICATE)
        return np.asarray(warped, np.float32)


@dataclass(frozen=True, eq=False)
class CameraPair:
    """Two undistorted cameras and their relative pose.

    Attributes:
        relative_pose: From the first camera's coordinates to the second's, in metres, (4, 4).
    """

    first: Camera
    second: Camera
    relative_pose: Floats

    @classmethod
    def from_poses(
        cls, first: Camera, first_pose: Floats, second: Camera, second_pose: Floats
    ) -> Self:
        """Create a pair from two camera-to-world poses, each (4, 4)."""
        return cls(first, second, np.linalg.inv(second_pose) @ first_pose)

    def reproject_depth(self, depth: Map, size: Size) -> Correspondences:
        """Project the first view's z `depth`, in metres, into a second view of `size`."""
        homography, epipole = (array.astype(np.float32) for array in self._compute_pixel_transfer())
        rows, columns = (np.arange(side, dtype=np.float32) for side in get_size(depth))
        x, y, z = (
            (a * columns + (b * rows + c)[:, None]) * depth + offset
            for (a, b, c), offset in zip(homography, epipole, strict=True)
        )
        with np.errstate(all="ignore"):
            x, y = x / z, y / z
        visible = (z > 0) & (x >= 0) & (x <= size[1] - 1) & (y >= 0) & (y <= size[0] - 1)
        return Correspondences(np.where(visible, x, 0), np.where(visible, y, 0), z, visible)

    def triangulate(self, first: Image, second: Image) -> tuple[Map, Map]:
        """Return each view's depth in metres at corners tracked between them, NaN elsewhere."""
        source, target = _track_corners(first, second)
        homography, epipole = self._compute_pixel_transfer()
        # A pixel at depth z projects to `rotated * z + epipole`. Solve for z by least squares.
        pixels = np.column_stack([source, np.ones(len(source))])
        rotated = pixels @ homography.T
        slope, offset = rotated[:, :2] - target * rotated[:, 2:], target * epipole[2] - epipole[:2]
        with np.errstate(all="ignore"):
            z = (slope * offset).sum(axis=1) / np.square(slope).sum(axis=1)
            projected = rotated * z[:, None] + epipole
            error = np.linalg.norm(projected[:, :2] / projected[:, 2:] - target, axis=1)
            parallax = np.linalg.norm(slope / rotated[:, 2:], axis=1)
        valid = (z > 0) & (error < MAX_ERROR_PIXELS) & (parallax > MIN_PARALLAX_PIXELS)
        return (
            project_to_depth_map(pixels[valid] * z[valid, None], np.eye(3, 4), get_size(first)),
            project_to_depth_map(projected[valid], np.eye(3, 4), get_size(second)),
        )

    def _compute_pixel_transfer(self) -> tuple[Floats, Floats]:
        """Return H, (3, 3), and e, (3,), such that pixel p at depth z projects to H p z + e."""
        projection = self.second.matrix @ self.relative_pose[:3]
        return projection[:, :3] @ np.linalg.inv(self.first.matrix), projection[:, 3]


def _track_corners(first: Image, second: Image) -> tuple[Floats, Floats]:
    """Return Lucas-Kanade matches that pass a forward-backward check, as two (N, 2) arrays."""
    start, end = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (first, second))
    corners = cv2.goodFeaturesToTrack(start, MAX_CORNERS, 0.005, 7)
    if corners is None or start.shape != end.shape:
        return np.empty((0, 2)), np.empty((0, 2))
    forward, status, _ = cv2.calcOpticalFlowPyrLK(start, end, corners, corners.copy(), maxLevel=4)
    back, back_status, _ = cv2.calcOpticalFlowPyrLK(end, start, forward, forward.copy(), maxLevel=4)
    source, target, round_trip = np.array([corners, forward, back], float).reshape(3, -1, 2)
    valid = np.logical_and(status, back_status).ravel()
    valid &= np.linalg.norm(round_trip - source, axis=1) < MAX_ERROR_PIXELS
    return source[valid], target[valid]
