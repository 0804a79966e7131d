"""The pre- and post-processing of a transformers depth model, shared by audits and tuning."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

import cv2
import numpy as np
import PIL.Image
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from veridical.core.arrays import Image, Size
from veridical.core.errors import ModelFailure
from veridical.core.model_options import InputOptions
from veridical.core.model_types import Preprocessing
from veridical.geometry.resampling import get_size
from veridical.models.runtime.preprocessing import (
    compute_letterbox_window,
    letterbox_image,
    preprocess_image,
)

MAX_ASPECT_RATIO = 16
"""The limit where the aspect ratio is kept, since attention is quadratic in the longer side."""


@dataclass(frozen=True)
class ResizeRecipe:
    """How an architecture's authors resize when they evaluate it. None of them pads.

    Attributes:
        size_rule: "exact" ignores the aspect ratio. "lower_bound" keeps it and covers the nominal
            size. "minimal" keeps it and matches the side that needs less scaling.
        multiple_of: Each side of the input is rounded to a multiple of this.
        input_interpolation: OpenCV's cubic, or torch's bilinear with aligned corners.
        output_interpolation: torch's bicubic, or its bilinear with aligned corners.
    """

    size_rule: Literal["exact", "lower_bound", "minimal"]
    multiple_of: int
    input_interpolation: Literal["cubic", "bilinear"]
    output_interpolation: Literal["bicubic", "bilinear"]

    def compute_input_size(self, image_size: Size, nominal_size: Size) -> Size:
        """Return the network's input size, (rows, columns).

        >>> RECIPES["depth_anything"].compute_input_size((375, 750), (518, 518))
        (518, 1036)
        """
        scales = np.divide(nominal_size, image_size)
        if self.size_rule != "exact":
            if max(image_size) > MAX_ASPECT_RATIO * min(image_size):
                raise ModelFailure(f"cannot take an aspect ratio above {MAX_ASPECT_RATIO}:1")
            is_cover = self.size_rule == "lower_bound"
            scales[:] = scales.max() if is_cover else scales[np.abs(1 - scales).argmin()]
        multiples = np.round(scales * image_size / self.multiple_of).clip(min=1)
        if self.size_rule == "lower_bound":
            multiples = np.maximum(multiples, np.ceil(np.divide(nominal_size, self.multiple_of)))
        return int(multiples[0]) * self.multiple_of, int(multiples[1]) * self.multiple_of


RECIPES = {
    # isl-org/ZoeDepth: evaluate.py, whose "eval" configuration leaves force_keep_ar off.
    "zoedepth": ResizeRecipe("exact", 32, "bilinear", "bilinear"),
    # DepthAnything/Depth-Anything-V2: infer_image. Version 1 does not align the output's corners.
    "depth_anything": ResizeRecipe("lower_bound", 14, "cubic", "bilinear"),
    # isl-org/DPT: run_monodepth.py.
    "dpt": ResizeRecipe("minimal", 32, "cubic", "bicubic"),
}


class Transform(ABC):
    """Converts an image to a network's input, and the network's output to a prediction."""

    def __init__(self, processor: Any, size: Size | None = None) -> None:
        """Use a checkpoint's image processor, at its nominal input size unless `size` is given."""
        self._processor, self._size = processor, size

    @property
    def _nominal_size(self) -> Size:
        return self._size or (self._processor.size["height"], self._processor.size["width"])

    @abstractmethod
    def describe_settings(self) -> dict[str, Any]:
        """Return the settings, for `run.json`."""

    @abstractmethod
    def preprocess(self, image: Image) -> Tensor:
        """Convert a uint8 RGB image, (H, W, 3), to a float32 input, (3, h, w)."""

    @abstractmethod
    def postprocess(
        self, depth: Tensor, field_of_view: Tensor | None, image_size: Size
    ) -> tuple[Tensor, Tensor | None]:
        """Convert one image's outputs, differentiably.

        Args:
            depth: The raw prediction, (1, h, w).
            field_of_view: In degrees, (1,), if the network estimates it.
            image_size: The image's rows and columns.

        Returns:
            A 2D map that covers the image, and the focal length in pixels if there is one.
        """


