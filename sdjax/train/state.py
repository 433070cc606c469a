"""The updater's state, and how it survives edits to the graph, copies and files."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from sdjax.ir.dtypes import HostArray
from sdjax.ir.graph import Value
from sdjax.ir.origin import caller
from sdjax.lowering.runtime import Runtime
from sdjax.lowering.sharding import Layout, to_host
from sdjax.train.packing import Packing, is_plain
from sdjax.train.recipe import ACCUMULATION, BY_PATTERN, MAIN, Missing, Optimizer
from sdjax.train.updaters import Updater

Path = tuple[str, ...]


@dataclass(frozen=True)
class Snapshot:
    """A state on the host, which waits for the next step to take up what still fits."""

    leaves: dict[Path, HostArray]
    names: dict[Value, str]  # what the paths call the variables
    updaters: dict[str, Any]

    @staticmethod
    def of(tree: Any, names: dict[Value, str], updaters: dict[str, Any]) -> Snapshot:
        leaves = {path: to_host(x if is_plain(x) else jax.random.key_data(x)) for path, x in _by_path(tree).items()}
        return Snapshot(leaves, names, updaters)

    def copy(self, copies: Mapping[Value, Value] | None = None) -> Snapshot:
        """This state in arrays of its own, for the graph that has the `copies` of its variables."""
        names = self.names if copies is None else {copies[v]: name for v, name in self.names.items() if v in copies}
        return replace(self, leaves={path: leaf.copy() for path, leaf in self.leaves.items()}, names=names)

    def current(self) -> dict[Path, HostArray]:
        """The leaves, under the names that the variables have now."""
        now = {name: value.name for value, name in self.names.items()}
        return {_renamed(path, now): leaf for path, leaf in self.leaves.items()}

    def meant_for(self, updaters: Mapping[str, Any]) -> dict[Path, HostArray]:
        """The leaves to save with these updaters: not those of one that has been replaced since the last step."""
        kept = {
            part
            for part, new in updaters.items()
            if _goes_on(old := self.updaters.get(part), new) or isinstance(old, Missing)
        }
        return {path: leaf for path, leaf in self.current().items() if _part(path) in (*kept, ACCUMULATION)}

    def taken_up(self, fresh: dict[Path, Any], optimizer: Optimizer) -> list[Any]:
        """The leaves of `fresh`, with this state's in the place of those that they stand for."""
        leaves = self.current()
        anonymous = dict.fromkeys([*optimizer.names, *(value.name for value in self.names)], "")
        kept = {ACCUMULATION}
        for part, updater in optimizer.recipe.parts().items():
            old = self.updaters.get(part)
            stored, wanted = (_outline(paths, part, anonymous) for paths in (leaves, fresh))
            if _goes_on(old, updater) or (isinstance(old, Missing) and stored == wanted):
                kept.add(part)
            elif isinstance(old, Missing) and stored:
                warnings.warn_explicit(
                    "the saved updater state does not fit this updater, which starts afresh. To go on where training "
                    "stopped, give the same optax chain; to start afresh quietly, load with load_updater_state=False.",
                    UserWarning,
                    *caller(),
                )
        return [_fitted(leaves.get(path) if _part(path) in kept else None, leaf) for path, leaf in fresh.items()]


@dataclass(eq=False)
class UpdaterState:
    """An optimizer's state, kept flat: flattening its tuples at every step would cost as much as a small step."""

    optimizer: Optimizer
    layout: Layout | None
    structure: Any
    packing: Packing
    buffers: list[Any]  # the leaves, packed

    @staticmethod
    def start(runtime: Runtime, optimizer: Optimizer, old: Snapshot | None) -> UpdaterState:
        # Jitted, this is one compilation and not one for each shape.
        fresh = jax.jit(optimizer.init)(dict(zip(optimizer.names, runtime.weights(optimizer.variables), strict=True)))
        paths, layout = _by_path(fresh), runtime.layout
        leaves = list(paths.values()) if old is None else old.taken_up(paths, optimizer)
        # Copied, since an updater may start from the weights themselves, and no buffer can be donated twice.
        leaves = [to_host(leaf).copy() if is_plain(leaf) else leaf.copy() for leaf in leaves]
        packing = Packing(leaves, wanted=layout is None)
        if layout is None:
            buffers = runtime.place(packing.pack(leaves, np))
        else:
            owners = dict(zip(optimizer.names, optimizer.variables, strict=True))
            buffers = [layout.place(x, _owner(path, x, owners)) for path, x in zip(paths, leaves, strict=True)]
        return UpdaterState(optimizer, layout, jax.tree.structure(fresh), packing, buffers)

    def snapshot(self) -> Snapshot:
        """The state on the host. Its arrays may be views, which the next step outdates."""
        buffers = [to_host(buffer) if is_plain(buffer) else buffer for buffer in self.buffers]
        names = dict(zip(self.optimizer.variables, self.optimizer.names, strict=True))
        return Snapshot.of(self.structure.unflatten(self.packing.unpack(buffers)), names, self.optimizer.recipe.parts())


def resumed(tree: Any, optimizer: Optimizer, old: Snapshot | None) -> Any:
    """A fresh state, with what `old` has for it."""
    return (
        tree if old is None else jax.tree.unflatten(jax.tree.structure(tree), old.taken_up(_by_path(tree), optimizer))
    )


def _by_path(tree: Any) -> dict[Path, Any]:
    found = {}
    for keys, leaf in jax.tree.leaves_with_path(tree):
        path = tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)
        found[path[1:] if path[0] == MAIN else path] = leaf
    return found


def _goes_on(old: Any, new: Any) -> bool:
    """One of Java's updaters keeps its state when only its learning rate, say, is another."""
    return old is new or (isinstance(old, Updater) and type(old) is type(new))


def _part(path: Path) -> str:
    return path[0] if path and path[0].startswith((BY_PATTERN, ACCUMULATION)) else MAIN


def _renamed(path: Path, names: Mapping[str, str]) -> Path:
    """Only the last key that is a variable's name is taken for one: a slot may be called "m" too."""
    for position in reversed(range(len(path))):
        if path[position] in names:
            return (*path[:position], names[path[position]], *path[position + 1 :])
    return path


def _outline(paths: Iterable[Path], part: str, anonymous: Mapping[str, str]) -> set[Path]:
    return {_renamed(path, anonymous) for path in paths if _part(path) == part}


def _owner(path: Path, leaf: Any, variables: Mapping[str, Value]) -> Value | None:
    """The variable that a leaf has an entry for each element of."""
    value = next((variables[key] for key in reversed(path) if key in variables), None)
    return value if value is not None and value.type.shape == leaf.shape else None


def _fitted(stored: HostArray | None, fresh: Any) -> Any:
    if stored is not None and not is_plain(fresh):
        return jax.random.wrap_key_data(jax.numpy.array(stored), impl=jax.random.key_impl(fresh))
    return fresh if stored is None or stored.shape != fresh.shape else stored.astype(fresh.dtype, copy=False)
