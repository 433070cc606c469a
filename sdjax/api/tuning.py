"""The part of `SameDiff` that prepares a model for fine-tuning."""

from sdjax.api.editing import Editing


class Tuning(Editing):
    """A base of `SameDiff`."""
