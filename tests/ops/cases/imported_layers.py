"""The ops behind ONNX's layers. Where NumPy has no short form, the reference is ONNX's own evaluator."""

import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator
from scipy import ndimage, special

from tests.ops.harness import array, bools, case, floats, ints, positive, random_case
from tests.ops.sliding import windows


def spec(op, *, results=1, extra=(), skip=(), **attributes):
    """An ONNX op of the arrays and then of `extra`, with the inputs at the positions in `skip` left out."""

    def reference(*arrays):
        feeds = {f"in{n}": x for n, x in enumerate([*arrays, *extra])}
        names = list(feeds)
        for position in skip:
            names.insert(position, "")
        outputs = [f"out{n}" for n in range(results)]
        graph = helper.make_graph(
            [helper.make_node(op, names, outputs, **attributes)],
            "case",
            *([helper.make_empty_tensor_value_info(name) for name in each] for each in (feeds, outputs)),
        )
        return ReferenceEvaluator(helper.make_model(graph)).run(None, feeds)

    return reference


def causal_conv(x, weights, bias, history):
    joined, size = np.concatenate([history, x], 2), weights.shape[2]
    taps = np.lib.stride_tricks.sliding_window_view(joined, size, 2)
    return [(taps * weights).sum(3) + bias[:, None], joined[:, :, 1 - size :]]


def channels(x):
    return x[:, None, None]


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def batch_norm(x, mean, variance, gain, bias):
    return spec("BatchNormalization", epsilon=0.5)(x, gain, bias, mean, variance)


def training_batch_norm(x, gain, bias, mean, variance):
    found = x.mean((0, 2, 3)), x.var((0, 2, 3))
    result = standardized(x, (0, 2, 3)) * channels(gain) + channels(bias)
    return [result, 0.9 * mean + 0.1 * found[0], 0.9 * variance + 0.1 * found[1], *found]


def interpolated(image, *positions):
    return ndimage.map_coordinates(image, positions, order=1, mode="grid-constant")


def grid_sample(x, grid):
    rows, columns = (((grid[..., 1 - axis] + 1) * size - 1) / 2 for axis, size in enumerate(x.shape[2:]))
    return np.array([[interpolated(plane, rows[n], columns[n]) for plane in x[n]] for n in range(len(x))])


def deformable_conv(x, weights, offsets):
    steps = np.arange(offsets.shape[2])
    cells = [[interpolated(line, steps + k + offsets[0, k]) for k in range(2)] for line in x[0]]
    return np.einsum("ikt,oik->ot", cells, weights)[None]


def affine_grid(theta):
    y, x = np.meshgrid([-0.5, 0.5], [-2 / 3, 0, 2 / 3], indexing="ij")
    return np.einsum("nij,jhw->nhwi", theta, [x, y, np.ones_like(x)])


def roi_max_pool(x):
    return np.array([[[x[1, c, y : y + 2, z : z + 2].max() for z in (1, 3)] for y in (0, 2)] for c in range(2)])[None]


def attention_with_scores(q, k, v, mask, sinks):
    scores = np.where(mask, 2 * np.tanh(q @ k.swapaxes(2, 3) / np.sqrt(4) / 2), -np.inf)
    weights = np.exp(scores) / (np.exp(scores).sum(-1, keepdims=True) + np.exp(channels(sinks)))
    return [weights @ v, weights]


def linear_attention(q, k, v, state, decay, rate):
    matrix, reads = state[0, 0], []
    for t in range(q.shape[1]):
        matrix = matrix * np.exp(decay[0, t])
        matrix = matrix + np.outer(k[0, t], rate[0, t] * (v[0, t] - k[0, t] @ matrix))
        reads.append(q[0, t] @ matrix / np.sqrt(2))
    return [np.array([reads]), matrix[None, None]]


def extend_cache(new, cache, starts):
    rows = [np.concatenate([old[:, :n], fresh], 1) for fresh, old, n in zip(new, cache, starts, strict=True)]
    return np.array([np.pad(row, ((0, 0), (0, 5 - row.shape[1]), (0, 0))) for row in rows])


def heads(x, count):
    return x.reshape(*x.shape[:2], count, -1).swapaxes(1, 2)


def lstm(x, w, r, b):
    """ONNX's, forwards. The lowest onnx's reference gives no cell state."""
    h, c, outputs = *np.zeros((2, 1, x.shape[1], r.shape[2]), x.dtype), []
    for step in x:
        i, o, f, g = np.split(step @ w[0].T + h @ r[0].T + sum(np.split(b[0], 2)), 4, -1)
        c = special.expit(f) * c + special.expit(i) * np.tanh(g)
        outputs.append(h := special.expit(o) * np.tanh(c))
    return np.stack(outputs), h, c


