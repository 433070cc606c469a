import os

import jax
import numpy as np
import pytest

from sdjax.kernels.native import build, library
from sdjax.lowering.optimize.native import matmul
from sdjax.lowering.optimize.pipeline import Pass, optimise
from sdjax.lowering.optimize.target import Job, Target, noting
from sdjax.lowering.optimize.trace import Trace, flatten


def require(name):
    names, reason = library.available()
    if not names and os.environ.get("SDJAX_REQUIRE_NATIVE"):
        pytest.fail(f"The native kernels are missing: {reason}")
    if name not in names:
        pytest.skip(reason or f"this CPU has no {name}")
    return name


@pytest.fixture(params=list(build.INSTRUCTION_SETS))
def isa(request):
    """Each instruction set that this machine has."""
    return require(request.param)


@pytest.fixture
def best_isa(monkeypatch):
    """The instruction set that graphs use."""
    require("portable")
    if not library.status().instruction_set:
        monkeypatch.setenv("SDJAX_NATIVE", library.available()[0][0])
    return library.status().instruction_set


@pytest.fixture
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@pytest.fixture
def seeds(request):
    return range(300 if request.config.getoption("full") else 24)


@pytest.fixture
def compare(best_isa, monkeypatch):
    """Runs function(*arrays) as it is and optimized, with all but the first `feeds` as weights. Gives the choices.

    Its `trace` is then the optimized program.
    """
    monkeypatch.setattr(Pass, "applies", lambda *_: True)  # so that small operands will do
    monkeypatch.setattr(matmul, "MIN_WORK_PER_MATRIX", 0)

    def run(function, *arrays, feeds=1):
        trace = flatten(jax.make_jaxpr(function)(*arrays), final=True)
        trace = Trace(trace.inputs, trace.equations, trace.outputs, trace.constants, frozenset(trace.inputs[feeds:]))
        with noting() as notes:
            optimized = optimise(trace, Job(Target("cpu", True, kernels=None), final=True))
        run.trace = optimized
        found, expected = jax.jit(lambda *arrays: (optimized(*arrays), trace(*arrays)))(*arrays)
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_allclose(a, b, 1e-5, 2e-6 * np.abs(b).max(where=np.isfinite(b), initial=0) + 1e-30)
        return sorted({name.removeprefix("native ") for name, _ in notes if name.startswith("native ")})

    return run
