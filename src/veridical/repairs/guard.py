"""Cue selection: detection and inpainting of edges that no camera could have recorded.

Section 5.6 of "Geometric Collapse" calls for this, and the method is ours. It applies three tests
to each intensity step, along rows and along columns:

- Optics. A lens spreads every real edge over more than one pixel.
- Illumination. Shadows are multiplicative and glare is additive, so a narrow gap in a bright
  surface never reaches zero.
- Continuity. A step that fails either test counts only if it is paired with a nearby step of
  opposite sign. The band between the two then overlays a scene that continues behind it.

A score is an implausibility in [0, 1]. The constants were tuned on half of the rooms of NYU Depth
V2: see `benchmarks/guard.py`.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from veridical.core.arrays import Image, Map, Mask, Values
from veridical.stimuli.edges import REFERENCE_PIXELS

MIN_STEP = 12
"""In grey levels. Below this, noise dominates the measured abruptness of a step."""
NOISE_MARGIN = 4
"""Noise is abrupt too, so a step must also be this multiple of the image's median step."""
MAX_BLACK_LEVEL, MIN_LIT_LEVEL = 1, 50
"""A colour channel that falls from the lit level to the black level fails the illumination test."""
LOW_THRESHOLD, HIGH_THRESHOLD = 0.5, 0.8
"""Hysteresis thresholds: the scores of a candidate step, and of a seed pixel of a component."""

# In pixels at the reference area. They are scaled up for larger images.
EDGE_WINDOW, MAX_BAND_WIDTH, POLARITY_WINDOW, MIN_SEED_PIXELS = 15, 32, 241, 100


@dataclass(frozen=True, eq=False)
class Review:
    """The result of `review`.

    Attributes:
        plausibility: In [0, 1] on edges and on the bands between them, NaN elsewhere, (H, W).
        quarantined: The pixels to inpaint.
    """

    plausibility: Map
    quarantined: Mask


@dataclass(frozen=True, eq=False)
class _ScanResult:
    """The result of scanning along one axis. Each map is (H, W).

    Attributes:
        steps: The score of each step, NaN elsewhere.
        dark: The score of each band that is darker than its surroundings, 0 elsewhere.
        bright: The same for brighter bands.
        votes: 1 at the start of a dark band, and -1 at the start of a bright one.
    """

    steps: Map
    dark: Map
    bright: Map
    votes: Map


def guard(image: Image) -> Image:
    """Inpaint the implausible edges of `image`. Return the same array if there are none."""
    return inpaint_bands(image, review(image).quarantined)


def inpaint_bands(image: Image, mask: Mask) -> Image:
    """Inpaint `mask` by the Navier-Stokes method, which continues real edges through a band."""
    if not mask.any():
        return image
    return np.asarray(cv2.inpaint(image, mask.view(np.uint8), 3, cv2.INPAINT_NS), np.uint8)


def review(image: Image) -> Review:
    """Score the plausibility of each edge of `image`, and select the bands to inpaint."""
    scale = math.sqrt(max(1, image.size / 3 / REFERENCE_PIXELS))
    rows = _scan_rows(image, scale)
    transposed = _scan_rows(np.asarray(cv2.transpose(image), np.uint8), scale)
    columns = _ScanResult(*(np.asarray(cv2.transpose(map_)) for map_ in vars(transposed).values()))

    # The gap between two dark strokes is also a bright band. Every step of a dark stroke borders a
    # dark band but only some border a gap, so the locally more frequent polarity is the overlay.
    side = round(POLARITY_WINDOW * scale)
    is_dark = cv2.blur(rows.votes + columns.votes, (side, side)) >= 0
    dark, bright = np.maximum(rows.dark, columns.dark), np.maximum(rows.bright, columns.bright)
    bands = np.where(is_dark, dark, bright)
    label_count, components = cv2.connectedComponents((bands > 0).view(np.uint8))
    labels = np.asarray(components, np.int32)
    seed_counts = np.bincount(labels[bands > HIGH_THRESHOLD], minlength=label_count)
    scores = np.where(bands > 0, bands, np.fmax(rows.steps, columns.steps))
    return Review(1 - scores, (seed_counts >= MIN_SEED_PIXELS * scale**2)[labels])


