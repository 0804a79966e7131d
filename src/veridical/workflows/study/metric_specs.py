"""The study's metrics, declared as a probe whose rows come from response files."""

from dataclasses import replace

from veridical.core.model_types import (
    PredictDepth,
)
from veridical.data.sample import Sample
from veridical.probes import Analysis, Measurement, ReportSection
from veridical.probes.analysis import MetricSpec
from veridical.probes.base import Probe
from veridical.results.visualizations import IntervalChart
from veridical.stats.agreement import fleiss_kappa
from veridical.stats.mean_statistics import kappa, proportion

TRIAL_ROWS, COMPARISON_ROWS, PAIR_ROWS = ({"part": part} for part in ("trial", "against", "pair"))
OUTCOMES = {
    (True, True): "both right",
    (True, False): "people win",
    (False, True): "models win",
    (False, False): "both fail",
}
"""Keyed by whether the majority of participants, and of models, is correct."""

_ACCURACY = MetricSpec(
    "human_accuracy",
    "Human accuracy",
    proportion("correct"),
    "Participants choose the closer point in {value} of trials.",
    "share",
    row_filter=TRIAL_ROWS,
)
_FLEISS_KAPPA = MetricSpec(
    "fleiss_kappa",
    "Fleiss' kappa",
    fleiss_kappa("pair", "choice"),
    "Agreement between participants has a kappa of {value} (0 is chance, 1 is unanimous).",
    row_filter=TRIAL_ROWS,
)
_METRICS = (
    _ACCURACY,
    _FLEISS_KAPPA,
    *(replace(_ACCURACY, group_by=(key,)) for key in ("category", "exposure", "transform")),
    replace(_FLEISS_KAPPA, group_by=("exposure",)),
    *(
        metric
        for group_by in [("against",), ("against", "category")]
        for metric in (
            MetricSpec(
                "error_consistency",
                "Error consistency",
                kappa("correct", "model_correct"),
                "Cohen's kappa between human errors and those of {against} is {value}.",
                group_by=group_by,
                row_filter=COMPARISON_ROWS,
            ),
            MetricSpec(
                "model_accuracy",
                "Model accuracy",
                proportion("model_correct"),
                "On the same trials, {against} has an accuracy of {value}.",
                "share",
                group_by=group_by,
                row_filter=COMPARISON_ROWS,
            ),
        )
    ),
    MetricSpec(
        "outcome_share",
        "Fraction of pairs",
        proportion("happened"),
        "By majority vote in each group, the outcome is '{outcome}' for {value} of pairs.",
        "share",
        group_by=("outcome",),
        row_filter=PAIR_ROWS,
    ),
)


class HumanStudyProbe(Probe):
    """How accurate are people on the ordinal pairs, and do they fail where models do?"""

    name = "study"
    seeded = False
    analysis = Analysis([replace(metric, compared="never") for metric in _METRICS])
    section = ReportSection(
        "Human study",
        tuple(
            IntervalChart(
                title=f"By {key}",
                findings=["human_accuracy"],
                grouped_by=key,
                axis="Accuracy",
                reference=0.5,
            )
            for key in ("category", "exposure", "transform")
        ),
        notes=(
            "Intervals are over participants, so they do not generalise to other pairs. Only the "
            "outcome intervals are over scenes. Each trial is compared with the model's response "
            "to the same pair under the same transform.",
        ),
    )

    def measure(self, sample: Sample, predict: PredictDepth) -> Measurement:
        raise AssertionError("study rows come from response files")
