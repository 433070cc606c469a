"""Arithmetic, comparisons and activations."""

import functools

import numpy as np

from sdjax.importers.tensorflow.registry import TfBuilder, rule, same_as
from sdjax.importers.values import is_settled
from sdjax.ir.dtypes import STRING, DType, is_float, kind_of
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.graph import Value
from sdjax.ops.math.complex_numbers import COMPLEX_FUNCTIONS

_SELU_SCALE = 1.0507009873554805

same_as(1, Abs="abs", Neg="neg", Square="square", Floor="floor", Ceil="ceil", Round="rint", Rint="rint")
same_as(1, Erf="erf", Erfc="erfc", Erfinv="erfinv", Ndtri="ndtri", Lgamma="lgamma", Digamma="digamma")
same_as(1, IsNan="is_nan", IsInf="is_infinite", IsFinite="is_finite", LogicalNot="logical_not", Invert="invert")
same_as(1, Relu="relu", Relu6="relu6", Elu="elu", Softplus="softplus", Conj="conjugate")
same_as(1, Softsign="softsign", Softmax="softmax", LogSoftmax="log_softmax", StopGradient="stop_gradient")
same_as(2, Sub="sub", Mul="mul", Div="div", RealDiv="div", TruncateDiv="truncate_div", DivNoNan="divide_no_nan")
same_as(2, FloorMod="floor_mod", Mod="fmod", TruncateMod="fmod")
same_as(2, Atan2="atan2", Igamma="igamma", Igammac="igammac", Zeta="zeta")
same_as(2, Polygamma="polygamma", Less="lt", LessEqual="lte", Greater="gt", GreaterEqual="gte")
same_as(2, LogicalAnd="logical_and", LogicalOr="logical_or")
same_as(2, BitwiseAnd="bitwise_and", BitwiseOr="bitwise_or", BitwiseXor="bitwise_xor")
same_as(3, Betainc="betainc", Select="select", SelectV2="where")


def _is_complex(dtype: DType | None) -> bool:
    return dtype is not None and kind_of(dtype) == "c"


def _function(b: TfBuilder, name: str, x: Value, dtype: DType | None) -> Value:
    return b("complex_function", x, name) if _is_complex(dtype) else b(name, x)


def _real_or_complex(name: str) -> None:
    @rule(name.capitalize())
    def function(b: TfBuilder, x: Value, *, T: DType | None = None) -> Value:
        return _function(b, name, x, T)


for _name in COMPLEX_FUNCTIONS:
    _real_or_complex(_name)


def _extremum(op: str, bound: str) -> None:
    @rule(op.capitalize())
    def extremum(b: TfBuilder, x: Value, y: Value, *, T: DType | None = None) -> Value:
        """On a tie, x gets the whole gradient."""
        if T is not None and not is_float(T):
            return b(op, x, y)
        if (known := b.known(y)) is not None and known.ndim == 0 and known == known:  # `clip` ignores a NaN bound
            return b("clip", x, **{bound: y})
        return b("where", b("eq", x, y), x, b(op, x, y))


_extremum("maximum", "low")
_extremum("minimum", "high")


@rule("Pow")
def pow_(b: TfBuilder, x: Value, y: Value, *, T: DType | None = None) -> Value:
    if T is not None and is_float(T) and not is_settled(y):
        # The exponent's gradient is 0, and not NaN, where the base has no logarithm.
        y = b("where", b("gt", x, 0), y, b("stop_gradient", y))
    return b("pow", x, y)


@rule("SquaredDifference")
def squared_difference(b: TfBuilder, x: Value, y: Value, *, T: DType | None = None) -> Value:
    if not _is_complex(T):
        return b("squared_difference", x, y)
    difference = b("sub", x, y)
    return b("mul", b("conjugate", difference), difference)


@rule("Add AddV2")
def add(b: TfBuilder, x: Value, y: Value, *, T: DType | None = None) -> Value:
    return b("join_with", x, y) if T is not None and T == STRING else b("add", x, y)


@rule("AddN AccumulateNV2")
def add_n(b: TfBuilder, *terms: Value, shape: object = None) -> Value:
    if any(term.type.is_list for term in terms):
        raise UnsupportedError("of tensor lists")
    return functools.reduce(functools.partial(b, "add"), terms)


@rule("FloorDiv")
def floor_div(b: TfBuilder, x: Value, y: Value, *, T: DType) -> Value:
    # TensorFlow rounds the quotient first, so 1 // 0.1 is 10 and not NumPy's 9.
    return b("floor", b("div", x, y)) if is_float(T) else b("floor_div", x, y)


@rule("Reciprocal Inv")
def reciprocal(b: TfBuilder, x: Value, *, T: DType) -> Value:
    return b("reciprocal", x) if is_float(T) else b("div", 1, x)


@rule("CompareAndBitpack")
def compare_and_bitpack(b: TfBuilder, x: Value, threshold: Value, *, T: DType) -> Value:
    return b("compare_and_bitpack", x, False if kind_of(T) == "b" else threshold)  # booleans are packed as they are


