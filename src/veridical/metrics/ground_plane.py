"""Ground plane and navigable area ("Geometric Collapse", appendix H.3).

Maps are normalised to [0, 1]. The disparity of a 3D plane is linear in the pixel coordinates.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from veridical.core.arrays import Floats, Map, Mask
from veridical.geometry.planes import find_ransac_inliers
from veridical.metrics.surfaces import compute_mean_angle

GROUND_FRACTION, NAVIGABLE_TOLERANCE, INLIER_TOLERANCE = 0.3, 0.1, 0.02
TRIAL_COUNT, POINT_COUNT = 256, 2048


@dataclass(frozen=True, eq=False)
class Ground:
    """The plane fitted to the bottom of a map.

    Attributes:
        plane: (a, b, c) of a x + b y + c, with x and y divided by the square root of the area.
        navigable: The pixels of the whole map within `NAVIGABLE_TOLERANCE` of the plane.
    """

    plane: Floats
    navigable: Mask

    def compute_tilt(self, other: "Ground") -> float:
        """Compute the angle to the plane of `other`, in degrees."""
        first, second = (np.array([*ground.plane[:2], 1], np.float32) for ground in (self, other))
        return compute_mean_angle(first / np.linalg.norm(first), second / np.linalg.norm(second))


def find_ground(values: Map) -> Ground:
    """Fit a plane to the bottom 30 % of `values` by RANSAC. Sampling depends only on the size."""
    height, width = values.shape
    side, rng = math.sqrt(values.size), np.random.default_rng(0)
    y = rng.integers(int(height * (1 - GROUND_FRACTION)), height, POINT_COUNT)
    x = rng.integers(width, size=POINT_COUNT)
    points = np.column_stack([x / side, y / side, values[y, x]])
    triples = points[rng.integers(POINT_COUNT, size=(TRIAL_COUNT, 3))]
    inliers = points[find_ransac_inliers(points, triples, INLIER_TOLERANCE, along_z=True)]
    design = np.column_stack([inliers[:, :2], np.ones(len(inliers))])
    a, b, c = plane = np.linalg.lstsq(design, inliers[:, 2])[0]
    fitted = a * np.arange(width) / side + (b * np.arange(height) / side + c)[:, None]
    return Ground(plane, np.abs(values - fitted) < NAVIGABLE_TOLERANCE)


def compute_fragmentation(navigable: Mask) -> float:
    """Compute the fraction of `navigable` outside its largest component, or NaN if it is empty."""
    areas = cv2.connectedComponentsWithStats(navigable.view(np.uint8))[2][1:, cv2.CC_STAT_AREA]
    return float(1 - areas.max() / areas.sum()) if len(areas) else math.nan
