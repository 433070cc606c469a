"""From an ONNX model to a graph: ordering its nodes, dispatching each to its rule, and naming the results."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from sdjax.importers.foreign import ImportedNode, Overrides
from sdjax.importers.onnx import rules as _rules  # noqa: F401  (importing them registers them)
from sdjax.importers.onnx.order import needed_nodes
from sdjax.importers.onnx.registry import NEWEST_OPSET, RULES, NodeBuilder, find_rule
from sdjax.importers.onnx.tensors import read_tensor, read_type
from sdjax.importers.source import ModelSource, require_onnx
from sdjax.ir.errors import ArgumentError, DTypeError, ModelFileError, UnsupportedError, printable
from sdjax.ir.graph import Graph, Value, VariableType
from sdjax.ir.origin import ForeignNode
from sdjax.ops.builder import Builder
from sdjax.passes.weights import find_weights


def import_model(
    source: Any, outputs: Sequence[str] | None = None, data_folder: Any = None, overrides: Overrides | None = None
) -> Graph:
    """The graph of a `ModelSource` or an `onnx.ModelProto`, cut down to `outputs` if they are given."""
    folders = [] if data_folder is None else [Path(data_folder)]
    if isinstance(source, ModelSource):
        model, label = _parse(source), source.label
        if source.path is not None:
            folders += [source.path.parent, Path(os.path.realpath(source.path)).parent]
    elif isinstance(source, onnx.ModelProto):
        model, label = source, "the model"
    else:
        raise ArgumentError(f"expected an onnx.ModelProto, not a {type(source).__name__}.")
    if outputs is not None and not outputs:
        raise ArgumentError("outputs= must name at least one tensor.")
    return _Import(model, label, folders, overrides or {}).run(outputs)


def _parse(source: ModelSource) -> onnx.ModelProto:
    require_onnx(source)
    model = onnx.ModelProto()
    try:
        model.ParseFromString(source.data)
    except (DecodeError, UnicodeDecodeError):
        model.Clear()
    if not model.graph.output:
        raise ModelFileError(
            f"{source.label} is not an ONNX model, or is damaged or cut short. "
            "TensorFlow and Java SameDiff files cannot be read."
        )
    return model


class _Import:
    def __init__(self, model: onnx.ModelProto, label: str, folders: Sequence[Path], overrides: Overrides) -> None:
        self.overrides = overrides
        self.model, self.label, self.folders = model, label, folders
        self.graph = Graph()
        self.builder = Builder(self.graph)
        self.tensors: dict[str, Value] = {}
        self.unsupported: dict[str, list[str]] = {}  # what cannot be imported, and the nodes that have it
        self.opsets = {_domain(each.domain): each.version for each in model.opset_import}

    def run(self, outputs: Sequence[str] | None) -> Graph:
        source = self.model.graph
        if self.opsets.get("", 0) > NEWEST_OPSET:
            raise UnsupportedError(f"{self.label} has opset {self.opsets['']}; the newest known is {NEWEST_OPSET}.")
        wanted = outputs or [info.name for info in source.output]
        nodes, needed = needed_nodes(source, wanted, asked=outputs is not None)
        self.graph.reserved = needed | {info.name for info in source.input}
        stored = {tensor.name for tensor in source.initializer} | {t.values.name for t in source.sparse_initializer}
        for info in source.input:
            if info.name not in stored and (outputs is None or info.name in needed):
                self._placeholder(info)
        initializers = [self._initializer(tensor) for tensor in source.initializer if tensor.name in needed]
        for sparse in source.sparse_initializer:
            if sparse.values.name in needed:
                self.unsupported.setdefault("a sparse initializer", []).append(sparse.values.name)
        positions = {name: position for position, node in enumerate(source.node) for name in node.output}
        for node in nodes:
            self._node(node, positions[next(filter(None, node.output))])
        if self.unsupported:
            raise UnsupportedError(self._report())
        self.graph.outputs = list({name: self.tensors[name] for name in wanted}.values())
        for value in find_weights(self.graph, [value for value in initializers if value is not None]):
            value.kind, value.inline = VariableType.VARIABLE, False
        self.graph.reserved = set()
        self.graph.attachments["onnx"] = _outline(self.model)
        self.graph.edited()
        return self.graph

    @contextmanager
    def _collecting(self, name: str, op: str) -> Iterator[None]:
        """Note what is unsupported and go on, so that one error can list it all."""
        try:
            yield
        except UnsupportedError as error:
            self.unsupported.setdefault(f"{op} {error}".strip(), []).append(name)

    def _placeholder(self, info: onnx.ValueInfoProto) -> None:
        with self._collecting(info.name, "an input"):
            declared, axis_names = read_type(info)
            origin = ForeignNode("ONNX", "input", info.name)
            value = Value(info.name, VariableType.PLACEHOLDER, origin, declared, axis_names=axis_names)
            self.tensors[info.name] = self.graph.add_value(value)

    def _initializer(self, tensor: onnx.TensorProto) -> Value | None:
        with self._collecting(tensor.name, "an initializer"):
            array, origin = read_tensor(tensor, self.folders), ForeignNode("ONNX", "initializer", tensor.name)
            value = self.builder.stored(tensor.name, VariableType.CONSTANT, array, origin, inline=array.size == 1)
            self.tensors[tensor.name] = value
        return self.tensors.get(tensor.name)

    def _node(self, node: onnx.NodeProto, index: int) -> None:
        domain = _domain(node.domain)
        op, name = f"{domain}.{node.op_type}".lstrip("."), node.name or next(filter(None, node.output))
        if domain not in self.opsets and (domain, node.op_type) in RULES:
            raise ModelFileError(f"{self.label} does not say which opset its {op} belongs to.")
        if override := self.overrides.get(node.name) or self.overrides.get(op):
            origin, first = ForeignNode("ONNX", f"{op} node", name), len(self.graph.values)
            given = tuple(self._input(each, origin) for each in node.input)
            attributes = {attribute.name: self._attribute(attribute) for attribute in node.attribute}
            outputs = _without_trailing_blanks(node.output)
            with self.builder.scope(name.strip("/") or node.op_type):
                results = override(self.builder, ImportedNode(name, op, given, attributes, len(outputs), proto=node))
            self._name_results(outputs, results, first, origin)
            return
        with self._collecting(name, op):
            if (rule := find_rule(domain, node.op_type, self.opsets.get(domain, 0))) is None:
                raise UnsupportedError(f"in opset {self.opsets[domain]}" if (domain, node.op_type) in RULES else "")
            if unknown := rule.unknown(attribute.name for attribute in node.attribute):
                raise UnsupportedError(f"with the attribute {', '.join(map(repr, unknown))}")
            attributes = {attribute.name: self._attribute(attribute) for attribute in node.attribute}
            origin = ForeignNode("ONNX", f"{op} node", name, index)
            inputs = [self._input(each, origin) for each in _without_trailing_blanks(node.input)]
            outputs = _without_trailing_blanks(node.output)
            first = len(self.graph.values)
            try:
                arguments = rule.signature.bind(NodeBuilder(self.builder, origin, len(outputs)), *inputs, **attributes)
                with self.builder.scope(name.strip("/") or node.op_type):
                    results = rule.function(*arguments.args, **arguments.kwargs)
            except (TypeError, ValueError, AttributeError, DTypeError) as error:
                raise ModelFileError(f"the {op} node {name!r} is malformed: {str(error).splitlines()[0]}") from error
            self._name_results(outputs, [results] if isinstance(results, Value) else results, first, origin)

    def _input(self, name: str, origin: ForeignNode) -> Value | None:
        if name and name not in self.tensors:
            # Its source is unsupported, so the import will fail. A stand-in lets the rest be examined.
            self.tensors[name] = self.graph.add_value(Value(name, VariableType.PLACEHOLDER, origin))
        return self.tensors.get(name)

    def _name_results(self, names: Sequence[str], results: Sequence[Value], first: int, origin: ForeignNode) -> None:
        if len(names) > len(results):
            raise UnsupportedError(f"with {len(names)} outputs")
        unnamed = set(self.graph.values[first:])
        for name, value in zip(names, results, strict=False):
            if name:
                if value not in unnamed:  # the rule passed an input through
                    value = self.builder.call("identity", origin, value)
                unnamed.discard(value)
                self.graph.rename(value, name)
                self.tensors[name] = value

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        if attribute.type == onnx.AttributeProto.TENSOR:
            return read_tensor(attribute.t, self.folders)
        if attribute.type == onnx.AttributeProto.UNDEFINED or attribute.ref_attr_name:
            raise ModelFileError(f"the attribute {attribute.name!r} of a node in {self.label} has no value.")
        value = onnx.helper.get_attribute_value(attribute)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _report(self) -> str:
        lines = [
            f"  {printable(what)}: {names[0]!r}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
            for what, names in sorted(self.unsupported.items())
        ]
        advice = "With outputs=[...], only what those tensors need is imported."
        return "\n".join([f"{self.label} has parts that sdjax cannot import:", *lines, advice])


def _outline(model: onnx.ModelProto) -> bytes:
    """The model without the data of its initializers, which the exporter takes from the graph."""

    def fields(message: Any, but: str) -> dict[str, Any]:
        return {field.name: value for field, value in message.ListFields() if field.name != but}

    tensors = [onnx.TensorProto(name=t.name, data_type=t.data_type, dims=t.dims) for t in model.graph.initializer]
    graph = onnx.GraphProto(**fields(model.graph, "initializer"), initializer=tensors)
    return onnx.ModelProto(**fields(model, "graph"), graph=graph).SerializeToString()


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _without_trailing_blanks(names: Sequence[str]) -> list[str]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return kept
