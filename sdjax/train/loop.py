"""The loop of `fit`: epochs, validation, and the order in which listeners are called."""

import itertools
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sdjax.ir.dtypes import is_float
from sdjax.ir.errors import FeedError
from sdjax.ir.graph import Value
from sdjax.ir.origin import caller
from sdjax.listeners.evaluations import HistoryListener
from sdjax.listeners.history import History
from sdjax.listeners.losses import Loss, LossAccumulator, curve_of
from sdjax.listeners.processes import broadcast_from_first
from sdjax.listeners.protocol import At, Model, Operation
from sdjax.listeners.score import ScoreListener
from sdjax.runtime.feeds import prepare
from sdjax.train.batch_weights import BatchWeights
from sdjax.train.batches import Batch, own_copy, read_batch
from sdjax.train.config import TrainingConfig
from sdjax.train.frames import check_frames
from sdjax.train.listener_set import ListenerSet
from sdjax.train.progress import EpochProgress, fingerprint
from sdjax.train.sources import Source, grouped, prefetched
from sdjax.train.trainer import Trainer
from sdjax.train.unused import warn_of_no_gradient

_PREFETCH = 2  # batches, on an accelerator


@dataclass
class TrainingLoop:
    """One call of `fit`."""

    model: Model
    trainer: Trainer
    config: Callable[[], TrainingConfig]  # asked at every step, since a listener may set another
    choose_losses: Callable[[], tuple[Value, ...]]
    name_of: Callable[[Any], str]
    resolve: Callable[[str], Value]
    prefetch: int | None
    resume: bool | None
    _chosen: tuple[Any, Any, Any] = (None, None, None)  # the lists that the losses were chosen from

    def _update_losses(self, config: TrainingConfig) -> None:
        """Choose the losses, and again if a listener has changed them."""
        runtime, graph = self.trainer.runtime, self.trainer.runtime.graph
        named, objectives, marked = self._chosen
        if named is not config.loss_variables or objectives is not config.objectives or marked is not graph.losses:
            self._chosen, self.losses = (config.loss_variables, config.objectives, graph.losses), self.choose_losses()
            self._names = tuple(loss.name for loss in self.losses)
            self._batch_weights = BatchWeights(graph, runtime.plan(self.losses), config.labels)

    def run(
        self, data: Source, epochs: int, validation: Source | None, frequency: int, groups: list[list[Any]]
    ) -> History:
        self._update_losses(config := self.config())
        evaluations = HistoryListener(config.train_evaluations, config.validation_evaluations)
        groups = [[evaluations] if config.train_evaluations or config.validation_evaluations else [], *groups]
        training, validating = (
            ListenerSet(self.model, groups, operation, self.resolve, inside_out=True)
            for operation in (Operation.TRAINING, Operation.TRAINING_VALIDATION)
        )
        self.trainer.validates = validation is not None
        earlier = config.epoch_count
        unchecked: int | None = self.trainer.steps(config)  # the step from which gradients have yet to be checked
        training.notify("fit_planned", epochs, data.batches)
        means: list[dict[str, float]] = []
        validation_means: list[dict[str, float]] = []
        validation_times: list[float] = []
        began = time.perf_counter()
        with self.trainer.guard.installed(), self.trainer.explaining_failures(), training.running():
            for epoch in range(epochs):
                start = time.perf_counter()
                training.notify("epoch_start", self._at())
                progress = self._train_epoch(data, training, last=epoch == epochs - 1)
                try:
                    progress.length = progress.losses.batches
                    means.append(progress.losses.means())
                    if unchecked is not None and self._check_gradients(unchecked, last=epoch == epochs - 1):
                        unchecked = None
                    stop = training.should_stop("epoch_end", self._at(), curve_of(means), _millis_since(start))
                    if validation is not None and epoch % frequency == 0 and not stop:
                        start = time.perf_counter()
                        with validating.running():
                            losses = LossAccumulator()
                            self._run_batches(validation, self._batches(validation), validating, losses)
                        validation_means.append(losses.means())
                        validation_times.append(_millis_since(start))
                        stop = training.should_stop("validation_done", self._at(), validation_times[-1])
                finally:
                    with self.trainer.guard:
                        self.config().epoch_count += 1
                        self.trainer.progress = None
                if stop:
                    break
        return History(
            curve_of(means),
            curve_of(validation_means, self._names),
            _millis_since(began),
            validation_times,
            evaluations.training_evaluations,
            evaluations.validation_evaluations,
            [1 + n * frequency for n in range(len(validation_means))],
            earlier,
        )

    def evaluate(self, data: Source, listeners: ListenerSet) -> float:
        """The total loss over `data`, as validation measures it."""
        self._update_losses(self.config())
        with listeners.running():
            self._run_batches(data, self._batches(data), listeners, totals := LossAccumulator())
        return sum(totals.means().values())

    def _check_gradients(self, first_step: int, last: bool) -> bool:
        """Warn of variables that have had no gradient, unless it is better to wait for a second update."""
        trainer, config = self.trainer, self.config()
        updates = (trainer.steps(config) - first_step) // config.accumulation_steps
        if (updates < 2 and not last) or trainer.state is None or trainer.steps(config) == first_step:
            return False
        optimizer, known = trainer.state.optimizer, trainer.had_gradient
        unmeasured = optimizer.variables if trainer.check_finite is False else ()
        known.update(warn_of_no_gradient(trainer.runtime.graph, optimizer, known.union(unmeasured), updates))
        return True

    def _train_epoch(self, data: Source, listener_set: ListenerSet, last: bool) -> EpochProgress:
        """Train on what is left of this epoch."""
        batches = self._batches(data, remember=True)
        first = next(batches)
        config, old, layout = self.config(), self.trainer.progress, self.trainer.runtime.weights.layout
        progress = EpochProgress(
            self.trainer.epochs(config), self.trainer.steps(config), fingerprint(first), data.batches
        )
        done = 0
        if old is not None and (old.loaded if self.resume is None else self.resume):
            same = (old.epoch, old.fingerprint) == (progress.epoch, progress.fingerprint)
            same &= old.length in (None, progress.length) or progress.length is None
            done = max(progress.first_iteration - old.first_iteration, 0) if same else 0
        if layout is not None and layout.spans_processes:
            done = broadcast_from_first(done)
            if not layout.local_batches:
                _require_one_batch(progress.fingerprint)
        if done and old is not None:
            progress.first_iteration, progress.losses = old.first_iteration, old.losses
        self.trainer.progress = progress
        before, left = progress.losses.batches, itertools.islice(itertools.chain([first], batches), done, None)
        try:
            self._run_batches(data, left, listener_set, progress.losses, first if done else None)
        except BaseException:
            self.trainer.check_pending(self.config(), replay=False)
            raise
        self.trainer.check_pending(self.config())
        if last and progress.losses.batches == before:
            warnings.warn_explicit(
                f"fit trained on nothing: it resumed epoch {config.epoch_count} after {done} batches, and the data has "
                "no more. That epoch is finished now. To train on this data, call fit again, or pass resume=False.",
                UserWarning,
                *caller(),
            )
        return progress

    def _batches(self, data: Source, remember: bool = False) -> Iterator[Batch]:
        empty, graph = True, self.trainer.runtime.graph
        if data.uncut is not None:
            check_frames(read_batch(data.uncut, self.config(), self.name_of), graph, remember=remember)
        for item in data.epoch(self.trainer.epochs(self.config())):
            empty = False
            batch = read_batch(item, self.config(), self.name_of, training=True)
            check_frames(batch, graph, remember=remember)
            yield batch
        if empty:
            raise FeedError(f"{data.role} gave no batch in epoch {self.config().epoch_count}.")

    def _run_batches(
        self,
        data: Source,
        batches: Iterable[Batch],
        listeners: ListenerSet,
        totals: LossAccumulator,
        first: Batch | None = None,
    ) -> None:
        """One pass of training or validation. `first` is the epoch's first batch, if that was skipped."""
        model, operation, trainer = self.model, listeners.operation, self.trainer
        training, full_rows = operation is Operation.TRAINING, 0 if first is None else self._batch_weights.rows(first)

        def record(batch: Batch, values: Any) -> Loss:
            nonlocal full_rows
            scores = trainer.state.optimizer.score_names if training and trainer.state else ()
            loss, rows = Loss(self._names + scores, values), self._batch_weights.rows(batch)
            if rows != (full_rows := full_rows or rows or 1):
                loss._weights = self._batch_weights.weights(loss.loss_names, rows / full_rows)
            totals.add(loss)
            return loss

        if depth := self._prefetch_depth():
            batches = prefetched(batches, self._send, depth)
        before, after = listeners.hooks("iteration_start"), listeners.hooks("iteration_done")
        if operation is Operation.EVALUATION:  # as in Java, it has no iteration callbacks
            before, after = [], []
        owners: list[Any] = [getattr(hook, "__self__", None) for hook in after]
        if training and not (before or listeners.watchers) and all(type(each) is ScoreListener for each in owners):
            self._run_unwatched(batches, data.is_stable, record, owners)
            return
        asked = time.perf_counter()
        for batch in batches:
            config = self.config()
            at = At(config.epoch_count, config.iteration_count if training else totals.batches, operation)
            waited = _millis_since(asked)
            for hook in before:
                hook(model, at, batch, waited)
            watch = listeners.watch(at, batch) if listeners.watchers else None
            self._update_losses(config := self.config())
            losses = trainer.losses_for(self.losses, batch)
            if not training:
                loss = record(batch, trainer.validate(losses, batch.prefetched or batch, watch))
            elif watch:
                loss = record(batch, trainer.watched_step(config, losses, batch.prefetched or batch, watch))
            else:
                (loss,) = trainer.run_steps(config, losses, [batch], record)
            for hook in after:
                hook(model, at, batch, loss)
            asked = time.perf_counter()

    def _run_unwatched(
        self, batches: Iterable[Batch], stable: bool, record: Callable[..., Loss], printers: list[ScoreListener]
    ) -> None:
        """Train with no listener between the batches but those that print the score, which may do so late."""
        trainer, config = self.trainer, self.config()
        unprinted: list[tuple[int, Loss]] = []

        def print_before(end: int) -> None:
            for printer in printers:
                for iteration, loss in unprinted:
                    if iteration < end:
                        printer._record(config.epoch_count, iteration, loss)
            unprinted.clear()

        try:
            for burst in grouped(batches, lambda: trainer.burst if stable else 1):
                while burst:
                    self._update_losses(config := self.config())
                    chosen = trainer.losses_for(self.losses, burst[0])
                    losses = trainer.run_steps(config, chosen, burst, record, defer_checks=True, copy=not stable)
                    del burst[: len(losses)]
                    print_before(config.iteration_count)
                    unprinted += enumerate(losses, config.iteration_count - len(losses))
                    if len(losses) == 1:  # a burst's lines wait until its status has been read
                        print_before(config.iteration_count)
            trainer.check_pending(config)
        finally:
            print_before(trainer.position(config)[0].iteration)

    def _prefetch_depth(self) -> int:
        store = self.trainer.runtime.weights
        if store.layout is not None and store.layout.spans_processes:
            return 0
        return self.prefetch if self.prefetch is not None else 0 if store.platform == "cpu" else _PREFETCH

    def _send(self, batch: Batch) -> Batch:
        """A copy of the batch whose floats are on their way to the device. Indices stay, for the host to check."""
        graph, store = self.trainer.runtime.graph, self.trainer.runtime.weights
        own = Batch({name: own_copy(data) for name, data in batch.items()})
        own.labels, own.label_masks = [*map(own_copy, batch.labels)], [*map(own_copy, batch.label_masks)]
        own.weights = own_copy(batch.weights)
        own.prefetched = feeds = dict(own)
        for name, data in own.items():
            if (value := graph.get(name)) and is_float(value.type.dtype) and hasattr(data, "__array__"):
                array = prepare(value, value.type, data, "the feed")
                feeds[name] = store.layout.feed(value, array) if store.layout else store.place(array)
        return own

    def _at(self) -> At:
        return At(self.config().epoch_count, self.config().iteration_count, Operation.TRAINING)


def _require_one_batch(own: int) -> None:
    from jax.experimental.multihost_utils import process_allgather

    if len(set(process_allgather(np.int32(own)).tolist())) > 1:
        raise FeedError(
            "the processes gave fit different batches. Give each the same, of which it takes its part, or pass "
            "local_batches=True if each loads its own part."
        )


def _millis_since(start: float) -> float:
    return 1000 * (time.perf_counter() - start)
