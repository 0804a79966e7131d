"""Materials with procedural textures. Colours are linear RGB."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from veridical.core.arrays import Floats, Map
from veridical.data.builtin import get_builtin_image
from veridical.geometry.resampling import resize

TEXTURE_SIZE = 256
GAMMA = 2.2
ARTWORK_IMAGES = ("astronaut", "cat", "coffee", "rocket")
V, U = np.mgrid[:TEXTURE_SIZE, :TEXTURE_SIZE] / TEXTURE_SIZE


@dataclass(frozen=True, eq=False)
class Material:
    """A surface material.

    Attributes:
        albedo: A constant reflectance, (3,), or a texture, (H, W, 3).
        tile_size: The side of one texture repeat, in UV units.
        bsdf: Lambertian ("diffuse") or perfectly specular ("mirror").
        emission: The emitted radiance, as a multiple of `albedo`.
    """

    albedo: Floats
    tile_size: float = 1.0
    bsdf: Literal["diffuse", "mirror"] = "diffuse"
    emission: float = 0.0


def choose_item[Item](rng: Generator, items: Sequence[Item]) -> Item:
    """Return a uniformly sampled element of `items`."""
    return items[int(rng.integers(len(items)))]


def make_solid(color: ArrayLike, *, emission: float = 0) -> Material:
    """Make an untextured material from an RGB `color` or a grey level."""
    return Material(np.full(3, color, float), emission=emission)


def sample_color(rng: Generator, max_saturation: float, value_range: tuple[float, float]) -> Floats:
    """Sample a colour from HSV ranges, (3,). Hues are mostly warm, as in typical homes."""
    hue_angle = rng.normal(0.08, 0.05) if rng.random() < 0.55 else rng.random()
    hsv = hue_angle % 1, rng.uniform(0.1, 1) * max_saturation, rng.uniform(*value_range)
    return np.asarray(np.array(colorsys.hsv_to_rgb(*hsv)) ** GAMMA)


def make_noise(rng: Generator, row_count: int, column_count: int) -> Map:
    """Make smooth tileable noise by upsampling a random grid to the texture size."""
    coarse = np.tile(rng.standard_normal((row_count, column_count), np.float32), (3, 3))
    fine = cv2.resize(coarse, (3 * TEXTURE_SIZE, 3 * TEXTURE_SIZE), interpolation=cv2.INTER_CUBIC)
    return np.asarray(fine[TEXTURE_SIZE:-TEXTURE_SIZE, TEXTURE_SIZE:-TEXTURE_SIZE], np.float32)


def _make_textured(color: ArrayLike, shade: ArrayLike, tile_size: float) -> Material:
    return Material((np.asarray(shade)[..., None] * color).clip(0.01, 0.9), tile_size)


def make_plaster(rng: Generator) -> Material:
    """Make a paint or wallpaper material."""
    shade = 1 + 0.012 * make_noise(rng, 5, 5) + 0.015 * make_noise(rng, 90, 90)
    if rng.random() < 0.2:
        shade *= 1 - 0.16 * (U * 8 % 1 < 0.4)
    return _make_textured(sample_color(rng, 0.3, (0.72, 0.92)), shade, 1.5)


def make_wood(rng: Generator, *, plank_count: int = 0) -> Material:
    """Make a wood material, with `plank_count` planks per repeat, or seamless if that is 0."""
    color = np.array([1, rng.uniform(0.42, 0.62), rng.uniform(0.14, 0.34)])
    shade = 1 + 0.1 * make_noise(rng, 50, 3) + 0.06 * make_noise(rng, 128, 8)
    if plank_count:
        shade = shade * _make_pattern(rng, plank_count, 1, joint=0.06, sigma=0.16, grout=0.45)
    return _make_textured(color * rng.uniform(0.1, 0.5), shade, 1.4)


def make_tiles(rng: Generator, *, tile_size: float = 1.6) -> Material:
    """Make a material of square tiles or paving."""
    shade = _make_pattern(rng, 4, 4, joint=0.03, sigma=0.06, grout=0.5, staggered=False)
    shade *= 1 + 0.04 * make_noise(rng, 24, 24)
    return _make_textured(sample_color(rng, 0.2, (0.5, 0.85)), shade, tile_size)


def make_bricks(rng: Generator) -> Material:
    """Make a brick material."""
    shade = _make_pattern(rng, 16, 6, joint=0.14, sigma=0.2, grout=1.6)
    color = np.array([1, rng.uniform(0.35, 0.8), rng.uniform(0.25, 0.5)])
    return _make_textured(color * rng.uniform(0.2, 0.4), shade, 1.5)


def make_cloth(rng: Generator) -> Material:
    """Make a plain, striped or checked fabric material."""
    shade = 1 + 0.07 * make_noise(rng, 128, 128) + 0.05 * make_noise(rng, 9, 9)
    for coordinate in (U, V):
        if rng.random() < 0.25:
            shade *= 1 - 0.35 * (coordinate * 5 % 1 < 0.3)
    return _make_textured(sample_color(rng, 0.48, (0.3, 0.8)), shade, 0.8)


def make_mottled(rng: Generator, color: ArrayLike, strength: float, tile_size: float) -> Material:
    """Make a material with multi-octave noise, such as asphalt or foliage."""
    octaves = sum(make_noise(rng, count, count) for count in (6, 30, 100))
    return _make_textured(color, np.exp(strength * octaves), tile_size)


def make_artwork(rng: Generator) -> Material:
    """Make a wall picture's material: a built-in image, or colour bands."""
    if rng.random() < 0.5:
        image = get_builtin_image(choose_item(rng, ARTWORK_IMAGES)).load().image
        return Material(0.02 + 0.8 * (resize(image, (TEXTURE_SIZE, TEXTURE_SIZE)) / 255) ** GAMMA)
    colors = np.array([sample_color(rng, 0.8, (0.3, 0.9)) for _ in range(6)])
    bands = 6 * V + rng.uniform(0.2, 1.5) * make_noise(rng, 3, 3)
    return Material(colors[bands.astype(int) % 6])


def _make_pattern(
    rng: Generator,
    row_count: int,
    column_count: int,
    *,
    joint: float,
    sigma: float,
    grout: float,
    staggered: bool = True,
) -> Floats:
    """Return the shading of a tiled pattern. `joint` is a fraction of the row height."""
    row = (V * row_count).astype(int)
    column = (U * column_count + staggered * rng.random(row_count)[row]) % column_count
    tile_shades = 1 + sigma * rng.standard_normal((row_count, column_count))
    is_joint = (V * row_count % 1 < joint) | (column % 1 < joint * column_count / row_count)
    return np.where(is_joint, grout, tile_shades[row, column.astype(int)])
