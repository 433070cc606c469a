"""Lookups, text, and the ragged rows that splitting it gives. Most of these need opset 20."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from sdjax.exporters.onnx.idioms import END, Idioms
from sdjax.exporters.onnx.registry import rule
from sdjax.exporters.onnx.rules.reductions import argsort
from sdjax.exporters.onnx.rules.scattering import tally
from sdjax.exporters.onnx.wires import Extent, Wire
from sdjax.ir.dtypes import INT64, STRING
from sdjax.ir.errors import UnsupportedError
from sdjax.ops.signature import Ints
from sdjax.ops.strings import utf8
from sdjax.ops.text.regex import usable

_SPACES = "\t\n\v\f\r"
_ASCII_CLASS = r"\[(?!\^)(?:\[:\w+:\]|\\[dsw]|\\[^\w]|\\[tnrfv]|[^\]\\])+\]|\\[dsw]"
_LITERAL = r"(?:\\[^\w]|[^\\.^$*+?()\[\]{}|])+"


@rule("position_in", "text_position_in")
def position_in(b: Idioms, x: Wire, keys: Wire) -> Wire:
    count = b.count(keys)
    if count == 0:
        return b.full(b.shape(x), 0, INT64)
    if keys.array is None or x.is_float:
        wanted = b.unsqueeze(x, [-1])
        hits = wanted.eq(keys) | (b("IsNaN", wanted) & b("IsNaN", keys)) if x.is_float else wanted.eq(keys)
        last = b.reduce("Max", b.where(hits, b.arange(count), -1), [-1])
        return b.where(last < 0, count, last)
    # CategoryMapper is a hash table that every version of its domain has, and its keys are strings.
    words = keys.array if x.dtype == STRING else keys.array.astype(INT64).astype(str)
    table = {utf8(word): position for position, word in enumerate(words.ravel().tolist())}
    x = x if x.dtype == STRING else x.to(INT64).to(STRING)
    options = {"cats_strings": list(table), "cats_int64s": list(table.values()), "default_int64": count}
    return b.ml("CategoryMapper", x, INT64, **options)


@rule()
def mark_categories(b: Idioms, positions: Wire, count: int, allow_unknown: bool) -> Wire:
    return b.unsqueeze(positions.to(INT64), [-1]).eq(b.arange(count))


def _text(b: Idioms, word: str) -> Wire:
    return b.constant(np.array(word, STRING))


def _constant_text(x: Wire, what: str) -> str:
    if x.array is None or not isinstance(word := x.array.item(), str):
        raise UnsupportedError(f"with a computed {what}")
    return word


def _per_string(b: Idioms, x: Wire, function: Any) -> Wire:
    """`function` of the strings as a vector. A spare one at its end keeps runtimes from their quirks on no strings."""
    found = function(b.concat([b.flat(x), b.flat(_text(b, "x"))], 0))
    result = b.reshape(b.part(found, 0, -1, 0), b.shape(x))
    result.shape = x.shape
    return result


@rule()
def change_case(b: Idioms, x: Wire, upper: bool) -> Wire:
    """In the locale "C", only ASCII's letters have a case."""
    action = "UPPER" if upper else "LOWER"
    return _per_string(b, x, lambda words: b("StringNormalizer", words, case_change_action=action, locale="C"))


@rule()
def normalize_strings(b: Idioms, x: Wire, stopwords: tuple[str, ...], case: str, match_case: bool) -> Wire:
    if x.rank == 2:  # ONNX's checker refuses a row unless it knows that there is only one
        return b.unsqueeze(normalize_strings(b, b.squeeze(x, [0]), stopwords, case, match_case), [0])
    options = {"case_change_action": case.upper(), "is_case_sensitive": int(match_case), "locale": "C.UTF-8"}
    return b("StringNormalizer", x, stopwords=list(stopwords) or None, **options)


@rule()
def match_strings(b: Idioms, x: Wire, pattern: str) -> Wire:
    return b("RegexFullMatch", x, pattern=pattern)


@rule()
def match_by_pattern(b: Idioms, x: Wire, pattern: Wire) -> Wire:
    return match_strings(b, x, _constant_text(pattern, "pattern"))


@rule()
def split_strings(b: Idioms, x: Wire, delimiter: str, most: int) -> Sequence[Wire]:
    return b.several(2, "StringSplit", x, delimiter=delimiter or None, maxsplit=most if most >= 0 else None)


def _joined(b: Idioms, parts: Sequence[Wire], separator: str = "") -> Wire:
    def join(left: Wire, right: Wire) -> Wire:
        return b("StringConcat", b("StringConcat", left, _text(b, separator)) if separator else left, right)

    return functools.reduce(join, parts)


