"""Values, nodes, and the graph that names them."""

from __future__ import annotations

import gc
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import auto
from typing import Any, NamedTuple
from weakref import WeakSet

from sdjax.ir.enums import Choice
from sdjax.ir.errors import ArgumentError, GraphError, UnknownNameError, did_you_mean
from sdjax.ir.origin import Origin
from sdjax.ir.types import TensorType


class VariableType(Choice):
    """Where a tensor gets its value."""

    VARIABLE = auto()  # stored and trained
    CONSTANT = auto()  # stored, not trained
    PLACEHOLDER = auto()  # fed
    ARRAY = auto()  # computed by an op


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """A tensor in a graph. Values compare by identity, so tables keyed by them survive a rename."""

    name: str
    kind: VariableType
    origin: Origin
    type: TensorType = field(default_factory=TensorType)  # as declared; an op's results are inferred
    node: Node | None = None
    inline: bool = False  # a constant that is compiled into the program, not passed to it
    axis_names: tuple[str | None, ...] = ()  # what an imported file calls its open axes
    body: object = None  # the token of the branch or loop body that defines it, and alone may use it
    stands_for: tuple[Value, bool] | None = None  # for a region's parameter: a tensor, or (if True) one row of it
    varies: bool = False  # for a loop's parameter: its sizes may differ from those that it starts with
    feed_type: TensorType | None = None  # for a stored tensor that a feed may override: the feed's type
    paths: tuple[str, ...] = ()  # for a stored tensor: its parameter's name and its modules in the source model
    role: str | None = None  # "weight", "fixed" or "penalty", if recorded; otherwise it is inferred from its uses
    held: bool = False  # a running statistic of a frozen batch norm, which therefore runs in inference mode
    columns: tuple[str, ...] = ()  # for a placeholder: those of the data frame that `fit` fed it as a matrix

    @property
    def stored(self) -> bool:
        return self.kind in (VariableType.VARIABLE, VariableType.CONSTANT)

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name!r}>"


class Region(NamedTuple):
    """A branch, or a loop's condition or body: whatever lies between `results` and its node's inputs."""

    params: tuple[Value, ...]
    results: tuple[Value, ...]


# The nodes that run other nodes. They have no rule in the op registry.
IF, WHILE, SCAN, GRADIENT = STRUCTURAL = ("if_cond", "while_loop", "scan", "gradient")


@dataclass(eq=False, slots=True, frozen=True, repr=False)
class Node:
    """One use of an op. Nodes never change, so compiled programs may keep them."""

    op: str
    inputs: tuple[Value, ...]
    params: tuple[str, ...]  # for each input, the parameter of the op that takes it
    attrs: Mapping[str, Any]
    outputs: tuple[Value, ...]
    origin: Origin
    serial: int = 0  # folded into the PRNG key, so that each node has its own random stream
    regions: tuple[Region, ...] = ()  # what they read from outside is among the inputs, as "captured"
    after: tuple[Value, ...] = ()  # control dependencies: computed first, though not read

    def given(self, param: str) -> list[Value]:
        """The inputs for one parameter."""
        return [value for value, name in zip(self.inputs, self.params, strict=True) if name == param]

    def reads(self) -> Iterator[Value]:
        """Every value that this node keeps alive."""
        yield from (*self.inputs, *self.after)
        for region in self.regions:
            yield from (*region.params, *region.results)

    def __repr__(self) -> str:
        return f"{self.op} {self.outputs[0].name!r}"


LIVE: WeakSet[Graph] = WeakSet()  # so that a custom op that is defined again can invalidate the graphs that use it


