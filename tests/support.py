"""Helpers that several test files share."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import sdjax

OPT_IN = {"large", "torch", "tensorflow", "java"}  # marks of the tests that run only if -m names them
marks_in_force = None  # the names of the running test's marks, which conftest.py sets
needs_newest_onnx = pytest.mark.skipif(
    onnx.defs.onnx_opset_version() < 29, reason="an older onnx lacks these cases, or its reference has them wrong"
)


def missing(reason):
    """Skip for want of a model that anyone can get, unless this is CI, which must have it."""
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def _require_mark(*names):
    """`make test` must need neither the network nor the corpus, so it leaves out the tests with these marks."""
    assert marks_in_force is None or marks_in_force & {*names, *OPT_IN}, f"mark this test with {names[0]}"


def every(step, cases):
    """Parameters of which `make test` takes the first and then one in `step`. A tuple is several arguments."""
    rows = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*row, marks=[pytest.mark.full] * bool(n % step)) for n, row in enumerate(rows)]


def corpus_folder():
    return Path(os.environ.get("SDJAX_CORPUS", Path(__file__).parents[2] / "shared" / "data"))


def corpus(name):
    """A file of the test corpus."""
    _require_mark("corpus")
    path = corpus_folder() / name
    if not path.exists():
        pytest.skip(f"the test corpus has no {name}; point SDJAX_CORPUS at it")
    return path


def downloaded(repository, file):
    """A file from Hugging Face, or from the cache of earlier downloads."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    _require_mark("download", "notebook")
    if isinstance(cached := try_to_load_from_cache(repository, file), str):
        return cached
    try:
        return hf_hub_download(repository, file)
    except Exception as error:
        missing(f"cannot download {file} of {repository}: {error}")


def program(module, *arguments, environment=None, **options):
    """A process that runs a module of the tests, on the CPU."""
    command = [sys.executable, "-u", "-m", module, *map(str, arguments)]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", **(environment or {})}
    return subprocess.Popen(command, cwd=Path(__file__).parents[1], env=environment, **options)


def central_difference(function, x, step=1e-6):
    """The gradient of a scalar NumPy function, element by element."""
    x = np.array(x, np.float64)
    gradient = np.zeros_like(x)
    for index in np.ndindex(x.shape):
        offset = np.zeros_like(x)
        offset[index] = step
        gradient[index] = (function(x + offset) - function(x - offset)) / (2 * step)
    return gradient


def classifier(features=4, classes=3, dtype="float32", **options):
    """A linear classifier with the tensors x, y, w, b, logits and loss."""
    sd = sdjax.SameDiff(**options)
    x = sd.placeholder("x", (None, features), dtype)
    y = sd.placeholder("y", (None,), "int32")
    w = sd.var("w", shape=(features, classes), init="xavier", dtype=dtype)
    b = sd.var("b", shape=(classes,), dtype=dtype)
    logits = (x @ w + b).rename("logits")
    sd.set_loss_variables(sd.loss.sparse_softmax_cross_entropy(logits, y).mean(name="loss"))
    return sd


def network(dropout=0.25, **options):
    """A classifier like `classifier`, with a hidden layer, batch norm and dropout, and also hidden and probs."""
    sd = sdjax.SameDiff(**options)
    x, y = sd.placeholder("x", (None, 4)), sd.placeholder("y", (None,), "int32")
    statistics = sd.zero("mean", 8), sd.one("variance", 8)
    scale, shift = sd.var("gamma", np.ones(8, np.float32)), sd.var("beta", shape=(8,))
    normalised = sd.nn.batch_norm(
        x @ sd.var("w0", shape=(4, 8), init="xavier"), *statistics, scale, shift, axis=1, decay=0.9
    )
    hidden = sd.nn.dropout(sd.math.tanh(normalised), rate=dropout, name="hidden")
    logits = (hidden @ sd.var("w", shape=(8, 3), init="xavier") + sd.var("b", shape=(3,))).rename("logits")
    sd.nn.softmax(logits, name="probs")
    sd.set_loss_variables(sd.loss.sparse_softmax_cross_entropy(logits, y).mean(name="loss"))
    return sd


def variables_of(sd):
    """The stored tensors, but for literals, by name."""
    return {v.name: v.value for v in sd.variables if v._value.stored and not v._value.inline}


def assert_close(actual, expected, tolerance=2e-5):
    """Compare two dicts of arrays."""
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, rtol=tolerance, atol=tolerance, err_msg=name)


def batches(count=4, size=8, features=4, classes=3, seed=0):
    rng = np.random.default_rng(seed)
    return [
        (rng.normal(size=(size, features)).astype(np.float32), rng.integers(0, classes, size, dtype=np.int32))
        for _ in range(count)
    ]
