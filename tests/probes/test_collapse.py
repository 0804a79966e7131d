"""The collapse probe, its stimuli, and its handling of model failures."""

import cv2
import numpy as np
import pytest
from fakes import Spy, blurry, get_finding, get_value, jittery, local, make_scene_image
from PIL import Image
from scipy import stats

import veridical
from veridical.data.options import DataOptions
from veridical.data.registry import open_dataset
from veridical.engine.aggregation import aggregate_findings
from veridical.probes import Sample
from veridical.probes.scrambled.collapse import Collapse
from veridical.stimuli.noise import compute_energy

pytestmark = pytest.mark.usefixtures("skip_report")


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory, skip_report):
    directory = tmp_path_factory.mktemp("run")
    return veridical.audit([blurry, local, jittery], photos, limit=8, out=directory)


def test_per_pixel_model_has_no_error_outside_mask(run):
    assert get_value(run, "output_oracle_recovery", "local") == 1
    assert get_value(run, "outside_error_share", "local") == 0


def test_channel_mean_model_has_collapse_ratio_sqrt_3(run):
    # Strokes darken the three channels equally, while independent noise averages down by sqrt(3).
    assert get_value(run, "collapse_ratio", "local") == pytest.approx(np.sqrt(3), rel=0.02)


def test_stroke_sensitive_model_fails_and_noise_sensitive_model_passes(run):
    failing, passing = (
        get_finding(run, "collapse_ratio", label) for label in ("blurry", "jittery")
    )
    assert (failing.verdict.outcome, passing.verdict.outcome) == ("fails", "passes")
    assert passing.high < 1 < failing.low
    assert get_finding(run, "outside_error_share", "blurry").low > 0.2


def test_findings_can_be_recomputed_from_stored_rows(run):
    rows = run.rows("collapse").query("model == 'blurry'")
    scrambled, noise = rows.rmse_scrambled, rows.rmse_noise
    expected_ratio, expected_test = (
        scrambled.mean() / noise.mean(),
        stats.ttest_rel(scrambled, noise),
    )
    assert get_value(run, "collapse_ratio", "blurry") == pytest.approx(expected_ratio)
    assert get_finding(run, "paired_t_test", "blurry").p_value == pytest.approx(
        expected_test.pvalue
    )
    record = run.record
    recomputed = aggregate_findings(Collapse(), run.rows("collapse"), record.models, record.data)
    assert [(f.value, f.low) for f in recomputed] == [(f.value, f.low) for f in run.finding_list]


def test_bonferroni_correction_counts_all_tests_in_run(run):
    tested = run.findings.dropna(subset="p_value")
    assert set(tested.versus.dropna()) == {"local", "jittery"}
    assert (tested.name == "paired_t_test").sum() == 3
    assert (tested.comparisons == len(tested)).all()
    np.testing.assert_allclose(tested.p_bonferroni, np.minimum(1, tested.p_value * len(tested)))


def test_model_differences_are_paired_on_identical_stimuli(run):
    rows = run.rows("collapse")
    assert (rows.groupby("unit").energy_noise.nunique() == 1).all()
    rmse = rows.pivot(index="unit", columns="model", values="rmse_noise")
    difference = get_finding(run, "rmse_noise", "blurry", versus="jittery")
    assert difference.value == pytest.approx((rmse.blurry - rmse.jittery).mean())
    assert difference.p_value == pytest.approx(stats.ttest_rel(rmse.blurry, rmse.jittery).pvalue)


def test_noise_energy_matches_stroke_energy(run):
    rows = run.rows("collapse")
    np.testing.assert_allclose(rows.energy_noise, rows.energy_scrambled, rtol=0.001)


def test_published_values_require_paper_model_and_default_strength(run):
    other_model, data = run.record.models[0], run.record.data
    paper_model = other_model.model_copy(update={"source": "Intel/dpt-large"})
    published = Collapse(noise="one-shot").find_published(paper_model, data)
    assert published["collapse_ratio"].value == 2.34
    assert Collapse().find_published(other_model, data) == {}
    assert Collapse(alpha=0.4).find_published(paper_model, data) == {}


def test_rmse_difference_between_depth_and_disparity_is_undefined(photos):
    run = veridical.audit([blurry, local.with_options({"output": "metres"})], photos, limit=1)
    difference = get_finding(run, "rmse_noise", "blurry", versus="local")
    assert difference.value is None
    assert difference.reason == "one predicts disparity and the other metres"


def test_three_images_yield_value_without_interval_or_verdict(few_photos):
    ratio = get_finding(veridical.audit(blurry, few_photos), "collapse_ratio")
    assert ratio.value > 1
    assert (ratio.low, ratio.verdict) == (None, None)
    assert "too few" in ratio.reason


def test_stimuli_depend_only_on_seed_and_pixels(few_photos, tmp_path):
    in_directory, single_file, reseeded = Spy(), Spy(), Spy()
    Image.fromarray(make_scene_image(1)).save(tmp_path / "renamed.bmp")
    veridical.audit(in_directory.model, few_photos)
    veridical.audit(single_file.model, tmp_path / "renamed.bmp")
    veridical.audit(reseeded.model, tmp_path / "renamed.bmp", seed=1)
    assert set(single_file.image_bytes) < set(in_directory.image_bytes)
    assert set(single_file.image_bytes) & set(reseeded.image_bytes) == {
        make_scene_image(1).tobytes()
    }


