"""ONNX's own node tests, through the backend: one for each op by default, and all of them with --full."""

import os
import pickle
import re
import warnings
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from sdjax.importers.onnx import backend
from tests.importers.onnx.making import node
from tests.support import needs_newest_onnx


def node_tests():
    """onnx computes them on each import, which takes seconds, so they are kept beside pytest's cache."""
    cache = Path(__file__).parents[3] / ".pytest_cache" / f"onnx-{onnx.__version__}-numpy-{np.__version__}.pickle"
    if not cache.exists():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tests = collect_testcases(None)
        cache.parent.mkdir(exist_ok=True)
        (partial := cache.with_suffix(f".{os.getpid()}")).write_bytes(pickle.dumps(tests))
        partial.replace(cache)
    return pickle.loads(cache.read_bytes())


TESTS = node_tests()
XFAILS = dict(
    line.split(": ", 1)
    for path in sorted(Path(__file__).with_name("xfails").glob("*.txt"))
    for line in path.read_text().splitlines()
    if line and not line.startswith("#")
)


def cases():
    """Each is named for its test and its op, as in `test_abs-Abs-`, so that `-k=-Abs-` selects an op's."""
    seen = set()
    for test in TESTS:
        reasons = [reason for pattern, reason in XFAILS.items() if re.fullmatch(pattern, test.name)]
        marks = [pytest.mark.xfail(reason=reasons[0])] if reasons else []
        ops = {each.op_type for each in test.model.graph.node} - {"Constant"} or {"Constant"}
        label = "" if "_expanded" in test.name else "".join(f"-{op}-" for op in sorted(ops))
        if reasons or not label or ops <= seen:
            marks.append(pytest.mark.full)
        else:
            seen |= ops
        yield pytest.param(test, id=test.name + label, marks=marks)


def plain(value):
    if isinstance(value, list):
        return [plain(each) for each in value]
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def assert_matches(actual, expected, rtol, atol):
    if expected is None:
        assert actual is None
    elif isinstance(expected, list):
        assert isinstance(actual, list | tuple)
        for pair in zip(actual, expected, strict=True):
            assert_matches(*pair, rtol, atol)
    elif expected.dtype.kind in "OU":
        assert (actual.dtype, actual.shape, actual.tolist()) == (object, expected.shape, expected.tolist())
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, expected)
        else:
            rtol = max(rtol, 2**-6) if expected.dtype.name == "bfloat16" else rtol  # as ONNX's runner
            wide = np.complex128 if expected.dtype.kind == "c" else np.float64
            with np.errstate(invalid="ignore"):  # signalling NaNs
                np.testing.assert_allclose(actual.astype(wide), expected.astype(wide), rtol, atol)


@pytest.mark.sample(4)
@pytest.mark.parametrize("test", list(cases()))
def test_node(test, bounded_caches):
    prepared = backend.prepare(test.model)
    for inputs, outputs in test.data_sets:
        assert_matches(prepared.run(plain(list(inputs))), plain(list(outputs)), test.rtol, test.atol)


@pytest.fixture
def bounded_caches(request):
    """JAX's caches keep executables alive, and a process can map only so many."""
    yield
    if request.node.callspec.indices["test"] % 300 == 299:
        jax.clear_caches()


@needs_newest_onnx
def test_every_known_failure_is_a_test():
    assert [pattern for pattern in XFAILS if not any(re.fullmatch(pattern, test.name) for test in TESTS)] == []


def test_the_rest_of_the_backend_interface():
    assert backend.supports_device("CPU") and not backend.supports_device("ABACUS")
    assert backend.run_node(node("Sub", "a b"), [np.float32([3]), np.float32([1])])["y"] == 2
    inputs, outputs = (test := next(test for test in TESTS if test.name == "test_add")).data_sets[0]
    np.testing.assert_allclose(backend.run_model(test.model, inputs)[0], outputs[0])
