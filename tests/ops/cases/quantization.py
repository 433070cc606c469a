import ml_dtypes
import numpy as np
import scipy.signal
from scipy.special import expit

from tests.ops.harness import array, case, floats, ints, positive


def u8(*shape, seed=0):
    return ints(*shape, low=0, high=256, dtype=np.uint8, seed=seed)


def nibbles(packed):
    return np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1).astype(int)


def dynamic(x):
    low, scale = min(x.min(), 0), (max(x.max(), 0) - min(x.min(), 0)) / 255
    zero = np.rint(-low / scale)
    return [np.clip(np.rint(x / scale) + zero, 0, 255).astype(np.uint8), scale, zero.astype(np.uint8)]


def correlated(x, weights, x_zero, weights_zero):
    filters = weights.astype("i4") - weights_zero[:, None, None]
    return np.int32([[scipy.signal.correlate(e.astype("i4") - x_zero, f, "valid")[0] for f in filters] for e in x])


def one_step(x, weights, recurrent):
    codes, scale, zero = dynamic(x)
    entry, exit_, _, candidate = np.split((codes[0] - float(zero)) * scale @ weights[0].T, 4, 1)
    cell = expit(entry) * np.tanh(candidate)
    return [(h := expit(exit_) * np.tanh(cell))[None, None], h[None], cell[None]]


Q8_0 = np.concatenate([np.float16([0.5]).view(np.uint8), u8(32)])
LEVELS = np.linspace(-1, 2, 16)
CASES = [
    case("narrow_cast", lambda x: np.int8([7, -8, -1]).astype(ml_dtypes.int4), array([7, 8, -17], "i4"), dtype="int4"),
    case("narrow_cast", lambda x, like: x, floats(3), floats(1)),
    case(
        "quantize_linear",
        lambda x, s, z: np.clip(np.rint(x / s) + z, 0, 255).astype("u1"),
        99 * floats(2, 3),
        positive(3),
        u8(3),
    ).but(half=False),
    case(
        "dequantize_linear",
        lambda x, s, z: (x - z.astype(int)[:, [0, 0, 1]]) * s[:, [0, 0, 1]],
        u8(2, 3),
        positive(2, 2),
        u8(2, 2),
        block_size=2,
    ),
    case("quantize_dynamically", dynamic, floats(3, 4)).but(half=False, gradient=False),
    case(
        "integer_matmul",
        lambda x, y, a, b: (x.astype("i4") - a[:, None]) @ (y.astype("i4") - b),
        u8(2, 3, 4),
        u8(4, 5),
        u8(3),
        u8(5),
    ),
    case("integer_conv", correlated, u8(2, 3, 6), u8(4, 3, 2), u8(), u8(4)),
    case("rescale_sums", lambda sums, a, b: 2 * sums * a[:, None] * b, ints(2, 3), positive(2), positive(3), alpha=2),
    case(
        "dequantize_blocks",
        lambda p, s: ((nibbles(p) - 8) * s[..., None]).reshape(3, 8)[:, :7],
        u8(3, 2, 2),
        positive(3, 2),
        rows=3,
        columns=7,
        bits=4,
        block_size=4,
    ),
    case(
        "gather_blocks",
        lambda p, i, s: ((nibbles(p) - 8) * np.repeat(s, 4, 1))[i % 3] * (i < 3)[:, None],
        u8(3, 4),
        array([2, -3, 3], "i4"),
        positive(3, 2),
        block_size=4,
    ),
    case(
        "dequantize_levels",
        lambda p, s: LEVELS[nibbles(p[:, None])[:, ::-1]].reshape(2, 4) * s[:, None],
        u8(4),
        positive(2),
        tuple(LEVELS),
        (2, 4),
        4,
    ),
    case("dequantize_ggml", lambda data: 0.5 * data[2:].view(np.int8), Q8_0, "q8_0", (32,)).but(result_dtype="f4"),
    case(
        "dequantize_gates",
        lambda c, s, z: ((c - z.astype(int)[:, None]) * s[:, None]).swapaxes(1, 2),
        u8(2, 3, 4),
        positive(2, 4),
        u8(2, 4),
    ),
    case("quantized_lstm_sequence", one_step, floats(1, 2, 3), floats(1, 8, 3), floats(1, 8, 2)).but(
        gradient=(1,), half=False
    ),
]
