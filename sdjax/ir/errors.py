"""The errors that sdjax raises on purpose, and the phrases that their messages share."""

import difflib
import numbers
import reprlib
from collections.abc import Iterable
from typing import Any


class SdjaxError(Exception):
    """Base of every error that sdjax raises on purpose."""


class ArgumentError(SdjaxError, ValueError, TypeError):
    """A call's argument is missing, unknown or of no use."""


class ShapeError(SdjaxError, ValueError):
    """Shapes do not fit together."""


class DTypeError(SdjaxError, TypeError):
    """A dtype does not suit its use, or a conversion would change a value."""


class FeedError(SdjaxError, ValueError):
    """A feed or a batch is missing, unknown or not an array."""


class OutOfRangeError(SdjaxError, IndexError):
    """An index, a label or a divisor has a value that its op cannot take."""


class NonFiniteError(SdjaxError, FloatingPointError):
    """An op gave NaN or infinity in a run that was asked to look for them."""


class OutOfMemoryError(SdjaxError, MemoryError, RuntimeError):
    """Training needs more memory than the device has."""


class GraphError(SdjaxError, ValueError):
    """The graph cannot do, or cannot become, what was asked."""


class UnknownNameError(GraphError, KeyError):
    """The graph has nothing of that name."""

    __str__ = Exception.__str__  # KeyError would quote the whole message


class ModelFileError(SdjaxError, ValueError):
    """A model file is unreadable or damaged."""


class ModelNotFoundError(ModelFileError, FileNotFoundError):
    """A model file does not exist."""


class SaveError(SdjaxError, OSError):
    """A file could not be written. Whatever was at its path is still there."""

    __str__ = Exception.__str__  # OSError would drop the message once it has an errno


class UnsupportedError(SdjaxError, NotImplementedError):
    """The request is valid, but sdjax does not implement it."""


class NoGradientWarning(UserWarning):
    """`fit` has found trainable variables that get no gradient."""


class RecompileWarning(UserWarning):
    """The same computation keeps being compiled because an input keeps changing."""


def near_match(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` most likely stands for, if any is close."""
    by_spelling = {other.lower(): other for other in known}
    wanted = name.lower()
    for spelling, other in by_spelling.items():
        if wanted in (spelling, spelling.rpartition("/")[2]):  # wrong case, or a forgotten scope
            return other
    close = difflib.get_close_matches(wanted, by_spelling, n=1)
    return by_spelling[close[0]] if close else None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message; empty where no known name is close."""
    match = near_match(name, known)
    return "" if match is None else f" Did you mean {match!r}?"


def listing(names: Iterable[str], most: int = 8) -> str:
    """Quoted names for a message, cut short after `most`."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more if quoted else "none"


def printable(text: str) -> str:
    """`text` with control characters escaped, so that a name from a file cannot drive a terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def count(value: Any, name: str, least: int = 1) -> int:
    """`value` as an int, checked to be a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be a whole number of at least {least}, not {reprlib.repr(value)}.")
    return int(value)


def at_least_zero(value: Any, name: str) -> float:
    """`value` as a float, checked not to be negative or NaN."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise ArgumentError(f"{name} must be a number of 0 or more, not {value!r}.")
    return float(value)
