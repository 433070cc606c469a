"""Each native kernel against NumPy, on ragged and empty sizes, with NaN and infinity, for each instruction set."""

import functools
import itertools

import jax
import numpy as np
import pytest
from scipy import special

from sdjax.kernels.native import calls, packing
from sdjax.kernels.native.calls import Activation, Axis, Epilogue, Layout, Piece, Windows
from sdjax.kernels.native.library import load

ACTIVATIONS = {
    Epilogue(): lambda x: x,
    Epilogue(Activation.CLIP, 0.0, np.inf): lambda x: np.maximum(x, 0),
    Epilogue(Activation.CLIP, -0.5, 2.0): lambda x: np.clip(x, -0.5, 2),
    Epilogue(Activation.LEAKY_RELU, 0.25): lambda x: np.where(x < 0, x / 4, x),
    Epilogue(Activation.SIGMOID): special.expit,
    Epilogue(Activation.TANH): np.tanh,
    Epilogue(Activation.SILU, 2.0): lambda x: x * special.expit(2 * x),
    Epilogue(Activation.HARD_SIGMOID, 0.25, 0.5): lambda x: np.clip(x / 4 + 0.5, 0, 1),
    Epilogue(Activation.HARD_SWISH, 0.25, 0.5): lambda x: x * np.clip(x / 4 + 0.5, 0, 1),
    Epilogue(Activation.GELU): lambda x: x * special.ndtr(x),
    Epilogue(Activation.GELU_TANH): lambda x: x * special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)),
}


pytestmark = pytest.mark.usefixtures("quiet_numpy")


def pick(rng, *options):
    return options[rng.integers(len(options))]


def normal(rng, *shape, wild=False):
    """If `wild`, a few entries are NaN or infinite."""
    x = rng.standard_normal(shape, np.float32)
    if wild and x.size:
        x.ravel()[rng.integers(x.size, size=3)] = rng.choice([np.nan, np.inf, -np.inf], 3)
    return x


