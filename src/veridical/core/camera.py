"""The pinhole camera."""

import math
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from veridical.core.arrays import Floats, Map, Size, Values


@dataclass(frozen=True)
class Camera:
    """Intrinsics in pixels of the associated image. Pixel centres have integer coordinates.

    Attributes:
        fx: Focal length along x.
        fy: Focal length along y.
        cx: Column of the principal point.
        cy: Row of the principal point.
        distortion: OpenCV distortion coefficients (k1, k2, p1, p2, ...), or empty.
    """

    fx: float
    fy: float
    cx: float
    cy: float
    distortion: tuple[float, ...] = ()

    @classmethod
    def from_focal(cls, focal_pixels: float, size: Size) -> Self:
        """Create a camera with square pixels and a centred principal point."""
        height, width = size
        return cls(focal_pixels, focal_pixels, (width - 1) / 2, (height - 1) / 2)

    @classmethod
    def from_field_of_view(cls, degrees: float, size: Size) -> Self:
        """Create a centred camera from its horizontal field of view.

        >>> round(Camera.from_field_of_view(90, (480, 640)).fx, 6)
        320.0
        """
        return cls.from_focal(size[1] / 2 / math.tan(math.radians(degrees) / 2), size)

    @classmethod
    def from_matrix(cls, matrix: Floats) -> Self:
        """Create a camera from K, (3, 3), or from a projection matrix [K | t], (3, 4)."""
        (fx, _, cx), (_, fy, cy) = matrix[:2, :3].tolist()
        return cls(fx, fy, cx, cy)

    @property
    def matrix(self) -> Floats:
        """The intrinsic matrix K, (3, 3)."""
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]])

    def backproject_pixel(self, x: float, y: float) -> tuple[float, float, float]:
        """Return the undistorted ray through pixel (`x`, `y`), scaled to z = 1."""
        ray_x, ray_y, _ = self.backproject_pixels(np.array([[x, y]], np.float64))[0].tolist()
        return ray_x, ray_y, 1.0

    def backproject_pixels(self, pixels: Floats) -> Floats:
        """Return the undistorted rays, (N, 3), through `pixels`, (N, 2), scaled to z = 1."""
        if self.distortion:
            coefficients = np.array(self.distortion)
            normalized = cv2.undistortPoints(pixels[:, None], self.matrix, coefficients)[:, 0]
        else:
            normalized = (pixels - (self.cx, self.cy)) / (self.fx, self.fy)
        return np.column_stack([normalized, np.ones(len(pixels))])

    def backproject_depth(self, depth: Map) -> Values:
        """Convert z `depth` to points in camera coordinates, (H, W, 3), ignoring distortion."""
        rows, columns = (np.arange(side, dtype=np.float32) for side in depth.shape)
        ray_x, ray_y = (columns - self.cx) / self.fx, (rows[:, None] - self.cy) / self.fy
        return np.stack([ray_x * depth, ray_y * depth, depth], axis=-1, dtype=np.float32)

    def get_field_of_view(self, size: Size) -> float:
        """Return the horizontal field of view in degrees."""
        return math.degrees(2 * math.atan(size[1] / 2 / self.fx))

    def rescale(self, old_size: Size, new_size: Size) -> Self:
        """Return the intrinsics after the image is resized from `old_size` to `new_size`."""
        scale_y, scale_x = new_size[0] / old_size[0], new_size[1] / old_size[1]
        cx, cy = (self.cx + 0.5) * scale_x - 0.5, (self.cy + 0.5) * scale_y - 0.5
        return replace(self, fx=self.fx * scale_x, fy=self.fy * scale_y, cx=cx, cy=cy)
