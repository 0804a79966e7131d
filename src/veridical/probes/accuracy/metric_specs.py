"""The metrics and charts of the `accuracy` probe."""

import math
from dataclasses import replace

from veridical.probes.analysis import MetricSpec
from veridical.results.alignments import VARIANT
from veridical.results.visualizations import IntervalChart, ScatterChart
from veridical.stats.mean_statistics import mean

IN_METRES = {"sq_rel", "rmse"}


def _make_metric(name: str, title: str, sentence: str) -> MetricSpec:
    is_score = name.startswith(("delta", "boundary"))
    return MetricSpec(
        name,
        title,
        mean(
            name,
            bounds=(0, 1 if is_score else math.inf),
            undefined="the ground truth is too sparse or too smooth to show its boundaries",
        ),
        sentence,
        "share" if name.startswith("delta") else "number",
        row_filter="headline",
        comparable_by="alignment",
        better="higher" if is_score else "lower",
    )


HEADLINES = (
    _make_metric("abs_rel", "AbsRel", "The mean relative depth error is {value}, {aligned}."),
    _make_metric("sq_rel", "SqRel", "The squared error over the true depth averages {value} m."),
    _make_metric("rmse", "RMSE", "The root mean square error is {value} m."),
    _make_metric("rmse_log", "RMSE log", "The root mean square error of log depth is {value}."),
    _make_metric("silog", "SILog", "The scale-invariant log error, times 100, is {value}."),
    _make_metric("delta1", "δ1", "Of the pixels, {value} are within a factor of 1.25."),
    _make_metric("delta2", "δ2", "Of the pixels, {value} are within a factor of 1.25²."),
    _make_metric("delta3", "δ3", "Of the pixels, {value} are within a factor of 1.25³."),
    _make_metric("boundary_f1", "Boundary F1", "Depth boundaries match with an F1 of {value}."),
)
_SUBSET_METRICS = [
    replace(metric, compared="never")
    for metric in HEADLINES
    if metric.name in {"abs_rel", "delta1"}
]
METRICS = (
    *HEADLINES,
    MetricSpec(
        "floored_share",
        "Floored pixels",
        mean("floored_share", bounds=(0, 1)),
        "The fit put {value} of the pixels beyond the farthest depth that the protocol allows.",
        "share",
        row_filter="headline",
        compared="never",
    ),
    *(
        replace(metric, group_by=("alignment", "intrinsics"), row_filter=VARIANT, compared="never")
        for metric in HEADLINES
    ),
    *(replace(metric, group_by=("subset",)) for metric in _SUBSET_METRICS),
    *(
        replace(metric, group_by=("subset", "alignment", "intrinsics"), row_filter=VARIANT)
        for metric in _SUBSET_METRICS
    ),
)

CHARTS = (
    IntervalChart(title="AbsRel", findings=["abs_rel"], axis="Mean relative error", reference=0),
    IntervalChart(title="δ1", findings=["delta1"], axis="Pixels within a factor of 1.25"),
    ScatterChart(
        title="Per image",
        x="abs_rel",
        y="delta1",
        x_axis="AbsRel",
        y_axis="δ1",
        only="common",
        caption="An image far to the right of the trend has a few pixels with large errors.",
    ),
)
