"""Ops on strings. They run on the host, and so not under your own `jit`."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, cast

import numpy as np

from sdjax.ir.dtypes import BOOL, FLOAT32, INT64, STRING, DType, HostArray
from sdjax.ir.errors import ArgumentError
from sdjax.ir.types import TensorType
from sdjax.ops.geometry import need_rank
from sdjax.ops.problems import Problem, dtype_problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Anything, Array, Ints, Text
from sdjax.ops.text.regex import usable

Grams = tuple[tuple[int | str, ...], ...]


def like_x(dtype: DType, kept: slice = slice(None), *more: None) -> Callable[..., TensorType]:
    """An `infer` for a result that has these axes of x, and then some dynamic ones."""
    return lambda x, **_: TensorType(dtype, None if x.shape is None else (*x.shape[kept], *more))


def _words(x: HostArray) -> list[str]:
    words = x.ravel().tolist()
    if any(isinstance(word, bytes) for word in words):
        raise dtype_problem("needs UTF-8 text, but {} holds other bytes", x)
    return words


def _padded(rows: Sequence[list[str]], shape: Ints, padding: str) -> HostArray:
    width = max(map(len, rows), default=0)
    return np.array([row + [padding] * (width - len(row)) for row in rows], STRING).reshape(*shape, width)


@op(host_only=True, infer=like_x(BOOL))
def match_strings(x: Text, pattern: str) -> HostArray:
    """Whether each whole string matches a pattern in RE2's syntax."""
    regex = usable(pattern)
    return np.array([regex.fullmatch(word) is not None for word in _words(x)], BOOL).reshape(x.shape)


@op(host_only=True, results=2, infer=lambda x, **_: (like_x(STRING, slice(None), None)(x), like_x(INT64)(x)))
def split_strings(x: Text, delimiter: str = "", most: int = -1) -> tuple[HostArray, HostArray]:
    """The parts of each string along a new last axis, padded with "", and their int64 number. "" has none.

    Without a delimiter, runs of whitespace separate them. `most` limits the number of splits, unless that is negative.
    """
    words = _words(x) if delimiter else [word.strip() for word in _words(x)]
    rows = [word.split(delimiter or None, most) if word else [] for word in words]
    return _padded(rows, x.shape, ""), np.array([len(row) for row in rows], INT64).reshape(x.shape)


def _change_case(word: str, change: Callable[[str], str]) -> str:
    """Change case letter by letter, as C does, so that "ß" stays one letter and a final sigma is not special."""
    if word.isascii():
        return change(word)
    return "".join(new[0] if len(new := change(letter)) == 1 or change is str.lower else letter for letter in word)


@op(host_only=True, infer=like_x(STRING, slice(-1), None))
def normalize_strings(
    x: Text,
    stopwords: tuple[str, ...] = (),
    case: Literal["none", "lower", "upper"] = "none",
    *,
    match_case: bool = False,
) -> HostArray:
    """The strings of a vector or of one row that are not stopwords, in another case. If none is left, one "" is."""
    need_rank(cast(Array, x), 1, 2)
    if x.ndim == 2 and len(x) != 1:
        raise Problem(ArgumentError, f"needs a vector or one row, but {{}} has {len(x)} rows", x)
    key = str if match_case else functools.partial(_change_case, change=str.lower)
    dropped = set(map(key, stopwords))
    words = [word for word in _words(x) if key(word) not in dropped] if dropped else _words(x)
    if case != "none":
        words = [_change_case(word, getattr(str, case)) for word in words]
    return np.array(words or [""], STRING).reshape(*x.shape[:-1], -1)


@functools.lru_cache(maxsize=256)
def _has_choices(pattern: str) -> bool:
    """Whether it has alternatives or lazy repeats, so that the first match may not be the longest."""
    return re.search(r"\||[*+?}]\?", pattern) is not None


