"""Inference and an Adam step on an MLP and on LeNet, against Java SameDiff running the same file."""

import shutil

import numpy as np

import sdjax
from benchmarks.networks import CLASSES, NETWORKS
from benchmarks.tables import Table
from benchmarks.timing import Skip, race
from tests.java.bridge import Java

CALLS, WARM_UP, PEER = 10, 100, "Java SameDiff"


def build(network):
    sd, logits = network.in_sdjax(network.weights(), network.features(0))
    sd.nn.softmax(logits, name="out")
    sd.loss.softmax_cross_entropy(sd.placeholder("y", (None, CLASSES)), logits)
    sd.training_config = sdjax.TrainingConfig(sdjax.train.Adam(1e-4), features=["x"], labels=["y"])
    return sd


def compare(table, java, network):
    sd, ((x,), labels) = build(network), network.batches()[0]
    y = np.eye(CLASSES, dtype=np.float32)[labels]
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
        PEER: lambda: loops.infer(CALLS),
    }
    table.race_row(f"{network.label}, inference", race(inference, per=CALLS))
    training = {"sdjax": lambda: sd.fit([(x, y)] * CALLS), PEER: lambda: loops.train(CALLS)}
    table.race_row(f"{network.label}, an Adam step", race(training, per=CALLS))


def main():
    if not (shutil.which("java") and shutil.which("mvn")):
        raise Skip("it needs java and mvn")
    with Java(options=("-Xmx2g",), threads=None, patience=600) as java:  # with its own defaults, and all the cores
        java["org.nd4j.linalg.factory.Nd4j"].dataType()  # what it prints as it starts then comes before the table
        with Table("The same file", "sdjax", PEER) as table:
            for name in ("mlp-large", "lenet"):
                compare(table, java, NETWORKS[name])
