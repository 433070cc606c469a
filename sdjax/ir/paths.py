"""The paths that users give."""

import os
from pathlib import Path
from typing import Any

from sdjax.ir.errors import ArgumentError


def as_path(path: Any, expected: str = "the path of a file") -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ArgumentError(f"expected {expected}, not {path!r}.")
    return Path(os.path.expanduser(os.fsdecode(path)))
