"""The measuring probe (section 5 of the appendix of "Human vs Machine 3D Vision")."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from pydantic import Field

from veridical.core.arrays import Floats, Map
from veridical.core.camera import Camera
from veridical.core.errors import NotApplicable
from veridical.core.model_types import (
    PredictDepth,
)
from veridical.data.sample import Sample
from veridical.probes.analysis import Analysis, MetricSpec
from veridical.probes.base import Measurement
from veridical.probes.common import human_baselines
from veridical.probes.perception.base import (
    PerceptionProbe,
    PerceptionSelection,
    make_clean_request,
)
from veridical.probes.section import ReportSection
from veridical.results.visualizations import CurveChart, ScatterChart
from veridical.stats.pooled_statistics import quantile

EDGES_METRES = (0.3, 1, 2, 3)
LENGTHS = ("0.3 to 1 m", "1 to 2 m", "2 to 3 m")
ATTEMPTS_PER_PAIR = 25


def _make_headline_metrics() -> Iterator[MetricSpec]:
    for prefix, suffix in [("", ""), ("referenced_", " with one known length")]:
        for name, title, level, quantifier in [
            ("median_error", "Median error", 0.5, "Half"),
            ("p90_error", "90th percentile", 0.9, "Nine in ten"),
        ]:
            yield MetricSpec(
                prefix + name,
                title + suffix,
                quantile(f"{prefix}error", level, bounds=(0, math.inf)),
                f"{quantifier} of the distances are right to within {{value}}{suffix}.",
                "share",
                better="lower",
            )


METRICS = (
    *_make_headline_metrics(),
    *(
        replace(metric, group_by=("length",), better=None, compared="never")
        for metric in _make_headline_metrics()
    ),
)


class Measuring(PerceptionProbe):
    """How accurate is a distance between two points that is measured from one image?"""

    name = "measuring"
    selection = PerceptionSelection(required={"depth", "metres", "camera"}, metric_models_only=True)
    analysis = Analysis(
        METRICS,
        finalize_rows=lambda rows: rows.sort_values("length", kind="stable", ignore_index=True),
    )
    section = ReportSection(
        "Measuring",
        charts=(
            CurveChart(
                title="Error by length",
                findings=["median_error", "referenced_median_error"],
                along="length",
                x_axis="True distance",
                y_axis="Median relative error",
                reference=0,
            ),
            ScatterChart(
                title="Per pair",
                x="true_metres",
                y="metres",
                x_axis="True distance, m",
                y_axis="Measured, m",
                diagonal=True,
            ),
        ),
        notes=(
            "Both points are unprojected with the true camera. The first pair of each image is its "
            "reference length, which sets the scale for the others and is not scored.",
        ),
        human_baselines=(human_baselines.LENGTHS,),
    )

    pairs: int = Field(40, ge=2, le=1000)
    """The number of point pairs, 0.3 to 3 m apart, to sample in each image."""

    def measure(self, sample: Sample, predict: PredictDepth) -> Measurement:
        sample = sample.undistort()
        ground_truth, camera = self._reader.get_scored_depth(sample), sample.camera_or_default
        valid, rng = np.flatnonzero(~np.isnan(ground_truth)), sample.make_rng("measuring")
        pairs = rng.choice(valid, (ATTEMPTS_PER_PAIR * self.pairs, 2)) if len(valid) else valid
        pairs = np.sort(pairs.reshape(-1, 2))
        # Sparse ground truth would repeat a pair, and could even make it its own reference.
        pairs = pairs[np.sort(np.unique(pairs, axis=0, return_index=True)[1])]
        lengths = _compute_lengths(ground_truth, camera, pairs)
        in_range = (lengths >= EDGES_METRES[0]) & (lengths < EDGES_METRES[-1])
        if len(selected := np.flatnonzero(in_range)[: self.pairs]) < 2:
            raise NotApplicable("has under two pairs of points that are 0.3 to 3 m apart")

        (prediction,) = predict(make_clean_request(sample))
        measured = _compute_lengths(prediction.to_relative_depth(), camera, pairs[selected])
        referenced = measured * lengths[selected[0]] / measured[0]
        return Measurement(
            [
                {
                    "length": LENGTHS[np.digitize(true, EDGES_METRES) - 1],
                    "true_metres": true,
                    "metres": raw,
                    "referenced_metres": scaled,
                    "error": abs(raw / true - 1),
                    "referenced_error": abs(scaled / true - 1),
                }
                for true, raw, scaled in np.column_stack([lengths[selected], measured, referenced])[
                    1:
                ]
            ]
        )


def _compute_lengths(depth: Map, camera: Camera, pairs: np.ndarray) -> Floats:
    """Return the 3D distance for each pair of flat pixel indices, (N, 2)."""
    points = camera.backproject_depth(depth).reshape(-1, 3)[pairs].astype(np.float64)
    return np.asarray(np.linalg.norm(points[:, 0] - points[:, 1], axis=1))
