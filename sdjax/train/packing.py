"""Passing a small updater state as a few buffers: in a small step, each buffer costs as much as its arithmetic."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax

_MOST_ELEMENTS, _MOST_LEAVES = 2**15, 64  # beyond these, joining the leaves would cost more than it saves


def is_plain(leaf: Any) -> bool:
    """Whether NumPy can hold the leaf, as it can all but random keys."""
    return not jax.numpy.issubdtype(leaf.dtype, jax.dtypes.extended)


class Packing:
    """Joins leaves like the given ones into one vector for each dtype, if they are few and small."""

    def __init__(self, leaves: Sequence[Any], wanted: bool = True) -> None:
        small = wanted and len(leaves) <= _MOST_LEAVES and sum(leaf.size for leaf in leaves) <= _MOST_ELEMENTS
        groups: dict[Any, list[int]] = {}
        for position, leaf in enumerate(leaves):
            groups.setdefault(str(leaf.dtype) if small and is_plain(leaf) else position, []).append(position)
        self._groups, self._shapes = list(groups.values()), [leaf.shape for leaf in leaves]

    def pack(self, leaves: Sequence[Any], xp: Any) -> list[Any]:
        return [
            xp.concatenate([xp.ravel(leaves[position]) for position in group]) if len(group) > 1 else leaves[group[0]]
            for group in self._groups
        ]

    def unpack(self, buffers: Sequence[Any]) -> list[Any]:
        leaves = {}
        for group, buffer in zip(self._groups, buffers, strict=True):
            ends = itertools.accumulate((math.prod(self._shapes[position]) for position in group), initial=0)
            for position, (start, end) in zip(group, itertools.pairwise(ends), strict=True):
                leaves[position] = buffer[start:end].reshape(self._shapes[position]) if len(group) > 1 else buffer
        return [leaves[position] for position in range(len(leaves))]
