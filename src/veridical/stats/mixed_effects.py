"""A linear mixed model with a random intercept per table row, each of which has many samples."""

import warnings

import numpy as np
from numpy.typing import NDArray

from veridical.core.arrays import Floats

SINGULAR_VALUE_CUTOFF = 1e-12


class MixedModel:
    """Fits the two variances once, by statsmodels' REML, and the fixed effects for any weights.

    With the variances fixed, each row adds one term to the normal equations of generalised least
    squares, so a bootstrap draw costs one small solve.
    """

    def __init__(
        self, response: Floats, design: Floats, row_indices: NDArray[np.intp], row_count: int
    ) -> None:
        """Fit the variances to `response`, (samples,).

        `design`, (samples, effects), has full rank and includes an intercept column.
        `row_indices`, (samples,), is each sample's row, in ascending order.
        """
        ratio = _fit_variance_ratio(response, design, row_indices)
        augmented = np.column_stack([design, response])
        self._row_terms = np.zeros((row_count, design.shape[1], augmented.shape[1]))
        indices, starts = np.unique(row_indices, return_index=True)
        for index, block in zip(indices, np.split(augmented, starts[1:]), strict=True):
            sums, shrinkage = block.sum(axis=0), ratio / (1 + len(block) * ratio)
            self._row_terms[index] = (block.T @ block - shrinkage * np.outer(sums, sums))[:-1]

    def compute_fixed_effects(self, weights: Floats) -> Floats:
        """Return the fixed effects, (draws, effects), for row `weights`, (draws, rows).

        An effect is NaN if its column is zero in every resampled row.
        """
        equations = np.tensordot(weights, self._row_terms, 1)
        gram, moments = equations[..., :-1], equations[..., -1:]
        solution = np.linalg.pinv(gram, SINGULAR_VALUE_CUTOFF, hermitian=True) @ moments
        return np.where(gram.diagonal(axis1=1, axis2=2) > 0, solution[..., 0], np.nan)


def _fit_variance_ratio(response: Floats, design: Floats, row_indices: NDArray[np.intp]) -> float:
    """Return the random-intercept variance divided by the residual variance."""
    if len(np.unique(row_indices)) < 2 or response.std() < 1e-9:
        return 0.0
    from statsmodels.regression.mixed_linear_model import MixedLM  # Slow to import.

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns about a variance near 0, which is valid here.
        try:
            result = MixedLM(response, design, row_indices).fit(method="powell")
        except np.linalg.LinAlgError:  # The variance is exactly 0.
            return 0.0
    return float(result.cov_re_unscaled[0, 0])


def find_independent_columns(design: Floats) -> list[int]:
    """Return the indices of the columns that are linearly independent of those before them."""
    gram, indices = design.T @ design, list[int]()
    for column in range(len(gram)):
        candidate = [*indices, column]
        if np.linalg.matrix_rank(gram[np.ix_(candidate, candidate)]) == len(candidate):
            indices = candidate
    return indices
