"""TensorBoard's event files: protobuf messages in checksummed records.

The few messages are encoded here, because loading a schema would clash with TensorFlow's own in one process.
"""

import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sdjax.ir.dtypes import HostArray

# The fields of an Event.
WALL_TIME, STEP, FILE_VERSION, GRAPH, SUMMARY, SESSION_LOG = 1, 2, 3, 4, 5, 7

_VARINT, _DOUBLE, _BYTES, _FLOAT = 0, 1, 2, 5


def _varint(n: int) -> bytes:
    n &= 2**64 - 1
    out = bytearray()
    while n > 127:
        out.append(n & 127 | 128)
        n >>= 7
    out.append(n)
    return bytes(out)


def field(number: int, value: int | float | str | bytes) -> bytes:
    """One field below 16. A float is a double, and bytes may be a message or a packed list."""
    if isinstance(value, int):
        return bytes([number << 3 | _VARINT]) + _varint(value)
    if isinstance(value, float):
        return struct.pack("<Bd", number << 3 | _DOUBLE, value)
    data = value.encode(errors="backslashreplace") if isinstance(value, str) else value
    return bytes([number << 3 | _BYTES]) + _varint(len(data)) + data


def fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number and value. It raises ValueError, IndexError or struct.error on other data."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = 0
        for shift in range(0, 70, 7):
            value, position = value | (message[position] & 127) << shift, position + 1
            if message[position - 1] < 128:
                return value
        raise ValueError("a number is too long")

    while position < len(message):
        number, kind = divmod(varint(), 8)
        if kind == _VARINT:
            yield number, varint()
        elif kind in (_DOUBLE, _FLOAT, _BYTES):
            size = varint() if kind == _BYTES else 8 if kind == _DOUBLE else 4
            data, position = message[position : position + size], position + size
            yield number, data if kind == _BYTES else struct.unpack("<d" if size == 8 else "<f", data)[0]
        else:
            raise ValueError("a field is of an unknown kind")


def _checksum(data: bytes) -> bytes:
    import google_crc32c  # here, since it warns on import where it has no compiled part

    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def record(wall_time: float, step: int, number: int, content: str | bytes) -> bytes:
    """An Event, as it stands in the file."""
    event = field(WALL_TIME, wall_time) + field(STEP, step) + field(number, content)
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def read_events(path: Path) -> Iterator[dict[int, Any]]:
    """The fields of each Event, up to the first that is torn or damaged, where TensorBoard stops too."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        while len(head := file.read(12)) == 12 and head[8:] == _checksum(head[:8]):
            event = file.read(min(int.from_bytes(head[:8], "little"), size))
            if file.read(4) != _checksum(event):
                return
            yield dict(fields(event))


def scalar(tag: str, value: float) -> bytes:
    """A Summary; several may be joined."""
    try:
        single = struct.pack("<f", value)
    except OverflowError:
        single = struct.pack("<f", value * np.inf)
    return field(1, field(1, tag) + bytes([2 << 3 | _FLOAT]) + single)


def histogram(tag: str, values: HostArray, bins: int) -> bytes:
    """A Summary of finite float64 values, of which there is at least one."""
    low, high = float(values.min()), float(values.max())
    shares = np.linspace(0, 1, bins + 1 if low < high else 2)
    with np.errstate(over="ignore", invalid="ignore"):
        edges = np.maximum.accumulate(np.clip(low * (1 - shares) + high * shares, low, high))  # high - low may overflow
        figures = low, high, float(values.size), float(values.sum()), float(values @ values)
    lists = edges[1:].astype("<f8").tobytes(), np.histogram(values, edges)[0].astype("<f8").tobytes()
    parts: list[float | bytes] = [*figures, *lists]
    return field(1, field(1, tag) + field(5, b"".join(field(i + 1, part) for i, part in enumerate(parts))))


def node(
    name: str, op: str, inputs: Sequence[str], texts: Mapping[str, str], shapes: Sequence[Sequence[int | None] | None]
) -> bytes:
    """A GraphDef of one node; several may be joined."""
    attributes = {key: field(2, text) for key, text in texts.items()}
    if shapes:
        attributes["_output_shapes"] = field(1, b"".join(field(7, _shape(shape)) for shape in shapes))
    entries = (field(5, field(1, key) + field(2, value)) for key, value in attributes.items())
    return field(1, b"".join([field(1, name), field(2, op), *(field(3, each) for each in inputs), *entries]))


def _shape(shape: Sequence[int | None] | None) -> bytes:
    if shape is None:
        return field(3, True)
    return b"".join(field(2, field(1, -1 if size is None else int(size))) for size in shape)
