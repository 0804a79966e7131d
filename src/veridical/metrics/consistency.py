"""Two-view consistency of depth ("Geometric Collapse", section 4.4 and appendix C.1)."""

import cv2
import numpy as np

from veridical.core.arrays import Image, Map, Values
from veridical.geometry.two_view import Correspondences

BIN_EDGES = np.logspace(-4, 1, 31)


def compute_photometric_error(matches: Correspondences, first: Image, second: Image) -> Map:
    """Compute the mean absolute RGB difference, in [0, 1], between `first` and warped `second`."""
    difference = np.abs(matches.warp_backward(second.astype(np.float32)) - first)
    return np.asarray(cv2.transform(difference, np.full((1, 3), 1 / 3 / 255)), np.float32)


def compute_depth_inconsistency(matches: Correspondences, second_depth: Map) -> Map:
    """Compute the absolute error of the reprojected depth, relative to `second_depth`."""
    target = matches.warp_backward(second_depth)
    return np.asarray(np.abs(matches.depth - target) / target, np.float32)


def compute_error_histogram(errors: Values) -> list[float]:
    """Compute the fraction of `errors` in each bin of `BIN_EDGES`. The outer bins are unbounded."""
    counts = np.bincount(np.searchsorted(BIN_EDGES[1:-1], errors), minlength=len(BIN_EDGES) - 1)
    return [float(fraction) for fraction in counts / len(errors)]
