"""The values that are neither tensors nor lists of them: an empty optional, and maps."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeAlias

import jax

from sdjax.ir.dtypes import STRING, DType, HostArray
from sdjax.ops.signature import Operand
from sdjax.ops.tensor_list import TensorList


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Nothing:
    """An optional that is empty. One that is not is just its content."""

    dtype: DType = field(metadata={"static": True})
    shape = ()


@dataclass(frozen=True)
class Table:
    """A map, or one for each row of `values`. Like strings, whose dtype it has, it never leaves the host."""

    keys: HostArray
    values: HostArray
    dtype = STRING

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


Keyed: TypeAlias = Annotated[Table, Operand("O", shared=False)]


def unpacked(found: Any, convert: Callable[[Any], Any]) -> Any:
    """A result in Python's own containers, with `convert` applied to each tensor."""
    if isinstance(found, Nothing):
        return None
    if isinstance(found, TensorList):
        return [None if item is None else convert(item) for item in found.elements()]
    if isinstance(found, Table):
        keys, values = found.keys.tolist(), found.values.tolist()
        maps = [dict(zip(keys, row, strict=True)) for row in (values if found.values.ndim > 1 else [values])]
        return maps if found.values.ndim > 1 else maps[0]
    return convert(found)
