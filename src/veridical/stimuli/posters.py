"""Wall detection in ground-truth depth, and poster compositing. Sizes assume a 640x480 area."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from veridical.core.arrays import Floats, Image, Map, Mask, Size
from veridical.core.camera import Camera
from veridical.geometry.planes import Plane, find_components, find_planes
from veridical.geometry.resampling import get_size, resize

MIN_WALL_FRACTION, MAX_RESIDUAL_METRES, MIN_RADIUS = 0.15, 0.02, 40
MAX_TILT_DEGREES, MAX_INCIDENCE_DEGREES = 35, 70
"""Maximum angle of a wall's normal to the camera's horizontal plane, and to the viewing ray."""
SHRINK_FACTOR, MAX_OVERHANG_FRACTION = 0.92, 0.002
POSTER_SIZE: Size = (360, 480)
FRAME_PIXELS, FRAME_GRAY = POSTER_SIZE[0] // 12, 245
CORNERS = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
"""Clockwise from the top left, as (x, y)."""


@dataclass(frozen=True, eq=False)
class Wall:
    """A planar, vertical region of a scene.

    Attributes:
        center: Centre (x, y) of the largest circle inscribed in `mask`.
        radius: Radius of that circle, in pixels.
    """

    plane: Plane
    mask: Mask
    camera: Camera
    center: tuple[int, int]
    radius: float

    def compute_poster_corners(
        self, *, has_frame: bool, perspective: bool, radius_fraction: float
    ) -> Floats:
        """Compute the image coordinates of a poster's `CORNERS`, (4, 2).

        The corners include the frame if `has_frame`. With `perspective` the poster lies in the
        wall's plane; otherwise it is fronto-parallel, with the same image area. The framed poster
        is sized to fit within `radius_fraction * radius` of `center`.
        """
        half_sides = np.array(POSTER_SIZE[::-1]) / 2
        # Start at twice the size that would fit on a fronto-parallel wall.
        depth, max_radius = self._backproject_center()[2], radius_fraction * self.radius
        scale = 2 * self.radius * depth / self.camera.fx / math.hypot(*half_sides)
        # `not <=` is also true for NaN, which marks a corner behind the camera.
        while not self._compute_extent(scale * (half_sides + FRAME_PIXELS)) <= max_radius:
            scale *= SHRINK_FACTOR
        if has_frame:
            half_sides += FRAME_PIXELS
        corners = self._project_corners(scale * half_sides)
        if perspective:
            return corners
        area_ratio = cv2.contourArea(corners.astype(np.float32)) / (4 * half_sides.prod())
        return np.asarray(self.center + CORNERS * half_sides * math.sqrt(area_ratio))

    def contains_poster(self, poster: Mask) -> bool:
        """Return whether `poster` overhangs by at most `MAX_OVERHANG_FRACTION` of the image."""
        return bool((poster & ~self.mask).mean() <= MAX_OVERHANG_FRACTION)

    def _backproject_center(self) -> Floats:
        ray = np.array(self.camera.backproject_pixel(*self.center))
        return np.asarray(ray * self.plane.offset / (self.plane.normal @ ray))

    def _project_corners(self, half_sides: Floats) -> Floats:
        # The normal points away from the camera, so this basis is right-handed and does not flip.
        right = np.cross([0, 1, 0], self.plane.normal)
        axes = np.array([right, np.cross(self.plane.normal, right)]) / np.linalg.norm(right)
        xyz = (self._backproject_center() + CORNERS * half_sides @ axes) @ self.camera.matrix.T
        return np.asarray(xyz[:, :2] / np.where(xyz[:, 2:] > 0, xyz[:, 2:], np.nan))

    def _compute_extent(self, half_sides: Floats) -> float:
        return float(np.linalg.norm(self._project_corners(half_sides) - self.center, axis=1).max())


def find_wall(depth: Map, camera: Camera, mask: Mask) -> Wall | None:
    """Return the wall within `mask` that has the largest inscribed circle. `depth` is in metres."""
    points, missing, walls = camera.backproject_depth(depth), np.isnan(depth), []
    min_pixels = math.ceil(MIN_WALL_FRACTION * depth.size)
    for plane, inliers in find_planes(points, mask & ~missing, 2 * MAX_RESIDUAL_METRES, min_pixels):
        if abs(plane.normal[1]) > math.sin(math.radians(MAX_TILT_DEGREES)):
            continue
        # Count small holes in the sensor's depth as wall.
        kernel = np.ones((7, 7), np.uint8)
        closed = cv2.morphologyEx(inliers.view(np.uint8), cv2.MORPH_CLOSE, kernel) > 0
        for region in find_components(inliers | (closed & missing), 4 * MIN_RADIUS**2):
            padded = np.pad(region, 1).view(np.uint8)
            radii = cv2.distanceTransform(padded, cv2.DIST_L2, 0)[1:-1, 1:-1]
            y, x = map(int, np.unravel_index(radii.argmax(), radii.shape))
            ray = np.array(camera.backproject_pixel(x, y))
            cosine = plane.normal @ ray / np.linalg.norm(ray)
            if (
                radii[y, x] >= MIN_RADIUS
                and cosine >= math.cos(math.radians(MAX_INCIDENCE_DEGREES))
                and np.median(plane.compute_distances(points[inliers])) < MAX_RESIDUAL_METRES
            ):
                walls.append(Wall(plane, region, camera, (x, y), float(radii[y, x])))
    return max(walls, key=lambda wall: wall.radius, default=None)


def crop_to_poster(image: Image) -> Image:
    """Centre-crop `image` to 4:3, and resize it to `POSTER_SIZE`."""
    factor = min(image.shape[0] / POSTER_SIZE[0], image.shape[1] / POSTER_SIZE[1])
    height, width = (round(factor * side) for side in POSTER_SIZE)
    top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
    return resize(image[top : top + height, left : left + width], POSTER_SIZE)


def scramble_phase(image: Image, rng: Generator) -> Image:
    """Add one random phase to all channels, preserving the colours and amplitude spectrum."""
    size = get_size(image)
    phasors = np.exp(1j * np.angle(np.fft.rfft2(rng.standard_normal(size))))
    phasors[0, 0] = 1  # Preserve the mean colour.
    spectrum = np.fft.rfft2(image, axes=(0, 1)) * phasors[..., None]
    return np.fft.irfft2(spectrum, size, axes=(0, 1)).round().clip(0, 255).astype(np.uint8)


def paste_poster(
    image: Image, poster: Image, corners: Floats, *, has_frame: bool
) -> tuple[Image, Mask]:
    """Warp `poster` to `corners`, (4, 2), in `image`. Return the composite and the poster mask."""
    if has_frame:
        poster = np.pad(poster, [[FRAME_PIXELS] * 2] * 2 + [[0, 0]], constant_values=FRAME_GRAY)
    # Downsample first, because the warp alone would alias.
    lengths = np.linalg.norm(corners - np.roll(corners, 1, axis=0), axis=1)
    poster = resize(poster, (math.ceil(lengths[::2].max()), math.ceil(lengths[1::2].max())))
    source = (CORNERS + 1) / 2 * np.array(poster.shape[1::-1]) - 0.5
    homography = cv2.getPerspectiveTransform(source.astype(np.float32), corners.astype(np.float32))
    dsize, opaque = image.shape[1::-1], np.ones(get_size(poster), np.float32)
    warped = cv2.warpPerspective(poster, homography, dsize, borderMode=cv2.BORDER_REPLICATE)
    alpha = np.asarray(cv2.warpPerspective(opaque, homography, dsize))
    return np.asarray(cv2.blendLinear(warped, image, alpha, 1 - alpha), np.uint8), alpha > 0.5
