"""The parallel axes of an op: those along which it treats each slice on its own, so that a batch may lie on them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from sdjax.ir.graph import Graph, Node, Value, skip_identity
from sdjax.ir.types import Shape
from sdjax.ops.inference import type_of

SIZE = "size"  # in `Parallel.changes`: the new size of the axis in the result


class Unknown(Exception):
    """A rank or a static operand that the analysis needs is not known until the graph runs."""


class Parallel(NamedTuple):
    """One parallel axis."""

    operands: Mapping[int, int]  # where it is in each input that has it, by the input's position
    results: Sequence[int | None]  # where it is in each result. The last entry stands for all further results.
    changes: Mapping[str, tuple[int, Any]] = {}  # the entries of static operands that hold its size, and new values
    broadcasts: bool = False  # an operand may have size 1 there
    copies: Fraction = Fraction(1)  # how many times the result has the operand's axis, one after another


def shape_of(graph: Graph, value: Value) -> Shape:
    if (shape := type_of(graph, value).shape) is None:
        raise Unknown
    return shape


def entries_of(graph: Graph, value: Value) -> tuple[Any, ...]:
    """The elements of a small tensor, with None for those that depend on data or on a loop's counter."""
    found, node = type_of(graph, value), skip_identity(value).node
    if found.entries is not None:
        return found.entries
    if node is not None and node.op in ("concat", "stack") and len(found.shape or ()) == 1:
        return tuple(entry for part in node.given("inputs") for entry in entries_of(graph, part))
    if found.size is None or found.size > 64:
        raise Unknown
    return (None,) * found.size


class Call(NamedTuple):
    """A node, with the shapes and the static operands that it has for the fixed batch."""

    graph: Graph
    node: Node

    def shape(self, param: str = "x") -> Shape:
        return shape_of(self.graph, self.node.given(param)[0])

    def rank(self, param: str = "x") -> int:
        return len(self.shape(param))

    @property
    def result(self) -> Shape:
        return shape_of(self.graph, self.node.outputs[0])

    def entries(self, param: str) -> Any:
        """A static operand or an attribute. Any entry may be None."""
        given = self.node.given(param)
        return entries_of(self.graph, given[0]) if given else self.node.attrs.get(param)

    def axes(self, param: str = "axis", rank: int | None = None) -> list[int]:
        """Counted from the front. With none, they are all those of the first input."""
        rank = len(shape_of(self.graph, self.node.inputs[0])) if rank is None else rank
        found = self.entries(param)
        found = range(rank) if found is None else found if isinstance(found, tuple) else (found,)
        if None in found:
            raise Unknown
        return [axis % max(rank, 1) for axis in found]

    def at(self, **axes: int | None) -> dict[int, int]:
        """Axes by parameter, as axes by position. A negative one is an axis that the operand lacks."""
        found = ((position, axes.get(param)) for position, param in enumerate(self.node.params))
        return {position: axis for position, axis in found if axis is not None and axis >= 0}

    def aligned(self, axis: int, *params: str) -> dict[int, int]:
        """Where an axis of the result is in operands that broadcast to it."""
        chosen = [(p, v) for p, v in enumerate(self.node.inputs) if self.node.params[p] in params]
        found = {p: axis - len(self.result) + len(shape_of(self.graph, value)) for p, value in chosen}
        return {position: own for position, own in found.items() if own >= 0}


Rule = Callable[[Call], Iterable[Parallel]]
RULES: dict[str, Rule] = {}


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


@_rule(
    "add sub rsub mul true_divide div rdiv truncate_div divide_no_nan floor_div floor_mod fmod mod remainder pow "
    "pow_as_base maximum minimum amax_pairwise amin_pairwise clip clip_by_value neg abs sign square cube floor ceil "
    "squared_difference round rint bitwise_and bitwise_or bitwise_xor invert left_shift right_shift shift_out "
    "complex_of conjugate real imag complex_function fill_like zeros_like ones_like eq eq_or_false neq lt lte gt gte "
    "is_finite is_infinite is_nan logical_and logical_or logical_xor logical_not where relu relu6 thresholded_relu "
    "step leaky_relu randomized_relu elu selu celu sigmoid hard_sigmoid log_sigmoid softplus softsign swish hard_swish "
    "mish hard_tanh rational_tanh rectified_tanh gelu precise_gelu gated_linear_unit shrink dropout normal_like "
    "uniform_like bernoulli_trials switched_dropout sqrt reciprocal log atan2 rsqrt exp expm1 log1p sin cos tan asin "
    "acos atan sinh cosh tanh asinh acosh atanh erf erfc erfinv ndtri lgamma digamma merge_add merge_avg merge_max "
    "check_numerics non_negative identity stop_gradient cast cast_like narrow_cast by_mode "
    "fake_quant_with_min_max_args fake_quant_with_min_max_vars"
)
def _elementwise(call: Call) -> Iterator[Parallel]:
    params = {*call.node.params} - {"like"}
    return (Parallel(call.aligned(axis, *params), [axis], broadcasts=True) for axis in range(len(call.result)))


