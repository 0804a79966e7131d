"""The views probe, and the spatial queries that it and the pairs probe send to VLMs."""

import cv2
import numpy as np
import pytest
from boards import CAMERA, constant, in_feet, make_distance_vlm, oracle, tenth
from corner import decode_room_depth, model, perfect
from fakes import get_finding, get_value, run_probe

import veridical
from veridical.core.model_types import ModelInfo
from veridical.engine.aggregation import aggregate_findings
from veridical.probes import PredictText, TextOutput
from veridical.probes.common.spatial_queries import DistanceQuery, estimate_distances
from veridical.probes.views.probe import Views
from veridical.report.html import write_report
from veridical.stimuli.visual_prompts import MARKER_COLORS, draw_arrow, draw_boxes

pytestmark = pytest.mark.usefixtures("skip_report")

REFUSAL = "I cannot say."
frozen = make_distance_vlm("frozen", lambda distance, _: ("2 m", np.ones(4)))
refusing = make_distance_vlm(
    "refusing", lambda distance, _: f"{distance} m" if distance < 2 else REFUSAL
)
relative = model("relative", lambda image: 3 / decode_room_depth(image) + 1, "disparity")


@pytest.fixture(scope="module")
def run(boards, tmp_path_factory, skip_report):
    models = [oracle, in_feet, tenth, constant]
    return veridical.audit(models, boards, probes="views", out=tmp_path_factory.mktemp("run"))


def has_both_markers(image):
    return all(np.count_nonzero(cv2.inRange(image, color, color)) > 100 for color in MARKER_COLORS)


@pytest.mark.parametrize("label", ["oracle", "in_feet"])
def test_exact_vlm_passes_in_any_length_unit(run, label):
    assert get_value(run, "mae", label) < 0.03
    assert get_value(run, "scale", label) == pytest.approx(1, abs=0.01)
    assert get_value(run, "support_ratio", label) == pytest.approx(1, abs=0.2)
    assert get_finding(run, "mae", label).verdict.outcome == "passes"
    for change in ("moved box", "other scene", "blank"):
        assert get_value(run, "evidence_slope", label, change=change) == pytest.approx(1, abs=0.06)


def test_scaled_responses_get_wrong_scale_verdict(run):
    assert get_value(run, "scale", "tenth") == pytest.approx(10, rel=0.01)
    assert get_value(run, "mae_calibrated", "tenth") < 0.03 < 1.5 < get_value(run, "mae", "tenth")
    assert "wrong scale" in get_finding(run, "mae", "tenth").verdict.text


def test_constant_responses_get_collapse_verdict(run):
    ground_truth = run.rows("views").query("model == 'constant' and change == 'none'")["truth"]
    mae = np.abs(ground_truth - 2).mean()
    bin_fractions = (ground_truth / 0.1 + 1e-9).round().value_counts(normalize=True)
    expected = {
        "mae": mae,
        "ess": mae,
        "top1_mass": 1,
        "effective_support": 1,
        "track_spread": 0,
        "evidence_slope": 0,
        "constant_mae": (ground_truth - ground_truth.median()).abs().mean(),
        "truth_effective_support": 1 / (bin_fractions**2).sum(),
    }
    assert {name: get_value(run, name, "constant") for name in expected} == pytest.approx(expected)
    assert get_value(run, "unchanged_share", "constant", change="blank") == 1
    assert get_finding(run, "mae", "constant").verdict.text.startswith("Consistent yet wrong")
    assert get_finding(run, "mae", "constant").clusters == 8
    assert get_value(run, "decision_collapse", "constant") > 0.8


def test_findings_can_be_recomputed_from_stored_rows(run):
    recomputed = aggregate_findings(Views(), run.rows("views"), run.record.models, run.record.data)
    assert [f.value for f in recomputed] == pytest.approx([f.value for f in run.finding_list])


def test_report_contains_all_charts(run):
    assert write_report(run).read_text().count('alt="Chart:') == len(Views().section.charts)


