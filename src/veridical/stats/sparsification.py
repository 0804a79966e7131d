"""How well an uncertainty ranks the error, over the pooled pixels of many images."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from veridical.core.arrays import Floats, Values
from veridical.stats.pooled_statistics import Group, WeightedEstimator

REMOVED_FRACTIONS = np.arange(20) / 20
"""The fractions of pixels removed along a sparsification curve."""
BIN_COUNT = 200
TOP_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class UncertaintyRanking:
    """The uncertainty, error and row (image) index of each pixel, all (pixels,)."""

    uncertainty: Values
    error: Values
    row_indices: NDArray[np.intp]
    row_count: int

    def make_spearman_estimator(self) -> WeightedEstimator:
        """Return the estimator of the rank correlation. Draws reuse the full sample's ranks."""
        from scipy.stats import rankdata  # Slow to import, and most runs do not need it.

        x, y = (rankdata(values) / len(values) - 0.5 for values in (self.uncertainty, self.error))
        terms = None, x, y, x * y, x * x, y * y
        sums = np.column_stack([self._sum_by_row(term) for term in terms])

        def evaluate(weights: Floats) -> Floats:
            totals = (weights @ sums).T
            x, y, xy, xx, yy = totals[1:] / totals[0]
            variances = (xx - x * x) * (yy - y * y)
            return np.where(variances > 1e-18, (xy - x * y) / np.sqrt(variances), np.nan)[:, None]

        return WeightedEstimator(evaluate, self._make_row_masks(1))

    def make_curve_estimator(self) -> WeightedEstimator:
        """Return the estimator of the mean error after removing the most uncertain pixels."""
        ranks = np.argsort(np.argsort(self.uncertainty, kind="stable"))
        bins = self.row_indices * BIN_COUNT + ranks * BIN_COUNT // max(1, len(ranks))

        def accumulate_bins(values: Values | None) -> Floats:
            sums = np.bincount(bins, values, self.row_count * BIN_COUNT).reshape(-1, BIN_COUNT)
            return np.pad(sums.cumsum(1, dtype=np.float64), [(0, 0), (1, 0)])

        row_counts, row_errors = accumulate_bins(None), accumulate_bins(self.error)

        def evaluate(weights: Floats) -> Floats:
            curves = []
            for counts, errors in zip(weights @ row_counts, weights @ row_errors, strict=True):
                remaining_counts = (1 - REMOVED_FRACTIONS) * counts[-1]
                curves.append(np.interp(remaining_counts, counts, errors) / remaining_counts)
            return np.array(curves)

        groups: list[Group] = [{"removed": fraction} for fraction in REMOVED_FRACTIONS.tolist()]
        return WeightedEstimator(evaluate, self._make_row_masks(len(groups)), groups)

    def make_oracle(self) -> "UncertaintyRanking":
        """Return the oracle ranking, whose uncertainty is the error itself."""
        return UncertaintyRanking(self.error, self.error, self.row_indices, self.row_count)

    def make_ause_estimator(self) -> WeightedEstimator:
        """Return the estimator of the area under the sparsification error, not normalised."""
        gap = self.make_curve_estimator().subtract(self.make_oracle().make_curve_estimator())

        def evaluate(weights: Floats) -> Floats:
            return np.asarray(np.trapezoid(gap.evaluate(weights), REMOVED_FRACTIONS))[:, None]

        return WeightedEstimator(evaluate, self._make_row_masks(1))

    def make_top_fraction_estimator(self, mask: NDArray[np.bool_]) -> WeightedEstimator:
        """Return the estimator of the fraction of `mask` that is in the top uncertainty decile."""
        is_top = self.uncertainty > np.quantile(self.uncertainty, 1 - TOP_FRACTION)
        top, total = self._sum_by_row(mask & is_top), self._sum_by_row(mask)
        return WeightedEstimator(
            lambda weights: (weights @ top / (weights @ total))[:, None], total[None] > 0
        )

    def _sum_by_row(self, values: NDArray[np.float64 | np.bool_] | None) -> Floats:
        return np.bincount(self.row_indices, values, self.row_count).astype(np.float64)

    def _make_row_masks(self, group_count: int) -> NDArray[np.bool_]:
        return np.tile(self._sum_by_row(None) > 0, (group_count, 1))
