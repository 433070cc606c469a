"""sdjax's own file format."""

from sdjax.serde.native.container import MAGIC
from sdjax.serde.native.reader import read
from sdjax.serde.native.writer import write

__all__ = ["MAGIC", "read", "write"]
