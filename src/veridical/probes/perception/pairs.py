"""The pairs probe (the models' side of section 6 of "Human vs Machine 3D Vision")."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Literal, NamedTuple, Self, get_args

import numpy as np
import pandas as pd
from pydantic import Field

from veridical.core.arrays import Image
from veridical.core.errors import NotApplicable
from veridical.core.hashing import hash_json
from veridical.core.model_types import (
    DepthRequest,
    ModelInfo,
    PredictDepth,
    Prediction,
    PredictText,
)
from veridical.core.options import COMMA_SEPARATED
from veridical.data.pairs import Pair
from veridical.data.sample import Dataset, Sample, Unit
from veridical.data.synthetic import ordinal_pairs
from veridical.probes.analysis import Analysis, MetricSpec
from veridical.probes.base import ImageGrid, Measurement, Row
from veridical.probes.common import human_baselines
from veridical.probes.common.colormaps import colorize_prediction
from veridical.probes.common.spatial_queries import MIN_PARSE_RATE, query_closer_points
from veridical.probes.perception.base import (
    PerceptionSelection,
)
from veridical.probes.perception.pair_generation import Category, generate_pairs
from veridical.probes.perception.poster_base import PosterProbe
from veridical.probes.section import ReportSection
from veridical.probes.selection import Selection
from veridical.results.columns import RENDERED_COLUMN
from veridical.results.findings import ALL_MODELS, Finding, Verdict
from veridical.results.visualizations import CaptionedImage, Example, IntervalChart
from veridical.stats.mean_statistics import kappa, proportion, proportion_difference
from veridical.stimuli.ordinal import TRANSFORMS, Transform, apply_transform, transform_point
from veridical.stimuli.posters import paste_poster
from veridical.stimuli.visual_prompts import draw_points

WINDOW_RADIUS_PIXELS = 2
MIN_VOTER_COUNT, MAX_EXAMPLE_COUNT = 3, 6
ORIGINAL = {"transform": "original"}

_ACCURACY = MetricSpec(
    "pair_accuracy",
    "Pair accuracy",
    proportion("correct"),
    "The model picks the closer point in {value} of the pairs.",
    "share",
    row_filter=ORIGINAL,
    better="higher",
)
_BASELINE = MetricSpec(
    "baseline_accuracy",
    "Lower is closer",
    proportion("baseline"),
    "Always picking the point that is lower in the image gets {value}.",
    "share",
    row_filter=ORIGINAL,
    compared="never",
)
_MAJORITY = replace(
    _ACCURACY,
    title="Majority's accuracy",
    sentence="Most of the models pick the closer point in {value} of the pairs.",
    better=None,
    about="all",
)
_KAPPA = MetricSpec(
    "error_consistency",
    "Error consistency",
    kappa("correct", "other_correct"),
    "Cohen's kappa of their errors is {value}: 0 by chance, and 1 if they fail on the same pairs.",
    row_filter=ORIGINAL,
    about="two",
)
METRICS = (
    _ACCURACY,
    MetricSpec(
        "parse_rate",
        "Parse rate",
        proportion("parsed"),
        "Of the replies, {value} choose a point. The accuracy covers only those.",
        "share",
        row_filter={**ORIGINAL, "speaks": True},
        better="higher",
        optional=True,
    ),
    _BASELINE,
    MetricSpec(
        "baseline_lead",
        "Lead over the baseline",
        proportion_difference("correct", "baseline"),
        "The model differs from that baseline by {value}.",
        "points",
        row_filter=ORIGINAL,
        tested=True,
        compared="never",
    ),
    *(replace(metric, group_by=("category",), better=None) for metric in (_ACCURACY, _BASELINE)),
    replace(_ACCURACY, group_by=("illusion",), better=None, compared="never"),
    replace(
        _ACCURACY, group_by=("transform",), row_filter="ablated", better=None, compared="never"
    ),
    MetricSpec(
        "accuracy_change",
        "Change from the original",
        proportion_difference("correct", "originally"),
        "On the {transform} image, accuracy changes by {value}.",
        "points",
        group_by=("transform",),
        row_filter="ablated",
        compared="never",
    ),
    *(replace(metric, group_by=by) for metric in (_MAJORITY, _KAPPA) for by in [(), ("category",)]),
)


@dataclass(frozen=True, eq=False)
class _Question:
    """A pair of points, the image that it refers to, and the ablation to apply to both."""

    pair: Pair
    image: Image
    transform: Transform = "original"

    @property
    def points(self) -> list[tuple[float, float]]:
        size = self.image.shape[0], self.image.shape[1]
        return [
            transform_point(point, self.transform, size) for point in (self.pair.a, self.pair.b)
        ]

    def make_request(self, sample: Sample) -> DepthRequest:
        image, camera = apply_transform(self.image, self.transform), sample.camera
        if camera:
            cx, cy = transform_point((camera.cx, camera.cy), self.transform, sample.size)
            camera = replace(camera, cx=cx, cy=cy)
        name = sample.name if image is sample.image else None
        return DepthRequest.from_image(image, camera, name=name)


class _Answer(NamedTuple):
    """The chosen point, and the VLM's response or the depth prediction that it came from."""

    choice: str | None
    response: str | None = None
    prediction: Prediction | None = None


