"""Illusions made by moving vertices along a camera's rays, which preserves their projection."""

from dataclasses import replace
from functools import partial

import cv2
import numpy as np
from numpy.random import Generator

from veridical.core.arrays import Floats, Mask, Size
from veridical.data.synthetic import faces, furniture, wall_fixtures
from veridical.data.synthetic.counterparts import CounterpartPair, make_counterpart_frames
from veridical.data.synthetic.materials import choose_item
from veridical.data.synthetic.meshes import (
    Transform,
    make_box,
    make_cylinder,
    make_span,
    make_transform,
)
from veridical.data.synthetic.openings import WALL_THICKNESS, build_adjacent_room, make_frame
from veridical.data.synthetic.rendered_view import RenderedView, SyntheticFrame
from veridical.data.synthetic.rooms import RoomSpec, build_room, compute_sightline
from veridical.data.synthetic.scene import PointLight, Scene, SceneObject, Viewpoint

SHADING_SIGMA = 0.03
AMES_SEGMENTS = 20
AMES_RAMP_METRES = 1.5
"""The distance behind the window over which the distortion ramps up."""


def generate_hollow_mask(rng: Generator, size: Size) -> list[SyntheticFrame]:
    """A convex mask and a hollow one, seen from the front and off axis."""
    spec = RoomSpec.sample(rng, (4, 5), (4.2, 5.2))
    height, z = rng.uniform(1.3, 1.5), spec.length - 2
    aligned, off_axis = Viewpoint.make_pair(
        (0, height - 0.1, z),
        distance=rng.uniform(1.1, 1.3),
        azimuths=(0, choose_item(rng, [-1, 1]) * rng.uniform(28, 38)),
        height=height,
        fov_degrees=rng.uniform(55, 65),
    )
    pole = [make_cylinder(0.02, (0, height - faces.BOARD_HALF_SIZE)), make_cylinder(0.2, (0, 0.03))]
    room = build_room(rng, spec, clearance=[(make_span(1.1), (z - 0.5, spec.length))])
    # A light near the camera shades concave and convex surfaces almost alike.
    flash = PointLight(aligned.eye + np.array([0, 0.15, 0]), np.full(3, 0.9))
    room = room.merge(
        Scene(
            (SceneObject.create("pole", (furniture.METAL, pole)).transform(make_transform(z=z)),),
            (flash,),
        )
    )
    convex = faces.make_mask(rng).transform(make_transform(0, height, z))

    def get_factors(points: Floats) -> Floats:
        return np.asarray((2 * z - points[:, 2] - aligned.eye[2]) / (points[:, 2] - aligned.eye[2]))

    hollow = convex.transform(_scale_along_rays(aligned.eye, get_factors))
    pairs = (
        CounterpartPair(
            *(RenderedView.from_scene(room.merge(obj), viewpoint, size) for obj in (convex, hollow))
        )
        for viewpoint in (aligned, off_axis)
    )
    return make_counterpart_frames("hollow-mask", *pairs)


def generate_ames_room(rng: Generator, size: Size) -> list[SyntheticFrame]:
    """A cuboid room and an Ames room, seen through a window."""
    spec, side = RoomSpec.sample(rng, (4.6, 5.5), (3.8, 4.6)), choose_item(rng, [-1, 1])
    opening = make_span(rng.uniform(0.95, 1.15)), (0.35, 2.2)
    aligned, off_axis = Viewpoint.make_pair(
        (0, 1.2, 0),
        distance=rng.uniform(2.6, 3),
        azimuths=(0, -side * rng.uniform(27, 34)),
        height=rng.uniform(1.4, 1.6),
        fov_degrees=rng.uniform(66, 76),
    )
    clearance = [*compute_sightline(aligned, 1), *compute_sightline(off_axis, 0.8)]
    room = build_room(rng, spec, clearance=clearance, front=opening).merge(
        make_frame(opening, wall_fixtures.WHITE)
    )
    inner_spec = RoomSpec.sample(rng, (3.2, 3.6), (2.6, 3.2))
    walkway = make_span(9), (0, inner_spec.length - 0.7)
    inner_room = build_adjacent_room(rng, inner_spec, opening, walkway, segments=AMES_SEGMENTS)
    # Two identical chairs, which the distortion gives inconsistent sizes or positions.
    chair = furniture.make_chair(rng)
    inner_room = inner_room.merge(
        *(chair.transform(make_transform(x, 0, 0.75 - inner_spec.length)) for x in (-1.15, 1.15))
    )
    strength = rng.uniform(0.42, 0.52)

    def get_factors(points: Floats) -> Floats:
        x_fraction = 0.5 + side * points[:, 0] / inner_spec.width
        onset = (-points[:, 2] - 0.15) / AMES_RAMP_METRES
        return np.asarray(1 / (1 - strength * x_fraction.clip(0, 1) * onset.clip(0, 1)))

    control = room.merge(inner_room)
    illusion = room.merge(inner_room.transform(_scale_along_rays(aligned.eye, get_factors)))
    aligned_view, off_axis_view = (
        RenderedView.from_scene(control, viewpoint, size) for viewpoint in (aligned, off_axis)
    )
    # As in museum exhibits, shading is matched so that the aligned view shows no distortion.
    matched = aligned_view.with_geometry(illusion)
    distorted_view = RenderedView.from_scene(illusion, off_axis, size)
    inside = off_axis.unproject_depth(distorted_view.depth)[..., 2] < -WALL_THICKNESS
    frames = make_counterpart_frames(
        "ames-room",
        CounterpartPair(aligned_view, matched),
        CounterpartPair(off_axis_view, _match_shading(distorted_view, matched, inside)),
    )
    # Score by shape: the cuboid room is nearer, so any underestimate would count as the illusion.
    return [replace(f, kinship=replace(f.kinship, judged_by="shape")) for f in frames if f.kinship]


