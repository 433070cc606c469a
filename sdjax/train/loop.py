"""The loop of `fit`: epochs, validation, and the order in which listeners hear of them."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from sdjax.ir.dtypes import HostArray
from sdjax.ir.errors import ArgumentError, FeedError, count
from sdjax.ir.graph import Value
from sdjax.listeners.protocol import At, Listener, ListenerResponse, Model, Operation
from sdjax.listeners.records import History, Loss, LossCurve
from sdjax.train.batches import as_batches, batch_by_name
from sdjax.train.config import TrainingConfig
from sdjax.train.trainer import Trainer

_CALLBACKS = [name for name in vars(Listener) if not name.startswith("_")]
_OTHER_TIERS = (
    "pre_update",
    "activation_available",
    "op_execution",
    "pre_op_execution",
    "required_variables",
)
_UNREAD = 1024  # losses that may wait on the device before the older half is added up


class Audience:
    """The listeners that are active in one operation. A listener is any object with some of the callbacks."""

    def __init__(self, model: Model, listeners: list[Any], operation: Operation) -> None:
        self.model, self.operation = model, operation
        default = Listener().is_active
        self._active = [each for each in listeners if getattr(each, "is_active", default)(operation)]

    def hooks(self, name: str) -> list[Callable[..., Any]]:
        """The overrides of one callback."""
        found = [getattr(listener, name, None) for listener in self._active]
        return [hook for hook in found if hook and getattr(hook, "__func__", None) is not getattr(Listener, name)]

    def tell(self, name: str, *args: Any) -> list[Any]:
        return [hook(self.model, *args) for hook in self.hooks(name)]

    def stops(self, name: str, *args: Any) -> bool:
        """Call every listener, and say whether one asks to stop."""
        responses = [ListenerResponse(each) for each in self.tell(name, *args) if each is not None]
        return ListenerResponse.STOP in responses

    @contextmanager
    def running(self) -> Iterator[None]:
        self.tell("operation_start", self.operation)
        try:
            yield
        finally:
            self.tell("operation_end", self.operation)


def read_listeners(listeners: Any) -> list[Any]:
    found = list(listeners) if isinstance(listeners, Iterable) else [] if listeners is None else [listeners]
    for listener in found:
        if isinstance(listener, type) or not any(hasattr(listener, name) for name in _CALLBACKS):
            raise ArgumentError(f"{listener!r} is no listener: pass an instance of sdjax.listeners.Listener.")
    return found


@dataclass
class Fit:
    """One call of `fit`."""

    model: Model
    trainer: Trainer
    config: Callable[[], TrainingConfig]  # asked at every step, since a listener may set another
    losses: tuple[Value, ...]
    name_of: Callable[[Any], str]

    def run(self, data: Any, epochs: int, validation: Any, frequency: int, listeners: Any) -> History:
        epochs, frequency = count(epochs, "epochs"), count(frequency, "validation_frequency")
        data, listeners = as_batches(data, "data", epochs), read_listeners(listeners)
        if validation is not None:
            validation = as_batches(validation, "validation", -(-epochs // frequency))
        training = Audience(self.model, listeners, Operation.TRAINING)
        validating = Audience(self.model, listeners, Operation.TRAINING_VALIDATION)
        means: list[HostArray] = []
        validation_means: list[HostArray] = []
        validation_times: list[float] = []
        began = time.perf_counter()
        with self.trainer.guard.installed(), training.running():
            for epoch in range(epochs):
                start = time.perf_counter()
                training.tell("epoch_start", self._at())
                means.append(self._pass(data, training))
                stop = training.stops("epoch_end", self._at(), self._curve(means), _millis_since(start))
                if validation is not None and epoch % frequency == 0 and not stop:
                    start = time.perf_counter()
                    with validating.running():
                        validation_means.append(self._pass(validation, validating))
                    validation_times.append(_millis_since(start))
                    stop = training.stops("validation_done", self._at(), validation_times[-1])
                self.config().epoch_count += 1
                if stop:
                    break
        return History(self._curve(means), self._curve(validation_means), _millis_since(began), validation_times)

    def _pass(self, data: Iterable[Any], audience: Audience) -> HostArray:
        """Go through `data` once, training or validating, and return the mean of each loss."""
        model, operation, losses = self.model, audience.operation, self.losses
        training = operation is Operation.TRAINING
        before, after = audience.hooks("iteration_start"), audience.hooks("iteration_done")
        names = tuple(loss.name for loss in losses)
        total, unread, seen = np.zeros(len(losses)), [], 0
        asked = time.perf_counter()
        for item in data:
            config = self.config()
            batch = batch_by_name(item, config, self.name_of)
            if before or after:
                at = At(config.epoch_count, config.iteration_count if training else seen, operation)
                waited = _millis_since(asked)
            for hook in before:
                hook(model, at, batch, waited)
            values = self.trainer.step(config, losses, batch) if training else self.trainer.measure(losses, batch)
            for hook in after:
                hook(model, at, batch, Loss(names, values))
            seen += 1
            unread.append(values)
            if len(unread) == _UNREAD:
                total += _sum(unread[: _UNREAD // 2])
                del unread[: _UNREAD // 2]
            asked = time.perf_counter()
        if not seen:
            raise FeedError(f"{'data' if training else 'validation'} gave no batch in epoch {self._at().epoch}.")
        return (total + _sum(unread)) / seen

    def _at(self) -> At:
        return At(self.config().epoch_count, self.config().iteration_count, Operation.TRAINING)

    def _curve(self, means: list[HostArray]) -> LossCurve:
        return LossCurve(tuple(loss.name for loss in self.losses), np.reshape(means, (-1, len(self.losses))))


def _sum(values: list[Any]) -> HostArray:
    return np.array([np.asarray(each) for each in values], np.float64).sum(axis=0)


def _millis_since(start: float) -> float:
    return 1000 * (time.perf_counter() - start)
