"""The uncertainty probe (section 4 of "Human vs Machine 3D Vision")."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import numpy as np
import pandas as pd
from pydantic import Field

from veridical.core.model_types import (
    PredictDepth,
)
from veridical.data.sample import Dataset, Sample
from veridical.metrics.surfaces import compute_gradient_magnitude
from veridical.probes.accuracy.alignment import fit_scale_and_shift, get_affine_space
from veridical.probes.accuracy.probe import ERROR_FULL_SCALE
from veridical.probes.analysis import Analysis, MetricSpec
from veridical.probes.base import ImageGrid, Measurement, Row
from veridical.probes.common.augmentation_uncertainty import (
    COMBINED,
    UNCERTAINTY_FULL_SCALE,
    estimate_uncertainty,
)
from veridical.probes.common.colormaps import colorize_error, colorize_prediction
from veridical.probes.common.ground_truth import (
    is_reflective,
)
from veridical.probes.perception import sparsification
from veridical.probes.perception.base import (
    PerceptionProbe,
    PerceptionSelection,
)
from veridical.probes.perception.ensembles import add_ensemble_rows
from veridical.probes.section import ReportSection
from veridical.results.findings import Finding, Verdict
from veridical.results.visualizations import CaptionedImage, CurveChart, IntervalChart
from veridical.stats.mean_statistics import mean, mean_difference

PIXELS_PER_IMAGE, MAX_TOTAL_PIXELS = 4000, 1_000_000
"""The sample size. It shrinks per image so that the total stays bounded."""

_SPEARMAN = MetricSpec(
    "spearman",
    "Spearman",
    sparsification.SPEARMAN,
    "The model's uncertainty ranks the errors of all pixels with a correlation of {value}.",
    row_filter="scored",
    better="higher",
)
_AUSE = MetricSpec(
    "ause",
    "AUSE",
    sparsification.AUSE,
    "The area between its sparsification curve and a perfect one is {value}.",
    row_filter="scored",
    comparable_by="alignment",
    better="lower",
)
_SPREAD = MetricSpec(
    "spread",
    "Spread",
    mean("spread", bounds=(0, math.inf)),
    "Flips, scales and crops move the prediction by about {value} of itself.",
    "share",
    compared="same-space",
)
_SPREAD_ACROSS_MODELS = replace(
    _SPREAD,
    title="Spread across models",
    sentence="The models' log depths have a standard deviation of {value}.",
    style="number",
    row_filter="across_models",
    about="all",
)
METRICS = (
    _SPEARMAN,
    MetricSpec(
        "lead",
        "Lead over the baselines",
        sparsification.LEAD,
        "That exceeds the better of depth gradient and predicted distance by {value}.",
        row_filter="scored",
        tested=True,
        compared="never",
    ),
    MetricSpec(
        "spearman_within",
        "Spearman within an image",
        mean("spearman_within", bounds=(-1, 1), undefined=sparsification.CONSTANT_REASON),
        "Among the pixels of one image, the correlation averages {value}.",
        row_filter="scored",
    ),
    _AUSE,
    _SPREAD,
    replace(
        _SPEARMAN,
        statistic=sparsification.SPEARMAN_BY_SOURCE,
        sentence="Ranked by '{source}', the correlation is {value}.",
        better=None,
        optional=True,
        compared="never",
    ),
    replace(
        _AUSE, statistic=sparsification.AUSE_BY_SOURCE, better=None, optional=True, compared="never"
    ),
    MetricSpec(
        "top_share",
        "In the top 10%",
        sparsification.TOP_FRACTIONS,
        "Of the '{surface}' pixels, {value} are among the most uncertain tenth.",
        "share",
        row_filter="labelled",
        optional=True,
        compared="never",
    ),
    MetricSpec(
        "sparsification",
        "AbsRel of the rest",
        sparsification.CURVES,
        "Without the most uncertain {removed:.0%} of the pixels, AbsRel is {value}.",
        row_filter="scored",
        comparable_by="alignment",
        optional=True,
        compared="never",
    ),
    _SPREAD_ACROSS_MODELS,
    MetricSpec(
        "ensemble_abs_rel",
        "AbsRel",
        mean("abs_rel", bounds=(0, math.inf)),
        "The {ensemble} average of the models is off by {value} of the ground truth.",
        group_by=("ensemble",),
        about="all",
    ),
    MetricSpec(
        "ensemble_change",
        "Change from the best member",
        mean_difference("abs_rel", "best_abs_rel"),
        "That differs from the AbsRel of {best} alone by {value}.",
        group_by=("ensemble", "best"),
        tested=True,
        about="all",
    ),
)


def _judge(findings: Mapping[str, Finding]) -> Verdict:
    if findings["lead"].direction > 0:
        return Verdict(outcome="passes", text="Its uncertainty locates its errors")
    return Verdict(outcome="unclear", text="Its uncertainty is no clear gain on trivial baselines")


class Uncertainty(PerceptionProbe):
    """Does the model disagree with itself, or with other models, where it is wrong?"""

    name = "uncertainty"
    selection = PerceptionSelection(optional={"depth", "labels"})
    section = ReportSection(
        "Uncertainty",
        charts=(
            CurveChart(
                title="Sparsification",
                findings=["sparsification"],
                along="removed",
                x_axis="Fraction of the most uncertain pixels removed",
                y_axis="AbsRel of the rest",
            ),
            IntervalChart(
                title="By source of uncertainty",
                findings=["spearman"],
                axis="Spearman's correlation with the error",
                reference=0,
            ),
        ),
        notes=(
            "Uncertainty is how much the prediction changes when the image is flipped, scaled and "
            "cropped. It uses no ground truth. The spread across models and the two baselines "
            "(depth gradient and distance) use aligned predictions, which favours them.",
        ),
        worst_by="spread",
        color_key=(
            "Bright is near. Dark blue is zero, and yellow is an uncertainty of "
            f"{UNCERTAINTY_FULL_SCALE:.0%}, or an error of {ERROR_FULL_SCALE:.0%}."
        ),
    )

    seeds: int = Field(10, ge=1, le=100)
    """The number of seeds for a model that takes one."""

    _pixel_count: int = PIXELS_PER_IMAGE
    _has_dense_depth: bool = True

    @property
    def analysis(self) -> Analysis:
        if self._has_dense_depth:
            return Analysis(METRICS, _judge, add_ensemble_rows)
        return Analysis((_SPREAD, _SPREAD_ACROSS_MODELS), finalize_rows=add_ensemble_rows)

    def configure(self, dataset: Dataset) -> Self:
        probe = super().configure(dataset)
        probe._pixel_count = min(max(MAX_TOTAL_PIXELS // len(dataset.units), 50), PIXELS_PER_IMAGE)
        probe._has_dense_depth = dataset.provides("depth") and not dataset.sparse
        return probe

    def describe_setting(self) -> str:
        return "" if self._has_dense_depth else "Without ground truth, uncertainty is not scored."

    def measure(self, sample: Sample, predict: PredictDepth) -> Measurement:
        result = estimate_uncertainty(sample, predict, seeds=self.seeds)
        prediction, surfaces = result.prediction, self._reader.classify_surfaces(sample)
        maps = {"depth": prediction.to_relative_depth(), **result.maps}
        if is_scored := sample.depth is not None and self._has_dense_depth:
            target = self._reader.get_scored_depth(sample)
            depth = fit_scale_and_shift(prediction, target, exclude=is_reflective(surfaces))
            maps |= {"truth": target, "depth": depth, "error": abs(depth - target) / target}
            maps |= {"gradient": compute_gradient_magnitude(np.log(depth)), "distance": depth}
        valid = np.flatnonzero(~np.isnan(maps.get("truth", prediction.values)))
        pixel_count = min(len(valid), self._pixel_count)
        indices = sample.make_rng("uncertainty").choice(valid, pixel_count, replace=False)
        pixels = {name: values.ravel()[indices] for name, values in maps.items()}
        table = pd.DataFrame({name: pixels.get(name, math.nan) for name in (COMBINED, "error")})
        row: Row = {
            "scored": is_scored,
            "alignment": get_affine_space(prediction) if is_scored else None,
            "labelled": is_scored and sample.labels is not None,
            "spread": maps[COMBINED].mean(dtype=np.float64),
            "abs_rel": table["error"].astype(float).mean(),
            "spearman_within": table.corr("spearman").to_numpy()[0, 1],
            "pixel_surface": surfaces.ravel()[indices],
            **{f"pixel_{name}": values for name, values in pixels.items()},
        }

        def render() -> ImageGrid:
            panels = {
                "Image": sample.image,
                "Prediction": colorize_prediction(prediction),
                "Uncertainty": colorize_error(maps[COMBINED], full_scale=UNCERTAINTY_FULL_SCALE),
            }
            if is_scored:
                panels["Relative error"] = colorize_error(
                    maps["error"], full_scale=ERROR_FULL_SCALE
                )
            return [[*map(CaptionedImage, panels, panels.values())]]

        return Measurement([row], render)
