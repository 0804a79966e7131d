"""95 % confidence intervals and tests that treat clusters of rows, not rows, as independent.

The interval of a `Statistic` is a studentised cluster bootstrap. `benchmarks/intervals.py`
simulates its coverage.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtr, stdtrit

from veridical.core.arrays import Floats
from veridical.stats.mean_statistics import BINARY_OUTCOMES, Columns, Statistic

CONFIDENCE = 0.95
Z_QUANTILE = float(ndtri((1 + CONFIDENCE) / 2))
MIN_CLUSTERS = 8
DRAW_COUNT = 1999
MAX_WIDTH_FACTOR = 4
"""Cap relative to the t interval. If one cluster dominates, the bootstrap is unbounded."""
MAX_BOOTSTRAP_CLUSTERS = 2000
"""Above this the bootstrap quantile matches the t quantile, so resampling is skipped."""

type Limits = tuple[list[float], float | None]
"""Candidate confidence limits, whose range is the interval, and the standard error."""


@dataclass(frozen=True)
class Estimate:
    """A point estimate with its 95 % confidence interval, from `low` to `high`.

    Attributes:
        row_count: The number of rows used.
        cluster_count: The number of independent units among those rows.
        standard_error: Cluster-robust, by the delta method or the bootstrap.
        reason: Why the value or the interval is None.
    """

    value: float | None
    row_count: int
    cluster_count: int
    low: float | None = None
    high: float | None = None
    standard_error: float | None = None
    reason: str | None = None


def estimate_statistic(statistic: Statistic, table: Columns, clusters: NDArray[Any]) -> Estimate:
    """Estimate `statistic` from its finite rows. `clusters` labels each row's unit, (rows,)."""
    terms = np.column_stack(statistic.terms(table))
    if statistic.outcomes == BINARY_OUTCOMES and (is_valid := np.isfinite(terms[:, 0])).any():
        return estimate_proportion(terms[is_valid, 0] > 0, clusters[is_valid])
    return _estimate_from_terms(statistic, terms, clusters)


def estimate_difference(
    statistic: Statistic, first: Columns, second: Columns, clusters: NDArray[Any]
) -> Estimate:
    """Estimate `statistic` of `first` minus that of `second`, whose rows are paired."""
    first_terms, second_terms = statistic.terms(first), statistic.terms(second)
    term_count, span = len(first_terms), statistic.bounds[1] - statistic.bounds[0]

    def combine(*means: Floats) -> Floats:
        return statistic.combine(*means[:term_count]) - statistic.combine(*means[term_count:])

    outcomes = tuple(left + right for left, right in product(statistic.outcomes, repeat=2))
    difference = Statistic(statistic.terms, combine, (-span, span), statistic.undefined, outcomes)
    return _estimate_from_terms(difference, np.column_stack(first_terms + second_terms), clusters)


def estimate_proportion(successes: NDArray[np.bool_], clusters: NDArray[Any]) -> Estimate:
    """Estimate a proportion with the Wilson interval, which has a width even at 0 and 1.

    The effective sample size follows from the between-cluster variance (Korn and Graubard). If
    that is 0, each cluster counts as one trial. Single-row clusters get the exact Wilson interval.
    """
    _, indices, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    rate, row_count, cluster_count = float(successes.mean()), len(successes), len(sizes)

    def compute_limits() -> Limits:
        trial_count = sizes.sum() ** 2 / np.square(sizes).sum()  # Lower for unequal clusters.
        residuals = np.bincount(indices, successes - rate) / row_count
        if variance := np.square(residuals).sum() * cluster_count / (cluster_count - 1):
            correction = (Z_QUANTILE / compute_t_quantile(cluster_count)) ** 2
            trial_count = np.clip(correction * rate * (1 - rate) / variance, trial_count, row_count)
        shrinkage = float(Z_QUANTILE**2 / trial_count)
        radius = math.sqrt(shrinkage * rate * (1 - rate) + shrinkage**2 / 4)
        limits = [(rate + shrinkage / 2 + sign * radius) / (1 + shrinkage) for sign in (-1, 1)]
        return [rate, *limits], None

    return build_estimate(rate, row_count, cluster_count, compute_limits, (0.0, 1.0))


