"""A step that fails on the device leaves the weights and the updater's state as they were."""

import signal

import jax
import numpy as np
import optax
import pytest

import sdjax
from sdjax.kernels.native import calls, library
from sdjax.runtime import donation, workspace

SMALL = {"x": np.linspace(-1, 2, 4, dtype="f")}
# Its square takes 58 TiB. At such a size that is a power of two, XLA in jax 0.12 crashes while it compiles.
HUGE = {"x": np.ones(4_000_001, "f")}


class Watching(sdjax.listeners.Listener):
    def wants_arrays(self, sd, at):
        return True

    def pre_update(self, sd, at, variable, update):
        pass


def model(scale=None):
    sd = sdjax.SameDiff()
    x = sd.placeholder("x", (None,))
    h = (x if scale is None else scale(x)) * sd.var("w", np.ones(1, "f"))
    square = sd.nn.softmax(h[:, None] * h[None])
    ((square @ square) * x).mean().rename("loss").mark_as_loss()
    sd.training_config = sdjax.TrainingConfig(optax.adam(0.1))
    return sd


def assert_goes_on(sd, done):
    """Adam's steps differ with its state, so this checks that too."""
    assert sd.training_config.iteration_count == done
    expected = model()
    expected.fit([SMALL] * (done + 2))
    sd.fit([SMALL] * 2)
    np.testing.assert_allclose(sd.state_dict()["w"], expected.state_dict()["w"], rtol=1e-6)


@pytest.mark.parametrize("check", ["room", "copy", pytest.param("watched", marks=pytest.mark.full)])
def test_a_batch_that_is_too_large_changes_nothing(monkeypatch, check):
    if check == "room":
        monkeypatch.setattr(donation, "MOST_BYTES_COPIED", 0)  # as for a large model
    else:
        monkeypatch.setattr(donation, "require_room", lambda _: None)  # as on an accelerator
    sd, listeners = model(), [Watching()] if check == "watched" else []
    with pytest.raises(sdjax.OutOfMemoryError, match="those of the last finished step"):
        sd.fit([SMALL, SMALL, HUGE], listeners=listeners)
    assert_goes_on(sd, 2)


@pytest.mark.full
def test_a_step_that_the_system_would_grant_and_then_kill_is_refused(monkeypatch):
    monkeypatch.setattr(donation, "_most_room", lambda: 1 << 28)
    with pytest.raises(sdjax.OutOfMemoryError, match="GiB more"):
        model().fit({"x": np.ones(1 << 13, "f")})


@pytest.mark.parametrize(
    ("groups", "limit"),
    [
        ("0::/", "memory.max"),
        ("0::/job/step", "job/memory.max"),
        ("3:cpu:/other\n2:memory:/docker/1", "memory/memory.limit_in_bytes"),
    ],
)
def test_the_room_for_a_copy_is_that_of_the_container(monkeypatch, tmp_path, groups, limit):
    files = {"meminfo": "MemTotal: 900 kB\nMemAvailable: 800 kB", "self/status": "RssAnon: 10 kB"}
    for name, text in (files | {"self/cgroup": groups, "job/step/memory.max": "max", limit: str(30 << 10)}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for root in ("_PROC", "_CGROUPS"):
        monkeypatch.setattr(donation, root, tmp_path)
    assert donation._free_bytes() == donation._most_room() == 20 << 10


@pytest.mark.full
def test_sharded_state_is_put_back(monkeypatch):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    shardings = [jax.NamedSharding(mesh, jax.P(*axes)) for axes in ((), ("data",))]
    rows = np.arange(4 * mesh.size, dtype="f").reshape(-1, 2)
    state = [*(jax.device_put(rows.copy(), each) for each in shardings), jax.random.key(3)]
    restore = donation.back_up(state)
    for each in state:
        each.delete()
    *arrays, key = restore()
    assert [x.sharding for x in arrays] == shardings
    np.testing.assert_array_equal(arrays, [rows, rows])
    assert key == jax.random.key(3)


@pytest.mark.full
@pytest.mark.parametrize("rows", [5, 600], ids=["at once", "later, with a workspace"])
def test_a_kernel_that_fails_changes_nothing(monkeypatch, rows):
    monkeypatch.setattr(workspace, "LEAST_BYTES", 1 << 20)
    if not (isa := library.status().instruction_set):
        pytest.skip("needs the native kernels")

    @sdjax.custom_op(name=f"failing_on_{rows}_rows")
    def failing(x):
        return calls.call(isa, "missing", x.shape, x) if len(x) == rows else x

    sd = model(failing)
    for _ in range(2):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="no such kernel"):
            sd.fit([SMALL, {"x": np.ones(rows, "f")}])
    assert_goes_on(sd, 2)


@pytest.mark.full
def test_weights_that_are_lost_are_reported_and_can_be_replaced():
    sd = model()
    sd.fit(SMALL)
    (executable,) = (each for each in sd._runtime.cache if each.plan)
    real = executable.function

    def failing(*arguments):
        real(*arguments)
        raise RuntimeError("the device is gone")

    executable.function = failing
    with pytest.raises(sdjax.GraphError, match=r"are lost.*the device is gone"):
        sd.fit(SMALL)
    executable.function = real
    sd.load_weights({"w": np.ones(1, "f")})
    assert sd.fit(SMALL).losses == model().fit(SMALL).losses


@pytest.mark.full
def test_a_run_that_fails_assigns_nothing():
    sd = sdjax.SameDiff()
    x, total = sd.placeholder("x", (None,)), sd.var("total", 1.0)
    square = sd.nn.softmax(x[:, None] * x[None])
    sd.assign_variable(total, (square @ square).sum()).rename("assigned")
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        sd.output(HUGE, "assigned")
    assert sd.state_dict()["total"] == 1
    sd.output(SMALL, "assigned")
    assert sd.state_dict()["total"] == pytest.approx(4)


def test_the_handler_of_a_termination_signal_can_read_the_weights():
    sd, seen = model(), []
    sd.fit(SMALL)
    (executable,) = (each for each in sd._runtime.cache if each.plan)
    real = executable.function

    def terminated(*arguments):
        results = real(*arguments)  # the old weights are gone, and the new not yet stored
        signal.raise_signal(signal.SIGTERM)
        return results

    executable.function = terminated
    previous = signal.signal(signal.SIGTERM, lambda *_: seen.append(sd.state_dict()["w"]))
    try:
        sd.fit(SMALL)
    finally:
        signal.signal(signal.SIGTERM, previous)
    np.testing.assert_array_equal(seen, [sd.state_dict()["w"]])
