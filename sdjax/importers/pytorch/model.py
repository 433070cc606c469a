"""Importing a PyTorch module or program: its state under its own names, and the layers that follow the mode."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import torch

from sdjax.formats.limits import Limits
from sdjax.formats.source import ModelSource
from sdjax.importers.foreign import ImportedNode, Overrides
from sdjax.importers.onnx import parsing
from sdjax.importers.pytorch import capture
from sdjax.importers.pytorch.conversion import (
    COUNTER,
    ambiguous_dropouts,
    idle_attention,
    is_training,
    require_both_modes,
    to_onnx,
)
from sdjax.importers.pytorch.merging import DOMAIN, merge
from sdjax.importers.pytorch.tracing import CUMULATIVE
from sdjax.ir.dtypes import HostArray, is_float
from sdjax.ir.errors import ArgumentError, SdjaxError, UnsupportedError, listing
from sdjax.ir.graph import Value, VariableType
from sdjax.ir.origin import ForeignNode
from sdjax.ir.stored import StoredModel
from sdjax.ops import OPS
from sdjax.ops.builder import Builder
from sdjax.transforms.state_dict import record_state


def read(
    source: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any, limits: Limits | None
) -> StoredModel:
    is_program = isinstance(source, torch.export.ExportedProgram)
    if is_program and dynamic_shapes is not None:
        raise ArgumentError("an ExportedProgram has its shapes already. Give dynamic_shapes to torch.export.export.")
    if not is_program and (not isinstance(source, torch.nn.Module) or isinstance(source, torch.jit.ScriptModule)):
        raise ArgumentError(f"expected a torch.nn.Module or an ExportedProgram, not a {type(source).__name__}.")
    label, state = f"this {type(source).__name__}", capture.state_of(source)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they are about PyTorch's own internals
            programs = (source, source) if is_program else capture.trace(source, args, kwargs, dynamic_shapes)
            model = _convert(programs[0], programs[1], state.ties)
    except SdjaxError:
        raise
    except Exception as error:  # the exporters, and the module's own code, fail in any way
        advice = "\nIf only its training mode fails, import torch.export.export(module.eval(), args)."
        raise UnsupportedError(f"PyTorch cannot export {label}: {error}{'' if is_program else advice}") from error
    layers = _Layers(state.arrays, state.ties)
    stored = parsing.read(ModelSource(label, parsed=model), outputs=None, limits=limits, overrides=layers.rules())
    graph = stored.graph
    entries = {name: layers.tensor(Builder(graph), first) for name, first in state.ties.items()}
    trained = {entries[name] for name in state.trained}
    parameters = {entries.get(name) for name in programs[0].graph_signature.parameters}
    for value in graph.arrays:  # the ONNX importer has guessed these from their uses
        value.kind = VariableType.VARIABLE if value in trained else VariableType.CONSTANT
        value.role = "weight" if value in trained or (value in parameters and is_float(value.type.dtype)) else "fixed"
    record_state(graph, entries)
    if is_program and (idle := ambiguous_dropouts(source)):
        warnings.warn(
            f"the program was exported in eval mode, which does not record what reads the dropouts {listing(idle)}, "
            "so they stay off in fit. To train with them, import the module itself.",
            stacklevel=3,
        )
    if is_program and (idle := idle_attention(source)):
        warnings.warn(
            f"a program in eval mode does not record the dropout rate of the attention in {listing(idle)}, so any such "
            "dropouts stay off in fit. To train with them, import the module itself.",
            stacklevel=3,
        )
    graph.edited()
    return stored


def _convert(training: Any, inference: Any, ties: Mapping[str, str]) -> onnx.ModelProto:
    outputs = capture.output_names(inference)
    if (trained := capture.output_names(training)) != outputs:
        raise UnsupportedError(
            f"the module returns {listing(trained)} in training mode, but {listing(outputs)} in eval mode. "
            "Wrap it in a module that returns the same in both."
        )
    if training is inference:  # in one that was traced for training, a layer in eval mode is frozen
        require_both_modes(training)
        models = [to_onnx(training, ties, None if is_training(training) else True), to_onnx(training, ties, False)]
    else:
        models = [to_onnx(training, ties), to_onnx(inference, ties)]
    inputs = [info.name for info in models[0].graph.input]
    outputs = [f"{name}_output" if name in ties or name in inputs else name for name in outputs]
    model = merge(models[0], models[1], outputs)
    batched = capture.batched_inputs(inference)
    for info in model.graph.input:
        if info.name in batched and not (first := info.type.tensor_type.shape.dim[0]).HasField("dim_value"):
            first.dim_param = "batch"
    return model


class _Layers:
    """The rules for the nodes of our own domain, and the state that they share."""

    def __init__(self, arrays: Mapping[str, HostArray], ties: Mapping[str, str]) -> None:
        self._arrays, self._ties = arrays, ties
        self.values: dict[str, Value] = {}

    def rules(self) -> Overrides:
        return {
            f"{DOMAIN}.State": lambda builder, node: [self.tensor(builder, node.attributes["key"])],
            f"{DOMAIN}.BatchNorm": self._batch_norm,
            f"{DOMAIN}.Dropout": _dropout,
            f"{DOMAIN}.StopGradient": lambda builder, node: _add(builder, node, "stop_gradient", *node.inputs),
            f"{DOMAIN}.Relu6": lambda builder, node: _add(builder, node, "relu6", *node.inputs),
            f"{DOMAIN}.ByMode": lambda builder, node: _add(builder, node, "by_mode", *node.inputs, by_default=False),
        }

    def tensor(self, builder: Builder, name: str) -> Value:
        if name not in self.values:
            origin = ForeignNode("PyTorch", "state", name)
            own = builder.graph.unique_name(name) if builder.graph.get(name) else name
            self.values[name] = builder.stored(own, VariableType.CONSTANT, self._arrays[name], origin)
        return self.values[name]

    def _batch_norm(self, builder: Builder, node: ImportedNode) -> Sequence[Value]:
        x, gain, bias, mean, variance = node.inputs
        epsilon = float(node.attributes["epsilon"])
        if "momentum" not in node.attributes:
            return _add(builder, node, "batch_norm", x, mean, variance, gain, bias, epsilon, None)
        if not all(value in self.values.values() for value in (mean, variance)) or builder.body is not None:
            raise UnsupportedError("whose running statistics are not in the state dict, or within control flow")
        assert isinstance(mean.origin, ForeignNode)
        counter = self._ties.get(mean.origin.name.removesuffix("running_mean") + COUNTER)
        per_example = bool(node.attributes["per_example"])  # an instance norm, which counts no batches
        count = self.tensor(builder, counter) if counter and not per_example else None
        momentum = float(node.attributes["momentum"])
        options: dict[str, Any] = {"epsilon": epsilon, "decay": None if momentum == CUMULATIVE else 1 - momentum}
        options |= {"store": True, "unbiased": True, "by_default": False, "per_example": per_example}
        return _add(builder, node, "training_batch_norm", x, gain, bias, mean, variance, count, **options)[:1]


def _add(builder: Builder, node: ImportedNode, op: str, *args: Any, **kwargs: Any) -> Sequence[Value]:
    return builder.node(OPS[op], args, kwargs, ForeignNode("PyTorch", "call", node.name)).outputs


def _dropout(builder: Builder, node: ImportedNode) -> Sequence[Value]:
    """The converter leaves out the flag of attention's dropout, which is active whenever it is there."""
    x, rate, *flag = node.inputs
    return _add(builder, node, "switched_dropout", x, rate, flag[0] if flag else True, by_default=False)
