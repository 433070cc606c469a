import numpy as np

from tests.ops.harness import array, case, floats

ARGS, VARS = "fake_quant_with_min_max_args", "fake_quant_with_min_max_vars"
CHANNELS = "fake_quant_with_min_max_vars_per_channel"
BEYOND = array([[-9, 8], [7, -8]])


def quantized(x, low, high, count=256):
    """The nearest of `count` levels: the run of multiples of the step that has 0 in it and starts nearest `low`."""
    step = (high - low) / (count - 1)
    start = min(range(1 - count, 1), key=lambda multiple: abs(multiple * step - low))
    levels = step * np.arange(start, start + count)
    return levels[abs(x[..., None] - levels).argmin(-1)]


def per_channel(x, low, high, count=256):
    return np.stack([quantized(x[..., c], low[c], high[c], count) for c in range(len(low))], -1)


# The gradient passes straight through the steps, so finite differences can only check it beyond the range.
CASES = [
    case(ARGS, lambda x: quantized(x, -1, 1.5, 8), floats(3, 4), -1, 1.5, num_bits=3).but(gradient=False),
    case(ARGS, lambda x: quantized(x, 0.5, 2, 3), floats(9), 0.5, 2, num_bits=2, narrow_range=True).but(gradient=False),
    case(ARGS, lambda x: quantized(x, -6, 6, 255), BEYOND, narrow_range=True),
    case(VARS, quantized, floats(3, 4), array(-0.7), array(1.2)).but(gradient=False),
    case(VARS, quantized, BEYOND, array(-3), array(-1)).but(gradient=(0,)),
    case(VARS, lambda x, low, high: 0 * x, floats(3), array([0]), array([0])).but(gradient=False),
    case(CHANNELS, lambda *a: per_channel(*a, 16), floats(5, 2), array([-1, 0]), array([1.5, 1]), num_bits=4).but(
        gradient=False
    ),
    case(CHANNELS, per_channel, BEYOND, array([-1, 0]), array([1.5, 1])).but(gradient=(0,)),
]
