"""Applies a backend's precision to a torch network."""

import torch
from torch import nn

from veridical.core.errors import InputError
from veridical.core.model_types import Backend
from veridical.core.plugins import import_extra
from veridical.models.runtime.global_state import suppress_torchao_warnings
from veridical.models.standalone.depth_loaders import DTYPES


def get_dtype(backend: Backend) -> torch.dtype:
    """Return the floating-point dtype. With int8, everything but the linear layers is float32."""
    return torch.float32 if backend.precision == "int8" else DTYPES[str(backend.precision)]


def quantize(network: nn.Module, backend: Backend) -> None:
    """For int8, quantise each `nn.Linear` in place: weights per output channel, inputs per token.

    This needs no calibration data, and no prediction depends on the rest of its batch.
    """
    if backend.precision != "int8":
        return
    if not any(type(layer) is nn.Linear for layer in network.modules()):
        raise InputError("the model has no linear layer, so int8 would have no effect")
    with suppress_torchao_warnings():
        torchao = import_extra("torchao.quantization", extra="int8")
    # By default, torchao changes Inductor's configuration and the fp32 matmul precision globally.
    config = torchao.Int8DynamicActivationInt8WeightConfig(
        granularity=torchao.PerRow(), set_inductor_config=False
    )
    torchao.quantize_(network, config, filter_fn=lambda layer, _: type(layer) is nn.Linear)
