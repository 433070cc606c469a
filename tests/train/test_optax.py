"""optax's optimisers and wrappers in `fit`, against a plain loop."""

import functools

import jax
import numpy as np
import optax
import pytest
from optax import contrib

import sdjax
from tests.support import assert_close, batches, classifier, every, variables_of

DATA = batches(count=3)
RATED = """adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad fromage lamb lars lion nadam
novograd optimistic_adam_v2 optimistic_gradient_descent radam rmsprop rprop sign_sgd signum sm3 yogi"""
CONTRIB = "acprop ademamix adopt cocob dadapt_adamw dog dowg madgrad momo momo_adam muon prodigy"
ADAM, SGD, MASK = optax.adam(0.1), optax.sgd(0.1), {"w": True, "b": False}
UPDATERS = {
    "backtracking": lambda: optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5, store_grad=True)),
    "zoom": lambda: optax.chain(optax.sgd(1.0), optax.scale_by_zoom_linesearch(5)),
    "polyak": optax.polyak_sgd,
    "noise": lambda: optax.noisy_sgd(0.1, key=0),
    "apply_every": lambda: optax.chain(ADAM, optax.apply_every(2)),
    "ema": lambda: optax.chain(SGD, optax.ema(0.5)),
    "flatten": lambda: optax.flatten(ADAM),
    "masked": lambda: optax.masked(ADAM, MASK),
    "selective": lambda: optax.selective_transform(ADAM, freeze_mask=MASK),
    "named_chain": lambda: optax.named_chain(("clip", optax.adaptive_grad_clip(0.1)), ("w", ADAM)),
    "conditionally_mask": lambda: optax.conditionally_mask(ADAM, lambda step: step % 2 == 0),
    "conditionally_transform": lambda: optax.conditionally_transform(ADAM, lambda step: step % 2 == 0),
    "skipping": lambda: optax.MultiSteps(ADAM, 2, should_skip_update_fn=optax.skip_not_finite),
    "injected schedule": lambda: optax.inject_hyperparams(optax.adamw)(optax.cosine_decay_schedule(0.1, 5)),
    "snapshot": lambda: optax.chain(SGD, optax.snapshot("norm", optax.tree.norm)),
    "monitor": lambda: optax.chain(SGD, optax.monitor({"norm": optax.tree.norm})),
    "mechanize": lambda: contrib.mechanize(ADAM),
    "sam": lambda: contrib.sam(SGD, optax.chain(contrib.normalize(), optax.sgd(0.01))),
    "galore": lambda: contrib.galore(0.1, rank=2),  # the gradient's rank: a third direction would be rounding noise
    "real and imaginary": lambda: contrib.split_real_and_imaginary(ADAM),
    "a Python count": lambda: optax.GradientTransformation(
        lambda _: 1, lambda g, n, _: (jax.tree.map(lambda x: -x / n, g), n + 0.5)
    ),
    "a state that starts as None": lambda: optax.GradientTransformation(
        lambda _: None, lambda g, old, _: (jax.tree.map(lambda a, b: -0.1 * (a + b), g, old or g), g)
    ),
    "no extra arguments": lambda: optax.GradientTransformationExtraArgs(
        SGD.init, lambda g, state, params=None: SGD.update(g, state, params)
    ),
    **{
        name: functools.partial(getattr(module, name), 0.1)
        for module, names in ((optax, RATED), (contrib, CONTRIB))
        for name in names.split()
        if name not in ("signum", "madgrad") or hasattr(module, name)  # the lowest optax lacks these two
    },
}
NEED_THE_LOSS = {"backtracking", "zoom", "polyak", "momo", "momo_adam"}


@pytest.mark.full
@pytest.mark.parametrize("name", every(19, UPDATERS))
def test_fit_matches_a_plain_loop(name):
    sd, updater = classifier(), UPDATERS[name]()
    params = variables_of(sd)

    @jax.jit
    def step(params, state, x, y):
        def loss(params):
            return optax.softmax_cross_entropy_with_integer_labels(x @ params["w"] + params["b"], y).mean()

        value, grads = jax.value_and_grad(loss)(params)
        extra = {"value": value, "grad": grads, "value_fn": loss} if name in NEED_THE_LOSS else {}
        updates, state = updater.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    with jax.numpy_dtype_promotion("standard"):
        state = updater.init(params)
        for x, y in DATA:
            params, state = step(params, state, x, y)
    sd.training_config = sdjax.TrainingConfig(updater, features="x", labels="y")
    sd.fit(DATA)
    assert_close(variables_of(sd), jax.tree.map(np.asarray, params), 2e-4)
