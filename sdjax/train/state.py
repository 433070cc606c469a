"""The updater's state, and how it survives edits to the graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from sdjax.ir.graph import Value
from sdjax.ir.types import TensorType
from sdjax.lowering.runtime import Runtime


@dataclass(eq=False)
class UpdaterState:
    """An optax state, kept flat: flattening its tuples at every step would cost as much as a small step."""

    updater: Any
    variables: list[Value]
    names: list[str]  # the keys under which the updater knows the variables
    types: list[TensorType]
    structure: Any
    leaves: list[Any]
    identity: object = field(default_factory=object)  # tells the executables of one state from another's

    @staticmethod
    def start(runtime: Runtime, updater: Any, variables: list[Value], old: UpdaterState | None) -> UpdaterState:
        """A state for these variables. What `old` holds for them is kept if it is the same updater's."""
        names = [value.name for value in variables]
        types = [value.type for value in variables]
        old = old if old is not None and old.updater is updater else None
        if old is not None and (old.variables, old.names, old.types) == (variables, names, types):
            old.leaves = runtime.place(old.leaves)  # the device may have changed
            return old
        # Jitted, this is one compilation and not one for each shape.
        with jax.numpy_dtype_promotion("standard"):
            fresh = jax.jit(updater.init)(dict(zip(names, runtime.weights(variables), strict=True)))
        leaves, structure = jax.tree.flatten(fresh)
        state = UpdaterState(updater, variables, names, types, structure, leaves)
        kept = old._by_place() if old is not None else {}
        leaves = [kept.get(place, leaf) for place, leaf in state._by_place().items()]
        # An updater may start from the weights themselves, and one buffer cannot be donated twice.
        state.leaves = runtime.place([np.array(leaf) if _is_plain(leaf) else leaf for leaf in leaves])
        return state

    def copy(self, runtime: Runtime, copies: Mapping[Value, Value]) -> UpdaterState:
        """This state for a copy of its graph, in buffers of its own."""
        leaves = runtime.place([np.array(leaf) if _is_plain(leaf) else leaf.copy() for leaf in self.leaves])
        variables = [copies[value] for value in self.variables]
        return UpdaterState(self.updater, variables, self.names, self.types, self.structure, leaves)

    def _by_place(self) -> dict[Any, Any]:
        """The leaves by their path and type, with variables in the place of their names."""
        by_name = dict(zip(self.names, self.variables, strict=True))
        found = {}
        for path, leaf in jax.tree.leaves_with_path(self.structure.unflatten(self.leaves)):
            keys = tuple(by_name.get(getattr(key, "key", ""), key) for key in path)
            found[keys, leaf.shape, leaf.dtype] = leaf
        return found


def _is_plain(leaf: jax.Array) -> bool:
    """Whether NumPy can hold the leaf, as it can all but random keys."""
    return not jax.numpy.issubdtype(leaf.dtype, jax.dtypes.extended)
