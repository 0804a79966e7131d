"""Non-cryptographic content hashes of arrays, files and JSON values."""

import hashlib
import json
from typing import Any, Literal, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray


def hash_json(value: object) -> str:
    """Hash a JSON-serialisable value, independently of key order."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def hash_array(array: NDArray[Any]) -> str:
    """Hash an array's values, shape and dtype."""
    digest = xxhash.xxh3_128_hexdigest(np.ascontiguousarray(array).data)
    return hash_json([digest, array.shape, array.dtype.str])


class Readable(Protocol):
    """A file on disk or in an archive."""

    def open(self, mode: Literal["rb"], /) -> Any:
        """Return a binary stream."""


def hash_file(path: Readable) -> str:
    """Hash a file's content in chunks."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
