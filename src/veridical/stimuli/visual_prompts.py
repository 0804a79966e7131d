"""Visual prompts: the markers that a VLM question refers to. Functions return a new image."""

from collections.abc import Sequence

import cv2
import numpy as np

from veridical.core.arrays import Box, Image
from veridical.core.camera import Camera
from veridical.geometry.resampling import get_size, resize

MARKER_COLORS = ((230, 25, 25), (20, 90, 255))
"""Red for the first marker, and blue for the second."""
WHITE, RED = (255, 255, 255), (255, 0, 0)
LABEL_SIDE_IN_LINE_WIDTHS, DEPTHLM_FOCAL_PIXELS = 9, 750
FONT = cv2.FONT_HERSHEY_SIMPLEX


def draw_points(image: Image, points: Sequence[tuple[float, float]], labels: str = "AB") -> Image:
    """Circle and label two `points`, (x, y), without covering the points themselves."""
    canvas, line_width = image.copy(), _get_line_width(image)
    for point, label, color in zip(points, labels, MARKER_COLORS, strict=True):
        x, y = round(point[0]), round(point[1])
        cv2.circle(canvas, (x, y), 3 * line_width, WHITE, line_width + 2, cv2.LINE_AA)
        cv2.circle(canvas, (x, y), 3 * line_width, color, line_width, cv2.LINE_AA)
        top = y - 14 * line_width if y > 15 * line_width else y + 5 * line_width
        _draw_label(canvas, label, x - 4 * line_width, top, color)
    return canvas


def draw_boxes(image: Image, boxes: Sequence[Box]) -> Image:
    """Outline two `boxes`, and label them 0 and 1."""
    canvas, line_width = image.copy(), _get_line_width(image)
    for (left, top, right, bottom), color in zip(boxes, MARKER_COLORS, strict=True):
        cv2.rectangle(canvas, (left, top), (right - 1, bottom - 1), color, line_width)
    side = LABEL_SIDE_IN_LINE_WIDTHS * line_width
    corners = [[left, top - side if top >= side else bottom] for left, top, _, bottom in boxes]
    corners = np.clip(corners, 0, np.array(image.shape[1::-1]) - side).tolist()
    if np.abs(np.subtract(*corners)).max() < side:  # The labels would overlap.
        left = corners[0][0]
        corners[1][0] = left + side if left + 2 * side <= image.shape[1] else left - side
    for label, (left, top), color in zip("01", corners, MARKER_COLORS, strict=True):
        _draw_label(canvas, label, left, top, color)
    return canvas


def draw_arrow(image: Image, camera: Camera, point: tuple[float, float]) -> Image:
    """Resize `image` to DepthLM's focal length, and draw DepthLM's small red arrow at `point`."""
    size, focal = get_size(image), DEPTHLM_FOCAL_PIXELS
    new_size = round(size[0] * focal / camera.fy), round(size[1] * focal / camera.fx)
    canvas = resize(image, new_size).copy()
    tip = (np.array(point) + 0.5) * new_size[::-1] / size[::-1]
    # Keep the tip 5 pixels from the border, so that the whole arrow fits.
    x, y = tip.astype(int).clip(5, np.array(new_size[::-1]) - 6)
    canvas[y, x - 5 : x] = canvas[y + np.array([-2, -1, 1, 2]), x - np.array([3, 2, 2, 3])] = RED
    return canvas


def _get_line_width(image: Image) -> int:
    """Return a width that still exceeds one pixel after a model resizes `image` to 336 pixels."""
    return max(2, round(max(image.shape) / 220))


def _draw_label(image: Image, label: str, left: int, top: int, color: tuple[int, int, int]) -> None:
    """Draw a one-character `label` in place, on a square that is clamped to the image."""
    line_width = _get_line_width(image)
    side = LABEL_SIDE_IN_LINE_WIDTHS * line_width
    left, top = np.clip([left, top], 0, np.maximum(0, np.array(image.shape[1::-1]) - side)).tolist()
    cv2.rectangle(image, (left, top), (left + side - 1, top + side - 1), color, -1)
    thickness = max(1, 2 * line_width // 3)
    scale = cv2.getFontScaleFromHeight(FONT, 7 * line_width, thickness)
    (width, height), _ = cv2.getTextSize(label, FONT, scale, thickness)
    origin = left + (side - width) // 2, top + (side + height) // 2
    cv2.putText(image, label, origin, FONT, scale, WHITE, thickness, cv2.LINE_AA)
