"""A gate passes only what it checked: thresholds, `compare` and exit codes."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from boards import make_distance_vlm
from fakes import (
    exact,
    far,
    make_decoding_model,
    make_depth_millimetres,
    read_metres,
    write_depth_set,
)
from PIL import Image

import veridical
from veridical import InputError
from veridical.core.errors import NotApplicable, Skip
from veridical.probes.accuracy.probe import Accuracy
from veridical.probes.common.published_results import load_paper_tables
from veridical.probes.views.probe import Views
from veridical.workflows.check import Threshold

SIZE = (48, 64)
pytestmark = pytest.mark.usefixtures("skip_report")


@pytest.fixture
def dataset(tmp_path):
    return write_depth_set(tmp_path / "dataset", 4, SIZE)


def run_accuracy(models, data, **arguments):
    return veridical.audit(models, data, probes="accuracy", progress=False, **arguments)


def make_failing_model(frame_index, error_type=RuntimeError):
    """Return an exact model that raises on one frame of the dataset."""

    def predict_depth(image):
        depth = read_metres(image)
        if np.array_equal(depth, make_depth_millimetres(frame_index, SIZE) / 1000):
            raise error_type("injected fault")
        return depth

    return veridical.depth_model(predict_depth, output="metres")


def make_vlm(respond):
    return veridical.vision_language_model(lambda image, prompt: respond(image))


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ("failure_rate>5", "failure_rate ranges from 0 to 1; did you mean 5%?"),
        ("unreadable_rate>1", "can never fail"),
        ("delta1<0", "can never fail"),
        ("delta1>1", "can never fail"),
        ("delta1<90", "did you mean 90%?"),
        ("parse_rate<150%", "is out of range"),
        ("abs_rel>-1", "is out of range"),
        ("abs_rel>1e999", "is not a test"),
        ("reproduction_gap<0", "can never fail"),
        ("acuracy.abs_rel>1", "did you mean accuracy?"),
        ("collapse.abs_rel>1", "no finding is called abs_rel"),
        ("depth_error>1", "only by group"),
    ],
)
def test_invalid_threshold_is_rejected(test, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Threshold.parse(test)


@pytest.mark.parametrize("test", ["failure_rate>=1", "median_error>150%", "spearman<-0.5"])
def test_threshold_within_metric_bounds_is_accepted(test):
    assert Threshold.parse(test).text == test


def test_failed_input_breaches_unless_failure_rate_is_bounded(dataset):
    run = run_accuracy(make_failing_model(1), dataset)
    (breach,) = veridical.check(run, "abs_rel>0.1")
    assert "failure_rate is 0.25" in breach
    assert "injected fault" in breach
    assert not veridical.check(run, "abs_rel>0.1", "failure_rate>25%")
    for test in ("failure_rate>20%", "failure_rate<0.1", "unreadable_rate>0.5"):
        assert len(veridical.check(run, test)) == 1


@pytest.mark.parametrize("fault", ["image", "depth", "empty depth", "missing image"])
def test_unreadable_input_breaches_unless_unreadable_rate_is_bounded(dataset, fault):
    if fault == "missing image":
        (dataset / "rgb/01.png").unlink()
    elif fault == "empty depth":
        Image.fromarray(np.zeros(SIZE, np.uint16)).save(dataset / "depth/01.png")
    else:
        (dataset / f"{'rgb' if fault == 'image' else 'depth'}/01.png").write_text("corrupt")
    run = run_accuracy(exact, dataset)
    (breach,) = veridical.check(run, "abs_rel>0.1", "failure_rate>0")
    assert "unreadable_rate is 0.25" in breach
    assert not veridical.check(run, "abs_rel>0.1", "unreadable_rate>25%")


def test_inapplicable_input_passes_only_if_the_run_records_it(dataset):
    Image.fromarray(make_depth_millimetres(1, SIZE) + 20_000).save(dataset / "depth/01.png")
    run = run_accuracy(exact, dataset, options={"accuracy.max_depth": 10})
    assert [skip.not_applicable for skip in run.record.skipped] == [True]
    assert not veridical.check(run, "abs_rel>0.1")

    record = json.loads((run.path / "run.json").read_text())
    del record["skipped"][0]["not_applicable"], record["skipped"][0]["models"]
    (run.path / "run.json").write_text(json.dumps(record))
    assert veridical.check(veridical.load_run(run.path), "abs_rel>0.1")


def test_empty_depth_map_is_unreadable_for_any_probe(dataset, monkeypatch):
    measure = Accuracy.measure

    def measure_or_skip(probe, sample, predict):
        if sample.index < 2:
            raise NotApplicable("has no wall")
        return measure(probe, sample, predict)

    monkeypatch.setattr(Accuracy, "measure", measure_or_skip)
    Image.fromarray(np.zeros(SIZE, np.uint16)).save(dataset / "depth/01.png")
    skipped = run_accuracy(exact, dataset).record.skipped
    assert [skip.not_applicable for skip in skipped] == [True, False]


def test_skip_counts_only_against_the_model_that_skipped(dataset):
    run = run_accuracy({"complete": exact, "partial": make_failing_model(1, Skip)}, dataset)
    (breach,) = veridical.check(run, "abs_rel>0.1")
    assert breach.startswith("partial, accuracy: unreadable_rate is 0.25")


def test_unreadable_frame_of_a_track_breaches(boards, tmp_path):
    root = shutil.copytree(boards, tmp_path / "boards")
    (root / "s4/depth/0.png").write_text("corrupt")
    run = veridical.audit(
        make_distance_vlm("vlm", lambda d, _: f"{d} m"), root, probes="views", limit=1
    )
    assert any("unreadable_rate" in breach for breach in veridical.check(run, "mae>9"))


def test_unparsed_distance_breaches_and_regresses(boards):
    baseline, candidate = (
        veridical.audit(make_distance_vlm("vlm", respond), boards, probes="views", limit=3)
        for respond in (
            lambda d, _: f"{d} m",
            lambda d, _: f"{d} m" if int(1e4 * d) % 2 else "Unsure.",
        )
    )
    assert not veridical.check(baseline, "mae>9")
    (breach,) = veridical.check(candidate, "mae>9")
    assert "parse_rate is" in breach
    assert not veridical.check(candidate, "mae>9", "parse_rate<1%")
    regressions = veridical.compare(baseline, candidate, margin=99).regressions
    assert any(change.reason.startswith("newly unparsed") for change in regressions)


def test_refusal_on_a_blank_image_is_not_unparsed():
    rows = pd.DataFrame({"reply": "?", "parsed": False, "change": ["none", "blank", "moved box"]})
    assert list(Views().analysis.select_responses(rows)["change"]) == ["none", "moved box"]


def test_threshold_applies_only_to_models_that_have_the_metric(corners):
    # The response to a rotated image is unparsable, which the headline parse rate omits.
    upright = {np.asarray(Image.open(path))[0, 0].tobytes() for path in corners.glob("rgb/*")}
    vlm = make_vlm(lambda image: "A" if image[0, 0].tobytes() in upright else "Unclear.")
    options = {"pairs.ablations": "rotated", "pairs.categories": "normal"}
    run = veridical.audit(
        {"depth": far, "vlm": vlm}, corners, probes=["accuracy", "pairs"], limit=1, options=options
    )
    tolerance = "failure_rate>=1", "parse_rate<50%"
    assert not veridical.check(run, "abs_rel>99", *tolerance)
    unchecked, unparsed = veridical.check(run, "abs_rel>99")
    assert unchecked == "vlm: no threshold applies to this model"
    assert unparsed.startswith("vlm, pairs: parse_rate is 0.5")


def test_early_stop_passes_only_if_the_interval_clears_the_threshold(tmp_path):
    data = write_depth_set(tmp_path / "large", 40, SIZE)
    model = make_decoding_model(lambda z: z + 0.3, "metres")
    run = run_accuracy(model, data, until="50%", options={"until.fewest": 8})
    headline = run.finding_list[0]
    assert headline.n < 40
    assert not veridical.check(run, f"abs_rel>{headline.high * 1.01}")
    (breach,) = veridical.check(run, f"abs_rel>{(headline.value + headline.high) / 2}")
    assert "--until stopped" in breach


@pytest.mark.parametrize(
    "arguments",
    [
        "audit fakes:exact broken.py:predict --probe accuracy",
        "reproduce STUDY --model broken.py:predict",
    ],
)
def test_total_failure_returns_exit_code_1(dataset, command, arguments):
    study = next(name for name, table in load_paper_tables().items() if table.probe == "collapse")
    Path("broken.py").write_text("def predict(image):\n    raise RuntimeError('no weights')\n")
    options = "--data", dataset, "--limit", 1, "--set", "model.output=metres"
    exit_code, output, _ = command(*arguments.replace("STUDY", study).split(), *options)
    assert exit_code == 1
    assert "the model failed on every input of" in output


def test_compare_decides_on_observed_difference_with_few_units(dataset, command):
    for name, scale in {"baseline": 1.1, "candidate": 1.2}.items():
        run_accuracy(
            make_decoding_model(lambda z, scale=scale: scale * z, "metres"), dataset, out=name
        )
    exit_code, output, _ = command("compare", "baseline", "candidate")
    assert exit_code == 1
    assert "Decided on the observed difference" in output
    assert command("compare", "baseline", "baseline")[0] == 0
    for margin, expected in {"99%": True, "101%": False}.items():
        table = veridical.compare("baseline", "candidate", margin=margin).table
        assert table.query("name == 'abs_rel'")["regressed"].iloc[0] == expected


def test_new_failure_regresses_even_at_an_equal_failure_rate(dataset):
    first, second, skipping = (
        run_accuracy(model, dataset)
        for model in (make_failing_model(0), make_failing_model(1), make_failing_model(2, Skip))
    )
    assert veridical.compare(first, first).passed
    for candidate, reason in [(second, "newly failed: 01"), (skipping, "newly skipped: 02")]:
        (regression,) = veridical.compare(first, candidate, margin=9).regressions
        assert regression.reason.startswith(reason)


def test_baseline_model_without_counterpart_regresses_unless_deselected(dataset):
    baseline = run_accuracy({"small": exact, "large_v1": far}, dataset, limit=1)
    candidate = run_accuracy({"small": exact, "large_v2": far}, dataset, limit=1)
    comparison = veridical.compare(baseline, candidate)
    assert [change.first.model for change in comparison.regressions] == ["large_v1"]
    assert comparison.without_baseline == [("accuracy", "large_v2")]
    assert veridical.compare(baseline, candidate, models="small").passed
    assert not veridical.compare(baseline, baseline, unpaired=True).passed


def test_compare_fails_if_no_metric_is_comparable(dataset):
    broken = run_accuracy(make_decoding_model(lambda z: z * np.nan, "metres"), dataset, limit=1)
    (regression,) = veridical.compare(broken, broken).regressions
    assert regression.reason.startswith("no metric of accuracy could be compared")