def scattered(rng, x, keep_rows=False):
    """(buffer, layout) for an array of four axes, stored in a random order of axes with gaps between its rows."""
    order = [*rng.permutation(3), 3] if keep_rows else rng.permutation(4)
    buffer = np.pad(x.transpose(order), [(0, 0)] * 3 + [(1, 2)], constant_values=np.nan if x.dtype != bool else 0)
    buffer = np.ascontiguousarray(buffer)
    return buffer, Layout(1, *(np.array(buffer.strides)[np.argsort(order)] // x.itemsize).tolist())


def run(cases, threads=None):
    """Runs a list of (function, operands) in one program, as a machine with that many cores would."""
    with pytest.MonkeyPatch.context() as patch:
        if threads:
            patch.setattr(calls, "call", functools.partial(calls.call, threads=threads))
        program = jax.jit(lambda operands: [case[0](*each) for case, each in zip(cases, operands, strict=True)])
        return jax.device_get(program([case[1] for case in cases]))


def check(cases, tolerance=1e-5):
    """Each case is (function, operands, expected). The result must be the same for any number of threads."""
    for number, (case, one, many) in enumerate(zip(cases, run(cases, 1), run(cases, 5), strict=True)):
        note = f"case {number}: {getattr(case[0], 'keywords', '')}"
        np.testing.assert_allclose(one, case[2], rtol=tolerance, atol=tolerance, err_msg=note)
        np.testing.assert_array_equal(many, one, err_msg=note)


def with_tail(rng, product):
    """A random bias, residual and activation, and what they make of the product."""
    bias, residual = pick(rng, None, normal(rng, product.shape[-1])), pick(rng, None, normal(rng, *product.shape))
    epilogue = pick(rng, *ACTIVATIONS)
    total = product + (0 if bias is None else bias) + (0 if residual is None else residual)
    return (bias, residual), epilogue, ACTIVATIONS[epilogue](total)


def with_whole_tail(rng, product):
    """The same, with a random center, scale and shift, and perhaps the residual after the activation."""
    rows = [pick(rng, None, None, normal(rng, product.shape[-1])) for _ in range(4)]
    residual, epilogue, last = (
        pick(rng, None, normal(rng, *product.shape)),
        pick(rng, *ACTIVATIONS),
        pick(rng, False, True),
    )
    bias, center, scale, shift, added = (
        n if x is None else x for x, n in zip((*rows, residual), (0, 0, 1, 0, 0), strict=True)
    )
    total = (product + bias - center) * scale + shift
    expected = ACTIVATIONS[epilogue](total) + added if last else ACTIVATIONS[epilogue](total + added)
    return (rows[0], residual, *rows[1:]), epilogue._replace(residual_last=last), expected


def matmul_case(isa, seed):
    rng = np.random.default_rng(seed)
    batch = pick(rng, (1, 1), (1, 1), (2, 3))
    rows, columns = pick(rng, 0, 1, 2, 5, 7, 13, 50, 251), pick(rng, 0, 1, 3, 17, 40, 64, 100, 263)
    depth = pick(rng, 0, 1, 7, 33, 64, 530) if batch == (1, 1) else 19
    packed = batch == (1, 1) and seed % 2
    a = normal(rng, *batch, rows, depth, wild=seed % 3 == 0)
    b = normal(rng, *batch, depth, columns, wild=seed % 5 == 0) / np.float32(np.sqrt(depth + 1))
    added, epilogue, expected = with_whole_tail(rng, np.einsum("...ik,...kj", np.float64(a), np.float64(b)))
    (a, a_layout), (stored, b_layout) = scattered(rng, a), scattered(rng, b)
    if packed:
        stored, b_layout = (
            packing.pack_on_host(pick(rng, b[0, 0], b[0, 0].copy("F")), isa=isa, groups=1, winograd=False),
            None,
        )
    options = {"sizes": (*batch, rows, depth, columns), "layouts": (a_layout, b_layout), "epilogue": epilogue}
    return functools.partial(calls.matmul, isa=isa, shape=expected.shape, **options), (a, stored, *added), expected


@pytest.mark.sample(3)
def test_matmul(isa, seeds):
    check([matmul_case(isa, seed) for seed in (*seeds, *range(1000, 1024))])


def test_l1_norm(isa):
    rng = np.random.default_rng(0)
    arrays = [normal(rng, size) for size in (0, 1, 37, 8192, 8193, 300_001)]
    arrays += [np.append(arrays[-1], np.float32(last)) for last in (np.nan, -np.inf)]
    check([(functools.partial(calls.l1_norm, isa=isa), (x,), np.abs(np.float64(x)).sum()) for x in arrays], 1e-6)


def test_a_large_unpacked_matrix(isa):
    rng, cases = np.random.default_rng(0), []
    for rows, transposed in itertools.product((1, 2, 13, 48, 49), (False, True)):
        a, b = normal(rng, rows, 301), normal(rng, 301, 499) / 17
        layouts = Layout(0, 0, 0, 301, 1), Layout(0, 0, 0, 1, 301) if transposed else Layout(0, 0, 0, 499, 1)
        added, epilogue, expected = with_tail(rng, np.float64(a) @ b)
        options = {"shape": (rows, 499), "sizes": (1, 1, rows, 301, 499), "layouts": layouts, "epilogue": epilogue}
        operands = a, b.T.copy() if transposed else b, *added
        cases.append((functools.partial(calls.matmul, isa=isa, **options), operands, expected))
    check(cases)


def test_subnormal_numbers_do_not_depend_on_the_thread(isa):
    a, b = np.full((600, 256), 1e-20, np.float32), np.full((256, 256), 1e-19, np.float32)
    options = {"sizes": (1, 1, 600, 256, 256), "layouts": (Layout(0, 0, 0, 256, 1),) * 2, "epilogue": Epilogue()}
    cases = [(functools.partial(calls.matmul, isa=isa, shape=a.shape, **options), (a, b))]
    assert len(np.unique([run(cases, 1), run(cases, 5)])) == 1


def test_activations_are_accurate_everywhere(isa):
    extremes = np.float32([0, 1e-30, 1e-6, 1e-3, 30, 87, 89, 1e4, 1e12, 3e38, np.inf, np.nan])
    x = np.concatenate([np.linspace(-12, 12, 4001, dtype=np.float32), extremes, -extremes])
    options = {"shape": x.shape, "sizes": (1, 1, 1, 1, x.size), "layouts": (Layout(0, 0, 0, 1, 1),) * 2}
    cases = [
        (functools.partial(calls.matmul, isa=isa, epilogue=each, **options), (np.float32([1]), x))
        for each in ACTIVATIONS
    ]
    for (epilogue, formula), found in zip(ACTIVATIONS.items(), run(cases), strict=True):
        relative = epilogue.activation in (Activation.SIGMOID, Activation.TANH, Activation.SILU)
        np.testing.assert_allclose(
            found, formula(np.float64(x)), 1e-6, 1e-37 if relative else 3e-7, err_msg=str(epilogue)
        )


def random_axis(rng):
    size, kernel, stride = pick(rng, 1, 2, 5, 9, 14), pick(rng, 1, 1, 2, 3, 5), pick(rng, 1, 1, 2, 3)
    dilation, spacing, (before, after) = (
        pick(rng, 1, 1, 2, 7),
        pick(rng, 1, 1, 1, 2),
        pick(rng, (0, 0), (1, 1), (-1, 9), (8, 7)),
    )
    out = ((size - 1) * spacing + before + after - (kernel - 1) * dilation) // stride + 1
    return Axis(size, max(out, 0), kernel, stride, dilation, before, spacing)


def windows_of(x, axes):
    """[batch, height, width, channels] as [batch, out height, kernel height, out width, kernel width, channels]."""
    x = np.pad(np.float64(x), [(0, 0), (0, 1), (0, 1), (0, 0)])
    for position, axis in ((2, axes[1]), (1, axes[0])):
        at = np.arange(axis.out_size)[:, None] * axis.stride + np.arange(axis.kernel) * axis.dilation - axis.padding
        cell, between = np.divmod(at, axis.input_dilation)
        x = x.take(np.where((between == 0) & (cell >= 0) & (cell < axis.size), cell, axis.size), position)
    return x


def convolved(x, w, windows):
    cells = windows_of(x, windows[-2:])
    cells = cells.reshape(*cells.shape[:-1], windows.groups, w.shape[2])
    filters = np.float64(w).reshape(*w.shape[:3], windows.groups, w.shape[3] // windows.groups)
    y = np.einsum("byixjgc,ijcgn->byxgn", cells, filters)
    return y.reshape(*y.shape[:3], w.shape[3])


def convolution_case(isa, seed):
    rng = np.random.default_rng(seed)
    groups, depth, width = pick(
        rng, (1, 3, 20), (1, 16, 70), (3, 17, 5), (2, 1, 16), (1, 530, 3), (1, 0, 4), (1, 70, 9)
    )
    windows = Windows(
        pick(rng, 0, 1, 1, 1, 2, 2), groups * depth, groups * width, groups, random_axis(rng), random_axis(rng)
    )
    x = normal(rng, windows.batch, windows.y.size, windows.x.size, windows.channels, wild=seed % 3 == 0)
    w = normal(rng, groups * width, depth, windows.y.kernel, windows.x.kernel, wild=seed % 5 == 0).transpose(2, 3, 1, 0)
    w /= np.sqrt(w[..., 0].size + 1)
    added, epilogue, expected = with_whole_tail(rng, convolved(x, w, windows))
    if packed := seed % 2 == 0:
        w = packing.pack_on_host(w, isa=isa, groups=groups, winograd=False)
    options = {"shape": expected.shape, "windows": windows, "packed": packed, "epilogue": epilogue}
    return functools.partial(calls.convolution, isa=isa, **options), (x, w, None, *added), expected


@pytest.mark.sample(3)
def test_convolution(isa, seeds):
    check([convolution_case(isa, seed) for seed in seeds])


def signals_case(isa, seed):
    rng = np.random.default_rng(seed)
    channels, width = pick(rng, (0, 4), (3, 20), (16, 70), (130, 9), (530, 3))
    size, kernel, stride, dilation = (pick(rng, *each) for each in ((0, 1, 9, 700), (1, 2, 5), (1, 1, 3), (1, 1, 7)))
    before, after = pick(rng, (0, 0), (2, 2), (-1, 9), (300, 28))
    out = max((size + before + after - (kernel - 1) * dilation - 1) // stride + 1, 0)
    windows = Windows(
        pick(rng, 0, 1, 1, 3), channels, width, 1, Axis(), Axis(size, out, kernel, stride, dilation, before)
    )
    x = normal(rng, windows.batch, 1, size, channels, wild=seed % 3 == 0)
    w = normal(rng, 1, kernel, channels, width, wild=seed % 5 == 0) / np.float32(np.sqrt(kernel * channels + 1))
    prologue, length = pick(rng, *ACTIVATIONS), pick(rng, None, np.int32(rng.integers(-2, size + 3)))
    real = np.arange(size)[:, None] < (size if length is None else length)
    activated = np.where(real, ACTIVATIONS[prologue](np.float64(x)), 0)
    added, epilogue, expected = with_whole_tail(rng, convolved(activated, w, windows))
    options = {"shape": expected.shape, "windows": windows, "epilogues": (prologue, epilogue)}
    packed = packing.pack_on_host(w, isa=isa, groups=1, winograd=False)
    return functools.partial(calls.signals, isa=isa, **options), (x, packed, length, *added), expected


@pytest.mark.sample(3)
def test_a_convolution_of_activated_and_masked_signals(isa, seeds):
    check([signals_case(isa, seed) for seed in seeds])


def random_lines(rng):
    """An axis that is often long enough for tiles that read no padding, in the forms that have code of their own."""
    (kernel, stride), padding = pick(rng, (3, 1), (3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (2, 2)), pick(rng, 0, 1, 3)
    return pick(
        rng,
        random_axis(rng),
        *[Axis(size, (size + 2 * padding - kernel) // stride + 1, kernel, stride, 1, padding) for size in (33, 70)],
    )


@pytest.mark.sample(3)
def test_depthwise_convolution(isa, seeds):
    cases = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        depth = pick(rng, 1, 1, 1, 2, 4, load(isa).vector_size)
        channels = depth * (groups := pick(rng, 1, 7, 32, 50, 115) if depth == 1 else pick(rng, 1, 3, 5))
        across = random_lines(rng)
        square = random_axis(rng)._replace(kernel=across.kernel, stride=across.stride, dilation=1)
        windows = Windows(
            pick(rng, 0, 1, 2, 3), channels, channels, groups, pick(rng, random_axis(rng), square), across
        )
        x = normal(rng, windows.batch, windows.y.size, windows.x.size, channels, wild=seed % 3 == 0)
        w = normal(rng, windows.y.kernel, windows.x.kernel, depth, channels, wild=seed % 5 == 0) / np.float32(depth)
        added, epilogue, expected = with_whole_tail(rng, convolved(x, w, windows))
        options = {"isa": isa, "shape": expected.shape, "windows": windows}
        cases.append((functools.partial(calls.depthwise, epilogue=epilogue, **options), (x, w, *added), expected))
    check(cases)


@pytest.mark.sample(3)
def test_pools_and_means(isa, seeds):
    cases = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        channels, divisor = pick(rng, 1, 7, 32, 83), pick(rng, None, 9.0)
        windows = Windows(pick(rng, 0, 1, 2), channels, channels, channels, random_axis(rng), random_lines(rng))
        x = normal(rng, windows.batch, windows.y.size, windows.x.size, channels, wild=seed % 2)
        cells, real = windows_of(x, windows[-2:]), windows_of(np.ones_like(x), windows[-2:]) > 0
        pooled = cells.sum((2, 4)) / divisor if divisor else cells.max((2, 4), where=real, initial=-np.inf)
        added, epilogue, expected = with_whole_tail(rng, pooled)
        options = {"shape": expected.shape, "windows": windows, "epilogue": epilogue, "divisor": divisor}
        cases.append((functools.partial(calls.pool, isa=isa, **options), (x, *added), expected))
        x = normal(rng, pick(rng, 0, 1, 3), rows := pick(rng, 1, 32, 33, 49, 1100), channels, wild=seed % 2) + 3
        options = {"shape": (len(x), channels), "sizes": x.shape, "divisor": float(rows)}
        cases.append((functools.partial(calls.column_means, isa=isa, **options), (x,), x.mean(1, np.float64)))
    check(cases)


@pytest.mark.sample(3)
def test_blending_along_an_axis(isa, seeds):
    cases = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        outer, old, new, inner = (pick(rng, *sizes) for sizes in ((0, 1, 5), (1, 9), (0, 1, 250), (0, 1, 3, 37, 64)))
        x, weights = normal(rng, outer, old, inner, wild=seed % 2), normal(rng, pick(rng, 0, 1, 2, 7), new)
        places = rng.integers(-1, old + 1, weights.shape, np.int32)
        terms = np.float64(x).take(places, 1, mode="clip") * weights[..., None]
        expected = terms.sum(1, where=((places >= 0) & (places < old))[..., None])
        cases.append((functools.partial(calls.blend, isa=isa, axis=1), (x, places, weights), expected))
    check(cases)


@pytest.mark.sample(3)
def test_a_convolution_and_its_reader_in_bands(isa, seeds):
    def axis(rng, size):
        kernel, stride, dilation, padding = (
            pick(rng, 1, 2, 3),
            pick(rng, 1, 2, 3),
            pick(rng, 1, 2),
            pick(rng, -1, 0, 0, 1, 6),
        )
        return Axis(
            size,
            max((size + 2 * padding - (kernel - 1) * dilation - 1) // stride + 1, 0),
            kernel,
            stride,
            dilation,
            padding,
        )

    cases = []
    for seed in seeds[: len(seeds) // 2]:
        rng = np.random.default_rng(seed)
        batch, channels, divisor = pick(rng, 1, 1, 2), pick(rng, 19, 400), pick(rng, None, 4.0)
        first = Windows(batch, 3, channels, 1, axis(rng, pick(rng, 1, 30, 61)), axis(rng, pick(rng, 9, 30)))
        second = Windows(batch, channels, channels, channels, *(axis(rng, each.out_size) for each in first[4:]))
        if seed % 3 == 0:  # as in a MobileNet
            step = pick(rng, 1, 2)
            y, x = (Axis(each.out_size, -(-each.out_size // step), 3, step, 1, 1) for each in first[4:])
            second = second._replace(y=y, x=x)
        x, w = (
            normal(rng, batch, first.y.size, first.x.size, 3, wild=seed % 2),
            normal(rng, first.y.kernel, first.x.kernel, 3, channels) / 4,
        )
        bias, scale, own = (
            *normal(rng, 2, channels) / 2,
            pick(rng, None, normal(rng, second.y.kernel, second.x.kernel, 1, channels)),
        )
        between = np.tanh((convolved(x, w, first) + bias) * scale)
        cells, real = windows_of(between, second[4:]), windows_of(np.ones_like(between), second[4:]) > 0
        pooled = cells.sum((2, 4)) / divisor if divisor else cells.max((2, 4), where=real, initial=-np.inf)
        added, epilogue, expected = with_whole_tail(rng, pooled if own is None else convolved(between, own, second))
        options = {"windows": (first, second), "epilogues": (Epilogue(Activation.TANH), epilogue), "divisor": divisor}
        operands = (
            x,
            packing.pack_on_host(w, isa=isa, groups=1, winograd=False),
            bias,
            None,
            None,
            scale,
            None,
            own,
            *added,
        )
        cases.append((functools.partial(calls.banded, isa=isa, shape=expected.shape, **options), operands, expected))
    check(cases)


@pytest.mark.sample(3)
def test_assembling_pieces(isa, seeds):
    cases = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        outer = pick(rng, 1, 2), pick(rng, 1, 3), pick(rng, 1, 15, 37, 150)
        widths = [pick(rng, 1, 2, 3, 4, 17, 64, 300) for _ in range(pick(rng, 1, 1, 3))]
        parts = [normal(rng, *outer, width, wild=seed % 2) for width in widths]
        steps = np.cumprod([1, sum(widths), outer[2], outer[1]])[::-1].tolist()
        stored, pieces = [], []
        for part, start in zip(parts, np.cumsum([0, *widths]).tolist(), strict=False):
            buffer, (offset, *strides) = scattered(rng, part)
            stored.append(buffer)
            pieces.append(Piece(offset, start, (1, 1, *part.shape), (0, 0, *strides), (0, 0, *steps)))
        added, epilogue, expected = with_whole_tail(rng, np.concatenate(parts, -1, dtype=np.float64))
        options = {"shape": expected.shape, "columns": sum(widths), "pieces": tuple(pieces), "epilogue": epilogue}
        cases.append((functools.partial(calls.assemble, isa=isa, **options), (*added, *stored), expected))
    check(cases)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offset": 1}, "reaches beyond its buffer"),
        ({"out_offset": 8}, "reaches beyond its buffer"),
        ({"out_offset": 1}, "parts of rows"),
        ({"sizes": (1, 1, 1, 1, 0, 8)}, "out of range"),
    ],
)
def test_pieces_are_checked_against_the_buffers(best_isa, change, message):
    piece = Piece(0, 0, (1, 1, 1, 1, 4, 8), (0, 0, 0, 0, 8, 1), (0, 0, 0, 0, 8, 1))._replace(**change)
    options = {"isa": best_isa, "shape": (4, 8), "columns": 8, "pieces": (piece,), "epilogue": Epilogue()}
    with pytest.raises(Exception, match=message):
        calls.assemble(*[None] * 5, np.zeros((4, 8), np.float32), **options).block_until_ready()


def winograd_case(isa, x, w, padding=1, added=(), epilogue=Epilogue()):  # noqa: B008
    """(function, operands), and the windows."""
    axes = [Axis(size, size + 2 * padding - 2, 3, padding=padding) for size in x.shape[1:3]]
    windows = Windows(len(x), *w.shape[2:], 1, *axes)
    shape = (len(x), axes[0].out_size, axes[1].out_size, w.shape[3])

    def convolve(x, w, *added):
        packed = packing.pack(w, isa=isa), packing.pack(w, isa=isa, winograd=True)
        return calls.convolution(
            x, *packed, *added, isa=isa, shape=shape, windows=windows, packed=True, epilogue=epilogue
        )

    return (convolve, (x, w, *added)), windows


def uses_winograd(isa, w):
    return bool(packing.pack_on_host(w, isa=isa, groups=1, winograd=True)[1])


@pytest.mark.sample(3)
def test_winograd(isa, seeds):
    cases = []
    for seed in seeds[: len(seeds) // 2]:
        rng = np.random.default_rng(seed)
        (channels, filters), padding = pick(rng, (19, 70), (32, 32), (40, 5)), pick(rng, 0, 1, 2)
        x = normal(rng, pick(rng, 1, 2), pick(rng, 2, 3, 8, 11), pick(rng, 3, 6, 13), channels, wild=seed % 2)
        w = normal(rng, 3, 3, channels, filters) / 16
        assert uses_winograd(isa, w)
        added, epilogue, expected = with_whole_tail(rng, convolved(x, w, winograd_case(isa, x, w, padding)[1]))
        cases.append((*winograd_case(isa, x, w, padding, added, epilogue)[0], expected))
    check(cases)


def test_winograd_errs_only_relative_to_each_window(isa):
    rng = np.random.default_rng(0)
    x, w = (
        normal(rng, 1, 16, 16, 32) * np.float32(10.0 ** rng.integers(-15, 15, (16, 16, 1))),
        normal(rng, 3, 3, 32, 32),
    )
    x[0, 3:8, 4:9], x[0, 12, 12] = 0, 3e38
    case, windows = winograd_case(isa, x, w)
    (found,), expected, scale = run([case]), convolved(x, w, windows), convolved(np.abs(x), np.abs(w), windows)
    assert not found[0, 4:7, 5:8].any()
    assert (np.abs(found - expected) <= 2e-6 * scale)[scale < 1e37].all()


def test_winograd_leaves_a_window_with_an_outlier_to_the_direct_method(isa):
    rng = np.random.default_rng(0)
    x, w = normal(rng, 1, 9, 9, 32), normal(rng, 3, 3, 32, 32)
    x[0, 3, 4, 7], w[1, 1, 7] = 1e9, 1e-6
    assert uses_winograd(isa, w)
    case, windows = winograd_case(isa, x, w)
    error = np.abs(run([case])[0] - convolved(x, w, windows))
    assert (error <= 2e-6 * convolved(np.abs(x), np.abs(w), windows)).all()


def test_winograd_is_not_used_on_filters_that_promise_exact_results(isa):
    rng = np.random.default_rng(0)
    x, w = np.float32(rng.integers(0, 2048, (1, 8, 8, 32))), normal(rng, 3, 3, 32, 32)
    whole, causal, faint, infinite = np.float32(rng.integers(1, 30, w.shape)), w.copy(), w.copy(), w.copy()
    causal[2, :, 5], faint[0, 0], infinite[1, 1, 3, 3] = 0, w[0, 0] * 1e-6, np.inf
    assert not any(uses_winograd(isa, each) for each in (whole, causal, faint, infinite))
    case, windows = winograd_case(isa, x, whole)
    np.testing.assert_array_equal(run([case])[0], convolved(x, whole, windows))


def attention_case(isa, seed):
    rng = np.random.default_rng(seed)
    batch, (heads, key_heads) = pick(rng, 1, 2), pick(rng, (1, 1), (3, 3), (4, 2))
    queries, keys = pick(rng, 0, 1, 1, 2, 7, 53), pick(rng, 1, 5, 16, 70, 131, 300)
    depth, value_depth = pick(rng, (32, 32), (5, 19), (64, 80), (0, 3))
    q, k = normal(rng, batch, heads, queries, depth, wild=seed % 4 == 0), normal(rng, batch, key_heads, keys, depth)
    v = normal(rng, batch, key_heads, keys, value_depth, wild=seed % 5 == 0)
    mask = pick(rng, None, normal(rng, batch, heads, queries, keys))
    keep, fill = pick(rng, None, rng.random((batch, heads, queries, keys)) < 0.7), pick(rng, -np.inf, -1e9)
    guarded = pick(rng, True, False)
    scores = np.einsum("bhqd,bhkd->bhqk", np.float64(q), k.repeat(heads // key_heads, 1)) / 4
    if mask is not None:
        mask[0, 0, :1] = -np.inf
        scores += mask
    if keep is not None:
        keep[0, -1, -1:] = False
        scores = np.where(keep, scores, fill)
    length, zeroes_nan = pick(rng, None, np.int32(rng.integers(keys) + 1)), pick(rng, True, False)
    weights = np.exp((scores := scores[..., :length]) - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    weights[(scores == -np.inf).all(-1) & guarded] = 0
    weights[np.isnan(weights) & zeroes_nan] = 0
    expected = np.einsum("bhqk,bhkd->bqhd", weights, v[:, :, :length].repeat(heads // key_heads, 1))
    stored = [
        (None, None) if x is None else scattered(rng, x, x is not k and x is not v) for x in (q, k, v, mask, keep)
    ]
    out = Layout(0, queries * heads * value_depth, value_depth, heads * value_depth, 1)
    options = {"sizes": (batch, heads, key_heads, queries, keys, depth, value_depth), "shape": expected.shape}
    options |= {"layouts": (*(layout for _, layout in stored), out), "fill": fill, "guarded": guarded}
    return (
        functools.partial(calls.attention, isa=isa, scale=0.25, zeroes_nan=zeroes_nan, **options),
        [*(x for x, _ in stored), length],
        expected,
    )


@pytest.mark.sample(3)
def test_attention(isa, seeds):
    check([attention_case(isa, seed) for seed in seeds])


@pytest.mark.sample(3)
def test_softmax_and_normalization(isa, seeds):
    cases = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        x = normal(rng, pick(rng, 0, 1, 9, 60), columns := pick(rng, 1, 3, 16, 49, 384, 2100), wild=seed % 2) * 3 + 5
        x[8:9] = -np.inf
        wide = np.float64(x)
        exponentials = np.exp(wide - wide.max(-1, keepdims=True))
        cases.append(
            (functools.partial(calls.softmax, isa=isa), (x,), exponentials / exponentials.sum(-1, keepdims=True))
        )
        centered, gain, bias = pick(rng, True, False), *(pick(rng, None, normal(rng, columns)) for _ in range(2))
        wide -= wide.mean(-1, keepdims=True) if centered else 0
        expected = wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 0.01) * (1 if gain is None else gain)
        normalize = functools.partial(calls.normalize, isa=isa, epsilon=0.01, centered=centered)
        cases.append((normalize, (x, gain, bias), expected + (0 if bias is None else bias)))
    check(cases)


def group_norm_case(isa, rng, wild):
    batch, rows, groups, width = pick(rng, 0, 1, 3), pick(rng, 7, 130, 700), pick(rng, 1, 5, 32), pick(rng, 1, 3, 16)
    x = normal(rng, batch, rows, groups, width, wild=wild) + np.linspace(3, 6, rows, dtype=np.float32)[:, None, None]
    gain, bias, wide = normal(rng, groups, 1), normal(rng, groups, 1), np.float64(x)
    y = (wide - wide.mean((1, 3), keepdims=True)) / np.sqrt(wide.var((1, 3), keepdims=True) + 0.01) * gain + bias
    tail, epilogue, expected = with_whole_tail(rng, y.reshape(shape := (batch, rows, groups * width)))
    function = functools.partial(calls.group_norm, isa=isa, shape=shape, epsilon=0.01, epilogue=epilogue)
    return function, (x.reshape(shape), gain, bias, *tail), expected


def gate_case(isa, rng, wild):
    shape = 1, 1, pick(rng, 0, 1, 7, 300), pick(rng, 1, 17, 64, 2100)
    arrays, activations = normal(rng, 2, *shape, wild=wild), (pick(rng, *ACTIVATIONS), pick(rng, *ACTIVATIONS))
    operands, layouts = zip(*(scattered(rng, x, keep_rows=True) for x in arrays), strict=True)
    a, b = (ACTIVATIONS[each](np.float64(x)) for each, x in zip(activations, arrays, strict=True))
    return (
        functools.partial(calls.gate, isa=isa, shape=shape, layouts=layouts, activations=activations),
        operands,
        a * b,
    )


def lookup_case(isa, rng, wild):
    table = normal(rng, rows := pick(rng, 0, 1, 40), pick(rng, 1, 17, 200), wild=wild)
    places = rng.integers(-2, rows + 2, (2, pick(rng, 0, 3, 900)), np.int32)
    expected = np.pad(table, [(2, 2), (0, 0)], constant_values=7)[places + 2]
    return functools.partial(calls.look_up, isa=isa, fill=7.0), (table, places), expected


def top_k_case(isa, rng, wild):
    x = normal(rng, pick(rng, 0, 1, 300), columns := pick(rng, 1, 17, 500), wild=wild).round(1)
    k = min(columns, pick(rng, 1, 5, 128))
    return lambda x: jax.numpy.stack(calls.top_k(x, isa=isa, k=k), dtype="f4"), (x,), np.stack(jax.lax.top_k(x, k))


@pytest.mark.sample(1)
@pytest.mark.parametrize("case", [group_norm_case, gate_case, lookup_case, top_k_case])
def test_kernels_on_rows(isa, seeds, case):
    check([case(isa, np.random.default_rng(seed), wild=seed % 2) for seed in seeds[::3]], tolerance=3e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sizes": (1, 1, 4, 5, 4)}, "a reaches beyond its buffer"),
        ({"sizes": (1, 1, 3, 4, 4)}, "the result has the wrong size"),
        ({"sizes": (1, 1, 4, -4, 4)}, "out of range"),
        ({"sizes": (2**62, 4, 4, 4, 4)}, "out of range"),
        ({"layouts": (Layout(-1, 0, 0, 4, 1), None)}, "out of range"),
        ({"layouts": (Layout(0, 0, 0, 4, 1), None)}, "b has the wrong size"),
        ({"tail": [np.zeros(3, np.float32)]}, "the bias has the wrong size"),
        ({"tail": [None, np.zeros(16, np.int32)]}, "the residual has the wrong dtype"),
        ({"tail": [None, None, None, np.zeros(3, np.float32)]}, "the scale has the wrong size"),
    ],
)
def test_sizes_are_checked_against_the_buffers(best_isa, change, message):
    x = np.zeros((4, 4), np.float32)
    options = {
        "shape": (4, 4),
        "sizes": (1, 1, 4, 4, 4),
        "layouts": (Layout(0, 0, 0, 4, 1),) * 2,
        "epilogue": Epilogue(),
    }
    options |= change
    with pytest.raises(Exception, match=message):
        calls.matmul(x, x, *options.pop("tail", ()), isa=best_isa, **options).block_until_ready()
