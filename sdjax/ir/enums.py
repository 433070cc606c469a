"""The base of every public enum."""

from enum import StrEnum
from typing import Self

from sdjax.ir.errors import ArgumentError, listing


class Choice(StrEnum):
    """An enum whose members are also their lower-case names, and which reads a name in any case."""

    @classmethod
    def _missing_(cls, value: object) -> Self:
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        choices = listing((member.value for member in cls), most=len(cls))
        raise ArgumentError(f"{value!r} is no {cls.__name__}. Choose from {choices}.")
