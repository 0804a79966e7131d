"""The probe that tests whether tuning against false edges generalises to other kinds."""

from contextlib import suppress
from typing import Annotated, get_args

from veridical.core.arrays import Image
from veridical.core.errors import Skip
from veridical.core.model_types import PredictDepth
from veridical.core.options import COMMA_SEPARATED
from veridical.data.sample import Sample
from veridical.probes import Analysis, ImageGrid, Measurement, ReportSection
from veridical.probes.analysis import MetricSpec
from veridical.probes.base import Row
from veridical.probes.scrambled.base import (
    PREDICTION_COLOR_KEY,
    ScramblingProbe,
    compute_normalized_rmse,
    predict_variants,
    render_predictions,
)
from veridical.probes.scrambled.perturbations import Perturbation, apply_perturbation
from veridical.results.visualizations import CaptionedImage, IntervalChart
from veridical.stats.mean_statistics import mean

TRAINING_CONDITION = "scrambled"
CONDITIONS_PER_ROW = 4


class Perturbations(ScramblingProbe):
    """How far does each kind of false edge move the prediction?"""

    name = "perturbations"
    analysis = Analysis(
        (
            MetricSpec(
                "rmse",
                "RMSE",
                mean("rmse", bounds=(0, 1)),
                "Under the {condition} condition the prediction changes by {value} of its range.",
                group_by=("condition",),
                better="lower",
            ),
        )
    )
    section = ReportSection(
        "Kinds of false edge",
        [IntervalChart(title="RMSE", findings=["rmse"], axis="RMSE", reference=0)],
        notes=[f"Only the {TRAINING_CONDITION} kind was trained on."],
        worst_by="rmse",
        color_key=PREDICTION_COLOR_KEY,
    )

    kinds: Annotated[tuple[Perturbation, ...], COMMA_SEPARATED] = get_args(Perturbation)
    """The kinds of false edge to test, in addition to noise."""

    def _make_conditions(self, sample: Sample) -> dict[str, Image]:
        """Return the perturbed image for each condition that applies to `sample`."""
        images: dict[str, Image] = {}
        for kind in self.kinds:
            with suppress(Skip):
                images[kind], _ = apply_perturbation(sample, self, kind)
        return {**images, "noise": self.get_stimuli(sample).noisy}

    def measure(self, sample: Sample, predict: PredictDepth) -> Measurement:
        images = {"image": sample.image} | self._make_conditions(sample)
        clean, *perturbed = predictions = predict_variants(sample, [*images.values()], predict)

        def render() -> ImageGrid:
            inputs = [CaptionedImage(name.capitalize(), image) for name, image in images.items()]
            outputs = render_predictions(predictions)
            return [
                [row[0], *row[start : start + CONDITIONS_PER_ROW]]
                for start in range(1, len(inputs), CONDITIONS_PER_ROW)
                for row in (inputs, outputs)
            ]

        rows: list[Row] = [
            {"condition": name, "rmse": compute_normalized_rmse(prediction, clean)}
            for name, prediction in zip([*images][1:], perturbed, strict=True)
        ]
        return Measurement(rows, render)
