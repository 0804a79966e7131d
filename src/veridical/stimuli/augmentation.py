"""Training augmentations that preserve scene geometry."""

import cv2
import numpy as np
from numpy.random import Generator

from veridical.core.arrays import Image, Size


def sample_crop_window(size: Size, min_scale: float, rng: Generator) -> tuple[slice, slice]:
    """Sample a crop with the aspect ratio of `size`, and at least `min_scale` of its sides."""
    sides = np.rint(rng.uniform(min_scale, 1) * np.array(size)).astype(int)
    top, left = rng.integers(size - sides, endpoint=True)
    return slice(top, top + sides[0]), slice(left, left + sides[1])


def apply_photometric_jitter(image: Image, strength: float, rng: Generator) -> Image:
    """Randomise white balance, gamma, saturation, blur and noise. A `strength` of 0 is a no-op."""
    if not strength:
        return image
    gamma, saturation, *gains = np.exp(strength * rng.normal(0, [0.2, 0.3, 0.07, 0.07, 0.07]))
    blur_sigma, noise_sigma = strength * rng.uniform(0.01, [1, 5])
    curves = 255 * np.linspace(0, 1, 256)[:, None, None] ** gamma * gains
    tone_mapped = cv2.LUT(image, curves.astype(np.float32))
    color_matrix = saturation * np.eye(3) + (1 - saturation) / 3
    blurred = cv2.GaussianBlur(cv2.transform(tone_mapped, color_matrix), (0, 0), blur_sigma)
    noise = rng.standard_normal(image.shape, np.float32)
    return np.asarray(cv2.addWeighted(blurred, 1, noise, noise_sigma, 0, dtype=cv2.CV_8U))
