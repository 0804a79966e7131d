"""Generates ordinal point pairs of each category from a sample's ground truth."""

from collections.abc import Collection, Iterator
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from veridical.core.arrays import Map, Mask
from veridical.data.pairs import Pair
from veridical.data.sample import Sample
from veridical.geometry.planes import fit_frame_planes
from veridical.metrics.pixel_attributes import is_border, is_textureless
from veridical.probes.common.ground_truth import (
    GLASS,
    MIRROR,
    OTHER,
    is_reflective,
)
from veridical.stimuli.ordinal import is_smooth, sample_point_pairs

Category = Literal["normal", "textureless", "glass", "mirror", "poster", "illusion"]
MIN_DEPTH_RATIOS: dict[Category, float] = {
    "normal": 1.15,
    "textureless": 1.15,
    "glass": 1.25,
    "mirror": 1.25,
    "poster": 1.06,
}
ATTEMPT_COUNT, BORDER_FRACTION = 2000, 0.03


def generate_pairs(
    sample: Sample,
    sensor_depth: Map,
    surfaces: NDArray[np.uint8],
    poster_mask: Mask | None,
    categories: Collection[Category],
    max_count: int,
) -> Iterator[Pair]:
    """Yield up to `max_count` pairs of each of `categories`. All maps are (H, W)."""
    reflective = is_reflective(surfaces)
    depth = np.where(reflective, np.float32("nan"), sensor_depth)
    for region, plane in fit_frame_planes(reflective, sensor_depth, sample.camera_or_default):
        # A false reading always lies beyond the surface. One in front of it is a real object.
        depth[region] = np.fmin(plane, sensor_depth)[region]
    # A marker needs space around its point.
    eligible = is_smooth(depth, ignore_holes=True) & ~is_border(sample.size, BORDER_FRACTION)
    ordinary, textureless = eligible & (surfaces == OTHER), is_textureless(sample.image)
    on_poster = eligible & (False if poster_mask is None else poster_mask)
    masks: dict[Category, tuple[Mask, Mask]] = {
        "normal": (ordinary & ~textureless,) * 2,
        "textureless": (ordinary & textureless,) * 2,
        "glass": (eligible & (surfaces == GLASS), ordinary),
        "mirror": (eligible & (surfaces == MIRROR), ordinary),
        "poster": (on_poster, ordinary & ~on_poster),
    }
    for category in filter(categories.__contains__, masks):
        rng = sample.make_rng(f"{category} pairs")
        points = sample_point_pairs(
            rng, depth, masks[category], MIN_DEPTH_RATIOS[category], ATTEMPT_COUNT
        )
        xy_pairs = (tuple(map(tuple, pair)) for pair in points[:max_count, :, ::-1].tolist())
        for near, far in dict.fromkeys(xy_pairs):
            closer: Literal["a", "b"] = "a" if rng.random() < 0.5 else "b"
            a, b = (near, far) if closer == "a" else (far, near)
            yield Pair(image=sample.name, a=a, b=b, closer=closer, category=category)
