"""Resident memory while an imported graph runs at 1,000 input shapes, each of which compiles a program."""

import itertools
import warnings

import numpy as np
import onnx.parser

import sdjax
from benchmarks import processes
from benchmarks.tables import Table

MARKS = (100, 250, 500, 750, 1000)
# As exporters write it, with arithmetic on shapes.
MODEL = """<ir_version: 10, opset_import: ["": 18]>
    layer (float[B, T, 2] x) => (float[B, T, 2] y) <float[2, 2] w = {1, 2, 3, 4}, int64[2] flat = {-1, 2}> {
        shape = Shape(x)
        rows = Reshape(x, flat)
        product = MatMul(rows, w)
        bent = Tanh(product)
        y = Reshape(bent, shape)
    }"""


def main():
    sd, rng = sdjax.load(onnx.parser.parse_model(MODEL).SerializeToString()), np.random.default_rng(0)
    resident = {}
    with warnings.catch_warnings(action="ignore", category=sdjax.RecompileWarning):
        for count, shape in enumerate(itertools.product(range(1, 11), range(1, MARKS[-1] // 10 + 1)), 1):
            x = rng.standard_normal((*shape, 2), np.float32)
            np.testing.assert_allclose(sd.output({"x": x})["y"], np.tanh(x @ [[1, 2], [3, 4]]), atol=1e-5)
            if count in (1, *MARKS):
                resident[f"After {count:,}"] = f"{processes.resident() / processes.MEGABYTE:.0f} MB"
    with Table("Different input shapes", *resident) as table:
        table.add("Resident memory", resident)
