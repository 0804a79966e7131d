"""A `torch.nn.Module` as a depth model."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from veridical.core.errors import InputError
from veridical.core.hashing import hash_array, hash_json
from veridical.core.model_options import ModuleOptions
from veridical.core.model_types import Backend, DepthOutput, DepthRequest, ModelInfo, Precision
from veridical.geometry.resampling import get_size
from veridical.models.adapters.function import CodeModel
from veridical.models.base import Runner
from veridical.models.runtime.devices import list_torch_backends
from veridical.models.runtime.preprocessing import (
    describe_input_options,
    preprocess_image,
    upsample_output,
)
from veridical.models.runtime.torch_runner import NetworkRunner


@dataclass(frozen=True, kw_only=True)
class ModuleModel(CodeModel):
    """A module that maps images, (N, 3, h, w), to depth maps, (N, h, w) or (N, 1, h, w)."""

    module: torch.nn.Module
    options: ModuleOptions = field(default_factory=ModuleOptions)

    def get_info(self) -> ModelInfo:
        weights = {
            name: hash_array(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy())
            for name, tensor in self.module.state_dict().items()
            if isinstance(tensor, Tensor)
        }
        return self.make_info({"adapter": 2, "weights": hash_json(weights)})

    @property
    def supports_int8(self) -> bool:
        return True

    def list_backends(self, device: str, precision: Precision) -> list[Backend]:
        return list_torch_backends(device, precision, allow_openvino=False, multi_gpu=True)

    def load(self, backend: Backend) -> Runner[DepthRequest, DepthOutput]:
        # A copy, so that the caller's module keeps its device, precision and training mode.
        return _ModuleRunner(_TupleOutput(copy.deepcopy(self.module)), backend, self.options)


class _TupleOutput(torch.nn.Module):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, batch: Tensor) -> tuple[Tensor]:
        output = self.module(batch)
        if not isinstance(output, Tensor) or output.ndim < 3 or len(output) != len(batch):
            actual = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise InputError(f"the module returned {actual}; expected (N, h, w) or (N, 1, h, w)")
        return (output,)


class _ModuleRunner(NetworkRunner):
    def __init__(self, network: torch.nn.Module, backend: Backend, options: ModuleOptions) -> None:
        self._options = options
        self.preprocessing = describe_input_options(options)
        example = self.preprocess(DepthRequest.from_image(np.zeros((480, 640, 3), np.uint8)))
        super().__init__(network, backend, options, example)

    def preprocess(self, request: DepthRequest) -> Tensor:
        return torch.from_numpy(preprocess_image(request.frame.image, self._options))

    def postprocess(self, raw: Sequence[Tensor], request: DepthRequest) -> DepthOutput:
        size = get_size(request.frame.image)
        return DepthOutput(upsample_output(raw[0].numpy(), size, self._options))
