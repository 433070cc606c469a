"""The logs, as TensorBoard's own reader sees them."""

import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

import sdjax
from sdjax import listeners as ls
from sdjax.evaluation import Evaluation, ROCMultiClass
from sdjax.train import ExponentialSchedule, Sgd
from tests.listeners.small import BATCHES, FEEDS, classifier, forward, steps

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # it leaves files open


def read(folder):
    return event_accumulator.EventAccumulator(str(folder), event_accumulator.STORE_EVERYTHING_SIZE_GUIDANCE).Reload()


def curve(log, tag):
    return {event.step: event.value for event in log.Scalars(tag)}


def close(expected):
    return pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_everything_that_is_logged(tmp_path):
    sd = classifier(Sgd(ExponentialSchedule("iteration", 0.1, 0.9)), validation_evaluations={"probs": ROCMultiClass()})
    options = {"learning_rate_frequency": 5, "update_ratio_frequency": 4, "histogram_frequency": 7}
    options |= {"activations": "probs", "train_evaluations": {"probs": Evaluation()}, "evaluation_frequency": 2}
    sd.fit(BATCHES, 2, validation=BATCHES[:2], listeners=[ls.UIListener(tmp_path, **options)])
    log, (found, last) = read(tmp_path), steps(2, lambda i: 0.1 * 0.9**i)
    weights, losses, probs, gradients = zip(*found, strict=True)
    updates = [0.1 * 0.9**i * g for i, g in enumerate(gradients)]
    assert curve(log, "loss") == close(dict(enumerate(losses)))
    assert curve(log, "learning_rate") == close({i: 0.1 * 0.9**i for i in (0, 5, 10)})
    ratios = {i: np.log10(abs(updates[i]).mean() / abs(weights[i]).mean()) for i in (0, 4, 8)}
    assert curve(log, "update_ratio/w") == close(ratios)
    assert curve(log, "epoch/loss") == close({5: np.mean(losses[:6]), 11: np.mean(losses[6:])})
    right = [np.mean(p.argmax(1) == y) for p, (_, y) in zip(probs, BATCHES * 2, strict=True)]
    assert curve(log, "train/probs/accuracy") == close({i: np.mean(right[i - 1 : i + 1]) for i in range(1, 12, 2)})
    assert curve(log, "epoch/probs/accuracy") == close({5: np.mean(right[:6]), 11: np.mean(right[6:])})
    x, y = (np.concatenate(part) for part in zip(*BATCHES[:2], strict=True))
    loss, p, _ = forward(last, x, y)
    assert curve(log, "validation/loss")[11] == close(loss)
    assert curve(log, "validation/probs/auroc")[11] == close(metrics.roc_auc_score(y, p, multi_class="ovr"))
    drawn = {
        "parameters/w": weights[8],
        "gradients/w": gradients[7],
        "updates/w": updates[7],
        "activations/probs": probs[7],
    }
    for tag, array in drawn.items():
        first, second = log.Histograms(tag)
        h = second.histogram_value
        assert (first.step, second.step) == (0, 7) and h.bucket == np.histogram(array, 30)[0].tolist()
        assert (h.min, h.max, h.num, h.sum_squares) == close((array.min(), array.max(), array.size, (array**2).sum()))


def test_the_graph(tmp_path):
    sd = classifier(weight="dense/kernel:0")
    _, second = sd.unstack(sd["x"][:2], axis=0, num=2, name="rows")
    sd.if_cond(second.sum(name="sum") > 0, lambda: -second, lambda: second)
    ls.LogFileWriter(tmp_path).write_graph_structure(sd)
    nodes = {node.name: node for node in read(tmp_path).Graph().node}
    assert list(nodes["layer/logits"].input) == ["x", "dense/kernel_0"] and list(nodes["sum"].input) == ["rows:1"]
    assert (nodes["dense/kernel_0"].op, nodes["dense/kernel_0"].attr["name"].s) == ("Variable", b"dense/kernel:0")
    assert [dim.size for dim in nodes["probs"].attr["_output_shapes"].list.shape[0].dim] == [-1, 3]
    assert all(name.partition(":")[0] in nodes for node in nodes.values() for name in node.input)


def test_a_listener_pays_only_for_what_it_logs(tmp_path, compilations):
    sd, called = classifier(), []
    sd.fit(BATCHES)
    before = len(compilations)
    sd.fit(BATCHES, listeners=[ls.UIListener(tmp_path / "a", histogram_frequency=2, histograms="parameters")])
    assert len(compilations) == before

    class Counting(ls.UIListener):
        def pre_update(self, sd, at, variable, update):
            called.append(at.iteration)

    evaluations = {"probs": Evaluation()}
    sd.fit(BATCHES, listeners=[Counting(tmp_path / "b", update_ratio_frequency=5, train_evaluations=evaluations)])
    assert called == [15]


