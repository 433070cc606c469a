"""Testing that padding leaves a graph's results as they are."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sdjax.ir.dtypes import HostArray, kind_of
from sdjax.ir.errors import SdjaxError
from sdjax.ir.graph import Value

Feeds = Mapping[Value, Any]
Run = Callable[[Feeds], Sequence[HostArray]]

FINE, COARSE = 2e-4, 5e-2  # for products in full float32, and for narrower ones
_MASKED = 1e30  # larger numbers stand for infinity, and say nothing of a tensor's scale


def first_difference(
    exact: Run, padded: Run, feeds: Feeds, changed: Collection[Value], tolerance: float | None, narrow: bool
) -> tuple[int, float] | None:
    """The position of a result that padding changes, and by how much, on `feeds` or on others of their shapes.

    Args:
        changed: The feeds that are padded.
        narrow: Whether products are rounded to less than float32.
    """
    for trial in _trials(feeds, changed):
        try:
            expected = exact(trial)
            found = padded(trial)
        except SdjaxError:
            if trial is feeds:
                raise
            continue  # made-up numbers need not suit the graph
        halves = any(kind_of(x.dtype) == "f" and x.itemsize < 4 for x in expected)
        for position, (a, b) in enumerate(zip(found, expected, strict=True)):
            allowed = (COARSE if narrow or halves else FINE) if tolerance is None else tolerance
            if distance := _distance(a, b, allowed):
                return position, distance
    return None


def _trials(feeds: Feeds, changed: Collection[Value]) -> Iterator[Feeds]:
    """The user's feeds can hide a fault: zeros hide a mean, and positive numbers a maximum."""
    yield feeds
    arrays, rng = {value: np.asarray(feeds[value]) for value in changed}, np.random.default_rng(0)
    varied = {value: x for value, x in arrays.items() if x.size and not _is_mask(value, arrays)}
    for sign in (1, -1) if varied else ():
        yield {**feeds, **{value: _like(x, sign, rng) for value, x in varied.items()}}


def _is_mask(value: Value, arrays: Mapping[Value, HostArray]) -> bool:
    """A feed of zeros and ones, unless it is the largest and so more likely what the others are masks for."""
    x = arrays[value]
    largest = all(x.size > array.size for other, array in arrays.items() if other is not value)
    return bool(x.any() and ((x == 0) | (x == 1)).all()) and ("mask" in value.name.lower() or not largest)


def _like(x: HostArray, sign: int, rng: np.random.Generator) -> HostArray:
    if kind_of(x.dtype) in "fc":
        return (sign * rng.uniform(0.25, 1.75, x.shape) * (_scale(np.abs(x).astype(float)) or 1)).astype(x.dtype)
    least, greatest = x.min().item(), x.max().item()  # integers may be indices, so they keep to their range
    wide = np.uint64 if x.dtype.kind == "u" else np.int64
    return rng.integers(least, greatest + 1 if x.any() else 2, x.shape, wide).astype(x.dtype)


def _scale(magnitudes: HostArray) -> float:
    moderate = magnitudes[magnitudes < _MASKED]
    return float(np.sqrt(np.mean(np.square(moderate)))) if moderate.size else 0.0


def _distance(found: HostArray, expected: HostArray, tolerance: float) -> float:
    """The largest difference that rounding does not explain, or 0."""
    if found.shape != expected.shape:
        return np.inf
    wide = complex if kind_of(expected.dtype) == "c" else float
    a, b = found.astype(wide), expected.astype(wide)
    with np.errstate(all="ignore"):
        if kind_of(expected.dtype) in "fc":
            wrong = ~np.isclose(a, b, tolerance, tolerance * _scale(np.abs(b)), equal_nan=True)
        else:
            wrong = found != expected
        return float(np.abs(a - b)[wrong].max()) or 1.0 if wrong.any() else 0.0
