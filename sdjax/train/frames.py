"""Data frames as data: pandas', Polars' and any other that has `columns` and converts to an array."""

from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from sdjax.ir.errors import FeedError, listing
from sdjax.ir.graph import Graph, Value, VariableType


def is_frame(data: Any) -> bool:
    return hasattr(data, "columns") and hasattr(data, "__array__")


def by_column(data: Any, graph: Graph, labels: Container[Any] = ()) -> Any:
    """A batch in which each frame is a dict of the columns that feed placeholders or are among `labels`.

    A frame with no such column stays, and is read as a matrix. So does one that is as wide as a placeholder it names.
    """
    if type(data) is tuple and any(map(is_frame, data)):
        return tuple(by_column(part, graph, labels) for part in data)
    if not is_frame(data):
        return data
    columns, names = {}, [name for name in data.columns if isinstance(name, str)]
    for name in names:
        value = graph.get(name)
        if value is not None and value.kind is VariableType.PLACEHOLDER:
            if (value.type.shape or ())[1:] == (len(data.columns),) != (1,) and not _has_rows(np.asarray(data[name])):
                return data  # as for coordinates x, y and z that go to "x", beside labels "y"
            if names.count(name) > 1:
                raise FeedError(f"the data frame has several columns named {name!r}.")
            if (feed := _feed(value, np.asarray(data[name]))) is not None:
                columns[name] = feed
        elif name in labels:
            columns[name] = np.asarray(data[name])
    return columns or data


def check_columns(value: Value, data: Any) -> None:
    """Refuse a frame that has a column elsewhere than `fit` had it: as a matrix, it is read by position."""
    names = _names(data)
    if len(names) != len(value.columns) or names == value.columns:
        return
    known = set(value.columns)
    if moved := [name for name, old in zip(names, value.columns, strict=True) if name != old and name in known]:
        raise FeedError(
            f"the data frame for {value.name!r} has {listing(moved)} elsewhere than in training, whose columns were "
            f"{listing(value.columns, 32)}. Select them in that order, or give frame.to_numpy() if this one is meant."
        )


def check_frames(batch: Mapping[str, Any], graph: Graph, *, remember: bool = False) -> None:
    """`check_columns` for a batch by placeholder name. With `remember`, later frames must follow this one."""
    for name, data in batch.items():
        if type(data) is not np.ndarray and (names := _names(data)) and (value := graph.get(name)):
            check_columns(value, data)
            if remember:
                value.columns = names


def _names(data: Any) -> tuple[str, ...]:
    names = tuple(data.columns) if is_frame(data) else ()
    return tuple(map(str, names)) if all(isinstance(name, str) for name in names) else ()


def _has_rows(column: Any) -> bool:
    return bool(len(column) and np.ndim(column[0]))


def _feed(value: Value, column: Any) -> Any:
    """The column in its placeholder's shape. None if that takes wider rows, so that the names match by chance."""
    if _has_rows(column):
        if len(shapes := {np.shape(cell) for cell in column}) > 1:
            raise FeedError(f"the cells of the column {value.name!r} differ in shape, as {sorted(shapes)[:2]} do.")
        return np.stack(list(column))
    row = (value.type.shape or ())[1:]
    return column.reshape(-1, *row) if all(size == 1 for size in row) else None
