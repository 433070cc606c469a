import numpy as np

from tests.ops.harness import case, floats
from tests.ops.sliding import channels_first, in_format, overlap_add, windows

LAYOUTS = {"conv3d": "NDHWC"}


def dense(weights, weights_format, groups):
    """The weights as [*kernel, I, O], with zeros between channels of different groups."""
    rank = weights.ndim
    orders = {"YXIO": range(rank), "OIYX": (*range(2, rank), 1, 0), "OYXI": (*range(1, rank), 0)}
    weights = weights.transpose(*orders[weights_format])
    *kernel, inputs, outputs = weights.shape
    if groups == "depthwise":
        return np.einsum("...im,ij->...ijm", weights, np.eye(inputs)).reshape(*kernel, inputs, inputs * outputs)
    result = np.zeros((*kernel, inputs * groups, outputs))
    for o in range(outputs):
        group = o // (outputs // groups)
        result[..., group * inputs : (group + 1) * inputs, o] = weights[..., o]
    return result


def finish(result, bias, data_format):
    return in_format(result + np.reshape(bias, (-1, *[1] * (result.ndim - 2))), data_format)


def convolve(x, weights, bias=0, *, data_format, weights_format="YXIO", groups=1, **sliding):
    weights, axes = dense(weights, weights_format, groups), "dhw"[5 - x.ndim :]
    columns = windows(channels_first(x, data_format), weights.shape[:-2], **sliding)
    return finish(np.einsum(f"ni{axes}...,{axes}io->no...", columns, weights), bias, data_format)


def deconvolve(x, weights, bias=0, *, sizes, data_format, weights_format="YXIO", groups=1, output_padding=0, **sliding):
    weights, axes = dense(weights, weights_format, groups), "dhw"[5 - x.ndim :]
    columns = np.einsum(f"ni...,{axes}oi->no{axes}...", channels_first(x, data_format), weights)
    return finish(overlap_add(columns, sizes, **sliding), bias, data_format)


def separable(x, depth, point=None, bias=0, *, data_format, weights_format="YXIO", **sliding):
    formats = {"data_format": data_format, "weights_format": weights_format}
    result = convolve(x, depth, groups="depthwise", **formats, **sliding)
    return result if point is None else convolve(result, point, bias, **formats)


def layer(op, reference, shapes, options, *leading, **known):
    """A case on arrays of these shapes. A kernel of open size defeats inference, so test_vision.py opens x alone."""
    arrays = [floats(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    known["data_format"] = LAYOUTS.get(op, "NC" + "DHW"[5 - len(shapes[0]) :])
    return case(op, lambda *xs: reference(*xs, **known | options), *leading, *arrays, **options)


def conv(op, *shapes, **options):
    return layer(op, convolve, shapes, options)


def depthwise(*shapes, **options):
    return layer("depthwise_conv2d", convolve, shapes, options, groups="depthwise")


def deconv(op, sizes, *shapes, **options):
    return layer(op, deconvolve, shapes, options, sizes=sizes)


def deconv_tf(op, shape, sizes, *shapes, **options):
    return layer(op, lambda weights, x, **rest: deconvolve(x, weights, **rest), shapes, options, shape, sizes=sizes)


CASES = [
    conv("conv1d", (2, 3, 7), (3, 3, 2), (2,), stride=2, dilation=2, padding="causal"),
    conv("conv1d", (1, 6, 4), (6, 2, 2), data_format="NWC", weights_format="OIYX", groups=2, padding="same"),
    conv("conv1d", (1, 2, 5), (3, 2, 2), weights_format="OYXI", padding=[(2, 1)]),
    conv("conv2d", (2, 4, 6, 7), (3, 2, 2, 6), (6,), stride=(2, 1), dilation=(1, 3), padding="same", groups=2),
    conv("conv2d", (1, 5, 4, 2), (3, 2, 2, 3), (1, 3), data_format="NHWC", weights_format="OIYX", padding=(1, 2)),
    conv("conv2d", (1, 2, 4, 5), (4, 3, 2, 2), weights_format="OYXI", padding=((0, 2), (1, 0)), stride=2),
    conv("conv2d", (1, 1, 6, 8), (1, 1, 1, 2), padding="same", stride=(3, 4)),
    conv("conv2d", (0, 2, 3, 3), (2, 2, 2, 1)),
    conv("conv3d", (1, 3, 4, 5, 2), (2, 3, 2, 2, 3), (3,), stride=(1, 2, 3), padding="same"),
    conv("conv3d", (1, 2, 3, 3, 4), (2, 1, 2, 1, 2), data_format="NCDHW", weights_format="OIYX", groups=2, padding=1),
    depthwise((2, 3, 5, 4), (3, 2, 3, 2), (6,), stride=(2, 1), padding="same"),
    depthwise((1, 4, 5, 2), (3, 2, 2, 2), data_format="NHWC", weights_format="OIYX", dilation=2),
    layer("separable_conv2d", separable, [(2, 2, 5, 4), (2, 3, 2, 2), (1, 1, 4, 3), (3,)], {"stride": 2, "padding": 1}),
    layer(
        "separable_conv2d",
        separable,
        [(1, 4, 3, 2), (3, 2, 2, 2), (4, 1, 1, 6)],
        {"data_format": "NHWC", "weights_format": "OYXI", "padding": "same"},
    ),
    layer("separable_conv2d", separable, [(1, 2, 3, 3), (2, 2, 2, 2)], {}),
    deconv("deconv1d", (8,), (2, 2, 4), (3, 3, 2), (3,), stride=2, padding="causal"),
    deconv("deconv1d", (7,), (1, 3, 2), (2, 3, 3), data_format="NWC", weights_format="OYXI", stride=2),
    deconv("deconv2d", (6, 12), (2, 4, 3, 4), (3, 2, 3, 4), (6,), stride=(2, 3), padding="same", groups=2),
    deconv(
        "deconv2d",
        (6, 6),
        (1, 3, 4, 2),
        (2, 3, 3, 2),
        data_format="NHWC",
        weights_format="OIYX",
        stride=(2, 1),
        dilation=(1, 2),
        padding=(1, 0),
        output_padding=(1, 0),
    ),
    deconv("deconv2d", (4, 5), (1, 1, 4, 3), (2, 2, 2, 1), stride=2, padding=((3, 1), (0, 1))),
    deconv("deconv3d", (3, 5, 5), (1, 2, 2, 2, 3), (2, 3, 2, 3, 2), (3,), stride=(1, 2, 1), dilation=(1, 1, 2)),
    deconv("deconv3d", (4, 2, 4), (1, 2, 1, 2, 2), (3, 2, 1, 1, 2), data_format="NDHWC", stride=2, padding="same"),
    deconv_tf(
        "deconv2d_tf", (2, 5, 6, 3), (5, 6), (3, 3, 3, 2), (2, 3, 3, 2), data_format="NHWC", stride=2, padding="same"
    ),
    deconv_tf("deconv2d_tf", (1, 2, 5, 4), (5, 4), (2, 2, 2, 3), (1, 3, 2, 2), stride=2),
    deconv_tf("deconv3d_tf", (1, 2, 3, 4, 3), (3, 4, 3), (2, 3, 2, 2, 1), (1, 1, 2, 2, 2), stride=2, padding="same"),
]
