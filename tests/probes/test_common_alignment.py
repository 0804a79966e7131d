"""Comparison under a common alignment, user-set depth ranges, and misdeclared output kinds."""

import csv
import io
import re
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from corner import decode_room_depth, model
from fakes import (
    exact,
    far,
    get_finding,
    get_value,
    make_decoding_model,
    make_depth_millimetres,
    read_metres,
    run_probe,
    write_depth_set,
)

import veridical
from veridical.engine.estimation import estimate_differences
from veridical.engine.journal import UnitResult
from veridical.engine.row_table import find_inversion_error
from veridical.probes import Prediction
from veridical.probes.accuracy.metric_specs import HEADLINES
from veridical.probes.accuracy.protocol import ProtocolOptions, find_protocol
from veridical.probes.accuracy.scoring import align_prediction
from veridical.report import pivot_tables
from veridical.report.html import write_report
from veridical.report.scorecard import build_scorecard
from veridical.report.terminal import print_run
from veridical.results.columns import CORRELATION_COLUMN, NEGATIVE_SCALE_FAILURE

pytestmark = pytest.mark.usefixtures("skip_report")

# One network with a non-affine error, declared as each output kind.
MODELS = {
    "metric": make_decoding_model(lambda z: 3 * z**1.2, "metres"),
    "scaled": make_decoding_model(lambda z: 7 * z**1.2, "scaled-depth"),
    "affine": make_decoding_model(lambda z: 2 * z**1.2 + 5, "depth"),
    "inverse": make_decoding_model(lambda z: 4 / z**1.2 + 1, "disparity"),
}


@pytest.fixture(scope="module")
def mixed_run(rooms, tmp_path_factory, skip_report):
    directory = tmp_path_factory.mktemp("mixed")
    return veridical.audit(MODELS, rooms, probes="accuracy", limit=3, out=directory)


def test_model_pairs_use_weakest_common_alignment(mixed_run):
    expected = ["median", "depth", "disparity", "depth", "disparity", "affine"]
    for (first, second), alignment in zip(combinations(MODELS, 2), expected, strict=True):
        for name in ("abs_rel", "boundary_f1"):
            difference = get_finding(mixed_run, name, first, second)
            assert difference.alignment == alignment
            assert alignment == "affine" or difference.value == pytest.approx(0, abs=1e-4)
    headline = get_finding(mixed_run, "abs_rel", "metric")
    assert (headline.alignment, headline.value > 2) == ("none", True)
    assert [record.passes.made for record in mixed_run.record.models] == [3] * 4


def test_scorecard_separates_raw_metres_from_the_common_alignment(mixed_run):
    common, raw = build_scorecard(mixed_run)
    assert [(f.model, f.alignment) for f in common.evidence] == [
        (label, "affine") for label in MODELS
    ]
    assert common.evidence[0].value == pytest.approx(common.evidence[2].value, abs=1e-5)
    assert raw.evidence == [get_finding(mixed_run, "abs_rel", "metric")]
    assert mixed_run.rows("accuracy").query("common").alignment.value_counts()["depth"] == 9


def test_tables_and_exports_name_the_alignment(mixed_run, capsys):
    for table in pivot_tables.pivot_by_model([f for f in mixed_run.finding_list if not f.versus]):
        assert all(len({f.alignment for f in row.values()}) == 1 for row in table.rows.values())
    print_run(mixed_run)
    texts = [veridical.export(mixed_run, name) for name in ("markdown", "latex")]
    for text in [*texts, capsys.readouterr().out, write_report(mixed_run).read_text()]:
        assert "raw metres" in text.lower()
        assert "scale+shift in own space" in text.lower()
    rows = csv.DictReader(io.StringIO(veridical.export(mixed_run, "csv")))
    assert all(row["alignment"] for row in rows if row["name"] == "abs_rel")


