import pytest
from fakes import Spy, blurry, get_finding, make_blurred_image
from PIL import Image

import veridical


@pytest.fixture
def image_path(tmp_path):
    Image.fromarray(make_blurred_image(0)).save(path := tmp_path / "image.png", compress_level=1)
    return path


def test_guard_reduces_collapse_and_reuses_clean_predictions(image_path):
    model = veridical.depth_model(blurry.function, output="disparity", revision="1")
    plain = veridical.audit(model, image_path, out="plain")
    guarded = veridical.audit(model, image_path, options={"model.guard": "true"})
    assert (
        get_finding(guarded, "rmse_scrambled").value
        < 0.3 * get_finding(plain, "rmse_scrambled").value
    )
    assert guarded.record.models[0].passes.reused >= 1
    with pytest.raises(veridical.InputError, match="differs in its model"):
        veridical.audit(model, image_path, options={"model.guard": True}, out="plain")


def test_exported_stimuli_equal_guarded_model_inputs(image_path, tmp_path):
    spy = Spy(guard=True)
    veridical.audit(spy.model, image_path)
    veridical.write_stimuli("out", image_path, options={"model.guard": True})
    exported = sorted(Image.open(path).tobytes() for path in (tmp_path / "out").glob("*.png"))
    assert exported == spy.image_bytes


def test_repair_probe_bypasses_model_guard():
    options = {"model.guarded.guard": True, "repair.methods": "guard"}
    models = {"plain": blurry, "guarded": blurry}
    run = veridical.audit(models, probes=["repair"], limit=1, options=options)
    plain, guarded = (get_finding(run, "guard_recovery", label).value for label in models)
    assert guarded == plain > 0
