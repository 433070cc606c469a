"""The kernels on low-bit weights and on 8-bit codes against NumPy, for each instruction set, with and without VNNI."""

import functools

import numpy as np
import pytest

import sdjax
from sdjax.kernels.native import calls, packing
from sdjax.kernels.native.calls import Activation, Axis, Epilogue, Windows
from tests.native.test_kernels import (
    ACTIVATIONS,
    check,
    convolved,
    normal,
    pick,
    random_axis,
    run,
    scattered,
    with_tail,
)
from tests.native.test_quantized_choice import parsed

pytestmark = pytest.mark.usefixtures("quiet_numpy")


@pytest.fixture(params=["with VNNI", "without VNNI"])
def any_isa(isa, request, monkeypatch):
    if request.param == "without VNNI":
        if isa == "portable":
            pytest.skip("the portable build has one method")
        monkeypatch.setattr(calls, "call", functools.partial(calls.call, without_vnni=True))
    return isa


def in_steps_of_int8(a, block_size, shift=0.0):
    """Each block rounded to 127 steps up to its largest magnitude. One that is not finite is all NaN."""
    rows, depth = a.shape
    blocks = np.pad(a, [(0, 0), (0, -depth % block_size)]).reshape(rows, -(-depth // block_size), block_size)
    top = np.abs(blocks).max(-1, keepdims=True)
    codes = np.rint(np.float64(blocks) * np.where(top > 0, 127 / top, 0) + shift)
    return (codes * (top / 127 + top * 0)).reshape(rows, blocks.shape[1] * block_size)[:, :depth]


def block_case(isa, seed, rounds=False):
    rng = np.random.default_rng(seed)
    bits, block_size = pick(rng, 4 if rounds else 2, 4, 4, 8), pick(rng, 16, 32, 32, 256 if rounds else 48, 128)
    rows, depth = pick(rng, 0, 1, 1, 1, 3, 4, 5, 8, 21, 251), pick(rng, 1, 150, 384, 576, 1100, 1152)
    columns, by_rows = pick(rng, 0, 1, 4, 7, 52, 64, 135, 136), not rounds and seed % 2 == 1
    lines, length = (depth, columns) if by_rows else (columns, depth)
    shape, extreme = (lines, -(-length // block_size), 1), seed % 4 == 2
    codes = rng.integers(1 << bits, size=(*shape[:2], block_size)) | (2**bits - 1) * extreme
    scales = normal(rng, *shape, wild=seed % 5 == 0) / np.float32(2**bits * np.sqrt(depth * block_size**extreme))
    if rounds:  # an infinite scale multiplies sums, and so may give infinity for NaN
        scales[np.isinf(scales)] = np.nan
    zero_points = pick(rng, None, np.float32(rng.random(shape) * 2**bits))
    weights = (codes - (2 ** (bits - 1) if zero_points is None else zero_points)) * scales
    weights = weights.reshape(lines, shape[1] * block_size)[:, :length]
    packed = np.uint8(codes.reshape(-1, 8 // bits) @ (1 << np.arange(0, 8, bits)))
    a = normal(rng, rows, depth, wild=seed % 3 == 0)
    if extreme:  # the largest sums, of both signs, and a row of zeros
        a[:] = np.resize([1, -1, 0], (rows, 1))
    if rounds:  # next to a tie, a build with FMA and one without may round either way
        a[in_steps_of_int8(a, block_size, 1e-4) > in_steps_of_int8(a, block_size, -1e-4)] = 0
    left = in_steps_of_int8(a, block_size) if rounds else np.float64(a)
    added, epilogue, expected = with_tail(rng, np.einsum("ik,jk", left, weights.T if by_rows else weights))
    a, layout = scattered(rng, a[None, None], keep_rows=rounds)
    options = {"sizes": (rows, depth, columns, bits, block_size), "layout": layout, "epilogue": epilogue}
    options |= {"by_rows": by_rows, "rounds": rounds}
    function = functools.partial(calls.quantized_matmul, isa=isa, shape=expected.shape, **options)
    return function, (a, packed, scales, zero_points, *added), expected


@pytest.mark.sample(3)
def test_weights_in_blocks(isa, seeds):
    check([block_case(isa, seed) for seed in seeds])


@pytest.mark.sample(3)
def test_weights_in_blocks_with_rounded_activations(any_isa, seeds):
    check([block_case(any_isa, seed, rounds=True) for seed in seeds])


def codes_of(rng, dtype, *shape, extreme=False):
    limits = np.iinfo(dtype)
    if extreme:  # pairs of such products overflow 16 bits
        return rng.choice(np.array([limits.min, limits.max, limits.max, limits.max], dtype), shape)
    return rng.integers(limits.min, limits.max + 1, shape, dtype)


def quantized(x, divisor, zero, dtype):
    steps, limits = np.rint(x / divisor) + (zero or 0), np.iinfo(dtype)
    return np.nan_to_num(steps.clip(limits.min, limits.max)).astype(dtype)


def integer_case(isa, seed):
    rng, is_matmul = np.random.default_rng(seed), seed % 3 == 0
    matrices, groups = pick(rng, 1, 1, 3) if is_matmul else 1, 1 if is_matmul else pick(rng, 1, 1, 2, 19, 32)
    axes = [Axis() if is_matmul else random_axis(rng)._replace(input_dilation=1) for _ in range(2)]
    depth, width = pick(rng, 0, 1, 3, 16, 70, *[513] * is_matmul), pick(rng, 0, 1, 5, 24, 48, 64, 135)
    depth, width = (1, pick(rng, 1, 1, 1, 2)) if groups > 2 else (depth, width)
    batch = matrices * pick(rng, 0, 1, 2, 5, 23, 203) if is_matmul else pick(rng, 1, 2)
    windows = Windows(batch, groups * depth, columns := groups * width, groups, *axes)
    x_type, w_type, out_type = (pick(rng, np.uint8, np.int8) for _ in range(3))
    x = codes_of(rng, x_type, batch, axes[0].size, axes[1].size, groups * depth, extreme=seed % 4 == 1)
    w = codes_of(rng, w_type, matrices, axes[0].kernel, axes[1].kernel, depth, columns, extreme=seed % 4 == 1)
    x_zero, w_zero = (
        pick(rng, None, codes_of(rng, x_type)),
        pick(rng, None, *(codes_of(rng, w_type, n) for n in (1, columns))),
    )
    if seed % 5 < 2:  # the usual scheme, which has paths of its own
        x, x_zero = x.view(x_type := np.uint8), codes_of(rng, np.uint8)
        w, w_zero = w.view(w_type := np.int8), pick(rng, None, np.zeros(columns, np.int8))
    offsets = pick(rng, None, rng.integers(-9999, 9999, columns, np.int32))
    left, right = (np.float64(codes) - (0 if zero is None else zero) for codes, zero in ((x, x_zero), (w, w_zero)))
    part = windows._replace(batch=batch // matrices)
    sums = np.concatenate([convolved(a, b, part) for a, b in zip(np.split(left, matrices), right, strict=True)])
    expected, rest, epilogue = np.int32(sums + (0 if offsets is None else offsets)), [], Epilogue()
    if (kind := pick(rng, "sums", "floats", "codes")) != "sums":
        scales = normal(rng, pick(rng, 1, columns), wild=seed % 5 == 0)
        scale, scale_divisor = np.float32(1e-4 / np.sqrt(w[0, ..., :1].size + 1)), pick(rng, None, np.float32(0.7))
        expected = np.float32(expected) * (scales * scale / (scale_divisor or np.float32(1)))
        rest = [scales, scale, scale_divisor, None, None]
    if kind == "floats":
        rest[3:], epilogue, expected = with_tail(rng, np.float64(expected))
    if kind == "codes":
        divisor, zero, shortcut = np.float32(0.03), pick(rng, None, codes_of(rng, out_type)), ()
        if rng.integers(2):  # with steps that are powers of two, so that the sum is exact
            other, zeros = codes_of(rng, x_type, *expected.shape), codes_of(rng, x_type, 2)
            shortcut = calls.Shortcut(other, zeros[0], *np.float32([2**-6, 2**-5, 0.02]), zeros[1])
            own = np.float32(quantized(expected, shortcut.divisor, zeros[1], x_type)) - zeros[1]
            expected = own * shortcut.step + (np.float32(other) - zeros[0]) * shortcut.scale
        epilogue = pick(rng, Epilogue(), Epilogue(Activation.CLIP, -0.5, 2.0))
        expected = quantized(ACTIVATIONS[epilogue](expected), divisor, zero, out_type)
        rest += [divisor, zero, *shortcut]
    options = {"windows": windows, "matrices": matrices, "signed": w_type is np.int8, "epilogue": epilogue}
    options |= {"shape": expected.shape, "dtype": np.float32 if kind == "floats" else expected.dtype}
    packs = matrices == 1 and columns and rng.integers(2)
    if packs and seed % 2:
        sizes = w.size // columns, groups, columns // groups
        w, packs = packing.pack_codes_on_host(w, *[w_zero] * (w_zero is not None), isa=isa, sizes=sizes), False

    def function(x, w, x_zero, w_zero, *rest):
        w = packing.pack_codes(w, w_zero, isa=isa, columns=columns, groups=groups) if packs else w
        return calls.integer_product(x, w, x_zero, w_zero, *rest, isa=isa, **options)

    return function, (x, w, x_zero, w_zero, offsets, *rest), expected


@pytest.mark.sample(2)
def test_integer_products_are_exact(any_isa, seeds):
    cases = [integer_case(any_isa, seed) for seed in range(2 * len(seeds))]
    check([case for case in cases if case[2].dtype.kind == "f"])
    check([case for case in cases if case[2].dtype.kind != "f"], tolerance=0)


def test_dynamic_quantization_is_that_of_lax(isa):
    rng = np.random.default_rng(0)
    arrays = [normal(rng, size) * 3 + shift for size in (0, 1, 37, 300_001) for shift in (0, 50, -50)]
    arrays += [np.float32([0, 3, x]) for x in (np.nan, -np.nan, np.inf, -np.inf, 3e38)]
    arrays += [np.zeros(5, np.float32), np.arange(-100, 411, dtype=np.float32) / 2]  # the last has ties
    sd = sdjax.import_onnx(
        parsed("(float[n] x) => (uint8[n] y, float s, uint8 z)", "y, s, z = DynamicQuantizeLinear(x)", {})
    )
    sd.kernels = False
    cases = [(functools.partial(calls.quantize_dynamically, isa=isa), [x]) for x in arrays]
    for x, one, many in zip(arrays, run(cases, 1), run(cases, 5), strict=True):
        np.testing.assert_equal(one, list(sd.output({"x": x}).values()))
        np.testing.assert_equal(many, one)


@pytest.mark.parametrize("position", range(18))
def test_every_operand_of_an_integer_product_is_checked(best_isa, position):
    shapes = [(3, 5), (5, 4), (), 4, 4, 4, (), (), 4, (3, 4), (), (), (3, 4), (), (), (), (), ()]
    operands = [np.ones(shape, dtype) for shape, dtype in zip(shapes, "BbBbiffffffBbbfffb", strict=True)]
    operands[position] = np.resize(operands[position], 2)
    options = {"windows": Windows(3, 5, 4, 1, Axis(), Axis()), "matrices": 1, "signed": True, "epilogue": Epilogue()}
    with pytest.raises(Exception, match="has the wrong size"):
        calls.integer_product(*operands, isa=best_isa, shape=(3, 4), dtype=np.uint8, **options).block_until_ready()
