import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from veridical.metrics import stability

MASK = np.array([[True, False]])


@given(st.floats(0.01, 1000), st.floats(-10, 10))
def test_deviation_is_invariant_to_scale_and_shift(scale, shift):
    values = np.random.default_rng(0).random((8, 8), np.float32)
    assert stability.compute_deviation(values * scale + shift, values).max() < 1e-3


def test_masked_error_metrics_match_hand_computed_values():
    error = np.array([[3, 4]], np.float32)
    assert stability.compute_rms(error) == pytest.approx(5 / math.sqrt(2))
    assert stability.compute_oracle_recovery(error, MASK) == pytest.approx(1 - 4 / 5)
    assert stability.compute_outside_fraction(error, MASK) == pytest.approx(4 / 7)


def test_fractions_of_zero_error_are_nan():
    error = np.zeros((1, 2), np.float32)
    assert math.isnan(stability.compute_oracle_recovery(error, MASK))
    assert math.isnan(stability.compute_outside_fraction(error, MASK))
