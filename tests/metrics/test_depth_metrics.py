import math

import numpy as np
import pytest
from fakes import make_depth_millimetres
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

from veridical.metrics.accuracy import compute_depth_metrics
from veridical.metrics.alignment import fit_alignment, fit_median_scale
from veridical.metrics.boundaries import compute_boundary_f1


def to_float32(values):
    return np.array(values, np.float32)


def test_two_pixel_metrics_match_hand_computed_values():
    log_error = math.log(1.5)
    assert compute_depth_metrics(to_float32([3, 4]), to_float32([2, 4])) == pytest.approx(
        {
            "abs_rel": 0.25,
            "sq_rel": 0.25,
            "rmse": math.sqrt(0.5),
            "rmse_log": log_error / math.sqrt(2),
            "silog": 100 * log_error / 2,
            "delta1": 0.5,
            "delta2": 1,
            "delta3": 1,
        }
    )


def test_delta_threshold_is_strict_and_symmetric():
    metrics = compute_depth_metrics(to_float32([5, 4, 4.99]), to_float32([4, 5, 4]))
    assert metrics["delta1"] == pytest.approx(1 / 3)


def test_median_scale_is_ratio_of_medians():
    assert fit_median_scale(to_float32([1, 2, 100]), to_float32([30, 6, 1])).scale == 3


@given(st.integers(0, 1000))
def test_least_squares_alignment_matches_numpy(seed):
    x, y = np.random.default_rng(seed).uniform(1, 9, (2, 50)).astype(np.float32)
    result = fit_alignment(x, y, "least-squares", shift=True)
    assert (result.scale, result.shift) == pytest.approx(np.polyfit(x, y, 1), abs=1e-5)
    assert fit_alignment(x, y, "least-squares", shift=False).scale == pytest.approx(
        x @ y / (x @ x), rel=1e-5
    )


@given(st.integers(0, 1000), st.booleans(), st.booleans())
def test_weighted_l1_alignment_matches_linear_program_optimum(seed, shift, is_quantized):
    rng = np.random.default_rng(seed)
    y = rng.uniform(1, 5, 60)
    x = to_float32(0.4 * y + rng.standard_cauchy(60) * 0.3)
    y = to_float32(y.round() if is_quantized else y)
    constraints = np.column_stack([x, np.full(60, float(shift)), np.eye(60), -np.eye(60)])
    bounds = [(None, None)] * 2 + [(0, None)] * 120
    optimum = optimize.linprog([0, 0, *1 / y, *1 / y], A_eq=constraints, b_eq=y, bounds=bounds).fun
    error = (np.abs(fit_alignment(x, y, "weighted-l1", shift=shift)(x) - y) / y).sum()
    assert error == pytest.approx(optimum, rel=1e-5)


def compute_reference_boundary_f1(prediction, ground_truth):
    """Implement Depth Pro's definition directly, for each pair of adjacent pixels."""

    def find_contours(depth, threshold):
        pairs = [(depth[1:], depth[:-1]), (depth[:, 1:], depth[:, :-1])]
        return [a / b > threshold for pair in pairs for a, b in (pair, pair[::-1])]

    scores, thresholds = [], np.linspace(1.05, 1.25, 10)
    for threshold in thresholds:
        contours = [find_contours(depth, threshold) for depth in (prediction, ground_truth)]
        pairs = list(zip(*contours, strict=True))
        precision = np.mean([(actual & true).sum() / actual.sum() for actual, true in pairs])
        recall = np.mean([(actual & true).sum() / true.sum() for actual, true in pairs])
        scores.append(2 * precision * recall / (precision + recall))
    return np.average(scores, weights=thresholds)


@given(st.integers(0, 1000))
def test_boundary_f1_matches_depth_pro_on_dense_ground_truth(seed):
    ground_truth = to_float32(make_depth_millimetres(seed))
    noise = np.random.default_rng(seed).lognormal(0, 0.04, ground_truth.shape)
    prediction = to_float32(ground_truth * noise)
    expected = compute_reference_boundary_f1(prediction, ground_truth)
    assert compute_boundary_f1(prediction, ground_truth) == pytest.approx(expected, rel=1e-3)


def test_boundary_f1_of_scaled_step_shifted_step_hole_and_plane():
    step = to_float32(np.repeat([[1, 2]], 4, axis=1).repeat(6, axis=0))
    assert compute_boundary_f1(3 * step, step) == pytest.approx(1)
    assert compute_boundary_f1(np.roll(step, 1, axis=1), step) == 0
    with_outlier, with_hole = step.copy(), step.copy()
    with_outlier[2, 1], with_hole[2, 1] = 9, np.nan
    assert compute_boundary_f1(with_outlier, with_hole) == pytest.approx(1)
    assert math.isnan(compute_boundary_f1(step, np.ones_like(step)))
