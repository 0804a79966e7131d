"""Exported files, saved predictions, other environments, and the research models."""

import json
import subprocess
import sys
import types
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from fakes import (
    bent,
    blurry,
    get_finding,
    make_scene_image,
    read_metres,
    save_tiny_checkpoint,
    write_depth_set,
)
from PIL import Image

import veridical
from veridical import Camera, InputError
from veridical.core import plugins
from veridical.core.model_types import DepthRequest
from veridical.engine.batcher import Batcher
from veridical.models.adapters import research
from veridical.models.registry import open_model
from veridical.models.runtime.openvino_import import import_openvino

pytestmark = pytest.mark.usefixtures("skip_report")

CAMERA = "camera = { fx = 100, fy = 100, cx = 63.5, cy = 47.5 }"
DPT_OPTIONS = {
    "model.output": "disparity",
    "model.normalise": "half",
    "model.upsampling": "bicubic",
}


def run_request(model, request, **options):
    model = open_model(model).with_options(options)
    model.get_info()
    with closing(Batcher(model.load(model.list_backends("cpu", "fp32")[0]))) as batcher:
        (result,) = batcher.run_requests([request])
    if isinstance(result, Exception):
        raise result
    return result


def write_onnx(path, shape, kind="FLOAT", axis=1, external=False, weight=1.0):
    """Write a graph that returns its input's first channel, times a weight."""
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    make, types_ = onnx.helper, onnx.TensorProto
    nodes = [
        make.make_node("Cast", ["image"], ["floats"], to=types_.FLOAT),
        make.make_node("Gather", ["floats", "zero"], ["first"], axis=axis),
        make.make_node("Mul", ["first", "weight"], ["depth"]),
    ]
    graph = make.make_graph(
        nodes,
        "first channel",
        [make.make_tensor_value_info("image", getattr(types_, kind), shape)],
        [make.make_tensor_value_info("depth", types_.FLOAT, None)],
        [
            onnx.numpy_helper.from_array(np.array(0), "zero"),
            onnx.numpy_helper.from_array(np.array(weight, "f4"), "weight"),
        ],
    )
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", 17)], ir_version=9)
    Path("weights.raw").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=external, location="weights.raw", size_threshold=0)
    return path


@pytest.mark.parametrize(
    ("graph", "options", "expected"),
    [
        ({"shape": [1, 3, 20, 30]}, {"normalise": "half"}, -0.6),
        ({"shape": [4, 3, 20, 30]}, {"normalise": "imagenet"}, (0.2 - 0.485) / 0.229),
        (
            {"shape": ["n", 3, "h", "w"]},
            {"mean": "0.1,0,0", "std": "[2, 1, 1]", "size": "30x20"},
            0.05,
        ),
        (
            {"shape": [1, 20, 30, 3], "axis": 3, "kind": "UINT8"},
            {"normalise": "bytes", "channels": "bgr"},
            7,
        ),
    ],
)
def test_onnx_input_follows_the_shape_and_options(graph, options, expected):
    request = DepthRequest.from_image(np.full((48, 64, 3), (51, 0, 7), np.uint8))
    values = run_request(write_onnx("m.onnx", **graph), request, output="depth", **options).values
    assert values == pytest.approx(np.full((20, 30), expected), abs=1e-6)


def test_onnx_runs_in_a_child_process_unless_the_host_disabled_telemetry(monkeypatch):
    model = open_model(write_onnx("m.onnx", [1, 3, 20, 30]))
    model = model.with_options({"output": "depth", "normalise": "half"})
    request, results = DepthRequest.from_image(make_scene_image(0, (48, 64))), []
    for is_in_process in (True, False):
        with closing(Batcher.from_model(model, model.list_backends("cpu", "auto")[0])) as batcher:
            assert (batcher.runner.process_id is None) == is_in_process
            (output,) = batcher.run_requests([request])
            results.append((output.values.tolist(), batcher.runner.preprocessing["layout"]))
        monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    assert results[0] == results[1]


def test_openvino_output_matches_onnx():
    if not plugins.get_package_version("openvino"):
        pytest.skip("OpenVINO is for x86-64")
    openvino = import_openvino()
    openvino.save_model(openvino.Core().read_model(write_onnx("m.onnx", [1, 3, 20, 30])), "m.xml")
    first, second = (
        run_request(
            file, DepthRequest.from_image(make_scene_image(0)), output="depth", normalise="half"
        )
        for file in ("m.onnx", "m.xml")
    )
    np.testing.assert_allclose(first.values, second.values, atol=1e-6)


