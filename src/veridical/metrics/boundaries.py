"""Depth Pro's scale-invariant boundary F1, extended to ground truth with missing values."""

import math
from collections.abc import Iterator

import numpy as np

from veridical.core.arrays import Floats, Map, Values, split_into_blocks

THRESHOLDS = np.linspace(1.05, 1.25, 10)


def compute_boundary_f1(prediction: Map, ground_truth: Map) -> float:
    """Compute the F1, in [0, 1], of depth steps between neighbouring pixels.

    A step is a depth ratio above a threshold. Precision and recall are averaged over four
    directions, and F1 over ten thresholds, weighted by the threshold. Unlike Depth Pro, this
    excludes pixel pairs with NaN ground truth, and directions in which neither map has a step,
    which Depth Pro scores 0 even for a perfect prediction.

    Both maps are positive depth, (H, W). The result is NaN if `ground_truth` has no step.
    """
    counts = np.zeros((4, 3, len(THRESHOLDS)))
    for rows in split_into_blocks(*ground_truth.shape):
        overlapping_rows = slice(rows.start, rows.stop + 1)
        vertical = _count_steps(prediction[overlapping_rows], ground_truth[overlapping_rows])
        counts += [*vertical, *_count_steps(prediction[rows].T, ground_truth[rows].T)]
    predicted, actual, matched = counts.transpose(1, 0, 2)  # Each is (directions, thresholds).
    if not actual.any():
        return math.nan
    direction_counts = np.count_nonzero(predicted + actual, axis=0)
    precision = (matched / predicted.clip(min=1)).sum(axis=0) / direction_counts.clip(min=1)
    recall = (matched / actual.clip(min=1)).sum(axis=0) / direction_counts.clip(min=1)
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
    return float(np.average(f1, weights=THRESHOLDS * (direction_counts > 0)))


def _count_steps(prediction: Map, ground_truth: Map) -> Iterator[list[Floats]]:
    """Yield predicted, actual and matched counts on axis 0, for rising and then falling steps."""
    predicted, actual = prediction[1:] / prediction[:-1], ground_truth[1:] / ground_truth[:-1]
    predicted += actual * 0  # Propagate the ground truth's NaNs.
    predicted, actual = predicted.ravel("K"), actual.ravel("K")
    # Few pairs exceed even the lowest threshold, so select those first.
    up = np.flatnonzero(np.maximum(predicted, actual) > THRESHOLDS[0])
    down = np.flatnonzero(np.minimum(predicted, actual) < 1 / THRESHOLDS[0])
    for first, second in [(predicted[up], actual[up]), (1 / predicted[down], 1 / actual[down])]:
        yield [_count_above(ratios) for ratios in (first, second, np.minimum(first, second))]


def _count_above(ratios: Values) -> Floats:
    return np.asarray(len(ratios) - np.searchsorted(np.sort(ratios), THRESHOLDS, "right"), float)
