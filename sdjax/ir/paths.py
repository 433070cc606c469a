"""File paths from users, and those of sdjax's caches."""

import os
import stat
from pathlib import Path
from typing import Any

from sdjax.ir.errors import ArgumentError


def as_path(path: Any, expected: str = "the path of a file") -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ArgumentError(f"expected {expected}, not {path!r}.")
    return Path(os.path.expanduser(os.fsdecode(path)))


def is_read_only(path: Path) -> bool:
    """Whether this is a regular file that the user cannot write, or that has no write bit, which binds root too."""
    if path.is_symlink() or not path.is_file():
        return False
    writable = path.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH)
    return not (writable and os.access(path, os.W_OK))


def cache_folder(name: str) -> Path:
    """Where sdjax keeps one kind of file that it can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "sdjax", name).expanduser()