@rule()
def join_with(b: Idioms, inputs: Sequence[Wire], separator: str) -> Wire:
    return _joined(b, inputs, separator)


@rule()
def format_numbers(b: Idioms, x: Wire, template: str) -> Wire:
    if template != "%d" or x.dtype is None or x.dtype.kind != "i":
        raise UnsupportedError(f"with template={template!r}")
    return x.to(INT64).to(STRING)


def _replaced(b: Idioms, words: Wire, olds: Sequence[str], new: str) -> Wire:
    """ONNX has no replacement, so a vector of strings is split at each of `olds` in turn, and joined again."""
    for old in olds:
        parts, counts = split_strings(b, words, old, -1)

        def append(turn: Wire, so_far: Wire, parts: Wire = parts, counts: Wire = counts) -> list[Wire]:
            gap = [b.where(counts > turn + 1, _text(b, new), _text(b, ""))] if new else []
            return [_joined(b, [so_far, *gap, b.take(parts, turn + 1, 1)])]

        (words,) = b.loop(b.size(parts, 1) - 1, [b.take(parts, 0, 1)], append)
    return words


@rule()
def replace_matches(b: Idioms, x: Wire, pattern: str, rewrite: str) -> Wire:
    """Of a fixed string, or of a class of ASCII characters such as the punctuation that Keras strips."""
    olds = []
    if re.fullmatch(_LITERAL, pattern):
        olds = [re.sub(r"\\(.)", r"\1", pattern)]
    elif re.fullmatch(_ASCII_CLASS, pattern) and pattern.isascii():
        olds = [letter for letter in map(chr, range(128)) if usable(pattern).fullmatch(letter)]
        olds.sort(key=lambda letter: letter not in rewrite)  # or a later pass would replace what an earlier one wrote
    if not olds or "\\" in rewrite or sum(old in rewrite for old in olds) > 1:
        raise UnsupportedError("with a pattern that is no fixed string and no class of ASCII characters")
    return _per_string(b, x, lambda words: _replaced(b, words, olds, rewrite))


@rule()
def replace_by_pattern(b: Idioms, x: Wire, pattern: Wire, rewrite: Wire) -> Wire:
    return replace_matches(b, x, _constant_text(pattern, "pattern"), _constant_text(rewrite, "rewrite"))


@rule()
def split_words(b: Idioms, x: Wire, separator: Wire, most_splits: int) -> Sequence[Wire]:
    cut = _constant_text(separator, "separator")
    if most_splits == 0 or (most_splits > 0 and not cut):
        raise UnsupportedError(f"with most_splits={most_splits}")
    return _sparse_pieces(b, x, cut or " ", "" if cut else _SPACES, most_splits, keep_empty=bool(cut))


@rule()
def split_at_bytes(b: Idioms, x: Wire, delimiters: Wire) -> Sequence[Wire]:
    if not (cuts := _constant_text(delimiters, "delimiter")) or not cuts.isascii():
        raise UnsupportedError("into single bytes, or at bytes outside ASCII")
    return _sparse_pieces(b, x, cuts[0], cuts[1:], -1, keep_empty=False)


def _sparse_pieces(b: Idioms, x: Wire, cut: str, others: str, most: int, *, keep_empty: bool) -> Sequence[Wire]:
    """Runtimes split at no white space but blanks, so the `others` first become `cut`."""
    words = _replaced(b, b.concat([x, b.flat(_text(b, "x"))], 0), others, cut)
    parts, counts = (b.part(each, 0, -1, 0) for each in split_strings(b, words, cut, most))
    if keep_empty:
        kept = b.arange(b.size(parts, 1)) < b.unsqueeze(b.maximum(counts, 1), [1])
    else:
        kept = ~parts.eq(_text(b, ""))
    places = b("CumSum", kept.to(INT64), b.constant(1), exclusive=1)
    rows = b.expand(b.unsqueeze(b.arange(b.size(x, 0)), [1]), b.shape(places))
    rows, places, pieces = (b("Compress", b.flat(each), b.flat(kept), axis=0) for each in (rows, places, parts))
    return b.stack([rows, places], 1), pieces, b.vector([b.size(x, 0), _after_greatest(b, places)])


def _after_greatest(b: Idioms, indices: Wire) -> Wire:
    return b.reduce("Max", b.concat([indices + 1, b.vector([0])], 0))


@rule()
def row_ids(b: Idioms, splits: Wire, count: Extent) -> Wire:
    ends = tally(b, b.part(splits.to(INT64), 1, END, 0), None, b.extent(count))
    return b("CumSum", ends, b.constant(0))


