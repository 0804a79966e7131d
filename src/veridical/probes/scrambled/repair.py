"""How much of the collapse can be undone (sections 3.4 and 4.3, tables 13 and 14)."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated

import cv2
import numpy as np
from pydantic import Field

from veridical.core.arrays import Map, Mask
from veridical.core.model_types import (
    PredictDepth,
)
from veridical.core.options import COMMA_SEPARATED
from veridical.data.sample import Sample
from veridical.metrics.edge_support import compute_fraction
from veridical.metrics.stability import compute_rms
from veridical.probes.analysis import Analysis, MetricSpec
from veridical.probes.base import ImageGrid, Measurement, Row
from veridical.probes.common.colormaps import colorize_error
from veridical.probes.scrambled import defenses
from veridical.probes.scrambled.base import (
    CHANGE_COLOR_KEY,
    ScramblingProbe,
    predict_variants,
    render_change,
    render_predictions,
)
from veridical.probes.scrambled.defenses import (
    BLIND_METHODS,
    INPUT_METHODS,
    ORACLE_METHODS,
    DefenseInput,
    Method,
)
from veridical.probes.scrambled.perturbations import Perturbation, apply_perturbation
from veridical.probes.section import ReportSection
from veridical.repairs.guard import review
from veridical.results.findings import Finding, Verdict
from veridical.results.visualizations import CaptionedImage, CurveChart, IntervalChart
from veridical.stats.mean_statistics import mean
from veridical.stimuli.edges import dilate_strokes

BAND_LIMITS_PIXELS = {
    "inside": 0,
    "1-4": 4,
    "5-8": 8,
    "9-16": 16,
    "17-32": 32,
    "33-64": 64,
    "65+": math.inf,
}
"""The outer limit of each distance band around the mask."""

RECOVERY = MetricSpec(
    "recovery",
    "Recovery",
    mean("recovery", bounds=(-math.inf, 1), undefined="the false edges changed nothing"),
    "The {method} method removes {value} of the RMSE.",
    style="share",
    group_by=("method",),
)
GUARD_RECOVERY = replace(
    RECOVERY,
    name="guard_recovery",
    title="Guard's recovery",
    sentence="With no knowledge of the mask, the guard removes {value} of the RMSE.",
    group_by=(),
    row_filter="is_guard",
    tested=True,
)
METRICS = (
    GUARD_RECOVERY,
    RECOVERY,
    MetricSpec(
        "rmse",
        "RMSE",
        mean("rmse", bounds=(0, 1)),
        "After the {method} method, the prediction is {value} of its range from the clean one.",
        group_by=("method",),
        compared="never",
    ),
    *(
        MetricSpec(
            name,
            title,
            mean(name, bounds=(0, 1)),
            f"The {{method}} method flags {{value}} of {region}.",
            style="share",
            group_by=("method",),
            compared="never",
        )
        for name, title, region in [
            ("detection_coverage", "Detection coverage", "the photo"),
            ("detection_recall", "Detection recall", "the false edges"),
        ]
    ),
    MetricSpec(
        "clean_rmse",
        "Harm to clean images",
        mean("clean_rmse", bounds=(0, 1)),
        "On a clean image, {method} moves the prediction by {value}.",
        group_by=("method",),
        row_filter="blind",
        compared="never",
    ),
    *(
        MetricSpec(
            f"error_{name}",
            title,
            mean(f"error_{name}", bounds=(0, 1)),
            "In the band {distance}, the prediction moves by {value} on average.",
            group_by=("distance",),
            compared="never",
        )
        for name, title in {"perturbed": "Error, false edges", "noise": "Error, noise"}.items()
    ),
)

CHARTS = (
    IntervalChart(
        title="Recovery",
        findings=["recovery"],
        axis="Fraction of the RMSE that is removed",
        reference=0,
        caption="Oracles and inpainting are given the true mask. The others are not.",
    ),
    CurveChart(
        title="Error against distance from the mask",
        findings=["error_perturbed", "error_noise"],
        along="distance",
        x_axis="Pixels from the mask",
        y_axis="Mean absolute change",
        reference=0,
        caption="Purely local harm would fall to 0 outside the mask.",
    ),
)


def _judge(findings: Mapping[str, Finding]) -> Verdict:
    direction = findings["guard_recovery"].direction
    if direction > 0:
        return Verdict(outcome="passes", text="The guard helps: model.guard=true")
    text = "The guard does harm" if direction else "The guard does not clearly help"
    return Verdict(outcome="unclear", text=text)


class Repair(ScramblingProbe):
    """Can the collapse be undone, with or without the true mask?

    Recovery is the fraction of the RMSE against the clean prediction that a method removes.
    """

    name = "repair"
    version = 2
    comparable_options = ScramblingProbe.comparable_options | {"methods"}
    section = ReportSection(
        "Repair",
        CHARTS,
        notes=(
            "The guard inpaints narrow bands whose edges no lens or lighting could produce. "
            "Dark-strokes inpaints everything narrow and dark, real or not. Both act on the input, "
            "as blur does. Smoothing and edge-consistency act on the prediction.",
            "The guard cannot detect a false edge that is as soft as a real one, such as a cast "
            "shadow. Set repair.perturbation to evaluate the methods on other false edges.",
        ),
        worst_by="rmse",
        color_key=f"{CHANGE_COLOR_KEY} Edges run from dark blue (plausible) to yellow.",
    )

    methods: Annotated[tuple[Method, ...], COMMA_SEPARATED, Field(min_length=1)] = (
        ORACLE_METHODS + BLIND_METHODS
    )
    """The methods to evaluate, separated by commas."""
    perturbation: Perturbation = "scrambled"
    """The false edges to defend against: also faint, strong, thin, wide, bright, soft, compressed,
    painted, shadow, prolonged or occluder."""

    @property
    def analysis(self) -> Analysis:
        return Analysis(METRICS, _judge) if "guard" in self.methods else Analysis(METRICS[1:])

    def describe_setting(self) -> str:
        return "" if self.perturbation == "scrambled" else f"Perturbation: {self.perturbation}."

    def measure(self, sample: Sample, predict: PredictDepth) -> Measurement:
        stimuli = self.get_stimuli(sample)
        image, strokes = apply_perturbation(sample, self, self.perturbation)
        mask = stimuli.mask if strokes is stimuli.strokes else dilate_strokes(strokes)
        inputs = {
            "perturbed": DefenseInput(image, sample.image, mask),
            "clean": DefenseInput(sample.image, sample.image, mask),
        }
        methods = list(dict.fromkeys(self.methods))
        trials = [(method, "perturbed") for method in methods]
        trials += [(method, "clean") for method in methods if method in BLIND_METHODS]

        # All images go into one call, so that they share batches.
        repaired_images, detected = {}, {}
        for method, condition in trials:
            if method in INPUT_METHODS:
                result = defenses.repair_image(method, inputs[condition])
                repaired_images[method, condition], detected[method, condition] = result
        images = [sample.image, image, stimuli.noisy, *repaired_images.values()]
        predictions = predict_variants(sample, images, predict.unguarded or predict)
        clean, perturbed, noisy, *defended = (p.normalized for p in predictions)
        repaired = dict(zip(repaired_images, defended, strict=True))
        for method, condition in trials:
            if method not in INPUT_METHODS:
                values = clean if condition == "clean" else perturbed
                repaired[method, condition], detected[method, condition] = (
                    defenses.repair_prediction(method, inputs[condition], values, clean)
                )

        rmse = {trial: compute_rms(values - clean) for trial, values in repaired.items()}
        undefended = compute_rms(perturbed - clean)
        rows: list[Row] = [
            {
                "method": method,
                "distance": None,
                "blind": method in BLIND_METHODS,
                "is_guard": method == "guard",
                "rmse": rmse[method, "perturbed"],
                "rmse_undefended": undefended,
                "recovery": 1 - rmse[method, "perturbed"] / undefended if undefended else math.nan,
                "detection_coverage": float(detected[method, "perturbed"].mean()),
                "detection_recall": compute_fraction(detected[method, "perturbed"], strokes),
                "clean_rmse": rmse.get((method, "clean"), math.nan),
            }
            for method in methods
        ]
        rows += _average_by_distance(mask, np.abs(perturbed - clean), np.abs(noisy - clean))

        def render() -> ImageGrid:
            indices = {"Image": 0, "False edges": 1}
            if "guard" in methods:
                indices["Guarded"] = 3 + list(repaired_images).index(("guard", "perturbed"))
            outputs = [predictions[index] for index in indices.values()]
            scores = [colorize_error(1 - review(x).plausibility, full_scale=1) for x in images[:2]]
            return [
                [CaptionedImage(caption, images[index]) for caption, index in indices.items()],
                render_predictions(outputs),
                [CaptionedImage("Plausibility", score) for score in scores]
                + [render_change(guarded, outputs[0]) for guarded in outputs[2:]],
            ]

        return Measurement(rows, render)


def _average_by_distance(mask: Mask, perturbed_error: Map, noise_error: Map) -> Iterator[Row]:
    """Average two error maps, (H, W), over each distance band around `mask`."""
    distances = cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    bands = np.searchsorted(list(BAND_LIMITS_PIXELS.values()), distances.ravel())
    counts, *sums = (
        np.bincount(bands, weights, len(BAND_LIMITS_PIXELS))
        for weights in (None, perturbed_error.ravel(), noise_error.ravel())
    )
    for name, count, perturbed, noise in zip(BAND_LIMITS_PIXELS, counts, *sums, strict=True):
        area = count or math.nan
        yield {"distance": name, "error_perturbed": perturbed / area, "error_noise": noise / area}
