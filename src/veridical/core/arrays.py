"""Array type aliases and helpers.

Shapes and sizes are always (rows, columns). Points are always (x, y), with pixel centres at integer
coordinates.
"""

import numpy as np
from numpy.typing import NDArray

type Image = NDArray[np.uint8]
"""RGB, (H, W, 3)."""

type Map = NDArray[np.float32]
"""One value per pixel, (H, W)."""

type Mask = NDArray[np.bool_]
"""True on the selected pixels, (H, W)."""

type Values = NDArray[np.float32]
"""Pixel values of a map, in any shape."""

type Floats = NDArray[np.float64]
"""Double-precision values, in any shape."""

type Size = tuple[int, int]
"""(rows, columns)."""

type Box = tuple[int, int, int, int]
"""(left, top, right, bottom) in pixels. `right` and `bottom` are exclusive."""


BLOCK_SIZE = 2**16


def split_into_blocks(length: int, width: int = 1) -> list[slice]:
    """Split an axis into slices that fit in the CPU cache, given `width` elements per index.

    On a 24-megapixel map, allocating full-size temporaries takes longer than the arithmetic.
    """
    step = max(1, BLOCK_SIZE // max(width, 1))
    return [slice(start, start + step) for start in range(0, length, step)]


def normalize_min_max(values: Map) -> Map:
    """Normalise non-constant `values` to [0, 1], which removes their scale and shift."""
    shifted = values - values.min()
    return np.asarray(np.divide(shifted, shifted.max(), out=shifted), np.float32)
