"""A packed weight takes the place of the original, which comes back exactly wherever it is needed."""

import gc
import io
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
import pytest
from jax import lax

import sdjax
from sdjax.kernels.native import calls, packing
from sdjax.lowering.optimize.common.in_numpy import is_reversible, recover, run_in_numpy
from sdjax.lowering.optimize.native import matmul
from sdjax.lowering.optimize.trace import flatten
from sdjax.runtime import derived
from sdjax.runtime.executable import recording
from tests.optimize.comparing import assert_near, normal

RNG = np.random.default_rng(0)
X = normal(RNG, 20, 384)
STORED = {name: normal(RNG, 384, 384) / 20 for name in "qkw"}
SIZE = sum(array.nbytes for array in STORED.values())


def expected(x=X, **changed):
    q, k, w = (STORED | changed).values()
    return np.maximum(x @ q, x @ k) @ w.T


def live_bytes():
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays())


@pytest.fixture
def sd(best_isa):
    """Two matmuls that are merged and one that is transposed, which have run once."""
    sd = sdjax.SameDiff()
    x, (q, k, w) = sd.placeholder("x", (None, 384)), (sd.var(name, array) for name, array in STORED.items())
    y = (sd.math.max(x @ q, x @ k) @ w.permute(1, 0)).rename("y")
    sd.set_loss_variables((y * y).mean(name="loss"))
    sd.before = live_bytes()
    check(sd)
    return sd


def check(sd, x=X, **changed):
    assert_near(sd.output({"x": x}, "y")["y"], expected(x, **changed))


def assert_one_copy(sd):
    assert SIZE <= live_bytes() - sd.before < 1.05 * SIZE


def test_there_is_one_copy_for_all_shapes_and_after_edits(sd):
    assert_one_copy(sd)
    for rows in (1, 7, 1, 1, 1):
        check(sd, X[:rows])
    assert_one_copy(sd)
    sd["k"].value = STORED["w"]
    check(sd, X[:1], k=STORED["w"])
    check(sd, k=STORED["w"])
    assert_one_copy(sd)
    sd["y"].rename("z").rename("y")
    sd.convert_to_constants("w")
    check(sd, k=STORED["w"])
    assert_one_copy(sd)


def test_each_original_is_freed_before_the_next_weight_is_packed(sd, monkeypatch):
    other, seen = sd.dup(), []
    before = live_bytes()
    monkeypatch.setattr(derived, "run_in_numpy", lambda *given: seen.append(live_bytes()) or run_in_numpy(*given))
    check(other)
    assert len(seen) == 2 and max(seen) - before < 1.05 * SIZE


def test_reading_saving_and_copying_give_the_same_bits_and_keep_nothing(sd):
    sd.save(file := io.BytesIO(), format="onnx", outputs="y")
    for other in (sd, sd.dup(), sdjax.load(sd.as_flat_buffers()), sdjax.load(file.getvalue())):
        for name, array in STORED.items():
            np.testing.assert_array_equal(other[name].value, array, strict=True)
    assert sd.state_dict().keys() == STORED.keys() and "1.7 MiB" in str(sd.summary())
    assert_one_copy(sd)


def test_a_program_that_needs_the_original_gets_it(sd):
    np.testing.assert_array_equal(sd["q"][5].eval(), STORED["q"][5])
    check(sd)
    sd.optimize = False
    check(sd)
    sd.optimize = True
    check(sd)


def test_training_after_inference_is_as_without_it(sd):
    fresh, (function, params) = sd.dup(), sd.as_function("y")
    for each in (sd, fresh):
        each.training_config = sdjax.TrainingConfig(optax.sgd(0.5))
        each.fit([{"x": X}] * 2)
    trained = {name: fresh[name].value for name in STORED}
    assert all(np.array_equal(sd[name].value, array) for name, array in trained.items())
    check(sd, **trained)
    assert_near(np.asarray(function(params, {"x": X})["y"]), expected())


