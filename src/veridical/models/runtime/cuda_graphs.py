"""Captures a network's CUDA kernels as a graph, which a single call then launches.

A ViT launches about a thousand kernels per pass and reacquires the GIL after each. While other
threads generate stimuli, waiting for the GIL takes ten times as long as the pass.
"""

import threading
import warnings
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor

MAX_CAPTURED_SHAPES = 8

Network = Callable[[Tensor], list[Tensor]]

_capture_lock = threading.Lock()
"""torch allows one capture at a time in a process."""


def wrap_with_cuda_graphs(network: Network, example: Tensor) -> Network:
    """Wrap `network` on the current GPU, if it can be captured. A call overwrites earlier outputs.

    No other thread may use CUDA during this call, which sets the global sync debug mode.
    """
    network(example)  # One-time initialisation may synchronise with the host.
    if _synchronizes_with_host(network, example):
        return network
    pool = torch.cuda.graph_pool_handle()
    get_graph = lru_cache(MAX_CAPTURED_SHAPES)(partial(_capture_graph, network, pool))
    return lambda batch: get_graph(batch.shape)(batch)


def _capture_graph(network: Network, pool: "torch.cuda._POOL_HANDLE", shape: torch.Size) -> Network:
    static_input = torch.zeros(shape, device="cuda")
    network(static_input)  # Warm up, because kernel selection cannot be captured.
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
    with _capture_lock, torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
        static_outputs = network(static_input)

    def replay_graph(batch: Tensor) -> list[Tensor]:
        static_input.copy_(batch)
        graph.replay()
        return static_outputs

    return replay_graph


def _synchronizes_with_host(network: Network, batch: Tensor) -> bool:
    """Check before capturing, because a failed capture leaves the CUDA context unusable."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        network(batch)
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
    return False
