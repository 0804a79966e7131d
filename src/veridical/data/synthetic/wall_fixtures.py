"""Wall fixtures. The wall is the plane z = 0, with normal +z."""

import numpy as np
from numpy.random import Generator

from veridical.data.synthetic import materials
from veridical.data.synthetic.furniture import BLACK, METAL
from veridical.data.synthetic.materials import Material, choose_item, make_solid
from veridical.data.synthetic.meshes import (
    Mesh,
    Span,
    make_box,
    make_grid,
    make_span,
    make_textured_quad,
    make_xy_quad,
)
from veridical.data.synthetic.scene import SceneObject

WHITE = make_solid(0.8)


def make_border(x: Span, y: Span, width: float, depth: float) -> list[Mesh]:
    """Make the four bars of a frame around the rectangle with spans `x` and `y`."""
    outer = x[0] - width, x[1] + width
    return [
        *(make_box(span, y, (0, depth)) for span in [(outer[0], x[0]), (x[1], outer[1])]),
        *(
            make_box(outer, span, (0, depth))
            for span in [(y[0] - width, y[0]), (y[1], y[1] + width)]
        ),
    ]


def make_wall(
    material: Material, x: Span, height: float, opening: tuple[Span, Span] | None, segments: int = 1
) -> SceneObject:
    """Make a wall with a skirting board and an optional `opening`."""
    rects = [(x, (0.0, height))]
    if opening:
        hole_x, hole_y = opening
        rects = [((x[0], hole_x[0]), (0, height)), ((hole_x[1], x[1]), (0, height))]
        rects += [(hole_x, y) for y in [(0, hole_y[0]), (hole_y[1], height)] if y[1] > y[0]]
    skirting = [
        make_xy_quad(span, (0, 0.1), 0.004, segments=segments) for span, y in rects if y[0] == 0
    ]
    faces = [make_xy_quad(*rect, 0, segments=segments) for rect in rects]
    return SceneObject.create("wall", (material, faces), (WHITE, skirting))


def make_window(rng: Generator, width: float, daylight: Material) -> SceneObject:
    """Make an opaque emissive window, with curtains at random."""
    x, y = make_span(width / 2), (rng.uniform(0.95, 1.05), rng.uniform(1.95, 2.15))
    center = rng.uniform(1.4, 1.75)
    bars = [
        *make_border(x, y, 0.06, 0.05),
        make_box(make_span(width / 2 + 0.09), (y[0] - 0.08, y[0] - 0.05), (0, 0.1)),
        make_box((-0.02, 0.02), y, (0, 0.04)),
        make_box(x, (center - 0.015, center + 0.015), (0, 0.035)),
    ]
    curtains = []
    if rng.random() < 0.6:
        grid_x, grid_y = np.meshgrid(np.linspace(-0.14, 0.14, 30), [0.85, y[1] + 0.14])
        for side in x:
            folds = np.dstack([side + grid_x, grid_y, 0.13 + 0.025 * np.sin(70 * grid_x)])
            curtains.append(make_grid(folds, folds[..., :2]))
    return SceneObject.create(
        "window",
        (daylight, [make_xy_quad(x, y, 0.01)]),
        (WHITE, bars),
        (materials.make_cloth(rng), curtains),
    )


def make_door(rng: Generator) -> SceneObject:
    """Make a closed door."""
    leaf = [make_box((-0.41, 0.41), (0, 2.02), (0, 0.02))] + [
        make_box(x, y, (0.02, 0.032))
        for x in [(-0.31, -0.05), (0.05, 0.31)]
        for y in [(0.18, 0.85), (1.03, 1.87)]
    ]
    return SceneObject.create(
        "door",
        (choose_item(rng, [WHITE, materials.make_wood(rng)]), leaf),
        (WHITE, make_border((-0.41, 0.41), (0, 2.02), 0.07, 0.04)),
        (METAL, [make_box((0.26, 0.38), (0.94, 0.96), (0.02, 0.08))]),
    )


def make_picture(rng: Generator, max_width: float) -> SceneObject:
    """Make a framed picture at eye level."""
    half_width = rng.uniform(0.18, max(0.19, min(max_width / 2, 0.42)))
    center = rng.uniform(1.6, 1.7)
    half_height = min(0.38, half_width * rng.uniform(0.7, 1.2))
    x, y = make_span(half_width), (center - half_height, center + half_height)
    frame = choose_item(rng, [BLACK, WHITE, materials.make_wood(rng)])
    return SceneObject.create(
        "picture",
        (materials.make_artwork(rng), [make_textured_quad(x, y, 0.015)]),
        (frame, make_border(x, y, 0.035, 0.03)),
    )
