"""Standard depth error metrics (Eigen et al. 2014)."""

import math

import numpy as np

from veridical.core.arrays import Floats, Values, split_into_blocks

DELTA = 1.25


def compute_abs_rel(prediction: Values, ground_truth: Values) -> float:
    """Compute the mean of |prediction - ground_truth| / ground_truth."""
    return float((np.abs(prediction - ground_truth) / ground_truth).mean(dtype=np.float64))


def compute_depth_metrics(prediction: Values, ground_truth: Values) -> dict[str, float]:
    """Compute the standard metrics from two arrays of positive depths, each (N,).

    `sq_rel` and `rmse` have the unit of depth; the others are unitless. `silog` is scaled by 100.
    """
    count = len(ground_truth)
    sums = sum(
        _sum_errors(prediction[block], ground_truth[block]) for block in split_into_blocks(count)
    )
    means = (np.asarray(sums) / count).tolist()
    relative, squared_relative, squared, log, squared_log, *deltas = means
    return {
        "abs_rel": relative,
        "sq_rel": squared_relative,
        "rmse": math.sqrt(squared),
        "rmse_log": math.sqrt(squared_log),
        "silog": 100 * math.sqrt(max(squared_log - log**2, 0)),
        **{f"delta{n}": fraction for n, fraction in enumerate(deltas, 1)},
    }


def _sum_errors(prediction: Values, ground_truth: Values) -> Floats:
    errors, ratio = prediction - ground_truth, prediction / ground_truth
    # Use float64 logs: SILog subtracts the squared mean from the mean square, which can cancel.
    squared, logs = np.square(errors), np.log(ratio).astype(np.float64)
    terms = np.abs(errors) / ground_truth, squared / ground_truth, squared, logs, np.square(logs)
    max_ratio = np.maximum(ratio, ground_truth / prediction)
    delta_counts = (np.count_nonzero(max_ratio < DELTA**n) for n in (1, 2, 3))
    return np.array([*(term.sum(dtype=np.float64) for term in terms), *delta_counts])
