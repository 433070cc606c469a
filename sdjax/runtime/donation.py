"""Keeping donated state safe. A program that fails while it runs takes its donated arguments with it."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sdjax.ir.errors import OutOfMemoryError

MOST_BYTES_COPIED = 256 << 20  # on a CPU, where the copy competes with the program for memory
_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def require_room(compiled: Any) -> None:
    """Refuse a CPU program that cannot get its memory. Linux would grant much of it, and kill the process later."""
    if (sizes := compiled.memory_analysis()) is None:
        return
    needed = max(sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes, 0)
    with suppress(MemoryError, ValueError):
        np.empty(needed, np.uint8)  # no page of it is touched
        if needed <= MOST_BYTES_COPIED or needed <= _most_room():
            return
    raise OutOfMemoryError(f"the step needs {needed / 2**30:,.1f} GiB more.")


def back_up(state: Any) -> Callable[[], Any]:
    """A function that makes `state` again, from a copy on the host. If there is no room for one, it returns `state`."""
    arrays, structure = jax.tree.flatten(state)
    on_cpu = all(device.platform == "cpu" for x in arrays[:1] for device in x.devices())
    most = MOST_BYTES_COPIED if on_cpu else _free_bytes() // (2 * jax.process_count())  # which may share a host
    if sum(x.nbytes for x in arrays) > most:
        return lambda: state
    to_host = partial(np.array, copy=on_cpu or None)  # a view would prevent donation
    copies = [_copy(x, to_host) for x in arrays]

    def restore() -> Any:
        with jax.enable_x64(True):
            return jax.tree.unflatten(structure, [make() for make in copies])

    return restore


def is_lost(array: Any) -> bool:
    """Whether an array was donated, or is the result of a program that failed. This waits for it."""
    try:
        jax.block_until_ready(array)
    except RuntimeError:
        return True
    return False


def _copy(array: Any, to_host: Callable[[Any], Any]) -> Callable[[], Any]:
    if jnp.issubdtype(array.dtype, jax.dtypes.extended):  # a random key
        return array.copy().copy
    if len(array.devices()) == 1:
        return partial(jax.device_put, to_host(array), array.sharding)
    shards = {str(each.index): each.data for each in array.addressable_shards}
    parts = {index: to_host(data) for index, data in shards.items()}
    return partial(jax.make_array_from_callback, array.shape, array.sharding, lambda index: parts[str(index)].copy())


def _most_room() -> float:
    """What this process could have in addition, if all others gave way."""
    if not (total := _system_bytes("meminfo", "MemTotal")):
        return np.inf
    return min(total, _limit()) + _system_bytes("meminfo", "SwapTotal") - _system_bytes("self/status", "RssAnon")


def _free_bytes() -> float:
    """What this process could have in addition now. Linux's own figure is that of the whole machine."""
    return min(_system_bytes("meminfo", "MemAvailable"), _limit() - _system_bytes("self/status", "RssAnon"))


def _limit() -> float:
    """The least memory limit of this process's control groups, as a container or a batch job has one."""
    files, least = [], np.inf
    with suppress(OSError):
        for controller, group in re.findall(r"^\d+:(|memory):/(.*)", (_PROC / "self/cgroup").read_text(), re.MULTILINE):
            name = "memory.limit_in_bytes" if controller else "memory.max"  # in version 1, and in version 2
            files += [_CGROUPS / controller / each / name for each in (Path(group), *Path(group).parents)]
    for file in files:
        with suppress(OSError, ValueError):
            least = min(least, int(file.read_text()))
    return least


def _system_bytes(file: str, field: str) -> int:
    """One of Linux's figures, or 0."""
    with suppress(OSError, ValueError):
        if found := re.search(rf"^{field}:\s*(\d+) kB", (_PROC / file).read_text(), re.MULTILINE):
            return int(found[1]) << 10
    return 0
