"""What is known of a model before it loads: its output kind, its precision and its identity."""

import functools
import sys
from pathlib import Path

import numpy as np
import pytest
from fakes import blurry, exact, save_tiny_checkpoint

import veridical
from veridical import InputError
from veridical.core.options import group_options
from veridical.engine.model_resolution import resolve_models
from veridical.models import hub
from veridical.models.adapters.research import ResearchModel
from veridical.models.registry import open_model


def resolve_infos(models, options=None):
    resolved = resolve_models(models, group_options(options or {}), precision="auto", device="cpu")
    return [model.info for model in resolved]


def list_outputs(models, options):
    return [info.output for info in resolve_infos(models, options)]


def test_shared_output_only_fills_in_missing_declarations(tmp_path):
    models = [blurry, save_tiny_checkpoint(tmp_path / "tiny"), lambda image: image[..., 0]]
    assert list_outputs(models, {"model.output": "meters"}) == ["disparity", "disparity", "metres"]


def test_shared_output_keeps_a_declaration_in_another_environment():
    Path("mine.py").write_text(
        "import veridical\npredict = veridical.depth_model(lambda image: 0, output='disparity')"
    )
    options = {"model.output": "metres", "model.predict.python": sys.executable}
    assert list_outputs(["mine.py:predict", lambda image: 0], options) == ["disparity", "metres"]


def test_shared_output_that_applies_to_no_model_is_an_error():
    assert list_outputs([blurry], {"model.output": "disparity"}) == ["disparity"]
    with pytest.raises(InputError, match="blurry declares disparity"):
        list_outputs([blurry], {"model.output": "metres"})


def test_labelled_output_may_weaken_but_not_contradict_a_declaration():
    assert list_outputs({"a": exact}, {"model.a.output": "scaled-depth"}) == ["scaled-depth"]
    with pytest.raises(InputError, match="contradicts a, which declares metres"):
        list_outputs({"a": exact}, {"model.a.output": "disparity"})


def test_labelled_output_replaces_one_inferred_from_the_architecture(tmp_path):
    directory = save_tiny_checkpoint(tmp_path / "tuned")
    assert list_outputs([directory], {"model.tuned.output": "metres"}) == ["metres"]


@pytest.mark.parametrize("python", [None, sys.executable], ids=["in process", "external"])
def test_identity_of_a_source_file_covers_the_weights_that_it_names(python):
    Path("code/weights").mkdir(parents=True)
    Path("code/mine.py").write_text(
        "import pathlib, numpy, veridical\n"
        "@veridical.depth_model(output='metres', revision='1')\n"
        "def predict(image):\n"
        "    open('calls.log', 'a').write('.')\n"
        "    return numpy.load(pathlib.Path(__file__).parent / 'weights' / 'best.npy')\n"
    )

    def get_identity(weight, log):
        np.save("code/weights/best.npy", weight)
        Path("calls.log").write_text(log)
        return resolve_infos(["code/mine.py:predict"], {"model.python": python})[0].identity

    assert get_identity(1, "") == get_identity(1, "...") != get_identity(2, "")


def make_closure(path):
    return lambda image: np.load(path)


def make_cached_loader(path):
    load_weights = functools.cache(lambda: np.load(path))
    return lambda image: load_weights()


class CallableModel:
    def __init__(self, path):
        self.path = path

    def __call__(self, image):
        return np.load(self.path)


@pytest.mark.parametrize(
    "make_function",
    [
        make_closure,
        make_cached_loader,
        CallableModel,
        lambda path: CallableModel(path).__call__,
        lambda path: make_closure(str(path.parent)),
        lambda path: functools.partial(lambda image, path: 0, path=path),
    ],
    ids=["closure", "cached loader", "instance", "method", "directory", "partial"],
)
def test_identity_of_a_function_covers_the_weights_that_it_names(tmp_path, make_function):
    (path := tmp_path / "checkpoint" / "weights.npy").parent.mkdir()
    path.with_name("config.json").write_text("{}")
    model = veridical.depth_model(make_function(path), output="metres", revision="1")
    np.save(path, 1)
    identity = model.get_info().identity
    np.save(path, 2)
    assert model.get_info().identity != identity


