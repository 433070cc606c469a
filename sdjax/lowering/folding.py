"""Constant-folding analysis: which values are known at trace time, always or once their loops are unrolled."""

from collections.abc import Container, Iterable, Iterator, Sequence

from sdjax.ir.dtypes import INT32, INT64, is_text, makes_text
from sdjax.ir.graph import IF, STRUCTURAL, Node, Value, VariableType, bodies
from sdjax.ops import OPS

# A fed tensor of up to this many elements may be a shape, so shape arithmetic may read it directly.
_SHAPE_LIKE = 8
_MOST_COORDINATES = 1 << 22  # a plan keeps a copy of them


def with_bodies(nodes: Iterable[Node]) -> list[Node]:
    """The nodes, each after those of its regions."""
    found: dict[Node, None] = {}
    for node in nodes:
        for body in bodies(node) if node.regions else ():
            found |= dict.fromkeys(with_bodies(body))
        found[node] = None
    return list(found)


def operands(node: Node) -> Iterator[tuple[Value, bool, bool]]:
    """Each input of an op, whether it is static, and whether only its shape is read."""
    params = OPS[node.op].params
    for value, name in zip(node.inputs, node.params, strict=True):
        param = params[name]
        yield value, param.static, param.operand is not None and param.operand.shape_only


def assigned(node: Node) -> list[Value]:
    names = [] if node.op in STRUCTURAL else OPS[node.op].assigned(node.attrs)
    return [value for name in names for value in node.given(name)]


def is_pure(node: Node) -> bool:
    if node.op in STRUCTURAL or node.after:
        return False
    op = OPS[node.op]
    return not (op.random or (op.infer and not op.host) or assigned(node))


def is_host_only(value: Value) -> bool:
    """Whether a fed or stored value holds strings or maps, which no executable can take."""
    return is_text(value.type) or value.type.keys is not None


def needs_host(node: Node) -> bool:
    """Whether a node introduces strings or maps, which exist only on the host."""
    if node.op in OPS and (OPS[node.op].host_only or makes_text(node.attrs)):
        return True
    return any(value.node is None and is_host_only(value) for value in node.reads())


def _is_shape_like(value: Value) -> bool:
    t = value.feed_type or value.type
    return t.size in range(_SHAPE_LIKE + 1) and not (t.is_list or t.optional or is_host_only(value))


def foldable(nodes: Sequence[Node], overridden: Container[Value], *, feeds: bool) -> set[Value]:
    """The values that can always be folded at trace time. Trained or assigned tensors never can."""
    found: set[Value] = set()
    changing = {value for node in nodes for value in assigned(node)}
    for node in nodes:
        for value in node.reads():
            if value.kind is VariableType.PLACEHOLDER or value in overridden:
                if feeds and _is_shape_like(value):
                    found.add(value)
            elif value.kind is VariableType.CONSTANT and value not in changing:
                found.add(value)
        if is_pure(node) and all(shape_only or value in found for value, _, shape_only in operands(node)):
            found.update(node.outputs)
    return found


def behind_scatters(nodes: Sequence[Node], known: Container[Value]) -> list[Value]:
    """The integer constants that the known coordinates of scatters follow from, which `write_block` reads."""
    reached = {node.inputs[1]: None for node in nodes if node.op == "scatter_slices" and node.inputs[1] in known}
    for node in reversed(nodes) if reached else ():
        if not reached.keys().isdisjoint(node.outputs):
            reached |= {value: None for value, _, shape_only in operands(node) if not shape_only}
    stored = (value for value in reached if value.stored and value.type.dtype in (INT32, INT64))
    return [value for value in stored if value.type.size in range(_MOST_COORDINATES) and not value.feed_type]


def links(node: Node) -> Iterator[tuple[Value, list[Value]]]:
    """The phi values of a branch or a loop (parameters and results), each with the values that it depends on."""
    if node.op == IF:
        for position, value in enumerate(node.outputs):
            yield value, [node.inputs[0], *(region.results[position] for region in node.regions)]
    elif node.regions:
        starts, step = node.given("init"), node.regions[-1]
        for position, start in enumerate(starts):
            for value in (*(region.params[position] for region in node.regions), node.outputs[position]):
                yield value, [start, step.results[position]]
        yield from ((row, [xs]) for row, xs in zip(step.params[len(starts) :], node.given("xs"), strict=True))


def knowable(nodes: Sequence[Node], sure: set[Value]) -> set[Value]:
    """`sure`, and what the host can compute from it through branches and unrolled loops, such as counters."""
    if not any(node.regions for node in nodes):
        return sure
    sources = {value: others for node in nodes for value, others in links(node)}
    for node in nodes:
        if is_pure(node) and OPS[node.op].host:
            read = [value for value, _, shape_only in operands(node) if not shape_only]
            sources |= {value: read for value in node.outputs if value not in sure}
    # Loop variables depend on themselves, so assume that all are known, then remove what reads an unknown.
    readers: dict[Value, list[Value]] = {}
    for value, others in sources.items():
        for other in others:
            readers.setdefault(other, []).append(value)
    pending = [value for value in readers if value not in sure and value not in sources]
    while pending:
        pending += [value for value in readers.get(pending.pop(), ()) if sources.pop(value, None) is not None]
    return sure | sources.keys()
