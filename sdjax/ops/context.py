"""What a rule may ask of the run that it is part of."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdjax.ir.dtypes import FLOAT32, INT64, DType, HostArray, is_float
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
        if (value := offender(self.values, self.low, self.high)) is not None:
            raise Problem(OutOfRangeError, self.complaint.replace("{value}", str(value)))


def offender(values: HostArray, low: int, high: int) -> int | None:
    """An element outside [low, high), if there is one."""
    if values.size <= 64:  # on the labels of a small batch, NumPy's overhead would show in the step's time
        ordered = sorted(set(values.tolist() if values.ndim == 1 else values.ravel().tolist()))
        least, greatest = ordered[0], ordered[-1]
    else:
        least, greatest = int(values.min()), int(values.max())
    return greatest if greatest >= high else least if least < low else None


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
