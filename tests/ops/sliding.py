"""Sliding windows by plain loops, as references for the convolution, pooling and patch ops."""

import math

import numpy as np


def channels_first(x, data_format):
    return np.moveaxis(x, data_format.index("C"), 1)


def in_format(x, data_format):
    return np.moveaxis(x, 1, data_format.index("C"))


def grid(sizes, kernel, stride=1, dilation=1, padding=0):
    """The number of windows on each axis, and (window, place in the kernel, cell) for every cell inside the image."""
    kernel, stride, dilation = (np.broadcast_to(each, len(sizes)) for each in (kernel, stride, dilation))
    reach = (kernel - 1) * dilation + 1
    if padding == "same":
        totals = [max((math.ceil(n / s) - 1) * s + r - n, 0) for n, s, r in zip(sizes, stride, reach, strict=True)]
        pads = [(total // 2, total - total // 2) for total in totals]
    elif padding == "causal":
        pads = [(reach[0] - 1, 0)]
    else:
        padding = 0 if padding == "valid" else padding
        pads = [np.broadcast_to(pad, 2) for pad in ([padding] * len(sizes) if np.isscalar(padding) else padding)]
    before, after = np.transpose(pads)
    counts = tuple((sizes + before + after - reach) // stride + 1)
    cells = [(o, k, o * stride + k * dilation - before) for o in np.ndindex(counts) for k in np.ndindex(*kernel)]
    return counts, [(o, k, tuple(cell)) for o, k, cell in cells if (cell >= 0).all() and (cell < sizes).all()]


def windows(x, kernel, fill=0, **sliding):
    """[N, C, *sizes] as [N, C, *kernel, *windows]."""
    kernel = np.broadcast_to(kernel, x.ndim - 2)
    counts, cells = grid(x.shape[2:], kernel, **sliding)
    result = np.full((*x.shape[:2], *kernel, *counts), fill, x.dtype)
    for window, place, cell in cells:
        result[:, :, *place, *window] = x[:, :, *cell]
    return result


def overlap_add(columns, sizes, **sliding):
    """[N, C, *kernel, *windows] summed into [N, C, *sizes]."""
    counts, cells = grid(sizes, columns.shape[2 : 2 + len(sizes)], **sliding)
    assert counts == columns.shape[2 + len(sizes) :]
    result = np.zeros((*columns.shape[:2], *sizes), columns.dtype)
    for window, place, cell in cells:
        result[:, :, *cell] += columns[:, :, *place, *window]
    return result
