"""The part of `SameDiff` that chooses how ops are run, and says what it chose."""

from sdjax.api.editing import Editing


class Explaining(Editing):
    """A base of `SameDiff`."""
