"""Loads a transformers depth model, with the selected pre- and post-processing."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
import transformers
from torch import Tensor

from veridical.core.errors import InputError, describe_error
from veridical.core.model_options import CheckpointOptions, NetworkOptions, WeightsOptions
from veridical.core.model_types import Backend, DepthOutput, DepthRequest, Preprocessing
from veridical.geometry.resampling import get_size
from veridical.models.base import Runner
from veridical.models.runtime.architectures import patch_network
from veridical.models.runtime.global_state import isolate_loading
from veridical.models.runtime.torch_runner import NetworkRunner
from veridical.models.runtime.transforms import Transform, make_transform


def load_depth_runner(
    directory: Path, backend: Backend, options: CheckpointOptions, preprocessing: Preprocessing
) -> Runner[DepthRequest, DepthOutput]:
    """Load the checkpoint in `directory` for `backend`."""
    with isolate_loading():
        processor, network = open_depth_checkpoint(directory, options, preprocessing)
        transform = make_transform(processor, network.config.model_type, preprocessing)
        return _CheckpointRunner(transform, network, backend, options)


def open_depth_checkpoint(
    directory: Path, options: WeightsOptions, preprocessing: Preprocessing
) -> tuple[Any, Any]:
    """Return a depth checkpoint's processor, and its network after `patch_network`."""
    processor, network = open_checkpoint(
        transformers.AutoModelForDepthEstimation,
        transformers.AutoImageProcessor,
        directory,
        options,
    )
    patch_network(network, preprocessing)
    return processor, network


def open_checkpoint(
    model_class: Any,
    processor_class: Any,
    directory: Path,
    options: WeightsOptions,
    dtype: torch.dtype = torch.float32,
) -> tuple[Any, Any]:
    """Return the processor and the network in `directory`, loaded by two transformers classes."""
    try:
        processor = processor_class.from_pretrained(directory, trust_remote_code=False)
        network, loading_info = model_class.from_pretrained(
            directory,
            dtype=dtype,
            use_safetensors=None if options.allow_pickle else True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except Exception as error:  # The loaders raise many exception types for a corrupt checkpoint.
        raise InputError(f"{directory} cannot be loaded ({describe_error(error)})") from error
    _guard_missing_weights(network, loading_info["missing_keys"])
    return processor, network


class _TupleOutput(torch.nn.Module):
    """Returns depth, and any field of view, as a plain tuple, which every backend supports."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Tensor) -> tuple[Tensor, ...]:
        result = self.network(pixel_values=batch)
        field_of_view = result.get("field_of_view")
        return (result.predicted_depth, *([] if field_of_view is None else [field_of_view]))


class _CheckpointRunner(NetworkRunner):
    supports_cuda_graphs = True

    def __init__(
        self,
        transform: Transform,
        network: torch.nn.Module,
        backend: Backend,
        options: NetworkOptions,
    ) -> None:
        self._transform = transform
        self.preprocessing = transform.describe_settings()
        landscape, portrait = (
            transform.preprocess(np.zeros((*size, 3), np.uint8))
            for size in [(480, 640), (900, 340)]
        )
        if backend.library == "openvino" and landscape.shape != portrait.shape:
            raise NotImplementedError("the input size depends on the image's aspect ratio")
        super().__init__(_TupleOutput(network), backend, options, landscape)

    def preprocess(self, request: DepthRequest) -> Tensor:
        return self._transform.preprocess(request.frame.image)

    def postprocess(self, raw: Sequence[Tensor], request: DepthRequest) -> DepthOutput:
        field_of_view, size = raw[1] if len(raw) > 1 else None, get_size(request.frame.image)
        depth, focal_pixels = self._transform.postprocess(raw[0], field_of_view, size)
        return DepthOutput(depth.numpy(), None if focal_pixels is None else float(focal_pixels))


def _guard_missing_weights(network: torch.nn.Module, missing_names: Sequence[str]) -> None:
    """Make any use of a weight that is missing from the checkpoint, and so is random, an error.

    The checkpoint cannot simply be rejected: Intel/dpt-large omits four weights that it never uses.
    """

    def raise_missing_weight(name: str, *_: object) -> NoReturn:
        raise InputError(f"the checkpoint is missing {name}, which the model requires")

    for name, weight in network.named_parameters():
        if name in missing_names:
            weight.data.fill_(torch.nan)
            layer = network.get_submodule(name.rpartition(".")[0])
            if not any(layer.children()):
                layer.register_forward_pre_hook(partial(raise_missing_weight, name))
