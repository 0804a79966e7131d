"""Checks that the data and the models of an earlier run are unchanged before it is reused."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Literal

from veridical.core.arrays import Map
from veridical.core.errors import InputError
from veridical.core.model_types import DepthOutput, Prediction, Request, TextOutput
from veridical.engine.journal import Journal
from veridical.engine.plan import Plan
from veridical.engine.predictor import Predictor
from veridical.engine.verification import compute_difference, summarize_output
from veridical.results.run import Run
from veridical.results.schema import OutputSummary, RunRecord

Verification = Literal["unchanged", "changed", "nondeterministic", "unavailable"]
NOISE_FACTOR = 3
"""A stochastic model has changed if it differs from the run by this many times its own noise."""


def has_retryable_inputs(run: Run) -> bool:
    """Return whether a finished run has failures or unreadable inputs."""
    has_unreadable = any(skip.probe and not skip.not_applicable for skip in run.record.skipped)
    return has_unreadable or any(finding.failed for finding in run.finding_list)


def make_fingerprint_lookup(plan: Plan) -> Callable[[str], str]:
    """Return a function from a unit's name to its fingerprint, or to "" if `plan` lacks it."""
    layers = {layer for probe in plan.probes for layer in probe.selection.layers}
    units = {selected.unit.name: selected for selected in plan.units}
    return lru_cache(1024)(
        lambda name: units[name].compute_fingerprint(layers) if name in units else ""
    )


def require_only_repairs(
    earlier: RunRecord, current: RunRecord, journal: Journal, path: Path
) -> None:
    """Reject changed data, unless every measured unit that differs was unreadable."""
    is_same_selection = earlier.data.metadata_fingerprint == current.data.metadata_fingerprint
    is_repair = is_same_selection and journal.changed_units <= journal.unreadable_units
    if not (is_repair or earlier.get_identity() == current.get_identity()):
        raise InputError(f"{path} holds a run that differs in its data: choose another --out")


def verify_output(predictor: Predictor, request: Request, expected: OutputSummary) -> Verification:
    """Recompute `request`. After a mismatch, a second pass measures the model's own noise.

    Raises:
        ModelFailure: The model now fails on `request`.
    """
    first = summarize_result(predictor.recompute_request(request))
    if (difference := compute_difference(first, expected)) <= predictor.tolerance:
        return "unchanged"
    noise = compute_difference(first, summarize_result(predictor.recompute_request(request)))
    return "nondeterministic" if difference <= NOISE_FACTOR * noise else "changed"


def summarize_result(result: Prediction | TextOutput | Map) -> OutputSummary:
    """Summarise what `Predict` returns for a model of any kind."""
    if isinstance(result, TextOutput):
        return summarize_output(result)
    if isinstance(result, Prediction):
        return summarize_output(DepthOutput(result.values, result.focal_pixels))
    return summarize_output(DepthOutput(result))
