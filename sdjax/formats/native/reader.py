"""Reading a native file: from the records of schema.fbs, all of which are validated, to a model."""

import mmap
from collections.abc import Sequence
from typing import Any, TypeVar

from sdjax.formats.flatbuffer import Record, load_schema
from sdjax.formats.limits import Budget, Limits
from sdjax.formats.native.attributes import from_plain
from sdjax.formats.native.checks import limit_calls, limit_nesting, verify_graph
from sdjax.formats.native.container import Reader
from sdjax.formats.native.migration import RETIRED, defaults_of, migrate
from sdjax.formats.refusals import MALFORMED
from sdjax.formats.source import ModelSource
from sdjax.ir.copying import copy_into, reachable
from sdjax.ir.dtypes import HostArray, as_dtype
from sdjax.ir.errors import ModelFileError, UnsupportedError, count
from sdjax.ir.graph import STRUCTURAL, Graph, Node, Region, Value, VariableType
from sdjax.ir.origin import ForeignNode, Origin, SourceLine
from sdjax.ir.stored import StoredModel, StoredTraining
from sdjax.ir.types import TensorType, as_shape
from sdjax.ops import OPS, custom
from sdjax.ops.context import MEASURE, MEASURED
from sdjax.ops.signature import REQUIRED
from sdjax.transforms.losses import assume_automatic

_T = TypeVar("_T")


def read(
    source: ModelSource,
    *,
    outputs: Sequence[str] | None,
    limits: Limits | None,
    load_updater_state: bool = True,
    memory_map: bool = False,
) -> StoredModel:
    with source.open() as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if memory_map and source.on_disk else None
        model = _decode(Reader(source.content or mapped or file, source.label), limits)
    if model.training is not None and not load_updater_state:
        model.training.state = None
    return model if outputs is None else _pruned(model, outputs)


def _pruned(model: StoredModel, outputs: Sequence[str]) -> StoredModel:
    """What some tensors need, without the training config."""
    source, graph, copies = model.graph, Graph(), dict[Value, Value]()
    wanted = [source[name] for name in outputs]
    copy_into(graph, source, reachable(wanted), copies, lambda value: value.name)
    graph.outputs = [copies[value] for value in dict.fromkeys(wanted)]
    graph.aliases = {name: copies[value] for name, value in source.aliases.items() if value in copies}
    graph.attachments = source.attachments
    return StoredModel(graph, model.seed, model.draws, model.precision)


def _decode(container: Reader, limits: Limits | None) -> StoredModel:
    label = container.label
    budget = Budget(limits, label, container.size)
    try:
        file = load_schema(__package__).decode(container.graph, budget)
        budget.require("max_functions", len(file["graphs"]) - 1)
        budget.add_nodes(sum(len(graph["nodes"]) for graph in file["graphs"]))
        names = {value["array"]: repr(value["name"]) for graph in file["graphs"] for value in graph["values"]}
        names |= {leaf["index"]: "the updater's state" for graph in file["graphs"] for leaf in graph["state"]}
        arrays = container.arrays(file["arrays"], names)
        models = [_model(record, arrays, budget) for record in file["graphs"]]
        for model, record in zip(models, file["graphs"], strict=True):
            model.functions = {name: function for (name,), function in _entries(record["functions"], models)}
            triples = record["shared"]
            for graph, theirs, ours in zip(triples[::3], triples[1::3], triples[2::3], strict=True):
                model.shared[_at(_at(models, graph).graph.values, theirs)] = _at(model.graph.values, ours)
        limit_calls(models[0], budget)
        return models[0]
    except (ModelFileError, UnsupportedError):
        raise
    except (*MALFORMED, RecursionError) as error:
        raise ModelFileError(f"{label} holds a malformed graph: {error}") from error


def _at(items: Sequence[_T], index: int) -> _T:
    if not 0 <= index < len(items):
        raise ValueError(f"it refers to item {index} of {len(items)}.")
    return items[index]


def _entries(records: Sequence[Record], items: Sequence[_T]) -> list[tuple[tuple[str, ...], _T]]:
    return [(tuple(each["key"]), _at(items, each["index"])) for each in records]


