"""Element-wise primitives, reductions, sorting and random bits."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from sdjax.importers.jax.translation import RANDOM_ADVICE, JaxBuilder, Seed, ints, is_open, rule
from sdjax.importers.rule_tables import calling
from sdjax.ir.dtypes import BOOL, INT64, is_float
from sdjax.ir.graph import Value
from sdjax.ops import OPS

_SAME_NAME = (
    "neg sign floor ceil square sqrt rsqrt exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh "
    "atanh erf erfc lgamma digamma is_finite stop_gradient"
)
_UNARY = {name: name for name in _SAME_NAME.split()} | {"logistic": "sigmoid", "erf_inv": "erfinv"}
_BINARY = {name: name for name in ("add", "sub", "eq", "lt", "gt", "atan2", "igamma", "igammac", "polygamma")}
_BINARY |= {"add_any": "add", "max": "maximum", "min": "minimum", "ne": "neq", "le": "lte", "ge": "gte"}

for _count, _table in enumerate((_UNARY, _BINARY), 1):
    for _primitive, _op in _table.items():
        rule(_primitive)(calling(_op, _count))


@rule("mul pow")
def product(b: JaxBuilder, x: Value, y: Value) -> Value:
    return b(b.equation.primitive.name, b.converted(x, 0), b.converted(y, 1))


@rule("div rem")
def divide(b: JaxBuilder, x: Value, y: Value) -> Value:
    op = "div" if b.equation.primitive.name == "div" else "fmod"
    if b.dtype.kind not in "iu" or ((known := b.known(y)) is not None and known.all()):
        return b(op, x, y)
    # The ops refuse to divide an integer by 0, but in JAX a later `where` may discard the result.
    is_zero = b("eq", y, 0)
    result = b(op, x, b("where", is_zero, b.constant(1, b.dtype), y))
    return b("where", is_zero, b.constant(~np.zeros((), b.dtype)) if op == "div" else x, result)


@rule("abs")
def absolute(b: JaxBuilder, x: Value) -> Value:
    if not is_float(b.dtype_of(0)):
        return b("abs", x)
    # JAX's slope at 0 is 1, and that of the op is 0.
    return b("add", b("abs", x), b("where", b("eq", x, 0), x, 0))


@rule("exp2")
def exp2(b: JaxBuilder, x: Value) -> Value:
    return b("pow", b.constant(2, b.dtype), x)


@rule("log2")
def log2(b: JaxBuilder, x: Value) -> Value:
    return b("div", b("log", x), math.log(2))


@rule("cbrt")
def cbrt(b: JaxBuilder, x: Value) -> Value:
    return b("mul", b("sign", x), b("pow", b("abs", x), 1 / 3))


@rule("lt_to le_to")
def sorts_before(b: JaxBuilder, x: Value, y: Value) -> Value:
    """The order of `searchsorted`, which has made zeros and NaNs canonical. NaN is last."""
    strict = b.equation.primitive.name == "lt_to"
    before = b("lt" if strict else "lte", x, y)
    if not is_float(b.dtype_of(0)):
        return before
    before = b("logical_or", before, b("is_nan", y))
    return b("logical_and", before, b("logical_not", b("is_nan", x))) if strict else before


@rule("one_minus_square")
def one_minus_square(b: JaxBuilder, x: Value) -> Value:
    return b("mul", b("sub", 1, x), b("add", 1, x))


@rule("fma fmuladd")
def multiply_add(b: JaxBuilder, x: Value, y: Value, z: Value) -> Value:
    return b("add", b("mul", x, y), z)


@rule("polynomial")
def polynomial(b: JaxBuilder, x: Value, *coefficients: Value) -> Value:
    result = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = multiply_add(b, result, x, coefficient)
    return result


@rule("integer_pow")
def integer_pow(b: JaxBuilder, x: Value, *, y: int) -> Value:
    if y == 0:
        return b("ones_like", x)
    result = x
    for bit in f"{abs(y):b}"[1:]:
        result = b("mul", result, result)
        result = b("mul", result, x) if bit == "1" else result
    return result if y > 0 else b("reciprocal", result)


@rule("round")
def rounded(b: JaxBuilder, x: Value, *, rounding_method: Any) -> Value:
    return b("round", x, half_to_even=rounding_method.name == "TO_NEAREST_EVEN")


@rule("clamp")
def clamp(b: JaxBuilder, low: Value, x: Value, high: Value) -> Value:
    raised = b("where", b("lte", x, low), low, x)
    return b("where", b("gte", raised, high), high, raised)


@rule("and or xor")
def logic(b: JaxBuilder, x: Value, y: Value) -> Value:
    return b(f"{'logical' if b.dtype == BOOL else 'bitwise'}_{b.equation.primitive.name}", x, y)


@rule("not")
def negation(b: JaxBuilder, x: Value) -> Value:
    return b("logical_not" if b.dtype == BOOL else "invert", x)


@rule("shift_left shift_right_logical shift_right_arithmetic")
def shift(b: JaxBuilder, x: Value, places: Value) -> Value:
    name = b.equation.primitive.name
    dtype = np.dtype(f"{'i' if name.endswith('arithmetic') else 'u'}{b.dtype.itemsize}")
    shifted = b("shift_out", b("cast", x, dtype), b("cast", places, dtype), left=name == "shift_left")
    return b("cast", shifted, b.dtype)


@rule("select_n")
def select(b: JaxBuilder, which: Value, *cases: Value) -> Value:
    result = cases[0]
    for position, case in enumerate(cases[1:], 1):
        result = b("where", which if b.dtype_of(0) == BOOL else b("eq", which, position), case, result)
    return result


@rule("convert_element_type")
def convert(b: JaxBuilder, x: Value) -> Value:
    return b.converted(x, 0)


@rule("bitcast_convert_type")
def bitcast(b: JaxBuilder, x: Value) -> Value:
    return b("bitcast", x, b.dtype)


def _narrowed(b: JaxBuilder, x: Value) -> Value:
    """The ops widen sums of small integers, and JAX's primitives do not."""
    return x if is_float(b.dtype) else b("cast", x, b.dtype)


