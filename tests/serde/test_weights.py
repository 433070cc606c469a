import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import sdjax
from tests.support import classifier, network, variables_of


def test_the_library_reads_what_we_write_and_the_other_way_round(tmp_path):
    sd, path = network(seed=1), tmp_path / "w.safetensors"
    sd.save_weights(path)
    np.testing.assert_equal(load_file(path), variables_of(sd))
    save_file({name: x + 1 for name, x in variables_of(sd).items()}, path)
    other = network(seed=2)
    assert sorted(other.load_weights(path)) == sorted(variables_of(sd))
    np.testing.assert_equal(variables_of(other), {name: x + 1 for name, x in variables_of(sd).items()})


def test_patterns_scalars_and_bfloat16(tmp_path):
    sd, path = sdjax.SameDiff(), tmp_path / "w.safetensors"
    sd.var("a/x", np.arange(6).reshape(2, 3).T.astype(ml_dtypes.bfloat16)), sd.var("a/y", 2.0), sd.var("b", 1.0)
    sd.save_weights(path, "a/*")
    other = sdjax.SameDiff()
    other.var("a/x", shape=(3, 2)), other.var("a/y", 0.0), other.var("b", 5.0)
    other.load_weights(path.read_bytes(), strict=False)
    assert [v.value.tolist() for v in other.variables] == [[[0, 3], [1, 4], [2, 5]], 2, 5]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"w": np.ones((4, 3))}, "lack 'b'"),
        ({"w": np.ones((4, 3)), "b": np.ones(3), "W2": np.ones(1)}, "nothing named 'W2'"),
        ({"w": np.ones((4, 3)), "b": np.ones(4)}, r"has the shape \(4,\)"),
        (b"\x08\0\0\0\0\0\0\0{", "no whole safetensors file"),
        ("absent.safetensors", "there is no file"),
    ],
)
def test_weights_are_set_all_or_none(weights, message):
    sd = classifier()
    with pytest.raises(sdjax.SdjaxError, match=message):
        sd.load_weights(weights)
    np.testing.assert_equal(variables_of(sd), variables_of(classifier()))
