"""Java's schedules: a number that follows the iteration or the epoch. Each is also an optax schedule."""

import math
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from enum import auto
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sdjax.ir.enums import Choice
from sdjax.ir.errors import ArgumentError, count
from sdjax.train.hyperparameters import Described, flag, number

_MOST_STEPS = 2**31 - 1  # counters are int32


class ScheduleType(Choice):
    """Which counter a schedule follows."""

    ITERATION = auto()
    EPOCH = auto()


class Schedule(Described):
    """Base of the schedules. A subclass gives `value_at`, which must work on traced counters."""

    def value_at(self, iteration: Any, epoch: Any = None) -> Any:
        """The value at these counts, which start at 0: a float for integers, and an array for arrays."""
        raise NotImplementedError

    def __call__(self, count: Any) -> Any:
        """The value at an iteration, as optax asks for it."""
        return self.value_at(count)


Scheduled = float | Schedule | Callable[[Any], Any]


def scheduled(value: Any, name: str, within: str = "unsigned") -> Any:
    """An argument that may be a number, one of our schedules or one of optax's."""
    return value if callable(value) and not isinstance(value, type) else number(value, name, within)


def value_of(value: Any, iteration: Any, epoch: Any) -> Any:
    """What a `scheduled` argument is worth at these counts."""
    if not callable(value):
        return value
    with jax.numpy_dtype_promotion("standard"):  # which optax's schedules are written for
        return value.value_at(iteration, epoch) if isinstance(value, Schedule) else value(iteration)


def as_real(counter: Any) -> Any:
    """A counter in the widest float at hand, on the host if it is there already."""
    if isinstance(counter, jax.Array):
        return counter.astype(jax.dtypes.canonicalize_dtype(np.float64))
    return np.asarray(counter, np.float64)


def _library(counter: Any) -> ModuleType:
    return jnp if isinstance(counter, jax.Array) else np


def _result(value: Any) -> Any:
    return float(value) if not isinstance(value, jax.Array) and np.ndim(value) == 0 else value


def _power(base: float, exponent: Any) -> Any:
    """By the logarithm, which is taken in float64: a base near 1 loses its last digits in float32."""
    xp = _library(exponent)
    return xp.exp(as_real(exponent) * math.log(base)) if base else as_real(exponent == 0)


def _steps(value: Any, name: str, least: int = 1) -> int:
    if count(value, name, least) > _MOST_STEPS:
        raise ArgumentError(f"{name} must be at most {_MOST_STEPS}, not {value}.")
    return int(value)


@dataclass(frozen=True)
class FixedSchedule(Schedule):
    """Always `value`."""

    value: float

    def __post_init__(self) -> None:
        self._check("value", number)

    def value_at(self, iteration: Any, epoch: Any = None) -> Any:
        return self.value


@dataclass(frozen=True)
class RampSchedule(Schedule):
    """base_schedule * min(1, (iteration + 1) / num_iter). The base may also be a number or an optax schedule."""

    base_schedule: Scheduled
    num_iter: int

    def __post_init__(self) -> None:
        self._check("base_schedule", scheduled, "finite")
        self._check("num_iter", _steps)

    def value_at(self, iteration: Any, epoch: Any = None) -> Any:
        share = _library(iteration).minimum((as_real(iteration) + 1) / self.num_iter, 1.0)
        with jax.numpy_dtype_promotion("standard"):
            return _result(value_of(self.base_schedule, iteration, epoch) * share)


@dataclass(frozen=True)
class _Counted(Schedule):
    """A formula of one counter, `i`."""

    schedule_type: ScheduleType | str

    def __post_init__(self) -> None:
        object.__setattr__(self, "schedule_type", ScheduleType(self.schedule_type))

    def value_at(self, iteration: Any, epoch: Any = None) -> Any:
        i = epoch if self.schedule_type is ScheduleType.EPOCH else iteration
        if i is None:
            raise ArgumentError(
                f"this {type(self).__name__} follows the {self.schedule_type}, but was given none. `fit` gives it to "
                f"the updaters of sdjax.train, and not to optax's; in your own loop, pass {self.schedule_type}=."
            )
        with np.errstate(over="ignore"):  # of a branch that is not taken, or towards a limit
            return _result(self._formula(i if isinstance(i, jax.Array) else np.asarray(i), _library(i)))

    def _formula(self, i: Any, xp: Any) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class _FromInitial(_Counted):
    initial_value: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("initial_value", number)


@dataclass(frozen=True)
class ExponentialSchedule(_FromInitial):
    """initial_value * gamma ** i."""

    gamma: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("gamma", number, "unsigned")

    def _formula(self, i: Any, xp: Any) -> Any:
        return self.initial_value * _power(self.gamma, i)


