"""ViewDiag's statistics of distance responses: their error and their concentration."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from veridical.core.arrays import Floats
from veridical.stats.mean_statistics import Statistic
from veridical.stats.pooled_statistics import (
    PooledStatistic,
    RawColumns,
    WeightedEstimator,
    make_one_hot,
)

MIN_ROWS_FOR_SUPPORT = 40
"""Fewer responses are too few to estimate the effective support."""
RESPONSE_SCALE = Statistic(
    lambda table: [table["answer"] * table["truth"], table["answer"] ** 2],
    lambda product, square: product / square,
    (0, math.inf),
    "no response contains a distance above 0",
    leveraged=True,
    log_scale=True,
)
"""The least-squares scale of the responses. Its interval is better as a function of means."""


@dataclass(frozen=True, eq=False)
class WeightedResponses:
    """Responses with bootstrap weights. Each method returns one value per draw, (draws,).

    Attributes:
        responses: In metres, (N,).
        ground_truth: In metres, (N,).
        bin_width: Distances in the same bin count as equal. In metres.
        weights: Each draw sums to 1, (draws, N).
    """

    responses: Floats
    ground_truth: Floats
    bin_width: float
    weights: Floats

    def compute_mae(self) -> Floats:
        """Compute the mean absolute error (MAE)."""
        return self._compute_mae_of(self.responses)

    def compute_calibrated_mae(self) -> Floats:
        """Compute the MAE after least-squares scaling. All-zero responses stay zero."""
        scale = (
            self.weights @ (self.responses * self.ground_truth) / (self.weights @ self.responses**2)
        )
        return self._compute_mae_of(np.nan_to_num(scale)[:, None] * self.responses)

    def compute_constant_mae(self) -> Floats:
        """Compute the MAE of the best constant response, which is the ground-truth median."""
        order = self.ground_truth.argsort()
        median_indices = (self.weights[:, order].cumsum(axis=1) >= 0.5).argmax(axis=1)
        return self._compute_mae_of(self.ground_truth[order][median_indices, None])

    def compute_top1_mass(self, values: Floats) -> Floats:
        """Compute the fraction of `values` in the modal bin."""
        return np.asarray(self._compute_histogram(values).max(axis=1))

    def compute_effective_support(self, values: Floats) -> Floats:
        """Compute the effective number of bins of `values` (the inverse Simpson index)."""
        return np.asarray(1 / np.square(self._compute_histogram(values)).sum(axis=1))

    def compute_support_ratio(self) -> Floats:
        """Divide the effective support of the responses by that of the ground truth.

        The means are matched first, so that a scale that is too small does not look like collapse.
        """
        scale = self.ground_truth.mean() / (self.responses.mean() or 1)
        return self.compute_effective_support(
            scale * self.responses
        ) / self.compute_effective_support(self.ground_truth)

    def _compute_mae_of(self, predictions: Floats) -> Floats:
        return np.asarray((self.weights * np.abs(predictions - self.ground_truth)).sum(axis=1))

    def _compute_histogram(self, values: Floats) -> Floats:
        return np.asarray(self.weights @ make_one_hot(assign_bins(values, self.bin_width)))


def assign_bins(metres: Floats, bin_width: float) -> Floats:
    """Return the bin index of each distance. Bins are centred on multiples of `bin_width`."""
    # Rounded first, so that 0.15 / 0.1 and 0.25 / 0.1 both round up.
    return np.floor(np.round(metres / bin_width, 6) + 0.5)


def make_response_statistic(
    metric: Callable[[WeightedResponses], Floats],
    *,
    bounds: tuple[float, float] = (0, math.inf),
    column: str = "answer",
    min_row_count: int = 0,
) -> PooledStatistic:
    """Define `metric` on the columns `answer`, `truth` and `bin_width`, where `column` is set."""

    def make_estimator(table: RawColumns) -> WeightedEstimator:
        is_valid = np.isfinite(table[column].astype(np.float64))
        distances = [table[name][is_valid].astype(np.float64) for name in ("answer", "truth")]

        def evaluate(weights: Floats) -> Floats:
            if not is_valid.any():
                return np.full((len(weights), 1), np.nan)
            weights = weights[:, is_valid] / weights[:, is_valid].sum(axis=1, keepdims=True)
            bin_width = float(table["bin_width"][0])
            return metric(WeightedResponses(distances[0], distances[1], bin_width, weights))[
                :, None
            ]

        return WeightedEstimator(evaluate, is_valid[None])

    return PooledStatistic(
        make_estimator, bounds, RESPONSE_SCALE.undefined, (column,), min_row_count
    )
