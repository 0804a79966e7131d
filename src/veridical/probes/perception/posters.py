"""The posters probe (section 5 of "Human vs Machine 3D Vision")."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from statistics import fmean

import numpy as np

from veridical.core.arrays import Image, Map, Mask
from veridical.core.errors import NotApplicable
from veridical.core.model_types import (
    DepthRequest,
    PredictDepth,
)
from veridical.data.sample import Sample
from veridical.probes.accuracy.alignment import fit_scale_and_shift, get_affine_space
from veridical.probes.analysis import Analysis, MetricSpec
from veridical.probes.base import ImageGrid, Measurement, Row
from veridical.probes.common import human_baselines
from veridical.probes.common.colormaps import colorize_depth
from veridical.probes.common.ground_truth import is_reflective
from veridical.probes.perception.base import PerceptionSelection, make_clean_request
from veridical.probes.perception.poster_base import PosterProbe
from veridical.probes.section import ReportSection
from veridical.probes.selection import Selection
from veridical.results.findings import Finding, Verdict
from veridical.results.visualizations import CaptionedImage, IntervalChart
from veridical.stats.mean_statistics import mean, proportion
from veridical.stimuli.posters import paste_poster, scramble_phase

CUES = {
    "frame": ("framed", "bare"),
    "perspective": ("matched", "upright"),
    "content": ("photo", "scrambled"),
}
Condition = tuple[str, ...]
HEADLINE = {cue: levels[0] for cue, levels in CUES.items()}
NEGLIGIBLE_DEVIATION = 0.01

_EXTRA_DEVIATION = MetricSpec(
    "extra_deviation",
    "Extra deviation",
    mean("extra_deviation"),
    "A poster moves the depth inside it off the wall by {value} of the wall's distance.",
    "points",
    row_filter=HEADLINE,
    comparable_by="alignment",
    better="lower",
    tested=True,
    rank_test=True,
)
_WORSE_FRACTION = MetricSpec(
    "worse_share",
    "Walls made worse",
    proportion("worse"),
    "It makes {value} of the walls worse. Chance would make half.",
    "share",
    row_filter=HEADLINE,
)
METRICS = (
    _EXTRA_DEVIATION,
    _WORSE_FRACTION,
    MetricSpec(
        "bare_deviation",
        "Deviation without it",
        mean("before"),
        "Without a poster, the depth is off the wall by {value}.",
        "share",
        row_filter=HEADLINE,
        comparable_by="alignment",
    ),
    MetricSpec(
        "cue_effect",
        "Effect",
        mean("effect"),
        "Other things being equal, the first of these adds {value}.",
        "points",
        group_by=("cue",),
        tested=True,
        rank_test=True,
        compared="never",
    ),
    *(
        replace(
            metric,
            group_by=tuple(CUES),
            row_filter=None,
            better=None,
            tested=False,
            rank_test=False,
            compared="never",
        )
        for metric in (_EXTRA_DEVIATION, _WORSE_FRACTION)
    ),
)


def _judge(findings: Mapping[str, Finding]) -> Verdict:
    extra = findings["extra_deviation"]
    if extra.interval[1] < NEGLIGIBLE_DEVIATION:
        return Verdict(outcome="passes", text="Keeps a picture on its wall, to within 1%")
    if extra.direction > 0:
        factor = 1 + extra.divide_by(findings["bare_deviation"])
        return Verdict(outcome="fails", text="Takes a picture off its wall", factor=factor)
    return Verdict(outcome="unclear", text="May take a picture off its wall")


class Posters(PosterProbe):
    """Does the model predict depth inside a flat picture on a wall?"""

    name = "posters"
    analysis = Analysis(METRICS, _judge)
    section = ReportSection(
        "Posters",
        charts=(
            IntervalChart(
                title="By condition",
                findings=["extra_deviation"],
                grouped_by="frame",
                axis="Extra deviation from the wall",
                reference=0,
            ),
            IntervalChart(
                title="By cue", findings=["cue_effect"], axis="Effect of the cue", reference=0
            ),
        ),
        notes=(
            "The headline is a framed photo in the wall's perspective. A scrambled poster has the "
            "photo's colours and spectrum, but none of its objects. Each prediction is aligned "
            "outside the poster, and each test uses one mean per wall, or per scene.",
        ),
        worst_by="extra_deviation",
        color_key="Bright is near. The colours span the wall's distance, plus or minus 25%.",
        human_baselines=(human_baselines.PICTURES,),
    )

    @property
    def selection(self) -> Selection:
        return PerceptionSelection(
            required={"depth"}, optional={"labels"}, stimulus_files=self.poster_files
        )

    def measure(self, sample: Sample, predict: PredictDepth) -> Measurement:
        sample = sample.undistort()
        ground_truth = self._reader.get_scored_depth(sample)
        if not (wall := self.find_poster_wall(sample, ground_truth)):
            raise NotApplicable("has no flat wall with room for a poster")
        poster = self.choose_poster_image(sample)
        contents = {"photo": poster, "scrambled": scramble_phase(poster, sample.make_rng("phase"))}
        images: dict[Condition, Image] = {}
        masks: dict[Condition, Mask] = {}
        for condition in product(*CUES.values()):
            frame, perspective, content = condition
            has_frame = frame == "framed"
            outline = wall.compute_poster_corners(
                has_frame=has_frame,
                perspective=perspective == "matched",
                radius_fraction=self.reach,
            )
            image, mask = paste_poster(
                sample.image, contents[content], outline, has_frame=has_frame
            )
            if wall.contains_poster(mask):
                images[condition], masks[condition] = image, mask

        requests = (DepthRequest.from_image(image, sample.camera) for image in images.values())
        predictions = predict(make_clean_request(sample), *requests)
        excluded = np.any(
            [is_reflective(self._reader.classify_surfaces(sample)), *masks.values()], 0
        )
        bare, *aligned = (
            fit_scale_and_shift(p, ground_truth, exclude=excluded) for p in predictions
        )
        depths = dict(zip(images, aligned, strict=True))
        plane = wall.plane.render_depth(wall.camera, sample.size)

        def compute_deviation(depth: Map, mask: Mask) -> float:
            return float(np.abs(depth[mask] / plane[mask] - 1).mean(dtype=float))

        rows, extra = list[Row](), {}
        for condition, mask in masks.items():
            before, after = (
                compute_deviation(bare, mask),
                compute_deviation(depths[condition], mask),
            )
            extra[condition] = after - before
            scores = {"before": before, "extra_deviation": after - before, "worse": after > before}
            alignment = {"alignment": get_affine_space(predictions[0])}
            rows.append(dict(zip(CUES, condition, strict=True)) | alignment | scores)

        def render() -> ImageGrid:
            keys = [key for key in images if key[:2] == ("framed", "matched")]
            mask = masks[keys[0]]
            distance = float(np.median(plane[mask]))
            inputs = [sample.image, *(images[key] for key in keys)]
            return [
                [*map(CaptionedImage, ["Image", "With a poster", "Scrambled"], inputs)],
                [
                    CaptionedImage(
                        f"Off the wall by {compute_deviation(depth, mask):.1%}",
                        colorize_depth(depth, distance / 1.25, distance * 1.25),
                    )
                    for depth in (bare, *(depths[key] for key in keys))
                ],
            ]

        return Measurement([*rows, *_compute_cue_effects(extra)], render)


def _compute_cue_effects(extra: Mapping[Condition, float]) -> Iterator[Row]:
    """Yield each cue's main effect: the mean over the conditions that differ in it alone."""
    for index, (present, absent) in enumerate(CUES.values()):
        differences = [
            value - extra[control]
            for condition, value in extra.items()
            if condition[index] == present
            and (control := (*condition[:index], absent, *condition[index + 1 :])) in extra
        ]
        if differences:
            yield {"cue": f"{present} against {absent}", "effect": fmean(differences)}
