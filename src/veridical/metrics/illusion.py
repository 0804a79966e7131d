"""The position of a prediction between the physical surface and the scene that it depicts.

Maps are z depth, (H, W), with NaN for missing values.
"""

import math

import cv2
import numpy as np

from veridical.core.arrays import Map, Mask

CHANGED_THRESHOLD, UNCHANGED_THRESHOLD = 0.01, 0.002
"""Minimum relative depth difference inside the illusion region, and maximum outside it."""
RING_FRACTION = 0.04
"""Width of the ring around the region, as a fraction of the image width."""


def find_changed_region(ground_truth: Map, depicted: Map) -> Mask:
    """Return the pixels where `depicted` differs from `ground_truth`."""
    return np.asarray(np.abs(depicted / ground_truth - 1) > CHANGED_THRESHOLD)


def find_unchanged_region(ground_truth: Map, depicted: Map) -> Mask:
    """Return the pixels where `depicted` agrees with `ground_truth`."""
    return np.asarray(np.abs(depicted / ground_truth - 1) < UNCHANGED_THRESHOLD)


def compute_illusion_score(
    disparity: Map, ground_truth: Map, depicted: Map, *, shape_only: bool = False
) -> float:
    """Project a prediction onto the axis from `ground_truth` (0) to `depicted` (1), unclipped.

    The least-squares projection is in inverse depth, so that distant reflections do not dominate.
    The median error in a ring around the region is subtracted first, so that an offset of the
    whole wall is not attributed to the illusion.

    Args:
        disparity: The prediction as inverse depth, aligned outside the region.
        ground_truth: Depth of the physical surface.
        depicted: Depth of the depicted scene.
        shape_only: Ignore a constant offset of the region.
    """
    region = find_changed_region(ground_truth, depicted)
    if not region.any():
        return math.nan
    side = 2 * math.ceil(RING_FRACTION * ground_truth.shape[1]) + 1
    dilated = cv2.dilate(region.view(np.uint8), np.ones((side, side), np.uint8)) > 0
    ring = dilated & find_unchanged_region(ground_truth, depicted)
    error = disparity - 1 / ground_truth
    offset = np.median(error[ring]) if ring.any() else 0
    direction = (1 / depicted[region] - 1 / ground_truth[region]).astype(np.float64)
    if shape_only:
        direction -= direction.mean()
    return float((error[region] - offset) @ direction / (direction @ direction))
