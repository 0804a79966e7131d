"""The engine's guarantees to probes and adapters."""

import sys
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from audits import audit_without_report
from fakes import Spy, blurry, get_finding, local, make_scene_image
from PIL import Image

import veridical
from veridical import InputError
from veridical.core.model_types import DepthRequest
from veridical.data.builtin import RENDERED_DIRECTORY, get_builtin_image
from veridical.data.sample import Dataset
from veridical.engine.batcher import Batcher
from veridical.engine.plan import make_plan
from veridical.engine.request import resolve_request
from veridical.models.base import Runner
from veridical.probes import Analysis, Measurement, MetricSpec, Probe, Selection
from veridical.stats.mean_statistics import mean

RATIO = MetricSpec(
    "ratio", "Ratio", mean("ratio"), "At 1/{divisor}, {value}.", group_by=("divisor",)
)


class Dimming(Probe):
    """Does the mean prediction follow the brightness?"""

    name = "dimming"
    selection = Selection(pixel_count=640 * 480)
    analysis = Analysis([RATIO])

    def measure(self, sample, predict):
        (clean,) = predict(DepthRequest.from_image(sample.image))
        rows = []
        for divisor in (2, 4):
            (dimmed,) = predict(DepthRequest.from_image(sample.image // divisor))
            rows.append({"divisor": divisor, "ratio": dimmed.values.mean() / clean.values.mean()})
        return Measurement(rows)


class NeedsDepth(Dimming):
    name = "needs-depth"
    selection = Selection(required={"depth"})


def read_single_image(path, options):
    return Dataset((get_builtin_image(path.name),))


def test_probes_share_passes_and_group_findings(few_photos):
    spy = Spy()
    run = veridical.audit([spy.model, local], few_photos, probes=["collapse", Dimming()])
    assert len(spy.images) == 3 * (1 + 2 + 2)
    assert get_finding(run, "ratio", "spy", divisor=4).value == pytest.approx(0.25, abs=0.01)
    assert get_finding(run, "ratio", "spy", "local", divisor=2).value == pytest.approx(0, abs=0.01)
    assert get_finding(run, "ratio", "spy", divisor=4).sentence.startswith("At 1/4, 0.24")
    assert "by divisor</th>" in run.report.read_text()


def test_named_probe_without_required_data_raises(few_photos):
    with pytest.raises(InputError, match="needs-depth cannot run: it needs depth"):
        resolve_request(few_photos, ["collapse", NeedsDepth()], {}, None)


def test_unit_without_required_layer_is_skipped():
    run = audit_without_report(blurry, probes=[NeedsDepth()], options={"data.frames": ":2"})
    skipped = [(skip.unit, skip.reason) for skip in run.record.skipped]
    assert skipped == [("astronaut", "has no depth")]


def test_units_share_one_tuple_of_probe_names(few_photos):
    plan = make_plan(blurry, resolve_request(few_photos, ["collapse", Dimming()], {}, None))
    assert plan.units[0].probe_names == ("collapse", "dimming")
    assert len({id(unit.probe_names) for unit in plan.units}) == 1


def test_entry_points_register_probes_models_and_datasets(tmp_path, monkeypatch):
    package = tmp_path / "site" / "extra-1.0.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: extra\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(
        "[veridical.probes]\ndimming = test_engine:Dimming\nneeds-depth = test_engine:NeedsDepth\n"
        "[veridical.models]\nsoft = fakes:blurry\n"
        "[veridical.datasets]\nsingle = test_engine:read_single_image\n"
    )
    monkeypatch.setattr(sys, "path", [*sys.path, str(package.parent)])
    default_plan, full_plan = (
        make_plan("soft", resolve_request("single:cat", probes, {}, None))
        for probes in (None, "all")
    )
    assert "dimming" not in {probe.name for probe in default_plan.probes}
    assert {"collapse", "dimming"} <= {probe.name for probe in full_plan.probes}
    assert "needs-depth" in full_plan.record.not_run
    run = audit_without_report("soft", "single:cat", probes="dimming")
    assert set(run.findings.probe) == {"dimming"}


def test_batches_have_one_shape_and_outputs_keep_request_order():
    batch_sides = []

    class DoublingRunner(Runner):
        batch_size = 3

        def get_batch_key(self, prepared):
            return prepared.frame.image.shape

        def forward(self, batch):
            batch_sides.append([len(request.frame.image) for request in batch])
            return [request.frame.image[..., 0] * 2 for request in batch]

    requests = [
        DepthRequest.from_image(np.full((side, 2, 3), index, np.uint8))
        for index, side in enumerate([2, 3, 2, 2, 2, 3])
    ]
    with closing(Batcher(DoublingRunner())) as batcher:
        outputs = list(batcher.run_requests(requests))
    assert [output.values.max() for output in outputs] == [0, 2, 4, 6, 8, 10]
    assert batch_sides == [[2, 2, 2], [3, 3], [2]]


def test_stimuli_are_generated_during_forward_pass(few_photos):
    started_units, overlaps = threading.Semaphore(0), []

    class CountingProbe(Dimming):
        def measure(self, sample, predict):
            started_units.release()
            return super().measure(sample, predict)

    def predict_after_all_started(image):
        if not overlaps:
            overlaps.append(all(started_units.acquire(timeout=20) for _ in range(3)))
        return blurry(image)

    audit_without_report(Spy(predict_after_all_started).model, few_photos, probes=[CountingProbe()])
    assert overlaps == [True]


def test_probe_exception_propagates_and_is_not_a_model_failure(few_photos):
    unit_finished = threading.Event()

    class FaultyProbe(Dimming):
        def measure(self, sample, predict):
            if sample.index == 2:
                unit_finished.wait(20)
                raise KeyError("probe error")
            measurement = super().measure(sample, predict)
            unit_finished.set()
            return measurement

    threads_before = set(threading.enumerate())
    with pytest.raises(KeyError, match="probe error"):
        audit_without_report(blurry, few_photos, probes=[FaultyProbe()], out="run")
    assert Path("run/run.json").exists()
    for thread in set(threading.enumerate()) - threads_before:
        thread.join(20)
        assert not thread.is_alive()


def read_exported_images(directory):
    return {Image.open(path).tobytes() for path in Path(directory).glob("*.png")}


def test_export_includes_every_predict_call_and_render():
    class RenderingProbe(Dimming):
        selection = Selection()

        def measure(self, sample, predict):
            request = DepthRequest.from_image(sample.image // 8)
            return replace(super().measure(sample, predict), render=lambda: predict(request))

    Image.fromarray(image := make_scene_image(0, (48, 64))).save("image.png")
    assert veridical.write_stimuli("out", "image.png", probes=[RenderingProbe()]) == 4
    assert read_exported_images("out") == {(image // divisor).tobytes() for divisor in (1, 2, 4, 8)}


def test_export_includes_control_twin_of_illusion():
    request = resolve_request(RENDERED_DIRECTORY, "illusions", {}, None)
    for index, unit in enumerate(request.dataset.units):
        sample = unit.load({"twin"}) if unit.has("twin") else None
        if sample and not np.array_equal(sample.image, sample.related["twin"].frames[0].image):
            options = {"data.frames": f"{index}:{index + 1}"}
            break
    veridical.write_stimuli("out", RENDERED_DIRECTORY, probes="illusions", options=options)
    assert len(read_exported_images("out")) == 2
