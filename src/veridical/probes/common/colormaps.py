"""Colours maps for display. Every function returns RGB, uint8 (H, W, 3)."""

import cv2
import numpy as np

from veridical.core.arrays import Image, Map, Mask, Values
from veridical.core.model_types import Prediction
from veridical.metrics.segments import find_label_boundaries

INVALID_GRAY = 205


def colorize_prediction(prediction: Prediction) -> Image:
    """Colour a prediction over its own range. Near is bright for every output kind."""
    values = prediction.normalized
    nearness = values if prediction.output == "disparity" else 1 - values
    return _apply_colormap(nearness, cv2.COLORMAP_MAGMA)


def colorize_depth(depth: Map, near: float, far: float) -> Image:
    """Colour positive depth on a log scale, from bright at `near` to dark at `far`."""
    nearness = np.log(far / depth) / max(np.log(far / near), 1e-6)
    return _apply_colormap(nearness.astype(np.float32), cv2.COLORMAP_MAGMA)


def colorize_error(error: Map, *, full_scale: float) -> Image:
    """Colour an error map from dark blue at 0 to yellow at `full_scale` and above."""
    return _apply_colormap(error / np.float32(full_scale), cv2.COLORMAP_VIRIDIS)


def overlay_mask(image: Image, mask: Mask) -> Image:
    """Draw `mask` in white on a dimmed `image`."""
    return np.where(mask[..., None], np.uint8(235), image // 4)


def colorize_normals(normals: Values) -> Image:
    """Colour unit normals, (3, H, W), with x as red, y as green and z as blue."""
    return np.ascontiguousarray(127.5 * (1 + normals.transpose(1, 2, 0)), np.uint8)


def colorize_segments(labels: Map) -> Image:
    """Outline each segment and give it a random colour. Label 0 is grey."""
    unique_labels, indices = np.unique(labels, return_inverse=True)
    colors = np.random.default_rng(0).integers(70, 240, (len(unique_labels), 3), np.uint8)
    colors[unique_labels == 0] = INVALID_GRAY
    return np.where(find_label_boundaries(labels)[..., None], np.uint8(20), colors[indices])


def _apply_colormap(values: Map, colormap: int) -> Image:
    """Colour `values` in [0, 1]. NaN is grey, and sparse points are dilated to be visible."""
    levels = np.nan_to_num(1 + 254 * values.clip(0, 1)).round().astype(np.uint8)
    if (density := np.count_nonzero(levels) / levels.size) < 0.3:
        side = max(3, max(levels.shape) // (40 if density < 0.001 else 300))
        levels = np.asarray(cv2.dilate(levels, np.ones((side, side), np.uint8)), np.uint8)
    image = np.asarray(cv2.cvtColor(cv2.applyColorMap(levels, colormap), cv2.COLOR_BGR2RGB))
    image[levels == 0] = INVALID_GRAY
    return image
