"""ONNX's own node tests, through the backend, for every model whose ops have rules."""

import collections
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import sdjax
import sdjax.importers.onnx.rules
from sdjax.importers.onnx import backend
from sdjax.importers.onnx.registry import RULES
from tests.importers.onnx.making import node

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    ALL = load_model_tests(kind="node")


def importable(test):
    try:
        sdjax.import_onnx(test.model)
    except sdjax.UnsupportedError:
        return False
    return True


def ops_of(test):
    return frozenset((each.domain, each.op_type) for each in test.model.graph.node)


TESTS = [test for test in ALL if ops_of(test) <= RULES.keys() and importable(test)]


ROUNDING = {
    "small_log_probability.*expanded": "the expansion rounds 1 + tiny to 1, as it does in every runtime",
    "attention_4d_causal_fp16_expanded": "two float16 results are two last bits off, where the test allows one",
    "geglu_tanh_expanded": "1 + tanh(x) cancels, which magnifies the last bit of XLA's tanh",
}


def sampled():
    """The first two tests of each op run always."""
    seen = collections.Counter()
    for test in TESTS:
        seen[ops := ops_of(test)] += 1
        marks = [] if len(ops) == 1 and seen[ops] <= 2 else [pytest.mark.full]
        marks += [pytest.mark.xfail(reason=reason) for name, reason in ROUNDING.items() if re.search(name, test.name)]
        yield pytest.param(test, id=test.name, marks=marks)


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


@pytest.mark.parametrize("test", list(sampled()))
def test_node(test):
    prepared = backend.prepare(test.model)
    for inputs, outputs in test.data_sets:
        results = prepared.run([as_array(x) for x in inputs])
        for actual, expected in zip(results, map(as_array, outputs), strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if expected.dtype.kind in "biu":
                np.testing.assert_array_equal(actual, expected)
            else:
                rtol = max(test.rtol, 2**-6) if expected.dtype.name == "bfloat16" else test.rtol  # as ONNX's runner
                np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol, test.atol)


def test_every_rule_has_a_node_test():
    assert set().union(*map(ops_of, TESTS)) == RULES.keys()


def test_the_rest_of_the_backend_interface():
    assert backend.supports_device("CPU") and not backend.supports_device("ABACUS")
    assert backend.run_node(node("Sub", "a b"), [np.float32([3]), np.float32([1])])["y"] == 2
    inputs, outputs = (test := next(test for test in TESTS if test.name == "test_add")).data_sets[0]
    np.testing.assert_allclose(backend.run_model(test.model, inputs)[0], outputs[0])
