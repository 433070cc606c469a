"""Writing the files of Java SameDiff."""

from sdjax.serde.samediff.model import to_bytes

__all__ = ["to_bytes"]
