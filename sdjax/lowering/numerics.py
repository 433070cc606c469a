"""Where a program must keep more precision than XLA would.

XLA's algebraic simplifier treats floats as real numbers. In jax 0.10 it turns `1 - p + eps` into `(1 + eps) - p`, and
`log(exp(x))` into `x`. Compiler flags cannot stop it under a caller's `jit`, so the results of such nodes go through
`arithmetic.rounded`.

A square overflows float16 from 256 on, and a residual stream from 65,504. Models that were converted to float16 rely on
ONNX Runtime's CPU provider, which runs such ops in float32 and drops the casts between them. So the arithmetic that
is connected to a norm passes float32 from op to op. Every other reader gets the float16 tensor.

A running statistic moves by less than half-precision can hold, so a training step rounds it stochastically.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdjax.ir.dtypes import BFLOAT16, FLOAT32
from sdjax.ir.graph import STRUCTURAL, Node, Value
from sdjax.lowering.folding import operands
from sdjax.ops import OPS
from sdjax.ops.apply import apply
from sdjax.ops.context import Context
from sdjax.ops.math.arithmetic import rounded
from sdjax.transforms.freezing import running_statistics

_SUMS = {
    *("add", "sub", "rsub", "one_minus", "axpy", "bias_add", "merge_add"),
    *("broadcast_add", "broadcast_sub", "broadcast_rsub"),
}
_PRODUCTS = {"mul", "broadcast_mul"}
_QUOTIENTS = {"div", "rdiv", "true_divide", "reciprocal"}
_POWERS = {"pow", "pow_as_base", "square"}
# For an op, the readers that XLA would merge it with, whatever their other operands.
_MERGED = {
    "exp": {"log", *_PRODUCTS, *_QUOTIENTS, *_POWERS},
    **{op: {"log", "sqrt", *_POWERS} for op in _POWERS},
    **{op: {"sqrt"} for op in _PRODUCTS},
    **dict.fromkeys(_QUOTIENTS, _QUOTIENTS),
}
# What XLA may drop, or move arithmetic across.
_TRANSPARENT = {
    *("identity", "stop_gradient", "cast", "cast_like"),
    *("reshape", "expand_dims", "squeeze", "permute", "broadcast_to"),
}
# Ops that XLA drops when they are no-ops, such as a full slice, a sum over one element or dropout in inference.
_MAYBE_IDENTITY = {
    *_TRANSPARENT,
    *("flatten", "as_matrix", "as_rows", "move_axis", "concat", "stack", "unstack", "split", "tile", "reverse", "roll"),
    *("getitem", "slice", "slice_axes", "strided_slice", "gather", "pad", "pad_axes", "where", "select"),
    *("reduce_sum", "reduce_mean", "reduce_max", "reduce_min", "dropout", "switched_dropout", "by_mode"),
    *("ensure_shape", "check_numerics", "refuse_gradient"),
}
# Another reader of their operand may subtract their result from it, as in a decomposed softmax or layer norm.
_STATISTICS = {"reduce_max", "reduce_min", "reduce_mean", "log_sum_exp", "moments"}


def round_floats(result: Any) -> Any:
    """Round a result so that XLA cannot simplify across it. Floats under 16 bits, which may lack NaN, are kept."""
    is_float = isinstance(result, jax.Array) and jnp.issubdtype(result.dtype, jnp.floating)
    return rounded(result) if is_float and result.dtype.itemsize > 1 else result


def nodes_to_round(nodes: Sequence[Node]) -> set[Node]:
    """Those of `nodes`, which are in topological order, whose results are to be rounded."""
    data = {
        node: [value for value, static, shape_only in operands(node) if not (static or shape_only)]
        for node in nodes
        if node.op not in STRUCTURAL
    }
    readers = Counter(value for values in data.values() for value in values)
    sources: dict[Value, Node] = {}
    derived: set[Value] = set()  # from constants alone
    offsets: dict[Value, Node] = {}  # what XLA may see as something plus a constant, and the node that gives it

    def is_constant(value: Value) -> bool:
        """Whether XLA may see a constant: a caller's `jit` can close over weights and over scalar feeds too."""
        return value.stored or value in derived or (value.node is None and value.type.size == 1)

    def merges(source: Node, reader: Node) -> bool:
        if source.op in _PRODUCTS and reader.op in _PRODUCTS and any(map(is_constant, data[source])):
            return True
        return reader.op in _MERGED.get(source.op, ())

    def may_be_identity(node: Node) -> bool:
        scales = node.op in _PRODUCTS or node.op in _QUOTIENTS or node.op in _POWERS
        return node.op in _MAYBE_IDENTITY or (scales and any(is_constant(v) and v.type.size == 1 for v in data[node]))

    found: set[Node] = set()
    for node, values in data.items():
        if all(map(is_constant, values)):
            derived.update(node.outputs)
        adds_constant = node.op == "one_minus" or (node.op in _SUMS and any(map(is_constant, values)))
        shifted = [offsets[value] for value in values if value in offsets]
        if adds_constant:
            found.update(shifted)
        if adds_constant or (shifted and may_be_identity(node)):
            offsets.update(dict.fromkeys(node.outputs, node))
        producers = [sources[value] for value in values if value in sources]
        found.update(source for source in producers if merges(source, node))
        if node.op in _STATISTICS and readers[values[0]] > 1:
            found.update(producers)
        sources.update(dict.fromkeys(node.outputs, producers[0] if producers and node.op in _TRANSPARENT else node))
    return found


