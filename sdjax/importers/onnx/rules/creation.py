"""Ops that make a tensor."""

from collections.abc import Sequence

import numpy as np

from sdjax.importers.onnx.registry import NodeBuilder, rule
from sdjax.ir.dtypes import HostArray
from sdjax.ir.graph import Value


@rule("Constant", 1)
def constant(
    b: NodeBuilder,
    *,
    value: HostArray | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Value:
    given = [] if value is None else [value]
    given += [np.array(each, np.float32) for each in (value_float, value_floats) if each is not None]
    given += [np.array(each, np.int64) for each in (value_int, value_ints) if each is not None]
    if len(given) != 1:
        raise ValueError(f"it has {len(given)} values, not one")
    return b.constant(given[0])


@rule("ConstantOfShape", 9)
def constant_of_shape(b: NodeBuilder, shape: Value, *, value: HostArray | None = None) -> Value:
    return b("fill", shape) if value is None else b("fill", shape, value.dtype, value.item())


# Steps are counted in float64, which is at least what any `stash_type` asks for.
@rule("Range", 11)
def range_(b: NodeBuilder, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    return b("range_like", start, limit, delta, start)
