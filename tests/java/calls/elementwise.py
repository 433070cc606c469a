"""Element-wise ops and activations."""

import numpy as np

from tests.java.calling import Constant, Test, imported, method, op_class
from tests.ops.harness import array, bools, floats, ints, positive

X, Y, P, Q = floats(2, 3), floats(2, 3, seed=1), positive(2, 3), positive(2, 3, seed=1)
ROW, UNIT, WIDE = floats(3), floats(2, 3, low=-0.9, high=0.9), floats(2, 4, low=-8, high=8)
A, B = array([7, -7, 7, -7, 6, 0], np.int32), array([2, 2, -2, -2, 3, 5], np.int32)
HALVES, ODD = array([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 0.3]), array([1, np.nan, np.inf, -np.inf, 0])
TIED, TIED_TOO = array([1, -2, 3, 0.5, -1, 0]), array([-1, 2, 3, 0.25, -4, 0])
LEVELS = array([-2, -0.5, 0, 0.5, 0.500004, 0.5001, 1, np.nan, np.inf])
BITS, SHIFTS = array([1, -8, 255, 2**30, -1, 12], np.int32), array([1, 2, 3, 4, 5, 0], np.int32)
MASK, OTHER_MASK = bools(2, 3), bools(2, 3, seed=1)

_UNARY = (
    "abs asinh atan ceil cos cosh cube erf erfc exp expm1 floor neg rationalTanh rectifiedTanh sign sin sinh square"
)
_ACTIVATIONS = "elu gelu hardSigmoid hardTanh hardTanhDerivative logSigmoid selu sigmoid softplus softsign swish tanh"
_BINARY = "add sub rsub mul div rdiv floorDiv floorMod mod max min squaredDifference"
_COMPARED = ("equals", "notEquals", "epsEquals", "epsNotEquals", "lessThan", "lessThanOrEqual", "greaterThan")
_MAGNITUDES = ("greaterThanOrEqual", "absLessThan", "absLessThanOrEqual", "absGreaterThan", "absGreaterThanOrEqual")
_BROADCASTS = "AddOp SubOp RSubOp MulOp DivOp RDivOp Max Min AMax AMin CopyOp"
_PAIRWISE = "impl.transforms.pairwise."

