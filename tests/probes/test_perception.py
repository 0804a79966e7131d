"""The surfaces, focal, measuring, uncertainty and posters probes, on analytic rooms."""

from functools import cache

import cv2
import numpy as np
import pytest
from corner import (
    CAMERA,
    MIRROR,
    MIRROR_REGION,
    POLE,
    SIZE,
    WALL,
    corner,
    decode_room_depth,
    decode_zoom,
    encode_room_image,
    model,
    perfect,
)
from fakes import bent, get_finding, get_value, run_probe
from hypothesis import given
from hypothesis import strategies as st

import veridical
from veridical.core.hashing import hash_array
from veridical.data.options import DataOptions
from veridical.data.registry import open_dataset
from veridical.metrics.pixel_attributes import is_thin
from veridical.probes.perception.focal import ZOOMS
from veridical.report.html import write_report
from veridical.stimuli import posters
from veridical.stimuli.view_transforms import ViewTransform

pytestmark = pytest.mark.usefixtures("skip_report")


@cache
def render_room(seed):
    """Return the surface depth and the clean image of a room. Callers must not modify them."""
    depth = corner(seed)[0]
    return depth, encode_room_image(depth, seed)


def look_up_room(image):
    """Return `render_room` for the seed that is encoded in the green channel of `image`."""
    return render_room(int(image[-1, 0, 1]) - 90)


def predict_sensor_depth(image):
    """Return the depth that the sensor measures, which lies behind the mirror."""
    depth = decode_room_depth(image)
    depth[MIRROR_REGION] *= 1.6
    return depth


@veridical.depth_model(output="metres")
def unstable(image):
    """Add noise on the left wall only, with a different seed for each input."""
    noise = np.random.default_rng(int(image.sum())).normal(size=SIZE)
    return decode_room_depth(image) * (1 + 0.2 * (image[..., 2] < 55) * noise.clip(-2, 2))


@veridical.depth_model(output="metres")
def invariant(image):
    """Return the room's surface depth, whatever is pasted on its walls."""
    return look_up_room(image)[0].copy()


def test_surfaces_recovers_injected_mirror_error_factor(corners):
    @veridical.depth_model(output="disparity")
    def noisy(image):
        rng = np.random.default_rng(int(image[0, 0, 1]))
        error = 0.03 * rng.uniform(0.8, 1.25) * rng.lognormal(0, 0.2, SIZE)
        error[MIRROR_REGION] *= 3
        return 1 / (predict_sensor_depth(image) * (1 + (error - 0.01) * rng.choice([-1, 1], SIZE)))

    run = run_probe(noisy, corners, "surfaces")
    assert get_value(run, "error_factor", attribute="mirror") == pytest.approx(3, rel=0.1)
    assert get_value(run, "error_factor", attribute="low texture") == pytest.approx(1, abs=0.1)
    assert get_finding(run, "ordinary_error").verdict.text.endswith("for: mirror")
    assert get_value(run, "plane_error", surface="mirror") == pytest.approx(0.6, abs=0.02)
    assert get_value(run, "signed_error", surface="mirror") == pytest.approx(0, abs=0.06)
    page = write_report(run).read_text()
    assert "literature, not measured here" in page
    assert "Bertamini" in page


def test_prediction_on_mirror_plane_has_sensor_error_but_no_plane_error(corners):
    run = run_probe(perfect, corners, "surfaces", limit=2)
    assert get_value(run, "plane_error", surface="mirror") < 0.01
    assert get_value(run, "planarity", surface="mirror") < 1e-4
    assert get_value(run, "signed_error", surface="mirror") == pytest.approx(1 / 1.6 - 1, abs=0.01)
    assert get_value(run, "sensor_coverage") == pytest.approx(1 - 1600 / 640 / 480)
    assert get_value(run, "sensor_coverage", **{"class": "floor"}) == 1
    assert {"under 2 m", "2 to 4 m", "over 4 m"} < set(run.rows("surfaces")["distance"])


def test_masked_error_excludes_mirror_error(corners):
    _, sensor_depth, _ = corner(0)
    sensor = model("sensor", lambda image: sensor_depth)
    run = run_probe(sensor, corners, "surfaces", limit=1, **{"data.frames": ":1"})
    assert get_value(run, "plane_error", surface="mirror") == pytest.approx(0.6, abs=0.01)
    assert get_value(run, "masked_error", surface="mirror") < 0.001


