"""A serialised StableHLO module, called on tensors of the graph."""

from collections.abc import Sequence

from sdjax.importers.jax.stablehlo.builder import HloBuilder, read_type
from sdjax.importers.jax.stablehlo.bytecode import read_module
from sdjax.importers.node_builder import NodeBuilder
from sdjax.ir.graph import Value

_PARSER_BYTES = 1 << 30  # for Python, NumPy and MLIR themselves


def call_module(
    outer: NodeBuilder, module: bytes, operands: Sequence[Value], platforms: Sequence[str]
) -> tuple[list[Value], list[Value]]:
    """The results of the module's `main`, and the checks of its operands' shapes."""
    budget = outer.budget
    functions = read_module(module, _PARSER_BYTES + 16 * len(module) + budget.limits.max_expansion)
    budget.require("max_functions", len(functions))
    b = HloBuilder(outer.builder, budget, outer.origin, outer.result_count, functions=functions)
    types = [read_type(text) for _, text in functions["main"]["arguments"]]
    given = []
    if len(platforms) > 1:  # the first argument picks among the lowerings
        index = platforms.index("CPU") if "CPU" in platforms else 0
        given.append(b.constant(index, types.pop(0)[0]))
        b.entries[given[0]] = [index]
    if len(types) != len(operands):
        raise ValueError(f"it gives {len(operands)} arguments to a module of {len(types)}")
    for x, (dtype, shape) in zip(operands, types, strict=True):
        if (found := b.type(x)).dtype not in (None, dtype):
            raise ValueError(f"it gives {found.dtype} to a module that takes {dtype}")
        given.append(x if x.stored and found.shape == shape else b("ensure_shape", x, shape))
    return b.call("main", given), [check for check in b.checks if check.body is b.builder.body]
