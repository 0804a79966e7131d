"""The metrics of Geometric Collapse, on maps with known expected values."""

import math

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.metrics import structural_similarity

from veridical.metrics import edge_support, ground_plane, long_tail, segments, structure, surfaces
from veridical.metrics.edge_adoption import Strokes, compute_adoption_rate

Y, X = np.mgrid[:120, :160].astype(np.float32)
SIDE = math.sqrt(X.size)


def make_step(column=80, near=2.0, far=3.0):
    return np.where(column > X, near, far).astype(np.float32)


def make_smooth_noise(seed):
    noise = np.random.default_rng(seed).random(X.shape, np.float32)
    return cv2.GaussianBlur(noise, (0, 0), 1.5)


def make_two_color_image(left, right):
    return np.where((X < 80)[..., None], left, right).astype(np.uint8)


@given(st.floats(-1, 1), st.floats(-1, 1))
def test_plane_has_constant_normal_and_zero_roughness(slope_x, slope_y):
    plane = (slope_x * X + slope_y * Y) / np.float32(SIDE)
    normal_map = surfaces.compute_relief_normals(plane)[:, 1:-1, 1:-1]
    expected = np.array([-slope_x, -slope_y, 1]) / math.hypot(slope_x, slope_y, 1)
    assert normal_map[:, 50, 50] == pytest.approx(expected, abs=1e-4)
    assert surfaces.compute_normal_variance(normal_map) == pytest.approx(0, abs=1e-6)
    assert surfaces.compute_planarity_error(plane) == pytest.approx(0, abs=1e-6)
    assert surfaces.compute_folded_fraction(plane) == 0


def test_mean_angle_equals_angle_between_planes():
    flat, tilted = (
        surfaces.compute_relief_normals(0 * X),
        surfaces.compute_relief_normals(X / np.float32(SIDE)),
    )
    assert surfaces.compute_mean_angle(flat[..., 1:-1], tilted[..., 1:-1]) == pytest.approx(
        45, abs=1e-3
    )
    assert surfaces.compute_mean_angle(tilted, tilted) == 0


def test_roughness_metrics_match_per_patch_computation():
    values = make_smooth_noise(0)[:20, :24]
    design = np.column_stack([X[:7, :7].ravel(), Y[:7, :7].ravel(), np.ones(49)])
    patches = np.lib.stride_tricks.sliding_window_view(values, (7, 7)).reshape(-1, 49)
    expected_error = np.sqrt(np.linalg.lstsq(design, patches.T.astype(float))[1] / 49).mean()
    assert surfaces.compute_planarity_error(values) == pytest.approx(expected_error, rel=1e-5)
    normal_map = surfaces.compute_relief_normals(values)
    variances = [ndimage.generic_filter(axis, np.var, 5, mode="mirror") for axis in normal_map]
    expected_variance = np.sum(variances, axis=0).mean()
    assert surfaces.compute_normal_variance(normal_map) == pytest.approx(
        expected_variance, rel=1e-3
    )


def test_folded_fraction_counts_ridge_but_not_step():
    assert surfaces.compute_folded_fraction(np.abs(X - 80) / np.float32(SIDE)) == pytest.approx(
        1 / 156
    )
    assert surfaces.compute_folded_fraction(np.tanh((X - 80) / 2) / 2) == 0


def test_ground_plane_fit_excludes_obstacle():
    floor = Y / 120
    with_obstacle = floor.copy()
    with_obstacle[:, 100:140] += 0.3
    result = ground_plane.find_ground(with_obstacle)
    assert result.plane == pytest.approx([0, SIDE / 120, 0], abs=1e-4)
    assert np.array_equal(result.navigable, (X < 100) | (X >= 140))
    assert ground_plane.compute_fragmentation(result.navigable) == pytest.approx(20 / 120)
    assert ground_plane.compute_fragmentation(ground_plane.find_ground(floor).navigable) == 0
    assert math.isnan(ground_plane.compute_fragmentation(X < 0))
    tilt_degrees = result.compute_tilt(ground_plane.find_ground(0 * floor))
    assert tilt_degrees == pytest.approx(math.degrees(math.atan(SIDE / 120)), abs=0.01)


@pytest.mark.parametrize("degrees", [0, 25, 45, 90, 140])
def test_adoption_requires_strong_gradient_across_stroke(degrees):
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    normal, tangent = (X - 80) * cosine + (Y - 60) * sine, (Y - 60) * cosine - (X - 80) * sine
    strokes = Strokes.from_mask(np.abs(normal) < 2.5)
    assert compute_adoption_rate(np.tanh(normal / 4), strokes, 30) > 0.97
    assert compute_adoption_rate(-np.tanh(normal / 4), strokes, 30) > 0.97
    assert compute_adoption_rate(tangent, strokes, 30) < 0.02
    # The gradient is across the stroke, but weaker than elsewhere.
    assert compute_adoption_rate(normal**3, strokes, 30) == 0


