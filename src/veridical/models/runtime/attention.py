"""Attention for a vision tower in bf16 on a CPU, where torch's fused kernel is as slow as fp32."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from uuid import uuid4

import torch
import transformers
from torch import Tensor

MIN_TOKENS, QUERIES_PER_CHUNK = 256, 1024


def compute_attention_by_head(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """Attend one head at a time, so that the scores fit the cache. Inputs are (N, heads, T, d)."""
    mask = args[0] if args else kwargs.get("attention_mask")
    is_causal = kwargs.get("is_causal", getattr(module, "is_causal", True))
    if mask is not None or is_causal or query.shape != key.shape or query.shape[2] < MIN_TOKENS:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        output, weights = sdpa_attention_forward(module, query, key, value, *args, **kwargs)
        return output, weights
    scaled = query * (kwargs.get("scaling") or query.shape[-1] ** -0.5)
    heads = zip(*(x.contiguous().flatten(0, 1) for x in (scaled, key, value)), strict=True)
    chunks = [
        (rows @ k.T).softmax(-1) @ v for q, k, v in heads for rows in q.split(QUERIES_PER_CHUNK)
    ]
    return torch.cat(chunks).view(*query.shape[:3], -1).transpose(1, 2).contiguous(), None


@contextmanager
def register_attention() -> Iterator[str]:
    """Register the per-head attention with transformers inside the context, and yield its name."""
    name = f"by_head_{uuid4().hex}"  # Unique, since the lifetimes of two runners can overlap.
    functions, masks = transformers.AttentionInterface, transformers.AttentionMaskInterface
    functions.register(name, compute_attention_by_head)
    masks.register(name, masks()["sdpa"])
    try:
        yield name
    finally:
        # transformers has no `unregister`, and ignores a mask function that is registered locally.
        del functions._global_mapping[name], masks._global_mapping[name]
