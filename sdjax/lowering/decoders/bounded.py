"""Tracing a decoder once for every length of its cache.

The graph is traced with the cache at its longest, and a run-time scalar, `slack`, says how much shorter it really is.
An axis whose size follows the cache is *bounded*: its last `slack` elements are padding. The traced sizes show which
axes those are, because each node that depends on the cache's length is also evaluated, abstractly, for a few shorter
caches. A rule for its op then keeps the padding out of the result: a shape gives the true size, a concatenation
writes at the true end, a softmax hides the padding. An op with no rule is refused, so the results are those of the
unpadded graph, whatever its masks and positions look like.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sdjax.ir.dtypes import is_float
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.graph import IF, STRUCTURAL, Node, Value
from sdjax.kernels.native.hints import FILLED, hint
from sdjax.lowering.frame import Frame, plain
from sdjax.lowering.plan import Step
from sdjax.ops import OPS
from sdjax.ops.apply import apply
from sdjax.ops.context import Context
from sdjax.ops.problems import Problem
from sdjax.ops.promotion import Weak
from sdjax.transforms.weights import op_names

Shape = tuple[int, ...]

ELEMENTWISE = op_names(
    "identity stop_gradient cast cast_like add sub rsub mul div true_divide truncate_div floor_div mod floor_mod fmod "
    "neg abs sign pow pow_as_base square sqrt rsqrt reciprocal exp log tanh sigmoid relu sin cos floor ceil round rint "
    "maximum minimum clip clip_by_value where select eq neq lt lte gt gte is_nan is_infinite is_finite "
    "logical_and logical_or logical_xor logical_not erf gelu precise_gelu swish"
)
RESHAPES = op_names("reshape as_matrix as_rows expand_dims squeeze")
# The true part of these ops' results follows from the true part of their operands.
_PREFIX = ELEMENTWISE | op_names(
    "permute move_axis broadcast_to tile fill fill_like zeros_like ones_like stack unstack triangle attention_mask "
    "key_padding_bias split_heads merge_heads quantize_linear dequantize_linear rescale_sums"
)
_BROADCASTING = ELEMENTWISE - {"cast_like", "select"} | {"softmax"}
_VIEWS = RESHAPES | op_names("permute broadcast_to slice_axes shape_of size_at range range_like concat")
# These may read an axis in which the cache's is merged with another.
_ANY_RATE = ELEMENTWISE | RESHAPES | op_names("shape_of size_at size gather mmul linear layer_norm rms_norm")
# The static parameters that may follow the cache's length.
_SIZES = {"shape", "repeat", "start", "stop", "starts", "ends", "least_size"}


class LengthError(UnsupportedError):
    """A node treats the cache's length in a way that one program cannot follow."""


