"""Zoom, flip and downsampling of an image, with the inverse mapping for predictions."""

import math
from dataclasses import dataclass, replace
from typing import cast

import cv2
import numpy as np

from veridical.core.arrays import Image, Map, Size
from veridical.core.camera import Camera
from veridical.geometry.resampling import get_size, resize


@dataclass(frozen=True)
class ViewTransform:
    """An image transform that preserves the image size and the depth of every scene point.

    Attributes:
        zoom: Above 1, a crop is enlarged. Below 1, the image is shrunk and padded.
        anchor: Position (x, y), in [0, 1], of the crop or of the shrunken image.
        mirrored: Flip horizontally after zooming.
        reflected_border: Pad by reflection instead of with black.
        resolution_fraction: Downsample by this factor and upsample again, before zooming.
    """

    zoom: float = 1.0
    anchor: tuple[float, float] = (0.5, 0.5)
    mirrored: bool = False
    reflected_border: bool = False
    resolution_fraction: float = 1.0

    def transform_image(self, image: Image) -> Image:
        """Apply the transform to `image`."""
        size = get_size(image)
        (rows, columns), window_size = self._get_window(size)
        coarse_height, coarse_width = (math.ceil(side * self.resolution_fraction) for side in size)
        image = resize(resize(image, (coarse_height, coarse_width)), size)
        if self.zoom > 1:
            image = resize(image[rows, columns], size)
        elif self.zoom < 1:
            margins = rows.start, size[0] - rows.stop, columns.start, size[1] - columns.stop
            border = cv2.BORDER_REFLECT if self.reflected_border else cv2.BORDER_CONSTANT
            image = cast("Image", cv2.copyMakeBorder(resize(image, window_size), *margins, border))
        return np.ascontiguousarray(image[:, ::-1]) if self.mirrored else image

    def transform_camera(self, camera: Camera, size: Size) -> Camera:
        """Return the intrinsics of the transformed image."""
        (rows, columns), window_size = self._get_window(size)
        if self.zoom > 1:
            camera = replace(camera, cx=camera.cx - columns.start, cy=camera.cy - rows.start)
            camera = camera.rescale(window_size, size)
        elif self.zoom < 1:
            camera = camera.rescale(size, window_size)
            camera = replace(camera, cx=camera.cx + columns.start, cy=camera.cy + rows.start)
        return replace(camera, cx=size[1] - 1 - camera.cx) if self.mirrored else camera

    def restore_map(self, values: Map) -> Map:
        """Map a prediction back to the original pixel grid, with NaN outside the crop."""
        window, window_size = self._get_window(size := get_size(values))
        values = np.ascontiguousarray(values[:, ::-1]) if self.mirrored else values
        if self.zoom <= 1:
            return resize(values[window], size)
        result = np.full(size, np.nan, np.float32)
        result[window] = resize(values, window_size)
        return result

    def _get_window(self, size: Size) -> tuple[tuple[slice, slice], Size]:
        """Return the slices and size of the crop, or of the shrunken image inside its padding."""
        height, width = (max(1, round(side * min(self.zoom, 1 / self.zoom))) for side in size)
        left = round((size[1] - width) * self.anchor[0])
        top = round((size[0] - height) * self.anchor[1])
        return (slice(top, top + height), slice(left, left + width)), (height, width)
