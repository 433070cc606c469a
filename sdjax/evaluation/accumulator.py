"""The base of the built-in evaluations, which accumulate batches into arrays."""

import inspect
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from sdjax.evaluation.base import BaseEvaluation, Metric, table
from sdjax.evaluation.rows import Rows, as_counts, read_rows
from sdjax.ir.dtypes import HostArray
from sdjax.ir.errors import ArgumentError, OutOfRangeError, ShapeError, count, listing

State = dict[str, HostArray]


class Accumulator(BaseEvaluation):
    """An evaluation whose state is a few arrays. It keeps each constructor argument under the same name."""

    _METHODS: ClassVar[Mapping[Metric, str]] = {}
    _PER_OUTPUT_MASKS: ClassVar[bool] = False
    _CLASS_NUMBERS: ClassVar[bool] = True  # whether labels may be class numbers

    def __init__(self, axis: int | None, width: int | None = None, names: Sequence[str] | None = None) -> None:
        if axis is not None and (isinstance(axis, bool) or not isinstance(axis, int | np.integer)):
            raise ArgumentError(f"axis must be a whole number, not {reprlib.repr(axis)}.")
        if names is not None and width not in (None, len(names)):
            raise ArgumentError(f"there are {len(names)} names for {width} columns.")
        self.axis = None if axis is None else int(axis)
        self._names, self._given_width = names, width if names is None else len(names)
        self.reset()

    def reset(self) -> None:
        self._width = self._given_width or 0
        self._parts: list[State] = []
        self._room = 0

    def new_instance(self) -> Self:
        return type(self)(**self._arguments())

    def eval(self, labels: Any, predictions: Any, mask: Any = None, *, weights: Any = None) -> None:
        """Adds a batch, leaving out what has a mask of 0. A batch that is refused changes nothing.

        Args:
            weights: How many times each example counts, in any shape that a mask may have.
        """
        # A known number of columns resolves an ambiguous shape.
        axis = 1 if self.axis is None and self._width else self.axis
        rows = read_rows(labels, predictions, mask, weights, axis, self._PER_OUTPUT_MASKS, self._CLASS_NUMBERS)
        if len(rows.predictions):
            width = self._width_of(rows)
            self._require_width(width)
            self._add(width, self._batch_state(rows, width))

    def merge(self, other: Self) -> Self:
        if type(other) is not type(self):
            raise ArgumentError(f"a {type(self).__name__} cannot be merged with a {type(other).__name__}.")
        ours, theirs = self._arguments(), other._arguments()
        harmless = ("axis", "labels", "column_names", "num_classes")
        for name in ours:
            if ours[name] != theirs[name] and name not in harmless:
                raise ArgumentError(f"cannot merge evaluations with {name}={ours[name]} and {name}={theirs[name]}.")
        if self._names and other._names and self._names != other._names:
            raise ArgumentError(f"cannot merge columns {listing(self._names)} with {listing(other._names)}.")
        if other._parts:
            self._require_width(other._width)
            self._add(other._width, other._state)
        return self

    @property
    def metrics(self) -> tuple[str, ...]:
        return tuple(metric.value for metric in self._METHODS)

    def get_value(self, metric: Any) -> float:
        return getattr(self, self._METHODS[Metric(self._metric(metric))])()

    def to_dict(self) -> dict[str, Any]:
        if not type(self).__module__.startswith("sdjax.evaluation."):
            return super().to_dict()
        arguments = {
            name: list(value) if isinstance(value, tuple) else value for name, value in self._arguments().items()
        }
        state = {"columns": self._width, **{name: _listed(array) for name, array in self._state.items()}}
        return {"type": type(self).__name__, **arguments, **({"state": state} if self._parts else {})}

    @classmethod
    def _from_dict(cls, description: Mapping[str, Any]) -> Self:
        evaluation = cls(**{key: value for key, value in description.items() if key not in ("type", "state")})
        if "state" in description:
            evaluation._restore(description["state"])
        return evaluation

    def _restore(self, stored: Mapping[str, Any]) -> None:
        """Takes the "state" of `to_dict`, whose arrays are like the empty ones, but for an axis of length 0."""
        width, state = count(stored["columns"], "columns"), {}
        self._require_width(width)
        for name, empty in self._empty(width).items():
            is_count = empty.dtype == np.int64  # weights can make it a fraction
            array = np.array(stored[name], np.float64 if is_count else empty.dtype)
            state[name] = as_counts(array) if is_count else array
            if array.ndim != empty.ndim or any(n and n != m for n, m in zip(empty.shape, array.shape, strict=True)):
                raise ShapeError(f"{name!r} has the shape {array.shape}, which does not suit {width} columns.")
        self._add(width, state)

    def _arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def _require_width(self, width: int) -> None:
        if self._width not in (0, width):
            raise ShapeError(f"this {type(self).__name__} is for {self._width} columns or classes, not {width}.")

    def _add(self, width: int, part: State) -> None:
        """Parts are merged once they are larger than the merged state, so a growing state costs linear time."""
        self._width = width
        self._parts.append(part)
        self._room -= _size(part) + 256
        if self._room < 0:
            self._room = max(_size(self._state), 2**16)

    @property
    def _state(self) -> State:
        """All parts as one. Its arrays are never changed, since merged evaluations share them."""
        if len(self._parts) > 1:
            self._parts = [self._merge_states(self._parts)]
        return self._parts[0] if self._parts else self._empty(self._width)

    def _width_of(self, rows: Rows) -> int:
        return rows.predictions.shape[1]

    def _empty(self, width: int) -> State:
        raise NotImplementedError

    def _batch_state(self, rows: Rows, width: int) -> State:
        raise NotImplementedError

    def _merge_states(self, parts: Sequence[State]) -> State:
        return {name: np.sum([part[name] for part in parts], axis=0) for name in parts[0]}

    def _position(self, column: Any) -> int:
        """A column or class, from its number or its name."""
        if isinstance(column, str) and self._names and column in self._names:
            return self._names.index(column)
        if isinstance(column, bool) or not isinstance(column, int | np.integer):
            raise ArgumentError(f"{reprlib.repr(column)} is neither the number nor the name of a column or class.")
        if not 0 <= column < self._width:
            raise OutOfRangeError(f"there is no column or class {column} among the {self._width} that are known.")
        return int(column)

    def _by_column(self, columns: Mapping[str, HostArray], most: int = 50) -> str:
        """A table with a row for each column or class."""
        shown = range(min(self._width, most))
        rows = [[self._names[i] if self._names else str(i), *(c[i].item() for c in columns.values())] for i in shown]
        return table([["", *columns], *rows]) + (f"\nand {self._width - most} more" if self._width > most else "")


