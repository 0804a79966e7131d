"""A prediction must not depend on the other inputs in its batch."""

import copy
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from fakes import make_scene_image, save_tiny_checkpoint
from transformers import AutoModelForDepthEstimation

import veridical
from veridical.core.model_options import WeightsOptions
from veridical.core.model_types import Backend, DepthRequest
from veridical.engine import batch_independence, predictor
from veridical.engine.backend_selection import load_selected_backend
from veridical.engine.batcher import Batcher
from veridical.engine.profiler import Profiler
from veridical.models.adapters import torch_module
from veridical.models.adapters.hf_depth_runner import open_depth_checkpoint
from veridical.models.registry import open_model
from veridical.models.runtime import devices, torch_runner
from veridical.results.schema import BackendSelection

pytestmark = pytest.mark.usefixtures("skip_report")

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
DARK, BRIGHT = make_scene_image(0, (64, 96)) // 4, 255 - make_scene_image(1, (64, 96)) // 4


class Independent(torch.nn.Module):
    def forward(self, batch):
        return batch.mean(dim=1)


class ScaledByBatchMean(torch.nn.Module):
    """Changes only the scale, which a comparison of normalised maps would miss."""

    def forward(self, batch):
        return batch.mean(dim=1) / batch.mean()


class ScaledByBatchSize(torch.nn.Module):
    def forward(self, batch):
        return batch.mean(dim=1) * len(batch)


class RoutedByBatchMaximum(torch.nn.Module):
    """Unaffected by zero padding: only a second real image changes its branch."""

    def forward(self, batch):
        return batch.mean(dim=1) * torch.where(batch.mean(dim=(1, 2, 3)).max() > 0.4, 2, 1)


DEPENDENT_MODULES = [ScaledByBatchMean(), ScaledByBatchSize(), RoutedByBatchMaximum()]


@pytest.fixture
def batching_cpu(monkeypatch):
    """Make the CPU batch as a GPU does, with bf16 as the faster backend."""
    (fp32,) = devices.list_torch_backends("cpu", "fp32", allow_openvino=False)
    fp32 = replace(fp32, device="cuda")
    backends = {"auto": [replace(fp32, precision="bf16"), fp32], "fp32": [fp32]}
    monkeypatch.setattr(torch_runner, "list_matching_gpus", lambda: [torch.device("cpu")])
    monkeypatch.setattr(
        torch_module, "list_torch_backends", lambda _, precision, **__: backends[precision]
    )
    monkeypatch.setattr(predictor, "Profiler", lambda batcher, _: Profiler(batcher, Backend()))
    return fp32


def audit_module(module, data, **keywords):
    model = veridical.depth_model(module, output="metres", size=32, revision="1")
    run = veridical.audit(model, data, probes=["collapse"], **keywords)
    return run.record.models[0].facts


@pytest.mark.parametrize("module", DEPENDENT_MODULES, ids=lambda m: type(m).__name__)
def test_batch_dependent_module_is_limited_to_batch_size_1(batching_cpu, module):
    model = veridical.depth_model(module, output="metres", size=32)
    selection, batcher = load_selected_backend(model, BackendSelection(backend=batching_cpu))
    with closing(batcher):
        actual, _ = batcher.run_requests(
            [DepthRequest.from_image(DARK), DepthRequest.from_image(BRIGHT)]
        )
        expected = module(batcher.runner.preprocess(DepthRequest.from_image(DARK))[None])[0]
    assert "differs from batch size 1" in selection.trials[0].batch_problem
    np.testing.assert_allclose(actual.values, expected, rtol=1e-5)


@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_audit_records_the_batch_check(batching_cpu, few_photos, precision):
    facts = audit_module(ScaledByBatchMean(), few_photos, precision=precision, limit=1)
    (trial,) = (trial for trial in facts.choice.trials if trial.backend == facts.choice.backend)
    assert (facts.batch_size, trial.batch_rmse > 0.1) == (1, True)