def test_surfaces_ignores_errors_outside_protocol_crop(corners):
    @veridical.depth_model(output="metres")
    def wrong_at_top(image):
        depth = decode_room_depth(image)
        depth[:40] *= 0.5
        return depth

    uncropped = run_probe(wrong_at_top, corners, "surfaces", limit=1)
    cropped = run_probe(wrong_at_top, corners, "surfaces", limit=1, protocol="nyu")
    assert get_value(cropped, "ordinary_error") < 0.005
    assert get_value(uncropped, "ordinary_error") > 0.05


def test_surfaces_without_labels_reports_label_free_attributes(rooms):
    run = run_probe(bent, rooms, "surfaces", limit=2)
    attributes = {f.group["attribute"] for f in run.finding_list if f.name == "error_factor"}
    assert {"near", "far"} <= attributes <= {"near", "far", "dark", "low texture", "medium texture"}


def test_is_thin_selects_only_narrow_segments():
    labels = corner(0)[2].astype(np.int32)
    thin_mask = is_thin(labels)
    assert thin_mask[110:290, 600:603].all()
    assert not thin_mask[(labels != POLE) & (labels != WALL)].any()


@given(st.floats(0.4, 2.5), st.floats(0, 1), st.floats(0, 1), st.booleans())
def test_view_transform_maps_image_and_camera_consistently(zoom, x, y, is_mirrored):
    transform, size = ViewTransform(zoom, (x, y), is_mirrored), (120, 160)
    camera = veridical.Camera(130, 130, 70, 65)
    rays = camera.backproject_depth(np.ones(size, np.float32))
    image = transform.transform_image((128 + 150 * rays.clip(max=0.8)).round().astype(np.uint8))
    new_rays = transform.transform_camera(camera, size).backproject_depth(np.ones(size, np.float32))
    new_rays[..., 0] *= -1 if is_mirrored else 1
    interior = cv2.erode(image[..., 2], np.ones((5, 5)), borderValue=0) == 248
    assert np.abs(image[..., :2] - (128 + 150 * new_rays[..., :2]))[interior].max() < 1.2
    restored = transform.restore_map(np.ascontiguousarray(new_rays[..., 1]))
    assert np.nanmedian(np.abs(restored - rays[..., 1])) < 1e-3


def test_focal_passes_exact_model_and_fails_size_based_model(corners):
    @veridical.depth_model(output="metres")
    def size_based(image, camera=None):
        return decode_room_depth(image) * (camera.fx if camera else 520) / (
            520 * decode_zoom(image)
        ), 520

    run = run_probe([perfect, size_based], corners, "focal", zooms="0.5,2")
    assert get_finding(run, "zoom_exponent", "perfect").verdict.outcome == "passes"
    assert get_finding(run, "zoom_exponent", "size_based").verdict.outcome == "fails"
    assert get_value(run, "zoom_exponent", "size_based") == pytest.approx(-1, abs=0.02)
    for zoom in (0.5, 1, 2):
        for label, focal, expected in [
            ("perfect", "own", 1),
            ("size_based", "own", 1 / zoom),
            ("size_based", "true", 1),
            ("size_based", "wrong", 1 / zoom),
        ]:
            scale = get_value(run, "scale", label, focal=focal, zoom=zoom)
            assert scale == pytest.approx(expected, rel=0.02)
        assert get_value(run, "focal_ratio", "size_based", zoom=zoom) == pytest.approx(1 / zoom)


@pytest.mark.usefixtures("with_report")
def test_focal_without_ground_truth_uses_unzoomed_prediction(corners):
    size_based = model(
        "size_based", lambda image: 5 * decode_room_depth(image) / decode_zoom(image)
    )
    run = run_probe(size_based, corners / "rgb", "focal", limit=1)
    scales = [get_value(run, "scale", focal="own", zoom=zoom) for zoom in ZOOMS]
    assert scales == pytest.approx([1 / zoom for zoom in ZOOMS], rel=0.02)
    assert "unzoomed prediction" in run.record.probes[0].setting


@pytest.mark.parametrize("probe", ["focal", "measuring"])
def test_metric_probe_with_relative_model_returns_exit_code_2(corners, command, probe):
    exit_code, _, stderr = command("audit", "fakes:bent", "--data", corners, "--probe", probe)
    assert exit_code == 2
    assert "the scale of a relative model is unknown" in stderr


