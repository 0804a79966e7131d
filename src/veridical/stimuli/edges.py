"""Scrambled Edges: an image's edges, moved to positions that no 3D structure explains.

From "Geometric Collapse: When Vision Models Fail to Verify Physical Causality", section 3.1 and
appendices B.1 and B.8. Widths are in pixels of an image with the area of 640x480.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from veridical.core.arrays import Floats, Image, Map, Mask, Size

REFERENCE_PIXELS = 640 * 480
CANNY_LOW, CANNY_HIGH = 50, 150
STROKE_THICKNESS = 3
STROKE_DARKNESS = 180 / 255
"""Fraction of the intensity range that a stroke subtracts at alpha = 1 (appendix B.1)."""

# `cv2.findContours` acquires the GIL for each contour, and a textured image has thousands.
# With 16 threads, concurrent calls are three times slower than serialised ones.
_find_contours_lock = threading.Lock()


@dataclass(frozen=True, eq=False)
class EdgeSegment:
    """An edge segment, stored as a cropped patch because most are far smaller than the image.

    Attributes:
        patch: 1 on the segment and 0 elsewhere, (h, w).
        origin: Image coordinates (x, y) of the patch's top-left pixel.
    """

    patch: NDArray[np.uint8]
    origin: tuple[int, int]

    @cached_property
    def centroid(self) -> tuple[float, float]:
        """The centroid (x, y), in patch coordinates."""
        moments = cv2.moments(self.patch)
        return moments["m10"] / moments["m00"], moments["m01"] / moments["m00"]


def detect_edges(image: Image, *, low: float = CANNY_LOW, high: float = CANNY_HIGH) -> Mask:
    """Detect Canny edges in greyscale, and close one-pixel gaps with a 2x2 dilation."""
    edges = cv2.Canny(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), low, high)
    return cv2.dilate(edges, np.ones((2, 2), np.uint8)) > 0


def extract_contour_segments(edges: Mask, count: int) -> list[EdgeSegment]:
    """Return the `count` contours, inner or outer, of largest enclosed area, as thick strokes."""
    with _find_contours_lock:
        contours, _ = cv2.findContours(edges.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    segments = []
    for index in np.argsort(-_compute_contour_areas(contours), kind="stable")[:count]:
        x, y, width, height = cv2.boundingRect(contours[index])
        x, y = x - STROKE_THICKNESS, y - STROKE_THICKNESS
        patch = np.zeros((height + 2 * STROKE_THICKNESS, width + 2 * STROKE_THICKNESS), np.uint8)
        cv2.drawContours(patch, [contours[index]], -1, 1, STROKE_THICKNESS, offset=(-x, -y))
        segments.append(EdgeSegment(patch, (x, y)))
    return segments


def _compute_contour_areas(contours: Sequence[cv2.typing.MatLike]) -> Floats:
    """Compute the enclosed areas with a vectorised shoelace formula.

    `cv2.contourArea` would release and reacquire the GIL for each of thousands of contours.
    """
    if not contours:
        return np.empty(0)
    x, y = np.concatenate(contours).reshape(-1, 2).T.astype(np.float64)
    ends = np.cumsum([len(contour) for contour in contours])
    starts = np.append(0, ends[:-1])
    successors = np.arange(1, ends[-1] + 1)
    successors[ends - 1] = starts
    return np.asarray(np.abs(np.add.reduceat(x * y[successors] - y * x[successors], starts)) / 2)


def extract_component_segments(edges: Mask, count: int) -> list[EdgeSegment]:
    """Return the `count` largest connected components of `edges`, as Algorithm 1 specifies."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats(edges.view(np.uint8))
    segments = []
    for label in 1 + np.argsort(-stats[1:, cv2.CC_STAT_AREA], kind="stable")[:count]:
        x, y, width, height = stats[label, :4].tolist()
        patch = labels[y : y + height, x : x + width] == label
        segments.append(EdgeSegment(patch.view(np.uint8), (x, y)))
    return segments


def scatter_segments(
    segments: Sequence[EdgeSegment],
    size: Size,
    rng: np.random.Generator,
    *,
    rotation_degrees: float,
    translation: float,
) -> Mask:
    """Rotate each segment about its centroid, translate it, and return the union, (H, W).

    Args:
        segments: The segments to move.
        size: The image size. Pixels that leave the image are discarded.
        rng: Supplies three uniform samples per segment, in order.
        rotation_degrees: Maximum absolute rotation.
        translation: Maximum absolute translation, as a fraction of the width and of the height.
    """
    height, width = size
    limits = np.array([rotation_degrees, translation * width, translation * height])
    motions = rng.uniform(-limits, limits, (len(segments), 3)).tolist()
    union = np.zeros(size, np.uint8)
    for segment, (angle, *shift) in zip(segments, motions, strict=True):
        affine = np.array(cv2.getRotationMatrix2D(segment.centroid, angle, 1.0), np.float64)
        affine[:, 2] += np.add(segment.origin, shift)

        # Warp only the bounding box of the transformed patch.
        h, w = segment.patch.shape
        xs, ys = (affine @ [[-1, w, -1, w], [-1, -1, h, h], [1, 1, 1, 1]]).tolist()
        left, top = int(max(min(xs), 0)), int(max(min(ys), 0))
        right, bottom = int(min(max(xs) + 1, width)), int(min(max(ys) + 1, height))
        if left < right and top < bottom:
            affine[:, 2] -= left, top
            box = union[top:bottom, left:right]
            warped = cv2.warpAffine(segment.patch, affine, box.shape[::-1], flags=cv2.INTER_NEAREST)
            box |= np.asarray(warped, np.uint8)
    return union.view(np.bool_)


def thicken_lines(lines: Mask) -> Mask:
    """Dilate `lines` by one pixel: our interpretation of the `Render` step of Algorithm 1."""
    return cv2.dilate(lines.view(np.uint8), np.ones((STROKE_THICKNESS,) * 2, np.uint8)) > 0


def dilate_strokes(strokes: Mask) -> Mask:
    """Return the perturbation mask: `strokes` dilated twice with a 5x5 square."""
    return cv2.dilate(strokes.view(np.uint8), np.ones((5, 5), np.uint8), iterations=2) > 0


def darken_pixels(image: Image, mask: Mask | Map, amount: float) -> Image:
    """Subtract `amount` of the intensity range inside `mask`, with saturation (equation 3).

    A negative `amount` brightens. A float `mask` in [0, 1] weights the amount per pixel.
    """
    weights: NDArray[Any] = mask.view(np.uint8) if mask.dtype == bool else mask
    delta = cv2.convertScaleAbs(weights, alpha=round(abs(amount) * 255))
    operation = cv2.subtract if amount > 0 else cv2.add
    return np.asarray(operation(image, cv2.cvtColor(delta, cv2.COLOR_GRAY2RGB)), np.uint8)


def composite_images(background: Image, foreground: Image, mask: Mask) -> Image:
    """Return `foreground` inside `mask` and `background` elsewhere."""
    return np.asarray(cv2.copyTo(foreground, mask.view(np.uint8), background.copy()), np.uint8)
