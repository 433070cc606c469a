import numpy as np
from scipy import special

from tests.ops.harness import array, case, floats, positive

ANYWHERE = {"exp": np.exp, "sin": np.sin, "cos": np.cos, "tanh": np.tanh, "erf": special.erf}
ABOVE_ZERO = {
    "sqrt": np.sqrt,
    "rsqrt": lambda x: x**-0.5,
    "reciprocal": np.reciprocal,
    "log": np.log,
    "log1p": np.log1p,
}
OTHERS = {
    "expm1": (np.expm1, floats(2, 3)),
    "tan": (np.tan, floats(2, 3, low=-1.3, high=1.3)),
    "asin": (np.arcsin, floats(2, 3, low=-0.9, high=0.9)),
    "acos": (np.arccos, floats(2, 3, low=-0.9, high=0.9)),
    "atan": (np.arctan, floats(2, 3)),
    "sinh": (np.sinh, floats(2, 3)),
    "cosh": (np.cosh, floats(2, 3)),
    "asinh": (np.arcsinh, floats(2, 3)),
    "acosh": (np.arccosh, 1 + positive(2, 3)),
    "atanh": (np.arctanh, floats(2, 3, low=-0.9, high=0.9)),
    "erfc": (special.erfc, floats(2, 3)),
}

CASES = [
    *(case(op, reference, floats(*shape)) for op, reference in ANYWHERE.items() for shape in [(2, 3), (), (0,)]),
    *(case(op, reference, positive(*shape)) for op, reference in ABOVE_ZERO.items() for shape in [(2, 3), ()]),
    *(case(op, ABOVE_ZERO[op], array([-2, 0, np.inf])).but(gradient=False) for op in ABOVE_ZERO),
    *(case(op, reference, x) for op, (reference, x) in OTHERS.items()),
    case("log", np.log10, positive(2, 3), 10),
    case("log", lambda x: -np.log2(x), positive(), base=0.5),
    case("atan2", np.arctan2, floats(4, 3), floats(3)),
    case("atan2", np.arctan2, array([[0.0], [-0.0], [1]]), array([0.0, -0.0, -1])).but(gradient=False),
    case("lgamma", special.gammaln, array([-1.5, 0.25, 1, 4.5, 30])),
    case("digamma", special.digamma, array([-1.25, 0.25, 1, 4.5, 30])),
    case("polygamma", special.polygamma, array([[0], [1], [3]], np.int32), 0.5 + positive(3)),
    case("polygamma", lambda x: special.polygamma(2, x), 2, 0.5 + positive(3)),
    case("igamma", special.gammainc, positive(2, 3), positive(3)),
    case("igammac", special.gammaincc, positive(2, 3), positive(3)),
    case("zeta", special.zeta, 1.25 + positive(2, 3), 0.5 + positive(3)),
    case("betainc", special.betainc, positive(2, 3), positive(3), array([[0.125], [0.875]])),
    case("betainc", special.betainc, array([0.5, 2]), array([3, 0.5]), array([[0], [1]])).but(gradient=(0, 1)),
    # float32 loses digits in the logarithm of so small a beta function.
    case("betainc", special.betainc, array([900, 40]), array([1000, 45]), array(0.46875)).but(tolerance=50),
]