def test_edge_f1_tolerates_two_pixel_offset_and_any_scale():
    true_edges = structure.detect_depth_edges(make_step())

    def compute_f1(depth):
        return structure.compute_edge_f1(structure.detect_depth_edges(depth), true_edges)

    assert true_edges.sum() == 120
    assert compute_f1(7 * make_step(82)) == 1
    assert compute_f1(make_step(84)) == 0
    assert compute_f1(make_step() * make_step(40)) == pytest.approx(2 / 3)
    assert compute_f1(2 + X / 160) == 0
    assert math.isnan(
        structure.compute_edge_f1(true_edges, structure.detect_depth_edges(make_step(far=2.06)))
    )
    assert structure.detect_depth_edges(make_step(far=2.14)).any()


def test_missing_depth_produces_no_edges():
    depth = make_step(far=2)
    depth[40:80, 50:90] = np.nan
    assert not structure.detect_depth_edges(depth).any()


def test_ssim_matches_scikit_image_and_ignores_missing_depth():
    depth = 1 + make_smooth_noise(1)
    ground_truth = 1 + (make_smooth_noise(1) + make_smooth_noise(2)) / 2
    expected = structural_similarity(depth, ground_truth, data_range=np.ptp(ground_truth))
    assert structure.compute_ssim(depth, ground_truth) == pytest.approx(expected, abs=1e-5)
    with_hole, corrupted = ground_truth.copy(), ground_truth.copy()
    with_hole[:50], corrupted[:50] = np.nan, 9
    assert structure.compute_ssim(corrupted, with_hole) == pytest.approx(1, abs=1e-4)


def test_geometric_support_is_limited_to_depth_steps():
    support, is_valid = edge_support.find_geometric_support(make_step())
    assert edge_support.compute_fraction(support, is_valid & (X == 80)) == 1
    assert edge_support.compute_fraction(support, is_valid & (X == 40)) == 0


@pytest.mark.parametrize(
    ("left", "right", "is_supported"),
    [
        ([200] * 3, [60] * 3, True),  # A shadow.
        ([150, 110, 110], [90, 130, 130], True),  # A material change with similar lightness.
        ([150] * 3, [120] * 3, False),
    ],
)
def test_photometric_support_detects_shadow_and_material_edges(left, right, is_supported):
    support = edge_support.find_photometric_support(make_two_color_image(left, right))
    assert support[:, 80].tolist() == [is_supported] * 120
    assert not support[:, :70].any()


@pytest.mark.parametrize("quarter_turns", range(4))
def test_t_junction_is_ordered_only_if_stem_is_farther(quarter_turns):
    def check_order(edges, depth):
        rotated = (np.rot90(array, quarter_turns).copy() for array in (edges, depth))
        return edge_support.check_junction_order(*rotated).tolist()

    bar, stem = (X == 80) | (X == 81), ((Y == 60) | (Y == 61)) & (X > 80)
    assert check_order(bar | stem, make_step()) == [True]
    assert check_order(bar | stem, make_step(near=3, far=2)) == [False]
    assert check_order(bar | stem, make_step(far=2)) == [False]
    assert check_order(bar | stem, make_step() * np.nan) == []
    assert check_order((bar & (Y > 59)) | stem, make_step()) == []
    assert check_order(bar | (Y == 60) | (Y == 61), make_step()) == []


def test_long_tail_scores_detect_reflection_shadow_glass_and_blur():
    flat, step, edge = make_step(far=2), make_step(), X == 80
    glare = make_two_color_image([90] * 3, [250] * 3)
    matte = make_two_color_image([90] * 3, [250, 0, 0])
    blank = np.full_like(glare, 9)
    assert long_tail.compute_reflection_score(glare, edge, flat) == 1
    assert long_tail.compute_reflection_score(glare, edge, step) == 0
    assert long_tail.compute_reflection_score(matte, edge, flat) == 0
    assert (
        long_tail.compute_shadow_score(glare, flat),
        long_tail.compute_shadow_score(glare, step),
    ) == (1, 0)
    assert (
        long_tail.compute_glass_score(blank, step),
        long_tail.compute_glass_score(glare, step),
    ) == (1, 0)
    # The Laplacian is +-160 in two columns, and dilation multiplies a line's area by 5.
    assert long_tail.compute_motion_blur_score(glare, edge) == pytest.approx(5 / (160**2 * 2 / 160))
    assert long_tail.compute_motion_blur_score(cv2.blur(glare, (9, 1)), edge) > 0.5


def test_merged_overlapping_masks_keep_both_boundaries():
    first, second = (X >= 20) & (X < 60), (X >= 40) & (X < 100)
    labels = segments.merge_masks([first, second], X.shape)
    assert np.flatnonzero(segments.find_label_boundaries(labels)[0]).tolist() == [19, 39, 59, 99]
    first_labels = segments.merge_masks([first], X.shape)
    assert segments.compute_pixel_deviation(first_labels, labels) == 40 / 160
    assert segments.compute_boundary_iou(first_labels, labels) == 2 / 4
    assert (
        segments.compute_boundary_iou(labels, segments.merge_masks([second, first], X.shape)) == 1
    )
    assert math.isnan(segments.compute_boundary_iou(0 * X, 0 * X))