def build_estimate(
    value: float,
    row_count: int,
    cluster_count: int,
    compute_limits: Callable[[], Limits],
    bounds: tuple[float, float],
    min_row_count: int = 0,
) -> Estimate:
    """Add an interval within `bounds` to `value`, or the reason why the sample is too small."""
    result = Estimate(value, row_count, cluster_count)
    for noun, count, minimum in (
        ("independent units", cluster_count, MIN_CLUSTERS),
        ("rows", row_count, min_row_count),
    ):
        if count < minimum:
            return replace(result, reason=f"too few {noun} for an interval: {count} of {minimum}")
    limits, standard_error = compute_limits()
    # Rounding error can put `value` just outside `bounds`.
    low, high = max(min(limits), min(bounds[0], value)), min(max(limits), max(bounds[1], value))
    return replace(result, low=float(low), high=float(high), standard_error=standard_error)


def resample_clusters(
    cluster_count: int, batch_count: int, batch_size: int, *, multinomial: bool = False
) -> Iterator[Floats]:
    """Yield batches of bootstrap weights: each cluster's multiplicity, (batch_size, clusters).

    Both samplers have the same distribution. `multinomial` selects the random stream of the pooled
    statistics, which is kept so that their released intervals stay reproducible.
    """
    rng, shape = np.random.default_rng(0), (batch_size, cluster_count)
    for _ in range(batch_count):
        if multinomial:
            counts = rng.multinomial(cluster_count, np.full(shape[1], 1 / shape[1]), batch_size)
        else:
            indices = rng.integers(cluster_count, size=shape)
            indices += cluster_count * np.arange(batch_size)[:, None]
            counts = np.bincount(indices.ravel(), minlength=indices.size).reshape(shape)
        yield counts.astype(np.float64)


def run_t_test(result: Estimate) -> tuple[float, float] | None:
    """Return t and the two-sided p-value against 0, or None without a positive standard error.

    For a mean difference with single-row clusters, this is exactly the paired t-test.
    """
    if result.value is None or not result.standard_error:
        return None
    t = result.value / result.standard_error
    return t, float(2 * stdtr(result.cluster_count - 1, -abs(t)))


def run_signed_rank_test(differences: Floats, clusters: NDArray[Any]) -> float | None:
    """Return Wilcoxon's two-sided p-value for the cluster means, or None if too few or all 0."""
    from scipy.stats import wilcoxon

    is_valid = np.isfinite(differences)
    totals = _sum_by_cluster(differences[is_valid, None], clusters[is_valid])
    if len(totals) < MIN_CLUSTERS or not totals[:, 1].any():
        return None
    return float(wilcoxon(totals[:, 1] / totals[:, 0]).pvalue)


def compute_one_sided_p(result: Estimate, margin: float, *, upwards: bool) -> float | None:
    """Return the one-sided p-value for a value above `margin` (`upwards`) or below `-margin`."""
    if result.value is None or result.standard_error is None:
        return None
    excess = (result.value if upwards else -result.value) - margin
    if not result.standard_error:  # No variance between clusters.
        return float(excess <= 0)
    return float(stdtr(result.cluster_count - 1, -excess / result.standard_error))


