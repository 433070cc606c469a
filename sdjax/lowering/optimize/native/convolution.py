"""Channels-last convolutions in one and two dimensions, as native kernels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from sdjax.kernels.native import calls, library, packing
from sdjax.kernels.native.calls import Axis, Windows
from sdjax.lowering.optimize.editor import Editor
from sdjax.lowering.optimize.native.epilogues import Tail, find_prologue, find_tail
from sdjax.lowering.optimize.native.matching import PREFIX, Dataflow, Fusion, call, renamed
from sdjax.lowering.optimize.native.matmul import MIN_WORK
from sdjax.lowering.optimize.native.views import View, has_contiguous_axis, view_of
from sdjax.lowering.optimize.primitives import Convolution
from sdjax.lowering.optimize.target import note
from sdjax.lowering.optimize.trace import Atom, Equation, node_of

_FEW_CHANNELS = 8  # with fewer, vectors of channels are mostly empty
# With fewer channels Winograd's transforms cost more than they save, and with fewer tiles so do its larger weights.
_WINOGRAD_CHANNELS, _WINOGRAD_TILES = range(32, 1025), 24
_SIGNAL_CHANNELS, _MOST_REACH = 16, 256  # each block of a signal activates all that its windows read
MIN_BANDED_SIZE, _MIN_WINDOWS_DOWN = 1 << 18, 8


class Reader(NamedTuple):
    """A depthwise convolution or a pool, which the convolution before it may take into its own kernel."""

    windows: Windows
    weights: Atom | None
    tail: Tail
    divisor: float | None = None


def find_convolution(flow: Dataflow, equation: Equation) -> Fusion | None:
    conv, (x, w), (y,) = Convolution.of(equation), equation.invars, equation.outvars
    if conv is None or len(conv.kernel) > 2 or y.aval.size * math.prod(w.aval.shape[:-1]) < MIN_WORK:
        return None
    x, starts = unpadded(flow, x, 0, [before for before, _ in conv.padding], conv.spacing)
    (batch, *sizes, channels), out_channels = x.aval.shape, y.aval.shape[-1]
    axes = window_axes(sizes, conv.sizes, conv.kernel, conv.strides, conv.dilation, starts, conv.spacing)
    windows = Windows(batch, channels, out_channels, conv.groups, *axes)
    is_depthwise = _keeps_groups_in_a_vector(windows)
    if not is_depthwise and _is_narrow(windows):
        return None
    tail = find_tail(flow, y, out_channels, whole=True)
    packs = flow.is_weight_only(w) and not flow.is_weight_only(x)
    if packs and len(conv.kernel) == 1 and (fusion := _of_signals(flow, x, w, windows, tail)):
        return fusion

    def emit(edit: Editor) -> Atom:
        images, weights = edit.read([x, w])
        added = tail.read(edit)
        options: dict[str, Any] = {"shape": tail.result.aval.shape, "epilogue": tail.epilogue}
        if is_depthwise:
            return call(edit, calls.depthwise, images, weights, *added, windows=windows, **options)
        transformed = None
        if packs and edit.job.target.rounding and _suits_winograd(windows):
            note(f"{PREFIX}Winograd", node_of(equation))
            transformed = call(edit, packing.pack, weights, winograd=True)
        if packs:
            weights = call(edit, packing.pack, weights, groups=conv.groups)
            if (view := _as_matrix(edit, images, windows)) is not None:
                options |= {"sizes": (*view.shape, out_channels), "layouts": (view.layout, None)}
                return call(edit, calls.matmul, view.source, weights, *added, **options)
        images, padded = _with_contiguous_rows(edit, images, windows)
        return call(
            edit, calls.convolution, images, weights, transformed, *added, windows=padded, packed=packs, **options
        )

    name = tail.describe("depthwise convolution" if is_depthwise and conv.groups == channels else "convolution")
    if is_depthwise and conv.groups == channels:
        flow.shared[Reader, x] = Reader(windows, w, tail)
    elif packs and (reader := flow.shared.get((Reader, tail.result))) and _suits_bands(flow, windows, tail, reader):
        return _banded(f"{name}, in bands", x, w, windows, tail, reader)
    return Fusion(name, (x, w, *tail.operands), tail.result, emit)


def _of_signals(flow: Dataflow, masked: Atom, w: Atom, windows: Windows, tail: Tail) -> Fusion | None:
    """A 1-D convolution that takes in the mask of a padded signal, or the activation that starts a residual block."""
    if windows.groups > 1 or windows.x.input_dilation > 1 or windows.channels < _SIGNAL_CHANNELS:
        return None
    x, length = _before_mask(flow, masked)
    is_local = (windows.x.kernel - 1) * windows.x.dilation <= _MOST_REACH
    x, prologue = find_prologue(flow, x) if is_local else (x, calls.Epilogue())
    if x is masked:
        return None

    def emit(edit: Editor) -> Atom:
        operands = renamed(edit, x), call(edit, packing.pack, renamed(edit, w)), renamed(edit, length)
        options = {"shape": tail.result.aval.shape, "windows": windows, "epilogues": (prologue, tail.epilogue)}
        return call(edit, calls.signals, *operands, *tail.read(edit), **options)

    first = ["mask"] * (length is not None) + [prologue.activation.name.lower()] * bool(prologue.activation)
    name = tail.describe(" + ".join([*first, "convolution"]))
    return Fusion(name, (x, w, length, *tail.operands), tail.result, emit)


def _before_mask(flow: Dataflow, masked: Atom) -> tuple[Atom, Atom | None]:
    """(x, length) if signals of [batch, positions, channels] are `where(position < length, x, 0)`."""
    choice = flow.producer(masked, "select_n")
    if choice is None or len(choice.invars) != 3 or flow.scalar(choice.invars[1]) != 0:
        return masked, None
    keep = view_of(flow, choice.invars[0])
    test, size = flow.producer(keep.source, "lt"), masked.aval.shape[1]
    if test is None or keep.shape != masked.aval.shape or keep.source.aval.size != size or keep.strides[1] != 1:
        return masked, None
    positions, length = test.invars
    iota = flow.producer(positions, "iota")
    counts = iota and iota.params["shape"][iota.params["dimension"]] == size and positions.aval.dtype == np.int32
    is_shared = all(keep.shape[axis] == 1 or not keep.strides[axis] for axis in (0, 2))
    return (choice.invars[2], length) if counts and is_shared and length.aval.size == 1 else (masked, None)


def _suits_bands(flow: Dataflow, windows: Windows, tail: Tail, reader: Reader) -> bool:
    """Whether a result is too large for the cache, and its only reader needs few of its lines at a time."""
    y, users = reader.windows.y, flow.users(tail.result)
    return (
        tail.result.aval.size >= MIN_BANDED_SIZE
        and tail.result.aval.shape == (windows.batch, windows.y.out_size, windows.x.out_size, windows.out_channels)
        and len(users) == 1
        and flow.is_read_within(tail.result, set(users[0].outvars))
        and (tail.residual, windows.groups, windows.y.input_dilation, y.input_dilation) == (None, 1, 1, 1)
        and y.size >= _MIN_WINDOWS_DOWN * ((y.kernel - 1) * y.dilation + 1)
        and not _suits_winograd(windows)
    )


def _banded(name: str, x: Atom, w: Atom, windows: Windows, tail: Tail, reader: Reader) -> Fusion:
    """It takes the place of the reader's own fusion, which has the same result."""

    def emit(edit: Editor) -> Atom:
        images, padded = _with_contiguous_rows(edit, renamed(edit, x), windows)
        first = images, call(edit, packing.pack, renamed(edit, w)), *tail.read(edit)
        options = {"windows": (padded, reader.windows), "epilogues": (tail.epilogue, reader.tail.epilogue)}
        second = renamed(edit, reader.weights), *reader.tail.read(edit)
        return call(
            edit, calls.banded, *first, *second, shape=reader.tail.result.aval.shape, divisor=reader.divisor, **options
        )

    return Fusion(name, (x, w, reader.weights, *tail.operands, *reader.tail.operands), reader.tail.result, emit)


