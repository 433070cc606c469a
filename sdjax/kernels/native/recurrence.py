"""LSTM and GRU layers as two primitives, forward and backward, which the optimizer gives to native kernels.

Each is defined by `scan_cell`, which also gives forward mode and higher derivatives. Their operands are the input's
projections [time, batch, gates * n], the recurrent weights [n, gates * n] and their bias, a mask of the steps that
count [time, batch], and the first states [batch, n]: h, and an LSTM's c.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from sdjax.kernels import derivatives
from sdjax.kernels.derivatives import Arrays
from sdjax.kernels.native import calls, hints, library, packing


class Cell(NamedTuple):
    """A cell with sigmoid gates and tanh elsewhere."""

    kind: Literal["LSTM", "GRU"]
    order: tuple[
        int, ...
    ]  # where i, f, g and o lie in the weights; or the update and reset gates, before the candidate
    reverse: bool = False
    clip: float = math.inf  # of an LSTM's c
    reset_first: bool = False  # a GRU's reset gate scales h, and not its product

    @property
    def saved(self) -> int:
        """How many runs of n a step saves for the backward pass."""
        return 5 if self.kind == "LSTM" else 4


def suits_kernel(inputs: Any, *others: Any) -> bool:
    """Whether `recur` would run natively."""
    is_float32 = all(x.dtype == np.float32 for x in (inputs, *others))
    return hints.may_round() and is_float32 and bool(inputs.size and library.status().instruction_set)


def recur(cell: Cell, inputs: Any, weights: Any, bias: Any, live: Any, states: Arrays) -> tuple[tuple[Any, ...], Any]:
    """The last states, and h at every step. A step that is not `live` keeps the states, and gives zeros."""
    bias = jnp.zeros(weights.shape[1], np.float32) if bias is None else bias.ravel()
    live = jnp.ones(inputs.shape[:2], bool) if live is None else live.reshape(inputs.shape[:2])
    outputs, _, _, *lasts = forward_p.bind(inputs, weights, bias, live, *states, cell=cell)
    return tuple(lasts), outputs


def scan_cell(inputs: Any, weights: Any, bias: Any, live: Any, *states: Any, cell: Cell) -> list[Any]:
    """Over time: h, the h before it, and what is saved. Then the last states."""
    n, bias = len(weights), bias[None]

    def lstm(given: Any, h: Any, old_c: Any) -> tuple[Arrays, Arrays]:
        sums = jnp.split(given + (h @ weights + bias), 4, 1)
        i, f, g, o = (lax.tanh(sums[at]) if gate == 2 else lax.logistic(sums[at]) for gate, at in enumerate(cell.order))
        c = f * old_c + i * g
        c = jnp.clip(c, -cell.clip, cell.clip) if cell.clip < math.inf else c
        return (o * lax.tanh(c), c), (i, f, g, o, old_c)

    def gru(given: Any, h: Any) -> tuple[Arrays, Arrays]:
        gates = jnp.split(lax.logistic(given[:, : 2 * n] + (h @ weights[:, : 2 * n] + bias[:, : 2 * n])), 2, 1)
        update, reset = (gates[at] for at in cell.order)
        recalled = (reset * h if cell.reset_first else h) @ weights[:, 2 * n :] + bias[:, 2 * n :]
        candidate = lax.tanh(given[:, 2 * n :] + (recalled if cell.reset_first else reset * recalled))
        saved = update, reset, candidate, reset * h if cell.reset_first else recalled
        return ((1 - update) * candidate + update * h,), saved

    def step(old: Arrays, now: Arrays) -> tuple[Any, Any]:
        (new, saved), counts = lstm(now[0], *old) if cell.kind == "LSTM" else gru(now[0], *old), now[1][:, None]
        kept = tuple(jnp.where(counts, a, b) for a, b in zip(new, old, strict=True))
        return kept, (jnp.where(counts, new[0], 0), old[0], jnp.concatenate(saved, 1))

    lasts, results = lax.scan(step, states, (inputs, live), reverse=cell.reverse)
    return [*results, *lasts]


def pull_back(inputs: Any, weights: Any, bias: Any, live: Any, *others: Any, cell: Cell) -> list[Any]:
    """The gradients of `scan_cell`'s float operands.

    The others are the first states, the two results that only the kernel reads, and the cotangents of the rest.
    """
    count = 1 + (cell.kind == "LSTM")

    def run(inputs: Any, weights: Any, bias: Any, *states: Any) -> list[Any]:
        outputs, _, _, *lasts = scan_cell(inputs, weights, bias, live, *states, cell=cell)
        return [outputs, *lasts]

    return list(jax.vjp(run, inputs, weights, bias, *others[:count])[1](list(others[count + 2 :])))


def forward(*operands: Any, cell: Cell, isa: str, read: tuple[bool, bool]) -> list[Any]:
    """`scan_cell` by its kernel. Unless they are `read`, h at every step, or the next two results, are empty.

    The operands and the results may go on with those of a second layer, which reads in the other direction.
    """
    (steps, batch), n, count = operands[3].shape, len(operands[1]), 5 + (cell.kind == "LSTM")
    widths, shapes, arrays = (n * read[0], n * read[1], cell.saved * n * read[1]), [], list[Any]()
    for start in range(0, len(operands), count):
        inputs, weights, bias, live, *states = operands[start : start + count]
        shapes += [*((steps, batch, width) for width in widths), *(x.shape for x in states)]
        arrays += [*_shared(weights, live, states, cell, isa, lambda w: w), inputs, bias]
    return calls.call(isa, "recur", shapes, *arrays, **_attributes(cell, steps, batch, n))


def backward(inputs: Any, weights: Any, _bias: Any, live: Any, *others: Any, cell: Cell, isa: str) -> list[Any]:
    """`pull_back` by its kernel, and one matmul over time and batch for the weights."""
    (steps, batch), n, is_lstm = live.shape, len(weights), cell.kind == "LSTM"
    old_h, saved, of_outputs, *of_lasts = others[1 + is_lstm :]
    shapes = [inputs.shape, (0,) if is_lstm else inputs.shape, *(x.shape for x in of_lasts)]
    operands = *_shared(weights, live, of_lasts, cell, isa, jnp.transpose), old_h, saved, of_outputs
    attributes = _attributes(cell, steps, batch, n)
    of_inputs, of_products, *of_states = calls.call(isa, "recur_backward", shapes, *operands, **attributes)
    of_products = of_inputs if is_lstm else of_products
    pairs = [(old_h, of_products)]
    if cell.reset_first:
        pairs = [(old_h, of_products[..., : 2 * n]), (saved[..., 3 * n :], of_products[..., 2 * n :])]
    of_weights = jnp.concatenate([lax.dot_general(*pair, (((0, 1), (0, 1)), ((), ()))) for pair in pairs], 1)
    return [of_inputs, of_weights, of_products.sum((0, 1)), *of_states]


def _shared(weights: Any, live: Any, states: Arrays, cell: Cell, isa: str, turn: Callable[[Any], Any]) -> Arrays:
    """The operands that both kernels start with."""
    parts = jnp.split(weights, [2 * len(weights)], 1) if cell.reset_first else [weights]
    return (*(packing.pack(turn(part), isa=isa) for part in parts), None)[:2] + (live, *states, None)[:3]


def _attributes(cell: Cell, *sizes: int) -> dict[str, Any]:
    return {"sizes": sizes, "order": (*cell.order, 2, 3)[:4], "reverse": cell.reverse, "clip": float(cell.clip)}


def _primitive(name: str, twin: Callable[..., Arrays], shapes: Callable[..., Sequence[Any]]) -> Primitive:
    def batch(_axis: Any, operands: Arrays, axes: Arrays, *, cell: Cell) -> Any:
        results = jax.vmap(functools.partial(twin, cell=cell), tuple(axes))(*operands)
        return results, [0] * len(results)

    def types(*operands: Any, cell: Cell) -> list[Any]:
        return [jax.core.ShapedArray(shape, np.dtype(np.float32)) for shape in shapes(cell, *operands)]

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(twin)
    primitive.def_abstract_eval(types)
    mlir.register_lowering(primitive, mlir.lower_fun(twin, multiple_results=True))
    batching.fancy_primitive_batchers[primitive] = batch
    return primitive


def _forward_shapes(cell: Cell, _inputs: Any, weights: Any, _bias: Any, live: Any, *states: Any) -> list[Any]:
    return [*((*live.shape, runs * weights.shape[0]) for runs in (1, 1, cell.saved)), *(x.shape for x in states)]


def _backward_shapes(cell: Cell, *operands: Any) -> list[Any]:
    return [x.shape for x in (*operands[:3], *operands[4 : 5 + (cell.kind == "LSTM")])]


def _forward_jvp(operands: Arrays, tangents: Arrays, *, cell: Cell) -> tuple[Arrays, Arrays]:
    def pullback(xs: Arrays, ys: Arrays, cotangents: Arrays, _wanted: Any) -> Arrays:
        # Only `backward_p` reads the saved results, and its definition does not, so they have no cotangents.
        gradients = backward_p.bind(*xs, *ys[1:3], cotangents[0], *cotangents[3:], cell=cell)
        return [*gradients[:3], None, *gradients[3:]]

    results = forward_p.bind(*operands, cell=cell)
    pushforward = derivatives.pushforward_of(functools.partial(scan_cell, cell=cell))
    return results, derivatives.tangents_by(pushforward, pullback, operands, results, tangents)


forward_p = _primitive("native_recurrence", scan_cell, _forward_shapes)
backward_p = _primitive("native_recurrence_gradient", pull_back, _backward_shapes)
ad.primitive_jvps[forward_p] = _forward_jvp
ad.primitive_jvps[backward_p] = functools.partial(derivatives.differentiate, pull_back)