def is_interval_beyond(result: Estimate, margin: float, *, upwards: bool) -> bool:
    """Return whether the whole interval is above `margin` (`upwards`) or below `-margin`.

    On skewed data, the one-sided t-test alone rejects too often.
    """
    if result.low is None or result.high is None:
        return False
    return (result.low if upwards else -result.high) > margin


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust `p_values` for multiple comparisons by Holm's method.

    >>> holm([0.04, 0.01, 0.03])
    [0.06, 0.03, 0.06]
    """
    from statsmodels.stats.multitest import multipletests  # Slow to import.

    return list[float](multipletests(p_values, method="holm")[1].tolist())


def adjust_for_selection(
    result: Estimate, candidate_count: int, *, lower_bound: float = -math.inf
) -> Estimate:
    """Apply the Bonferroni correction to an estimate selected from `candidate_count` estimates.

    A finite `lower_bound` marks a ratio, whose interval is widened on the log scale.
    """
    if result.value is None or result.low is None or result.high is None:
        return result
    tails = (1 - CONFIDENCE) / 2 / np.array([candidate_count, 1])
    factor = float(np.divide(*stdtrit(result.cluster_count - 1, 1 - tails)))
    limits = np.array([result.low, result.high])
    if -math.inf < lower_bound < result.low:
        ratio = result.value - lower_bound
        low, high = (lower_bound + ratio * ((limits - lower_bound) / ratio) ** factor).tolist()
    else:
        low, high = (result.value + factor * (limits - result.value)).tolist()
    return replace(result, low=max(lower_bound, low), high=high)


def compute_t_quantile(cluster_count: float) -> float:
    """Return the half-width of the t interval for `cluster_count` units, in standard errors."""
    return float(stdtrit(cluster_count - 1, (1 + CONFIDENCE) / 2))


def _estimate_from_terms(statistic: Statistic, terms: Floats, clusters: NDArray[Any]) -> Estimate:
    is_valid = np.isfinite(terms).all(axis=1)
    if not is_valid.any():
        return Estimate(None, 0, 0, reason=statistic.undefined)
    totals = _sum_by_cluster(terms[is_valid], clusters[is_valid])
    row_count, cluster_count = int(is_valid.sum()), len(totals)
    value, error = _evaluate_unweighted(statistic.combine, totals)
    if not math.isfinite(value):
        return Estimate(None, row_count, cluster_count, reason=statistic.undefined)
    tolerance = 1e-12 * np.abs(terms[is_valid]).max()
    value = value if abs(value) > tolerance else 0.0
    error = 0.0 if error <= tolerance else error

    def compute_limits() -> Limits:
        limits = _compute_resampling_limits(statistic, totals, value) if error else [value]
        if statistic.outcomes:
            trial_count = row_count if error else cluster_count
            limits += _compute_unobserved_limits(statistic, totals, trial_count)
        if statistic.min_variance:
            min_error = math.sqrt(statistic.min_variance(value) / cluster_count)
            limits += [
                value + sign * compute_t_quantile(cluster_count) * min_error for sign in (-1, 1)
            ]
        return limits, error

    return build_estimate(value, row_count, cluster_count, compute_limits, statistic.bounds)


def _compute_resampling_limits(statistic: Statistic, totals: Floats, value: float) -> list[float]:
    """Return the limits of the studentised bootstrap, and of the jackknife where it applies."""
    minimum, maximum = statistic.bounds
    log_scale = statistic.log_scale and minimum < value and maximum == math.inf

    def combine(*means: Floats) -> Floats:
        values = statistic.combine(*means)
        # A resample whose ratio is 0 or infinite has no logarithm, and is excluded as NaN.
        if log_scale:
            is_defined = np.isfinite(values) & (values.real > minimum)
            return np.log(np.where(is_defined, values - minimum, np.nan))
        return values

    center, error = _evaluate_unweighted(combine, totals)
    t_quantile = compute_t_quantile(len(totals))
    limits = [center - t_quantile * error, center + t_quantile * error]
    if len(totals) <= MAX_BOOTSTRAP_CLUSTERS:
        values, errors = _evaluate_weighted(combine, totals, _get_bootstrap_weights(len(totals)))
        with np.errstate(all="ignore"):
            pivots = (values - center) / errors
        tail = (1 - CONFIDENCE) / 2
        low, high = np.quantile(pivots[~np.isnan(pivots)], [tail, 1 - tail], method="inverted_cdf")
        cap = MAX_WIDTH_FACTOR * t_quantile
        if log_scale:  # The cap applies to the ratio itself, since exp() of it could be enormous.
            cap = max(t_quantile, math.log1p(cap * error) / error)
        # Skew may lengthen one side. Letting it shorten the other side loses coverage.
        below, above = np.clip([high, -low], t_quantile, cap).tolist()
        limits = [center - below * error, center + above * error]
        if statistic.leveraged:
            half_width = _compute_jackknife_half_width(combine, totals)
            limits += [center - half_width, center + half_width]
    return list[float]((minimum + np.exp(limits)).tolist()) if log_scale else limits


def _compute_jackknife_half_width(combine: Callable[..., Floats], totals: Floats) -> float:
    """Use Satterthwaite's degrees of freedom, which are low if a few clusters dominate."""
    cluster_count = len(totals)
    leave_one_out, _ = _evaluate_weighted(combine, totals, 1 - np.eye(cluster_count))
    squares = np.square(np.nan_to_num(leave_one_out - np.nanmean(leave_one_out)))
    degrees_of_freedom = 2 * squares.sum() ** 2 / max(cluster_count * squares.var(), 1e-300)
    t_quantile = compute_t_quantile(min(cluster_count, 1 + degrees_of_freedom))
    return t_quantile * math.sqrt(squares.mean() * (cluster_count - 1))


