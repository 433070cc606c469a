"""Every default rewrite against `optimize=False`, on outliers, infinities, NaN, zeros and whole numbers.

Each element of the result and of the gradients is compared relative to the inputs that it depends on, so an error
cannot hide beside a large neighbour. To cover a new rewrite, add a row to `ROWS`.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import sdjax
from sdjax.ops import OPS
from tests.optimize.comparing import normal

TOLERANCE = 4e-6
SPECIALS = (1e9, -1e15, np.inf, -np.inf, np.nan)


def sum_of_magnitudes(run, arrays):
    """For sums of products: the same sums of their terms' magnitudes."""
    return run({name: np.abs(np.where(np.isfinite(x), x, 0)) for name, x in arrays.items()})


def largest_along(*axes):
    """For a function that mixes the elements along these axes, and only those."""

    def scale(run, arrays):
        peaks = [np.abs(np.where(np.isfinite(arrays[name]), arrays[name], 0)) for name in ("x", "seed")]
        x, seed = (1 + each.max(axes, keepdims=True).astype(float) for each in peaks)
        return {"y": x, "x": x * seed}

    return scale


class Row(NamedTuple):
    rewrites: str  # all that must be made, with commas between them
    build: Callable  # from the graph and a tensor for each shape to the result
    shapes: dict  # those named w... are variables, and the others are fed
    native: bool = False  # it runs with the native kernels on
    scale: Callable = sum_of_magnitudes  # what the error in each element is relative to
    wrt: tuple = ()  # by default, all the tensors
    exact: bool = True  # whole results of whole numbers; after sums of fractions, their order decides that


def cnn(name, **options):
    return lambda sd, x, w: getattr(sd.cnn, name)(x, w, **options)


def matmul(sd, x, w):
    return x @ w


def scaled_convolution(sd, x, w):
    return (sd.cnn.conv2d(x, w, padding="same") - 2.0) * sd.constant(np.float32([0.1, 0.7, 1.3] * 11).reshape(33, 1, 1))


def shifted_magnitudes(run, arrays):
    return {name: x + 6 * (name == "y") for name, x in sum_of_magnitudes(run, arrays).items()}


def recurrence(sd, x, w):
    return sd.scan(lambda state, row: (state @ w + row,) * 2, sd.constant(np.zeros(x.shape[1:], "f4")), x)[1]


def gated_recurrence(sd, x):
    w = sd.var("recurrent", normal(np.random.default_rng(0), 4, 4) / 2)
    return sd.scan(lambda state, row: (sd.math.tanh(state @ w + row),) * 2, sd.constant(np.zeros((6, 4), "f4")), x)[1]