def unpadded(
    flow: Dataflow, x: Atom, fill: float, starts: Sequence[int], spacing: Sequence[int]
) -> tuple[Atom, Sequence[int]]:
    """Images before they were padded with what a window's own padding holds, and the padding at their starts then."""
    pad = flow.producer(x, "pad")
    if pad is None or flow.scalar(pad.invars[1]) != fill or max(spacing) > 1 or not pad.invars[0].aval.size:
        return x, starts
    first, *spatial, last = config = np.array(pad.params["padding_config"])
    if first.any() or last.any() or config[:, 2].any() or config.min() < 0:
        return x, starts
    return pad.invars[0], [start + int(before) for start, (before, _, _) in zip(starts, spatial, strict=True)]


def _keeps_groups_in_a_vector(windows: Windows) -> bool:
    """Whether the depthwise kernel suits it: each vector holds several whole groups."""
    depth, lanes = windows.channels // windows.groups, library.load(library.status().instruction_set).vector_size
    keeps = windows.groups > 1 and windows.channels == windows.out_channels >= _FEW_CHANNELS
    return keeps and depth < lanes and lanes % depth == 0


def _as_matrix(edit: Editor, images: Atom, windows: Windows) -> View | None:
    """For a 1x1 convolution of a slice or a transpose, a view that a matmul can read in place."""
    view = view_of(edit, images)
    if windows.groups > 1 or view.source is images or any(axis != Axis(axis.size, axis.size) for axis in windows[4:]):
        return None
    matrix = view.reshaped((1, 1, images.aval.size // windows.channels, windows.channels))
    return matrix if matrix and has_contiguous_axis(matrix) else None


def _is_narrow(windows: Windows) -> bool:
    """Whether it would fill so little of each vector that XLA, after the other rewrites, is faster."""
    depth, width = windows.channels // windows.groups, windows.out_channels // windows.groups
    if windows.groups > 1 and depth == 1:
        return width < _FEW_CHANNELS
    return width < _FEW_CHANNELS // 2 and depth >= _FEW_CHANNELS


def window_axes(*fields: Sequence[int]) -> tuple[Axis, Axis]:
    """From each field of `Axis` for one or two spatial axes. A single one is the width."""
    axes = [Axis(), *(Axis(*map(int, values)) for values in zip(*fields, strict=True))]
    return axes[-2], axes[-1]


def _suits_winograd(windows: Windows) -> bool:
    axes = windows.y, windows.x
    return (
        all((axis.kernel, axis.stride, axis.dilation, axis.input_dilation) == (3, 1, 1, 1) for axis in axes)
        and windows.groups == 1
        and windows.channels in _WINOGRAD_CHANNELS
        and windows.out_channels in _WINOGRAD_CHANNELS
        and windows.batch * math.prod(axis.out_size // 2 for axis in axes) >= _WINOGRAD_TILES
    )


def _with_contiguous_rows(edit: Editor, images: Atom, windows: Windows) -> tuple[Atom, Windows]:
    """Pads the width of an image with few channels. The kernel then reads each row of a window as one run."""
    x = windows.x
    after = (x.out_size - 1) * x.stride + x.kernel - x.padding - x.size
    if windows.channels >= _FEW_CHANNELS or (windows.groups, x.dilation, x.input_dilation) != (1, 1, 1):
        return images, windows
    if x.padding < 0 or max(x.padding, after) <= 0:
        return images, windows
    padded = edit.emit(_padded, images, before=x.padding, after=max(after, 0))
    return padded, windows._replace(x=x._replace(size=padded.aval.shape[-2], padding=0))


def _padded(images: Any, before: int, after: int) -> Any:
    return lax.pad(images, np.float32(0), [*[(0, 0, 0)] * (images.ndim - 2), (before, after, 0), (0, 0, 0)])
