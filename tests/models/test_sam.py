import numpy as np
import pytest
from fakes import get_finding

import veridical
from veridical.core.model_types import SegmentationRequest
from veridical.data.builtin import get_builtin_image
from veridical.models.registry import open_model

pytestmark = pytest.mark.usefixtures("skip_report")


def test_sam_config_declares_segments(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "sam", "architectures": ["SamModel"]}')
    (tmp_path / "model.safetensors").write_bytes(b"")
    assert open_model(tmp_path).get_info().output == "segments"
    with pytest.raises(veridical.InputError, match="predicts segments, not depth"):
        open_model(tmp_path).with_options({"output": "depth"}).get_info()


def test_empty_segmentation_is_not_a_failure(few_photos):
    @veridical.depth_model(output="segments")
    def segment_unless_noisy(image):
        is_noisy = np.diff(image.astype(int), axis=1).std() > 15
        return np.tile([0, 0, 0, 0 if is_noisy else 1], (3, 1))

    run = veridical.audit(segment_unless_noisy, few_photos, limit=1)
    assert get_finding(run, "failure_rate").value == 0
    assert get_finding(run, "pixel_deviation", condition="noise").value == 0.25


@pytest.mark.weights
def test_sam_segments_coins():
    model = open_model("sam-vit-base").with_options({"points_per_side": 4})
    runner = model.load(model.list_backends("cpu", "auto")[0])
    (labels,) = runner.forward(
        [runner.preprocess(SegmentationRequest.from_image(get_builtin_image("coins").load().image))]
    )
    runner.close()
    # Two points of the grid fall on coins, which are about 45 pixels across.
    for x, y in [(336, 265), (48, 265)]:
        assert 1000 < np.count_nonzero(labels == labels[y, x]) < 4000
