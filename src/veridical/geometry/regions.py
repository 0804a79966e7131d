"""Centres, masks and overlap of image regions."""

import numpy as np

from veridical.core.arrays import Box, Floats, Map, Mask, Size
from veridical.core.camera import Camera


def compute_robust_center(
    pixels: Floats, depths: Floats, camera: Camera, tolerance: float
) -> Floats:
    """Return the 3D median, (3,), of `pixels`, (N, 2), within `tolerance` of the median depth."""
    inliers = np.abs(depths - np.quantile(depths, 0.5, method="lower")) <= tolerance
    points = camera.backproject_pixels(pixels[inliers]) * depths[inliers, None]
    return np.asarray(np.median(points, axis=0))


def compute_region_center(region: Mask, depth: Map, camera: Camera, tolerance: float) -> Floats:
    """Return the robust 3D centre of `region`, (3,), or NaN if it has no valid depth."""
    rows, columns = np.nonzero(region & ~np.isnan(depth))
    if not len(rows):
        return np.full(3, np.nan)
    pixels = np.column_stack([columns, rows]).astype(np.float64)
    return compute_robust_center(pixels, depth[rows, columns].astype(np.float64), camera, tolerance)


def find_central_pixel(region: Mask) -> tuple[int, int]:
    """Return the pixel (x, y) of `region` that is nearest to its median row and column."""
    pixels = np.argwhere(region)
    y, x = pixels[np.square(pixels - np.median(pixels, axis=0)).sum(axis=1).argmin()].tolist()
    return x, y


def make_box_mask(box: Box, size: Size) -> Mask:
    """Return a mask that is true inside `box`."""
    mask = np.zeros(size, bool)
    mask[box[1] : box[3], box[0] : box[2]] = True
    return mask


def compute_box_iou(first: Box, second: Box) -> float:
    """Compute the intersection over union of two boxes.

    >>> compute_box_iou((0, 0, 2, 1), (1, 0, 4, 1))
    0.25
    """
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    intersection = max(0, width) * max(0, height)
    total = sum((right - left) * (bottom - top) for left, top, right, bottom in (first, second))
    return intersection / (total - intersection)
