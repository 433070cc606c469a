"""The rules for ops that hold or call other ops: reductions, scatters, sorts, calls, branches and loops."""

import math
from collections.abc import Sequence
from typing import Any

from jax import lax

from sdjax.importers.jax.stablehlo.builder import Block, HloBuilder, name_of, rule
from sdjax.importers.jax.stablehlo.rules import ELEMENTWISE, SPECIAL, index_numbers, padding_pairs, primitive_of
from sdjax.importers.jax.translation import is_open
from sdjax.importers.values import is_settled
from sdjax.ir.dtypes import BOOL, INT64, is_float
from sdjax.ir.graph import Value

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "max", "min": "min", "and": "and", "or": "or"}
_ARG_EXTREME = ["compare", "compare", "or", "compare", "compare", "and", "or", "select", "select"]


def _combiner(b: HloBuilder, block: Block, x: Value) -> str:
    """The primitive that a region applies to its two arguments."""
    *steps, last = block["operations"]
    arguments = sorted(number for number, _ in block["arguments"])
    if len(steps) == 1 and sorted(steps[0]["operands"]) == arguments and name_of(steps[0]) in ELEMENTWISE:
        name = primitive_of(b, name_of(steps[0]), x)
        in_order = name == "sub" and name_of(b.operation) == "scatter" and steps[0]["operands"] == arguments
        if (name in _REDUCTIONS or in_order) and last["operands"] == [steps[0]["results"][0][0]]:
            return name
    raise b.refusal("with a function of its own")


@rule("scatter")
def scatter(b: HloBuilder, x: Value, indices: Value, *updates: Value, scatter_dimension_numbers: Any) -> Value:
    (block,) = b.operation["regions"]
    replaces = len(updates) == 1 and block["operations"][-1]["operands"] == [block["arguments"][1][0]]
    name = "scatter" if replaces else f"scatter_{_combiner(b, block, x)}"
    if name in ("scatter_and", "scatter_or"):
        raise b.refusal("of booleans")
    names = "update_window_dims inserted_window_dims scattered_dims_to_operand_dims input_batching_dims"
    numbers = index_numbers(b, indices, scatter_dimension_numbers, f"{names} scatter_indices_batching_dims")
    mode = lax.GatherScatterMode.FILL_OR_DROP
    return b.primitive(name, x, indices, *updates, result=b.types[x][1], dimension_numbers=numbers, mode=mode)


def _is_neutral(b: HloBuilder, name: str, start: Value) -> bool:
    while (maker := b.made_by.get(start, ("", ())))[0] == "broadcast_in_dim" and maker[1][0] is not start:
        start = maker[1][0]
    neutral = {"add": 0, "or": 0, "mul": 1, "and": 1, "max": -math.inf, "min": math.inf}[name]
    return (known := b.known(start)) is not None and known.item() == neutral


@rule("reduce")
def reduce(b: HloBuilder, x: Value, *others: Value, dimensions: Sequence[int]) -> Any:
    (block,) = b.operation["regions"]
    if len(others) == 1:
        name = _combiner(b, block, x)
        result = b.primitive(f"reduce_{_REDUCTIONS[name]}", x, axes=dimensions)
        if _is_neutral(b, name, others[0]):
            return result
        return b.primitive(name, b.declare(result, b.operation["results"][0][1]), others[0])
    steps = block["operations"][:-1]
    kind = {"GT": "max", "LT": "min"}.get(steps[0]["attributes"].get("comparison_direction")) if steps else None
    counts = len(dimensions) == 1 and b.made_by.get(others[0], ("",))[0] == f"iota {dimensions[0]}"
    if len(others) != 3 or not kind or not counts or list(map(name_of, steps)) != _ARG_EXTREME:
        raise b.refusal("of several tensors")
    position = b("cast", b(f"arg{kind}", x, tuple(dimensions)), b.result_type(1)[0])
    return b.primitive(f"reduce_{kind}", x, axes=dimensions), position


def _windows(b: HloBuilder, block: Block, x: Value, start: Value, padding: Any, *windows: Any) -> Value:
    name, shape = _combiner(b, block, x), b.types[x][1]
    sizes, strides, spread, dilation = (each or [1] * len(shape) for each in windows)
    pairs, wide = padding_pairs(b, padding, len(shape)), [axis for axis, size in enumerate(sizes) if size != 1]
    if not _is_neutral(b, name, start):
        raise b.refusal("with an initial value")
    if name in ("add", "mul") and len(wide) == 1 and {*strides, *spread, *dilation} == {1}:
        # JAX lowers a running sum to a window as long as the axis.
        axis, size = wide[0], sizes[wide[0]]
        sides = [(size - 1, 0), (0, size - 1)]
        unpadded = all(pair == (0, 0) for pair in pairs[:axis] + pairs[axis + 1 :])
        if pairs[axis] in sides and unpadded and (is_open(size) or size == shape[axis]):
            result = b.primitive(f"cum{_REDUCTIONS[name]}", x, axis=axis, reverse=pairs[axis] == sides[1])
            return b("split", result, 1, axis, sizes=[b.size(size)]) if is_open(size) else result  # checks the length
    if name not in ("add", "max", "min"):
        raise b.refusal(f"with {name}")
    window = {"window_strides": strides, "padding": pairs, "base_dilation": spread, "window_dilation": dilation}
    return b.primitive(f"reduce_window_{_REDUCTIONS[name]}", x, window_dimensions=sizes, **window)


