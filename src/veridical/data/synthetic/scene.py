"""The scene graph: objects, lights and viewpoints."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from veridical.core.arrays import Floats, Map, Size
from veridical.core.camera import Camera
from veridical.data.synthetic.materials import Material
from veridical.data.synthetic.meshes import Mesh, Transform
from veridical.geometry.projection import make_rigid_transform
from veridical.geometry.resampling import get_size

LABELS = (
    "unlabelled", "wall", "floor", "ceiling", "road", "pavement", "building", "door", "window",
    "picture", "mirror", "glass", "screen", "panel", "frame", "sofa", "chair", "table", "bed",
    "cabinet", "bookshelf", "lamp", "plant", "rug", "box", "vase", "books", "mask", "car", "tree",
    "pole", "towel", "curtain", "toilet",
)  # fmt: skip
BACKGROUND_LABELS = frozenset(LABELS[:6])
"""Labels that have no instance id."""

Part = tuple[Mesh, Material]


@dataclass(frozen=True, eq=False)
class SceneObject:
    """An object or a structural element of a scene.

    Attributes:
        label: One of `LABELS`.
        parts: Its meshes, each with a material.
    """

    label: str
    parts: tuple[Part, ...]

    @classmethod
    def create(cls, label: str, *groups: tuple[Material, Iterable[Mesh]]) -> Self:
        """Create an object from `(material, meshes)` groups."""
        return cls(label, tuple((mesh, material) for material, meshes in groups for mesh in meshes))

    @property
    def bounds(self) -> Floats:
        """The minimum and maximum corners of the axis-aligned bounding box, (2, 3)."""
        points = np.concatenate([mesh.vertices for mesh, _ in self.parts])
        return np.array([points.min(axis=0), points.max(axis=0)])

    def transform(self, transform: Transform) -> Self:
        """Return a copy with `transform` applied to every vertex."""
        return replace(
            self, parts=tuple((m.transform(transform), material) for m, material in self.parts)
        )


@dataclass(frozen=True, eq=False)
class PointLight:
    """A point light: its position and RGB intensity, each (3,)."""

    position: Floats
    intensity: Floats


@dataclass(frozen=True, eq=False)
class Daylight:
    """Sky radiance, sun irradiance and the direction in which sunlight travels, each (3,)."""

    sky: Floats
    sun: Floats
    direction: Floats


@dataclass(frozen=True, eq=False)
class Scene:
    """Objects and lights. Instance ids count `objects` from 1, so counterparts add theirs last."""

    objects: tuple[SceneObject, ...]
    lights: tuple[PointLight, ...] = ()
    daylight: Daylight | None = None

    def merge(self, *others: SceneObject | Self) -> Self:
        """Return a copy with the objects and point lights of `others` appended."""
        scenes = [item if isinstance(item, Scene) else Scene((item,)) for item in (self, *others)]
        return replace(
            self,
            objects=tuple(obj for scene in scenes for obj in scene.objects),
            lights=tuple(light for scene in scenes for light in scene.lights),
        )

    def transform(self, transform: Transform) -> Self:
        """Return a copy with `transform` applied to every object and point light."""
        lights = [
            replace(light, position=transform(light.position[None])[0]) for light in self.lights
        ]
        objects = [obj.transform(transform) for obj in self.objects]
        return replace(self, objects=tuple(objects), lights=tuple(lights))


@dataclass(frozen=True, eq=False)
class Viewpoint:
    """A pinhole camera with no roll.

    Attributes:
        eye: The camera position, (3,).
        target: A point on the optical axis, (3,).
        fov_degrees: The horizontal field of view.
    """

    eye: Floats
    target: Floats
    fov_degrees: float

    @classmethod
    def from_orbit(
        cls,
        target: ArrayLike,
        *,
        distance: float,
        azimuth: float,
        height: float,
        fov_degrees: float,
    ) -> Self:
        """Look at `target` from a horizontal `distance`, at `azimuth` degrees from +z to +x."""
        x, _, z = point = np.asarray(target, float)
        radians = np.radians(azimuth)
        eye = np.array([x + distance * np.sin(radians), height, z + distance * np.cos(radians)])
        return cls(eye, point, fov_degrees)

    @classmethod
    def make_pair(
        cls, target: ArrayLike, *, azimuths: tuple[float, float], **orbit: float
    ) -> tuple[Self, Self]:
        """Return viewpoints at two `azimuths`. `orbit` is passed to `from_orbit`."""
        first, second = (cls.from_orbit(target, azimuth=azimuth, **orbit) for azimuth in azimuths)
        return first, second

    @property
    def pose(self) -> Floats:
        """Camera to world, with x right, y down and z forward, (4, 4)."""
        forward = self.target - self.eye
        right = np.cross(forward, [0, 1, 0])
        axes = np.array([right, np.cross(forward, right), forward])
        return make_rigid_transform(axes.T / np.linalg.norm(axes, axis=1), self.eye)

    def get_camera(self, size: Size) -> Camera:
        """Return the intrinsics for an image of `size`."""
        return Camera.from_field_of_view(self.fov_degrees, size)

    def unproject_depth(self, depth: Map) -> Floats:
        """Unproject z `depth`, (H, W), to world points, (H, W, 3)."""
        y, x = np.indices(size := get_size(depth))
        to_world = self.pose[:3, :3] @ np.linalg.inv(self.get_camera(size).matrix)
        return np.asarray(np.dstack([x * depth, y * depth, depth]) @ to_world.T + self.eye)
