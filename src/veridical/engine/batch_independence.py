"""Checks that a model's prediction for an image does not depend on the rest of its batch."""

from collections.abc import Sequence

import numpy as np

from veridical.core.arrays import Map
from veridical.core.errors import ModelFailure
from veridical.core.model_types import DepthOutput, DepthRequest, Request
from veridical.data.builtin import get_builtin_image
from veridical.engine.batcher import Batcher
from veridical.metrics.stability import compute_rms
from veridical.models.runtime.preprocessing import resize_antialiased

IMAGE_NAMES = ("motorcycle", "rocket", "coffee", "cameraman", "astronaut", "grass")
"""Indoor and outdoor alternate, so that each pair mixes the domains that a model may route by."""
IMAGE_SIZE = (480, 640)


def get_tolerance(precision: str | None) -> float:
    """Return the largest accepted dependence. It allows for rounding, which batch size changes."""
    return 1e-4 if precision == "fp32" else 0.005


def measure_batch_dependence(batcher: Batcher) -> float:
    """Return the largest RMSE between an image's predictions in a pair and at batch size 1.

    Both are divided by the range of the latter, so a change of scale or shift counts. A pair is
    padded as any partial batch is. The batcher must be otherwise idle.

    Raises:
        ModelFailure: The model returned no finite prediction for one of the images.
    """
    images = [
        resize_antialiased(get_builtin_image(name).load().image, IMAGE_SIZE) for name in IMAGE_NAMES
    ]
    requests = [DepthRequest.from_image(image, seed=0) for image in images]
    pairs = [(index, (index + 1) % len(requests)) for index in range(len(requests))]
    batched = [_predict_maps(batcher, [requests[index] for index in pair]) for pair in pairs]
    batch_size, batcher.runner.batch_size = batcher.runner.batch_size, 1
    try:
        expected = _predict_maps(batcher, requests)
    finally:
        batcher.runner.batch_size = batch_size
    return max(
        _compute_relative_rmse(actual, expected[index])
        for pair, maps in zip(pairs, batched, strict=True)
        for index, actual in zip(pair, maps, strict=True)
    )


def _predict_maps(batcher: Batcher, requests: Sequence[Request]) -> list[Map]:
    maps = []
    for output in [*batcher.run_requests(requests)]:
        if isinstance(output, ModelFailure):
            raise output
        if not (isinstance(output, DepthOutput) and np.isfinite(output.values).all()):
            raise ModelFailure("returned no finite map")
        maps.append(output.values)
    return maps


def _compute_relative_rmse(actual: Map, expected: Map) -> float:
    if actual.shape != expected.shape:
        raise ModelFailure("returned a map whose size depends on its batch")
    value_range = float(np.ptp(expected)) or float(np.abs(expected).max()) or 1.0
    return compute_rms(actual - expected) / value_range