@rule("reduce_window")
def reduce_window(
    b: HloBuilder,
    x: Value,
    *others: Value,
    window_dimensions: Any,
    window_strides: Any = None,
    base_dilations: Any = None,
    window_dilations: Any = None,
    padding: Any = None,
) -> Value:
    windows = window_dimensions, window_strides, base_dilations, window_dilations
    return _windows(b, b.operation["regions"][0], x, others[0], padding, *windows)


@rule("@stablehlo.dynamic_reduce_window")
def dynamic_reduce_window(b: HloBuilder, x: Value, *others: Value, called_computations: Sequence[str]) -> Value:
    return _windows(b, b.functions[called_computations[0]], x, others[0], others[-1], *map(b.items, others[-5:-1]))


@rule("sort")
def sort(b: HloBuilder, *operands: Value, dimension: int = -1) -> Any:
    """JAX's comparator makes NaNs and zeros canonical, and then asks whether one key is less."""
    (block,) = b.operation["regions"]
    *steps, last, _ = block["operations"]
    others = {number for number, _ in block["arguments"][2:]}
    plain = all(name_of(step) in ("constant", "compare", "select") for step in steps)
    by_first = all(others.isdisjoint(step["operands"]) for step in (*steps, last))
    if not (plain and by_first) or last["attributes"].get("comparison_direction") != "LT":
        raise b.refusal("with several keys, or an order of its own")
    if last["operands"] != sorted(last["operands"]):
        raise b.refusal("in descending order")
    return b.primitive("sort", *operands, dimension=dimension, num_keys=1)


@rule("func.call")
def call(b: HloBuilder, *operands: Value, callee: str) -> Sequence[Value]:
    steps = [name_of(each) for each in b.functions[callee]["operations"]]
    results = b.call(callee, operands)
    # The slope of `jax.nn.relu` at 0 is not that of the maximum which it is lowered to.
    if callee.rstrip("_0123456789") == "relu" and steps[-2:-1] == ["maximum"] and len(results) == 1:
        x, floor = b.made_by[results[0]][1]
        zero = b.known(b.unbroadcast.get(floor, floor))
        return [b("relu", x)] if zero is not None and not zero.any() and is_float(zero.dtype) else results
    return results


@rule("composite")
def composite(
    b: HloBuilder, *operands: Value, name: str, decomposition: str, composite_attributes: Any = None
) -> Sequence[Value]:
    if name.removeprefix("chlo.") in (*SPECIAL, "lgamma", "digamma"):
        return [b.primitive(name.removeprefix("chlo."), *operands)]
    if name == "chlo.top_k":
        return b.primitive("top_k", *operands, k=composite_attributes["k"])
    return b.call(decomposition, operands)


@rule("case if")
def case(b: HloBuilder, index: Value) -> list[Value]:
    branches = b.operation["regions"]
    if (known := b.number(index)) is not None:  # as for the platform, whose other branches may hold anything
        return b.run(branches[known if 0 <= known < len(branches) else -1], ())
    if b.types[index][0] == BOOL:  # the true branch comes first
        index = b("cast", b("logical_not", index), INT64)
    return b.switch(index, branches, lambda branch: b.run(branch, ()))


@rule("while")
def while_(b: HloBuilder, *starts: Value) -> list[Value]:
    test, body = b.operation["regions"]
    pairs = enumerate(zip(body["arguments"], body["operations"][-1]["operands"], strict=True))
    changing = [position for position, ((argument, _), result) in pairs if argument != result]
    state = [starts[position] for position in changing]

    def whole(now: Sequence[Value]) -> list[Value]:
        current = dict(zip(changing, now, strict=True))
        return [current.get(position, start) for position, start in enumerate(starts)]

    def advance(*now: Value) -> list[Value]:
        following = b.run(body, whole(now))
        return [following[position] for position in changing]

    if not changing:
        raise b.refusal("that changes nothing")
    step = b.closure("step", advance, state)
    if (count := _trip_count(b, test, body, starts)) is not None:
        return whole(b.scan(step, state, length=count))
    return whole(b.while_loop(b.closure("condition", lambda *now: b.run(test, whole(now)), state), step, state, None))


def _trip_count(b: HloBuilder, test: Block, body: Block, starts: Sequence[Value]) -> Value | None:
    """That of a loop which counts up to a constant or a size, as `lax.scan` does. Such a loop has a reverse mode."""
    *steps, last = test["operations"]
    if not steps or steps[-1]["attributes"].get("comparison_direction") != "LT":
        return None
    arguments, (counter, limit) = [number for number, _ in test["arguments"]], steps[-1]["operands"]
    if last["operands"] != [steps[-1]["results"][0][0]] or counter not in arguments:
        return None
    position = arguments.index(counter)
    now, following = body["arguments"][position][0], body["operations"][-1]["operands"][position]
    maker, terms = b.made_by.get(b.values[following], ("", ()))
    if maker != "add" or terms[0] is not b.values[now] or b.number(terms[1]) != 1:
        return None
    moving = {
        number
        for number, (argument, _), result in zip(
            arguments, body["arguments"], body["operations"][-1]["operands"], strict=True
        )
        if argument != result
    }
    if limit in moving or any(each["regions"] or moving.intersection(each["operands"]) for each in steps[:-1]):
        return None
    (end,) = b.run(test | {"operations": [*steps[:-1], {"operands": [limit]}]}, starts)
    count = b("maximum", b("cast", b("sub", end, starts[position]), INT64), 0)
    return count if is_settled(count) else None
