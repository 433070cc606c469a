"""How a graph is to be trained."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from sdjax.ir.errors import ArgumentError, count

_NAME_LISTS = ("features", "labels", "loss_variables")
_COUNTERS = ("iteration_count", "epoch_count")


@dataclass(eq=False)
class TrainingConfig:
    """The updater, the meaning of a batch's parts, and how far training has come.

    Attributes:
        updater: Any optax `GradientTransformation`. It sees the variables as a dict by name. Its state lasts
            across calls of `fit`, and starts afresh when another updater takes its place.
        features: The placeholders that take the features of a `(features, labels)` batch, in order.
        labels: The placeholders that take its labels. Neither list is needed for batches that are dicts.
        loss_variables: What to minimise if the graph marks no loss.
        iteration_count: Steps taken so far.
        epoch_count: Epochs finished so far.
    """

    updater: Any
    _: KW_ONLY
    features: Sequence[Any] = ()
    labels: Sequence[Any] = ()
    loss_variables: Sequence[Any] = ()
    iteration_count: int = 0
    epoch_count: int = 0

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _NAME_LISTS:
            items = value if isinstance(value, list | tuple) else [] if value is None else [value]
            value = [getattr(item, "name", item) for item in items]
            if not all(isinstance(item, str) for item in value):
                raise ArgumentError(f"{name} takes names or variables, not {items!r}.")
        elif name == "updater" and not (hasattr(value, "init") and hasattr(value, "update")):
            raise ArgumentError(f"updater must be an optax transformation such as optax.adam(1e-3), not {value!r}.")
        elif name in _COUNTERS and not (type(value) is int and value >= 0):
            value = count(value, name, least=0)
        object.__setattr__(self, name, value)


def rename_in(config: TrainingConfig, old: str, new: str) -> None:
    for field in _NAME_LISTS:
        setattr(config, field, [new if name == old else name for name in getattr(config, field)])
