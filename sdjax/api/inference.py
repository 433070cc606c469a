"""Running a graph over a data set: `output_batches`, `predict` and `evaluate`."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from sdjax.api.execution import listeners_for, on_mesh, own_listeners, run
from sdjax.api.names import Name, Names, flatten_names, keyed, name_of, read_feeds, requested, resolve
from sdjax.api.training import paired, training_loop
from sdjax.evaluation import EvaluationRecord
from sdjax.ir.dtypes import HostArray
from sdjax.ir.errors import ArgumentError, FeedError, ShapeError
from sdjax.ir.graph import Value, VariableType
from sdjax.listeners.evaluations import fill, read_evaluations, record_of
from sdjax.listeners.protocol import At, Operation
from sdjax.train.batches import Batch, Roles, read_batch
from sdjax.train.config import TrainingConfig
from sdjax.train.frames import check_frames
from sdjax.train.listener_set import read_listeners
from sdjax.train.sources import Source, is_listed_pair
from sdjax.train.updaters import NoOp

if TYPE_CHECKING:
    from sdjax.api.samediff import SameDiff


def output_batches(
    sd: SameDiff,
    data: Any,
    outputs: Names | None = None,
    *,
    batch_size: int | None = None,
    listeners: Any = (),
    **mesh: Any,
) -> list[dict[str, HostArray]]:
    """What `output` gives for each batch of `data`, which is as for `fit`, and may lack the labels.

    With no training config, a batch's features go to the placeholders that the outputs need, in order.

    Args:
        mesh: `mesh`, `sharding` and `batch_axis`, as for `output`.
    """
    asked = None if outputs is None else flatten_names(outputs)
    wanted, found = requested(sd, asked), []
    _run_batches(
        sd,
        data,
        tuple(wanted.values()),
        Operation.INFERENCE,
        lambda _, results: found.append(keyed(wanted, results, asked)),
        batch_size,
        listeners,
        mesh,
    )
    return found


def predict(
    sd: SameDiff,
    data: Any,
    outputs: Names | None = None,
    *,
    batch_size: int | None = None,
    listeners: Any = (),
    **mesh: Any,
) -> dict[str, HostArray]:
    """`output_batches`, joined along the first axis. Scalars become a vector with an element for each batch."""
    asked = None if outputs is None else flatten_names(outputs)
    batches = sd.output_batches(data, asked, batch_size=batch_size, listeners=listeners, **mesh)
    return keyed(batches[0], [_concatenate(name, [each[name] for each in batches]) for name in batches[0]], asked)


@overload
def evaluate(sd: SameDiff, data: Any, *, batch_size: int | None = None, listeners: Any = (), **mesh: Any) -> float: ...


@overload
def evaluate(
    sd: SameDiff,
    data: Any,
    variable: Name | Mapping[Any, Any],
    *evaluations: Any,
    label: int | Name | None = None,
    batch_size: int | None = None,
    listeners: Any = (),
    **mesh: Any,
) -> EvaluationRecord: ...


def evaluate(
    sd: SameDiff,
    data: Any,
    variable: Name | Mapping[Any, Any] | None = None,
    *evaluations: Any,
    label: int | Name | None = None,
    batch_size: int | None = None,
    listeners: Any = (),
    **mesh: Any,
) -> EvaluationRecord | float:
    """The loss on `data`, which is as for `fit`; or evaluations, filled with a variable's values and the labels.

    Args:
        variable: A variable, which `evaluations` follow, or a dict of evaluations by variable. A key may also be
            `(variable, label)`. Without it, the result is the total loss, as validation measures it.
        label: A position among a batch's labels, or a name in a batch that is a dict. One label needs neither.
        mesh: `mesh`, `sharding` and `batch_axis`, as for `output`.
    """
    if variable is None and not evaluations and label is None:
        config = sd._training_config or TrainingConfig(NoOp())
        listener_set = listeners_for(sd, [read_listeners(listeners), own_listeners(sd)], Operation.EVALUATION)
        with _on_mesh(sd, mesh):
            source = Source(paired(sd, data), sd._graph, "data", 1, batch_size)
            return training_loop(sd, lambda: config).evaluate(source, listener_set)
    if isinstance(variable, Mapping) and evaluations:
        raise ArgumentError("evaluate takes a dict of evaluations, or a variable and its evaluations, not both.")
    listed = [each for item in evaluations for each in (item if isinstance(item, list | tuple) else [item])]
    given = variable if isinstance(variable, Mapping) else {variable: listed}
    if not (requests := read_evaluations(given, label)):
        raise ArgumentError('evaluate needs an evaluation: sd.evaluate(data, "probs", evaluation.Evaluation()).')
    wanted = resolve(sd, [each.variable for each in requests])
    labels = {each.label for each in requests if isinstance(each.label, str)}

    def accumulate(batch: Batch, results: list[HostArray]) -> None:
        by_name = dict(zip(wanted, results, strict=True))
        for each in requests:
            fill(each, sd, batch, by_name[each.variable])

    data = tuple(data) if is_listed_pair(data, sd._graph) else data  # an array alone has no labels
    _run_batches(
        sd, data, tuple(wanted.values()), Operation.EVALUATION, accumulate, batch_size, listeners, mesh, labels
    )
    return record_of(requests)


def _run_batches(
    sd: SameDiff,
    data: Any,
    outputs: tuple[Value, ...],
    operation: Operation,
    consume: Callable[[Batch, list[HostArray]], None],
    batch_size: int | None,
    listeners: Any,
    mesh: Mapping[str, Any],
    labels: Any = (),
) -> None:
    source, roles = Source(data, sd._graph, "data", 1, batch_size, lone_array=True, labels=labels), _roles(sd, outputs)
    listener_set = listeners_for(sd, [read_listeners(listeners), own_listeners(sd)], operation)
    iterates, seen = operation is Operation.INFERENCE, 0  # as in Java, evaluation has no iteration callbacks
    if source.uncut is not None:
        check_frames(read_batch(source.uncut, roles, partial(name_of, sd._graph)), sd._graph)
    with _on_mesh(sd, mesh), listener_set.running():
        for item, waited in _timed(source.epoch()):
            batch, at = read_batch(item, roles, partial(name_of, sd._graph)), At(0, seen, operation)
            if iterates:
                listener_set.notify("iteration_start", at, batch, waited)
            feeds = {name: x for name, x in batch.items() if name not in labels or name in sd.inputs}
            consume(batch, run(sd, outputs, read_feeds(sd._graph, feeds), False, listener_set.watch(at, batch)))
            if iterates:
                listener_set.notify("iteration_done", at, batch, None)
            seen += 1
    if not seen:
        raise FeedError("data gave no batch.")


def _on_mesh(sd: SameDiff, mesh: Mapping[str, Any]) -> AbstractContextManager[None]:
    if unknown := mesh.keys() - {"mesh", "sharding", "batch_axis"}:
        raise ArgumentError(f"there is no argument {min(unknown)}=.")
    return on_mesh(sd, **mesh)


def _roles(sd: SameDiff, outputs: tuple[Value, ...]) -> Any:
    """Which placeholders a batch's features and labels go to."""
    config = sd._training_config
    if config is not None and config.features:
        return config
    needed, labels = sd._runtime.plan(outputs).placeholders, () if config is None else config.labels
    features = [v.name for v in sd._graph.of_kind(VariableType.PLACEHOLDER) if v in needed and v.name not in labels]
    return Roles(features, labels, (), () if config is None else config.label_masks)


def _timed(items: Any) -> Iterator[tuple[Any, float]]:
    """Each item, with the milliseconds spent waiting for it."""
    asked = time.perf_counter()
    for item in items:
        yield item, 1000 * (time.perf_counter() - asked)
        asked = time.perf_counter()


def _concatenate(name: str, parts: list[Any]) -> Any:
    if isinstance(parts[0], list):
        return [item for part in parts for item in part]
    if len(shapes := {np.shape(part)[1:] for part in parts}) > 1:
        raise ShapeError(
            f"the batches of {name!r} differ beyond their first axis, as {sorted(shapes)[:2]} do. Use output_batches."
        )
    return np.concatenate([np.atleast_1d(part) for part in parts])