def test_rows_without_a_common_alignment_have_undefined_difference(mixed_run):
    rows = mixed_run.rows("accuracy")
    metric = rows.query("model == 'metric' and alignment in ('none', 'median')")
    inverse, scaled = (rows[rows["model"] == label] for label in ("inverse", "scaled"))
    ((_, undefined, _),) = estimate_differences(
        HEADLINES[0], metric, inverse, ("metres", "disparity")
    )
    ((_, paired, _),) = estimate_differences(
        HEADLINES[0], metric, scaled, ("metres", "scaled-depth")
    )
    assert (undefined.value, "share no alignment" in undefined.reason) == (None, True)
    assert paired.value == pytest.approx(0, abs=1e-5)


def test_compare_uses_the_common_alignment(rooms, command):
    for label in ("metric", "inverse"):
        veridical.audit({label: MODELS[label]}, rooms, probes="accuracy", limit=2, out=label)
    change = veridical.compare("metric", "inverse").changes[0]
    assert (change.first.alignment, change.second.alignment) == ("disparity", "disparity")
    assert change.first.value == pytest.approx(change.second.value, abs=1e-5)
    exit_code, stdout, _ = command("compare", "metric", "inverse")
    assert (exit_code, "Alignment: scale+shift in disparity" in stdout) == (0, True)


def test_format_1_run_gets_one_scorecard_line_per_alignment():
    run = veridical.load_run(Path(__file__).parents[1] / "files/run-format-1")
    lines = [line for line in build_scorecard(run) if line.anchor == "probe-accuracy"]
    assert [[(f.model, f.alignment) for f in line.evidence] for line in lines] == [
        [("far", "none")],
        [("bent", "disparity")],
    ]
    assert veridical.compare(run, run).passed


def test_surfaces_reports_raw_metres(corners):
    models = [
        model("unit", decode_room_depth),
        model("triple", lambda image: 3 * decode_room_depth(image)),
    ]
    run = veridical.audit(models, corners, probes="surfaces", limit=1, progress=False)
    assert get_value(run, "ordinary_error", "unit", "triple") == pytest.approx(0, abs=1e-4)
    assert get_value(run, "raw_ordinary_error", "triple") == pytest.approx(2, abs=0.01)
    assert get_value(run, "raw_ordinary_error", "unit", "triple") == pytest.approx(-2, abs=0.01)
    assert get_value(run, "raw_abs_rel", "triple", band="border") == pytest.approx(2, abs=0.01)
    assert get_value(run, "raw_plane_error", "triple", surface="mirror") > 1.9
    assert [line.evidence[0].alignment for line in build_scorecard(run)] == ["depth", "none"]


def test_user_range_selects_ground_truth_only(tmp_path):
    data, triple = (
        write_depth_set(tmp_path / "set", 1),
        make_decoding_model(lambda z: 3 * z, "metres"),
    )
    (tmp_path / "near.toml").write_text("max_depth = 3")
    for options in ({"max_depth": 3}, {"protocol": "near.toml"}):
        run = run_probe(triple, data, "accuracy", **options)
        assert get_value(run, "abs_rel") == pytest.approx(2)
        assert run.rows("accuracy").pixels[0] == np.count_nonzero(make_depth_millimetres(0) < 3000)
    explained = veridical.explain(run, models=triple, progress=False).table.set_index("choice")
    assert explained.value["as run"] == pytest.approx(2)
    clipped = run_probe(triple, data, "accuracy", max_depth=3, range_applies="both")
    assert get_value(clipped, "abs_rel") < 1


