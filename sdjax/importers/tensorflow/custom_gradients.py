"""Gradients that a model declares in place of those of its ops.

`tf.custom_gradient` passes a function's results and arguments through one IdentityN, which names a gradient function.
One that multiplies the incoming gradient element by element, as gradient reversal and straight-through estimators
do, is applied to ones to get its slopes. Any other linear one is transposed, by differentiating it. Forward and reverse
mode then both follow it. The rest are refused when they are differentiated, unless a library is known to have written
the function's true derivative. That of jax2tf is compared with the derivative of the imported ops.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from sdjax.importers.dataflow import FlowNode, Ref
from sdjax.importers.tensorflow.library import CALLS, Body, Library, tensor_ref
from sdjax.importers.tensorflow.registry import RULES, TfBuilder
from sdjax.importers.tensorflow.tensors import read_tensor
from sdjax.importers.values import operands
from sdjax.ir.dtypes import is_float
from sdjax.ir.graph import GRADIENT, Value, VariableType, skip_identity
from sdjax.ops.regions import structural

_SHAPE_ONLY = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_ROUNDING = ("Round", "Rint", "Floor", "Ceil", "Sign")
_ELEMENTWISE = "Identity Neg RealDiv DivNoNan Mul MulNoNan Add AddV2 AddN Sub Select SelectV2"
_PRODUCTS = ("Mul", "MulNoNan", "MatMul", "BatchMatMulV2", "Einsum", "Conv2D")  # linear in any one input
_MOVES = (
    "Identity Neg RealDiv DivNoNan Sum Mean Cumsum Reshape ExpandDims Squeeze Transpose Tile BroadcastTo ReverseV2 "
    "Roll Slice StridedSlice Pad MirrorPad GatherV2 GatherNd Unpack UnsortedSegmentSum AvgPool EnsureShape"
)
# For each other linear op, the inputs that it is linear in together.
_TERMS = dict.fromkeys(_MOVES.split(), slice(1)) | {"ConcatV2": slice(-1)}
_TERMS |= dict.fromkeys(("Add", "AddV2", "AddN", "Sub", "Pack"), slice(None))
_TERMS |= dict.fromkeys(("Select", "SelectV2"), slice(1, None))
_MOST_VJP_BYTES = 50_000_000  # so that a saved graph stays within `Limits.max_metadata`
_MODULE_ADVICE = (
    "StableHLO does not record stop_gradient or custom derivatives. Import the source with import_jax or import_keras, "
    "or, to differentiate the ops regardless, load with check_gradients=False."
)


def with_declared_gradient(b: TfBuilder, inputs: Sequence[Any], results: Sequence[Any]) -> Sequence[Any]:
    """A node's results, with the gradient that its `_gradient_op_type` names."""
    name, op = b.node.source.attr["_gradient_op_type"].s.decode(), b.node.source.op
    if not results or not isinstance(first := results[0], Value) or first.type.is_list:
        return results
    if name == "Identity" and op in _ROUNDING:  # from `gradient_override_map`
        return [b.straight_through(first, b.flow.read(inputs[0]))]
    if op in CALLS or name == op:  # TensorFlow marks every call, for its own bookkeeping
        return results
    function = b.model.library.gradients.get(name, "")
    if op == "IdentityN" and _is_true_derivative(b, function, first):
        return results
    if op in ("Identity", "IdentityN") and (followed := _followed(b, function, inputs)) is not None:
        return followed
    source, arguments = b.scope.prefix + b.node.name, list(filter(_is_tensor, map(b.flow.read, inputs)))
    return [b("refuse_gradient", x, *arguments, source=source) if _is_tensor(x) else x for x in results]