@dataclass(frozen=True)
class InverseSchedule(_FromInitial):
    """initial_value / (1 + gamma * i) ** power."""

    gamma: float
    power: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("gamma", number, "unsigned")
        self._check("power", number)

    def _formula(self, i: Any, xp: Any) -> Any:
        return self.initial_value * xp.exp(-self.power * xp.log1p(self.gamma * as_real(i)))


@dataclass(frozen=True)
class StepSchedule(_FromInitial):
    """initial_value * decay_rate ** floor(i / step)."""

    decay_rate: float
    step: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("decay_rate", number, "unsigned")
        self._check("step", number, "positive")

    def _formula(self, i: Any, xp: Any) -> Any:
        whole = self.step.is_integer() and self.step <= _MOST_STEPS  # float32 would miss the steps past 2 ** 24
        return self.initial_value * _power(self.decay_rate, i // int(self.step) if whole else as_real(i) // self.step)


@dataclass(frozen=True)
class PolySchedule(_FromInitial):
    """initial_value * (1 - i / max_iter) ** power, and 0 from `max_iter` on.

    Args:
        rising: Use 1 + i / max_iter, which is what Java computes.
    """

    power: float
    max_iter: int
    _: KW_ONLY
    rising: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("power", number)
        self._check("max_iter", _steps)
        self._check("rising", flag)

    def _formula(self, i: Any, xp: Any) -> Any:
        left = as_real(i) + self.max_iter if self.rising else as_real(xp.maximum(self.max_iter - i, 1))
        return xp.where(i < self.max_iter, self.initial_value * (left / self.max_iter) ** self.power, 0.0)


@dataclass(frozen=True)
class SigmoidSchedule(_FromInitial):
    """initial_value / (1 + exp(-gamma * (i - step_size))), which falls if gamma is negative."""

    gamma: float
    step_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("gamma", number)
        self._check("step_size", _steps, 0)

    def _formula(self, i: Any, xp: Any) -> Any:
        return self.initial_value / (1 + xp.exp(-self.gamma * as_real(i - self.step_size)))


@dataclass(frozen=True)
class MapSchedule(_Counted):
    """The value at the largest key that is not above i. Key 0 is required."""

    values: Mapping[int, float] = field(hash=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        given = self.values.items() if isinstance(self.values, Mapping) else ()
        pairs = [(int(key) if isinstance(key, str) and key.isdecimal() else key, value) for key, value in given]  # JSON
        values = {_steps(key, "each key of values", 0): number(value, f"values[{key}]") for key, value in pairs}
        if 0 not in values:
            raise ArgumentError(f"values must be a dict that starts at key 0, not {reprlib.repr(self.values)}.")
        object.__setattr__(self, "values", dict(sorted(values.items())))

    def _formula(self, i: Any, xp: Any) -> Any:
        later = xp.asarray(list(self.values)[1:], i.dtype)
        return xp.asarray(list(self.values.values()))[(i[..., None] >= later[(None,) * i.ndim]).sum(axis=-1)]


@dataclass(frozen=True)
class CycleSchedule(_Counted):
    """In each cycle: linearly up to `max_learning_rate`, as long back down, then an exponential decay.

    Args:
        initial_learning_rate: By default, a tenth of the maximum.
        annealing_length: The steps of the decay. By default, a tenth of the cycle.
        annealing_decay: The factor for each of those steps. As in Java, an odd `cycle_length - annealing_length`
            leaves one step before the decay, whose value is `initial_learning_rate / annealing_decay`.
    """

    max_learning_rate: float
    cycle_length: int
    _: KW_ONLY
    initial_learning_rate: Any = None
    annealing_length: Any = None
    annealing_decay: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("max_learning_rate", number)
        self._check("cycle_length", _steps)
        tenths = {
            "initial_learning_rate": self.max_learning_rate / 10,
            "annealing_length": (self.cycle_length + 5) // 10,
        }
        for name, tenth in tenths.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, tenth)
        self._check("initial_learning_rate", number)
        self._check("annealing_length", _steps, 0)
        self._check("annealing_decay", number, "positive")
        if self.annealing_length > self.cycle_length:
            raise ArgumentError(f"annealing_length {self.annealing_length} exceeds cycle_length {self.cycle_length}.")

    def _formula(self, i: Any, xp: Any) -> Any:
        low, moving = self.initial_learning_rate, self.cycle_length - self.annealing_length
        position, half = i % self.cycle_length, moving // 2
        height = as_real(half - abs(position - half)) / max(half, 1)
        annealed = low * _power(self.annealing_decay, position - moving)
        return xp.where(position < 2 * half, low + (self.max_learning_rate - low) * height, annealed)
