"""The neural-network ops against ONNX Runtime: drawn attributes, older opsets, and its own fused ops."""

import numpy as np
import pytest
from onnx import helper

import sdjax
from tests.importers.onnx import layer_drawings
from tests.importers.onnx.making import model, run_in_onnxruntime


def one_node(op, opset, operands, results, attributes):
    """A model of one node, and its feeds. `results` is their number, or their names with "_" for one left out."""
    names = ["" if x is None else f"in{position}" for position, x in enumerate(operands)]
    feeds = {name: np.asarray(x) for name, x in zip(names, operands, strict=True) if name}
    outputs = [f"out{n}" for n in range(results)] if isinstance(results, int) else [n.strip("_") for n in results.split()]
    domain, _, op_type = op.rpartition(".")
    call = helper.make_node(op_type, " ".join(names).rstrip().split(" "), outputs, domain=domain, **attributes)
    return model([call], feeds, " ".join(outputs), opset=opset, domains=[domain] if domain else []), feeds


def run(*description):
    proto, feeds = one_node(*description)
    return list(sdjax.import_onnx(proto).output(feeds).values())


def agrees(*description, tolerance=2e-5):
    expected = run_in_onnxruntime(*one_node(*description))
    for ours, theirs in zip(run(*description), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True, err_msg=str(description[-1]))
