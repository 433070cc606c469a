"""Sliding-window geometry, shared by convolutions, pools and patches."""

from collections.abc import Sequence
from enum import auto
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np
from jax.core import max_dim

from sdjax.ir.enums import Choice
from sdjax.ir.errors import ArgumentError
from sdjax.ops.geometry import need_rank, need_split
from sdjax.ops.problems import Problem, shape_problem
from sdjax.ops.signature import Array, Ints

_T = TypeVar("_T")


class DataFormat(Choice):
    """The order of the batch (N), channel (C) and spatial (D, H, W) axes."""

    NCW = auto()
    NWC = auto()
    NCHW = auto()
    NHWC = auto()
    NCDHW = auto()
    NDHWC = auto()


class WeightsFormat(Choice):
    """The order of axes in a convolution's weights: input (I) and output (O) channels, and all the kernel's (YX)."""

    YXIO = auto()
    OIYX = auto()
    OYXI = auto()


class PaddingMode(Choice):
    """Padding that is derived from the window."""

    VALID = auto()  # none
    SAME = auto()  # enough for ceil(size / stride) windows, with the odd cell at the end
    CAUSAL = auto()  # all before the start, so that no window sees a later step; in 1-D only


Margins: TypeAlias = tuple[int | Ints, ...]  # one number or (before, after) pair for all axes, or one for each
Padding: TypeAlias = Margins | PaddingMode
Pairs: TypeAlias = tuple[tuple[int, int], ...]


# The "same" modes pad for ceil(size / stride) windows, with the odd cell at the end (upper) or the start (lower).
SidedPadding: TypeAlias = Margins | Literal["same_upper", "same_lower"]


class Layout(NamedTuple):
    """Which axes of a batch of images are which. The batch is axis 0."""

    format: DataFormat
    channel: int
    spatial: Ints

    def sizes(self, shape: Ints) -> Ints:
        return tuple(shape[axis] for axis in self.spatial)

    def spread(self, values: tuple[_T, ...], other: _T) -> tuple[_T, ...]:
        """One entry for each axis: `values` on the spatial ones, and `other` on the batch and the channels."""
        return (other, other, *values) if self.channel == 1 else (other, *values, other)


def layout_of(x: Array, data_format: DataFormat, dimensions: int) -> Layout:
    """The layout of `x`, which must have that many spatial axes."""
    rank = dimensions + 2
    if len(data_format) != rank:
        choices = " or ".join(repr(each.name) for each in DataFormat if len(each) == rank)
        raise Problem(ArgumentError, f"needs {choices} as its data_format, not {data_format.name!r}")
    need_rank(x, rank, rank)
    channel = data_format.name.index("C")
    return Layout(data_format, channel, tuple(axis for axis in range(1, rank) if axis != channel))