def test_onnx_revision_covers_external_data():
    def get_revision(weight):
        file = write_onnx("m.onnx", [1, 3, 8, 8], external=True, weight=weight)
        return (
            open_model(file)
            .with_options({"output": "depth", "normalise": "none"})
            .get_info()
            .revision
        )

    assert get_revision(1) == get_revision(1) != get_revision(2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"normalise": "half"}, "does not say what it predicts"),
        ({"output": "depth"}, "does not say how its input is scaled"),
        ({"output": "depth", "normalise": "half", "size": 64}, "takes only 30x20"),
    ],
)
def test_onnx_without_required_options_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        run_request(
            write_onnx("m.onnx", [1, 3, 20, 30]),
            DepthRequest.from_image(make_scene_image(0)),
            **options,
        )


@pytest.mark.filterwarnings("ignore")
def test_exported_checkpoint_has_equal_findings(tmp_path, few_photos):
    pytest.importorskip("onnxruntime")
    from transformers import AutoModelForDepthEstimation

    settings = save_tiny_checkpoint(tmp_path / "tiny") / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"resample": 2}))
    network = AutoModelForDepthEstimation.from_pretrained(settings.parent)
    torch.onnx.export(network, (torch.zeros(1, 3, 64, 64),), "exported.onnx", dynamo=False)
    models = ["tiny", "exported.onnx"]
    run = veridical.audit(models, few_photos, limit=1, options=DPT_OPTIONS, precision="fp32")
    # Where torchvision is installed, it rounds a resized pixel a little differently from Pillow.
    assert (
        run.findings.query("versus == 'exported' and name != 'collapse_ratio'").value.abs().max()
        < 1e-3
    )


def test_saved_stimulus_predictions_have_equal_findings(tmp_path, command):
    root = write_depth_set(tmp_path / "set", 2)
    direct = veridical.audit(bent, root, seed=4, options={"collapse.alpha": 0.5}, out="direct")
    assert "Wrote 8 images" in command("stimuli", "direct", "--out", "stimuli")[1]
    assert command("stimuli", "direct", "--out", "stimuli")[0] == 2
    Path("made").mkdir()
    for file in Path("stimuli").glob("*.png"):
        np.save(f"made/{file.stem}.npy", bent(np.asarray(Image.open(file))))
    options = {"collapse.alpha": 0.5, "model.output": "disparity"}
    saved = veridical.audit("saved:made", root, seed=4, options=options)
    assert saved.findings.value.tolist() == pytest.approx(direct.findings.value.tolist())
    assert saved.record.models[0].passes.made == 0


def test_saved_predictions_match_by_name_and_a_missing_file_is_a_failure(tmp_path):
    root = write_depth_set(tmp_path / "set", 3)
    (root / "depth").rename("made")
    (root / "depth").symlink_to(write_depth_set(tmp_path / "copy", 3) / "depth")
    Path("made/02.png").unlink()

    def audit(**options):
        options = {f"model.{name}": value for name, value in options.items()}
        return veridical.audit("saved:made", root, probes="accuracy", options=options)

    with pytest.raises(InputError, match=r"model\.unit"):
        audit(output="metres")
    run = audit(output="metres", unit=0.0011)
    assert (get_finding(run, "abs_rel").value, get_finding(run, "abs_rel").failed) == pytest.approx(
        (0.1, 1)
    )
    whole_suite = veridical.audit("saved:made", root, options={"model.output": "depth"})
    assert {item.probe for item in whole_suite.record.skipped} == {"collapse"}
    np.save("made/02.npy", np.full((9, 9), 70_000.0) + np.eye(9))  # More than 16 bits could hold.
    assert audit(output="metres", unit=0.001).rows("accuracy").query("headline").rmse.max() > 60
    Image.new("L", (128, 96)).save("made/00.png")
    with pytest.raises(InputError, match="is a preview"):
        audit(output="depth")


@pytest.fixture(scope="module")
def other_environment(tmp_path_factory):
    """A virtual environment with NumPy and a private library, but without Veridical."""
    root = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root], check=True)
    (site,) = root.glob("lib/*/site-packages")
    for directory in Path(np.__file__).parents[1].glob("numpy*"):
        (site / directory.name).symlink_to(directory)
    (site / "only_here.py").write_text("GAIN = 1.2")
    return root


EXTERNAL_SOURCE = """
import os, only_here, veridical

@veridical.depth_model(output="metres")
def mine(image, camera=None):
    print("output that is not a response")
    if os.path.exists("crash"):
        os.remove("crash")
        os._exit(9)
    return (image[..., 0] * 256.0 + image[..., 1]) / 1000 * (1 if camera else only_here.GAIN)
"""


