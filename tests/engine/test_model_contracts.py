"""The contract between adapters and the predictor: kinds, frames, named maps, keys and timeouts."""

import os
import sys
import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import veridical
from veridical import Camera, InputError, ModelFailure
from veridical.core.model_options import CheckpointOptions, ServerOptions
from veridical.core.model_types import make_predict
from veridical.engine.batcher import Batcher
from veridical.engine.predictor import ResolvedModel, open_predictor
from veridical.engine.serialization import deserialize, hash_fields, serialize
from veridical.models import (
    Backend,
    DepthModel,
    DepthOutput,
    DepthRequest,
    Frame,
    ModelInfo,
    ReplicaPool,
    Runner,
    SegmentationOutput,
    SegmentationRequest,
    TextOutput,
    VlmRequest,
)
from veridical.models.adapters.external import wrap_external_model
from veridical.models.registry import open_model

IMAGES = np.random.default_rng(0).integers(256, size=(3, 6, 8, 3), dtype=np.uint8)
FRAMES = tuple(map(Frame, IMAGES))
REQUEST = DepthRequest.from_image(IMAGES[0])


class VideoRunner(Runner[DepthRequest, DepthOutput]):
    def forward(self, batch):
        videos = [np.stack([frame.image for frame in request.frames]) for request in batch]
        return [DepthOutput(video[..., 0], maps={"confidence": video[..., 1]}) for video in videos]


@dataclass(frozen=True, kw_only=True)
class VideoModel(DepthModel):
    multi_frame: bool = True

    @classmethod
    def from_source(cls, source):
        return cls(name=source.name, source=source.text) if source.text == "owner/video" else None

    def get_info(self):
        return ModelInfo("depth", {}, revision="1", multi_frame=self.multi_frame)

    def load(self, backend):
        return VideoRunner()


@contextmanager
def open_predict(model):
    resolved = ResolvedModel(model, model.get_info(), [Backend()])
    with open_predictor(resolved, Path("temp"), 7, print) as predictor:
        yield make_predict(resolved.info, predictor.run), predictor


@pytest.mark.parametrize(("flip", "pass_count"), [(False, 1), (True, 2)])
@pytest.mark.parametrize("frame_count", [1, 3])
def test_frames_and_named_maps_reach_the_probe_and_survive_the_cache(frame_count, flip, pass_count):
    for expected_pass_count in (pass_count, 0):
        with open_predict(VideoModel(name="video").with_options({"flip": flip})) as opened:
            predict, predictor = opened
            predictions = predict.predict_frames(FRAMES[:frame_count])
            assert predictor.pass_counts.made == expected_pass_count
        for prediction, image in zip(predictions, IMAGES[:frame_count], strict=True):
            np.testing.assert_array_equal(prediction.values, image[..., 0])
            np.testing.assert_array_equal(prediction.maps["confidence"], image[..., 1])


def test_single_frame_model_rejects_several_frames_and_other_kinds_of_request():
    with open_predict(VideoModel(name="still", multi_frame=False)) as (predict, _):
        with pytest.raises(InputError, match=r"still takes one frame at a time, but .* has 3"):
            predict.predict_frames(FRAMES)
        with pytest.raises(InputError, match="takes no VlmRequest"):
            predict(VlmRequest.from_image(IMAGES[0]))


def test_output_with_wrong_frame_count_is_rejected(monkeypatch):
    monkeypatch.setattr(VideoRunner, "forward", lambda *_: [DepthOutput(IMAGES[0, ..., 0])])
    with (
        open_predict(VideoModel(name="video")) as (predict, _),
        pytest.raises(InputError, match=r"shape \(6, 8\), .* \(3, h, w\)"),
    ):
        predict.predict_frames(FRAMES)


@pytest.mark.parametrize("python", [None, sys.executable], ids=["in process", "external"])
def test_function_returns_named_maps_that_are_resized_to_the_image(python):
    Path("model.py").write_text(
        "def predict(image):\n"
        "    return {'depth': image[..., 0], 'confidence': image[:3, :4, 1] * 0 + 2}, 50\n"
    )
    model = open_model("model.py:predict", None, lambda _: bool(python))
    model = wrap_external_model(model.with_options({"output": "depth", "python": python}))
    with open_predict(model) as (predict, _):
        (prediction,) = predict(REQUEST)
    np.testing.assert_array_equal(prediction.values, IMAGES[0, ..., 0])
    np.testing.assert_array_equal(prediction.maps["confidence"], np.full((6, 8), 2))
    assert prediction.focal_pixels == 50


def test_segmenter_function_receives_the_run_seed_and_may_return_a_constant():
    model = veridical.depth_model(lambda image, seed: np.full((2, 2), seed), output="segments")
    with open_predict(model) as (predict, _):
        (labels,) = predict(SegmentationRequest.from_image(IMAGES[0]))
    np.testing.assert_array_equal(labels, np.full((6, 8), 7))


