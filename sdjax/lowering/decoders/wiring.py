"""What a decoder's inputs and outputs are for, told from where their data flows."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from sdjax.ir.copying import rewired
from sdjax.ir.dtypes import BOOL, is_float
from sdjax.ir.errors import UnsupportedError, listing
from sdjax.ir.graph import IF, STRUCTURAL, Graph, Node, Value, VariableType, ancestors
from sdjax.lowering.decoders.bounded import ELEMENTWISE, RESHAPES
from sdjax.lowering.folding import operands, with_bodies
from sdjax.lowering.lora import MATMULS
from sdjax.ops.inference import type_of
from sdjax.transforms.lora import ADAPTER

_MOVES = RESHAPES | {"identity", "cast", "cast_like", "permute", "broadcast_to", "tile", "slice_axes", "gather"}
_WRITERS = {"concat", "extend_cache"}
_CACHE_MOVES = _MOVES - {"broadcast_to", "tile"} | _WRITERS | {"stack", "unstack", "split", "split_v"}
_ARITHMETIC = _MOVES | {"add", "sub", "mul", "div", "mmul", "einsum", "concat", "maximum", "minimum", "clip"}
_LOOKUPS = {"gather", "gather_blocks", "embedding_lookup"}
_ATTENTION = {"softmax", "scaled_dot_product_attention", "attention_with_scores"}
_BY_POSITION = ELEMENTWISE | {*MATMULS, ADAPTER, "layer_norm", "rms_norm"}
_LEAST_CONTEXT = 8  # a smaller table holds something other than positions, such as token types


class Role(Enum):
    """What an input of integers or booleans is fed."""

    TOKENS = auto()
    POSITIONS = auto()
    MASK = auto()
    LAST_POSITION = auto()
    TOTAL_LENGTH = auto()
    SOURCE_MASK = auto()  # of an encoder's input


class Cache(NamedTuple):
    past: Value
    shape: tuple[int, ...]  # for one sequence and no steps
    axis: int  # of the steps

    def sized(self, steps: int) -> tuple[int, ...]:
        return (*self.shape[: self.axis], steps, *self.shape[self.axis + 1 :])


class Pass(NamedTuple):
    """One way through a decoder."""

    logits: Value
    presents: tuple[Value, ...]  # one for each cache
    head: Node | None  # the matmul that gives the logits, if it treats each position alone
    outputs: Mapping[str, Value]  # all of them, by the graph's names


@dataclass(frozen=True, eq=False)
class Wiring:
    """Attributes:
    step: The pass that extends the cache.
    first: The pass that takes no cache: a merged decoder's other branch, or all of a model that has no cache.
    sources: The float inputs that an encoder must give.
    context: How many positions the graph's own tables hold.
    fixed_steps: The number of tokens that it must be fed, if that is not open.
    mixes_positions: Whether it quantises all positions by one scale, so that padding or chunks would change them.
    """

    roles: Mapping[Value, Role]
    caches: tuple[Cache, ...]
    step: Pass
    first: Pass | None
    sources: tuple[Value, ...]
    vocabulary: int
    context: int | None
    fixed_steps: int | None
    mixes_positions: bool

    def feeds(self, tokens: Any, start: Any, total: int, xp: Any = jnp) -> dict[Value, Any]:
        """The integer feeds for tokens [batch, steps] that follow `start` cached ones, with a mask of `total`."""
        (batch, steps), found = tokens.shape, {}
        for value, role in self.roles.items():
            shape, dtype = value.type.shape or (), value.type.dtype
            if role is Role.TOKENS:
                found[value] = tokens.astype(dtype)
            elif role is Role.POSITIONS:
                positions = (xp.arange(steps, dtype="int32") + start).astype(dtype)
                found[value] = xp.broadcast_to(positions, (batch, steps)[-len(shape) :])
            elif role is Role.MASK:
                found[value] = xp.ones((batch, total), dtype)
            elif role is Role.LAST_POSITION:
                found[value] = xp.full((batch, 1)[: len(shape)], start + steps - 1).astype(dtype)
            elif role is Role.TOTAL_LENGTH:
                found[value] = xp.full((1,) * len(shape), start + steps).astype(dtype)
        return found


class _Flow:
    """Who reads the data of each tensor that some outputs need. To read a shape is not to read the data."""

    def __init__(self, graph: Graph, outputs: Sequence[Value]) -> None:
        self.graph, self.nodes = graph, with_bodies(ancestors(outputs))
        self.readers: dict[Value, list[tuple[Node, str]]] = defaultdict(list)
        read = {value for node in self.nodes for value in node.inputs}
        self.inputs = [value for value in graph.of_kind(VariableType.PLACEHOLDER) if value in read]
        self.fed = set(self.inputs)  # all that does not follow from weights alone
        for node in self.nodes:
            if not self.fed.isdisjoint(node.inputs):
                self.fed.update(node.outputs)
            if node.op not in STRUCTURAL:
                for (value, _, shape_only), param in zip(operands(node), node.params, strict=True):
                    self.readers[value] += [] if shape_only else [(node, param)]

    def uses(self, start: Value, through: Collection[str]) -> Iterator[tuple[Node, str]]:
        """The readers of `start`, and of what the ops in `through` make of it."""
        pending, seen = [start], {start}
        for value in pending:  # which grows
            for node, param in self.readers[value]:
                yield node, param
                if node.op in through and param not in ("indices", "shape", "starts", "ends", "least_size"):
                    pending += (fresh := [each for each in node.outputs if each not in seen])
                    seen.update(fresh)

    def tables(self, start: Value, through: Collection[str]) -> list[Value]:
        """The stored tables in which `start` is looked up."""
        lookups = (node for node, param in self.uses(start, through) if param == "indices" and node.op in _LOOKUPS)
        return [node.inputs[0] for node in lookups if node.inputs[0] not in self.fed]

    def rows(self, table: Value) -> int:
        return (type_of(self.graph, table).shape or (0,))[0] or 0


def find_wiring(graph: Graph, outputs: Sequence[Value], *, has_encoder: bool = False) -> Wiring:
    """Raises an `UnsupportedError` that names the inputs which have no known role."""
    flags = switches(whole := _with_whole_caches(outputs))
    cached = with_branches_taken(whole, flags, lambda _: True)
    fresh = with_branches_taken(whole, flags, lambda _: False)
    flow = _Flow(graph, cached)
    caches = _find_caches(flow, cached)
    is_merged = fresh != cached
    if is_merged:
        flow = _Flow(graph, (*cached, *fresh))
    extended = {position for _, position in caches}
    ranked = [n for n, value in enumerate(outputs) if n not in extended and len(value.type.shape or "any") == 3]
    if picks := dict(filter(None, (_last_position_pick(flow, ends[n]) for ends in (cached, fresh) for n in ranked))):
        # The last position of a chunk may be padding, and scoring and training need the others too.
        cached, fresh = (both := copied((*cached, *fresh), picks))[: len(outputs)], both[len(outputs) :]
        flow = _Flow(graph, both)
    heads = {n: _find_head(flow, cached[n]) for n in ranked}
    named = [n for n in ranked if outputs[n].name == "logits"] or [n for n in ranked if heads[n]] or ranked
    if not named:
        raise UnsupportedError("this is no language model: none of its outputs is logits [batch, steps, vocabulary].")
    tokens, table = _find_tokens(flow, heads[named[0]])
    roles, sources, unknown = {tokens: Role.TOKENS} if tokens else {}, list[Value](), list[Value]()
    for value in (
        value for value in flow.inputs if value is not tokens and all(value is not c.past for c, _ in caches)
    ):
        if is_float(value.type.dtype):
            (sources if has_encoder else unknown).append(value)
        elif (role := _role(flow, value, table, has_encoder)) and (
            role is Role.POSITIONS or role not in roles.values()
        ):
            roles[value] = role
        else:
            unknown.append(value)
    if unknown or tokens is None or table is None:
        found = "" if tokens else " None of them takes token ids, which would be looked up in a table."
        raise UnsupportedError(
            f"cannot run this graph as a language model: it is unclear what to feed {listing(v.name for v in unknown)}."
            f"{found} sdjax can feed tokens, positions, a mask [batch, length], caches that an output extends, and "
            "an encoder's results."
        )

    def as_pass(ends: Sequence[Value]) -> Pass:
        by_name = {value.name: end for value, end in zip(outputs, ends, strict=True)}
        return Pass(ends[named[0]], tuple(ends[n] for _, n in caches), _find_head(flow, ends[named[0]]), by_name)

    return Wiring(
        roles=roles,
        caches=tuple(cache for cache, _ in caches),
        step=as_pass(cached),
        first=as_pass(fresh) if is_merged or not caches else None,
        sources=tuple(sources),
        vocabulary=flow.rows(table),
        context=_find_context(flow, roles),
        fixed_steps=(tokens.type.shape or (None,))[-1],
        mixes_positions=any(node.op == "quantize_dynamically" for node in flow.nodes),
    )


class Lengths(NamedTuple):
    """The axes of a decoder's inputs that count tokens, each as an input and a position."""

    cached: list[tuple[Value, int]]
    new: tuple[Value, int] | None
    totals: list[tuple[Value, int]]  # of the masks, which cover both