@dataclass(frozen=True, kw_only=True)
class _PairSelection(PerceptionSelection):
    """Selects the units that have pairs, and with `generate` those from which pairs can be made."""

    generate: bool

    def list_missing(self, dataset: Dataset) -> list[str]:
        is_dense = dataset.provides("depth") and not dataset.sparse
        return [] if is_dense or dataset.provides("pairs") else ["depth maps or a file of pairs"]

    def select_units(self, dataset: Dataset) -> list[Unit]:
        eligible = {unit.name for unit in super().select_units(dataset)}

        def can_generate(unit: Unit) -> bool:
            if twin := unit.layers.get("twin"):
                return not unit.reserved_for and twin.settings["role"] == "illusion"
            return unit.has("depth") and unit.name in eligible

        return [u for u in dataset.units if u.has("pairs") or (self.generate and can_generate(u))]

    def is_default(self, model_info: ModelInfo, dataset: Dataset) -> bool:
        has_only_pairs = dataset.provides("pairs") and not dataset.provides("depth")
        return model_info.kind == "vlm" or (has_only_pairs and model_info.kind == "depth")


def _add_majority_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Add the majority vote on each pair that every model answered."""
    if (voter_count := rows["model"].nunique()) < MIN_VOTER_COUNT:
        return rows
    keys = [*rows.columns.intersection(["unit", "cluster", RENDERED_COLUMN]), "pair", "category"]
    votes = rows[rows["transform"] == "original"].astype({"correct": float})
    tally = votes.groupby(keys, sort=False)["correct"].agg(["mean", "count"]).reset_index()
    tally = tally[tally["count"] >= voter_count]
    majority = tally[keys].assign(model=ALL_MODELS, correct=tally["mean"] > 0.5, **ORIGINAL)
    return pd.concat([rows, majority], ignore_index=True)


def _select_examples(rows: pd.DataFrame) -> Iterator[Example]:
    wrong = rows[(rows["transform"] == "original") & rows["correct"].eq(False)]
    # One mistake of each category comes before a second of any.
    wrong = wrong.iloc[wrong.groupby("category").cumcount().argsort(kind="stable")]
    for _, row in wrong.drop_duplicates("unit").head(MAX_EXAMPLE_COUNT).iterrows():
        yield Example(row["unit"], "mistakes", row["category"])


def _judge(findings: Mapping[str, Finding]) -> Verdict:
    if "parse_rate" in findings and (findings["parse_rate"].value or 0) < MIN_PARSE_RATE:
        return Verdict(outcome="unclear", text="No verdict: too many replies pick no point")
    direction = findings["baseline_lead"].direction
    if direction > 0:
        return Verdict(outcome="passes", text="Does better than height in the image")
    if direction < 0:
        factor = findings["baseline_accuracy"].divide_by(findings["pair_accuracy"])
        return Verdict(outcome="fails", text="Does worse than height in the image", factor=factor)
    return Verdict(outcome="unclear", text="No clear gain on height in the image")


class Pairs(PosterProbe):
    """Which of two points is closer to the camera?"""

    name = "pairs"
    analysis = Analysis(METRICS, _judge, _add_majority_rows)
    section = ReportSection(
        "Which point is closer?",
        charts=(
            IntervalChart(
                title="By category",
                findings=["pair_accuracy"],
                grouped_by="category",
                axis="Pairs answered correctly",
                reference=0.5,
            ),
            IntervalChart(
                title="By ablation",
                findings=["accuracy_change"],
                axis="Change in accuracy",
                reference=0,
            ),
        ),
        notes=(
            "The correct answer refers to the surface (the mirror, the glass or the paint), not to "
            "what it shows. A depth model's answer compares the medians of 5x5 pixels, and a tie "
            "is wrong. A language model is shown the two points in random order.",
        ),
        select_examples=_select_examples,
        color_key="In a prediction, bright is near.",
        human_baselines=(human_baselines.LAYOUT, human_baselines.GLANCE, human_baselines.INVERSION),
    )

    generate: bool | None = None
    """Generate pairs for images without any. By default, if the data has twins or no pairs."""
    categories: Annotated[tuple[Category, ...], COMMA_SEPARATED] = get_args(Category)
    """The categories to generate."""
    per_category: int = Field(2, ge=1, le=100)
    """The maximum number of pairs of each category for one image."""
    ablations: Annotated[
        tuple[Literal["rotated", "grey", "blurred", "none"], ...], COMMA_SEPARATED
    ] = ("rotated", "grey", "blurred")
    """The cues to remove, one at a time, or none."""

    @property
    def selection(self) -> Selection:
        return _PairSelection(
            optional={"pairs", "twin", "depth", "labels"} if self.generate else {"pairs", "twin"},
            model_kinds=("depth", "vlm"),
            stimulus_files=self.poster_files,
            generate=bool(self.generate),
        )

    def configure(self, dataset: Dataset) -> Self:
        default = dataset.provides("twin") or not dataset.provides("pairs")
        generate = default if self.generate is None else self.generate
        return super().configure(dataset).model_copy(update={"generate": generate})

    def measure(self, sample: Sample, predict: PredictDepth | PredictText) -> Measurement:
        if not (originals := self._build_questions(sample)):
            raise NotApplicable("has no two points with a clear depth order")
        transforms = [name for name in TRANSFORMS if name in ("original", *self.ablations)]
        questions = [replace(q, transform=transform) for transform in transforms for q in originals]
        answers = _answer_questions(sample, questions, predict)
        correct = [
            None if answer.choice is None else answer.choice == question.pair.closer
            for question, answer in zip(questions, answers, strict=True)
        ]
        kind = sample.related["twin"].record.illusion if "twin" in sample.related else None
        illusion = kind if kind not in get_args(Category) else None

        rows: list[Row] = []
        for index, (question, answer) in enumerate(zip(questions, answers, strict=True)):
            pair, (a, b) = question.pair, question.points
            is_illusion = pair.category == illusion
            rows.append(
                {
                    "pair": pair.id or hash_json([sample.name, pair.a, pair.b])[:12],
                    "category": "illusion" if is_illusion else pair.category,
                    "illusion": illusion if is_illusion else None,
                    "transform": question.transform,
                    "ablated": question.transform != "original",
                    "closer": pair.closer,
                    "closer_side": pair.closer_side,
                    "answer": answer.choice,
                    "reply": answer.response,
                    "speaks": answer.response is not None,
                    "parsed": answer.choice is not None,
                    "correct": correct[index],
                    "originally": correct[index % len(originals)],
                    "baseline": ("a" if a[1] > b[1] else "b") == pair.closer,
                }
            )
        return Measurement(rows, partial(_render_mistakes, originals, answers[: len(originals)]))

    def _build_questions(self, sample: Sample) -> list[_Question]:
        if sample.pairs or not self.generate:
            return [_Question(pair, sample.image) for pair in sample.pairs]
        depth = self._reader.get_scored_depth(sample)
        if "twin" in sample.related and sample.depicted_depth is not None:
            if "illusion" not in self.categories:
                return []
            fields = {"image": sample.name, "category": sample.related["twin"].record.illusion}
            rng = sample.make_rng("illusion pairs")
            pairs = ordinal_pairs.sample_illusion_pairs(rng, depth, sample.depicted_depth, **fields)
            return [_Question(pair, sample.image) for pair in pairs]
        with_poster, poster_mask = sample.image, None
        if "poster" in self.categories and (wall := self.find_poster_wall(sample, depth)):
            outline = wall.compute_poster_corners(
                has_frame=True, perspective=True, radius_fraction=self.reach
            )
            poster = self.choose_poster_image(sample)
            with_poster, poster_mask = paste_poster(sample.image, poster, outline, has_frame=True)
        surfaces = self._reader.classify_surfaces(sample)
        return [
            _Question(pair, with_poster if pair.category == "poster" else sample.image)
            for pair in generate_pairs(
                sample, depth, surfaces, poster_mask, self.categories, self.per_category
            )
        ]


def _answer_questions(
    sample: Sample, questions: Sequence[_Question], predict: PredictDepth | PredictText
) -> list[_Answer]:
    keys = [(id(q.image), q.transform) for q in questions]  # Many questions share one image.
    requests = {
        k: q.make_request(sample) for k, q in dict(zip(keys, questions, strict=True)).items()
    }
    if isinstance(predict, PredictDepth):
        predictions = dict(zip(requests, predict(*requests.values()), strict=True))
        return [_read_closer_point(predictions[k], q) for k, q in zip(keys, questions, strict=True)]

    # In some files the first point is always the closer one, and some models always answer "A".
    rng = sample.make_rng("order of points")
    steps = {q.pair: int(rng.choice([1, -1])) for q in questions if q.transform == "original"}
    queries = [
        (requests[key].frame.image, requests[key].frame.camera, q.points[:: steps[q.pair]])
        for key, q in zip(keys, questions, strict=True)
    ]
    swapped: dict[str | None, str] = {"a": "b", "b": "a"}
    return [
        _Answer(swapped.get(choice, choice) if steps[q.pair] < 0 else choice, response)
        for q, (choice, response) in zip(
            questions, query_closer_points(predict, queries), strict=True
        )
    ]


def _read_closer_point(prediction: Prediction, question: _Question) -> _Answer:
    medians, radius = [], WINDOW_RADIUS_PIXELS
    for point in question.points:
        x, y = (slice(max(0, round(v) - radius), round(v) + radius + 1) for v in point)
        medians.append(np.median(prediction.values[y, x]))
    closer = "a" if (medians[0] > medians[1]) == (prediction.output == "disparity") else "b"
    return _Answer("tie" if medians[0] == medians[1] else closer, prediction=prediction)


def _render_mistakes(questions: Sequence[_Question], answers: Sequence[_Answer]) -> ImageGrid:
    """Draw the first two wrong answers: a row each for a depth model, and one row for a VLM."""
    mistakes = [
        (q, a) for q, a in zip(questions, answers, strict=True) if a.choice != q.pair.closer
    ]
    grid = []
    for question, answer in mistakes[:2]:
        caption = f"{question.pair.category}: {question.pair.closer.upper()} is closer"
        if answer.prediction is None:
            caption += f", and it chose {answer.choice.upper() if answer.choice else 'neither'}"
        grid.append([CaptionedImage(caption, draw_points(question.image, question.points))])
        if answer.prediction is not None:
            depth = draw_points(colorize_prediction(answer.prediction), question.points)
            grid[-1].append(CaptionedImage("Prediction", depth))
    return grid if answers[0].prediction else [[row[0] for row in grid]]
