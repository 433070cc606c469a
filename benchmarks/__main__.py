"""Runs the benchmarks: `python -m benchmarks [name ...]`. Each checks its results before it times anything."""

import importlib
import os
import platform
import sys
from importlib.metadata import version

import jax

NAMES = ["minilm", "training", "updaters", "building", "saving", "export", "quantized_and_trees", "kernels", "java"]

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"no benchmark {', '.join(sorted(unknown))}; choose from {', '.join(NAMES)}")
versions = ", ".join(f"{package} {version(package)}" for package in ("jax", "optax", "onnxruntime"))
print(f"Python {platform.python_version()}, {versions}; {jax.devices()[0].device_kind}, {os.cpu_count()} cores")
print("sdjax's best time, and its time over each peer's: median and quartiles of the rounds. Lower is better.")
for name in sys.argv[1:] or NAMES:
    importlib.import_module(f"benchmarks.{name}").main()
