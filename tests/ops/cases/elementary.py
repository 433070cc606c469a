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

CASES = [
    *(case(op, reference, floats(*shape)) for op, reference in ANYWHERE.items() for shape in [(2, 3), (), (0,)]),
    *(case(op, reference, positive(*shape)) for op, reference in ABOVE_ZERO.items() for shape in [(2, 3), ()]),
    *(case(op, ABOVE_ZERO[op], array([-2, 0, np.inf])).but(gradient=False) for op in ABOVE_ZERO),
]
