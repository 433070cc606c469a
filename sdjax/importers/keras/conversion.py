"""A model on Keras's JAX back end, to a graph with both of its modes.

The model is traced twice, with a tag on each layer's results. The inference trace is translated first, and each tag
becomes a named tensor. The training trace then shares every node that it has in common with the first, and where it
gives a tag another value, that tensor becomes a `by_mode` of the two.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import keras
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

from sdjax.importers.jax import tracing
from sdjax.importers.jax.translation import Seed, is_open
from sdjax.importers.keras.weights import layers_of, weights_of
from sdjax.ir.dtypes import as_dtype
from sdjax.ir.errors import ArgumentError, UnsupportedError
from sdjax.ir.graph import Graph, Node, Value
from sdjax.ir.origin import ForeignNode
from sdjax.ir.types import TensorType
from sdjax.ops import OPS
from sdjax.transforms.losses import PENALTY

_LAYER, _STATISTIC = "sdjax layer ", "sdjax statistic "
# The halves of a U-Net fit only for multiples of its stride.
_MULTIPLES = [tracing.multiples(naming, 2**n) for n in range(1, 9) for naming in tracing.NAMINGS[1:3]]


def convert(model: Any) -> Graph:
    if not getattr(model, "inputs", None):
        raise ArgumentError(
            f"the model {model.name!r} does not declare its inputs. Wrap it: x = keras.Input(shape), then "
            "keras.Model(x, model(x))."
        )
    return _Conversion(model).graph()


class _Conversion:
    def __init__(self, model: Any) -> None:
        self.model, self.weights = model, weights_of(model)
        self.b = tracing.new_builder(ForeignNode("Keras", "model", model.name))
        self.trainable, self.others = list(model.trainable_variables), list(model.non_trainable_variables)
        self.stored: dict[int, Value] = {}  # by the id of Keras's variable
        self.tensors: dict[str, Value] = {}  # by their tags
        self.inference: dict[Value, Value] = {}  # what each of those is in inference
        self.last: dict[str, Value] = {}  # the last result of each layer
        self.changed: dict[Node, Node] = {}
        self.has_losses = False  # in either mode

    def graph(self) -> Graph:
        b, graph = self.b, self.b.builder.graph
        types = [TensorType(as_dtype(x.dtype), tuple(x.shape)) for x in self.model.inputs]
        inputs = [tracing.placeholder(b, name, *t[:2]) for name, t in zip(_input_names(self.model), types, strict=True)]
        self._store_weights()
        operands, traces = self._traces(types)
        structure = traces[0][1][0]
        is_named = isinstance(structure, dict) and not any(map(keras.tree.is_nested, structure.values()))
        keys = sorted(structure) if is_named else []
        graph.reserved = set(keys)
        b.builder.prefix = "ops/"
        arguments = [*map(self._operand, self.trainable + self.others)]
        arguments += [tracing.bind(b, x, operand) for x, operand in zip(inputs, operands, strict=True)]
        b.on_name = self._in_inference
        inferred = b.inline(traces[0][0], arguments)
        b.on_name = self._in_training
        trained = b.inline(traces[1][0], arguments)
        b.builder.prefix = ""

        count = len(keras.tree.flatten(structure))
        end = count + 1  # of the outputs and the loss
        if self.has_losses:
            graph.losses = [self._result(trained[count], inferred[count], "regularization_loss")]
            graph.losses[0].role = PENALTY
        for position in range(count):
            if keys or trained[position] is not inferred[position] or inferred[position] not in self.inference:
                graph.reserved -= set(keys[position : position + 1])
                name = keys[position] if keys else "output"
                graph.outputs.append(self._result(trained[position], inferred[position], name))
            elif inferred[position] not in graph.outputs:
                graph.outputs.append(inferred[position])
        before = arguments[len(self.trainable) : len(self.trainable) + len(self.others)]
        for variable, old, kept, new in zip(self.others, before, inferred[end:], trained[end:], strict=True):
            self._update(variable, old, kept, new)
        graph.replace_nodes(self.changed)
        return tracing.pruned(graph, [*inputs, *self.stored.values()])

    def _store_weights(self) -> None:
        trainable = set(map(id, self.trainable))
        for name, (variable, _) in self.weights.items():
            if variable.dtype == "float64" and not tracing.has_64_bits():
                raise UnsupportedError(f"{name!r} is float64. Set JAX_ENABLE_X64=1, or JAX would round it to float32.")
            value = tracing.stored(self.b, name, variable.numpy(), id(variable) in trainable)
            value.role = "fixed" if variable.name.startswith("moving_") else None
            self.stored[id(variable)] = value

    def _operand(self, variable: Any) -> Any:
        if (value := self.stored.get(id(variable))) is None:
            if not variable.name.startswith("seed_generator_state"):
                raise UnsupportedError(f"the model's variable {variable.path!r} is neither a weight nor a seed.")
            return Seed(id(variable))
        if variable.constraint is None:
            return value
        reason = f"{value.name} has a Keras constraint, which fit cannot apply. Freeze it, or remove the constraint."
        return self.b("refuse_gradient", value, source=value.name, reason=reason)

    def _traces(self, types: list[TensorType]) -> tuple[list[Any], Any]:
        """The inputs as they were traced, and the traces of inference and of training."""

        def both(given: list[Any]) -> list[Any]:
            return [self._trace(given, training) for training in (False, True)]

        try:
            return tracing.traced(both, types, tracing.NAMINGS[1:4])
        except Exception as error:  # Keras raises every kind
            if not any(None in (each.shape or ())[1:] for each in types):
                raise
            with suppress(Exception):
                return tracing.traced(both, types, _MULTIPLES)
            raise UnsupportedError(
                f"the model {self.model.name!r} cannot be traced with open sizes. Fix them: x = keras.Input(shape), "
                f"then keras.Model(x, model(x)).\n{error}"
            ) from error

    def _trace(self, inputs: list[Any], training: bool) -> Any:
        """A jaxpr from the variables and the inputs to the outputs, the added loss, and the untrained variables."""
        model = self.model

        def run(trainable: list[Any], others: list[Any], given: list[Any]) -> Any:
            x = given[0] if isinstance(model, keras.Sequential) else keras.tree.pack_sequence_as(model.input, given)
            y, after, losses = model.stateless_call(trainable, others, x, training=training, return_losses=True)
            self.has_losses |= bool(losses)
            total = sum(keras.ops.sum(keras.ops.cast(loss, keras.config.floatx())) for loss in losses or [0.0])
            return dict(y) if isinstance(y, dict) else y, total, after

        with self._tagging():
            return tracing.jaxpr_of(run, self.trainable, self.others, inputs)

    @contextmanager
    def _tagging(self) -> Iterator[None]:
        """Tag each layer's results, and each batch norm's statistics, for as long as the model is being traced."""
        calls = Counter[str]()

        def results(path: str, found: Any) -> Any:
            calls[path] += 1
            stem, leaves = path if calls[path] == 1 else f"{path}/call_{calls[path]}", keras.tree.flatten(found)
            for position, x in enumerate(leaves):
                if keras.ops.is_tensor(x):
                    leaves[position] = tracing.tagged(x, f"{_LAYER}{path}\n{stem}{f':{position}' if position else ''}")
                    set_keras_mask(leaves[position], get_keras_mask(x))
            return keras.tree.pack_sequence_as(found, leaves)

        def statistics(layer: Any, found: Any) -> Any:
            pairs = zip(found, (layer.moving_mean, layer.moving_variance), strict=True)
            return tuple(tracing.tagged(x, f"{_STATISTIC}{id(variable)}") for x, variable in pairs)

        with ExitStack() as stack:
            for layer in filter(_has_independent_steps, self.model._flatten_layers()):
                stack.enter_context(_wrapped(layer, "call", _over_any_length))
            for path, layer in {id(layer): (path, layer) for path, layer in layers_of(self.model)}.values():
                stack.enter_context(_followed_by(layer, "call", functools.partial(results, path)))
            for layer in self.model._flatten_layers():
                if isinstance(layer, keras.layers.BatchNormalization) and not getattr(layer, "renorm", False):
                    stack.enter_context(_followed_by(layer, "_moments", functools.partial(statistics, layer)))
            yield

    def _in_inference(self, tag: str, x: Value) -> Value:
        builder = self.b.builder
        if not tag.startswith(_LAYER) or builder.body:
            return x
        path, _, name = tag.removeprefix(_LAYER).partition("\n")
        prefix, builder.prefix = builder.prefix, ""
        tensor = self.tensors[tag] = self.last[path] = self._result(x, x, name)
        builder.prefix, self.inference[tensor] = prefix, x
        return tensor

    def _in_training(self, tag: str, x: Value) -> Value:
        if self.b.builder.body:
            return x
        if tag.startswith(_STATISTIC):  # by which `freeze` knows a batch norm, and has it use its running statistics
            return self.b("batch_norm_statistic", x, self.stored[int(tag.removeprefix(_STATISTIC))], by_default=False)
        if (tensor := self.tensors.get(tag)) is None:
            return x
        if x is not self.inference[tensor]:
            operands = (x, self.inference[tensor])
            self._edit(
                tensor, op="by_mode", inputs=operands, params=("training", "inference"), attrs={"by_default": False}
            )
        return tensor

    def _result(self, training: Value, inference: Value, name: str) -> Value:
        b = self.b
        name = b.builder.graph.unique_name(name)
        if training is inference:
            return tracing.name_result(b, inference, name)
        return b.builder.node(OPS["by_mode"], (training, inference), {"by_default": False}, b.origin, name).outputs[0]

    def _update(self, variable: Any, old: Any, in_inference: Value, new: Value) -> None:
        """Have `fit` store the variable's new value whenever it computes the result of its layer."""
        if isinstance(old, Seed):
            return
        stored = self.stored[id(variable)]
        if in_inference is not old:
            raise UnsupportedError(f"{stored.name!r} changes in inference, as in a stateful RNN. Pass the state in.")
        if new is not old:
            with self.b.builder.scope(stored.name):
                update = self.b("batch_norm_statistic", new, stored, new, by_default=False)
            result = self.last.get(self.weights[stored.name].layer)
            for tensor in [result] if result else self.b.builder.graph.outputs:
                assert tensor.node is not None
                self._edit(tensor, after=(*self.changed.get(tensor.node, tensor.node).after, update))

    def _edit(self, tensor: Value, **fields: Any) -> None:
        assert tensor.node is not None
        self.changed[tensor.node] = replace(self.changed.get(tensor.node, tensor.node), **fields)


