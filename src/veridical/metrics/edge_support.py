"""Physical support for image edges ("Geometric Collapse", section 3.3 and appendix D.1).

Missing depth is NaN. Lengths are in pixels of an image with the area of 640x480.
"""

import math

import cv2
import numpy as np

from veridical.core.arrays import Image, Map, Mask
from veridical.metrics.surfaces import compute_gradient_magnitude

SHADOW_LIGHTNESS, MATERIAL_CHROMA, COLOR_WINDOW = 30, 15, 5
JUNCTION_RADIUS, MAX_JUNCTIONS, BAR_HALF_WIDTH = 10, 1000, 3
OCCLUSION_RATIO = 1.02
"""Minimum depth ratio of the stem's side to the other. At 1, half of all junctions would pass."""


def convert_to_lab(image: Image) -> Map:
    """Convert `image` to CIE Lab, with L in [0, 100], (H, W, 3)."""
    return np.asarray(cv2.cvtColor(image / np.float32(255), cv2.COLOR_RGB2Lab), np.float32)


def compute_fraction(condition: Mask, mask: Mask) -> float:
    """Compute the fraction of `mask` where `condition` holds, or NaN if `mask` is empty."""
    total = np.count_nonzero(mask)
    return float(np.count_nonzero(condition & mask) / total) if total else math.nan


def find_geometric_support(depth: Map) -> tuple[Mask, Mask]:
    """Return where the gradient of `depth` exceeds its median, and where the gradient is valid.

    The paper uses the median over its dataset. The per-image median is independent of the unit.
    """
    slopes = compute_gradient_magnitude(depth)
    valid = ~np.isnan(slopes)
    return slopes > (np.median(slopes[valid]) if valid.any() else np.inf), valid


def find_photometric_support(image: Image) -> Mask:
    """Return where the 5x5 colour range indicates a shadow or material boundary (equation 11)."""
    kernel = np.ones((COLOR_WINDOW,) * 2, np.uint8)
    lightness, a, b = cv2.split(cv2.morphologyEx(convert_to_lab(image), cv2.MORPH_GRADIENT, kernel))
    return np.asarray((lightness > SHADOW_LIGHTNESS) | (cv2.magnitude(a, b) > MATERIAL_CHROMA))


def check_junction_order(edges: Mask, depth: Map) -> Mask:
    """Return for each T-junction whether the stem's side is the farther one, (N,) (equation 12).

    A Harris corner of `edges` is a T-junction if its principal axis (the bar) extends in both
    directions, and other edge pixels (the stem) extend to exactly one side of the bar.
    """
    radius = JUNCTION_RADIUS
    corners = cv2.goodFeaturesToTrack(
        edges.astype(np.float32), MAX_JUNCTIONS, 0.05, radius, blockSize=5, useHarrisDetector=True
    )
    if corners is None:
        return np.zeros(0, bool)
    y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1].astype(np.float32)
    x, y = (offsets[x**2 + y**2 <= radius**2] for offsets in (x, y))
    columns, rows = corners.reshape(-1, 2).T[..., None] + radius
    disk = (rows + y).astype(int), (columns + x).astype(int)
    on_edge = np.pad(edges, radius)[disk]  # (corners, disk pixels)
    depths = np.pad(depth, radius, constant_values=np.nan)[disk]

    weights = on_edge / np.maximum(on_edge.sum(axis=1, keepdims=True), 1).astype(np.float32)
    mean_x, mean_y = weights @ x, weights @ y
    anisotropy = weights @ (x**2 - y**2) - mean_x**2 + mean_y**2
    angle = np.arctan2(2 * (weights @ (x * y) - mean_x * mean_y), anisotropy)[:, None] / 2
    along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)

    def has_edge(sector: Mask) -> Mask:
        return np.asarray((on_edge & sector).any(axis=1))

    on_bar, min_extent = np.abs(across) <= BAR_HALF_WIDTH, 0.7 * radius
    has_bar = has_edge(on_bar & (along > min_extent)) & has_edge(on_bar & (along < -min_extent))
    stem_sign = has_edge(across > min_extent).astype(np.float32) - has_edge(across < -min_extent)
    stem_offset = stem_sign[:, None] * across
    sides = [(sign * stem_offset > BAR_HALF_WIDTH) & ~np.isnan(depths) for sign in (1, -1)]
    valid = has_bar & sides[0].any(axis=1) & sides[1].any(axis=1)
    stem_depth, occluder_depth = (depths[valid].mean(axis=1, where=side[valid]) for side in sides)
    return np.asarray(stem_depth > OCCLUSION_RATIO * occluder_depth)
