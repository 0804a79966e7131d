"""Context managers for the process-wide settings that loading or running a network changes."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def set_torch_threads(thread_count: int) -> Iterator[None]:
    """Set torch's intra-op thread count inside the context."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@contextmanager
def suppress_torchao_warnings() -> Iterator[None]:
    """Drop the two deprecation warnings that torch logs when torchao 0.18 is imported."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return "register_constant() on Enum subclasses" not in record.getMessage()

    (logger := logging.getLogger("torch.utils._pytree")).addFilter(is_relevant)
    try:
        yield
    finally:
        logger.removeFilter(is_relevant)


@contextmanager
def suppress_logging() -> Iterator[None]:
    """Suppress transformers' warnings and progress bars inside the context."""
    from transformers.utils import logging as hf_logging

    verbosity = hf_logging.get_verbosity()
    hf_logging.set_verbosity_error()
    # `disable_progress_bar` would irreversibly reset huggingface_hub's progress bar settings.
    hook = hf_logging.set_tqdm_hook(lambda tqdm, args, kw: tqdm(*args, **kw | {"disable": True}))
    try:
        # transformers imports torchao, if it is installed, with the first model class.
        with suppress_torchao_warnings():
            yield
    finally:
        hf_logging.set_verbosity(verbosity)
        hf_logging.set_tqdm_hook(hook)


@contextmanager
def isolate_loading() -> Iterator[None]:
    """Suppress logging, and restore the RNG state, which initialising a weight advances."""
    with suppress_logging(), torch.random.fork_rng(devices=[]):
        yield
