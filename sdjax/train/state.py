"""The updater's state, and how it survives edits to the graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from sdjax.ir.graph import Value
from sdjax.ir.types import TensorType
from sdjax.lowering.runtime import Runtime
from sdjax.train.packing import Packing, is_plain


@dataclass(eq=False)
class UpdaterState:
    """An optax state, kept flat: flattening its tuples at every step would cost as much as a small step."""

    updater: Any
    variables: list[Value]
    names: list[str]  # the keys under which the updater knows the variables
    types: list[TensorType]
    structure: Any
    packing: Packing
    buffers: list[Any]  # the leaves, packed
    identity: object = field(default_factory=object)  # tells the executables of one state from another's

    @staticmethod
    def start(runtime: Runtime, updater: Any, variables: list[Value], old: UpdaterState | None) -> UpdaterState:
        """A state for these variables. What `old` holds for them is kept if it is the same updater's."""
        names = [value.name for value in variables]
        types = [value.type for value in variables]
        old = old if old is not None and old.updater is updater else None
        if old is not None and (old.variables, old.names, old.types) == (variables, names, types):
            old.buffers = runtime.place(old.buffers)  # the device may have changed
            return old
        # Jitted, this is one compilation and not one for each shape.
        with jax.numpy_dtype_promotion("standard"):
            fresh = jax.jit(updater.init)(dict(zip(names, runtime.weights(variables), strict=True)))
        leaves, structure = jax.tree.flatten(fresh)
        packing = Packing(leaves)
        kept = {} if old is None else old._by_place(old.packing.unpack(_copies(old.buffers)))
        state = UpdaterState(updater, variables, names, types, structure, packing, [])
        leaves = [kept.get(place, leaf) for place, leaf in state._by_place(leaves).items()]
        # Copied, since an updater may start from the weights themselves, and no buffer can be donated twice.
        state.buffers = runtime.place(packing.pack(_copies(leaves), np))
        return state

    def copy(self, runtime: Runtime, copies: Mapping[Value, Value]) -> UpdaterState:
        """This state for a copy of its graph, in buffers of its own."""
        variables = [copies[value] for value in self.variables]
        return replace(self, variables=variables, buffers=runtime.place(_copies(self.buffers)), identity=object())

    def _by_place(self, leaves: list[Any]) -> dict[Any, Any]:
        """The leaves by their path and type, with variables in the place of their names."""
        by_name = dict(zip(self.names, self.variables, strict=True))
        found = {}
        for path, leaf in jax.tree.leaves_with_path(self.structure.unflatten(leaves)):
            keys = tuple(by_name.get(getattr(key, "key", ""), key) for key in path)
            found[keys, leaf.shape, leaf.dtype] = leaf
        return found


def _copies(arrays: list[Any]) -> list[Any]:
    return [np.array(array) if is_plain(array) else array.copy() for array in arrays]