def with_checked_gradient(
    b: TfBuilder, operands: Sequence[Value], platforms: Sequence[str], call: Callable[[Sequence[Value]], list[Value]]
) -> list[Value]:
    """The results of `call`, an XlaCallModule, which can be differentiated only if jax2tf's saved gradient agrees.

    Its inputs are guarded too, since a new head may read a tensor from inside the module.
    """
    from sdjax.importers.jax.stablehlo.saved_vjp import describe  # here, since few models need the JAX importer

    library, vjp, finding = b.model.library, "", "the file has no gradient for it"
    stored = [skip_identity(x) for x in operands]
    unchanged = {x for x in stored if x in b.model.variables and x.kind is VariableType.CONSTANT}  # Keras's statistics
    inputs = {x for x, source in zip(operands, stored, strict=True) if not source.stored}
    function, reads = _declaration(library, Body(b.scope.nodes), b.node)
    nodes = library.body(function).nodes if function in library.functions else {}
    if len(calls := [node for node in nodes.values() if node.source.op == "XlaCallModule"]) == 1:
        # jax2tf declares a gradient for the VJP too.
        vjp_reads = _declaration(library, Body(nodes), calls[0])[1]
        forward, backward = (node.source.attr["module"].s for node in (b.node, calls[0]))
        guards = len(inputs) + max(len(b.node.source.attr["Tout"].list.type) - len(unchanged), 1)
        if (len(forward) + len(backward)) * guards > _MOST_VJP_BYTES:
            finding = "its saved gradient is too large to check"
        elif reads is not None and vjp_reads is not None:
            vjp = describe(forward, backward, platforms, reads, vjp_reads, list(map(b.model.graph.arrays.get, stored)))
    source = b.scope.prefix + b.node.name
    reason = _MODULE_ADVICE if vjp else f"{source!r} cannot be differentiated: {finding}. {_MODULE_ADVICE}"

    def guarded(x: Value) -> Value:
        return b("refuse_gradient", x, *operands, source=source, reason=reason, vjp=vjp)

    results = call([guarded(x) if x in inputs else x for x in operands])
    return [guarded(x) if is_float(b.type(x).dtype) and skip_identity(x) not in unchanged else x for x in results]


def _declaration(library: Library, body: Body, call: FlowNode) -> tuple[str, list[int] | None]:
    """The gradient function that jax2tf declared for a module, and which of JAX's arguments the module takes."""
    count, origins = len(call.source.attr["Tout"].list.type), [_origin(body, ref) for ref in call.inputs]
    for node in body.nodes.values():
        if _declared_for(body, node) is call:
            arguments = enumerate(_origin(body, ref) for ref in node.inputs[count:])
            reads = [next((n for n, ref in arguments if ref == origin), -1) for origin in origins]  # they are in order
            name = node.source.attr["_gradient_op_type"].s.decode()
            return library.gradients.get(name, ""), None if -1 in reads else reads
    return "", None


def _declared_for(body: Body, node: FlowNode) -> FlowNode | None:
    """The XlaCallModule whose gradient this node declares."""
    if node.source.op != "IdentityN" or "_gradient_op_type" not in node.source.attr or not node.inputs:
        return None
    source = body.nodes.get(_origin(body, node.inputs[0])[0])
    return source if source is not None and source.source.op == "XlaCallModule" else None


def _origin(body: Body, ref: Ref) -> Ref:
    """The source of `ref`, looking through copies and the cast that jax2tf gives an integer's cotangent."""
    node = body.nodes.get((ref := body.origin_of(ref))[0])
    return body.origin_of(node.inputs[0]) if node is not None and node.source.op == "Cast" and node.inputs else ref


def _is_tensor(x: Any) -> bool:
    return isinstance(x, Value) and not x.type.is_list


def _is_true_derivative(b: TfBuilder, function: str, result: Value) -> bool:
    """Whether `tf.nn.silu`, `tf.recompute_grad` or jax2tf declared it. `with_checked_gradient` sees to the last."""
    library, is_module = b.model.library, _declared_for(Body(b.scope.nodes), b.node) is not None
    is_silu = any(x.node and x.node.op == "sigmoid" for x in operands(skip_identity(result), "mul"))
    if function not in library.functions:
        return is_module or is_silu
    nodes = library.body(function).nodes

    def op_before(node: FlowNode) -> FlowNode | None:
        return nodes.get(node.inputs[0][0]) if node.inputs else None

    for node in nodes.values():
        # `recompute_grad` orders its steps by comparing a cast of the greatest incoming gradient with itself.
        cast = op_before(node) if node.source.op == "Equal" and len(set(node.inputs)) == 1 else None
        if cast and (greatest := op_before(cast)) and (cast.source.op, greatest.source.op) == ("Cast", "Max"):
            return True
    ops = {node.source.op for node in nodes.values()}
    return (is_module and "XlaCallModule" in ops) or (is_silu and {"Sigmoid", "Square", "Sum"} <= ops)


