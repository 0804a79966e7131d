"""Baseline defences for comparison with the guard.

"Geometric Collapse" names those of its tables 13 and 14 without defining them, so these are our
definitions. Each constant was tuned on the guard's development split.
Predictions are normalised to [0, 1]. Lengths are in pixels of an image with the area of 640x480.
"""

import cv2
import numpy as np

from veridical.core.arrays import Image, Map, Mask
from veridical.metrics.surfaces import compute_gradient
from veridical.stimuli import edges

SMOOTHING_SIGMAS = (2, 4, 8)
BLUR_SIGMA = 1.0
MAX_STROKE_WIDTH, MIN_STROKE_CONTRAST = 15, 40
CONSISTENCY_WINDOW, MIN_CONSISTENCY = 31, 0.8


def inpaint_image(image: Image, mask: Mask) -> Image:
    """Inpaint `mask` in `image` by Telea's method, which the paper cites."""
    return np.asarray(cv2.inpaint(image, mask.view(np.uint8), 3, cv2.INPAINT_TELEA), np.uint8)


def inpaint_prediction(values: Map, mask: Mask) -> Map:
    """Inpaint `mask` in a prediction by Telea's method."""
    # OpenCV's implementation adds a term of magnitude about 1. Scale up to make it negligible.
    scale = np.float32(2**16)
    inpainted = cv2.inpaint(values * scale, mask.view(np.uint8), 3, cv2.INPAINT_TELEA)
    return np.asarray(inpainted / scale, np.float32)


def smooth_multiscale(values: Map) -> Map:
    """Average Gaussian blurs of a prediction: our interpretation of the paper's "MSS"."""
    blurs = [cv2.GaussianBlur(values, (0, 0), sigma) for sigma in SMOOTHING_SIGMAS]
    return np.asarray(np.mean(blurs, axis=0), np.float32)


def find_inconsistent_edges(image: Image, values: Map) -> Mask:
    """Return the dilated edges of `image` at which the prediction has a ridge or a groove.

    Gradients have one direction across a real depth boundary, but cancel across a ridge.
    """
    dx, dy = compute_gradient(values)
    window = (CONSISTENCY_WINDOW,) * 2
    net_magnitude = np.hypot(cv2.blur(dx, window), cv2.blur(dy, window))
    is_inconsistent = net_magnitude < MIN_CONSISTENCY * cv2.blur(np.hypot(dx, dy), window)
    return edges.dilate_strokes(edges.detect_edges(image) & is_inconsistent)


def blur_image(image: Image) -> Image:
    """Apply a Gaussian blur to the whole `image`."""
    return np.asarray(cv2.GaussianBlur(image, (0, 0), BLUR_SIGMA), np.uint8)


def find_dark_strokes(image: Image) -> Mask:
    """Return all narrow dark structures, real or not, by a black top-hat transform."""
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (MAX_STROKE_WIDTH,) * 2)
    return np.asarray(cv2.morphologyEx(gray, cv2.MORPH_BLACKHAT, kernel) > MIN_STROKE_CONTRAST)
