"""Local surface shape of a prediction ("Geometric Collapse", section 5.3 and appendix H.2).

A relative prediction has no metric scale, and most images have no intrinsics. A map normalised to
[0, 1] is therefore treated as a relief: a height field scaled by the square root of the image area.
This convention and the thresholds are our choice, not the paper's.
"""

import math

import cv2
import numpy as np

from veridical.core.arrays import Map, Values

VARIANCE_PATCH, PLANE_PATCH = 5, 7
FOLD_CURVATURE, FOLD_RADIUS = 0.5, 2
"""Minimum change of the relief's slope per pixel at a fold, and the fold's half-width."""


def compute_gradient(values: Map) -> tuple[Map, Map]:
    """Compute the Sobel derivatives (dx, dy) per pixel. NaN propagates to adjacent pixels."""
    dx = cv2.Sobel(values, cv2.CV_32F, 1, 0, scale=1 / 8, borderType=cv2.BORDER_REPLICATE)
    dy = cv2.Sobel(values, cv2.CV_32F, 0, 1, scale=1 / 8, borderType=cv2.BORDER_REPLICATE)
    return np.asarray(dx, np.float32), np.asarray(dy, np.float32)


def compute_gradient_magnitude(values: Map) -> Map:
    """Compute the magnitude of the Sobel gradient, (H, W)."""
    return np.asarray(cv2.magnitude(*compute_gradient(values)), np.float32)


def compute_relief_normals(values: Map) -> Values:
    """Compute the unit normals of the relief, (3, H, W)."""
    dx, dy = compute_gradient(_scale_to_relief(values))
    length = np.sqrt(dx**2 + dy**2 + 1)
    return np.asarray(np.stack([-dx, -dy, np.ones_like(dx)]) / length, np.float32)


def compute_mean_angle(first: Values, second: Values) -> float:
    """Compute the mean angle in degrees between two fields of unit vectors, each (3, ...)."""
    # Use the chord length, because arccos loses precision at small angles.
    chords = np.sqrt(np.square(first - second).sum(axis=0))
    return math.degrees(2 * np.arcsin((chords / 2).clip(max=1)).mean(dtype=np.float64))


def compute_normal_variance(unit_normals: Values) -> float:
    """Compute the mean over 5x5 patches of the total variance of `unit_normals`, (3, H, W)."""
    # For unit vectors, the total variance is 1 minus the squared length of the mean.
    means = (cv2.blur(component, (VARIANCE_PATCH,) * 2) for component in unit_normals)
    return max(0.0, 1 - sum(float(np.square(mean).mean(dtype=np.float64)) for mean in means))


def compute_planarity_error(values: Map) -> float:
    """Compute the mean over 7x7 patches of the RMS residual of a least-squares plane."""
    # 1, x and y are orthogonal on a square grid, so their projections are subtracted separately.
    radius, heights = PLANE_PATCH // 2, values.astype(np.float64)
    box = np.full(PLANE_PATCH, 1 / PLANE_PATCH)
    ramp = np.arange(-radius, radius + 1.0)
    ramp /= PLANE_PATCH * ramp.std()
    residual = np.asarray(cv2.sepFilter2D(heights**2, -1, box, box), np.float64)
    for kernels in [(box, box), (ramp, box), (box, ramp)]:
        residual -= cv2.sepFilter2D(heights, -1, *kernels) ** 2
    return float(np.sqrt(residual[radius:-radius, radius:-radius].clip(min=0)).mean())


def compute_folded_fraction(values: Map) -> float:
    """Compute the fraction of pixels where the relief has high curvature and its slope reverses."""
    relief = _scale_to_relief(values)
    dx, dy = compute_gradient(relief)
    inner, span = slice(FOLD_RADIUS, -FOLD_RADIUS), 2 * FOLD_RADIUS
    dot_x = dx[inner, :-span] * dx[inner, span:] + dy[inner, :-span] * dy[inner, span:]
    dot_y = dx[:-span, inner] * dx[span:, inner] + dy[:-span, inner] * dy[span:, inner]
    is_sharp = np.abs(cv2.Laplacian(relief, cv2.CV_32F))[inner, inner] > FOLD_CURVATURE
    return float(np.mean(is_sharp & (np.minimum(dot_x, dot_y) < 0)))


def _scale_to_relief(values: Map) -> Map:
    return values * np.float32(math.sqrt(values.size))
