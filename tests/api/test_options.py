import numpy as np
import pytest

import sdjax
from sdjax.lowering.compiling import recording

CHOSEN = {"max_executables": 3, "optimize": "exact"}


def small(**options):
    sd = sdjax.SameDiff(**options)
    (sd.placeholder("x", (None, 2)) @ sd.var("w", [[1.0], [2.0]])).rename("y")
    return sd


def options_of(sd):
    return {name: getattr(sd, name) for name in CHOSEN}


def test_dup_keeps_the_options_and_files_do_not():
    sd = small(**CHOSEN)
    assert options_of(sd) == options_of(sd.dup()) == CHOSEN
    assert options_of(sdjax.load(sd.as_flat_buffers())) == options_of(small())
    assert small().optimize is True


@pytest.mark.parametrize("format", ["native", "onnx", "samediff"])
def test_every_reader_takes_the_options(format):
    data = small().as_flat_buffers(format=format)
    sd = sdjax.load(data, device="cpu", **CHOSEN)
    assert options_of(sd) == CHOSEN and sd.device.platform == "cpu"
    np.testing.assert_equal(sd.output({"x": [[1, 1]]}), {"y": [[3]]})
    with pytest.raises(sdjax.ArgumentError, match=r"optimise= does not apply.*'optimize'"):
        sdjax.load(data, optimise=False)


def test_a_change_of_optimize_compiles_again():
    sd, counts = small(), []
    for setting in (True, True, False):
        sd.optimize = setting
        with recording() as programs:
            sd.output({"x": [[1, 1]]})
        counts.append(bool(programs))
    assert counts == [True, False, True]


@pytest.mark.parametrize("options", [{"optimize": 1}, {"optimize": "fast"}, {"optimise": True}, {"max_executables": 0}])
def test_a_bad_option_is_refused(options):
    with pytest.raises(sdjax.ArgumentError, match=next(iter(options))):
        sdjax.SameDiff(**options)
