"""Records each unit as it finishes, so that a killed run loses only the units in flight."""

import base64
import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from sys import intern
from typing import Any

import numpy as np


@dataclass(frozen=True)
class UnitResult:
    """The rows of one model, probe and unit, or the reason why there are none.

    Attributes:
        failure: The message of a `ModelFailure`.
        skipped: The message of a `Skip`.
        not_applicable: The skipped input is valid, and the probe does not apply to it.
        reference: A `ReferenceOutput` as JSON, on one of a model's first results.
        input_fingerprint: The unit's fingerprint, which the journal adds.
    """

    model: str
    probe: str
    unit: str
    rows: list[dict[str, Any]] = field(default_factory=list)
    failure: str | None = None
    skipped: str | None = None
    not_applicable: bool = False
    reference: dict[str, Any] | None = None
    input_fingerprint: str | None = None


ResultKey = tuple[str, str, str]
"""A model label, a probe name and a unit name."""


class Journal:
    """An append-only file of results, one JSON line each. It is not thread-safe.

    Rows are always read back from the file, so memory does not grow with them, and a resumed run
    cannot differ from an uninterrupted one. A later line overrides an earlier one.

    Args:
        path: The file.
        get_fingerprint: Returns a unit's current fingerprint. Lines with another are ignored.

    Attributes:
        skips: The reason for each result that is a skip.
        retryable_keys: The results that are failures or unreadable inputs.
        references: The latest `UnitResult.reference` of each model.
        changed_units: The units that have ignored lines.
        unreadable_units: The units that any line, ignored or not, records as unreadable.
    """

    def __init__(
        self, path: Path, get_fingerprint: Callable[[str], str | None] = lambda _: None
    ) -> None:
        self._get_fingerprint = get_fingerprint
        self.skips: dict[ResultKey, str] = {}
        self.retryable_keys: set[ResultKey] = set()
        self.references: dict[str, dict[str, Any]] = {}
        self.changed_units: set[str] = set()
        self.unreadable_units: set[str] = set()
        self._offsets: dict[ResultKey, int] = {}
        self._file = path.open("a+b")
        offset, line = self._file.seek(0), b"\n"
        for line in self._file:
            # A kill or a full disk can truncate a line. That unit is measured again.
            with suppress(ValueError, TypeError):
                self._index_result(_decode_result(line), offset)
            offset += len(line)
        if not line.endswith(b"\n"):
            self._file.write(b"\n")  # Separates the next result from the truncated line.

    def __contains__(self, key: ResultKey) -> bool:
        return key in self._offsets

    def add(self, result: UnitResult) -> None:
        """Append `result`, and flush the file."""
        result = replace(result, input_fingerprint=self._get_fingerprint(result.unit))
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(encode_result(result))
        self._file.flush()
        self._index_result(result, offset)

    def discard(self, key: ResultKey) -> None:
        """Ignore a result from now on. Its line stays, so a kill before a retry loses nothing."""
        self._offsets.pop(key, None)
        self.skips.pop(key, None)
        self.retryable_keys.discard(key)

    def discard_retryable(self) -> int:
        """Discard the failures and unreadable inputs, and return their number of units."""
        keys = [*self.retryable_keys]
        for key in keys:
            self.discard(key)
        return len({unit for _, _, unit in keys})

    def read(self, key: ResultKey) -> UnitResult | None:
        """Return the result for `key`, or None if there is none."""
        if key not in self._offsets:
            return None
        self._file.seek(self._offsets[key])
        return _decode_result(self._file.readline())

    def has_only_skips(self) -> bool:
        """Return whether the journal holds neither rows nor failures."""
        return len(self.skips) == len(self._offsets)

    def close(self) -> None:
        """Close the file."""
        self._file.close()

    def _index_result(self, result: UnitResult, offset: int) -> None:
        key = intern(result.model), intern(result.probe), intern(result.unit)
        if is_unreadable := bool(result.skipped and not result.not_applicable):
            self.unreadable_units.add(result.unit)
        if result.reference:
            self.references[result.model] = result.reference
        if result.input_fingerprint not in (None, self._get_fingerprint(result.unit)):
            self.changed_units.add(result.unit)
            return
        self.discard(key)
        self._offsets[key] = offset
        if result.failure or is_unreadable:
            self.retryable_keys.add(key)
        if result.skipped:
            self.skips[key] = result.skipped


def encode_result(result: UnitResult) -> bytes:
    """Return the journal line of `result`."""
    return json.dumps(vars(result), default=_encode_numpy).encode() + b"\n"


def _decode_result(line: bytes) -> UnitResult:
    return UnitResult(**json.loads(line, object_hook=_decode_numpy))


def _encode_numpy(value: np.generic | np.ndarray) -> object:
    if isinstance(value, np.generic):
        return value.item()
    return {"dtype": value.dtype.str, "base64": base64.b64encode(value.tobytes()).decode()}


def _decode_numpy(fields: dict[str, Any]) -> object:
    if fields.keys() != {"dtype", "base64"}:
        return fields
    return np.frombuffer(base64.b64decode(fields["base64"]), fields["dtype"])
