"""Measuring in a fresh process, which has no warm caches and no earlier peak of memory."""

import ctypes
import gc
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.timing import Skip, settings

MEGABYTE, ROUNDS = 1e6, 3


def fresh(function, *arguments):
    """What a module's function gives when a new process calls it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def rounds():
    return range(settings.rounds or ROUNDS)


def _bytes_of(field):
    # getrusage would not do: a new process starts with the peak of its parent.
    if not (status := Path("/proc/self/status")).exists():
        raise Skip("memory is measured only on Linux")
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", status.read_text())[1])


def resident():
    return _bytes_of("VmRSS")


def baseline():
    """The resident memory, with free pages given back and the peak forgotten. Small growth would hide in either."""
    gc.collect()
    if resident() and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return resident()


def peak():
    return _bytes_of("VmHWM")