def _all_but(call: Call, axes: Iterable[int]) -> Iterator[Parallel]:
    """For an op that keeps the axes of its first parameter in their places."""
    others = sorted(set(range(len(call.result))) - set(axes))
    return (Parallel(call.at(**{call.node.params[0]: axis}), [axis]) for axis in others)


@_rule("select")
def _select(call: Call) -> Iterable[Parallel]:
    by_row = call.rank("condition") == 1 < len(call.result)
    return [Parallel(call.aligned(0, "x", "y") | {0: 0}, [0])] if by_row else _elementwise(call)


@_rule(
    "softmax log_softmax standardize lp_normalize cumsum cumprod log_cum_sum_exp sort argsort top_k reverse split "
    "split_v concat crelu local_response_normalization fft ifft rfft irfft is_max rms_norm layer_norm roll repeat"
)
def _along_axes(call: Call) -> Iterable[Parallel]:
    attrs = call.node.attrs
    channels = [1 if attrs.get("channels_first") else len(call.result) - 1] if call.node.op == "layer_norm" else []
    axes = channels if attrs.get("axis") == "channels" else call.axes()
    if attrs.get("trailing"):
        return list(_elementwise(call))[: axes[0]]
    return _all_but(call, axes + channels)


@_rule("triangle triu matrix_band_part")
def _on_matrices(call: Call) -> Iterable[Parallel]:
    return _all_but(call, range(call.rank())[-2:])


@_rule(
    "reduce_sum reduce_prod reduce_mean reduce_max reduce_min reduce_all reduce_any count_non_zero count_zero amax "
    "amin amean asum log_sum_exp argmax argmin norm1 norm2 normmax squared_norm variance standard_deviation moments "
    "squeeze unstack"
)
def _removing_axes(call: Call) -> Iterator[Parallel]:
    axes = call.axes()
    kept = [axis for axis in range(call.rank()) if axis not in axes]
    return (Parallel({0: axis}, [axis if call.node.attrs.get("keepdims") else n]) for n, axis in enumerate(kept))


@_rule("expand_dims stack one_hot one_hot_of_values")
def _adding_axes(call: Call) -> Iterator[Parallel]:
    added = call.axes(rank=len(call.result))
    kept = [axis for axis in range(len(call.result)) if axis not in added]
    return (Parallel(call.at(**{call.node.params[0]: n}), [axis]) for n, axis in enumerate(kept))


@_rule("permute move_axis")
def _permute(call: Call) -> Iterator[Parallel]:
    order = list(range(call.rank()))
    if call.node.op == "move_axis":
        order.insert(call.axes("destination")[0], order.pop(call.axes("source")[0]))
    else:
        order = order[::-1] if call.entries("axes") is None else call.axes("axes")
    return (Parallel({0: axis}, [order.index(axis)]) for axis in range(len(order)))


@_rule(
    "conv1d conv2d conv3d depthwise_conv2d separable_conv2d deconv1d deconv2d deconv3d conv_nd conv_transpose_nd "
    "integer_conv group_norm im2col col2im col2im_nd extract_image_patches dilation2d max_pooling1d max_pooling2d "
    "max_pooling3d avg_pooling1d avg_pooling2d avg_pooling3d pnorm_pooling2d max_pool_nd avg_pool_nd lp_pool_nd "
    "global_pool space_to_depth depth_to_space upsampling2d upsampling3d grid_sample deformable_conv relu_layer"
)
def _on_examples(call: Call) -> list[Parallel]:
    return [Parallel(call.at(x=0, grid=0, offsets=0, mask=0), [0])]


