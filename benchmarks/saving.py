"""The peak memory and the time of saving a 3 GiB model, and of loading and running it, each in a process of its own."""

import resource
import subprocess
import sys
import tempfile
import time

import numpy as np

import sdjax

LAYERS, WIDTH = 12, 8192  # 256 MiB each
SIZE = LAYERS * WIDTH * WIDTH * 4
FEEDS = {"x": np.ones((1, WIDTH), np.float32)}


def save(path):
    sd = sdjax.SameDiff()
    x = sd.placeholder("x", (None, WIDTH))
    for layer in range(LAYERS):
        x = x @ sd.var(f"w{layer}", np.broadcast_to(np.float32(2 / WIDTH), (WIDTH, WIDTH)))
    start = time.perf_counter()
    sd.save(path)
    report("Build and save", start)


def load(path):
    start = time.perf_counter()
    sd = sdjax.load(path)
    report("Load, with checksums", start)
    (result,) = sd.output(FEEDS).values()
    assert (result == 2**LAYERS).all()
    report("Load and run", start)
    sd.save(path)
    report("Load, run and save", start)


def report(label, start):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{label:<34}{time.perf_counter() - start:9.1f} s    peak memory {peak / SIZE:.2f}x the model", flush=True)


def main():
    with tempfile.TemporaryDirectory() as folder:
        for part in ("save", "load"):
            subprocess.run([sys.executable, "-m", __name__, part, f"{folder}/model.sdjax"], check=True)


if __name__ == "__main__":
    {"save": save, "load": load}[sys.argv[1]](sys.argv[2])
