"""The metrics and charts of the `views` probe."""

import math
from dataclasses import replace
from functools import partial

from veridical.probes.analysis import MetricSpec
from veridical.results.findings import NumberStyle
from veridical.results.visualizations import BarChart, IntervalChart, QuadrantChart, ScatterChart
from veridical.stats.mean_statistics import Statistic, mean, mean_of_ratios, proportion
from veridical.stats.pooled_statistics import slope
from veridical.stats.response_statistics import (
    MIN_ROWS_FOR_SUPPORT,
    RESPONSE_SCALE,
    WeightedResponses,
    make_response_statistic,
)

UNMODIFIED = {"change": "none"}
UNIT_INTERVAL = (0.0, 1.0)
_make_support_statistic = partial(make_response_statistic, min_row_count=MIN_ROWS_FOR_SUPPORT)

_PARSE_RATE = MetricSpec(
    "parse_rate",
    "Parse rate",
    proportion("parsed"),
    "Of the replies, {value} give a distance. The metrics cover only those.",
    "share",
    row_filter=UNMODIFIED,
    better="higher",
)
_BASE_METRICS = (
    MetricSpec(
        "mae",
        "MAE",
        mean("error", bounds=(0, math.inf), undefined="no reply gave a distance"),
        "Its distances{aligned} are off by {value} m on average.",
        row_filter=UNMODIFIED,
        comparable_by="alignment",
        better="lower",
    ),
    _PARSE_RATE,
    MetricSpec(
        "mae_calibrated",
        "Calibrated MAE",
        make_response_statistic(WeightedResponses.compute_calibrated_mae),
        "With the best single scale on its answers, that is {value} m.",
        row_filter=UNMODIFIED,
        comparable_by="alignment",
        better="lower",
    ),
    MetricSpec(
        "scale",
        "Scale",
        RESPONSE_SCALE,
        "That scale is {value}.",
        row_filter=UNMODIFIED,
        compared="never",
    ),
    MetricSpec(
        "constant_mae",
        "A constant's MAE",
        make_response_statistic(WeightedResponses.compute_constant_mae),
        "Always giving the best one distance would be off by {value} m.",
        row_filter=UNMODIFIED,
        compared="never",
    ),
    MetricSpec(
        "top1_mass",
        "Top-1 mass",
        make_response_statistic(
            lambda data: data.compute_top1_mass(data.responses), bounds=UNIT_INTERVAL
        ),
        "Its commonest answer, to the nearest {bin_width:g} m, makes up {value} of them.",
        "share",
        row_filter=UNMODIFIED,
    ),
    MetricSpec(
        "truth_top1_mass",
        "Ground-truth top-1 mass",
        make_response_statistic(
            lambda data: data.compute_top1_mass(data.ground_truth),
            bounds=UNIT_INTERVAL,
            column="truth",
        ),
        "The commonest true distance makes up {value}.",
        "share",
        row_filter=UNMODIFIED,
        compared="never",
    ),
    MetricSpec(
        "effective_support",
        "Effective support",
        _make_support_statistic(
            lambda data: data.compute_effective_support(data.responses), bounds=(1, math.inf)
        ),
        "In effect it gives {value} different answers.",
        row_filter=UNMODIFIED,
    ),
    MetricSpec(
        "truth_effective_support",
        "Ground-truth support",
        _make_support_statistic(
            lambda data: data.compute_effective_support(data.ground_truth),
            bounds=(1, math.inf),
            column="truth",
        ),
        "In effect there are {value} different true distances. A verdict needs 5.",
        row_filter=UNMODIFIED,
        compared="never",
    ),
    MetricSpec(
        "ess",
        "ESS",
        make_response_statistic(
            lambda data: data.compute_mae() * data.compute_top1_mass(data.responses)
        ),
        "The Evidence Sensitivity Score, MAE times top-1 mass, is {value}. High means collapse.",
        row_filter=UNMODIFIED,
        comparable_by="alignment",
        better="lower",
    ),
    MetricSpec(
        "track_spread",
        "Spread in a track",
        mean("track_spread", bounds=(0, math.inf), undefined="no track has two answers"),
        "Its answers for one pair of objects have a standard deviation of {value} m.",
        row_filter=UNMODIFIED,
    ),
    MetricSpec(
        "truth_track_spread",
        "Ground-truth spread",
        mean("truth_track_spread", bounds=(0, math.inf), undefined="no track has two views"),
        "The true distance between their visible parts has a standard deviation of {value} m.",
        row_filter=UNMODIFIED,
        compared="never",
    ),
)
_SLOPE = MetricSpec(
    "evidence_slope",
    "Evidence slope",
    slope(
        "truth_change",
        "answer_change",
        undefined="no two changes of the evidence, of different sizes, were answered",
    ),
    "When the evidence changes, its answer follows by {value}: 1 measures, and 0 guesses.",
    row_filter={"change": "moved box"},
    better="higher",
)


