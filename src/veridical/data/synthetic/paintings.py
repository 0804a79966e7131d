"""Real geometry and an exact painting of it.

From the aligned viewpoint, the two counterparts share one image. Off axis, each painted point
has the radiance that it has from the aligned viewpoint.
"""

from collections.abc import Callable
from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator

from veridical.core.arrays import Map, Mask, Size
from veridical.data.synthetic import furniture, wall_fixtures
from veridical.data.synthetic.counterparts import CounterpartPair, make_counterpart_frames
from veridical.data.synthetic.materials import choose_item
from veridical.data.synthetic.meshes import make_span, make_transform
from veridical.data.synthetic.openings import build_adjacent_room, make_frame, make_infill
from veridical.data.synthetic.rendered_view import RenderedView, SyntheticFrame
from veridical.data.synthetic.rooms import RoomSpec, build_room, compute_sightline
from veridical.data.synthetic.scene import SceneObject, Viewpoint

SHADOW_MARGIN = 0.07
"""The painting's margin around the object, for its shadow, as a fraction of the image width."""


def generate_alcove(rng: Generator, size: Size) -> list[SyntheticFrame]:
    """An alcove or a corridor, and a painting of it on the wall."""
    spec, half = RoomSpec.sample(rng, (5, 6), (4.6, 5.5)), rng.uniform(0.55, 0.9)
    opening = make_span(half), (0.0, rng.uniform(2, 2.2))
    side = choose_item(rng, [-1, 1])
    aligned, off_axis = Viewpoint.make_pair(
        (0, 1.1, 0),
        distance=rng.uniform(3.3, 3.9),
        azimuths=(side * rng.uniform(6, 12), -side * rng.uniform(22, 28)),
        height=rng.uniform(1.35, 1.65),
        fov_degrees=rng.uniform(62, 72),
    )
    clearance = [*compute_sightline(aligned, half), *compute_sightline(off_axis, half)]
    room = build_room(rng, spec, clearance=clearance, front=opening)
    room = room.merge(make_frame(opening, wall_fixtures.WHITE))
    length = rng.uniform(*choose_item(rng, [(1.2, 2), (4, 7)]))
    inner_spec = replace(
        RoomSpec.sample(rng), width=2 * half + 0.5, length=length, floor=spec.floor
    )
    passage = make_span(0.3), (0, length - 1.1)
    control = room.merge(build_adjacent_room(rng, inner_spec, opening, passage))
    illusion = room.merge(make_infill(opening, "picture", spec.walls))

    aligned_view = RenderedView.from_scene(control, aligned, size)
    painting = aligned_view.with_geometry(illusion)
    wall = RenderedView.from_scene(illusion, off_axis, size)
    painting_mask = wall.gbuffer.instances == len(illusion.objects)
    painted = wall.blend_radiance(
        wall.find_correspondences(painting).warp_backward(aligned_view.radiance), painting_mask
    )
    return make_counterpart_frames(
        "alcove",
        CounterpartPair(aligned_view, painting),
        CounterpartPair(RenderedView.from_scene(control, off_axis, size), painted),
    )


def generate_anamorphic(rng: Generator, size: Size) -> list[SyntheticFrame]:
    """An object, and its anamorphic painting on the floor."""
    spec = RoomSpec.sample(rng, (5, 6), (5.8, 6.6))
    target, side = (0, 0.15, spec.length - 3), choose_item(rng, [-1, 1])
    aligned, off_axis = Viewpoint.make_pair(
        target,
        distance=rng.uniform(2.2, 2.5),
        azimuths=(rng.uniform(-5, 5), side * rng.uniform(32, 42)),
        height=rng.uniform(1.55, 1.75),
        fov_degrees=rng.uniform(62, 72),
    )
    clearance = [
        (make_span(0.95), (target[2] - 2.3, target[2])),
        (make_span(1.5), (target[2] - 0.2, target[2] + 0.7)),
        *compute_sightline(aligned, 0.7),
        *compute_sightline(off_axis, 0.6),
    ]
    # On an empty floor, lower always means closer. The cabinet adds higher but closer points.
    cabinet = furniture.make_cabinet(rng, 0.45, 1.1).transform(
        make_transform(-1.15 * side, 0, target[2])
    )
    illusion = build_room(rng, spec, clearance=clearance).merge(cabinet)
    factories: list[Callable[[], SceneObject]] = [
        lambda: furniture.make_carton(rng, 0.58),
        lambda: furniture.make_cabinet(rng, 0.7, 0.55).transform(make_transform(z=-0.25)),
        lambda: furniture.make_table(rng, 0.8, 0.5, 0.45).transform(make_transform(z=-0.25)),
    ]
    obj = choose_item(rng, factories)()
    control = illusion.merge(obj.transform(make_transform(z=target[2], yaw=rng.uniform(-40, 40))))

    aligned_view = RenderedView.from_scene(control, aligned, size)
    painting, floor = (
        aligned_view.with_geometry(illusion),
        RenderedView.from_scene(illusion, off_axis, size),
    )
    matches = floor.find_correspondences(painting)
    alpha = matches.warp_backward(
        _feather_mask(aligned_view.gbuffer.instances == len(control.objects))
    )
    alpha *= matches.is_visible & floor.gbuffer.get_label_mask("floor", "rug")
    painted = floor.blend_radiance(matches.warp_backward(aligned_view.radiance), alpha)
    return make_counterpart_frames(
        "anamorphic",
        CounterpartPair(aligned_view, painting),
        CounterpartPair(RenderedView.from_scene(control, off_axis, size), painted),
    )


def _feather_mask(mask: Mask) -> Map:
    """Return an alpha map that is 1 on and near `mask` and fades to 0 further out."""
    distance = cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 3)
    return np.asarray((2 - distance / (SHADOW_MARGIN * mask.shape[1])).clip(0, 1), np.float32)
