"""Point pairs with an unambiguous depth order, and image transforms that remove depth cues."""

import math
from collections.abc import Callable
from typing import Literal

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from veridical.core.arrays import Image, Map, Mask, Size

MIN_SEPARATION, EDGE_MARGIN, BLUR_SIGMA = 60 / 640, 7 / 640, 0.004
"""Fractions of the image width. `EDGE_MARGIN` separates a point from depth discontinuities."""

Transform = Literal["original", "rotated", "grey", "blurred"]
Point = tuple[float, float]


def is_smooth(depth: Map, *, ignore_holes: bool = False) -> Mask:
    """Return the valid pixels away from discontinuities and, unless `ignore_holes`, from NaNs."""
    kernel = np.ones((2 * math.ceil(EDGE_MARGIN * depth.shape[1] / 2) + 1,) * 2, np.uint8)
    near = cv2.erode(np.nan_to_num(depth, nan=1e9 if ignore_holes else 0), kernel, borderValue=0)
    far = cv2.dilate(np.nan_to_num(depth), kernel)
    return np.asarray((far < 1.05 * near) & ~np.isnan(depth))


def sample_point_pairs(
    rng: Generator, depth: Map, masks: tuple[Mask, Mask], min_ratio: float, trial_count: int
) -> NDArray[np.intp]:
    """Sample one point from each of `masks` per trial, and keep the well-separated pairs.

    A pair must be `MIN_SEPARATION` apart in the image, with a `depth` ratio above `min_ratio`.
    The result is (pairs, 2, 2): the nearer and then the farther point, each as (row, column).
    """
    if not all(mask.any() for mask in masks):
        return np.empty((0, 2, 2), np.intp)
    indices = np.stack([rng.choice(np.flatnonzero(mask), trial_count) for mask in masks], axis=1)
    indices = np.take_along_axis(indices, depth.ravel()[indices].argsort(axis=1), axis=1)
    near, far = depth.ravel()[indices].T
    pairs = np.stack(np.divmod(indices, depth.shape[1]), axis=-1)
    separated = np.linalg.norm(pairs[:, 0] - pairs[:, 1], axis=1) >= MIN_SEPARATION * depth.shape[1]
    return np.asarray(pairs[separated & (far > min_ratio * near)])


_TRANSFORMS: dict[Transform, Callable[[Image], object]] = {
    "original": lambda image: image,
    "rotated": lambda image: cv2.rotate(image, cv2.ROTATE_180),
    "grey": lambda image: cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB),
    "blurred": lambda image: cv2.GaussianBlur(image, (0, 0), BLUR_SIGMA * image.shape[1]),
}
TRANSFORMS = tuple(_TRANSFORMS)


def apply_transform(image: Image, transform: Transform) -> Image:
    """Rotate `image` by 180 degrees, convert it to greyscale or blur it, as `transform` selects."""
    return np.asarray(_TRANSFORMS[transform](image), np.uint8)


def transform_point(point: Point, transform: Transform, size: Size) -> Point:
    """Return the position of `point`, (x, y), in the transformed image."""
    return (size[1] - 1 - point[0], size[0] - 1 - point[1]) if transform == "rotated" else point
