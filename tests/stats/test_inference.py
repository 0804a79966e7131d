import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.inter_rater import cohens_kappa
from statsmodels.stats.proportion import proportion_confint

from veridical.stats import inference
from veridical.stats.inference import (
    estimate_difference,
    estimate_proportion,
    estimate_statistic,
    run_t_test,
)
from veridical.stats.mean_statistics import (
    kappa,
    mean,
    mean_difference,
    mean_of_ratios,
    paired_effect_size,
    proportion,
    ratio_of_means,
    relative_change,
)

SKEWED_RATIOS = np.array([0.76, 0.8, 0.85, 0.9, 1.0, 1.1, 1.2, 9.0])


def make_table(seed, row_count=30):
    rng = np.random.default_rng(seed)
    return {"a": rng.lognormal(0.7, 0.5, row_count), "b": rng.lognormal(0, 0.5, row_count)}


def test_t_test_with_single_row_clusters_matches_scipy_paired_t_test():
    table = make_table(0)
    expected = stats.ttest_rel(table["a"], table["b"])
    result = run_t_test(estimate_statistic(mean_difference("a", "b"), table, np.arange(30)))
    assert result == pytest.approx((expected.statistic, expected.pvalue))


def test_cohens_d_uses_sample_standard_deviation_of_differences():
    table = make_table(1)
    difference = table["a"] - table["b"]
    result = estimate_statistic(paired_effect_size("a", "b"), table, np.arange(30))
    assert result.value == pytest.approx(difference.mean() / difference.std(ddof=1))


def test_ratio_of_means_has_delta_method_standard_error():
    a, b = (table := make_table(2)).values()
    ratio = a.mean() / b.mean()
    result = estimate_statistic(ratio_of_means("a", "b"), table, np.arange(30))
    assert result.value == pytest.approx(ratio)
    assert result.standard_error == pytest.approx(stats.sem(a - ratio * b) / b.mean())


def test_duplicating_rows_within_clusters_does_not_change_interval():
    table = make_table(3)
    original = estimate_statistic(mean("a"), table, np.arange(30))
    repeated = estimate_statistic(mean("a"), {"a": table["a"].repeat(5)}, np.arange(30).repeat(5))
    assert (repeated.low, repeated.high) == pytest.approx((original.low, original.high))
    assert (repeated.row_count, repeated.cluster_count) == (150, 30)


@given(st.integers(0, 1000))
def test_interval_contains_value_and_ignores_row_order_and_cluster_labels(seed):
    table, order = make_table(seed), np.random.default_rng(seed).permutation(30)
    result = estimate_statistic(ratio_of_means("a", "b"), table, np.arange(30))
    shuffled = {name: column[order] for name, column in table.items()}
    assert result == estimate_statistic(
        ratio_of_means("a", "b"), shuffled, np.arange(30).astype(str)
    )
    assert result.low < result.value < result.high


def test_paired_difference_detects_small_consistent_offset():
    first = make_table(4)
    second = {"a": first["a"] - np.random.default_rng(0).normal(0.01, 0.001, 30)}
    result = estimate_difference(mean("a"), first, second, np.arange(30))
    assert 0.009 < result.low < result.high < 0.011


@pytest.mark.parametrize(
    ("statistic", "true_value"),
    [(mean("a"), np.exp(0.7 + 0.125)), (ratio_of_means("a", "b"), np.exp(0.7))],
)
def test_coverage_is_nominal_on_skewed_data_at_minimum_cluster_count(statistic, true_value):
    clusters = np.arange(inference.MIN_CLUSTERS)
    results = [
        estimate_statistic(statistic, make_table(i, len(clusters)), clusters) for i in range(600)
    ]
    assert 0.93 <= np.mean([result.low <= true_value <= result.high for result in results]) <= 0.99


def test_large_cluster_count_uses_t_interval():
    values = make_table(5, 3000)["a"]
    result = estimate_statistic(mean("a"), {"a": values}, np.arange(3000))
    expected = stats.t.interval(0.95, 2999, values.mean(), stats.sem(values))
    assert (result.low, result.high) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("multinomial", "expected"),
    [(False, [3, 0, 2, 0, 1, 1, 1, 0]), (True, [1, 0, 0, 0, 3, 3, 1, 0])],
)
def test_bootstrap_random_streams_are_unchanged(multinomial, expected):
    (weights,) = inference.resample_clusters(8, 1, 5, multinomial=multinomial)
    assert weights[0].tolist() == expected
    assert (weights.sum(axis=1) == 8).all()


def test_identical_tables_have_exactly_zero_difference():
    table = make_table(7)
    result = estimate_difference(ratio_of_means("a", "b"), table, table, np.arange(30))
    assert (result.low, result.high, run_t_test(result)) == (0, 0, None)


def test_interval_width_is_capped_when_one_cluster_dominates():
    values = np.append(np.random.default_rng(0).normal(0, 1e-9, 59), 6.0)
    result = estimate_statistic(mean("a"), {"a": values}, np.arange(60))
    assert result.low < 0.1 < result.high < 1


def test_too_few_clusters_return_value_and_reason_without_interval_or_test():
    result = estimate_statistic(mean("a"), make_table(6), np.arange(30) % 7)
    assert (result.low, result.high, run_t_test(result)) == (None, None, None)
    assert result.value > 0
    assert "too few" in result.reason


