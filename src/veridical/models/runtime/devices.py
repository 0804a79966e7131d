"""Lists the backends that this machine offers for a torch network."""

import platform
from dataclasses import replace

import torch

from veridical.core.errors import InputError
from veridical.core.model_types import Backend, Precision
from veridical.core.plugins import get_package_version


def list_torch_backends(
    device: str, precision: Precision, *, allow_openvino: bool, multi_gpu: bool = False
) -> list[Backend]:
    """List the backends, fastest first. For `precision="auto"`, the last is fp32.

    Args:
        device: "auto", or a torch device.
        precision: "auto", or the only precision to list.
        allow_openvino: The network may be converted to OpenVINO.
        multi_gpu: The network may be replicated on every GPU, unless `device` has an index.
    """
    target = _resolve_device(device)
    uses_all_gpus = (
        multi_gpu and target.type == "cuda" and ":" not in device and len(list_matching_gpus()) > 1
    )
    name = "cuda" if uses_all_gpus else str(target)
    fp32 = Backend("torch", name, "fp32", _get_hardware_name(target), torch.__version__)
    has_cpu_bf16 = target.type == "cpu" and _cpu_has_bf16()
    fastest = precision
    if precision == "auto":
        # On GPUs, fp16 is as fast as bf16 and has three more mantissa bits.
        fastest = "fp16" if target.type != "cpu" else "bf16" if has_cpu_bf16 else "fp32"
    if fastest == "fp32":
        return [fp32]
    if fastest == "int8":  # The version is in the cache key, and torchao determines the rounding.
        version = f"{fp32.version}, torchao {get_package_version('torchao')}"
        return [replace(fp32, precision="int8", version=version)]

    backends = [replace(fp32, precision=fastest)]
    openvino_version = get_package_version("openvino")
    if allow_openvino and has_cpu_bf16 and fastest == "bf16" and openvino_version:
        backends.insert(0, replace(backends[0], library="openvino", version=openvino_version))
    return [*backends, fp32] if precision == "auto" else backends


def select_native_backend(device: str, precision: Precision) -> Backend:
    """Return the backend for training or for a VLM. "auto" is bf16 where that is native.

    Both can overflow in fp16, and neither can be validated against fp32 within a tolerance: one
    changed token changes a response, and one changed step changes all later steps.
    """
    if precision == "auto":
        device_type = _resolve_device(device).type
        has_bf16 = torch.cuda.is_bf16_supported(False) if device_type == "cuda" else _cpu_has_bf16()
        precision = "bf16" if has_bf16 or device_type == "mps" else "fp32"
    return list_torch_backends(device, precision, allow_openvino=False)[0]


def list_matching_gpus() -> list[torch.device]:
    """List the GPUs of the same model as the first. Another model would round differently."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [gpu for gpu in gpus if _get_hardware_name(gpu) == _get_hardware_name(gpus[0])]


def _resolve_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    device_type, _, suffix = name.lower().partition(":")
    if device_type not in {"cpu", "cuda", "mps"} or not (suffix or "0").isdecimal():
        raise InputError(f"{name} is not a device; choose from auto, cpu, cuda, cuda:N, mps")
    index = int(suffix or 0)
    if index >= torch.get_device_module(device_type).device_count():
        raise InputError(f"torch finds no device {name} on this machine")
    return torch.device(device_type, index) if device_type == "cuda" else torch.device(device_type)


def _get_hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def _cpu_has_bf16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
