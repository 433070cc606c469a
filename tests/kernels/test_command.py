"""The command for a GPU, as far as this machine can run it."""

import subprocess
import sys
from pathlib import Path

import jax
import pytest


@pytest.mark.full
def test_on_a_cpu_it_checks_each_kernel_and_names_what_it_skips():
    if jax.default_backend() != "cpu":
        pytest.skip("here the command itself is the test")
    command = [sys.executable, "-m", "benchmarks.accelerator", "kernels", "tune"]
    shown = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True).stdout
    checked = {line.split()[0] for line in shown.splitlines() if "agrees with lax" in line}
    assert checked == {"Attention", "SRU", "Suppression"}
    assert shown.endswith("kernels: done\ntune: skipped: it needs a GPU\n")
