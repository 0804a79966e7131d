"""`model.flip`: test-time averaging with the horizontally flipped image, for any depth model."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from veridical.core.arrays import Map
from veridical.core.model_types import Frame, Prediction, Request


def predict_with_flip(
    predict: Callable[[Sequence[Request]], list[Prediction]], requests: Sequence[Request]
) -> list[Prediction]:
    """Return, for each frame, the mean of its prediction and its flipped copy's, flipped back."""
    predictions = predict([*requests, *map(_flip_request, requests)])
    frame_count = len(predictions) // 2
    return [*map(_average_predictions, predictions[:frame_count], predictions[frame_count:])]


def _flip_request(request: Request) -> Request:
    return replace(request, frames=tuple(map(_flip_frame, request.frames)))


def _flip_frame(frame: Frame) -> Frame:
    image, camera = np.ascontiguousarray(frame.image[:, ::-1]), frame.camera
    return Frame(image, replace(camera, cx=image.shape[1] - 1 - camera.cx) if camera else None)


def _average_predictions(original: Prediction, flipped: Prediction) -> Prediction:
    first, second = original.focal_pixels, flipped.focal_pixels
    return Prediction(
        _average_maps(original.values, flipped.values),
        original.output,
        (first + second) / 2 if first and second else first,
        {name: _average_maps(array, flipped.maps[name]) for name, array in original.maps.items()},
    )


def _average_maps(original: Map, flipped: Map) -> Map:
    return (original + flipped[:, ::-1]) / np.float32(2)