@_rule("resize_bilinear resize_bicubic resize_area resize_nearest_neighbor image_resize")
def _on_images(call: Call) -> list[Parallel]:
    return [Parallel({0: 0}, [0])] if call.rank() == 4 else []


@_rule("deconv2d_tf deconv3d_tf")
def _deconvolution(call: Call) -> list[Parallel]:
    return [Parallel(call.at(x=0), [0], {"output_shape": (0, SIZE)})]


@_rule("space_to_batch_nd batch_to_space_nd space_to_batch batch_to_space")
def _blocks_in_batch(call: Call) -> list[Parallel]:
    if not (old := call.shape()[0]) or not (new := call.result[0]):
        raise Unknown
    return [Parallel({0: 0}, [0], copies=Fraction(new, old))]


@_rule("bias_add")
def _bias_add(call: Call) -> Iterator[Parallel]:
    channels = 1 if call.node.attrs["nchw"] else call.rank() - 1
    return (Parallel(call.at(x=axis, bias=0 if axis == channels else None), [axis]) for axis in range(call.rank()))


@_rule("prelu")
def _prelu(call: Call) -> Iterable[Parallel]:
    return _elementwise(call) if call.node.attrs["shared_axes"] is None else _on_examples(call)


@_rule("batch_norm training_batch_norm fused_batch_norm")
def _batch_norm(call: Call) -> Iterable[Parallel]:
    """One that takes the batch's statistics only in `fit` is meant to see the whole batch there."""
    attrs = call.node.attrs
    if (
        attrs.get("always")
        or attrs.get("by_default", call.node.op == "training_batch_norm")
        or attrs.get("is_training")
    ):
        return []
    return [Parallel({0: 0}, [0, None])] if attrs.get("axis") is None else _all_but(call, call.axes())


@_rule("quantize_linear dequantize_linear rescale_sums")
def _scaled_by_channel(call: Call) -> Iterable[Parallel]:
    sizes = [type_of(call.graph, value).size for value in call.node.inputs[1:]]
    if call.node.attrs.get("block_size") or any(len(shape_of(call.graph, v)) > 1 for v in call.node.inputs[1:]):
        raise Unknown
    return _all_but(call, [] if set(sizes) <= {1} else call.axes())


@_rule("mmul linear integer_matmul")
def _matmul(call: Call) -> Iterator[Parallel]:
    attrs, rank = call.node.attrs, len(call.result)
    left, right = (len(shape_of(call.graph, value)) for value in call.node.inputs[:2])
    if call.node.op == "integer_matmul" and any(type_of(call.graph, v).size != 1 for v in call.node.inputs[2:]):
        raise Unknown
    stacked = rank - (left > 1) - (right > 1)
    free = [{0: left - (1 if attrs.get("transpose_x") else 2)}] if left > 1 else []
    free += [{1: right - (2 if attrs.get("transpose_y") or attrs.get("transpose_weights") else 1)}] if right > 1 else []
    shared = [{0: axis - stacked + left - 2, 1: axis - stacked + right - 2} for axis in range(stacked)]
    order = list(range(rank))
    if attrs.get("transpose_z"):
        order[-2:] = order[-2:][::-1]
    for axis, operands in zip(order, shared + free, strict=True):
        own = {position: each for position, each in operands.items() if each >= 0}
        yield Parallel(own | call.aligned(axis, "bias"), [axis], broadcasts=True)


@_rule("einsum")
def _einsum(call: Call) -> Iterator[Parallel]:
    given, arrow, result = call.node.attrs["equation"].replace(" ", "").partition("->")
    if not arrow:
        once = sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
        result = "..." * ("..." in given) + "".join(once)

    def labels(term: str, shape: Shape) -> list[Any]:
        before, _, after = term.partition("...")
        return [*before, *range(len(before) + len(after) - len(shape), 0), *after]

    terms = [labels(t, shape_of(call.graph, v)) for t, v in zip(given.split(","), call.node.inputs, strict=True)]
    for axis, label in enumerate(labels(result, call.result)):
        if all(term.count(label) < 2 for term in terms):
            yield Parallel({p: term.index(label) for p, term in enumerate(terms) if label in term}, [axis], {}, True)


