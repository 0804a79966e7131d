"""Ensembles and between-model spread, from the pixels that `uncertainty` sampled."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from veridical.core.arrays import Floats
from veridical.results.columns import RENDERED_COLUMN, drop_synthetic_rows
from veridical.results.findings import ALL_MODELS

MIN_UNCERTAINTY = 1e-4


def add_ensemble_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Add the spread between models and the ensembles' errors, on units that no model failed."""
    successful, model_count = rows[rows["failure"].isna()], rows["model"].nunique()
    shared = successful[successful.groupby("unit")["model"].transform("size") == model_count]
    if model_count < 2 or shared.empty:
        return rows
    scored = drop_synthetic_rows(shared).dropna(subset="abs_rel")
    best = str(scored.groupby("model")["abs_rel"].mean().idxmin()) if len(scored) else None

    spreads, added_rows = {}, list[dict[str, Any]]()
    for unit, members in shared.groupby("unit", sort=False):
        log_depths, first = np.log(np.stack(members["pixel_depth"].tolist())), members.iloc[0]
        if not first["scored"]:  # Without ground truth, each model has its own scale.
            log_depths -= log_depths.mean(axis=1, keepdims=True)
        spreads[unit] = log_depths.std(axis=0)
        keys = {key: first[key] for key in ("unit", "cluster", RENDERED_COLUMN) if key in first}
        unit_rows = [{"spread": float(spreads[unit].mean()), "across_models": True}]
        if first["scored"] and best:
            unit_rows += _score_ensembles(members, log_depths, best)
        added_rows += ({"model": ALL_MODELS, **keys, **row} for row in unit_rows)
    rows = rows.assign(pixel_models=rows["unit"].map(spreads.get))
    return pd.concat([rows, pd.DataFrame(added_rows)], ignore_index=True)


def _score_ensembles(
    members: pd.DataFrame, log_depths: Floats, best: str
) -> Iterator[dict[str, Any]]:
    """Score the plain and the inverse-variance-weighted mean of `log_depths`, (models, pixels)."""
    uncertainties = np.stack(members["pixel_combined"].tolist()).clip(min=MIN_UNCERTAINTY)
    best_error = members.loc[members["model"] == best, "abs_rel"].item()
    for name, weights in {"plain": None, "weighted": uncertainties**-2.0}.items():
        depth = np.exp(np.average(log_depths, axis=0, weights=weights))
        error = float(np.abs(depth / members["pixel_truth"].iloc[0] - 1).mean())
        yield {"ensemble": name, "abs_rel": error, "best": best, "best_abs_rel": best_error}
