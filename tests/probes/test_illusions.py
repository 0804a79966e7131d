"""The illusions probe, and audits of the built-in sample, which has rendered scenes."""

import shutil

import numpy as np
import pytest
from fakes import bent, blurry, get_finding, get_value, run_probe
from hypothesis import given
from hypothesis import strategies as st

import veridical
from veridical import Camera
from veridical.data.builtin import RENDERED_DIRECTORY
from veridical.data.options import DataOptions
from veridical.data.registry import open_dataset
from veridical.geometry.novel_view import render_orbit_view
from veridical.metrics.illusion import compute_illusion_score
from veridical.probes.illusions import Illusions
from veridical.report.html import write_report

pytestmark = pytest.mark.usefixtures("skip_report")

TWIN_UNITS = [
    unit for unit in open_dataset(RENDERED_DIRECTORY, DataOptions()).units if unit.has("twin")
]
PANEL_DIRECTORY = RENDERED_DIRECTORY / "panel-7-0000"


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    root = tmp_path_factory.mktemp("twins")
    for scene in {unit.scene for unit in TWIN_UNITS}:
        shutil.copytree(RENDERED_DIRECTORY / scene, root / scene)
    return root


@pytest.fixture(scope="module")
def twin_samples():
    """The samples with a twin. An illusion follows its control, which may have the same image."""
    samples = (unit.load({"twin"}) for unit in TWIN_UNITS)
    return sorted(samples, key=lambda sample: sample.related["twin"].record.role)


def make_interpolating_model(samples, fraction, output):
    """Return a model whose disparity is `fraction` of the way from the true to the depicted one.

    If several of `samples` have the same image, the last one is used.
    """
    disparities = {}
    for sample in samples:
        depicted = np.where(np.isnan(sample.depicted_depth), sample.depth, sample.depicted_depth)
        disparity = (1 - fraction) / sample.depth + fraction / depicted
        disparities[sample.image.tobytes()] = np.nan_to_num(disparity, nan=0.1)

    def predict(image):
        disparity = disparities[image.tobytes()]
        return 3 * disparity + 1 if output == "disparity" else 2 / disparity

    return veridical.depth_model(predict, output=output)


def make_ramp_model(brightness_weight):
    """Return a model whose disparity increases with y, plus a little with brightness."""

    def predict(image):
        return np.linspace(1, 2, len(image))[:, None] + brightness_weight * image.mean(axis=2)

    return veridical.depth_model(predict, output="disparity")


@pytest.mark.parametrize(("fraction", "output"), [(0, "disparity"), (1, "metres"), (0.3, "depth")])
def test_score_equals_interpolation_fraction(twins, twin_samples, fraction, output):
    run = run_probe(make_interpolating_model(twin_samples, fraction, output), twins, "illusions")
    scores = [f.value for f in run.finding_list if f.name == "fooled"]
    assert scores == pytest.approx([fraction] * (1 + 14), abs=0.002)
    rows = run.rows("illusions")
    unclipped = rows.loc[rows["deceives"], "unclipped"].tolist()
    assert unclipped == pytest.approx([fraction] * 14, abs=0.002)
    group = {"illusion": "alcove", "view": "aligned", "meaning": "prior"}
    assert get_value(run, "control", **group) == pytest.approx(1 - fraction, abs=0.002)
    assert get_value(run, "twin_difference", **group) == 0
    assert "prior" in get_finding(run, "fooled", **group).sentence
    # The headline excludes priors and mirrors, which are not errors.
    assert (get_finding(run, "fooled").n, get_finding(run, "prior").n) == (6, 5)
    assert run.record.models[0].passes.made == len(TWIN_UNITS) - 4


@given(st.floats(-1, 2), st.floats(-0.05, 0.05))
def test_score_is_invariant_to_disparity_offset(fraction, offset):
    ground_truth = np.full((60, 80), 2, np.float32)
    depicted = ground_truth.copy()
    depicted[20:40, 20:50] = np.linspace(3, 6, 30)
    disparity = (1 - fraction) / ground_truth + fraction / depicted + offset
    score = compute_illusion_score(disparity, ground_truth, depicted)
    assert score == pytest.approx(fraction, abs=1e-4)


def test_shape_only_score_is_0_for_correct_shape_at_wrong_distance():
    ground_truth = np.full((60, 80), 2, np.float32)
    depicted = ground_truth.copy()
    ground_truth[20:40, 20:50], depicted[20:40, 20:50] = np.linspace(6, 9, 30), 5
    too_near = 1 / ground_truth + 0.1 * (ground_truth > 2)
    assert compute_illusion_score(too_near, ground_truth, depicted) > 1
    shape_score = compute_illusion_score(too_near, ground_truth, depicted, shape_only=True)
    assert shape_score == pytest.approx(0, abs=1e-4)