def recurrent(name, op, gates, results, **options):
    operands = floats(3, 2, 2), *(floats(2, gates * 3, n, low=-0.5, high=0.5) for n in (2, 3)), floats(2, gates * 6) / 4
    forward = lstm if op == "LSTM" else spec(op, results=results, hidden_size=3)

    def reference(x, *weights):
        """A direction at a time, which is all that the lowest onnx's reference can do."""
        (y, *states), (back, *others) = (forward(x[:: 1 - 2 * n], *(w[n : n + 1] for w in weights)) for n in range(2))
        return [np.concatenate([y, back[::-1]], 1), *map(np.concatenate, zip(states, others, strict=True))]

    return case(name, reference, *operands, direction="bidirectional", **options)


def dropped(result, kept, x, *_):
    np.testing.assert_allclose(result, np.where(kept, x / 0.75, 0), rtol=1e-5)
    assert abs(kept.mean() - 0.75) < 0.03


X, IMAGE, GAIN, BIAS = floats(3, 4), floats(2, 2, 5, 6), positive(2), floats(2)
WINDOW, ONNX_WINDOW = {"stride": 2, "padding": 1}, {"strides": [2, 2], "pads": [1, 1, 1, 1], "kernel_shape": [3, 2]}
Q, K, V = floats(2, 2, 3, 4), floats(2, 1, 5, 4), floats(2, 1, 5, 3)
BOXES, OWNERS = array([[0.3, 0.6, 4.9, 3.3], [-1.4, 1.15, 2.2, 6.7]]), array([1, 0], np.int64)
NUMBERS = array([2, 1], np.int64)