def test_threads_read_while_others_pack(sd, monkeypatch):
    monkeypatch.setattr(derived, "_LEAST_FOR_THREAD", 0)
    sd = sd.dup()

    def work(number):
        check(sd, X[: 1 + number % 2])
        sd["q"].value = sd["q"].value

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(12)))
    np.testing.assert_array_equal(sd["k"].value, STORED["k"])


@pytest.mark.parametrize("memory_map", [False, True])
def test_a_large_model_is_packed_unless_it_is_mapped(sd, monkeypatch, tmp_path, memory_map):
    monkeypatch.setattr(matmul, "MOST_BYTES_TO_PACK", 0)
    sd.save(tmp_path / "m.sdjax")
    loaded = sdjax.load(tmp_path / "m.sdjax", memory_map=memory_map)
    assert ("native packed matmul" in loaded.explain({"x": X}, "y").rewrites) is not memory_map
    check(loaded)


def test_any_bits_are_recovered_from_any_layout(isa, seeds):
    for seed in seeds[::3]:
        rng = np.random.default_rng(seed)
        taps, depth, groups, *widths = map(int, rng.integers(1, [10, 40, 4, 90, 90]))
        arrays = [rng.integers(1 << 32, size=(groups * n, depth, taps), dtype=np.uint32).view("f4") for n in widths]

        def packed(a, b, groups=groups):
            return packing.pack(lax.rev(lax.concatenate([a, b], 0).transpose(2, 1, 0), (0,)), isa=isa, groups=groups)

        trace = flatten(jax.make_jaxpr(packed)(*arrays), final=True)
        assert is_reversible(trace)
        (result,) = run_in_numpy(trace, arrays)
        for position, array in enumerate(arrays):
            assert recover(trace, position, result).tobytes() == array.tobytes()


@pytest.mark.parametrize("dtype", [np.float64, np.float16, jax.numpy.bfloat16, np.int8, np.int64])
def test_a_rearranged_weight_of_any_dtype_is_recovered(dtype):
    sd, weights = sdjax.SameDiff(), (100 * RNG.uniform(-1, 1, (64, 128))).astype(dtype)
    (sd.placeholder("x", (128, 64), dtype) + sd.constant("w", weights).permute(1, 0)).rename("y")
    for rows in (np.zeros((128, 64), dtype), np.ones((128, 64), dtype)):
        np.testing.assert_array_equal(sd.output({"x": rows}, "y")["y"], rows + weights.T)
    assert isinstance(sd._graph.arrays[sd._graph["w"]], derived.Released)
    assert sd["w"].value.tobytes() == weights.tobytes()


def test_small_weights_are_one_argument_and_follow_their_edits(best_isa):
    sd, rng = sdjax.SameDiff(), np.random.default_rng(1)
    sizes = [384, *[264, 256] * 9]
    arrays = {f"w{n}": normal(rng, *sizes[n : n + 2]) / 16 for n in range(18)}
    arrays |= {f"b{n}": normal(rng, sizes[n + 1]) for n in range(18)}
    h = sd.placeholder("x", (None, 384))
    for n in range(18):
        h = sd.math.tanh(h @ sd.var(f"w{n}", arrays[f"w{n}"]) + sd.var(f"b{n}", arrays[f"b{n}"]))
    with recording() as programs:
        for edited in (None, "b0", "b17"):
            if edited:
                sd[edited].value = arrays[edited] = -arrays[edited]
            y = np.float64(X)
            for n in range(18):
                y = np.tanh(y @ arrays[f"w{n}"] + arrays[f"b{n}"])
            assert_near(h.eval({"x": X}), np.float32(y))
    (program,) = programs
    assert len(program.jaxpr.in_avals) == 18 + 2


@pytest.mark.parametrize("start", [-1, 5])
def test_a_bundled_operand_is_checked_against_the_bundle(best_isa, start):
    x, options = np.ones((2, 4), np.float32), {"sizes": (2, 4), "epsilon": 0.1, "centered": True}
    with pytest.raises(Exception, match="the gain reaches beyond its buffer"):
        calls.call(best_isa, "normalize", x.shape, x, x, bundled=2, start_1=start, **options).block_until_ready()