def test_unparsed_responses_are_stored_and_excluded_from_comparisons(boards):
    run = run_probe([refusing, frozen], boards, "views", changed_views=1)
    rows = run.rows("views").query("model == 'refusing' and change == 'none'")
    parse_rate = (rows["reply"] != REFUSAL).mean()
    assert 0 < get_value(run, "parse_rate", "refusing") == parse_rate < 0.8
    assert f"Only {parse_rate:.1%} of its" in get_finding(run, "mae", "refusing").sentence
    assert set(rows["unparsed"].dropna()) == {"refused"}
    assert get_value(run, "mae", "refusing") < 0.03
    assert get_finding(run, "mae", "refusing", "frozen").n == rows["answer"].count()
    assert get_finding(run, "top1_mass", "refusing", "frozen").n == rows["answer"].count()
    collapse = get_finding(run, "representation_collapse", "frozen")
    assert (collapse.value, collapse.n) == (1, 24 * 6)
    assert collapse.low < 0.8


def test_depth_model_distances_come_from_backprojection(boards):
    run = run_probe([perfect, relative], boards, "views", limit=4)
    assert run.rows("views")["unit"].nunique() == 4
    assert max(get_value(run, "mae", "perfect"), get_value(run, "mae", "relative")) < 0.04
    assert "aligned to the ground truth" in get_finding(run, "mae", "relative").sentence
    assert "aligned" not in get_finding(run, "mae", "perfect").sentence


@pytest.mark.usefixtures("with_report")
def test_ground_truth_in_few_bins_yields_no_verdict(boards):
    run = run_probe(constant, boards, "views", bin_width=1, changed_views=1)
    assert get_finding(run, "mae").verdict.text.startswith("No verdict: the true distances")


def test_vlm_default_suite_is_views_and_pairs():
    marker_checks = []

    @veridical.vision_language_model
    def always_a(image, prompt):
        marker_checks.append(has_both_markers(image))
        return "A" if "closer" in prompt else "1 m"

    run = veridical.audit(always_a, options={"pairs.ablations": "none"})
    assert {probe.name for probe in run.record.probes} == {"views", "pairs"}
    assert all(marker_checks)
    # The labels are shuffled, so a constant "A" selects each point about equally often.
    assert 0.3 < (run.rows("pairs")["answer"] == "a").mean() < 0.7
    with pytest.raises(veridical.InputError, match="collapse cannot run: it is for depth models"):
        veridical.audit(always_a, probes="collapse")


def test_exact_vlm_has_pair_accuracy_1(corners):
    @veridical.vision_language_model
    def exact(image, prompt, regions):
        a, b = (decode_room_depth(image[top + 5, left + 5]) for left, top, _, _ in regions)
        return "Point A is closer." if a < b else "A is farther."

    run = run_probe(exact, corners, "pairs", limit=2, categories="normal")
    assert get_value(run, "pair_accuracy") == 1
    assert get_value(run, "pair_accuracy", transform="rotated") == 1
    assert get_value(run, "parse_rate") == 1


def test_identical_boxes_have_both_labels_visible():
    image = draw_boxes(np.zeros((240, 320, 3), np.uint8), [(0, 0, 320, 240), (0, 0, 320, 240)])
    assert has_both_markers(image[222:, :40])


def test_arrow_marker_model_is_queried_for_ray_length_of_each_region():
    arrow_offsets = {(0, -n) for n in range(1, 6)} | {(n, -abs(n) - 1) for n in (-2, -1, 1, 2)}

    def respond(request):
        image = request.frame.image
        red_pixels = np.argwhere(image[..., 0] == 255)
        tip = red_pixels[red_pixels[:, 1].argmax()] + (0, 1)
        assert {*map(tuple, red_pixels - tip)} == arrow_offsets
        assert image.shape == (900, 1200, 3)
        ray = CAMERA.rescale((240, 320), (900, 1200)).backproject_pixel(*tip[::-1])
        return TextOutput(f"<think>3</think><answer>{4 * np.linalg.norm(ray)}</answer>")

    model_info = ModelInfo("text", {}, marks="arrow")
    predict = PredictText(model_info, lambda requests: [*map(respond, requests)])
    masks, image = np.zeros((2, 240, 320), bool), np.zeros((240, 320, 3), np.uint8)
    masks[0, 100, 60] = masks[1, 100, 260] = True
    (estimate,) = estimate_distances(predict, [DistanceQuery(image, CAMERA, (), tuple(masks))], "")
    assert estimate.metres == pytest.approx(4, abs=0.01)
    assert draw_arrow(image, CAMERA, (0, 239)).any()
