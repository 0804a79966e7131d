import numpy as np
import pytest
from scipy import stats

from veridical.probes.perception.error_factors import ERROR_FACTORS


def test_standard_error_includes_between_image_variation_of_effect():
    rng, image_count = np.random.default_rng(3), 40
    effects = rng.normal(np.log(3), 0.6, image_count)
    is_mirror = (np.arange(200) < 100).astype(np.uint8)
    columns = {
        "error": [
            np.exp(effect * is_mirror + 0.3 * rng.normal(size=200)) - 0.01 for effect in effects
        ],
        "surface": [is_mirror] * image_count,
        "distance": [np.ones(200)] * image_count,
        **{name: [np.zeros(200)] * image_count for name in ("texture", "thin", "dark")},
    }
    table = {f"pixel_{name}": np.fromiter(cells, object) for name, cells in columns.items()}
    ((group, result),) = ERROR_FACTORS.estimate_groups(np.arange(image_count), table)
    assert group == {"attribute": "mirror"}
    assert result.value == pytest.approx(np.exp(effects.mean()), rel=0.02)
    # With a random intercept alone, this would be about 0.01.
    assert result.standard_error / result.value == pytest.approx(stats.sem(effects), rel=0.15)
