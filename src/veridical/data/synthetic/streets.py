"""A street along -z that ends at a building less than 60 m away."""

from itertools import pairwise, product

import numpy as np
from numpy.random import Generator

from veridical.data.synthetic import materials, wall_fixtures
from veridical.data.synthetic.furniture import BLACK, METAL
from veridical.data.synthetic.materials import choose_item, make_solid, sample_color
from veridical.data.synthetic.meshes import (
    make_box,
    make_cylinder,
    make_rounded_box,
    make_span,
    make_transform,
    make_xy_quad,
    make_xz_quad,
)
from veridical.data.synthetic.scene import Daylight, Scene, SceneObject

KERB_HEIGHT, STOREY_HEIGHT, REAR_LENGTH = 0.13, 3.1, 12.0
GLAZING = make_solid([0.03, 0.04, 0.055])


def make_street(rng: Generator) -> Scene:
    """Build a road with pavements, houses, parked cars, trees and lamp posts."""
    half, pavement, length = rng.uniform((3.6, 2, 42), (5.5, 3.5, 56))
    z = -length, REAR_LENGTH
    dashes = [
        make_xz_quad((-0.07, 0.07), 0.003, (offset, offset + 2)) for offset in np.arange(*z, 5)
    ]
    tarmac = materials.make_mottled(rng, np.full(3, rng.uniform(0.07, 0.16)), 0.08, 4)
    paving = materials.make_tiles(rng, tile_size=2.4)
    objects = [
        SceneObject.create(
            "road", (tarmac, [make_xz_quad((-half, half), 0, z)]), (wall_fixtures.WHITE, dashes)
        ),
        _make_house(rng, 2 * (half + pavement)).transform(make_transform(z=-length)),
    ]
    for side in (-1, 1):
        near, far = sorted([side * half, side * (half + pavement + 1)])
        objects.append(
            SceneObject.create(
                "pavement", (paving, [make_box((near, far), (-0.1, KERB_HEIGHT), z)])
            )
        )
        boundaries = np.linspace(*z, rng.integers(6, 9))
        for start, end in pairwise(boundaries):
            front = side * (half + pavement + rng.uniform(0, 0.9))
            transform = make_transform(front, 0, (start + end) / 2, yaw=-90 * side)
            objects.append(_make_house(rng, end - start).transform(transform))
        for offset in np.arange(3 - length, -3, 5.6):
            if rng.random() < 0.5:
                transform = make_transform(side * (half - 1.05), 0, offset, yaw=rng.normal(0, 2))
                objects.append(_make_car(rng).transform(transform))
            if rng.random() < 0.45:
                roadside = choose_item(rng, [_make_tree, _make_tree, _make_lamp_post])(rng)
                objects.append(
                    roadside.transform(make_transform(side * (half + 0.6), KERB_HEIGHT, offset + 2))
                )
    sun = np.array([1, 0.93, 0.8]) * rng.uniform(0.5, 5)
    direction = rng.uniform((-0.6, -1.3, -1), (0.6, -0.7, 0.6))
    sky = np.array([0.6, 0.78, 1.1]) ** rng.uniform(0.2, 1.2)
    return Scene(tuple(objects), daylight=Daylight(sky, sun, direction))


def _make_house(rng: Generator, width: float) -> SceneObject:
    storey_count, half = rng.integers(2, 6), width / 2
    top, bay_count = storey_count * STOREY_HEIGHT + 0.6, max(2, round(width / rng.uniform(2, 3)))
    half_window, window_height = rng.uniform((0.45, 1.3), (0.7, 1.8))
    trim = [
        make_box((-half, half), (top - 0.3, top), (0, 0.35)),
        make_box((-half, half), (0, 0.6), (0, 0.06)),
        make_box((-half, half), (STOREY_HEIGHT + 0.2, STOREY_HEIGHT + 0.4), (0, 0.12)),
    ]
    windows, entrance = [], int(rng.integers(bay_count))
    for bay, storey in product(range(bay_count), range(storey_count)):
        center, sill = (bay + 0.5) * width / bay_count - half, storey * STOREY_HEIGHT + 1
        x = center - half_window, center + half_window
        y = (KERB_HEIGHT, 2.5) if (bay, storey) == (entrance, 0) else (sill, sill + window_height)
        windows.append(make_xy_quad(x, y, 0.07))
        trim += wall_fixtures.make_border(x, y, 0.1, 0.14)
        trim.append(make_box((center - 0.03, center + 0.03), y, (0, 0.1)))
    walls = choose_item(rng, [materials.make_bricks, materials.make_plaster])(rng)
    return SceneObject.create(
        "building",
        (walls, [make_box((-half, half), (0, top), (-8, 0))]),
        (make_solid(rng.uniform(0.35, 0.75)), trim),
        (GLAZING, windows),
    )


def _make_car(rng: Generator) -> SceneObject:
    half, roof = rng.uniform((1.9, 1.38), (2.3, 1.65))
    body = [
        make_rounded_box((-0.88, 0.88), (0.2, 0.95), (-half, half), roundness=0.3),
        make_rounded_box((-0.68, 0.68), (roof - 0.1, roof + 0.02), (-0.7, 1.15), roundness=0.4),
    ]
    cabin = make_rounded_box((-0.78, 0.78), (0.5, roof), (-1.15, 1.5), roundness=0.42)
    wheel = make_rounded_box(make_span(0.12), (0, 0.64), make_span(0.32), roundness=0.8)
    wheels = [
        wheel.transform(make_transform(x, 0, z * half))
        for x in (-0.79, 0.79)
        for z in (-0.62, 0.62)
    ]
    lamp = make_rounded_box(make_span(0.16), (0.62, 0.76), (half - 0.15, half + 0.005))
    plate = make_box(make_span(0.25), (0.42, 0.53), (half - 0.1, half + 0.01))
    return SceneObject.create(
        "car",
        (make_solid(sample_color(rng, 0.9, (0.2, 0.85))), body),
        (GLAZING, [cabin]),
        (BLACK, wheels),
        (
            make_solid([0.45, 0.02, 0.02]),
            [lamp.transform(make_transform(x)) for x in (-0.55, 0.55)],
        ),
        (wall_fixtures.WHITE, [plate]),
    )


def _make_tree(rng: Generator) -> SceneObject:
    trunk = rng.uniform(2.6, 3.6)
    clump = make_rounded_box(*[make_span(0.42)] * 3, roundness=1)
    centers = rng.normal((0, trunk + 1, 0), (0.6, 0.75, 0.6), (45, 3))
    return SceneObject.create(
        "tree",
        (
            materials.make_mottled(rng, [0.1, 0.07, 0.04], 0.2, 1),
            [make_cylinder(0.14, (0, trunk + 1))],
        ),
        (
            materials.make_mottled(rng, [0.07, 0.15, 0.03], 0.4, 2.5),
            [clump.transform(make_transform(*center)) for center in centers],
        ),
    )


def _make_lamp_post(rng: Generator) -> SceneObject:
    height = rng.uniform(3.5, 5)
    globe = make_rounded_box(make_span(0.2), (height, height + 0.4), make_span(0.2), roundness=0.8)
    pole = [make_cylinder(0.09, (0, 0.9)), make_cylinder(0.05, (0, height))]
    return SceneObject.create("pole", (METAL, pole), (wall_fixtures.WHITE, [globe]))
