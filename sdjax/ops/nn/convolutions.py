"""Convolutions and their transposes. They take their precision from the graph's `precision` option."""

from jax import export, lax

from sdjax.ir.errors import ArgumentError
from sdjax.ops.context import xp
from sdjax.ops.geometry import need_rank
from sdjax.ops.nn.windows import (
    DataFormat,
    Layout,
    Padding,
    PaddingMode,
    WeightsFormat,
    layout_of,
    need_channels,
    per_axis,
    window_of,
)
from sdjax.ops.problems import Problem, shape_problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Float, Ints, Static


def _kernel_first(weights: Array, weights_format: WeightsFormat, layout: Layout) -> Array:
    """The weights transposed to [*kernel, I, O]."""
    rank = len(layout.format)
    need_rank(weights, rank, rank)
    if weights_format is WeightsFormat.YXIO:
        return weights
    return xp.moveaxis(weights, (1 if weights_format is WeightsFormat.OIYX else -1, 0), (-2, -1))


def _axes(layout: Layout) -> lax.ConvDimensionNumbers:
    image, dimensions = (0, layout.channel, *layout.spatial), len(layout.spatial)
    return lax.ConvDimensionNumbers(image, (dimensions + 1, dimensions, *range(dimensions)), image)


def _biased(result: Array, bias: Array | None, layout: Layout) -> Array:
    if bias is None:
        return result
    channels = result.shape[layout.channel]
    if bias.shape not in ((channels,), (1, channels)):
        raise shape_problem(f"needs a bias for {channels} channels, but {{}} has the shape {bias.shape}", bias)
    return result + xp.expand_dims(bias.reshape(1, channels), layout.spatial)


def _convolve(
    x: Array,
    weights: Array,
    bias: Array | None,
    layout: Layout,
    sliding: tuple[Ints, Ints, Padding],
    weights_format: WeightsFormat,
    groups: int | None,
) -> Array:
    """A convolution in any number of dimensions. With no `groups` it is depthwise."""
    filters = _kernel_first(weights, weights_format, layout)
    *kernel, inputs, outputs = filters.shape
    if groups is None:
        filters, groups, inputs = filters.reshape(*kernel, 1, inputs * outputs), inputs, 1
    need_channels(x, weights, groups, filters.shape[-1], inputs * groups, layout)
    window = window_of(len(kernel), tuple(kernel), *sliding)
    pads = window.fitted(x, layout)
    if any(export.is_symbolic_dim(count) for pair in pads for count in pair):  # which a convolution does not take
        x = lax.pad(x, xp.zeros((), x.dtype), [(*pair, 0) for pair in layout.spread(pads, (0, 0))])
        pads = ((0, 0),) * len(pads)
    result = lax.conv_general_dilated(x, filters, window.stride, pads, None, window.dilation, _axes(layout), groups)
    return _biased(result, bias, layout)


