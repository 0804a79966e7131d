"""The reprojection probe, on posed views of a textured, slanted plane."""

from functools import cache

import cv2
import numpy as np
import pytest
from fakes import get_finding, get_value, run_probe
from PIL import Image

import veridical
from veridical import Camera
from veridical.data.options import DataOptions
from veridical.data.registry import open_dataset
from veridical.geometry.projection import make_transform_from_quaternion
from veridical.geometry.two_view import CameraPair
from veridical.metrics.consistency import (
    compute_depth_inconsistency,
    compute_error_histogram,
    compute_photometric_error,
)

pytestmark = pytest.mark.usefixtures("skip_report")

SIZE = (480, 640)
CAMERA = Camera.from_focal(500, SIZE)
PLANE_NORMAL, PLANE_OFFSET = np.array([0.4, 0.2, 1]), 4


@cache
def make_texture():
    noise = cv2.resize(np.random.default_rng(0).random((100, 100, 3), np.float32), (2000, 2000))
    return cv2.GaussianBlur(np.where(noise > 0.5, np.uint8(220), np.uint8(50)), (0, 0), 2)


def make_pose(index):
    quaternion, translation = [0, 0.01 * index, 0.005 * index, 1], [0.2 * index, 0, 0.1 * index]
    return make_transform_from_quaternion(quaternion, translation)


@cache
def render_frame(index, distortion=()):
    """Return the image, (H, W, 3), and depth, (H, W), of a frame. Callers must not modify them."""
    rotation, position = make_pose(index)[:3, :3], make_pose(index)[:3, 3]
    pixels = np.dstack(np.meshgrid(np.arange(640.0), np.arange(480.0))).reshape(-1, 1, 2)
    normalized = cv2.undistortPoints(pixels, CAMERA.matrix, np.array(distortion or [0.0] * 4))
    rays = np.dstack([normalized.reshape(*SIZE, 2), np.ones(SIZE)]) @ rotation.T
    depth = (PLANE_OFFSET - position @ PLANE_NORMAL) / (rays @ PLANE_NORMAL)
    texels = (rays * depth[..., None] + position)[..., :2] * 150 + 1000
    image = cv2.remap(make_texture(), texels.astype(np.float32), None, cv2.INTER_LINEAR)
    return image, depth.astype(np.float32)


def write_sequence(root, frame_count=3, has_depth=True, distortion=()):
    root.mkdir()
    for index in range(frame_count):
        image, depth = render_frame(index, distortion)
        Image.fromarray(image).save(root / f"{index}.png", compress_level=1)
        np.save(root / f"{index}.npy", depth)
        np.savetxt(root / f"{index}.txt", make_pose(index))
    distortion_entry = f", distortion = {list(distortion)}" if distortion else ""
    depth_entries = 'depth = "*.npy"\ndepth_unit = "m"' if has_depth else ""
    (root / "dataset.toml").write_text(
        'images = "*.png"\nposes = "*.txt"\n'
        f"camera = {{fx=500, fy=500, cx=319.5, cy=239.5{distortion_entry}}}\n{depth_entries}"
    )
    return root


def make_camera_pair(first=0, second=1):
    return CameraPair(CAMERA, CAMERA, np.linalg.inv(make_pose(second)) @ make_pose(first))


def make_rippling_model(amplitude):
    """Return an exact model that adds a sinusoidal relative error if the image is darkened."""
    frames = [render_frame(index) for index in range(3)]

    def predict(image):
        clean, depth = min(frames, key=lambda frame: cv2.norm(frame[0], image))
        is_darkened = (clean.mean() - image.mean()) > 3
        # The second term keeps the outputs for different images from being identical.
        gain = (amplitude if is_darkened else 0) + 1e-7 * image.mean()
        return 5 / (depth * (1 + gain * np.sin(np.arange(640) / 30))) + 2

    return veridical.depth_model(predict, output="disparity")


def test_ground_truth_reprojects_with_zero_error_only_under_correct_pose():
    (first, first_depth), (second, second_depth) = render_frame(0), render_frame(1)
    forward = make_camera_pair().reproject_depth(first_depth, SIZE)
    visible = forward.is_visible
    assert 0.7 < visible.mean() < 1
    assert compute_depth_inconsistency(forward, second_depth)[visible].max() < 1e-3
    assert compute_photometric_error(forward, first, second)[visible].mean() < 0.005
    scaled_error = compute_depth_inconsistency(forward, second_depth / 1.25)[visible].mean()
    assert scaled_error == pytest.approx(0.25, abs=1e-3)
    backward = make_camera_pair(1, 0).reproject_depth(first_depth, SIZE)
    assert compute_photometric_error(backward, first, second)[backward.is_visible].mean() > 0.2


