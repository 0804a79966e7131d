"""Inter-rater agreement."""

import numpy as np

from veridical.core.arrays import Floats
from veridical.stats.pooled_statistics import (
    PooledStatistic,
    RawColumns,
    WeightedEstimator,
    make_one_hot,
)


def fleiss_kappa(item: str, choice: str) -> PooledStatistic:
    """Define Fleiss' kappa of the binary column `choice`. Each row is one rating of an `item`.

    Items may have different rater counts, and those with one rater are excluded. A rater who is
    resampled twice does not count as agreeing with the duplicate.
    """

    def make_estimator(table: RawColumns) -> WeightedEstimator:
        membership = make_one_hot(table[item])
        is_positive = table[choice] == table[choice][0]

        def evaluate(weights: Floats) -> Floats:
            parts = weights, weights * is_positive, weights**2
            total, positive, self_pairs = (np.asarray(part @ membership) for part in parts)
            is_rated = total**2 > self_pairs
            agreeing_pairs = positive**2 + (total - positive) ** 2 - self_pairs
            agreement = agreeing_pairs / (total**2 - self_pairs)
            observed = np.where(is_rated, agreement, 0).sum(axis=1) / is_rated.sum(axis=1)
            positive_rate = (positive * is_rated).sum(axis=1) / (total * is_rated).sum(axis=1)
            expected = positive_rate**2 + (1 - positive_rate) ** 2
            return np.asarray((observed - expected) / (1 - expected))[:, None]

        return WeightedEstimator(evaluate, (membership @ membership.sum(axis=0))[None] > 1)

    return PooledStatistic(
        make_estimator, (-1, 1), "no pair has two responses, or all responses are equal"
    )
