"""Denoising and tone mapping of path-traced radiance."""

from itertools import product

import cv2
import numpy as np

from veridical.core.arrays import Image, Map, Values
from veridical.data.synthetic.materials import GAMMA
from veridical.data.synthetic.renderer import AuxiliaryBuffers
from veridical.geometry.resampling import get_size, resize

A_TROUS_STEPS = (1, 2, 4, 8)
NORMAL_TOLERANCE, PLANE_TOLERANCE, LIGHT_TOLERANCE = 0.12, 0.008, 1.6
MAX_FIREFLY_RATIO = 1.8
BLUR_SIGMA, SENSOR_NOISE = 0.55, 1.0
MIDDLE_GRAY = 0.27


def denoise_radiance(noisy: Values, auxiliary: AuxiliaryBuffers, median_depth: float) -> Values:
    """Return denoised radiance, (H, W, 3): filtered illumination times full-resolution albedo.

    `noisy` is radiance at half the resolution of `auxiliary`. `median_depth` scales the distance
    at which two surfaces count as distinct.
    """
    albedo = auxiliary.albedo + np.float32(0.005)
    positions = auxiliary.positions / np.float32(PLANE_TOLERANCE * median_depth)
    coarse_albedo, coarse_normals, coarse_positions = (
        resize(buffer, get_size(noisy)) for buffer in (albedo, auxiliary.normals, positions)
    )
    guide = _stack_channels(auxiliary.normals, positions)
    coarse_guide = _stack_channels(coarse_normals, coarse_positions)
    light = _filter_a_trous(_clamp_fireflies(noisy, coarse_albedo), coarse_albedo, coarse_guide)
    return albedo * _upsample_light(light, coarse_guide, guide).transpose(1, 2, 0)


def _filter_a_trous(radiance: Values, albedo: Values, guide: Values) -> Values:
    """Return radiance / albedo, (3, h, w), by Dammertz et al.'s edge-avoiding à-trous filter.

    The two are filtered separately: their rays differ, so their ratio is noisy at every edge.
    """
    sums, (rows, columns) = _stack_channels(radiance, albedo), get_size(radiance)
    for index, step in enumerate(A_TROUS_STEPS):
        light = sums[:3].sum(axis=0) / sums[3:].sum(axis=0)
        log_light = np.log(light + 0.1 * np.median(light) + 1e-6) / (LIGHT_TOLERANCE * 0.45**index)
        total, weights = sums.copy(), np.ones((rows, columns), np.float32)
        # The weight of a pixel pair is computed once and applied in both directions.
        for dy, dx in [(0, step), (step, 0), (step, step), (step, -step)]:
            top, bottom = _get_shifted_slices(rows, dy)
            left, right = _get_shifted_slices(columns, dx)
            first, second = (..., top, left), (..., bottom, right)
            light_cost = (log_light[first] - log_light[second]) ** 2
            cost = _compute_cost(guide[first], guide[second]) + light_cost
            weight = np.exp(-cost.clip(max=50)) * (0.5 if dy and dx else 0.7)
            for target, source in [(first, second), (second, first)]:
                total[target] += weight * sums[source]
                weights[target] += weight
        sums = total / weights
    return sums[:3] / sums[3:]


def _upsample_light(light: Values, coarse_guide: Values, fine_guide: Values) -> Values:
    """Upsample illumination, (3, h, w), by 2 with a geometry-guided joint bilateral filter."""
    rows, columns = light.shape[1:]
    padded = np.pad(np.vstack([light, coarse_guide]), [(0, 0), (1, 1), (1, 1)], mode="edge")
    result = np.empty((3, *fine_guide.shape[1:]), np.float32)
    for dy, dx in product(range(2), repeat=2):
        guide = np.ascontiguousarray(fine_guide[:, dy::2, dx::2])
        total, weights = np.zeros_like(light), np.zeros_like(light[0])
        for y, x in product(range(3), repeat=2):
            neighbor = padded[:, y : y + rows, x : x + columns]
            squared_distance = (y - 0.75 - dy / 2) ** 2 + (x - 0.75 - dx / 2) ** 2
            cost = _compute_cost(guide, neighbor[3:]).clip(max=30)
            weight = np.exp(-cost - 1.5 * squared_distance)
            total += weight * neighbor[:3]
            weights += weight
        result[:, dy::2, dx::2] = total / weights
    return result


def _compute_cost(first: Values, second: Values) -> Map:
    """Return the dissimilarity of two maps of normals and positions, each (6, h, w)."""
    delta = first - second
    return _dot(delta[:3], delta[:3]) / NORMAL_TOLERANCE + _dot(first[:3], delta[3:]) ** 2


def _stack_channels(*buffers: Values) -> Values:
    """Concatenate (H, W, 3) `buffers` in channels-first order."""
    return np.ascontiguousarray(np.dstack(buffers).transpose(2, 0, 1))


def compute_exposure(radiance: Values) -> Values:
    """Return the per-channel gain of auto exposure and white balance, (3,)."""
    log_average = np.exp(np.log(radiance[::4, ::4] + 1e-3).mean(axis=(0, 1)))
    return np.asarray(MIDDLE_GRAY / (log_average.mean() ** 0.7 * log_average**0.3), np.float32)


def tone_map_radiance(radiance: Values, exposure: Values) -> Image:
    """Tone map to uint8, with lens blur and sensor noise that depends only on the image size."""
    mapped = (1 - np.exp(-radiance * exposure)) ** np.float32(1 / GAMMA)
    contrasted = mapped + 0.35 * mapped * (1 - mapped) * (2 * mapped - 1)
    noise = np.random.default_rng(0).standard_normal((*radiance.shape[:2], 1), np.float32)
    levels = 255 * cv2.GaussianBlur(contrasted, (0, 0), BLUR_SIGMA) + SENSOR_NOISE * noise
    return np.asarray(levels.round().clip(0, 255), np.uint8)


def _clamp_fireflies(radiance: Values, albedo: Values) -> Values:
    """Clamp pixels that a rare path made far brighter than every neighbouring patch."""
    light = radiance.sum(axis=2) / albedo.sum(axis=2) + np.float32(1e-6)
    limit = cv2.morphologyEx(light, cv2.MORPH_OPEN, np.ones((2, 2), np.uint8))
    limit = MAX_FIREFLY_RATIO * cv2.dilate(limit, np.ones((3, 3), np.uint8))
    return np.asarray(radiance * np.minimum(1, limit / light)[..., None], np.float32)


def _dot(first: Values, second: Values) -> Map:
    return np.asarray(np.einsum("cij,cij->ij", first, second))


def _get_shifted_slices(length: int, shift: int) -> tuple[slice, slice]:
    """Return the slices of the indices that have a neighbour at `shift`, and of the neighbours."""
    head, tail = slice(max(0, length - abs(shift))), slice(abs(shift), length)
    return (head, tail) if shift >= 0 else (tail, head)