def find_lengths(graph: Graph, outputs: Sequence[Value]) -> Lengths:
    """For any graph. Unlike `find_wiring`, this needs no tokens and no logits."""
    outputs = with_branches_taken(outputs, switches(outputs), lambda _: True)
    flow = _Flow(graph, outputs)
    if not (caches := [cache for cache, _ in _find_caches(flow, outputs)]):
        return Lengths([], None, [])
    pasts = {cache.past for cache in caches}
    others = [value for value in flow.inputs if value not in pasts and len(value.type.shape or ()) > 1]
    masks = [
        value
        for value in others
        if (value.type.shape or ())[-1] is None
        and (_role(flow, value, None, has_encoder=True) is Role.MASK if _rank(value) == 2 else _attends(flow, value))
        and "encoder" not in value.name
    ]
    writer = next(node for node, _ in flow.uses(caches[0].past, _CACHE_MOVES) if node.op in _WRITERS)
    read = {value for node in ancestors(writer.outputs) for value in node.inputs}
    steps = [(value, 2 if _rank(value) == 4 else 1) for value in others if value in read and value not in masks]
    new = min(steps, key=lambda pair: (pair[0].type.shape or ())[pair[1]] is not None, default=None)
    if new is None:
        return Lengths([], None, [])
    return Lengths([(cache.past, cache.axis) for cache in caches], new, [(each, _rank(each) - 1) for each in masks])


