"""What becomes of a graph when it is dropped, and when its process is forked."""

import gc
import io
import os
import signal
import weakref
from pathlib import Path

import numpy as np
import optax
import pytest
from google.protobuf.message import Message

import sdjax
from sdjax.ir.graph import Graph
from tests.importers.tensorflow import making
from tests.support import batches, classifier

X = np.ones((3, 4), np.float32)
FORMATS = ("native", "onnx", "samediff")
TENSORFLOW = Path(__file__).parents[2] / "tools/fuzzing/tensorflow_files"


@pytest.fixture
def no_collections():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def loaded(format):
    classifier().save(file := io.BytesIO(), format=format)
    return sdjax.load(file.getvalue())


def trained(sd):
    sd.training_config = sdjax.TrainingConfig(optax.adam(0.1), features="x", labels="y")
    sd.fit(batches(), validation=batches(), listeners=sdjax.listeners.ScoreListener(100))


def bucketed(sd):
    sd.buckets = ("x", 0)
    sd.output({"x": X}, "logits")


USES = {
    "output": lambda sd: [sd.output({"x": X}, "logits") for _ in range(3)],
    "gradients": lambda sd: sd.calculate_gradients({"x": X, "y": [0, 1, 0]}, "w"),
    "fit": trained,
    "buckets": bucketed,
    "check_finite": lambda sd: sd.output({"x": X}, "logits", check_finite=True),
    "summary": lambda sd: sd.summary(),
    **{f"save {name}": lambda sd, name=name: sd.as_flat_buffers(format=name) for name in FORMATS},
}


def assert_freed_at_once(make, use):
    use(sd := make())
    weights = weakref.ref(sd._graph.arrays[sd["w"]._value])
    del sd
    assert weights() is None


@pytest.mark.sample(2)
@pytest.mark.parametrize("use", USES)
def test_a_dropped_graph_frees_its_weights_without_a_collection(no_collections, use):
    assert_freed_at_once(classifier, USES[use])


@pytest.mark.parametrize("format", FORMATS)
def test_so_does_a_loaded_one(no_collections, format):
    assert_freed_at_once(lambda: loaded(format), USES["output"])


def with_control_flow():
    sd = sdjax.SameDiff()
    x, w = sd.placeholder("x", (64,)), sd.var("w", np.ones(64, "f4"))
    _, y = sd.while_loop((0, x), lambda i, v: i < 2, lambda i, v: (i + 1, v * w))
    sd.identity(sd.if_cond(y.sum() > 0, lambda: y + w, lambda: -y), name="y")
    return sd


def kept_by_cycles(action):
    """The parsed messages, arrays and large buffers that only a garbage collection frees after `action`."""
    action()  # the first time imports modules and fills caches
    gc.collect()
    action()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        gc.collect()
        held = gc.get_referents(*gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    return [
        type(each)
        for each in held
        if isinstance(each, Message | Graph) or (isinstance(each, np.ndarray | memoryview) and each.nbytes >= 256)
    ]


@pytest.mark.parametrize("format", FORMATS)
def test_no_cycle_keeps_a_model_or_its_file_after_saving_and_loading(no_collections, format):
    def there_and_back():
        sdjax.load(with_control_flow().as_flat_buffers(format=format)).as_flat_buffers(format=format)

    assert kept_by_cycles(there_and_back) == []


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", ["frames.pb", "functions.pb", "layers.pb", "saved_model"])
def test_nor_after_loading_a_tensorflow_model(no_collections, name):
    assert kept_by_cycles(lambda: sdjax.load(TENSORFLOW / name)) == []


def test_nor_after_one_with_a_case_node(no_collections):
    sides = [making.function(op.lower(), "x", "y", making.node("y", op, "x")) for op in ("Neg", "Abs")]
    case = making.node("y", "Case", "i", "x")
    for side in sides:
        case.attr["branches"].list.func.add(name=side.signature.name)
    inputs = making.placeholder("i", dtype=np.dtype("int32")), making.placeholder("x", 2)
    data = making.graph(*inputs, case, functions=sides).SerializeToString()
    assert kept_by_cycles(lambda: sdjax.load(data)) == []


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_raises_where_it_would_hang():
    sd = classifier()
    USES["output"](sd)
    fn, params = sd.as_function("logits")
    calls = [lambda: USES["output"](sd), lambda: trained(classifier()), lambda: fn(params, {"x": X})]
    if (child := os.fork()) == 0:
        refused = 0
        try:
            signal.alarm(20)
            for call in calls:
                with pytest.raises(sdjax.UnsupportedError, match="spawn"):
                    call()
                refused += 1
        finally:
            os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == len(calls)


@pytest.mark.parametrize("enabled", [True, False])
def test_tracing_leaves_the_collector_as_it_was(enabled):
    sd = sdjax.SameDiff()
    y = sd.placeholder("x", (None,)).reshape((2, 2))
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(sdjax.ShapeError):
            y.eval({"x": np.ones(3, np.float32)})
        assert y.eval({"x": np.ones(4, np.float32)}).sum() == 4
        assert gc.isenabled() is enabled
    finally:
        gc.enable()
