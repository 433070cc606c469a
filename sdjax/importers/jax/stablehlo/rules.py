"""The rules for StableHLO's ops on tensors, and for the few custom calls that stand for an op."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from sdjax.importers.jax.stablehlo.builder import HloBuilder, name_of, read_elements, rule
from sdjax.importers.jax.translation import is_open
from sdjax.ir.dtypes import BOOL, INT64
from sdjax.ir.graph import Value
from sdjax.ir.types import MAX_RANK

_SAME_NAME = (
    "abs sign floor ceil sqrt rsqrt cbrt log tan tanh logistic is_finite not atan2 add and or xor clamp "
    "shift_left shift_right_logical shift_right_arithmetic optimization_barrier"
)
ELEMENTWISE = {name: name for name in _SAME_NAME.split()}
ELEMENTWISE |= {"negate": "neg", "exponential": "exp", "exponential_minus_one": "expm1", "log_plus_one": "log1p"}
ELEMENTWISE |= {"sine": "sin", "cosine": "cos", "subtract": "sub", "multiply": "mul", "divide": "div", "power": "pow"}
ELEMENTWISE |= {"remainder": "rem", "maximum": "max", "minimum": "min", "bitcast_convert": "bitcast_convert_type"}
ELEMENTWISE |= {"@Sharding": "copy", "sdy.sharding_constraint": "copy"}
SPECIAL = ("erf", "erfc", "erf_inv", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh")
ELEMENTWISE |= {f"@mhlo.{name}": name for name in SPECIAL}
_ON_BOOLEANS = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_BROADCASTING = ("add", "sub", "mul", "div", "max", "min", "pow")


def primitive_of(b: HloBuilder, name: str, x: Value) -> str:
    primitive = ELEMENTWISE[name]
    return _ON_BOOLEANS.get(primitive, primitive) if b.types[x][0] == BOOL else primitive


def _folded(name: str, items: Sequence[Any]) -> Any:
    """One element of the arithmetic on sizes and indices, where it is simple enough to follow."""
    if name in ("add", "sub") and len(str(items)) < 100:
        return items[0] + items[1] if name == "add" else items[0] - items[1]
    if name == "clamp" and not any(map(is_open, items)):
        return sorted(items)[1] if items[0] <= items[2] else None
    return None


@rule(" ".join(ELEMENTWISE))
def elementwise(b: HloBuilder, *operands: Value) -> Any:
    name, given = primitive_of(b, name_of(b.operation), operands[0]), list(operands)
    if name in _BROADCASTING:  # StableHLO spells out every broadcast, and one operand is enough to give the shape
        side = int(given[1] in b.unbroadcast)
        given[side] = b.unbroadcast.get(given[side], given[side])
    result = b.primitive(name, *given)
    if all(x in b.entries for x in operands) and b.result_type()[0] in (np.int32, INT64):
        items = [_folded(name, each) for each in zip(*(b.entries[x] for x in operands), strict=False)]
        if all(each is not None and (is_open(each) or abs(each) < 2**31) for each in items):
            b.entries |= {result: items} if len({len(b.entries[x]) for x in operands}) == 1 else {}
    return result


@rule("constant")
def constant(b: HloBuilder, *, value: Any) -> Value:
    array = read_elements(value)
    if array.size > 2 * MAX_RANK and not any(array.strides):
        return b("broadcast_to", b.constant(array.flat[0]), array.shape)
    if not (is_small := array.dtype.kind == "i" and array.size <= 2 * MAX_RANK):
        b.budget.allocate(array.nbytes)
    result = b.constant(array)
    b.entries |= {result: array.ravel().tolist()} if is_small else {}
    return result


@rule("convert")
def convert(b: HloBuilder, x: Value) -> Value:
    result = b.primitive("convert_element_type", x)
    fits = x in b.entries and all(is_open(each) or abs(each) < 2**31 for each in b.entries[x])
    b.entries |= {result: b.entries[x]} if fits and b.result_type()[0] in (np.int32, INT64) else {}
    return result


@rule("compare")
def compare(b: HloBuilder, x: Value, y: Value, *, comparison_direction: str, compare_type: str = "") -> Value:
    if compare_type == "TOTALORDER":
        raise b.refusal("in total order")
    return b.primitive(comparison_direction.lower(), x, y)


@rule("select")
def select(b: HloBuilder, which: Value, true: Value, false: Value) -> Value:
    return b("where", b.unbroadcast.get(which, which), true, false)


@rule("round_nearest_even round_nearest_afz")
def rounded(b: HloBuilder, x: Value) -> Value:
    return b("round", x, half_to_even=name_of(b.operation).endswith("even"))


@rule("get_dimension_size")
def get_dimension_size(b: HloBuilder, x: Value, *, dimension: int) -> Value:
    result = b("cast", b("size_at", x, dimension), b.result_type()[0])
    b.entries[result] = [b.types[x][1][dimension]]
    return result


@rule("@shape_assertion")
def shape_assertion(b: HloBuilder, holds: Value, *sizes: Value, error_message: str = "") -> Sequence[Value]:
    b.checks.append(b("assert_all", holds, error_message.partition(" Using the following")[0][:300]))
    return ()


@rule("reshape dynamic_reshape")
def reshape(b: HloBuilder, x: Value, sizes: Value | None = None) -> Value:
    shape = b.result_shape(sizes)
    result = b.reshaped(x, shape)
    if b.types[x][0].kind == "i" and (x in b.entries or b.types[x][1] == ()):
        b.entries[result] = b.items(x)
    return result


@rule("broadcast_in_dim dynamic_broadcast_in_dim")
def broadcast(b: HloBuilder, x: Value, sizes: Value | None = None, *, broadcast_dimensions: Sequence[int]) -> Value:
    shape, (dtype, given) = b.result_shape(sizes), b.types[x]
    placed = dict(zip(broadcast_dimensions, given, strict=True))
    # JAX stretches only an axis whose size is known to be 1, so an open one stays.
    shape = tuple(placed[axis] if is_open(placed.get(axis, 1)) else size for axis, size in enumerate(shape))
    aligned = tuple(placed.get(axis, 1) for axis in range(len(shape)))
    small = b.primitive("broadcast_in_dim", x, shape=aligned, broadcast_dimensions=broadcast_dimensions)
    b.types.setdefault(small, (dtype, aligned))
    result = small if aligned == shape else b("broadcast_to", small, b.sizes(shape))
    if result is not small:
        b.unbroadcast[result] = small if given else x
    if dtype.kind == "i" and not given and len(shape) == 1 and not is_open(shape[0]) and shape[0] <= MAX_RANK:
        b.entries[result] = b.items(x) * shape[0]
    return result


@rule("iota dynamic_iota")
def iota(b: HloBuilder, sizes: Value | None = None, *, iota_dimension: int) -> Value:
    result = b.primitive("iota", dtype=None, shape=b.result_shape(sizes), dimension=iota_dimension)
    b.made_by[result] = f"iota {iota_dimension}", ()
    return result


@rule("concatenate")
def concatenate(b: HloBuilder, *operands: Value, dimension: int) -> Value:
    result = b("concat", *operands, axis=dimension)
    if dimension == 0 and len(operands) <= MAX_RANK and all(x in b.entries for x in operands):
        items = [item for x in operands for item in b.entries[x]]
        b.entries |= {result: items} if len(items) <= 2 * MAX_RANK else {}
    return result


@rule("transpose")
def transpose(b: HloBuilder, x: Value, *, permutation: Sequence[int]) -> Value:
    return b.permuted(x, permutation)


@rule("reverse")
def reverse(b: HloBuilder, x: Value, *, dimensions: Sequence[int]) -> Value:
    return b.primitive("rev", x, dimensions=dimensions)


@rule("slice")
def slice_(b: HloBuilder, x: Value, *, start_indices: Any, limit_indices: Any, strides: Any) -> Value:
    bounds = zip(start_indices, limit_indices, strides, b.types[x][1], strict=True)
    axes = [axis for axis, (start, end, step, size) in enumerate(bounds) if (start, end, step) != (0, size, 1)]
    starts, ends, steps = (b.sizes([each[axis] for axis in axes]) for each in (start_indices, limit_indices, strides))
    return b("slice_axes", x, starts, ends, axes, steps) if axes else x


@rule("real_dynamic_slice")
def real_dynamic_slice(b: HloBuilder, x: Value, starts: Value, ends: Value, steps: Value) -> Value:
    (maker, terms), shape = b.made_by.get(ends, ("", ())), b.types[x][1]
    if maker != "add" or terms[0] is not starts or set(b.items(steps)) != {1}:
        return slice_(b, x, start_indices=b.items(starts), limit_indices=b.items(ends), strides=b.items(steps))
    # It is a `dynamic_slice` of an open size, whose starts may be data and are clamped.
    maker, clamped = b.made_by.get(starts, ("", ()))
    asked = b.items(clamped[1] if maker == "clamp" and not any(map(_differs, b.items(clamped[0]))) else starts)
    for axis, (start, first, size) in enumerate(zip(b.items(starts), asked, b.items(terms[1]), strict=True)):
        if _differs(first):
            x = b("gather", x, b("add", b.positions(size), b.size(start)), axis)
        elif is_open(size) or size != shape[axis]:
            x = b("slice_axes", x, [0], [b.size(size)], [axis])
    return x


def _differs(size: Any) -> bool:
    """Whether it may be other than 0."""
    return is_open(size) or size != 0


@rule("dynamic_slice")
def dynamic_slice(b: HloBuilder, x: Value, *starts: Value, slice_sizes: Sequence[int]) -> Value:
    return b.primitive("dynamic_slice", x, *starts, slice_sizes=slice_sizes)


@rule("dynamic_update_slice")
def dynamic_update_slice(b: HloBuilder, x: Value, *others: Value) -> Value:
    return b.primitive("dynamic_update_slice", x, *others, result=b.types[x][1])


@rule("pad")
def pad(
    b: HloBuilder, x: Value, fill: Value, *, edge_padding_low: Any, edge_padding_high: Any, interior_padding: Any
) -> Value:
    config = list(zip(edge_padding_low, edge_padding_high, interior_padding, strict=True))
    return b.primitive("pad", x, fill, padding_config=config)


@rule("dynamic_pad")
def dynamic_pad(b: HloBuilder, x: Value, fill: Value, *counts: Value) -> Value:
    return b.primitive("pad", x, fill, padding_config=list(zip(*map(b.items, counts), strict=True)))


def index_numbers(b: HloBuilder, indices: Value, numbers: Any, names: str) -> list[list[int]]:
    if numbers["index_vector_dim"] != len(b.types[indices][1]) - 1:
        raise b.refusal("whose index vectors do not lie along the last axis")
    return [numbers[name] for name in names.split()]


@rule("gather dynamic_gather")
def gather(
    b: HloBuilder,
    x: Value,
    indices: Value,
    sizes: Value | None = None,
    *,
    dimension_numbers: Any,
    slice_sizes: Any = (),
) -> Value:
    names = "offset_dims collapsed_slice_dims start_index_map operand_batching_dims start_indices_batching_dims"
    return b.primitive(
        "gather",
        x,
        indices,
        dimension_numbers=index_numbers(b, indices, dimension_numbers, names),
        slice_sizes=slice_sizes if sizes is None else b.items(sizes),
        mode=lax.GatherScatterMode.CLIP,
        fill_value=None,
    )


@rule("dot_general")
def dot_general(b: HloBuilder, x: Value, y: Value, *, dot_dimension_numbers: Any) -> Value:
    numbers = [
        [dot_dimension_numbers[f"{side}_{kind}_dimensions"] for side in ("lhs", "rhs")]
        for kind in ("contracting", "batching")
    ]
    return b.primitive("dot_general", x, y, dimension_numbers=numbers)


def padding_pairs(b: HloBuilder, padding: Any, count: int) -> list[Any]:
    """The padding before and after each axis, from an operand, an attribute or neither."""
    if isinstance(padding, Value):
        return list(zip(b.items(padding)[::2], b.items(padding)[1::2], strict=True))
    return [(0, 0)] * count if padding is None else [tuple(map(int, each)) for each in read_elements(padding)[:count]]


@rule("convolution dynamic_conv")
def convolution(
    b: HloBuilder,
    x: Value,
    weights: Value,
    margins: Value | None = None,
    *,
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    window_strides: Any = None,
    padding: Any = None,
    lhs_dilation: Any = None,
    rhs_dilation: Any = None,
    window_reversal: Sequence[bool] = (),
) -> Value:
    if any(window_reversal):
        raise b.refusal("with a reversed window")
    firsts = {
        "input": ("batch", "feature"),
        "kernel": ("output_feature", "input_feature"),
        "output": ("batch", "feature"),
    }
    orders = [
        [
            *(dimension_numbers[f"{of}_{axis}_dimension"] for axis in axes),
            *dimension_numbers[f"{of}_spatial_dimensions"],
        ]
        for of, axes in firsts.items()
    ]
    ones = [1] * (len(orders[0]) - 2)
    return b.primitive(
        "conv_general_dilated",
        x,
        weights,
        window_strides=window_strides or ones,
        padding=padding_pairs(b, margins or padding, len(ones)),
        lhs_dilation=lhs_dilation or ones,
        rhs_dilation=rhs_dilation or ones,
        dimension_numbers=orders,
        feature_group_count=feature_group_count,
        batch_group_count=batch_group_count,
    )


@rule("@mhlo.topk @stablehlo.dynamic_top_k")
def top_k(b: HloBuilder, x: Value, k: Value | None = None, *, attributes: Any = None) -> Any:
    if attributes and not attributes.get("largest", True):
        raise b.refusal("of the least")
    return b.primitive("top_k", x, k=attributes["k"] if k is None else b.items(k)[0])