def _scan_rows(image: Image, scale: float) -> _ScanResult:
    size = image.shape[:2]
    indices, heights, raw_scores = _find_steps(image)

    def scatter_to_map(values: Values, fill_value: float = 0) -> Map:
        result = np.full(size, fill_value, np.float32)
        result.ravel()[indices] = values
        return result

    # A real edge is abrupt wherever it coincides with a pixel boundary. So average the scores in a
    # window, weighted by step height. Adding `MIN_STEP` lowers the score of isolated steps.
    window = (round(EDGE_WINDOW * scale),) * 2
    weighted_sum, total_weight = (
        cv2.boxFilter(scatter_to_map(values), -1, window, normalize=False).ravel()[indices]
        for values in (np.abs(heights) * raw_scores, np.abs(heights))
    )
    scores = np.asarray(weighted_sum / (total_weight + MIN_STEP), np.float32)

    candidates = np.flatnonzero((raw_scores > LOW_THRESHOLD) & (scores > LOW_THRESHOLD))
    first, second = candidates[:-1], candidates[1:]
    is_band = (
        (indices[first] // size[1] == indices[second] // size[1])
        & (indices[second] - indices[first] <= MAX_BAND_WIDTH * scale)
        & (heights[first] * heights[second] < 0)
    )
    first, second = first[is_band], second[is_band]

    widths = indices[second] - indices[first]
    interior = np.repeat(indices[second] + 1 - widths.cumsum(), widths) + np.arange(widths.sum())
    polarity, band_scores = -np.sign(heights[first]), np.minimum(scores[first], scores[second])
    signed, votes = np.zeros(size, np.float32), np.zeros(size, np.float32)
    signed.ravel()[interior] = np.repeat(polarity * band_scores, widths)
    votes.ravel()[indices[first]] = polarity
    dark, bright = signed.clip(min=0), (-signed).clip(min=0)
    return _ScanResult(scatter_to_map(scores, np.nan), dark, bright, votes)


def _find_steps(image: Image) -> tuple[NDArray[np.intp], Values, Values]:
    """Find the intensity steps along the rows, by non-maximum suppression of the gradient.

    Returns:
        For each step, (N,): the flat index of the preceding pixel, the signed height in grey
        levels, and the higher score of the optics and illumination tests.
    """
    width = image.shape[1]
    gray = cv2.transform(image.astype(np.float32), np.full((1, 3), 1 / 3))
    # The last column has zero gradient, so that steps in adjacent rows are never neighbours.
    dx = np.diff(gray, axis=1, append=gray[:, -1:]).ravel()
    magnitudes = np.abs(dx)
    indices = np.flatnonzero(magnitudes >= max(MIN_STEP, NOISE_MARGIN * np.median(magnitudes[::7])))
    heights = dx[indices]
    before, after = ((dx[indices + offset] / heights).clip(min=0) for offset in (-1, 1))
    is_peak = (before <= 1) & (after < 1)
    indices, heights = indices[is_peak], heights[is_peak]
    abruptness = (1 - before - after)[is_peak].clip(min=0)

    # Sample one pixel further out on each side, beyond the blur of the edge.
    pixels, columns = image.reshape(-1, 3), indices % width
    left, right = pixels[indices - (columns > 0)], pixels[indices + 1 + (columns < width - 2)]
    is_rising = heights[:, None] > 0
    dark, bright = np.where(is_rising, left, right), np.where(is_rising, right, left)
    falls_to_black = (dark <= MAX_BLACK_LEVEL) & (bright >= MIN_LIT_LEVEL)
    return indices, heights, np.maximum(abruptness, falls_to_black.any(axis=1))
