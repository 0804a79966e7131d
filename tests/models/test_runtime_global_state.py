"""Loading and running a network must leave the host program's settings unchanged."""

import importlib
import logging
from contextlib import closing

import pytest
import torch
import transformers
from fakes import save_tiny_checkpoint
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars
from safetensors.torch import load_file, save_file
from transformers.utils import logging as hf_logging

from veridical.core.model_options import NetworkOptions
from veridical.core.model_types import Backend
from veridical.models.registry import open_model
from veridical.models.runtime import attention, torch_runner
from veridical.models.runtime.global_state import suppress_logging


def read_global_state():
    hf_logging.set_tqdm_hook(hook := hf_logging.set_tqdm_hook(None))
    cudnn = torch.backends.cudnn
    return {
        "threads": torch.get_num_threads(),
        "rng": torch.get_rng_state().tolist(),
        "cudnn": (cudnn.enabled, cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32),
        "matmul": torch.get_float32_matmul_precision(),
        "sync_debug": torch.cuda.is_available() and torch.cuda.get_sync_debug_mode(),
        "logging": (hf_logging.get_verbosity(), hf_logging.is_progress_bar_enabled(), hook),
        "filters": [*logging.getLogger("torch.utils._pytree").filters],
        "attention": {*transformers.AttentionInterface()},
        "masks": {*transformers.AttentionMaskInterface()},
    }


@pytest.mark.parametrize(
    ("device", "precision"),
    [("cpu", "fp32"), ("cpu", "int8"), pytest.param("cuda", "fp16", marks=pytest.mark.cuda)],
)
def test_closing_a_runner_restores_global_state(tmp_path, device, precision):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    file = save_tiny_checkpoint(tmp_path / "tiny") / "model.safetensors"
    # As in Intel/dpt-large: transformers initialises these unused weights from the global RNG.
    unused = "fusion_stage.layers.0.residual_layer1"
    save_file({k: v.clone() for k, v in load_file(file).items() if unused not in k}, file)
    model, expected = open_model(file.parent), read_global_state()
    model.load(model.list_backends(device, precision)[0]).close()
    assert read_global_state() == expected


@pytest.mark.parametrize("capture_fails", [False, True])
def test_cudnn_flags_and_threads_are_restored(monkeypatch, capture_fails):
    class FakeCudaReplica(torch_runner.CudaReplica):
        def __init__(self):
            pass

        def enable_cuda_graphs(self, example):
            assert (torch.backends.cudnn.allow_tf32, torch.get_num_threads()) == (False, 1)
            if capture_fails:
                raise torch.OutOfMemoryError

    monkeypatch.setattr(torch_runner, "_make_replicas", lambda *_: [FakeCudaReplica()])
    monkeypatch.setattr(torch_runner.NetworkRunner, "supports_cuda_graphs", True)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    arguments = torch.nn.Identity(), Backend("torch", "cuda"), NetworkOptions(), torch.ones(3, 4, 4)
    expected = read_global_state()
    if capture_fails:
        with pytest.raises(torch.OutOfMemoryError):
            torch_runner.NetworkRunner(*arguments)
    else:
        with closing(torch_runner.NetworkRunner(*arguments)):
            assert read_global_state() != expected
    assert read_global_state() == expected


def test_attention_is_registered_only_inside_its_context():
    expected = read_global_state()
    importlib.reload(attention)
    assert not any("by_head" in name for name in transformers.AttentionInterface())
    with attention.register_attention() as name:
        with attention.register_attention():
            pass
        assert name in transformers.AttentionInterface()
        assert name in transformers.AttentionMaskInterface()
    assert read_global_state() == expected


def test_suppress_logging_hides_progress_bars_and_keeps_hub_settings(capsys):
    disable_progress_bars("host_program")
    with suppress_logging():
        assert [*hf_logging.tqdm(range(2))] == [0, 1]
    assert are_progress_bars_disabled("host_program")
    assert not capsys.readouterr().err