@_rule("scaled_dot_product_attention attention_with_scores")
def _attention(call: Call) -> list[Parallel]:
    operands = call.aligned(0, "queries", "keys", "values", "mask")
    return [Parallel(operands, [0], broadcasts=True)] if len(call.result) > 3 else []


@_rule("split_heads merge_heads")
def _heads(call: Call) -> list[Parallel]:
    return [Parallel(call.at(x=0, queries=0, keys=0, values=0), [0])]


@_rule("rnn_sequence gru_sequence lstm_sequence")
def _recurrent(call: Call) -> list[Parallel]:
    axis = 0 if call.node.attrs["batch_first"] else 1
    return [Parallel(call.at(x=axis, lengths=0, initial_h=axis, initial_c=axis), [2 * axis, axis])]


@_rule("lstm_layer")
def _lstm_layer(call: Call) -> list[Parallel]:
    attrs = call.node.attrs
    if attrs["direction_mode"] != "fwd":
        raise Unknown
    axis = attrs["data_format"].index("n")
    return [Parallel(call.at(x=axis, c_last=0, y_last=0, max_ts_length=0), [axis * attrs["ret_full_sequence"], 0])]


@_rule("reverse_sequence")
def _reverse_sequence(call: Call) -> Iterator[Parallel]:
    (axis,) = call.axes("batch_axis")
    yield Parallel({0: axis, 1: 0}, [axis])
    yield from _all_but(call, [axis, *call.axes("seq_axis")])


@_rule("gather batched_gather embedding_lookup list_gather")
def _gather(call: Call) -> Iterator[Parallel]:
    axis, shared = call.axes()[0], call.node.attrs.get("batch_dims", 0) % (call.rank("indices") + 1)
    count = call.rank("indices") - shared
    for each in range(len(call.result)):
        if each < axis:
            yield Parallel({0: each, 1: each} if each < shared else {0: each}, [each])
        else:
            yield Parallel({1: each - axis + shared} if each < axis + count else {0: each - count + 1}, [each])


@_rule("gather_nd")
def _gather_nd(call: Call) -> Iterator[Parallel]:
    shared, count = call.node.attrs["batch_dims"], call.rank("indices") - 1
    for axis in range(len(call.result)):
        own = {0: axis - len(call.result) + call.rank()} if axis >= count else {1: axis}
        yield Parallel({0: axis, 1: axis} if axis < shared else own, [axis])


@_rule("gather_elements scatter_elements")
def _by_element(call: Call) -> Iterator[Parallel]:
    for axis in set(range(call.rank())) - set(call.axes()):
        if call.shape()[axis] == call.shape("indices")[axis]:
            yield Parallel(call.at(x=axis, indices=axis, updates=axis), [axis])


@_rule("scatter_update scatter_add")
def _scatter_rows(call: Call) -> Iterator[Parallel]:
    return (Parallel({0: axis} | call.aligned(axis, "updates"), [axis]) for axis in range(1, len(call.result)))


@_rule("list_unstack list_stack list_resize")
def _whole_list(call: Call) -> Iterable[Parallel]:
    """The axes of a list are those of its elements stacked."""
    if call.node.attrs.get("axis"):
        raise Unknown
    return _all_but(call, [0])


@_rule("list_write list_append")
def _list_write(call: Call) -> Iterator[Parallel]:
    leading = call.rank("indices") if call.node.op == "list_write" else int(call.node.attrs["stacked"])
    for axis in range(leading, call.rank("items")):
        yield Parallel(call.at(array=axis - leading + 1, items=axis), [axis - leading + 1])


@_rule("broadcast_to")
def _broadcast_to(call: Call) -> Iterator[Parallel]:
    missing = len(call.result) - len(call.entries("shape"))
    for axis in range(len(call.result) - call.rank(), len(call.result)):
        changes = {"shape": (axis - missing, SIZE)} if axis >= missing else {}
        yield Parallel(call.aligned(axis, "x"), [axis], changes, broadcasts=True)


@_rule("tile")
def _tile(call: Call) -> Iterator[Parallel]:
    return (Parallel({0: axis}, [axis], copies=Fraction(n)) for axis, n in enumerate(call.entries("repeat")) if n)


