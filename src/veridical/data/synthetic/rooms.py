"""Furnished rooms. A room is centred on x = 0, and spans z from 0 (front wall) to its length."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, product
from typing import Self

import numpy as np
from numpy.random import Generator

from veridical.core.arrays import Floats
from veridical.data.synthetic import furniture, materials, wall_fixtures
from veridical.data.synthetic.materials import Material, choose_item, make_solid
from veridical.data.synthetic.meshes import (
    Span,
    Transform,
    make_box,
    make_cylinder,
    make_quad,
    make_span,
    make_transform,
    make_xz_quad,
)
from veridical.data.synthetic.scene import PointLight, Scene, SceneObject, Viewpoint

Opening = tuple[Span, Span]
"""A rectangular hole in a wall: its x and y spans."""
FloorRect = tuple[Span, Span]
"""A rectangle on the floor: its x and z spans."""


@dataclass(frozen=True)
class RoomSpec:
    """A room's dimensions and materials."""

    width: float
    length: float
    height: float
    walls: Material
    floor: Material

    @classmethod
    def sample(cls, rng: Generator, width: Span = (3.6, 6), length: Span = (4.2, 7)) -> Self:
        """Sample dimensions within the `width` and `length` ranges, and materials."""
        floors = [
            lambda: materials.make_wood(rng, plank_count=10),
            lambda: materials.make_wood(rng, plank_count=7),
            lambda: materials.make_tiles(rng),
            lambda: materials.make_cloth(rng),
        ]
        walls = materials.make_bricks if rng.random() < 0.08 else materials.make_plaster
        x_size, z_size, y_size = (rng.uniform(*span) for span in (width, length, (2.45, 3)))
        return cls(x_size, z_size, y_size, walls(rng), choose_item(rng, floors)())


def compute_sightline(
    viewpoint: Viewpoint, half_width: float, *, max_distance: float = np.inf
) -> list[FloorRect]:
    """Return floor rectangles under the line of sight, up to `max_distance` or the target."""
    start, end = viewpoint.eye[::2], viewpoint.target[::2]
    fraction = min(1, max_distance / float(np.linalg.norm(end - start)))
    return [
        ((x - half_width, x + half_width), (z - 0.4, z + 0.4))
        for x, z in np.linspace(start, start + fraction * (end - start), 8)
    ]


def build_room(
    rng: Generator,
    spec: RoomSpec,
    *,
    clearance: Sequence[FloorRect] = (),
    front: Opening | None = None,
    back: Opening | None = None,
    brightness: float = 1,
    segments: int = 1,
) -> Scene:
    """Build a room with furniture and lights.

    Args:
        rng: The source of all random choices.
        spec: The dimensions and materials.
        clearance: Floor areas to keep free of objects.
        front: An opening in the front wall.
        back: An opening in the back wall, which must be centred.
        brightness: A multiplier for all lights.
        segments: Cells per side of the walls, floor and ceiling, for non-linear transforms. Above
            1, the room gets no panel light, which a transform could move outside it.
    """
    x, z = make_span(spec.width / 2), (0, spec.length)
    builder = _RoomBuilder(rng, spec, clearance, brightness)
    builder.objects += [
        SceneObject.create("floor", (spec.floor, [make_xz_quad(x, 0, z, segments=segments)])),
        SceneObject.create(
            "ceiling", (make_solid(0.8), [make_xz_quad(x, spec.height, z, segments=segments)])
        ),
    ]
    builder.add_ceiling_light(panel=segments == 1 and rng.random() < 0.5)
    if rng.random() < 0.85:
        builder.furnish_center()
    for span, transform, opening in [
        (x, make_transform(), front),
        (make_span(z[1] / 2), make_transform(x[0], 0, z[1] / 2, yaw=90), None),
        (make_span(z[1] / 2), make_transform(x[1], 0, z[1] / 2, yaw=-90), None),
        (x, make_transform(0, 0, z[1], yaw=180), back),
    ]:
        builder.objects.append(
            wall_fixtures.make_wall(spec.walls, span, spec.height, opening, segments).transform(
                transform
            )
        )
        free_spans = (
            [(span[0], opening[0][0] - 0.1), (opening[0][1] + 0.1, span[1])] if opening else [span]
        )
        for start, end in free_spans:
            boundaries = np.linspace(
                start, end, max(1, round((end - start) / rng.uniform(1.3, 2))) + 1
            )
            for bay in pairwise(boundaries):
                builder.furnish_bay(bay, transform)
    builder.scatter_objects()
    return Scene(tuple(builder.objects), tuple(builder.lights))


