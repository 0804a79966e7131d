"""Scale and shift alignment of a prediction to ground truth. Inputs hold valid pixels, (N,)."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from veridical.core.arrays import Floats, Values, split_into_blocks

Solver = Literal["least-squares", "weighted-l1"]
L1_SAMPLE_COUNT = 64 * 64


@dataclass(frozen=True)
class AffineFit:
    """The mapping `scale * prediction + shift`. `scale` is NaN if the fit is underdetermined."""

    scale: float = 1.0
    shift: float = 0.0

    def __call__(self, values: Values) -> Values:
        # Compute in float64, because a large shift can nearly cancel a large scaled value.
        result = np.empty(values.shape, np.float32)
        for block in split_into_blocks(len(values), values[:1].size):
            result[block] = values[block] * np.float64(self.scale) + self.shift
        return result


def fit_median_scale(prediction: Values, ground_truth: Values) -> AffineFit:
    """Fit a scale as the ratio of the medians."""
    return AffineFit(_divide_or_nan(np.median(ground_truth), np.median(prediction)))


def fit_alignment(
    prediction: Values, ground_truth: Values, solver: Solver, *, shift: bool
) -> AffineFit:
    """Fit a scale, and also a shift if `shift` is true.

    "weighted-l1" minimises the absolute relative error exactly, on 4,096 evenly spaced pixels.
    """
    count = len(ground_truth)
    if solver == "weighted-l1":
        indices = np.linspace(0, count - 1, min(count, L1_SAMPLE_COUNT)).astype(int)
        x, y = prediction[indices].astype(np.float64), ground_truth[indices].astype(np.float64)
        return _fit_l1_line(x, y) if shift else AffineFit(_fit_l1_slope(x, y, 1 / y)[0])
    x_mean = prediction.mean(dtype=np.float64) if shift else np.float64(0)
    y_mean = ground_truth.mean(dtype=np.float64) if shift else np.float64(0)
    sums = np.zeros(2)
    for block in split_into_blocks(count):
        x, y = prediction[block] - x_mean, ground_truth[block].astype(np.float64)
        sums += np.einsum("i,i", x, y), np.einsum("i,i", x, x)
    scale = _divide_or_nan(*sums)
    return AffineFit(scale, float(y_mean - scale * x_mean))


def _divide_or_nan(numerator: np.floating, denominator: np.floating) -> float:
    return float(numerator) / float(denominator) if denominator else float("nan")


def _fit_l1_slope(x: Floats, y: Floats, weights: Floats) -> tuple[float, int]:
    """Return the weighted L1 slope through the origin, and the index of a point on that line."""
    (nonzero,) = np.nonzero(x)
    if not len(nonzero):
        return float("nan"), 0
    slopes = y[nonzero] / x[nonzero]
    order = np.argsort(slopes)
    cumulative_weights = np.cumsum((weights * np.abs(x))[nonzero][order])
    median_index = order[np.searchsorted(cumulative_weights, cumulative_weights[-1] / 2)]
    return float(slopes[median_index]), int(nonzero[median_index])


def _fit_l1_line(x: Floats, y: Floats) -> AffineFit:
    """Minimise the absolute relative error by pivoting: the optimum passes through two points."""
    # Quantised depth makes many points collinear, which stalls pivoting. Jitter breaks the ties.
    y = y * (1 + 1e-9 * np.random.default_rng(0).standard_normal(len(y)))
    best, min_error, pivot = AffineFit(float("nan")), np.inf, int(np.argsort(y)[len(y) // 2])
    while True:
        slope, next_pivot = _fit_l1_slope(x - x[pivot], y - y[pivot], 1 / y)
        line = AffineFit(slope, float(y[pivot] - slope * x[pivot]))
        error = (np.abs(line.scale * x + line.shift - y) / y).sum()
        if not error < min_error:
            return best
        best, min_error, pivot = line, error, next_pivot
