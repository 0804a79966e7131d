"""`model.preprocessing` and `model.flip`."""

import json
from contextlib import closing

import cv2
import numpy as np
import pytest
import torch
from fakes import make_scene_image, save_tiny_checkpoint, write_depth_set
from torch.nn.functional import interpolate
from transformers import AutoModelForDepthEstimation

import veridical
from veridical import Camera, InputError, ModelFailure
from veridical.core.model_options import WeightsOptions
from veridical.core.model_types import Backend, DepthRequest
from veridical.core.options import group_options
from veridical.engine.batcher import Batcher
from veridical.engine.model_resolution import resolve_models
from veridical.engine.predictor import open_predictor
from veridical.models.adapters.hf_depth_runner import open_depth_checkpoint
from veridical.models.registry import open_model
from veridical.models.runtime.transforms import RECIPES
from veridical.workflows.tuning.options import TuneOptions
from veridical.workflows.tuning.sampler import TrainingExample
from veridical.workflows.tuning.trainable_model import TrainableModel

pytestmark = pytest.mark.usefixtures("skip_report")

IMAGE = make_scene_image(0, (100, 170))


def predict_depth(model, image, device="cpu"):
    with closing(Batcher.from_model(model, model.list_backends(device, "fp32")[0])) as batcher:
        (output,) = batcher.run_requests([DepthRequest.from_image(image)])
    return output.values


def resolve_model(model, options):
    return resolve_models([model], group_options(options), precision="fp32", device="cpu")[0]


# The expected sizes are derived from `Resize.get_size` in each repository.
@pytest.mark.parametrize(
    ("family", "nominal_size", "image_size", "expected"),
    [
        ("depth_anything", (518, 518), (480, 640), (518, 686)),
        ("depth_anything", (518, 518), (240, 320), (518, 686)),
        ("depth_anything", (518, 518), (1216, 352), (1792, 518)),
        ("dpt", (384, 384), (480, 640), (384, 512)),
        ("dpt", (384, 384), (352, 1216), (384, 1312)),
        ("dpt", (384, 384), (240, 320), (288, 384)),
        ("zoedepth", (384, 512), (480, 640), (384, 512)),
        ("zoedepth", (384, 512), (352, 1216), (384, 512)),
    ],
)
def test_input_size_matches_the_authors(family, nominal_size, image_size, expected):
    assert RECIPES[family].compute_input_size(image_size, nominal_size) == expected


def test_extreme_aspect_ratio_is_a_model_failure():
    with pytest.raises(ModelFailure, match="aspect ratio"):
        RECIPES["depth_anything"].compute_input_size((10, 4000), (518, 518))


@pytest.mark.parametrize("family", ["zoedepth", "depth_anything"])
def test_default_prediction_follows_the_authors_pipeline(tmp_path, family):
    directory, scaled = save_tiny_checkpoint(tmp_path / "tiny", family), IMAGE / 255
    if family == "zoedepth":
        batch = torch.tensor(scaled).permute(2, 0, 1)[None]
        batch = interpolate(batch, (64, 96), mode="bilinear", align_corners=True)
    else:
        resized = cv2.resize(scaled, (112, 70), interpolation=cv2.INTER_CUBIC)
        batch = torch.tensor(resized).permute(2, 0, 1)[None]
    with torch.no_grad():
        raw = AutoModelForDepthEstimation.from_pretrained(directory)(2 * batch.float() - 1)
    expected = interpolate(
        raw.predicted_depth[None], (100, 170), mode="bilinear", align_corners=True
    )
    np.testing.assert_allclose(
        predict_depth(open_model(directory), IMAGE), expected[0, 0], atol=1e-3
    )


@pytest.mark.parametrize("family", ["dpt", "dpt_hybrid"])
def test_dpt_accepts_non_square_input(tmp_path, family):
    directory = save_tiny_checkpoint(tmp_path / "tiny", family)
    _, patched = open_depth_checkpoint(directory, WeightsOptions(), "authors")
    stock = AutoModelForDepthEstimation.from_pretrained(directory)
    square, wide = torch.randn(2, 3, 64, 64), torch.zeros(2, 3, 64, 256)
    wide[1, :, 48:, 16:32] = 3
    with torch.no_grad():
        assert torch.equal(patched(square).predicted_depth, stock(square).predicted_depth)
        # 4 x 16 tokens would also fill an 8 x 8 grid, which would move the response elsewhere.
        difference = patched(wide).predicted_depth.diff(dim=0)[0].abs()
    assert difference.shape == (64, 256)
    assert difference[32:, :64].mean() > 2 * difference[:, 128:].mean()


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("family", ["dpt", "dpt_hybrid", "depth_anything", "zoedepth"])
def test_authors_preprocessing_on_cuda_matches_the_cpu(tmp_path, family):
    model = open_model(save_tiny_checkpoint(tmp_path / "tiny", family))
    model = model.with_options({"preprocessing": "authors"})
    actual, expected = (predict_depth(model, IMAGE, device) for device in ("cuda", "cpu"))
    np.testing.assert_allclose(actual, expected, rtol=5e-3, atol=5e-3)


