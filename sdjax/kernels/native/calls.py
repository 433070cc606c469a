"""The native kernels as JAX functions, whose floats are float32. They have no gradients, and run only on a CPU.

Each takes the name of an instruction set as `isa`, and gives a result of any `shape` with the right number of elements.
"""

import enum
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from sdjax.kernels.native.library import load

Shape = tuple[int, ...]


class Activation(enum.IntEnum):
    NONE = 0
    CLIP = 1  # clip(x, alpha, beta)
    LEAKY_RELU = 2  # where(x < 0, alpha * x, x)
    SIGMOID = 3
    TANH = 4
    SILU = 5  # x * sigmoid(alpha * x)
    HARD_SIGMOID = 6  # clip(alpha * x + beta, 0, 1)
    HARD_SWISH = 7  # x * clip(alpha * x + beta, 0, 1)
    GELU = 8
    GELU_TANH = 9


class Epilogue(NamedTuple):
    """What is applied to a product, after its bias and its residual are added.

    Where a kernel takes `*tail`, that is a bias, a residual, a center, a scale and a shift, of which any may be None.
    The result is activation((product + bias - center) * scale + shift + residual).
    """

    activation: Activation = Activation.NONE
    alpha: float = 0.0
    beta: float = 0.0
    residual_last: bool = False  # a tail's residual is added after the activation instead


class Layout(NamedTuple):
    """Where the elements of [outer, inner, rows, columns] lie in an array's flat data."""

    offset: int
    outer: int
    inner: int
    row: int
    column: int


class Axis(NamedTuple):
    """One spatial axis of a convolution. The padding at its end follows from the sizes."""

    size: int = 1
    out_size: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    input_dilation: int = 1


class Windows(NamedTuple):
    """A convolution over [batch, height, width, channels]."""

    batch: int
    channels: int
    out_channels: int
    groups: int
    y: Axis
    x: Axis


class Piece(NamedTuple):
    """Where six axes lie in an array's flat data, and in a result's. There, the last is a run within one row."""

    offset: int
    out_offset: int
    sizes: Shape
    strides: Shape
    out_strides: Shape


_UNUSED = Layout(0, 0, 0, 0, 0)


class Shortcut(NamedTuple):
    """Floats are quantised by `divisor` and `zero`, dequantised by `step`, and gain (codes - codes_zero) * scale."""

    codes: Any = None
    codes_zero: Any = None
    scale: Any = None
    step: Any = None
    divisor: Any = None
    zero: Any = None


def call(
    isa: str, kernel: str, shape: Shape | list[Shape], *operands: Any, dtype: Any = np.float32, **attributes: Any
) -> Any:
    """Calls a kernel of src/handlers. An operand of None is left out. A list of shapes gives a list of results."""
    if isinstance(shape, list):
        types: Any = list(map(jax.ShapeDtypeStruct, shape, dtype if isinstance(dtype, list) else [dtype] * len(shape)))
    else:
        types = jax.ShapeDtypeStruct(shape, dtype)
    function = jax.ffi.ffi_call(load(isa).target, types)
    attributes["given"] = sum(1 << index for index, x in enumerate(operands[:32]) if x is not None)
    arrays = [x for x in operands if x is not None]
    return function(*arrays, kernel=kernel, **{name: _encoded(value) for name, value in attributes.items()})


def _encoded(value: Any) -> Any:
    if isinstance(value, tuple):
        return np.array(value, np.int64)
    if isinstance(value, bool):
        return value
    return np.float32(value) if isinstance(value, float) else np.int64(value)


def matmul(
    a: Any,
    b: Any,
    *tail: Any,
    isa: str,
    shape: Shape,
    sizes: tuple[int, int, int, int, int],
    layouts: tuple[Layout, Layout | None],
    epilogue: Epilogue,
) -> jax.Array:
    """A batch of products, with `sizes` of (outer, inner, rows, depth, columns). With no layout, b is from `pack`."""
    attributes = {"a": layouts[0], "b": layouts[1] or _UNUSED, "packed": layouts[1] is None, **epilogue._asdict()}
    return call(isa, "matmul", shape, a, b, *tail, sizes=sizes, **attributes)


def quantized_matmul(
    a: Any,
    codes: Any,
    scales: Any,
    zero_points: Any = None,
    bias: Any = None,
    residual: Any = None,
    *,
    isa: str,
    shape: Shape,
    sizes: Shape,
    layout: Layout,
    epilogue: Epilogue,
    by_rows: bool = False,
    rounds: bool = False,
) -> jax.Array:
    """a @ dequantize_blocks(...).T, with `sizes` of (rows, depth, columns, bits, block size).

    With `by_rows`, the weights are not transposed. With `rounds`, each block of a is first rounded to int8.
    """
    operands, options = (a, codes, scales, zero_points, bias, residual), {"by_rows": by_rows, "rounds": rounds}
    return call(isa, "quantized_matmul", shape, *operands, sizes=sizes, a=layout, **options, **epilogue._asdict())