@pytest.mark.parametrize(
    ("statistic", "reason"),
    [
        (ratio_of_means("a", "b"), "b is 0"),
        (paired_effect_size("a", "b"), "do not vary"),
        (mean("c"), "no row"),
    ],
)
def test_undefined_statistic_returns_reason(statistic, reason):
    table = {"a": np.full(12, 0.1), "b": np.zeros(12), "c": np.full(12, np.nan)}
    result = estimate_statistic(statistic, table, np.arange(12))
    assert result.value is None
    assert reason in result.reason


@pytest.mark.parametrize("success_count", [0, 3, 20])
def test_proportion_matches_scipy_wilson_interval(success_count):
    expected = stats.binomtest(success_count, 20).proportion_ci(method="wilson")
    result = estimate_proportion(np.arange(20) < success_count, np.arange(20))
    assert (result.low, result.high) == pytest.approx(tuple(expected))


def test_clustered_proportion_uses_effective_sample_size():
    rows = np.arange(60)

    def compute_interval(clusters):
        result = estimate_statistic(
            proportion("x"), {"x": (rows % 20 < 15).astype(float)}, clusters
        )
        return result.low, result.high

    independent, correlated = compute_interval(rows), compute_interval(rows % 20)
    assert independent == pytest.approx(proportion_confint(45, 60, method="wilson"))
    assert correlated == pytest.approx(proportion_confint(15, 20, method="wilson"))
    assert correlated[0] < compute_interval(rows % 19)[0] <= independent[0]


def test_interval_allows_for_unobserved_outcomes():
    correct, clusters = {"x": np.ones(20)}, np.arange(20)
    result = estimate_difference(proportion("x"), correct, correct, clusters)
    wilson_limit = stats.binomtest(0, 20).proportion_ci(method="wilson").high
    assert (result.low, result.high) == pytest.approx((-wilson_limit, wilson_limit))
    # One error each, on different rows, does not rule out correlated errors.
    table = {"a": 1.0 * (clusters != 0), "b": 1.0 * (clusters != 1)}
    assert estimate_statistic(kappa("a", "b"), table, clusters).high > 0.5


def test_kappa_matches_statsmodels():
    first, second = (np.random.default_rng(4).random((2, 50)) < 0.7).astype(float)
    second[:20] = first[:20]
    result = estimate_statistic(kappa("a", "b"), {"a": first, "b": second}, np.arange(50))
    assert result.value == pytest.approx(cohens_kappa(np.histogram2d(first, second, 2)[0]).kappa)


def test_signed_rank_test_matches_scipy_on_cluster_means():
    means = np.random.default_rng(5).normal(0.4, 1, 12)
    p_value = inference.run_signed_rank_test(np.repeat(means, 4), np.repeat(np.arange(12), 4))
    assert p_value == pytest.approx(stats.wilcoxon(means).pvalue)
    assert inference.run_signed_rank_test(np.zeros(12), np.arange(12)) is None


def test_holm_accepts_empty_input():
    assert inference.holm([]) == []


def test_cohens_d_interval_is_at_least_as_wide_as_normal_theory():
    table = {"a": np.tile([1.0, 2.0], 10), "b": np.zeros(20)}
    result = estimate_statistic(paired_effect_size("a", "b"), table, np.arange(20))
    half_width = stats.t.ppf(0.975, 19) * np.sqrt((1 + result.value**2 / 2) / 20)
    assert result.low == pytest.approx(result.value - half_width)


@pytest.mark.parametrize(
    ("statistic", "offset"),
    [(ratio_of_means("a", "b"), 0), (mean_of_ratios("a"), 0), (relative_change("a", "b"), -1)],
)
def test_skewed_ratio_has_t_lower_limit_on_log_scale(statistic, offset):
    result = estimate_statistic(statistic, {"a": SKEWED_RATIOS, "b": np.ones(8)}, np.arange(8))
    ratio = SKEWED_RATIOS.mean()
    half_width = stats.t.ppf(0.975, 7) * stats.sem(SKEWED_RATIOS)
    assert ratio - half_width < 0
    assert result.low - offset == pytest.approx(ratio * np.exp(-half_width / ratio))
    assert result.high - offset <= ratio + inference.MAX_WIDTH_FACTOR * half_width + 1e-9


def test_inverse_ratio_has_reciprocal_interval():
    table, clusters = make_table(8, 10), np.arange(10)
    forward = estimate_statistic(ratio_of_means("a", "b"), table, clusters)
    inverse = estimate_statistic(ratio_of_means("b", "a"), table, clusters)
    reciprocal = 1 / inverse.high, 1 / inverse.low
    assert reciprocal == pytest.approx((forward.low, forward.high), rel=0.1)


@pytest.mark.parametrize("nonzero_count", [0, 1])
@pytest.mark.parametrize("columns", ["ab", "ba"])
def test_ratio_with_zeros_has_finite_limits_or_reason(nonzero_count, columns):
    table = {"a": 1.0 * (np.arange(10) < nonzero_count), "b": np.ones(10)}
    result = estimate_statistic(ratio_of_means(*columns), table, np.arange(10))
    assert result.reason or 0 <= result.low <= result.value <= result.high < 200


def test_bonferroni_correction_of_ratio_uses_log_scale():
    result = inference.adjust_for_selection(
        inference.Estimate(0.0, 8, 8, -0.75, 3.0), 20, lower_bound=-1
    )
    assert -1 < result.low < -0.75
    assert (1 + result.low) * (1 + result.high) == pytest.approx(1)
