"""The base class of evaluations, and the names of metrics."""

from collections.abc import Sequence
from enum import auto
from typing import Any, Self

from sdjax.evaluation.serialization import Serializable
from sdjax.ir.enums import Choice
from sdjax.ir.errors import ArgumentError, UnsupportedError, did_you_mean, listing, printable


class Metric(Choice):
    """The metrics that `get_value` gives. Each evaluation lists its own in `metrics`."""

    ACCURACY = auto()
    TOP_N_ACCURACY = auto()
    PRECISION = auto()
    RECALL = auto()
    F1 = auto()
    GMEASURE = auto()
    MCC = auto()
    FAR = auto()
    AUROC = auto()
    AUPRC = auto()
    MSE = auto()
    MAE = auto()
    RMSE = auto()
    RSE = auto()
    PC = auto()
    R2 = auto()


class BaseEvaluation(Serializable):
    """Accumulates batches of labels and predictions, and computes metrics over all of them.

    A subclass implements `eval`, `merge`, `reset`, `new_instance`, `metrics` and `get_value`. For batches with
    sample weights, its `eval` also takes `weights=`.
    """

    def eval(self, labels: Any, predictions: Any, mask: Any = None) -> None:
        """Adds a batch, leaving out what has a mask of 0. A batch that is refused changes nothing."""
        raise NotImplementedError

    def merge(self, other: Self) -> Self:
        """Adds all that `other` has seen, and returns this evaluation."""
        raise NotImplementedError

    def reset(self) -> None:
        """Forgets all batches."""
        raise NotImplementedError

    def new_instance(self) -> Self:
        """An evaluation with the same options, which has seen nothing."""
        raise NotImplementedError

    @property
    def metrics(self) -> tuple[str, ...]:
        """The names that `get_value` takes."""
        return ()

    def get_value(self, metric: Any) -> float:
        """One metric, by its name in any case or by its `Metric`."""
        raise NotImplementedError

    def minimizes(self, metric: Any) -> bool:
        """Whether a lower value of this metric is better."""
        return self._metric(metric) in (Metric.FAR, Metric.MSE, Metric.MAE, Metric.RMSE, Metric.RSE)

    def stats(self) -> str:
        """A report to print."""
        return table([[name, self.get_value(name)] for name in self.metrics])

    def to_dict(self) -> dict[str, Any]:
        """`{"type": the class's name, **its arguments}`, and "state" once it has seen data. See `from_dict`."""
        raise UnsupportedError(f"a {type(self).__name__} holds code of your own, so it cannot be stored.")

    def __repr__(self) -> str:
        values = ", ".join(f"{name} {self.get_value(name):.4g}" for name in self.metrics)
        return f"<{type(self).__name__}{': ' if values else ''}{values}>"

    def _metric(self, metric: Any) -> str:
        name = find_metric(self, metric)
        if name is None:
            hint = did_you_mean(str(metric), self.metrics)
            raise ArgumentError(
                f"{type(self).__name__} has no metric {metric!r}; it has {listing(self.metrics)}.{hint}"
            )
        return name


def find_metric(evaluation: BaseEvaluation, metric: Any) -> str | None:
    """The evaluation's own spelling of a metric, if it has it."""
    if not isinstance(metric, str):
        return None
    names = evaluation.metrics
    return str(metric) if metric in names else next((name for name in names if name.lower() == metric.lower()), None)


def table(rows: Sequence[Sequence[Any]]) -> str:
    """Aligned columns, the first to the left."""
    cells = [[f"{cell:.5g}" if isinstance(cell, float) else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells)
