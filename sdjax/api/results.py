"""The dicts that runs return."""

from collections.abc import Iterable
from typing import Any

import jax

from sdjax.api.tensors import Name
from sdjax.api.variable import SDVariable
from sdjax.ir.dtypes import HostArray


def _name(key: Any) -> Any:
    return key.name if isinstance(key, SDVariable) else key


@jax.tree_util.register_pytree_node_class
class _ByNameOrVariable(dict[str, HostArray]):
    """Results that were asked for by variable: keyed by name, and found by the variable too."""

    def __getitem__(self, key: Name) -> HostArray:
        return super().__getitem__(_name(key))

    def __contains__(self, key: object) -> bool:
        return super().__contains__(_name(key))

    def get(self, key: Name, default: Any = None) -> Any:
        return super().get(_name(key), default)

    def tree_flatten(self) -> tuple[list[HostArray], tuple[str, ...]]:
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], arrays: list[HostArray]) -> "_ByNameOrVariable":
        return cls(zip(names, arrays, strict=True))


def dict_type(asked: list[Any] | None) -> type[dict[str, HostArray]]:
    return _ByNameOrVariable if asked and any(isinstance(name, SDVariable) for name in asked) else dict


def keyed(names: Iterable[str], arrays: Iterable[HostArray], asked: list[Any] | None) -> dict[str, HostArray]:
    return dict_type(asked)(zip(names, arrays, strict=True))
