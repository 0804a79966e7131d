"""One copy of a torch network on one device, with the transfers to and from that device."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from veridical.core.model_types import Backend
from veridical.models.runtime.cuda_graphs import Network, wrap_with_cuda_graphs
from veridical.models.runtime.quantization import get_dtype, quantize


class Replica:
    """Runs batches. Inputs are each (3, h, w) and outputs (N, ...), all float32 on the CPU."""

    def __init__(
        self, network: torch.nn.Module, device: torch.device, backend: Backend, *, compiled: bool
    ) -> None:
        """Convert `network` in place to `device` and to the backend's precision."""
        self._device, dtype = device, get_dtype(backend)
        layout = torch.contiguous_format if dtype == torch.float32 else torch.channels_last
        network.to(device, dtype, memory_format=layout)  # type: ignore[call-overload]
        quantize(network, backend)

        def forward(batch: Tensor) -> list[Tensor]:
            return [output.float() for output in network(batch.to(dtype, memory_format=layout))]

        self._forward: Network = torch.compile(forward, dynamic=False) if compiled else forward

    @torch.inference_mode()
    def __call__(self, inputs: Sequence[Tensor], batch_size: int) -> list[Tensor]:
        batch = self._pad_batch(torch.stack(list(inputs)), batch_size)
        return [output[: len(inputs)].cpu() for output in self._forward(batch)]

    def _pad_batch(self, inputs: Tensor, batch_size: int) -> Tensor:
        batch = torch.zeros((batch_size, *inputs.shape[1:]), device=self._device)
        batch[: len(inputs)].copy_(inputs, non_blocking=inputs.is_pinned())
        return batch


class CudaReplica(Replica):
    """Accepts calls from two threads, to overlap one batch's transfers with another's compute."""

    def __init__(
        self, network: torch.nn.Module, device: torch.device, backend: Backend, *, compiled: bool
    ) -> None:
        super().__init__(network, device, backend, compiled=compiled)
        self._compute_stream = torch.cuda.default_stream(device)
        self._compute_lock, self._local = threading.Lock(), threading.local()
        self._uses_graphs = False

    def reset_lock(self) -> None:
        """Replace the lock that an abandoned call may hold.

        CUDA graphs keep theirs: they reuse their buffers, and run no user code that could hang.
        """
        if not self._uses_graphs:
            self._compute_lock = threading.Lock()

    @torch.inference_mode()
    def enable_cuda_graphs(self, example: Tensor) -> None:
        """Launch later passes as CUDA graphs, if the network can be captured."""
        with torch.cuda.device(self._device):
            self._forward = wrap_with_cuda_graphs(self._forward, example[None].to(self._device))
        self._uses_graphs = True

    @torch.inference_mode()
    def __call__(self, inputs: Sequence[Tensor], batch_size: int) -> list[Tensor]:
        if not hasattr(self._local, "stream"):
            self._local.stream = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        copy_stream = self._local.stream
        pinned = torch.empty((len(inputs), *inputs[0].shape), pin_memory=True)
        torch.stack(list(inputs), out=pinned)
        # Every tensor stays referenced until `synchronize`, so none is freed while in use.
        with torch.cuda.device(self._device), torch.cuda.stream(copy_stream):
            batch = self._pad_batch(pinned, batch_size)
            with self._compute_lock, torch.cuda.stream(self._compute_stream):
                self._compute_stream.wait_stream(copy_stream)
                # Cloned, since the next replay of a graph overwrites its outputs.
                outputs = [output[: len(inputs)].clone() for output in self._forward(batch)]
                copy_stream.wait_stream(self._compute_stream)
            host_outputs = [output.to("cpu", non_blocking=True) for output in outputs]
            # A blocking event sleeps, whereas synchronising the stream would spin on a core.
            copied = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            copied.record(copy_stream)
        copied.synchronize()
        return host_outputs
