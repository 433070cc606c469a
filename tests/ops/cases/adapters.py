from tests.ops.harness import case, floats

CASES = [
    case("low_rank_update", lambda w, a, b: w + 0.5 * a @ b, floats(4, 3), floats(4, 2), floats(2, 3), scale=0.5),
    case(
        "low_rank_update", lambda w, a, b: w + (a @ b).reshape(w.shape), floats(4, 3, 2), floats(4, 2), floats(2, 6)
    ).but(open_sizes=False),
]
