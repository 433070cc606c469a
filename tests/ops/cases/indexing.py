import numpy as np

from tests.ops.harness import array, bools, case, floats, ints

X = floats(3, 4, 5)
INT64_MAX = 2**63 - 1
MASK = bools(3, 4)

CASES = [
    case("gather", lambda x, i: np.take(x, i, 1), X, array([[0, -1], [3, 0]], np.int64), 1),
    case("gather", lambda x, i: x[i], X, array(-3, np.int32)),
    case("gather", lambda x: x[..., [4, 0]], X, [4, 0], -1),
    case("gather", lambda x, i: x[i], floats(300), array([-1, 127], np.int8)),
    case("gather", lambda x, i: x[i], floats(300), array([255, 0], np.uint8)),
    case("gather", lambda x, i: x[i], floats(0, 2), ints(0)),
    case("gather", lambda x, i: x[i], bools(4), ints(0, 2)),
    case("gather_nd", lambda x, i: x[i[:, 0], i[:, 1]], X, array([[2, -1], [0, 1]], np.int64)),
    case(
        "gather_nd",
        lambda x, i: np.stack([x[b][i[b, :, 0]] for b in range(3)]),
        X,
        ints(3, 2, 1, low=0, high=4),
        batch_dims=1,
    ),
    case("gather_nd", lambda x, i: x[tuple(i)], X, array([1, 2, 3], np.int32)),
    case("slice_axes", lambda x: x[1:, :, 3:0:-2], X, (1, -2), (INT64_MAX, 0), (0, -1), (1, -2)),
    case("slice_axes", lambda x: x[::-1], X, (INT64_MAX,), (-INT64_MAX - 1,), None, (-1,)),
    case("slice_axes", lambda x: x[:1], X, (-99,), (-99,), None, (-1,)),
    case("slice_axes", lambda x: x[:, 4:], X, (9,), (99,), (1,)),
    case("slice_axes", lambda x: x[:1], X, (0,), (3,), (0,), (INT64_MAX,)),
    case("slice_axes", lambda x, s: x[s[0] :], X, array([1], np.int64), (INT64_MAX,)).but(batchable=False),
    case(
        "getitem",
        lambda x, i: x[-1, None, i, ::-2],
        X,
        array([3, 0], np.int32),
        key=(-1, None, "array", (None, None, -2)),
    ),
    case("getitem", lambda x: x[..., 1:3], X, key=("...", (1, 3, None))),
    case("getitem", lambda x, m: x[m], X, MASK, key=("array",), bounds=(int(MASK.sum()),)),
    case("embedding_lookup", lambda x, i: x[i], floats(5, 3), array([[4, 0], [4, 2]], np.int32)),
    case("embedding_lookup", lambda x, i: x[i], X, array(2, np.uint8), "div"),
    case("embedding_lookup", lambda x, i: x[i], floats(0, 3), ints(0)),
    case("slice", lambda x: x[1:3, 2:, :1], X, (1, 2, 0), (2, -1, 1)),
    case("slice", lambda x: x[3:], ints(3), 3, -1),
    case("slice", lambda x, b: x[b[0] : b[0] + 2], floats(5), array([2], np.int32), 2).but(batchable=False),
    case(
        "strided_slice",
        lambda x: x[:0:-1, None, ..., -2],
        X,
        (0, 9, 9, -2),
        (0, 9, 9, 9),
        (-1, 1, 1, 1),
        begin_mask=0b0001,
        ellipsis_mask=0b0100,
        new_axis_mask=0b0010,
        shrink_axis_mask=0b1000,
    ),
    case("strided_slice", lambda x: x[1:, -3:3], X, (1, -3), (INT64_MAX, 3)),
    case("strided_slice", lambda x: x[1::-1, 1::2], X, (1, 1), (1, 1), (-1, 2), end_mask=0b11),
    case("strided_slice", lambda x: x[2:1], ints(3), 2, 1),
    # An ellipsis outranks a new axis, which outranks an index, which ignores begin_mask.
    case("strided_slice", lambda x: x[..., None, 2], X, (0, 0, 2), (0, 0, 0), None, 0b111, 0, 0b001, 0b011, 0b111),
]