def test_independent_module_keeps_its_batch_size(batching_cpu, few_photos):
    facts = audit_module(Independent(), few_photos, precision="fp32", limit=1)
    assert (facts.batch_size, facts.choice.trials[0].batch_problem) == (16, None)
    assert facts.choice.trials[0].batch_rmse < 1e-6


def test_stored_batch_check_applies_to_later_runs(batching_cpu, few_photos, monkeypatch):
    audit_module(ScaledByBatchMean(), few_photos, precision="fp32", limit=1)
    monkeypatch.setattr(batch_independence, "measure_batch_dependence", pytest.fail)
    facts = audit_module(ScaledByBatchMean(), few_photos, precision="fp32", limit=2)
    assert (facts.batch_size, facts.measured_now) == (1, True)


@pytest.fixture(params=["softplus", "normed"])
def two_head_checkpoint(tmp_path, request):
    """A ZoeDepth that routes DARK to its first head and BRIGHT to its second, and their inputs."""
    domains = [
        {"name": name, "n_bins": 8, "min_depth": 0.001, "max_depth": max_depth}
        for name, max_depth in [("nyu", 10.0), ("kitti", 80.0)]
    ]
    directory = save_tiny_checkpoint(
        tmp_path / "zoedepth",
        "zoedepth",
        bin_configurations=domains,
        bin_centers_type=request.param,
        num_attractors=[8, 8, 8, 8],
        num_patch_transformer_layers=4,
        patch_transformer_hidden_size=128,
        patch_transformer_intermediate_size=32,
        patch_transformer_num_attention_heads=4,
    )
    stock = AutoModelForDepthEstimation.from_pretrained(directory)
    batch = torch.from_numpy(np.stack([DARK, BRIGHT])).permute(0, 3, 1, 2) / 127.5 - 1
    with torch.no_grad():
        layer = stock.metric_head.mlp_classifier.linear2
        margins = stock(batch).domain_logits.diff()[:, 0]
        layer.bias[1] -= margins.mean()
        for weight in layer.parameters():
            weight *= 10 / margins.diff()
    stock.save_pretrained(directory)
    return directory, stock, batch


def test_zoedepth_routes_each_image_of_a_batch(two_head_checkpoint):
    directory, stock, batch = two_head_checkpoint
    _, patched = open_depth_checkpoint(directory, WeightsOptions(), "authors")
    with torch.no_grad():
        expected = torch.cat([stock(image[None]).predicted_depth for image in batch])
        assert not torch.allclose(stock(batch).predicted_depth, expected, rtol=0.01)
        replica = copy.deepcopy(patched)
        patched.metric_head.conv2.weight.zero_()  # The replica must not read the original.
        torch.testing.assert_close(replica(batch).predicted_depth, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.cuda
@requires_cuda
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_zoedepth_batches_on_cuda(two_head_checkpoint, precision):
    model = open_model(two_head_checkpoint[0])
    with closing(Batcher.from_model(model, model.list_backends("cuda", precision)[0])) as batcher:
        requests = [DepthRequest.from_image(DARK), DepthRequest.from_image(BRIGHT)]
        batched = [*batcher.run_requests(requests + [DepthRequest.from_image(BRIGHT)] * 6)]
        unbatched = [next(batcher.run_requests([request])) for request in requests]
        assert batcher.runner.batch_size == 16
    for actual, expected in zip(batched, unbatched, strict=False):
        np.testing.assert_allclose(actual.values, expected.values, rtol=5e-3)


@pytest.mark.cuda
@requires_cuda
@pytest.mark.parametrize("precision", ["auto", "fp32", "fp16"])
def test_batch_check_on_cuda(few_photos, precision):
    keywords = {"precision": precision, "device": "cuda"}
    assert audit_module(ScaledByBatchMean(), few_photos, **keywords).batch_size == 1
    assert audit_module(Independent(), few_photos, **keywords).batch_size == 16
