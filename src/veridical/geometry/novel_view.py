"""Novel-view rendering by point splatting."""

import numpy as np
from scipy.spatial.transform import Rotation

from veridical.core.arrays import Image, Map
from veridical.core.camera import Camera
from veridical.geometry.point_clouds import is_surface
from veridical.geometry.projection import make_rigid_transform
from veridical.geometry.resampling import get_size
from veridical.geometry.two_view import CameraPair

BACKGROUND_GRAY = 205


def render_orbit_view(image: Image, depth: Map, camera: Camera, *, degrees: float) -> Image:
    """Render `image` from a camera orbited right, and slightly up, about the scene centre.

    Disoccluded pixels are grey.
    """
    height, width = size = get_size(image)
    pivot = np.array([0, 0, np.median(depth)])
    rotation = Rotation.from_euler("yx", [degrees, degrees / 3], degrees=True).as_matrix()
    pose = make_rigid_transform(rotation, 1.25 * pivot - rotation @ pivot)
    projected = CameraPair(camera, camera, pose).reproject_depth(depth, size)
    valid = projected.is_visible & is_surface(depth, camera)

    # Splat each point on 2x2 pixels to close cracks, and resolve occlusion with a z-buffer.
    x, y = projected.x[valid].astype(np.intp), projected.y[valid].astype(np.intp)
    indices = ((y * (width + 1) + x) + np.array([[0], [1], [width + 1], [width + 2]])).ravel()
    depths = np.tile(projected.depth[valid], 4)
    z_buffer = np.full((height + 1) * (width + 1), np.inf, np.float32)
    np.minimum.at(z_buffer, indices, depths)
    is_nearest = depths == z_buffer[indices]
    canvas = np.full((len(z_buffer), 3), BACKGROUND_GRAY, np.uint8)
    canvas[indices[is_nearest]] = np.tile(image[valid], (4, 1))[is_nearest]
    return np.ascontiguousarray(canvas.reshape(height + 1, width + 1, 3)[:-1, :-1])