def test_default_is_recorded_and_shares_its_cache_key(tmp_path):
    directory = save_tiny_checkpoint(tmp_path / "tiny", "depth_anything")
    default, authors, legacy, transformers = (
        resolve_model(directory, {"model.preprocessing": name})
        for name in (None, "authors", "own", "transformers")
    )
    assert default.adapter.options.preprocessing == "authors"
    assert default.key == authors.key != legacy.key == transformers.key


def test_authors_preprocessing_is_rejected_for_an_unknown_architecture(tmp_path):
    with pytest.raises(InputError, match="not defined for the architecture"):
        resolve_model(
            save_tiny_checkpoint(tmp_path / "m", "glpn"), {"model.preprocessing": "authors"}
        )


@pytest.mark.parametrize("preprocessing", ["authors", "transformers"])
def test_training_and_audit_predictions_match(tmp_path, preprocessing):
    model = open_model(save_tiny_checkpoint(tmp_path / "tiny", "zoedepth"))
    model = model.with_options({"preprocessing": preprocessing})
    student = TrainableModel(
        model, Backend("torch", "cpu", "fp32"), TuneOptions(method="full"), 0, None
    )
    example = TrainingExample(IMAGE, IMAGE, None, np.zeros(IMAGE.shape[:2], bool))
    (((_, actual, _),),) = student.predict_examples([example], with_teacher=False)
    np.testing.assert_allclose(actual.detach(), predict_depth(model, IMAGE), atol=1e-3)
    student.export_checkpoint(tmp_path / "tuned")
    assert open_model(tmp_path / "tuned").get_preprocessing() == preprocessing


def test_explain_tries_the_other_preprocessing(tmp_path):
    data = write_depth_set(tmp_path / "data", count=3)
    models = {"tiny": save_tiny_checkpoint(tmp_path / "tiny", "zoedepth")}
    models["function"] = veridical.depth_model(lambda image: 1.0 + image[..., 1], output="metres")
    # Random weights need a ground truth that they correlate with.
    for path in (data / "rgb").iterdir():
        depth = predict_depth(open_model(models["tiny"]), cv2.imread(path)[..., ::-1])
        cv2.imwrite(data / "depth" / path.name, (1200 * depth).astype(np.uint16))
    default, other = (
        veridical.audit(models, data, probes=["accuracy"], precision="fp32", options=options)
        for options in ({}, {"model.preprocessing": "transformers"})
    )
    expected = other.rows("accuracy").query("model == 'tiny' and headline").abs_rel.mean()
    table = veridical.explain(default, models=models, published=expected).table
    rows = table[table.choice == "preprocessing=transformers"]
    assert (rows.model.tolist(), rows.changes.tolist()) == (["tiny"], [1])
    assert rows.value.item() == pytest.approx(expected, rel=1e-4)
    assert table.choice.str.startswith("preprocessing=transformers, alignment=").any()

    # A run from before the option's default changed names no preprocessing.
    record = json.loads((other.path / "run.json").read_text())
    del record["models"][0]["options"]["preprocessing"]
    (other.path / "run.json").write_text(json.dumps(record))
    assert "preprocessing=authors" in set(veridical.explain(other.path, models=models).table.choice)


def test_flip_averages_with_the_flipped_image_and_camera(tmp_path):
    principal_points = []

    @veridical.depth_model(output="metres")
    def biased_to_the_right(image, camera):
        principal_points.append(camera.cx)
        return image[..., 0] + np.linspace(1, 3, image.shape[1])

    plain, flipped = (resolve_model(biased_to_the_right, {"model.flip": v}) for v in (False, True))
    with open_predictor(flipped, tmp_path, 0, print) as predictor:
        request = DepthRequest.from_image(IMAGE, Camera(100, 100, 60, 50))
        (prediction,) = predictor.run([request])
        assert principal_points == [60, 109]
        assert (predictor.recompute_request(request).values == prediction.values).all()
    np.testing.assert_allclose(prediction.values, IMAGE[..., 0] + 2.0, rtol=1e-6)
    assert (plain.key == flipped.key, plain.fingerprint == flipped.fingerprint) == (True, False)


def test_flip_is_rejected_for_a_language_model():
    model = veridical.vision_language_model(lambda image, prompt: "1 m")
    with pytest.raises(InputError, match=r"model\.flip needs a depth model"):
        resolve_model(model, {"model.flip": True})
