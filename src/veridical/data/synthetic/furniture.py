"""Furniture meshes. Each piece rests on y = 0, with its back at z = 0, centred on x = 0."""

from itertools import pairwise, product

import numpy as np
from numpy.random import Generator

from veridical.data.synthetic import materials
from veridical.data.synthetic.materials import Material, choose_item, make_solid, sample_color
from veridical.data.synthetic.meshes import (
    Mesh,
    Span,
    make_box,
    make_cylinder,
    make_rounded_box,
    make_span,
    make_transform,
    revolve_profile,
)
from veridical.data.synthetic.scene import SceneObject

METAL, BLACK = make_solid(0.25), make_solid(0.02)


def make_sofa(rng: Generator, width: float) -> SceneObject:
    """Make a sofa, or an armchair if `width` is at most 1.2 m."""
    half, arm, top = width / 2, rng.uniform(0.12, 0.22), rng.uniform(0.78, 0.95)
    seats = list(pairwise(np.linspace(arm - half, half - arm, max(1, round(width / 0.75)) + 1)))
    body = [
        make_rounded_box((-half, half), (0.08, 0.32), (0, 0.86), roundness=0.12),
        make_rounded_box((-half, half), (0.1, top - 0.08), (0, 0.2), roundness=0.15),
        *(
            make_rounded_box(x, (0.1, 0.63), (0, 0.88))
            for x in [(-half, arm - half), (half - arm, half)]
        ),
        *(make_rounded_box(x, (0.3, 0.47), (0.18, 0.9)) for x in seats),
        *(make_rounded_box(x, (0.44, top), (0.14, 0.36), roundness=0.35) for x in seats),
    ]
    pillow = make_rounded_box((-0.19, 0.19), (0.45, 0.8), (-0.07, 0.07), roundness=0.55)
    pillows = [
        pillow.transform(make_transform(side * (half - arm - 0.2), 0, 0.45, yaw=-25 * side))
        for side in (-1, 1)
        if width > 1.2 and rng.random() < 0.7
    ]
    return SceneObject.create(
        "sofa" if width > 1.2 else "chair",
        (materials.make_cloth(rng), body),
        (materials.make_cloth(rng), pillows),
        (BLACK, _make_legs(half - 0.05, 0.1, (0.05, 0.8), 0.025)),
    )


def make_chair(rng: Generator) -> SceneObject:
    """Make a dining chair."""
    top, slat_count = rng.uniform(0.85, 1), rng.integers(2, 5)
    frame = [
        *_make_legs(0.19, 0.43, (0.02, 0.41), 0.018),
        make_box((-0.21, 0.21), (0.39, 0.44), (0, 0.43)),
        *(make_box((x - 0.018, x + 0.018), (0.43, top), (0, 0.036)) for x in (-0.19, 0.19)),
        *(
            make_box((-0.19, 0.19), (y - 0.06, y), (0.008, 0.028))
            for y in top - 0.11 * np.arange(slat_count)
        ),
    ]
    seat = make_rounded_box((-0.2, 0.2), (0.43, 0.48), (0.04, 0.43))
    return SceneObject.create(
        "chair", (_sample_material(rng), frame), (materials.make_cloth(rng), [seat])
    )


def make_table(
    rng: Generator, width: float, depth: float = 0.7, height: float = 0.75
) -> SceneObject:
    """Make a table or a desk."""
    half = width / 2
    meshes = [
        make_box((-half, half), (height - 0.035, height), (0, depth)),
        make_box((0.06 - half, half - 0.06), (height - 0.11, height - 0.035), (0.06, depth - 0.06)),
        *_make_legs(half - 0.07, height - 0.04, (0.07, depth - 0.07), rng.uniform(0.018, 0.035)),
    ]
    return SceneObject.create("table", (_sample_material(rng), meshes))


def make_bed(rng: Generator, width: float) -> SceneObject:
    """Make a bed."""
    half = width / 2
    frame = [
        make_box((-half, half), (0, rng.uniform(0.85, 1.15)), (0, 0.06)),
        make_box((-half, half), (0.12, 0.32), (0.06, 2.02)),
        *_make_legs(half - 0.04, 0.12, (0.1, 1.98), 0.035),
    ]
    pillows = pairwise(np.linspace(0.06 - half, half - 0.06, 3 if width > 1.3 else 2))
    linen = [
        make_rounded_box((0.02 - half, half - 0.02), (0.28, 0.53), (0.06, 2), roundness=0.12),
        *(make_rounded_box(x, (0.5, 0.68), (0.08, 0.52), roundness=0.55) for x in pillows),
    ]
    quilt = make_rounded_box(make_span(half + 0.03), (0.24, 0.58), (0.6, 2.05), roundness=0.15)
    return SceneObject.create(
        "bed",
        (_sample_material(rng), frame),
        (make_solid(0.75), linen),
        (materials.make_cloth(rng), [quilt]),
    )


def make_cabinet(rng: Generator, width: float, height: float) -> SceneObject:
    """Make a chest of drawers or a cupboard."""
    half, depth = width / 2, rng.uniform(0.4, 0.55)
    row_count = round(height / 0.24) if height < 1.3 and rng.random() < 0.6 else 1
    cells = list(
        product(
            pairwise(np.linspace(0.01 - half, half - 0.01, max(1, round(width / 0.5)) + 1)),
            pairwise(np.linspace(0.07, height - 0.03, row_count + 1)),
        )
    )
    body = [
        make_box((-half, half), (0, height - 0.025), (0, depth)),
        make_box(make_span(half + 0.015), (height - 0.025, height), (0, depth + 0.035)),
        *(
            make_box(_inset_span(x, 0.008), _inset_span(y, 0.008), (depth, depth + 0.02))
            for x, y in cells
        ),
    ]
    handle = make_box((-0.05, 0.05), (-0.008, 0.008), (depth + 0.02, depth + 0.045))
    handles = [handle.transform(make_transform(sum(x) / 2, sum(y) / 2)) for x, y in cells]
    return SceneObject.create("cabinet", (_sample_material(rng), body), (METAL, handles))


