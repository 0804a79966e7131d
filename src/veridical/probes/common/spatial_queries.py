"""Asks a depth model or a VLM about locations in an image, in the form that the model takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from veridical.core.arrays import Box, Floats, Image, Map, Mask, Values
from veridical.core.camera import Camera
from veridical.core.errors import InputError, ModelFailure, NotApplicable
from veridical.core.model_types import (
    DepthRequest,
    PredictDepth,
    Prediction,
    PredictText,
    TextOutput,
    VlmRequest,
)
from veridical.geometry.regions import find_central_pixel
from veridical.metrics.parsing.responses import parse_choice, parse_distance
from veridical.probes.accuracy.alignment import align_to_anchors
from veridical.stimuli.ordinal import Point
from veridical.stimuli.visual_prompts import draw_arrow, draw_boxes, draw_points

DISTANCE_PROMPT = (
    "Estimate the distance between Region[0] and Region[1] in meters. Give a very brief answer."
)
"""The first sentence is the paper's. Without the second, small models exceed the token limit."""
BOXES_LEGEND = "Region[0] is in the red box labeled 0, and Region[1] is in the blue box labeled 1. "
CLOSER_PROMPT = "Which point is closer to the camera, A or B? Answer with the letter alone."
POINTS_LEGEND = "Point A is in the red ring, and point B is in the blue ring. "
REGIONS_LEGEND = "Point A is Region[0], and point B is Region[1]. "
ARROW_PROMPT = (
    "Given this image, how far is the point pointed by the red arrow from the camera? Output the "
    "thinking process in <think> </think> and final answer (the meter number only, without the "
    "unit) in <answer> </answer> tags."
)
"""DepthLM's training prompt, verbatim."""
POINT_RADIUS_PIXELS = 5
MIN_PARSE_RATE = 0.8
"""Required for a verdict. A model that responds only to easy questions would otherwise pass."""

PointChoice = Literal["a", "b", "tie"] | None


@dataclass(frozen=True, eq=False)
class DistanceQuery:
    """A query for the distance between two regions.

    Attributes:
        masks: The pixels of each region, (H, W), at which a depth prediction is read.
        ground_truth: Depth in metres, (H, W), to which a relative prediction is aligned.
        name: The unit's name, only if `image` is unmodified.
    """

    image: Image
    camera: Camera | None
    boxes: tuple[Box, Box]
    masks: tuple[Mask, Mask]
    ground_truth: Map | None = None
    name: str | None = None


@dataclass(frozen=True, eq=False)
class DistanceEstimate:
    """A model's estimate of a distance.

    Attributes:
        metres: NaN if there is no estimate, in which case `failure_reason` says why.
        response: A VLM's text.
        hidden_state: A VLM's pooled hidden state, if exposed, (width,).
    """

    metres: float
    failure_reason: str | None = None
    response: str | None = None
    hidden_state: Values | None = None


def estimate_distances(
    predict: PredictDepth | PredictText, queries: Sequence[DistanceQuery], prompt: str
) -> list[DistanceEstimate]:
    """Return the model's estimate for each query. `prompt` applies to a VLM."""
    if isinstance(predict, PredictDepth):
        # The modified images include a blank one, for which a constant is a valid prediction.
        requests = (
            DepthRequest.from_image(q.image, q.camera, name=q.name, allow_constant=not q.name)
            for q in queries
        )
        return [*map(_measure_in_depth_map, predict(*requests), queries)]
    marks = predict.model_info.marks
    if marks == "arrow":
        targets = [
            (q.image, q.camera, find_central_pixel(mask)) for q in queries for mask in q.masks
        ]
        points = _locate_points(predict, targets)
        return [*map(_measure_between, points[::2], points[1::2])]
    outputs = predict(
        *(
            VlmRequest.from_image(draw_boxes(q.image, q.boxes), prompt=BOXES_LEGEND + prompt)
            if marks == "drawn"
            else VlmRequest.from_image(q.image, prompt=prompt, regions=q.boxes)
            for q in queries
        )
    )
    return [*map(_parse_estimate, outputs)]


