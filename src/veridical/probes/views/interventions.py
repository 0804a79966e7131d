"""Builds the trials of a track: every view unmodified, and some views with an intervention."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from veridical.core.arrays import Box, Mask
from veridical.data.sample import Sample
from veridical.data.selection import select_evenly
from veridical.data.tracks.schema import Track
from veridical.geometry.regions import compute_region_center, make_box_mask
from veridical.probes.common.spatial_queries import DistanceQuery

BLANK_GRAY = 128


@dataclass(frozen=True, eq=False)
class ViewTrial:
    """A query and its ground truth.

    Attributes:
        view_index: The index of its view in the track.
        intervention: "none", "blank", "other scene" or "moved box".
        true_metres: The true distance. It is 0 for a blank image.
    """

    view_index: int
    intervention: str
    query: DistanceQuery
    true_metres: float


def build_trials(
    track: Track, frames: Sequence[Sample], other_scene: Sample, view_count: int, depth_band: float
) -> Iterator[ViewTrial]:
    """Yield each view unmodified, in order, and then interventions on `view_count` views."""
    instance_ids, queries = track.instances or (None, None), []
    for index, (view, frame) in enumerate(zip(track.views, frames, strict=True)):
        first, second = (_make_mask(frame, instance_ids[i], view.boxes[i]) for i in (0, 1))
        query = DistanceQuery(
            frame.image, frame.camera, view.boxes, (first, second), frame.depth, frame.name
        )
        queries.append(query)
        yield ViewTrial(index, "none", query, view.metres)

    for index in select_evenly(len(queries), view_count):
        query = queries[index]
        blank = np.full_like(query.image, BLANK_GRAY)
        yield ViewTrial(
            index, "blank", replace(query, image=blank, ground_truth=None, name=None), 0.0
        )
        yield _swap_scene(index, query, other_scene.resize(frames[index].size), depth_band)

    third_objects = [(index, view.third) for index, view in enumerate(track.views) if view.third]
    for index, third in (third_objects[i] for i in select_evenly(len(third_objects), view_count)):
        query, mask = queries[index], _make_mask(frames[index], third.instance, third.box)
        moved = replace(query, boxes=(query.boxes[0], third.box), masks=(query.masks[0], mask))
        yield ViewTrial(index, "moved box", moved, third.metres)


def _swap_scene(index: int, query: DistanceQuery, scene: Sample, depth_band: float) -> ViewTrial:
    """Put the same boxes on another scene, whose depth inside them is the ground truth."""
    masks = make_box_mask(query.boxes[0], scene.size), make_box_mask(query.boxes[1], scene.size)
    metres = math.nan
    if scene.camera and scene.depth is not None:
        metres = math.dist(
            *(compute_region_center(m, scene.depth, scene.camera, depth_band) for m in masks)
        )
    camera = scene.camera or query.camera
    swapped = DistanceQuery(scene.image, camera, query.boxes, masks, scene.depth)
    return ViewTrial(index, "other scene", swapped, metres)


def _make_mask(frame: Sample, instance_id: int | None, box: Box) -> Mask:
    """Return the instance's pixels inside `box`, or the whole box if it has none there."""
    box_mask = make_box_mask(box, frame.size)
    instance_mask = box_mask & (frame.instances == instance_id) if instance_id else box_mask
    return instance_mask if instance_mask.any() else box_mask
