import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.regression.mixed_linear_model import MixedLM

from veridical.stats.inference import Estimate
from veridical.stats.mixed_effects import MixedModel, find_independent_columns
from veridical.stats.pooled_statistics import PooledStatistic, WeightedEstimator, quantile, slope
from veridical.stats.response_statistics import WeightedResponses, make_response_statistic
from veridical.stats.sparsification import REMOVED_FRACTIONS, UncertaintyRanking


def estimate_ungrouped(statistic: PooledStatistic, clusters=None, **table) -> Estimate:
    """Estimate `statistic` from the columns in `table`. By default each row is a cluster."""
    if clusters is None:
        clusters = np.arange(len(next(iter(table.values()))))
    ((_, result),) = statistic.estimate_groups(clusters, table)
    return result


def evaluate_unweighted(estimator: WeightedEstimator):
    return estimator.evaluate(np.ones((1, estimator.row_masks.shape[1])))[0]


@given(
    st.lists(st.floats(-9, 9) | st.just(np.nan), min_size=1, max_size=30),
    st.sampled_from([0.5, 0.9]),
)
def test_quantile_matches_numpy(values, level):
    result = estimate_ungrouped(quantile("x", level), x=np.array(values))
    finite = [value for value in values if math.isfinite(value)]
    expected = np.quantile(finite, level, method="averaged_inverted_cdf") if finite else None
    assert result.value == pytest.approx(expected)


def test_median_interval_resamples_clusters_and_ignores_their_labels():
    rng, scenes = np.random.default_rng(0), np.repeat(np.arange(20), 10)
    values = rng.normal(size=20)[scenes] + 0.1 * rng.normal(size=200)
    by_scene, relabeled, by_row = (
        estimate_ungrouped(quantile("x", 0.5), clusters, x=values)
        for clusters in (scenes, -scenes, np.arange(200))
    )
    assert by_scene == relabeled
    assert by_scene.high - by_scene.low > 2 * (by_row.high - by_row.low)


@pytest.mark.parametrize(("row_count", "has_interval"), [(39, False), (40, True)])
def test_extreme_quantile_interval_requires_rows_in_tail(row_count, has_interval):
    values = np.random.default_rng(0).lognormal(size=row_count)
    result = estimate_ungrouped(quantile("x", 0.9), x=values)
    assert (result.low is not None, result.reason is None) == (has_interval, has_interval)


@pytest.mark.parametrize("offset", [0, -1])
def test_median_ratio_has_positive_lower_limit(offset):
    ratios = np.array([0.76, 0.8, 0.85, 0.9, 1.0, 6.0, 8.0, 9.0])
    result = estimate_ungrouped(quantile("x", 0.5, bounds=(offset, math.inf)), x=ratios + offset)
    assert 0.01 < result.low - offset < 0.95


@pytest.mark.parametrize("row_count", [40, 300])
def test_slope_is_robust_to_outliers(row_count):
    x = np.random.default_rng(0).normal(size=row_count)
    y = np.where(np.arange(row_count) % 20, 0.5 * x + 3, 1000 * np.abs(x))
    assert estimate_ungrouped(slope("x", "y", undefined=""), x=x, y=y).value == pytest.approx(0.5)


def test_sparsification_statistics_match_direct_computation():
    rng = np.random.default_rng(1)
    error = rng.exponential(size=4000).astype(np.float32)
    uncertainty = error + rng.normal(size=4000).astype(np.float32)
    ranking = UncertaintyRanking(uncertainty, error, np.repeat(np.arange(10), 400), 10)
    remaining_counts = np.rint(4000 * (1 - REMOVED_FRACTIONS)).astype(int)
    curve, oracle_curve = (
        np.array([error[key.argsort()][:count].mean() for count in remaining_counts])
        for key in (uncertainty, error)
    )
    correlation = stats.spearmanr(uncertainty, error)[0]
    ause = np.trapezoid(curve - oracle_curve, REMOVED_FRACTIONS)
    assert evaluate_unweighted(ranking.make_spearman_estimator()) == pytest.approx(correlation)
    assert evaluate_unweighted(ranking.make_curve_estimator()) == pytest.approx(curve, rel=1e-5)
    assert evaluate_unweighted(ranking.make_ause_estimator()) == pytest.approx(ause, rel=1e-5)
    assert evaluate_unweighted(ranking.make_oracle().make_ause_estimator()) == 0
    assert evaluate_unweighted(ranking.make_top_fraction_estimator(np.ones(4000, bool))) == 0.1


def test_mixed_model_matches_statsmodels_and_dependent_columns_are_dropped():
    rng, rows = np.random.default_rng(2), np.repeat(np.arange(30), 20)
    design = np.column_stack([np.ones(600), rng.random((600, 2)) < (rows / 40)[:, None]])
    response = design @ [1, 0.5, -1] + rng.normal(size=30)[rows] + rng.normal(size=600)
    effects = MixedModel(response, design, rows, 30).compute_fixed_effects(np.ones((1, 30)))[0]
    assert effects == pytest.approx(MixedLM(response, design, rows).fit().fe_params, abs=1e-4)
    rank_deficient = np.column_stack([design[:, :2], 1 - design[:, 1], np.zeros(600)])
    assert find_independent_columns(rank_deficient) == [0, 1]


def test_bias_correction_keeps_coverage_of_fitted_error():
    rng, statistic = (
        np.random.default_rng(0),
        make_response_statistic(WeightedResponses.compute_constant_mae),
    )
    true_value = np.abs(rng.lognormal(0, 0.5, 10**6) - 1).mean()
    results = [
        estimate_ungrouped(statistic, answer=distances, truth=distances, bin_width=np.ones(8))
        for distances in rng.lognormal(0, 0.5, (150, 8))
    ]
    assert np.mean([result.low <= true_value <= result.high for result in results]) >= 0.93
