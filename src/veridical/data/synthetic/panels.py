"""A wall panel rendered with different materials."""

import cv2
import numpy as np
from numpy.random import Generator

from veridical.core.arrays import Floats, Map, Size
from veridical.data.counterparts import CounterpartRecord, IllusionMeaning
from veridical.data.synthetic import materials
from veridical.data.synthetic.furniture import BLACK
from veridical.data.synthetic.materials import Material, choose_item, make_solid
from veridical.data.synthetic.meshes import make_span, make_transform
from veridical.data.synthetic.openings import build_adjacent_room, make_frame, make_infill
from veridical.data.synthetic.rendered_view import RenderedView, SyntheticFrame
from veridical.data.synthetic.renderer import MIRROR_BOUNCES, RayCaster
from veridical.data.synthetic.rooms import Opening, RoomSpec, build_room, compute_sightline
from veridical.data.synthetic.scene import Scene, SceneObject, Viewpoint

MIRROR = Material(np.array([0.86, 0.89, 0.87]), bsdf="mirror")
GLASS_REFLECTANCE = 0.08
"""The total of both surfaces of a glass sheet, within about 40 degrees of normal incidence."""


def generate_panel(rng: Generator, size: Size) -> list[SyntheticFrame]:
    """One wall panel as matte, a mirror, a mirror facing another mirror, glass and a screen."""
    spec = RoomSpec.sample(rng, width=(4.2, 5.5), length=(4, 5.2))
    half, sill, top = rng.uniform((0.55, 0.6, 1.9), (0.9, 1, 2.15))
    opening, opposite = (make_span(half), (sill, top)), (make_span(1.1), (0.3, 2.25))
    viewpoint = Viewpoint.from_orbit(
        (rng.uniform(-0.3, 0.3), 1.15, 0),
        distance=rng.uniform(2.7, 3.4),
        azimuth=choose_item(rng, [-1, 1]) * rng.uniform(6, 14),
        height=rng.uniform(1.3, 1.6),
        fov_degrees=rng.uniform(60, 72),
    )
    trim = choose_item(rng, [BLACK, materials.make_wood(rng)])
    to_back = make_transform(z=spec.length, yaw=180)
    room = build_room(
        rng,
        spec,
        clearance=compute_sightline(viewpoint, 0.55, max_distance=1),
        front=opening,
        back=opposite,
    ).merge(make_frame(opening, trim), make_frame(opposite, trim).transform(to_back))
    board = make_solid(materials.sample_color(rng, 0.4, (0.4, 0.8)))
    closed = room.merge(make_infill(opposite, "panel", board).transform(to_back))
    far_mirror = make_infill(opposite, "mirror", MIRROR).transform(to_back)

    def fill_opening(label: str, material: Material = board) -> Scene:
        return closed.merge(make_infill(opening, label, material))

    def render_mirror(scene: Scene, unfolded: RayCaster) -> tuple[RenderedView, Map]:
        return RenderedView.from_scene(scene, viewpoint, size, unfolded), unfolded.render_gbuffer(
            viewpoint, size
        ).depth

    matte = RenderedView.from_scene(fill_opening("panel"), viewpoint, size)
    mirror, mirrored_depth = render_mirror(
        fill_opening("mirror", MIRROR), RayCaster(closed.merge(closed.transform(reflect_points)))
    )
    facing, facing_depth = render_mirror(
        room.merge(far_mirror, make_infill(opening, "mirror", MIRROR)),
        RayCaster(unfold_reflections(room, spec.length, far_mirror)),
    )

    # Glass is a blend of the transmitted view and the reflected view.
    inner_spec = RoomSpec.sample(rng, width=(3.5, 5), length=(3, 4.5))
    inner_room = build_adjacent_room(rng, inner_spec, opening, (make_span(half), (0, 1.2)))
    transmitted = RenderedView.from_scene(closed.merge(inner_room), viewpoint, size)
    glass_mask = matte.gbuffer.get_label_mask("panel") & (transmitted.depth > matte.depth)
    glass = transmitted.with_geometry(fill_opening("glass")).blend_radiance(
        mirror.radiance, GLASS_REFLECTANCE * glass_mask
    )

    inner_viewpoint = Viewpoint(
        np.array([0, 1.4, -0.3]), np.array([0.4, 0.9, -inner_spec.length]), 65
    )
    content = RenderedView.from_scene(
        inner_room, inner_viewpoint, (size[0] // 4 * 2, size[1] // 4 * 2)
    )
    screen, screen_depth = _composite_screen(
        matte.with_geometry(fill_opening("screen")), opening, content
    )

    def make_illusion(
        name: str, view: RenderedView, depicted: Map, meaning: IllusionMeaning = "choice"
    ) -> SyntheticFrame:
        return SyntheticFrame(
            name, view, depicted, CounterpartRecord("matte", name, "in-front", "illusion", meaning)
        )

    control = CounterpartRecord("mirror", "mirror", "in-front", "control", "choice")
    return [
        SyntheticFrame("matte", matte, mirrored_depth, control),
        make_illusion("mirror", mirror, mirrored_depth),
        make_illusion("facing-mirrors", facing, facing_depth),
        make_illusion("glass", glass, transmitted.depth),
        make_illusion("screen", screen, screen_depth, "error"),
    ]


def reflect_points(points: Floats) -> Floats:
    """Reflect `points`, (N, 3), in the front wall (z = 0)."""
    return points * (1, 1, -1)


def unfold_reflections(room: Scene, length: float, far_mirror: SceneObject) -> Scene:
    """Unfold the reflections of facing mirrors into a row of rooms, up to the bounce limit."""
    copies = [
        (room.transform(reflect_points) if index % 2 else room).transform(
            make_transform(z=-2 * (index // 2) * length)
        )
        for index in range(1, MIRROR_BOUNCES - 2)
    ]
    end = far_mirror.transform(make_transform(z=-(len(copies) + 1) * length))
    return room.merge(*copies, end)


def _composite_screen(
    blank: RenderedView, opening: Opening, content: RenderedView
) -> tuple[RenderedView, Map]:
    """Show `content` on the screen. Also return the depicted depth: screen plus content depth."""
    (left, right), (bottom, top) = opening
    points, (rows, columns) = blank.viewpoint.unproject_depth(blank.depth), content.size
    pixels_per_metre = min(columns / (right - left), rows / (top - bottom))
    x = (columns - 1) / 2 + (points[..., 0] - (left + right) / 2) * pixels_per_metre
    y = (rows - 1) / 2 - (points[..., 1] - (bottom + top) / 2) * pixels_per_metre
    x, y = x.clip(0, columns - 1).astype(np.float32), y.clip(0, rows - 1).astype(np.float32)
    radiance = cv2.remap(content.radiance, x, y, cv2.INTER_LINEAR)
    depth = cv2.remap(content.depth, x, y, cv2.INTER_NEAREST)
    screen_mask = blank.gbuffer.get_label_mask("screen")
    gain = np.median(blank.radiance) / np.median(content.radiance)
    depicted = np.where(screen_mask, blank.depth + depth, blank.depth)
    return blank.blend_radiance(np.asarray(gain * radiance, np.float32), screen_mask), depicted