def per_axis(values: Ints, dimensions: int, name: str, least: int = 1) -> Ints:
    """The attribute `name`, which has one number for all spatial axes or one for each."""
    if len(values) not in (1, dimensions) or min(values, default=least) < least:
        wanted = "one number" if dimensions == 1 else f"1 or {dimensions} numbers"
        raise Problem(ArgumentError, f"needs as its {name} {wanted} of {least} or more, not {values}")
    return values * (dimensions // len(values))


def margin_pairs(margins: Margins, dimensions: int, name: str) -> Pairs:
    """A (before, after) pair for each spatial axis."""
    pairs = [(each, each) if isinstance(each, int) else each for each in margins]
    if dimensions == 1 and len(margins) == 2 and all(isinstance(each, int) for each in margins):
        pairs = [(pairs[0][0], pairs[1][0])]
    if len(pairs) not in (1, dimensions) or any(len(pair) != 2 or min(pair) < 0 for pair in pairs):
        raise Problem(
            ArgumentError,
            f"needs as its {name} a number of 0 or more, or a (before, after) pair of them, "
            f"once or for each of its {dimensions} spatial axes, not {margins}",
        )
    return tuple((before, after) for before, after in pairs) * (dimensions // len(pairs))


class Window(NamedTuple):
    """A window, with one entry for each spatial axis in `kernel`, `stride` and `dilation`."""

    kernel: Ints
    stride: Ints
    dilation: Ints
    padding: Pairs | PaddingMode  # never VALID

    @property
    def reach(self) -> Ints:
        """The effective kernel size, including dilation."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def pads(self, sizes: Ints) -> Pairs:
        """The padding around an image of these sizes."""
        if not isinstance(self.padding, PaddingMode):
            return self.padding
        if self.padding is PaddingMode.CAUSAL:
            return tuple((reach - 1, 0) for reach in self.reach)
        axes = zip(sizes, self.reach, self.stride, strict=True)
        totals = [max_dim(r - 1 - (n - 1) % s, 0) for n, r, s in axes]  # a size may be a symbol
        return tuple((total // 2, total - total // 2) for total in totals)

    def counts(self, sizes: Ints) -> Ints:
        """How many windows fit along each axis of an image of these sizes."""
        axes = zip(sizes, self.pads(sizes), self.reach, self.stride, strict=True)
        return tuple(max_dim((n + sum(pad) - reach) // s + 1, 0) for n, pad, reach, s in axes)

    def fitted(self, x: Array, layout: Layout) -> Pairs:
        """The padding around `x`. Raises unless a window fits."""
        sizes = layout.sizes(x.shape)
        if 0 in self.counts(sizes):
            raise shape_problem(
                f"cannot fit a window that spans {self.reach} on {{}}, whose spatial sizes as {layout.format.name} "
                f"are {sizes}, with the padding {self.pads(sizes)}",
                x,
            )
        return self.pads(sizes)

    def source_sizes(self, counts: Ints) -> Ints:
        """The default input sizes that give this many windows."""
        if isinstance(self.padding, PaddingMode):
            return tuple(count * s for count, s in zip(counts, self.stride, strict=True))
        axes = zip(counts, self.padding, self.reach, self.stride, strict=True)
        return tuple(s * (count - 1) + reach - sum(pad) for count, pad, reach, s in axes)

    def need_source(self, x: Array, counts: Ints, sizes: Ints) -> None:
        """Check that an image of `sizes` has `counts` windows, for each of which `x` has an entry."""
        if min(*sizes, *counts) < 1:
            raise shape_problem(f"cannot make the spatial sizes {sizes} from the {counts} of {{}}: one is below 1", x)
        if (held := self.counts(sizes)) != counts:
            raise shape_problem(f"cannot make the spatial sizes {sizes} from {{}}: {held} windows != {counts}", x)

    def cells(self, sizes: Ints) -> list[Array]:
        """For each axis, the positions [kernel, windows] of the cells in the padded image."""
        axes = zip(self.kernel, self.dilation, self.counts(sizes), self.stride, strict=True)
        return [d * jnp.arange(k, dtype=np.int32)[:, None] + s * jnp.arange(n, dtype=np.int32) for k, d, n, s in axes]

    def cell_grids(self, sizes: Ints) -> list[Array]:
        """For each axis, the positions of the cells in the unpadded image. They broadcast to [*kernel, *windows]."""
        rank, axes = len(sizes), enumerate(zip(self.cells(sizes), self.pads(sizes), strict=True))
        return [
            jnp.expand_dims(cells - np.int32(before), [each for each in range(2 * rank) if each % rank != axis])
            for axis, (cells, (before, _)) in axes
        ]

    def transposed_pads(self, counts: Ints, sizes: Ints, starts: Sequence[int]) -> list[tuple[int, int]]:
        """The padding around `counts` windows, dilated by the stride, that gives `sizes` cells from `starts` on."""
        axes = zip(sizes, counts, starts, self.reach, self.stride, strict=True)
        return [(reach - 1 - start, size + start - (n - 1) * s - 1) for size, n, start, reach, s in axes]


def window_of(dimensions: int, kernel: Ints, stride: Ints, dilation: Ints, padding: Padding) -> Window:
    """The window that an op's attributes describe."""
    if padding is PaddingMode.CAUSAL and dimensions != 1:
        raise Problem(ArgumentError, "has causal padding only in 1-D; give (before, after) pairs")
    padding = (0,) if padding is PaddingMode.VALID else padding
    return Window(
        per_axis(kernel, dimensions, "kernel"),
        per_axis(stride, dimensions, "stride"),
        per_axis(dilation, dimensions, "dilation"),
        padding if isinstance(padding, PaddingMode) else margin_pairs(padding, dimensions, "padding"),
    )


def window_on(sizes: Ints, kernel: Ints, stride: Ints, dilation: Ints, padding: SidedPadding) -> Window:
    """The window that these attributes describe, with the padding that it has on an image of these sizes."""
    window = window_of(len(sizes), kernel, stride, dilation, PaddingMode.SAME if isinstance(padding, str) else padding)
    pads = window.pads(sizes)
    return window._replace(padding=tuple((b, a) for a, b in pads) if padding == "same_lower" else pads)


def need_channels(
    x: Array, weights: Array, groups: int, filters: int, wanted: int, layout: Layout | None = None
) -> None:
    """Check that a convolution's `filters` split into the groups and that `x` has `wanted` channels.

    With no `layout`, x is [batch, channels, ...].
    """
    if groups < 1:
        raise Problem(ArgumentError, f"needs 1 or more groups, not {groups}")
    need_split(weights, filters, groups)
    axis, read = (1, "") if layout is None else (layout.channel, f", read as {layout.format.name},")
    if x.shape[axis] != wanted:
        raise shape_problem(f"cannot convolve {{}}{read} with {{}}: {x.shape[axis]} channels != {wanted}", x, weights)


def need_fit(x: Array, window: Window) -> Ints:
    """How many windows fit along each spatial axis of `x`. Raises if none does."""
    sizes = x.shape[2:]
    if 0 in (counts := window.counts(sizes)):
        raise shape_problem(
            f"cannot fit a window that spans {window.reach} on {{}}, whose spatial sizes are {sizes}, "
            f"with the padding {window.pads(sizes)}",
            x,
        )
    return counts