def _make_hidden_state_metric(
    name: str, title: str, statistic: Statistic, sentence: str, style: NumberStyle
) -> MetricSpec:
    return MetricSpec(
        name,
        title,
        statistic,
        sentence,
        style,
        row_filter="sampled",
        optional=True,
        compared="never",
    )


METRICS = (
    replace(_BASE_METRICS[0], sentence=_BASE_METRICS[0].sentence + "{unparsed_note}"),
    *_BASE_METRICS[1:],
    MetricSpec(
        "mae_over_constant",
        "Calibrated MAE over a constant's",
        replace(
            make_response_statistic(
                lambda data: data.compute_calibrated_mae() / data.compute_constant_mae()
            ),
            undefined="no two true distances that it answered differ",
        ),
        "Even at its best scale, its error is {value} that of the constant.",
        "ratio",
        row_filter=UNMODIFIED,
        compared="never",
    ),
    MetricSpec(
        "support_ratio",
        "Support ratio",
        _make_support_statistic(WeightedResponses.compute_support_ratio),
        "Once scaled, its effective support is {value} that of the ground truth.",
        "ratio",
        row_filter=UNMODIFIED,
        compared="never",
    ),
    _SLOPE,
    replace(_SLOPE, group_by=("change",), row_filter="changed", better=None, compared="never"),
    MetricSpec(
        "unchanged_share",
        "Same answer",
        proportion("unchanged"),
        "It gives the same answer as before, to the nearest {bin_width:g} m, in {value} of cases.",
        "share",
        group_by=("change",),
        row_filter="changed",
        compared="never",
    ),
    replace(_PARSE_RATE, group_by=("change",), row_filter="changed", better=None, compared="never"),
    _make_hidden_state_metric(
        "decision_collapse",
        "Decision collapse",
        proportion("decision_collapse"),
        "Where two views got one answer, the hidden state had moved in {value} of cases.",
        "share",
    ),
    _make_hidden_state_metric(
        "representation_collapse",
        "Representation collapse",
        proportion("representation_collapse"),
        "In {value} it had hardly moved either.",
        "share",
    ),
    _make_hidden_state_metric(
        "hidden_cosine", "Hidden cosine", mean("cosine"), "The states' cosine is {value}.", "number"
    ),
    _make_hidden_state_metric(
        "hidden_l2", "Hidden L2", mean("l2"), "They are {value} apart.", "number"
    ),
    _make_hidden_state_metric(
        "hidden_l2_ratio",
        "L2 over unrelated",
        mean_of_ratios("l2_ratio"),
        "That is {value} as far as another scene's image moves the state.",
        "ratio",
    ),
    *(
        replace(metric, group_by=(key,), better=None, compared="never")
        for key in ("source", "range")
        for metric in _BASE_METRICS
    ),
)

_AXIS = "True distance, m"
CHARTS = (
    QuadrantChart(
        title="The collapse quadrant",
        x="top1_mass",
        y="mae",
        x_axis="Top-1 mass: more consistent →",
        y_axis="MAE, m: more wrong →",
        x_reference="truth_top1_mass",
        y_reference="constant_mae",
        corner="Collapse",
        caption="The lines are the ground-truth top-1 mass and the error of the best constant.",
    ),
    ScatterChart(
        title="Answer against ground truth",
        x="truth",
        y="answer",
        x_axis=_AXIS,
        y_axis="Answer, m",
        only=UNMODIFIED,
        diagonal=True,
        compressed=True,
    ),
    ScatterChart(
        title="Residuals",
        x="truth",
        y="residual",
        x_axis=_AXIS,
        y_axis="Answer minus ground truth, m",
        compressed=True,
        only=UNMODIFIED,
    ),
    BarChart(title="Answers", column="answer", beside="truth", axis="Distance, m", only=UNMODIFIED),
    ScatterChart(
        title="Evidence trace",
        x="view",
        y="answer",
        x_axis="View of one track",
        y_axis="Distance, m",
        only="traced",
        beside="truth",
        compressed=True,
        caption="That track's views are shown below.",
    ),
    IntervalChart(
        title="Does the answer follow the evidence?",
        findings=["evidence_slope"],
        grouped_by="change",
        axis="Evidence slope: 0 guesses, 1 measures",
        reference=0,
    ),
    ScatterChart(
        title="Hidden states of views with the same answer",
        x="cosine",
        y="l2_ratio",
        x_axis="Cosine of the hidden states",
        y_axis="Their distance, over that of unrelated images",
        only="sampled",
    ),
)
