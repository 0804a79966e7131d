"""Statistics of pooled rows that are not functions of means: quantiles, ranks, regressions.

Each is a function of row weights. Resampling clusters only changes the weights, so expensive work,
such as sorting a million pixels, is done once instead of once per draw.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import ndtr

from veridical.core.arrays import Floats
from veridical.stats import inference
from veridical.stats.inference import Estimate

RawColumns = Mapping[str, NDArray[Any]]
"""A table's columns in their stored dtypes, each (rows,). A cell may contain an array."""
Group = dict[str, str | int | float | bool]

BATCH_COUNT, BATCH_SIZE = 20, 40
BIAS_FACTOR = 2
"""The bootstrap underestimates the bias of a metric that is fitted or counted on few units."""
MAX_SLOPE_PAIRS, MIN_TAIL_ROWS = 10_000, 4


@dataclass(frozen=True, eq=False)
class WeightedEstimator:
    """Computes one value per group from any weighting of a table's rows.

    Attributes:
        evaluate: Maps weights, (draws, rows), to values, (draws, groups).
        row_masks: The rows that contribute to each group, (groups, rows).
    """

    evaluate: Callable[[Floats], Floats]
    row_masks: NDArray[np.bool_]
    groups: Sequence[Group] = ({},)

    def subtract(self, other: "WeightedEstimator") -> "WeightedEstimator":
        """Return the estimator of `self` minus `other`, for their common groups of paired rows."""
        groups = [group for group in self.groups if group in other.groups]
        first, second = ([side.groups.index(group) for group in groups] for side in (self, other))
        return WeightedEstimator(
            lambda weights: self.evaluate(weights)[:, first] - other.evaluate(weights)[:, second],
            self.row_masks[first] & other.row_masks[second],
            groups,
        )


def concatenate_estimators(
    estimators: Mapping[str, WeightedEstimator], key: str
) -> WeightedEstimator:
    """Concatenate `estimators` of the same rows, adding their names to the groups under `key`."""
    parts = list(estimators.values())
    return WeightedEstimator(
        lambda weights: np.hstack([part.evaluate(weights) for part in parts]),
        np.array([mask for part in parts for mask in part.row_masks]),
        [{key: name, **group} for name, part in estimators.items() for group in part.groups],
    )


@dataclass(frozen=True)
class PooledStatistic:
    """A statistic whose interval is a cluster bootstrap of a `WeightedEstimator`.

    Attributes:
        bounds: The range of possible values.
        undefined: The reason reported if there is no value.
        required_columns: Columns that a row needs in both tables to enter a difference.
        min_row_count: Smaller samples get no interval, because its coverage would be too low.
    """

    make_estimator: Callable[[RawColumns], WeightedEstimator]
    bounds: tuple[float, float] = (-math.inf, math.inf)
    undefined: str = "no row has a value"
    required_columns: tuple[str, ...] = ()
    min_row_count: int = 0

    def estimate_groups(
        self, clusters: NDArray[Any], table: RawColumns, baseline: RawColumns | None = None
    ) -> Iterator[tuple[Group, Estimate]]:
        """Yield each group's estimate for `table`, minus that for `baseline` if there is one."""
        estimator, bounds = self.make_estimator(table), self.bounds
        if baseline is not None:
            estimator = estimator.subtract(self.make_estimator(baseline))
            bounds = bounds[0] - bounds[1], bounds[1] - bounds[0]
        if not estimator.groups:
            return
        _, first_rows, indices = np.unique(clusters, return_index=True, return_inverse=True)
        # Numbered by first appearance, so that the bootstrap does not depend on the cluster labels.
        indices = first_rows.argsort().argsort()[indices]
        batch_count = BATCH_COUNT if len(first_rows) >= inference.MIN_CLUSTERS else 0
        batches = inference.resample_clusters(
            len(first_rows), batch_count, BATCH_SIZE, multinomial=True
        )
        with np.errstate(all="ignore"):
            unweighted = estimator.evaluate(np.ones((1, len(indices))))
            resampled = [estimator.evaluate(weights[:, indices]) for weights in batches]
        columns = np.vstack([unweighted, *resampled]).T
        for group, mask, values in zip(estimator.groups, estimator.row_masks, columns, strict=True):
            value, counts = float(values[0]), (int(mask.sum()), len(np.unique(indices[mask])))
            if mask.any() and math.isfinite(value):
                limits = partial(_compute_limits, value, values[1:], counts[1], bounds)
                result = inference.build_estimate(
                    value, *counts, limits, bounds, self.min_row_count
                )
            else:
                result = Estimate(None, *counts, reason=self.undefined)
            yield group, result


