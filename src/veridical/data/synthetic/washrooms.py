"""Washroom fixtures. As with furniture, each has its back at z = 0 and is centred on x = 0."""

import numpy as np
from numpy.random import Generator

from veridical.data.synthetic import furniture, materials
from veridical.data.synthetic.furniture import METAL
from veridical.data.synthetic.materials import choose_item, make_solid, sample_color
from veridical.data.synthetic.meshes import (
    make_box,
    make_cylinder,
    make_grid,
    make_rounded_box,
    make_span,
    make_transform,
    revolve_profile,
)
from veridical.data.synthetic.scene import SceneObject

PORCELAIN = make_solid(0.85)
COUNTER_HEIGHT = 0.86


def make_vanity(rng: Generator, width: float) -> SceneObject:
    """Make a counter with a basin and a tap, on a cabinet or wall-mounted."""
    x, top = make_span(width / 2), COUNTER_HEIGHT
    stone = materials.make_mottled(
        rng, sample_color(rng, 0.3, (0.35, 0.92)), rng.uniform(0, 0.2), 0.5
    )
    counter = [make_box(x, (top - 0.05, top), (0, 0.6)), make_box(x, (top, top + 0.07), (0, 0.02))]
    rim, basin_x = rng.uniform(0.02, 0.1), rng.uniform(-1, 1) * max(0, x[1] - 0.3)
    bowl = revolve_profile(
        [(0.19, 0), (0.23, rim), (0.2, rim), (0.12, 0.004), (1e-4, 0.002)], side_count=24
    )
    tap = [
        make_cylinder(0.016, (0, rim + 0.13)),
        make_box((-0.012, 0.012), (rim + 0.1, rim + 0.12), (0, 0.14)),
        *(make_cylinder(0.022, (0, 0.06)).transform(make_transform(side)) for side in (-0.1, 0.1)),
    ]
    countertop = SceneObject.create(
        "cabinet",
        (stone, counter),
        (PORCELAIN, [bowl.transform(make_transform(basin_x, top, 0.34))]),
        (METAL, [mesh.transform(make_transform(basin_x, top, 0.07)) for mesh in tap]),
    )
    cabinet_parts = furniture.make_cabinet(rng, width - 0.04, top - 0.05).parts
    return (
        SceneObject(countertop.label, countertop.parts + cabinet_parts)
        if rng.random() < 0.8
        else countertop
    )


def make_bottle(rng: Generator) -> SceneObject:
    """Make a bottle or a jar, centred on the origin."""
    radius, height = rng.uniform((0.018, 0.06), (0.045, 0.22))
    cap = make_cylinder(radius * rng.uniform(0.3, 1), (height, height + 0.03))
    parts = [make_cylinder(radius, (0, height)), cap]
    return SceneObject.create(
        "vase", *((make_solid(sample_color(rng, 0.9, (0.4, 0.95))), [mesh]) for mesh in parts)
    )


def make_towels(rng: Generator) -> SceneObject:
    """Make a rail with one or two towels."""
    half, top = rng.uniform((0.15, 1.1), (0.35, 1.55))
    spans = [(-half, -0.01), (0.01, half)] if half > 0.24 else [make_span(half)]
    meshes = [
        make_rounded_box(x, (top - rng.uniform(0.3, 0.7), top + 0.02), (0.03, 0.09), roundness=0.15)
        for x in spans
    ]
    rail = make_box(make_span(half + 0.05), (top - 0.01, top + 0.01), (0, 0.07))
    return SceneObject.create("towel", (materials.make_cloth(rng), meshes), (METAL, [rail]))


def make_curtain(rng: Generator, width: float) -> SceneObject:
    """Make a bath with a partly drawn shower curtain."""
    x, drawn_width = make_span(width / 2), rng.uniform(0.3, 1) * width
    grid_x, grid_y = np.meshgrid(np.linspace(x[0], x[0] + drawn_width, 90), [0.2, 1.95])
    ripple = np.sin(rng.uniform(25, 50) * grid_x + 2 * np.sin(9 * grid_x))
    folds = np.dstack([grid_x, grid_y, 0.55 + 0.03 * ripple])
    return SceneObject.create(
        "curtain",
        (
            choose_item(rng, [PORCELAIN, materials.make_cloth(rng)]),
            [make_grid(folds, folds[..., :2])],
        ),
        (PORCELAIN, [make_box(x, (0, 0.45), (0, 0.5))]),
        (METAL, [make_box(x, (1.95, 1.975), (0.54, 0.565))]),
    )


def make_toilet() -> SceneObject:
    """Make a toilet with a closed lid."""
    meshes = [
        make_rounded_box((-0.22, 0.22), (0.38, 0.78), (0.01, 0.2)),
        make_rounded_box((-0.19, 0.19), (0.22, 0.43), (0.16, 0.7), roundness=0.6),
        make_rounded_box((-0.12, 0.12), (0, 0.3), (0.1, 0.55), roundness=0.4),
    ]
    return SceneObject.create("toilet", (PORCELAIN, meshes))


def make_light_bar(rng: Generator, height: float) -> SceneObject:
    """Make a bar with a row of globe lights."""
    offsets = 0.2 * (np.arange(count := rng.integers(2, 5)) - (count - 1) / 2)
    globe = make_rounded_box(
        (-0.05, 0.05), (height - 0.05, height + 0.05), (0.04, 0.14), roundness=1
    )
    bar = make_box(make_span(offsets[-1] + 0.08), (height - 0.04, height + 0.04), (0, 0.04))
    emitter = make_solid([0.9, 0.82, 0.7], emission=rng.uniform(4, 12))
    return SceneObject.create(
        "lamp", (emitter, [globe.transform(make_transform(x)) for x in offsets]), (METAL, [bar])
    )