def _input_names(model: Any) -> list[str]:
    """A dict's keys, or the layers' names, which an unnamed input's tensor does not have."""
    given = None if isinstance(model, keras.Sequential) else model.input
    keys = {id(x): key for key, x in given.items()} if isinstance(given, dict) else {}
    return [keys.get(id(x), x._keras_history.operation.name) for x in model.inputs]


def _has_independent_steps(layer: Any) -> bool:
    """Whether it is a `TimeDistributed` that computes nothing over the rows of one step."""
    return type(layer) is keras.layers.TimeDistributed and not any(
        (isinstance(part, keras.layers.BatchNormalization) and part.trainable) or part.activity_regularizer
        for part in layer.layer._flatten_layers()
    )


def _over_any_length(call: Callable[..., Any], inputs: Any, training: Any = None, mask: Any = None) -> Any:
    """Keras unrolls a `TimeDistributed`, which needs the length. So all steps become the rows of a single one."""
    if not is_open(inputs.shape[1]):
        return call(inputs, training=training, mask=mask)
    rows, mask = (x if x is None else x.reshape(-1, 1, *x.shape[2:]) for x in (inputs, mask))
    result = call(rows, training=training, mask=mask)
    return result.reshape(*inputs.shape[:2], *result.shape[2:])


def _followed_by(layer: Any, method: str, function: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Within the block, one layer's method passes its result through `function`."""
    return _wrapped(layer, method, lambda original, *args, **kwargs: function(original(*args, **kwargs)))


@contextmanager
def _wrapped(layer: Any, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Within the block, `wrapper` stands for one layer's method, which it gets as its first argument."""
    original, own = getattr(layer, method), vars(layer).get(method)
    vars(layer)[method] = functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    try:
        yield
    finally:
        del vars(layer)[method]
        vars(layer).update({} if own is None else {method: own})