def _rank(value: Value) -> int:
    return len(value.type.shape or ())


def switches(outputs: Sequence[Value]) -> dict[Node, tuple[Value, bool]]:
    """The branches that a fed flag chooses, as use_cache_branch does, each with its flag and whether it is negated."""
    found = {}
    for node in (node for node in ancestors(outputs) if node.op == IF and not node.after):
        test, negated = node.inputs[0], False
        while (maker := test.node) and maker.op in RESHAPES | {"identity", "cast", "logical_not"}:
            test, negated = maker.inputs[0], negated ^ (maker.op == "logical_not")
        if test.kind is VariableType.PLACEHOLDER and test.type.dtype == BOOL and test.type.size == 1:
            found[node] = test, negated
    return found


def with_branches_taken(
    outputs: Sequence[Value], branches: Mapping[Node, tuple[Value, bool]], is_on: Callable[[Value], bool]
) -> tuple[Value, ...]:
    taken = {node: node.regions[is_on(flag) == negated].results for node, (flag, negated) in branches.items()}
    return copied(outputs, taken) if taken else tuple(outputs)


def _with_whole_caches(outputs: Sequence[Value]) -> tuple[Value, ...]:
    """With caches that keep all steps in place of windowed ones. The mask hides the steps that those would drop."""
    moves = {node: node.inputs[:1] for node in ancestors(outputs) if node.op in ("window_cache", "unwindow_cache")}
    return copied(outputs, moves) if moves else tuple(outputs)


