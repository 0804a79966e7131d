"""Runs a transformers image-text model with greedy decoding."""

import copy
import math
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
import transformers

from veridical.core.arrays import Image
from veridical.core.errors import InputError
from veridical.core.model_options import ChatOptions
from veridical.core.model_types import Backend, TextOutput, VlmRequest
from veridical.models.adapters.hf_depth_runner import open_checkpoint
from veridical.models.base import Runner
from veridical.models.replica_pool import ReplicaPool
from veridical.models.runtime.attention import register_attention
from veridical.models.runtime.global_state import (
    isolate_loading,
    set_torch_threads,
    suppress_logging,
)
from veridical.models.runtime.quantization import get_dtype, quantize
from veridical.models.runtime.torch_runner import count_cpu_streams
from veridical.models.runtime.transforms import describe_processor
from veridical.models.standalone.vlm_loaders import capture_hidden_states

TILING_FLAGS = ("do_image_splitting", "crop_to_patches")
GREEDY_DECODING = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}


class HfVlmRunner(Runner[VlmRequest, TextOutput]):
    """Runs at batch size 1, because batching changes greedy responses in half precision."""

    def __init__(self, directory: Path, backend: Backend, options: ChatOptions) -> None:
        self._options, self._device = options, torch.device(str(backend.device))
        self._dtype, self._tokenizer_lock = get_dtype(backend), threading.Lock()
        with isolate_loading():
            self._processor, model = open_checkpoint(
                transformers.AutoModelForImageTextToText,
                transformers.AutoProcessor,
                directory,
                options,
                self._dtype,
            )
        if not self._processor.chat_template:
            raise InputError(f"{directory} has no chat template, so it cannot be prompted")
        model.to(self._device).eval()
        quantize(model, backend)
        self.parameter_count = sum(weight.numel() for weight in model.parameters())

        image_processor = self._processor.image_processor
        flags = [name for name in TILING_FLAGS if hasattr(image_processor, name)]
        if options.tiling is not None and not flags:
            raise InputError(f"model.tiling does not apply to a {type(image_processor).__name__}")
        self._tiling = {} if options.tiling is None else dict.fromkeys(flags, options.tiling)
        self.preprocessing = describe_processor(image_processor) | self._tiling

        # Some models hold state between decoding steps, so streams share only the parameters.
        def copy_layers(_: object) -> Any:
            return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})

        core_count = torch.get_num_threads()
        self.stream_count = count_cpu_streams(core_count) if backend.device == "cpu" else 1
        with ExitStack() as stack:
            stack.enter_context(suppress_logging())
            stack.enter_context(set_torch_threads(core_count // self.stream_count))
            if (backend.device, backend.precision) == ("cpu", "bf16"):
                attention_name = stack.enter_context(register_attention())
                model.set_attn_implementation({"vision_config": attention_name})
            model.generation_config.update(
                **GREEDY_DECODING, temperature=None, top_p=None, top_k=None
            )
            self._replicas = ReplicaPool(map(copy_layers, range(self.stream_count)), copy_layers)
            self._exit_stack = stack.pop_all()

    def preprocess(self, request: VlmRequest) -> Any:
        image = _pad_for_center_crop(request.frame.image, self._processor.image_processor)
        # Pixtral's template reads `content`, and the others read `text`.
        prompt = {"type": "text", "text": request.prompt, "content": request.prompt}
        message = {"role": "user", "content": [{"type": "image"}, prompt]}
        with self._tokenizer_lock:  # A fast tokenizer is not thread-safe.
            text = self._processor.apply_chat_template([message], add_generation_prompt=True)
            bos_token = self._processor.tokenizer.bos_token
            inputs = self._processor(
                text=text,
                images=[PIL.Image.fromarray(image)],
                add_special_tokens=not (bos_token and text.startswith(bos_token)),
                return_tensors="pt",
                **self._tiling,
            )
        return inputs.to(self._dtype)

    @torch.inference_mode()
    def forward(self, batch: Sequence[Any]) -> list[TextOutput]:
        (inputs,), max_tokens = batch, self._options.max_tokens
        with (
            self._replicas.lease() as model,
            capture_hidden_states(model.get_decoder(), self._options.pooling) as states,
        ):
            tokens = model.generate(**inputs.to(self._device), max_new_tokens=max_tokens)[0]
        new_tokens = tokens[inputs["input_ids"].shape[1] :].tolist()
        has_eos = new_tokens[-1] in np.ravel(model.generation_config.eos_token_id)
        with self._tokenizer_lock:
            text = self._processor.decode(new_tokens, skip_special_tokens=True)
        is_truncated = len(new_tokens) >= max_tokens and not has_eos
        return [TextOutput(text.strip(), is_truncated, states[0].cpu().numpy())]

    def abandon_call(self, thread: threading.Thread) -> None:
        self._replicas.reclaim(thread)

    def close(self) -> None:
        self._exit_stack.close()
        del self._replicas


def _pad_for_center_crop(image: Image, processor: Any) -> Image:
    """Pad `image` if `processor` centre-crops, as LLaVA 1.5's does, so that no marker is lost."""
    uses_tiles = getattr(processor, "image_grid_pinpoints", None)
    if uses_tiles or not getattr(processor, "do_center_crop", False):
        return image
    crop_fraction = min(1.0, processor.crop_size["height"] / processor.size["shortest_edge"])
    side = math.ceil(max(image.shape[:2]) / crop_fraction)
    canvas = np.full((side, side, 3), np.round(255 * np.array(processor.image_mean)), np.uint8)
    top, left = (side - image.shape[0]) // 2, (side - image.shape[1]) // 2
    canvas[top : top + image.shape[0], left : left + image.shape[1]] = image
    return canvas
