"""Runs a torch network on a backend, in batches, at the backend's precision."""

import copy
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from itertools import cycle, islice

import torch
from torch import Tensor

from veridical.core.errors import InputError, ModelFailure
from veridical.core.model_options import NetworkOptions
from veridical.core.model_types import Backend, DepthOutput, DepthRequest
from veridical.models.base import Runner
from veridical.models.replica_pool import ReplicaPool
from veridical.models.runtime.devices import list_matching_gpus
from veridical.models.runtime.global_state import set_torch_threads
from veridical.models.runtime.replicas import CudaReplica, Replica

MAX_CPU_STREAMS = 4
"""Concurrent passes use cores better than one multi-threaded pass, but need more memory."""
GPU_BATCH_PIXELS = 16 * 384 * 384
STREAMS_PER_GPU = 2

Forward = Callable[[Sequence[Tensor], int], Sequence[Tensor]]
"""Maps inputs, and the batch size to pad them to, to outputs: see `Replica`."""


class NetworkRunner(Runner[DepthRequest, DepthOutput]):
    """Implements `forward` for a torch network. A subclass's `preprocess` returns (3, h, w).

    In half precision, the batch size changes the rounding. To keep an output independent of the
    other pending requests, a CPU runs one image per stream and a GPU pads every batch to one size.

    Attributes:
        supports_cuda_graphs: The network launches the same kernels for any input of one shape.
    """

    supports_cuda_graphs = False

    def __init__(
        self, network: torch.nn.Module, backend: Backend, options: NetworkOptions, example: Tensor
    ) -> None:
        """Convert `network` in place. It must return a tuple of tensors, each (N, ...).

        `example` is a typical preprocessed input. OpenVINO accepts no other shape.
        """
        self.parameter_count = sum(weight.numel() for weight in network.parameters())
        core_count, is_cuda = torch.get_num_threads(), str(backend.device).startswith("cuda")
        if backend.device == "cpu":
            self.stream_count = count_cpu_streams(core_count)
        else:
            default_batch_size = min(16, max(1, GPU_BATCH_PIXELS // example[0].numel()))
            self.batch_size = options.batch_size or default_batch_size

        network.eval()
        replicas: list[Forward]
        if backend.library == "openvino":
            from veridical.models.runtime.openvino_backend import compile_with_openvino

            replicas = [
                compile_with_openvino(network, example[None], self.stream_count, core_count)
            ]
        else:
            replicas = [*_make_replicas(network, backend, options)]
        if is_cuda:
            self.stream_count = STREAMS_PER_GPU * len(replicas)
        self._replicas = ReplicaPool(islice(cycle(replicas), self.stream_count), _unlock_replica)

        is_torch_cpu = backend.library == "torch" and backend.device == "cpu"
        thread_count = core_count // self.stream_count if is_torch_cpu else 1
        with ExitStack() as stack:
            stack.enter_context(set_torch_threads(thread_count))
            if is_cuda:
                # By default, cuDNN runs "fp32" convolutions with the 10-bit mantissa of TF32.
                stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
            for replica in replicas:
                if isinstance(replica, CudaReplica) and self.supports_cuda_graphs:
                    replica.enable_cuda_graphs(example)
            self._exit_stack = stack.pop_all()

    def get_batch_key(self, prepared: Tensor) -> Hashable:
        return prepared.shape

    def forward(self, batch: Sequence[Tensor]) -> list[list[Tensor]]:
        with self._replicas.lease() as replica:
            return self._run_batches(replica, batch)

    def abandon_call(self, thread: threading.Thread) -> None:
        self._replicas.reclaim(thread)

    def close(self) -> None:
        self._exit_stack.close()
        del self._replicas

    def _run_batches(self, replica: Forward, inputs: Sequence[Tensor]) -> list[list[Tensor]]:
        """Run `inputs`, permanently halving `batch_size` whenever the device runs out of memory."""
        results: list[list[Tensor]] = []
        while len(results) < len(inputs):
            batch_size = self.batch_size
            batch = inputs[len(results) : len(results) + batch_size]
            try:
                outputs = replica(batch, batch_size)
            except torch.OutOfMemoryError:
                if batch_size == 1:
                    raise ModelFailure("ran out of device memory at batch size 1") from None
                self.batch_size = min(self.batch_size, batch_size // 2)
            else:
                results += [[output[i : i + 1] for output in outputs] for i in range(len(batch))]
        return results


def count_cpu_streams(core_count: int) -> int:
    """Return the number of concurrent passes, which divides `core_count` evenly."""
    return max(n for n in range(1, MAX_CPU_STREAMS + 1) if core_count % n == 0)


def _unlock_replica(replica: Forward) -> Forward:
    """Make `replica` usable although an abandoned call is still inside it."""
    if isinstance(replica, CudaReplica):
        replica.reset_lock()
    return replica


def _make_replicas(
    network: torch.nn.Module, backend: Backend, options: NetworkOptions
) -> Iterator[Replica]:
    *other_devices, last_device = (
        list_matching_gpus() if backend.device == "cuda" else [torch.device(str(backend.device))]
    )
    replica_class = CudaReplica if last_device.type == "cuda" else Replica
    try:
        for device in other_devices:
            yield replica_class(copy.deepcopy(network), device, backend, compiled=options.compile)
        yield replica_class(network, last_device, backend, compiled=options.compile)
    except torch.OutOfMemoryError:
        raise InputError(f"the weights do not fit in the memory of {backend.device}") from None
