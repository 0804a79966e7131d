"""Random number generators seeded by image content, independent of name, order and size."""

import zlib

import cv2
import numpy as np

from veridical.core.arrays import Image
from veridical.geometry.resampling import resize


def compute_perceptual_hash(image: Image) -> int:
    """Compute a 20-bit difference hash of `image` from a 5x5 grid of mean grey levels.

    Unlike a hash of the exact pixels, it is nearly always equal for a resized or re-encoded copy,
    which therefore gets the same stimuli.
    """
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)
    # The non-zero threshold stops rounding error from flipping bits in flat regions.
    bits = np.diff(resize(gray, (5, 5)), axis=1) > 1.5
    return int.from_bytes(np.packbits(bits).tobytes())


def make_stimulus_rng(image_hash: int, seed: int, purpose: str) -> np.random.Generator:
    """Create the generator for one perceptual `image_hash`, `seed` and type of stimulus.

    Probes that pass the same `purpose` generate the same stimulus and share its forward pass.
    """
    return np.random.default_rng([seed, image_hash, zlib.crc32(purpose.encode())])
