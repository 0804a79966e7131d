"""Calls research models through their authors' own libraries.

This file also runs in the models' own environments, so it must not import Veridical. Each loader
returns a function from an RGB image, its camera and a seed to a map and the focal length in pixels
that the map assumes, or None.
"""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

Predict = Callable[[Any, Any, int], tuple[Any, Any]]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def load(family: str, device: str, precision: str, **settings: Any) -> Callable[..., Any]:
    """Load a model of `family`, and return its function wrapped in seeding and autocast."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    predict = LOADERS[family](device, DTYPES[precision], **settings)
    uses_autocast = precision != "fp32" and family in {"midas", "depthfm"}

    def predict_seeded(image: Any, camera: Any = None, seed: int | None = None) -> tuple[Any, Any]:
        autocast: Any = contextlib.nullcontext()
        if uses_autocast:
            autocast = torch.autocast(torch.device(device).type, DTYPES[precision])
        with _seed_torch(seed or 0, device), torch.no_grad(), autocast:
            values, focal = predict(image, camera, seed or 0)
        return torch.as_tensor(values).float().cpu().numpy(), focal

    return predict_seeded


@contextlib.contextmanager
def _seed_torch(seed: int, device: str) -> Iterator[None]:
    """Seed torch's global RNG temporarily. DepthFM and Depth Anything 3's sky mask sample it."""
    with torch.random.fork_rng([device] if device.startswith("cuda") else []):
        torch.manual_seed(seed)
        yield


def _convert_to_tensor(image: Any, device: str) -> torch.Tensor:
    """Return RGB in [0, 1], (3, H, W)."""
    return torch.tensor(image, device=device).permute(2, 0, 1) / 255


def _load_midas(device: str, dtype: torch.dtype, code: str | None = None) -> Predict:
    def load_entry(name: str) -> Any:
        source = "local" if code else "github"
        return torch.hub.load(code or "isl-org/MiDaS", name, source=source, trust_repo=True)  # type: ignore[no-untyped-call]

    model = load_entry("MiDaS").to(device).eval()
    transform = load_entry("transforms").default_transform

    def predict(image: Any, camera: Any, seed: int) -> tuple[Any, None]:
        disparity = model(transform(image).to(device)).float()[:, None]
        return torch.nn.functional.interpolate(disparity, image.shape[:2], mode="bicubic"), None

    return predict


def _load_marigold(
    device: str,
    dtype: torch.dtype,
    weights: str,
    steps: int | None = None,
    ensemble: int = 1,
    resolution: int | None = None,
) -> Predict:
    import diffusers
    import PIL.Image

    pipeline_type: Any = diffusers.MarigoldDepthPipeline  # type: ignore[attr-defined, unused-ignore]
    pipeline = pipeline_type.from_pretrained(weights, dtype=dtype, use_safetensors=True).to(device)
    pipeline.set_progress_bar_config(disable=True)

    def predict(image: Any, camera: Any, seed: int) -> tuple[Any, None]:
        result = pipeline(
            PIL.Image.fromarray(image),
            num_inference_steps=steps,
            ensemble_size=ensemble,
            processing_resolution=resolution,
            generator=torch.Generator(device).manual_seed(seed),
            output_type="pt",
        )
        return result.prediction, None

    return predict


def _load_moge(device: str, dtype: torch.dtype, weights: str, tokens: int | None = None) -> Predict:
    from moge.model.v2 import MoGeModel

    model = MoGeModel.from_pretrained(str(Path(weights) / "model.pt")).to(device).eval()

    def predict(image: Any, camera: Any, seed: int) -> tuple[Any, float]:
        width = image.shape[1]
        result = model.infer(
            _convert_to_tensor(image, device),
            num_tokens=tokens,
            fov_x=math.degrees(2 * math.atan(width / 2 / camera.fx)) if camera else None,
            apply_mask=False,  # Its mask would turn the sky into infinities.
            use_fp16=dtype != torch.float32,
        )
        return result["depth"], float(result["intrinsics"][0, 0]) * width

    return predict


def _load_depth_anything_3(
    device: str, dtype: torch.dtype, weights: str, resolution: int = 504, is_canonical: bool = False
) -> Predict:
    from depth_anything_3.api import DepthAnything3

    logger = getattr(sys.modules.get("depth_anything_3.utils.logger"), "logger", None)
    if logger and "DA3_LOG_LEVEL" not in os.environ:
        logger.level = 0  # Errors only. By default it prints three lines for each image.
    model = DepthAnything3.from_pretrained(weights).to(device).eval()

    def predict(image: Any, camera: Any, seed: int) -> tuple[Any, float | None]:
        depth = model.inference([image], process_res=resolution).depth[0]
        # The metric model assumes a focal length of 300 pixels at its processing resolution.
        return depth, 300 * image.shape[1] / depth.shape[1] if is_canonical else None

    return predict


def _load_depthfm(
    device: str,
    dtype: torch.dtype,
    weights: str,
    code: str | None = None,
    steps: int = 2,
    ensemble: int = 4,
) -> Predict:
    import PIL.Image

    sys.path += [code] if code else []
    from depthfm import DepthFM

    model = DepthFM(weights).to(device).eval()

    def predict(image: Any, camera: Any, seed: int) -> tuple[Any, None]:
        height, width = (max(1, round(side / 64)) * 64 for side in image.shape[:2])
        resized = PIL.Image.fromarray(image).resize((width, height), PIL.Image.Resampling.BILINEAR)
        batch = _convert_to_tensor(np.asarray(resized), device)[None] * 2 - 1
        return model.predict_depth(batch, num_steps=steps, ensemble_size=ensemble), None

    return predict


LOADERS: dict[str, Callable[..., Predict]] = {
    "midas": _load_midas,
    "marigold": _load_marigold,
    "moge": _load_moge,
    "depth-anything-3": _load_depth_anything_3,
    "depthfm": _load_depthfm,
}
