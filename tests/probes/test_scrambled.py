"""The Scrambled Edges probes other than collapse and reprojection, on models with known errors."""

import re
from typing import get_args

import cv2
import numpy as np
import pandas as pd
import pytest
from fakes import (
    Spy,
    blurry,
    get_finding,
    get_value,
    grey,
    local,
    make_blurred_image,
    pin_range,
    run_probe,
)
from PIL import Image

import veridical
from veridical.engine.aggregation import aggregate_findings
from veridical.probes import Sample
from veridical.probes.scrambled.ladder import Ladder
from veridical.probes.scrambled.long_tail import LongTail
from veridical.probes.scrambled.perturbations import Perturbation, apply_perturbation
from veridical.probes.scrambled.stimulus import ScramblingOptions
from veridical.report.html import write_report

pytestmark = pytest.mark.usefixtures("skip_report")

IMAGES = [make_blurred_image(seed) for seed in range(8)]


def compute_depth(image):
    """Return a depth that increases with brightness, plus a small slope, (H, W)."""
    return 1 + grey(image) / 64 + np.linspace(0, 0.01, 640, dtype=np.float32) ** 2


def find_clean_image(image):
    """Return the one of `IMAGES` that `image` is a perturbed copy of."""
    thumbnail = image[::8, ::8].astype(int)

    def compute_distance(candidate):
        difference = np.abs(candidate[::8, ::8] - thumbnail)
        return np.median(difference) + difference.mean()

    return min(IMAGES, key=compute_distance)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for index, image in enumerate(IMAGES):
        Image.fromarray(image).save(root / f"{index}.png", compress_level=1)
        np.save(root / f"{index}.npy", compute_depth(image))
    (root / "dataset.toml").write_text('images = "*.png"\ndepth = "*.npy"\ndepth_unit = "m"')
    return root


@veridical.depth_model(output="disparity")
def averaging(image):
    """Infer depth from local brightness, so that every stroke becomes a depth edge."""
    return 1 / compute_depth(cv2.GaussianBlur(image, (0, 0), 1.5))


@veridical.depth_model(output="disparity")
def invariant(image):
    """Return the clean image's ground truth. Only one corner pixel depends on the perturbation."""
    disparity = 1 / compute_depth(find_clean_image(image))
    disparity[-1, -1] = 0.3 + image.mean() / 1e4
    return disparity


@veridical.depth_model(output="segments")
def thresholding(image):
    return (cv2.blur(grey(image), (3, 3)) < 90)[::2, ::2]


# In `data`, bright is far, so the output of `blurry` is depth there.
blurry_depth = blurry.with_options({"output": "depth"})


def test_ladder_conditions_share_random_draws_and_match_areas():
    sample = Sample(IMAGES[0])
    images, stimuli = Ladder().make_ladder_images(sample), ScramblingOptions().get_stimuli(sample)
    assert np.array_equal(images["scrambled"], stimuli.scrambled)
    for condition, options in {
        "position": {"rotation": 0},
        "direction": {"translation": 0},
    }.items():
        expected = ScramblingOptions(**options).get_stimuli(sample).scrambled
        assert np.array_equal(images[condition], expected)
    changed = {name: (image != sample.image).any(axis=2) for name, image in images.items()}
    assert changed["occluder"].sum() == pytest.approx(changed["scrambled"].sum(), abs=3)
    assert not (changed["mask-matched"] & ~stimuli.mask).any()
    assert not (changed["edge-shaped"] & ~changed["darkening"]).any()
    assert np.array_equal(changed["t-junctions"], changed["darkening"])
    difference = images["t-junctions"].astype(int) - sample.image
    assert (difference.min(), difference.max()) == (-120, 120)


def test_ladder_ratios_of_per_pixel_model_follow_energy(data):
    run = run_probe(local, data, "ladder", limit=3)
    rows = run.rows("ladder")
    assert rows["condition"].nunique() == 10
    for condition in ("darkening", "position", "direction", "scrambled", "occluder", "prolonged"):
        # The model averages three channels, whose noise is independent and whose darkening is not.
        expected = get_value(run, "energy_ratio", condition=condition) * 3**0.5
        ratio = get_value(run, "collapse_ratio", condition=condition)
        assert ratio == pytest.approx(expected, rel=0.03)
    assert get_value(run, "collapse_ratio", condition="high-pass-noise") == 1
    assert get_value(run, "occluder_ratio") == pytest.approx(1, abs=0.06)
    means = rows.groupby("condition")["rmse"].mean()
    additive = means["position"] + means["direction"] - means["darkening"]
    assert get_value(run, "additivity") == pytest.approx(means["scrambled"] / additive)


