"""Inference and an Adam step on an MLP and on LeNet, against Java SameDiff running the same file."""

import shutil

import numpy as np

import sdjax
from benchmarks.timing import race, report
from tests.java.bridge import Java

BATCH, CALLS, WARM_UP = 64, 10, 100


def _dense(sd, x, name, inputs, outputs):
    return x @ sd.var(f"w{name}", shape=(inputs, outputs), init="xavier") + sd.var(f"b{name}", shape=(outputs,))


def mlp(sd, x):
    return _dense(sd, sd.nn.relu(_dense(sd, sd.nn.relu(_dense(sd, x, 0, 784, 512)), 1, 512, 256)), 2, 256, 10)


def lenet(sd, x):
    x = x.reshape(-1, 1, 28, 28)
    for layer, (inputs, outputs) in enumerate([(1, 20), (20, 50)]):
        kernel = sd.var(f"k{layer}", shape=(5, 5, inputs, outputs), init="xavier")
        x = sd.cnn.max_pooling2d(sd.cnn.conv2d(x, kernel, sd.var(f"c{layer}", shape=(outputs,))), 2, stride=2)
    return _dense(sd, sd.nn.relu(_dense(sd, x.reshape(-1, 800), 0, 800, 500)), 1, 500, 10)


def build(network):
    sd = sdjax.SameDiff(seed=0)
    logits = network(sd, sd.placeholder("x", (None, 784)))
    sd.nn.softmax(logits, name="out")
    sd.loss.softmax_cross_entropy(sd.placeholder("y", (None, 10)), logits)
    sd.training_config = sdjax.TrainingConfig(sdjax.train.Adam(1e-4), features=["x"], labels=["y"])
    return sd


def compare(java, name, sd, x, y):
    peer = java["org.nd4j.autodiff.samediff.SameDiff"].fromFlatBuffers(sd.as_flat_buffers(format="samediff"))
    loops = java["peer.Loops"].new(peer, x, y)
    for _ in range(2):  # before and after some training
        np.testing.assert_allclose(sd["out"].eval({"x": x}), peer.output({"x": x}, ["out"])["out"], atol=1e-3)
        loops.train(3)
        sd.fit([(x, y)] * 3)
    loops.infer(WARM_UP)  # for the JVM's compiler
    loops.train(WARM_UP)
    inference = {
        "sdjax": lambda: [sd.output({"x": x}, ["out"]) for _ in range(CALLS)],
        "Java SameDiff": lambda: loops.infer(CALLS),
    }
    report(f"{name} at {BATCH}", race(inference), per=CALLS)
    training = {"sdjax": lambda: sd.fit([(x, y)] * CALLS), "Java SameDiff": lambda: loops.train(CALLS)}
    report(f"Step of {name} at {BATCH}", race(training), per=CALLS)


def main():
    if not (shutil.which("java") and shutil.which("mvn")):
        print("The comparison with Java SameDiff needs java and mvn.")
        return
    rng = np.random.default_rng(0)
    x, y = rng.random((BATCH, 784), np.float32), np.eye(10, dtype=np.float32)[rng.integers(0, 10, BATCH)]
    with Java(options=("-Xmx2g",), threads=None, patience=600) as java:  # with its own defaults, and all the cores
        for name, network in (("784-512-256-10", mlp), ("LeNet", lenet)):
            compare(java, name, build(network), x, y)
