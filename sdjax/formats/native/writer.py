"""Writing a native file: from a model to the records of schema.fbs."""

import json
import os
from collections.abc import Iterable
from importlib import import_module
from typing import Any

import numpy as np

from sdjax.formats.atomic import replacing
from sdjax.formats.flatbuffer import Record, TooLargeError, load_schema
from sdjax.formats.native.attributes import to_plain
from sdjax.formats.native.container import Writer
from sdjax.ir.dtypes import DType, dtype_name
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.graph import Node, Value
from sdjax.ir.origin import ForeignNode, Origin
from sdjax.ir.stored import StoredModel
from sdjax.ir.types import TensorType
from sdjax.ops import custom


def write(model: StoredModel, path: Any) -> None:
    with replacing(path) as file:
        _write(model, Writer(file))


def _write(model: StoredModel, container: Writer) -> None:
    models = [model]
    for each in models:  # which grows
        models += {id(f): f for f in each.functions.values() if not any(f is known for known in models)}.values()
    places = {v: (g, position) for g, each in enumerate(models) for position, v in enumerate(each.graph.values)}
    numbers = {id(each): number for number, each in enumerate(models)}
    graphs = [_Graph(each, container).record(numbers, places) for each in models]
    root = {"graphs": graphs, "arrays": container.arrays, "writer": f"sdjax {import_module('sdjax').__version__}"}
    try:
        container.finish(load_schema(__package__).encode(root))
    except TooLargeError:
        raise UnsupportedError("the graph takes over 2 GiB without its arrays, which the format cannot hold.") from None


class _Graph:
    def __init__(self, model: StoredModel, container: Writer) -> None:
        self._model, self._container = model, container
        self._positions = {value: position for position, value in enumerate(model.graph.values)}
        self._bodies: dict[object, int] = {}
        self._records: dict[object, Record] = {}

    def record(self, numbers: dict[int, int], places: dict[Value, tuple[int, int]]) -> Record:
        model, graph, training, add = self._model, self._model.graph, self._model.training, self._container.add_array
        settings: Record = {"seed": model.seed, "draws": model.draws, "precision": model.precision}
        if training is not None:
            settings |= {
                "config": training.config,
                "progress": training.progress,
                "has_state": training.state is not None,
            }
            if any(training.earlier):
                settings["earlier"] = list(training.earlier)
        if graph.losses:
            automatic = (value for value in graph.losses if value in graph.automatic_losses)
            settings["automatic_losses"] = self._indices(automatic) or []
        attachments = graph.attachments | custom.describe(graph)
        shared = [
            (*places[a], self._positions[b]) for a, b in model.shared.items() if a in places and b in self._positions
        ]
        return {
            "values": [self._value(value) for value in graph.values],
            "nodes": [self._node(node) for node in graph.nodes],
            "outputs": self._indices(graph.outputs),
            "losses": self._indices(graph.losses),
            "settings": json.dumps(settings),
            "aliases": [_entry([name], self._positions[value]) for name, value in graph.aliases.items()],
            "attachments": [_entry([name], add(np.frombuffer(data, np.uint8))) for name, data in attachments.items()],
            "functions": [_entry([name], numbers[id(function)]) for name, function in model.functions.items()],
            "state": [_entry(path, add(leaf)) for path, leaf in ((training and training.state) or {}).items()],
            "shared": [number for triple in shared for number in triple],
        }

    def _shared(self, record: Record) -> Record:
        """One dict for all equal records, which is then written once."""
        return self._records.setdefault(tuple(record.items()), record)

    def _indices(self, values: Iterable[Value]) -> list[int] | None:
        return [self._positions[value] for value in values] or None

    def _value(self, value: Value) -> Record:
        array = self._model.graph.arrays.get(value)
        source, one_row = value.stands_for or (None, False)
        return {
            "name": value.name,
            "kind": value.kind.value,
            "type": self._shared(_type(value.type)),
            "origin": self._shared(_origin(value.origin)),
            "array": None if array is None else self._container.add_array(array),
            "inline": value.inline,
            "axis_names": [name or "" for name in value.axis_names] or None,
            "body": None if value.body is None else self._bodies.setdefault(value.body, len(self._bodies)),
            "stands_for": None if source is None else self._positions[source],
            "one_row": one_row,
            "varies": value.varies,
            "feed_type": value.feed_type and self._shared(_type(value.feed_type)),
            "paths": value.paths or None,
            "role": value.role,
            "held": value.held,
            "columns": value.columns or None,
        }

    def _node(self, node: Node) -> Record:
        regions = [{"params": self._indices(a), "results": self._indices(b)} for a, b in node.regions]
        return {
            "op": node.op,
            "inputs": self._indices(node.inputs),
            "params": node.params,
            "attributes": json.dumps(
                {name: to_plain(value) for name, value in node.attrs.items()}, separators=(",", ":")
            ),
            "outputs": self._indices(node.outputs),
            "origin": self._shared(_origin(node.origin)),
            "serial": node.serial,
            "regions": regions or None,
            "after": self._indices(node.after),
        }


def _entry(key: Iterable[str], index: int) -> Record:
    return {"key": list(key), "index": index}


def _name(dtype: DType | None) -> str | None:
    return None if dtype is None else dtype_name(dtype)


def _type(t: TensorType) -> Record:
    shape = None if t.shape is None else tuple(-1 if size is None else size for size in t.shape)
    flags = {"weak": t.weak, "is_list": t.is_list, "optional": t.optional}
    return {"dtype": _name(t.dtype), "shape": shape, "keys": _name(t.keys), **flags}


def _origin(origin: Origin) -> Record:
    if isinstance(origin, ForeignNode):
        return {"name": origin.name, "position": origin.index, "format": origin.format, "op": origin.op}
    # The folders would tell of the author's machine.
    return {"name": os.path.basename(origin.file).strip("<>"), "position": origin.line, "format": None, "op": None}
