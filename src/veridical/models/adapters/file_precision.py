"""Reads the precision in which an ONNX or OpenVINO file stores its weights, without loading it."""

import math
import mmap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

Span = tuple[int, int]
"""The start and end offsets of a length-delimited protobuf field."""

FLOAT_PRECISIONS = ("fp32", "fp16", "bf16", "fp64")
ONNX_TYPES = {
    1: "fp32", 10: "fp16", 16: "bf16", 11: "fp64", 2: "int8", 3: "int8", 4: "int16", 5: "int16",
    17: "fp8", 18: "fp8", 19: "fp8", 20: "fp8", 21: "int4", 22: "int4", 23: "fp4",
}  # fmt: skip
"""By `TensorProto.DataType`. The wider integers hold shapes and indices, not weights."""
OPENVINO_TYPES = {
    "f32": "fp32", "f16": "fp16", "bf16": "bf16", "f64": "fp64", "i8": "int8", "u8": "int8",
    "i4": "int4", "u4": "int4", "nf4": "nf4", "f8e4m3": "fp8", "f8e5m2": "fp8", "f4e2m1": "fp4",
}  # fmt: skip
ONNX_QUANTIZED_OPERATORS = (b"uantize", b"QLinear", b"Integer", b"QGemm", b"QAttention")
ONNX_PACKED_OPERATORS = {b"MatMulNBits", b"MatMulBnb4"}
"""These pack 4-bit weights, or some other `bits`, into tensors that are declared as uint8."""


def read_onnx_precision(path: Path) -> str:
    """Return the quantized type if an operator is quantized, else the most common float type.

    Raises:
        ValueError: The file is not a protobuf message.
    """
    element_counts, operators, packed_bits = Counter[str](), set[bytes](), list[int]()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        # Field numbers, from onnx.proto. Model: graph 7. Graph: node 1, initializer 5. Node:
        # op_type 4, attribute 5. Attribute: name 1, i 3, t 5, g 6. Tensor: dims 1, data_type 2.
        graphs = _list_messages(data, (0, len(data)), 7)
        while graphs:
            tensors = _list_messages(data, graph := graphs.pop(), 5)
            for node in _list_messages(data, graph, 1):
                operator = _read_bytes(data, node, 4)
                operators.add(operator)
                bits = [4]
                for attribute in _list_messages(data, node, 5):
                    tensors += _list_messages(data, attribute, 5)
                    graphs += _list_messages(data, attribute, 6)
                    if _read_bytes(data, attribute, 1) == b"bits":
                        bits = _list_integers(data, attribute, 3)
                packed_bits += bits if operator in ONNX_PACKED_OPERATORS else []
            for tensor in tensors:
                for precision in filter(None, map(ONNX_TYPES.get, _list_integers(data, tensor, 2))):
                    element_counts[precision] += math.prod(_list_integers(data, tensor, 1))
    if packed_bits:
        return f"int{min(packed_bits)}"
    is_quantized = any(part in name for name in operators for part in ONNX_QUANTIZED_OPERATORS)
    return _select_precision(element_counts, is_quantized=is_quantized)


def read_openvino_precision(path: Path) -> str:
    """Return the precision of an OpenVINO IR from its .xml file, as for `read_onnx_precision`.

    Raises:
        ValueError: The file is not XML.
    """
    try:
        layers = [*ElementTree.parse(path).iter("layer")]
    except ElementTree.ParseError as error:
        raise ValueError(str(error)) from error
    element_counts = Counter[str]()
    for constant in (d for layer in layers if layer.get("type") == "Const" for d in layer):
        if precision := OPENVINO_TYPES.get(constant.get("element_type", "")):
            sides = constant.get("shape", "").replace(",", " ").split()
            element_counts[precision] += math.prod(map(int, sides))
    # Weight-only compression leaves no dedicated operator, only integer constants.
    float_count = sum(element_counts[name] for name in FLOAT_PRECISIONS)
    is_quantized = 10 * float_count < 9 * element_counts.total() or any(
        layer.get("type") in {"FakeQuantize", "FakeConvert"} for layer in layers
    )
    return _select_precision(element_counts, is_quantized=is_quantized)


def _select_precision(element_counts: Counter[str], *, is_quantized: bool) -> str:
    ranked = (name for name, _ in element_counts.most_common())
    matches = (name for name in ranked if (name not in FLOAT_PRECISIONS) == is_quantized)
    return next(matches, "int8" if is_quantized else "fp32")


def _list_messages(data: mmap.mmap, message: Span, number: int) -> list[Span]:
    return [value for value in _iterate_field(data, message, number) if isinstance(value, tuple)]


def _read_bytes(data: mmap.mmap, message: Span, number: int) -> bytes:
    return b"".join(data[start:end] for start, end in _list_messages(data, message, number))


def _list_integers(data: mmap.mmap, message: Span, number: int) -> list[int]:
    integers = []
    for value in _iterate_field(data, message, number):
        if isinstance(value, int):
            integers.append(value)
            continue
        offset, end = value  # A packed repeated field.
        while offset < end:
            integer, offset = _read_varint(data, offset)
            integers.append(integer)
    return integers


def _iterate_field(data: mmap.mmap, message: Span, number: int) -> Iterator[int | Span]:
    """Yield the varint and length-delimited values of one field of a protobuf message."""
    offset, end = message
    while offset < end:
        tag, offset = _read_varint(data, offset)
        if (wire_type := tag & 7) in (1, 5):
            offset += 8 if wire_type == 1 else 4
            continue
        integer, start = _read_varint(data, offset)
        offset = start + (integer if wire_type == 2 else 0)
        if wire_type not in (0, 2) or offset > end:
            raise ValueError(f"invalid protobuf field at byte {start}")
        if tag >> 3 == number:
            yield (start, offset) if wire_type == 2 else integer


def _read_varint(data: mmap.mmap, offset: int) -> tuple[int, int]:
    """Return the value and the offset after it."""
    value = 0
    for index, byte in enumerate(data[offset : offset + 10]):
        value |= (byte & 127) << (7 * index)
        if byte < 128:
            return value, offset + index + 1
    raise ValueError(f"invalid protobuf varint at byte {offset}")
