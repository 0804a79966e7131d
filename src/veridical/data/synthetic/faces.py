"""A textured face in relief on a square board, centred on the origin in the plane z = 0."""

import numpy as np
from numpy.random import Generator

from veridical.core.arrays import Floats
from veridical.data.synthetic.materials import Material, U, V, sample_color
from veridical.data.synthetic.meshes import make_grid
from veridical.data.synthetic.scene import SceneObject

BOARD_HALF_SIZE = 0.33
GRID_SIZE = 110


def make_mask(rng: Generator) -> SceneObject:
    """Make a convex face, about twice life size."""
    half_face = rng.uniform((0.165, 0.23), (0.195, 0.26))
    eye_x, nose_height, mouth_radius = rng.uniform((0.36, 0.04, 0.26), (0.44, 0.06, 0.36))

    def map_to_face(u: Floats, v: Floats) -> tuple[Floats, Floats, Floats]:
        """Return |x| and y in face half-sizes, and a weight that is 0 outside the outline."""
        x = np.abs(2 * u - 1) * BOARD_HALF_SIZE / half_face[0]
        y = (1 - 2 * v) * BOARD_HALF_SIZE / half_face[1]
        return x, y, (1 - (x * (1 - 0.14 * y)) ** 2 - y**2).clip(min=0)

    def make_blob(center_x: float, center_y: float, radius_x: float, radius_y: float) -> Floats:
        return np.asarray(
            np.exp(-(((x - center_x) / radius_x) ** 2) - ((y - center_y) / radius_y) ** 2)
        )

    u, v = np.meshgrid(*[np.linspace(0, 1, GRID_SIZE)] * 2)
    x, y, inside = map_to_face(u, v)
    bumps = [
        (nose_height, make_blob(0, -0.16, 0.15, 0.12)),
        (0.03, make_blob(0, 0.04, 0.1, 0.22)),
        (0.014, make_blob(0.17, -0.22, 0.08, 0.06)),
        (-0.03, make_blob(eye_x, 0.17, 0.24, 0.13)),
        (0.014, make_blob(eye_x, 0.16, 0.14, 0.07)),
        (0.012, make_blob(eye_x, 0.34, 0.3, 0.07)),
        (0.014, make_blob(0.5, -0.16, 0.24, 0.18)),
        (0.018, make_blob(0, -0.44, mouth_radius, 0.04)),
        (0.02, make_blob(0, -0.54, 0.8 * mouth_radius, 0.045)),
        (0.02, make_blob(0, -0.78, 0.25, 0.12)),
    ]
    relief = 0.14 * inside**0.65 + (inside > 0) * sum(height * blob for height, blob in bumps)
    points = np.dstack([(2 * u - 1) * BOARD_HALF_SIZE, (1 - 2 * v) * BOARD_HALF_SIZE, relief])

    x, y, inside = map_to_face(U, V)
    skin = np.array([0.8, 0.52, 0.4]) ** rng.uniform(0.7, 2.6)
    hair = np.array([0.04, 0.025, 0.02])
    texture = np.where(inside[..., None] > 0, skin, sample_color(rng, 0.5, (0.25, 0.6)))
    for color, region in [
        (hair, (inside > 0) & (y > 0.72 - 0.35 * x**2)),
        (hair, make_blob(eye_x, 0.35, 0.21, 0.028) > 0.37),
        (hair, make_blob(eye_x, 0.17, 0.17, 0.058) > 0.37),
        ((0.8, 0.8, 0.78), make_blob(eye_x, 0.16, 0.155, 0.05) > 0.37),
        (sample_color(rng, 0.7, (0.15, 0.4)), make_blob(eye_x, 0.165, 0.07, 0.05) > 0.37),
        (0.25 * skin, make_blob(0.09, -0.27, 0.045, 0.02) > 0.37),
        (skin * (0.75, 0.35, 0.4), make_blob(0, -0.49, mouth_radius, 0.075) > 0.37),
        (0.15 * skin, make_blob(0, -0.485, mouth_radius, 0.01) > 0.37),
    ]:
        texture[region] = color
    # Keep UVs strictly between 0 and 1, where the texture would wrap around.
    return SceneObject.create(
        "mask", (Material(texture), [make_grid(points, 0.002 + 0.996 * np.dstack([u, v]))])
    )
