"""The paper's internal probe: whether the hidden state changed between views with one answer."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from veridical.probes.base import Row
from veridical.probes.common.spatial_queries import DistanceEstimate
from veridical.stats.response_statistics import assign_bins

MAX_PAIR_COUNT = 512
MAX_STATIC_RATIO = 0.1
"""A state counts as unchanged below this fraction of the change that another scene causes."""
NOISE_FLOOR = 0.01
"""The lower bound of that change, as a fraction of the state's norm."""


def compare_hidden_states(estimates: Sequence[DistanceEstimate], bin_width: float) -> Iterator[Row]:
    """Yield a row for each pair of views whose estimates fall in the same bin."""
    bins = assign_bins(np.array([estimate.metres for estimate in estimates]), bin_width)
    for i, j in combinations(range(len(estimates)), 2):
        first, second = estimates[i].hidden_state, estimates[j].hidden_state
        if bins[i] == bins[j] and first is not None and second is not None:
            norms = np.linalg.norm([first, second], axis=1).astype(np.float64)
            yield {
                "view": i,
                "other_view": j,
                "cosine": min(1.0, float(first @ second / (norms.prod() or np.nan))),
                "l2": compute_state_distance(estimates[i], estimates[j]),
                "state_length": norms.mean(),
            }


def compute_state_distance(first: DistanceEstimate, second: DistanceEstimate) -> float | None:
    """Return the L2 distance between two hidden states, or None if either is missing."""
    if first.hidden_state is None or second.hidden_state is None:
        return None
    return float(np.linalg.norm(first.hidden_state - second.hidden_state))


def classify_collapse(rows: pd.DataFrame) -> pd.DataFrame:
    """Sample each model's pairs of views, and mark them as representation or decision collapse."""
    if "cosine" not in rows:
        return rows
    other_scene = rows["l2"].where(rows["change"] == "other scene").groupby(rows["model"])
    reference = np.maximum(other_scene.transform("median"), NOISE_FLOOR * rows["state_length"])
    ratio = rows["l2"] / reference
    sampled = [
        index
        for _, pairs in rows[ratio.notna()].groupby("model", sort=False)
        for index in pairs.sample(min(len(pairs), MAX_PAIR_COUNT), random_state=0).index
    ]
    is_static = (ratio < MAX_STATIC_RATIO).astype(float).where(ratio.notna())
    return rows.assign(
        l2_ratio=ratio,
        sampled=rows.index.isin(sampled),
        representation_collapse=is_static,
        decision_collapse=1 - is_static,
    )