def test_external_function_runs_and_a_crash_fails_one_input(
    tmp_path, other_environment, monkeypatch
):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    root = write_depth_set(tmp_path / "set", 3, extra_manifest=CAMERA)
    Path("model.py").write_text(EXTERNAL_SOURCE)
    Path("crash").touch()
    with pytest.raises(InputError, match="only_here"):
        veridical.audit("model.py:mine", root)
    options = {"model.mine.python": str(other_environment)}
    run = veridical.audit(
        ["model.py:mine", "fakes:exact"], root, probes="accuracy", options=options
    )
    assert get_finding(run, "abs_rel", "mine").value == pytest.approx(0.2)
    assert get_finding(run, "abs_rel", "mine", alignment="none", intrinsics="true").value < 1e-6
    assert (
        "1 of 3 inputs: it ended its process with status 9"
        in get_finding(run, "failure_rate", "mine").sentence
    )


def test_external_adapter_matches_the_in_process_adapter(tmp_path, few_photos, other_environment):
    directory = save_tiny_checkpoint(tmp_path / "tiny")
    options = {"model.there.python": sys.executable}
    run = veridical.audit(
        {"here": directory, "there": directory},
        few_photos,
        options=options,
        limit=1,
        precision="fp32",
        device="cpu",
    )
    assert run.findings.query("versus == 'there'").value.abs().max() < 1e-4
    with pytest.raises(InputError, match="No module named"):
        veridical.audit(directory, few_photos, options={"model.python": str(other_environment)})
    with pytest.raises(InputError, match="is not a Python"):
        veridical.audit(directory, few_photos, options={"model.python": "nowhere"})
    with pytest.raises(InputError, match=r"name it as file\.py:name"):
        veridical.audit(blurry, few_photos, options={"model.python": sys.executable})


def save_tiny_marigold(directory):
    diffusers = pytest.importorskip("diffusers")
    import transformers

    torch.manual_seed(0)
    small = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}
    text = transformers.CLIPTextConfig(
        hidden_size=8, intermediate_size=8, num_attention_heads=1, num_hidden_layers=1, vocab_size=2
    )
    pipeline = diffusers.MarigoldDepthPipeline(
        unet=diffusers.UNet2DConditionModel(
            in_channels=8,
            cross_attention_dim=8,
            down_block_types=("DownBlock2D",) * 2,
            up_block_types=("UpBlock2D",) * 2,
            **small,
        ),
        vae=diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
            **small,
        ),
        scheduler=diffusers.DDIMScheduler(steps_offset=1),
        text_encoder=transformers.CLIPTextModel(text),
        tokenizer=transformers.CLIPTokenizer(
            {"<|startoftext|>": 0, "<|endoftext|>": 1}, [], model_max_length=8
        ),
        prediction_type="depth",
        default_denoising_steps=5,
        default_processing_resolution=32,
    )
    pipeline.save_pretrained(directory)
    return diffusers.MarigoldDepthPipeline.from_pretrained(directory)


def test_marigold_matches_its_pipeline_for_the_same_seed(tmp_path, few_photos):
    pipeline, image = save_tiny_marigold(tmp_path / "tiny"), make_scene_image(0, (48, 64))
    expected = pipeline(
        Image.fromarray(image), ensemble_size=2, generator=torch.Generator().manual_seed(3)
    )
    same, other = (
        run_request("tiny", DepthRequest.from_image(image, seed=seed), ensemble=2).values
        for seed in (3, 4)
    )
    np.testing.assert_allclose(same, expected.prediction.squeeze(), atol=1e-5)
    assert np.abs(same - other).max() > 0.01
    with pytest.raises(InputError, match=r"returns noise for model\.steps=1"):
        run_request("tiny", DepthRequest.from_image(image), steps=1)

    options = {"model.steps": 6, "model.there.python": sys.executable}
    run = veridical.audit(
        {"here": "tiny", "there": "tiny"},
        few_photos,
        options=options,
        limit=1,
        precision="fp32",
        device="cpu",
    )
    assert (run.record.models[0].output, run.record.models[0].options["steps"]) == ("depth", 6)
    assert run.findings.query("versus == 'there'").value.abs().max() < 1e-4


@pytest.fixture
def install_stub(monkeypatch):
    """Install a stub of an authors' library, with the signatures of its source."""
    monkeypatch.setattr(research, "get_package_version", lambda _: "1")
    Path("weights").mkdir()

    def install(module, name, **methods):
        model = type(name, (torch.nn.Module,), methods)
        model.from_pretrained = lambda path: model()
        parts = module.split(".")
        for depth in range(len(parts)):
            package = ".".join(parts[: depth + 1])
            monkeypatch.setitem(sys.modules, package, types.SimpleNamespace(**{name: model}))

    return install


