"""Importing a TensorFlow model: choosing its inputs and outputs, and keeping what they need."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sdjax.formats.limits import Budget, Limits
from sdjax.formats.refusals import cannot_import
from sdjax.formats.source import ModelSource
from sdjax.importers.dataflow import Ref, Tensors, outermost, structure
from sdjax.importers.dataflow.state import State, Variable, Write, checks_of, joined, variables_of
from sdjax.importers.dataflow.trimming import live_values, trimmed
from sdjax.importers.foreign import ImportedNode, Overrides, as_names
from sdjax.importers.tensorflow.files import ModelFiles, open_model
from sdjax.importers.tensorflow.library import tensor_name, tensor_ref
from sdjax.importers.tensorflow.signatures import Keys, chosen_signature
from sdjax.importers.tensorflow.translation import Hooks, Scope, Translation
from sdjax.ir.dtypes import STRING, as_dtype
from sdjax.ir.errors import (
    ArgumentError,
    GraphError,
    ModelFileError,
    UnknownNameError,
    did_you_mean,
    printable,
)
from sdjax.ir.graph import Graph, Value, VariableType, skip_identity
from sdjax.ir.stored import StoredModel
from sdjax.transforms.modes import KerasTraining, add_inference_mode

_LEFTOVER = re.compile(r"unused_control_flow_input(_\d+)?$")  # the placeholders that freezing leaves behind
_KERAS_ATTRIBUTES = {"keras_api", "_all_variables", "_inbound_nodes"}  # that its models and exports are saved with
_ADVICE = (
    "With outputs=[...], only what those tensors need is imported; inputs=[...] cuts off what comes before a tensor; "
    "overrides={...} imports a node with a function of yours."
)


def read(
    source: ModelSource,
    *,
    outputs: Sequence[str] | None,
    limits: Limits | None,
    signature: str | None = None,
    inputs: Any = None,
    tags: Any = None,
    overrides: Overrides | None = None,
    skip: Any = None,
    check_gradients: bool = True,
) -> StoredModel:
    """The options are those of `sdjax.import_tensorflow`."""
    names = [] if inputs is None else as_names(inputs, "inputs")
    dtypes = inputs.values() if isinstance(inputs, Mapping) else [None] * len(names)
    cuts = {tensor_ref(name): None if d is None else as_dtype(d) for name, d in zip(names, dtypes, strict=True)}
    if skip is not None and not callable(skip):
        skip = functools.partial(_is_among, set(as_names(skip, "skip")))
    files = open_model(source, None if tags is None else as_names(tags, "tags"))
    hooks = Hooks(cuts, overrides or {}, skip, check_gradients)
    model = Translation(files, Budget(limits, files.label, files.size), hooks)
    with model.budget.within_stack():
        return StoredModel(_Import(model, files, *chosen_signature(files, signature, outputs)).run(outputs))


def _is_among(names: set[str], node: ImportedNode) -> bool:
    return node.name in names or node.op in names


class _Import:
    def __init__(self, model: Translation, files: ModelFiles, input_keys: Keys, output_keys: Keys) -> None:
        self.model, self.graph, self.flow, self.label = model, model.graph, model.flow, files.label
        self.input_keys, self.output_keys, self.nodes = input_keys, output_keys, model.library.main.nodes
        self.assignments: dict[Write, Value] = {}
        self.frozen = files.kind == "GraphDef"

    def run(self, outputs: Sequence[str] | None) -> Graph:
        model, graph, hooks = self.model, self.graph, self.model.hooks
        keyed = {tensor_ref(key): ref for key, ref in self.output_keys.items()}
        hooks.cuts = {keyed.get(ref, ref): dtype for ref, dtype in hooks.cuts.items()}
        # A signature can also feed a non-placeholder, such as a tensor with a default.
        fed = [ref for ref in self.input_keys.values() if ref[0] in self.nodes]
        hooks.cuts = {ref: None for ref in fed if self.nodes[ref[0]].source.op != "Placeholder"} | hooks.cuts
        names = list(dict.fromkeys(self.output_keys if outputs is None else outputs))
        refs = {name: self.output_keys.get(name) or self.input_keys.get(name) or tensor_ref(name) for name in names}
        wanted = [ref for name, ref in refs.items() if ref[0] in self.nodes or name in self.output_keys]
        ends = [name for name, _ in fed] if outputs is None else []
        if len(wanted) < len(refs):  # it may lie within a function
            ends += [name for name, _ in self.output_keys.values()] or self._outermost()
        ends += [] if names else self._outermost()
        graph.reserved = {*self.nodes, *self.input_keys, *self.output_keys}
        scope = Scope(model, model.library.main._replace(results=(*wanted, *hooks.cuts)))
        block = structure(self.nodes.values(), wanted, ends, (), model.budget)
        tensors = self.flow.run(block._replace(results=(), ends=()), scope.emit, None, scope.finish)
        self._require_cuts(fed)
        chosen = {name: self._output(name, ref, tensors) for name, ref in refs.items()} or self._sinks(tensors)
        if names:
            joined(state for _, state in chosen.values())  # which refuses assignments in no defined order
        results = {name: self._with_effects(*pair) for name, pair in chosen.items()}
        inputs = {key: tensors[ref] for key, ref in self.input_keys.items() if ref[0] in tensors.results}
        extras = self._extras(tensors, inputs, outputs is None, bool(names))
        add_inference_mode(self.flow.builder, list(results.values()), self._keras_training())
        live = live_values(graph, [*results.values(), *extras])
        self._report(live)
        self.graph = trimmed(graph, live)
        self._name_by_keys({key: value for key, value in inputs.items() if value in live}, results)
        return self.graph

    def _keras_training(self) -> KerasTraining | None:
        """None if Keras did not save the model. The signatures that it writes itself are known by their functions."""
        library = self.model.library
        children = {child.local_name for each in library.objects.nodes for child in each.children}
        if _KERAS_ATTRIBUTES.isdisjoint(children):
            return None
        wrappers = {library.callee(self.nodes[name]) for name, _ in self.output_keys.values() if name in self.nodes}
        calls = (library.callee(node) for name in wrappers if name for node in library.body(name).nodes.values())
        traced = {re.sub(r"^__inference_|_\d+$", "", name) for name in calls if name}
        if traced == {"_wrapped_model"}:
            return "false"
        is_export = traced == {"__call__"} and "_all_variables" in children
        return "left out" if is_export or traced == {"serving_default"} else "unknown"

    def _outermost(self) -> list[str]:
        names = outermost(self.nodes.values())
        return [name for name in self.nodes if name in names]

    def _require_cuts(self, fed: Iterable[Ref]) -> None:
        for ref in self.model.hooks.cuts.keys() - self.model.cut.keys() - set(fed):
            if ref[0] in self.nodes:
                raise ArgumentError(f"{tensor_name(ref)!r} cannot be an input: the outputs do not depend on it.")
            if tensor_name(ref) not in self.input_keys:
                raise self._unknown(tensor_name(ref))

    def _unknown(self, name: str) -> UnknownNameError:
        known = [*self.output_keys, *self.nodes, *(value.name for value in self.model.named)]
        return UnknownNameError(f"{self.label} has no tensor {name!r}.{did_you_mean(name, known)}")

    def _output(self, name: str, ref: Ref, tensors: Tensors) -> tuple[Value, State]:
        if ref[0] in tensors.results and ref[1] < len(tensors.results[ref[0]]):
            self.flow.state = tensors.states[ref[0]]
            value = self.flow.read(tensors[ref])
        elif (value := self.graph.get(name)) in self.model.named:
            self.flow.state = {}
        else:
            raise self._unknown(name)
        if not isinstance(value, Value) or value.type.is_list or value.body:
            raise GraphError(f"{name!r} cannot be an output: it is no tensor, or lies within a branch or a loop.")
        return value, self.flow.state

    def _sinks(self, tensors: Tensors) -> dict[str, tuple[Value, State]]:
        """The results of nodes with no consumer or control successor. Stored ones count only if there are no others."""
        used = {name for node in self.nodes.values() for name in node.sources()}
        found = {
            tensor_name((name, position)): (value, tensors.states[name])
            for name in self.nodes
            if name not in used and not _LEFTOVER.search(name)
            for position, value in enumerate(tensors.results.get(name, ()))
            if isinstance(value, Value) and not value.type.is_list and value not in self.model.skipped
        }
        if not found:
            raise GraphError(f"{self.label} has no tensor that nothing else reads. Name some with outputs=.")
        return {name: pair for name, pair in found.items() if pair[0].node} or found

    def _with_effects(self, value: Value, state: State) -> Value:
        """`value`, made to depend on the variable updates and the checks that precede it."""
        effects = [*(self._assignment(each, state[each]) for each in variables_of(state)), *checks_of(state)]
        if not effects:
            return value
        result = self.flow.after(value, effects, value.origin)
        if value.node is not None and not value.node.after:
            name = value.name
            self.graph.rename(value, self.graph.unique_name(f"{name}/value"))
            self.graph.rename(result, name)
            self.graph.aliases |= {alias: result for alias, other in self.graph.aliases.items() if other is value}
        return result

    def _assignment(self, variable: Variable, write: Write) -> Value:
        if write not in self.assignments:
            with self.flow.builder.scope(variable.stored.name):
                origin = write.value.origin
                self.assignments[write] = self.flow.builder.call(
                    "assign_variable", origin, variable.stored, write.value, resize=variable.resizable
                )
        return self.assignments[write]

    def _extras(self, tensors: Tensors, inputs: Mapping[str, Value], whole: bool, named: bool) -> list[Value]:
        """The values to keep in the graph although no output needs them."""
        extras = [*self.model.cut.values(), *(inputs.values() if whole else ())]
        if self.frozen and not (self.model.hooks.cuts or self.model.hooks.overrides or self.model.hooks.skips):
            broken = set(self.model.stand_ins)
            for node in self.graph.nodes:
                broken.update(() if broken.isdisjoint(node.reads()) else node.outputs)
            kept = (results for name, results in tensors.results.items() if not _LEFTOVER.search(name))
            values = (each for results in kept for each in results if isinstance(each, Value) and each not in broken)
            extras += (
                each for each in values if (each.stored or not named) and skip_identity(each).type.dtype != STRING
            )
        return extras

    def _report(self, live: set[Value]) -> None:
        unsupported: dict[str, dict[str, None]] = {}
        for fault in (fault for value, fault in self.model.faults.items() if value in live):
            if fault.malformed:
                raise ModelFileError(printable(fault.what))
            unsupported.setdefault(fault.what, {})[fault.node] = None
        if unsupported:
            raise cannot_import(self.label, unsupported, _ADVICE)

    def _name_by_keys(self, inputs: Mapping[str, Value], results: Mapping[str, Value]) -> None:
        """Give the signature's tensors their keys, and the outputs the names that they were asked for by."""
        graph, taken = self.graph, set[Value]()
        for key, value in inputs.items():
            # An output may have the key of an input. A feed under that key is then refused, and never misread.
            clashes = key in results and skip_identity(results[key]) is not value
            self._claim(graph.unique_name(f"{key}_input") if clashes else key, value)
            taken.add(value)
        for name, value in results.items():
            if name in inputs and skip_identity(value) is inputs[name]:
                value = inputs[name]
            elif name in self.output_keys or graph.get(name) is not value:
                if value in taken or value.node is None:
                    self.flow.builder.graph = graph
                    value = self.flow.builder.call("identity", value.origin, value)
                self._claim(name if name in self.output_keys else tensor_name(tensor_ref(name)), value)
            taken.add(value)
            graph.outputs += [] if value in graph.outputs else [value]
        placeholders = [value for value in inputs.values() if value.kind is VariableType.PLACEHOLDER]
        graph.values = list(dict.fromkeys([*placeholders, *graph.values]))

    def _claim(self, name: str, value: Value) -> None:
        """Rename a tensor, keeping its old name as an alias. Any other tensor with the new name is renamed."""
        graph, old = self.graph, value.name
        for each in (name, f"{name}:0"):
            graph.aliases.pop(each, None)
            if (other := graph.get(each)) not in (None, value) and other is not None:
                graph.rename(other, graph.unique_name(name))
        graph.rename(value, name)
        graph.aliases |= {f"{name}:0": value} | ({old: value} if old != name else {})
