"""Structural agreement with ground truth ("Geometric Collapse", table 4 and appendix C.4).

Depth is positive, (H, W), and NaN where it is not scored. The paper does not define its Edge F1, so
we chose the detector and the tolerance, in pixels of an image with the area of 640x480.
"""

import math

import cv2
import numpy as np
from skimage.metrics import structural_similarity

from veridical.core.arrays import Map, Mask
from veridical.metrics.edge_support import compute_fraction
from veridical.metrics.surfaces import compute_gradient

EDGE_SIGMA = math.sqrt(2)
EDGE_SLOPE = 0.014
"""Gradient of log depth per pixel. After the blur, this corresponds to a step of about 5 %."""
EDGE_TOLERANCE = 2
SSIM_WINDOW = 7


def detect_depth_edges(depth: Map) -> Mask:
    """Detect Canny edges in log `depth`, which is scale-invariant. NaN holes create no edges."""
    valid = ~np.isnan(depth)
    log_depth = np.log(depth, where=valid, out=np.zeros_like(depth))
    total = cv2.GaussianBlur(log_depth, (0, 0), EDGE_SIGMA)
    weight = cv2.GaussianBlur(valid.astype(np.float32), (0, 0), EDGE_SIGMA)
    with np.errstate(invalid="ignore"):
        slopes = np.array(compute_gradient(np.asarray(total / weight, np.float32)))
    high = 100  # `cv2.Canny` requires integer gradients, so scale them to this threshold.
    dx, dy = np.nan_to_num(slopes * (high / EDGE_SLOPE)).clip(-2e4, 2e4).astype(np.int16)
    return np.asarray((cv2.Canny(dx, dy, high / 2, high, L2gradient=True) > 0) & valid)


def compute_edge_f1(predicted: Mask, ground_truth: Mask) -> float:
    """Compute the F1 of two edge maps with a 2-pixel tolerance. NaN if `ground_truth` is empty."""
    if not (ground_truth.any() and predicted.any()):
        return 0.0 if ground_truth.any() else math.nan
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * EDGE_TOLERANCE + 1,) * 2)
    precision = compute_fraction(cv2.dilate(ground_truth.view(np.uint8), kernel) > 0, predicted)
    recall = compute_fraction(cv2.dilate(predicted.view(np.uint8), kernel) > 0, ground_truth)
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


def compute_ssim(depth: Map, ground_truth: Map) -> float:
    """Compute the mean SSIM over 7x7 windows with complete ground truth, or NaN if undefined."""
    kernel, valid = np.ones((SSIM_WINDOW,) * 2, np.uint8), ~np.isnan(ground_truth)
    complete = cv2.erode(valid.view(np.uint8), kernel, borderValue=0) > 0
    if not complete.any() or not (span := np.nanmax(ground_truth) - np.nanmin(ground_truth)):
        return math.nan
    first, second = np.where(valid, depth, 0), np.where(valid, ground_truth, 0)
    _, similarity = structural_similarity(  # type: ignore[no-untyped-call]
        first, second, win_size=SSIM_WINDOW, data_range=span, full=True
    )
    return float(similarity[complete].mean(dtype=np.float64))
