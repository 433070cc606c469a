"""Reading an ONNX file so that its large initializers go once, straight into memory that the device can use.

protobuf would copy each of them twice more. So the fields that lead to them are walked here, and it gets the rest.
This module does not import `onnx`, which takes as long as reading 100 MB: the two run side by side.
"""

import os
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from sdjax.formats.read_ahead import ReadAhead, reading_ahead
from sdjax.formats.source import MAX_BYTES, ModelSource, check_size, read_aligned
from sdjax.ir.errors import ModelFileError
from sdjax.ir.graph import Graph, collector_paused
from sdjax.ir.stored import StoredModel

LEAST_DETACHED = 1 << 12  # bytes
# Field numbers: of a model, of a graph, and of a tensor.
_GRAPH, _INITIALIZER, _FLOAT_DATA, _RAW_DATA = 7, 5, 4, 9
_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # wire types
_WINDOW, _LONGEST_HEADER = 1 << 13, 20
_READ_DURING_IMPORT = 1 << 27  # bytes. Huge pages cannot speed that up, and waiting for them stalls the import too.
_MOST_FIELDS = 1 << 20  # a damaged file can have a field in every two bytes, which Python would take minutes to walk


class Parsed(NamedTuple):
    model: Any  # a ModelProto
    detached: dict[str, memoryview]  # the data of those of the main graph's initializers that have none in `model`
    size: int  # of the file


def read(
    source: ModelSource,
    *,
    outputs: Any,
    limits: Any,
    data_folder: Any = None,
    memory_map: bool = False,
    overrides: Any = None,
) -> StoredModel:
    with collector_paused(), reading_ahead(graph := Graph()) as ahead:
        parsed = parse(source, ahead) if source.parsed is None else Parsed(source.parsed, {}, 0)
        from sdjax.importers.onnx.model import translate

        translate(source, parsed, graph, ahead, outputs, limits, data_folder, memory_map, overrides)
    return StoredModel(graph)


def parse(source: ModelSource, ahead: ReadAhead) -> Parsed:
    with source.open() as file:
        start = file.tell()
        check_size(size := file.seek(0, os.SEEK_END) - start, source.label)
        walk = _Walk(file, source, ahead)
        try:
            parts = list(walk.model(start, start + size))
        except _IrregularError:
            parts = [_Part("model", start, start + size)]
        parsed = Parsed(*_merged(parts, walk), size)
    if not parsed.model.graph.output:
        raise ModelFileError(f"{source.label} is not an ONNX model, or is damaged or cut short.")
    return parsed


class _IrregularError(Exception):
    """The walk cannot follow the file, so protobuf must judge it."""


class _Part(NamedTuple):
    """Some fields of the model or of its graph, or one whole initializer."""

    message: str
    start: int
    end: int
    data: tuple[int, int, int, memoryview] | None = None  # a large field's number, start, end and content


def _merged(parts: list[_Part], walk: "_Walk") -> tuple[Any, dict[str, memoryview]]:
    """Parsing the parts of a message one after another gives the same as parsing it whole."""
    from google.protobuf.message import DecodeError
    from onnx import ModelProto, TensorProto

    model, detached = ModelProto(), {}
    try:
        for message, start, end, data in parts:
            if message != "tensor":
                (model if message == "model" else model.graph).MergeFromString(walk.read(start, end))
                continue
            tensor = model.graph.initializer.add()
            if data:
                number, field, stop, content = data
                tensor.ParseFromString(walk.read(start, field) + walk.read(stop, end))
                # Packed floats are the same bytes as raw ones.
                are_floats = tensor.data_type == TensorProto.FLOAT and not tensor.float_data
                if (number == _RAW_DATA or are_floats) and not tensor.HasField("raw_data"):
                    detached[tensor.name] = content
                    continue
            tensor.ParseFromString(walk.read(start, end))
    except (DecodeError, UnicodeDecodeError):
        model.Clear()
    return model, detached


class _Walk:
    def __init__(self, file: BinaryIO, source: ModelSource, ahead: ReadAhead) -> None:
        self._file, self._label, self._ahead, self._steps = file, source.label, ahead, _MOST_FIELDS
        self._status = os.fstat(file.fileno()) if source.on_disk else None

    def model(self, start: int, end: int) -> Iterator[_Part]:
        for number, field, content, stop in self._large_fields(start, end):
            if number == _GRAPH:
                yield _Part("model", start, field)
                yield from self._graph(content, start := stop)
        yield _Part("model", start, end)

    def _graph(self, start: int, end: int) -> Iterator[_Part]:
        for number, field, content, stop in self._large_fields(start, end):
            if number == _INITIALIZER:
                yield _Part("graph", start, field)
                yield self._tensor(content, start := stop)
        yield _Part("graph", start, end)

    def _tensor(self, start: int, end: int) -> _Part:
        """Data that is spread over many fields, as strings are, is not looked through."""
        number, field, content, stop = next(self._large_fields(start, end, within=LEAST_DETACHED), (0, 0, 0, 0))
        if number not in (_RAW_DATA, _FLOAT_DATA):
            return _Part("tensor", start, end)
        data, status = None, self._status
        if status:
            huge = status.st_size > _READ_DURING_IMPORT
            data = self._ahead.start(self._file, status, content, stop - content, self._label, huge=huge)
        if data is None:
            self._file.seek(content)
            data = read_aligned(self._file, stop - content).data
        return _Part("tensor", start, end, (number, field, stop, data))

    def _large_fields(self, position: int, end: int, within: int = MAX_BYTES) -> Iterator[tuple[int, int, int, int]]:
        """The number of each large field of a message, where it starts, where its content does, and where it ends."""
        window, base, last = b"", position, min(position + within, end - LEAST_DETACHED)
        while position < last:
            self._steps -= 1
            if self._steps < 0:
                raise _IrregularError
            if position + _LONGEST_HEADER > base + len(window):
                window, base = self.read(position, min(position + _WINDOW, end)), position
            tag, at = _varint(window, position - base)
            if (kind := tag & 7) in (_VARINT, _DELIMITED):
                number, at = _varint(window, at)
                size = number if kind == _DELIMITED else 0
            elif (size := _FIXED_SIZES.get(kind, -1)) < 0:
                raise _IrregularError
            if (stop := base + at + size) > end:
                raise _IrregularError
            if size >= LEAST_DETACHED:
                yield tag >> 3, position, base + at, stop
            position = stop

    def read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        data = self._file.read(end - start)
        while len(data) < end - start:  # an unbuffered file may give less
            if not (more := self._file.read(end - start - len(data))):
                raise ModelFileError(f"{self._label} became shorter while it was read.")
            data += more
        return data


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number at this position, and the position after it."""
    if data[at] < 0x80:
        return data[at], at + 1
    number = 0
    for count, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, at + count + 1
    raise _IrregularError