@_rule("pad mirror_pad pad_axes")
def _pad(call: Call) -> Iterable[Parallel]:
    if call.node.op == "pad_axes":
        axes, pads = call.axes("axes"), call.entries("pads")
        return _all_but(call, [axis for n, axis in enumerate(axes) if pads[n :: len(axes)] != (0, 0)])
    flat = [each for item in call.entries("padding") for each in (item if isinstance(item, tuple) else (item,))]
    if len(flat) != 2 * call.rank():
        raise Unknown
    return _all_but(call, [n // 2 for n, count in enumerate(flat) if count != 0])


@_rule("resample")
def _resample(call: Call) -> Iterator[Parallel]:
    axes, attrs, scales = call.axes("axes"), call.node.attrs, call.entries("scales")
    yield from _all_but(call, axes)
    for n, axis in enumerate(axes) if attrs["aspect"] == "stretch" and "crop" not in attrs["alignment"] else ():
        if scales[n] == 1 if scales else call.shape()[axis] == call.result[axis] is not None:
            yield Parallel({0: axis}, [axis], {} if scales else {"sizes": (n, SIZE)})


def _is_whole(size: int | None, start: int | None, stop: int | None, step: int | None = 1) -> bool:
    if size is None or start is None or stop is None or step is None:
        return False
    return step != 0 and range(size)[start:stop:step] == range(size)


@_rule("slice dynamic_slice")
def _slice(call: Call) -> Iterator[Parallel]:
    for axis, (size, start, count) in enumerate(zip(call.shape(), *map(call.entries, ("begin", "size")), strict=True)):
        if start == 0 and (count == -1 or count == size is not None):
            yield Parallel({0: axis}, [axis], {"size": (axis, -1 if call.node.op == "slice" else SIZE)})


@_rule("slice_axes")
def _slice_axes(call: Call) -> Iterator[Parallel]:
    starts, ends = call.entries("starts"), call.entries("ends")
    axes = list(range(len(starts))) if call.entries("axes") is None else call.axes("axes")
    yield from _all_but(call, axes)
    for n, (axis, step) in enumerate(zip(axes, call.entries("steps") or [1] * len(axes), strict=True)):
        if _is_whole(call.shape()[axis], starts[n], ends[n], step):
            yield Parallel({0: axis}, [axis], {"starts": (n, 0), "ends": (n, 2**31 - 1)} | _unit(step, "steps", n))


def _unit(step: int, param: str, position: int) -> dict[str, tuple[int, Any]]:
    """Any step takes the whole of an axis of size 1."""
    return {} if step == 1 else {param: (position, 1)}


@_rule("strided_slice")
def _strided_slice(call: Call) -> Iterator[Parallel]:
    starts, ends, shape = call.entries("begin"), call.entries("end"), call.shape()
    steps, attrs = call.entries("strides") or [1] * len(starts), call.node.attrs
    kinds = ("ellipsis", "new_axis", "shrink_axis")
    items = [next((kind for kind in kinds if attrs[f"{kind}_mask"] >> n & 1), "slice") for n in range(len(starts))]
    skipped = len(shape) - items.count("slice") - items.count("shrink_axis")
    axis = result = 0
    for n, item in enumerate(items if "ellipsis" in items else [*items, "ellipsis"]):
        if item == "ellipsis":
            yield from (Parallel({0: axis + each}, [result + each]) for each in range(skipped))
        elif item == "slice":
            first, last = (attrs[f"{side}_mask"] >> n & 1 for side in ("begin", "end"))
            start, stop = 0 if first else starts[n], shape[axis] if last else ends[n]
            if steps[n] == 1 and ((first and last) or _is_whole(shape[axis], start, stop)):
                yield Parallel({0: axis}, [result], {} if first and last else {"begin": (n, 0), "end": (n, 2**31 - 1)})
        axis += skipped if item == "ellipsis" else item != "new_axis"
        result += skipped if item == "ellipsis" else item != "shrink_axis"


@_rule("getitem")
def _getitem(call: Call) -> Iterator[Parallel]:
    key = call.node.attrs["key"]
    if len(call.node.inputs) > 1:
        raise Unknown
    skipped, axis, result = call.rank() - sum(item not in (None, "...") for item in key), 0, 0
    for item in key if "..." in key else (*key, "..."):
        count = skipped if item == "..." else int(item in ((None, None, None), (0, None, None)))
        yield from (Parallel({0: axis + each}, [result + each]) for each in range(count))
        axis += skipped if item == "..." else item is not None
        result += skipped if item == "..." else not isinstance(item, int)
