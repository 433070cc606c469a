"""Models as real exporters write them: each gives ONNX Runtime's results, or is refused by name."""

import json
import zipfile

import numpy as np
import pytest

import sdjax
from tests.support import corpus

SUPPORTED = ["bert", "distilbert", "gpt2", "gpt2_past", "t5", "mlp_float64", "transformer_newest_opset"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with zipfile.ZipFile(corpus("onnx_models.zip")) as archive:
        archive.extractall(path := tmp_path_factory.mktemp("onnx_models"))
    return path


@pytest.fixture(scope="module")
def index(folder):
    return {entry["name"]: entry for entry in json.loads((folder / "index.json").read_text())}


@pytest.mark.parametrize("name", SUPPORTED)
def test_outputs_at_two_shapes_and_gradient(folder, index, name):
    entry, arrays = index[name], dict(np.load(folder / name / "arrays.npz"))
    sd = sdjax.load(folder / name / "model.onnx")
    tolerances = {"rtol": entry["rtol"], "atol": entry["atol"], "strict": True}
    for run in (1, 0):
        feeds = {key: arrays[f"run{run}_in{n}"] for n, key in enumerate(entry["inputs"])}
        results = sd.output(feeds)
        for n, key in enumerate(entry["outputs"]):
            np.testing.assert_allclose(results[key], arrays[f"run{run}_out{n}"], **tolerances)
            assert sd[key].shape is None or all(
                a in (None, b) for a, b in zip(sd[key].shape, results[key].shape, strict=True)
            )
    if grad := entry["grad"]:
        gradients = sd.calculate_gradients(feeds, grad["wrt"], cotangents={grad["of"]: arrays["cotangent"]})
        np.testing.assert_allclose(gradients[grad["wrt"]], arrays["grad"], **tolerances)


def test_the_others_are_refused(folder, index):
    for name in index.keys() - SUPPORTED:
        with pytest.raises(sdjax.UnsupportedError, match="cannot import"):
            sdjax.load(folder / name / "model.onnx")
