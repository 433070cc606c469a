"""Training: `fit`, its step as a pure function, and the training state that copies and files keep."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from sdjax.api.execution import on_mesh, own_listeners
from sdjax.api.losses import loss_values
from sdjax.api.names import handle_of, name_of, read_feeds, usable
from sdjax.api.variable import SDVariable
from sdjax.ir.errors import ArgumentError, GraphError, ModelFileError, SdjaxError, count
from sdjax.ir.graph import Value, VariableType
from sdjax.ir.stored import StoredTraining
from sdjax.listeners.history import History
from sdjax.runtime.sharding import Sharding
from sdjax.train.batches import Roles
from sdjax.train.config import TrainingConfig, claim, config_for, from_plain, to_plain
from sdjax.train.frames import is_frame
from sdjax.train.hyperparameters import flag
from sdjax.train.listener_set import read_listeners
from sdjax.train.loop import TrainingLoop
from sdjax.train.optax_adapter import Counters
from sdjax.train.optimizer import Missing, Optimizer
from sdjax.train.progress import EpochProgress
from sdjax.train.pure_step import TrainState, assigned_by, pure_step
from sdjax.train.snapshot import Snapshot
from sdjax.train.sources import Source, is_listed_pair, is_one_batch

if TYPE_CHECKING:
    from sdjax.api.samediff import SameDiff


def fit(
    sd: SameDiff,
    data: Any,
    epochs: int = 1,
    *,
    validation: Any = None,
    validation_frequency: int = 1,
    listeners: Any = (),
    batch_size: int | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    drop_last: bool = False,
    prefetch: int | None = None,
    resume: bool | None = None,
    check_finite: bool | None = None,
    mesh: Any = None,
    sharding: Sharding = None,
    batch_axis: Any = None,
    local_batches: bool = False,
) -> History:
    """Train the variables with `training_config`. If it raises, the last finished step's weights stay.

    Args:
        data: Any iterable of batches, or one batch. A batch is a dict or a data frame by placeholder name, or a
            `DataSet`, a `MultiDataSet`, `(features, labels)` or `(features, labels, weights)` for the placeholders
            that the config names.
        epochs: How many more to finish.
        validation: Batches whose losses are measured after the first epoch, and then after every
            `validation_frequency` more.
        listeners: In addition to the graph's own. See `sdjax.listeners.Listener`.
        batch_size: Cut `data`, and `validation` if it is one batch, along the first axis.
        shuffle: Shuffle the rows first, in an order that follows from the epoch and `seed`, or the graph's seed.
        drop_last: Leave out a short last batch, whose shape would be compiled for too.
        prefetch: How many batches to send to the device ahead of time. By default 2, or none on a CPU.
        resume: Whether to skip the batches that an interrupted epoch had done, provided that `data` has the same
            length and first batch. By default, only in a graph that was loaded in that state.
        check_finite: Raise `NonFiniteError`, naming the first op at fault, in place of an update from a loss or a
            gradient that is not finite. By default, unless the updater deals with that gradient itself, as
            `optax.apply_if_finite` does. True raises even then, and False makes no check.
        mesh, sharding, batch_axis: As for `output`.
        local_batches: On a mesh of several processes, each gives its own part of a batch, and not the whole.
    """
    config = require_config(sd)
    epochs = count(epochs, "epochs", least=0 if config.epoch_count else 1)  # a resumed run may have none left
    frequency = count(validation_frequency, "validation_frequency")
    if seed is not None and not shuffle:
        raise ArgumentError("seed= is for shuffle=True. The graph's own seed decides its random ops.")
    order = (sd.seed if seed is None else count(seed, "seed", least=0)) if flag(shuffle, "shuffle") else None
    data, validation = paired(sd, data), paired(sd, validation)
    source = Source(data, sd._graph, "data", epochs, batch_size, seed=order, drop_last=drop_last)
    if validation is not None:
        size = batch_size if is_one_batch(validation) or is_frame(validation) else None
        validation = Source(validation, sd._graph, "validation", -(-epochs // frequency), size)
    read_feeds(
        sd._graph, dict.fromkeys(filter(None, (name for role in Roles._fields for name in getattr(config, role))))
    )
    depth = None if prefetch is None else count(prefetch, "prefetch", least=0)
    loop = training_loop(sd, partial(require_config, sd), depth, resume)
    sd._trainer.check_finite = None if check_finite is None else flag(check_finite, "check_finite")
    with on_mesh(sd, mesh, sharding, batch_axis, local_batches):
        return loop.run(source, epochs, validation, frequency, [own_listeners(sd), read_listeners(listeners)])


def paired(sd: SameDiff, data: Any) -> Any:
    """`[x, y]` as `(x, y)`, where the loss needs labels, so that these cannot be two batches."""
    labels = sd._training_config.labels if sd._training_config else ()
    if not (labels and is_listed_pair(data, sd._graph)):
        return data
    return tuple(data) if any(v.name in labels for v in sd._runtime.plan(loss_values(sd)).placeholders) else data


def training_loop(
    sd: SameDiff, config: Callable[[], TrainingConfig], prefetch: int | None = None, resume: bool | None = None
) -> TrainingLoop:
    lookups = partial(loss_values, sd), partial(name_of, sd._graph), partial(usable, sd)
    return TrainingLoop(sd, sd._trainer, config, *lookups, prefetch, resume)


def as_step(
    sd: SameDiff, *, narrow: bool = False, max_iterations: int | None = None
) -> tuple[Callable[[], TrainState], Callable[..., Any]]:
    """`(init, step)`: the step of `fit` as a pure function, for your own `jit`, `scan` or sharding.

    `state = init()` is a `TrainState` with the graph's present weights. `state, loss = step(state, batch)` takes a
    batch as `fit` does. Both follow the caller's 64-bit setting, as `as_function` does, and leave the graph alone.

    Args:
        narrow, max_iterations: As for `as_function`.
    """
    config, losses, names = require_config(sd), loss_values(sd), partial(name_of, sd._graph)
    return pure_step(sd._trainer, config, losses, names, narrow=narrow, max_iterations=max_iterations)


def set_train_state(sd: SameDiff, state: TrainState) -> None:
    """Adopt the weights, the updater's state and the counters from `as_step`, to run, save or `fit` on."""
    config = require_config(sd)
    if not isinstance(state, TrainState):
        raise ArgumentError(f"expected a TrainState from as_step, not a {type(state).__name__}.")
    counts = int(state.iteration), int(state.epoch)
    with sd._runtime.lock:
        optimizer = Optimizer(config._step_options, sd._graph, sd._runtime.plan(loss_values(sd)))
        snapshot = sd._trainer.snapshot().replaced_by(state.updater_state, optimizer, config).copy()
        sd.load_weights(state.params | state.stored, strict=False)
        sd._trainer.set_state(snapshot)
        config.iteration_count, config.epoch_count = counts


