"""The K and alpha sweeps, and whether collapse rises with adoption (appendices B.5 and B.6)."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import Field
from scipy.stats import spearmanr

from veridical.core.model_types import (
    PredictDepth,
)
from veridical.core.options import COMMA_SEPARATED
from veridical.data.sample import Sample
from veridical.metrics.edge_adoption import Strokes, compute_adoption_rate
from veridical.probes.analysis import Analysis, MetricSpec
from veridical.probes.base import ImageGrid, Measurement
from veridical.probes.scrambled.base import (
    PREDICTION_COLOR_KEY,
    ScramblingProbe,
    compute_normalized_rmse,
    predict_variants,
    render_predictions,
)
from veridical.probes.scrambled.collapse import COLLAPSE_RATIO, MASK_COVERAGE
from veridical.probes.section import ReportSection
from veridical.results.findings import Finding, Verdict
from veridical.results.visualizations import CaptionedImage, CurveChart
from veridical.stats.mean_statistics import mean, mean_difference

MAX_SWEEP_LENGTH = 32
SWEEPS = {"k": "Segments moved, K", "alpha": "Darkness, alpha"}

ADOPTION_RATE = MetricSpec(
    "adoption_rate",
    "Adoption rate",
    mean("adoption_rate", bounds=(0, 1)),
    "On {value} of the false edges' pixels, the prediction slopes steeply across the edge.",
    style="share",
    row_filter="standard",
    better="lower",
)
CHANCE_RATE = MetricSpec(
    "chance_rate",
    "By chance",
    mean("chance_rate", bounds=(0, 1)),
    "The clean prediction, which never saw them, does so on {value} of the same pixels.",
    style="share",
    row_filter="standard",
    compared="never",
)
SWEPT_METRICS = (COLLAPSE_RATIO, ADOPTION_RATE, CHANCE_RATE, MASK_COVERAGE)
METRICS = (
    ADOPTION_RATE,
    CHANCE_RATE,
    MetricSpec(
        "excess_adoption",
        "Adoption minus chance",
        mean_difference("adoption_rate", "chance_rate"),
        "The false edges account for {value} of their pixels.",
        style="share",
        row_filter="standard",
        tested=True,
    ),
    MetricSpec(
        "adoption_correlation",
        "Collapse against adoption",
        mean("adoption_correlation", bounds=(-1, 1), undefined="the settings give too few values"),
        "Across one image's settings, the collapse ratio and the area that is adopted have a rank "
        "correlation of {value}.",
        row_filter="standard",
        tested=True,
        compared="never",
    ),
    *(
        replace(metric, group_by=(key,), row_filter=f"in_{key}_sweep")
        for key in SWEEPS
        for metric in SWEPT_METRICS
    ),
)

CHARTS = tuple(
    CurveChart(
        title=f"{title} by {key}",
        findings=names,
        along=key,
        x_axis=axis,
        y_axis=title,
        reference=reference,
    )
    for title, names, reference in [
        ("Collapse ratio", ["collapse_ratio"], 1),
        ("Adoption", ["adoption_rate", "chance_rate"], 0),
    ]
    for key, axis in SWEEPS.items()
)


def _judge(findings: Mapping[str, Finding]) -> Verdict:
    trends = {1: "rises", 0: "does not clearly rise", -1: "falls"}
    trend = trends[findings["adoption_correlation"].direction]
    return findings["excess_adoption"].make_verdict(
        above=f"Adopts false edges; collapse {trend} with adoption",
        below="Adopts false edges less often than chance",
        unclear="No clear adoption of false edges beyond chance",
        factor=findings["adoption_rate"].divide_by(findings["chance_rate"]),
    )


class Sensitivity(ScramblingProbe):
    """Does the model copy false edges into its depth, and does collapse grow as it copies more?

    The number of segments and their opacity are swept, one at a time.
    """

    name = "sensitivity"
    comparable_options = ScramblingProbe.comparable_options | {"k_values", "alpha_values"}
    analysis = Analysis(METRICS, _judge)
    section = ReportSection(
        "Sensitivity and adoption",
        CHARTS,
        notes=(
            "Each setting has its own energy-matched noise control. A pixel is adopted where the "
            "prediction's gradient exceeds its median and points across the stroke. Some pixels "
            "pass that test in any prediction, so compare the rate with chance.",
        ),
        worst_by="adoption_rate",
        color_key=PREDICTION_COLOR_KEY,
    )

    k_values: Annotated[
        tuple[Annotated[int, Field(ge=1, le=1000)], ...],
        COMMA_SEPARATED,
        Field(max_length=MAX_SWEEP_LENGTH),
    ] = (5, 10, 15, 20)
    """The segment counts to sweep, separated by commas."""
    alpha_values: Annotated[
        tuple[Annotated[float, Field(gt=0, le=1)], ...],
        COMMA_SEPARATED,
        Field(max_length=MAX_SWEEP_LENGTH),
    ] = (0.2, 0.4, 0.6, 0.8)
    """The opacities to sweep."""
    angle_degrees: float = Field(30, gt=0, lt=90)
    """The maximum angle between an adopted gradient and the stroke's normal."""

    def measure(self, sample: Sample, predict: PredictDepth) -> Measurement:
        settings = {(k, self.alpha) for k in (self.segments, *self.k_values)}
        settings |= {(self.segments, alpha) for alpha in self.alpha_values}
        sweep = {
            (k, alpha): self.model_copy(update={"segments": k, "alpha": alpha}).get_stimuli(sample)
            for k, alpha in sorted(settings)
        }
        images = [image for s in sweep.values() for image in (s.noisy, s.scrambled)]
        clean, *perturbed = predict_variants(sample, [sample.image, *images], predict)
        noisy, scrambled = (dict(zip(sweep, perturbed[i::2], strict=True)) for i in (0, 1))

        strokes_by_k: dict[int, tuple[Strokes, float]] = {}  # Alpha does not move the strokes.
        rows: list[dict[str, float]] = []
        for (k, alpha), stimuli in sweep.items():
            if k not in strokes_by_k:
                strokes = Strokes.from_mask(stimuli.strokes)
                strokes_by_k[k] = (
                    strokes,
                    compute_adoption_rate(clean.values, strokes, self.angle_degrees),
                )
            strokes, chance_rate = strokes_by_k[k]
            rate = compute_adoption_rate(scrambled[k, alpha].values, strokes, self.angle_degrees)
            rows.append(
                {
                    "k": k,
                    "alpha": alpha,
                    "standard": (k, alpha) == (self.segments, self.alpha),
                    "in_k_sweep": alpha == self.alpha and k in self.k_values,
                    "in_alpha_sweep": k == self.segments and alpha in self.alpha_values,
                    "rmse_scrambled": compute_normalized_rmse(scrambled[k, alpha], clean),
                    "rmse_noise": compute_normalized_rmse(noisy[k, alpha], clean),
                    "mask_coverage": float(stimuli.mask.mean()),
                    "adoption_rate": rate,
                    "chance_rate": chance_rate,
                    "adopted_area": rate * float(stimuli.strokes.mean()),
                }
            )
        correlation = _compute_rank_correlation(
            [row["adopted_area"] for row in rows],
            [row["rmse_scrambled"] / (row["rmse_noise"] or math.nan) for row in rows],
        )

        def render() -> ImageGrid:
            keys = [(k, alpha) for k, alpha in sweep if k == self.segments][:5]
            inputs = [CaptionedImage(f"alpha {key[1]:g}", sweep[key].scrambled) for key in keys]
            return [
                [CaptionedImage("Image", sample.image), *inputs],
                render_predictions([clean, *(scrambled[key] for key in keys)]),
            ]

        return Measurement([{**row, "adoption_correlation": correlation} for row in rows], render)


def _compute_rank_correlation(first: list[float], second: list[float]) -> float:
    if len(first) < 3 or not (np.ptp(first) > 0 and np.ptp(second) > 0):
        return math.nan
    return float(spearmanr(first, second).statistic)
