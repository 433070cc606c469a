"""The files that listeners write as they go."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sdjax.ir.errors import ArgumentError, SaveError
from sdjax.ir.paths import as_path


def local_path(path: Any) -> Path:
    """An absolute path, so that a later change of directory does not move the log."""
    local = as_path(path, "a path")
    if "://" in os.fsdecode(path):
        raise ArgumentError(f"listeners write to local folders, and {path!r} is a URL.")
    return local.absolute()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Reports the system's errors as ours."""
    try:
        yield
    except SaveError:
        raise
    except OSError as error:
        failure = SaveError(f"cannot write {str(path)!r}: {error.strerror or error}.")
        failure.errno = error.errno
        raise failure from error


class GrowingFile:
    """A new file that is whole after each `append`, with `tail` at its end. It is never held open."""

    def __init__(self, path: Path, head: bytes, tail: bytes = b"") -> None:
        self.path, self._end, self._tail = path, len(head), tail
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "xb") as file:
                file.write(head + tail)

    def append(self, data: bytes) -> None:
        with writing(self.path):
            try:
                self._write(data + self._tail)
            except OSError:  # a full disk may have taken a part
                with contextlib.suppress(OSError):
                    os.truncate(self.path, self._end + len(self._tail))
                    self._write(self._tail)
                raise
        self._end += len(data)

    def _write(self, data: bytes) -> None:
        with open(self.path, "r+b") as file:
            file.seek(self._end)
            file.write(data)
