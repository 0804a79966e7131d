"""Uncertainty from the disagreement between a model's predictions. Needs no ground truth."""

from collections.abc import Sequence

import cv2
import numpy as np

from veridical.core.arrays import Map, Size
from veridical.geometry.resampling import get_size, resize
from veridical.metrics.alignment import fit_alignment
from veridical.metrics.pixel_attributes import is_border

STRIDE, MARGIN, FLOOR, BLUR_SIGMA = 4, 0.04, 0.25, 0.019
"""`MARGIN` and `BLUR_SIGMA` are fractions of the image size, and `FLOOR` of the median value."""


def compute_disagreement(other: Map, reference: Map) -> Map:
    """Compute the relative error of `other` against `reference`, after scale and shift alignment.

    The result is subsampled by `STRIDE` on both axes, and is NaN where `other` is.
    """
    other, reference = other[::STRIDE, ::STRIDE], reference[::STRIDE, ::STRIDE]
    # Exclude the border: a crop moves or removes a frame or vignette, which would bias the fit.
    valid = ~np.isnan(other) & ~is_border(get_size(reference), MARGIN)
    affine = fit_alignment(other[valid], reference[valid], "least-squares", shift=True)
    aligned = affine(other) if np.isfinite(affine.scale) else 0 * other + reference[valid].mean()
    origin = reference.min(initial=0)
    # The median disparity is 0 if half of the image is sky.
    scale = max(np.median(reference) - origin, FLOOR * reference.std())
    error = np.abs(aligned - reference) / (reference - origin + FLOOR * scale)
    return np.asarray(error, np.float32)


def compute_uncertainty(disagreements: Sequence[Map], size: Size) -> Map:
    """Average the blurred mean of `disagreements` with its median over the image, (H, W).

    The median term is global because a local error biases the alignment of every pixel.
    """
    stacked = np.stack(disagreements)
    mean = np.nansum(stacked, axis=0) / np.count_nonzero(~np.isnan(stacked), axis=0).clip(min=1)
    blurred = cv2.GaussianBlur(mean, (0, 0), BLUR_SIGMA * max(mean.shape))
    return resize(np.asarray((blurred + np.median(mean)) / 2, np.float32), size)
