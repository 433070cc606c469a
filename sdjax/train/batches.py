"""What one batch may be, and which placeholders its parts go to."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from sdjax.ir.errors import FeedError, listing
from sdjax.transforms.sample_weights import SAMPLE_WEIGHTS


@dataclass(eq=False)
class DataSet:
    """A batch, or a whole set for `batch_size=` to cut up: one array of features, and maybe labels and masks."""

    features: Any
    labels: Any = None
    features_mask: Any = None
    labels_mask: Any = None


@dataclass(eq=False)
class MultiDataSet:
    """As `DataSet`, with a list of arrays for each part. A mask may be None."""

    features: Sequence[Any]
    labels: Sequence[Any] | None = None
    features_masks: Sequence[Any] | None = None
    labels_masks: Sequence[Any] | None = None


class Batch(dict[str, Any]):
    """Feeds by placeholder name. It also keeps the labels and their masks by position, which need no placeholder."""

    labels: Sequence[Any] = ()
    label_masks: Sequence[Any] = ()
    weights: Any = None  # the third part of (features, labels, weights), for evaluations
    prefetched: dict[str, Any] | None = None  # the same feeds, with the floats on the device


class Roles(NamedTuple):
    """The placeholders for a batch's parts. A `TrainingConfig` has the same fields."""

    features: Sequence[str]
    labels: Sequence[str] = ()
    feature_masks: Sequence[str | None] = ()
    label_masks: Sequence[str | None] = ()


def read_batch(batch: Any, roles: Any, name_of: Callable[[Any], str], *, training: bool = False) -> Batch:
    """A batch by placeholder name. In training, a label mask that would be ignored is an error."""
    if type(batch) is tuple and len(batch) == 2 and len(roles.features) == len(roles.labels) == 1:
        features, labels = batch
        features = features[0] if type(features) is tuple and len(features) == 1 else features
        if type(features) is type(labels) is np.ndarray:  # the fast path, for the usual batch
            named = Batch({roles.features[0]: features, roles.labels[0]: labels})
            named.labels = (labels,)
            return named
    if isinstance(batch, dict | Mapping):
        named = Batch({name_of(key): data for key, data in batch.items()})
        named.labels = [named.get(name) for name in roles.labels]
        named.label_masks = [name and named.get(name) for name in roles.label_masks]
        return named
    if isinstance(batch, tuple | list) and len(batch) == 3 and not any(roles.label_masks):
        named = read_batch(batch[:2], roles, name_of, training=training)
        if batch[2] is not None:
            named.weights = _sample_weights(batch[2], named)
            named.update({SAMPLE_WEIGHTS: named.weights} if training else {})
        return named
    parts = _parts(batch, roles)
    if not roles.features and not isinstance(parts[0], Mapping):
        raise FeedError(
            "to take batches of (features, labels), name their placeholders: TrainingConfig(features=..., labels=...)."
        )
    named, arrays = Batch(), dict[str, Sequence[Any]]()
    for role, part in zip(Roles._fields, parts, strict=True):
        names = getattr(roles, role)
        if isinstance(part, Mapping):
            named.update(by_name := {name_of(key): data for key, data in part.items()})
            arrays[role] = [by_name.get(name) for name in names]
            continue
        arrays[role] = _listed(part, role, names)
        named.update({n: x for n, x in zip(names, arrays[role], strict=False) if n is not None and x is not None})
    if training and not roles.label_masks and any(mask is not None for mask in arrays["label_masks"]):
        raise FeedError(
            "the batch has a label mask, which the loss would ignore. Feed it to the loss's weights, with "
            "TrainingConfig(label_masks=[placeholder]), or say that it is only for evaluations: label_masks=[None]."
        )
    named.labels, named.label_masks = arrays["labels"], arrays["label_masks"]
    if isinstance(batch, tuple | list) and len(named.label_masks) == 1:  # weights that a placeholder takes
        named.weights, named.label_masks = named.label_masks[0], ()
    return named


def _parts(batch: Any, roles: Any) -> Sequence[Any]:
    if isinstance(batch, DataSet):
        return [None if part is None else (part,) for part in vars(batch).values()]
    if isinstance(batch, MultiDataSet):
        return list(vars(batch).values())
    if not isinstance(batch, tuple | list):
        if len(roles.features) == 1 and is_array(batch):
            return (batch,), None, None, None
        if is_array(batch):
            raise FeedError(
                "a batch is a dict by placeholder name, or (features, labels), not one array. A list holds batches, so "
                "the arrays of one go in a tuple: fit((x, y)), fit(((x1, x2), y)) or fit([(x1, y1), (x2, y2)])."
            )
        raise FeedError(f"a batch is a dict by placeholder name, or (features, labels), not a {type(batch).__name__}.")
    if len(batch) not in (1, 2, 3):
        raise FeedError(
            f"a batch of (features, labels) has two parts, or three with weights, not {len(batch)}. "
            "Several arrays of one kind go in a tuple: ((x1, x2), y); masks go in a sdjax.DataSet."
        )
    features, labels, weights = (*batch, None, None)[:3]
    return features, labels, None, weights


def _sample_weights(data: Any, batch: Batch) -> Any:
    weights = data if isinstance(data, jax.Array) else np.asarray(data)
    rows = {np.shape(feed)[0] for feed in batch.values() if is_array(feed) and np.ndim(feed)}
    if weights.dtype.kind not in "biuf" or not weights.ndim or (rows and len(weights) not in rows):
        raise FeedError(
            f"a batch's third part is its weights, a number for each example, not {weights.dtype} {weights.shape}. "
            "Several arrays of one kind go in a tuple: ((x1, x2), y)."
        )
    return weights[..., 0] if weights.shape[1:][-1:] == (1,) else weights


def _listed(part: Any, role: str, names: Sequence[Any]) -> Sequence[Any]:
    if part is None:
        return ()
    arrays = isinstance(part, tuple | list) and all(x is None or is_array(x) for x in part)
    if not names:
        return part if arrays else (part,)
    if len(names) == 1 and not (isinstance(part, tuple) and len(part) == 1) and not (arrays and len(part) == 1):
        return (part,)
    if not isinstance(part, tuple | list) or len(part) != len(names):
        wanted = listing(map(str, names))
        raise FeedError(f"the {role} of a batch must be a tuple of {len(names)} arrays, for {wanted}.")
    return part


def is_array(data: Any) -> bool:
    return hasattr(data, "__array__") and not isinstance(data, np.generic)


def own_copy(feed: Any) -> Any:
    """A step may still be running when the data source refills the buffer that it fed."""
    return feed.copy() if type(feed) is np.ndarray else feed
