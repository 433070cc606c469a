"""Channels-last convolutions, with the transposes between them cancelled.

XLA's CPU back end runs every convolution with its channels last, and transposes around each that is not. Here the
transpose after one is sunk through layout-agnostic ops, until it cancels with its inverse before the next.
"""

from collections.abc import Sequence

import numpy as np
from jax import lax

from sdjax.kernels.native.hints import GROUP_NORM, hint_p
from sdjax.lowering.optimize.editor import Editor
from sdjax.lowering.optimize.native.matching import RESHAPES, is_reshape
from sdjax.lowering.optimize.native.views import View
from sdjax.lowering.optimize.primitives import CONVOLUTION, PER_AXIS, REDUCTIONS, channels_last
from sdjax.lowering.optimize.target import Job
from sdjax.lowering.optimize.trace import Atom, Equation, Trace, Var, variables

Order = Sequence[int]
_SINKABLE = (*PER_AXIS, *REDUCTIONS, *RESHAPES, "transpose", "concatenate", "split", "rev", "gather")


def put_channels_last(trace: Trace, job: Job) -> Trace:
    sinking: set[Var] = set()  # the results of the transposes that are being sunk
    # An integer convolution has its channels last already, with a transpose on each side.
    sums = {each.outvars[0] for each in trace.equations if _is_hint(each, "integer convolution")}
    if not sums and not trace.has(CONVOLUTION):
        return trace
    images = convolved(trace)

    def rule(edit: Editor, equation: Equation) -> Atom | list[Atom] | None:
        name, is_image = equation.primitive.name, equation.outvars[0] in images
        if name == CONVOLUTION:
            result = _convolution(edit, equation)
        elif name == "transpose" and not sums.isdisjoint(variables(equation.invars)):
            result = edit.transposed(equation.invars[0], equation.params["permutation"])
        elif found := [var for var in variables(equation.invars) if var in sinking]:
            transpose = edit.producer(max(found, key=lambda var: var.aval.size), "transpose")
            result = transpose and _sink_transpose(edit, equation, _inverse(transpose.params["permutation"]), is_image)
        else:
            # Tokens that are turned into images again, as in a hybrid of a transformer and a convolutional network.
            if (
                name == "transpose"
                and is_image
                and equation.params["permutation"][1:2] == (equation.invars[0].aval.ndim - 1,)
            ):
                sinking.add(equation.outvars[0])
            return None
        sinking.update(
            each
            for each in (result if isinstance(result, list) else [result])
            if each is not None and edit.producer(each, "transpose")
        )
        return result

    return Editor(trace, job).run(rule)


def _is_hint(equation: Equation, kernel: str) -> bool:
    return equation.primitive is hint_p and equation.params["kernel"] == kernel


def convolved(trace: Trace) -> set[Var]:
    """The values that reach a channels-first convolution's images through ops that a transpose may sink through."""
    found: set[Var] = set()
    normalized = {each.invars[1] for each in trace.equations if _is_hint(each, GROUP_NORM)}
    for equation in reversed(trace.equations):
        name = equation.primitive.name
        if name == CONVOLUTION and equation.params["dimension_numbers"].lhs_spec[:2] == (0, 1):
            found.update(variables(equation.invars[:1]))
        elif name == "transpose" and equation.outvars[0] in normalized:  # which has its channels last too
            found.update(variables(equation.invars))
        elif found.isdisjoint(equation.outvars):
            continue
        elif (name in _SINKABLE and name != "transpose") or _is_hint(equation, "resize"):
            found.update(variables(equation.invars))
    return found


def _inverse(order: Order) -> list[int]:
    return np.argsort(order).tolist()


def _ordered(entries: Sequence[int], order: Order) -> tuple[int, ...]:
    return tuple(entries[axis] for axis in order)


def _convolution(edit: Editor, equation: Equation) -> Atom | None:
    (x, w), (y,), numbers = equation.invars, equation.outvars, equation.params["dimension_numbers"]
    if numbers == (wanted := channels_last(x.aval.ndim)):
        return None
    edit.note("channels last")
    images, result = ((batch, *spatial, channel) for batch, channel, *spatial in (numbers.lhs_spec, numbers.out_spec))
    outputs, inputs, *kernel = numbers.rhs_spec
    operands = edit.transposed(x, images), edit.transposed(w, (*kernel, inputs, outputs))
    turned = edit.clone(equation, operands, _ordered(y.aval.shape, result), dimension_numbers=wanted)
    return edit.transposed(turned, _inverse(result))