def layer_norm(sd, x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / sd.math.sqrt((centred**2.0).mean(-1, keepdims=True) + 1e-12)


def attention(guarded, operand):
    """With x as one operand. The mask hides all the keys from one query, and some from the others."""

    def build(sd, x):
        rng = np.random.default_rng(0)
        q, k, v = (x if name == operand else sd.constant(normal(rng, *x.shape)) for name in "qkv")
        hidden = ~np.tri(x.shape[2], k=-1 if guarded else 0, dtype=bool)
        weights = sd.nn.softmax(
            q @ k.permute(0, 1, 3, 2) * 0.5 + sd.constant(np.where(hidden, -np.inf, 0).astype("f4"))
        )
        return (sd.where(sd.math.is_nan(weights), 0.0, weights) if guarded else weights) @ v

    return build


IMAGES, HEADS = (2, 4, 7, 8), {"x": (2, 3, 5, 4)}
ROWS = {
    "3x3, scaled and shifted": Row(
        "channels last", scaled_convolution, {"x": (1, 32, 24, 24), "w": (3, 3, 32, 33)}, scale=shifted_magnitudes
    ),
    "1x1": Row("convolution as a product", cnn("conv2d", stride=2), {"x": IMAGES, "w": (1, 1, 4, 5)}),
    "few windows": Row(
        "convolution as a product", cnn("conv2d", padding="same"), {"x": (1, 256, 5, 5), "w": (2, 2, 256, 256)}
    ),
    "depthwise": Row("depthwise", cnn("depthwise_conv2d", stride=2, padding="same"), {"x": IMAGES, "w": (3, 2, 4, 2)}),
    "narrow": Row("narrow convolution as a product", cnn("conv2d", padding="same"), {"x": IMAGES, "w": (3, 3, 4, 2)}),
    "transposed": Row(
        "transposed convolution in phases", cnn("deconv2d", stride=(2, 3)), {"x": IMAGES, "w": (3, 2, 3, 4)}
    ),
    "transposed, a signal": Row(
        "transposed convolution in phases", cnn("deconv1d", stride=2), {"x": (2, 3, 33), "w": (4, 3, 3)}
    ),
    "transposed, cropped": Row(
        "transposed convolution in phases",
        cnn("deconv2d", stride=2, padding="same"),
        {"x": (2, 4, 3, 3), "w": (4, 5, 3, 4)},
    ),
    "strided, whose gradient is transposed": Row(
        "transposed convolution in phases", cnn("conv2d", stride=2), {"x": IMAGES, "w": (3, 3, 4, 5)}
    ),
    "max pool": Row(
        "pool unrolled",
        lambda sd, x: sd.cnn.max_pooling2d(x, 3, stride=2, padding=1),
        {"x": IMAGES},
        scale=lambda run, arrays: {"y": 0, "x": sum_of_magnitudes(run, {**arrays, "x": signed(arrays["x"])})["x"]},
    ),
    "average pool": Row("pool unrolled", lambda sd, x: sd.cnn.avg_pooling2d(x, 2, stride=(1, 3)), {"x": IMAGES}),
    "large average pool": Row(
        "pool unrolled", lambda sd, x: sd.cnn.avg_pooling2d(x, (5, 7), stride=(2, 1), padding=2), {"x": IMAGES}
    ),
    "large max pool": Row(
        "pool unrolled",
        lambda sd, x: sd.cnn.max_pooling2d(x, (7, 5), stride=(1, 2), padding=2),
        {"x": (2, 4, 12, 14)},
        scale=lambda run, arrays: {"y": 0, "x": sum_of_magnitudes(run, {**arrays, "x": signed(arrays["x"])})["x"]},
    ),
    "picture filter": Row(
        "depthwise", cnn("depthwise_conv2d", padding="same"), {"x": (2, 3, 4, 33), "w": (3, 2, 3, 2)}
    ),
    "short sum": Row("short reduction unrolled", lambda sd, x: x.sum(1), {"x": (6000, 3)}),
    "cumulative sum": Row("cumulative sum by rows", lambda sd, x: sd.cumsum(x, 0), {"x": (8, 2048)}),
    "block write": Row(
        "scatter as a slice update",
        lambda sd, x, w: sd._build(OPS["scatter_slices"], (x, np.int64([[1], [2]]), w), {}, None),
        {"x": (4, 3), "w": (2, 3)},
        native=True,
    ),
    "float16": Row(
        "float16 product widened",
        lambda sd, x, w: (x.cast_to("float16") @ w.cast_to("float16")).cast_to("float32"),
        {"x": (20, 70), "w": (70, 72)},
        native=True,
        scale=lambda run, arrays: {name: 256 * x for name, x in sum_of_magnitudes(run, arrays).items()},
    ),
    "siblings": Row(
        "sibling products merged, common subexpressions, work on weights done once",
        lambda sd, x, w, w2: sd.concat(x @ w, x @ w2, x @ w, axis=1),
        {"x": (5, 48), "w": (48, 64), "w2": (48, 40)},
        native=True,
    ),
    "leaves": Row(
        "scan over trees",
        lambda sd, x: sd._build(
            OPS["combine_leaves"], (np.int32(np.arange(60).reshape(20, 3) % 7), x, "sum"), {}, None
        ),
        {"x": (9, 3)},
    ),
    "rotary": Row("halves reversed", lambda sd, x: sd.concat(-x[:, 4:], x[:, :4], axis=1), {"x": (5, 8)}),
    "many rows": Row("operands of a gradient ordered", matmul, {"x": (256, 64), "w": (64, 8)}),
    "one row": Row("product with a vector", matmul, {"x": (1, 128), "w": (128, 128)}),
    "transpose": Row(
        "transpose read in place", lambda sd, x, table: x @ table.permute(1, 0), {"x": (1, 64), "table": (256, 64)}
    ),
    "recurrence": Row("recurrent gradient as one product", recurrence, {"x": (3, 6, 4), "w": (4, 4)}),
    "gated recurrence": Row("", gated_recurrence, {"x": (3, 6, 4)}, scale=largest_along(0, 2), wrt=("x",)),
    "layer norm": Row("layer norm recognised", layer_norm, {"x": (40, 7)}, scale=largest_along(1)),
    "GELU": Row(
        "GELU recognised",
        lambda sd, x: x * (sd.math.erf(x / 2**0.5) + 1) * 0.5,
        {"x": (40, 7)},
        scale=largest_along(),
    ),
    "GELU with tanh": Row(
        "GELU recognised",
        lambda sd, x: 0.5 * x * (1 + sd.math.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3.0))),
        {"x": (40, 7)},
        scale=largest_along(),
    ),
    **{
        f"attention{', guarded' * guarded}, {operand}": Row(
            "attention recognised", attention(guarded, operand), HEADS, scale=largest_along(*axes)
        )
        for guarded in (False, True)
        for operand, axes in (("q", [3]), ("k", [2, 3]), ("v", [2]))
    },
}


