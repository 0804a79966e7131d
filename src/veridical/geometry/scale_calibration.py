"""Calibration of a relative depth map's scale, and optionally shift, from reference lengths.

The shift is parameterised by `depth_range`, the ratio of the maximum depth to the minimum.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize_scalar

from veridical.core.arrays import Floats

SHIFT_GRID = np.linspace(np.log(0.02), np.log(1e4), 400)
"""Search grid of log(depth_range - 1)."""
MAX_RESIDUAL, MIN_SENSITIVITY, MIN_SHIFT_SEPARATION = 0.05, 0.1, 0.5


@dataclass(frozen=True, eq=False)
class LineSegments:
    """3D line segments, each defined by two pixels.

    Attributes:
        rays: Ray through each endpoint, scaled to z = 1, (N, 2, 3).
        get_depths: Maps a `depth_range` to the z depth of each endpoint, (N, 2).
    """

    rays: Floats
    get_depths: Callable[[float], Floats]

    def compute_endpoints(self, depth_range: float) -> Floats:
        """Compute the 3D endpoints, (N, 2, 3)."""
        return self.rays * self.get_depths(depth_range)[..., None]

    def compute_lengths(self, depth_range: float) -> Floats:
        """Compute the segment lengths, (N,)."""
        vectors = np.diff(self.compute_endpoints(depth_range), axis=1)
        return np.asarray(np.linalg.norm(vectors, axis=(1, 2)))

    def fit_scale(self, reference_lengths: Floats, depth_range: float) -> float:
        """Return the geometric mean ratio of `reference_lengths` to the segment lengths."""
        return float(np.exp(np.log(reference_lengths / self.compute_lengths(depth_range)).mean()))

    def fit_depth_ranges(self, reference_lengths: Floats) -> list[float] | None:
        """Return the depth ranges at which the lengths are proportional to `reference_lengths`.

        Return None if the proportions barely depend on the range, as for segments at one depth.
        """

        def compute_residuals(shift: float) -> Floats:
            log_ratios = np.log(reference_lengths / self.compute_lengths(1 + np.exp(shift)))
            return np.asarray(log_ratios - log_ratios.mean())

        def compute_loss(shift: float) -> float:
            return float(np.square(compute_residuals(shift)).mean())

        residuals = np.array([compute_residuals(shift) for shift in SHIFT_GRID])
        if np.ptp(residuals, axis=0).max() < MIN_SENSITIVITY:
            return None
        losses = np.pad(np.square(residuals).mean(axis=1), 1, constant_values=np.inf)
        (minima,) = np.nonzero((losses[1:-1] < losses[:-2]) & (losses[1:-1] <= losses[2:]))
        # Two lengths fit exactly or not at all. With more, small residuals are expected.
        max_loss = (MAX_RESIDUAL * (0.2 if len(reference_lengths) == 2 else 2)) ** 2
        shifts: list[float] = []
        for index in minima[losses[minima + 1].argsort()].tolist():
            bounds = SHIFT_GRID[max(0, index - 1)], SHIFT_GRID[min(len(SHIFT_GRID) - 1, index + 1)]
            best = minimize_scalar(compute_loss, bounds=bounds, method="bounded")
            if best.fun < max_loss and all(abs(best.x - x) > MIN_SHIFT_SEPARATION for x in shifts):
                shifts.append(float(best.x))
        return [1 + float(np.exp(shift)) for shift in shifts]
