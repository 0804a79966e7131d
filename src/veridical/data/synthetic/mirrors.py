"""Varied mirror scenes, for fine-tuning."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from veridical.core.arrays import Floats, Size
from veridical.data.synthetic import furniture, materials, wall_fixtures, washrooms
from veridical.data.synthetic.materials import Material, choose_item
from veridical.data.synthetic.meshes import make_box, make_grid, make_span, make_transform
from veridical.data.synthetic.openings import make_infill
from veridical.data.synthetic.panels import MIRROR, reflect_points
from veridical.data.synthetic.rendered_view import RenderedView, SyntheticFrame
from veridical.data.synthetic.renderer import RayCaster
from veridical.data.synthetic.rooms import (
    FloorRect,
    Opening,
    RoomSpec,
    build_room,
    compute_sightline,
)
from veridical.data.synthetic.scene import Scene, SceneObject, Viewpoint

COVERAGE_RANGE = (0.05, 0.6)
"""The minimum and maximum fraction of the image that the mirror covers."""
MAX_VIEWPOINT_ATTEMPTS = 30


def generate_mirror(rng: Generator, size: Size) -> list[SyntheticFrame]:
    """One view of a mirror: above a basin, above a dresser, or full length."""
    while True:
        build_setting = _build_washroom if rng.random() < 0.55 else _build_living_room
        spec, opening, room = build_setting(rng)
        room = room.merge(*_make_mirror_frame(rng, opening, spec.walls))
        material = replace(MIRROR, albedo=MIRROR.albedo * rng.uniform(0.75, 1.05))
        scene = room.merge(make_infill(opening, "mirror", material))
        if viewpoint := _sample_viewpoint(rng, spec, opening, scene):
            unfolded = RayCaster(room.merge(room.transform(reflect_points)))
            view = RenderedView.from_scene(scene, viewpoint, size, unfolded)
            return [SyntheticFrame("view", view, unfolded.render_gbuffer(viewpoint, size).depth)]


def _build_washroom(rng: Generator) -> tuple[RoomSpec, Opening, Scene]:
    spec = RoomSpec.sample(rng, width=(1.7, 3.2), length=(2.1, 3.4))
    if rng.random() < 0.3:
        spec = replace(spec, walls=materials.make_tiles(rng, tile_size=rng.uniform(0.5, 1.3)))
    half = spec.width / 2
    width = rng.uniform(0.65, spec.width - 0.06)
    center = (half - 0.02 - width / 2) * choose_item(rng, [-1, 1, rng.uniform(-1, 1)])
    half_mirror = width / 2 * choose_item(rng, [0.99, rng.uniform(0.45, 0.95)])
    sill = washrooms.COUNTER_HEIGHT + choose_item(rng, [0.075, rng.uniform(0.1, 0.35)])
    opening = (center - half_mirror, center + half_mirror), (sill, rng.uniform(1.75, 2.2))

    objects = [washrooms.make_vanity(rng, width).transform(make_transform(center, 0, 0.002))]
    for x, z in rng.uniform((-0.45, 0.06), (0.45, 0.2), (rng.integers(9), 2)):
        factory = choose_item(rng, [washrooms.make_bottle] * 4 + [furniture.make_trinket])
        transform = make_transform(center + x * width, washrooms.COUNTER_HEIGHT, z + 0.05)
        objects.append(factory(rng).transform(transform))
    if rng.random() < 0.6:
        objects.append(
            washrooms.make_light_bar(rng, opening[1][1] + 0.15).transform(make_transform(center))
        )
    if half + abs(center) - width / 2 > 0.6:
        objects.append(
            washrooms.make_toilet().transform(make_transform(-np.sign(center) * (half - 0.3)))
        )
    for side in (-1, 1):
        for z in np.arange(0.5, spec.length - 0.45, 0.95):
            factories = [washrooms.make_towels] * 2 + ([wall_fixtures.make_door] if z > 1 else [])
            transform = make_transform(side * (half - 0.002), 0, z, yaw=-90 * side)
            if rng.random() < 0.55:
                objects.append(choose_item(rng, factories)(rng).transform(transform))
    back_objects = [washrooms.make_curtain(rng, spec.width - 0.01), wall_fixtures.make_door(rng)]
    objects.append(
        choose_item(rng, back_objects).transform(make_transform(z=spec.length - 0.002, yaw=180))
    )
    floor: FloorRect = make_span(half), (0, spec.length)
    room = build_room(rng, spec, clearance=[floor], front=opening, brightness=0.6)
    return spec, opening, room.merge(*objects)


def _build_living_room(rng: Generator) -> tuple[RoomSpec, Opening, Scene]:
    spec, objects = RoomSpec.sample(rng, width=(3.2, 5.5), length=(3.2, 5.5)), []
    is_full_length = rng.random() < 0.35
    half_width = rng.uniform(0.2, 1.2 if is_full_length else 0.8)
    center = rng.uniform(-1, 1) * (spec.width / 2 - half_width - 0.25)
    sill = rng.uniform(0.05, 0.3) if is_full_length else rng.uniform(0.85, 1.2)
    opening = (center - half_width, center + half_width), (sill, rng.uniform(1.7, 2.25))
    if is_full_length and half_width > 0.6:
        bar_positions = np.linspace(*opening[0], round(half_width / 0.35) + 1)[1:-1]
        bars = [make_box((x - 0.012, x + 0.012), opening[1], (0, 0.015)) for x in bar_positions]
        objects.append(SceneObject.create("frame", (_sample_trim(rng), bars)))
    elif not is_full_length:
        width, top = 2 * half_width + rng.uniform(0, 0.45), sill - rng.uniform(0.06, 0.3)
        supports = [
            furniture.make_cabinet(rng, width, top),
            furniture.make_table(rng, width, 0.45, top),
        ]
        objects.append(choose_item(rng, supports).transform(make_transform(center, 0, 0.002)))
        for x, z in rng.uniform((-0.4, 0.14), (0.4, 0.28), (rng.integers(6), 2)):
            objects.append(
                furniture.make_trinket(rng).transform(make_transform(center + x * width, top, z))
            )
    frontal = Viewpoint(np.array([center, 1, 1]), np.array([center, 1, 0]), 60)
    room = build_room(
        rng, spec, clearance=compute_sightline(frontal, half_width + 0.25), front=opening
    )
    return spec, opening, room.merge(*objects)


def _sample_trim(rng: Generator) -> Material:
    solids = [furniture.BLACK, furniture.METAL, wall_fixtures.WHITE]
    return choose_item(rng, [*solids, materials.make_wood(rng), materials.make_wood(rng)])


def _make_mirror_frame(rng: Generator, opening: Opening, wall: Material) -> list[SceneObject]:
    """Make a mirror frame of random width. A round one has its corners covered with wall."""
    frame_width = choose_item(rng, [0.004, 0.004, 0.015, rng.uniform(0.03, 0.09)])
    thickness, trim = min(0.03, frame_width), _sample_trim(rng)
    center, half = np.mean(opening, axis=1), np.ptp(opening, axis=1) / 2
    if half[0] > 0.55 or rng.random() < 0.7:
        return [
            SceneObject.create(
                "frame", (trim, wall_fixtures.make_border(*opening, frame_width, thickness))
            )
        ]
    angles = np.linspace(0, 2 * np.pi, 49)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    exponent = choose_item(rng, [2, 2, 5])

    def make_ring(power: float, offset: float, z: float) -> Floats:
        outline = circle / np.linalg.norm(circle, power, axis=1, keepdims=True)
        return np.column_stack([center + outline * (half + offset), np.full(len(angles), z)])

    corners = np.array([make_ring(exponent, 0, 0.001), make_ring(np.inf, 0, 0.001)])
    profile = [(0, 0), (0, thickness), (frame_width, thickness), (frame_width, 0)]
    molding = np.array([make_ring(exponent, *point) for point in profile])
    return [
        SceneObject.create("wall", (wall, [make_grid(corners, corners[..., :2])])),
        SceneObject.create("frame", (trim, [make_grid(molding, molding[..., :2])])),
    ]


def _sample_viewpoint(
    rng: Generator, spec: RoomSpec, opening: Opening, scene: Scene
) -> Viewpoint | None:
    """Sample a viewpoint that shows the mirror with no object close to the camera, or `None`."""
    geometry, (x, y) = RayCaster(scene), np.mean(opening, axis=1)
    for _ in range(MAX_VIEWPOINT_ATTEMPTS):
        side, height, eye_z, fov_degrees = rng.uniform(
            (-1, 1.15, 0.9, 55), (1, 1.7, spec.length - 0.3, 72)
        )
        eye = np.array([side * (spec.width / 2 - 0.25), height, eye_z])
        distance = float(np.linalg.norm(eye - (x, y, 0)))
        yaw = np.arctan2(x - eye[0], eye_z) + np.radians(rng.uniform(-28, 28))
        pitch = np.radians(rng.uniform(0, 18))
        target = eye + distance * np.array([np.sin(yaw), -np.tan(pitch), -np.cos(yaw)])
        viewpoint = Viewpoint(eye, target, fov_degrees)
        gbuffer = geometry.render_gbuffer(viewpoint, (48, 64))
        coverage = gbuffer.get_label_mask("mirror").mean()
        if (
            COVERAGE_RANGE[0] < coverage < COVERAGE_RANGE[1]
            and np.quantile(gbuffer.depth, 0.02) > 0.55
        ):
            return viewpoint
    return None