def native(rewrites, *arguments, **options):
    """A row that runs with the native kernels on."""
    names = (f"native {name}" for name in rewrites.split(", "))
    return Row(", ".join(names), *arguments, True, **options)


def dense(sd, x, w, w_bias, residual):
    return x @ w + w_bias + residual


LARGE_IMAGES, LARGE_HEADS = (2, 16, 9, 8), {"x": (2, 3, 20, 16)}
ROWS |= {
    "native matmul": native(
        "packed matmul + bias + residual, matmul",
        dense,
        {"x": (20, 70), "w": (70, 72), "w_bias": (72,), "residual": (20, 72)},
    ),
    "Winograd": native("Winograd", cnn("conv2d", padding="same"), {"x": (1, 32, 12, 11), "w": (3, 3, 32, 33)}),
    "native convolution": native(
        "convolution", cnn("conv2d", dilation=3, padding="same"), {"x": LARGE_IMAGES, "w": (3, 2, 16, 9)}
    ),
    "native depthwise": native(
        "depthwise convolution", cnn("depthwise_conv2d", padding="same"), {"x": LARGE_IMAGES, "w": (3, 3, 16, 1)}
    ),
    "native small groups": native(
        "convolution",
        lambda sd, x, w: sd.cnn.conv2d(x, w, padding="same", groups=8),
        {"x": LARGE_IMAGES, "w": (3, 3, 2, 16)},
    ),
    "volumes": Row("3-D as 2-D", cnn("conv3d", padding="same"), {"x": (2, 4, 5, 6, 8), "w": (3, 2, 3, 8, 9)}, True),
    "channel multiplier": Row(
        "groups evened out", cnn("depthwise_conv2d", padding="same"), {"x": LARGE_IMAGES, "w": (3, 3, 16, 2)}, True
    ),
    "native layer norm": native("layer norm", layer_norm, {"x": (40, 37)}, scale=largest_along(1), exact=False),
    "native log-softmax": native(
        "log-softmax", lambda sd, x: sd.nn.log_softmax(x), {"x": (450, 37)}, scale=largest_along(1), exact=False
    ),
    "native softmax": native("softmax", lambda sd, x: sd.nn.softmax(x), {"x": (40, 37)}, scale=largest_along(1)),
    **{
        f"native attention{', guarded' * guarded}, {operand}": native(
            "attention", attention(guarded, operand), LARGE_HEADS, scale=largest_along(*axes), exact=False
        )
        for guarded in (False, True)
        for operand, axes in (("q", [3]), ("k", [2, 3]), ("v", [2]))
    },
}