@pytest.mark.usefixtures("with_report")
def test_reference_length_removes_scale_error(corners):
    scaled = model("scaled", lambda image: 1.27 * predict_sensor_depth(image))
    run = run_probe(scaled, corners, "measuring")
    assert get_finding(run, "median_error").n == 8 * 39
    assert run.rows("measuring")["true_metres"].between(0.3, 3).all()
    assert get_value(run, "median_error") == pytest.approx(0.27, abs=0.01)
    assert get_value(run, "median_error", length="1 to 2 m") == pytest.approx(0.27, abs=0.01)
    assert get_value(run, "referenced_p90_error") < 0.04


@pytest.mark.real_data
def test_focal_and_measuring_recover_known_errors_on_nyu(real_data):
    depths, zooms = {}, {}
    for unit in open_dataset(real_data / "nyu_metric", DataOptions()).units:
        sample = unit.load(["depth"])
        for zoom in ZOOMS:
            key = hash_array(ViewTransform(zoom).transform_image(sample.image))
            depths[key], zooms[key] = ViewTransform(zoom).transform_image(sample.depth), zoom

    models = [
        model("exact", lambda image: depths[hash_array(image)]),
        model("size_based", lambda image: depths[hash_array(image)] / zooms[hash_array(image)]),
    ]
    run = veridical.audit(models, real_data / "nyu_metric", probes=["focal", "measuring"])
    assert get_value(run, "zoom_exponent", "exact") == pytest.approx(0, abs=0.02)
    assert get_value(run, "zoom_exponent", "size_based") == pytest.approx(-1, abs=0.02)
    assert get_value(run, "p90_error", "exact") < 0.01


def test_uncertainty_ranks_unstable_pixels_first(corners):
    run = run_probe(unstable, corners, "uncertainty", limit=3)
    assert get_value(run, "spearman") > 0.3
    assert run.record.models[0].passes.made == 3 * 8
    full_error, remaining_error = (
        get_value(run, "sparsification", source="combined", removed=fraction)
        for fraction in (0.0, 0.3)
    )
    # The remaining error is on the mirror, where the model is stable but disagrees with the sensor.
    assert remaining_error == pytest.approx(0.375 * 140 * 140 / (0.7 * 640 * 480), abs=0.012)
    assert remaining_error < 0.75 * full_error
    assert get_value(run, "top_share", source="combined", surface="mirror") == 0


def test_uncertainty_from_seeds_and_models_predicts_error_and_weights_ensemble(corners):
    mirror_factor = np.where(corner(0)[2] == MIRROR, 1.6, 1)

    @veridical.depth_model(output="disparity")
    def seeded(image, seed):
        noise = np.random.default_rng(seed).normal(size=SIZE)
        return 1 / predict_sensor_depth(image) + 0.05 * noise * (image[..., 2] < 55)

    stable = model("stable", lambda image: mirror_factor * decode_room_depth(image))
    run = run_probe([seeded, stable], corners, "uncertainty", limit=2, seeds=3)
    assert get_value(run, "spearman", "seeded", source="seeds") > 0.3
    assert get_value(run, "spearman", "seeded", source="models") > 0.8
    assert not [f for f in run.finding_list if f.key == "spearman/seeds" and f.model == "stable"]
    plain, weighted = (
        get_value(run, "ensemble_abs_rel", ensemble=kind) for kind in ("plain", "weighted")
    )
    errors = run.rows("uncertainty").groupby("model")["abs_rel"].mean()
    assert errors["stable"] < weighted < plain < errors["seeded"]
    change = get_value(run, "ensemble_change", "all models", ensemble="plain", best="stable")
    assert change == pytest.approx(plain - errors["stable"])
    assert "The models together" in write_report(run).read_text()


@pytest.mark.usefixtures("with_report")
def test_uncertainty_without_ground_truth_reports_only_spread(corners):
    run = run_probe([perfect, unstable], corners / "rgb", "uncertainty", limit=1)
    assert get_value(run, "spread", "unstable") > 3 * get_value(run, "spread", "perfect")
    assert get_value(run, "spread", "all models") > 0.01
    assert set(run.findings["name"]) == {"spread", "failure_rate"}