def make_transform(
    processor: Any, model_type: str, preprocessing: Preprocessing, size: Size | None = None
) -> Transform:
    """Return the transform that `model.preprocessing` selects for an architecture."""
    if preprocessing == "authors":
        return _AuthorsTransform(processor, size, RECIPES[model_type])
    transform_class = _LetterboxTransform if preprocessing == "paper" else _ProcessorTransform
    return transform_class(processor, size)


def describe_processor(processor: Any) -> dict[str, Any]:
    """Return a processor's name and settings, for `run.json`."""
    return {"processor": type(processor).__name__, **json.loads(processor.to_json_string())}


class _ProcessorTransform(Transform):
    def describe_settings(self) -> dict[str, Any]:
        return describe_processor(self._processor)

    def preprocess(self, image: Image) -> Tensor:
        size = self._size
        overrides = {"size": {"height": size[0], "width": size[1]}} if size else {}
        inputs = self._processor(PIL.Image.fromarray(image), return_tensors="pt", **overrides)
        pixels: Tensor = inputs["pixel_values"][0]
        return pixels

    def postprocess(
        self, depth: Tensor, field_of_view: Tensor | None, image_size: Size
    ) -> tuple[Tensor, Tensor | None]:
        outputs = SimpleNamespace(predicted_depth=depth, field_of_view=field_of_view)
        # Positional: it is `source_sizes` for ZoeDepth, which removes its padding, and
        # `target_sizes` for the others. Depth Pro needs it to return metres.
        (result,) = self._processor.post_process_depth_estimation(outputs, [image_size])
        return result["predicted_depth"], result.get("focal_length")


class _AuthorsTransform(Transform):
    """The authors' resizing, with the checkpoint's nominal size and channel statistics."""

    def __init__(self, processor: Any, size: Size | None, recipe: ResizeRecipe) -> None:
        super().__init__(processor, size)
        self._recipe = recipe
        statistics = (processor.image_mean, processor.image_std)
        self._mean, self._std = (
            torch.tensor(values if processor.do_normalize else identity).float().view(-1, 1, 1)
            for values, identity in zip(statistics, (0, 1), strict=True)
        )

    def describe_settings(self) -> dict[str, Any]:
        return {
            "processor": "authors",
            "size": self._nominal_size,
            "keep_aspect_ratio": self._recipe.size_rule != "exact",
            "image_mean": self._processor.image_mean,
            "image_std": self._processor.image_std,
            **vars(self._recipe),
        }

    def preprocess(self, image: Image) -> Tensor:
        size = self._recipe.compute_input_size(get_size(image), self._nominal_size)
        values = image / np.float32(255)
        if self._recipe.input_interpolation == "cubic":
            resized = cv2.resize(values, size[::-1], interpolation=cv2.INTER_CUBIC)
            pixels = torch.from_numpy(resized).permute(2, 0, 1)
        else:
            batch = torch.from_numpy(np.ascontiguousarray(values)).permute(2, 0, 1)[None]
            pixels = interpolate(batch, size, mode="bilinear", align_corners=True)[0]
        return ((pixels - self._mean) / self._std).contiguous()

    def postprocess(
        self, depth: Tensor, field_of_view: Tensor | None, image_size: Size
    ) -> tuple[Tensor, None]:
        mode = self._recipe.output_interpolation
        resized = interpolate(depth[None], image_size, mode=mode, align_corners=mode == "bilinear")
        return resized[0, 0], None


class _LetterboxTransform(Transform):
    """Appendix I.4 of Geometric Collapse. Black padding and cropping it are our assumptions."""

    def describe_settings(self) -> dict[str, Any]:
        return {"processor": "centre padding", "size": self._nominal_size, "normalise": "imagenet"}

    def preprocess(self, image: Image) -> Tensor:
        padded = letterbox_image(image, self._nominal_size)
        return torch.from_numpy(preprocess_image(padded, InputOptions(normalise="imagenet")))

    def postprocess(
        self, depth: Tensor, field_of_view: Tensor | None, image_size: Size
    ) -> tuple[Tensor, None]:
        window = compute_letterbox_window(image_size, (depth.shape[1], depth.shape[2]))
        return depth[0][window], None
