"""Adding an inference mode to the batch norms and random layers of a file that was exported in training mode."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from sdjax.ir.copying import rewired
from sdjax.ir.graph import Graph, Node, Value, VariableType, ancestors, skip_identity
from sdjax.ops.builder import Builder
from sdjax.ops.inference import type_of
from sdjax.transforms.dropout import find_dropouts
from sdjax.transforms.substitution import substitute

_NORMAL = ("random_normal", "seeded_normal")
_SIZES = ("shape_of", "size", "size_at", "rank")
_KERAS_NOISE = ("gaussian_noise", "gaussian_dropout")
# The name scopes of Keras's layers that give their input in inference. `RandomCrop` does not.
_KERAS_AUGMENTATION = re.compile(
    r"(.*?/)??(rand_augment|aug_mix|cut_mix|mix_up|solarization|random_(brightness|color_degeneration|color_jitter"
    r"|contrast|elastic_transform|erasing|flip|gaussian_blur|grayscale|hue|invert|perspective|posterization|rotation"
    r"|saturation|sharpness|shear|translation|zoom))(_\d+)*/"
)
# What `training` was when a Keras model was traced. Left out, it is True for Keras 3's augmentation layers alone.
KerasTraining: TypeAlias = Literal["false", "left out", "unknown"]


def inference_value(value: Value) -> Value | None:
    """What `value` is in inference mode, if an op picks it by the mode."""
    node = value.node
    return node.inputs[1] if node is not None and node.op in ("by_mode", "batch_norm_statistic") else None


def is_in_training_mode(graph: Graph, node: Node) -> bool:
    """Whether it is a batch norm or a dropout that its ONNX file runs in training mode, whatever is fed."""
    if node.op == "switched_dropout" and node.attrs.get("by_default", True):
        switch = skip_identity(node.inputs[2])
        return switch.stored and bool(np.any(graph.arrays[switch]))
    if node.op == "by_mode":
        return node.attrs.get("by_default", True)
    return node.op == "training_batch_norm" and not node.attrs.get("always")


def store_running_statistics(graph: Graph) -> None:
    """Have each `training_batch_norm` store its running statistics, in tensors that nothing else depends on.

    Exporters merge equal initializers, so a new layer's mean may also be its bias, and the mean of every other layer.
    """
    _restore_instance_norms(graph)
    norms = [node for node in graph.nodes if node.op == "training_batch_norm" and not node.attrs.get("store")]
    if not norms:
        return
    readers = Counter(skip_identity(value) for node in graph.nodes if node.op != "identity" for value in node.inputs)
    as_statistic = Counter(skip_identity(value) for node in norms for value in node.inputs[3:])
    builder, changed = Builder(graph), dict[Node, Node | None]()

    def own(value: Value, name: str) -> Value:
        array = np.asarray(graph.arrays[value])
        # A layer that is applied twice shares its statistics, which are then no longer their initial values.
        merged = as_statistic[value] > 1 and np.unique(array).size == 1
        if readers[value] > as_statistic[value] or merged:
            return builder.stored(graph.unique_name(name), VariableType.CONSTANT, array.copy(), value.origin)
        value.inline = False
        return value

    for node in norms:
        result, statistics = node.outputs[0], [skip_identity(value) for value in node.inputs[3:]]
        if not all(value.stored for value in statistics):
            continue
        if result.body is None:
            statistics = [
                own(v, f"{result.name}/running_{r}") for v, r in zip(statistics, ("mean", "var"), strict=True)
            ]
        elif tuple(statistics) != node.inputs[3:] or any(value.inline for value in statistics):
            continue  # a branch or a loop reads only what its node captures
        changed[node] = replace(node, inputs=(*node.inputs[:3], *statistics), attrs={**node.attrs, "store": True})
    graph.replace_nodes(changed)


def _restore_instance_norms(graph: Graph) -> None:
    """PyTorch writes one with running statistics as a batch norm of one example, whose tensors are tiled by row."""
    builder, results = Builder(graph), dict[Value, Value]()
    for node in [node for node in graph.nodes if node.op == "training_batch_norm" and node.outputs[0].body is None]:
        x, tiles = _operands(node.inputs[0], "reshape"), [_operands(value, "tile") for value in node.inputs[1:]]
        if x and all(tiles) and not node.attrs.get("store"):
            own = [(_operands(tile[0], "broadcast_to") or tile)[0] for tile in tiles]
            shape = type_of(graph, x[0]).shape or ()
            if len(shape) > 2 and all(value.stored and value.type.shape == shape[1:2] for value in own):
                attrs = {**node.attrs, "unbiased": True, "per_example": True}
                result = builder.add(node.op, (x[0], *own), node.params, attrs, node.origin, 5).outputs[0]
                results[node.outputs[0]] = builder.call("reshape", node.origin, result, x[1])
    if results:
        sources = (each for value in results if value.node for each in value.node.inputs[1:])
        substitute(graph, results, [*ancestors(sources), *(value.node for value in results if value.node)], {})


def add_inference_mode(builder: Builder, outputs: Sequence[Value], keras: KerasTraining | None) -> None:
    """Find the batch norms and noise that TensorFlow writes as arithmetic, and make them follow the run's mode."""
    _switch_statistics(builder)
    nodes = builder.graph.nodes if keras in (None, "unknown") else ()  # or else the noise is on in every mode
    noise = {node: x for node in nodes if (x := _before_noise(node)) is not None}
    named = {node: x for node, x in noise.items() if any(layer in node.outputs[0].name for layer in _KERAS_NOISE)}
    _switch_noise(builder, named | dict(find_dropouts(builder.graph)))
    if keras != "false":
        _switch_random_layers(builder, outputs, keras)


