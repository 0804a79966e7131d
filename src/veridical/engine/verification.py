"""Detects a change in a model with opaque weights, by recomputing one stored output."""

import base64
import math
import secrets
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from veridical.core.errors import ModelFailure
from veridical.core.hashing import hash_json
from veridical.core.model_types import Backend, ModelOutput, Request
from veridical.engine.cache import DiskCache
from veridical.engine.model_kinds import get_handler
from veridical.results.schema import OutputSummary

TOLERANCE, REDUCED_PRECISION_TOLERANCE = 0.001, 0.005
"""The relative RMS difference that nondeterministic kernels may cause."""


def get_tolerance(backend: Backend) -> float:
    """Return the largest `compute_difference` between two outputs of an unchanged model."""
    return TOLERANCE if backend.precision in (None, "fp32") else REDUCED_PRECISION_TOLERANCE


def summarize_output(output: ModelOutput) -> OutputSummary:
    """Reduce `output` to a signature that is small enough to store with a run."""
    exact_part, values, focal_pixels = get_handler(output).compute_signature(output)
    return OutputSummary(
        digest=hash_json(exact_part),
        values=base64.b64encode(np.asarray(values, np.float32).tobytes()).decode(),
        focal_pixels=float(focal_pixels),
    )


def compute_difference(first: OutputSummary, second: OutputSummary) -> float:
    """Return the relative RMS difference, which is infinite for different texts or shapes."""
    if (first.digest, len(first.values)) != (second.digest, len(second.values)):
        return math.inf
    values = [np.frombuffer(base64.b64decode(s.values), np.float32) for s in (first, second)]
    focal_lengths = [[first.focal_pixels], [second.focal_pixels]]
    differences = []
    for pair in (values, focal_lengths):
        arrays = np.nan_to_num(np.array(pair, np.float32)).astype(np.float64)
        scale = np.linalg.norm(arrays, axis=1).max()
        differences.append(float(np.linalg.norm(arrays[0] - arrays[1]) / scale) if scale else 0)
    return max(differences)


class OutputCache:
    """One model's entries in a `DiskCache`, served only while the model still reproduces them.

    The entries of a model that `requires_verification` belong to a random generation, which is
    stored with its first request and output. That request is recomputed before any entry is read
    or written. A different output starts a new generation, so two versions never share entries.

    Args:
        output_store: Holds the entries.
        metadata_store: Holds the generation.
        model_key: The hash of the model and its backend.
        is_unchanged: Recomputes a request and compares. None if the model needs no verification.
    """

    def __init__(
        self,
        output_store: DiskCache,
        metadata_store: DiskCache,
        model_key: str,
        is_unchanged: Callable[[Request, OutputSummary], bool] | None,
    ) -> None:
        self._output_store, self._metadata_store = output_store, metadata_store
        self._is_unchanged, self._reference_key = is_unchanged, f"{model_key}/reference"
        self._generation: str | None = None if is_unchanged else ""
        self._is_stale = False
        self._lock = threading.RLock()

    @property
    def max_bytes(self) -> int:
        """The size limit of the store."""
        return self._output_store.max_bytes

    def resolve_generation(self, *, verify: bool = True) -> str | None:
        """Return the generation of the valid entries, or None if there are none yet."""
        with self._lock:
            is_pending = self._generation is None and not self._is_stale
            if is_pending and (reference := self._metadata_store.get_value(self._reference_key)):
                if verify and not self._verify_reference(reference):
                    self._is_stale = True
                else:
                    self._generation = reference["generation"]
            return self._generation

    def get_output(self, key: str) -> ModelOutput | None:
        """Read an output of the current generation, or return None."""
        generation = self.resolve_generation()
        return None if generation is None else self._output_store.get_output(generation + key)

    def put_output(self, key: str, request: Request, output: ModelOutput) -> None:
        """Store `output`. The first of a generation becomes its reference."""
        with self._lock:
            if (generation := self.resolve_generation()) is None:
                generation = self._generation = secrets.token_hex(8)
                summary = summarize_output(output).model_dump()
                reference = {"generation": generation, "request": request, "summary": summary}
                self._metadata_store.put_value(self._reference_key, reference)
        self._output_store.put_output(generation + key, output)

    def _verify_reference(self, reference: dict[str, Any]) -> bool:
        assert self._is_unchanged
        summary = OutputSummary.model_validate(reference["summary"])
        try:
            return self._is_unchanged(reference["request"], summary)
        except ModelFailure:
            return False