@rule("reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or")
def reduce(b: JaxBuilder, x: Value, *, axes: Sequence[int]) -> Value:
    name = b.equation.primitive.name
    if name in ("reduce_and", "reduce_or") and b.dtype != BOOL:
        raise b.refusal("of integers")
    op = {"reduce_and": "reduce_all", "reduce_or": "reduce_any"}.get(name, name)
    return _narrowed(b, b(op, x, ints(axes))) if axes else x


@rule("psum pmax pmin")
def over_mapped_axes(b: JaxBuilder, x: Value, *, axes: Sequence[Any]) -> Value:
    """`vmap` has replaced the names of its own axes by their positions."""
    if not all(isinstance(axis, int) for axis in axes):
        raise b.refusal("across devices")
    return _narrowed(b, b(f"reduce_{b.equation.primitive.name[1:]}", x, ints(axes))) if axes else x


@rule("argmax argmin")
def arg_extreme(b: JaxBuilder, x: Value, *, axes: Sequence[int]) -> Value:
    return b("cast", b(b.equation.primitive.name, x, ints(axes)), b.dtype)


@rule("cumsum cumprod")
def cumulative(b: JaxBuilder, x: Value, *, axis: int, reverse: bool) -> Value:
    return _narrowed(b, b(b.equation.primitive.name, x, axis, reverse=reverse))


@rule("cummax cummin cumlogsumexp")
def running(b: JaxBuilder, x: Value, *, axis: int, reverse: bool) -> list[Value]:
    if is_open(b.shape[axis]):
        raise b.refusal("along an open axis")
    combine: Any = {"cummax": lax.max, "cummin": lax.min, "cumlogsumexp": jnp.logaddexp}[b.equation.primitive.name]
    return b.expanded(lambda given: lax.associative_scan(combine, given, reverse, axis), [x])  # as JAX differentiates


@rule("sort")
def sort(b: JaxBuilder, *operands: Value, dimension: int, num_keys: int) -> list[Value]:
    results = list(operands)
    for key in reversed(range(num_keys)):  # each pass is stable, so the first key decides
        order = b("argsort", results[key], dimension)
        results = [b("gather_elements", x, order, dimension) for x in results]
    return results


@rule("top_k")
def top_k(b: JaxBuilder, x: Value, *, k: Any, axis: int = -1) -> list[Value]:
    values, positions = b.several("top_k", x, b.size(k), axis=axis)
    return [values, b("cast", positions, np.dtype(b.equation.outvars[1].aval.dtype))]


@rule("random_bits")
def random_bits(b: JaxBuilder, key: Any, *, bit_width: int, shape: Sequence[Any], num_streams: int = 1) -> Value:
    if not isinstance(key, Seed) or bit_width > 32 or num_streams != 1:
        raise b.refusal(advice=RANDOM_ADVICE)
    if (drawn := (key, str(b.shape), bit_width)) not in b.built:
        # Not through `b`, which would give every draw of this shape the same node.
        node = b.builder.node(OPS["random_uniform"], (0, 2**bit_width, INT64, b.sizes(b.shape)), {}, b.origin)
        b.built[drawn] = b("cast", node.outputs[0], b.dtype)
    return b.built[drawn]
