"""The mixed model of `surfaces`: the factor by which each pixel attribute multiplies the error."""

import math

import numpy as np

from veridical.core.arrays import Floats
from veridical.probes.common.ground_truth import OTHER, SURFACES
from veridical.stats.mixed_effects import MixedModel, find_independent_columns
from veridical.stats.pooled_statistics import (
    PooledStatistic,
    RawColumns,
    WeightedEstimator,
    flatten_cells,
)

ERROR_FLOOR = 0.01
"""Added to the relative error before its logarithm is taken."""
NEAR, MIDDLE, FAR = range(3)


def _extract_attributes(table: RawColumns) -> dict[str, Floats]:
    surface, texture, thin, distance, dark = (
        flatten_cells(table[f"pixel_{name}"])[0]
        for name in ("surface", "texture", "thin", "distance", "dark")
    )
    ordinary_texture = texture[surface == OTHER]
    low, high = np.quantile(ordinary_texture if len(ordinary_texture) else texture, [1 / 3, 2 / 3])
    return {
        **{name: surface == kind for kind, name in enumerate(SURFACES) if kind != OTHER},
        "low texture": texture <= low,
        "medium texture": (texture > low) & (texture <= high),
        "thin": thin,
        "near": distance == NEAR,
        "far": distance == FAR,
        "dark": dark,
    }


def _fit_error_factors(table: RawColumns) -> WeightedEstimator:
    error, row = flatten_cells(table["pixel_error"])
    attributes, row_count = _extract_attributes(table), len(table["pixel_error"])
    design = np.column_stack([np.ones(len(error)), *attributes.values()])
    # An attribute that is absent, or collinear with others, gets no factor.
    columns = find_independent_columns(design)
    design, names = design[:, columns], [[*attributes][column - 1] for column in columns[1:]]
    model = MixedModel(np.log(error.astype(np.float64) + ERROR_FLOOR), design, row, row_count)
    return WeightedEstimator(
        lambda weights: np.exp(model.compute_fixed_effects(weights)[:, 1:]),
        np.array([np.bincount(row, column, row_count) > 0 for column in design.T[1:]]),
        [{"attribute": name} for name in names],
    )


ERROR_FACTORS = PooledStatistic(_fit_error_factors, (0, math.inf))