def test_12_megapixel_image_scores_like_its_640x480_copy(tmp_path):
    large = cv2.resize(make_scene_image(3), (4000, 3000), interpolation=cv2.INTER_CUBIC)
    Image.fromarray(large).save("large.jpg", quality=95)
    Image.fromarray(make_scene_image(3)).save("small.png")
    rows = veridical.audit(blurry, tmp_path).rows("collapse").set_index("unit")
    for column in ("mask_coverage", "rmse_scrambled", "energy_scrambled"):
        assert rows[column]["large.jpg"] == pytest.approx(rows[column]["small.png"], rel=0.15)


def test_upscaled_small_image_still_has_edges():
    sample = Sample(make_scene_image(0, (48, 64))).resize_to_area(640 * 480)
    assert Collapse().get_stimuli(sample).mask.mean() > 0.1


def test_each_stimulus_option_has_documented_effect():
    sample = Sample(
        np.maximum(make_scene_image(0), 205 * (make_scene_image(0) > 110).astype(np.uint8))
    )

    def make_stimuli(**options):
        return Collapse.parse(options, prefix="").get_stimuli(sample)

    def compute_darkening(stimuli):
        return sample.image.astype(int) - stimuli.scrambled

    default, literal = make_stimuli(), make_stimuli(algorithm="literal")
    assert compute_darkening(default).max() == 144
    assert compute_darkening(make_stimuli(alpha=0.5)).max() == 90
    assert compute_darkening(literal).max() == 204
    assert (compute_darkening(literal).any(axis=2) == literal.mask).all()
    assert make_stimuli(K=2).mask.sum() < default.mask.sum()
    strong_edges = cv2.Canny(sample.image, 300, 400) > 0
    assert make_stimuli(rotation=0, translation=0, k=99).mask[strong_edges].all()
    one_shot_energy = compute_energy(make_stimuli(noise="one-shot").noisy, sample.image)
    assert 0.7 < one_shot_energy / compute_energy(default.noisy, sample.image) < 0.99
    with pytest.raises(veridical.Skip, match="no edges"):
        make_stimuli(canny_low=5000, canny_high=5000)


def test_paper_seeds_depend_on_index_not_run_seed():
    def make_mask(**fields):
        return Collapse(seeds="paper").get_stimuli(Sample(make_scene_image(0), **fields)).mask

    assert (make_mask(index=3) == make_mask(index=3, seed=9)).all()
    assert (make_mask(index=3) != make_mask(index=4)).any()


@pytest.mark.parametrize(
    ("predict", "message"),
    [
        (lambda image: np.full((9, 9), np.nan), "NaN"),
        (lambda image: np.where(image[..., 0] > 200, np.inf, image[..., 0]), "infinity"),
        (lambda image: np.ones((9, 9)), "a constant"),
        (lambda image: 3.0, "a constant"),
        (lambda image: np.eye(9), "the same map"),
        (lambda image: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_invalid_output_yields_failure_rate_and_no_metrics(photos, predict, message):
    run = veridical.audit([Spy(predict).model, blurry], photos, limit=1)
    failure_rate = get_finding(run, "failure_rate", "spy")
    assert (failure_rate.value, failure_rate.verdict.outcome) == (1, "fails")
    assert message in failure_rate.sentence
    metrics = run.findings.query("model == 'spy' and name != 'failure_rate'")
    assert metrics.value.isna().all()
    assert metrics.reason.notna().all()


def test_one_failure_is_counted_in_all_findings_and_prevents_pass(photos):
    failing_image = make_scene_image(5)

    def predict(image):
        return np.zeros((4, 4)) if np.array_equal(image, failing_image) else jittery(image)

    run = veridical.audit(Spy(predict).model, photos)
    assert (run.findings.failed == 1).all()
    assert get_finding(run, "collapse_ratio").n == 11
    assert get_finding(run, "collapse_ratio").verdict.outcome == "unclear"
    assert run.rows("collapse").dropna(subset="failure").unit.tolist() == ["05.png"]


@pytest.mark.usefixtures("with_report")
def test_corrupt_and_blank_images_are_skipped_and_reported(few_photos):
    (few_photos / "corrupt.jpg").write_text("no")
    Image.new("RGB", (640, 480), "gray").save(few_photos / "wall.png")
    run = veridical.audit([blurry, local], few_photos)
    assert {skipped.unit: skipped.reason for skipped in run.record.skipped} == {
        "corrupt.jpg": "corrupt, or not an image",
        "wall.png": "has no edges to scramble",
    }
    assert (run.findings.n == 3).all()
    assert "wall.png" in run.report.read_text()


@pytest.mark.real_data
def test_mask_coverage_on_nyu_matches_paper(real_data):
    units = open_dataset(real_data / "nyu", DataOptions()).units[::3]
    coverage = np.mean([Collapse().get_stimuli(unit.load()).mask.mean() for unit in units])
    assert coverage == pytest.approx(0.36, abs=0.03)
