import numpy as np
import pytest

from veridical.core.camera import Camera
from veridical.geometry.projection import project_to_depth_map
from veridical.geometry.resampling import resize_nearest
from veridical.geometry.warping import CenteredView


def test_rescaled_camera_keeps_center_and_field_of_view():
    camera = Camera.from_field_of_view(70, (3000, 4000)).rescale((3000, 4000), (480, 640))
    np.testing.assert_allclose(camera.matrix, Camera.from_field_of_view(70, (480, 640)).matrix)


def test_nearest_resize_samples_pixel_centers():
    assert resize_nearest(np.arange(9)[None], (1, 3)).tolist() == [[1, 4, 7]]


def test_projection_keeps_nearest_point_and_drops_points_behind_camera():
    points = np.array([[0, 0, 4], [0, 0, 2], [0, 0, -1], [2, 0, 2], [99, 0, 1]], float)
    depth = project_to_depth_map(
        points, np.column_stack([Camera(1, 1, 1, 0).matrix, np.zeros(3)]), (1, 3)
    )
    np.testing.assert_array_equal(depth, [[np.nan, 2, 2]])


def test_centered_view_of_centered_camera_is_identity():
    image = np.random.default_rng(0).integers(0, 255, (48, 64, 3), np.uint8)
    view = CenteredView.from_camera(Camera.from_focal(50, (48, 64)), (48, 64), (48, 64))
    assert view.camera.fx == pytest.approx(50)
    assert (view.warp_image(image) == image).all()


def test_centered_view_preserves_plane_and_fills_frame():
    view = CenteredView.from_camera(Camera(500, 520, 280, 270), (480, 640), (375, 750))
    depth = view.warp_depth(np.full((480, 640), 3, np.float32))
    corners = [(0, 0), (749, 0), (0, 374), (749, 374)]
    view_points = np.array(
        [np.multiply(view.camera.backproject_pixel(x, y), depth[y, x]) for x, y in corners]
    )
    points = view_points @ view.virtual_rotation
    assert points[:, 2] == pytest.approx(3, rel=2e-3)
    columns = 500 * points[:, 0] / points[:, 2] + 280
    margin = min(columns.min() + 0.5, 639.5 - columns.max())
    assert 0 <= margin < 1.5
