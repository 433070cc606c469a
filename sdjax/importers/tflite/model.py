"""Importing a TFLite model: its signature, the names of its inputs and outputs, and its weights."""

from collections.abc import Mapping, Sequence

from sdjax.formats.flatbuffer import Record
from sdjax.formats.limits import Budget, Limits
from sdjax.formats.refusals import MALFORMED, cannot_import, reason
from sdjax.formats.source import DEFAULT_SIGNATURE, ModelSource
from sdjax.importers.tflite.tensors import TensorReader, is_filled
from sdjax.importers.tflite.translation import SCHEMA, Scope, Translator
from sdjax.ir.errors import (
    ArgumentError,
    ModelFileError,
    SdjaxError,
    UnknownNameError,
    UnsupportedError,
    did_you_mean,
    listing,
    printable,
)
from sdjax.ir.graph import Graph, Value, VariableType
from sdjax.ir.stored import StoredModel
from sdjax.transforms.weights import find_weights

_VERSION = 3
_ADVICE = "With outputs=[...], only what those tensors need is imported."


def read(
    source: ModelSource,
    *,
    outputs: Sequence[str] | None,
    limits: Limits | None,
    signature: str | None = None,
    dequantize: bool = False,
) -> StoredModel:
    if not isinstance(dequantize, bool):
        raise ArgumentError(f"dequantize must be True or False, not {dequantize!r}.")
    if source.head[4:8] != SCHEMA.identifier:
        raise ModelFileError(f"{source.label} is not a TensorFlow Lite model.")
    budget = Budget(limits, source.label, len(source.data))
    model = SCHEMA.decode(source.data, budget)
    if model["version"] != _VERSION:
        raise UnsupportedError(f"{source.label} has version {model['version']} of TFLite's format, not {_VERSION}.")
    budget.require("max_functions", len(model["subgraphs"]) - 1)
    translator = Translator(model, TensorReader(source.data, model["buffers"], budget), budget, dequantize)
    try:
        with budget.within_stack():
            graph = _translate(translator, _signature(model, signature, source.label), outputs)
    except SdjaxError:
        raise
    except MALFORMED as error:
        raise budget.damaged(printable(reason(error))) from error
    for value in _weights(graph, [*translator.constants.values(), *translator.variables.stored.values()]):
        value.kind, value.inline = VariableType.VARIABLE, False
    graph.edited()
    return StoredModel(graph)


def _weights(graph: Graph, constants: Sequence[Value]) -> list[Value]:
    """The file does not say which constants were trained, and a converter folds fills into constants too."""
    fills = {value for value in constants if is_filled(graph.arrays[value])}
    starts = {value for node in graph.nodes for value in node.given("init")} & fills
    doubtful = {value for value in fills if graph.arrays[value].ndim > 1}
    return find_weights(graph, [value for value in constants if value not in starts], doubtful)


def _signature(model: Record, key: str | None, label: str) -> Record:
    """The chosen signature. A model that has none runs its first subgraph."""
    signatures = {each["signature_key"] or "": each for each in model["signature_defs"]}
    if key is None:
        if len(signatures) > 1 and DEFAULT_SIGNATURE not in signatures:
            raise ArgumentError(f"{label} has the signatures {listing(signatures, 20)}. Choose one with signature=.")
        unsigned = {"subgraph_index": 0, "inputs": (), "outputs": ()}
        return signatures.get(DEFAULT_SIGNATURE) or next(iter(signatures.values()), unsigned)
    if key not in signatures:
        hint = did_you_mean(str(key), signatures) or f" It has {listing(signatures, 20) or 'none'}."
        raise UnknownNameError(f"{label} has no signature {key!r}.{hint}")
    return signatures[key]


def _keys(entries: Sequence[Record]) -> dict[str, int]:
    keys = {each["name"]: each["tensor_index"] for each in entries}
    if len(keys) < len(entries) or not all(keys):
        raise ValueError("a signature repeats a name or lacks one")
    return keys


def _translate(translator: Translator, signature: Record, outputs: Sequence[str] | None) -> Graph:
    scope, graph, label = Scope(translator, signature["subgraph_index"]), translator.graph, translator.budget.label
    input_keys, output_keys = _keys(signature["inputs"]), _keys(signature["outputs"])
    inputs = list(dict.fromkeys(scope.subgraph["inputs"]))
    if not set(input_keys.values()) <= set(inputs):
        raise ValueError("a signature feeds a tensor that is not an input")
    # Of tensors with one name, an output or an input has the first claim to it.
    names: dict[str, int] = {}
    for index in (*scope.subgraph["outputs"], *inputs, *range(len(scope.subgraph["tensors"]))):
        names.setdefault(scope.name(index), index)
    graph.reserved = {*names, *input_keys, *output_keys}
    own = {_own_name(scope, names, index): index for index in scope.subgraph["outputs"] if not output_keys}
    known = names | own | input_keys | output_keys
    for name in outputs or ():
        if name not in known:
            raise UnknownNameError(f"{label} has no tensor {name!r}.{did_you_mean(name, known)}")
    if not (wanted := {name: known[name] for name in outputs} if outputs else output_keys or own):
        raise ModelFileError(f"{label} has no outputs. Name some with outputs=[...].")
    translator.keys = {*input_keys, *wanted}
    operators, needed = scope.needed(wanted.values())
    for index in inputs:
        if outputs is None or index in needed:
            scope.add_input(index)
    found = scope.results(operators, list(wanted.values()))
    results = dict(zip(wanted, translator.variables.store_before(found, found[0].origin), strict=True))
    if translator.unsupported:
        raise cannot_import(label, translator.unsupported, _ADVICE)
    _name_by_keys(scope, {key: scope.values[i] for key, i in input_keys.items() if i in scope.values}, results)
    for name, index in names.items():  # the file's own names stay, as aliases
        if index in scope.values and graph.get(name) is None:
            graph.aliases[name] = scope.values[index]
    graph.reserved = set()
    return graph


def _own_name(scope: Scope, names: Mapping[str, int], index: int) -> str:
    name = scope.name(index)
    return name if names[name] == index else scope.builder.graph.unique_name(f"{name}_{index}")


def _name_by_keys(scope: Scope, inputs: Mapping[str, Value], results: Mapping[str, Value]) -> None:
    graph, taken = scope.builder.graph, set[Value]()
    for key, value in inputs.items():
        graph.rename(value, key if results.get(key, value) is value else graph.unique_name(f"{key}_input"))
    for name, value in results.items():
        if value.name != name and (value in taken or value.node is None):
            value = scope.builder.call("identity", value.origin, value)
        graph.rename(value, name)
        taken.add(value)
        graph.outputs.append(value)