def _columns(b: Idioms, ids: Wire) -> Wire:
    """The position of each value within its row, for row ids that ascend."""
    starts = b("CumSum", tally(b, ids, None, _after_greatest(b, ids)), b.constant(0), exclusive=1)
    return b.arange(b.size(ids, 0)) - b.take(starts, ids)


@rule()
def ragged_places(
    b: Idioms, partitions: Sequence[Wire], shape: Wire | Ints, count: Extent, kind: str, size: Wire | Ints | None
) -> Sequence[Wire]:
    if kind == "splits":
        counts = [*(b.size(each, 0) - 1 for each in partitions[1:]), count]
        rows, levels = (
            b.size(partitions[0], 0) - 1,
            [row_ids(b, *pair) for pair in zip(partitions, counts, strict=True)],
        )
    else:
        rows, levels = b.extent(partitions[0]), [each.to(INT64) for each in partitions[1:]]
    columns = [_columns(b, ids) for ids in levels]
    least = b.vector([rows, *(_after_greatest(b, each) for each in columns)])
    wanted = b.vector([b.vector(shape if size is None else size), *[-1] * (len(levels) + 1)])
    wanted = b.part(wanted, 0, len(levels) + 1, 0)
    sizes = b.where(wanted < 0, least, wanted)
    places, fits = levels[0], levels[0] < b.take(sizes, 0)
    for depth, (ids, column) in enumerate(zip(levels, columns, strict=True)):
        if depth:
            places, fits = b.take(places, ids), b.take(fits, ids)
        places, fits = places * b.take(sizes, depth + 1) + column, fits & (column < b.take(sizes, depth + 1))
    sizes.shape = (len(levels) + 1,)
    return b.where(fits, places, b.reduce("Prod", sizes)), sizes


@rule()
def word_ngrams(b: Idioms, words: Wire, splits: Wire, widths: Ints, separator: str) -> Sequence[Wire]:
    splits, count = splits.to(INT64), b.size(words, 0)
    ids, grams, owners = row_ids(b, splits, count), [], []
    for width in widths:
        starts = b.flat(b("NonZero", b.arange(count) + width <= b.take(splits, ids + 1)))
        grams.append(_joined(b, [b.take(words, starts + offset) for offset in range(width)], separator))
        owners.append(b.take(ids, starts))
    rows = b.concat(owners, 0)
    ends = b("CumSum", tally(b, rows, None, b.size(splits, 0) - 1), b.constant(0))
    return b.take(b.concat(grams, 0), argsort(b, rows)), b.concat([b.vector([0]), ends], 0)


@rule()
def count_into_bins(
    b: Idioms,
    values: Wire,
    weights: Wire,
    bins: Extent,
    rows: Wire | None,
    row_count: Extent | None,
    by_row: bool,
    binary: bool,
) -> Wire:
    values, bins, height = values.to(INT64), b.extent(bins), None if row_count is None else b.extent(row_count)
    if by_row and values.rank == 2:
        rows, height = b.unsqueeze(b.arange(b.size(values, 0)), [1]), b.size(values, 0)
    total = bins if height is None else height * bins
    cells = b.flat(b.where(values < bins, values if rows is None else rows.to(INT64) * bins + values, total))
    terms = None
    if not binary and b.count(weights) != 0:  # ones follow the weights, in case there are none at run time
        terms = b.part(b.concat([b.flat(weights), b.full(b.shape(cells), 1, weights.dtype)], 0), 0, b.count(cells), 0)
    counts = b.reshape(tally(b, cells, terms, total), [bins] if height is None else [height, bins])
    return counts > 0 if binary else counts


@rule()
def count_grams(b: Idioms, x: Wire, grams: Sequence[Any], columns: Ints, lengths: Ints, most_skipped: int) -> Wire:
    pool = sorted(zip(grams, columns, strict=True), key=lambda pair: len(pair[0]))
    if not pool or not lengths or list(lengths) != list(range(lengths[0], lengths[-1] + 1)):
        raise UnsupportedError("with no n-grams, or with gaps among their lengths")
    longest = max(len(pool[-1][0]), lengths[-1])
    items = {"pool_strings" if x.dtype == STRING else "pool_int64s": [item for gram, _ in pool for item in gram]}
    return b(
        "TfIdfVectorizer",
        x,
        mode="TF",
        min_gram_length=lengths[0],
        max_gram_length=lengths[-1],
        max_skip_count=most_skipped,
        ngram_counts=[sum(len(gram) for gram, _ in pool if len(gram) <= n) for n in range(longest)],
        ngram_indexes=[column for _, column in pool],
        **items,
    )