@rule("MulNoNan")
def mul_no_nan(b: TfBuilder, x: Value, y: Value) -> Value:
    return b("mul", b("where", b("logical_and", b("eq", y, 0), b("logical_not", b("is_finite", x))), 0, x), y)


def _times_logarithm(op_type: str, name: str) -> None:
    @rule(op_type)
    def product(b: TfBuilder, x: Value, y: Value, *, T: DType | None = None) -> Value:
        """0 where x is 0. The gradient of x is still the logarithm there, if that is finite."""
        undefined = b("logical_and", b("eq", x, 0), b("logical_not", b("is_finite", _function(b, name, y, T))))
        return b("mul", x, _function(b, name, b("where", undefined, int(name == "log"), y), T))


_times_logarithm("Xlogy", "log")
_times_logarithm("Xlog1py", "log1p")


@rule("Xdivy")
def xdivy(b: TfBuilder, x: Value, y: Value) -> Value:
    zero = b("eq", x, 0)
    return b("where", zero, 0, b("div", x, b("where", zero, 1, y)))


@rule("ClipByValue")
def clip_by_value(b: TfBuilder, x: Value, low: Value, high: Value) -> Value:
    return b("clip", b("clip", x, None, high), low)


def _has_scalar(b: TfBuilder, *operands: Value) -> bool:
    return any((known := b.known(each)) is not None and known.ndim == 0 for each in operands)


@rule("Equal")
def equal(b: TfBuilder, x: Value, y: Value, *, incompatible_shape_error: bool = True) -> Value:
    return b("eq" if incompatible_shape_error or _has_scalar(b, x, y) else "eq_or_false", x, y)


@rule("NotEqual")
def not_equal(b: TfBuilder, x: Value, y: Value, *, incompatible_shape_error: bool = True) -> Value:
    if incompatible_shape_error or _has_scalar(b, x, y):
        return b("neq", x, y)
    return b("logical_not", b("eq_or_false", x, y))


@rule("ApproximateEqual")
def approximate_equal(b: TfBuilder, x: Value, y: Value, *, tolerance: float = 1e-5) -> Value:
    return b("lt", b("abs", b("sub", x, y)), tolerance)


@rule("LeftShift")
def left_shift(b: TfBuilder, x: Value, y: Value, *, T: DType) -> Value:
    return b("left_shift", x, b("clip", y, 0, 8 * T.itemsize - 1))


@rule("RightShift")
def right_shift(b: TfBuilder, x: Value, y: Value, *, T: DType) -> Value:
    return b("right_shift", x, b("clip", y, 0, 8 * T.itemsize - 1))


@rule("LeakyRelu")
def leaky_relu(b: TfBuilder, x: Value, *, alpha: float = 0.2) -> Value:
    return b("where", b("gt", x, 0), x, b("mul", x, alpha))  # the slope at 0 is alpha, where `leaky_relu` has 1


@rule("Selu")
def selu(b: TfBuilder, x: Value) -> Value:
    return b("where", b("lt", x, 0), b("selu", x), b("mul", x, _SELU_SCALE))  # the slope at 0 is that on its right


@rule("Cast")
def cast(b: TfBuilder, x: Value, *, SrcT: DType, DstT: DType, Truncate: bool = False) -> Value:
    if Truncate and kind_of(DstT) in "fc" and kind_of(SrcT) in "fc" and DstT.itemsize <= SrcT.itemsize and DstT != SrcT:
        raise UnsupportedError("with Truncate=True")
    return b("cast", x, DstT)


@rule("Bitcast")
def bitcast(b: TfBuilder, x: Value, *, type: DType) -> Value:
    return b("bitcast", x, type)


@rule("Complex")
def complex_(b: TfBuilder, real: Value, imag: Value, *, Tout: object = None) -> Value:
    return b("complex_of", real, imag)


@rule("Real")
def real(b: TfBuilder, x: Value, *, Tout: object = None) -> Value:
    return b("real", x)


@rule("Imag")
def imag(b: TfBuilder, x: Value, *, Tout: object = None) -> Value:
    return b("imag", x)


@rule("ComplexAbs")
def complex_abs(b: TfBuilder, x: Value, *, Tout: object = None) -> Value:
    return b("abs", x)


@rule("Angle")
def angle(b: TfBuilder, x: Value, *, Tout: object = None) -> Value:
    return b("atan2", b("imag", x), b("real", x))


@rule("CheckNumerics CheckNumericsV2")
def check_numerics(b: TfBuilder, x: Value, *, message: str) -> Value:
    b.flow.check(checked := b("check_numerics", x, str(message)))
    return checked


@rule("Bucketize")
def bucketize(b: TfBuilder, x: Value, *, T: DType, boundaries: tuple[float, ...]) -> Value:
    dtype = T if np.float64 == T else np.dtype(np.float32)  # integers too are compared as floats
    edges = b.constant(boundaries, dtype)
    return b("cast", b("search_sorted", edges, b("cast", x, dtype), right=True), "int32")