CALLS = [
    *(method(f"math.{name}", X) for name in (*_UNARY.split(), "tan", "tanh")),
    *(method(f"math.{name}", P) for name in ("log", "log1p", "reciprocal", "rsqrt", "sqrt")),
    *(method(f"math.{name}", UNIT) for name in ("acos", "asin", "atanh")),
    *(method(f"math.{name}", A) for name in ("abs", "neg", "sign", "square", "cube", "sqrt")),
    *(method(f"math.{name}", ODD) for name in ("isFinite", "isInfinite", "isNaN")),
    method("math.acosh", P + 1),
    method("math.round", HALVES),
    method("math.log", P, 3.0),
    method("math.step", X, 0.5),
    *(method(f"nn.{name}", WIDE) for name in (*_ACTIVATIONS.split(), "softsignDerivative")),
    method("nn.preciseGelu", X),
    method("nn.cReLU", X),
    *(method(f"nn.{name}", WIDE, cutoff) for name in ("relu", "relu6") for cutoff in (0.0, 0.7)),
    method("nn.leakyRelu", X, 0.3),
    method("nn.leakyReluDerivative", X, 0.3),
    method("nn.sigmoidDerivative", X, Y),
    method("nn.softmaxDerivative", X, Y, 0),
    *(method(f"nn.{name}", floats(2, 3, 4), *axis) for name in ("softmax", "logSoftmax") for axis in ([], [1], [0])),
    method("nn.prelu", floats(2, 3, 4), floats(3, 1), [2]),
    method("nn.prelu", floats(2, 3, 4), floats(3, 1), [0]),
    *(method(f"math.{name}", X, ROW) for name in _BINARY.split()),
    *(method(f"math.{name}", A, B) for name in ("div", "floorDiv", "floorMod", "mod", "add")),
    *(method(f"math.{name}", X, 0.7) for name in ("add", "sub", "rsub", "mul", "div", "rdiv", "floorMod")),
    *(method(f"math.{name}", A, 2.5) for name in ("mul", "div", "add")),
    method("math.add", X, Y.astype(np.float64)),
    method("math.mul", A, A.astype(np.float32) / 3),
    method("math.mul", A.astype(np.float32) / 3, A),
    method("math.atan2", X, Y),
    method("math.pow", P, Y),
    method("math.pow", P, 2.5),
    method("math.pow", A, 2.0),
    method("math.clipByValue", X, -0.5, 1.0),
    *(method(name, X, 0.7) for name in ("scalarFloorMod", "scalarMax", "scalarMin", "scalarSet")),
    *(method(name, TIED, other) for name in ("eq", "neq", "lt", "lte", "gt", "gte") for other in (TIED_TOO, 0.5)),
    *(method(name, LEVELS, 0.5) for name in ("eq", "neq")),
    method("eq", LEVELS, array(0.5)),
    method("gte", A, 6.5),
    *(method(f"math.{name}", MASK, OTHER_MASK) for name in ("and", "or", "xor")),
    *(method(f"bitwise.{name}", BITS, A) for name in ("and", "or", "xor", "bitsHammingDistance")),
    *(
        method(name, BITS, SHIFTS)
        for name in (
            *(f"math.bitShift{kind}" for kind in ("", "Right", "Rotl", "Rotr")),
            *(f"bitwise.bit{kind}" for kind in ("Shift", "ShiftRight", "Rotl", "Rotr")),
            *(f"bitwise.{side}Shift{kind}" for side in ("left", "right") for kind in ("", "Cyclic")),
        )
    ),
    *(method("matchCondition", LEVELS, Test(name, 0.5)) for name in (*_COMPARED, *_MAGNITUDES)),
    *(method("matchCondition", LEVELS, Test(name)) for name in ("isNan", "isInfinite", "isFinite", "notFinite")),
    method("matchCondition", LEVELS, Test("epsEquals", 0.5, 0.6)),
    method("matchCondition", A, Test("lessThan", 6.5)),
    method("replaceWhere", X, Y, Test("lessThan", 0.2)),
    method("replaceWhere", X, 9.0, Test("lessThan", 0.2)),
    *(method(f"math.{name}", [X, Y, P]) for name in ("mergeAdd", "mergeAvg", "mergeMax")),
    method("math.mergeMaxIndex", [X, Y, P], "LONG").like(lambda f, *x: f(x, "int64")),
    method("math.mergeMaxIndex", [X, Y, P]),
    method("identity", X),
    *(method("castTo", WIDE, dtype) for dtype in ("INT", "DOUBLE", "HALF", "BOOL", "LONG")),
    method("castTo", MASK, "FLOAT"),
    method("where", X, Y, MASK).but(is_method=False),
    method("assign", X, Y).but(is_method=False),
    method("clipByValue", X, Constant(-0.5, "f4"), Constant(1, "f4")).but(is_method=False),
    imported("impl.controlflow.Where", MASK, X, Y),
    imported("impl.controlflow.WhereNumpy", MASK, X, Y),
    imported("impl.controlflow.WhereNumpy", MASK, X, array(5)),
    imported("impl.controlflow.Select", MASK, X, Y),
    imported("impl.controlflow.Select", array([1, 0], bool), X, Y),
    imported("impl.transforms.strict.ELU", X, t=[0.5]),
    op_class("impl.controlflow.compat.StopGradient", X),
    op_class("NoOp", X),
    *(op_class(f"custom.{name}", P) for name in ("Digamma", "Lgamma")),
    *(op_class(f"custom.{name}", P, Q) for name in ("Igamma", "Igammac")),
    op_class("custom.Polygamma", array([1, 2, 3]), positive(3)),
    op_class("custom.BetaInc", P, Q, abs(UNIT)),
    op_class("impl.transforms.custom.Zeta", P + 1, Q),
    op_class("custom.DivideNoNan", TIED, TIED_TOO),
    op_class("custom.ToggleBits", BITS),
    imported("custom.BitCast", X, i=[9], d=["INT"], dtype="INT"),
    imported("custom.CompareAndBitpack", floats(2, 8), array(0.1)),
    op_class("impl.scalar.ReplaceNans", ODD, False, 3.0),
    op_class("impl.scalar.ScalarRemainder", WIDE, 3.0),
    op_class("impl.scalar.PowDerivative", P, False, 3.0),
    op_class("impl.transforms.comparison.Eps", LEVELS, np.full(9, 0.5, np.float32)),
    *(op_class(f"impl.transforms.same.{name}", TIED, TIED_TOO) for name in ("Max", "Min", "AMax", "AMin")),
    *(op_class(f"impl.transforms.same.{name}", X, False) for name in ("OneMinus", "TimesOneMinus")),
    op_class("impl.transforms.bool.BooleanNot", MASK),
    op_class("impl.transforms.any.Assign", X, False),
    imported("impl.transforms.CheckNumerics", X),
    *(op_class(f"impl.transforms.custom.Logical{name}", MASK, OTHER_MASK) for name in ("And", "Or", "Xor")),
    imported("impl.transforms.custom.LogicalNot", MASK),
    op_class("impl.transforms.custom.ThresholdRelu", X, 0.4),
    op_class("impl.transforms.custom.FakeQuantWithMinMaxArgs", X, -1.0, 1.5, True, 4),
    op_class("impl.transforms.custom.FakeQuantWithMinMaxVars", X, array(-1), array(1.5), True, 4),
    op_class("custom.FakeQuantWithMinMaxVarsPerChannel", X, -positive(3), positive(3, seed=1), 4, True),
    op_class("impl.transforms.strict.SetRange", X, False, 0.0, 1.0),
    op_class("impl.transforms.strict.Mish", X, False),
    op_class("impl.transforms.strict.Rint", HALVES, False),
    *(op_class(f"impl.transforms.strict.{name}Derivative", X, False) for name in ("GELU", "Mish")),
    *(
        op_class(f"{_PAIRWISE}arithmetic.{name}", WIDE, floats(2, 4, seed=3) + 3)
        for name in ("RemainderOp", "FModOp", "TruncateDivOp", "CopyOp")
    ),
    op_class(f"{_PAIRWISE}arithmetic.PowPairwise", P, X),
    op_class(f"{_PAIRWISE}arithmetic.Axpy", X, Y, 0.5),
    op_class(f"{_PAIRWISE}arithmetic.RealDivOp", [X, Y], False),
    *(op_class(f"{_PAIRWISE}{name}RelativeError", X, Y) for name in ("", "Binary", "BinaryMinimal")),
    op_class(f"{_PAIRWISE}Set", X, False),
    *(op_class(f"impl.broadcast.Broadcast{name}", X, floats(2), [0]) for name in _BROADCASTS.split()),
    op_class("impl.broadcast.bool.BroadcastLessThan", X, floats(2), [0]),
    op_class("impl.shape.MergeSum", [X, Y]),
    imported("impl.transforms.gradient.TanhDerivative", X, Y),
    imported("impl.shape.ApplyGradientDescent", X, Y, t=[0.5]),
    method("math.add", ints(3, dtype=np.int8), ints(3, dtype=np.int64)),
]
