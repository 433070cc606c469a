"""Memory for weights on the host."""

import mmap
from contextlib import suppress

import numpy as np

from sdjax.ir.dtypes import HostArray

_ALIGNMENT = 64  # XLA's CPU device takes an array at such an address without copying it
_LEAST_MAPPED, _LEAST_HUGE = 1 << 17, 1 << 22


def aligned_empty(size: int, *, populate: bool = True, huge: bool = True) -> HostArray:
    """Bytes that are about to be filled.

    Large ones get pages of their own, which are freed to the system. `populate` faults them in at once.
    `huge` pages are quicker to fault in if the system has some at hand, and several times slower if it must make them.
    """
    if size >= _LEAST_MAPPED and hasattr(mmap, "MAP_POPULATE"):
        with suppress(OSError, OverflowError):  # then NumPy tries, and raises the usual error
            huge = huge and size >= _LEAST_HUGE
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | (mmap.MAP_POPULATE if populate and not huge else 0))
            if huge:
                pages.madvise(mmap.MADV_HUGEPAGE)
            return np.frombuffer(pages, np.uint8)
    spare = np.empty(size + _ALIGNMENT, np.uint8)
    return spare[-spare.ctypes.data % _ALIGNMENT :][:size]


def owner_of(array: object) -> object:
    """What holds the memory of an array or a memoryview."""
    while (base := array.obj if isinstance(array, memoryview) else getattr(array, "base", None)) is not None:
        array = base
    return array


def is_mapped(array: object) -> bool:
    """Whether an array is a view of a file."""
    return isinstance(owner := owner_of(array), mmap.mmap) and memoryview(owner).readonly
