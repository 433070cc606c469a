"""The StableHLO ops that remain in models from JAX and PyTorch. They go to the rules for StableHLO modules."""

import math
from collections.abc import Sequence
from typing import Any

from sdjax.importers.tflite.registry import LiteBuilder, rule, same_as
from sdjax.ir.dtypes import BOOL, DType, is_float
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.graph import Value
from sdjax.ir.types import Shape

_COMBINERS = {"ADD": "add", "MUL": "multiply", "MULTIPLY": "multiply", "MAXIMUM": "maximum", "MINIMUM": "minimum"}
_NEUTRAL = {"maximum": -math.inf, "minimum": math.inf}

same_as(2, STABLEHLO_MAXIMUM="maximum", STABLEHLO_MINIMUM="minimum", STABLEHLO_ADD="add", STABLEHLO_MULTIPLY="mul")


def _type_text(dtype: DType, shape: Shape | None) -> str:
    element = "i1" if dtype == BOOL else dtype.name.replace("float", "f").replace("int", "i")
    return f"tensor<{''.join(f'{size}x' for size in shape or ()).replace('None', '?')}{element}>"


def _region(b: LiteBuilder, subgraph: int) -> dict[str, Any]:
    """The block of a subgraph that combines two scalars, or gives the second."""
    block: dict[str, Any] = {"arguments": [(0, ""), (1, "")], "operations": [{"operands": [1]}]}
    if (op := b.combiner(subgraph)) is None:
        return block
    if (name := _COMBINERS.get(op.removeprefix("STABLEHLO_"))) is None:
        raise UnsupportedError(f"that combines with {op}")
    return block | {"operations": [{"name": name, "operands": [0, 1], "results": [(2, "")]}, {"operands": [2]}]}


def _as_in_module(b: LiteBuilder, op: str, inputs: Sequence[Value], *regions: Any, **attributes: Any) -> Value:
    from sdjax.importers.jax.stablehlo.builder import HloBuilder  # here, since few models need the JAX importer

    if b.result_count != 1:
        raise UnsupportedError("of several tensors")
    # Only the dtype of indices differs from the result's, and the rules do not read it.
    types = [_type_text(b.dtypes[0], shape) for shape in (*b.shapes, b.result_shapes[0])]
    *arguments, result = enumerate(types)
    operation: dict[str, Any] = {"name": op, "operands": list(range(len(inputs))), "results": [result]}
    operation |= {"attributes": attributes, "regions": regions}
    block = {"arguments": arguments, "operations": [operation, {"operands": [result[0]]}]}
    return HloBuilder(b.builder, b.budget, b.origin, 1).run(block, [b.required(x) for x in inputs])[0]


def _vectors_last(b: LiteBuilder, indices: Value, axis: int) -> Value:
    """The indices, which are the second input, with the coordinates along their last axis."""
    shape = b.shapes[1] or ()
    if axis == len(shape) - 1:
        return indices
    coordinates = shape[axis : axis + 1] or (1,)
    b.shapes = [b.shapes[0], (*shape[:axis], *shape[axis + 1 :], *coordinates), *b.shapes[2:]]
    return b("expand_dims", indices, -1) if axis == len(shape) else b("move_axis", indices, axis, -1)


@rule("STABLEHLO_PAD")
def pad(
    b: LiteBuilder,
    x: Value,
    fill: Value,
    *,
    edge_padding_low: Sequence[int] = (),
    edge_padding_high: Sequence[int] = (),
    interior_padding: Sequence[int] = (),
) -> Value:
    edges = {"edge_padding_low": edge_padding_low, "edge_padding_high": edge_padding_high}
    return _as_in_module(b, "pad", [x, fill], **edges, interior_padding=interior_padding)


@rule("STABLEHLO_GATHER")
def gather(
    b: LiteBuilder,
    x: Value,
    indices: Value,
    *,
    offset_dims: Sequence[int] = (),
    collapsed_slice_dims: Sequence[int] = (),
    start_index_map: Sequence[int] = (),
    index_vector_dim: int = 0,
    slice_sizes: Sequence[int] = (),
    indices_are_sorted: bool = False,
) -> Value:
    indices = _vectors_last(b, indices, index_vector_dim)
    numbers = {
        "offset_dims": offset_dims,
        "collapsed_slice_dims": collapsed_slice_dims,
        "start_index_map": start_index_map,
        "operand_batching_dims": (),
        "start_indices_batching_dims": (),
        "index_vector_dim": b.rank(1) - 1,
    }
    return _as_in_module(b, "gather", [x, indices], dimension_numbers=numbers, slice_sizes=slice_sizes)


@rule("STABLEHLO_SCATTER")
def scatter(
    b: LiteBuilder,
    x: Value,
    indices: Value,
    *updates: Value,
    update_window_dims: Sequence[int] = (),
    inserted_window_dims: Sequence[int] = (),
    scatter_dims_to_operand_dims: Sequence[int] = (),
    index_vector_dim: int = 0,
    update_computation_subgraph_index: int = 0,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
) -> Value:
    indices, region = _vectors_last(b, indices, index_vector_dim), _region(b, update_computation_subgraph_index)
    numbers = {
        "update_window_dims": update_window_dims,
        "inserted_window_dims": inserted_window_dims,
        "scattered_dims_to_operand_dims": scatter_dims_to_operand_dims,
        "input_batching_dims": (),
        "scatter_indices_batching_dims": (),
        "index_vector_dim": b.rank(1) - 1,
    }
    return _as_in_module(b, "scatter", [x, indices, *updates], region, scatter_dimension_numbers=numbers)


@rule("STABLEHLO_REDUCE_WINDOW")
def reduce_window(
    b: LiteBuilder,
    x: Value,
    start: Value,
    *others: Value,
    window_dimensions: Sequence[int] = (),
    window_strides: Sequence[int] = (),
    base_dilations: Sequence[int] = (),
    window_dilations: Sequence[int] = (),
    padding: Sequence[int] = (),
    body_subgraph_index: int = 0,
) -> Value:
    window = {"window_dimensions": window_dimensions, "window_strides": window_strides}
    window |= {"base_dilations": base_dilations, "window_dilations": window_dilations}
    pairs = {"type": f"tensor<{len(padding) // 2}x2xi64>", "text": str(list(padding))} if padding else None
    region = _region(b, body_subgraph_index)
    name = region["operations"][0].get("name")
    if name not in _NEUTRAL or not is_float(b.dtypes[0]):
        return _as_in_module(b, "reduce_window", [x, start, *others], region, **window, padding=pairs)
    # The converter replaces an infinite start by the largest float. Any start can be applied afterwards.
    inputs = [x, b.constant(_NEUTRAL[name], b.dtypes[0]), *others]
    return b(name, _as_in_module(b, "reduce_window", inputs, region, **window, padding=pairs), start)


@rule("STABLEHLO_CASE", reads="either")
def case(b: LiteBuilder, index: Value, *arguments: Value, branch_subgraph_indices: Sequence[int] = ()) -> list[Value]:
    """An index out of range picks the last branch."""
    given, index = [b.required(each) for each in arguments], b("reshape", index, ())
    b.budget.require("max_nesting", len(branch_subgraph_indices) - 1)
    return b.switch(index, branch_subgraph_indices, lambda branch: b.inline(branch, given, "max_nesting"))
