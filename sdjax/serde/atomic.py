"""Writing a file so that it is either the old one or the whole new one, whatever happens."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from sdjax.ir.errors import ArgumentError, SaveError
from sdjax.ir.paths import as_path

PARTIAL = ".sdjax-partial"  # how the name of an unfinished file ends


@contextlib.contextmanager
def replacing(path: Any) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends well. An open binary file stands for itself."""
    if hasattr(path, "write"):
        if hasattr(path, "encoding"):
            raise ArgumentError("the file is open in text mode; open it with 'wb'.")
        yield path
        return
    given = as_path(path)
    # A link is replaced and not written through: its target may be a cache's copy of somebody else's model.
    partial = (
        given.with_name(f".{os.fsdecode(os.fsencode(given.name)[:160])}.{secrets.token_hex(6)}{PARTIAL}")
        if given.name
        else given
    )
    try:
        if given.exists() and not given.is_file():
            raise SaveError(
                f"cannot write {str(given)!r}: it is {'a folder' if given.is_dir() else 'no regular file'}."
            )
        try:
            with open(partial, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if given.exists() and not given.is_symlink():
                os.chmod(partial, stat.S_IMODE(given.stat().st_mode))
            os.replace(partial, given)
        except BaseException:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise
    except SaveError:
        raise
    except OSError as error:
        cause = f"there is no folder {str(given.parent)!r}" if not given.parent.is_dir() else error.strerror or error
        failure = SaveError(f"cannot write {str(given)!r}: {cause}. Nothing was changed.")
        failure.errno = error.errno
        raise failure from error
    _sync_folder(given.parent)


def _sync_folder(folder: Path) -> None:
    """Make the rename last through a power cut, where the system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