CASES = [
    case("conv_nd", spec("Conv", **ONNX_WINDOW), IMAGE, floats(3, 2, 3, 2), floats(3), **WINDOW),
    case("conv_transpose_nd", spec("ConvTranspose", **ONNX_WINDOW), IMAGE, floats(2, 3, 3, 2), floats(3), **WINDOW),
    case(
        "streaming_conv1d",
        causal_conv,
        *(floats(2, 2, 4), floats(2, 1, 3), BIAS, floats(2, 2, 2)),
    ),
    case("col2im_nd", spec("Col2Im", extra=np.int64([[3, 3], [2, 2]])), floats(1, 8, 4), (3, 3), (2, 2)),
    case("max_pool_nd", lambda x: windows(x, (3, 2), stride=2).max((2, 3)), IMAGE, (3, 2), stride=2),
    case("argmax_pool_nd", lambda x: x.argmax(2)[..., None] + [[[0], [4]]], floats(1, 2, 4), 4),
    case("avg_pool_nd", spec("AveragePool", **ONNX_WINDOW), IMAGE, (3, 2), **WINDOW),
    case("lp_pool_nd", lambda x: np.sqrt((windows(x, (3, 2)) ** 2).sum((2, 3))), IMAGE, (3, 2)),
    case("global_pool", lambda x: np.linalg.norm(x, axis=(2, 3), keepdims=True), IMAGE, "norm"),
    case(
        "max_unpool_nd",
        spec("MaxUnpool", kernel_shape=[2], strides=[2]),
        *(floats(1, 1, 3), array([[[1, 4, 4]]], np.int64)),
        kernel=2,
        stride=2,
    ),
    case("selu", lambda x: 3 * np.where(x > 0, x, 0.5 * np.expm1(x)), X, alpha=0.5, scale=3.0),
    case("celu", lambda x: np.where(x > 0, x, 2 * np.expm1(x / 2)), X, 2.0),
    case("prelu", lambda x, slope: np.where(x < 0, slope * x, x), X, floats(3, 1), None),
    case("hard_swish", lambda x: x * np.clip(x / 6 + 0.5, 0, 1), 2 * X),
    case("swish", lambda x: x * special.expit(1.7 * x), X, alpha=1.7),
    case("gated_linear_unit", lambda gate, x: gate * special.ndtr(gate) * x, X, floats(3, 4, seed=1), "gelu"),
    case("shrink", lambda x: np.where(abs(x) > 0.5, x - 0.25 * np.sign(x), 0), X, 0.5, 0.25),
    random_case("switched_dropout", dropped, positive(4000), array(0.25), array(True, bool)),
    case(
        "negative_log_likelihood",
        lambda x, labels, w: -(x[0, 3] * w[3] + x[2, 1] * w[1]) / (w[3] + w[1]),
        *(X, array([3, -100, 1], np.int64), positive(4)),
        ignore_index=-100,
    ),
    case("batch_norm", batch_norm, IMAGE, -BIAS, 2 * GAIN, GAIN, BIAS, 0.5, None),
    case("training_batch_norm", training_batch_norm, IMAGE, GAIN, BIAS, -BIAS, 2 * GAIN).but(training=True),
    case("group_norm", lambda x, g, b: standardized(x, (2, 3)) * channels(g) + channels(b), IMAGE, None, GAIN, BIAS),
    case("lp_normalize", lambda x: x / np.linalg.norm(x, axis=1, keepdims=True), X),
    case(
        "local_response_normalization",
        lambda x: x / (1 + np.stack([(x[:, max(c - 1, 0) : c + 3] ** 2).sum(1) for c in range(5)], 1) / 2) ** 0.75,
        floats(2, 5, 2),
        alpha=0.5,
        beta=0.75,
        depth=(1, 2),
        axis=1,
    ),
    case(
        "resample",
        spec("Resize", skip=[1], extra=[np.float32([1, 1, 2, 0.5])], mode="cubic", antialias=1),
        *(IMAGE, (1, 1, 2, 0.5)),
        method="cubic",
        antialias=True,
    ),
    case("grid_sample", grid_sample, IMAGE, floats(2, 3, 2, 2, low=-1.2, high=1.2)),
    case("affine_grid", affine_grid, floats(2, 2, 3), (2, 1, 2, 3)),
    case("deformable_conv", deformable_conv, floats(1, 2, 5), floats(3, 2, 2), floats(1, 2, 4)),
    *(
        case(
            "roi_align",
            spec("RoiAlign", output_height=2, output_width=2, sampling_ratio=samples, mode=mode),
            *(IMAGE, BOXES, OWNERS, 2),
            samples=samples,
            reduction=mode.replace("avg", "mean"),
        )
        for samples, mode in [(0, "avg"), (2, "avg"), (0, "max")]
    ),
    case("roi_max_pool", roi_max_pool, IMAGE, [[1.0, 1.2, 0.1, 3.9, 3.0]], 2),
    case(
        "batched_non_max_suppression",
        spec("NonMaxSuppression", extra=[np.int64([3]), np.float32([0.1])]),
        *(positive(2, 6, 4), floats(2, 2, 6), 3, 0.1),
    ).but(batchable=False, half=False),
    recurrent("rnn_sequence", "RNN", 1, 2),
    recurrent("gru_sequence", "GRU", 3, 2),
    recurrent("lstm_sequence", "LSTM", 4, 3),
    case(
        "split_heads",
        lambda x: [heads(x[..., :4], 2), heads(x[..., 4:6], 1), heads(x[..., 6:], 1)],
        floats(2, 3, 8),
        heads=2,
        key_heads=1,
    ),
    case("merge_heads", lambda x, like: x.swapaxes(1, 2).reshape(2, 3, 8), Q, floats(2, 3, 8)).but(gradient=(0,)),
    case(
        "attention_mask",
        lambda q, k, mask, offsets: np.where([[np.tri(3, 5, n)] for n in offsets], mask, -np.inf),
        *(Q, K, floats(3, 5), None, NUMBERS),
        after=0,
    ).but(gradient=False),
    case("attention_mask", lambda q, k, mask: mask[None, None], Q, K, floats(3, 5)).but(gradient=(2,)),
    case(
        "key_padding_bias", lambda ends, k: np.where(np.arange(5) < ends[:, None, None, None], 0, -1e4), NUMBERS, K
    ).but(result_dtype=np.float32),
    case("extend_cache", extend_cache, floats(2, 1, 2, 3), floats(2, 1, 3, 3), starts=NUMBERS, least_size=5),
    # A cache of 3 steps with a window of 2 drops two at a time: the first 2 of 5 steps, and none of 3.
    case(
        "window_cache",
        lambda x, *_, **__: np.stack([x[0, :, 2:], x[1, :, :3]]),
        *(K, floats(2, 1, 3, 4), array([5, 3], np.int64)),
        window=2,
    ),
    case(
        "unwindow_cache",
        lambda x, *_, **__: np.stack([np.pad(x[n], ((0, 0), (2 - 2 * n, 2 * n), (0, 0))) for n in range(2)]),
        *(floats(2, 1, 3, 4), array([5, 3], np.int64)),
        size=5,
        window=2,
    ),
    case("attention_with_scores", attention_with_scores, Q, K, V, bools(3, 5), BIAS, softcap=2.0),
    case("rotate_by_tables", spec("RotaryEmbedding"), Q, floats(5, 2), floats(5, 2, seed=1), ints(2, 3, low=0, high=5)),
    case(
        "linear_attention",
        linear_attention,
        *(floats(1, 3, 2), floats(1, 3, 2, seed=1), floats(1, 3, 4), floats(1, 1, 2, 4)),
        *(-positive(1, 3, 1), positive(1, 3, 1, seed=1) / 4),
        heads=1,
        value_heads=1,
    ),
    *(
        case(
            "grouped_mmul",
            lambda x, weights, choices, bias: np.einsum("ri,rpio->rpo", x, weights[choices]) + bias[choices],
            *(X, floats(3, 4, 2), ints(3, picks, low=0, high=3), floats(3, 2)),
        )
        for picks in (2, 1)
    ),
]