def calc_regularization_score(sd: SameDiff) -> float:
    """The sum of the regularisers' scores over the variables that `fit` trains."""
    config = require_config(sd)
    return sd._trainer.regularization_score(config, loss_values(sd)) if config.regularization else 0.0


def set_config(sd: SameDiff, config: TrainingConfig | None) -> None:
    if not isinstance(config, TrainingConfig | None):
        raise ArgumentError(f"training_config takes sdjax.TrainingConfig(updater=...), not a {type(config).__name__}.")
    if (old := sd._training_config) is not None:
        sd._trainer.check_pending(old)
    sd._training_config = config = config and config_for(sd._trainer, config, old)
    if config and old and isinstance(old.updater, Missing) and not (config.iteration_count or config.epoch_count):
        # A loaded graph is given its optax chain again, so training resumes from the saved counts.
        config.iteration_count, config.epoch_count = old.iteration_count, old.epoch_count
    sd._trainer.change_config(old, config)


def require_config(sd: SameDiff) -> TrainingConfig:
    if sd._training_config is None:
        raise GraphError("fit needs a config: sd.training_config = sdjax.TrainingConfig(updater=optax.adam(1e-3)).")
    return sd._training_config


def finished_counts(sd: SameDiff) -> tuple[int, int]:
    """The finished iterations and epochs, for a listener of `fit`. It raises if the last step was not finite."""
    with sd._runtime.lock:
        sd._trainer.check_pending(require_config(sd))
        return sd._trainer.position(require_config(sd))[0]


def validates(sd: SameDiff) -> bool:
    """Whether the running `fit` has validation data."""
    return sd._trainer.validates


def trained_tensors(sd: SameDiff) -> list[SDVariable]:
    """The stored tensors that training changes."""
    found = (*sd._graph.of_kind(VariableType.VARIABLE), *assigned_by(sd._graph.nodes))
    return [handle_of(sd, value) for value in dict.fromkeys(found)]


def copy_training(sd: SameDiff, other: SameDiff, copies: Mapping[Value, Value]) -> None:
    """Give `other` copies of the config, the progress and the updater's state. Call this with the lock."""
    if (config := sd._training_config) is not None:
        done, other._trainer.progress = sd._trainer.position(config)
        copy = replace(config, iteration_count=done.iteration, epoch_count=done.epoch)
        other._training_config = claim(copy, other._trainer)
    other._trainer.set_state(sd._trainer.snapshot().copy(copies, {config: other._training_config}))
    other._trainer.earlier = sd._trainer.earlier


def stored_training(sd: SameDiff, with_state: bool) -> StoredTraining | None:
    if (config := sd._training_config) is None:
        return None
    trainer, (done, progress) = sd._trainer, sd._trainer.position(config)
    return StoredTraining(
        to_plain(replace(config, iteration_count=done.iteration, epoch_count=done.epoch)),
        (with_state and trainer.snapshot().to_stored(sd._graph, config)) or None,
        None if progress is None else progress.to_plain(),
        trainer.earlier,
    )


def restore_training(sd: SameDiff, training: StoredTraining) -> None:
    try:
        config = sd._training_config = claim(from_plain(training.config), sd._trainer)
        sd._trainer.progress = EpochProgress.from_plain(training.progress) if training.progress else None
        sd._trainer.earlier = Counters(*(count(each, "a count", least=0) for each in training.earlier))
        sd._trainer.set_state(Snapshot.from_stored(training.state or {}, sd._graph, config))
    except (SdjaxError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise ModelFileError(f"the file's training config cannot be read: {error}") from error
