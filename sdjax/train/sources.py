"""Where batches come from: an iterable of the user's, or arrays that are cut up and shuffled here."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np

from sdjax.ir.errors import ArgumentError, FeedError, count, listing
from sdjax.ir.graph import Graph, VariableType
from sdjax.train.batches import DataSet, MultiDataSet, is_array
from sdjax.train.frames import by_column, is_frame

_T = TypeVar("_T")
_U = TypeVar("_U")


class Source:
    """Data that can be iterated `passes` times.

    Args:
        graph, labels: What the columns of a data frame may be for.
        batch_size: Cut arrays into batches along their first axis. Without it, arrays are one batch.
        seed: Shuffle the rows, in an order that follows from this and the epoch.
        lone_array: Whether one array is a batch. In training, it is more likely a mistake.

    Attributes:
        uncut: The data as one batch, if it has frames, whose column names its batches have lost.
    """

    def __init__(
        self,
        data: Any,
        graph: Graph,
        role: str,
        passes: int = 1,
        batch_size: int | None = None,
        *,
        seed: int | None = None,
        drop_last: bool = False,
        lone_array: bool = False,
        labels: Container[Any] = (),
    ) -> None:
        self._by_column = functools.partial(by_column, graph=graph, labels=labels)
        data = self._by_column(data)
        self.role, self._seed, self._rows = role, seed, 0
        self.uncut: Any = None
        self._size = None if batch_size is None else count(batch_size, "batch_size")
        if is_frame(data) and not lone_array:
            wanted = listing(value.name for value in graph.of_kind(VariableType.PLACEHOLDER))
            raise FeedError(f"no column of {role} feeds a placeholder, which are {wanted}. Or give (features, labels).")
        if self._size is None and (seed is not None or drop_last):
            raise ArgumentError("shuffle= and drop_last= are for arrays that batch_size= cuts up.")
        if self._size is not None:
            self._data = self._read_arrays(data)
            self.batches: int | None = self._rows // self._size if drop_last else math.ceil(self._rows / self._size)
            return
        if is_one_batch(data) or (lone_array and is_array(data)):
            data = [data]
        elif (
            is_array(data) or isinstance(data, str) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__"))
        ):
            raise FeedError(
                f"{role} must be an iterable of batches, such as [(x, y), ...], or arrays with a batch_size=, such as "
                f"(x, y), not a {type(data).__name__}."
            )
        elif passes > 1 and isinstance(data, Iterator):
            raise FeedError(
                f"{role} is a one-shot {type(data).__name__}, which would be empty in the second epoch. "
                "Pass a list, or an object whose __iter__ starts again."
            )
        self._data, self.batches = data, _length(data)

    @property
    def is_stable(self) -> bool:
        """Whether no code of the user's runs between batches, which could refill the arrays of an earlier one."""
        in_memory = type(self._data) in (list, tuple) and {*map(type, self._data)} <= {tuple, list, dict, DataSet}
        return in_memory or self._size is not None

    def epoch(self, number: int = 0) -> Iterable[Any]:
        return map(self._by_column, self._data) if self._size is None else self._cut(self._size, number)

    def _read_arrays(self, data: Any) -> Any:
        if isinstance(data, list) and len(data) in (2, 3) and all(map(is_array, data)):
            data = tuple(data)
        if not (is_array(data) or is_one_batch(data) or (isinstance(data, tuple) and not any(map(is_one_batch, data)))):
            raise ArgumentError(
                f"with batch_size=, {self.role} must be arrays: (features, labels), a dict or a DataSet. "
                f"A {type(data).__name__} of batches needs no batch_size."
            )
        lengths, frames = set[int](), list[Any]()

        def read(part: Any) -> Any:
            try:
                array = part if isinstance(part, np.ndarray | jax.Array) else np.asarray(part)
            except (TypeError, ValueError, RuntimeError) as error:
                raise FeedError(f"{self.role} has a part that cannot be read as an array: {error}") from None
            lengths.update(array.shape[:1])
            frames.extend([part] if is_frame(part) else [])
            return np.asarray(array) if isinstance(array, jax.Array) else array

        arrays = _mapped(read, data)
        if frames:
            self.uncut = _mapped(lambda part: part if is_frame(part) else read(part), data)
        if len(lengths) != 1:
            raise FeedError(f"the arrays of {self.role} must have one number of rows, but have {sorted(lengths)}.")
        (self._rows,) = lengths
        return arrays

    def _cut(self, size: int, epoch: int) -> Iterator[Any]:
        order = None if self._seed is None else np.random.default_rng([self._seed, epoch]).permutation(self._rows)
        for start in range(0, size * (self.batches or 0), size):
            rows = slice(start, start + size) if order is None else order[start : start + size]
            yield _mapped(lambda array, rows=rows: np.asarray(array[rows]) if array.ndim else array, self._data)


def is_one_batch(data: Any) -> bool:
    if isinstance(data, Mapping | DataSet | MultiDataSet):
        return True
    if not isinstance(data, tuple) or not data:
        return False
    # ((x1, x2), y) is one batch, and ((x, y), (x, y)) is two.
    return any(is_array(part) or _is_nested_list(part) for part in (data[0], data[-1]))


def is_listed_pair(data: Any, graph: Graph) -> bool:
    """Whether it is `[features, labels]`, supposing that an array alone cannot be a batch."""
    return type(data) is list and len(data) == 2 and is_array(data[1]) and by_column(data[1], graph) is data[1]


def _is_nested_list(part: Any) -> bool:
    """Whether it is an array as `tolist` gives one. A list of arrays may be a batch."""
    if not (isinstance(part, list) and part):
        return False
    return isinstance(part[0], int | float | str | np.generic) or _is_nested_list(part[0])


def _length(data: Any) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except TypeError:  # as a DataLoader over a stream raises
        return None


def _mapped(function: Callable[..., Any], data: Any) -> Any:
    """A batch with `function` applied to each of its arrays. A list of numbers is one array."""
    if isinstance(data, tuple):
        return tuple(_mapped(function, part) for part in data)
    if isinstance(data, Mapping):
        return {key: _mapped(function, part) for key, part in data.items()}
    if isinstance(data, DataSet | MultiDataSet):
        parts = {
            k: tuple(x) if isinstance(data, MultiDataSet) and isinstance(x, list) else x for k, x in vars(data).items()
        }
        return replace(data, **_mapped(function, parts))
    return None if data is None else function(data)


def prefetched(items: Iterable[_T], send: Callable[[_T], _U], depth: int) -> Iterator[_U]:
    """`send(item)` for each item, called `depth` items early. An error comes after the items before it."""
    queue: collections.deque[_U] = collections.deque()
    iterator = iter(items)
    while True:
        try:
            queue.append(send(next(iterator)))
        except StopIteration:
            break
        except Exception:
            yield from queue
            raise
        if len(queue) > depth:
            yield queue.popleft()
    yield from queue


def grouped(items: Iterable[_T], size: Callable[[], int]) -> Iterator[list[_T]]:
    """Lists of up to `size()` items. An error comes after the items before it."""
    iterator = iter(items)
    while True:
        group: list[_T] = []
        try:
            for item in itertools.islice(iterator, size()):
                group.append(item)
        except Exception:
            yield group
            raise
        if not group:
            return
        yield group
