"""The change in a prediction when its input is perturbed. Needs no ground truth."""

import math

import cv2
import numpy as np

from veridical.core.arrays import Map, Mask, normalize_min_max


def compute_deviation(perturbed: Map, clean: Map) -> Map:
    """Compute the absolute difference of two predictions after min-max normalisation, (H, W)."""
    return np.asarray(np.abs(normalize_min_max(perturbed) - normalize_min_max(clean)))


def compute_rmse(first: Map, second: Map) -> float:
    """Compute the RMSE between two maps in a single pass."""
    return cv2.norm(first, second, cv2.NORM_L2) / math.sqrt(first.size)


def compute_rms(error: Map) -> float:
    """Compute the root mean square of `error`."""
    return math.sqrt(np.square(error).mean(dtype=np.float64))


def compute_oracle_recovery(error: Map, mask: Mask) -> float:
    """Compute the fraction of the RMSE that is removed by zeroing `error` inside `mask`.

    The result is 1 if all error is inside `mask`, and NaN if there is no error.
    """
    total = compute_rms(error)
    return 1 - compute_rms(error * ~mask) / total if total else math.nan


def compute_outside_fraction(error: Map, mask: Mask) -> float:
    """Compute the fraction of the absolute `error` outside `mask`, or NaN if there is no error."""
    total = error.sum(dtype=np.float64)
    return float((error * ~mask).sum(dtype=np.float64) / total) if total else math.nan