def test_plugin_adapter_takes_precedence_over_builtin_adapters(tmp_path, monkeypatch):
    (package := tmp_path / "site" / "video-1.0.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: video\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(f"[veridical.adapters]\nv = {__name__}:VideoModel\n")
    monkeypatch.syspath_prepend(package.parent)
    assert open_model("owner/video") == VideoModel(name="video", source="owner/video")
    assert open_model("dpt-large").source == "Intel/dpt-large"


@dataclass(frozen=True, eq=False)
class PromptedDepthRequest(DepthRequest):
    sparse_depth: np.ndarray | None = None


def test_request_hash_covers_every_field_except_allow_constant():
    requests = [
        REQUEST,
        replace(REQUEST, seed=1),
        DepthRequest(FRAMES),
        DepthRequest(FRAMES[::-1]),
        DepthRequest.from_image(IMAGES[0], Camera(1, 1, 0, 0)),
        DepthRequest.from_image(IMAGES[0], name="a"),
        SegmentationRequest(REQUEST.frames),
        VlmRequest(REQUEST.frames, "a"),
        VlmRequest(REQUEST.frames, "a", ((0, 0, 1, 1),)),
        *(PromptedDepthRequest(REQUEST.frames, sparse_depth=image) for image in IMAGES),
    ]
    assert len({*map(hash_fields, requests)}) == len(requests)
    assert hash_fields(replace(REQUEST, allow_constant=True)) == hash_fields(REQUEST)


@pytest.mark.parametrize(
    "value",
    [
        PromptedDepthRequest(FRAMES, seed=1, sparse_depth=IMAGES[0, :, ::-1]),
        VlmRequest.from_image(
            IMAGES[0], Camera(np.float32(1.1), 1, 0, 0, (0.1,)), regions=((np.int64(1), 2, 3, 4),)
        ),
        DepthOutput(IMAGES[0].T, 1.5, {"array": IMAGES[1], "type": IMAGES[2]}),
        SegmentationOutput(IMAGES[0]),
        TextOutput("a\nb", True, np.zeros(0, np.float32)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_serialization_round_trips(value):
    restored = deserialize(b"".join(serialize(value)))
    assert (type(restored), hash_fields(restored)) == (type(value), hash_fields(value))


def test_cache_key_omits_only_options_that_cannot_change_a_forward_pass():
    inert = ServerOptions(licence="MIT", concurrency=1, retries=1, timeout_seconds=1, guard=True)
    assert inert.dump_for_cache_key() == ServerOptions().dump_for_cache_key()
    default = CheckpointOptions().dump_for_cache_key()
    for options in (CheckpointOptions(batch_size=2), CheckpointOptions(python="other")):
        assert options.dump_for_cache_key() != default


class BlockingRunner(Runner):
    """Holds its only replica while it blocks on seed 0."""

    def __init__(self, block_seconds):
        self.pool = ReplicaPool([threading.Lock()], lambda _: threading.Lock())
        self.block_seconds, self.release, self.events = block_seconds, threading.Event(), []

    def forward(self, batch):
        with self.pool.lease() as lock, lock:
            self.events.append(f"start {batch[0].seed}")
            if batch[0].seed == 0:
                self.release.wait(self.block_seconds)
            self.events.append(f"end {batch[0].seed}")
        return [np.eye(2)]

    def abandon_call(self, thread):
        self.pool.reclaim(thread)
        if self.block_seconds is not None:
            threading.Timer(0.1, self.release.set).start()


@pytest.mark.parametrize(
    ("block_seconds", "expected_events"),
    [(60, ["start 0", "end 0", "start 1", "end 1"]), (None, ["start 0", "start 1", "end 1"])],
    ids=["slow call is awaited", "hung call is abandoned"],
)
def test_timeout_fails_one_input_and_the_next_succeeds(block_seconds, expected_events, caplog):
    runner = BlockingRunner(block_seconds)
    with closing(Batcher(runner, timeout_seconds=1)) as batcher:
        failure, output = batcher.run_requests([replace(REQUEST, seed=seed) for seed in (0, 1)])
    assert runner.events == expected_events
    runner.release.set()
    assert isinstance(failure, ModelFailure)
    assert str(failure) == "timed out after 1 s (model.timeout_seconds)"
    assert isinstance(output, DepthOutput)
    assert ("still running" in caplog.text) == (block_seconds is None)


def test_hub_telemetry_is_off_during_a_download_without_changing_the_host(monkeypatch):
    from huggingface_hub import constants

    from veridical.models import hub

    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download",
        lambda *_, **__: str(constants.HF_HUB_DISABLE_TELEMETRY),
    )
    environment = dict(os.environ)
    assert hub.download_metadata("owner/name", None) == Path("True")
    assert (constants.HF_HUB_DISABLE_TELEMETRY, dict(os.environ)) == (False, environment)
