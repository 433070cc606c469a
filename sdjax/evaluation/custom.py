"""An evaluation made of the user's own functions."""

import copy
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import numpy as np

from sdjax.evaluation.base import BaseEvaluation
from sdjax.ir.errors import ArgumentError


class CustomEvaluation(BaseEvaluation):
    """Keeps what `evaluate(labels, predictions, mask)` returns for each batch in the list `results`.

    Args:
        evaluate: Gets NumPy arrays as they were given, and applies the mask itself, which may be None.
        metrics: By name, functions from the list of results to a number. By default "mean", their plain mean.
        merge: Makes one list of results from two. By default it joins them.
        minimize: The names of the metrics for which lower is better.
    """

    def __init__(
        self,
        evaluate: Callable[[Any, Any, Any], Any],
        metrics: Mapping[str, Callable[[list[Any]], Any]] | None = None,
        *,
        merge: Callable[[list[Any], list[Any]], Any] | None = None,
        minimize: str | Collection[str] = (),
    ) -> None:
        reducers: Any = {"mean": np.mean} if metrics is None else metrics
        if not isinstance(reducers, Mapping) or not all(
            isinstance(k, str) and callable(v) for k, v in reducers.items()
        ):
            raise ArgumentError(f"metrics must be a dict of functions by name, not {metrics!r}.")
        if not callable(evaluate) or not (merge is None or callable(merge)):
            raise ArgumentError("evaluate and merge must be functions.")
        self._evaluate, self._reducers, self._merge = evaluate, dict(reducers), merge
        names = minimize if isinstance(minimize, list | tuple | set) else [minimize]
        self._minimized = {self._metric(name) for name in names}
        self.results: list[Any] = []

    def eval(self, labels: Any, predictions: Any, mask: Any = None) -> None:
        mask = None if mask is None else np.asarray(mask)
        self.results.append(self._evaluate(np.asarray(labels), np.asarray(predictions), mask))

    def merge(self, other: Self) -> Self:
        if not isinstance(other, CustomEvaluation) or other.metrics != self.metrics:
            raise ArgumentError("a CustomEvaluation can be merged only with another that has the same metrics.")
        ours, theirs = list(self.results), list(other.results)
        self.results = list(self._merge(ours, theirs)) if self._merge else ours + theirs
        return self

    def reset(self) -> None:
        self.results = []

    def new_instance(self) -> Self:
        fresh = copy.copy(self)
        fresh.reset()
        return fresh

    @property
    def metrics(self) -> tuple[str, ...]:
        return tuple(self._reducers)

    def get_value(self, metric: Any) -> float:
        """One of `metrics` by name, or any function of the list of results. It is NaN before the first batch."""
        reduce = metric if callable(metric) else self._reducers[self._metric(metric)]
        return float(reduce(list(self.results))) if self.results else math.nan

    def minimizes(self, metric: Any) -> bool:
        return self._metric(metric) in self._minimized
