"""Names of the row columns and findings that every probe shares."""

import pandas as pd

FAILURE_RATE = "failure_rate"
RENDERED_COLUMN = "rendered"
"""Whether the unit is synthetic. Present only in a run with synthetic units."""
CORRELATION_COLUMN = "truth_correlation"
"""The rank correlation of predicted and ground-truth depth, on a unit's first row."""
NEGATIVE_SCALE_FAILURE = "gave a negative fitted scale: near and far are swapped"
"""The failure of a unit whose scale-and-shift alignment would invert the prediction."""


def drop_synthetic_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Drop the synthetic rows unless all are synthetic, so that no metric mixes the two kinds."""
    if RENDERED_COLUMN in rows and not rows[RENDERED_COLUMN].all():
        return rows[~rows[RENDERED_COLUMN]]
    return rows
