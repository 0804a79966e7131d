"""Calls vision-language models that need their authors' own code.

This file also runs in the models' own environments, so it must not import Veridical. Each loader
returns a model whose `llm` is its language model, and a function that generates a response.
"""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch

Generate = Callable[[PIL.Image.Image, str, Sequence[Sequence[int]]], str]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@contextlib.contextmanager
def capture_hidden_states(decoder: Any, pooling: str) -> Iterator[list[Any]]:
    """Collect a decoder's last hidden state at each step, pooled over its tokens, each (width,).

    The first is the prompt's.
    """
    states: list[Any] = []

    def record_state(module: Any, inputs: Any, outputs: Any) -> None:
        tokens = outputs[0][0].float()
        states.append(tokens.mean(0) if pooling == "mean" else tokens[-1].clone())

    hook = decoder.register_forward_hook(record_state)
    try:
        yield states
    finally:
        hook.remove()


def load(
    family: str,
    device: str,
    precision: str,
    weights: str,
    max_tokens: int = 256,
    pooling: str = "mean",
) -> Callable[..., Any]:
    """Load a model of `family`. Its function returns the fields of a `TextOutput`."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    model, generate = LOADERS[family](weights, device, DTYPES[precision], max_tokens)

    def predict(image: Any, prompt: str, regions: Sequence[Sequence[int]]) -> tuple[str, bool, Any]:
        with torch.no_grad(), capture_hidden_states(model.llm.get_decoder(), pooling) as states:
            text = generate(PIL.Image.fromarray(image), prompt, regions)
        return text, len(states) >= max_tokens, states[0].cpu().numpy() if states else None

    return predict


def _load_minicpm(
    weights: str, device: str, dtype: torch.dtype, max_tokens: int
) -> tuple[Any, Generate]:
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(weights, attn_implementation="sdpa", trust_remote_code=True)
    model = model.to(device, dtype).eval()
    tokenizer = AutoTokenizer.from_pretrained(weights, trust_remote_code=True)
    # Without sampling, its default is beam search with a repetition penalty.
    greedy = {"sampling": False, "num_beams": 1, "repetition_penalty": 1.0}

    def generate(image: PIL.Image.Image, prompt: str, regions: object) -> str:
        message = {"role": "user", "content": [image, prompt]}
        return str(
            model.chat(
                image=None, msgs=[message], tokenizer=tokenizer, max_new_tokens=max_tokens, **greedy
            )
        )

    return model, generate


def _load_vila(
    weights: str, device: str, dtype: torch.dtype, max_tokens: int
) -> tuple[Any, Generate]:
    """Load VILA, whose code always selects CUDA and fp16."""
    import llava

    model = llava.load(weights)
    greedy = model.default_generation_config
    greedy.update(do_sample=False, num_beams=1, max_new_tokens=max_tokens)

    def generate(image: PIL.Image.Image, prompt: str, regions: object) -> str:
        return str(model.generate_content([image, prompt], generation_config=greedy))

    return model, generate


def _load_spatial_rgpt(
    weights: str, device: str, dtype: torch.dtype, max_tokens: int
) -> tuple[Any, Generate]:
    """Load SpatialRGPT, which takes a mask for each region and Depth Anything's depth image."""
    from llava.eval import eval_spatial

    depth_model = eval_spatial.get_depth_predictor()
    tokenizer, model, processor, _ = eval_spatial.load_pretrained_model(
        weights, "SpatialRGPT", None
    )
    model.to(dtype=dtype)
    mask_processor = copy.deepcopy(processor)
    vars(mask_processor).update(do_normalize=False, do_convert_rgb=False, rescale_factor=1.0)
    is_padded = getattr(model.config, "image_aspect_ratio", None) == "pad"

    def make_mask(box: Sequence[int], image: PIL.Image.Image) -> Any:
        mask = np.zeros((image.height, image.width), np.uint8)
        mask[box[1] : box[3], box[0] : box[2]] = 1
        mask = eval_spatial.pad_to_square(mask) if is_padded else mask
        return mask_processor.preprocess(mask[None], return_tensors="pt")["pixel_values"][0]

    def generate(image: PIL.Image.Image, prompt: str, regions: Sequence[Sequence[int]]) -> str:
        pattern = r"Region\[(\d)\]"
        masks = [make_mask(regions[int(number)], image) for number in re.findall(pattern, prompt)]
        conversation = eval_spatial.conv_templates["llama_3"].copy()
        conversation.append_message(
            conversation.roles[0], "<image>\n" + re.sub(pattern, "<mask> <depth>", prompt)
        )
        conversation.append_message(conversation.roles[1], None)
        tokens = eval_spatial.tokenizer_image_token(
            conversation.get_prompt(),
            tokenizer,
            eval_spatial.IMAGE_TOKEN_INDEX,
            return_tensors="pt",
        )
        depth = PIL.Image.fromarray(eval_spatial.get_depth_map(np.asarray(image), *depth_model))
        images, depths = (
            eval_spatial.process_images([source], processor, model.config).to(model.device, dtype)
            for source in (image, depth)
        )
        response = model.generate(
            tokens[None].to(model.device),
            images=images,
            depths=depths,
            masks=[torch.vstack(masks).to(model.device, dtype)],
            do_sample=False,
            max_new_tokens=max_tokens,
        )
        text = str(tokenizer.decode(response[0], skip_special_tokens=True))
        return text.strip().removesuffix(conversation.sep).strip()

    return model, generate


LOADERS = {"minicpm-v": _load_minicpm, "vila": _load_vila, "spatial-rgpt": _load_spatial_rgpt}