@pytest.mark.parametrize(
    ("family", "option", "name"), [("moge", "weights", "other.bin"), ("midas", "code", "net.py")]
)
def test_identity_of_a_research_model_covers_its_directories(tmp_path, family, option, name):
    (file := tmp_path / "mine" / name).parent.mkdir()
    options = {option: str(file.parent), "revision": "1", "allow_remote_code": True, "python": "x"}
    model = ResearchModel(name="mine", family=family, output="depth").with_options(options)
    file.write_text("first")
    info = model.get_info()
    file.write_text("second")
    assert model.get_info() != info


def test_depth_anything_3_large_is_the_retrained_checkpoint():
    assert open_model("depth-anything-3-large").source == "depth-anything/DA3-LARGE-1.1"
    superseded = open_model("depth-anything/DA3-LARGE")
    assert (superseded.source, superseded.family) == (
        "depth-anything/DA3-LARGE",
        "depth-anything-3",
    )


def test_offline_snapshot_needs_no_model_card(monkeypatch):
    import huggingface_hub
    from huggingface_hub.errors import LocalEntryNotFoundError

    def download_from_cache(hub_id, allow_patterns, **_):
        if set(allow_patterns) - {"config.json"}:
            raise LocalEntryNotFoundError("the cached snapshot is incomplete")
        return "snapshot"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_from_cache)
    assert hub.download_metadata("owner/name", None, ["config.json"]) == Path("snapshot")
    with pytest.raises(InputError, match="incomplete"):
        hub.download_metadata("owner/name", None, ["config.json", "preprocessor_config.json"])


def save_onnx_model(path, dtype):
    onnx = pytest.importorskip("onnx")
    helper, element_type = onnx.helper, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    weight = np.random.default_rng(0).normal(size=(1, 3, 5, 5)).astype(dtype)
    graph = helper.make_graph(
        [helper.make_node("Conv", ["image", "weight"], ["depth"])],
        "convolution",
        [helper.make_tensor_value_info("image", element_type, [1, 3, 16, 16])],
        [helper.make_tensor_value_info("depth", element_type, [1, 1, 12, 12])],
        [onnx.numpy_helper.from_array(weight, "weight")],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path


def get_precision(path, requested="auto"):
    return open_model(path).list_backends("cpu", requested)[0].precision


def test_onnx_precision_is_read_from_the_file():
    quantization = pytest.importorskip("onnxruntime.quantization")
    quantization.quantize_dynamic(save_onnx_model("fp32.onnx", "float32"), "int8.onnx")
    save_onnx_model("fp16.onnx", "float16")
    for name in ("fp32", "fp16", "int8"):
        assert get_precision(f"{name}.onnx") == get_precision(f"{name}.onnx", "fp32") == name
    with pytest.raises(InputError, match="precision that it was exported in"):
        get_precision("int8.onnx", "fp16")


def test_openvino_precision_is_read_from_the_file():
    pytest.importorskip("onnx")
    from veridical.core.plugins import get_package_version
    from veridical.models.runtime.openvino_import import import_openvino

    if not get_package_version("openvino"):
        pytest.skip("OpenVINO is for x86-64")
    openvino = import_openvino()
    from openvino import opset13 as operators

    image = operators.parameter([1, 3, 16, 16], np.float32)
    for name, dtype in [("fp32", np.float32), ("fp16", np.float32), ("int8", np.int8)]:
        weight = operators.constant(np.arange(256, dtype=np.float32).reshape(16, 16).astype(dtype))
        product = operators.matmul(image, operators.convert(weight, np.float32), False, False)
        model = openvino.Model([product], [image])
        openvino.save_model(model, f"{name}.xml", compress_to_fp16=name == "fp16")
    precisions = [get_precision(f"{name}.xml") for name in ("fp32", "fp16", "int8")]
    assert precisions == ["fp32", "fp16+fp32", "int8+fp32"]
    assert get_precision("int8.xml", "bf16") == "int8+bf16"
    model = open_model("int8.xml").with_options({"output": "depth", "normalise": "none"})
    model.load(model.list_backends("cpu", "auto")[0]).close()