def convolution(
    x: Any,
    weights: Any,
    transformed: Any = None,
    *tail: Any,
    isa: str,
    shape: Shape,
    windows: Windows,
    packed: bool,
    epilogue: Epilogue,
) -> jax.Array:
    """Weights are [height, width, in, out], or from `pack`. `transformed` are the same, packed for Winograd."""
    attributes = {"packed": packed, **_geometry(windows), **epilogue._asdict()}
    return call(isa, "convolution", shape, x, weights, transformed, *tail, **attributes)


def signals(
    x: Any,
    weights: Any,
    length: Any = None,
    *tail: Any,
    isa: str,
    shape: Shape,
    windows: Windows,
    epilogues: tuple[Epilogue, Epilogue],
) -> jax.Array:
    """A packed 1-D convolution of x's first activation, which counts as zero from the int32 `length` on."""
    return call(isa, "signals", shape, x, weights, length, *tail, **_geometry(windows), **_both(*epilogues))


def depthwise(
    x: Any, weights: Any, *tail: Any, isa: str, shape: Shape, windows: Windows, epilogue: Epilogue
) -> jax.Array:
    """Weights are [height, width, in, out]. Each group keeps its number of channels, which divides the vector size."""
    return call(isa, "depthwise", shape, x, weights, *tail, **_geometry(windows), **epilogue._asdict())


def pool(
    x: Any, *tail: Any, isa: str, shape: Shape, windows: Windows, epilogue: Epilogue, divisor: float | None
) -> jax.Array:
    """Each window's sum over the divisor, or with none its maximum."""
    options = {"maximum": divisor is None, "divisor": 1.0 if divisor is None else divisor}
    return call(isa, "pool", shape, x, *tail, **options, **_geometry(windows), **epilogue._asdict())


def banded(
    *operands: Any,
    isa: str,
    shape: Shape,
    windows: tuple[Windows, Windows],
    epilogues: tuple[Epilogue, Epilogue],
    divisor: float | None,
) -> jax.Array:
    """A packed convolution and then `depthwise` or `pool`, a few lines at a time, so that they stay in the cache.

    The operands are the images, the weights, a tail with no residual, the second weights or None, and the second tail.
    """
    (first, second), options = windows, {"maximum": divisor is None, "divisor": 1.0 if divisor is None else divisor}
    options |= _both(*epilogues)
    return call(isa, "banded", shape, *operands, second_y=second.y, second_x=second.x, **_geometry(first), **options)


def column_means(x: Any, *, isa: str, shape: Shape, sizes: Shape, divisor: float) -> jax.Array:
    """The sums over the rows of `sizes`, which are (batch, rows, columns), over the divisor."""
    return call(isa, "column_means", shape, x, sizes=sizes, divisor=divisor)


def blend(x: Any, places: Any, weights: Any, *, isa: str, axis: int) -> jax.Array:
    """Weighted sums of x's slices along an axis, by tables of [taps, new size]. A place outside x adds nothing."""
    (taps, size), before, after = places.shape, x.shape[:axis], x.shape[axis + 1 :]
    sizes = math.prod(before), x.shape[axis], size, math.prod(after), taps
    return call(isa, "blend", (*before, size, *after), x, places, weights, sizes=sizes)


def assemble(
    *operands: Any, isa: str, shape: Shape, columns: int, pieces: tuple[Piece, ...], epilogue: Epilogue
) -> jax.Array:
    """The operands are a whole tail, for rows of `columns`, and an array for each piece. The pieces fill the result."""
    fields = tuple(n for piece in pieces for n in (*piece[:2], *piece.sizes, *piece.strides, *piece.out_strides))
    sizes = math.prod(shape) // columns, columns
    return call(isa, "assemble", shape, *operands, sizes=sizes, pieces=fields, **epilogue._asdict())


def _both(first: Epilogue, second: Epilogue) -> dict[str, Any]:
    return {f"first_{name}": value for name, value in first._asdict().items()} | second._asdict()


def _geometry(windows: Windows) -> dict[str, Any]:
    return {"sizes": windows[:4], "y": windows.y, "x": windows.x}


def integer_product(
    *operands: Any,
    isa: str,
    shape: Shape,
    dtype: Any,
    windows: Windows,
    matrices: int,
    signed: bool,
    epilogue: Epilogue,
) -> jax.Array:
    """A convolution of bytes less their zero points. `dtype` asks for the int32 sums, the floats or the codes:

        sums = convolution(x - x_zero, weights - weights_zero) + offsets
        floats = epilogue(sums * (scales * scale / scale_divisor) + bias + residual)
        codes = clip(rint(floats / divisor) + zero)

    The operands are x, weights, x_zero, weights_zero, offsets, scales, scale, scale_divisor, bias, residual, divisor
    and zero. All but two may be None. The weights, `signed` or not, are [matrices, height, width, in, out], or come
    from `pack_codes`. Six more operands give a residual connection between codes, in the order of `Shortcut`.
    """
    options = {"matrices": matrices, "signed": signed, **_geometry(windows), **epilogue._asdict()}
    return call(isa, "integer_product", shape, *operands, dtype=dtype, **options)


