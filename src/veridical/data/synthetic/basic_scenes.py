"""Scenes without illusions: rooms, streets, focal length sweeps and multi-view rooms."""

import math
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from veridical.core.arrays import Size
from veridical.data.synthetic import streets
from veridical.data.synthetic.rendered_view import RenderedView, SyntheticFrame
from veridical.data.synthetic.rooms import RoomSpec, build_room, compute_sightline
from veridical.data.synthetic.scene import Viewpoint

ZOOM_FACTORS = (1.0, 1.4, 2.0)
VIEW_AZIMUTHS = (-30, -15, 0, 15, 30)


def generate_room(rng: Generator, size: Size) -> list[SyntheticFrame]:
    """One view of a furnished room."""
    spec = RoomSpec.sample(rng)
    side, height, target_y, fov_degrees = rng.uniform((-1, 1.05, 0.3, 52), (1, 1.75, 1.2, 75))
    eye = np.array([side * (spec.width / 2 - 0.7), height, spec.length - rng.uniform(0.4, 1)])
    target = np.array([-side * rng.uniform(0, 0.6) * spec.width, target_y, 0])
    viewpoint = Viewpoint(eye, target, fov_degrees)
    scene = build_room(rng, spec, clearance=compute_sightline(viewpoint, 0.5, max_distance=0.7))
    return [SyntheticFrame("view", RenderedView.from_scene(scene, viewpoint, size))]


def generate_street(rng: Generator, size: Size) -> list[SyntheticFrame]:
    """One view along a street, with depth up to 60 m."""
    eye_x, height, target_x, fov_degrees = rng.uniform((-1.2, 1.3, -3, 55), (1.2, 1.9, 3, 85))
    viewpoint = Viewpoint(np.array([eye_x, height, 0]), np.array([target_x, 1.4, -20]), fov_degrees)
    return [
        SyntheticFrame("view", RenderedView.from_scene(streets.make_street(rng), viewpoint, size))
    ]


def generate_zoom(rng: Generator, size: Size) -> list[SyntheticFrame]:
    """Three focal lengths from one position, and a dolly zoom that keeps the front wall's size."""
    spec = RoomSpec.sample(rng, width=(4.5, 6), length=(6.5, 7.5))
    azimuth, height, fov_degrees = rng.uniform((-10, 1.3, 65), (10, 1.7, 80))

    def make_viewpoint(factor: float, fraction: float) -> Viewpoint:
        zoomed_fov = 2 * math.degrees(math.atan(math.tan(math.radians(fov_degrees) / 2) / factor))
        far = Viewpoint.from_orbit(
            (0, 0.9, 0),
            distance=spec.length - 0.5,
            azimuth=azimuth,
            height=height,
            fov_degrees=zoomed_fov,
        )
        return replace(far, eye=far.target + fraction * (far.eye - far.target))

    viewpoints = {f"zoom-{factor:g}": make_viewpoint(factor, 1) for factor in ZOOM_FACTORS}
    for factor in ZOOM_FACTORS[:-1]:
        viewpoints[f"dolly-{factor:g}"] = make_viewpoint(factor, factor / ZOOM_FACTORS[-1])
    return _render_room(rng, spec, viewpoints, size, max_distance=0.5)


def generate_views(rng: Generator, size: Size) -> list[SyntheticFrame]:
    """Five views of one room, from positions along an arc."""
    spec = RoomSpec.sample(rng, width=(5, 6.5), length=(6, 7))
    target, fov_degrees = (0, 0.7, 0.35 * spec.length), rng.uniform(58, 72)
    viewpoints = {
        f"view-{index}": Viewpoint.from_orbit(
            target,
            distance=rng.uniform(0.48, 0.58) * spec.length,
            azimuth=azimuth + rng.normal(0, 2),
            height=rng.uniform(1.3, 1.7),
            fov_degrees=fov_degrees,
        )
        for index, azimuth in enumerate(VIEW_AZIMUTHS)
    }
    return _render_room(rng, spec, viewpoints, size, max_distance=0.4)


def _render_room(
    rng: Generator,
    spec: RoomSpec,
    viewpoints: dict[str, Viewpoint],
    size: Size,
    max_distance: float,
) -> list[SyntheticFrame]:
    """Build a room that is clear for `max_distance` before each viewpoint, and render them all."""
    sightlines = (compute_sightline(v, 0.4, max_distance=max_distance) for v in viewpoints.values())
    scene = build_room(rng, spec, clearance=[rect for rects in sightlines for rect in rects])
    return [
        SyntheticFrame(name, RenderedView.from_scene(scene, viewpoint, size))
        for name, viewpoint in viewpoints.items()
    ]
