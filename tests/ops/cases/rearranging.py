import numpy as np

from tests.ops.harness import array, bools, case, floats, ints

X = floats(2, 3, 4)
PADDING = ((0, 1), (2, 0), (1, 3))


def reversed_sequences(x, lengths):
    """For [batch, time, ...]."""
    return np.stack([np.concatenate([row[:n][::-1], row[n:]]) for row, n in zip(x, lengths, strict=True)])


CASES = [
    case("reverse", lambda x: x[::-1, :, ::-1], X, (0, -1)),
    case("reverse", lambda x: x[::-1, ::-1], ints(2, 3)),
    case("reverse", lambda x: x, bools(3), ()),
    case(
        "reverse_sequence",
        lambda x, n: reversed_sequences(x.transpose(2, 1, 0), n).transpose(2, 1, 0),
        X,
        array([3, 0, 2, 1], np.int32),
        1,
        -1,
    ),
    case(
        "reverse_sequence",
        lambda x, n: reversed_sequences(x.swapaxes(1, 2), n).swapaxes(1, 2),
        ints(2, 3, 4),
        array([4, 2], np.uint8),
    ),
    case("reverse_sequence", lambda x, n: x, ints(2, 0), array([0, 0], np.int32)),
    case("roll", lambda x, n: np.roll(x, n, (2, 1)), X, array([-5, 1], np.int8), (-1, 1)),
    case("roll", lambda x: np.roll(x, 5), X, 5),
    case("roll", lambda x: np.roll(x, (2, 1), (1, 0)), ints(2, 3), 1, (1, 0, 1)),
    case("roll", lambda x: x, ints(0, 2), 1, 0),
    case("repeat", lambda x: np.repeat(x, (2, 0, 3), 1), X, (2, 0, 3), -2),
    case("repeat", lambda x: np.repeat(x, 2), ints(2, 3), 2),
    case("repeat", lambda x: x[:0], bools(2), (0, 0), 0),
    case("repeat", lambda x, n: np.repeat(x, n, 0), floats(10, 2), ints(10, low=0, high=3), 0).but(batchable=False),
    case("invert_permutation", lambda x: array([2, 4, 3, 0, 1], np.int32), array([3, 4, 0, 2, 1], np.int32)),
    case("invert_permutation", lambda x: x, ints(0)),
    case("pad", lambda x: np.pad(x, PADDING, constant_values=0.1), X, PADDING, constant=0.1),
    case("pad", lambda x: np.pad(x, PADDING, "reflect"), X, PADDING, "reflect"),
    case("pad", lambda x: x[[2, 1, 0, 0, 1, 2, 2]], ints(3), [[3, 1]], "SYMMETRIC"),
    case("pad", np.pad, bools(2, 0), array([[1, 0], [0, 2]], np.int32)).but(batchable=False),
    case("pad", lambda x: x, ints(), ()),
    case("mirror_pad", lambda x: x[[2, 1, 0, 1, 2, 1]], floats(3), [[2, 1]]),
    case("mirror_pad", lambda x: np.pad(x, PADDING, "symmetric"), X, PADDING, "symmetric"),
]