@dataclass
class _RoomBuilder:
    """The state of a room during furnishing."""

    rng: Generator
    spec: RoomSpec
    clearance: Sequence[FloorRect]
    brightness: float
    occupied: list[FloorRect] = field(default_factory=list)
    objects: list[SceneObject] = field(default_factory=list)
    lights: list[PointLight] = field(default_factory=list)
    window_count: int = 0

    def add_ceiling_light(self, *, panel: bool) -> None:
        rng, spec = self.rng, self.spec
        x = rng.uniform(-0.15, 0.15) * spec.width
        z = rng.uniform(0.35, 0.65) * spec.length
        tint = self._sample_tint()
        if panel:
            bottom = spec.height - 0.06
            emitter = make_solid(0.9 * tint, emission=self.brightness * rng.uniform(25, 45))
            diffuser = make_quad((x - 0.3, bottom - 0.002, z - 0.3), (0.6, 0, 0), (0, 0, 0.6))
            housing = make_box((x - 0.32, x + 0.32), (bottom, spec.height), (z - 0.32, z + 0.32))
            self.objects.append(
                SceneObject.create("lamp", (emitter, [diffuser]), (wall_fixtures.WHITE, [housing]))
            )
            strength = 0.8
        else:
            mount = make_cylinder(0.16, (spec.height - 0.07, spec.height)).transform(
                make_transform(x, 0, z)
            )
            self.objects.append(SceneObject.create("lamp", (wall_fixtures.WHITE, [mount])))
            strength = rng.uniform(3, 5)
        position = np.array([x, spec.height - 0.7, z])
        self.lights.append(PointLight(position, self.brightness * strength * tint))

    def furnish_center(self) -> None:
        rng, spec = self.rng, self.spec
        dining = rng.random() < 0.6
        width, depth = rng.uniform((1, 0.75), (1.6, 0.95)) * (1 if dining else 0.75)
        x = rng.uniform(-0.12, 0.12) * spec.width
        z = rng.uniform(0.35, 0.6) * spec.length
        transform = make_transform(x, 0, z, yaw=choose_item(rng, [0, 90]) + rng.normal(0, 6))
        table = furniture.make_table(rng, width, depth, 0.75 if dining else 0.42)
        if not self.place_object(
            table.transform(make_transform(z=-depth / 2)), transform, cluttered=True
        ):
            return
        chair = furniture.make_chair(rng).transform(make_transform(z=-0.22))
        if dining:
            for side, offset in product((-1, 1), (-0.25, 0.25)):
                yaw = 90 + 90 * side + rng.normal(0, 14)
                seat = chair.transform(
                    make_transform(offset * width, 0, side * (depth / 2 + 0.16), yaw=yaw)
                )
                if rng.random() < 0.8:
                    self.place_object(seat, transform, allow_overlap=True)
        if rng.random() < 0.5:
            rug = make_box(make_span(width / 2 + 0.4), (0, 0.012), make_span(depth / 2 + 0.35))
            self.objects.append(
                SceneObject.create("rug", (materials.make_cloth(rng), [rug.transform(transform)]))
            )

    def furnish_bay(self, bay: Span, wall_transform: Transform) -> None:
        """Fill a wall section with a tall object, or a low one below a window or picture."""
        rng, bay_width = self.rng, bay[1] - bay[0]
        width = bay_width * rng.uniform(0.7, 0.95)

        def to_world(points: Floats) -> Floats:
            return wall_transform(make_transform(sum(bay) / 2, 0, 0.002)(points))

        if bay_width < 0.7:
            return
        if rng.random() < 0.33:
            tall_factories: list[Callable[[], SceneObject]] = [
                lambda: furniture.make_bookshelf(rng, min(width, 1.3)),
                lambda: furniture.make_cabinet(rng, min(width, 1.5), rng.uniform(1.7, 2.1)),
            ]
            if bay_width > 1.1:
                tall_factories.append(lambda: wall_fixtures.make_door(rng))
            if self.place_object(choose_item(rng, tall_factories)(), to_world):
                return
        low_factories: list[Callable[[], SceneObject]] = [
            lambda: furniture.make_sofa(rng, width),
            lambda: furniture.make_cabinet(rng, width, rng.uniform(0.55, 0.9)),
            lambda: furniture.make_table(rng, width),
        ]
        if width > 1.1:
            low_factories.append(lambda: furniture.make_bed(rng, min(width, 1.7)))
        for _ in range(2):
            obj = choose_item(rng, low_factories)()
            if self.place_object(obj, to_world, cluttered=obj.label in ("table", "cabinet")):
                break
        if bay_width > 1.2 and self.window_count < 2 and rng.random() < 0.35:
            self.window_count += 1
            daylight = make_solid([0.76, 0.83, 0.9], emission=self.brightness * rng.uniform(3, 7))
            self.objects.append(
                wall_fixtures.make_window(rng, min(1.4, bay_width - 0.5), daylight).transform(
                    to_world
                )
            )
        elif rng.random() < 0.7:
            self.objects.append(wall_fixtures.make_picture(rng, width).transform(to_world))

    def scatter_objects(self) -> None:
        """Place free-standing objects at random unoccupied positions."""
        rng, spec = self.rng, self.spec
        candidates = [
            furniture.make_floor_lamp(
                rng, make_solid(0.9 * self._sample_tint(), emission=4 * self.brightness)
            ),
            furniture.make_chair(rng),
            *(furniture.make_plant(rng, rng.uniform(0.7, 1.3)) for _ in range(2)),
            *(furniture.make_carton(rng, rng.uniform(0.25, 0.5)) for _ in range(3)),
        ]
        for obj in candidates:
            for x, z, yaw in rng.uniform((-0.5, 0, 0), (0.5, 1, 360), (3, 3)):
                if self.place_object(
                    obj, make_transform(x * spec.width, 0, z * spec.length, yaw=yaw)
                ):
                    break

    def place_object(
        self,
        obj: SceneObject,
        transform: Transform,
        *,
        cluttered: bool = False,
        allow_overlap: bool = False,
    ) -> bool:
        """Add `obj` unless it collides or leaves the room, and return whether it was added.

        `cluttered` puts small objects on top. `allow_overlap` lets it overlap other objects.
        """
        placed = obj.transform(transform)
        (left, _, near), (right, _, far) = placed.bounds
        inside = max(-left, right) <= self.spec.width / 2 and near >= 0 and far <= self.spec.length
        blocked = self.clearance if allow_overlap else [*self.clearance, *self.occupied]
        if not inside or any(
            left < x[1] and x[0] < right and near < z[1] and z[0] < far for x, z in blocked
        ):
            return False
        self.objects.append(placed)
        self.occupied.append(((left, right), (near, far)))
        if cluttered:
            (left, _, near), (right, top, far) = obj.bounds
            for x in np.arange(left + 0.18, right - 0.15, 0.3):
                if self.rng.random() < 0.6:
                    z, yaw = self.rng.uniform((near + 0.14, 0), (far - 0.14, 360))
                    trinket = furniture.make_trinket(self.rng).transform(
                        make_transform(x, top, z, yaw=yaw)
                    )
                    self.objects.append(trinket.transform(transform))
        return True

    def _sample_tint(self) -> Floats:
        return np.asarray(np.array([1, 0.85, 0.65]) ** self.rng.uniform(0.1, 1))