def test_edge_adoption_is_at_chance_only_for_invariant_model(data):
    models = [averaging, invariant]
    run = run_probe(models, data, "sensitivity", k_values="5", alpha_values="0.05, 0.8")
    adoption = get_finding(run, "adoption_rate", "averaging")
    assert get_value(run, "excess_adoption", "invariant") == pytest.approx(0, abs=0.002)
    assert adoption.value > 0.7
    assert adoption.verdict.outcome == "fails"
    assert get_finding(run, "adoption_rate", "invariant").verdict.outcome == "unclear"
    faint, dark = (get_value(run, "adoption_rate", "averaging", alpha=a) for a in (0.05, 0.8))
    assert faint < dark == adoption.value
    default_coverage = get_value(run, "mask_coverage", "invariant", alpha=0.8)
    assert get_value(run, "mask_coverage", "invariant", k=5) < default_coverage
    # With several models, each metric has a table with one column per model.
    page = write_report(run).read_text()
    assert re.search(r"Collapse ratio, by alpha</th>\s*<th>averaging</th><th>invariant</th>", page)


def test_repair_oracles_fully_recover_per_pixel_model(data):
    run = veridical.audit(local, data, probes=["repair", "collapse"], limit=2)
    assert get_value(run, "recovery", method="input-oracle") == 1
    assert get_value(run, "recovery", method="output-oracle") == 1
    mask_coverage = get_value(run, "mask_coverage")
    assert get_value(run, "detection_coverage", method="output-oracle") == mask_coverage
    assert get_value(run, "recovery", method="guard") == get_value(run, "guard_recovery") > 0.7
    assert get_value(run, "detection_recall", method="guard") > 0.9
    assert get_value(run, "clean_rmse", method="guard") == 0
    assert get_value(run, "detection_coverage", method="blur") == 0
    assert get_value(run, "clean_rmse", method="blur") > 0
    assert get_value(run, "error_perturbed", distance="inside") > 0.1
    assert get_value(run, "error_perturbed", distance="1-4") == 0
    assert get_value(run, "error_noise", distance="1-4") > 0


def test_error_outside_mask_limits_output_oracle_recovery(data):
    options = {"repair.methods": "output-oracle"}
    run = veridical.audit(blurry, data, probes=["repair", "collapse"], limit=2, options=options)
    recovery = get_value(run, "recovery", method="output-oracle")
    assert recovery == pytest.approx(get_value(run, "output_oracle_recovery"))
    assert recovery < 0.7
    errors = [get_value(run, "error_perturbed", distance=d) for d in ("inside", "9-16", "33-64")]
    assert errors == sorted(errors, reverse=True)
    assert run.record.models[0].passes.made == 2 * 3


def test_perturbation_kinds_produce_distinct_images():
    sample, images, masks = Sample(IMAGES[0]), {}, {}
    for kind in get_args(Perturbation):
        images[kind], masks[kind] = apply_perturbation(sample, ScramblingOptions(), kind)
    assert len({image.tobytes() for image in images.values()}) == len(images)
    assert masks["thin"].sum() < masks["scrambled"].sum() < masks["wide"].sum()
    assert (images["bright"] >= sample.image).all()


def test_priors_score_real_edges_above_scrambled_without_model_calls(data):
    spy = Spy()
    run = run_probe(spy.model, data, "priors")
    assert not spy.images
    assert get_value(run, "g_score", edges="clean") > 0.99
    assert get_value(run, "false_edge_ratio", edges="clean") < 0.01
    chance = get_value(run, "g_score_by_chance")
    assert get_value(run, "g_score", edges="scrambled") == pytest.approx(chance, abs=0.1)
    assert get_value(run, "p_score", edges="scrambled") < 0.2
    assert get_value(run, "p_score_as_shown", edges="scrambled") > 0.8
    assert get_finding(run, "g_score_gap").verdict.outcome == "passes"


def test_structure_scores_of_invariant_model_are_perfect(data):
    run = run_probe(invariant, data, "structure", limit=1)
    group = {"alignment": "right", "condition": "scrambled"}
    assert get_value(run, "truth_abs_rel", **group) == pytest.approx(0, abs=1e-4)
    assert get_value(run, "ssim", **group) == pytest.approx(1, abs=1e-3)
    assert get_value(run, "edge_f1", **group) == pytest.approx(1, abs=0.01)
    assert get_value(run, "planarity_error_change") == pytest.approx(0, abs=0.01)
    # The paper's alignment scales disparity as if it were depth, so even an exact one scores badly.
    assert get_value(run, "truth_abs_rel", alignment="paper", condition="clean") > 0.3


def test_structure_detects_boundary_loss_of_stroke_sensitive_model(data):
    run = run_probe(averaging, data, "structure")
    assert get_value(run, "edge_f1_change") < -0.3
    assert get_finding(run, "normal_variance_change").low > 0
    verdict = get_finding(run, "normal_collapse_ratio").verdict
    assert verdict.text == "Loses depth boundaries, and the RMSE shows it too"
    assert "as in the paper" in get_finding(run, "truth_rmse_change", alignment="paper").sentence


