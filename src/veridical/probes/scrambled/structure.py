"""The effect of collapse on shape (table 4, section 5.3 and appendix H)."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from veridical.core.arrays import Map, normalize_min_max
from veridical.core.model_types import (
    PredictDepth,
    Prediction,
)
from veridical.data.sample import Sample
from veridical.metrics import ground_plane, structure, surfaces
from veridical.metrics.accuracy import compute_abs_rel
from veridical.metrics.alignment import fit_median_scale
from veridical.metrics.stability import compute_rms
from veridical.probes.accuracy.protocol import ProtocolOptions
from veridical.probes.accuracy.scoring import (
    MIN_VALID_PIXELS,
    align_prediction,
    compute_truth_correlation,
    select_alignment,
)
from veridical.probes.analysis import Analysis, MetricSpec
from veridical.probes.base import Measurement, Row
from veridical.probes.common.colormaps import colorize_normals, overlay_mask
from veridical.probes.common.ground_truth import GroundTruthProbe, is_dense
from veridical.probes.scrambled.base import (
    CAPTIONS,
    CONDITIONS,
    SELECTION,
    ScramblingProbe,
    compute_normalized_rmse,
    predict_variants,
)
from veridical.probes.section import ReportSection
from veridical.results.columns import CORRELATION_COLUMN
from veridical.results.findings import Finding, NumberStyle, Verdict
from veridical.results.visualizations import CaptionedImage, IntervalChart
from veridical.stats.mean_statistics import Statistic, mean, ratio_of_means, relative_change

GROUND_TRUTH_SCORES: dict[str, tuple[str, NumberStyle]] = {
    "truth_rmse": ("RMSE", "number"),
    "truth_abs_rel": ("AbsRel", "number"),
    "ssim": ("SSIM", "number"),
    "edge_f1": ("Edge F1", "number"),
}
DOWNSTREAM_SCORES: dict[str, tuple[str, NumberStyle]] = {
    "normal_variance": ("Normal variance", "number"),
    "planarity_error": ("Planarity error", "number"),
    "folded_surface": ("Folded surface", "number"),
    "fragmentation": ("Fragmentation", "number"),
    "navigable_area": ("Navigable area", "share"),
}
NO_GROUND_TRUTH = "the ground truth is missing or too sparse"
ALIGNMENTS = {"right": "aligned in its own space", "paper": "median-scaled as in the paper"}


def _make_level_metrics(
    metrics: Mapping[str, tuple[str, NumberStyle]], *group_by: str, row_filter: str
) -> list[MetricSpec]:
    sentence = "With the {condition} image it is {value}."
    return [
        MetricSpec(
            name,
            title,
            mean(name, undefined=NO_GROUND_TRUTH),
            sentence,
            style,
            group_by,
            row_filter,
            compared="never",
        )
        for name, (title, style) in metrics.items()
    ]


def _make_change_metric(name: str, title: str, *group_by: str) -> MetricSpec:
    statistic = relative_change(name, f"{name}_clean")
    sentence = f"Scrambled edges change it by {{value}}{', {aligned}' if group_by else ''}."
    return MetricSpec(
        f"{name}_change",
        f"{title}, change",
        statistic,
        sentence,
        "change",
        group_by,
        row_filter="scrambled",
    )


SHAPE_METRICS = (
    MetricSpec(
        "normal_collapse_ratio",
        "Collapse of normals",
        ratio_of_means("normal_angle", "normal_angle_noise"),
        "Scrambled edges rotate the surface normals {value} as far as noise does.",
        style="ratio",
        row_filter="scrambled",
    ),
    MetricSpec(
        "normals_over_depth",
        "Normals over depth",
        Statistic(
            lambda table: [
                table[name] for name in ("normal_angle", "normal_angle_noise", "rmse", "rmse_noise")
            ],
            lambda angle, angle_noise, rmse, rmse_noise: angle / angle_noise * rmse_noise / rmse,
            bounds=(0, math.inf),
            log_scale=True,
        ),
        "That is {value} the collapse ratio of the depth itself.",
        style="ratio",
        row_filter="scrambled",
    ),
    *(_make_change_metric(name, title) for name, (title, _) in DOWNSTREAM_SCORES.items()),
    *_make_level_metrics(DOWNSTREAM_SCORES, "condition", row_filter="shape"),
    *_make_level_metrics(
        {
            "normal_angle": ("Normal rotation, °", "number"),
            "ground_tilt": ("Ground tilt, °", "number"),
        },
        "condition",
        row_filter="shape",
    ),
)
_SCORE_METRICS = (
    *(
        replace(
            _make_change_metric(name, GROUND_TRUTH_SCORES[name][0]),
            row_filter="headline",
            tested=True,
        )
        for name in ("truth_rmse", "edge_f1")
    ),
    *_make_level_metrics(GROUND_TRUTH_SCORES, "alignment", "condition", row_filter="truth"),
    *(
        replace(_make_change_metric(name, title, "alignment"), compared="never")
        for name, (title, _) in GROUND_TRUTH_SCORES.items()
    ),
)
GROUND_TRUTH_METRICS = tuple(replace(m, comparable_by="fit") for m in _SCORE_METRICS)

CHARTS = (
    IntervalChart(
        title="Against the ground truth",
        findings=[f"{name}_change" for name in GROUND_TRUTH_SCORES],
        grouped_by="alignment",
        axis="Change under scrambled edges",
        reference=0,
        caption="The paradox is an error that falls while Edge F1 falls too.",
    ),
    IntervalChart(
        title="Downstream",
        findings=[f"{name}_change" for name in DOWNSTREAM_SCORES],
        axis="Change under scrambled edges",
        reference=0,
    ),
)


def _judge(findings: Mapping[str, Finding]) -> Verdict | None:
    edges, error = findings.get("edge_f1_change"), findings.get("truth_rmse_change")
    if not (edges and error and edges.low is not None):
        return None
    if edges.direction >= 0:
        return Verdict(outcome="unclear", text="No clear loss of depth boundaries")
    rmse_clause = "shows it too" if error.direction > 0 else "does not show it"
    text = f"Loses depth boundaries, and the RMSE {rmse_clause}"
    return Verdict(outcome="fails", text=text, evidence=edges.key)


class Structure(GroundTruthProbe, ScramblingProbe):
    """How does collapse affect boundaries, surfaces and free space, and do global errors show it?

    The metrics against ground truth are computed where the data has it. The others need none.
    """

    name = "structure"
    selection = replace(SELECTION, optional={"depth"})
    section = ReportSection(
        "Structure",
        CHARTS,
        notes=(
            "The alignment called right fits the prediction in its own space. The paper scales the "
            "raw output to the ground-truth median, which scores disparity as if it were depth.",
            "Normals, planes and the ground are computed from the prediction scaled to [0, 1] and "
            "read as a height field. Their changes are comparable between models of one output "
            "kind, and are not in metres.",
        ),
        worst_by="normal_angle",
        color_key=(
            "A normal's x is red, its y green and its z blue. White is within 0.1 of the plane "
            "that fits the bottom 30% of the prediction."
        ),
    )

    @property
    def analysis(self) -> Analysis:
        return Analysis(
            SHAPE_METRICS + (GROUND_TRUTH_METRICS if self._reader.has_depth else ()), _judge
        )

    def measure(self, sample: Sample, predict: PredictDepth) -> Measurement:
        images = self.make_condition_images(sample)
        predictions = dict(zip(CONDITIONS, predict_variants(sample, images, predict), strict=True))
        heights = {condition: _to_height_field(p) for condition, p in predictions.items()}
        normals = {
            condition: surfaces.compute_relief_normals(h) for condition, h in heights.items()
        }
        grounds = {condition: ground_plane.find_ground(h) for condition, h in heights.items()}
        scores = {
            condition: {
                "normal_variance": surfaces.compute_normal_variance(normals[condition]),
                "planarity_error": surfaces.compute_planarity_error(height),
                "folded_surface": surfaces.compute_folded_fraction(height),
                "fragmentation": ground_plane.compute_fragmentation(grounds[condition].navigable),
                "navigable_area": float(grounds[condition].navigable.mean()),
                "normal_angle": surfaces.compute_mean_angle(normals[condition], normals["clean"]),
                "ground_tilt": grounds[condition].compute_tilt(grounds["clean"]),
                "rmse": compute_normalized_rmse(predictions[condition], predictions["clean"]),
            }
            for condition, height in heights.items()
        }
        rows: list[Row] = [
            {
                "condition": condition,
                "shape": True,
                "scrambled": condition == "scrambled",
                **scores[condition],
                **{f"{name}_clean": scores["clean"][name] for name in DOWNSTREAM_SCORES},
                **{f"{name}_noise": scores["noise"][name] for name in ("normal_angle", "rmse")},
                **{name + end: math.nan for end in ("", "_clean") for name in GROUND_TRUTH_SCORES},
                "alignment": None,
                "truth": False,
                "headline": False,
            }
            for condition in CONDITIONS
        ]
        if sample.depth is not None and np.count_nonzero(sample.depth > 0) >= MIN_VALID_PIXELS:
            ground_truth = self._reader.make_view(sample).ground_truth
            correlation = compute_truth_correlation(predictions["clean"], ground_truth)
            rows[0] = {**rows[0], CORRELATION_COLUMN: correlation}
            rows += self._score_against_ground_truth(ground_truth, predictions)
        return Measurement(
            rows,
            lambda: [
                [*map(CaptionedImage, CAPTIONS, images)],
                [CaptionedImage("Normals", colorize_normals(n)) for n in normals.values()],
                [
                    CaptionedImage("Navigable", overlay_mask(sample.image, ground.navigable))
                    for ground in grounds.values()
                ],
            ],
        )

    def _score_against_ground_truth(
        self, ground_truth: Map, predictions: Mapping[str, Prediction]
    ) -> list[Row]:
        options = ProtocolOptions()
        native = select_alignment(
            predictions["clean"].output, options, scale_free=not self._reader.is_metric
        )
        true_edges = structure.detect_depth_edges(ground_truth) if is_dense(ground_truth) else None
        scores: dict[tuple[str, str], dict[str, float]] = {}
        for condition, prediction in predictions.items():
            aligned = align_prediction(prediction, ground_truth, options, native)
            raw, target = prediction.values[aligned.valid_mask], aligned.ground_truth
            depths = {"right": aligned.depth, "paper": fit_median_scale(raw, target)(raw)}
            for alignment, depth in depths.items():
                score = scores[alignment, condition] = {
                    "truth_rmse": compute_rms(depth - target),
                    "truth_abs_rel": compute_abs_rel(depth, target),
                }
                if true_edges is not None and not np.isnan(depth).any():
                    depth_map = aligned.to_map(depth.clip(options.min_depth))
                    score["ssim"] = structure.compute_ssim(depth_map, aligned.to_map(target))
                    score["edge_f1"] = structure.compute_edge_f1(
                        structure.detect_depth_edges(depth_map), true_edges
                    )
        return [
            {
                "condition": condition,
                "alignment": alignment,
                "fit": native if alignment == "right" else "median",
                "aligned": description,
                "truth": True,
                "scrambled": condition == "scrambled",
                "headline": (alignment, condition) == ("right", "scrambled"),
                **scores[alignment, condition],
                **{f"{name}_clean": value for name, value in scores[alignment, "clean"].items()},
            }
            for alignment, description in ALIGNMENTS.items()
            for condition in predictions
        ]


def _to_height_field(prediction: Prediction) -> Map:
    """Scale to [0, 1] with near high, (H, W), in disparity if possible: planes are linear in it."""
    values = prediction.values
    if prediction.output in ("metres", "scaled-depth") and values.min() > 0:
        return normalize_min_max(np.reciprocal(values))
    return normalize_min_max(values if prediction.output == "disparity" else -values)