def switch_dropouts(builder: Builder) -> None:
    """Make the dropouts that a file writes as arithmetic follow the run's mode."""
    _switch_noise(builder, dict(find_dropouts(builder.graph)))


def _switch_noise(builder: Builder, inputs: Mapping[Node, Value | str]) -> None:
    """Have each node give its layer's input in inference, or with the layer's name in its place, raise an error.

    Its result, and so its name and its readers, stay.
    """
    changed: dict[Node, Node | None] = {}
    for node, x in inputs.items():
        result = node.outputs[0]
        noisy = builder.add(node.op, node.inputs, node.params, node.attrs, node.origin, stem=f"{result.name}/noisy")
        noisy.outputs[0].body = result.body
        if isinstance(x, str):
            changed[node] = replace(node, op="training_only", inputs=noisy.outputs, params=("x",), attrs={"layer": x})
        else:
            operands, attrs = (noisy.outputs[0], x), {"by_default": True}
            changed[node] = replace(node, op="by_mode", inputs=operands, params=("training", "inference"), attrs=attrs)
    if changed:
        builder.graph.replace_nodes(changed)


def _switch_random_layers(builder: Builder, outputs: Sequence[Value], keras: KerasTraining | None) -> None:
    """Turn off Keras's augmentation layers in inference, and refuse that mode for layers that only look like them.

    A file does not name a layer's class. So a layer is a name scope, and Keras's own are known by their default names
    and their seeded draws. One under another name has the same ops as a custom layer that is on in every mode.
    """
    graph, layers = builder.graph, defaultdict[str, list[Node]](list)
    boundary = functools.cache(functools.partial(_boundary, graph, outputs))
    for draw in _draws_in_inference(outputs):
        if keras == "left out" and not _is_seeded(draw):
            continue
        name = draw.outputs[0].name
        scopes = [name[: found.end()] for found in re.finditer("/", name)][:0:-1] if keras else []
        named = _KERAS_AUGMENTATION.match(name)
        if scope := named[0] if named else next((each for each in scopes if boundary(each)[0]), None):
            layers[scope].append(draw)
    switches: dict[Node, Value | str] = {}
    for scope, draws in layers.items():
        (taken, given, has_weights), is_named = boundary(scope), bool(_KERAS_AUGMENTATION.match(scope))
        if has_weights or not taken or not given:
            continue
        x, y = taken[0], given[0]
        (dtype, shape), result_dtype = type_of(graph, x)[:2], type_of(graph, y).dtype
        is_noise = keras == "unknown" and len(taken) == 1 and y.node is not None and _before_noise(y.node) is not None
        on_images = len(shape or ()) >= 4 and any(draw.op not in _NORMAL for draw in draws)
        if not (is_named or is_noise or on_images):
            continue  # the model's own sampling, as in a variational autoencoder
        is_built_in = is_named and (keras is None or all(map(_is_seeded, draws)))
        single = len(taken) == len(given) == 1 and x.body is y.body is None
        if is_built_in and single and y.node and len(y.node.outputs) == 1 and not y.node.regions:
            switches[y.node] = x if result_dtype in (None, dtype) else builder.call("cast", y.origin, x, result_dtype)
        else:
            switches |= dict.fromkeys(draws, scope.rstrip("/"))
    _switch_noise(builder, switches)


def _is_seeded(draw: Node) -> bool:
    return draw.op.startswith("seeded_")


def _draws_in_inference(outputs: Sequence[Value]) -> list[Node]:
    found, seen, pending = [], set(outputs), list(outputs)
    while pending:
        if (node := (value := pending.pop()).node) is not None:
            found += [node] if node.op.startswith(("random_", "seeded_")) else []
            chosen = inference_value(value)
            fresh = [x for x in ([chosen] if chosen else node.reads()) if x not in seen]
            seen.update(fresh)
            pending += dict.fromkeys(fresh)
    return found


def _boundary(graph: Graph, outputs: Sequence[Value], scope: str) -> tuple[list[Value], list[Value], bool]:
    """The batches that a name scope takes and gives, and whether it reads a variable. Seeds are no batches."""
    inside = {node for node in graph.nodes if node.outputs[0].name.startswith(scope)}
    reads = [(node, value) for node in graph.nodes if node.op not in _SIZES for value in node.inputs]
    taken = [value for node, value in reads if node in inside and value.node not in inside]
    given = [
        value for node, value in [*reads, *((None, x) for x in outputs)] if node not in inside and value.node in inside
    ]

    def batches(values: Sequence[Value]) -> list[Value]:
        outer = (x for x in dict.fromkeys(values) if not x.stored and x.body is None and not x.type.is_list)
        return [x for x in outer if (shape := type_of(graph, x).shape) is None or len(shape) > 1]

    return batches(taken), batches(given), any(value.kind is VariableType.VARIABLE for value in taken)


