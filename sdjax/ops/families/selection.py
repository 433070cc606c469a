"""Ops whose results' sizes depend on the data.

Without `size=`, an earlier stage measures them, which your own `jit` cannot trace. With it, results are cut or
padded to that size.
"""

from sdjax.ops.context import index_dtype, settle, xp
from sdjax.ops.geometry import need_rank
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Size, Tensor


@op("sd", "op.Where")
def argwhere(x: Tensor, *, size: Size = None) -> Array:
    """The int64 coordinates of the elements that are not zero, one to a row. Rows of -1 pad them to `size`."""
    need_rank(x, 1)
    (rows,) = settle(xp.count_nonzero(x), size)
    return xp.argwhere(x, size=rows, fill_value=-1).astype(index_dtype())
