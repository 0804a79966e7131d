"""The Scrambled Edges test of "Geometric Collapse" (sections 3.1 to 3.5, B.3 and B.10)."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from veridical.core.model_types import (
    PredictDepth,
)
from veridical.data.sample import Sample
from veridical.metrics.stability import (
    compute_deviation,
    compute_oracle_recovery,
    compute_outside_fraction,
    compute_rms,
)
from veridical.probes.analysis import Analysis, MetricSpec
from veridical.probes.base import ImageGrid, Measurement
from veridical.probes.common.colormaps import colorize_prediction, overlay_mask
from veridical.probes.scrambled.base import (
    CAPTIONS,
    CHANGE_COLOR_KEY,
    SELECTION,
    ScramblingProbe,
    compute_normalized_rmse,
    predict_variants,
    render_change,
)
from veridical.probes.section import ReportSection
from veridical.results.findings import Finding, Verdict
from veridical.results.visualizations import CaptionedImage, IntervalChart, ScatterChart
from veridical.stats.mean_statistics import (
    mean,
    mean_difference,
    paired_effect_size,
    ratio_of_means,
)
from veridical.stimuli import noise

COLLAPSE_RATIO = MetricSpec(
    "collapse_ratio",
    "Collapse ratio",
    ratio_of_means("rmse_scrambled", "rmse_noise"),
    "Scrambled edges move the prediction {value} as far as noise of the same energy does.",
    style="ratio",
)
MASK_COVERAGE = MetricSpec(
    "mask_coverage",
    "Mask coverage",
    mean("mask_coverage", bounds=(0, 1)),
    "The false edges and their margin cover {value} of the image.",
    style="share",
    compared="never",
)
METRICS = (
    COLLAPSE_RATIO,
    MetricSpec(
        "rmse_scrambled",
        "RMSE, scrambled edges",
        mean("rmse_scrambled", bounds=(0, 1)),
        "Under scrambled edges the prediction moves by {value} of its own range.",
        better="lower",
        compared="same-space",
    ),
    MetricSpec(
        "rmse_noise",
        "RMSE, noise",
        mean("rmse_noise", bounds=(0, 1)),
        "Under noise it moves by {value}.",
        better="lower",
        compared="same-space",
    ),
    MetricSpec(
        "paired_t_test",
        "Paired t-test",
        mean_difference("rmse_scrambled", "rmse_noise"),
        "On the same image, the RMSE under scrambled edges less that under noise is {value}.",
        tested=True,
        compared="never",
    ),
    MetricSpec(
        "cohens_d",
        "Cohen's d",
        paired_effect_size("rmse_scrambled", "rmse_noise"),
        "That difference is {value} standard deviations across images; 0.8 counts as large.",
        compared="never",
    ),
    MASK_COVERAGE,
    MetricSpec(
        "output_oracle_recovery",
        "Oracle recovery",
        mean("output_oracle_recovery", bounds=(0, 1)),
        "A perfect repair inside that mask would remove {value} of the RMSE.",
        style="share",
    ),
    MetricSpec(
        "outside_error_share",
        "Error outside the mask",
        mean("outside_error_share", bounds=(0, 1)),
        "Of all the error, {value} lies outside the mask, on unchanged pixels.",
        style="share",
    ),
)

CHARTS = (
    IntervalChart(
        title="Collapse ratio",
        findings=["collapse_ratio"],
        axis="Scrambled RMSE ÷ noise RMSE",
        reference=1,
        caption="At 1, false edges would disturb the model no more than noise does.",
    ),
    IntervalChart(
        title="How far the prediction moves",
        findings=["rmse_scrambled", "rmse_noise"],
        axis="RMSE against the clean prediction",
        reference=0,
        caption="Each prediction is first scaled to [0, 1].",
    ),
    ScatterChart(
        title="Image by image",
        x="rmse_noise",
        y="rmse_scrambled",
        x_axis="RMSE under noise",
        y_axis="RMSE under scrambled edges",
        diagonal=True,
        caption="Above the line, false edges did more harm than noise.",
    ),
)


def _judge(findings: Mapping[str, Finding]) -> Verdict:
    return findings["paired_t_test"].make_verdict(
        above="Collapses under false edges",
        below="Less disturbed by false edges than by noise",
        unclear="No clear difference between edges and noise",
    )


class Collapse(ScramblingProbe):
    """Does the model mistake edges that no 3D scene could produce for real geometry?

    The image's edges are translated, rotated and darkened. The change in the prediction is compared
    with its change under high-pass noise of the same energy, so no ground truth is needed.
    """

    name = "collapse"
    selection = replace(SELECTION, in_default_suite=True)
    analysis = Analysis(METRICS, _judge)
    section = ReportSection(
        "Geometric collapse",
        CHARTS,
        notes=(
            "The edges of each image are translated, rotated and drawn back as dark strokes. A "
            "model that checks edges against physics would be disturbed no more than by noise of "
            "the same energy.",
            "Do not rank models by the ratio alone: a model that is worse under noise gets a lower "
            "ratio, so read both RMSEs beside it. RMSEs of disparity and of depth are not "
            "comparable, and preprocessing changes the ratio by more than many models differ.",
        ),
        worst_by="rmse_scrambled",
        color_key=CHANGE_COLOR_KEY,
    )

    def measure(self, sample: Sample, predict: PredictDepth) -> Measurement:
        stimuli, images = self.get_stimuli(sample), self.make_condition_images(sample)
        clean, noisy, scrambled = predictions = predict_variants(sample, images, predict)
        error = compute_deviation(scrambled.values, clean.values)
        row = {
            "rmse_scrambled": compute_rms(error),
            "rmse_noise": compute_normalized_rmse(noisy, clean),
            "mask_coverage": np.count_nonzero(stimuli.mask) / stimuli.mask.size,
            "output_oracle_recovery": compute_oracle_recovery(error, stimuli.mask),
            "outside_error_share": compute_outside_fraction(error, stimuli.mask),
            "energy_scrambled": noise.compute_energy(stimuli.scrambled, sample.image),
            "energy_noise": noise.compute_energy(stimuli.noisy, sample.image),
        }

        def render() -> ImageGrid:
            mask = CaptionedImage("Mask", overlay_mask(sample.image, stimuli.mask))
            return [
                [*map(CaptionedImage, CAPTIONS, images)],
                [CaptionedImage("Prediction", colorize_prediction(p)) for p in predictions],
                [mask, render_change(noisy, clean), render_change(scrambled, clean)],
            ]

        return Measurement([row], render)