def _followed(b: TfBuilder, function: str, inputs: Sequence[Any]) -> list[Any] | None:
    """The node's results, with the derivative that the gradient function gives. None unless that is linear."""
    library = b.model.library
    if function not in library.objects.concrete_functions:
        return None
    saved, body = library.objects.concrete_functions[function], library.body(function)
    returned, values = saved.output_signature.list_value.values, list(map(b.flow.read, inputs))
    targets = [x for x, each in zip(values, returned, strict=False) if not each.HasField("none_value")]
    refs = [tensor_ref(library.objects.nodes[n].captured_tensor.name) for n in saved.bound_inputs]
    given = {(name, at): x for name, _ in refs for at, x in enumerate(b.scope.results.get(name, ()))}
    given |= zip(b.node.inputs, inputs, strict=True)
    captures = [given[ref] for ref in refs if ref in given]
    incoming = body.arguments[: len(inputs)]
    if len(returned) != len(inputs) or len(captures) != len(refs) or (ops := _linear_ops(b, body, incoming)) is None:
        return None
    read = {name for node in body.nodes.values() for name, _ in node.inputs} | {name for name, _ in body.results}
    if not all(map(_is_tensor, values)) or len(targets) != len(body.results):
        return None
    if ops <= set(_ELEMENTWISE.split()) and read.isdisjoint(incoming[1:]):
        result = b("stop_gradient", values[0])
        slopes = b.scope.call(b.node, function, [b("ones_like", values[0]), *inputs[1:], *captures])
        for x, slope in zip(targets, slopes, strict=True):
            zero = b.straight_through(b("zeros_like", x), x)
            result = b("add", result, b("mul", zero, b("stop_gradient", b("where", b("is_finite", slope), slope, 0))))
        return [result, *(b("stop_gradient", x) for x in values[1:])]
    # The gradient of <gradient(ones), x> with respect to the ones is the transposed function, applied to x.
    held = [b("stop_gradient", x) if _is_tensor(x := b.flow.read(each)) else each for each in captures]
    ones = [b("ones_like", x) for x in values]
    gradients = b.scope.call(b.node, function, [*ones, *held])
    products = [b("mul", gradient, x) for gradient, x in zip(gradients, targets, strict=True)]
    moving = [at for at, name in enumerate(incoming) if name in read and is_float(b.type(values[at]).dtype)]
    results = [b("stop_gradient", x) for x in values]
    if moving and products:
        ends = {"of": products, "wrt": [ones[at] for at in moving]}
        for at, tangent in zip(moving, structural(b.builder, GRADIENT, ends, {}, len(moving), b.origin), strict=True):
            results[at] = b("with_derivative", results[at], tangent, *targets)
    return results


def _linear_ops(b: TfBuilder, body: Body, incoming: Sequence[str]) -> set[str] | None:
    """The ops that the incoming gradients pass through, if every result is linear in them and can be imported."""
    readers = defaultdict(list)
    for name, node in body.nodes.items():
        for source, _ in () if node.source.op in _SHAPE_ONLY else node.inputs:
            readers[source].append(name)
    linear, pending = set(incoming), list(incoming)
    while pending:
        pending += (fresh := set(readers[pending.pop()]) - linear)
        linear |= fresh

    def is_zero(ref: Ref) -> bool:
        node = body.nodes.get(body.origin_of(ref)[0])
        if node is not None and node.source.op == "Fill":
            node = body.nodes.get(node.inputs[-1][0])
        if node is not None and node.source.op == "Const":
            return not read_tensor(node.source.attr["value"].tensor, b.budget).any()
        return node is not None and node.source.op == "ZerosLike"

    nodes = [node for name, node in body.nodes.items() if name in linear]
    for node in nodes:
        count, terms = sum(name in linear for name, _ in node.inputs), node.inputs[_TERMS.get(node.source.op, slice(0))]
        others = [ref for ref in terms if ref[0] not in linear]
        if not (count == 1 if node.source.op in _PRODUCTS else count == len(terms) - len(others)):
            return None
        if not all(map(is_zero, others)):
            return None
    known = all(node.source.op in RULES for node in body.nodes.values())
    return (
        {node.source.op for node in nodes}
        if known and all(r[0] in linear or is_zero(r) for r in body.results)
        else None
    )
