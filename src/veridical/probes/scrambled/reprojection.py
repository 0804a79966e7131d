"""Multi-view consistency outside the perturbed mask (sections 4.4 and C.1)."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import numpy as np

from veridical.core.arrays import Floats, Map
from veridical.core.camera import Camera
from veridical.core.errors import NotApplicable
from veridical.core.model_types import (
    DepthRequest,
    PredictDepth,
)
from veridical.data.sample import Sample
from veridical.geometry.two_view import CameraPair
from veridical.metrics.consistency import (
    BIN_EDGES,
    compute_depth_inconsistency,
    compute_error_histogram,
    compute_photometric_error,
)
from veridical.probes.accuracy.alignment import align_to_anchors, get_anchor_alignment
from veridical.probes.analysis import Analysis, MetricSpec
from veridical.probes.base import ImageGrid, Measurement, Row
from veridical.probes.common.colormaps import colorize_error
from veridical.probes.common.ground_truth import GroundTruthProbe
from veridical.probes.scrambled.base import (
    CAPTIONS,
    CONDITIONS,
    SELECTION,
    ScramblingProbe,
    predict_variants,
)
from veridical.probes.section import ReportSection
from veridical.results.findings import Finding, Verdict
from veridical.results.visualizations import CaptionedImage, Chart, HistogramChart, IntervalChart
from veridical.stats.mean_statistics import mean, relative_change

MIN_ANCHOR_COUNT, MIN_SHARED_PIXELS = 30, 1000
FRAMES_PER_CLUSTER = 100
FULL_SCALES = {"photometric": 0.25, "depth": 0.5}
ERROR_TITLES = {"depth": "Depth inconsistency", "photometric": "Photometric error"}

ERROR_METRICS = [
    MetricSpec(
        f"{name}_error",
        title,
        mean(f"{name}_error", bounds=(0, math.inf)),
        "With the {condition} image it is {value}.",
        group_by=("condition",),
        comparable_by="alignment",
        better="lower",
    )
    for name, title in ERROR_TITLES.items()
]
CHANGE_METRICS = [
    MetricSpec(
        f"{name}_change",
        f"{title}, change",
        relative_change(f"{name}_error", f"{name}_error_clean"),
        f"Outside the mask, the {{condition}} image changes the {title.lower()} by {{value}}.",
        style="change",
        row_filter="changed",
        compared="never",
    )
    for name, title in ERROR_TITLES.items()
]
METRICS = (
    *(
        replace(metric, row_filter="scrambled", tested=True, compared="always")
        for metric in CHANGE_METRICS
    ),
    *ERROR_METRICS,
    replace(
        ERROR_METRICS[0],
        name="median_depth_error",
        title="Median depth inconsistency",
        statistic=mean("median_depth_error", bounds=(0, math.inf)),
    ),
    *(replace(metric, group_by=("condition",)) for metric in CHANGE_METRICS),
    *(
        replace(metric, group_by=("sequence", "condition"), cluster_column="stretch")
        for metric in CHANGE_METRICS
    ),
)

CHARTS: tuple[Chart, ...] = (
    *(
        IntervalChart(
            title=f"{title} by sequence",
            findings=[f"{name}_change"],
            grouped_by="sequence",
            axis="Change from the clean image",
            reference=0,
        )
        for name, title in ERROR_TITLES.items()
    ),
    *(
        HistogramChart(
            title=f"{title}, pixel by pixel",
            column=f"{name}_histogram",
            edges=BIN_EDGES.tolist(),
            by="condition",
            axis=title,
            caption="The outer bins also hold all that lies beyond them.",
        )
        for name, title in ERROR_TITLES.items()
    ),
)


def _judge(findings: Mapping[str, Finding]) -> Verdict:
    is_photometric_worse = findings["photometric_change"].direction > 0
    color = "and colour too" if is_photometric_worse else "which colour does not clearly show"
    return findings["depth_change"].make_verdict(
        above=f"False edges break depth between views, {color}",
        below="Depth agrees better between views under false edges",
        unclear="No clear change in how depth agrees between views",
    )


class Reprojection(GroundTruthProbe, ScramblingProbe):
    """Does the prediction still reproject into the next frame, away from the false edges?

    Only the first frame is perturbed, and colours are always compared between the clean images.
    """

    name = "reprojection"
    selection = replace(SELECTION, required={"camera", "pose", "next_frame"}, optional={"depth"})
    analysis = Analysis(METRICS, _judge)
    section = ReportSection(
        "Reprojection",
        CHARTS,
        notes=(
            "Each prediction is first aligned, outside the mask, to the ground truth or else to "
            "corners triangulated between the two clean images. All three conditions are scored on "
            "the same pixels. Occlusions and moving objects count as error in each.",
            f"Within a sequence, {FRAMES_PER_CLUSTER} consecutive frames are one independent unit.",
        ),
        worst_by="depth_error",
        color_key=(
            f"Errors run from dark blue for none to yellow for {FULL_SCALES['depth']:.0%} of the "
            f"depth, or {FULL_SCALES['photometric']:.0%} of full brightness. Grey is not scored."
        ),
    )

    def describe_setting(self) -> str:
        return ""  # Ground truth of unknown scale is not used.

    def measure(self, sample: Sample, predict: PredictDepth) -> Measurement:
        first, second = sample.undistort(), sample.related["next_frame"].frames[0].undistort()
        error_maps, reference, alignment = self._compute_error_maps(first, second, predict)
        errors = {
            condition: {name: values[~np.isnan(values)] for name, values in maps.items()}
            for condition, maps in error_maps.items()
        }
        clean_means = {
            f"{name}_error_clean": float(v.mean()) for name, v in errors["clean"].items()
        }
        rows: list[Row] = [
            {
                "condition": condition,
                "sequence": sample.scene or "all",
                "stretch": f"{sample.scene} {sample.index // FRAMES_PER_CLUSTER}",
                "changed": condition != "clean",
                "scrambled": condition == "scrambled",
                "reference": reference,
                "alignment": alignment,
                "pixels": len(by_name["depth"]),
                "median_depth_error": float(np.median(by_name["depth"])),
                **{f"{name}_error": float(values.mean()) for name, values in by_name.items()},
                **{
                    f"{name}_histogram": compute_error_histogram(values)
                    for name, values in by_name.items()
                },
                **clean_means,
            }
            for condition, by_name in errors.items()
        ]

        def render() -> ImageGrid:
            return [[*map(CaptionedImage, CAPTIONS, self.make_condition_images(first))]] + [
                [
                    CaptionedImage(title, colorize_error(maps[name], full_scale=FULL_SCALES[name]))
                    for maps in error_maps.values()
                ]
                for name, title in ERROR_TITLES.items()
            ]

        return Measurement(rows, render)

    def _compute_error_maps(
        self, first: Sample, second: Sample, predict: PredictDepth
    ) -> tuple[dict[str, dict[str, Map]], str, str]:
        """Return each condition's error maps, NaN where unscored, the reference and alignment."""
        views = CameraPair.from_poses(
            cast("Camera", first.camera),
            cast("Floats", first.pose),
            cast("Camera", second.camera),
            cast("Floats", second.pose),
        )
        scored = ~self.get_stimuli(first).mask
        if first.ignore is not None:
            scored &= ~first.ignore

        if self._reader.is_metric and first.depth is not None and second.depth is not None:
            anchors = (
                self._reader.make_view(first).ground_truth,
                self._reader.make_view(second).ground_truth,
            )
            reference = "true depth"
        else:
            anchors, reference = views.triangulate(first.image, second.image), "triangulated"
        anchors = np.where(scored, anchors[0], np.float32("nan")), anchors[1]
        if min(np.count_nonzero(depth > 0) for depth in anchors) < MIN_ANCHOR_COUNT:
            raise NotApplicable(
                "has too few ground-truth or triangulated points to align a prediction"
            )
        next_request = DepthRequest.from_image(second.image, second.camera)
        *predictions, next_prediction = predict_variants(
            first, self.make_condition_images(first), predict, next_request
        )
        # Both views are clipped to one range, or they would disagree wherever either is clipped.
        next_depth = align_to_anchors(next_prediction, anchors[1], anchors)
        projections = [
            views.reproject_depth(align_to_anchors(prediction, anchors[0], anchors), second.size)
            for prediction in predictions
        ]
        scored &= np.all([projection.is_visible for projection in projections], axis=0)
        if np.count_nonzero(scored) < MIN_SHARED_PIXELS:
            raise NotApplicable("shares too little of its view with the next frame")
        error_maps = {}
        for condition, projection in zip(CONDITIONS, projections, strict=True):
            maps = {
                "depth": compute_depth_inconsistency(projection, next_depth),
                "photometric": compute_photometric_error(projection, first.image, second.image),
            }
            error_maps[condition] = {
                name: np.where(scored, values, np.float32("nan")) for name, values in maps.items()
            }
        return error_maps, reference, get_anchor_alignment(next_prediction)