class Graph:
    """Named values and the nodes that compute them, those of branches and loop bodies too, oldest first."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.nodes: list[Node] = []
        self.outputs: list[Value] = []  # as declared; empty means "whatever nothing consumes"
        self.losses: list[Value] = []
        self.automatic_losses: set[Value] = set()  # those of the losses that only `sd.loss` marked
        self.arrays: dict[Value, Any] = {}  # stored values: NumPy arrays, or JAX arrays once they have run
        self.inferred: dict[Value, TensorType] = {}
        self.revision = 0  # counts edits; appends do not count, since they change no existing result
        self.version = 0  # counts all that may change what a name means: edits, new values, renames and rollbacks
        self.reserved: set[str] = set()  # names that an importer will assign later
        self.aliases: dict[str, Value] = {}  # other names that an imported file has for some tensors
        self.attachments: dict[str, bytes] = {}  # what an importer keeps for a writer
        self._by_name: dict[str, Value] = {}
        self._suffixes: dict[str, int] = {}
        LIVE.add(self)

    def get(self, name: str) -> Value | None:
        return self._by_name.get(name) or self.aliases.get(name)

    def __getitem__(self, name: str) -> Value:
        if (value := self.get(name)) is None:
            raise UnknownNameError(f"the graph has nothing named {name!r}.{did_you_mean(name, self._by_name)}")
        return value

    def of_kind(self, kind: VariableType) -> list[Value]:
        return [value for value in self.values if value.kind is kind]

    def unconsumed(self) -> list[Value]:
        """The top-level op results that no other op reads. Gradient nodes do not count as readers."""
        consumed = {value for node in self.nodes if node.op != GRADIENT for value in node.reads()}
        results = (value for node in self.nodes for value in node.outputs)
        return [value for value in results if value not in consumed and not value.body and not value.type.is_list]

    def unique_name(self, stem: str) -> str:
        """`stem`, or the first free name of `stem_1`, `stem_2`, ..."""
        suffix = self._suffixes.get(stem, 0)
        while (
            (name := f"{stem}_{suffix}" if suffix else stem) in self._by_name
            or name in self.reserved
            or name in self.aliases
        ):
            suffix += 1
        self._suffixes[stem] = suffix
        return name

    def next_serial(self) -> int:
        return self.nodes[-1].serial + 1 if self.nodes else 0

    def add_value(self, value: Value, array: Any = None) -> Value:
        self._check_free(value.name)
        self._by_name[value.name] = value
        self.values.append(value)
        self.version += 1
        if array is not None:
            self.arrays[value] = array
        return value

    def add_node(self, node: Node) -> None:
        for value in node.outputs:
            value.node = node
            self.add_value(value)
        self.nodes.append(node)

    def rename(self, value: Value, name: str) -> None:
        if name != value.name:
            self._check_free(name)
            del self._by_name[value.name]
            value.name = name
            self._by_name[name] = value
            self.version += 1

    def replace_nodes(self, replacements: Mapping[Node, Node | None]) -> None:
        """Replace nodes by others with the same results. None removes a node and its results."""
        dropped = {value for node, other in replacements.items() if other is None for value in node.outputs}
        self.nodes = [other for node in self.nodes if (other := replacements.get(node, node)) is not None]
        self.values = [value for value in self.values if value not in dropped]
        for value in dropped:
            del self._by_name[value.name]
        self.aliases = {name: value for name, value in self.aliases.items() if value not in dropped}
        for node in filter(None, replacements.values()):
            for value in node.outputs:
                value.node = node
        self.edited()

    def edited(self) -> None:
        """Record a change to existing values or nodes, which invalidates inferred types and executables."""
        self.revision += 1
        self.version += 1
        self.inferred.clear()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Roll back everything that the block appended if it raises."""
        values, nodes = len(self.values), len(self.nodes)
        try:
            yield
        except BaseException:
            dropped = set(self.values[values:])
            for value in dropped:
                del self._by_name[value.name]
                self.arrays.pop(value, None)
                self.inferred.pop(value, None)
            del self.values[values:], self.nodes[nodes:]
            self.losses = [value for value in self.losses if value not in dropped]
            self._suffixes.clear()
            self.version += 1
            raise

    def _check_free(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"a name must be a non-empty string, not {name!r}.")
        if (other := self._by_name.get(name)) is not None:
            raise GraphError(
                f"the name {name!r} is taken. Choose another, use sd[{name!r}], or start a new SameDiff.\n"
                f"  the first was {other.origin}"
            )


def ancestors(values: Iterable[Value], known: Container[Value] = ()) -> list[Node]:
    """The nodes that compute `values`, in topological order, stopping at `known`."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[Value | Node] = [*reversed(list(values))]
    while stack:
        item = stack.pop()
        if isinstance(item, Node):
            order.append(item)
        elif item.node is not None and item.node not in seen and item not in known:
            seen.add(item.node)
            stack.append(item.node)
            stack.extend(reversed((*item.node.after, *item.node.inputs)))
    return order


def bodies(node: Node) -> list[list[Node]]:
    """The nodes that a structural node runs: those of each region, or those that a gradient goes back through."""
    if node.op == GRADIENT:
        return [between(node.given("wrt"), node.given("of"))]
    return [ancestors(region.results, set(node.inputs)) for region in node.regions]


def between(sources: Iterable[Value], targets: Iterable[Value]) -> list[Node]:
    """The nodes on the paths from `sources` to `targets`, in order."""
    reached, found = set(sources), []
    for node in ancestors(targets):
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
            found.append(node)
    return found


def skip_identity(value: Value) -> Value:
    """The source of `value`, looking through copies that have no control dependency."""
    while value.node is not None and value.node.op == "identity" and not value.node.after:
        value = value.node.inputs[0]
    return value


@contextmanager
def collector_paused() -> Iterator[None]:
    """A short block that builds a graph or a trace, whose many objects Python would search for cycles in vain.

    Those searches took a fifth of a language model's start. Of several threads, the one that paused it resumes it.
    """
    if not gc.isenabled():
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
