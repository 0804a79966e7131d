"""Two control masks beyond "Geometric Collapse", matched in area to its scrambled edges."""

import cv2
import numpy as np

from veridical.core.arrays import Image, Mask, Size
from veridical.stimuli.edges import STROKE_THICKNESS

BLOB_SPACING = 64
"""Grid spacing in pixels of the random field whose peaks become blobs."""
MIN_LINE_LENGTH = 20


def draw_blobs(size: Size, area: int, rng: np.random.Generator) -> Mask:
    """Return smooth random blobs that cover `area` pixels with a short perimeter."""
    coarse = rng.standard_normal([side // BLOB_SPACING + 2 for side in size], np.float32)
    field = cv2.resize(coarse, size[::-1], interpolation=cv2.INTER_CUBIC)
    return np.asarray(field >= np.partition(field, -area, axis=None)[-area])


def draw_line_extensions(image: Image, area: int, extension_pixels: float) -> Mask:
    """Extend straight edges at both ends, longest first, until `area` pixels are covered.

    The mask excludes the edges themselves. It is smaller, or empty, if `image` has too few.
    """
    canvas = np.zeros(image.shape[:2], np.uint8)
    detected = cv2.createLineSegmentDetector().detect(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))[0]
    lines = np.empty((0, 2, 2)) if detected is None else detected.reshape(-1, 2, 2)
    lengths = np.linalg.norm(lines[:, 1] - lines[:, 0], axis=1)
    for index in np.argsort(-lengths, kind="stable"):
        if lengths[index] < MIN_LINE_LENGTH or cv2.countNonZero(canvas) >= area:
            break
        start, end = lines[index]
        offset = (end - start) / lengths[index] * extension_pixels
        extensions = np.rint([[start, start - offset], [end, end + offset]]).astype(np.int32)
        cv2.polylines(canvas, list(extensions), False, 1, STROKE_THICKNESS)
    return canvas.view(np.bool_)
