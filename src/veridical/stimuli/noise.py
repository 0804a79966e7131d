"""Energy-matched high-pass noise: the control for Scrambled Edges (section 3.2)."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from veridical.core.arrays import Image, Size

BLUR_SIGMA = 5.0
MATCH_TOLERANCE = 0.001


def compute_energy(perturbed: Image, clean: Image) -> float:
    """Compute the RMS of `perturbed - clean`, as a fraction of the intensity range."""
    return cv2.norm(perturbed, clean, cv2.NORM_L2) / math.sqrt(clean.size) / 255


def generate_high_pass_noise(size: Size, rng: np.random.Generator) -> NDArray[np.float32]:
    """Return white noise minus its Gaussian blur, with unit RMS, (H, W, 3).

    The colour channels are independent. The paper does not specify this.
    """
    noise = rng.standard_normal((*size, 3), dtype=np.float32)
    noise -= cv2.GaussianBlur(noise, (0, 0), BLUR_SIGMA)
    noise *= math.sqrt(noise.size) / cv2.norm(noise, cv2.NORM_L2)
    return noise


def add_noise(image: Image, noise: NDArray[np.float32], amplitude: float) -> Image:
    """Add `noise` scaled by `amplitude` of the intensity range, round and clip (equation 4)."""
    return np.asarray(cv2.addWeighted(image, 1, noise, 255 * amplitude, 0, dtype=cv2.CV_8U))


def add_matched_noise(image: Image, noise: NDArray[np.float32], target: float) -> Image:
    """Add `noise` so that the perturbation has the `target` energy after rounding and clipping.

    Clipping removes about 10 % of the amplitude on typical images, which would weaken the control.
    A `target` near 1 is unreachable: check the result with `compute_energy`.
    """
    amplitude, lower, upper = target, 0.0, math.inf
    for _ in range(24):
        noisy = add_noise(image, noise, amplitude)
        actual = compute_energy(noisy, image)
        if abs(actual - target) <= MATCH_TOLERANCE * target:
            break
        lower, upper = (amplitude, upper) if actual < target else (lower, amplitude)
        # Energy is nearly proportional to amplitude. Where rounding dominates, bisect instead.
        estimate = amplitude * target / max(actual, target / 2)
        is_reliable = lower < estimate < upper and (upper == math.inf or target > 1 / 255)
        amplitude = estimate if is_reliable else (lower + upper) / 2
    return noisy
