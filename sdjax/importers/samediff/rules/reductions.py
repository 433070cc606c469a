"""Reductions, losses and products."""

from typing import Any

import numpy as np

from sdjax.importers.samediff.flat import Family
from sdjax.importers.samediff.reading import Reading, reads
from sdjax.importers.samediff.table import ENTRIES
from sdjax.ir.errors import UnsupportedError


@reads("var", "std")
def _spread(n: Reading) -> Any:
    return n.plain(bias_corrected=n.node.properties.get("biasCorrected") is not False)


@reads(*(entry.name for entry in ENTRIES if entry.family is Family.REDUCE_3))
def _distance(n: Reading) -> Any:
    """A tensor of lower rank is paired with each slice of the other."""
    op, found = n.arguments()
    found["x"], found["y"] = n.build("pair_with_slices", found["x"], found["y"], axis=found["axis"])
    if op == "count_not_close":
        found["eps"] = n.node.properties.get("eps") or n.real(2, 1e-5)
        return n.call("cast", n.call(op, **found), n.dtype)
    return n.call(op, **found)


@reads("cumsum", "cumprod")
def _cumulative(n: Reading) -> Any:
    """Java lists the axes twice."""
    n.node.ints[2:] = dict.fromkeys(n.node.ints[2:])
    return n.plain()


@reads("sufficient_statistics")
def _statistics(n: Reading) -> Any:
    """The shift is only passed on."""
    return [*n.build("sufficient_statistics", n.as_result(0), axis=n.inputs[1]), *n.inputs[2:]]


@reads("bincount")
def _bincount(n: Reading) -> Any:
    values, *rest = n.inputs
    weights = rest.pop(0) if len(rest) % 2 else None
    if (known := n.known(weights)) is not None and not known.size:
        weights = None
    return n.call("cast", n.call("bincount", values, weights, *(rest or n.node.ints[:2])), n.dtype)


@reads("confusion_matrix")
def _confusion(n: Reading) -> Any:
    """Each weight is cast to the result's dtype before it is added."""
    return n.plain(weights=n.as_result(2) if len(n.inputs) > 2 else None)


@reads("softmax_cross_entropy_loss")
def _softmax_cross_entropy(n: Reading) -> Any:
    """Smoothing divides by the size of axis 1, and an unreduced loss keeps the axis of the classes."""
    labels = n.as_result(2)
    if smoothing := n.real(0):
        share = n.call("div", smoothing, n.call("cast", n.call("size_at", labels, 1), n.dtype))
        labels = n.call("add", n.call("mul", labels, 1 - smoothing), share)
    (loss,) = n.plain(labels=labels, label_smoothing=0.0)
    return loss if n.integer(0) else n.call("expand_dims", loss, -1)


@reads("cosine_distance_loss")
def _cosine_distance(n: Reading) -> Any:
    """Unless there is one weight for all, the mean is over the losses that are not 0, and not over the weights."""
    if n.integer(0) != 3 or ((weights := n.known(n.inputs[1])) is not None and weights.size == 1):
        return n.plain()
    (losses,) = n.plain(loss_reduce="none")
    counted = n.call("cast", n.call("count_non_zero", losses), n.dtype)
    mean = n.call("divide_no_nan", n.call("reduce_sum", losses), counted)
    return n.call("where", n.call("eq", n.call("size", n.inputs[1]), 1), *n.plain(), mean)


@reads("matmul")
def _matmul(n: Reading) -> Any:
    return n.plain() if n.real(0, 1.0) == 1 else n.call("mul", *n.plain(), n.real(0))


@reads("xw_plus_b")
def _linear(n: Reading) -> Any:
    return n.plain(weights=n.call("permute", n.as_result(1))) if n.integer(0) == 1 else n.plain()


@reads("tensordot")
def _tensordot(n: Reading) -> Any:
    """Each list of axes follows its length. The kernel ignores the flags that ask for transposes."""
    count, *rest = n.node.ints
    return n.call("tensor_mmul", n.as_result(0), n.as_result(1), rest[:count], rest[count + 1 :][: rest[count]])


@reads("batched_gemm")
def _batched_gemm(n: Reading) -> Any:
    """BLAS reads the row-major operands as column-major ones."""
    flip_a, flip_b, rows, columns, inner, *leading, count = n.node.ints
    shapes = (
        (rows, inner) if flip_a in (1, 112) else (inner, rows),
        (inner, columns) if flip_b in (1, 112) else (columns, inner),
    )
    if leading != [shapes[0][1], shapes[1][1], rows] or len(n.inputs) != 2 + 2 * count:
        raise UnsupportedError("with sizes that make Java read or write beside its matrices")
    factors = n.call("broadcast_to", n.call("reshape", n.inputs[0], -1), count)
    results = []
    for k in range(count):
        a, b = (n.call("reshape", n.inputs[2 + k + side * count], shapes[side]) for side in (0, 1))
        product = n.call("mmul", a, b, flip_a not in (1, 112), flip_b not in (1, 112), True)
        results.append(
            n.call("mul", n.call("reshape", product, (rows, columns)), n.call("gather", factors, np.int32(k)))
        )
    return results


@reads("lstsq")
def _lstsq(n: Reading) -> Any:
    """Only the fast way is regularised."""
    return n.plain() if n.flag(0, True) else n.plain(l2_regularizer=0.0)
