import json
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from fakes import Spy, blurry, get_finding, make_scene_image, save_tiny_checkpoint
from PIL import Image

import veridical
from veridical import InputError
from veridical.core.model_types import DepthRequest
from veridical.engine.backend_selection import select_backend
from veridical.engine.batcher import Batcher
from veridical.metrics.stability import compute_deviation, compute_rms
from veridical.models.adapters.hf_depth import CheckpointModel
from veridical.models.registry import open_model
from veridical.models.runtime import devices

pytestmark = pytest.mark.usefixtures("skip_report")

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def predict_maps(model, images, precision="fp32", device="cpu"):
    with closing(Batcher(model.load(model.list_backends(device, precision)[0]))) as batcher:
        return [
            output.values
            for output in batcher.run_requests([DepthRequest.from_image(image) for image in images])
        ]


@pytest.fixture
def with_bf16(monkeypatch):
    """Enable the bf16 backends on any CPU, emulated if necessary."""
    monkeypatch.setattr(devices, "_cpu_has_bf16", lambda: True)


class Pooling(torch.nn.Module):
    def __init__(self, offset=0.0, gain=1.0):
        super().__init__()
        self.offset, self.gain = offset, torch.nn.Parameter(torch.tensor(gain))

    def forward(self, batch):
        return torch.nn.functional.avg_pool2d(batch[:, :1], 8) * self.gain + self.offset


@pytest.mark.parametrize("family", ["dpt", "dpt_hybrid", "depth_anything", "glpn"])
def test_checkpoint_matches_the_transformers_pipeline(tmp_path, family):
    from transformers import pipeline

    directory, image = (
        save_tiny_checkpoint(tmp_path / "tiny", family),
        make_scene_image(0, (100, 170)),
    )
    expected = pipeline("depth-estimation", str(directory), device="cpu")(Image.fromarray(image))
    (actual,) = predict_maps(
        open_model(directory).with_options({"preprocessing": "transformers"}), [image]
    )
    assert actual.std() > 0.01
    np.testing.assert_allclose(actual, expected["predicted_depth"], atol=1e-4)


def test_checkpoint_declares_output_and_licence(tmp_path):
    directory = save_tiny_checkpoint(
        tmp_path / "m", "depth_anything", depth_estimation_type="metric"
    )
    (directory / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n# Tiny")
    info = open_model(directory).get_info()
    assert (info.output, info.licence) == ("metres", "cc-by-nc-4.0")
    assert open_model(directory).with_options({"output": "depth"}).get_info().output == "depth"


def test_paper_preprocessing_pads_with_black_and_uses_imagenet_statistics(tmp_path):
    model = open_model(save_tiny_checkpoint(tmp_path / "m")).with_options(
        {"preprocessing": "paper"}
    )
    white = np.full((480, 640, 3), 255, np.uint8)
    with closing(model.load(model.list_backends("cpu", "fp32")[0])) as runner:
        red = runner.preprocess(DepthRequest.from_image(white))[0, :, 0]
    black, white_value = -0.485 / 0.229, (1 - 0.485) / 0.229
    assert red.tolist() == pytest.approx([black] * 8 + [white_value] * 48 + [black] * 8)
    assert predict_maps(model, [white])[0].shape == (48, 64)


def test_fully_cached_run_loads_no_weights(tmp_path, few_photos, monkeypatch, with_bf16):
    directory = save_tiny_checkpoint(tmp_path / "tiny")
    # bf16 in torch: OpenVINO conversion is slow, and has its own test.
    monkeypatch.setattr(devices, "get_package_version", lambda package: None)
    first = veridical.audit(directory, few_photos, limit=1, out="first")
    monkeypatch.setattr(CheckpointModel, "load", lambda *_: pytest.fail("loaded"))
    second = veridical.audit(directory, few_photos, limit=1, out="second")
    assert first.finding_list == second.finding_list
    assert second.record.models[0].facts.parameters == first.record.models[0].facts.parameters > 0


def test_changed_weights_or_preprocessing_miss_the_cache(tmp_path, few_photos, monkeypatch):
    monkeypatch.setattr(devices, "get_package_version", lambda package: None)  # Skip OpenVINO.

    def count_passes(**keywords):
        run = veridical.audit(
            tmp_path / "tiny", few_photos, limit=1, **{"precision": "fp32"} | keywords
        )
        return run.record.models[0].passes.made

    config_file = save_tiny_checkpoint(tmp_path / "tiny") / "preprocessor_config.json"
    assert (count_passes(out="a"), count_passes(out="b")) == (3, 0)
    assert (
        count_passes(options={"model.preprocessing": "paper"})
        == count_passes(precision="bf16")
        == 3
    )
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | {"resample": 0}))
    assert count_passes() == 3
    save_tiny_checkpoint(tmp_path / "tiny", seed=1)
    assert count_passes() == 3


def test_checkpoint_with_missing_or_pickled_weights_is_rejected(tmp_path, few_photos):
    from safetensors.torch import load_file, save_file

    file = save_tiny_checkpoint(tmp_path / "tiny") / "model.safetensors"
    save_file({k: v.clone() for k, v in load_file(file).items() if "head" not in k}, file)
    with pytest.raises(InputError, match="the checkpoint is missing head"):
        veridical.audit(file.parent, few_photos)
    file.rename(file.with_name("pytorch_model.bin"))
    with pytest.raises(InputError, match="allow_pickle"):
        veridical.audit(file.parent, few_photos)


