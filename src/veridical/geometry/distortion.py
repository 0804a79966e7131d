"""Removal of lens distortion."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from veridical.core.arrays import Image, Map, Size
from veridical.core.camera import Camera


@dataclass(frozen=True, eq=False)
class Undistortion:
    """Remap tables for a pinhole view that lies entirely inside a distorted image.

    Attributes:
        camera: Intrinsics of the pinhole view.
        x: Source column in the distorted image for each output pixel, (H, W).
        y: Source row, (H, W).
    """

    camera: Camera
    x: Map
    y: Map

    @classmethod
    def from_camera(cls, camera: Camera, size: Size) -> Self:
        """Compute the remap tables for a `camera` with distortion coefficients."""
        intrinsics = camera.matrix, np.array(camera.distortion)
        matrix, _ = cv2.getOptimalNewCameraMatrix(*intrinsics, size[::-1], alpha=0)
        x, y = cv2.initUndistortRectifyMap(*intrinsics, np.eye(3), matrix, size[::-1], cv2.CV_32FC1)
        columns = np.asarray(x, np.float32).clip(0, size[1] - 1)
        rows = np.asarray(y, np.float32).clip(0, size[0] - 1)
        return cls(Camera.from_matrix(np.asarray(matrix, float)), columns, rows)

    def remap_image(self, image: Image) -> Image:
        """Undistort `image` with bilinear interpolation."""
        return np.asarray(cv2.remap(image, self.x, self.y, cv2.INTER_LINEAR), np.uint8)

    def remap_nearest[Scalar: np.generic](self, values: NDArray[Scalar]) -> NDArray[Scalar]:
        """Undistort `values` by nearest neighbour, for maps that must not be interpolated."""
        return values[np.rint(self.y).astype(np.intp), np.rint(self.x).astype(np.intp)]
