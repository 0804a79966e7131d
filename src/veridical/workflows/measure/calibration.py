"""Prediction intervals for measurements, from a model's errors in a `measuring` run."""

from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from veridical.core.errors import InputError
from veridical.engine.predictor import ResolvedModel
from veridical.models.adapters.function import CodeModel
from veridical.probes.perception.measuring import EDGES_METRES, LENGTHS, Measuring
from veridical.results.columns import RENDERED_COLUMN, drop_synthetic_rows
from veridical.results.run import RECORD_FILE, Run, ensure_run, load_run

INTERVAL_QUANTILES = (0.05, 0.95)
MIN_PAIRS_PER_BIN = 50


@dataclass(frozen=True, eq=False)
class ErrorCalibration:
    """One model's rows from a `measuring` run."""

    rows: pd.DataFrame
    dataset_name: str

    def compute_interval(
        self, metres: float, *, has_reference: bool
    ) -> tuple[tuple[float, float] | None, str]:
        """Return the 90% interval for a measured length, or None, and a note on its basis."""
        if not EDGES_METRES[0] <= metres < EDGES_METRES[-1]:
            return None, "Uncalibrated: the model was evaluated only on lengths of 0.3 to 3 m."
        length_bin = LENGTHS[np.digitize(metres, EDGES_METRES) - 1]
        rows = self.rows[self.rows["length"] == length_bin]
        if len(rows) < MIN_PAIRS_PER_BIN:
            return None, f"Uncalibrated: the measuring run has too few lengths of {length_bin}."
        ratios = rows["true_metres"] / rows["referenced_metres" if has_reference else "metres"]
        low, high = (metres * np.quantile(ratios, INTERVAL_QUANTILES)).tolist()
        noun = (
            "rendered images"
            if RENDERED_COLUMN in rows and rows[RENDERED_COLUMN].any()
            else "images"
        )
        return (low, high), (
            f"This interval covered the ground truth for 90% of lengths of {length_bin}, in "
            f"{rows['unit'].nunique():,} {noun} of {self.dataset_name} with a known focal length."
        )


def load_calibration(
    model: ResolvedModel, run: Run | str | PathLike[str] | None
) -> ErrorCalibration | None:
    """Load the calibration of `model` from `run`, by default its latest run under `runs/`."""
    if run is not None:
        run = ensure_run(run)
        if calibration := _read_calibration(model, run):
            return calibration
        raise InputError(
            f"{run.path} has no measuring rows of {model.adapter.name} with its current settings"
        )
    if not model.info.revision:  # Without a revision, a code change would go undetected.
        return None
    runs = []
    for record_path in Path("runs").glob(f"*/{RECORD_FILE}"):
        with suppress(InputError):  # An incomplete run, or another tool's file.
            runs.append(load_run(record_path.parent))
    runs.sort(key=lambda candidate: candidate.record.started, reverse=True)
    return next(filter(None, (_read_calibration(model, candidate) for candidate in runs)), None)


def _read_calibration(model: ResolvedModel, run: Run) -> ErrorCalibration | None:
    if all(probe.name != Measuring.name for probe in run.record.probes):
        return None
    adapter, revision = model.adapter, model.info.revision
    options = adapter.options.model_dump(mode="json", exclude_unset=True)
    # A hub model's fingerprint differs between machines, so it also matches by revision.
    is_portable = bool(adapter.source and revision) and not isinstance(adapter, CodeModel)
    for record in run.record.models:
        is_same_revision = (record.revision, record.options) == (revision, options)
        if record.fingerprint == model.fingerprint or (is_portable and is_same_revision):
            rows = run.rows(Measuring.name)
            rows = rows[(rows["model"] == record.label) & rows["failure"].isna()]
            if len(rows):
                return ErrorCalibration(
                    drop_synthetic_rows(rows), Path(run.record.data.source).name
                )
    return None
