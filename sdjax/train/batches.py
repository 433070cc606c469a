"""Reading the batches that users give to `fit`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from sdjax.ir.errors import FeedError, listing
from sdjax.train.config import TrainingConfig


def as_batches(data: Any, role: str, passes: int) -> Iterable[Any]:
    """`data` as an iterable of batches that can be gone through `passes` times. One batch will do."""
    if isinstance(data, Mapping) or (isinstance(data, tuple) and data and all(map(_is_array, data))):
        return [data]
    if _is_array(data) or isinstance(data, str) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise FeedError(f"{role} must be an iterable of batches, such as [(x, y), ...], not a {type(data).__name__}.")
    if passes > 1 and isinstance(data, Iterator):
        raise FeedError(
            f"{role} is a one-shot {type(data).__name__}, which would be empty in the second epoch. "
            "Pass a list, or an object whose __iter__ starts again."
        )
    return data


def batch_by_name(batch: Any, config: TrainingConfig, name_of: Callable[[Any], str]) -> dict[str, Any]:
    """A batch as a dict by placeholder name."""
    if type(batch) is tuple and len(batch) == 2 and len(config.features) == len(config.labels) == 1:
        features, labels = batch
        if type(features) is type(labels) is np.ndarray:  # the usual batch, which need not pay for the rest
            return {config.features[0]: features, config.labels[0]: labels}
    if isinstance(batch, dict | Mapping):
        return {name_of(key): data for key, data in batch.items()}
    if not isinstance(batch, tuple | list):
        if len(config.features) == 1 and not config.labels:
            return {config.features[0]: batch}
        raise FeedError(f"a batch is a dict by placeholder name, or (features, labels), not a {type(batch).__name__}.")
    if not config.features:
        raise FeedError(
            "to take batches of (features, labels), name their placeholders: TrainingConfig(features=..., labels=...)."
        )
    if len(batch) not in (2, 2 if config.labels else 1):
        raise FeedError(
            f"a batch of (features, labels) has two parts, not {len(batch)}. "
            "Several arrays of one kind go in a tuple: ((x1, x2), y)."
        )
    named: dict[str, Any] = {}
    for role, names, part in zip(("features", "labels"), (config.features, config.labels), batch, strict=False):
        if isinstance(part, dict):
            named.update(batch_by_name(part, config, name_of))
        elif len(names) == 1 and not (isinstance(part, tuple | list) and len(part) == 1 and _is_array(part[0])):
            named[names[0]] = part
        elif names:
            if not isinstance(part, tuple | list) or len(part) != len(names):
                raise FeedError(f"the {role} of a batch must be a tuple of {len(names)} arrays, for {listing(names)}.")
            named.update(zip(names, part, strict=True))
    return named


def _is_array(data: Any) -> bool:
    return hasattr(data, "__array__")
