"""Planar correction of mirrors and glass, from a mask and without ground-truth depth.

The disparity of a plane is linear in the pixel coordinates for any intrinsics, scale and shift,
so none of them is required.
"""

import math
from dataclasses import replace

import cv2
import numpy as np

from veridical.core.arrays import Map, Mask
from veridical.core.model_types import DEFAULT_DEPTH_RANGE, Prediction
from veridical.geometry import planes
from veridical.stimuli.edges import REFERENCE_PIXELS

RING_GAP, RING_WIDTH = 12, 12
"""In pixels at 640x480. The gap skips pixels where the prediction is blurred into the region."""
TOLERANCE = 0.03
"""Inlier threshold for the ring, as a fraction of the disparity range."""


def flatten_prediction(
    prediction: Prediction,
    mask: Mask,
    valid_mask: Mask | None = None,
    depth_range: float = DEFAULT_DEPTH_RANGE,
) -> tuple[Prediction, Mask]:
    """Apply `fit_planar_regions` to a prediction of any kind. Also return the changed pixels."""
    if prediction.output == "disparity":
        values, changed = fit_planar_regions(prediction.values, mask, valid_mask)
    else:
        disparity = np.reciprocal(prediction.to_relative_depth(depth_range))
        disparity, changed = fit_planar_regions(disparity, mask, valid_mask)
        values = np.reciprocal(disparity)
        if prediction.output == "depth":  # Map the assumed range back to the model's own.
            span = np.ptp(prediction.values)
            values = prediction.values.min() + (values - 1) * span / (depth_range - 1)
    return replace(prediction, values=np.where(changed, values, prediction.values)), changed


def fit_planar_regions(
    disparity: Map, mask: Mask, valid_mask: Mask | None = None
) -> tuple[Map, Mask]:
    """Replace each region of `mask` with the plane fitted to the ring of pixels around it.

    Args:
        disparity: Up to scale and shift, (H, W).
        mask: The mirror and glass pixels. Each connected component is assumed to be planar.
        valid_mask: The pixels that a ring may include. By default, all.

    Returns:
        The corrected disparity, and the mask of the replaced pixels.
    """
    result, replaced = disparity.copy(), np.zeros_like(mask)
    scale = math.sqrt(mask.size / REFERENCE_PIXELS)
    valid = _compute_distance_to(mask) > RING_GAP * scale
    if valid_mask is not None:
        valid &= valid_mask
    if not valid.any() or not (span := float(np.ptp(disparity[valid]))):
        return result, replaced
    minimum, side = float(disparity[valid].min()), math.sqrt(mask.size)
    for region in planes.find_components(mask, math.ceil(planes.MIN_REGION_PIXELS * scale**2)):
        is_near = _compute_distance_to(region) <= (RING_GAP + RING_WIDTH) * scale
        ring = np.argwhere(valid & is_near)
        if len(ring) < planes.MIN_RING_PIXELS * scale**2:
            continue
        points = np.column_stack([ring / side, (disparity[*ring.T] - minimum) / span])
        plane = planes.fit_ring_plane(points.astype(np.float32), TOLERANCE)
        # A collinear ring fits a plane at any angle, so reject planes that are nearly edge-on.
        if abs(plane.normal[2]) > 0.1:
            z = (plane.offset - np.argwhere(region) / side @ plane.normal[:2]) / plane.normal[2]
            result[region], replaced[region] = minimum + span * z.clip(0, 1), True
    return result, replaced


def _compute_distance_to(mask: Mask) -> Map:
    return np.asarray(cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 3), np.float32)
