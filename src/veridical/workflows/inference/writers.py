"""Encoders for depth maps, normal maps and point clouds."""

import io
import itertools
import math

import cv2
import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.PngImagePlugin import PngInfo

from veridical.core.arrays import Image, Map, Values
from veridical.core.camera import Camera
from veridical.geometry.point_clouds import compute_surface_normals, is_surface
from veridical.geometry.resampling import get_size, resize, resize_nearest, scale_size_to_area

MAX_UINT16 = 2**16 - 1
CAMERA_TO_OPENGL = np.array([1, -1, -1], np.float32)
"""Sign flips from camera axes to glTF and OpenGL axes: x right, y up, z towards the viewer."""


def encode_npy(values: Map) -> bytes:
    """Encode `values` as a NumPy file."""
    np.save(stream := io.BytesIO(), values)
    return stream.getvalue()


def encode_png(pixels: NDArray[np.uint8 | np.uint16], **metadata: str) -> bytes:
    """Encode `pixels` as a PNG, with `metadata` in its text chunks."""
    info = PngInfo()
    for key, text in metadata.items():
        info.add_text(key, text)
    PIL.Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG", pnginfo=info, compress_level=1)
    return stream.getvalue()


def encode_jpeg(image: Image, quality: int) -> bytes:
    """Encode `image` as a JPEG without metadata."""
    PIL.Image.fromarray(image).save(stream := io.BytesIO(), "JPEG", quality=quality)
    return stream.getvalue()


def quantize_depth(depth: Map) -> tuple[NDArray[np.uint16], float]:
    """Return `depth` as uint16, and its depth scale: the first of 0.001, 0.002, 0.005... that fits.

    >>> quantize_depth(np.array([[0.0001, 80]], np.float32))
    (array([[    1, 40000]], dtype=uint16), 0.002)
    """
    scales = (float(f"{digit}e{power}") for power in itertools.count(-3) for digit in (1, 2, 5))
    depth_scale = next(scale for scale in scales if float(depth.max()) / scale <= MAX_UINT16)
    # Readers treat 0 as missing depth.
    return (depth / np.float64(depth_scale)).round().clip(min=1).astype(np.uint16), depth_scale


def render_normal_map(depth: Map, camera: Camera) -> Image:
    """Render an OpenGL normal map: right is red, up is green, towards the viewer is blue."""
    # Half precision quantises depth, which would appear as ripples without smoothing.
    depth = np.asarray(cv2.GaussianBlur(depth, (0, 0), max(depth.shape) / 400), np.float32)
    normals = compute_surface_normals(depth, camera) * CAMERA_TO_OPENGL
    return np.asarray(127.5 * (1 + normals) + 0.5, np.uint8)


def downsample_rgbd(
    image: Image, depth: Map, camera: Camera, max_pixel_count: int
) -> tuple[Image, Map, Camera]:
    """Downsample `image`, `depth` and `camera` to at most about `max_pixel_count` pixels."""
    size = get_size(image)
    new_size = scale_size_to_area(size, min(max_pixel_count, math.prod(size)))
    return resize(image, new_size), resize_nearest(depth, new_size), camera.rescale(size, new_size)


def make_point_cloud(image: Image, depth: Map, camera: Camera) -> tuple[Values, Image]:
    """Return 3D points and their colours, each (N, 3), without flying pixels."""
    valid_mask = is_surface(depth, camera)
    return camera.backproject_depth(depth)[valid_mask], image[valid_mask]


def encode_point_cloud(points: Values, colors: Image) -> dict[str, bytes]:
    """Encode a point cloud by file extension: PLY in camera axes, and GLB in glTF axes."""
    import trimesh  # The import takes 0.5 s.

    srgb = np.arange(256) / 255  # glTF vertex colours are linear.
    linear = np.where(srgb > 0.04045, ((srgb + 0.055) / 1.055) ** 2.4, srgb / 12.92)
    linear_colors = (255 * linear).round().astype("u1")[colors]
    return {
        "ply": trimesh.PointCloud(points, colors).export(file_type="ply"),
        "glb": trimesh.PointCloud(points * CAMERA_TO_OPENGL, linear_colors).export(file_type="glb"),
    }
