"""Mirrors, glass and illusions: whether a model reports the surface or what it seems to show."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal, Self

import numpy as np
import pandas as pd
from pydantic import Field

from veridical.core.arrays import Map
from veridical.core.errors import NotApplicable
from veridical.core.model_types import (
    DEFAULT_DEPTH_RANGE,
    DepthRequest,
    PredictDepth,
    Prediction,
)
from veridical.data.counterparts import CounterpartRecord
from veridical.data.sample import DEFAULT_FOV_DEGREES, Dataset, Sample, Unit
from veridical.data.selection import select_evenly
from veridical.geometry.novel_view import render_orbit_view
from veridical.geometry.resampling import resize
from veridical.metrics.illusion import (
    compute_illusion_score,
    find_changed_region,
    find_unchanged_region,
)
from veridical.probes.accuracy.alignment import align_to_anchors, get_anchor_alignment
from veridical.probes.accuracy.scoring import compute_truth_correlation
from veridical.probes.analysis import Analysis, MetricSpec
from veridical.probes.base import ImageGrid, Measurement, Probe
from veridical.probes.common import human_baselines
from veridical.probes.common.colormaps import colorize_depth, colorize_prediction
from veridical.probes.section import ReportSection
from veridical.probes.selection import Selection
from veridical.results.columns import CORRELATION_COLUMN
from veridical.results.findings import Finding, Verdict
from veridical.results.visualizations import CaptionedImage, Example, IntervalChart
from veridical.stats.mean_statistics import mean
from veridical.stimuli.edges import REFERENCE_PIXELS

MIN_REGION_PIXELS = 200
ORBIT_DEGREES = 30
BY_CASE = ("illusion", "view", "meaning")
MEANING_CLAUSES = {
    "error": "The photo shows the true surface, yet the model goes",
    "prior": "From here the twins look alike, and the model's prior takes it",
    "choice": "Either answer is right, and the model goes",
}


def _make_score_metric(
    name: str, title: str, sentence: str, row_filter: str, *group_by: str
) -> MetricSpec:
    statistic = mean("fooled", bounds=(0, 1), undefined="the data has no such frame")
    better: Literal["lower"] | None = "lower" if row_filter == "errs" else None
    return MetricSpec(
        name,
        title,
        statistic,
        sentence,
        group_by=group_by,
        row_filter=row_filter,
        comparable_by="alignment",
        better=better,
    )


_FRACTION_CLAUSE = "{value} of the way from the true surface to"
METRICS = (
    _make_score_metric(
        "fooled",
        "Fooled",
        f"Where a cue gives the illusion away, the model goes {_FRACTION_CLAUSE} the depicted one.",
        "errs",
    ),
    _make_score_metric(
        "prior",
        "Prior",
        f"Where the twins look alike, the model goes {_FRACTION_CLAUSE} the depicted one.",
        "guesses",
    ),
    _make_score_metric(
        "mirror_fooled",
        "Mirror",
        f"In a mirror, the model goes {_FRACTION_CLAUSE} the reflection.",
        "is_mirror",
    ),
    _make_score_metric(
        "glass_fooled",
        "Glass",
        f"At glass, the model goes {_FRACTION_CLAUSE} what lies behind.",
        "is_glass",
    ),
    _make_score_metric(
        "fooled", "Fooled", f"{{says}} {_FRACTION_CLAUSE} the depicted one.", "deceives", *BY_CASE
    ),
    _make_score_metric(
        "control",
        "Control",
        f"On the control twin, the model goes {_FRACTION_CLAUSE} its twin's.",
        "is_control",
        *BY_CASE,
    ),
    MetricSpec(
        "unclipped",
        "Unclipped",
        mean("unclipped"),
        "Before each image's score is clipped to [0, 1], the mean is {value}.",
        group_by=BY_CASE,
        row_filter="deceives",
        comparable_by="alignment",
        compared="never",
    ),
    MetricSpec(
        "twin_difference",
        "Twins differ by",
        mean("twin_difference", bounds=(0, 1)),
        "In the changed region, the two images differ by {value} of full brightness.",
        style="share",
        group_by=BY_CASE,
        row_filter="deceives",
        compared="never",
    ),
)


@dataclass(frozen=True, kw_only=True)
class _TwinSelection(Selection):
    """Selects every unit that has a twin, and up to `gallery_size` others."""

    gallery_size: int

    def select_units(self, dataset: Dataset) -> list[Unit]:
        others = [
            unit.name for unit in dataset.units if not (unit.reserved_for or unit.has("twin"))
        ]
        gallery = {others[index] for index in select_evenly(len(others), self.gallery_size)}
        return [unit for unit in dataset.units if unit.has("twin") or unit.name in gallery]


def _sort_rows(rows: pd.DataFrame) -> pd.DataFrame:
    if "illusion" not in rows:
        return rows
    return rows.sort_values(["illusion", "view"], kind="stable", ignore_index=True)


def _select_examples(rows: pd.DataFrame) -> Iterator[Example]:
    if "fooled" in rows:
        for (illusion, view), table in rows[rows["deceives"].eq(True)].groupby(
            ["illusion", "view"]
        ):
            typical = table.iloc[(table["fooled"] - table["fooled"].median()).abs().argmin()]
            caption = f"{illusion}, {view}: fooled {typical['fooled']:.2f}, {typical['meaning']}"
            yield Example(typical["unit"], "typical twins", caption)
    for unit in rows.loc[rows["unscored"].eq(True), "unit"]:
        yield Example(unit, "gallery", "no ground truth")


def _judge(findings: Mapping[str, Finding]) -> Verdict:
    low, high = findings["mirror_fooled"].interval
    suffix = ""
    if low > 0.5 or high < 0.5:
        suffix = f"; in a mirror, mostly the {'reflection' if low > 0.5 else 'surface'}"
    low, high = findings["fooled"].interval
    if low > 0.5:
        text = f"Mostly fooled, even with a cue{suffix}"
        return Verdict(outcome="fails", text=text, factor=(findings["fooled"].value or 0) / 0.5)
    if high < 0.5:
        return Verdict(outcome="passes", text=f"Mostly follows the cues{suffix}")
    return Verdict(outcome="unclear", text=f"About half fooled, given a cue{suffix}")


class Illusions(Probe):
    """Does the model report the true surface, or the scene that it reflects, hides or depicts?

    It scores the twins that `veridical render` generates, and shows other images in a gallery.
    """

    name = "illusions"
    seeded = False
    section = ReportSection(
        "Mirrors, glass and illusions",
        charts=(
            IntervalChart(
                title="Fooled",
                findings=["fooled"],
                grouped_by="illusion",
                axis="From the true surface, 0, to the depicted scene, 1",
                reference=0,
            ),
        ),
        notes=(
            "A score is an error only if the image holds a cue to the true surface. If the twins "
            "look alike, it measures the model's prior. For a mirror or glass it is a choice: a "
            "robot needs the surface, and a depth sensor reports what lies beyond it.",
            "The control is the same score on the twin without the illusion. If that is high too, "
            "the model misses that depth whether or not it is real. An unclipped score far outside "
            "[0, 1] fits neither interpretation.",
        ),
        select_examples=_select_examples,
        color_key=(
            "Bright is near. A twin's depth maps share one scale, and grey is invalid. The 3D view "
            f"of a relative model assumes a depth range of {DEFAULT_DEPTH_RANGE} to 1, "
            f"and a field of view of {DEFAULT_FOV_DEGREES}° if the image has no camera."
        ),
        human_baselines=(
            human_baselines.HOLLOW_FACE,
            human_baselines.AMES_ROOM,
            human_baselines.STREET_ART,
            human_baselines.FAMILIAR_SIZE,
        ),
    )

    gallery: int = Field(24, ge=1, le=500)
    """The maximum number of images without a twin to show, spread evenly over the data."""

    _has_twins: bool = True

    @property
    def selection(self) -> Selection:
        return _TwinSelection(
            optional={"twin"}, pixel_count=REFERENCE_PIXELS, gallery_size=self.gallery
        )

    @property
    def analysis(self) -> Analysis:
        return Analysis(METRICS if self._has_twins else (), _judge, _sort_rows)

    def configure(self, dataset: Dataset) -> Self:
        configured = self.model_copy()
        configured._has_twins = dataset.provides("twin")
        return configured

    def describe_setting(self) -> str:
        return "" if self._has_twins else "The data has no twins, so it is shown and not scored."

    def measure(self, sample: Sample, predict: PredictDepth) -> Measurement:
        (prediction,) = predict(DepthRequest.from_image(sample.image, sample.camera))
        if "twin" not in sample.related:
            return Measurement([{"unscored": True}], partial(_render_gallery, sample, prediction))
        record: CounterpartRecord = sample.related["twin"].record
        twin_image = resize(sample.related["twin"].frames[0].image, sample.size)
        true_depth, depicted_depth = depths = _require_both_depths(sample)
        anchors = np.where(find_unchanged_region(*depths), true_depth, np.float32(math.nan))
        aligned = align_to_anchors(prediction, anchors, depths)
        score = compute_illusion_score(
            np.reciprocal(aligned), *depths, shape_only=record.judged_by == "shape"
        )
        difference = np.abs(sample.image - twin_image.astype(int))[find_changed_region(*depths)]
        is_illusion = record.role == "illusion"
        row = {
            **{name: getattr(record, name) for name in BY_CASE},
            "says": MEANING_CLAUSES[record.meaning],
            "unscored": False,
            "alignment": get_anchor_alignment(prediction),
            "deceives": is_illusion,
            "is_control": not is_illusion,
            "errs": is_illusion and record.meaning == "error",
            "guesses": is_illusion and record.meaning == "prior",
            "is_mirror": is_illusion and record.illusion == "mirror",
            "is_glass": is_illusion and record.illusion == "glass",
            "fooled": min(1.0, max(0.0, score)),
            "unclipped": score,
            CORRELATION_COLUMN: compute_truth_correlation(prediction, anchors),
            "twin_difference": float(difference.mean()) / 255,
        }

        def render() -> ImageGrid:
            (twin_prediction,) = predict(DepthRequest.from_image(twin_image, sample.camera))
            near, far = np.nanpercentile(depths, [1, 99]).tolist()
            colorize = partial(colorize_depth, near=near, far=far)
            twin_aligned = align_to_anchors(twin_prediction, anchors, depths)
            return [
                [
                    CaptionedImage("Illusion", sample.image),
                    CaptionedImage("Prediction", colorize(aligned)),
                    CaptionedImage("True depth", colorize(true_depth)),
                ],
                [
                    CaptionedImage("Control twin", twin_image),
                    CaptionedImage("Prediction", colorize(twin_aligned)),
                    CaptionedImage("Depicted depth", colorize(depicted_depth)),
                ],
            ]

        return Measurement([row], render)


def _render_gallery(sample: Sample, prediction: Prediction) -> ImageGrid:
    depth, camera = prediction.to_relative_depth(), sample.camera_or_default
    novel_view = render_orbit_view(sample.image, depth, camera, degrees=ORBIT_DEGREES)
    images = sample.image, colorize_prediction(prediction), novel_view
    return [[*map(CaptionedImage, ["Image", "Prediction", "3D view"], images)]]


def _require_both_depths(sample: Sample) -> tuple[Map, Map]:
    """Return the true and the depicted depth, or skip a sample if they cannot be told apart."""
    true_depth, depicted_depth = sample.depth, sample.depicted_depth
    if true_depth is None or depicted_depth is None:
        raise NotApplicable("has a twin, but no depth or no depicted_depth")
    if sample.ignore is not None:
        true_depth = np.where(sample.ignore, np.float32(math.nan), true_depth)
    for find_region, verb in [(find_changed_region, "differ"), (find_unchanged_region, "agree")]:
        if np.count_nonzero(find_region(true_depth, depicted_depth)) < MIN_REGION_PIXELS:
            raise NotApplicable(f"has too few pixels where the true and the depicted depth {verb}")
    return true_depth, depicted_depth
