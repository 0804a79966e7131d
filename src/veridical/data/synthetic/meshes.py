"""Triangle mesh primitives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from veridical.core.arrays import Floats

Span = tuple[float, float]
Transform = Callable[[Floats], Floats]
"""Maps points, (N, 3), to points, (N, 3). It need not be linear."""


@dataclass(frozen=True, eq=False)
class Mesh:
    """A triangle mesh. Faces that share vertices are smooth-shaded.

    Attributes:
        vertices: Positions, (N, 3).
        faces: Vertex indices, (M, 3).
        uvs: Texture coordinates, (N, 2), in metres unless the primitive states otherwise.
    """

    vertices: Floats
    faces: NDArray[np.intp]
    uvs: Floats

    def transform(self, transform: Transform) -> Self:
        """Return a copy with `transform` applied to the vertices. UVs are unchanged."""
        return replace(self, vertices=transform(self.vertices))


def merge_meshes(meshes: Sequence[Mesh]) -> Mesh:
    """Concatenate `meshes` into one."""
    offsets = np.cumsum([0, *(len(mesh.vertices) for mesh in meshes[:-1])])
    return Mesh(
        np.concatenate([mesh.vertices for mesh in meshes]),
        np.concatenate([mesh.faces + offset for mesh, offset in zip(meshes, offsets, strict=True)]),
        np.concatenate([mesh.uvs for mesh in meshes]),
    )


def make_transform(x: float = 0, y: float = 0, z: float = 0, *, yaw: float = 0) -> Transform:
    """Return a rotation by `yaw` degrees (from +z towards +x), followed by a translation."""
    cosine, sine = np.cos(np.radians(yaw)), np.sin(np.radians(yaw))
    rotation = np.array([[cosine, 0, sine], [0, 1, 0], [-sine, 0, cosine]])
    return lambda points: points @ rotation.T + (x, y, z)


def make_grid(points: Floats, uvs: Floats) -> Mesh:
    """Triangulate a grid of `points`, (rows, columns, 3), with `uvs`, (rows, columns, 2)."""
    index = np.arange(points.shape[0] * points.shape[1]).reshape(points.shape[:2])
    a, b, c, d = index[:-1, :-1], index[:-1, 1:], index[1:, 1:], index[1:, :-1]
    faces = np.stack([a, b, c, a, c, d], axis=-1).reshape(-1, 3)
    return Mesh(points.reshape(-1, 3), faces, uvs.reshape(-1, 2))


def make_quad(
    corner: ArrayLike, u_edge: ArrayLike, v_edge: ArrayLike, *, segments: int = 1
) -> Mesh:
    """Make a rectangle with normal `u_edge` × `v_edge` and `segments` cells per side."""
    edges = np.array([u_edge, v_edge], float)
    fractions = np.dstack(np.meshgrid(*[np.linspace(0, 1, segments + 1)] * 2))
    points = np.asarray(corner, float) + fractions @ edges
    # UVs are measured from the world origin, so that textures are continuous across quads.
    return make_grid(points, points @ (edges / np.linalg.norm(edges, axis=1, keepdims=True)).T)


def make_xy_quad(x: Span, y: Span, z: float, *, segments: int = 1) -> Mesh:
    """Make a rectangle with normal +z."""
    return make_quad((x[0], y[0], z), (x[1] - x[0], 0, 0), (0, y[1] - y[0], 0), segments=segments)


def make_xz_quad(x: Span, y: float, z: Span, *, segments: int = 1) -> Mesh:
    """Make a rectangle with normal +y."""
    return make_quad((x[0], y, z[1]), (x[1] - x[0], 0, 0), (0, 0, z[0] - z[1]), segments=segments)


def make_textured_quad(x: Span, y: Span, z: float) -> Mesh:
    """Make a rectangle with normal +z and UVs from 0 to 1."""
    return replace(make_xy_quad(x, y, z), uvs=np.array([[0, 1], [1, 1], [0, 0], [1, 0]], float))


def make_box(x: Span, y: Span, z: Span) -> Mesh:
    """Make an axis-aligned box."""
    u_edge, v_edge = (0, 0, z[0] - z[1]), (0, y[1] - y[0], 0)
    faces = [make_xy_quad(x, y, face_z) for face_z in z] + [
        make_xz_quad(x, face_y, z) for face_y in y
    ]
    return merge_meshes(faces + [make_quad((face_x, y[0], z[1]), u_edge, v_edge) for face_x in x])


def revolve_profile(profile: Sequence[tuple[float, float]], *, side_count: int = 14) -> Mesh:
    """Revolve a `profile` of (radius, height) points about the y axis."""
    radii, heights = np.array(profile, float).T[..., None]
    angles = np.linspace(0, 2 * np.pi, side_count + 1)
    x, y, z = np.broadcast_arrays(radii * np.sin(angles), heights, radii * np.cos(angles))
    return make_grid(np.dstack([x, y, z]), np.dstack([0 * y + angles * radii.max(), y]))


def make_cylinder(radius: float, y: Span) -> Mesh:
    """Make a vertical cylinder with a top cap."""
    return revolve_profile([(radius, y[0]), (radius, y[1]), (0.97 * radius, y[1]), (1e-4, y[1])])


def make_rounded_box(x: Span, y: Span, z: Span, *, roundness: float = 0.25) -> Mesh:
    """Make a superellipsoid: a box as `roundness` tends to 0, and an ellipsoid at 1."""
    longitude, latitude = np.meshgrid(np.linspace(-np.pi, np.pi, 25), np.linspace(-1.57, 1.57, 13))
    sphere = np.dstack(
        [
            np.cos(latitude) * np.sin(longitude),
            np.sin(latitude),
            np.cos(latitude) * np.cos(longitude),
        ]
    )
    low, high = np.array([x, y, z]).T
    unit_shape = sphere / np.linalg.norm(sphere, 2 / roundness, axis=2, keepdims=True)
    points = (low + high + unit_shape * (high - low)) / 2
    uvs = np.dstack([points[..., 0] + points[..., 2], points[..., 1] + points[..., 2]])
    return make_grid(points, uvs)


def make_span(half_width: float) -> Span:
    """Return the span from `-half_width` to `half_width`."""
    return -half_width, half_width