def generate_forced_perspective(rng: Generator, size: Size) -> list[SyntheticFrame]:
    """Furniture and a closer miniature of it, with the floor contact hidden and visible."""
    spec, side = RoomSpec.sample(rng, (4.4, 5.5), (6, 6.6)), choose_item(rng, [-1, 1])
    scale, height = rng.uniform((0.5, 1.3), (0.62, 1.5))
    viewpoint = Viewpoint.from_orbit(
        (0, 0.55, 1), distance=4.6, azimuth=0, height=height, fov_degrees=rng.uniform(62, 70)
    )
    factories = [
        partial(furniture.make_sofa, rng, 0.95),
        partial(furniture.make_cabinet, rng, 0.8, 1.25),
        partial(furniture.make_bookshelf, rng, 0.8),
    ]
    obj = choose_item(rng, factories)()
    room = build_room(rng, spec, clearance=[(make_span(1.3), (0.55, spec.length))])
    room = room.merge(obj.transform(make_transform(-0.65 * side, 0, 0.6)))  # A size reference.
    full_size = obj.transform(make_transform(0.65 * side, 0, 0.6))
    raised = full_size.transform(
        _scale_along_rays(viewpoint.eye, lambda points: np.full(len(points), scale))
    )
    (left, base, back), (right, _, front) = raised.bounds
    pedestal = SceneObject.create(
        "box", (wall_fixtures.WHITE, [make_box((left, right), (0, base), (back, front))])
    )
    # The counter's far edge occludes the miniature up to just above its rear base.
    edge, eye = front + 0.15, viewpoint.eye[2]
    top = height - (height - base - 0.03) * (eye - edge) / (eye - back)
    counter = furniture.make_cabinet(rng, 1.9, top).transform(make_transform(z=edge))

    def render_pair(
        name: str, base_scene: Scene, miniature: SceneObject, *props: SceneObject
    ) -> list[SyntheticFrame]:
        control = RenderedView.from_scene(base_scene.merge(full_size), viewpoint, size)
        illusion = base_scene.merge(miniature, *props)
        # Behind the counter, lighting is assumed to match exactly, so both share one image.
        pair = CounterpartPair(
            control,
            control.with_geometry(illusion)
            if props
            else RenderedView.from_scene(illusion, viewpoint, size),
        )
        depicted = (
            np.where(view.gbuffer.instances == len(base_scene.objects) + 1, factor, 1) * view.depth
            for view, factor in [(pair.control, scale), (pair.illusion, 1 / scale)]
        )
        return pair.make_frames(
            "forced-perspective", name, "prior" if props else "error", *depicted
        )

    return [
        *render_pair("hidden-contact", room.merge(counter), raised, pedestal),
        *render_pair("visible-contact", room, raised.transform(make_transform(y=-base))),
    ]


def _scale_along_rays(eye: Floats, get_factors: Transform) -> Transform:
    """Return a transform that scales each point's distance from `eye` by `get_factors(points)`."""
    return lambda points: eye + (points - eye) * get_factors(points)[:, None]


def _match_shading(view: RenderedView, reference: RenderedView, region: Mask) -> RenderedView:
    """Scale the low-frequency radiance of `region` to match the same points in `reference`."""
    matches, sigma = view.find_correspondences(reference), SHADING_SIGMA * view.size[1]
    shared = (matches.is_visible & region)[..., None]
    if not shared.any():
        return view
    target, actual = (
        # Far from any shared pixel, fall back to the mean over all shared pixels.
        cv2.GaussianBlur(radiance * shared, (0, 0), sigma)
        + 0.01 * radiance.mean(axis=(0, 1), where=shared)
        for radiance in (matches.warp_backward(reference.radiance), view.radiance)
    )
    return view.blend_radiance(np.asarray(view.radiance * target / actual, np.float32), region)
