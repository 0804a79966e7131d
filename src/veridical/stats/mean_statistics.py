"""Statistics that are smooth functions of column means.

In this form, means, ratios, effect sizes and their differences between two models all get their
intervals and tests from the same code, in `inference`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from veridical.core.arrays import Floats

Columns = Mapping[str, Floats]
BINARY_OUTCOMES = ((0,), (1,))


@dataclass(frozen=True)
class Statistic:
    """A metric defined as `combine(*means of terms)`.

    Attributes:
        terms: Maps a table to the per-row quantities to average, each (rows,).
        combine: Maps their means to the metric. It must work elementwise on complex arrays too,
            because it is differentiated by the complex-step method.
        bounds: The range of possible values. Intervals are clipped to it.
        undefined: The reason reported if there is no value.
        outcomes: All possible tuples of a row's terms, if there are few. The interval then allows
            for unobserved ones. `BINARY_OUTCOMES` selects the Wilson interval.
        min_variance: Maps the value to the variance of one unit under normal theory. This is a
            lower limit, for metrics whose sample variance is biased low.
        leveraged: One outlier can dominate it, so the interval also covers the jackknife's.
        log_scale: It is a ratio, or a ratio minus 1. Its interval is computed for
            `log(value - bounds[0])`, unless `bounds[1]` is finite, which makes it a proportion.
    """

    terms: Callable[[Columns], list[Floats]]
    combine: Callable[..., Floats]
    bounds: tuple[float, float] = (-math.inf, math.inf)
    undefined: str = "it has no finite value"
    outcomes: tuple[tuple[int, ...], ...] = ()
    min_variance: Callable[[float], float] | None = None
    leveraged: bool = False
    log_scale: bool = False


def mean(
    column: str,
    *,
    bounds: tuple[float, float] = (-math.inf, math.inf),
    undefined: str = "no row has a value",
) -> Statistic:
    """Define the mean of `column`."""
    return Statistic(lambda table: [table[column]], lambda average: average, bounds, undefined)


def mean_of_ratios(column: str, *, minimum: float = 0) -> Statistic:
    """Define the mean of a `column` of ratios, none of which is below `minimum`."""
    return replace(mean(column, bounds=(minimum, math.inf)), log_scale=True)


def proportion(column: str, *, undefined: str = "no row has a value") -> Statistic:
    """Define the proportion of rows in which `column` is true."""
    return replace(mean(column, bounds=(0, 1), undefined=undefined), outcomes=BINARY_OUTCOMES)


def mean_difference(first: str, second: str) -> Statistic:
    """Define the mean of column `first` minus column `second`, paired by row."""
    return Statistic(lambda table: [table[first] - table[second]], lambda average: average)


def proportion_difference(first: str, second: str) -> Statistic:
    """Define the paired difference between the proportions of two boolean columns."""
    return replace(mean_difference(first, second), bounds=(-1, 1), outcomes=((-1,), (0,), (1,)))


def ratio_of_means(numerator: str, denominator: str) -> Statistic:
    """Define the ratio of the means of two non-negative columns."""
    return Statistic(
        lambda table: [table[numerator], table[denominator]],
        lambda numerator_mean, denominator_mean: numerator_mean / denominator_mean,
        bounds=(0, math.inf),
        undefined=f"{denominator} is 0 in every row",
        log_scale=True,
    )


def paired_effect_size(first: str, second: str) -> Statistic:
    """Define paired Cohen's d: the differences' mean over their sample standard deviation."""

    def compute_terms(table: Columns) -> list[Floats]:
        difference = table[first] - table[second]
        row_count = int(np.isfinite(difference).sum())
        bessel_factor = np.full_like(difference, row_count / max(row_count - 1, 1))
        return [difference, difference**2, bessel_factor]

    def combine(average: Floats, mean_square: Floats, bessel_factor: Floats) -> Floats:
        variance = mean_square - average**2
        # Rounding error in a zero variance would otherwise produce a huge effect size.
        has_variance = variance.real > 1e-12 * mean_square.real
        return np.where(has_variance, average / np.sqrt(variance * bessel_factor), np.nan)

    undefined = "the differences do not vary"
    return Statistic(
        compute_terms, combine, undefined=undefined, min_variance=lambda d: 1 + d**2 / 2
    )


def kappa(first: str, second: str) -> Statistic:
    """Define Cohen's kappa, the chance-corrected agreement of two binary columns."""
    return Statistic(
        lambda table: [table[first], table[second], table[first] * table[second]],
        lambda p, q, joint: 2 * (joint - p * q) / (p + q - 2 * p * q),
        bounds=(-1, 1),
        undefined="both are always correct, or both always incorrect",
        outcomes=((0, 0, 0), (0, 1, 0), (1, 0, 0), (1, 1, 1)),
    )


def relative_change(after: str, before: str) -> Statistic:
    """Define `mean(after) / mean(before) - 1` for two non-negative columns."""
    return Statistic(
        lambda table: [table[after], table[before]],
        lambda new, old: new / old - 1,
        bounds=(-1, math.inf),
        undefined=f"{before} is 0 or missing in every row",
        log_scale=True,
    )