def _switch_statistics(builder: Builder) -> None:
    """A batch norm is known by a moving average of a variance that also normalises, and one of the mean before it."""
    graph = builder.graph
    averages = {node: found for node in graph.nodes if (found := _moving_average(node.outputs[0]))}
    if not averages:
        return
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for value in node.inputs:
            readers[value].append(node)
    variances = [batch for _, batch, _ in averages.values() if _normalises(batch, readers)]
    before = set(ancestors(variances))
    changed: dict[Node, Node | None] = {}

    def statistic(*operands: Value) -> Value:
        with builder.scope(operands[1].name, absolute=True):
            return builder.call("batch_norm_statistic", operands[0].origin, *operands)

    def redirect(node: Node, old: Value, new: Value) -> None:
        changed[node] = rewired(changed.get(node) or node, lambda value: new if value is old else value)

    updates: dict[Value, Value] = {}
    for node, (stored, batch, term) in averages.items():
        if batch not in variances and _reduction(batch) not in before:
            continue
        stored.inline, updates[node.outputs[0]] = False, stored
        chosen, own = statistic(batch, stored, node.outputs[0]), {term, *ancestors(term.inputs, {batch})}
        for reader in (reader for reader in readers[batch] if reader not in own):
            redirect(reader, batch, chosen)
    for node in [node for node in graph.nodes if node.op == "assign_variable"]:
        if updates.get(skip_identity(new := node.inputs[1])) is node.inputs[0]:
            redirect(node, new, statistic(new, node.inputs[0]))
    graph.replace_nodes(changed)


def _moving_average(new: Value) -> tuple[Value, Value, Node] | None:
    """For `old * a + batch * b` or `old - (old - batch) * b`: the stored tensor, `batch`, and the node of its term."""
    if new.body is not None or new is not skip_identity(new):
        return None
    if (terms := _operands(new, "add")) and all(_scaled(term) for term in terms):
        old, batch = (_scaled(term) for term in terms)
        term = terms[1].node
    elif (terms := _operands(new, "sub")) and (step := _scaled(terms[1])) and (pair := _operands(step, "sub")):
        old, batch, term = pair[0] if pair[0] is terms[0] else None, pair[1], step.node
    else:
        return None
    if old is None or batch is None or batch.node is None or term is None:
        return None
    if (corrected := _operands(batch, "mul")) and _reduction(corrected[0]):  # a fused norm stores the unbiased variance
        batch = corrected[0]
    if old.stored:
        return (old, batch, term) if old.type.dtype is not None and not old.type.weak else None
    earlier = _moving_average(old)  # the layer is applied more than once
    return (earlier[0], batch, term) if earlier else None


def _reduction(value: Value) -> Node | None:
    while value.node is not None and value.node.op in ("identity", "squeeze", "reshape", "cast"):
        value = value.node.inputs[0]
    return value.node if value.node is not None and value.node.op in ("reduce_mean", "moments") else None


def _normalises(variance: Value, readers: Mapping[Value, Sequence[Node]], depth: int = 6) -> bool:
    for node in readers.get(variance, ()) if depth else ():
        if node.op in ("rsqrt", "sqrt") or (node.op == "batch_norm" and node.inputs[2] is variance):
            return True
        passes = node.op in ("identity", "reshape", "expand_dims", "cast", "add") and node.inputs[0] is variance
        if passes and _normalises(node.outputs[0], readers, depth - 1):
            return True
    return False


def _before_noise(node: Node) -> Value | None:
    return node.inputs[0] if node.op in ("add", "mul") and _is_normal(node.inputs[1]) else None


def _is_normal(value: Value) -> bool:
    """Whether it is normal draws, scaled and shifted by constants."""
    value = skip_identity(value)
    for op in ("add", "mul"):
        value = _scaled(value, op) or value
    return value.node is not None and value.node.op in _NORMAL


def _scaled(value: Value, op: str = "mul") -> Value | None:
    """x, for `op(x, constant)`."""
    pair = _operands(value, op)
    return pair[0] if pair and _is_constant(pair[1]) else None


def _is_constant(value: Value, depth: int = 4) -> bool:
    """Whether it is a stored scalar, or a little arithmetic on some, such as 1 / (1 - rate)."""
    if (node := skip_identity(value).node) is None:
        value = skip_identity(value)
        return value.kind is VariableType.CONSTANT and value.feed_type is None and value.type.size == 1
    arithmetic = node.op in ("sub", "div", "true_divide", "cast")
    return arithmetic and depth > 0 and all(_is_constant(each, depth - 1) for each in node.inputs)


def _operands(value: Value, op: str) -> list[Value]:
    node = skip_identity(value).node
    return [skip_identity(each) for each in node.inputs] if node is not None and node.op == op else []
