"""Records and replays the outputs of a backbone's frozen blocks, so that they run once an input."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class FeatureCache:
    """Wraps the `forward` of each block, so that it can return a cached output instead.

    Attributes:
        used_indices: The blocks whose output is used by anything but the next frozen block.
    """

    def __init__(self, blocks: Sequence[nn.Module], run_network: Callable[[], Tensor]) -> None:
        """Trace one call of `run_network` to find `used_indices`."""
        self._outputs: dict[int, Tensor] = {}
        self._extra_output_counts: dict[int, int | None] = {}
        self._is_replaying, self._is_tracing = False, True
        self.used_indices = list(range(len(blocks)))
        for index, block in enumerate(blocks):
            block.forward = partial(self._forward, index, block.forward)
        if blocks:
            # Each output is detached from its input, so it has a gradient only if it is used.
            total = run_network().sum()
            outputs = [self._outputs[index] for index in self.used_indices]
            gradients = torch.autograd.grad(total, outputs, allow_unused=True)
            self.used_indices = [i for i in self.used_indices if gradients[i] is not None]
        self._is_tracing = False

    @contextmanager
    def replay_or_record(self, features: Mapping[int, Tensor]) -> Iterator[dict[int, Tensor]]:
        """Replay `features` if they are complete, or else record into the yielded dictionary."""
        self._is_replaying, self._outputs = len(features) == len(self.used_indices), dict(features)
        yield self._outputs

    def _forward(
        self, index: int, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_replaying:
            hidden = self._outputs.get(index, hidden)  # An output that is not cached is unused.
        else:
            with torch.no_grad():
                result = forward(hidden, *args, **kwargs)
            is_tuple = isinstance(result, tuple)
            hidden = result[0] if is_tuple else result
            self._extra_output_counts[index] = len(result) - 1 if is_tuple else None
            if index in self.used_indices:
                self._outputs[index] = hidden.requires_grad_(self._is_tracing)
        extra_count = self._extra_output_counts[index]
        return hidden if extra_count is None else (hidden, *[None] * extra_count)
