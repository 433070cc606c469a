import math

import numpy as np

from tests.ops.harness import array, case, floats, ints
from tests.ops.sliding import channels_first, in_format, windows


def flat_windows(x, kernel, fill, data_format, sliding):
    """[N, C, cells, *windows]."""
    cells = windows(channels_first(x, data_format), kernel, fill, **sliding)
    return cells.reshape(*cells.shape[:2], math.prod(cells.shape[2 : x.ndim]), *cells.shape[x.ndim :])


def maximum(x, kernel, data_format, **sliding):
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    return in_format(flat_windows(x, kernel, lowest, data_format, sliding).max(2), data_format)


def with_argmax(x, kernel, data_format, **sliding):
    positions = np.broadcast_to(np.arange(x[0].size).reshape(x.shape[1:]), x.shape)
    first = flat_windows(x.astype(float), kernel, -np.inf, data_format, sliding).argmax(2, keepdims=True)
    winners = np.take_along_axis(flat_windows(positions, kernel, -1, data_format, sliding), first, 2)[:, :, 0]
    return maximum(x, kernel, data_format, **sliding), in_format(winners, data_format)


def average(x, kernel, data_format, count_include_pad=False, **sliding):
    cells = flat_windows(x, kernel, 0 if count_include_pad else np.nan, data_format, sliding)
    return in_format(np.nanmean(cells, 2), data_format)


def pnorm(x, kernel, data_format, p=2, **sliding):
    return in_format(np.linalg.norm(flat_windows(x, kernel, 0, data_format, sliding), p, axis=2), data_format)


def lrn(x, alpha=1, beta=0.5, bias=1, depth=5, axis=-1):
    x = np.moveaxis(x, axis, 0)
    squares = np.stack([(x[max(c - depth, 0) : c + depth + 1] ** 2).sum(0) for c in range(len(x))])
    return np.moveaxis(x / (bias + alpha * squares) ** beta, 0, axis)


def pool(op, reference, x, kernel, **options):
    default = {"data_format": "NC" + "DHW"[5 - x.ndim :]}
    return case(op, lambda x: reference(x, kernel, **default | options), x, kernel, **options)


def response(x, **options):
    return case("local_response_normalization", lambda x: lrn(x, **options), x, **options)


CASES = [
    pool("max_pooling1d", maximum, floats(2, 2, 7), 3, stride=2, dilation=2, padding="causal"),
    pool("max_pooling1d", maximum, ints(1, 5, 2, high=0), 2, data_format="NWC", padding=1),
    pool("max_pooling2d", maximum, floats(2, 3, 6, 7), (3, 2), stride=(2, 1), dilation=(1, 3), padding="same"),
    pool("max_pooling2d", maximum, floats(1, 5, 4, 2, high=0), 2, data_format="NHWC", padding=((0, 1), (1, 0))),
    pool("max_pooling2d", maximum, floats(0, 2, 4, 4), 2, stride=2),
    pool("max_pooling2d", maximum, array([[[[1, np.nan, 2, -np.inf, -np.inf]]]]), (1, 2)).but(gradient=False),
    pool("max_pooling3d", maximum, floats(1, 2, 3, 4, 5), (2, 3, 2), stride=(1, 2, 3), dilation=(2, 1, 1), padding=1),
    pool("max_pooling3d", maximum, floats(1, 3, 3, 4, 2), 2, data_format="NDHWC"),
    pool("max_pool_with_argmax", with_argmax, floats(2, 3, 5, 4), (2, 3), stride=2, dilation=(2, 1), padding="same"),
    pool("max_pool_with_argmax", with_argmax, ints(2, 4, 5, 3, low=0, high=2), 2, data_format="NHWC", padding=1),
    pool("avg_pooling1d", average, floats(2, 2, 6), 3, padding="causal"),
    pool("avg_pooling1d", average, floats(1, 5, 2), 2, data_format="NWC", stride=2),
    pool("avg_pooling2d", average, floats(2, 3, 6, 7), (3, 2), stride=(2, 1), dilation=(1, 3), padding="same"),
    pool("avg_pooling2d", average, floats(1, 5, 4, 2), 3, data_format="NHWC", padding=(1, 2), count_include_pad=True),
    pool("avg_pooling2d", average, floats(1, 3, 4, 2), 2, data_format="NHWC", padding=((0, 1), (1, 1))),
    pool("avg_pooling3d", average, floats(1, 2, 3, 4, 5), (2, 3, 2), stride=(1, 2, 3), padding="same"),
    pool("avg_pooling3d", average, floats(1, 3, 3, 4, 2), 2, data_format="NDHWC", dilation=(1, 2, 2)),
    pool("pnorm_pooling2d", pnorm, floats(2, 2, 5, 4), (2, 3), stride=2, padding="same", p=3),
    pool("pnorm_pooling2d", pnorm, floats(1, 3, 4, 2), 2, data_format="NHWC", padding=2),
    response(floats(2, 2, 3, 6), alpha=0.3, beta=0.75, bias=2, depth=2),
    response(floats(2, 13, 2), axis=-2),
]
