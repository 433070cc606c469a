"""The part of `SameDiff` that runs and differentiates it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias, cast

import jax

from sdjax.api.options import Configured
from sdjax.api.results import keyed
from sdjax.api.tensors import Name, flatten_names
from sdjax.ir.dtypes import HostArray, is_float
from sdjax.ir.errors import ArgumentError, DTypeError, FeedError, GraphError, NonFiniteError, listing
from sdjax.ir.graph import GRADIENT, IF, Graph, Value, VariableType, bodies
from sdjax.listeners.protocol import At, Operation
from sdjax.lowering.blame import Blame
from sdjax.lowering.feeds import unknown_feed
from sdjax.lowering.function import GraphFunction
from sdjax.lowering.gradients import gradients
from sdjax.lowering.panic import panic
from sdjax.lowering.runtime import Runtime
from sdjax.lowering.sharding import read_layout
from sdjax.lowering.stepwise import Observer, run_stepwise
from sdjax.ops.inference import type_of
from sdjax.train.audience import Audience, is_listening, read_listeners
from sdjax.train.config import TrainingConfig
from sdjax.train.recipe import Missing, matching
from sdjax.train.trainer import Trainer
from sdjax.train.watching import Watch, watched_gradients, watched_output

if TYPE_CHECKING:
    from sdjax.api.samediff import SameDiff

Names: TypeAlias = Name | Iterable[Name]
Feeds: TypeAlias = Mapping[Any, Any] | None


class Running(Configured):
    """A base of `SameDiff`."""

    def __init__(self, graph: Graph, runtime: Runtime) -> None:
        super().__init__(graph, runtime)
        self._trainer = Trainer(runtime, self._fed)
        self._debug_mode = False
        self._training_config: TrainingConfig | None = None
        self._unconsumed: tuple[tuple[int, int], list[Value]] = ((0, 0), [])
        self._listeners: list[Any] = []
        self._on_mesh_now = 0  # how many calls are under way that were given a mesh

    @property
    def _model(self) -> SameDiff:
        return cast("SameDiff", self)

    @property
    def listeners(self) -> list[Any]:
        """The listeners that hear of every call, but for those made from a listener. They are not saved."""
        return self._listeners

    @listeners.setter
    def listeners(self, listeners: Any) -> None:
        self._listeners = read_listeners(listeners)

    def set_listeners(self, *listeners: Any) -> None:
        self.listeners = [each for given in listeners for each in read_listeners(given)]

    def add_listeners(self, *listeners: Any) -> None:
        self.set_listeners(self._listeners, *listeners)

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
        old, self._training_config = self._training_config, config
        if config and old and isinstance(old.updater, Missing) and not (config.iteration_count or config.epoch_count):
            # This gives a loaded graph its optax chain again, and training goes on where it stopped.
            config.iteration_count, config.epoch_count = old.iteration_count, old.epoch_count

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

    def output(
        self,
        feeds: Feeds = None,
        outputs: Names | None = None,
        *,
        training: bool = False,
        check_finite: bool = False,
        listeners: Any = None,
        mesh: Any = None,
        sharding: Mapping[Any, Any] | None = None,
        batch_axis: Any = None,
    ) -> dict[str, HostArray]:
        """Run what `outputs` need, and return them as NumPy arrays in the graph's own dtypes, by name.

        Args:
            training: Run dropout and batch norm as `fit` does.
            check_finite: Run op by op, and if an output has NaN, or an infinity that no mask put there, raise
                `NonFiniteError` for the first op at fault.
            listeners: Besides the graph's own.
            mesh: A `jax.sharding.Mesh` to run on. Feeds are split along their first axis, where that divides.
            sharding: A `PartitionSpec` for some stored tensors, by name or pattern. The rest are on every device.
            batch_axis: The mesh's axis or axes that feeds are split over. By default, its first.
        """
        asked = None if outputs is None else flatten_names(outputs)
        wanted = self._wanted(asked)
        values, fed = tuple(wanted.values()), self._fed(feeds)
        if mesh is listeners is sharding is batch_axis is self._runtime.layout is None and not self._listeners:
            return keyed(wanted, self._results(values, fed, training, None, check_finite), asked)
        audience = self._audience([self._own_listeners(), read_listeners(listeners)], Operation.INFERENCE)
        with self._on_mesh(mesh, sharding, batch_axis), audience.running():
            watch = audience.watch(At(0, 0, Operation.INFERENCE), {value.name: x for value, x in fed.items()})
            return keyed(wanted, self._results(values, fed, training, watch, check_finite), asked)

    def batch_output(
        self, feeds: Feeds = None, outputs: Names | None = None, *, output_all: bool = False, listeners: Any = None
    ) -> dict[str, HostArray]:
        """Java's name for `output` on one batch. With `output_all`, it gives every tensor."""
        if output_all and outputs is not None:
            raise ArgumentError("batch_output takes outputs or output_all=True, not both.")
        return self.output(
            feeds, [value.name for value in self._all_tensors()] if output_all else outputs, listeners=listeners
        )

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
        listeners: Any = None,
    ) -> dict[str, HostArray]:
        """The gradients of the summed losses, by name. They are zero for a tensor that no loss depends on.

        Args:
            wrt: Any float tensors: variables, constants, placeholders or activations. By default, all variables.
            cotangents: Differentiate the sum of `tensor * cotangent` over this dict, and not the losses.
            training: Run dropout and batch norm as `fit` does. Nothing is stored either way.
            listeners: Besides the graph's own. As in Java, the operation is TRAINING.
        """
        asked = flatten_names(wrt) if wrt is not None else [v.name for v in self._graph.of_kind(VariableType.VARIABLE)]
        sources, distinct = self._by_name(asked), self._floats(asked, "differentiated")
        if cotangents is None:
            targets = dict.fromkeys(self._losses())
        elif not isinstance(cotangents, Mapping) or not cotangents or any(c is None for c in cotangents.values()):
            raise ArgumentError("cotangents must be a dict that gives an array for each of one or more tensors.")
        else:
            targets = {self._usable(name): cotangent for name, cotangent in cotangents.items()}
        fed, config = self._fed(feeds), self._training_config
        audience = self._audience([self._own_listeners(), read_listeners(listeners)], Operation.TRAINING)
        with audience.running():
            at = At(config.epoch_count if config else 0, config.iteration_count if config else 0, Operation.TRAINING)
            watch = audience.watch(at, {value.name: x for value, x in fed.items()})
            arguments = self._runtime, targets, distinct, fed, training
            found = dict(
                zip(distinct, watched_gradients(*arguments, watch) if watch else gradients(*arguments), strict=True)
            )
        return keyed(sources, [found[value] for value in sources.values()], asked)

    def as_function(
        self,
        outputs: Names | None = None,
        *,
        narrow: bool = False,
        training: bool = False,
        return_state: bool = False,
        max_iterations: int | None = None,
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
            max_iterations: A bound for the loops that have none, which reverse mode needs here.
        """
        wanted = self._wanted(None if outputs is None else flatten_names(outputs))
        function = GraphFunction(
            self._runtime,
            wanted,
            self._name_of,
            narrow=narrow,
            training=training,
            return_state=return_state,
            max_iterations=max_iterations,
        )
        return function, function.initial_params(self._runtime)

    def _results(
        self,
        values: tuple[Value, ...],
        fed: Mapping[Value, Any],
        training: bool,
        watch: Watch | None,
        check_finite: bool = False,
    ) -> list[HostArray]:
        blame = Blame() if check_finite else None
        check: Observer | None = blame or (panic if self._debug_mode else None)
        if watch is not None:
            results = watched_output(self._runtime, values, fed, watch, training, check=check)
        elif check is not None:
            results = run_stepwise(self._runtime, values, fed, check, training)
        else:
            return self._runtime.output(values, fed, training)
        if blame is not None and (cause := blame.first(values, masks=True)):
            raise NonFiniteError(f"an output is not finite: {cause}")
        return results

    def _own_listeners(self) -> list[Any]:
        return [] if is_listening(self._model) else read_listeners(self._listeners)

    def _audience(self, groups: Sequence[Sequence[Any]], operation: Operation) -> Audience:
        return Audience(self._model, groups, operation, self._usable)

    @contextlib.contextmanager
    def _on_mesh(
        self, mesh: Any = None, sharding: Any = None, batch_axis: Any = None, local_batches: bool = False
    ) -> Iterator[None]:
        """Run on a mesh, or with none on the graph's device, unless a call that is under way has the weights on one."""
        runtime, outer = self._runtime, self._runtime.layout
        layout = read_layout(
            mesh,
            sharding,
            batch_axis,
            local_batches,
            lambda name: matching(self._graph, self._name_of(name), "sharding"),
        )
        if layout is None:
            if not self._on_mesh_now:
                runtime.arrange(None)
            yield
            return
        runtime.arrange(layout)
        self._on_mesh_now += 1
        try:
            # The caller's own set_mesh may have explicit axes, which arrays on automatic ones cannot be used under.
            with contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(layout.mesh):
                yield
        finally:
            self._on_mesh_now -= 1
        if self._on_mesh_now:
            runtime.arrange(outer)
        elif layout.spans_processes:  # so that each process can go on alone
            self._trainer.set_state((state := self._trainer.snapshot()) and state.copy())
            runtime.arrange(None)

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
        return {self._name_of(name): self._usable(name) for name in flatten_names(names)}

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
            if value is None or not (value.kind is VariableType.PLACEHOLDER or value.feed_type):
                raise unknown_feed(name, self.inputs)
            fed[value] = data
        return fed
