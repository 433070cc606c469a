import numpy as np
import pytest

import sdjax
from tests.importers.onnx.making import model, node

X = np.ones((2, 2), np.float32)


@pytest.mark.parametrize(
    ("nodes", "array", "kind"),
    [
        ([node("MatMul", "x s")], X, "variable"),
        ([node("Transpose", "s", "t"), node("MatMul", "x t")], np.eye(2), "variable"),
        ([node("Mul", "x s")], [1, 1], "variable"),
        ([node("Add", "x s")], [0, 0], "variable"),
        ([node("MatMul", "x x", "h"), node("Add", "h s")], [0.5], "variable"),
        ([node("Mul", "x s")], 0.5, "constant"),
        ([node("Mul", "x s")], [0.5], "constant"),
        ([node("Mul", "x s")], np.tri(2), "constant"),
        ([node("Add", "x s")], [0, -np.inf], "constant"),
        ([node("Add", "x s")], [0, -1e4], "constant"),
        ([node("Sub", "x s")], [0.485, 0.456], "constant"),
        ([node("Pow", "x s")], [2, 3], "constant"),
        ([node("Shape", "s", "t"), node("Reshape", "x t")], X, "constant"),
    ],
)
def test_weights_are_found_by_their_use(nodes, array, kind):
    assert sdjax.import_onnx(model(nodes, {"x": X}, stored={"s": np.float32(array)}))["s"].kind == kind