def test_triangulation_recovers_metric_depth():
    images, depths = zip(render_frame(0), render_frame(1), strict=True)
    for triangulated, depth in zip(make_camera_pair().triangulate(*images), depths, strict=True):
        assert np.count_nonzero(triangulated > 0) > 300
        assert np.nanmedian(np.abs(triangulated / depth - 1)) < 0.01


def test_error_histogram_puts_overflow_in_last_bin():
    fractions = compute_error_histogram(np.array([0, 0.012, 0.012, 99], np.float32))
    assert (fractions[0], fractions[12], fractions[-1], sum(fractions)) == (0.25, 0.5, 0.25, 1)


@pytest.mark.parametrize(("has_depth", "max_clean_error"), [(True, 0.001), (False, 0.01)])
def test_injected_depth_error_is_recovered(tmp_path, has_depth, max_clean_error):
    data = write_sequence(tmp_path / "data", has_depth=has_depth)
    run = run_probe(make_rippling_model(0.05), data, "reprojection")
    clean, noise, scrambled = (
        get_value(run, "depth_error", condition=condition)
        for condition in ("clean", "noise", "scrambled")
    )
    assert clean == pytest.approx(noise, abs=1e-4)
    assert clean < max_clean_error
    assert scrambled == pytest.approx(0.05 * 2 / np.pi, rel=0.2)
    assert get_value(run, "photometric_change") > 0.5
    assert get_finding(run, "depth_change", sequence="scene", condition="scrambled").n == 2
    expected_reference = "true depth" if has_depth else "triangulated"
    assert set(run.rows("reprojection")["reference"]) == {expected_reference}
    assert [(s.unit, s.reason) for s in run.record.skipped] == [("2", "has no next frame")]
    # Each frame's clean prediction is reused as the previous frame's target.
    assert run.record.models[0].passes.made == 3 + 2 * 2


def test_unselected_next_frame_is_used_and_fingerprinted(tmp_path):
    data, model = write_sequence(tmp_path / "data"), make_rippling_model(0)
    arguments = {"probes": "reprojection", "options": {"data.frames": "0:1", "data.frame_gap": 2}}
    run = veridical.audit(model, data, out="run", **arguments)
    assert get_value(run, "depth_error", condition="clean") < 0.001
    np.savetxt(data / "2.txt", make_pose(1))
    with pytest.raises(veridical.InputError, match="differs in its data"):
        veridical.audit(model, data, out="run", resume=True, **arguments)


def test_undistorted_frames_reproject_with_low_photometric_error(tmp_path):
    data = write_sequence(tmp_path / "data", 2, distortion=(-0.2, 0.03, 0.0, 0.0))
    first, second = (
        unit.load({"depth"}).undistort() for unit in open_dataset(data, DataOptions()).units
    )
    pair = CameraPair(first.camera, second.camera, make_camera_pair().relative_pose)
    forward = pair.reproject_depth(first.depth, SIZE)
    errors = compute_photometric_error(forward, first.image, second.image)
    assert errors[forward.is_visible].mean() < 0.01


def test_static_camera_without_depth_raises(tmp_path):
    data = write_sequence(tmp_path / "data", 2, has_depth=False)
    for suffix in ("png", "txt"):
        (data / f"1.{suffix}").write_bytes((data / f"0.{suffix}").read_bytes())
    with pytest.raises(veridical.InputError, match="too few ground-truth or triangulated points"):
        run_probe(make_rippling_model(0), data, "reprojection")


@pytest.mark.real_data
def test_triangulation_matches_kitti_lidar(real_data):
    dataset = open_dataset(f"kitti-odometry:{real_data}/native/kitti_odometry", DataOptions())
    first, second = (unit.load({"depth", "pose"}) for unit in dataset.units[-3:-1])
    pair = CameraPair(first.camera, second.camera, np.linalg.inv(second.pose) @ first.pose)
    ratios = pair.triangulate(first.image, second.image)[0] / first.depth
    assert np.count_nonzero(ratios > 0) > 50
    assert np.nanmedian(np.abs(ratios - 1)) < 0.1
