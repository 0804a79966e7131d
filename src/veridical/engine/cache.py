"""The disk cache of model outputs: bounded, checksummed, and safe for concurrent runs."""

import errno
import io
import json
import logging
import math
import os
import secrets
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self, cast

import diskcache
import platformdirs
import xxhash

from veridical.core.errors import InputError, describe_error
from veridical.core.model_types import ModelOutput
from veridical.engine.serialization import deserialize, serialize

DEFAULT_GIGABYTES = 10.0
MAX_TEMPORARY_BYTES = 2 * 10**9
"""A temporary cache serves only the units in flight and the report's examples."""
RESERVED_BYTES = 8 * 2**20
"""Never used for entries: SQLite's write-ahead log alone grows to 4 MB."""
CHECKSUM_BYTES = 16

logger = logging.getLogger("veridical")


def get_cache_directory() -> Path:
    """Return `VERIDICAL_CACHE`, or the platform's cache directory."""
    override = os.environ.get("VERIDICAL_CACHE")
    return Path(override).expanduser() if override else platformdirs.user_cache_path("veridical")


def get_size_limit() -> int:
    """Return the maximum size of a cache in bytes, from `VERIDICAL_CACHE_GB` or the default."""
    text = os.environ.get("VERIDICAL_CACHE_GB") or DEFAULT_GIGABYTES
    try:
        gigabytes = float(text)
    except ValueError:
        gigabytes = math.nan
    if not 0 <= gigabytes < 1e9:
        raise InputError(f"VERIDICAL_CACHE_GB={text} is not a number of gigabytes")
    return int(gigabytes * 1e9)


class _BytesOnlyDisk(diskcache.Disk):  # type: ignore[misc]
    """Storage that never unpickles an entry, even if the index was modified to request that."""

    def fetch(self, mode: int, filename: str, value: Any, read: bool) -> Any:
        is_pickled = mode == diskcache.core.MODE_PICKLE
        return None if is_pickled else super().fetch(mode, filename, value, read)

    def filename(self, key: object = None, value: object = None) -> tuple[str, str]:
        """Use 256 subdirectories. With diskcache's 65,536, nearly every write creates one."""
        name = secrets.token_hex(16)
        relative_path = Path(name[:2], f"{name[2:]}.val")
        return str(relative_path), str(self._directory / relative_path)

    def _write(self, full_path: str, *arguments: Any) -> Any:
        try:
            return super()._write(full_path, *arguments)
        except OSError:  # diskcache would leave the partial file, which is never evicted.
            with suppress(OSError):
                Path(full_path).unlink()
            raise


class DiskCache:
    """A key-value store with least-recently-used eviction.

    A corrupt entry is a miss, and an I/O error causes one warning instead of failing the run. The
    cache uses at most half of the available disk space, and shrinks as other files take it.

    Attributes:
        max_bytes: The size limit, regardless of free space.
    """

    def __init__(self, directory: Path, max_bytes: int | None = None) -> None:
        self.directory = directory
        self.max_bytes = get_size_limit() if max_bytes is None else min(max_bytes, get_size_limit())
        self._has_warned = False
        self._cache: diskcache.Cache | None = None
        with self._suppress_io_errors():
            self._cache = diskcache.Cache(
                directory,
                disk=_BytesOnlyDisk,
                size_limit=self.max_bytes,
                eviction_policy="least-recently-used",
                # The default of 10 would evict much of a small cache on each write.
                cull_limit=2,
            )

    @classmethod
    def open_predictions(cls) -> Self:
        """Open the output cache that all runs share."""
        return cls(get_cache_directory() / "prediction-store")

    @classmethod
    def open_runtime_info(cls) -> Self:
        """Open the cache of backend selections and costs, separate so that no output evicts one."""
        return cls(get_cache_directory() / "model-facts")

    def get_output(self, key: str) -> ModelOutput | None:
        """Read a model's output, or return None."""
        return cast("ModelOutput | None", self.get_value(key))

    def put_output(self, key: str, output: ModelOutput) -> None:
        """Store `output` losslessly, so that cached and uncached runs have equal findings."""
        self.put_value(key, output)

    def get_value(self, key: str) -> Any:
        """Read what `put_value` stored, or return None."""
        return None if (payload := self._read(key)) is None else deserialize(payload)

    def put_value(self, key: str, value: object) -> None:
        """Store any value that `serialize` accepts."""
        self._write(key, *serialize(value))

    def get_json(self, key: str) -> Any:
        """Read a JSON value, or return None."""
        return json.loads(self._read(key) or b"null")

    def put_json(self, key: str, value: object) -> None:
        """Store a JSON value."""
        self._write(key, json.dumps(value).encode())

    def get_usage(self) -> tuple[int, int]:
        """Return the number of entries and their size in bytes."""
        return (0, 0) if self._cache is None else (len(self._cache), self._cache.volume())

    def clear(self) -> None:
        """Remove every entry."""
        if self._cache is not None:
            self._cache.clear(retry=True)

    def close(self) -> None:
        """Close the connection to the index."""
        if self._cache is not None:
            self._cache.close()

    def _read(self, key: str) -> bytes | None:
        entry = None
        with self._suppress_io_errors():
            # `get` locks the index to record the access, even on a miss. `in` does not.
            if self._cache is not None and key in self._cache:
                entry = self._cache.get(key, retry=True)
        if not isinstance(entry, bytes):
            return None
        payload = entry[CHECKSUM_BYTES:]
        return payload if entry[:CHECKSUM_BYTES] == _compute_checksum(key, payload) else None

    def _write(self, key: str, *buffers: bytes | memoryview) -> None:
        if (cache := self._cache) is None:
            return
        entry = b"".join([_compute_checksum(key, *buffers), *buffers])
        with self._suppress_io_errors():
            free_bytes = shutil.disk_usage(self.directory).free
            available_bytes = free_bytes + cache.volume() - RESERVED_BYTES
            cache.size_limit = min(self.max_bytes, max(0, available_bytes // 2))
            try:
                if len(entry) <= cache.size_limit:
                    # As a stream, because diskcache would write bytes line by line.
                    cache.set(key, io.BytesIO(entry), read=True, retry=True)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                # `disk_usage` does not reflect a quota.
                cache.size_limit = self.max_bytes = cache.volume() // 2
            if self.max_bytes and cache.volume() > cache.size_limit:
                cache.cull(retry=True)

    @contextmanager
    def _suppress_io_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            if not self._has_warned:
                message = "Continuing without the cache in %s (%s)"
                logger.warning(message, self.directory, describe_error(error))
            self._has_warned = True


def _compute_checksum(key: str, *buffers: bytes | memoryview) -> bytes:
    # Including the key detects a file that belongs to another entry.
    checksum = xxhash.xxh3_128(key.encode())
    for buffer in buffers:
        checksum.update(buffer)
    return checksum.digest()
