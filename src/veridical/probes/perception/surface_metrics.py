"""The metrics of the `surfaces` probe."""

import math
from dataclasses import replace

from veridical.probes.analysis import MetricSpec
from veridical.probes.perception.error_factors import ERROR_FACTORS
from veridical.results.alignments import RAW
from veridical.stats.mean_statistics import mean, ratio_of_means
from veridical.stats.pooled_statistics import quantile

RAW_ROWS = {"raw_alignment": RAW}
"""Selects the rows of a metric model, which also hold its errors without alignment."""
NO_PLANE = "no frame is flat enough"
NO_DEPTH = "no pixel has ground truth"

_ABS_REL = MetricSpec(
    "abs_rel",
    "AbsRel",
    replace(ratio_of_means("error_sum", "measured"), undefined=NO_DEPTH),
    "The mean relative depth error there is {value}.",
    comparable_by="alignment",
)
_RAW_ABS_REL = MetricSpec(
    "raw_abs_rel",
    "Raw AbsRel",
    replace(ratio_of_means("raw_error_sum", "measured"), undefined=NO_DEPTH),
    "In raw metres, the mean relative depth error there is {value}.",
    row_filter=RAW_ROWS,
    comparable_by="raw_alignment",
    optional=True,
)
_COVERAGE = MetricSpec(
    "sensor_coverage",
    "Sensor coverage",
    replace(
        ratio_of_means("sensed", "pixels"),
        bounds=(0, 1),
        undefined="the holes in this depth were filled in, so what the sensor missed is unknown",
    ),
    "The sensor measured {value} of those pixels. Only they are scored.",
    "share",
    row_filter="whole",
    compared="never",
)
CLASS_COVERAGE = replace(_COVERAGE, group_by=("class",), row_filter="listed")


def _make_plane_metric(name: str, title: str, sentence: str) -> MetricSpec:
    statistic = mean(name, bounds=(0, math.inf), undefined=NO_PLANE)
    return MetricSpec(
        name,
        title,
        statistic,
        sentence,
        group_by=("surface",),
        comparable_by="alignment",
        better="lower",
    )


METRICS = (
    MetricSpec(
        "ordinary_error",
        "AbsRel on ordinary surfaces",
        mean("ordinary_error", bounds=(0, math.inf)),
        "Away from mirrors, glass and screens, the mean relative depth error is {value}.",
        row_filter="whole",
        comparable_by="alignment",
        better="lower",
    ),
    replace(
        _RAW_ABS_REL,
        name="raw_ordinary_error",
        title="Raw AbsRel on ordinary surfaces",
        statistic=mean("raw_ordinary_error", bounds=(0, math.inf)),
        row_filter={"whole": True, **RAW_ROWS},
        better="lower",
    ),
    _COVERAGE,
    MetricSpec(
        "error_factor",
        "Error factor",
        ERROR_FACTORS,
        "With all else held fixed, '{attribute}' multiplies the typical error by {value}.",
        "ratio",
        row_filter="whole",
        optional=True,
        compared="never",
    ),
    _make_plane_metric(
        "plane_error",
        "AbsRel against the frame",
        "Depth there is off the plane of its frame by {value} of that plane's distance.",
    ),
    replace(
        _RAW_ABS_REL,
        name="raw_plane_error",
        title="Raw AbsRel against the frame",
        statistic=mean("raw_plane_error", bounds=(0, math.inf), undefined=NO_PLANE),
        group_by=("surface",),
        better="lower",
    ),
    _make_plane_metric(
        "masked_error",
        "The same, given a mask",
        "Projected onto the plane of its predicted frame, it would be off by {value}.",
    ),
    MetricSpec(
        "signed_error",
        "Against the sensor",
        quantile("signed_error", 0.5, bounds=(-1, math.inf)),
        "The model's depth there differs from the sensor's by {value} in the median image.",
        "change",
        group_by=("surface",),
        comparable_by="alignment",
    ),
    replace(
        _make_plane_metric(
            "planarity",
            "Planarity",
            "The prediction there deviates from its best-fit plane by {value} of its distance.",
        ),
        better=None,
    ),
    replace(_ABS_REL, group_by=("distance",)),
    replace(_ABS_REL, group_by=("band",)),
    replace(_ABS_REL, group_by=("class",), row_filter="listed", compared="never"),
    replace(_RAW_ABS_REL, group_by=("distance",)),
    replace(_RAW_ABS_REL, group_by=("band",)),
    replace(
        _RAW_ABS_REL, group_by=("class",), row_filter={"listed": True, **RAW_ROWS}, compared="never"
    ),
)
