"""Strings, which XLA does not have: how the ordinary ops take them, and how they become numbers and back."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sdjax.ir.dtypes import STRING, SUPPORTED, DType, HostArray, dtype_name, kind_of
from sdjax.ops.problems import Problem, dtype_problem
from sdjax.ops.promotion import wrong_kind
from sdjax.ops.registry import Op
from sdjax.ops.signature import Operand

CASTS = ("cast", "cast_like")
# The ops that only move or compare elements, besides those that say so with `strings=True`.
_MOVERS = frozenset(
    "identity eq neq where select gather gather_nd gather_elements slice strided_slice slice_axes getitem "  # noqa: SIM905
    "scatter_update scatter_nd_update reverse reverse_sequence roll repeat pad mirror_pad reshape as_matrix permute "
    "expand_dims squeeze concat stack flatten unstack split split_v broadcast_to tile boolean_mask compress unique "
    "unique_with_counts unique_slices space_to_depth depth_to_space zeros_like switch".split()
)
_CODE_DTYPES = [SUPPORTED[name] for name in ("uint32", "uint64", "uint16")]


def is_text(x: Any) -> bool:
    """Whether an array, a container or a type holds strings."""
    return x.dtype is not None and x.dtype.kind == "O"


def makes_text(attrs: Mapping[str, Any]) -> bool:
    """Whether an op's attributes ask for strings."""
    return any(isinstance(attr, np.dtype) and attr.kind == "O" for attr in attrs.values())


def takes_text(op: Op, marker: Operand | None) -> bool:
    """Whether strings may be the operand of `op` that has this marker."""
    if marker is None:
        return False
    moves = op.strings or op.name in _MOVERS or op.name in CASTS
    return marker.shape_only or "O" in marker.kinds or (moves and set("bif") <= set(marker.kinds))


def misplaced_text(op: Op, params: Sequence[str], operands: Sequence[Any]) -> Problem | None:
    """What is wrong, if anything, with where strings stand among arrays or their types."""
    markers = [op.params[name].operand for name in params]
    shared = [position for position, marker in enumerate(markers) if marker and marker.shared]
    for position, (marker, x) in enumerate(zip(markers, operands, strict=True)):
        if is_text(x) and not takes_text(op, marker):
            return wrong_kind(marker or Operand("i"), STRING, position)
        if position in shared and is_text(x) != is_text(operands[shared[0]]):
            return dtype_problem("cannot mix strings with numbers, as in {} and {}", shared[0], position)
    return None


def needs_codes(op: Op, params: Sequence[str], operands: Sequence[Any]) -> bool:
    """Whether a rule that is written for numbers is to read strings."""
    if op.host_only or (op.host and op.strings) or op.name == "identity":
        return False
    markers = (op.params[name].operand for name in params)
    return any(is_text(x) and marker and not marker.shape_only for marker, x in zip(markers, operands, strict=True))


def code_dtype(taken: Iterable[Any]) -> DType:
    """An integer dtype to stand for strings, which none of a call's other dtypes is."""
    others = {each for each in taken if isinstance(each, np.dtype)}
    return next(dtype for dtype in _CODE_DTYPES if dtype not in others)


def through_codes(
    run: Callable[[list[Any]], Sequence[Any]], operands: Sequence[Any], attrs: Mapping[str, Any]
) -> tuple[Any, ...]:
    """`run(operands)` on integers that are in the order of the strings that they stand for. The empty one is 0."""
    dtype = code_dtype([*(x.dtype for x in operands), *attrs.values()])
    words = sorted({"", *(word for x in operands if is_text(x) for word in x.flat)}, key=_bytes)
    codes, table = {word: code for code, word in enumerate(words)}, np.array(words, STRING)
    coded = [np.array([codes[w] for w in x.flat], dtype).reshape(x.shape) if is_text(x) else x for x in operands]
    return tuple(table[r.ravel()].reshape(r.shape) if r.dtype == dtype else r for r in run(coded))


def _bytes(word: str | bytes) -> bytes:
    return word if isinstance(word, bytes) else word.encode(errors="surrogatepass")


def cast_text(x: HostArray, dtype: DType) -> HostArray:
    """Numbers as strings, or strings as numbers, in the notation of ONNX's Cast."""
    if x.dtype == dtype:
        return x
    if "c" in (x.dtype.kind, dtype.kind):
        raise dtype_problem("cannot convert {} between complex numbers and strings", x)
    if dtype == STRING:
        floats = kind_of(x.dtype) == "f"
        numbers = x.astype(np.float64 if floats else np.uint64 if kind_of(x.dtype) == "u" else np.int64)
        words = [_spelt(number) if floats else str(number) for number in numbers.ravel().tolist()]
        return np.array(words, STRING).reshape(x.shape)
    try:
        if kind_of(dtype) in "iu":
            whole = [_whole(word) % 2**64 for word in x.flat]
            return np.array(whole, np.uint64).view(np.int64).astype(dtype).reshape(x.shape)
        with np.errstate(over="ignore"):
            return np.array([float(word) for word in x.flat]).astype(dtype).reshape(x.shape)
    except (ValueError, OverflowError) as error:
        reason = str(error)[:200].replace("{}", "{ }")
        raise dtype_problem(f"cannot read {{}} as {dtype_name(dtype)}: {reason}", x) from None


def _spelt(number: float) -> str:
    if not math.isfinite(number):
        return "NaN" if math.isnan(number) else "INF" if number > 0 else "-INF"
    return f"{number:.8g}"


def _whole(word: str | bytes) -> int:
    try:
        return int(word)
    except ValueError:
        return int(float(word))