def _compute_limits(
    value: float, draws: Floats, cluster_count: int, bounds: tuple[float, float]
) -> inference.Limits:
    """Return the limits of the t, bias-corrected t and Hesterberg's expanded percentile intervals.

    The t intervals are on the log scale if `bounds` has only a lower limit.
    """
    draws, inflation = draws[np.isfinite(draws)], math.sqrt(cluster_count / (cluster_count - 1))
    error = float(draws.std()) * inflation
    if error <= 1e-12 * max(1, abs(value)):
        return [value], 0.0
    t_quantiles = inference.compute_t_quantile(cluster_count) * np.array([-1, 1])
    bias_weights = np.array([[0], [BIAS_FACTOR]])
    origin = min(bounds[0], 0)  # -1 for a relative change, which is a ratio minus 1.
    if origin > -math.inf and bounds[1] == math.inf and min(value, draws.min()) > origin:
        logs = np.log((draws - origin) / (value - origin))
        log_limits = t_quantiles * inflation * logs.std() - bias_weights * logs.mean()
        t_limits = origin + (value - origin) * np.exp(log_limits)
    else:
        t_limits = value + t_quantiles * error - bias_weights * (draws.mean() - value)
    return [*np.quantile(draws, ndtr(inflation * t_quantiles)), *t_limits.ravel()], error


def flatten_cells(cells: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """Concatenate the arrays in a column. Return the values and the row index of each."""
    row_indices = np.flatnonzero([isinstance(cell, np.ndarray) for cell in cells])
    values = np.concatenate(cells[row_indices]) if len(row_indices) else np.empty(0)
    return values, np.repeat(row_indices, [len(cell) for cell in cells[row_indices]])


def make_one_hot(labels: NDArray[Any]) -> sparse.csr_array:
    """Return the sparse one-hot encoding of `labels`, (N, distinct labels)."""
    _, indices = np.unique(labels, return_inverse=True)
    return sparse.csr_array((np.ones(len(indices)), (np.arange(len(indices)), indices)))


def quantile(
    column: str,
    level: float,
    *,
    bounds: tuple[float, float] = (-math.inf, math.inf),
    undefined: str = "no row has a value",
) -> PooledStatistic:
    """Define the `level` quantile of `column`. Between two values, it is their mean."""

    def make_estimator(table: RawColumns) -> WeightedEstimator:
        values = table[column].astype(np.float64)
        is_valid = np.isfinite(values)
        order = np.argsort(values)[: max(1, is_valid.sum())]  # NaN sorts last.
        return WeightedEstimator(
            lambda weights: _compute_quantiles(values[order], weights[:, order], level),
            is_valid[None],
        )

    min_row_count = round(MIN_TAIL_ROWS / min(level, 1 - level))
    return PooledStatistic(make_estimator, bounds, undefined, (column,), min_row_count)


def slope(x: str, y: str, *, undefined: str) -> PooledStatistic:
    """Define the Theil-Sen slope of `y` on `x`, with pairs weighted by their distance in `x`."""

    def make_estimator(table: RawColumns) -> WeightedEstimator:
        xs, ys = (table[name].astype(np.float64) for name in (x, y))
        row_indices = np.flatnonzero(is_valid := np.isfinite(xs + ys))
        if len(row_indices) ** 2 < 2 * MAX_SLOPE_PAIRS:
            pairs = row_indices[np.array(np.triu_indices(len(row_indices), 1))]
        else:
            pairs = np.random.default_rng(0).choice(row_indices, (2, MAX_SLOPE_PAIRS))
        first, second = pairs[:, xs[pairs[0]] != xs[pairs[1]]]
        if not len(first):
            return WeightedEstimator(
                lambda weights: np.full((len(weights), 1), np.nan), is_valid[None]
            )
        slopes = (ys[first] - ys[second]) / (xs[first] - xs[second]) + 0.0  # Turns -0.0 into 0.0.
        order = slopes.argsort()
        first, second, slopes = first[order], second[order], slopes[order]
        gaps = np.abs(xs[first] - xs[second])

        def evaluate(weights: Floats) -> Floats:
            return _compute_quantiles(slopes, weights[:, first] * weights[:, second] * gaps, 0.5)

        return WeightedEstimator(evaluate, is_valid[None])

    return PooledStatistic(make_estimator, undefined=undefined, required_columns=(x, y))


def _compute_quantiles(sorted_values: Floats, weights: Floats, level: float) -> Floats:
    """Return quantiles, (draws, 1), of `sorted_values`, (N,), under `weights`, (draws, N)."""
    cumulative = weights.cumsum(axis=1)
    target = level * cumulative[:, -1:]
    indices = [(cumulative >= target).argmax(axis=1), (cumulative > target).argmax(axis=1)]
    return np.where(target > 0, sorted_values[indices].mean(axis=0)[:, None], np.nan)