def _model(record: Record, arrays: Sequence[HostArray], budget: Budget) -> StoredModel:
    entries = (*record["attachments"], *record["state"])
    for index in [each["array"] for each in record["values"]] + [each["index"] for each in entries]:
        budget.allocate(0 if index < 0 else _at(arrays, index).nbytes)  # each use of an array may become a copy
    graph, bodies = Graph(), dict[int, object]()
    graph.attachments = {name: array.tobytes() for (name,), array in _entries(record["attachments"], arrays)}
    for each in record["values"]:
        body = None if each["body"] < 0 else bodies.setdefault(each["body"], object())
        graph.add_value(_value(each, body), None if each["array"] < 0 else _at(arrays, each["array"]))

    def values(indices: Sequence[int]) -> tuple[Value, ...]:
        return tuple(_at(graph.values, index) for index in indices)

    for value, each in zip(graph.values, record["values"], strict=True):
        if each["stands_for"] >= 0:
            value.stands_for = _at(graph.values, each["stands_for"]), each["one_row"]
    for each in record["nodes"]:
        if each["op"] not in OPS and each["op"] not in STRUCTURAL and each["op"] not in RETIRED:
            raise custom.missing(each["op"], graph.attachments)
        params, origin = tuple(each["params"]), _origin(each["origin"])
        regions = tuple(Region(values(r["params"]), values(r["results"])) for r in each["regions"])
        attrs = _attributes(each["op"], params, budget.json(each["attributes"]))
        inputs, outputs, after = values(each["inputs"]), values(each["outputs"]), values(each["after"])
        graph.nodes.append(
            node := Node(each["op"], inputs, params, attrs, outputs, origin, each["serial"], regions, after)
        )
        if not outputs or len(inputs) != len(params) or any(value.node for value in outputs):
            raise ValueError(f"a {node.op} node has the wrong inputs or results.")
        custom.require_compatible(node)
        for value in outputs:
            value.node = node
    graph.outputs, graph.losses = list(values(record["outputs"])), list(values(record["losses"]))
    graph.aliases = {name: value for (name,), value in _entries(record["aliases"], graph.values)}
    verify_graph(graph)
    limit_nesting(graph, budget)
    migrate(graph)
    settings = budget.json(record["settings"])
    model = StoredModel(
        graph, count(settings["seed"], "seed", 0), count(settings["draws"], "draws", 0), settings["precision"]
    )
    if "automatic_losses" in settings:
        graph.automatic_losses = set(values(settings["automatic_losses"]))
    else:
        assume_automatic(graph, settings.get("config", {}).get("loss_variables", ()))
    if "config" in settings:
        state = dict(_entries(record["state"], arrays)) if settings["has_state"] else None
        model.training = StoredTraining(
            settings["config"], state, settings["progress"], settings.get("earlier", (0, 0))
        )
    return model


def _value(record: Record, body: object) -> Value:
    return Value(
        record["name"],
        VariableType(record["kind"]),
        _origin(record["origin"]),
        _type(record["type"]),
        inline=record["inline"],
        axis_names=tuple(name or None for name in record["axis_names"]),
        body=body,
        varies=record["varies"],
        feed_type=record["feed_type"] and _type(record["feed_type"]),
        paths=tuple(record["paths"]),
        role=record["role"],
        held=record["held"],
        columns=tuple(record["columns"]),
    )


def _type(record: Record) -> TensorType:
    dtype, keys = (None if record[key] is None else as_dtype(record[key]) for key in ("dtype", "keys"))
    shape = None if record["shape"] is None else as_shape(record["shape"])
    return TensorType(
        dtype, shape, weak=record["weak"], is_list=record["is_list"], optional=record["optional"], keys=keys
    )


def _origin(record: Record) -> Origin:
    if record["format"] is not None:
        return ForeignNode(record["format"], record["op"], record["name"], record["position"])
    return SourceLine(f"<{record['name']}>", record["position"])  # in brackets, no file is opened for the line's text


def _attributes(op: str, inputs: Sequence[str], stored: Record) -> dict[str, Any]:
    """The attributes, checked. A custom op's new ones take their defaults here, and a built-in op's in `migrate`."""
    given = {name: from_plain(plain) for name, plain in stored.items()}
    if op in STRUCTURAL or op in RETIRED:
        return given
    params = OPS[op].params
    if op.startswith(custom.PREFIX) and not {*given, *inputs} <= params.keys():
        return given  # its definition has changed, which `require_compatible` reports
    if unknown := {*given, *inputs} - params.keys():
        raise UnsupportedError(
            f"the op {op} has no parameter {min(unknown)!r} in this version of sdjax. Upgrade sdjax."
        )
    attrs = defaults_of(op, {*given, *inputs}) if op.startswith(custom.PREFIX) else {}
    for name, param in params.items():
        if name in given:
            sizing = param.measured and given[name] in (MEASURE, MEASURED)
            attrs[name] = given[name] if sizing else param.read(given[name])
        elif name not in inputs and not param.listed and param.default is REQUIRED and not op.startswith(custom.PREFIX):
            raise ValueError(f"a {op} node lacks its {name}.")
    return attrs
