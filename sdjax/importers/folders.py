"""Opening the files that come with a model's main one, without trusting where its names and links lead."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from sdjax.importers.limits import Budget
from sdjax.ir.errors import ModelFileError

# Without blocking, so that a pipe in a file's place is refused and not waited for.
_FLAGS = getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOFOLLOW", 0)


def folders_of(model: Path | None) -> list[Path]:
    """A Hugging Face cache links all of a model's files into a folder of blobs, so its real folder counts too."""
    return [] if model is None else [model.parent, Path(os.path.realpath(model)).parent]


class Folders:
    """The places where one model's files may lie."""

    def __init__(self, paths: Sequence[Path], budget: Budget) -> None:
        self.paths, self.budget = paths, budget
        self._real, self._counted = [os.path.realpath(path) for path in paths], set[tuple[int, int]]()

    @contextmanager
    def open(self, path: Path, what: str) -> Iterator[tuple[BinaryIO, os.stat_result]]:
        """A regular file in one of the folders, which messages call `what`. An `OSError` is left to the caller."""
        real, limits = Path(os.path.realpath(path)), self.budget.limits
        if not (limits.outside_links or any(map(real.is_relative_to, self._real))):
            raise ModelFileError(
                f"{what} is a link that leads out of the model's folder. If you trust it, allow that with "
                "limits=sdjax.Limits(outside_links=True)."
            )
        with open(real, "rb", opener=lambda name, flags: os.open(name, flags | _FLAGS)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise ModelFileError(f"{what} is no regular file.")
            if status.st_nlink > 1 and not limits.hard_links:
                raise ModelFileError(f"{what} has other hard links, which sdjax.Limits(hard_links=False) refuses.")
            if (identity := (status.st_dev, status.st_ino)) not in self._counted:
                self._counted.add(identity)
                self.budget.add_file(status.st_size)
            yield file, status
