"""The methods that `repair` evaluates, applied to the input image or to the prediction."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from veridical.core.arrays import Image, Map, Mask
from veridical.repairs import baselines, guard

InputMethod = Literal["input-oracle", "input-inpainting", "blur", "dark-strokes", "guard"]
OutputMethod = Literal[
    "output-oracle", "output-inpainting", "multi-scale-smoothing", "edge-consistency", "combined"
]
Method = InputMethod | OutputMethod

ORACLE_METHODS: tuple[Method, ...] = (
    "input-oracle", "input-inpainting", "output-oracle", "output-inpainting",
)  # fmt: skip
BLIND_METHODS: tuple[Method, ...] = (
    "multi-scale-smoothing", "edge-consistency", "combined", "blur", "dark-strokes", "guard",
)  # fmt: skip
INPUT_METHODS = frozenset(get_args(InputMethod))


@dataclass(frozen=True, eq=False)
class DefenseInput:
    """An image to defend, and what only the oracle methods may read.

    Attributes:
        image: The model's input, (H, W, 3).
        clean_image: The unperturbed image, (H, W, 3).
        mask: Where the two differ, with a margin, (H, W).
    """

    image: Image
    clean_image: Image
    mask: Mask


def repair_image(method: Method, inputs: DefenseInput) -> tuple[Image, Mask]:
    """Apply one of `INPUT_METHODS`. Return the repaired image and the detected pixels."""
    image, mask = inputs.image, inputs.mask
    if method == "input-oracle":
        return np.where(mask[..., None], inputs.clean_image, image), mask
    if method == "input-inpainting":
        return baselines.inpaint_image(image, mask), mask
    if method == "blur":
        return baselines.blur_image(image), np.zeros_like(mask)
    detected = (
        guard.review(image).quarantined if method == "guard" else baselines.find_dark_strokes(image)
    )
    return guard.inpaint_bands(image, detected), detected


def repair_prediction(
    method: Method, inputs: DefenseInput, values: Map, clean_values: Map
) -> tuple[Map, Mask]:
    """Apply an output method to `values` in [0, 1]. Return the result and the detected pixels."""
    if method == "output-oracle":  # Equation 7.
        return np.where(inputs.mask, clean_values, values), inputs.mask
    detected = np.zeros_like(inputs.mask)
    if method != "multi-scale-smoothing":
        is_oracle = method == "output-inpainting"
        detected = (
            inputs.mask if is_oracle else baselines.find_inconsistent_edges(inputs.image, values)
        )
        values = baselines.inpaint_prediction(values, detected)
    if method in ("multi-scale-smoothing", "combined"):
        values = baselines.smooth_multiscale(values)
    return values, detected
