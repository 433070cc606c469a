"""What the tests of kernels share."""

import contextlib
import inspect
import re

import jax
import ml_dtypes
import numpy as np

import sdjax

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
TRITON = "__gpu$xla.gpu.triton"
MOSAIC_GPU = "mosaic_gpu_v2"
_CALLS = {"cuda": TRITON, "tpu": "tpu_custom_call"}


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def graph_of(op, arrays, kernels, **attributes):
    """A graph whose results y0, y1, ... are `op` of a placeholder for each of `arrays`, by its parameter's name."""
    sd = sdjax.SameDiff(precision="highest")
    sd.kernels = kernels
    operands = {name: sd.placeholder(name, x.shape, x.dtype) for name, x in arrays.items()}
    results = sd.op(op, **operands, **attributes)
    results = results if isinstance(results, tuple) else [results]
    sd.outputs = [result.rename(f"y{position}") for position, result in enumerate(results)]
    return sd


def implementations(sd, feeds=None, platform=None):
    return {node.implementation for node in sd.explain(feeds, platform=platform).nodes.values()}


def values_and_gradients(sd, feeds):
    """The outputs, and the gradients of the float feeds for fixed random cotangents, from one executable."""
    fn, _ = sd.as_function()
    floats = {name: x for name, x in feeds.items() if x.dtype.kind not in "biu"}

    def run(floats):
        results, back = jax.vjp(lambda floats: fn({}, feeds | floats), floats)
        return results | back({name: normal(*y.shape, seed=9, dtype=y.dtype) for name, y in results.items()})[0]

    return jax.jit(run)(floats)


def assert_close(found, expected, dtype=np.float32):
    """Equal to within the rounding of `dtype`, at the scale of each array's greatest element."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    tolerance = 2e-5 if dtype == np.float32 else 2e-2
    for (path, a), b in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert a.shape == b.shape, path
        atol = tolerance * max(np.abs(b).max(initial=0), 1)
        np.testing.assert_allclose(a, b, rtol=0, atol=atol, equal_nan=False, err_msg=str(path))


def assert_matches_twin(op, arrays, **attributes):
    fast, twin = (graph_of(op, arrays, kernels, **attributes) for kernels in (True, False))
    assert (implementations(fast), implementations(twin)) == ({"kernel"}, {"lax"})
    found, expected = (values_and_gradients(sd, arrays) for sd in (fast, twin))
    assert {name: x.dtype for name, x in found.items()} == {name: x.dtype for name, x in expected.items()}
    assert_close(found, expected, next(iter(arrays.values())).dtype)
    return found


def lowered(function, platform, *args):
    """The StableHLO of a function for a platform that need not be present."""
    named = {"platform": "cuda"} if "platform" in inspect.signature(jax.sharding.AbstractDevice).parameters else {}
    device = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", None, **named)
    mesh = jax.sharding.AbstractMesh((1,), ("x",), (jax.sharding.AxisType.Auto,), abstract_device=device)
    unchecked = [jax.export.DisabledSafetyCheck.custom_call(target) for target in (TRITON, MOSAIC_GPU)]
    with jax.sharding.use_abstract_mesh(mesh) if platform == "cuda" else contextlib.nullcontext():
        exported = jax.export.export(jax.jit(function), platforms=[platform], disabled_checks=unchecked)(*args)
    return exported.mlir_module()


def kernel_calls(function, platform, *args):
    """The names of the compiled kernels that a function calls on a platform."""
    calls = [line for line in lowered(function, platform, *args).splitlines() if "stablehlo.custom_call" in line]
    calls = [line for line in calls if any(target in line for target in _CALLS.values())]
    assert all(_CALLS[platform] in line for line in calls)
    return {re.search(r'\b(?:kernel_)?name = "(\w+)"', line)[1] for line in calls}
