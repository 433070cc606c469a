"""The NumPy rules that the driver runs where sizes depend on data, against each op's cases and against XLA."""

import jax
import numpy as np
import pytest

from sdjax.kernels.native import library
from sdjax.lowering.frame import Frame
from sdjax.lowering.optimize.target import Target
from sdjax.lowering.options import CompileOptions
from sdjax.lowering.plan import make_plan
from sdjax.ops import OPS
from sdjax.ops.numpy_rules import numpy_rule
from sdjax.runtime.host_steps import host_steps, run_on_host
from tests.ops.harness import case as case_of
from tests.ops.test_generic import CASES, assert_results, floats_as, for_cases, reference


def in_numpy(case, arrays, kernels=None):
    """The case's results from host steps alone, or None if one of them declines."""
    sd, results, feeds = case.build(arrays)
    plan = make_plan(sd._graph, [result._value for result in results])
    values = plan.baked | {value: sd._graph.arrays[value] for value in plan.weights}
    values |= {value: feeds[value.name] for value in plan.placeholders}
    options = CompileOptions(target=Target("cpu", True, kernels=kernels))
    frame, measured = Frame(plan, options, None, dict(values), values, {}, driver=print, keeps_numpy=True), {}
    if run_on_host(host_steps(plan.steps, frame), 0, frame, measured) < len(plan.steps):
        return None
    return [frame.array(value) for value in plan.outputs]


def has_rule(case):
    return case.op in OPS and numpy_rule(OPS[case.op], "any") and not case.call


@for_cases(has_rule)
def test_a_rule_gives_what_its_op_does(case, compilations):
    for dtype in (np.float32, np.float64, np.float16)[: 2 + case.half]:
        arrays = floats_as(dtype, case.arrays)
        for kernels in (None, False):
            if (found := in_numpy(case, arrays, kernels)) is not None:
                assert all(type(x) is np.ndarray for x in found)
                assert_results(case, found, reference(case, arrays), arrays)
    assert not compilations


def test_every_rule_takes_some_case():
    cases = [case for case in CASES if has_rule(case) and not OPS[case.op].host]
    taken = {case.op for case in cases if in_numpy(case, case.arrays) is not None}
    assert {case.op for case in cases} - taken <= (set() if library.status().instruction_set else {"roi_align"})


def awkward(rng, *shape):
    return rng.choice(np.float32([np.nan, -np.inf, np.inf, -0.0, 0, 1, 1, 2.5, -3e9, 3e9, 1e19, -300]), shape)


def boxes(rng, *shape):
    """On a coarse grid, so that overlaps often equal a threshold."""
    return np.float32(rng.integers(0, 7, (*shape, 4)))


DRAWS = {
    "cast": lambda rng: (awkward(rng, 40), str(rng.choice(["int32", "uint8", "int64", "uint64"]))),
    "top_k": lambda rng: (awkward(rng, 40), int(rng.choice([0, 7, 40]))),
    "argsort": lambda rng: (awkward(rng, 3, 9), 1),
    "unique_with_counts": lambda rng: (awkward(rng, 30),),
    "unique_slices": lambda rng: (awkward(rng, 60, 2), 0),
    "scatter_elements": lambda rng: (awkward(rng, 4, 3), rng.integers(-4, 4, (6, 1)).repeat(3, 1), awkward(rng, 6, 3)),
    "scatter_slices": lambda rng: (
        awkward(rng, 4, 3, 2),
        rng.integers(rng.choice([-3, 0]), 3, (9, 2)),
        awkward(rng, 9, 2),
    ),
    "gather_nd": lambda rng: (awkward(rng, 4, 3, 2), rng.integers(-3, 3, (5, 2, rng.integers(1, 3)))),
    "gather_elements": lambda rng: (awkward(rng, 4, 3), rng.integers(-3, 3, (rng.integers(1, 5), 5)), 1),
    "pad_axes": lambda rng: (awkward(rng, 4, 3), tuple(rng.integers(0, 3, 4).tolist()), awkward(rng, 1)),
    "non_max_suppression": lambda rng: (boxes(rng, 300), awkward(rng, 300), 200, 0.5, 0.0),
    "non_max_suppression_v3": lambda rng: (boxes(rng, 40), awkward(rng, 40), 20, float(rng.choice([0, 0.25])), 0.0),
    "batched_non_max_suppression": lambda rng: (boxes(rng, 2, 30), awkward(rng, 2, 3, 30), 9, np.array(0.25, "f")),
}


@pytest.mark.sample(3)
@pytest.mark.parametrize("op", DRAWS)
def test_ties_and_special_values_go_as_in_xla(op):
    for seed in range(3):
        case = case_of(op, None, *DRAWS[op](np.random.default_rng(seed)))
        sd, results, feeds = case.build(case.arrays)
        function, weights = sd.as_function(results)
        with jax.enable_x64(True):
            expected = function(weights, feeds)
        for kernels in (None, False):
            for found, result in zip(in_numpy(case, case.arrays, kernels), results, strict=True):
                np.testing.assert_array_equal(found, np.asarray(expected[result.name]), strict=True)


@pytest.mark.parametrize("op", ["reduce_sum", "reduce_mean", "softmax"])
def test_a_long_sum_along_the_first_axis_does_not_drift(op):
    x = np.full((200_000, 2), 0.1, np.float32)
    x[0] = 1
    wide, case = x.astype(np.float64), case_of(op, None, x, axis=0)
    expected = {"reduce_sum": wide.sum(0), "reduce_mean": wide.mean(0), "softmax": np.exp(wide) / np.exp(wide).sum(0)}
    (found,) = in_numpy(case, case.arrays)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected[op], rtol=1e-6)


@pytest.mark.parametrize(
    "case",
    [
        case_of("gather", None, np.ones(3), np.array([3])),
        case_of("gather", None, np.ones((0, 3)), np.array([3]), 1),
        case_of("scatter_slices", None, np.ones(3), np.array([[-4]]), np.ones(1)),
        case_of("gather_nd", None, np.ones((3, 2)), np.array([[0, 2]])),
        case_of("gather_elements", None, np.ones((3, 2)), np.array([[-3]]), 1),
        case_of("div", None, np.array([1]), np.array([0])),
        case_of("roi_align", None, np.ones((1, 1, 2, 2), "f"), np.ones((1, 4), "f"), np.array([1]), (2, 2)),
    ],
    ids=lambda case: case.op,
)
def test_bad_operands_are_left_to_the_op_to_report(case):
    assert in_numpy(case, case.arrays) is None