_NORMS = {
    *("layer_norm", "rms_norm", "group_norm", "standardize", "lp_normalize"),
    *("asum", "norm1", "norm2", "standard_deviation"),
}
# A decomposed norm has one of each.
_REDUCTIONS = {"reduce_mean", "reduce_sum", "squared_norm", "variance", "moments"}
_ROOTS = {"sqrt", "rsqrt", "pow", "pow_as_base"}
_WIDENED = {
    *_NORMS,
    *_REDUCTIONS,
    *_ROOTS,
    *("add", "sub", "rsub", "mul", "div", "rdiv", "true_divide", "reciprocal", "neg", "abs", "maximum", "clip"),
    *("square", "squared_difference", "bias_add", "merge_add", "identity", "stop_gradient", "cast", "cast_like"),
    *("reshape", "expand_dims", "squeeze", "permute", "broadcast_to"),
}


def _normalises_sum(node: Node) -> bool:
    """Whether it is a batch norm of a sum or a product. Most follow a convolution, and widening would only cost."""
    source = node.inputs[0].node if node.op.endswith("batch_norm") else None
    while source is not None and source.op in _TRANSPARENT:
        source = source.inputs[0].node
    return source is not None and (source.op in _SUMS or source.op in _PRODUCTS)


class Widened(NamedTuple):
    """A float16 result, and the float32 array that it was rounded from."""

    narrow: Any
    wide: Any


def nodes_to_widen(nodes: Sequence[Node]) -> set[Node]:
    """The connected components of arithmetic nodes that contain a norm."""
    batch_norms = set(filter(_normalises_sum, nodes))
    neighbours: dict[Node, list[Node]] = {node: [] for node in nodes if node.op in _WIDENED or node in batch_norms}
    for node, linked in neighbours.items():
        for value in node.inputs:
            if value.node in neighbours:
                linked.append(value.node)
                neighbours[value.node].append(node)
    found: set[Node] = set()
    while neighbours:
        component, pending = set(), [next(reversed(neighbours))]
        while pending:
            component.add(node := pending.pop())
            pending += neighbours.pop(node, ())
        ops = {node.op for node in component}
        if ops & _NORMS or component & batch_norms or (ops & _REDUCTIONS and ops & _ROOTS):
            found |= component
    return found


def _is_half(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray) and x.dtype == np.float16


def through_float32(
    node: Node,
    operands: Sequence[Any],
    results: Sequence[Any],
    known: dict[Value, Widened],
    context: Context,
    *,
    rounded: bool,
) -> Sequence[Any]:
    """The node's `results` again, with float32 in the place of float16 up to the last cast. Adds them to `known`."""
    if not any(map(_is_half, operands)):
        return list(map(round_floats, results)) if rounded else results

    def widened(value: Value, x: Any) -> Any:
        # A gradient or a listener may have put another array in the place of the one that was rounded.
        if value in known and known[value].narrow is x:
            return known[value].wide
        return x.astype(FLOAT32) if _is_half(x) else x

    attrs = {**node.attrs, "dtype": FLOAT32} if node.op == "cast" and _is_half(results[0]) else node.attrs
    wide = apply(OPS[node.op], node.params, attrs, list(map(widened, node.inputs, operands)), context)
    wide = tuple(map(round_floats, wide)) if rounded else wide
    narrow = [x.astype(result.dtype) for x, result in zip(wide, results, strict=True)]
    known.update((value, Widened(x, y)) for value, x, y in zip(node.outputs, narrow, wide, strict=True) if _is_half(x))
    return narrow


def has_half_statistics(node: Node) -> bool:
    """Whether it is a batch norm that may update running statistics of 16 bits."""
    statistics = running_statistics(node) if node.attrs.get("decay") is not None or node.attrs.get("store") else ()
    return any(value.type.dtype in (np.float16, BFLOAT16) for value in statistics)


def round_stochastically(x: jax.Array, dtype: Any, key: jax.Array) -> jax.Array:
    """For each element, one of its two neighbours in `dtype`, with the odds that keep its expected value."""
    if x.dtype != FLOAT32 or dtype == FLOAT32:
        return x
    x, limits = jax.lax.stop_gradient(x), jnp.finfo(dtype)
    exponent = jnp.maximum(jnp.frexp(x)[1] - 1, max(limits.minexp, -100))  # a subnormal spacing would flush to 0
    spacing = jnp.ldexp(np.float32(limits.eps), exponent)
    return jnp.floor(x / spacing + jax.random.uniform(key, x.shape, FLOAT32)) * spacing