def copied(
    outputs: Sequence[Value],
    taken: Mapping[Node, Sequence[Value]],
    edit: Callable[[Node, Node], Node] | None = None,
    leaves: Mapping[Value, Value] | None = None,
) -> tuple[Value, ...]:
    """`outputs` from private copies of their nodes, which share the graph's weights and inputs.

    `taken` stands for the results of some nodes and `leaves` for some weights or inputs, and
    `edit(node, copy)` may change a copy.
    """
    new = dict(leaves or {})
    for node in with_bodies(ancestors(outputs)):
        if node in taken:
            new.update(zip(node.outputs, [new.get(value, value) for value in taken[node]], strict=True))
            continue
        new.update({value: replace(value) for value in node.outputs})
        copy = rewired(node, lambda value: new.get(value, value))
        copy = replace(edit(node, copy) if edit else copy, outputs=tuple(new[value] for value in node.outputs))
        for value in copy.outputs:
            value.node = copy
    return tuple(new.get(value, value) for value in outputs)


def _find_caches(flow: _Flow, outputs: Sequence[Value]) -> list[tuple[Cache, int]]:
    """Each float input that comes out again with new steps, and the position of that output."""
    found, named_sizes = [], dict[str, int | None]()
    for past in (value for value in flow.inputs if is_float(value.type.dtype) and None in (value.type.shape or ())):
        uses = [node for node, _ in flow.uses(past, _CACHE_MOVES) if node.op in _CACHE_MOVES]
        reached = {value for node in uses for value in node.outputs}
        own = reached | {past}
        writers = [node for node in uses if node.op == "extend_cache" or _appends(flow, node, own)]
        if not writers or len(ends := [n for n, value in enumerate(outputs) if value in reached]) != 1:
            continue
        shape, writer = list(past.type.shape or ()), writers[0]
        open_axes = [axis for axis, size in enumerate(shape) if size is None]
        is_direct = past in writer.inputs
        axis = writer.attrs.get("axis", 2) % len(shape) if is_direct else open_axes[-1]
        if axis not in open_axes:
            continue
        shape[axis] = 0
        for other in (each for each in open_axes if each != axis):
            if other == open_axes[0] and (other == 0 or shape[0] == 2):  # the batch, maybe after keys and values
                shape[other] = 1
            elif is_direct:  # an open size of the heads is that of the new steps
                name = (past.axis_names[other] if past.axis_names else None) or f"{past.name}[{other}]"
                if name not in named_sizes:
                    new = next(value for value in writer.inputs if value is not past)
                    named_sizes[name] = (type_of(flow.graph, new).shape or [None] * len(shape))[other]
                shape[other] = named_sizes[name]
        if None not in shape:
            found.append((Cache(past, tuple(size or 0 for size in shape), axis), ends[0]))
    return found


def _appends(flow: _Flow, node: Node, own: Collection[Value]) -> bool:
    return node.op == "concat" and node.inputs[0] in own and node.inputs[-1] in flow.fed and node.inputs[-1] not in own


def _find_head(flow: _Flow, logits: Value) -> Node | None:
    while (node := logits.node) and len(fed := [value for value in node.inputs if value in flow.fed]) == 1:
        if node.op in MATMULS and node.inputs[0] is fed[0]:
            return None if node.attrs.get("transpose_x") or node.attrs.get("transpose_z") else node
        if node.op not in ELEMENTWISE:
            break
        logits = fed[0]
    return None


def _last_position_pick(flow: _Flow, logits: Value) -> tuple[Node, list[Value]] | None:
    """The node that gives x[:, -1:] in a model that has logits for its last position only, and that x."""

    def setting(node: Node, name: str, default: int) -> list[Any]:
        if given := node.given(name):
            return list(type_of(flow.graph, given[0]).entries or ())
        return [default] if node.attrs.get(name) is None else [*np.ravel(node.attrs[name])]

    while (node := logits.node) and node.op in _BY_POSITION:
        fed = node.inputs[:1] if node.op == ADAPTER else [value for value in node.inputs if value in flow.fed]
        if len(fed) != 1:
            return None
        logits = fed[0]
    if (last := node) and node.op == "expand_dims" and setting(node, "axis", 0) in ([1], [-2]):
        node = node.inputs[0].node
    if last is None or node is None:
        return None
    if node.op == "gather":
        rank = len(type_of(flow.graph, node.inputs[1]).shape or ())
        is_last = setting(node, "axis", 0) + setting(node, "indices", 0) == [1, -1] and rank == int(node is last)
    else:
        found = [setting(node, name, 1) for name in ("starts", "steps")] if node.op == "slice_axes" else None
        is_last = node is last and found == [[-1], [1]] and setting(node, "axes", 0) == [1]
    return (last, [node.inputs[0]]) if is_last else None


