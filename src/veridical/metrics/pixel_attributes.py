"""Pixel attributes that can make depth estimation hard. Sizes assume the area of 640x480."""

import cv2
import numpy as np
from numpy.typing import NDArray

from veridical.core.arrays import Image, Map, Mask, Size
from veridical.metrics.surfaces import compute_gradient_magnitude

DARK_THRESHOLD, THIN_HALF_WIDTH, BORDER_FRACTION = 0.15, 2.5, 0.1


def compute_brightness(image: Image) -> Map:
    """Compute the grey level in [0, 1], (H, W)."""
    return np.asarray(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) / np.float32(255), np.float32)


def compute_texture_energy(image: Image) -> Map:
    """Compute the squared brightness gradient, averaged over 9x9 pixels."""
    magnitudes = compute_gradient_magnitude(compute_brightness(image))
    return np.asarray(cv2.blur(magnitudes**2, (9, 9)), np.float32)


def is_textureless(image: Image) -> Mask:
    """Return where the 15x15 standard deviation is under 4 grey levels, eroded by 4 pixels."""
    gray = 255 * compute_brightness(image)
    variance = cv2.blur(gray**2, (15, 15)) - cv2.blur(gray, (15, 15)) ** 2
    return np.asarray(cv2.erode((variance < 4**2).view(np.uint8), np.ones((9, 9), np.uint8)) > 0)


def is_thin(segments: NDArray[np.int32]) -> Mask:
    """Return the labelled pixels whose 5x5 window has no pixel 2.5 pixels inside a segment."""
    labels, kernel = segments.astype(np.float32), cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    interior = cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, kernel) == 0
    inset = 1 + cv2.distanceTransform(interior.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    half_width = cv2.dilate(inset, np.ones((5, 5), np.uint8))
    return np.asarray((half_width < THIN_HALF_WIDTH) & (segments > 0))


def is_border(size: Size, fraction: float = BORDER_FRACTION) -> Mask:
    """Return the pixels within `fraction` of the width or height from the image border."""
    rows, columns = (np.abs((np.arange(side) + 0.5) / side - 0.5) > 0.5 - fraction for side in size)
    return np.asarray(rows[:, None] | columns)
