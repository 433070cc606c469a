"""Branches, loops, composite ops, and the recurrent layers, which are scans."""

from collections.abc import Sequence

from sdjax.importers.dataflow.loops import Draft
from sdjax.importers.tflite.registry import LiteBuilder, rule
from sdjax.importers.tflite.tensors import Quantization
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.graph import Value
from sdjax.ops import regions

_NORM_EPSILON = 1e-8
_GATE_BOUND = 8.0  # an integer LSTM holds the sums of its gates with 3 integer bits


@rule("IF", reads="either")
def if_(
    b: LiteBuilder, condition: Value, *arguments: Value, then_subgraph_index: int = 0, else_subgraph_index: int = 0
) -> Sequence[Value]:
    given = [b.required(each) for each in arguments]
    predicate = b("reshape", condition, ())
    true = b.closure("then", lambda: b.inline(then_subgraph_index, given, "max_nesting"))
    false = b.closure("else", lambda: b.inline(else_subgraph_index, given, "max_nesting"))
    return b.if_cond(predicate, true, false)


@rule("WHILE", reads="either")
def while_(
    b: LiteBuilder, *starts: Value, cond_subgraph_index: int = 0, body_subgraph_index: int = 0
) -> Sequence[Value]:
    with regions.body(b.builder, "while"):
        draft = Draft(b.builder, b.origin)
        state = [draft.variable(b.required(start)) for start in starts]
        (going,) = b.inline(cond_subgraph_index, state, "max_nesting")
        draft.end_condition(going)
        updates = dict(zip(state, b.inline(body_subgraph_index, state, "max_nesting"), strict=True))
    finals = draft.finish(updates)
    for each, before, after in zip(state, b.shapes, b.result_shapes, strict=True):
        if before and before == after and None not in before:  # the converter has proved what `finish` guesses
            each.varies = False
    return [finals[each] for each in state]


@rule("STABLEHLO_COMPOSITE", reads="either")
def composite(
    b: LiteBuilder,
    *inputs: Value,
    name: str = "",
    decomposition_subgraph_index: int = 0,
    composite_attributes: object = (),
) -> Sequence[Value]:
    """Its name and attributes are for accelerators. The subgraph says what it computes."""
    return b.inline(decomposition_subgraph_index, [b.required(x) for x in inputs], "max_call_depth")


def _activated(b: LiteBuilder, x: Value, activation: str) -> Value:
    return b("tanh", x) if activation == "TANH" else b.activated(x, activation)


def _time_first(b: LiteBuilder, x: Value, time_major: bool) -> Value:
    """This also undoes itself."""
    return x if time_major else b("permute", x, (1, 0, 2))


def _zero_state(b: LiteBuilder, steps: Value, weights: Value, axis: int) -> Value:
    return b("fill", [b("size_at", steps, 1), b("size_at", weights, axis)], b.dtypes[0])


def _times(b: LiteBuilder, x: Value, weights: Value | None, bias: Value | None = None) -> Value:
    return b.times(x, b.required(weights), bias)


@rule("UNIDIRECTIONAL_SEQUENCE_RNN", state=(4,))
def sequence_rnn(
    b: LiteBuilder,
    x: Value,
    weights: Value,
    recurrent: Value,
    bias: Value,
    *,
    time_major: bool = False,
    fused_activation_function: str = "NONE",
    asymmetric_quantize_inputs: bool = False,
) -> Value:
    def step(h: Value, row: Value) -> list[Value]:
        return [_activated(b, b("add", row, _times(b, h, recurrent)), fused_activation_function)] * 2

    rows = [_times(b, _time_first(b, x, time_major), weights, bias)]
    state = [_zero_state(b, rows[0], recurrent, 1)]
    return _time_first(b, b.scan(b.closure("rnn", step, state, rows), state, rows)[-1], time_major)


@rule("UNIDIRECTIONAL_SEQUENCE_LSTM", state=(18, 19))
def sequence_lstm(
    b: LiteBuilder,
    x: Value,
    *inputs: Value | None,
    fused_activation_function: str = "NONE",
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    time_major: bool = False,
    asymmetric_quantize_inputs: bool = False,
) -> Value:
    """The gates are input, forget, candidate and output. With no weights for it, the input gate is 1 - forget."""
    given = [*inputs, *[None] * (23 - len(inputs))]
    weights, recurrent, biases, gains = given[:4], given[4:8], given[11:15], given[19:23]
    peepholes, (projection, projection_bias) = [*given[8:10], None, given[10]], given[15:17]
    gates, x = range(weights[0] is None, 4), _time_first(b, x, time_major)

    if fused_activation_function == "TANH" and weights[0] and not any((*peepholes, *gains, projection)):
        w, r, bias = (b("concat", *map(b.required, parts), axis=0) for parts in (weights, recurrent, biases))
        arrays = {"weights": b("permute", w, (1, 0)), "r_weights": b("permute", r, (1, 0)), "bias": bias}
        return _time_first(b, b.several("lstm_layer", x, **arrays, cell_clip=max(cell_clip, 0.0))[0], time_major)

    def clipped(value: Value, bound: float) -> Value:
        return b("clip", value, -bound, bound) if bound > 0 else value

    def codes(value: Value, how: Quantization) -> Value:
        return b("quantize_linear", value, how.scale, how.zero_point)

    def numbers(value: Value, how: Quantization) -> Value:
        return b("dequantize_linear", value, how.scale, how.zero_point)

    if b.rounding and any((*peepholes, *gains, projection)):
        raise UnsupportedError("on integers with peepholes, a projection or layer norm, unless dequantize=True")

    def step(h: Value, c: Value, *rows: Value) -> list[Value]:
        def gate(n: int, cell: Value) -> Value:
            total = b("add", rows[gates.index(n)], _times(b, h, recurrent[n]))
            total = b("add", total, b("mul", cell, peepholes[n])) if peepholes[n] else total
            if gains[n]:
                mean, variance = (b("expand_dims", each, -1) for each in b.several("moments", total, (1,)))
                total = b("mul", b("sub", total, mean), b("rsqrt", b("add", variance, _NORM_EPSILON)))
                total = b("add", b("mul", total, gains[n]), biases[n])
            total = clipped(total, _GATE_BOUND if b.rounding else 0)
            return _activated(b, total, fused_activation_function) if n == 2 else b("sigmoid", total)

        forget = gate(1, c)
        admitted = b("mul", gate(0, c) if weights[0] else b("sub", 1, forget), gate(2, c))
        c = clipped(b("add", b("mul", forget, c), admitted), cell_clip)
        c = numbers(codes(c, b.rounding[1]), b.rounding[1]) if b.rounding else c
        new = b("mul", gate(3, c), _activated(b, c, fused_activation_function))
        new = clipped(_times(b, new, projection, projection_bias), proj_clip) if projection else new
        if b.rounding:  # the same codes are the state and the result, whatever scales those declare
            new = codes(new, b.rounding[2])
            return [numbers(new, b.rounding[0]), c, numbers(new, b.rounding[3])]
        return [new, c, new]

    rows = [_times(b, x, weights[n], None if gains[n] else biases[n]) for n in gates]
    state = [_zero_state(b, x, b.required(recurrent[3]), axis) for axis in (1, 0)]
    return _time_first(b, b.scan(b.closure("lstm", step, state, rows), state, rows)[-1], time_major)