def _size(state: State) -> int:
    return sum(array.size for array in state.values())


def _listed(array: HostArray) -> Any:
    """Nested lists, with "nan" and "inf" for the numbers that JSON lacks."""
    cells = array.astype(object)
    odd = ~np.isfinite(array)
    cells[odd] = array[odd].astype(str)
    return cells.tolist()


def checked_names(names: Iterable[Any] | None, argument: str) -> tuple[str, ...] | None:
    if names is None:
        return None
    result = () if isinstance(names, str | set) or not isinstance(names, Iterable) else tuple(map(str, names))
    if not result or isinstance(names, Mapping) or len(set(result)) < len(result):
        raise ArgumentError(f"{argument} must be a list of different names, not {reprlib.repr(names)}.")
    return result


def finite_numbers(values: Any, argument: str, wanted: str, holds: Callable[[HostArray], Any]) -> Any:
    """An option as a float or a tuple of floats."""
    try:
        array = np.asarray(values)
    except ValueError:
        array = np.asarray(None)
    if (
        array.dtype.kind not in "iuf"
        or array.ndim > 1
        or not (array.size and np.isfinite(array).all() and holds(array))
    ):
        raise ArgumentError(f"{argument} must be {wanted}, not {reprlib.repr(values)}.")
    return tuple(array.astype(float).tolist()) if array.ndim else float(array)


def ratio(numerator: Any, denominator: Any) -> HostArray:
    """NaN for 0 / 0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(np.divide(numerator, denominator, dtype=np.float64))


def mean_of_defined(values: HostArray, otherwise: float = math.nan) -> float:
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if defined.size else otherwise
