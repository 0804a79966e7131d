"""Scores for naturally occurring misleading edges ("Geometric Collapse", appendix G.2).

The paper's thresholds have no unit. We apply them to the unnormalised 3x3 Sobel magnitude of depth
in metres, of L in [0, 100], and of grey in [0, 1]. Pixels with NaN depth are excluded. An image
without the relevant type of edge scores 0.
"""

import cv2
import numpy as np

from veridical.core.arrays import Image, Map, Mask
from veridical.metrics.edge_support import compute_fraction, convert_to_lab
from veridical.metrics.pixel_attributes import compute_brightness
from veridical.metrics.surfaces import compute_gradient_magnitude


def compute_reflection_score(image: Image, edges: Mask, depth: Map) -> float:
    """Compute the fraction of image `edges` that are bright, unsaturated and flat in `depth`."""
    _, saturation, value = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2HSV))
    slopes = _compute_sobel(depth)
    is_specular = (value > 200) & (saturation < 0.15 * 255)
    return _compute_score(is_specular & (slopes < 0.02), edges & ~np.isnan(slopes))


def compute_shadow_score(image: Image, depth: Map) -> float:
    """Compute the fraction of strong lightness edges that have no depth discontinuity."""
    slopes, lightness = _compute_sobel(depth), convert_to_lab(image)[..., 0]
    return _compute_score(slopes < 0.05, (_compute_sobel(lightness) > 30) & ~np.isnan(slopes))


def compute_glass_score(image: Image, depth: Map) -> float:
    """Compute the fraction of depth edges that have no image edge."""
    is_flat = _compute_sobel(compute_brightness(image)) < 0.2
    return _compute_score(is_flat, _compute_sobel(depth) > 0.1)


def compute_motion_blur_score(image: Image, edges: Mask) -> float:
    """Compute the area growth of `edges` under 5x5 dilation, over the variance of the Laplacian."""
    if not edges.any():
        return 0.0
    dilated_area = np.count_nonzero(cv2.dilate(edges.view(np.uint8), np.ones((5, 5), np.uint8)))
    sharpness = cv2.Laplacian(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.CV_32F).var()
    return float(dilated_area / np.count_nonzero(edges) / sharpness)


def _compute_sobel(values: Map) -> Map:
    return 8 * compute_gradient_magnitude(values)


def _compute_score(condition: Mask, mask: Mask) -> float:
    return compute_fraction(condition, mask) if mask.any() else 0.0
