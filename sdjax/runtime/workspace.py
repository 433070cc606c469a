"""Keeping a large program's temporary memory from one call to the next.

On a CPU, XLA allocates a program's temporaries anew for each call. The C library takes a large block straight from the
system, so every call faults in all of its pages, which can take a third of its time. But XLA also puts a temporary in
any donated buffer that is idle. So the program gets spare buffers of the right sizes, which it hands back unread.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from sdjax.kernels.native import calls, library
from sdjax.lowering.optimize.target import Target
from sdjax.lowering.optimize.trace import size_in_bytes, variables
from sdjax.runtime.donation import is_lost

LEAST_BYTES, MOST_BYTES = 24 << 20, 2 << 30  # in all. malloc itself keeps a smaller block for the next call.
SMALLEST_BYTES, _MOST_BUFFERS = 64 << 10, 1024
_FUSED = ("broadcast_in_dim", "iota")
_AWAITED = (np.float32, np.int32, np.int64)

# The program that ran last keeps its buffers. Those before it, such as a model's other segments, share this much.
EARLIER_BYTES = 256 << 20
_lock = threading.Lock()
_kept: weakref.WeakKeyDictionary[Any, list[jax.Array]] = weakref.WeakKeyDictionary()


def compile_with_workspace(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    target: Target | None,
    compile_: Callable[..., Any],
    is_step: bool,
) -> Callable[..., Any] | None:
    """`function`, compiled to reuse its memory. None if that is not possible, or gains nothing.

    Args:
        compile_: Takes a function and its arguments, of which it also donates the last, though that is unused.
        is_step: Whether each call takes the state that the last one gave, after the weights.
    """
    isa = target and target.platform == "cpu" and target.kernels is not False and library.status().instruction_set
    if not isa or not (is_step or jax.tree.leaves(arguments[0])):  # a state or a weight tells the device
        return None
    if not (shapes := _spares(jax.jit(function).trace(*arguments).jaxpr.jaxpr, is_step)):
        return None

    def reserve(*after: Any) -> list[jax.Array]:
        return calls.call(isa, "reserve", shapes, *after)

    def with_spares(*arguments: Any) -> Any:
        results = function(*arguments[:-1])
        # Until the results exist, the spares are idle.
        return results, reserve(*(x for x in jax.tree.leaves(results) if jax.typeof(x).dtype in _AWAITED))

    with_spares.__name__ = function.__name__
    spares = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    program = compile_(with_spares, (*arguments, spares))
    allocate = jax.jit(reserve)

    def run(*arguments: Any) -> Any:
        with _lock:
            spares = _kept.pop(program, None)
        if spares is None or not _are_usable(spares, is_step):
            _make_room()
            devices = (x.device for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array))
            with jax.default_device(next(devices, jax.default_device.value)):
                spares = jax.block_until_ready(allocate())  # so that a failure here consumes no argument
        results, spares = program(*arguments, spares)
        with _lock:
            _kept[program] = spares
        return results

    return run


def _are_usable(spares: Sequence[Any], is_step: bool) -> bool:
    """The next call would wait for their last one, as a step does anyway, and inherit its error."""
    return not is_lost(spares[0]) if spares[0].is_ready() else is_step


def _make_room() -> None:
    with _lock:
        total = 0
        for program, spares in reversed(list(_kept.items())):
            if (total := total + sum(each.nbytes for each in spares)) > EARLIER_BYTES:
                del _kept[program]


def _spares(jaxpr: Any, is_step: bool) -> list[calls.Shape]:
    """For each size, as many float32 buffers as are ever live at once. Those that XLA fuses away are never touched.

    In a forward pass, later layers fit in the buffers of earlier ones, so it gets no more than its peak.
    """
    seen, live, most = set(variables([*jaxpr.outvars, *jaxpr.invars, *jaxpr.constvars])), Counter[int](), Counter[int]()
    seen.update(var for each in jaxpr.eqns if each.primitive.name in _FUSED for var in each.outvars)
    sizes, held, peak = dict[Any, int](), 0, 0
    for equation in reversed(jaxpr.eqns):
        for var in variables(equation.invars):
            if var not in seen and var.aval.size > 1 and (size := size_in_bytes(var)) >= SMALLEST_BYTES:
                seen.add(var)
                sizes[var] = size
                live[size] += 1
                held += size
                most[size] = max(most[size], live[size])
        made = [sizes[var] for var in equation.outvars if var in sizes]
        peak, held = max(peak, held), held - sum(made)
        live.subtract(made)
    chosen, total, limit = list[calls.Shape](), 0, MOST_BYTES if is_step else min(peak, MOST_BYTES)
    for size in sorted(most.elements(), reverse=True):
        if total + size <= limit and len(chosen) < _MOST_BUFFERS:
            chosen.append((-(-size // 4),))
            total += size
    return chosen if total >= LEAST_BYTES else []
