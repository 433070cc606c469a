"""Pictures of results. Only these need matplotlib, and they import it when they are called."""

from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from sdjax.ir.dtypes import HostArray
from sdjax.ir.errors import UnsupportedError, printable

_MOST_NUMBERED, _MOST_NAMED, _MOST_IN_LEGEND = 15, 40, 12
_MOST_MARKED = 30  # points of a line


def plot_epochs(lines: Mapping[str, tuple[Any, Any]], quantity: str, ax: Any) -> Any:
    """Each line is its epochs and its values."""
    ax = _axes(ax)
    drawn = [ax.plot(x, y, marker="." if len(x) <= _MOST_MARKED else None)[0] for x, y in lines.values()]
    ax.set(xlabel="epoch", ylabel=_literal(quantity))
    ax.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    _legend(ax, drawn, lines)
    return ax


def plot_roc(curves: Mapping[str, tuple[Any, Any]], ax: Any) -> Any:
    """Each curve is its false and its true positive rates."""
    ax = _axes(ax)
    drawn = [ax.plot(*curve)[0] for curve in curves.values()]
    ax.axline((0, 0), (1, 1), color="gray", linestyle=":", linewidth=1)
    ax.set(xlabel="false positive rate", ylabel="true positive rate", aspect="equal")
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    if 0 < len(curves) <= _MOST_IN_LEGEND:
        _legend(ax, drawn, curves, loc="lower right")
    return ax


def plot_confusion(matrix: HostArray, names: Sequence[str], ax: Any) -> Any:
    """Counts, or shares if `matrix` holds floats."""
    ax, shares = _axes(ax), matrix.dtype.kind == "f"
    top = 1 if shares else max(matrix.max(), 1)
    ax.figure.colorbar(ax.imshow(matrix, cmap="Blues", vmin=0, vmax=top), ax=ax)
    ax.set(xlabel="predicted class", ylabel="true class")
    ax.grid(False)
    if len(names) <= _MOST_NAMED:
        labels, slanted = list(map(_literal, names)), sum(map(len, names)) > 40
        ax.set_xticks(range(len(names)), labels, rotation=45 if slanted else 0, ha="right" if slanted else "center")
        ax.set_yticks(range(len(names)), labels)
    for (row, column), n in np.ndenumerate(matrix) if len(names) <= _MOST_NUMBERED else ():
        style = {"color": "white" if n > top / 2 else "black", "fontsize": min(10, 90 / len(names))}
        ax.text(column, row, f"{n:.2f}" if shares else str(n), ha="center", va="center", **style)
    return ax


def _axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    try:
        pyplot = import_module("matplotlib.pyplot")
    except ImportError:
        raise UnsupportedError("plots need matplotlib: pip install 'sdjax[plot]'.") from None
    return pyplot.subplots(layout="constrained")[1]


def _legend(ax: Any, lines: Sequence[Any], names: Iterable[str], **options: Any) -> None:
    """The names are set afterwards, since matplotlib before 3.10 leaves out those that start with an underscore."""
    for text, name in zip(ax.legend(lines, ["line"] * len(lines), **options).get_texts(), names, strict=True):
        text.set_text(_literal(name))


def _literal(text: str) -> str:
    """matplotlib would read what lies between two dollars as TeX."""
    return printable(text).replace("$", r"\$")
