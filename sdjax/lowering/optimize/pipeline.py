"""The passes of each target, and the loop that runs them."""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxpr_as_fun

from sdjax.kernels.native.hints import hint_p
from sdjax.lowering.optimize import native
from sdjax.lowering.optimize.common.subexpressions import merge_subexpressions
from sdjax.lowering.optimize.cpu import cumulative, matmul, short_reductions
from sdjax.lowering.optimize.cpu.bodies import BODIES, in_bodies, inline_single_steps
from sdjax.lowering.optimize.cpu.conv_as_matmul import convolutions_as_matmuls
from sdjax.lowering.optimize.cpu.depthwise import even_out_groups, unroll_depthwise
from sdjax.lowering.optimize.cpu.group_norm import mark_group_norms
from sdjax.lowering.optimize.cpu.half_precision import widen_products
from sdjax.lowering.optimize.cpu.layout import put_channels_last
from sdjax.lowering.optimize.cpu.leaves import scan_over_trees
from sdjax.lowering.optimize.cpu.narrow_conv import widen_narrow_convolutions
from sdjax.lowering.optimize.cpu.pooling import strip_max_pool_jvps, unroll_pools
from sdjax.lowering.optimize.cpu.recurrence import sink_accumulators
from sdjax.lowering.optimize.cpu.residuals import remat_residuals
from sdjax.lowering.optimize.cpu.rotary import reverse_halves
from sdjax.lowering.optimize.cpu.transposed_conv import split_into_phases
from sdjax.lowering.optimize.cpu.volumes import split_into_planes
from sdjax.lowering.optimize.native.bundling import LEAST_COUNT, bundle_small_weights
from sdjax.lowering.optimize.native.matching import KERNEL
from sdjax.lowering.optimize.native.recurrence import CELLS, use_native_cells
from sdjax.lowering.optimize.primitives import CONVOLUTION, MATMUL, POOLS
from sdjax.lowering.optimize.target import Job, Target
from sdjax.lowering.optimize.trace import Trace, flatten, is_optimisable, without_dead_code


class Pass(NamedTuple):
    """A rewrite, and the primitives that a program must contain for it to run."""

    run: Callable[[Trace, Job], Trace]
    primitives: Collection[str]
    least_count: int = 1  # of equations with these primitives
    least_size: int = 0  # of an operand, for an equation to count

    def applies(self, trace: Trace) -> bool:
        found = (each for each in trace.equations if each.primitive.name in self.primitives)
        sizes = (max((atom.aval.size for atom in each.invars), default=0) for each in found)
        return sum(size >= self.least_size for size in sizes) >= self.least_count


COMMON = [Pass(merge_subexpressions, [MATMUL, CONVOLUTION, "reduce_sum"], least_count=2)]
NATIVE = Pass(native.use_native_kernels, native.PRIMITIVES, least_size=native.SMALLEST)
# Each of these picks a form that was timed on its platform. Elsewhere XLA has libraries and choices of its own.
PASSES = {
    "cpu": [
        Pass(use_native_cells, CELLS),
        Pass(inline_single_steps, ["scan"]),
        Pass(remat_residuals, ["scan"]),
        Pass(sink_accumulators, ["scan"]),
        Pass(strip_max_pool_jvps, ["custom_jvp_call"]),
        Pass(widen_products, [MATMUL, CONVOLUTION], least_size=native.SMALLEST),
        Pass(mark_group_norms, ["reduce_sum"], least_count=2),
        Pass(put_channels_last, [CONVOLUTION, hint_p.name]),
        Pass(split_into_phases, [CONVOLUTION]),
        Pass(split_into_planes, [CONVOLUTION]),
        Pass(even_out_groups, [CONVOLUTION]),
        Pass(reverse_halves, ["concatenate"]),
        NATIVE,  # the passes below see only what it leaves to XLA
        Pass(native.use_native_rows, [MATMUL], least_size=native.SMALLEST // 4),
        Pass(native.use_native_top_k, native.RANKINGS, least_size=native.SMALLEST),
        Pass(scan_over_trees, ["gather"]),
        Pass(matmul.order_operands, [MATMUL], least_size=matmul.SMALLEST),
        Pass(widen_narrow_convolutions, [CONVOLUTION]),
        Pass(unroll_depthwise, [CONVOLUTION]),
        Pass(convolutions_as_matmuls, [CONVOLUTION]),
        Pass(unroll_pools, POOLS),
        Pass(short_reductions.unroll_sums, ["reduce_sum"], least_size=short_reductions.SMALLEST),
        Pass(matmul.drop_precision, [MATMUL], least_size=matmul.SMALLEST),
        Pass(bundle_small_weights, [KERNEL], least_count=LEAST_COUNT // 2),
        Pass(lambda trace, job: in_bodies(trace, job, optimise), BODIES),
        Pass(cumulative.accumulate_rows, cumulative.COMBINERS, least_size=cumulative.SMALLEST),
    ],
}


def optimise(trace: Trace, job: Job) -> Trace:
    trace = without_dead_code(trace)
    for each in (*COMMON, *PASSES.get(job.target.platform, ())):
        if each.applies(trace) and (changed := each.run(trace, job)) is not trace:
            trace = without_dead_code(changed)
    return trace


def differentiable(function: Callable[..., Any], target: Target | None) -> Callable[..., Any]:
    """`function` with the rewrites that are safe under all of JAX's transformations."""
    if target is None or target.platform not in PASSES:
        return function

    @functools.wraps(function)
    def optimised(*arguments: Any) -> Any:
        closed, shapes = jax.make_jaxpr(lambda: function(*arguments), return_shape=True)()
        if is_optimisable(closed):
            closed = optimise(flatten(closed, final=False), Job(target, final=False)).closed()
        return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(closed)())

    return optimised
