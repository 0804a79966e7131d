"""Adoption of false image edges into predicted depth ("Geometric Collapse", appendix B.6)."""

import math
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from veridical.core.arrays import Map, Mask, Values
from veridical.metrics.surfaces import compute_gradient

NORMAL_SIGMA = 2.0


@dataclass(frozen=True, eq=False)
class Strokes:
    """Drawn lines and their normal directions.

    Attributes:
        mask: The stroke pixels.
        normal_angles: Normal direction at each stroke pixel, in radians modulo pi, (N,).
    """

    mask: Mask
    normal_angles: Values

    @classmethod
    def from_mask(cls, mask: Mask) -> Self:
        """Estimate normals with the structure tensor, which is also defined on the centre line."""
        dx, dy = compute_gradient(mask.astype(np.float32))
        cosine = cv2.GaussianBlur(dx**2 - dy**2, (0, 0), NORMAL_SIGMA)[mask]
        sine = cv2.GaussianBlur(2 * dx * dy, (0, 0), NORMAL_SIGMA)[mask]
        return cls(mask, np.asarray(np.arctan2(sine, cosine) / 2, np.float32))


def compute_adoption_rate(values: Map, strokes: Strokes, angle_degrees: float) -> float:
    """Compute the fraction of stroke pixels with a strong gradient of `values` across the stroke.

    The gradient must exceed the map's median and be within `angle_degrees` of either normal.
    """
    dx, dy = compute_gradient(values)
    magnitudes, mask, angles = cv2.magnitude(dx, dy), strokes.mask, strokes.normal_angles
    along_normal = dx[mask] * np.cos(angles) + dy[mask] * np.sin(angles)
    is_aligned = np.abs(along_normal) > math.cos(math.radians(angle_degrees)) * magnitudes[mask]
    return float(np.mean(is_aligned & (magnitudes[mask] > np.median(magnitudes))))
