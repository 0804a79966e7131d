import cv2
import numpy as np
import pytest
from fakes import make_scene_image
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from veridical.geometry.resampling import resize
from veridical.stimuli import controls, edges, noise
from veridical.stimuli.seeding import compute_perceptual_hash, make_stimulus_rng

SIZE = (480, 640)
BAR = edges.EdgeSegment(np.ones((5, 121), np.uint8), (260, 238))


def draw_segments(segments, seed=0, rotation=0, translation=0):
    rng = np.random.default_rng(seed)
    return edges.scatter_segments(
        segments, SIZE, rng, rotation_degrees=rotation, translation=translation
    )


def test_contours_are_ranked_by_enclosed_area_and_components_by_pixel_count():
    edge_map = np.zeros(SIZE, np.uint8)
    cv2.rectangle(edge_map, (20, 20), (120, 120), 1, 2)
    cv2.line(edge_map, (10, 400), (630, 400), 1, 2)  # More pixels than the box, but less area.
    strokes = draw_segments(edges.extract_contour_segments(edge_map > 0, 2))
    assert strokes[:200].any()
    assert not strokes[200:].any()
    components = draw_segments(edges.extract_component_segments(edge_map > 0, 1))
    assert not components[:200].any()
    assert (components[200:] == (edge_map[200:] > 0)).all()


def test_untransformed_strokes_match_opencv_contours():
    edge_map = edges.detect_edges(make_scene_image(0), low=50, high=150)
    contours, _ = cv2.findContours(edge_map.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    largest = sorted(contours, key=cv2.contourArea, reverse=True)[:15]
    expected = cv2.drawContours(np.zeros(SIZE, np.uint8), largest, -1, 1, 3) > 0
    mismatch = draw_segments(edges.extract_contour_segments(edge_map, 15)) != expected
    assert not mismatch[4:-4, 4:-4].any()  # At the border, OpenCV clips lines before drawing them.


@given(st.integers(0, 10**6))
def test_segment_rotates_about_centroid_and_translates_by_sampled_offset(seed):
    angle, dx, dy = np.random.default_rng(seed).uniform([-60, -160, -120], [60, 160, 120])
    rows, columns = np.nonzero(draw_segments([BAR], seed, rotation=60, translation=0.25))
    assert (columns.mean(), rows.mean()) == pytest.approx((320 + dx, 240 + dy), abs=1)
    assert -np.degrees(np.arctan(np.polyfit(columns, rows, 1)[0])) == pytest.approx(angle, abs=0.6)
    assert len(rows) == pytest.approx(5 * 121, rel=0.03)


def test_segments_are_clipped_at_image_border():
    areas = {draw_segments([BAR], seed, translation=1).sum() for seed in range(40)}
    assert {0, 5 * 121} < areas


def test_stroke_dilation_radius_is_four_pixels():
    dot = np.zeros((21, 21), bool)
    dot[10, 10] = True
    assert edges.dilate_strokes(dot)[6:15, 6:15].all()
    assert edges.dilate_strokes(dot).sum() == 81


def test_darkening_subtracts_and_clips_at_zero():
    image = np.array([[[200, 144, 20], [200, 144, 20]]], np.uint8)
    darkened = edges.darken_pixels(image, np.array([[True, False]]), 0.8 * edges.STROKE_DARKNESS)
    assert darkened.tolist() == [[[56, 0, 0], [200, 144, 20]]]


@given(st.integers(1, 120 * 160), st.integers(0, 99))
def test_blobs_have_requested_area(area, seed):
    mask = controls.draw_blobs((120, 160), area, np.random.default_rng(seed))
    assert mask.sum() == pytest.approx(area, abs=3)


def test_line_extensions_are_collinear_with_edges_and_exclude_them():
    image = np.full((200, 400, 3), 200, np.uint8)
    image[100:115, 150:250] = 40
    mask = controls.draw_line_extensions(image, 10**6, extension_pixels=50)
    rows, columns = np.nonzero(mask)
    extent = rows.min(), rows.max(), columns.min(), columns.max()
    assert extent == pytest.approx((97, 117, 98, 301), abs=3)
    assert not mask[:, 160:240].any()
    assert not controls.draw_line_extensions(0 * image, 100, extension_pixels=50).any()


def test_high_pass_noise_is_white_noise_minus_scipy_gaussian_blur():
    white_noise = np.random.default_rng(3).standard_normal((90, 120, 3), dtype=np.float32)
    expected = white_noise - ndimage.gaussian_filter(white_noise, (5, 5, 0), mode="mirror")
    expected /= np.sqrt(np.mean(expected**2))
    actual = noise.generate_high_pass_noise((90, 120), np.random.default_rng(3))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@given(st.integers(0, 255), st.floats(0.0005, 0.4))
def test_matched_noise_has_target_energy_after_clipping(gray_level, target_energy):
    image = np.full((90, 120, 3), gray_level, np.uint8)
    field = noise.generate_high_pass_noise((90, 120), np.random.default_rng(0))
    difference = noise.add_matched_noise(image, field, target_energy) / 255 - image / 255
    assert np.sqrt(np.mean(difference**2)) == pytest.approx(target_energy, rel=0.005)


def test_unmatched_noise_loses_half_its_power_on_white_image():
    white = np.full((90, 120, 3), 255, np.uint8)
    noisy = noise.add_noise(
        white, noise.generate_high_pass_noise((90, 120), np.random.default_rng(0)), 0.1
    )
    assert noise.compute_energy(noisy, white) == pytest.approx(0.1 / np.sqrt(2), rel=0.02)


def test_stimulus_rng_depends_on_image_seed_and_purpose_but_not_resolution():
    def draw_number(image, seed=0, purpose="edges"):
        return make_stimulus_rng(compute_perceptual_hash(image), seed, purpose).random()

    image = make_scene_image(1)
    reference = draw_number(image)
    assert reference == draw_number(resize(image, (1500, 2000)))
    variants = (
        draw_number(make_scene_image(2)),
        draw_number(image, 1),
        draw_number(image, 0, "blobs"),
    )
    assert len({reference, *variants}) == 4
