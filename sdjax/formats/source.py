"""What a model is loaded from: a file, a folder, bytes, an open file, or an object in memory."""

from __future__ import annotations

import functools
import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from sdjax.ir.dtypes import HostArray
from sdjax.ir.errors import ArgumentError, ModelFileError, ModelNotFoundError, SdjaxError, did_you_mean
from sdjax.ir.memory import aligned_empty

DEFAULT_SIGNATURE = "serving_default"  # of SavedModels and TFLite files
MAX_BYTES = 2**31 - 1  # what one protobuf or FlatBuffer can hold

_HEAD_BYTES = 1 << 16  # a text file may begin with long comments
_CHUNK = 1 << 20  # bytes read at once; a compressed file makes a temporary copy of each read

_FAILED_DOWNLOADS = {
    b"version https://git-lfs": "a Git LFS pointer, not the model itself; run `git lfs pull`",
    b"<!doctype html": "a web page; download the raw file",
    b"<html": "a web page; download the raw file",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
}


@dataclass(eq=False, repr=False)
class ModelSource:
    """A model that has not been read yet. Unless `content`, `file` or `parsed` is set, it is on disk at `path`."""

    label: str  # how messages name it
    path: Path | None = None  # where a reader finds the model's other files
    is_folder: bool = False
    content: bytes | None = None
    file: BinaryIO | None = None  # seekable
    start: int = 0  # where the model begins in `file`
    parsed: Any = None  # such as a protobuf message

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """A seekable file of any size, at the model's first byte. An `OSError` in the block is a `ModelFileError`."""
        with _reporting(self.label):
            if self.file is not None:
                self.file.seek(self.start)
                yield self.file
            elif self.content is None and self.path is not None:
                with self.path.open("rb") as file:
                    yield file
            else:
                yield io.BytesIO(self.content or b"")

    @functools.cached_property
    def head(self) -> bytes:
        """The first bytes, by which formats are recognised. A folder and a parsed model have none."""
        if self.is_folder:
            return b""
        with self.open() as file:
            return file.read(_HEAD_BYTES)

    @functools.cached_property
    def data(self) -> bytes:
        """All the bytes, for a format that is one protobuf or FlatBuffer."""
        with self.open() as file:
            if self.on_disk:
                check_size(os.fstat(file.fileno()).st_size, self.label)
            data = file.read() if self.content is None else self.content
        check_size(len(data), self.label)
        return data

    @property
    def on_disk(self) -> bool:
        return self.content is None and self.file is None and self.parsed is None

    def release(self) -> None:
        """Free `data` once it is parsed, since the message and its arrays are two more copies."""
        vars(self).pop("data", None)


def as_source(given: Any) -> ModelSource:
    if isinstance(given, ModelSource):
        return given
    if isinstance(given, bytes | bytearray | memoryview):
        return ModelSource("the data", content=bytes(given))
    if hasattr(given, "SerializeToString"):
        return ModelSource("the model", parsed=given)
    if isinstance(given, str) and given.lower().startswith(("http://", "https://")):
        raise ModelNotFoundError(f"{given!r} is a web address, and sdjax reads only files. Download it first.")
    if isinstance(given, str | os.PathLike):
        return _at_path(Path(os.path.expanduser(os.fsdecode(given))))
    if not hasattr(given, "read"):
        raise ArgumentError(f"a model is given as a path, bytes or a binary file, not a {type(given).__name__}.")
    if hasattr(given, "encoding"):
        raise ArgumentError("the model's file is open in text mode; open it with 'rb'.")
    name = getattr(given, "name", None)
    label, path = (repr(name), Path(name)) if isinstance(name, str) and os.path.isfile(name) else ("the file", None)
    with _reporting(label):
        if hasattr(given, "readinto") and hasattr(given, "seekable") and given.seekable():
            return ModelSource(label, path, file=given, start=given.tell())
        return ModelSource(label, path, content=given.read())


def _at_path(path: Path) -> ModelSource:
    with _reporting(label := repr(str(path))):
        try:
            mode = path.stat().st_mode
        except FileNotFoundError:
            beside = os.listdir(path.parent) if path.parent.is_dir() else []
            raise ModelNotFoundError(f"there is no file {label}.{did_you_mean(path.name, beside)}") from None
        if stat.S_ISREG(mode) or stat.S_ISDIR(mode):
            return ModelSource(label, path, is_folder=stat.S_ISDIR(mode))
        with path.open("rb") as pipe:  # which can be read only once, and may never end
            check_size(len(content := pipe.read(MAX_BYTES + 1)), label)
        return ModelSource(label, path, content=content)


@contextmanager
def _reporting(label: str) -> Iterator[None]:
    try:
        yield
    except SdjaxError:
        raise
    except OSError as error:
        raise ModelFileError(f"cannot read {label}: {error.strerror or error}.") from None


def read_aligned(file: Any, size: int) -> HostArray:
    """The next `size` bytes of a binary file, in new, aligned, read-only memory. Fewer if the file ends first."""
    data, filled = aligned_empty(size), 0
    while filled < size and (count := file.readinto(data.data[filled : filled + _CHUNK])):
        filled += count
    data.flags.writeable = False
    return data[:filled]


def check_size(size: int, label: str) -> None:
    if size > MAX_BYTES:
        raise ModelFileError(f"{label} is over 2 GiB, which no model file can be: its weights belong in external data.")


def require_content(head: bytes, label: str) -> None:
    """Refuse, by its first bytes, what a failed download leaves in the place of a file."""
    if not head:
        raise ModelFileError(f"{label} is empty.")
    for magic, description in _FAILED_DOWNLOADS.items():
        if head[:64].lstrip().lower().startswith(magic):
            raise ModelFileError(f"{label} is {description}.")
