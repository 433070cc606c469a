"""Running a TFLite file in LiteRT and in sdjax."""

import numpy as np

import sdjax


def interpreter(data, feeds, xnnpack=False, **options):
    """LiteRT's own kernels, or XNNPACK's, after one run. `feeds` are by position."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    lite = Interpreter(model_content=data, experimental_op_resolver_type=kernels, **options)
    pairs = [(each["index"], feed) for each, feed in zip(lite.get_input_details(), feeds, strict=True)]
    for index, feed in pairs:
        lite.resize_tensor_input(index, feed.shape)
    lite.allocate_tensors()
    for index, feed in pairs:
        lite.set_tensor(index, feed)
    lite.invoke()
    return lite


def both(data, feeds, reference=None, xnnpack=False, **options):
    """For each output, sdjax's array and LiteRT's details, with its array as "value". It may run a `reference`."""
    lite, sd = interpreter(reference or data, feeds, xnnpack), sdjax.load(data, **options)
    named = {each["name"]: feed for each, feed in zip(lite.get_input_details(), feeds, strict=True)}
    outputs = lite.get_output_details()
    found = sd.output(named, [each["name"] for each in outputs])
    return [
        (np.asarray(x), each | {"value": lite.get_tensor(each["index"])})
        for x, each in zip(found.values(), outputs, strict=True)
    ]


def assert_same(data, feeds, tolerance=2e-5, xnnpack=False):
    """Codes may differ by one."""
    for found, details in both(data, feeds, xnnpack=xnnpack):
        wanted = details["value"]
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind in "fc":
            np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_allclose(found.astype(int), wanted.astype(int), 0, int(details["quantization"][0] > 0))
