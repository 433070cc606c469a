"""Finding steps that can run on operands padded along one axis, so that a few programs serve all its lengths.

Each op here has a rule that says which axis of its results the padding ends up on. A rule exists only where no real
element depends on a padded one: the op treats positions along that axis one by one, or it is a convolution along it,
whose input is zeroed past its length first. The run of steps ends at the first that has no rule for its operands.
"""

import math
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from sdjax.ir.dtypes import HostArray, makes_text
from sdjax.ir.graph import Value
from sdjax.lowering.frame import Frame, plain
from sdjax.lowering.plan import Step
from sdjax.lowering.tape import fingerprint
from sdjax.ops import OPS
from sdjax.runtime.varying import Variation
from sdjax.transforms.weights import op_names

UNARY = op_names(
    "identity stop_gradient cast neg abs sign square cube floor ceil round rint sqrt rsqrt reciprocal exp expm1 log "
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc relu relu6 leaky_relu thresholded_relu elu "
    "selu celu sigmoid hard_sigmoid log_sigmoid softplus softsign swish hard_swish mish hard_tanh gelu precise_gelu "
    "logical_not is_nan is_finite is_infinite zeros_like ones_like fill_like log1p"
)
BROADCASTING = op_names(
    "add sub rsub mul div rdiv true_divide pow pow_as_base maximum minimum clip clip_by_value squared_difference atan2 "
    "eq neq lt lte gt gte logical_and logical_or logical_xor where"
)
# The first axis of their first operand is a batch, and their results have its rank.
LAYERS = op_names(
    "conv_nd conv_transpose_nd conv1d conv2d conv3d depthwise_conv2d separable_conv2d deconv1d deconv2d deconv3d "
    "max_pool_nd avg_pool_nd lp_pool_nd global_pool max_pooling1d max_pooling2d max_pooling3d avg_pooling1d "
    "avg_pooling2d avg_pooling3d"
)
# Their first operand is an image, and each of these others has a row for each box.
_BOXES = {"roi_align": (1, 2), "roi_max_pool": (1,), "crop_and_resize": (1, 2)}
_DRAWS = ("normal_like", "uniform_like")

_FEW = 8  # an axis this short has few sizes, so it is left alone where there is another to pad
_ROWS, _PIXELS = 64, 512  # in a chunk, for a matmul and for a convolution to run at nearly full speed
_GROWTH = 16  # from one size of chunk to the next


class Span(NamedTuple):
    """The padded axis of a tensor."""

    axis: int
    rank: int
    length: int
    room: int  # what is compiled. If it is less than the length, the steps run on one chunk of rows after another.
    growth: int = 1  # of its length, for each position that the first operand gains. It is 0 where that varies.

    def longer(self, extra: int) -> "Span":
        return Span(self.axis, self.rank, self.length + self.growth * extra, self.room, self.growth)


class Padding(NamedTuple):
    steps: int
    spans: dict[Value, Span]  # of their results, and of the operands that they take padded
    masks: dict[int, Span]  # of each step's input that must be zeroed past its length
    chunks: int
    flat: tuple[int, ...] | None = None  # the shape of the operand and the result, if they are padded as vectors

    def padded(self, value: Value, x: Any, chunk: int) -> HostArray:
        axis, _, _, room, _ = self.spans[value]
        rows = np.asarray(x) if self.flat is None else np.ravel(x)
        rows = rows[(*[slice(None)] * axis, slice(chunk * room, (chunk + 1) * room))]
        if rows.shape[axis] == room:
            return rows
        out = np.zeros((*rows.shape[:axis], room, *rows.shape[axis + 1 :]), rows.dtype)
        out[(*[slice(None)] * axis, slice(rows.shape[axis]))] = rows
        return out

    def joined(self, value: Value, chunks: Sequence[Any]) -> HostArray:
        axis, _, length, _, _ = self.spans[value]
        whole = np.concatenate(chunks, axis) if len(chunks) > 1 else np.asarray(chunks[0])
        rows = whole[(*[slice(None)] * axis, slice(length))]
        return rows if self.flat is None else rows.reshape(self.flat)