def _longest_matches(regex: re.Pattern[str], text: str) -> Iterator[tuple[int, int]]:
    """The spans of the matches in turn. Python takes the first alternative that matches, and RE2 here the longest."""
    ambiguous, start = _has_choices(regex.pattern) and not re.search(r"\\[bBZ]", regex.pattern), 0
    while start <= len(text) and (found := regex.search(text, start)):
        first, last = found.span()
        if ambiguous:
            last = next((end for end in range(len(text), last, -1) if regex.fullmatch(text, first, end)), last)
        if last > first:
            yield first, last
        start = max(last, first + 1)


def _matches(regex: re.Pattern[str], text: str) -> list[str]:
    if regex.groups or _has_choices(regex.pattern):
        return [text[start:stop] for start, stop in _longest_matches(regex, text)]
    return list(filter(None, regex.findall(text)))


def _between(regex: re.Pattern[str], text: str) -> list[str]:
    edges = [0, *(edge for span in _longest_matches(regex, text) for edge in span), len(text)]
    return [text[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True)]


@op(host_only=True, infer=like_x(STRING, slice(None), None))
def tokenize(
    x: Text,
    pattern: str = "",
    separators: tuple[str, ...] = (),
    *,
    shortest: int = 1,
    padding: str = "",
    mark: bool = False,
) -> HostArray:
    """The tokens of each string along a new last axis: the matches of a pattern, or what lies between separators.

    Both are in RE2's syntax. With neither, each character is a token. Tokens of fewer than `shortest` characters
    are dropped. `mark` puts the characters 2 and 3 around each string's tokens.
    """

    def tokens(text: str) -> list[str]:
        if pattern:
            return _matches(usable(pattern), text)
        parts = [text] if any(separators) else list(text)
        for separator in filter(None, separators):
            parts = [piece for part in parts for piece in _between(usable(separator), part)]
        return parts

    shortest = max(shortest, 1)
    rows = [[token for token in tokens(word) if len(token) >= shortest] for word in _words(x)]
    return _padded([["\x02", *row, "\x03"] for row in rows] if mark and any(rows) else rows, x.shape, padding)


@op(host_only=True, infer=like_x(INT64))
def text_position_in(x: Text, keys: Text) -> HostArray:
    """`position_in` for strings."""
    positions = {key: position for position, key in enumerate(keys.flat)}
    return np.array([positions.get(word, keys.size) for word in x.flat], INT64).reshape(x.shape)


@functools.lru_cache(maxsize=16)
def _columns(grams: Grams, columns: Ints) -> dict[tuple[int | str, ...], int]:
    return dict(zip(grams, columns, strict=True))


def _counts_type(x: TensorType, columns: Ints, **_: Any) -> TensorType:
    return TensorType(FLOAT32, None if x.shape is None else (*x.shape[:-1], max(columns, default=-1) + 1))


@op(host_only=True, infer=_counts_type)
def count_grams(x: Anything, grams: Grams, columns: Ints, lengths: Ints, most_skipped: int = 0) -> HostArray:
    """How often each n-gram of strings or integers occurs in each row of x, as float32, in the column that it has.

    Only n-grams of these `lengths` count. Their items may also lie evenly apart, with up to `most_skipped` between.
    """
    need_rank(cast(Array, x), 0, 2)
    if grams and isinstance(grams[0][0], str) != (x.dtype == STRING):
        raise dtype_problem("needs strings in {} if its n-grams are strings, and else integers", x)
    table, rows = _columns(grams, columns), np.atleast_2d(x).tolist()
    counts = np.zeros((len(rows), max(columns, default=-1) + 1), FLOAT32)
    for found, row in zip(counts, rows, strict=True):
        for length in lengths:
            for step in range(1, min(most_skipped + 2 if length > 1 else 2, len(row) + 1)):
                shifted = zip(*(row[k * step :] for k in range(length)), strict=False)
                np.add.at(found, [table[gram] for gram in shifted if gram in table], 1)
    return counts.reshape(*x.shape[:-1], counts.shape[1])