def test_structure_without_ground_truth_reports_only_shape_metrics(photos):
    run = run_probe(blurry, photos, "structure", limit=1)
    assert get_value(run, "normal_collapse_ratio") > 1
    assert "edge_f1" not in set(run.findings["name"])


def test_sparse_ground_truth_yields_errors_but_no_edge_metrics(data, tmp_path):
    (root := tmp_path / "sparse").mkdir()
    is_valid = np.random.default_rng(0).random((480, 640)) < 0.05
    Image.fromarray(IMAGES[0]).save(root / "0.png")
    np.save(root / "0.npy", compute_depth(IMAGES[0]) * is_valid)
    (root / "dataset.toml").write_text((data / "dataset.toml").read_text())
    run = veridical.audit(averaging, root, probes=["structure", "priors", "long-tail"])
    assert get_value(run, "truth_rmse_change") > 0
    assert get_value(run, "edge_f1_change") is None
    assert {skipped.probe for skipped in run.record.skipped} == {"priors", "long-tail"}


@pytest.mark.usefixtures("with_report")
def test_long_tail_excess_needs_8_images_and_recovers_doubled_ratio(data):
    run = run_probe(blurry_depth, data, "long-tail", limit=2)
    assert "fewer than 8" in get_finding(run, "glass_excess").reason
    assert "Highest motion-blur scores for" in run.report.read_text()

    rng, rows = np.random.default_rng(0), []
    subsets = ("reflection", "shadow", "glass", "motion-blur")
    for unit, scores in enumerate(rng.random((200, 4))):
        noise = rng.uniform(0.04, 0.06)
        scrambled = noise * rng.normal(2, 0.1) * (2 if scores[1] > 0.75 else 1)
        common = {"model": "blurry", "unit": unit, "cluster": unit, "failure": None}
        common |= {"rmse_noise": noise, "rmse_scrambled": scrambled}
        for subset, score in zip(subsets, scores, strict=True):
            column = f"{subset.replace('-', '_')}_score"
            rows.append(common | {"subset": subset, "score": score, column: score})
    table = LongTail().analysis.finalize_rows(pd.DataFrame(rows))
    assert (table["part"] == "top").sum() == 4 * 50
    findings = aggregate_findings(LongTail(), table, run.record.models, run.record.data)
    by_name = {f.name: f for f in findings}
    assert by_name["shadow_excess"].value == pytest.approx(1, abs=0.15)
    assert by_name["glass_excess"].low < 0 < by_name["glass_excess"].high


@pytest.mark.usefixtures("with_report")
def test_default_suite_assigns_probes_by_model_kind(data):
    run = veridical.audit([thresholding, averaging], data, limit=1)
    assert run.findings.groupby("probe")["model"].agg(set).to_dict() == {
        "segmentation": {"thresholding"},
        "accuracy": {"averaging"},
        "collapse": {"averaging"},
    }
    noise, scrambled = (
        get_value(run, "pixel_deviation", condition=condition)
        for condition in ("noise", "scrambled")
    )
    assert get_value(run, "deviation_ratio") == pytest.approx(scrambled / noise)
    assert scrambled > 0.03 > noise
    assert len(veridical.explain(run, models=[averaging]).table) > 1


def test_default_suite_does_not_list_other_model_kinds_as_not_run(data):
    assert not veridical.audit(blurry_depth, data, limit=1).record.not_run


def test_probe_for_other_model_kind_raises(data):
    with pytest.raises(veridical.InputError, match="segmentation cannot run: it is for segm"):
        veridical.audit(blurry, data, probes="segmentation")
    with pytest.raises(veridical.InputError, match="thresholding cannot take ladder: it is for d"):
        veridical.audit([blurry, thresholding], data, probes="ladder")


def test_all_probes_predict_each_distinct_image_once(data):
    spy = Spy(lambda image: pin_range(grey(image)))
    run = veridical.audit(spy.model, data, probes="all", limit=1)
    # The image, 10 conditions, 6 further settings with their noise, 4 defended images, the image
    # after blur and after dark-strokes, 7 view transforms, 8 posters, and 3 ablations each of the
    # image and of one poster.
    assert len(spy.images) == len(set(spy.image_bytes)) <= 1 + 10 + 12 + 4 + 2 + 7 + 8 + 6
    expected_not_run = {"focal", "measuring", "reprojection", "segmentation", "views"}
    assert set(run.record.not_run) == expected_not_run
    changes = veridical.compare(run, run).table
    assert set(changes["probe"]) >= {"ladder", "repair", "sensitivity", "structure"}
    assert not changes["difference"].dropna().any()


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("sensitivity.k_values", "5,x", "k_values.1 = 'x'"),
        ("sensitivity.alpha_values", "0.2 3", "less than or equal to 1"),
        ("repair.methods", "gaurd", "'guard'"),
        ("repair.methods", "", "at least 1"),
    ],
)
def test_invalid_list_option_raises(data, option, value, message):
    with pytest.raises(veridical.InputError, match=message):
        run_probe(local, data, option.split(".")[0], **{option: value})
