import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch
from fakes import get_finding, save_tiny_checkpoint

import veridical
from veridical.core.model_options import NetworkOptions
from veridical.core.model_types import Backend
from veridical.models.runtime import devices, torch_runner
from veridical.models.runtime.quantization import quantize

pytestmark = pytest.mark.usefixtures("skip_report")

INPUTS = [torch.full((3, 4, 4), float(number)) for number in range(7)]
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


class LimitedMemory(torch.nn.Module):
    def __init__(self, max_batch_size):
        super().__init__()
        self.max_batch_size, self.batch_sizes = max_batch_size, []

    def forward(self, batch):
        self.batch_sizes.append(len(batch))
        if len(batch) > self.max_batch_size:
            raise torch.OutOfMemoryError
        return (batch.sum(dim=1),)


def open_runner(module, device="cpu"):
    backend = Backend("torch", device, "fp32")
    return closing(torch_runner.NetworkRunner(module, backend, NetworkOptions(), INPUTS[0]))


def get_first_values(rows):
    return [row[0][0, 0, 0].item() for row in rows]


def test_out_of_memory_halves_the_batch_size():
    with open_runner(module := LimitedMemory(3)) as runner:
        runner.batch_size = 8
        assert get_first_values(runner.forward(INPUTS)) == [0, 3, 6, 9, 12, 15, 18]
        assert (runner.batch_size, module.batch_sizes) == (2, [8, 4, 2, 2, 2, 2])
    with (
        open_runner(LimitedMemory(0)) as runner,
        pytest.raises(veridical.ModelFailure, match="memory"),
    ):
        runner.forward(INPUTS[:1])


def test_each_matching_gpu_gets_a_replica(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda gpu: "ABA"[gpu.index])
    assert [gpu.index for gpu in devices.list_matching_gpus()] == [0, 2]
    for requested, device in [("auto", "cuda"), ("cuda", "cuda"), ("cuda:0", "cuda:0")]:
        backends = devices.list_torch_backends(
            requested, "auto", allow_openvino=True, multi_gpu=True
        )
        assert [backend.device for backend in backends] == [device] * 2

    monkeypatch.setattr(torch_runner, "list_matching_gpus", lambda: [torch.device("cpu")] * 2)
    with open_runner(module := LimitedMemory(16), "cuda") as runner:
        assert runner.stream_count == 4
        assert [get_first_values(runner.forward([tensor]))[0] for tensor in INPUTS[:4]] == [
            0,
            3,
            6,
            9,
        ]
    assert module.batch_sizes == [16, 16]  # The copy ran the other two batches.


def test_compile_option_compiles_once_and_misses_the_cache(few_photos, monkeypatch):
    compile_calls, torch_compile = [], torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda f, **k: compile_calls.append(k) or torch_compile(f, backend="eager", **k),
    )
    module = veridical.depth_model(torch.nn.Conv2d(3, 1, 3), output="depth", size=32, revision="1")
    eager, compiled = (
        veridical.audit(module, few_photos, limit=1, precision="fp32", options=options)
        for options in ({}, {"model.compile": True})
    )
    assert len(compile_calls) == 1
    assert compiled.record.models[0].passes.made == 3
    assert compiled.rows("collapse").equals(eager.rows("collapse"))


def test_int8_is_close_to_fp32_and_compare_reports_the_precision(tmp_path, few_photos, command):
    model = save_tiny_checkpoint(tmp_path / "tiny")
    fp32, int8 = (veridical.audit(model, few_photos, precision=p, out=p) for p in ("fp32", "int8"))
    assert int8.record.models[0].facts.choice.backend.precision == "int8"
    assert int8.record.models[0].passes.made == 9
    first, second = (get_finding(run, "rmse_scrambled").value for run in (fp32, int8))
    assert first != second == pytest.approx(first, rel=0.3)
    assert "fp32 to int8" in command("compare", "fp32", "int8")[1]
    assert all(
        backend.precision != "int8"
        for backend in devices.list_torch_backends("cpu", "auto", allow_openvino=True)
    )


def test_int8_quantizes_weights_per_channel_and_inputs_per_token():
    def fake_quantize(values):
        scale = values.abs().amax(dim=1, keepdim=True) / 127.5
        return (values * scale.reciprocal()).round().clamp(-128, 127) * scale

    torch.manual_seed(0)
    layers, inputs = torch.nn.Sequential(torch.nn.Linear(64, 32)), torch.randn(20, 64)
    fp32_output = layers(inputs)
    expected = fake_quantize(inputs) @ fake_quantize(layers[0].weight).T + layers[0].bias
    quantize(layers, Backend(precision="int8"))
    with torch.inference_mode():
        actual = layers(inputs)
        assert torch.equal(layers(inputs[:19]), actual[:19])
    assert torch.allclose(actual, expected, atol=1e-5)
    assert not torch.allclose(actual, fp32_output, atol=1e-3)


def test_int8_without_torchao_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao.quantization", None)
    with pytest.raises(veridical.InputError, match="int8 extra"):
        quantize(torch.nn.Linear(8, 8), Backend(precision="int8"))


@pytest.mark.parametrize("model", ["fakes:local", "sam-vit-base", "marigold", "openai:any"])
def test_int8_is_rejected_for_unsupported_models(command, model):
    status, _, stderr = command("audit", model, "--precision", "int8")
    assert (status, "cannot be made int8" in stderr) == (2, True)


@requires_cuda
@pytest.mark.cuda
def test_overlapped_batches_do_not_mix_on_cuda():
    class GraphRunner(torch_runner.NetworkRunner):
        supports_cuda_graphs = True

    backend, batches = Backend("torch", "cuda", "fp32"), np.arange(700.0).reshape(100, 7)
    with (
        closing(GraphRunner(LimitedMemory(16), backend, NetworkOptions(), INPUTS[0])) as runner,
        ThreadPoolExecutor(runner.stream_count) as pool,
    ):
        actual = pool.map(
            lambda b: get_first_values(runner.forward([INPUTS[1] * n for n in b])), batches
        )
        assert np.array_equal([*actual], 3 * batches)