def test_posters_pass_invariant_model_and_recover_injected_deviation(corners):
    @veridical.depth_model(output="metres")
    def fooled(image):
        depth, clean_image = look_up_room(image)
        is_unchanged = cv2.inRange(image, clean_image, clean_image) > 0
        frame_color = (posters.FRAME_GRAY,) * 3
        has_frame = np.count_nonzero(cv2.inRange(image, frame_color, frame_color)) > 50
        return depth * np.where(is_unchanged, 1, 1.15 if has_frame else 1.1)

    run = run_probe([invariant, fooled], corners, "posters")
    assert get_value(run, "extra_deviation", "invariant") == 0
    assert get_value(run, "worse_share", "invariant") == 0
    assert get_finding(run, "extra_deviation", "invariant").verdict.outcome == "passes"
    deviation = get_finding(run, "extra_deviation", "fooled")
    assert deviation.value == pytest.approx(0.15, abs=0.005)
    assert (deviation.p_value, deviation.t_statistic, deviation.clusters) == (2 / 2**8, None, 8)
    frame_effect = get_value(run, "cue_effect", "fooled", cue="framed against bare")
    content_effect = get_value(run, "cue_effect", "fooled", cue="photo against scrambled")
    assert frame_effect == pytest.approx(0.05, abs=0.005)
    assert content_effect == pytest.approx(0, abs=0.002)


@pytest.mark.parametrize("side", ["left", "right", "back"])
def test_poster_is_unflipped_rectangle_in_wall_plane(side):
    depth, _, labels = corner(1)
    candidates = (depth < depth.max()) if side != "back" else labels > 0
    if side == "right":
        depth, candidates = depth[:, ::-1].copy(), candidates[:, ::-1]
    wall = posters.find_wall(depth, CAMERA, candidates)
    assert abs(wall.plane.normal[2 if side == "back" else 0]) == pytest.approx(1, abs=1e-3)
    quad = wall.compute_poster_corners(has_frame=False, perspective=True, radius_fraction=0.7)
    rays = np.array([CAMERA.backproject_pixel(*pixel) for pixel in quad])
    points = rays * (wall.plane.offset / (rays @ wall.plane.normal))[:, None]
    top_edge, left_edge = points[1] - points[0], points[3] - points[0]
    assert top_edge @ left_edge == pytest.approx(0, abs=1e-9)
    assert np.linalg.norm(top_edge) / np.linalg.norm(left_edge) == pytest.approx(4 / 3)

    poster = np.zeros((*posters.POSTER_SIZE, 3), np.uint8)
    poster[:180, :240] = 255
    background = np.zeros((*SIZE, 3), np.uint8)
    image, mask = posters.paste_poster(background, poster, quad, has_frame=False)
    assert (np.argwhere(image[..., 0] > 128).mean(0) < np.argwhere(mask).mean(0) - 3).all()
    upright = wall.compute_poster_corners(has_frame=False, perspective=False, radius_fraction=0.7)
    assert cv2.contourArea(upright.astype("f4")) == pytest.approx(mask.sum(), rel=0.03)


def test_poster_crop_keeps_aspect_and_phase_scrambling_keeps_spectrum():
    portrait = np.full((900, 500, 3), 110, np.uint8)
    poster = posters.crop_to_poster(cv2.circle(portrait, (250, 450), 100, (150, 130, 90), -1))
    assert np.ptp(np.argwhere(poster[..., 0] > 130), axis=0) == pytest.approx([192, 192], abs=2)
    scrambled = posters.scramble_phase(poster, np.random.default_rng(0))
    actual, expected = (
        np.abs(np.fft.rfft2(image[..., 0]))[:8, :8] for image in (scrambled, poster)
    )
    assert actual == pytest.approx(expected, rel=0.01, abs=1000)
    assert abs(np.corrcoef(scrambled[..., 0].ravel(), poster[..., 0].ravel())[0, 1]) < 0.6


def test_custom_poster_directory_is_fingerprinted_and_must_exist(corners, few_photos):
    before = run_probe(invariant, corners, "posters", limit=1, pictures_from=str(few_photos))
    (few_photos / "00.png").unlink()
    after = run_probe(invariant, corners, "posters", limit=1, pictures_from=str(few_photos))
    with pytest.raises(veridical.InputError, match="differ in their data"):
        veridical.compare(before, after)
    with pytest.raises(veridical.InputError, match="nowhere does not exist"):
        run_probe(invariant, corners, "posters", pictures_from="nowhere")
