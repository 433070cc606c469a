"""Element-wise ops, conditions, random ops and checks."""

import math
from typing import Any

import numpy as np

from sdjax.importers.samediff.entries import member
from sdjax.importers.samediff.reading import Reading, reads
from sdjax.ir.dtypes import BOOL, INT64, as_dtype, is_float
from sdjax.ir.graph import Value
from sdjax.ops.conditions import EPSILON, Condition

# The conditions, by Java's numbers. 10, which compares a magnitude for equality, is none of ours.
_CONDITIONS = dict(
    enumerate(
        str.split(
            "eps_equals eps_not_equals less_than greater_than less_than_or_equal greater_than_or_equal abs_less_than "
            "abs_greater_than is_infinite is_nan abs_equals not_equals abs_greater_than_or_equal "
            "abs_less_than_or_equal is_finite not_finite"
        )
    )
)


@reads("floordiv")
def _floor_div(n: Reading) -> Any:
    """On integers it truncates."""
    return n.plain() if is_float(n.dtype) else n.call("truncate_div", *n.inputs)


@reads("truncatediv")
def _truncate_div(n: Reading) -> Any:
    """On floats it truncates the operands too."""
    whole = [n.call("cast", x, "int32") if is_float(n.dtype) else x for x in n.inputs]
    return n.call("cast", n.call("truncate_div", *whole), n.dtype)


@reads("precise_gelu")
def _precise_gelu(n: Reading) -> Any:
    """The constant is cubed along with x."""
    x = n.as_result(0)
    inner = n.call("mul", n.call("add", x, n.call("cube", n.call("mul", x, 0.044715))), math.sqrt(2 / math.pi))
    return n.call("mul", n.call("mul", x, 0.5), n.call("add", n.call("tanh", inner), 1))


@reads("prelu")
def _prelu(n: Reading) -> Any:
    """Axes that count from the end start at 0."""
    return n.plain(shared_axes=[axis if axis > 0 else axis - 1 for axis in n.node.ints])


@reads("not")
def _not(n: Reading) -> Any:
    return n.call("numeric_not", n.inputs[0], n.real(0))


@reads("old_assign")
def _old_assign(n: Reading) -> Any:
    return n.call("assign", n.inputs[0], n.inputs[-1])


@reads("cyclic_shift_bits", "cyclic_rshift_bits")
def _rotate(n: Reading) -> Any:
    """The part that moves right keeps its sign."""
    x, shift = n.inputs[0], n.inputs[1] if len(n.inputs) > 1 else n.node.ints[0]
    width = 8 * n.dtype.itemsize
    rest = n.call("floor_mod", n.call("sub", width, shift), width)
    left, right = (shift, rest) if n.node.op == "cyclic_shift_bits" else (rest, shift)
    return n.call("bitwise_or", n.call("left_shift", x, left), n.call("right_shift", x, right))


@reads("bits_hamming_distance")
def _hamming(n: Reading) -> Any:
    """It counts in 64 bits, sign extension included."""
    return n.call("bits_hamming_distance", *(n.call("cast", x, INT64) for x in n.inputs))


@reads("Where", "where_np")
def _where(n: Reading) -> Any:
    condition = n.inputs[0] if n.input_dtypes[0] == BOOL else n.call("cast", n.inputs[0], BOOL)
    if len(n.inputs) == 3:
        chosen = (n.as_result(1), n.as_result(2))
        if n.node.op == "Where":
            return n.call("select", condition, *chosen)
        return n.call("where", condition, *chosen[::-1])  # as NumPy's putmask
    coordinates = n.call("argwhere", condition)
    return coordinates if n.node.op == "Where" else n.build("unstack", coordinates, 1, len(n.dtypes))


def _tested(n: Reading, value: float, epsilon: float, mode: float) -> tuple[Value, Condition]:
    """The first input and the condition, whose value Java casts to the input's dtype."""
    x, kind = n.inputs[0], member(_CONDITIONS, mode, "condition")  # type: ignore[arg-type]
    if not is_float(n.input_dtypes[0]) and math.isfinite(value):
        value = int(value)
    return (
        (n.call("abs", x), Condition("equals", value)) if kind == "abs_equals" else (x, Condition(kind, value, epsilon))
    )


@reads("match_condition_transform")
def _match(n: Reading) -> Any:
    return n.call("match_condition", *_tested(n, *n.node.floats))


@reads("match_condition", "first_index", "last_index")
def _find(n: Reading) -> Any:
    op = "match_condition_count" if n.node.op == "match_condition" else n.node.op
    return n.call(op, *_tested(n, *n.node.floats), **n.reduced())


@reads("car", "cas")
def _replace(n: Reading) -> Any:
    value, replacement, epsilon, mode = n.node.floats
    if n.node.op == "cas" and len(n.inputs) == 2:  # this form tests the second tensor
        n.inputs.reverse()
        return n.call("where", n.call("match_condition", *_tested(n, value, epsilon, mode)), *n.inputs)
    new = n.inputs[1] if n.node.op == "car" else np.array(replacement).astype(n.dtype)
    return n.call("where", n.call("match_condition", *_tested(n, value, epsilon, mode)), new, n.inputs[0])


@reads("choose")
def _choose(n: Reading) -> Any:
    return n.build("choose", *_tested(n, n.real(0), EPSILON, n.node.ints[0]), n.input(1))


@reads("distribution_uniform", "distribution_gaussian", "distribution_lognormal", "distribution_truncated")
@reads("distribution_bernoulli", "distribution_binomial")
def _distribution(n: Reading) -> Any:
    """Some declare float64 whatever they give."""
    stated = str(n.node.properties.get("dataType"))
    n.dtypes[0] = as_dtype(stated) if stated in ("HALF", "FLOAT") else n.dtype
    return n.plain(shape=n.inputs[0] if n.inputs else n.node.properties.get("shape") or ())


@reads("dropout", "dropout_inverted")
def _dropout(n: Reading) -> Any:
    """It drops in inference too, and only the inverted op rescales."""
    x, keep = n.inputs[0], n.node.floats[0]
    kept = n.call("mul", x, n.call("bernoulli_of_shape", n.call("shape_of", x), keep, n.dtype))
    return kept if n.node.op == "dropout" else n.call("div", kept, keep)


@reads("noop")
def _nothing(n: Reading) -> Any:
    return n.call("fill", (), n.dtype, 0)


@reads("identity_n")
def _identities(n: Reading) -> Any:
    return [n.call("identity", x) for x in n.inputs]


def _message(n: Reading) -> str:
    texts = (array for array in map(n.known, n.inputs[1:]) if array is not None and array.dtype == object)
    return " ".join(text for array in texts for text in array.flat if text)


@reads("check_numerics")
def _check_numerics(n: Reading) -> Any:
    return n.call("check_numerics", n.inputs[0], _message(n))


@reads("merge")
def _loose_merge(n: Reading) -> Any:
    failure = n.call("require_true", n.call("fill", (), BOOL, False), "the file does not record which branch to take")
    return n.call("where", failure, *n.inputs)


@reads("ExternalErrorsFn")
def _external_errors(n: Reading) -> Any:
    """It only marks where Java's backward pass starts."""
    return n.call(
        "require_true", n.call("fill", (), BOOL, False), "it has no value; use calculate_gradients(cotangents=)"
    )


@reads("Assert")
def _assert(n: Reading) -> Any:
    n.flow.check(held := n.call("require_true", n.inputs[0], _message(n)))
    return held
