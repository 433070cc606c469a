"""Marking a value as the result of an op that has a native kernel, where its lax equations are too many to match."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# The identity on its first operand. The others are what the kernel would compute that from.
hint_p = Primitive("native_hint")
# Marks attention's values. The operand is how many keys have any weight; the values of the others are finite.
FILLED = "filled"
GROUP_NORM = "group norm"  # the operands are images with their channels last, and each group's gain and bias
_enabled = ContextVar("hints", default=False)
_rounding = ContextVar("rounding", default=False)


@contextmanager
def hinting(enabled: bool, rounding: bool = False) -> Iterator[None]:
    """Only a program that is traced for the native kernels gets hints, so that all others are plain lax."""
    tokens = _enabled.set(enabled), _rounding.set(enabled and rounding)
    try:
        yield
    finally:
        _enabled.reset(tokens[0])
        _rounding.reset(tokens[1])


def is_hinting() -> bool:
    """Whether the program is traced for the native kernels, so that only XLA's CPU compiler will see it."""
    return _enabled.get()


def may_round() -> bool:
    """Whether the program is traced for the native kernels, including those that round differently from lax."""
    return _rounding.get()


def hint(result: Any, kernel: str, *operands: Any, **params: Hashable) -> Any:
    """`result`, which the optimizer may compute by `kernel` from `operands` instead."""
    return hint_p.bind(result, *operands, kernel=kernel, **params) if _enabled.get() else result


hint_p.def_impl(lambda result, *_, **__: result)
hint_p.def_abstract_eval(lambda result, *_, **__: result)
mlir.register_lowering(hint_p, lambda _context, result, *_, **__: [result])
ad.primitive_jvps[hint_p] = lambda primals, tangents, **params: (hint_p.bind(*primals, **params), tangents[0])


def _batched(_axis: Any, operands: Any, axes: Any, kernel: str, **_: Any) -> Any:
    if kernel == FILLED and axes[0] == 0:  # what holds for the longest holds for all
        return hint_p.bind(operands[0], operands[1].max(), kernel=kernel), 0
    return operands[0], axes[0]


batching.fancy_primitive_batchers[hint_p] = _batched