def test_openvino_matches_torch_and_imports_no_telemetry(tmp_path, with_bf16):
    if not devices.get_package_version("openvino"):
        pytest.skip("OpenVINO is for x86-64")
    model = open_model(save_tiny_checkpoint(tmp_path / "tiny"))
    assert model.list_backends("cpu", "bf16")[0].library == "openvino"
    (bf16,), (fp32,) = (
        predict_maps(model, [make_scene_image(0)], precision) for precision in ("bf16", "fp32")
    )
    assert compute_rms(compute_deviation(bf16, fp32)) < 0.02
    assert not [name for name in sys.modules if name.startswith("openvino_telemetry")]


def test_variable_input_size_falls_back_to_torch(tmp_path, with_bf16):
    directory = save_tiny_checkpoint(tmp_path / "tiny", "depth_anything")
    run = veridical.audit(directory, limit=3, precision="bf16", device="cpu")
    backend = run.record.models[0].facts.choice.backend
    assert (backend.library, backend.precision) == ("torch", "bf16")
    assert run.rows("collapse").failure.isna().all()


@pytest.mark.parametrize(
    ("module", "precision", "problem"),
    [
        (Pooling(), "bf16", None),
        (Pooling(offset=20), "fp32", "differs from fp32"),  # bf16 has steps of 1/8 there.
        (Pooling(offset=1000), "fp32", "returned a constant"),
    ],
)
def test_half_precision_is_used_only_if_it_matches_fp32(with_bf16, module, precision, problem):
    model = veridical.depth_model(module, output="disparity")
    selection, batcher = select_backend(model, model.list_backends("cpu", "auto"), print)
    batcher.close()
    assert selection.backend.precision == precision
    assert (problem or "None") in str(selection.trials[0].problem)


def test_fp16_overflow_falls_back_to_fp32(few_photos, monkeypatch):
    from veridical.models.adapters import torch_module

    (fp32,) = devices.list_torch_backends("cpu", "fp32", allow_openvino=False)
    backends = [replace(fp32, precision="fp16"), fp32]
    monkeypatch.setattr(torch_module, "list_torch_backends", lambda *_, **__: backends)
    model = veridical.depth_model(Pooling(gain=1e6), output="depth")
    run = veridical.audit(model, few_photos, limit=1)
    assert run.record.models[0].facts.choice.trials[0].problem == "returned NaN or infinity"
    assert get_finding(run, "failure_rate").value == 0


def test_module_receives_configured_input_and_is_not_modified(few_photos, with_bf16):
    module, thread_count = Pooling().train(), torch.get_num_threads()
    model = veridical.depth_model(
        module, output="depth", size="100x50", multiple_of=16, normalise="half"
    )
    (actual,) = predict_maps(model, [np.full((480, 640, 3), 51, np.uint8)])
    assert actual.shape == (48 // 8, 96 // 8)
    assert actual == pytest.approx(-0.6)
    run = veridical.audit(module, few_photos, limit=1, options={"model.output": "depth"})
    assert run.record.models[0].facts.parameters == 1
    assert (module.training, module.gain.dtype) == (True, torch.float32)
    assert torch.get_num_threads() == thread_count


def test_module_identity_depends_on_weights():
    first, second = (veridical.depth_model(Pooling(gain=g), output="depth") for g in (1.0, 2.0))
    assert first.get_info().identity != second.get_info().identity


def test_function_may_mutate_its_input_and_reuse_its_output_buffer(few_photos):
    buffer = torch.zeros(1, 1, 120, 160)

    def mutate_input(image):
        buffer[0, 0] = torch.from_numpy(blurry(image))
        image[:] = 0
        return buffer

    rows = veridical.audit([Spy(mutate_input).model, blurry], few_photos).rows("collapse")
    assert rows.rmse_noise[:3].tolist() == rows.rmse_noise[3:].tolist()


def test_function_is_imported_from_a_file_with_siblings_or_from_a_module(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("my code").mkdir()
    Path("my code/sibling.py").write_text("from fakes import local")
    Path("my code/main.py").write_text("from sibling import local as predict")
    assert open_model("my code/main.py:predict").name == "predict"
    assert open_model("v1.2=fakes:blurry").name == "v1.2"
    with pytest.raises(InputError, match="has no predcit; did you mean predict"):
        open_model("my code/main.py:predcit")


@pytest.mark.cuda
@requires_cuda
def test_cuda_prediction_is_independent_of_its_batch(tmp_path, photos):
    directory = save_tiny_checkpoint(tmp_path / "tiny")
    images = [make_scene_image(seed) for seed in range(20)]
    batched = predict_maps(open_model(directory), images, "fp16", "cuda")
    (unbatched,) = predict_maps(open_model(directory), images[7:8], "fp16", "cuda")
    (fp32,) = predict_maps(open_model(directory), images[7:8])
    assert (unbatched == batched[7]).all()
    assert compute_rms(compute_deviation(unbatched, fp32)) < 0.005
    facts = veridical.audit(directory, photos).record.models[0].facts
    assert (facts.choice.backend.device, facts.batch_size) == ("cuda:0", 16)
    assert facts.cost.peak_gpu_memory_bytes > 0


@pytest.mark.weights
def test_dpt_large_findings_on_sample_data():
    run = veridical.audit("dpt-large")
    (model,) = run.record.models
    assert (model.licence, model.facts.parameters) == ("apache-2.0", 343_030_465)
    assert model.passes.made == 3 * 10 + 1 + 8
    assert get_finding(run, "delta1", images="rendered").value > 0.85
    assert get_finding(run, "delta1").value > 0.9
    assert all(trial.problem is None for trial in model.facts.choice.trials)
    assert get_finding(run, "collapse_ratio").verdict.outcome == "fails"
    assert get_finding(run, "collapse_ratio").published.value == 2.34