@pytest.mark.usefixtures("with_report")
def test_images_without_twins_yield_gallery_and_no_metrics(few_photos):
    run = run_probe(blurry, few_photos, "illusions", gallery=2)
    grids = run.read_visualizations("illusions").strips
    captions = [[panel.caption for panel in grid.panels[0]] for grid in grids]
    assert captions == [["Image", "Prediction", "3D view"]] * 2
    assert list(run.findings["name"]) == ["failure_rate"]
    assert run.record.models[0].passes.made == 2


def test_report_shows_all_human_baselines():
    page = write_report(run_probe(make_ramp_model(0), "sample", "illusions", gallery=1)).read_text()
    for baseline in Illusions().section.human_baselines:
        assert f"<h3>{baseline.situation}</h3>" in page


def test_orbit_view_shifts_near_object_against_background():
    image, depth = np.zeros((120, 160, 3), np.uint8), np.full((120, 160), 4, np.float32)
    image[50:70, 70:90], depth[50:70, 70:90] = 255, 3
    view = render_orbit_view(image, depth, Camera.from_field_of_view(60, (120, 160)), degrees=30)
    _, x = np.nonzero(view[..., 0] == 255)
    assert len(x) > 100
    assert x.mean() < 68


def test_real_and_rendered_images_get_separate_findings():
    model = make_ramp_model(1e-4)
    run = veridical.audit(model)
    assert (run.record.data.chosen, run.record.data.rendered) == (18, 8)
    assert get_finding(run, "collapse_ratio").n == 10
    real, rendered = get_finding(run, "abs_rel"), get_finding(run, "abs_rel", images="rendered")
    rows = run.rows("accuracy").set_index("unit")
    assert (real.n, real.value) == (1, pytest.approx(rows.loc["motorcycle", "abs_rel"]))
    assert rendered.value == pytest.approx(rows.loc[rows["rendered"], "abs_rel"].mean())
    assert rendered.sentence.endswith("These images are rendered.")
    assert veridical.explain(run, models=model).table["n"].max() == 1


def test_failure_on_real_images_is_not_replaced_by_rendered_result():
    @veridical.depth_model(output="disparity")
    def fixed_height(image):
        return np.linspace(1, 2, 480)[:, None] + np.zeros((len(image), 8))  # Raises unless H = 480.

    run = veridical.audit(fixed_height, probes="accuracy")
    assert get_finding(run, "abs_rel").reason == "the model failed on every input"
    assert get_finding(run, "abs_rel", images="rendered").n == 8


@pytest.mark.usefixtures("with_report")
def test_builtin_sample_yields_rows_and_report_for_all_relative_depth_probes():
    run = veridical.audit(make_ramp_model(1e-3), probes="all", limit=1)
    assert set(run.record.not_run) == {"segmentation", "focal", "measuring"}
    assert all(len(run.rows(probe.name)) for probe in run.record.probes if probe.name != "posters")
    assert run.report.is_file()


@pytest.mark.usefixtures("with_report")
def test_builtin_sample_has_wall_for_posters():
    # The room that `limit=1` selects has no free wall.
    assert len(run_probe(make_ramp_model(1e-3), "sample", "posters", limit=2).rows("posters"))


@pytest.mark.parametrize(
    ("file_name", "old", "new", "message"),
    [
        ("twins.csv", "glass,matte", "glass,mat", "line 5: no frame is named mat"),
        ("twins.csv", "control", "contrl", "line 2: role"),
        ("twins.csv", "glass,matte", "screen,matte", "frame screen is listed twice"),
        ("pairs.jsonl", '"closer":"a"', '"closer":"c"', "closer = 'c'"),
        ("pairs.jsonl", "rgb/glass", "rgb/other", "references rgb/other.jpg"),
        ("pairs.jsonl", "{", "", "line 1: it is not a JSON object"),
        ("dataset.toml", "depicted_depth", "#", "twins needs depth and depicted_depth"),
    ],
)
def test_invalid_twins_or_pairs_file_raises(tmp_path, file_name, old, new, message):
    directory = shutil.copytree(PANEL_DIRECTORY, tmp_path / "panel")
    (directory / file_name).write_text((directory / file_name).read_text().replace(old, new))
    with pytest.raises(veridical.InputError, match=message):
        run_probe(bent, directory, "illusions")


def test_spreadsheet_export_of_twins_table_yields_same_records(tmp_path):
    def load_records(root):
        units = open_dataset(root, DataOptions()).units
        return [unit.load({"twin"}).related["twin"].record for unit in units]

    directory = shutil.copytree(PANEL_DIRECTORY, tmp_path / "panel")
    table = (directory / "twins.csv").read_text().upper().replace(",", " ; ")
    (directory / "twins.csv").write_text(f"My twins\n\n{table};;\n")
    assert load_records(directory) == load_records(PANEL_DIRECTORY)
