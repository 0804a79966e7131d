"""Serializes requests and outputs from their fields, for cache keys and cache entries."""

import dataclasses
import io
import json
from collections.abc import Callable, Mapping
from typing import Any, get_args

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from veridical.core.camera import Camera
from veridical.core.hashing import hash_array, hash_json
from veridical.core.model_types import Frame, ModelOutput, Request


def hash_fields(value: object) -> str:
    """Hash the type and fields of a request, or of any value that `serialize` accepts."""
    return hash_json(_encode(value, hash_array))


def serialize(value: object) -> list[bytes | memoryview]:
    """Encode requests, outputs, arrays and JSON values, nested in any way, without pickling.

    Returns:
        Buffers to concatenate: a line of JSON, and then each array in the .npy format.
    """
    buffers: list[bytes | memoryview] = []

    def append_array(array: NDArray[Any]) -> None:
        array, header = np.require(array, requirements="C"), io.BytesIO()
        npy.write_array_header_1_0(header, npy.header_data_from_array_1_0(array))
        buffers.extend([header.getvalue(), array.ravel().data])

    return [json.dumps(_encode(value, append_array)).encode() + b"\n", *buffers]


def deserialize(payload: bytes) -> Any:
    """Invert `serialize`. Every sequence becomes a tuple."""
    stream = io.BytesIO(payload)
    types = [Camera, Frame, *get_args(ModelOutput), *_list_subclasses(Request)]
    types_by_name = {record_type.__name__: record_type for record_type in types}

    def decode(node: Any) -> Any:
        if isinstance(node, list):
            return tuple(map(decode, node))
        if not isinstance(node, dict):
            return node
        if "array" in node:
            return np.load(stream)
        fields = {name: decode(child) for name, child in node["fields"].items()}
        return types_by_name[node["type"]](**fields) if node["type"] else fields

    return decode(json.loads(stream.readline()))


def _encode(value: Any, encode_array: Callable[[NDArray[Any]], object]) -> object:
    """Convert `value` to JSON values, omitting dataclass fields with `affects_output` False."""
    if isinstance(value, np.ndarray):
        return {"array": encode_array(value)}
    type_name: str | None = type(value).__name__
    if dataclasses.is_dataclass(value):
        fields = {
            field.name: getattr(value, field.name)
            for field in dataclasses.fields(value)
            if field.metadata.get("affects_output", True)
        }
    elif isinstance(value, ModelOutput):
        fields = value._asdict()
    elif isinstance(value, Mapping):
        type_name, fields = None, dict(value)
    elif isinstance(value, list | tuple):
        return [_encode(item, encode_array) for item in value]
    else:
        return value.item() if isinstance(value, np.generic) else value
    encoded = {name: _encode(child, encode_array) for name, child in fields.items()}
    return {"type": type_name, "fields": encoded}


def _list_subclasses(base: type) -> list[type]:
    children: list[type] = base.__subclasses__()
    return [base, *(cls for child in children for cls in _list_subclasses(child))]
