"""Replacing equations by calls of the native CPU kernels, in a program that nobody will differentiate or export.

Each module finds `Fusion`s: groups of equations that one kernel computes. A kernel is called where the last equation of
its group stood, and the others become dead code.
"""

from collections.abc import Collection

from sdjax.kernels.native import library
from sdjax.kernels.native.hints import hint_p
from sdjax.kernels.registry import Kernel, choose, register
from sdjax.lowering.optimize.editor import Editor, rewrite
from sdjax.lowering.optimize.native.attention import find_attention
from sdjax.lowering.optimize.native.convolution import find_convolution
from sdjax.lowering.optimize.native.hinted import find_hinted
from sdjax.lowering.optimize.native.integer import find_dynamic_quantization, find_integer_product
from sdjax.lowering.optimize.native.matching import PREFIX, Dataflow, Fusion
from sdjax.lowering.optimize.native.matmul import find_matmul, operands_of
from sdjax.lowering.optimize.native.normalization import find_group_norm, find_l1_norm, find_normalization, find_softmax
from sdjax.lowering.optimize.native.pieces import MOVES, SCALINGS, find_pieces
from sdjax.lowering.optimize.native.pooling import find_mean, find_pool
from sdjax.lowering.optimize.native.quantized import find_quantized_matmul
from sdjax.lowering.optimize.native.rows import extreme_position, find_gate, find_lookup, top_k
from sdjax.lowering.optimize.primitives import CONVOLUTION, MATMUL
from sdjax.lowering.optimize.target import Job, note
from sdjax.lowering.optimize.trace import Atom, Equation, Trace, Var, node_of, without_dead_code

# Each pattern with its finder and the primitives that this starts from. Earlier ones have the first pick of equations.
_PATTERNS = {
    "attention": (find_attention, [MATMUL]),
    "group norm": (find_group_norm, [hint_p.name]),
    "softmax": (find_softmax, ["div"]),
    "norm": (find_normalization, ["mul", "div"]),
    "L1 norm": (find_l1_norm, ["reduce_sum"]),
    "quantized matmul": (find_quantized_matmul, [MATMUL]),
    "int8 product": (find_integer_product, [MATMUL, CONVOLUTION, hint_p.name, "reduce_window_max"]),
    "dynamic quantization": (find_dynamic_quantization, [hint_p.name]),
    "matmul": (find_matmul, [MATMUL]),
    "pool": (find_pool, ["div", "reduce_window_max", "reduce_window_sum"]),
    "convolution": (find_convolution, [CONVOLUTION]),
    "trees and images": (find_hinted, [hint_p.name]),
    "mean": (find_mean, ["div", "reduce_sum"]),
    "gate": (find_gate, ["mul"]),
    "lookup": (find_lookup, ["gather"]),
    "copy": (find_pieces, [*MOVES, *SCALINGS]),
}
_BETWEEN_KERNELS = ("mean", "gate", "lookup", "copy")  # these are looked for in what the others leave
ON_CODES = ("quantized matmul", "int8 product", "dynamic quantization")  # these win even in the body of a loop
PRIMITIVES = (MATMUL, CONVOLUTION, "reduce_sum", hint_p.name)  # every pattern has one of these
RANKINGS = {"top_k": top_k, "argmax": extreme_position, "argmin": extreme_position}
SMALLEST = 1 << 10  # elements of an operand. A program with none so large is left to XLA.

for _name, (_finder, _) in _PATTERNS.items():
    register(Kernel(PREFIX + _name, PREFIX + _name, _finder, platforms=frozenset(["cpu"]), needs_triton=False))


def is_enabled(job: Job) -> bool:
    return job.final and job.target.kernels is not False and bool(library.status().instruction_set)


def use_native_kernels(trace: Trace, job: Job, patterns: Collection[str] = _PATTERNS) -> Trace:
    if not is_enabled(job):
        return trace
    changed = _replace(trace, job, [name for name in patterns if name not in _BETWEEN_KERNELS])
    return (
        trace if changed is trace else _replace(changed, job, [name for name in patterns if name in _BETWEEN_KERNELS])
    )


def use_native_rows(trace: Trace, job: Job) -> Trace:
    """Kernels for the products of a tiny network on one row, which XLA would hand to another thread."""
    products = [operands_of(each) for each in trace.equations if each.primitive.name == MATMUL]
    if all(pair and pair[0].atom.aval.size == pair[0].size(pair[0].summed) for pair in products):
        return use_native_kernels(trace, job, ["matmul"])
    return trace


def use_native_top_k(trace: Trace, job: Job) -> Trace:
    """It has two results, so it is no `Fusion`."""
    if not is_enabled(job):
        return trace
    return rewrite(trace, job, lambda edit, each: RANKINGS[each.primitive.name](edit, each), *RANKINGS)


def _replace(trace: Trace, job: Job, patterns: Collection[str]) -> Trace:
    flow, fusions = Dataflow(trace, job.target.rounding), dict[Var, Fusion]()
    for name, (_, primitives) in _PATTERNS.items():
        kernel = choose(PREFIX + name, job.target.kernels, job.target.platform).kernel
        if kernel is None or name not in patterns:
            continue
        # Backwards, so that of two products that are added, the later one takes the other as its residual.
        for equation in reversed(trace.equations):
            if equation.primitive.name not in primitives or equation.outvars[0] in flow.fused:
                continue
            if fusion := kernel.impl(flow, equation):
                fusions[fusion.result] = fusion
                for each in flow.between(fusion.inputs, fusion.result):
                    flow.fused.update(each.outvars)
                    note(PREFIX + fusion.name, node_of(each))
    if not fusions:
        return trace

    def rule(edit: Editor, equation: Equation) -> Atom | None:
        fusion = fusions.get(equation.outvars[0]) if len(equation.outvars) == 1 else None
        return fusion.emit(edit) if fusion else None

    # A merged matmul reads the weights of all its parts.
    return without_dead_code(Editor(flow.weights_first(), job).run(rule))