def _find_tokens(flow: _Flow, head: Node | None) -> tuple[Value, Value] | tuple[None, None]:
    """The input of token ids, and its table. Positions are looked up too, but in a table of another size."""
    integers = [v for v in flow.inputs if v.type.dtype and v.type.dtype.kind in "iu" and len(v.type.shape or ()) == 2]
    found = [(value, tables[0]) for value in integers if (tables := flow.tables(value, _MOVES))]
    if len(found) > 1 and head:
        shape = type_of(flow.graph, head.inputs[1]).shape or (0, 0)
        width = shape[-2 if head.attrs.get(MATMULS[head.op]) else -1]
        found = [pair for pair in found if flow.rows(pair[1]) == width] or found
    if len(found) > 1:  # the structure leaves it open
        found = [pair for pair in found if not any(word in pair[0].name.lower() for word in ("pos", "type"))]
    return found[0] if len(found) == 1 else (None, None)


def _role(flow: _Flow, value: Value, token_table: Value | None, has_encoder: bool) -> Role | None:
    if (shape := value.type.shape) is None or len(shape) > 2:
        return None
    nearby, arithmetic = (list(flow.uses(value, through)) for through in (_MOVES, _ARITHMETIC))
    if any(node.op == "extend_cache" and param == "least_size" for node, param in nearby):
        return Role.TOTAL_LENGTH
    if any(node.op == "attention_mask" and param == "lengths" for node, param in arithmetic):
        return Role.LAST_POSITION if any(node.op == "extend_cache" for node, _ in arithmetic) else None
    is_mask = value.type.dtype == BOOL or any(
        node.op in ("reduce_sum", "cumsum", "key_padding_bias") or node.attrs.get("dtype") == BOOL for node, _ in nearby
    )
    tables = flow.tables(value, _ARITHMETIC)
    if shape and not is_mask and (tables or any(n.op in ("sin", "cos") or p == "positions" for n, p in arithmetic)):
        is_other = any(table is token_table or flow.rows(table) < _LEAST_CONTEXT for table in tables)
        return None if is_other or "type" in value.name.lower() else Role.POSITIONS
    attends = _attends(flow, value)
    if shape == (None,) and attends:
        return Role.POSITIONS
    if len(shape) != 2 or not (is_mask or attends or not flow.readers[value]) or "pos" in value.name.lower():
        return None
    # Both masks of an encoder-decoder end in a softmax, so only the names tell them apart.
    is_source = has_encoder and any("encoder" in (name or "") for name in (value.name, *value.axis_names))
    return Role.SOURCE_MASK if is_source else Role.MASK


def _attends(flow: _Flow, value: Value) -> bool:
    """Whether it reaches attention's scores without being multiplied by a matrix."""
    through = _ARITHMETIC - {"mmul", "einsum"} | ELEMENTWISE | {"attention_mask", "gather_nd", "scatter_slices"}
    return any(node.op in _ATTENTION for node, _ in flow.uses(value, through))


def _find_context(flow: _Flow, roles: Mapping[Value, Role]) -> int | None:
    starts = [value for value, role in roles.items() if role is Role.POSITIONS]
    starts += [node.outputs[0] for node in flow.nodes if node.op in ("range", "range_like", "cumsum")]
    tables = [table for start in starts if start in flow.fed for table in flow.tables(start, _MOVES | {"add"})]
    tables += [node.inputs[1] for node in flow.nodes if node.op == "rotate_by_tables" and node.given("positions")]
    return min(filter(None, (flow.rows(table) for table in set(tables) - flow.fed)), default=None)
