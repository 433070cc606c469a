"""The ops of Java's gradient graphs, which its checkpoints may hold: each is the gradient of a forward op."""

from dataclasses import replace
from typing import Any

from sdjax.importers.samediff.flat import Family
from sdjax.importers.samediff.reading import RULES, Reading, reads
from sdjax.importers.samediff.table import ENTRIES
from sdjax.ir.dtypes import INT64, is_float
from sdjax.ir.graph import GRADIENT, Value
from sdjax.ops.regions import structural

_FORWARD = {entry.name for entry in ENTRIES}
_DERIVATIVES = {
    f"_{name}derivative": name for name in ("gelu", "precise_gelu", "mish", "swish", "sigmoid", "tanh", "pow")
}
_RENAMED = {"reduce_dot": "dot", "hardsigmoid": "hard_sigmoid", "rationaltanh": "rational_tanh"}
_RENAMED["rectifiedtanh"] = "rectified_tanh"


def forward_of(name: str) -> str | None:
    """The op that a backward op of this name differentiates."""
    stem, _, suffix = name.rpartition("_")
    stem = _RENAMED.get(stem, stem)
    return stem if suffix in ("bp", "grad") and (stem in _FORWARD or stem in RULES) else None


def _gradients(n: Reading, op: str, cotangents: list[Value], **changes: Any) -> list[Value]:
    """For each input, the gradient of `op` on them. One that is not a float gets zeros."""
    inputs = [n.call("identity", x) for x in n.inputs]  # each has a gradient of its own, even if two are one tensor
    dtypes = [next(filter(is_float, n.input_dtypes))] * max(len(cotangents), 1)
    results = replace(n, node=replace(n.node, op=op, **changes), inputs=list(inputs), dtypes=dtypes).read()
    if op.startswith("reduce_"):  # whose cotangent need not agree with `keepDims`
        cotangents = [n.call("reshape", cotangents[0], n.call("shape_of", results[0]))]
    weighted = [n.call("mul", y, dy) for y, dy in zip(results, cotangents, strict=False)]
    floats = [x for x, dtype in zip(inputs, n.input_dtypes, strict=False) if is_float(dtype)]
    parts = {"of": weighted or results[:1], "wrt": floats}
    found = dict(zip(floats, structural(n.flow.builder, GRADIENT, parts, {}, len(floats), n.origin), strict=True))
    return [found.get(x) or n.call("zeros_like", x) for x in inputs]


def read_backward(n: Reading) -> Any:
    """A `_bp` op takes the forward op's inputs and then the cotangents. A loss's `_grad` op takes no cotangent."""
    forward = forward_of(n.node.op) or ""
    if n.node.op.endswith("_grad"):
        found = _gradients(n, forward, [])
        return found[1:] if forward.startswith("sparse") else found
    if forward == "sconv2d":
        n.inputs.append(n.inputs.pop(1))
    count = {"lstmLayer": sum(n.node.bools[5:8]), "dynamic_partition": len(n.inputs) - 2}.get(forward, 1)
    n.inputs, cotangents = n.inputs[:-count], n.inputs[-count:]
    if forward.startswith("unsorted_segment"):  # some give 0 as their number of segments
        n.inputs, n.input_dtypes = [*n.inputs[:2], n.call("size_at", cotangents[0], 0)], [*n.input_dtypes[:2], INT64]
    if forward == "dot":
        return _gradients(n, forward, cotangents, family=Family.REDUCE_3, dimensions=n.node.ints)
    return _gradients(n, forward, cotangents)


@reads("concat_bp")
def _concat(n: Reading) -> Any:
    cotangent = n.inputs.pop(-2 if n.flag(0) else -1)
    n.input_dtypes.pop(-2 if n.flag(0) else -1)
    return _gradients(n, "concat", [cotangent])


@reads("upsampling2d_bp", "upsampling3d_bp")
def _upsampling(n: Reading) -> Any:
    """The sums over the blocks, whose sizes the node may leave out."""
    (x, cotangent), rank = n.inputs, int(n.node.op[-5]) + 2
    blocks = [size for axis in range(rank) for size in (n.call("size_at", x, axis), n.call("size_at", cotangent, axis))]
    blocks[1::2] = [n.call("div", large, small) for small, large in zip(blocks[::2], blocks[1::2], strict=True)]
    return n.call("reduce_sum", n.call("reshape", cotangent, blocks), tuple(range(1, 2 * rank, 2)))


@reads(*_DERIVATIVES)
def _derivative(n: Reading) -> Any:
    return _gradients(n, _DERIVATIVES[n.node.op], [])[0]
