"""`SameDiff`: a graph that can be built, run, differentiated and trained."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Self, TypeAlias

import jax

from sdjax.api.explaining import Explaining
from sdjax.api.namespaces import SDCNN, SDNN, SDRNN, SDBitwise, SDImage, SDLinalg, SDLoss, SDMath, SDRandom
from sdjax.api.results import keyed
from sdjax.api.summary import headline, summary
from sdjax.api.surgery import SubGraph, replace_subgraphs, subgraphs
from sdjax.api.tensors import Name, flatten_names
from sdjax.api.tuning import Tuning
from sdjax.ir.copying import copy_into
from sdjax.ir.dtypes import HostArray, is_float
from sdjax.ir.errors import ArgumentError, DTypeError, FeedError, GraphError, count, listing
from sdjax.ir.graph import GRADIENT, IF, Graph, Value, VariableType, bodies
from sdjax.ir.stored import StoredModel
from sdjax.listeners import History
from sdjax.lowering.cache import CAPACITY
from sdjax.lowering.feeds import unknown_feed
from sdjax.lowering.function import GraphFunction
from sdjax.lowering.gradients import gradients
from sdjax.lowering.options import read_device, read_precision
from sdjax.lowering.panic import panic
from sdjax.lowering.runtime import Runtime
from sdjax.lowering.stepwise import run_stepwise
from sdjax.ops.inference import type_of
from sdjax.passes.matching import OpPredicate
from sdjax.train.config import TrainingConfig, rename_in
from sdjax.train.loop import Fit
from sdjax.train.trainer import Trainer

Names: TypeAlias = Name | Iterable[Name]
Feeds: TypeAlias = Mapping[Any, Any] | None


class SameDiff(Tuning, Explaining):
    """A graph of tensors, with its weights.

    Args:
        seed: Decides the first values of variables, together with their names.
        device: Where the graph runs: a `jax.Device`, or a name such as "cpu" or "gpu:1". By default, JAX's.
        precision: That of float32 matrix products: "default" (TF32 on recent GPUs, bfloat16 on TPUs), "high"
            or "highest" (full float32). By default, JAX's own setting.
        max_executables: How many compiled programs to keep; each new shape of the feeds needs one.
    """

    def __init__(
        self, seed: int = 0, *, device: Any = None, precision: Any = None, max_executables: int = CAPACITY
    ) -> None:
        self._adopt(Graph(), seed, device, precision, max_executables)

    @classmethod
    def _of(cls, graph: Graph, seed: int, device: Any, precision: Any, max_executables: int) -> Self:
        sd = cls.__new__(cls)
        sd._adopt(graph, seed, device, precision, max_executables)
        return sd

    @classmethod
    def _restored(cls, model: StoredModel, device: Any = None, max_executables: int = CAPACITY) -> Self:
        sd = cls._of(model.graph, model.seed, device, model.precision, max_executables)
        sd._runtime.draws = model.draws
        return sd

    def _stored(self) -> StoredModel:
        return StoredModel(self._graph, self.seed, self._runtime.draws, self.precision)

    def _adopt(self, graph: Graph, seed: int, device: Any, precision: Any, max_executables: int) -> None:
        runtime = Runtime(graph, count(seed, "seed", least=0), read_device(device), read_precision(precision))
        runtime.executables.capacity = count(max_executables, "max_executables")
        super().__init__(graph, runtime)
        self._trainer = Trainer(runtime, self._fed)
        self._functions, self._shared = {}, {}
        self._debug_mode = False
        self._training_config: TrainingConfig | None = None
        self._unconsumed: tuple[tuple[int, int], list[Value]] = ((0, 0), [])
        self.math, self.nn, self.loss = SDMath(self), SDNN(self), SDLoss(self)
        self.linalg, self.bitwise = SDLinalg(self), SDBitwise(self)
        self.cnn, self.rnn, self.image, self.random = SDCNN(self), SDRNN(self), SDImage(self), SDRandom(self)

    @property
    def device(self) -> Any:
        """The device that was chosen, or None for JAX's default. Setting it moves the weights."""
        return self._runtime.device

    @device.setter
    def device(self, device: Any) -> None:
        self._runtime.configure(read_device(device), self.precision)

    @property
    def precision(self) -> str | None:
        """The precision of matrix products, or None for JAX's own setting."""
        return self._runtime.precision

    @precision.setter
    def precision(self, precision: Any) -> None:
        self._runtime.configure(self.device, read_precision(precision))

    @property
    def training_config(self) -> TrainingConfig | None:
        """What `fit` trains with."""
        return self._training_config

    @training_config.setter
    def training_config(self, config: TrainingConfig | None) -> None:
        if not isinstance(config, TrainingConfig | None):
            raise ArgumentError(
                f"training_config takes sdjax.TrainingConfig(updater=...), not a {type(config).__name__}."
            )
        self._training_config = config

    @property
    def outputs(self) -> list[str]:
        """The names that `output` computes by default: those set or imported, else all that no op reads."""
        return [value.name for value in self._default_outputs()]

    @outputs.setter
    def outputs(self, names: Names) -> None:
        self._graph.outputs = list(self._by_name(names).values())

    @property
    def loss_variables(self) -> list[str]:
        """The names of the tensors whose elements, all summed, are the loss."""
        return [value.name for value in self._graph.losses]

    def set_loss_variables(self, *names: Names) -> None:
        """Make these tensors the losses, in place of any that were marked before."""
        self._graph.losses = self._floats(names, "a loss")

    def add_loss_variable(self, name: Name) -> None:
        self.set_loss_variables(*self.loss_variables, name)

    def rename_variable(self, name: Name, new_name: str) -> None:
        """Rename a tensor, within the open name scopes, also in the training config."""
        value = self._value(name)
        if not isinstance(new_name, str):
            raise ArgumentError(f"a name must be a non-empty string, not {new_name!r}.")
        old = value.name
        self._graph.rename(value, self._builder.name(new_name))
        if value.kind is VariableType.VARIABLE:
            self._graph.edited()  # updaters know variables by name
        if self._training_config is not None:
            rename_in(self._training_config, old, value.name)

    def dup(self) -> Self:
        """An independent copy, with the weights, the training config and the updater's state."""
        graph, copies = Graph(), dict[Value, Value]()
        with self._runtime.lock:
            copy_into(graph, self._graph, set(self._graph.values), copies, lambda value: value.name)
            graph.outputs, graph.losses = (
                [copies[v] for v in each] for each in (self._graph.outputs, self._graph.losses)
            )
            graph.aliases = {name: copies[value] for name, value in self._graph.aliases.items()}
            graph.attachments = dict(self._graph.attachments)
            other = self._of(graph, self.seed, self.device, self.precision, self._runtime.executables.capacity)
            other._runtime.draws, other._runtime.kernels = self._runtime.draws, self._runtime.kernels
            other._training_config = self._training_config and replace(self._training_config)
            other._trainer.state = self._trainer.state and self._trainer.state.copy(other._runtime, copies)
        other._functions = dict(self._functions)
        other._shared = {theirs: copies[ours] for theirs, ours in self._shared.items() if ours in copies}
        return other

    def __copy__(self) -> Self:
        return self.dup()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.dup()

    def get_subgraphs_matching(self, predicate: OpPredicate) -> list[SubGraph]:
        """Every match, with each op outside branches and loop bodies tried as its root."""
        return [subgraph for _, subgraph in subgraphs(self, predicate)]

    def replace_subgraphs_matching(
        self, predicate: OpPredicate, processor: Callable[[SameDiff, SubGraph], Any]
    ) -> Self:
        """A copy of this graph in which each match is replaced. A match that overlaps an earlier one is left.

        Args:
            processor: `processor(copy, subgraph)` builds in the copy, and returns a variable for each of the
                subgraph's outputs. Each takes the old one's name and place.
        """
        other = self.dup()
        replace_subgraphs(other, predicate, processor)
        return other

    def summary(self) -> str:
        """A table of the tensors, with their kinds, shapes, dtypes and the ops that compute them."""
        return summary(self._graph, self._default_outputs())

    def __repr__(self) -> str:
        return f"<SameDiff: {headline(self._graph)}>"

    def output(
        self, feeds: Feeds = None, outputs: Names | None = None, *, training: bool = False
    ) -> dict[str, HostArray]:
        """Run what `outputs` need, and return them as NumPy arrays in the graph's own dtypes, by name.

        Args:
            training: Run dropout and batch norm as `fit` does.
        """
        asked = None if outputs is None else flatten_names(outputs)
        wanted = self._wanted(asked)
        values, fed = tuple(wanted.values()), self._fed(feeds)
        if not self._debug_mode:
            return keyed(wanted, self._runtime.output(values, fed, training), asked)
        results = run_stepwise(self._runtime, values, fed, panic, training)
        return keyed(wanted, results, asked)

    def batch_output(
        self, feeds: Feeds = None, outputs: Names | None = None, *, output_all: bool = False
    ) -> dict[str, HostArray]:
        """Java's name for `output` on one batch. With `output_all`, it gives every tensor."""
        if output_all and outputs is not None:
            raise ArgumentError("batch_output takes outputs or output_all=True, not both.")
        return self.output(feeds, [value.name for value in self._all_tensors()] if output_all else outputs)

    @property
    def debug_mode(self) -> bool:
        """Whether `output` runs op by op, and raises `NonFiniteError` at the first op that gives NaN."""
        return self._debug_mode

    def enable_debug_mode(self) -> Self:
        self._debug_mode = True
        return self

    def disable_debugging(self) -> Self:
        self._debug_mode = False
        return self

    def grad(self, wrt: Names, of: Names | None = None, *, name: Any = None) -> Any:
        """The gradient with respect to a tensor, as a tensor of the graph; for a list of tensors, a tuple.

        It can be used like any other, also in a loss, or in `grad` again.

        Args:
            of: The tensors whose summed elements are differentiated. By default, the losses as they are now.
        """
        asked = [self._usable(each) for each in flatten_names(wrt)]
        inputs = {
            "of": self._losses() if of is None else self._floats(of, "differentiated"),
            "wrt": self._floats(wrt, "differentiated"),
        }
        with self._graph.transaction():
            found = dict(
                zip(inputs["wrt"], self._structural(GRADIENT, inputs, {}, len(inputs["wrt"]), name), strict=True)
            )
        results = tuple(self._handle(found[value]) for value in asked)
        return results[0] if isinstance(wrt, Name) else results

    def calculate_gradients(
        self,
        feeds: Feeds = None,
        wrt: Names | None = None,
        *,
        cotangents: Mapping[Any, Any] | None = None,
        training: bool = False,
    ) -> dict[str, HostArray]:
        """The gradients of the summed losses, by name. They are zero for a tensor that no loss depends on.

        Args:
            wrt: Any float tensors: variables, constants, placeholders or activations. By default, all variables.
            cotangents: Differentiate the sum of `tensor * cotangent` over this dict, and not the losses.
            training: Run dropout and batch norm as `fit` does. Nothing is stored either way.
        """
        asked = flatten_names(wrt) if wrt is not None else [v.name for v in self._graph.of_kind(VariableType.VARIABLE)]
        sources, distinct = self._by_name(asked), self._floats(asked, "differentiated")
        if cotangents is None:
            targets = dict.fromkeys(self._losses())
        elif not isinstance(cotangents, Mapping) or not cotangents or any(c is None for c in cotangents.values()):
            raise ArgumentError("cotangents must be a dict that gives an array for each of one or more tensors.")
        else:
            targets = {self._result(name): cotangent for name, cotangent in cotangents.items()}
        found = dict(
            zip(distinct, gradients(self._runtime, targets, distinct, self._fed(feeds), training), strict=True)
        )
        return keyed(sources, [found[value] for value in sources.values()], asked)

    def as_function(
        self, outputs: Names | None = None, *, narrow: bool = False, training: bool = False, return_state: bool = False
    ) -> tuple[Callable[..., Any], dict[str, jax.Array]]:
        """`(fn, params)`: the graph as a pure `fn(params, feeds) -> {name: jax.Array}`, and its variables.

        `fn` works under `jit`, `grad`, `vmap` and the rest, and later edits to the graph do not reach it.
        It follows the caller's 64-bit setting: where that is off, int64 becomes int32 after a range check.

        Args:
            narrow: Compute a float64 graph in float32 where 64-bit types are off, which is otherwise refused.
            training: Run dropout and batch norm as `fit` does. A graph with random ops then needs
                `fn(params, feeds, key=key)`; outside training, no key means the same draws at every call.
            return_state: Return `(outputs, state)`, where `state` has the tensors that the run assigned to,
                such as running statistics. Pass it back as `fn(params, feeds, state=state)`.
        """
        wanted = self._wanted(None if outputs is None else flatten_names(outputs))
        function = GraphFunction(
            self._runtime, wanted, self._name_of, narrow=narrow, training=training, return_state=return_state
        )
        return function, function.initial_params(self._runtime)

    def fit(
        self,
        data: Iterable[Any],
        epochs: int = 1,
        *,
        validation: Iterable[Any] | None = None,
        validation_frequency: int = 1,
        listeners: Any = (),
    ) -> History:
        """Train the variables with `training_config`. If it raises, the last finished step's weights stay.

        Args:
            data: Any iterable of batches, or one batch. A batch is a dict by placeholder name, or
                `(features, labels)` for the placeholders that the config names.
            validation: Batches whose losses are measured after the first epoch, and then after every
                `validation_frequency` more.
            listeners: See `sdjax.listeners.Listener`.
        """
        config = self._config()
        self._fed(dict.fromkeys([*config.features, *config.labels]))  # refuses a name that is no placeholder
        fit = Fit(self, self._trainer, self._config, self._losses(), self._name_of)
        return fit.run(data, epochs, validation, validation_frequency, listeners)

    def _config(self) -> TrainingConfig:
        if self._training_config is None:
            raise GraphError("fit needs a config: sd.training_config = sdjax.TrainingConfig(updater=optax.adam(1e-3)).")
        return self._training_config

    def _losses(self) -> tuple[Value, ...]:
        if self._graph.losses:
            return tuple(self._graph.losses)
        if self._training_config is not None and self._training_config.loss_variables:
            return tuple(self._floats(self._training_config.loss_variables, "a loss"))
        if len(ends := self._graph.unconsumed()) == 1:
            return tuple(self._floats(ends[0].name, "a loss"))
        raise GraphError(
            f"no loss is marked, and the graph has {len(ends)} results that could be it "
            f"({listing(value.name for value in ends)}). Choose with sd.set_loss_variables(...)."
        )

    def _default_outputs(self) -> list[Value]:
        graph = self._graph
        if not graph.outputs and self._unconsumed[0] != (state := (graph.revision, len(graph.nodes))):
            self._unconsumed = state, graph.unconsumed()
        return graph.outputs or self._unconsumed[1]

    def _all_tensors(self) -> list[Value]:
        """Those that a run can always give: none of a branch, a loop body or a side of a switch."""
        graph = self._graph
        sides = {
            value for node in graph.nodes if node.op == IF for body in bodies(node) for n in body for value in n.outputs
        }
        return [v for v in graph.values if not (v.body or v.inline or v.type.is_list or v in sides)]

    def _wanted(self, names: list[Name] | None) -> dict[str, Value]:
        if names is not None:
            return self._by_name(names)
        if not (values := self._default_outputs()):
            raise GraphError("the graph has no ops yet, so name the outputs that you want.")
        return {value.name: value for value in values}

    def _by_name(self, names: Any) -> dict[str, Value]:
        return {self._name_of(name): self._result(name) for name in flatten_names(names)}

    def _result(self, name: Name) -> Value:
        if (value := self._usable(name)).type.is_list:
            raise GraphError(f"{value.name!r} is a tensor array. Ask for its stack(), or for one element.")
        return value

    def _floats(self, names: Any, use: str) -> list[Value]:
        values = list(dict.fromkeys(self._by_name(names).values()))
        for value in values:
            # Inference is not forced here: an imported graph is checked when it is traced.
            known = type_of(self._graph, value) if value.node is None else self._graph.inferred.get(value)
            if known is not None and known.dtype is not None and not is_float(known.dtype):
                raise DTypeError(f"{value.name!r} is {known.dtype}, and only floats can be {use}.\n  {value.origin}")
        return values

    def _fed(self, feeds: Feeds) -> dict[Value, Any]:
        if not isinstance(feeds, dict | Mapping | None):
            example = self.inputs[0] if self.inputs else "x"
            raise FeedError(f"feeds must be a dict such as {{{example!r}: array}}, not a {type(feeds).__name__}.")
        fed = {}
        for key, data in feeds.items() if feeds else ():
            value = self._graph.get(name := self._name_of(key))
            if value is None or value.kind is not VariableType.PLACEHOLDER:
                raise unknown_feed(name, self.inputs)
            fed[value] = data
        return fed