@pytest.mark.parametrize(
    ("protocol", "overrides", "expected_ground_truth", "expected_depth"),
    [
        ("plain", {"max_depth": 2}, [0.5, 1.5], [0.1, 30]),
        ("plain", {"min_depth": 0.4}, [0.5, 1.5, 12], [0.1, 30, 30]),
        ("paper-nyu", {}, [0.5, 1.5], [0.1, 10]),
        ("paper-nyu", {"max_depth": 2}, [0.5, 1.5], [0.1, 10]),
        ("paper-nyu", {"max_depth": 20}, [0.5, 1.5, 12], [0.1, 20, 20]),
        ("paper-nyu", {"max_depth": None}, [0.5, 1.5, 12], [0.1, 30, 30]),
        ("marigold-diode", {"max_depth": 2}, [0.5, 1.5], [0.6, 30]),
        ("moge-any", {"max_depth": 2}, [0.5, 1.5], [0.1, 30]),
    ],
)
def test_range_override_keeps_protocol_clipping(
    protocol, overrides, expected_ground_truth, expected_depth
):
    options = ProtocolOptions(**find_protocol(protocol, None).options.apply_overrides(overrides))
    ground_truth, values = (
        np.array([row] * 5, np.float32) for row in ([0.5, 1.5, 12], [0.1, 30, 30])
    )
    result = align_prediction(Prediction(values, "metres"), ground_truth, options, "none")
    np.testing.assert_allclose(result.ground_truth, expected_ground_truth * 5)
    np.testing.assert_allclose(result.depth, expected_depth * 5, rtol=1e-6)


@pytest.mark.parametrize(
    ("protocol", "expected"), [("plain", 16), ("paper-nyu", 10), ("paper-ibims", 1000)]
)
def test_disparity_floor_ignores_the_user_range(protocol, expected):
    options = ProtocolOptions(
        **find_protocol(protocol, None).options.apply_overrides({"max_depth": 3})
    )
    ground_truth = np.array([[1, 2, 4, 8] * 50], np.float32)
    disparity = 1 / ground_truth
    disparity[0, 0] = -3
    options = options.model_copy(update={"fit_positive": True})
    result = align_prediction(
        Prediction(disparity, "disparity"), ground_truth, options, "disparity"
    )
    assert result.depth.max() == pytest.approx(expected)


def test_inverted_output_fails_every_probe_of_that_model_only(tmp_path):
    models = {
        kind: make_decoding_model(lambda z: 1 / (z + 1), kind)
        for kind in ("metres", "scaled-depth", "depth")
    }
    models |= {"disparity": make_decoding_model(lambda z: z, "disparity"), "far": far}
    run = veridical.audit(models, write_depth_set(tmp_path / "set", 2), progress=False)
    assert {probe.name for probe in run.record.probes} >= {"accuracy", "collapse"}
    for result in (f for f in run.finding_list if f.model != "far"):
        if result.name == "failure_rate":
            assert result.value == 1
            assert f"set model.{result.model}.output to" in result.sentence
        else:
            assert result.value is None
    assert get_value(run, "abs_rel", "far") == pytest.approx(0.2)
    violations = veridical.check(run, "abs_rel>1000")
    assert {re.split("[:,]", text)[0] for text in violations} == models.keys() - {"far"}


def test_one_anticorrelated_image_is_scored_under_every_alignment(tmp_path):
    def predict(image):
        depth = read_metres(image)
        return 9 / depth if np.allclose(depth, make_depth_millimetres(0) / 1000) else depth

    models = {"once": veridical.depth_model(output="metres")(predict), "exact": exact}
    run = run_probe(models, write_depth_set(tmp_path / "set", 3), "accuracy")
    assert get_value(run, "failure_rate", "once") == 0
    fitted = get_finding(run, "abs_rel", "once", alignment="disparity", intrinsics="none")
    assert (fitted.n, fitted.value > 0.01) == (3, True)


@pytest.mark.parametrize(
    ("correlations", "expected"),
    [
        ([-0.9], False),
        ([-0.9, -0.9], True),
        ([-0.9, -0.9, 0.9], False),
        ([-0.9, None, None, 0.9], True),
        ([-0.05] * 9, False),
        ([float("nan")] * 3, False),
    ],
)
def test_inversion_requires_two_and_75_percent_anticorrelated_units(correlations, expected):
    results = [
        UnitResult("m", "p", str(index), failure=NEGATIVE_SCALE_FAILURE)
        if correlation is None
        else UnitResult("m", "p", str(index), rows=[{CORRELATION_COLUMN: correlation}])
        for index, correlation in enumerate(correlations)
    ]
    assert bool(find_inversion_error(results, "m", "metres")) == expected