def _deconvolve(
    x: Array,
    weights: Array,
    bias: Array | None,
    layout: Layout,
    sliding: tuple[Ints, Ints, Padding],
    weights_format: WeightsFormat,
    groups: int,
    output_padding: Ints = (0,),
    output_shape: Ints | None = None,
) -> Array:
    """The transpose of `_convolve`, as a map of its x, for the same weights and attributes."""
    filters = _kernel_first(weights, weights_format, layout)
    *kernel, outputs, inputs = filters.shape
    need_channels(x, weights, groups, inputs, inputs, layout)
    window, counts = window_of(len(kernel), tuple(kernel), *sliding), layout.sizes(x.shape)
    if output_shape is None:
        extra = per_axis(output_padding, len(kernel), "output_padding", least=0)
        if any(extra) and isinstance(window.padding, PaddingMode):
            raise Problem(ArgumentError, f"takes no output_padding with {window.padding} padding")
        if any(more >= s for more, s in zip(extra, window.stride, strict=True)):
            raise Problem(ArgumentError, f"needs an output_padding below its stride {window.stride}, not {extra}")
        sizes = tuple(n + more for n, more in zip(window.source_sizes(counts), extra, strict=True))
    else:
        fixed = (x.shape[0], outputs * groups)
        if len(output_shape) != x.ndim or (output_shape[0], output_shape[layout.channel]) != fixed:
            raise shape_problem(
                f"cannot make the {layout.format.name} shape {output_shape} from {{}} and {{}}: "
                f"they give a batch of {fixed[0]} with {fixed[1]} channels",
                x,
                weights,
            )
        sizes = layout.sizes(output_shape)
    window.need_source(x, counts, sizes)
    # Dilate x by the stride, and convolve with the flipped kernel, with each group's channels swapped.
    filters = xp.swapaxes(filters.reshape(*kernel, outputs, groups, inputs // groups), -1, -3)
    filters = xp.flip(filters.reshape(*kernel, inputs // groups, groups * outputs), tuple(range(len(kernel))))
    pads = window.transposed_pads(counts, sizes, [before for before, _ in window.pads(sizes)])
    ones = (1,) * len(kernel)
    result = lax.conv_general_dilated(x, filters, ones, pads, window.stride, window.dilation, _axes(layout), groups)
    return _biased(result, bias, layout)


@op("cnn", "op")
def conv1d(
    x: Float,
    weights: Float,
    bias: Float | None = None,
    *,
    stride: Ints = (1,),
    dilation: Ints = (1,),
    padding: Padding = PaddingMode.VALID,
    data_format: DataFormat = DataFormat.NCW,
    weights_format: WeightsFormat = WeightsFormat.YXIO,
    groups: int = 1,
) -> Array:
    """`conv2d` along one axis, with weights [k, in / groups, out].

    `padding` may also be "causal", with which no result depends on a later step.
    """
    layout = layout_of(x, data_format, 1)
    return _convolve(x, weights, bias, layout, (stride, dilation, padding), weights_format, groups)


@op("cnn", "op")
def conv2d(
    x: Float,
    weights: Float,
    bias: Float | None = None,
    *,
    stride: Ints = (1,),
    dilation: Ints = (1,),
    padding: Padding = PaddingMode.VALID,
    data_format: DataFormat = DataFormat.NCHW,
    weights_format: WeightsFormat = WeightsFormat.YXIO,
    groups: int = 1,
) -> Array:
    """The cross-correlation of x with weights [kH, kW, in / groups, out], plus a bias [out].

    `stride` and `dilation` are one number, or one for each spatial axis. `padding` is "valid" (none), "same"
    (ceil(size / stride) results), or a number or a (before, after) pair, once or for each spatial axis.
    `weights_format` "OIYX" is PyTorch's [out, in / groups, kH, kW], and "OYXI" is [out, kH, kW, in / groups].
    """
    layout = layout_of(x, data_format, 2)
    return _convolve(x, weights, bias, layout, (stride, dilation, padding), weights_format, groups)


@op("cnn", "op.conv3dnew")
def conv3d(
    x: Float,
    weights: Float,
    bias: Float | None = None,
    *,
    stride: Ints = (1,),
    dilation: Ints = (1,),
    padding: Padding = PaddingMode.VALID,
    data_format: DataFormat = DataFormat.NDHWC,
    weights_format: WeightsFormat = WeightsFormat.YXIO,
    groups: int = 1,
) -> Array:
    """`conv2d` along three axes, with weights [kD, kH, kW, in / groups, out]. Channels are last by default."""
    layout = layout_of(x, data_format, 3)
    return _convolve(x, weights, bias, layout, (stride, dilation, padding), weights_format, groups)


@op("cnn", "op")
def depthwise_conv2d(
    x: Float,
    weights: Float,
    bias: Float | None = None,
    *,
    stride: Ints = (1,),
    dilation: Ints = (1,),
    padding: Padding = PaddingMode.VALID,
    data_format: DataFormat = DataFormat.NCHW,
    weights_format: WeightsFormat = WeightsFormat.YXIO,
) -> Array:
    """`conv2d` of each channel on its own, with weights [kH, kW, in, multiplier].

    Channel c gives the results c * multiplier + m. In `weights_format`, O stands for the multiplier.
    """
    layout = layout_of(x, data_format, 2)
    return _convolve(x, weights, bias, layout, (stride, dilation, padding), weights_format, None)


@op("cnn", "op.sconv2d")
def separable_conv2d(
    x: Float,
    depth_weights: Float,
    point_weights: Float | None = None,
    bias: Float | None = None,
    *,
    stride: Ints = (1,),
    dilation: Ints = (1,),
    padding: Padding = PaddingMode.VALID,
    data_format: DataFormat = DataFormat.NCHW,
    weights_format: WeightsFormat = WeightsFormat.YXIO,
) -> Array:
    """`depthwise_conv2d`, then `conv2d` with the point weights [1, 1, in * multiplier, out] if given, plus a bias."""
    layout = layout_of(x, data_format, 2)
    result = _convolve(x, depth_weights, None, layout, (stride, dilation, padding), weights_format, None)
    if point_weights is not None:
        if (kernel := _kernel_first(point_weights, weights_format, layout).shape[:2]) != (1, 1):
            raise shape_problem(f"needs point weights with the kernel (1, 1), but {{}} has {kernel}", point_weights)
        result = conv2d(result, point_weights, data_format=data_format, weights_format=weights_format)
    return _biased(result, bias, layout)


@op("cnn")
def deconv1d(
    x: Float,
    weights: Float,
    bias: Float | None = None,
    *,
    stride: Ints = (1,),
    dilation: Ints = (1,),
    padding: Padding = PaddingMode.VALID,
    data_format: DataFormat = DataFormat.NCW,
    weights_format: WeightsFormat = WeightsFormat.YXIO,
    groups: int = 1,
    output_padding: Ints = (0,),
) -> Array:
    """`deconv2d` along one axis, with weights [k, out / groups, in]."""
    layout = layout_of(x, data_format, 1)
    return _deconvolve(x, weights, bias, layout, (stride, dilation, padding), weights_format, groups, output_padding)


@op("cnn", "op")
def deconv2d(
    x: Float,
    weights: Float,
    bias: Float | None = None,
    *,
    stride: Ints = (1,),
    dilation: Ints = (1,),
    padding: Padding = PaddingMode.VALID,
    data_format: DataFormat = DataFormat.NCHW,
    weights_format: WeightsFormat = WeightsFormat.YXIO,
    groups: int = 1,
    output_padding: Ints = (0,),
) -> Array:
    """The transpose of `conv2d` for the same arguments, plus a bias. So the weights are [kH, kW, out / groups, in].

    A size n becomes stride * (n - 1) + dilation * (k - 1) + 1 - before - after + output_padding, or stride * n
    with "same" padding. `weights_format` "OIYX" is PyTorch's [in, out / groups, kH, kW].
    """
    layout = layout_of(x, data_format, 2)
    return _deconvolve(x, weights, bias, layout, (stride, dilation, padding), weights_format, groups, output_padding)


@op("cnn", "op")
def deconv3d(
    x: Float,
    weights: Float,
    bias: Float | None = None,
    *,
    stride: Ints = (1,),
    dilation: Ints = (1,),
    padding: Padding = PaddingMode.VALID,
    data_format: DataFormat = DataFormat.NCDHW,
    weights_format: WeightsFormat = WeightsFormat.YXIO,
    groups: int = 1,
    output_padding: Ints = (0,),
) -> Array:
    """`deconv2d` along three axes, with weights [kD, kH, kW, out / groups, in]. Channels are first by default."""
    layout = layout_of(x, data_format, 3)
    return _deconvolve(x, weights, bias, layout, (stride, dilation, padding), weights_format, groups, output_padding)


@op("op")
def deconv2d_tf(
    output_shape: Static[Ints],
    weights: Float,
    x: Float,
    *,
    stride: Ints = (1,),
    dilation: Ints = (1,),
    padding: Padding = PaddingMode.VALID,
    data_format: DataFormat = DataFormat.NCHW,
    weights_format: WeightsFormat = WeightsFormat.YXIO,
    groups: int = 1,
) -> Array:
    """`deconv2d` with the result's whole shape given, as in TensorFlow's Conv2DBackpropInput."""
    layout = layout_of(x, data_format, 2)
    return _deconvolve(
        x, weights, None, layout, (stride, dilation, padding), weights_format, groups, output_shape=output_shape
    )


@op("op")
def deconv3d_tf(
    output_shape: Static[Ints],
    weights: Float,
    x: Float,
    *,
    stride: Ints = (1,),
    dilation: Ints = (1,),
    padding: Padding = PaddingMode.VALID,
    data_format: DataFormat = DataFormat.NCDHW,
    weights_format: WeightsFormat = WeightsFormat.YXIO,
    groups: int = 1,
) -> Array:
    """`deconv3d` with the result's whole shape given, as in TensorFlow's Conv3DBackpropInput."""
    layout = layout_of(x, data_format, 3)
    return _deconvolve(
        x, weights, None, layout, (stride, dilation, padding), weights_format, groups, output_shape=output_shape
    )