def bucket(length: int) -> int:
    """32, 40, 48, 56, 64, 80 and so on: four sizes to each doubling."""
    step = 1 << max((length - 1).bit_length() - 3, 0)
    return max(-(-length // step) * step, 32)


def _chunk(length: int, least: int) -> int:
    room = 1 << max(least - 1, 0).bit_length()
    while room * _GROWTH <= length:
        room *= _GROWTH
    return room


class _NoRule(Exception):
    pass


def _need(holds: Any) -> None:
    if not holds:
        raise _NoRule


@dataclass(frozen=True)
class Signal:
    """The padding of steps along a signal. It serves every length of its bucket, so they need not be walked again."""

    padding: Padding
    first: Span
    shapes: Mapping[Value, tuple[int, ...]]  # all that the walk read, but for the plan's constants
    statics: Mapping[Value, Hashable]

    def padding_for(self, walk: "_Walk", first: Span) -> Padding | None:
        """None if more has changed than the length."""
        extra, old = first.length - self.first.length, self.padding
        longer, host = {span: span.longer(extra) for span in set(old.spans.values())}, walk.frame.host
        spans = {value: longer[span] for value, span in old.spans.items()}
        for value, shape in self.shapes.items():
            if span := spans.get(value):
                shape = (*shape[: span.axis], span.length, *shape[span.axis + 1 :])
            if getattr(walk.frame.device.get(value), "shape", ()) != shape:
                return None
        if any(value not in host or fingerprint(plain(host[value])) != x for value, x in self.statics.items()):
            return None
        if min(span.length for span in longer.values()) <= 1:  # which would broadcast, or be an error
            return None
        return old._replace(spans=spans, masks={position: span.longer(extra) for position, span in old.masks.items()})


def find_padding(
    frame: Frame, steps: Sequence[Step], variation: Variation, once: Container[Value], signals: dict[int, Signal]
) -> Padding | None:
    """How the longest prefix of `steps` can run padded, if there is one.

    Args:
        once: The values that only one step reads.
        signals: Keeps what was found for these steps before, by the size of the bucket.
    """
    walk, node = _Walk(frame, variation), steps[0].node
    try:
        _need(not steps[0].on_host and not steps[0].bodies and node.inputs and node not in variation.sizing)
        _need(not makes_text(node.attrs))
        # Each element of a draw depends only on its position in row-major order.
        if node.op in UNARY or (node.op in _DRAWS and jax.threefry_partitionable.value):
            size = math.prod(shape := walk.shape(node.inputs[0]))
            span = Span(0, 1, size, 1 << max(size - 1, 4095).bit_length())
            return Padding(1, dict.fromkeys((node.inputs[0], node.outputs[0]), span), {}, 1, shape)
        first = walk.start(steps[0])
    except _NoRule:
        return None
    if not walk.in_chunks and (signal := signals.get(first.room)) and (padding := signal.padding_for(walk, first)):
        return padding
    count = 0
    while count < len(steps):
        step, after = steps[count], steps[count + 1 : count + 2]
        if after and _is_zeros_like(step, after[0], once) and (like := walk.spans.get(step.node.inputs[0])):
            walk.spans[after[0].node.outputs[0]], count = like, count + 2
        elif walk.advance(step, count):
            count += 1
        else:
            break
    padding = Padding(count, walk.spans, walk.masks, max(-(-first.length // first.room), 1)) if count else None
    if padding and not walk.in_chunks and all(span.growth and span.length > 1 for span in walk.spans.values()):
        shapes = {value: x for value, x in walk.shapes.items() if value not in frame.plan.baked or value in walk.spans}
        statics = {value: x for value, x in walk.statics.items() if value not in frame.plan.baked}
        signals[first.room] = Signal(padding, first, shapes, statics)
    return padding


def _is_zeros_like(step: Step, after: Step, once: Container[Value]) -> bool:
    """Whether two steps are `fill(shape_of(x))`, which may as well see the padded shape."""
    node = step.node
    whole = node.op == "shape_of" and not node.attrs.get("start") and node.attrs.get("end") is None
    fills = after.node.op == "fill" and after.node.inputs == node.outputs and not after.on_host
    return whole and fills and step.on_host and node.outputs[0] in once


class _Walk:
    """Follows the padded axis through steps. Its methods raise `_NoRule` where they cannot."""

    def __init__(self, frame: Frame, variation: Variation) -> None:
        self.frame, self.variation = frame, variation
        self.spans: dict[Value, Span] = {}
        self.masks: dict[int, Span] = {}
        self.shapes: dict[Value, tuple[int, ...]] = {}
        self.statics: dict[Value, Hashable] = {}
        self.whole: set[Value] = set()  # the operands that are taken as they are
        self.in_chunks = True
        self._joining: dict[Value, Span] = {}  # the operands that the current step would have padded

    def shape(self, value: Value) -> tuple[int, ...]:
        x = plain(self.frame.device.get(value))
        _need(isinstance(x, np.ndarray | jax.Array) and x.dtype.kind != "O")
        return self.shapes.setdefault(value, x.shape)

    def start(self, step: Step) -> Span:
        """Choose the axis to pad, from the op and not from how sizes have changed, so that results are repeatable."""
        op, value = step.node.op, step.node.inputs[1 if step.node.op in _BOXES else 0]
        shape, axis = self.shape(value), 0
        _need(len(shape) >= 2 and not value.stored)
        if op in ("conv_nd", "conv_transpose_nd") and len(shape) == 3 and shape[0] <= _FEW:
            axis, room, self.in_chunks = 2, bucket(shape[2]), False
        elif op in LAYERS:
            room = _chunk(shape[0], min(_PIXELS // max(math.prod(shape[2:]), 1), _ROWS))
        else:
            axis = next((axis for axis, size in enumerate(shape[:-1]) if size > _FEW), len(shape) - 2)
            others = math.prod(shape[:axis] + shape[axis + 1 : -1])
            room = _chunk(shape[axis], _ROWS // max(others, 1))
        self.spans[value] = span = Span(axis, len(shape), shape[axis], room)
        return span

    def advance(self, step: Step, position: int) -> bool:
        node, self._joining = step.node, {}
        if step.on_host or node in self.variation.sizing or makes_text(node.attrs) or node.op not in _RULES:
            return False
        operands = [value for value, static in zip(node.inputs, step.from_host, strict=True) if not static]
        try:
            attrs = node.attrs if len(operands) == len(node.inputs) else self._with_statics(step)
            span = _RULES[node.op](self, node.op, operands, attrs)
        except _NoRule:
            return False
        if node.op in LAYERS and span.axis:
            self.masks[position] = self.spans[operands[0]]
        self.spans |= self._joining | dict.fromkeys(node.outputs, span)
        self.whole.update(value for value in operands if value not in self.spans)
        return True

    def _with_statics(self, step: Step) -> Mapping[str, Any]:
        node, attrs = step.node, dict(step.node.attrs)
        for value, name, static in zip(node.inputs, node.params, step.from_host, strict=True):
            if static:
                _need(value in self.frame.host)
                self.statics[value] = fingerprint(plain(self.frame.host[value]))
                try:
                    attrs[name] = OPS[node.op].params[name].read(plain(self.frame.host[value]))
                except (TypeError, ValueError):
                    raise _NoRule from None
        return attrs

    def first(self, operands: Sequence[Value]) -> Span:
        """The span of the first operand, where the others are parameters."""
        _need(operands[0] in self.spans)
        _need(not any(value in self.spans or value in self.variation.varying for value in operands[1:]))
        return self.spans[operands[0]]

    def join(self, value: Value, like: Span, axis: int) -> None:
        """Have an operand padded as `like` is, but along `axis`."""
        if span := self.spans.get(value):
            _need((span.axis, span.length, span.room) == (axis, like.length, like.room))
            if span.growth != like.growth:  # at another length they would differ
                self._joining[value] = span._replace(growth=0)
            return
        shape = self.shape(value)
        _need(shape[axis : axis + 1] == (like.length,) and value not in self.whole)
        _need(not value.stored)
        self._joining[value] = Span(axis, len(shape), *like[2:])

    def rank(self, value: Value) -> int:
        return self.spans[value].rank if value in self.spans else len(self.shape(value))

    def any(self, operands: Sequence[Value]) -> Span:
        for value in operands:
            if value in self.spans:
                return self.spans[value]
        raise _NoRule


_Attrs = Mapping[str, Any]


def _broadcasting(walk: _Walk, op: str, operands: Sequence[Value], attrs: _Attrs) -> Span:
    span = walk.any(operands)
    back, ranks = span.rank - span.axis, [walk.rank(value) for value in operands]
    for value, rank in zip(operands, ranks, strict=True):
        if value in walk.spans or (rank >= back and walk.shape(value)[-back] != 1):
            walk.join(value, span, rank - back)
    return span._replace(axis=max(ranks) - back, rank=max(ranks))


def _layer(walk: _Walk, op: str, operands: Sequence[Value], attrs: _Attrs) -> Span:
    if (span := walk.first(operands)).axis == 0:
        return span
    _need(op in ("conv_nd", "conv_transpose_nd") and span[:2] == (2, 3) and not walk.in_chunks and span.length)
    padding, kernel = attrs["padding"], walk.shape(operands[1])[2:]
    _need(len(kernel) == len(attrs["stride"]) == len(attrs["dilation"]) == 1 and attrs.get("output_sizes") is None)
    stride, reach = attrs["stride"][0], (kernel[0] - 1) * attrs["dilation"][0] + 1
    if isinstance(padding, str):  # with a stride, the padding at the start would depend on the length
        _need(stride == 1)
        return span
    _need(stride > 0 and len(padding) == 1 and np.min(padding) >= 0)
    total = sum(padding[0]) if isinstance(padding[0], tuple) else 2 * padding[0]
    if op == "conv_nd":
        length, room = ((n + total - reach) // stride + 1 for n in span[2:4])
        growth = span.growth if stride == 1 else 0
    else:
        length, room = (stride * (n - 1) + reach + attrs["output_padding"][0] - total for n in span[2:4])
        growth = span.growth * stride
    _need(length > 0)
    return Span(2, 3, length, room, growth)


def _matmul(walk: _Walk, op: str, operands: Sequence[Value], attrs: _Attrs) -> Span:
    span = walk.first(operands)
    _need(span.axis < span.rank - 1 and not attrs.get("transpose_x") and not attrs.get("transpose_z"))
    rank, bias = walk.rank(operands[1]), walk.shape(operands[2]) if len(operands) > 2 else ()
    _need(math.prod(bias[:-1]) == 1 and len(bias) <= span.rank)
    _need(rank == 2 or (2 < rank <= span.rank and span.axis == span.rank - 2))
    return span


def _boxes(walk: _Walk, op: str, operands: Sequence[Value], attrs: _Attrs) -> Span:
    span = walk.any(operands[1:])
    _need(operands[0] not in walk.spans)
    for position in _BOXES[op]:
        walk.join(operands[position], span, 0)
    return Span(0, 4, span.length, span.room)


def _avoids(span: Span, axes: Any, trailing: bool = False) -> None:
    _need(isinstance(axes, int | tuple))
    for axis in axes if isinstance(axes, tuple) else (axes,):
        _need(-span.rank <= axis < span.rank)
        _need(axis % span.rank > span.axis if trailing else axis % span.rank != span.axis)


def _along_others(walk: _Walk, op: str, operands: Sequence[Value], attrs: _Attrs) -> Span:
    """An op that works along the axes in its attribute `axis`."""
    span, axes = walk.first(operands), attrs["axis"]
    if op == "layer_norm":
        _need(not attrs["channels_first"] and span.axis < span.rank - 1)
        axes = -1 if axes == "channels" else axes
    _avoids(span, axes, attrs.get("trailing", False))
    if attrs.get("trailing"):  # a gain broadcasts
        _need(all(walk.rank(value) < span.rank - span.axis for value in operands[1:]))
    if attrs.get("keepdims", True):
        return span
    dropped = {axis % span.rank for axis in axes}
    return span._replace(axis=span.axis - sum(axis < span.axis for axis in dropped), rank=span.rank - len(dropped))


def _batch_norm(walk: _Walk, op: str, operands: Sequence[Value], attrs: _Attrs) -> Span:
    span = walk.first(operands)
    _need(attrs["decay"] is None or walk.frame.options.training is False)
    _need(span.rank > 1 and all(walk.rank(value) == 1 for value in operands[1:]))
    _avoids(span, 1 if attrs["axis"] is None else attrs["axis"])
    return span


def _slice(walk: _Walk, op: str, operands: Sequence[Value], attrs: _Attrs) -> Span:
    span, starts = walk.first(operands), attrs["starts"]
    axes, steps = attrs.get("axes") or range(len(starts)), attrs.get("steps") or [1] * len(starts)
    for start, end, axis, step in zip(starts, attrs["ends"], axes, steps, strict=False):
        if not (start == 0 and step == 1 and end >= max(span.length, span.room)):
            _avoids(span, axis)
    return span


def _concat(walk: _Walk, op: str, operands: Sequence[Value], attrs: _Attrs) -> Span:
    _avoids(span := walk.any(operands), attrs["axis"])
    for value in operands:
        walk.join(value, span, span.axis)
    return span


def _permute(walk: _Walk, op: str, operands: Sequence[Value], attrs: _Attrs) -> Span:
    span = walk.first(operands)
    order = [axis % span.rank for axis in attrs.get("axes") or reversed(range(span.rank))]
    _need(span.axis in order)
    return span._replace(axis=order.index(span.axis))


def _as_matrix(walk: _Walk, op: str, operands: Sequence[Value], attrs: _Attrs) -> Span:
    _need((span := walk.first(operands)).axis == 0 and attrs["axis"] == 1)
    return span._replace(rank=2)


_RULES: dict[str, Callable[[_Walk, str, Sequence[Value], _Attrs], Span]] = {
    **dict.fromkeys(UNARY | BROADCASTING, _broadcasting),
    **dict.fromkeys(LAYERS, _layer),
    **dict.fromkeys(("mmul", "linear"), _matmul),
    **dict.fromkeys(_BOXES, _boxes),
    **dict.fromkeys(("softmax", "log_softmax", "split", "layer_norm", "rms_norm"), _along_others),
    **dict.fromkeys(("reduce_sum", "reduce_mean", "reduce_max", "reduce_min"), _along_others),
    "batch_norm": _batch_norm,
    "slice_axes": _slice,
    "concat": _concat,
    "permute": _permute,
    "as_matrix": _as_matrix,
}
