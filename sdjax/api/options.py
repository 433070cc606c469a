"""The part of `SameDiff` that holds its run options. A new one is a key of `Options` and a property of `Configured`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypedDict, cast

from sdjax.api.editing import Editing
from sdjax.ir.errors import ArgumentError, count, did_you_mean
from sdjax.lowering.options import read_device, read_optimize, read_precision


class Options(TypedDict, total=False):
    """The settings of this process that `SameDiff`, `load` and the importers take. No file holds them."""

    device: Any
    max_executables: int
    optimize: bool | str


def require_options(names: Iterable[str], others: Iterable[str] = ()) -> None:
    for name in names:
        if name not in Options.__annotations__:
            raise ArgumentError(f"there is no option {name}=.{did_you_mean(name, [*Options.__annotations__, *others])}")


class Configured(Editing):
    """A base of `SameDiff`."""

    def _options(self) -> Options:
        return cast(Options, {name: getattr(self, name) for name in Options.__annotations__})

    def _configure(self, options: Options) -> None:
        require_options(options, ["seed", "precision"])
        for name, setting in options.items():
            setattr(self, name, setting)

    @property
    def device(self) -> Any:
        """The device that was chosen, or None for JAX's default. Setting it moves the weights."""
        return self._runtime.device

    @device.setter
    def device(self, device: Any) -> None:
        if (device := read_device(device)) != self.device:
            self._runtime.configure(device, self.precision)

    @property
    def precision(self) -> str | None:
        """The precision of matrix products, or None for JAX's own setting."""
        return self._runtime.precision

    @precision.setter
    def precision(self, precision: Any) -> None:
        self._runtime.configure(self.device, read_precision(precision))

    @property
    def max_executables(self) -> int:
        """How many compiled programs are kept. The least recently used goes first."""
        return self._runtime.executables.capacity

    @max_executables.setter
    def max_executables(self, capacity: int) -> None:
        self._runtime.executables.capacity = count(capacity, "max_executables")

    @property
    def optimize(self) -> bool | str:
        """Which rewrites the optimiser makes: all (True), none (False), or with "exact" only those that change no
        arithmetic beyond the order of sums."""
        return self._runtime.optimize

    @optimize.setter
    def optimize(self, optimize: bool | str) -> None:
        self._change("optimize", read_optimize(optimize))

    def _change(self, name: str, setting: Any) -> None:
        """Set an attribute of the runtime that compiled programs depend on."""
        with self._runtime.lock:
            if setting != getattr(self._runtime, name):
                setattr(self._runtime, name, setting)
                self._graph.edited()