def make_bookshelf(rng: Generator, width: float) -> SceneObject:
    """Make a partly filled bookshelf."""
    half, shelves = width / 2, 0.05 + 0.34 * np.arange(rng.integers(4, 7))
    top = shelves[-1] + 0.025
    case = [
        make_box((-half, half), (0, top), (0, 0.015)),
        *(
            make_box(x, (0, top), (0.015, 0.32))
            for x in [(-half, 0.025 - half), (half - 0.025, half)]
        ),
        *(make_box(make_span(half - 0.025), (y, y + 0.025), (0.015, 0.315)) for y in shelves),
    ]
    covers: list[tuple[Material, list[Mesh]]] = [
        (make_solid(sample_color(rng, 0.8, (0.2, 0.9))), []) for _ in range(7)
    ]
    for y in shelves[:-1] + 0.025:
        boundaries = 0.03 - half + rng.uniform(0.02, 0.05, 80).cumsum()
        for x in pairwise(boundaries[boundaries < rng.uniform(-0.3, 0.9) * half]):
            height, depth = rng.uniform((0.17, 0.22), (0.28, 0.29))
            choose_item(rng, covers)[1].append(
                make_box(_inset_span(x, 0.001), (y, y + height), (0.05, depth))
            )
    return SceneObject.create("bookshelf", (_sample_material(rng), case), *covers)


def make_plant(rng: Generator, height: float) -> SceneObject:
    """Make a potted plant, centred on the origin."""
    radius, rim = 0.14 * height, 0.28 * height
    pot = revolve_profile(
        [(0.7 * radius, 0), (radius, rim), (0.9 * radius, rim), (1e-4, 0.9 * rim)]
    )
    leaves = []
    for fraction, yaw in rng.uniform((0.4, 0), (1, 360), (26, 2)):
        leaf = make_rounded_box(
            make_span(0.045 * height), (0, 0.006), (0, 0.26 * height), roundness=1
        )
        tilted = leaf.transform(lambda points: points + np.outer(points[:, 2], (0, 0.6, 0)))
        leaves.append(tilted.transform(make_transform(y=0.85 * fraction * height, yaw=yaw)))
    return SceneObject.create(
        "plant",
        (make_solid(sample_color(rng, 0.6, (0.3, 0.8))), [pot]),
        (make_solid([0.05, 0.16, 0.03]), [make_cylinder(0.008, (0, 0.85 * height)), *leaves]),
    )


def make_floor_lamp(rng: Generator, emitter: Material) -> SceneObject:
    """Make a floor lamp, centred on the origin, whose shade has the material `emitter`."""
    shade = revolve_profile([(0.2, 1.36), (rng.uniform(0.1, 0.2), 1.64)])
    stand = [make_cylinder(0.14, (0, 0.025)), make_cylinder(0.012, (0, 1.4))]
    return SceneObject.create("lamp", (METAL, stand), (emitter, [shade]))


def make_trinket(rng: Generator) -> SceneObject:
    """Make a small tabletop object, centred on the origin."""
    material, size = make_solid(sample_color(rng, 0.8, (0.25, 0.9))), rng.uniform(0.6, 1.3)
    match rng.integers(4):
        case 0:
            return make_plant(rng, 0.35 * size)
        case 1:
            radii = 0.06 * size * rng.uniform((0.5, 0.8, 0.7, 0.2, 0.2), (1, 1.3, 1.2, 0.7, 0.8))
            profile = zip(radii, size * np.linspace(0, 0.24, 5), strict=True)
            return SceneObject.create("vase", (material, [revolve_profile(list(profile))]))
        case 2:
            book = make_box((-0.1, 0.1), (0, 0.03), (-0.07, 0.07))
            yaws = rng.normal(0, 12, rng.integers(1, 5))
            pile = [
                book.transform(make_transform(y=0.03 * index, yaw=yaw))
                for index, yaw in enumerate(yaws)
            ]
            return SceneObject.create("books", (material, pile[::2]), (make_solid(0.6), pile[1::2]))
    return make_carton(rng, 0.16 * size)


def make_carton(rng: Generator, size: float) -> SceneObject:
    """Make a box with a lid, centred on the origin."""
    x, y, z = size * rng.uniform((0.45, 0.6, 0.35), (0.65, 1, 0.5))
    lid = make_box(make_span(1.04 * x), (0.8 * y, 1.02 * y), make_span(1.05 * z))
    body = make_box((-x, x), (0, y), (-z, z))
    return SceneObject.create(
        "box", *((make_solid(sample_color(rng, 0.7, (0.4, 0.85))), [mesh]) for mesh in (body, lid))
    )


def _sample_material(rng: Generator) -> Material:
    painted = rng.random() < 0.3
    return make_solid(sample_color(rng, 0.12, (0.25, 0.9))) if painted else materials.make_wood(rng)


def _make_legs(x_offset: float, height: float, z: Span, half_size: float) -> list[Mesh]:
    leg = make_box((-half_size, half_size), (0, height), (-half_size, half_size))
    return [
        leg.transform(make_transform(x, 0, leg_z)) for x in (-x_offset, x_offset) for leg_z in z
    ]


def _inset_span(span: Span, margin: float) -> Span:
    return span[0] + margin, span[1] - margin