def _sink_transpose(edit: Editor, equation: Equation, order: Order, is_image: bool) -> Atom | list[Atom] | None:
    """The equation on operands whose axes are in `order`, and then a transpose back. None if it cannot be.

    Resizing makes more to transpose, so that is only passed where the result `is_image` for another convolution.
    """
    name, params, back = equation.primitive.name, equation.params, _inverse(order)
    shape = equation.outvars[0].aval.shape
    if name == "transpose":
        return edit.transposed(equation.invars[0], params["permutation"])
    if name in REDUCTIONS:
        kept = [axis for axis in order if axis not in params["axes"]]
        axes, sizes = tuple(sorted(back[axis] for axis in params["axes"])), equation.invars[0].aval.shape
        reduced = edit.clone(equation, [_permuted(edit, equation.invars[0], order)], _ordered(sizes, kept), axes=axes)
        return edit.transposed(reduced, _inverse(kept))
    if _is_hint(equation, "dynamic quantization"):  # whose results are scalars, or have the shape of its operand
        operands = [_permuted(edit, atom, order) if atom.aval.ndim else atom for atom in equation.invars]
        turned = edit.clone(equation, operands, operands[0].aval.shape)
        return edit.transposed(turned, back) if shape else turned
    if _is_hint(equation, "resize") and is_image:
        operands = [*(_permuted(edit, atom, order) for atom in equation.invars[:2]), *equation.invars[2:]]
        return edit.transposed(edit.clone(equation, operands, _ordered(shape, order), axis=back[params["axis"]]), back)
    if name == "split":
        x = _permuted(edit, equation.invars[0], order)
        parts = edit.emit(lax.split, x, sizes=tuple(map(int, params["sizes"])), axis=back[params["axis"]])
        return [edit.transposed(part, back) for part in parts]
    if name in RESHAPES and is_reshape(equation) and shape != equation.invars[0].aval.shape:
        return _sink_through_reshape(edit, equation.invars[0], order, shape)
    if name == "gather":
        return _sink_through_take(edit, equation, order) if is_image else None
    if name in PER_AXIS and len(equation.outvars) == 1:
        changes = {key: _ordered(params[key], order) for key in PER_AXIS[name] if params[key] is not None}
    elif name == "concatenate":
        changes = {"dimension": back[params["dimension"]]}
    elif name == "rev":
        changes = {"dimensions": tuple(sorted(back[axis] for axis in params["dimensions"]))}
    elif name == "broadcast_in_dim" and len(shape) == len(order):
        return edit.transposed(_permuted_broadcast(edit, equation, order), back)
    elif name == "broadcast_in_dim" and is_image:  # each new axis stays behind the one that it repeats
        places = params["broadcast_dimensions"]
        ends = dict(zip(places, (*places[1:], len(shape)), strict=True))
        if list(places) != sorted(places):
            return None
        wider = [*range(places[0]), *(axis for old in order for axis in range(places[old], ends[places[old]]))]
        return edit.transposed(_permuted_broadcast(edit, equation, wider), _inverse(wider))
    else:
        return None
    operands = [_permuted(edit, atom, order) if atom.aval.ndim else atom for atom in equation.invars]
    return edit.transposed(edit.clone(equation, operands, _ordered(shape, order), **changes), back)


def _sink_through_reshape(edit: Editor, x: Atom, order: Order, shape: Sequence[int]) -> Atom | None:
    """Possible where it only splits axes, or merges some that are neighbours in memory too."""
    stored = edit.transposed(x, order)
    view = View.whole(stored).transposed(_inverse(order)).reshaped(shape) if x.aval.size > 1 else None
    if view is None:
        return None
    *outer, last = sorted((axis for axis, size in enumerate(shape) if size > 1), key=lambda axis: -view.strides[axis])
    ones = [axis for axis, size in enumerate(shape) if size == 1]
    # An axis of 1 could go anywhere. It follows the one before it, unless that is the channels.
    axes = [*outer, last]
    for axis in ones:
        axes.insert(0 if axis == 0 else min(axes.index(axis - 1) + 1, len(axes) - 1), axis)
    return edit.transposed(edit.emit(lax.reshape, stored, new_sizes=_ordered(shape, axes)), _inverse(axes))


def _sink_through_take(edit: Editor, equation: Equation, order: Order) -> Atom | None:
    """For a gather of whole slices along one axis, by a list of indices."""
    (x, indices), (y,), numbers, back = (
        equation.invars,
        equation.outvars,
        equation.params["dimension_numbers"],
        _inverse(order),
    )

    def along(axis: int) -> lax.GatherDimensionNumbers:
        return lax.GatherDimensionNumbers(tuple(each for each in range(x.aval.ndim) if each != axis), (axis,), (axis,))

    axis = next((axis for axis in range(x.aval.ndim) if numbers == along(axis)), None)
    if axis is None or not y.aval.ndim == x.aval.ndim == len(order) or indices.aval.ndim != 2:
        return None
    changes = {"dimension_numbers": along(back[axis]), "slice_sizes": _ordered(equation.params["slice_sizes"], order)}
    taken = edit.clone(equation, [_permuted(edit, x, order), indices], _ordered(y.aval.shape, order), **changes)
    return edit.transposed(taken, back)


def _permuted(edit: Editor, atom: Atom, order: Order) -> Atom:
    broadcast = edit.producer(atom, "broadcast_in_dim")
    return edit.transposed(atom, order) if broadcast is None else _permuted_broadcast(edit, broadcast, order)


def _permuted_broadcast(edit: Editor, broadcast: Equation, order: Order) -> Atom:
    """A broadcast's result with its axes in `order`. Only its small operand is transposed."""
    places = [list(order).index(axis) for axis in broadcast.params["broadcast_dimensions"]]
    source, shape = edit.transposed(broadcast.invars[0], _inverse(places)), _ordered(broadcast.params["shape"], order)
    return edit.clone(broadcast, [source], shape, shape=shape, broadcast_dimensions=tuple(sorted(places)))
