import math

import numpy as np

from tests.ops.harness import array, bools, case, floats, ints
from tests.ops.sliding import channels_first, in_format, overlap_add, windows


def patches(x, kernel, **sliding):
    cells = windows(channels_first(x, "NHWC"), kernel, **sliding).transpose(0, 4, 5, 2, 3, 1)
    return cells.reshape(*cells.shape[:3], math.prod(cells.shape[3:]))


def dilate(x, weights, **sliding):
    cells = windows(channels_first(x, "NHWC"), weights.shape[:2], -np.inf, **sliding)
    return (cells.transpose(0, 4, 5, 2, 3, 1) + weights).max((3, 4))


def depth_cells(shape, block, mode):
    """For each cell of an [N, C, H, W] image, its index there and among the channels of its block."""
    for n, c, h, w in np.ndindex(shape):
        place = h % block * block + w % block
        channel = place * shape[1] + c if mode == "dcr" else c * block**2 + place
        yield (n, c, h, w), (n, channel, h // block, w // block)


def to_depth(x, block, data_format="NHWC", mode="dcr"):
    x = channels_first(x, data_format)
    result = np.zeros((len(x), x.shape[1] * block**2, x.shape[2] // block, x.shape[3] // block), x.dtype)
    for space, depth in depth_cells(x.shape, block, mode):
        result[depth] = x[space]
    return in_format(result, data_format)


def from_depth(x, block, data_format="NHWC", mode="dcr"):
    x = channels_first(x, data_format)
    result = np.zeros((len(x), x.shape[1] // block**2, x.shape[2] * block, x.shape[3] * block), x.dtype)
    for space, depth in depth_cells(result.shape, block, mode):
        result[space] = x[depth]
    return in_format(result, data_format)


def offsets(blocks):
    return [[slice(o, None, b) for o, b in zip(offset, blocks, strict=True)] for offset in np.ndindex(blocks)]


def to_batch(x, blocks, pads):
    x = np.pad(x, [(0, 0), *pads, *[(0, 0)] * (x.ndim - 1 - len(pads))])
    return np.concatenate([x[:, *offset] for offset in offsets(blocks)])


def from_batch(x, blocks, crops):
    parts, sizes = np.split(x, math.prod(blocks)), np.multiply(x.shape[1 : 1 + len(blocks)], blocks)
    result = np.zeros((len(parts[0]), *sizes, *x.shape[1 + len(blocks) :]), x.dtype)
    for offset, part in zip(offsets(blocks), parts, strict=True):
        result[:, *offset] = part
    return result[:, *(slice(before, n - after) for n, (before, after) in zip(sizes, crops, strict=True))]


def alike(op, reference, x, *args, **options):
    """A case whose reference takes the op's own arguments."""
    return case(op, lambda *arrays: reference(*arrays, *args[len(arrays) - 1 :], **options), x, *args, **options)


def repeated(*scale):
    return lambda x: np.kron(x, np.ones(scale, x.dtype))


SLIDING = {"stride": (2, 1), "dilation": (1, 2), "padding": "same"}
PAIRS = ((1, 0), (2, 3))

CASES = [
    alike("im2col", windows, floats(2, 2, 6, 4), (3, 2), **SLIDING),
    alike("im2col", windows, ints(1, 2, 3, 4), 2, padding=PAIRS),
    case("col2im", lambda x: overlap_add(x, (5, 4), **SLIDING), floats(2, 2, 3, 2, 3, 4), **SLIDING, image_size=(5, 4)),
    case("col2im", lambda x: overlap_add(x, (5, 3), stride=2, padding=1), ints(1, 2, 3, 3, 3, 2), stride=2, padding=1),
    alike("extract_image_patches", patches, floats(2, 6, 4, 2), (3, 2), **SLIDING),
    alike("extract_image_patches", patches, bools(1, 3, 4, 2), 2, padding=1),
    alike("extract_image_patches", patches, floats(0, 3, 4, 2), 2),
    # A kernel of open size defeats inference.
    alike("dilation2d", dilate, floats(2, 6, 4, 2, high=0), floats(3, 2, 2), **SLIDING),
    alike("dilation2d", dilate, floats(1, 3, 4, 1), floats(2, 2, 1)),
    alike("space_to_depth", to_depth, floats(2, 4, 6, 3), 2),
    alike("space_to_depth", to_depth, ints(1, 2, 3, 6), 3, "NCHW"),
    alike("space_to_depth", to_depth, ints(1, 2, 4, 2), 2, "NCHW", mode="crd"),
    alike("depth_to_space", from_depth, floats(2, 2, 3, 12), 2),
    alike("depth_to_space", from_depth, ints(1, 18, 1, 2), 3, "NCHW"),
    alike("depth_to_space", from_depth, ints(1, 8, 2, 3), 2, "NCHW", mode="crd"),
    # Inference tries no open size but 1 that this padding makes divisible, and so takes the sizes as fixed.
    alike("space_to_batch", to_batch, floats(2, 3, 4, 2), (2, 3), PAIRS),
    case("space_to_batch", lambda x: to_batch(x, (2, 2), [(0, 0)] * 2), bools(1, 2, 4, 1), 2),
    alike("batch_to_space", from_batch, floats(12, 2, 3, 2), (2, 3), PAIRS),
    case("batch_to_space", lambda x: from_batch(x, (2, 2), [(1, 1)] * 2), ints(4, 1, 3, 1), 2, 1),
    alike("space_to_batch_nd", to_batch, floats(2, 3, 1, 4), (2, 3, 2), (*PAIRS, (0, 0))),
    case(
        "space_to_batch_nd",
        lambda x, blocks, pads: to_batch(x, tuple(blocks), pads),
        ints(2, 5, 2, 2),
        array([3], np.int32),
        array([[0, 1]], np.int32),
    ).but(batchable=False),
    alike("batch_to_space_nd", from_batch, floats(24, 2, 2, 2), (2, 3, 2), (*PAIRS, (0, 0))),
    alike("batch_to_space_nd", from_batch, ints(6, 2, 2, 2), (3,), ((0, 1),)),
    case("upsampling2d", repeated(1, 1, 2, 3), floats(2, 2, 3, 2), (2, 3)),
    case("upsampling2d", repeated(1, 2, 2, 1), ints(1, 2, 3, 2), 2, data_format="NHWC"),
    case("upsampling3d", repeated(1, 1, 2, 1, 3), floats(1, 2, 2, 3, 2), (2, 1, 3)),
    case("upsampling3d", repeated(1, 2, 2, 2, 1), ints(1, 2, 1, 2, 2), 2, data_format="NDHWC"),
]