def _compute_unobserved_limits(
    statistic: Statistic, totals: Floats, trial_count: int
) -> list[float]:
    """Evaluate `statistic` with each outcome mixed in at the Wilson limit for 0 observations."""
    means = totals[:, 1:].sum(axis=0) / totals[:, 0].sum()
    probability = Z_QUANTILE**2 / (trial_count + Z_QUANTILE**2)
    with np.errstate(all="ignore"):
        values = statistic.combine(*(means + probability * (statistic.outcomes - means)).T)
    return list[float](values[np.isfinite(values)].tolist())


def _sum_by_cluster(terms: Floats, clusters: NDArray[Any]) -> Floats:
    """Return each cluster's row count followed by its sum of each term, (clusters, 1 + terms)."""
    _, indices = np.unique(clusters, return_inverse=True)
    totals = np.column_stack([np.bincount(indices, weights) for weights in (None, *terms.T)])
    # Sorted by value, so that the bootstrap does not depend on the cluster labels.
    return np.asarray(totals[np.lexsort(totals.T)], np.float64)


def _evaluate_weighted(
    combine: Callable[..., Floats], totals: Floats, weights: Floats
) -> tuple[Floats, Floats]:
    """Return values and standard errors, each (draws,), for `weights`, (draws, clusters)."""
    cluster_count, step = len(totals), 1e-30
    sums = weights @ totals
    row_counts, means = sums[:, :1], sums[:, 1:] / sums[:, :1]
    with np.errstate(all="ignore"):
        values = combine(*means.T)
        # Complex-step differentiation is exact, and needs no derivative from the statistic.
        steps = 1j * step * np.eye(means.shape[1])
        gradients = np.column_stack([combine(*(means + delta).T).imag / step for delta in steps])
        offsets = (gradients * means).sum(axis=1, keepdims=True)
        influence = np.hstack([-offsets, gradients]) / row_counts @ totals.T
        variances = (weights * influence**2).sum(axis=1) * cluster_count / max(cluster_count - 1, 1)
    return values, np.sqrt(variances)


def _evaluate_unweighted(combine: Callable[..., Floats], totals: Floats) -> tuple[float, float]:
    values, errors = _evaluate_weighted(combine, totals, np.ones((1, len(totals))))
    return float(values[0]), float(errors[0])


@lru_cache(maxsize=2)  # Nearly all metrics of a run have the same cluster count.
def _get_bootstrap_weights(cluster_count: int) -> Floats:
    return next(resample_clusters(cluster_count, 1, DRAW_COUNT))
