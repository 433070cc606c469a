"""What all layers have in common: a name scope, variables that are new or shared, and an activation."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from sdjax.api.activation import Activation
from sdjax.api.names import Name, handle_of, name_of, usable
from sdjax.api.variable import SDVariable
from sdjax.ir.dtypes import DType, is_float
from sdjax.ir.errors import ArgumentError, DTypeError, GraphError, ShapeError, did_you_mean, listing
from sdjax.ir.origin import caller
from sdjax.ir.types import show_shape
from sdjax.ops import OPS
from sdjax.transforms.lora import adapters_of

if TYPE_CHECKING:
    from sdjax.api.samediff import SameDiff

ActivationLike: TypeAlias = str | Callable[[SDVariable], SDVariable] | None

_PLAIN = "relu relu6 leaky_relu elu selu swish hard_swish mish tanh sigmoid softplus softsign softmax log_softmax"
# Each name's op and attributes. Java's "gelu" and "hard_sigmoid" are not the functions that other libraries mean.
_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {name: (name, {}) for name in _PLAIN.split()} | {
    "gelu": ("gelu", {"approximate": "none"}),
    "gelu_tanh": ("gelu", {"approximate": "tanh"}),
    "hard_sigmoid": ("hard_sigmoid", {"alpha": 1 / 6}),
    "silu": ("swish", {}),
    "linear": ("identity", {}),
}


@dataclass(frozen=True)
class Layer:
    """A layer that is being built."""

    sd: SameDiff
    kind: str
    name: str
    shared: str | None  # the layer whose variables it uses

    def op(self, op: str, /, *args: Any, **kwargs: Any) -> Any:
        return self.sd._build(OPS[op], args, kwargs, None)

    def require(self, x: Any, *axes: str) -> None:
        """Check that `x` is a tensor with these axes. The first may be "...", for any number of others."""
        if not isinstance(x, SDVariable):
            raise ArgumentError(
                f"{self.kind} takes a tensor of the graph, such as a placeholder, not a {type(x).__name__}."
                f"\n  {caller()}"
            )
        usable(self.sd, x)
        if x.ndim is None or (x.ndim < len(axes) - 1 if axes[0] == "..." else x.ndim != len(axes)):
            raise ShapeError(
                f"{self.kind} needs [{', '.join(axes)}], but {x.name!r} has the shape {show_shape(x.shape)}."
                f"\n  {caller()}"
            )

    def features(self, x: SDVariable, *axes: str) -> tuple[int, DType]:
        """The size of the last axis of a float tensor with these axes, and its dtype."""
        self.require(x, *axes)
        if x.dtype is None or not is_float(x.dtype):
            raise DTypeError(f"{self.kind} needs floats, but {x.name!r} is {x.dtype}. Cast it first.\n  {caller()}")
        if not x.shape or not (size := x.shape[-1]):
            raise ShapeError(
                f"{self.kind} needs to know the size of the last axis, but {x.name!r} has the shape "
                f"{show_shape(x.shape)}. Give that size in the placeholder, or in a reshape.\n  {caller()}"
            )
        return size, x.dtype

    def weight(self, role: str, shape: tuple[int, ...], dtype: DType, init: Any, **fans: int) -> SDVariable:
        """A new variable, or the shared layer's."""
        return self.stored(role, shape, dtype, lambda: self.sd.var(role, shape=shape, dtype=dtype, init=init, **fans))

    def stored(self, role: str, shape: tuple[int, ...], dtype: DType, make: Callable[[], SDVariable]) -> SDVariable:
        """The result of `make`, or the shared layer's tensor in this role."""
        if self.shared is None:
            return make()
        graph, name = self.sd._graph, f"{self.shared}/{role}"
        if (value := graph.get(name)) is None or not value.stored:
            hint = did_you_mean(name, (each.name for each in graph.arrays))
            raise GraphError(f"{self.kind} cannot share {self.shared!r}: there is no {name!r}.{hint}\n  {caller()}")
        if (value.type.shape, value.type.dtype) != (shape, dtype):
            raise ShapeError(
                f"{self.kind} cannot share {name!r}, which is {value.type.shape} {value.type.dtype}: "
                f"it needs {shape} {dtype}.\n  {caller()}"
            )
        adapter = adapters_of(graph).get(value)  # the shared layer computes with its LoRA, so this one must too
        return handle_of(self.sd, value if adapter is None else adapter.outputs[0])

    def part(self, name: str) -> dict[str, Any]:
        """The `name` and `share` of a layer inside this one."""
        return {"name": name, "share": self.shared and f"{self.shared}/{name}"}

    def result(self, y: SDVariable, activation: ActivationLike = None) -> SDVariable:
        """The activation of `y`, under the layer's name."""
        y = self._activated(y, activation)
        if y._value.node is None or y.name.rpartition("/")[0] != self.name:
            y = self.op("identity", y)  # it has a name of its own to keep
        self.sd._graph.rename(y._value, self.name)
        self.sd._state.layer_scopes[y._value] = self.shared or self.name
        return y

    def _activated(self, y: SDVariable, activation: ActivationLike) -> SDVariable:
        if activation is None:
            return y
        if isinstance(activation, Activation):
            return activation.as_samediff(self.sd, y)
        if callable(activation):
            if not isinstance(result := activation(y), SDVariable):
                raise ArgumentError(f"the activation must return a tensor, not a {type(result).__name__}.")
            return result
        if not isinstance(activation, str) or activation not in _ACTIVATIONS:
            choices = listing(sorted(_ACTIVATIONS), most=len(_ACTIVATIONS))
            hint = did_you_mean(str(activation), _ACTIVATIONS) or f" Choose from {choices}, or give a function."
            raise ArgumentError(f"there is no activation {activation!r}.{hint}\n  {caller()}")
        op, attributes = _ACTIVATIONS[activation]
        return self.op(op, y, **attributes)


def _free_name(sd: SameDiff, kind: str) -> str:
    """A name that is no tensor's, nor the scope of a stored one, as that of a layer whose result was renamed is."""
    graph, numbered = sd._graph, (f"{sd._builder.prefix}{kind}_{n}" for n in itertools.count(1))
    return next(
        name
        for name in itertools.chain([sd._builder.name(None, kind)], numbered)
        if graph.get(name) is None and not any(value.name.startswith(f"{name}/") for value in graph.arrays)
    )


@contextmanager
def new_layer(sd: SameDiff, kind: str, name: str | None, share: Name | None = None) -> Iterator[Layer]:
    """Open a layer's name scope. If the block raises, the graph stays as it was."""
    shared = None if share is None else name_of(sd._graph, share)
    if shared is not None and (result := sd._graph.get(shared)) is not None:
        shared = sd._state.layer_scopes.get(result, shared)  # it may have been renamed, or share another's itself
    name = _free_name(sd, kind) if name is None else sd._builder.name(name, kind).rstrip("/")
    if (taken := sd._graph.get(name)) is not None:
        raise GraphError(
            f"the name {name!r} is taken. Choose another, or start a new SameDiff. To use that layer's weights "
            f"again, write share={name!r}.\n  the first was {taken.origin}"
        )
    with sd._graph.transaction(), sd._builder.scope(name, absolute=True):
        yield Layer(sd, kind, name, shared)