def signed(x):
    """Positive numbers in the order of x, with NaN on top as in a max pool."""
    return np.unique(x, return_inverse=True)[1].reshape(x.shape).astype(np.float32)


class Runner:
    """A row's result and gradients for some arrays, among which "seed" is the result's cotangent."""

    def __init__(self, row, optimize):
        self.sd = sd = sdjax.SameDiff(optimize=optimize, precision="highest")
        self.wrt = list(row.wrt or row.shapes)
        tensors = {
            name: sd.var(name, np.zeros(shape, "f4")) if name.startswith("w") else sd.placeholder(name, shape)
            for name, shape in row.shapes.items()
        }
        self.result = row.build(sd, **tensors)

    def __call__(self, arrays):
        feeds = {name: x for name, x in arrays.items() if name != "seed" and not name.startswith("w")}
        for name in arrays.keys() - {"seed", *feeds}:
            self.sd[name].value = arrays[name]
        gradients = self.sd.calculate_gradients(feeds, self.wrt, cotangents={self.result: arrays["seed"]})
        return {"y": self.result.eval(feeds), **gradients}


def samples(shapes, rng):
    """Pairs of a description and the arrays."""
    for density in (1, 0.5, 0.05):
        whole = {name: rng.integers(-3, 4, shape) * (rng.random(shape) < density) for name, shape in shapes.items()}
        yield "whole numbers", {name: x.astype(np.float32) for name, x in whole.items()}
    yield "whole numbers", {name: np.full(shape, 3, np.float32) for name, shape in shapes.items()}
    for name in shapes:
        for special in SPECIALS:
            arrays = {name: normal(rng, *shape) for name, shape in shapes.items()}
            arrays[name].flat[[0, *rng.integers(arrays[name].size, size=2)]] = special
            yield f"{special} in {name}", arrays


@pytest.mark.sample(6)
@pytest.mark.parametrize("name", ROWS)
def test_each_element_is_as_without_the_rewrite(name, request):
    row = ROWS[name]
    if row.native:
        request.getfixturevalue("native_kernels")
    optimised, plain = Runner(row, True), Runner(row, False)
    for sample, arrays in samples({**row.shapes, "seed": plain.result.shape}, np.random.default_rng(0)):
        results, scales = optimised(arrays), row.scale(plain, arrays)
        for tensor, wanted in plain(arrays).items():
            found, finite, note = results[tensor], np.isfinite(wanted), f"{tensor}, with {sample}"
            allowed = np.broadcast_to(TOLERANCE * np.abs(scales[tensor]), wanted.shape)
            assert (np.abs(found[finite] - wanted[finite]) <= allowed[finite]).all(), note
            # XLA's own convolution multiplies its padding by the weights, so elsewhere it may have more NaN.
            if tensor == "y" and sample.endswith(" in x"):
                np.testing.assert_array_equal(found[~finite], wanted[~finite], note)
            if sample == "whole numbers" and row.exact and (tensor == "y" or row.scale is sum_of_magnitudes):
                whole = wanted == np.round(wanted)
                np.testing.assert_array_equal(found[whole], wanted[whole], note)
    made = {rewrite for rewrite, _ in optimised.sd._runtime.derived.rewrites}
    assert made >= named(row)


def named(row):
    return set(row.rewrites.split(", ")) - {""}


def test_every_rewrite_has_a_row():
    source = "".join(path.read_text() for path in Path(sdjax.__file__).parent.rglob("*.py"))
    rewrites = set(re.findall(r'\bnote\("([^"]+)"', source))
    rewrites |= {f"{name} recognised" for name in re.findall(r'view\.match\(\s*"([^"]+)"', source)}
    covered = set().union(*map(named, ROWS.values()))
    assert rewrites == {name for name in covered if name in rewrites or not name.startswith("native ")}
