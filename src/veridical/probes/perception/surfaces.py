"""The surfaces probe (section 2 of "Human vs Machine 3D Vision", and of its appendix)."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import Field

from veridical.core.arrays import Map, Mask
from veridical.core.camera import Camera
from veridical.core.model_types import PredictDepth
from veridical.data.sample import Dataset, Sample
from veridical.geometry.planes import MIN_REGION_PIXELS, Plane, fit_frame_planes
from veridical.metrics import pixel_attributes
from veridical.probes.accuracy.alignment import fit_scale_and_shift, get_affine_space
from veridical.probes.accuracy.probe import COLOR_KEY, ERROR_FULL_SCALE
from veridical.probes.analysis import Analysis
from veridical.probes.base import ImageGrid, Measurement, Row
from veridical.probes.common import human_baselines
from veridical.probes.common.colormaps import colorize_depth, colorize_error
from veridical.probes.common.ground_truth import (
    GLASS,
    MIRROR,
    OTHER,
    SURFACE_LABELS,
    SURFACES,
    is_reflective,
)
from veridical.probes.perception.base import (
    PerceptionProbe,
    PerceptionSelection,
    make_clean_request,
)
from veridical.probes.perception.surface_metrics import CLASS_COVERAGE, METRICS, RAW_ROWS
from veridical.probes.section import ReportSection
from veridical.repairs.planar_correction import flatten_prediction
from veridical.results.findings import Finding, Verdict, format_value
from veridical.results.visualizations import CaptionedImage, Example, IntervalChart

PIXELS_PER_IMAGE, MAX_TOTAL_PIXELS = 150, 150_000
"""The sample size, of ordinary and again of other surfaces. It shrinks to bound the total."""
BIN_EDGES_METRES = (2, 4)
METRIC_BINS, TERCILES = ("under 2 m", "2 to 4 m", "over 4 m"), ("near", "middle", "far")
MAX_ERROR_FACTOR = 1.5


def _select_examples(rows: pd.DataFrame) -> Iterator[Example]:
    if "surface" in rows:
        for surface, table in rows.dropna(subset="plane_error").groupby("surface"):
            for _, row in table.nlargest(2, "plane_error").iterrows():
                error = format_value(row["plane_error"], "number")
                score = f"AbsRel against the frame's plane: {error}"
                yield Example(row["unit"], f"worst {surface}", score)


def _judge(findings: Mapping[str, Finding]) -> Verdict:
    factors = {
        str(finding.group["attribute"]): finding
        for finding in findings.values()
        if finding.name == "error_factor" and len(finding.group) == 1
    }
    if above := [name for name, f in factors.items() if f.interval[0] > MAX_ERROR_FACTOR]:
        text = f"Clearly over {MAX_ERROR_FACTOR}× the error for: {', '.join(above)}"
        worst = max((factors[name] for name in above), key=lambda finding: finding.value or 0)
        return Verdict(outcome="fails", text=text, evidence=worst.key)
    if undecided := [name for name, f in factors.items() if f.interval[1] > MAX_ERROR_FACTOR]:
        text = f"May have over {MAX_ERROR_FACTOR}× the error for: {', '.join(undecided)}"
        return Verdict(outcome="unclear", text=text)
    return Verdict(outcome="passes", text=f"Nothing tested makes the error {MAX_ERROR_FACTOR}×")


class Surfaces(PerceptionProbe):
    """On which surfaces, distances and parts of the image is the model's error largest?"""

    name = "surfaces"
    selection = PerceptionSelection(required={"depth"}, optional={"labels", "instances"})
    section = ReportSection(
        "Surfaces",
        charts=(
            IntervalChart(
                title="What drives the error",
                findings=["error_factor"],
                axis="Factor on the typical error",
                reference=1,
            ),
            IntervalChart(
                title="Error by class",
                findings=["abs_rel"],
                grouped_by="class",
                axis="Mean relative error",
                reference=0,
            ),
        ),
        notes=(
            "A factor is relative to a bright, textured, ordinary surface at a middle distance in "
            "the same image. Every model is first aligned by a scale and a shift, fitted outside "
            "mirrors and glass. A metric model's errors are also given in raw metres.",
            "A depth sensor measures a mirror's reflection, and sees through glass. These are "
            "therefore also scored against the plane of their frame, which is meaningless for a "
            "bottle or a vase.",
        ),
        worst_by="ordinary_error",
        select_examples=_select_examples,
        color_key=COLOR_KEY,
        human_baselines=(human_baselines.MIRRORS, human_baselines.GLASS),
    )

    classes: int = Field(16, ge=0, le=200)
    """The number of most frequent classes to list, besides mirrors, glass and screens."""

    _is_depth_filled: bool = False
    _pixel_count: int = PIXELS_PER_IMAGE

    @property
    def analysis(self) -> Analysis:
        metrics = METRICS if self._is_depth_filled else (*METRICS, CLASS_COVERAGE)
        return Analysis(metrics, _judge, self._rank_classes)

    def configure(self, dataset: Dataset) -> Self:
        probe = super().configure(dataset)
        probe._is_depth_filled = dataset.depth_filled
        probe._pixel_count = min(max(MAX_TOTAL_PIXELS // len(dataset.units), 20), PIXELS_PER_IMAGE)
        return probe

    def measure(self, sample: Sample, predict: PredictDepth) -> Measurement:
        reader, camera = self._reader, sample.camera_or_default
        target, surfaces = reader.get_scored_depth(sample), reader.classify_surfaces(sample)
        scored, valid = reader.get_scored_mask(sample), ~np.isnan(target)
        reflective = is_reflective(surfaces)
        (prediction,) = predict(make_clean_request(sample))
        depths = {"": fit_scale_and_shift(prediction, target, exclude=reflective)}
        alignments = {"alignment": get_affine_space(prediction)}
        if reader.is_metric and prediction.output == "metres":
            depths["raw_"] = prediction.values
            alignments |= RAW_ROWS
        errors = {prefix: abs(depth - target) / target for prefix, depth in depths.items()}
        edges = BIN_EDGES_METRES if reader.is_metric else np.quantile(target[valid], [1 / 3, 2 / 3])
        distance_bins = np.digitize(target, edges).astype(np.uint8)

        def sum_by(column: str, ids: NDArray[np.integer], names: Sequence[str]) -> Iterator[Row]:
            """Yield the pixel counts and error sums for each value of `ids`, (H, W)."""
            pixel_counts = np.bincount(ids[scored], minlength=len(names))
            valid_counts = np.bincount(ids[valid], minlength=len(pixel_counts))
            sums = {
                f"{prefix}error_sum": np.bincount(ids[valid], error[valid], len(pixel_counts))
                for prefix, error in errors.items()
            }
            for index in np.flatnonzero(pixel_counts).tolist():
                yield {
                    column: names[index] if index < len(names) else f"class {index}",
                    **{name: values[index] for name, values in sums.items()},
                    **self._describe_coverage(pixel_counts[index], valid_counts[index]),
                }

        ordinary = valid & (surfaces == OTHER)
        rows: list[Row] = [
            {
                "whole": True,
                **{
                    f"{prefix}ordinary_error": (
                        error[ordinary].mean(dtype=np.float64) if ordinary.any() else math.nan
                    )
                    for prefix, error in errors.items()
                },
                **self._describe_coverage(int(scored.sum()), int(valid.sum())),
                **self._sample_pixels(sample, errors[""], surfaces, distance_bins),
            }
        ]
        border = pixel_attributes.is_border(sample.size)
        rows += sum_by("band", border.view(np.uint8), ("centre", "border"))
        bins = sum_by("distance", distance_bins, METRIC_BINS if reader.is_metric else TERCILES)
        rows += (row for row in bins if row["measured"])
        if sample.labels is not None:
            rows += sum_by("class", sample.labels, reader.label_names)
        for surface in (MIRROR, GLASS):
            if np.count_nonzero(mask := surfaces == surface) >= MIN_REGION_PIXELS:
                flattened, _ = flatten_prediction(prediction, mask, scored & ~reflective)
                by_column = {f"{prefix}plane_error": depth for prefix, depth in depths.items()}
                by_column["masked_error"] = fit_scale_and_shift(
                    flattened, target, exclude=reflective
                )
                scores = _score_against_frames(camera, mask, by_column, target, reflective)
                rows.append({"surface": SURFACES[surface], **scores})

        def render() -> ImageGrid:
            near, far = np.nanpercentile(target, [1, 99]).tolist()
            reference = target.copy()
            for region, plane in fit_frame_planes(reflective, target, camera):
                reference[region] = plane[region]
            error = abs(depths[""] - reference) / reference
            suffix = ", mirrors and glass against their frames" if reflective.any() else ""
            return [
                [
                    CaptionedImage("Image", sample.image),
                    CaptionedImage("Sensor", colorize_depth(target, near, far)),
                ],
                [
                    CaptionedImage(
                        f"Relative error{suffix}",
                        colorize_error(error, full_scale=ERROR_FULL_SCALE),
                    ),
                    CaptionedImage("Prediction", colorize_depth(depths[""], near, far)),
                ],
            ]

        return Measurement([{**row, **alignments} for row in rows], render)

    def _describe_coverage(self, pixel_count: int, valid_count: int) -> Row:
        sensed = math.nan if self._is_depth_filled else valid_count
        return {"pixels": pixel_count, "measured": valid_count, "sensed": sensed}

    def _sample_pixels(
        self, sample: Sample, error: Map, surfaces: NDArray[np.uint8], bins: NDArray[np.uint8]
    ) -> Row:
        """Return the error and attributes of random pixels, for the mixed-effects model."""
        rng, valid = sample.make_rng("surfaces"), ~np.isnan(error)
        strata = (np.flatnonzero(valid & mask) for mask in (surfaces == OTHER, surfaces != OTHER))
        indices = np.concatenate(
            [rng.choice(s, min(len(s), self._pixel_count), replace=False) for s in strata]
        )
        segments = sample.labels if sample.instances is None else sample.instances
        maps: dict[str, NDArray[np.generic]] = {
            "error": error,
            "surface": surfaces,
            "texture": pixel_attributes.compute_texture_energy(sample.image),
            "thin": np.zeros_like(valid)
            if segments is None
            else pixel_attributes.is_thin(segments),
            "distance": bins,
            "dark": pixel_attributes.compute_brightness(sample.image)
            < pixel_attributes.DARK_THRESHOLD,
        }
        return {f"pixel_{name}": values.ravel()[indices] for name, values in maps.items()}

    def _rank_classes(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Mark the classes to list, and sort them by decreasing error."""
        if "class" not in rows:
            return rows
        labelled = rows[~rows["class"].isin(self._reader.label_names[:1])]
        frequent = labelled.groupby("class")["pixels"].sum().nlargest(self.classes).index
        listed = rows["class"].isin({*frequent}.union(*SURFACE_LABELS.values()))
        sums = rows.groupby("class")[["error_sum", "measured"]].transform("sum")
        errors = (sums["error_sum"] / sums["measured"]).fillna(math.inf)
        order = errors.sort_values(ascending=False, kind="stable").index
        marked = rows.assign(listed=listed, named=rows.index.isin(labelled.index))
        return marked.loc[order].reset_index(drop=True)


def _score_against_frames(
    camera: Camera, mask: Mask, depths: Mapping[str, Map], ground_truth: Map, reflective: Mask
) -> Row:
    """Score `depths`, keyed by column, against the frame of each region of `mask`, by area."""
    depth = depths["plane_error"]
    signed_errors = (depth / ground_truth - 1)[mask & ~np.isnan(ground_truth)]
    surroundings, scores = np.where(reflective, np.float32("nan"), ground_truth), []
    for region, plane in fit_frame_planes(mask, surroundings, camera):
        points = camera.backproject_depth(depth)[region]
        roughness = np.sqrt(
            np.square(Plane.fit_least_squares(points).compute_distances(points)).mean()
        )
        errors = [np.abs(values[region] / plane[region] - 1).mean() for values in depths.values()]
        scores.append([*errors, roughness / np.median(depth[region]), len(points)])
    columns = [*depths, "planarity"]
    table = np.array(scores or [[*[math.nan] * len(columns), 1]])
    means = np.average(table[:, :-1], axis=0, weights=table[:, -1])
    return {
        "signed_error": float(np.median(signed_errors)) if len(signed_errors) else math.nan,
        **dict(zip(columns, means, strict=True)),
    }