def query_closer_points(
    predict: PredictText, queries: Sequence[tuple[Image, Camera | None, Sequence[Point]]]
) -> list[tuple[PointChoice, str]]:
    """Return a VLM's choice of the closer of two points, and its response, for each query."""
    marks = predict.model_info.marks
    if marks == "arrow":
        located = _locate_points(
            predict, [(image, camera, point) for image, camera, pair in queries for point in pair]
        )
        return [
            (_choose_closer(a[0][2], b[0][2]), str(_measure_between(a, b).response))
            for a, b in zip(located[::2], located[1::2], strict=True)
        ]
    outputs = predict(
        *(
            VlmRequest.from_image(draw_points(image, pair), prompt=POINTS_LEGEND + CLOSER_PROMPT)
            if marks == "drawn"
            else VlmRequest.from_image(
                image, prompt=REGIONS_LEGEND + CLOSER_PROMPT, regions=tuple(map(_make_box, pair))
            )
            for image, _, pair in queries
        )
    )
    return [(parse_choice(out.text, truncated=out.truncated), out.text) for out in outputs]


def _parse_estimate(output: TextOutput) -> DistanceEstimate:
    metres, reason = parse_distance(output.text, truncated=output.truncated)
    return DistanceEstimate(metres, reason, output.text, output.hidden_state)


def _make_box(point: Point) -> Box:
    x, y, radius = round(point[0]), round(point[1]), POINT_RADIUS_PIXELS
    return max(0, x - radius), max(0, y - radius), x + radius + 1, y + radius + 1


def _choose_closer(depth_a: float, depth_b: float) -> PointChoice:
    if math.isnan(depth_a + depth_b):
        return None
    return "tie" if depth_a == depth_b else "a" if depth_a < depth_b else "b"


def _locate_points(
    predict: PredictText, targets: Sequence[tuple[Image, Camera | None, Point]]
) -> list[tuple[Floats, DistanceEstimate]]:
    """Query each point's range along its ray. Return its position, (3,), and that estimate."""
    requests, rays = [], []
    for image, camera, point in targets:
        if camera is None:
            raise InputError("model.marks=arrow needs the camera: set data.fov_degrees")
        requests.append(
            VlmRequest.from_image(draw_arrow(image, camera, point), prompt=ARROW_PROMPT)
        )
        rays.append(np.array(camera.backproject_pixel(*point)))
    estimates = map(_parse_estimate, predict(*requests))
    return [
        (estimate.metres * ray / np.linalg.norm(ray), estimate)
        for ray, estimate in zip(rays, estimates, strict=True)
    ]


def _measure_between(
    first: tuple[Floats, DistanceEstimate], second: tuple[Floats, DistanceEstimate]
) -> DistanceEstimate:
    (point_a, a), (point_b, b) = first, second
    has_states = a.hidden_state is not None and b.hidden_state is not None
    return DistanceEstimate(
        math.dist(point_a, point_b),
        a.failure_reason or b.failure_reason,
        f"{a.response}\n{b.response}",
        np.r_[a.hidden_state, b.hidden_state] if has_states else None,
    )


def _measure_in_depth_map(prediction: Prediction, query: DistanceQuery) -> DistanceEstimate:
    """Apply the paper's geometry baseline: unproject each region's centre at its median depth."""
    if query.camera is None:
        raise NotApplicable("has no camera, which a depth model needs to give a distance")
    depth = prediction.values
    if prediction.output != "metres":
        if query.ground_truth is None:
            return DistanceEstimate(math.nan, "no truth to align to")
        try:
            depth = align_to_anchors(prediction, query.ground_truth, [query.ground_truth])
        except ModelFailure:
            if query.name:
                raise
            return DistanceEstimate(math.nan, "no alignment")
    centers = (
        np.array(query.camera.backproject_pixel(*np.median(np.argwhere(mask), axis=0)[::-1]))
        * np.median(depth[mask])
        for mask in query.masks
    )
    return DistanceEstimate(math.dist(*centers))
