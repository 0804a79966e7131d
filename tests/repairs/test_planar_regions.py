import numpy as np
from corner import MIRROR_REGION, corner
from hypothesis import given
from hypothesis import strategies as st

from veridical.core.model_types import Prediction
from veridical.repairs.planar_correction import flatten_prediction


@given(st.floats(-0.3, 0.3), st.floats(-0.3, 0.3), st.sampled_from(["disparity", "metres"]))
def test_masked_region_is_fitted_to_slanted_wall_despite_occluder(slope_x, slope_y, output):
    y, x = np.mgrid[:120, :160] / 160
    wall = (1 + slope_x * x + slope_y * y).astype(np.float32)
    disparity, mask = wall.copy(), np.zeros(wall.shape, bool)
    mask[30:80, 50:120] = True
    disparity[mask], disparity[80:110, 70:95] = 0.3, 2
    values = 7 * disparity - 3 if output == "disparity" else 1 / disparity
    corrected, corrected_mask = flatten_prediction(Prediction(values, output), mask)
    actual = (corrected.values + 3) / 7 if output == "disparity" else 1 / corrected.values
    assert np.array_equal(corrected_mask, mask)
    np.testing.assert_allclose(actual[mask], wall[mask], rtol=0, atol=1e-3)
    assert np.array_equal(corrected.values[~mask], values[~mask])


def test_planar_correction_preserves_scale_and_shift_of_affine_depth():
    ground_truth, sensor_depth, _ = corner(0)
    mask = np.zeros(ground_truth.shape, bool)
    mask[MIRROR_REGION] = True
    corrected, _ = flatten_prediction(
        Prediction((3 * sensor_depth - 9).astype(np.float32), "depth"), mask
    )
    np.testing.assert_allclose(corrected.values, 3 * ground_truth - 9, rtol=0, atol=0.01)
