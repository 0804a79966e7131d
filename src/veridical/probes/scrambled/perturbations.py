"""Other kinds of false edge, which test whether a defence generalises beyond the standard one."""

import io
import math
from typing import Literal

import cv2
import numpy as np
import PIL.Image

from veridical.core.arrays import Image, Mask
from veridical.core.errors import NotApplicable
from veridical.data.sample import Sample
from veridical.probes.scrambled.stimulus import ScramblingOptions
from veridical.stimuli import controls, edges

Perturbation = Literal[
    "scrambled", "faint", "strong", "thin", "wide", "bright", "soft", "compressed", "painted",
    "shadow", "prolonged", "occluder",
]  # fmt: skip

DARKNESS_FACTORS = {"faint": 0.4, "strong": 1.6, "bright": -1.0}
SOFT_SIGMA, SHADOW_SIGMA, SHADOW_ATTENUATION = 0.8, 1.5, 0.6
PAINT_COLOR = np.array([220, 60, 40], np.uint8)
JPEG_QUALITY = 75


def apply_perturbation(
    sample: Sample, options: ScramblingOptions, kind: Perturbation
) -> tuple[Image, Mask]:
    """Return the image with false edges of `kind`, (H, W, 3), and their pixels, (H, W)."""
    mask = make_perturbation_mask(sample, options, kind)
    image = _draw_edges(sample.image, mask, options.darkness * DARKNESS_FACTORS.get(kind, 1), kind)
    if np.array_equal(image, sample.image):
        raise NotApplicable(f"was not changed by the {kind} perturbation")
    return image, mask


def make_perturbation_mask(sample: Sample, options: ScramblingOptions, kind: Perturbation) -> Mask:
    """Return the pixels on which false edges of `kind` are drawn, (H, W)."""
    strokes = options.get_stimuli(sample).strokes
    area = int(np.count_nonzero(strokes))
    match kind:
        case "thin":
            return ~edges.thicken_lines(~strokes)
        case "wide":
            return edges.thicken_lines(edges.thicken_lines(strokes))
        case "prolonged":
            max_length = options.translation * math.sqrt(strokes.size)
            return controls.draw_line_extensions(sample.image, area, max_length)
        case "occluder":
            return controls.draw_blobs(sample.size, area, sample.make_rng("occluder"))
    return strokes


def _draw_edges(image: Image, mask: Mask, darkness: float, kind: Perturbation) -> Image:
    if kind == "painted":
        return np.where(mask[..., None], PAINT_COLOR, image)
    if kind in ("soft", "shadow"):
        sigma = SOFT_SIGMA if kind == "soft" else SHADOW_SIGMA
        opacity = np.asarray(cv2.GaussianBlur(mask.astype(np.float32), (0, 0), sigma), np.float32)
        if kind == "soft":
            return edges.darken_pixels(image, opacity, darkness)
        return np.asarray(np.rint(image * (1 - SHADOW_ATTENUATION * opacity[..., None])), np.uint8)
    darkened = edges.darken_pixels(image, mask, darkness)
    if kind == "compressed":
        PIL.Image.fromarray(darkened).save(buffer := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
        return np.asarray(PIL.Image.open(buffer))
    return darkened