def test_accumulation_penalties_and_other_updaters(tmp_path):
    by_pattern = {"w": Sgd(ExponentialSchedule("iteration", 1, 0.5))}
    sd = classifier(optax.sgd(0.1), accumulation_steps=2, l2=0.1, updaters=by_pattern)
    listener = ls.UIListener(tmp_path, learning_rate_frequency=4, update_ratio_frequency=4, update_ratio="l2")
    sd.fit(BATCHES, listeners=[listener])
    log, w = read(tmp_path), steps()[0][0][0]
    assert curve(log, "learning_rate/w") == {0: 1, 4: 0.25} and "learning_rate" not in log.Tags()["scalars"]
    update = (forward(w, *BATCHES[0])[2] + forward(w, *BATCHES[1])[2]) / 2 + 0.1 * w
    ratios = curve(log, "update_ratio/w")
    assert list(ratios) == [1, 5] and ratios[1] == close(np.log10(np.linalg.norm(update) / np.linalg.norm(w)))
    assert curve(log, "losses/L2Regularization")[0] == close(0.05 * (w**2).sum())


def test_going_on_after_an_error_and_going_back(tmp_path):
    sd = classifier()
    with pytest.raises(sdjax.SdjaxError):
        sd.fit([*BATCHES[:4], (FEEDS["x"], FEEDS["y"] + 9)], listeners=[ls.UIListener(tmp_path)])
    assert list(curve(read(tmp_path), "loss")) == [0, 1, 2, 3]
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-3])  # as a power cut leaves it
    sd.training_config.iteration_count = 2
    sd.fit(BATCHES[:3], listeners=[listener := ls.UIListener(tmp_path, file_mode="append")])
    served = plugin_event_accumulator.EventAccumulator(str(tmp_path)).Reload()
    assert [event.step for event in served.Tensors("loss")] == [0, 1, 2, 3, 4]
    assert dict(listener.writer.read_scalars()["loss"]) == curve(read(tmp_path), "loss")


def test_file_modes(tmp_path):
    def fit(sd, mode="create_or_append", folder=tmp_path):
        sd.fit(BATCHES[:1], listeners=[ls.UIListener(folder, file_mode=mode)])

    with pytest.raises(sdjax.SdjaxError, match="no log to append"):
        fit(classifier(), "append")
    fit(sd := classifier(), "create")
    (file,) = tmp_path.iterdir()
    for arguments, message in [
        ((sd, "create"), "holds a log already"),
        ((classifier(weight="v"),), "another graph: only one of the two has 'v', 'w'"),
        ((sd, "create", file), "a log is a folder"),
        ((sd, "create", "gs://bucket/run"), "local folders"),
    ]:
        with pytest.raises(sdjax.SdjaxError, match=message):
            fit(*arguments)
    sd.convert_to_constants("w")
    ls.LogFileWriter(tmp_path).write_graph_structure(sd)
    fit(classifier(weight="v"), "create_append_nocheck")
    assert len(list(tmp_path.iterdir())) == 3


def test_scalars_at_their_edges(tmp_path):
    writer = ls.LogFileWriter(tmp_path)
    for step, value in [(0, np.nan), (np.int64(1), 1e300), (2**40, np.float16([2]))]:
        writer.write_scalar("é/x", value, step)
    np.testing.assert_array_equal(list(curve(read(tmp_path), "é/x").items()), [(0, np.nan), (1, np.inf), (2**40, 2)])
    for arguments in [("x", [1, 2], 0), ("x", "1", 0), ("x", 1, -1), ("", 1, 0), ("x", 1, 0.5)]:
        with pytest.raises(sdjax.SdjaxError):
            writer.write_scalar(*arguments)


@given(st.lists(st.floats() | st.sampled_from([1.0, 1.0 + 2**-52]), max_size=20))
def test_any_values_make_a_histogram(tmp_path_factory, values):
    folder, finite = tmp_path_factory.mktemp("log"), [x for x in values if np.isfinite(x)]
    ls.LogFileWriter(folder).write_histogram("h", values, 3)
    with np.errstate(all="ignore"):
        log = read(folder)
    if finite:
        h = log.Histograms("h")[0].histogram_value
        assert (h.min, h.max, sum(h.bucket)) == (min(finite), max(finite), len(finite))
        assert h.bucket_limit == sorted(h.bucket_limit) and len(h.bucket_limit) == len(h.bucket)
    others = curve(log, "h/non_finite")[3] if log.Tags()["scalars"] else 0
    assert others == len(values) - len(finite)
