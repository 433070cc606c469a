"""What a rule may ask of the run that it is part of."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdjax.ir.dtypes import FLOAT32, INT64, DType, is_float
from sdjax.ir.errors import OutOfRangeError
from sdjax.ops.problems import Problem
from sdjax.ops.signature import Array


class Requirement(NamedTuple):
    """Integers that must lie in [low, high) for an op's result to mean anything."""

    values: Any
    low: int
    high: int
    complaint: str  # follows the node's name; "{value}" stands for the offender

    def check(self) -> None:
        """Raise a `Problem` if `values`, which must be a NumPy array by now, break the requirement."""
        flat = self.values.ravel()
        # On the few labels of a batch, argmax is several times quicker than max.
        least, greatest = int(flat[flat.argmin()]), int(flat[flat.argmax()])
        if least < self.low or greatest >= self.high:
            value = greatest if greatest >= self.high else least
            raise Problem(OutOfRangeError, self.complaint.replace("{value}", str(value)))


@dataclass
class Context:
    on_host: bool = False
    requirements: list[Requirement] = field(default_factory=list)


current: ContextVar[Context] = ContextVar("sdjax.context")


class _ArrayModule:
    def __getattr__(self, name: str) -> Any:
        return getattr(np if current.get().on_host else jnp, name)


xp: Any = _ArrayModule()
"""`jax.numpy`, or NumPy while an op is folded on the host."""


def available(dtype: DType) -> DType:
    """`dtype`, or its 32-bit counterpart on a device whose caller has not enabled 64-bit types."""
    return dtype if current.get().on_host else jax.dtypes.canonicalize_dtype(dtype)


def index_dtype() -> DType:
    """The dtype of sizes and positions."""
    return available(INT64)


def widened(x: Array) -> Array:
    """`x` with half-precision floats as float32, for sums that would lose too much in 16 bits."""
    return x.astype(FLOAT32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def require_range(values: Array, low: int, high: int, complaint: str) -> None:
    """Fail the run unless all the integers in `values` lie in [low, high).

    Known values are checked now. Others are checked when the program runs, which the caller's own `jit`
    does not allow: so the rule must still give NaN, if it can, where the requirement is broken.
    """
    if values.size == 0:
        return
    requirement = Requirement(values, low, high, complaint)
    if isinstance(requirement.values, np.ndarray | np.generic):
        requirement.check()
    else:
        current.get().requirements.append(requirement)


def require(holds: Array, complaint: str) -> None:
    """Fail the run unless every element of the boolean `holds` is true."""
    require_range(holds.astype(np.int8), 1, 2, complaint)
