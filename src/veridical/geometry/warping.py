"""Warping to a virtual camera with square pixels and a centred principal point.

MoGe's evaluation scores every model in this view.
"""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
import PIL.Image
from scipy.spatial.transform import Rotation

from veridical.core.arrays import Floats, Image, Map, Size
from veridical.core.camera import Camera
from veridical.geometry.projection import compute_ray_lengths
from veridical.geometry.resampling import get_size


@dataclass(frozen=True, eq=False)
class CenteredView:
    """A virtual camera at the source camera's position, rotated towards its image centre.

    Attributes:
        source: The source camera.
        camera: The virtual camera, with the widest field of view that fits in the source image.
        size: Size of the virtual image.
        virtual_rotation: From source to virtual camera coordinates, (3, 3).
    """

    source: Camera
    camera: Camera
    size: Size
    virtual_rotation: Floats

    @classmethod
    def from_camera(cls, source: Camera, source_size: Size, size: Size) -> Self:
        """Compute the virtual view of `size` for the `source` camera."""
        (height, width), aspect = source_size, size[1] / size[0]
        center_ray = source.backproject_pixel((width - 1) / 2, (height - 1) / 2)
        rotation = Rotation.align_vectors([[0.0, 0.0, 1.0]], [list(center_ray)])[0].as_matrix()
        corners = np.array([(0, 0), (0, height), (width, height), (width, 0)]) - 0.5
        rays = np.array([source.backproject_pixel(x, y) for x, y in corners]) @ rotation.T
        # Each source image border is a line a x + b y + c = 0 that no virtual corner may cross.
        a, b, c = np.abs(np.cross(rays, np.roll(rays, 1, axis=0))).T
        span = min(width / source.fx, height / source.fy * aspect, *(2 * c / (a + b / aspect)))
        return cls(source, Camera.from_focal(float(size[1] / span), size), size, rotation)

    def warp_image(self, image: Image) -> Image:
        """Resize `image` to the virtual focal length with Lanczos, then warp it bilinearly."""
        size = get_size(image)
        scales = self.camera.fy / self.source.fy, self.camera.fx / self.source.fx
        height, width = (max(1, int(n * s + 1e-6)) for n, s in zip(size, scales, strict=True))
        scaled = PIL.Image.fromarray(image).resize((width, height), PIL.Image.Resampling.LANCZOS)
        source = self.source.rescale(size, (height, width))
        return np.asarray(self._warp_array(np.asarray(scaled), source, cv2.INTER_LINEAR), np.uint8)

    def warp_depth(self, depth: Map) -> Map:
        """Warp z `depth` by nearest neighbour, via ray length, which is invariant to rotation."""
        lengths = depth * compute_ray_lengths(self.source.matrix, get_size(depth))
        warped = self._warp_array(lengths, self.source, cv2.INTER_NEAREST)
        return np.asarray(warped / compute_ray_lengths(self.camera.matrix, self.size), np.float32)

    def _warp_array(self, array: Image | Map, source: Camera, method: int) -> cv2.typing.MatLike:
        homography = source.matrix @ self.virtual_rotation.T @ np.linalg.inv(self.camera.matrix)
        flags, border = method | cv2.WARP_INVERSE_MAP, cv2.BORDER_REPLICATE
        return cv2.warpPerspective(array, homography, self.size[::-1], None, flags, border)
