"""Segment Anything's automatic masks, as in transformers' `mask-generation` pipeline.

That pipeline requires torchvision, and upsamples every mask before it filters them by score.
"""

import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import PIL.Image
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from veridical.core.arrays import Map, Mask, Size
from veridical.core.model_options import SegmenterOptions
from veridical.core.model_types import Backend, SegmentationOutput, SegmentationRequest
from veridical.geometry.resampling import get_size
from veridical.metrics.segments import merge_masks
from veridical.models.adapters.hf_depth_runner import open_checkpoint
from veridical.models.base import Runner
from veridical.models.runtime.global_state import isolate_loading
from veridical.models.runtime.quantization import get_dtype
from veridical.models.runtime.torch_runner import NetworkRunner
from veridical.models.runtime.transforms import describe_processor

MIN_PREDICTED_IOU, MIN_STABILITY, MAX_BOX_IOU = 0.88, 0.95, 0.7
CPU_POINTS_PER_BATCH, GPU_POINTS_PER_BATCH = 4, 64
"""Small batches of points keep the decoder's activations in the CPU cache."""


class _SamInput(NamedTuple):
    pixels: Tensor
    resized_size: Tensor
    image_size: Size


class _Encoder(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder = model.vision_encoder

    def forward(self, batch: Tensor) -> tuple[Tensor]:
        return (self.encoder(batch).last_hidden_state,)


class SamRunner(Runner[SegmentationRequest, SegmentationOutput]):
    """Encodes an image once, and decodes masks for each point of a grid."""

    def __init__(self, directory: Path, backend: Backend, options: SegmenterOptions) -> None:
        self._points_per_side = options.points_per_side
        is_cpu = backend.device == "cpu"
        self._points_per_batch = CPU_POINTS_PER_BATCH if is_cpu else GPU_POINTS_PER_BATCH
        self._device, self._dtype = torch.device(str(backend.device)), get_dtype(backend)
        with isolate_loading():
            self._processor, self._model = open_checkpoint(
                transformers.SamModel, transformers.AutoImageProcessor, directory, options
            )
            self.parameter_count = sum(weight.numel() for weight in self._model.parameters())
            self.preprocessing = describe_processor(self._processor)
            for module in self._model.children():
                if module is not self._model.vision_encoder:
                    module.to(self._device)
            blank = SegmentationRequest.from_image(np.zeros((48, 64, 3), np.uint8))
            options = options.model_copy(update={"batch_size": 1})
            example = self.preprocess(blank).pixels
            self._encoder = NetworkRunner(_Encoder(self._model), backend, options, example)
        self.stream_count = self._encoder.stream_count

    def preprocess(self, request: SegmentationRequest) -> _SamInput:
        image = request.frame.image
        inputs = self._processor(images=PIL.Image.fromarray(image), return_tensors="pt")
        return _SamInput(inputs["pixel_values"][0], inputs["reshaped_input_sizes"], get_size(image))

    def forward(self, batch: Sequence[_SamInput]) -> list[Map]:
        ((pixels, resized_size, size),) = batch
        ((embedding,),) = self._encoder.forward([pixels])
        masks = list(self._decode_masks(embedding.to(self._device), resized_size, size))
        boxes = [(x, y, width - 1, height - 1) for _, _, (x, y, width, height) in masks]
        indices = cv2.dnn.NMSBoxes(boxes, [score for _, score, _ in masks], 0, MAX_BOX_IOU)
        return [merge_masks((_unpack_mask(masks[index][0], size) for index in indices), size)]

    @torch.inference_mode()
    def _decode_masks(
        self, embedding: Tensor, resized_size: Tensor, size: Size
    ) -> Iterator[tuple[NDArray[np.uint8], float, Sequence[int]]]:
        """Yield the packed bits, score and box of each mask that passes both thresholds."""
        fractions = (torch.arange(self._points_per_side) + 0.5) / self._points_per_side
        grid = torch.cartesian_prod(fractions, fractions) * resized_size[0]
        for points in torch.split(grid.flip(1).to(self._device), self._points_per_batch):
            with torch.autocast(self._device.type, self._dtype, self._dtype != torch.float32):
                result = self._model(image_embeddings=embedding, input_points=points[None, :, None])
            is_confident = result.iou_scores.float() > MIN_PREDICTED_IOU
            scores = result.iou_scores[is_confident]
            for coarse_logits, score in zip(result.pred_masks[is_confident], scores, strict=True):
                (logits,) = self._processor.post_process_masks(
                    [coarse_logits.float()[None, None]], [size], resized_size, binarize=False
                )
                if (logits > 1).count_nonzero() > MIN_STABILITY * (logits > -1).count_nonzero():
                    mask = (logits[0, 0] > 0).cpu().numpy()
                    yield np.packbits(mask), float(score), cv2.boundingRect(mask.view(np.uint8))

    def postprocess(self, raw: Map, request: SegmentationRequest) -> SegmentationOutput:
        return SegmentationOutput(raw)

    def abandon_call(self, thread: threading.Thread) -> None:
        self._encoder.abandon_call(thread)

    def close(self) -> None:
        self._encoder.close()


def _unpack_mask(bits: NDArray[np.uint8], size: Size) -> Mask:
    return np.unpackbits(bits, count=size[0] * size[1]).reshape(size).view(np.bool_)
