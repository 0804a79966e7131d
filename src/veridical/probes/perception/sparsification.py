"""The pooled statistics of `uncertainty`, from the pixels that it sampled in each image."""

import math
from collections.abc import Callable

import numpy as np

from veridical.probes.common.augmentation_uncertainty import AUGMENTATIONS, COMBINED
from veridical.probes.common.ground_truth import (
    SURFACES,
)
from veridical.stats.pooled_statistics import (
    PooledStatistic,
    RawColumns,
    WeightedEstimator,
    concatenate_estimators,
    flatten_cells,
)
from veridical.stats.sparsification import UncertaintyRanking

BASELINES = ("gradient", "distance")
SOURCES = (COMBINED, *AUGMENTATIONS, "seeds", "models", *BASELINES)
"""The sources of uncertainty. Each has a column `pixel_SOURCE` if the run provides it."""
CONSTANT_REASON = "the uncertainty or the error is constant"


def _build_rankings(table: RawColumns, *sources: str) -> dict[str, UncertaintyRanking]:
    rankings = {}
    for source in sources:
        uncertainties, errors = table[f"pixel_{source}"], table["pixel_error"]
        uncertainty, row = flatten_cells(uncertainties)
        if len(uncertainty):
            error = flatten_cells(errors[np.unique(row)])[0]
            rankings[source] = UncertaintyRanking(uncertainty, error, row, len(errors))
    return rankings


def _build_combined_ranking(table: RawColumns) -> UncertaintyRanking:
    return _build_rankings(table, COMBINED)[COMBINED]


def _group_by_source(
    estimate: Callable[[UncertaintyRanking], WeightedEstimator],
) -> Callable[[RawColumns], WeightedEstimator]:
    def build_estimator(table: RawColumns) -> WeightedEstimator:
        rankings = _build_rankings(table, *SOURCES[1:])
        return concatenate_estimators(
            {name: estimate(ranking) for name, ranking in rankings.items()}, "source"
        )

    return build_estimator


def _estimate_lead(table: RawColumns) -> WeightedEstimator:
    combined, *baselines = (
        ranking.make_spearman_estimator()
        for ranking in _build_rankings(table, COMBINED, *BASELINES).values()
    )
    return WeightedEstimator(
        lambda weights: (
            combined.evaluate(weights)
            - np.fmax(*(ranking.evaluate(weights) for ranking in baselines))
        ),
        combined.row_masks,
    )


def _estimate_curves(table: RawColumns) -> WeightedEstimator:
    rankings = _build_rankings(table, COMBINED, "seeds", "models", "gradient")
    rankings["perfect"] = rankings[COMBINED].make_oracle()
    return concatenate_estimators(
        {name: ranking.make_curve_estimator() for name, ranking in rankings.items()}, "source"
    )


def _estimate_top_fractions(table: RawColumns) -> WeightedEstimator:
    estimators = {}
    for source, ranking in _build_rankings(table, COMBINED, "seeds", "models").items():
        surface = flatten_cells(table["pixel_surface"][np.unique(ranking.row_indices)])[0]
        fractions = {
            SURFACES[kind]: ranking.make_top_fraction_estimator(surface == kind)
            for kind in np.unique(surface)
        }
        estimators[source] = concatenate_estimators(fractions, "surface")
    return concatenate_estimators(estimators, "source")


SPEARMAN = PooledStatistic(
    lambda table: _build_combined_ranking(table).make_spearman_estimator(), (-1, 1), CONSTANT_REASON
)
SPEARMAN_BY_SOURCE = PooledStatistic(
    _group_by_source(UncertaintyRanking.make_spearman_estimator), (-1, 1), CONSTANT_REASON
)
AUSE = PooledStatistic(
    lambda table: _build_combined_ranking(table).make_ause_estimator(), (0, math.inf)
)
AUSE_BY_SOURCE = PooledStatistic(
    _group_by_source(UncertaintyRanking.make_ause_estimator), (0, math.inf)
)
LEAD = PooledStatistic(_estimate_lead, (-2, 2), CONSTANT_REASON)
CURVES = PooledStatistic(_estimate_curves, (0, math.inf))
TOP_FRACTIONS = PooledStatistic(_estimate_top_fractions, (0, 1))
