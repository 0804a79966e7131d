"""Samples ordinal depth pairs that vertical image position cannot predict."""

import numpy as np
from numpy.random import Generator

from veridical.core.arrays import Map
from veridical.data.pairs import Pair
from veridical.metrics.illusion import find_changed_region
from veridical.stimuli.ordinal import is_smooth, sample_point_pairs

CANDIDATE_COUNT = 20_000
MIN_DEPTH_RATIO = 1.06
MIN_ROW_OFFSET = 4 / 640
"""The minimum vertical offset between a pair's points, as a fraction of the image width."""


def sample_illusion_pairs(
    rng: Generator, ground_truth: Map, depicted: Map, *, image: str, category: str
) -> list[Pair]:
    """Sample four balanced pairs, each with a point in the changed region, or return `[]`.

    The closer point is the lower one in two pairs and the upper one in the other two, and within
    each two it is once `a` and once `b`. Pairs whose order `depicted` reverses are preferred.
    """
    smooth_mask = is_smooth(ground_truth) & is_smooth(depicted)
    masks = smooth_mask & find_changed_region(ground_truth, depicted), smooth_mask
    points = sample_point_pairs(rng, ground_truth, masks, MIN_DEPTH_RATIO, CANDIDATE_COUNT)
    depths, depicted_depths = (
        depth[points[..., 0], points[..., 1]] for depth in (ground_truth, depicted)
    )
    row_offsets = (points[:, 0, 0] - points[:, 1, 0]) / ground_truth.shape[1]
    misleading = depicted_depths[:, 0] > MIN_DEPTH_RATIO * depicted_depths[:, 1]
    ranked = np.argsort(~misleading, kind="stable")
    groups = [ranked[sign * row_offsets[ranked] > MIN_ROW_OFFSET][:2] for sign in (1, -1)]
    if min(map(len, groups)) < 2:
        return []

    pairs = []
    for position, index in enumerate(np.concatenate(groups)):
        near, far = ((int(x), int(y)) for y, x in points[index])
        swapped = position % 2 == 1
        pairs.append(
            Pair(
                image=image,
                a=far if swapped else near,
                b=near if swapped else far,
                closer="b" if swapped else "a",
                category=category,
                misleading=bool(misleading[index]),
                why=f"It is {depths[index, 0]:.2f} m away, and the other {depths[index, 1]:.2f} m.",
            )
        )
    return [pairs[index] for index in rng.permutation(len(pairs))]