def test_moge_receives_the_field_of_view_in_degrees_with_its_mask_off(install_stub):
    calls = []

    def infer(self, image, **keywords):
        calls.append((image.shape, float(image.max()), keywords["fov_x"], keywords["apply_mask"]))
        return {"depth": image[0], "intrinsics": torch.eye(3) * 0.75}

    install_stub("moge.model.v2", "MoGeModel", infer=infer)
    white = np.full((48, 64, 3), 255, np.uint8)
    assert (
        run_request("moge-2", DepthRequest.from_image(white), weights="weights").focal_pixels == 48
    )
    run_request(
        "moge-2", DepthRequest.from_image(white, Camera.from_focal(32, (48, 64))), weights="weights"
    )
    assert calls == [((3, 48, 64), 1, None, False), ((3, 48, 64), 1, 90, False)]


@pytest.mark.parametrize("resolution", [128, 64])
def test_depth_anything_3_metres_are_independent_of_resolution(install_stub, tmp_path, resolution):
    def inference(self, images, process_res):
        step = 128 // process_res
        canonical = read_metres(images[0])[::step, ::step] * 300 / (100 / step)
        return types.SimpleNamespace(depth=canonical[None])

    install_stub("depth_anything_3.api", "DepthAnything3", inference=inference)
    options = {"model.weights": "weights", "model.resolution": resolution}
    root = write_depth_set(tmp_path / "set", 1, extra_manifest=CAMERA)
    rows = veridical.audit(
        "depth-anything-3-metric", root, probes="accuracy", options=options
    ).rows("accuracy")
    assert rows.query("alignment == 'median'").scale.item() == pytest.approx(1, abs=0.02)
    with pytest.raises(InputError, match="needs the camera"):
        veridical.audit("depth-anything-3-metric", root / "rgb", options=options)


def test_depthfm_is_seeded_and_receives_multiples_of_64(install_stub):
    def predict_depth(self, batch, num_steps, ensemble_size):
        assert (batch.min(), num_steps, ensemble_size) == (-1, 2, 4)
        return torch.rand_like(batch[:, :1])

    install_stub(
        "depthfm",
        "DepthFM",
        __init__=lambda self, _: torch.nn.Module.__init__(self),
        predict_depth=predict_depth,
    )
    Path("a.ckpt").touch()
    options, black = (
        {"weights": "a.ckpt", "allow_remote_code": True},
        np.zeros((100, 200, 3), np.uint8),
    )
    first, repeated, other = (
        run_request("depthfm", DepthRequest.from_image(black, seed=n), **options).values
        for n in (1, 1, 2)
    )
    assert (first.shape, (first == repeated).all(), (first == other).all()) == (
        (128, 192),
        True,
        False,
    )


def test_midas_hubconf_requires_allow_remote_code(install_stub):
    Path("weights/hubconf.py").write_text(
        "import torch, types\n"
        "def MiDaS(): return torch.nn.Flatten(0, 1)\n"
        "def transforms():\n"
        "    shrink = lambda image: torch.tensor(image[::2, ::2, :1]).permute(2, 0, 1)[None]\n"
        "    return types.SimpleNamespace(default_transform=shrink)\n"
    )
    request = DepthRequest.from_image(make_scene_image(0, (48, 64)))
    with pytest.raises(InputError, match="allow_remote_code"):
        run_request("midas-v2.1", request, code="weights")
    assert run_request(
        "midas-v2.1", request, code="weights", allow_remote_code=True
    ).values.shape == (
        48,
        64,
    )


def test_missing_library_error_names_the_install_command(monkeypatch):
    monkeypatch.setattr(research, "get_package_version", lambda _: None)
    with pytest.raises(InputError, match="moge-2 needs moge: pip install git"):
        open_model("moge-2").get_info()
    with pytest.raises(InputError, match=r"marigold needs diffusers: pip install .*diffusers>="):
        open_model("marigold").get_info()


@pytest.mark.parametrize("family", ["zoedepth", "depth_pro"])
def test_torchvision_models_match_the_pipeline(tmp_path, family):
    pytest.importorskip("torchvision")
    from transformers import pipeline

    directory, image = (
        save_tiny_checkpoint(tmp_path / "tiny", family),
        make_scene_image(0, (100, 170)),
    )
    expected = pipeline("depth-estimation", str(directory), device="cpu")(Image.fromarray(image))
    output = run_request(directory, DepthRequest.from_image(image), preprocessing="transformers")
    assert output.values.std() > 0
    np.testing.assert_allclose(output.values, expected["predicted_depth"], rtol=1e-3, atol=1e-5)
    if family == "depth_pro":
        run = veridical.audit(
            directory,
            write_depth_set(tmp_path / "set", 1, extra_manifest=CAMERA),
            probes="accuracy",
            precision="fp32",
        )
        estimated, true = run.rows("accuracy").query("alignment == 'median'").scale
        image = np.asarray(Image.open(tmp_path / "set/rgb/00.png"))
        assert estimated / true == pytest.approx(
            100 / run_request(directory, DepthRequest.from_image(image)).focal_pixels, rel=1e-3
        )
        assert run.record.models[0].passes.made == 1
