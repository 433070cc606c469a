"""External data, read without trusting its paths or its ranges."""

import contextlib
import mmap
import os
import stat
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

import onnx

from sdjax.importers.limits import Budget
from sdjax.ir.errors import ModelFileError

_KEYS = {"location", "offset", "length", "checksum", "basepath"}
_LEAST_MAPPED = 2**20  # bytes; a smaller tensor is copied, and then does not depend on its file
_MOST_MAPS = 256  # each holds a file descriptor, and some exports have a file for each tensor
# Without blocking, so that a pipe in the file's place is refused and not waited for.
_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0)


class ExternalData:
    """The data files of one model. They must lie in one of `folders`; the first is where they are looked for."""

    def __init__(self, folders: Sequence[Path], budget: Budget) -> None:
        self._folders, self._budget = folders, budget
        self._seen: set[tuple[int, int]] = set()
        self._maps: dict[tuple[int, int], mmap.mmap] = {}

    def read(self, tensor: onnx.TensorProto, size: int) -> bytes | memoryview:
        """The `size` bytes of a tensor. Those of a large one are mapped, and read from the disk when they are used."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        where = f"the external data {location!r} of the tensor {tensor.name!r}"
        if unknown := entries.keys() - _KEYS:
            raise ModelFileError(f"{where} has the unknown key {min(unknown)!r}.")
        path = self._resolve(location, where)
        offset, length = entries.get("offset", "0"), entries.get("length", str(size))
        if not (offset.isdecimal() and length.isdecimal()) or int(length) != size:
            raise ModelFileError(
                f"{where} has offset {offset!r} and length {length!r}, but its shape needs {size} bytes."
            )
        try:
            descriptor = os.open(path, _FLAGS)
            try:
                with open(descriptor, "rb", closefd=False) as file:
                    return self._range(file, int(offset), size, where)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise ModelFileError(f"cannot read {where}: {error.strerror}. It must come with the model.") from None

    def _resolve(self, location: str, where: str) -> Path:
        if not self._folders:
            raise ModelFileError(f"{where} cannot be found from a model in memory: give its folder as data_folder=.")
        relative = PureWindowsPath(location)  # which reads either kind of separator
        if not location or "\0" in location or relative.anchor or ".." in relative.parts:
            raise ModelFileError(f"{where} is not a path inside the model's folder.")
        # A Hugging Face cache links both files into a folder of blobs, so the model's real folder counts too.
        path = Path(os.path.realpath(self._folders[0].joinpath(*relative.parts)))
        if not any(path.is_relative_to(os.path.realpath(folder)) for folder in self._folders):
            raise ModelFileError(
                f"{where} is a link that leads out of the model's folder. If you trust it, give the folder that "
                "holds the data as data_folder=."
            )
        return path

    def _range(self, file: BinaryIO, offset: int, size: int, where: str) -> bytes | memoryview:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or offset + size > status.st_size:
            raise ModelFileError(f"{where} is cut short, or is no regular file: it needs {offset + size} bytes.")
        if status.st_nlink > 1 and not self._budget.limits.hard_links:
            raise ModelFileError(f"{where} has other hard links, which limits=sdjax.Limits(hard_links=False) refuses.")
        if (identity := (status.st_dev, status.st_ino)) not in self._seen:
            self._seen.add(identity)
            self._budget.add_file(status.st_size)
        self._budget.allocate(size)
        if size >= _LEAST_MAPPED and identity not in self._maps and len(self._maps) < _MOST_MAPS:
            with contextlib.suppress(OSError):  # not every file system can map
                self._maps[identity] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if size >= _LEAST_MAPPED and identity in self._maps:
            return memoryview(self._maps[identity])[offset : offset + size]
        file.seek(offset)
        return file.read(size)
