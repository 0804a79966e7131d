"""The focal probe (section 3 of "Human vs Machine 3D Vision")."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from pydantic import Field, field_validator

from veridical.core.errors import ModelFailure, NotApplicable
from veridical.core.model_types import (
    DepthRequest,
    PredictDepth,
    Prediction,
)
from veridical.core.options import COMMA_SEPARATED
from veridical.data.sample import Dataset, Sample, Unit
from veridical.probes.analysis import Analysis, MetricSpec
from veridical.probes.base import ImageGrid, Measurement, Row
from veridical.probes.common import human_baselines
from veridical.probes.common.colormaps import colorize_depth
from veridical.probes.perception.base import (
    PerceptionProbe,
    PerceptionSelection,
)
from veridical.probes.section import ReportSection
from veridical.probes.selection import Selection
from veridical.results.findings import Finding, PublishedValue, Verdict
from veridical.results.schema import DataRecord, ModelRecord
from veridical.results.visualizations import CaptionedImage, CurveChart
from veridical.stats.mean_statistics import mean, mean_of_ratios
from veridical.stats.pooled_statistics import quantile
from veridical.stimuli.view_transforms import ViewTransform

ZOOMS = (0.5, 0.75, 1.0, 1.25, 1.5, 2.0)
MIN_PIXEL_COUNT = 100
MAX_EXPONENT = 0.2
POSITIVE = (0, math.inf)

_EXPONENT_SENTENCE = (
    "Depth scales with zoom to the power {value}. It should be 0; −1 reads size as distance."
)
METRICS = (
    MetricSpec(
        "zoom_exponent",
        "Zoom exponent",
        mean("zoom_exponent"),
        _EXPONENT_SENTENCE,
        row_filter="headline",
    ),
    MetricSpec(
        "drift",
        "Drift",
        mean_of_ratios("drift", minimum=1),
        "Over the sweep, the largest scale is {value} the smallest.",
        "ratio",
        row_filter="headline",
        better="lower",
    ),
    MetricSpec(
        "zoom_exponent",
        "Zoom exponent",
        mean("zoom_exponent"),
        _EXPONENT_SENTENCE,
        group_by=("focal",),
        row_filter="variant",
        compared="never",
    ),
    MetricSpec(
        "scale",
        "Scale",
        quantile("scale", 0.5, bounds=POSITIVE),
        "At a zoom of {zoom}, depth is {value} {against} in the median image.",
        "ratio",
        group_by=("focal", "zoom"),
        compared="never",
    ),
    MetricSpec(
        "estimated_focal",
        "Estimated focal length",
        quantile("estimated_focal", 0.5, bounds=POSITIVE),
        "The model estimates a focal length of {value} pixels of the stored image.",
        group_by=("zoom",),
        row_filter="estimates",
        compared="never",
    ),
    MetricSpec(
        "focal_ratio",
        "Estimated over true",
        quantile("focal_ratio", 0.5, bounds=POSITIVE, undefined="the data has no camera"),
        "That is {value} the true focal length.",
        "ratio",
        group_by=("zoom",),
        row_filter="estimates",
        compared="never",
    ),
)


@dataclass(frozen=True, kw_only=True)
class _FocalSelection(PerceptionSelection):
    """Selects real images whether or not they have depth."""

    def select_units(self, dataset: Dataset) -> list[Unit]:
        return [unit for unit in dataset.units if unit.reserved_for in {None, *self.optional}]


def _judge(findings: Mapping[str, Finding]) -> Verdict:
    low, high = findings["zoom_exponent"].interval
    if max(-low, high) < MAX_EXPONENT:
        return Verdict(outcome="passes", text="Its scale holds across lenses")
    if max(low, -high) > MAX_EXPONENT:
        return Verdict(outcome="fails", text="Its scale follows the lens", evidence="drift")
    return Verdict(outcome="unclear", text="Its scale may follow the lens")


class Focal(PerceptionProbe):
    """Does a metric model keep its scale when the focal length changes and the scene does not?"""

    name = "focal"
    seeded = False
    analysis = Analysis(METRICS, _judge)
    section = ReportSection(
        "Focal length",
        charts=(
            CurveChart(
                title="Scale by zoom",
                findings=["scale"],
                along="zoom",
                x_axis="Zoom",
                y_axis="Scale",
                reference=1,
            ),
        ),
        notes=(
            "A longer focal length is an enlarged centre crop. A shorter one is the image shrunk "
            "into a black border. The model uses its own estimate of the focal length, the true "
            "one, or a wrong one: that of the unzoomed image.",
        ),
        worst_by="drift",
        color_key="Bright is near, and the predictions for one image share one scale.",
        human_baselines=(human_baselines.SCALE,),
    )

    zooms: Annotated[tuple[Annotated[float, Field(ge=0.1, le=10)], ...], COMMA_SEPARATED] = ZOOMS
    """The factors on the focal length. 1 is always included."""

    _uses_ground_truth: bool = False

    @field_validator("zooms")
    @classmethod
    def _sort_zooms(cls, zooms: tuple[float, ...]) -> tuple[float, ...]:
        if not set(zooms) - {1}:
            raise ValueError("it needs a zoom other than 1")
        return tuple(sorted({*zooms, 1.0}))

    @property
    def selection(self) -> Selection:
        return _FocalSelection(
            optional={"depth"} if self._uses_ground_truth else set(), metric_models_only=True
        )

    def configure(self, dataset: Dataset) -> Self:
        probe = super().configure(dataset)
        all_have_depth = all(unit.has("depth") for unit in dataset.units if not unit.reserved_for)
        probe._uses_ground_truth = dataset.metric and all_have_depth and not dataset.sparse
        return probe

    def describe_setting(self) -> str:
        if self._uses_ground_truth:
            return "Scale is relative to the ground truth."
        return "Not every image has metric depth, so scale is relative to the unzoomed prediction."

    def find_published(self, model: ModelRecord, data: DataRecord) -> Mapping[str, PublishedValue]:
        return super().find_published(model, data) if self._uses_ground_truth else {}

    def measure(self, sample: Sample, predict: PredictDepth) -> Measurement:
        sweeps, rows = self._predict_zooms(sample, predict), list[Row]()
        headline_mode = next(iter(sweeps))
        target = self._reader.get_scored_depth(sample) if self._uses_ground_truth else None
        for focal_mode, predictions in sweeps.items():
            reference = predictions[1].values if target is None else target
            scales = []
            for zoom, prediction in predictions.items():
                with np.errstate(all="ignore"):
                    ratios = ViewTransform(zoom).restore_map(prediction.values) / reference
                if len(ratios := ratios[~np.isnan(ratios)]) < MIN_PIXEL_COUNT:
                    raise NotApplicable(f"has under {MIN_PIXEL_COUNT} valid pixels when zoomed")
                if not 0 < (scale := float(np.median(ratios))) < math.inf:
                    raise ModelFailure("returned a median depth of 0 or less")
                scales.append(scale)
                estimate = prediction.focal_pixels if focal_mode == "own" else None
                true_focal = sample.camera.fx * zoom if sample.camera else None
                rows.append(
                    {
                        "focal": focal_mode,
                        "zoom": zoom,
                        "scale": scale,
                        "against": "the unzoomed prediction" if target is None else "the truth",
                        "estimates": estimate is not None,
                        "estimated_focal": estimate / sample.resize_factor if estimate else None,
                        "focal_ratio": estimate / true_focal if estimate and true_focal else None,
                    }
                )
            rows.append(
                {
                    "focal": focal_mode,
                    "headline": focal_mode == headline_mode,
                    "variant": len(sweeps) > 1,
                    "zoom_exponent": np.polyfit(np.log(self.zooms), np.log(scales), 1)[0],
                    "drift": max(scales) / min(scales),
                }
            )

        def render() -> ImageGrid:
            zooms = sorted({self.zooms[0], 1.0, self.zooms[-1]})
            depths = [np.maximum(sweeps[headline_mode][zoom].values, 1e-3) for zoom in zooms]
            near, far = np.percentile(depths, [2, 98]).tolist()
            return [
                [
                    CaptionedImage(f"Zoom {z:g}", ViewTransform(z).transform_image(sample.image))
                    for z in zooms
                ],
                [CaptionedImage("Prediction", colorize_depth(d, near, far)) for d in depths],
            ]

        return Measurement(rows, render)

    def _predict_zooms(
        self, sample: Sample, predict: PredictDepth
    ) -> dict[str, dict[float, Prediction]]:
        """Predict each zoom with each focal length that the model can use: own, true and wrong."""
        info, camera = predict.model_info, sample.camera
        modes = [] if camera and info.requires_camera else ["own"]
        if camera and info.uses_camera:
            modes += ["true", "wrong"]
        requests = {}
        for zoom in self.zooms:
            image = (transform := ViewTransform(zoom)).transform_image(sample.image)
            cameras = (
                {"true": transform.transform_camera(camera, sample.size), "wrong": camera}
                if camera
                else {}
            )
            name = sample.name if zoom == 1 else None
            for mode in modes:
                requests[mode, zoom] = DepthRequest.from_image(
                    image, cameras.get(mode), name=name, allow_constant=zoom > 1
                )
        predictions = dict(zip(requests, predict(*requests.values()), strict=True))
        return {mode: {zoom: predictions[mode, zoom] for zoom in self.zooms} for mode in modes}