def quantize_dynamically(x: Any, *, isa: str) -> list[jax.Array]:
    """As the op of this name."""
    return list(call(isa, "quantize_dynamically", [x.shape, (), ()], x, dtype=[np.uint8, np.float32, np.uint8]))


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    keep: Any = None,
    length: Any = None,
    *,
    isa: str,
    shape: Shape,
    sizes: Shape,
    layouts: tuple[Layout | None, ...],
    scale: float,
    fill: float,
    guarded: bool,
    zeroes_nan: bool = False,
) -> jax.Array:
    """softmax(where(keep, scale * q @ k.T + mask, fill)) @ v.

    `sizes` are (batch, heads, key heads, queries, keys, depth, value depth). `layouts` are those of the five operands
    and of the result. The rows of q, of the masks and of the result must be contiguous. A query whose scores are all
    minus infinity gives zeros if it is `guarded`, and otherwise NaN. With `zeroes_nan`, weights that are NaN count as
    zero. Only the first `length` keys are read, which is an int32.
    """
    views = {name: x or _UNUSED for name, x in zip(("q", "k", "v", "mask", "keep", "out"), layouts, strict=True)}
    options = {"sizes": sizes, "scale": scale, "fill": fill, "guarded": guarded, "zeroes_nan": zeroes_nan}
    return call(isa, "attention", shape, q, k, v, mask, keep, length, **options, **views)


def softmax(x: Any, *, isa: str, axes: int = 1) -> jax.Array:
    """Over the last `axes` axes."""
    return call(isa, "softmax", x.shape, x, sizes=_as_matrix(x.shape, axes))


def log_softmax(x: Any, *, isa: str) -> jax.Array:
    return call(isa, "log_softmax", x.shape, x, sizes=_as_matrix(x.shape, 1))


def normalize(
    x: Any, gain: Any = None, bias: Any = None, *, isa: str, epsilon: float, centered: bool, axes: int = 1
) -> jax.Array:
    """Layer norm over the last `axes` axes, or RMS norm if it is not `centered`."""
    sizes = _as_matrix(x.shape, axes)
    return call(isa, "normalize", x.shape, x, gain, bias, sizes=sizes, epsilon=epsilon, centered=centered)


def group_norm(
    x: Any, gain: Any, bias: Any, *tail: Any, isa: str, shape: Shape, epsilon: float, epilogue: Epilogue
) -> jax.Array:
    """For [batch, ..., channels]. The gain and the bias have an entry for each group."""
    sizes = len(x), math.prod(x.shape[1:-1]), x.shape[-1], gain.size
    return call(isa, "group_norm", shape, x, gain, bias, *tail, sizes=sizes, epsilon=epsilon, **epilogue._asdict())


def gate(
    a: Any, b: Any, *, isa: str, shape: Shape, layouts: tuple[Layout, Layout], activations: tuple[Epilogue, Epilogue]
) -> jax.Array:
    """The product of two matrices with contiguous rows, element by element, each after its activation."""
    return call(isa, "gate", shape, a, b, sizes=_as_matrix(shape, 1), a=layouts[0], b=layouts[1], **_both(*activations))


def look_up(table: Any, places: Any, *, isa: str, fill: float) -> jax.Array:
    """The rows of a matrix at int32 places. A place outside it gives `fill`."""
    shape, sizes = (*places.shape, table.shape[1]), (*table.shape, places.size)
    return call(isa, "look_up", shape, table, places, sizes=sizes, fill=fill)


def top_k(x: Any, *, isa: str, k: int) -> list[jax.Array]:
    """As `lax.top_k`."""
    shapes = [(*x.shape[:-1], k)] * 2
    return list(call(isa, "top_k", shapes, x, dtype=[np.float32, np.int32], sizes=(*_as_matrix(x.shape, 1), k)))


def l1_norm(x: Any, *, isa: str) -> jax.Array:
    return call(isa, "l1_norm", (), x, sizes=(x.size,))


def _as_matrix(shape: Shape, axes: int) -> Shape:
    return math.prod(shape[:-axes]), math.prod(shape[-axes:])


def tree_leaves(x: Any, thresholds: Any, nodes: Any, roots: Any, *, isa: str) -> jax.Array:
    """As the op of this name."""
    sizes = *x.shape, len(roots), len(nodes)
    return call(isa, "tree_leaves", (len(roots), len(x)), x, thresholds, nodes, roots, dtype=np.int32, sizes=sizes)


def sum_leaves(leaves: Any, scores: Any, *, isa: str) -> jax.Array:
    """As the op `combine_leaves`."""
    trees, rows = leaves.shape
    return call(isa, "sum_leaves", (rows, scores.shape[1]), leaves, scores, sizes=(rows, trees, *scores.shape))


def roi_align(
    x: Any, boxes: Any, owners: Any, *, bins: Shape, scale: float, samples: int, aligned: bool, isa: str
) -> jax.Array:
    """As the op of this name, with means."""
    sizes, shape = (*x.shape, len(boxes), *bins, samples), (len(boxes), x.shape[1], *bins)
    return call(isa, "roi_align", shape, x, boxes, owners, sizes=sizes, scale=float(scale), aligned=aligned)
