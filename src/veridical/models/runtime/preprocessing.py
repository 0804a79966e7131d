"""Pre- and post-processing for models that have no image processor."""

from typing import Any

import cv2
import numpy as np
import PIL.Image
from numpy.typing import NDArray

from veridical.core.arrays import Image, Size
from veridical.core.model_options import InputOptions, ModelOptions
from veridical.geometry.resampling import get_size

MEAN_AND_STD = {
    "none": ((0.0,) * 3, (1.0,) * 3),
    "half": ((0.5,) * 3, (0.5,) * 3),
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "bytes": ((0.0,) * 3, (1 / 255,) * 3),
}


def preprocess_image(image: Image, options: InputOptions) -> NDArray[np.float32]:
    """Resize and normalise `image` according to `options`, to float32 (3, h, w)."""
    step = options.multiple_of
    rows, columns = (max(1, round(side / step)) * step for side in options.size or get_size(image))
    mean, std = MEAN_AND_STD[options.normalise]
    shift, scale = np.array([options.mean or mean, options.std or std], np.float32)
    values = (resize_antialiased(image, (rows, columns)) / np.float32(255) - shift) / scale
    channels = values.transpose(2, 0, 1)
    return np.ascontiguousarray(channels[::-1] if options.channels == "bgr" else channels)


def upsample_output(values: NDArray[Any], size: Size, options: InputOptions) -> NDArray[Any]:
    """Upsample `values` to `size` if `options` select bicubic. The engine does bilinear itself."""
    if options.upsampling == "bilinear" or values.squeeze().ndim != 2:
        return values
    return cv2.resize(
        values.squeeze().astype(np.float32), size[::-1], interpolation=cv2.INTER_CUBIC
    )


def describe_input_options(options: InputOptions) -> dict[str, Any]:
    """Describe the preprocessing for `run.json`."""
    names = InputOptions.model_fields.keys() - ModelOptions.model_fields.keys()
    return options.model_dump(include=names, exclude_none=True)


def resize_antialiased(image: Image, size: Size) -> Image:
    """Resize with antialiased bilinear interpolation, as torchvision and transformers do."""
    return np.asarray(PIL.Image.fromarray(image).resize(size[::-1], PIL.Image.Resampling.BILINEAR))


def compute_letterbox_window(size: Size, canvas: Size) -> tuple[slice, slice]:
    """Return the slices that an image of `size` fills when scaled to fit `canvas` and centred.

    >>> compute_letterbox_window((480, 640), (384, 384))
    (slice(48, 336, None), slice(0, 384, None))
    """
    factor = min(canvas[0] / size[0], canvas[1] / size[1])
    rows, columns = (max(1, round(side * factor)) for side in size)
    top, left = (canvas[0] - rows) // 2, (canvas[1] - columns) // 2
    return slice(top, top + rows), slice(left, left + columns)


def letterbox_image(image: Image, canvas: Size) -> Image:
    """Centre `image` on a black canvas, scaled to fit with its aspect ratio preserved."""
    padded = np.zeros((*canvas, 3), np.uint8)
    window = padded[compute_letterbox_window(get_size(image), canvas)]
    window[:] = resize_antialiased(image, get_size(window))
    return padded