class Bounded:
    """Interprets steps in a frame where some arrays have bounded axes.

    Args:
        slack: A traced integer from 0 to `most`.
    """

    def __init__(self, frame: Frame, slack: Any, most: int) -> None:
        self.frame, self.slack = frame, slack
        frame.padded = True
        self.trials = sorted({1, most // 2, most - 1, most} & set(range(1, most + 1)))  # the slacks to evaluate at
        self.axes: dict[Value, tuple[int, ...]] = {}  # of the device's values
        self.rates: dict[tuple[Value, int], int] = {}  # padding for each step of slack; by default 1
        self.zeroed: set[Value] = set()  # attention's weights, which are zero in the padding of their last axis
        self.hosts: dict[Value, list[Any]] = {}  # the host's values in each trial, where they differ
        self.buffers: dict[Value, Any] = {}  # for a cache: the longer array that it is the start of
        self._memo: dict[Hashable, Any] = {}  # layers repeat

    def run(self, step: Step) -> None:
        node = step.node
        if node.op in STRUCTURAL:
            if any(value in self.axes or value in self.hosts for value in node.inputs):
                return self._branch(step)
        elif any(value in (self.hosts if known else self.axes) for value, known in self._inputs(step)):
            try:
                return self._on_host(step) if step.on_host else self._on_device(step)
            except Problem as problem:
                raise refusal(node, f"fails for a shorter cache ({problem.text})") from None
        return self.interpret(step)

    def interpret(self, step: Step, changes: Mapping[Value, Any] | None = None) -> None:
        """Run a step as it is, with other arrays for some operands."""
        device = self.frame.device
        before = {value: device[value] for value in changes or ()}
        device.update(changes or {})
        self.frame.interpret(self.frame, [step])
        device.update(before)

    def inner(self, frame: Frame, slack: Any) -> "Bounded":
        """For some steps that are traced as a function of their own."""
        found = Bounded(frame, slack, max(self.trials, default=0))
        found._memo = self._memo
        return found

    def adopt(self, value: Value, other: "Bounded", source: Value) -> None:
        """Take over all that `other` knows of `source`."""
        tables: list[tuple[dict[Value, Any], dict[Value, Any]]] = [(self.axes, other.axes), (self.hosts, other.hosts)]
        for own, theirs in (*tables, (self.frame.device, other.frame.device), (self.frame.host, other.frame.host)):
            if source in theirs:
                own[value] = theirs[source]
        for axis in other.axes.get(source, ()):
            self.rates[value, axis] = other.rates.get((source, axis), 1)
        if source in other.zeroed:
            self.zeroed.add(value)

    def true_shape(self, value: Value, slack: Any) -> list[Any]:
        shape, axes = self.frame.device[value].shape, self.axes.get(value, ())
        return [size - slack * self.rates.get((value, n), 1) if n in axes else size for n, size in enumerate(shape)]

    def valid(self, value: Value, axes: Sequence[int] | None = None) -> Any:
        """Booleans that broadcast to a value, and are false for the padding of some axes, by default all."""
        shape, found = self.frame.device[value].shape, jnp.asarray(True)
        for axis in self.axes.get(value, ()) if axes is None else axes:
            sizes = [size if other == axis else 1 for other, size in enumerate(shape)]
            found &= lax.broadcasted_iota(np.int32, sizes, axis) < self.true_shape(value, self.slack)[axis]
        return found

    def filled(self, value: Value, fill: Any, axes: Sequence[int] | None = None) -> Any:
        x = self.frame.array(value)
        return jnp.where(self.valid(value, axes), x, jnp.asarray(fill).astype(x.dtype)) if value in self.axes else x

    def operands(self, step: Step, trial: int | None) -> list[Any]:
        """The operands in a trial, or with None at full length. The device's arrays become blanks of their shapes."""
        found = []
        for value, known in self._inputs(step):
            if known:
                is_tried = trial is not None and value in self.hosts
                found.append(self.hosts[value][trial or 0] if is_tried else self.frame.known(value))
            elif isinstance(x := self.frame.device[value], Weak):
                found.append(x)
            else:
                shape = self.true_shape(value, 0 if trial is None else self.trials[trial])
                found.append(np.broadcast_to(np.zeros((), x.dtype), shape))
        return found

    def in_each_trial(self, step: Step, function: Callable[[Step, list[Any]], Any]) -> list[Any]:
        """`function(step, operands)` at full length, and then in each trial."""
        node, key = step.node, list[Hashable]()
        for value, known in self._inputs(step):
            x = plain(self.frame.known(value) if known else self.frame.device[value])
            arrays = [x, *self.hosts.get(value, ())] if known else []
            shorter = tuple(self.true_shape(value, 1)) if value in self.axes else None
            key.append((x.shape, x.dtype, shorter, *(np.asarray(each).tobytes() for each in arrays)))
        whole = (function, node.op, node.params, repr(node.attrs), *key)
        if whole not in self._memo:
            self._memo[whole] = [function(step, self.operands(step, n)) for n in (None, *range(len(self.trials)))]
        return self._memo[whole]

    def slope(self, node: Node, numbers: Sequence[Any]) -> Any:
        """By how much some numbers, at full length and in each trial, fall for each step of slack."""
        full, *tried = (np.asarray(each, np.int64) for each in numbers)
        slope = full - tried[0]
        if any((each != full - slope * slack).any() for each, slack in zip(tried, self.trials, strict=True)):
            raise refusal(node, "has sizes that do not grow in step with the cache")
        return slope

    @staticmethod
    def _inputs(step: Step) -> Any:
        return zip(step.node.inputs, step.from_host, strict=True)

    def _on_host(self, step: Step) -> None:
        self.interpret(step)
        if step.node.outputs[0] in self.frame.host:
            for value, (full, *tried) in zip(
                step.node.outputs, zip(*self.in_each_trial(step, _host_results), strict=True), strict=True
            ):
                if not all(np.array_equal(full, each) for each in tried):
                    self.hosts[value] = tried

    def _on_device(self, step: Step) -> None:
        node = step.node
        varying = {
            name for (v, known), name in zip(self._inputs(step), node.params, strict=True) if known and v in self.hosts
        }
        if node.op not in _PREFIX | _RULES.keys() or varying - _SIZES:
            raise refusal(node, "depends on the cache's length in a way that sdjax has no rule for")
        carried = [self.rates.get((value, axis), 1) for value in node.inputs for axis in self.axes.get(value, ())]
        if max(carried, default=1) > 1 and node.op not in _ANY_RATE:
            raise refusal(node, "reads the cache's axis merged with another")
        for value, shapes in zip(node.outputs, zip(*self.in_each_trial(step, _shapes), strict=True), strict=True):
            if len({len(shape) for shape in shapes}) > 1:
                raise refusal(node, "has a rank that depends on the cache's length")
            slope = self.slope(node, shapes).tolist()
            if min(slope, default=0) < 0 or (node.op not in RESHAPES and not set(slope) <= {0, 1, *carried}):
                raise refusal(node, "merges the cache's axis with another")
            if any(slope):
                self.axes[value] = tuple(axis for axis, rate in enumerate(slope) if rate)
                self.rates |= {(value, axis): rate for axis, rate in enumerate(slope) if rate > 1}
        _RULES.get(node.op, Bounded.interpret)(self, step)
        if not self.zeroed.isdisjoint(node.inputs) and self._keeps_zeros(node):
            self.zeroed.add(node.outputs[0])

    def _keeps_zeros(self, node: Node) -> bool:
        if node.op == "where":  # as PyTorch guards the queries that see no key
            other = self.frame.plan.baked.get(node.inputs[1])
            return node.inputs[2] in self.zeroed and other is not None and not plain(other).any()
        return node.op in ("identity", "cast", "cast_like") and node.inputs[0] in self.zeroed

    def with_length(self, values: Value) -> Any:
        """Attention's values [..., keys, features], with a hint that the padding has no weight and need not be read."""
        return hint(self.frame.array(values), FILLED, self.true_shape(values, self.slack)[-2])

    def _branch(self, step: Step) -> None:
        node, frame = step.node, self.frame
        if node.op != IF or node.inputs[0] in self.hosts or (test := frame.peek(node.inputs[0])) is None:
            raise refusal(node, "is control flow that depends on the cache or its length")
        taken = 0 if plain(test).all() else 1
        for inner in step.bodies[taken]:
            self.run(inner)
        for value, end in zip(node.outputs, node.regions[taken].results, strict=True):
            self.adopt(value, self, end)
            if value in frame.host:
                frame.host[value] = plain(frame.host[value])


def refusal(node: Node, reason: str) -> LengthError:
    return LengthError(f"a cache of a fixed size cannot be used, because {node!r} {reason}.\n  {node.origin}")


def _host_results(step: Step, operands: list[Any]) -> Sequence[Any]:
    return apply(OPS[step.node.op], step.node.params, step.node.attrs, operands, Context(on_host=True))


def _shapes(step: Step, operands: list[Any]) -> list[Shape]:
    node = step.node
    if node.op in _BROADCASTING:  # these shortcuts save tracing, which takes far longer
        with suppress(ValueError):  # the op itself explains that
            return [np.broadcast_shapes(*(x.shape for x in operands))]
    if node.op in _VIEWS and OPS[node.op].host:
        return [result.shape for result in _host_results(step, operands)]
    traced = {n: x for n, x in enumerate(operands) if not (step.from_host[n] or isinstance(x, Weak))}

    def results(arrays: dict[int, Any]) -> Any:
        return apply(
            OPS[node.op], node.params, node.attrs, [arrays.get(*each) for each in enumerate(operands)], Context()
        )

    specs = {n: jax.ShapeDtypeStruct(x.shape, x.dtype) for n, x in traced.items()}
    return [result.shape for result in jax.eval_shape(results, specs)]


def _shifted(run: Bounded, step: Step, slope: Any) -> None:
    """Run a step whose result falls by `slope` for each step of slack."""
    run.interpret(step)
    x = run.frame.array(result := step.node.outputs[0])
    run.frame.device[result] = x - jnp.asarray(slope).astype(x.dtype) * run.slack.astype(x.dtype)


def _size(run: Bounded, step: Step) -> None:
    _shifted(run, step, run.slope(step.node, [each[0] for each in run.in_each_trial(step, _host_results)]))


def _range(run: Bounded, step: Step) -> None:
    starts = [x for v in step.node.given("start") if v in run.hosts for x in (run.frame.known(v), *run.hosts[v])]
    _shifted(run, step, run.slope(step.node, [x.reshape(()) for x in starts]) if starts else 0)


def _reshape(run: Bounded, step: Step) -> None:
    run.interpret(step)
    before, after = (
        [math.prod(run.frame.device[value].shape[:axis]) for axis in run.axes.get(value, ())]
        for value in (step.node.inputs[0], step.node.outputs[0])
    )
    if before == after:
        return
    # The padding lies elsewhere in the flat data, as when a batch of masks is flattened, so each element is fetched.
    x, result = step.node.inputs[0], step.node.outputs[0]
    shape, indices = run.frame.device[result].shape, list[Any]()
    place: Any = np.int32(0)
    for axis, size in enumerate(run.true_shape(result, run.slack)):
        place = place * size + lax.broadcasted_iota(np.int32, shape, axis)
    for size in reversed(run.true_shape(x, run.slack)):
        place, index = jnp.divmod(place, size)
        indices.insert(0, index)
    run.frame.device[result] = run.frame.array(x).at[tuple(indices)].get(mode="clip")


def _concat(run: Bounded, step: Step) -> None:
    run.interpret(step)
    node, frame = step.node, run.frame
    joined, parts = frame.array(node.outputs[0]), node.given("inputs")
    axis = node.attrs["axis"] % joined.ndim
    at = next((n for n, value in enumerate(parts) if axis in run.axes.get(value, ())), len(parts) - 1)
    if at < len(parts) - 1:
        new = jnp.concatenate([frame.array(value).astype(joined.dtype) for value in parts[at + 1 :]], axis)
        buffer = run.buffers.get(parts[0], joined) if at == 0 else joined
        buffer = buffer if (buffer.shape, buffer.dtype) == (joined.shape, joined.dtype) else joined
        start = joined.shape[axis] - new.shape[axis] - run.slack
        frame.device[node.outputs[0]] = lax.dynamic_update_slice_in_dim(buffer, new, start, axis)


def _extend_cache(run: Bounded, step: Step) -> None:
    node, frame = step.node, run.frame
    new, buffer = frame.array(node.inputs[0]), run.buffers.get(node.inputs[1])
    if buffer is None or buffer.dtype != new.dtype or buffer.shape != run.in_each_trial(step, _shapes)[0][0]:
        return run.interpret(step)
    start = frame.array(node.given("starts")[0]).reshape(()).astype(np.int32)
    frame.device[node.outputs[0]] = lax.dynamic_update_slice_in_dim(buffer, new, start, 2)
    return None


def _corners(step: Step, operands: list[Any]) -> list[Any]:
    """For each result of a slice: where its first and last elements lie along each axis. None if it is empty."""
    shape = operands[0].shape
    grids = [np.broadcast_to(grid, shape) for grid in np.indices(shape, sparse=True)]
    results = zip(*(_host_results(step, [grid, *operands[1:]]) for grid in grids), strict=True)
    return [np.array([[x.flat[0], x.flat[-1]] for x in each]).T if each[0].size else None for each in results]


def _slice(run: Bounded, step: Step) -> None:
    run.interpret(step)
    node, frame = step.node, run.frame
    for value, (full, *tried) in zip(node.outputs, zip(*run.in_each_trial(step, _corners), strict=True), strict=True):
        if full is None or all(each is None or (each[0] == full[0]).all() for each in tried):
            continue
        if any(each is None for each in tried):
            raise refusal(node, "takes a slice that is empty for some lengths")
        slope, shape = run.slope(node, [each[0] for each in (full, *tried)]), frame.device[value].shape
        if tuple(full[1] - full[0] + 1) != shape:
            raise refusal(node, "takes a slice whose start follows the cache, with a stride")
        # The padding of x[-length:] lies past the end of x, and XLA would move such a slice back.
        x = frame.array(node.inputs[0])
        overhangs = np.maximum(full[1] + 1 - slope * run.trials[-1] - x.shape, 0)
        x = jnp.pad(x, [(0, n) for n in overhangs]) if overhangs.any() else x
        starts = [np.int32(first) - np.int32(rate) * run.slack for first, rate in zip(full[0], slope, strict=True)]
        frame.device[value] = lax.dynamic_slice(x, starts, shape)


def _lookup(run: Bounded, step: Step) -> None:
    """A negative index counts from the true end. Padding must not fail the check of the indices' range."""
    node = step.node
    x, indices = node.inputs[:2]
    rank, given = len(run.frame.device[x].shape), run.filled(indices, 0)
    if node.op in ("gather_nd", "scatter_slices"):
        axes = np.arange(given.shape[-1]) + node.attrs.get("batch_dims", 0)
    else:
        axes = np.array(node.attrs.get("axis", 0) % rank)
    rates = np.subtract(run.frame.device[x].shape, run.true_shape(x, 1))[axes]
    if (is_bounded := rates > 0).any():
        given = jnp.where(given < 0, given - rates.astype(given.dtype) * run.slack.astype(given.dtype), given)
    if node.op == "scatter_slices" and indices in run.axes:  # the padding's updates go to the padding
        if not is_bounded.any():
            raise refusal(node, "scatters the cache's steps into a tensor of a fixed size")
        given = jnp.where(run.valid(indices), given, jnp.asarray(-1, given.dtype))
    run.interpret(step, {indices: given})


def _extreme(dtype: Any, sign: int) -> Any:
    if dtype.kind == "b":
        return sign > 0
    return (
        sign * math.inf if is_float(dtype) else dtype.type(jnp.iinfo(dtype).max if sign > 0 else jnp.iinfo(dtype).min)
    )


def _reduction(run: Bounded, step: Step) -> None:
    x = step.node.inputs[0]
    dtype = run.frame.array(x).dtype
    fills = {"reduce_max": _extreme(dtype, -1), "reduce_min": _extreme(dtype, 1), "reduce_all": 1, "reduce_prod": 1}
    run.interpret(step, {x: run.filled(x, fills.get(step.node.op, 0))})


def _softmax(run: Bounded, step: Step) -> None:
    node, x = step.node, step.node.inputs[0]
    rank = run.frame.device[x].ndim
    first = node.attrs.get("axis", -1) % rank
    last = rank if node.attrs.get("trailing") else first + 1
    run.interpret(step, {x: run.filled(x, -math.inf, [axis for axis in run.axes[x] if first <= axis < last])})
    if rank - 1 in run.axes[x] and last == rank:
        run.zeroed.add(node.outputs[0])


def _along_rows(run: Bounded, step: Step) -> None:
    """An op that works on each row by itself."""
    node, x = step.node, step.node.inputs[0]
    last = run.frame.device[x].ndim - 1
    is_last = np.ravel(node.attrs.get("axis", -1)).tolist() in ([-1], [last], ["channels"])
    is_last &= not node.attrs.get("channels_first")
    if not is_last or last in run.axes.get(x, ()) or any(value in run.axes for value in node.inputs[1:]):
        raise refusal(node, "mixes the steps of the cache's axis")
    run.interpret(step)


def _mean(run: Bounded, step: Step) -> None:
    if len(run.axes.get(step.node.outputs[0], ())) < len(run.axes.get(step.node.inputs[0], ())):
        raise refusal(step.node, "depends on the cache's length in a way that sdjax has no rule for")
    run.interpret(step)


def _matmul(run: Bounded, step: Step) -> None:
    """Zeros on the left suffice: the right operand is the cache, whose padding is finite."""
    node, x = step.node, step.node.inputs[0]
    rank = run.frame.device[x].ndim
    if (summed := max(rank - 1 - bool(node.attrs.get("transpose_x")), 0)) not in run.axes.get(x, ()):
        return run.interpret(step)
    if x in run.zeroed and summed == rank - 1 and node.op == "mmul":
        values = node.inputs[1]
        is_plain = run.axes.get(values) == (rank - 2,) and not node.attrs.get("transpose_y")
        return run.interpret(step, {values: run.with_length(values)} if is_plain else {})
    zero = node.given("x_zero_point")
    return run.interpret(step, {x: run.filled(x, run.frame.array(zero[0]) if zero else 0, [summed])})


def _einsum(run: Bounded, step: Step) -> None:
    run.interpret(step, {value: run.filled(value, 0) for value in step.node.inputs if value in run.axes})


def _attention(run: Bounded, step: Step) -> None:
    node, frame = step.node, run.frame
    keys, masks = node.inputs[1], node.given("mask")
    if run.axes.get(keys, (2,)) != (2,) or (keys in run.axes and node.attrs.get("causal")):
        raise refusal(node, "has a causal mask that ignores the cache, or heads that follow its length")
    if keys not in run.axes:
        return run.interpret(step)
    visible = jnp.swapaxes(run.valid(keys), 2, 3)
    values = {node.inputs[2]: run.with_length(node.inputs[2])} if node.inputs[2] is not keys else {}
    if masks:
        mask = frame.array(masks[0])
        hidden = jnp.asarray(False if mask.dtype == bool else -math.inf, mask.dtype)
        return run.interpret(step, {masks[0]: jnp.where(visible, mask, hidden), **values})
    frame.device[extra := replace(keys)] = visible
    masked = replace(node, inputs=(*node.inputs, extra), params=(*node.params, "mask"))
    return run.interpret(step._replace(node=masked, from_host=(*step.from_host, False)), values)


def _pad(run: Bounded, step: Step) -> None:
    run.interpret(step)
    x, result = (run.frame.device[value].shape for value in (step.node.inputs[0], step.node.outputs[0]))
    if any(x[axis] != result[axis] for axis in run.axes.get(step.node.inputs[0], ())):
        raise refusal(step.node, "pads the cache's axis")


_RULES: dict[str, Callable[[Bounded, Step], None]] = {
    name: rule
    for names, rule in {
        "shape_of size_at size": _size,
        "range range_like": _range,
        " ".join(RESHAPES): _reshape,
        "concat": _concat,
        "extend_cache": _extend_cache,
        "slice_axes split split_v": _slice,
        "gather gather_elements gather_nd scatter_slices": _lookup,
        "reduce_sum reduce_prod reduce_max reduce_min reduce_any reduce_all cumsum quantize_dynamically": _reduction,
        "reduce_mean": _mean,
        "linear layer_norm rms_norm": _along_rows,
        "softmax": _softmax,
        "mmul integer_matmul": _matmul,
        "einsum": _einsum,
        "scaled_dot_product_attention attention_with_scores": _attention,
        "pad pad_axes": _pad,
    }.items()
    for name in names.split()
}
