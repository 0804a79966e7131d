"""Resizing of images and maps."""

import math
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

from veridical.core.arrays import Size


def get_size[Scalar: np.generic](array: NDArray[Scalar]) -> Size:
    """Return (H, W) of an (H, W) or (H, W, C) array."""
    return array.shape[0], array.shape[1]


def scale_size_to_area(size: Size, pixel_count: int) -> Size:
    """Scale `size` to about `pixel_count` pixels, preserving the aspect ratio.

    >>> scale_size_to_area((3000, 4000), 640 * 480)
    (480, 640)
    """
    factor = math.sqrt(pixel_count / (size[0] * size[1]))
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))


def resize[Scalar: np.generic](array: NDArray[Scalar], size: Size) -> NDArray[Scalar]:
    """Resize a uint8 or float `array`: by area averaging to downsample, otherwise bilinearly."""
    if get_size(array) == size:
        return array
    is_downsampling = size[0] <= array.shape[0] and size[1] <= array.shape[1]
    method = cv2.INTER_AREA if is_downsampling else cv2.INTER_LINEAR
    resized = cv2.resize(cast("cv2.typing.MatLike", array), size[::-1], interpolation=method)
    return cast("NDArray[Scalar]", resized)


def resize_nearest[Scalar: np.generic](array: NDArray[Scalar], size: Size) -> NDArray[Scalar]:
    """Resize `array` by nearest neighbour, for labels or depth with missing values."""
    rows = ((np.arange(size[0]) + 0.5) * array.shape[0] / size[0]).astype(np.intp)
    columns = ((np.arange(size[1]) + 0.5) * array.shape[1] / size[1]).astype(np.intp)
    return array[np.ix_(rows, columns)]
