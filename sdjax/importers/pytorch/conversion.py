"""From an exported program to ONNX, keeping what PyTorch's converter drops because it is meant for inference.

The converter would run every batch norm on its running statistics, and let gradients through `detach`, `no_grad` and
an embedding's padding row. So those calls first become nodes of our own domain, which `model.py` imports.
"""

import logging
import operator
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import onnx
import torch

from sdjax.importers.pytorch.merging import DOMAIN, rename
from sdjax.ir.errors import UnsupportedError

_aten = torch.ops.aten
_FLAGS = ("train", "training", "use_input_stats")
_CLIPS = (_aten.relu6.default, _aten.relu6_.default, _aten.hardtanh.default, _aten.hardtanh_.default)
COUNTER = "num_batches_tracked"


def to_onnx(program: Any, state: Mapping[str, str], training: bool | None = None) -> onnx.ModelProto:
    """The program as an unoptimised model, in which a `State` node stands for each tensor of the state dict.

    Args:
        state: For each name in the state dict, the first name of the same tensor.
        training: The mode to put its dropouts and batch norms in. None leaves them as they were traced.
    """
    with ExitStack() as undo, _quiet():
        for module in program.graph_module.modules():
            if isinstance(module, torch.fx.GraphModule):
                undo.callback(module.recompile)
                calls = [node for node in module.graph.nodes if node.op == "call_function"]
                detached = list(filter(_is_detach, calls))  # before any call is changed
                for node in calls:
                    _mark(node, training, node in detached, undo)
                module.recompile()
        # The optimiser would fold batch norms and transposes into the weights, and merge equal weights.
        converted = torch.onnx.export(program, dynamo=True, optimize=False, verbose=False)
    signature = converted.exported_program.graph_signature
    changed = [*signature.buffers_to_mutate.values(), *getattr(signature, "parameters_to_mutate", {}).values()]
    if changed:
        raise UnsupportedError(f"the module changes {changed[0]!r} as it runs. Only a batch norm's updates are kept.")
    if lost := [name for name in signature.parameters if name not in state]:
        raise UnsupportedError(f"the parameter {lost[0]!r} is not in the state dict under that name.")
    initializers = converted.model.graph.initializers
    stored = [name for name in initializers if name in state]
    for name in stored:  # so that no weight is copied, and the model is not limited to 2 GiB
        initializers.pop(name)
    model = converted.model_proto
    make = onnx.helper.make_node
    leaves = [make("State", [], [name], domain=DOMAIN, key=name) for name in dict.fromkeys(state[n] for n in stored)]
    rename(model.graph, {name: state[name] for name in stored})
    for tensor in model.graph.initializer:
        name, tensor.name = tensor.name, ""
        leaves.append(make("Constant", [], [name], value=tensor))
    nodes = [*leaves, *model.graph.node]
    model.graph.CopyFrom(onnx.helper.make_graph(nodes, "main", model.graph.input, model.graph.output))
    return model


def is_training(program: Any) -> bool:
    """Whether any of its dropouts or batch norms was traced in training mode."""
    calls = map(_arguments, _calls(program))
    return any(call.get(flag) and call.get("running_mean", True) is not None for call in calls for flag in _FLAGS)


def require_both_modes(program: Any) -> None:
    """Refuse a program whose inference mode cannot be told from its trace in training mode."""
    for node in _calls(program) if is_training(program) else ():
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_random and _arguments(node).keys().isdisjoint((*_FLAGS, "dropout_p")):
            raise UnsupportedError(
                f"the program was exported in training mode, and does not say whether its {node.target} also draws "
                "in eval mode. Import the module itself."
            )


def ambiguous_dropouts(program: Any) -> list[str]:
    """The dropouts of a program in eval mode that cannot be switched on."""
    return [] if is_training(program) else [node.name for node in _calls(program) if _is_ambiguous(node)]


def idle_attention(program: Any) -> list[str]:
    """The attention in a program in eval mode, which is traced with a dropout rate of 0 whatever its module has."""
    found: dict[str, None] = {}
    for node in () if is_training(program) else _calls(program):
        path, kind = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", ""))
        op, given = str(node.target), _arguments(node)
        is_fused = ("attention" in op or "transformer_encoder" in op) and not given.get("dropout_p")
        if (
            is_fused
            or (_is_idle_dropout(node) and not given.get("p") and "attention" in kind.lower())
            or ("softmax" in op and "MultiheadAttention" in kind)
        ):
            found[path or node.name] = None
    return list(found)


def _is_ambiguous(node: Any) -> bool:
    """An idle dropout returns its very input, so the trace has all later readers of that input read the dropout."""
    if not _is_idle_dropout(node) or not _arguments(node).get("p"):
        return False
    reads: list[Any] = []
    torch.fx.node.map_arg([(each.args, each.kwargs) for each in node.users], reads.append)
    return reads.count(node) > 1 or any(map(_is_idle_dropout, node.users))


def _is_idle_dropout(node: Any) -> bool:
    return "dropout" in str(node.target) and _arguments(node).get("train") is False


def _calls(program: Any) -> Iterator[Any]:
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from (node for node in module.graph.nodes if node.op == "call_function")


@contextmanager
def _quiet() -> Iterator[None]:
    """The converter logs each optional package that is absent, and each tensor that is unused."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _arguments(node: Any) -> dict[str, Any]:
    """Those of a call of an ATen op, by name."""
    if (schema := getattr(node.target, "_schema", None)) is None:
        return {}
    defaults = {each.name: each.default_value for each in schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def _mark(node: Any, training: bool | None, is_detach: bool, undo: ExitStack) -> None:
    """Change one call in place, so that its name and the program's signature stay."""

    def call(target: Any, args: Any, kwargs: Any = None) -> None:
        for field, new in (("target", target), ("args", tuple(args)), ("kwargs", kwargs or {})):
            undo.callback(setattr, node, field, getattr(node, field))
            setattr(node, field, new)

    target, given = node.target, _arguments(node)
    _refuse_what_would_train_differently(str(target), given)
    has_statistics = given.get("running_mean", True) is not None
    modes: dict[str, Any] = {
        flag: training for flag in _FLAGS if flag in given and training is not None and has_statistics
    }
    modes = {} if _is_ambiguous(node) else modes
    modes |= {"dropout_p": 0.0} if training is False and "dropout_p" in given else {}
    given |= modes
    if target in (_aten.batch_norm.default, _aten.instance_norm.default) and has_statistics:
        operands = (given[name] for name in ("input", "running_mean", "running_var", "weight", "bias"))
        per_example = target is _aten.instance_norm.default
        momentum = given["momentum"] if given["use_input_stats" if per_example else "training"] else None
        call(_batch_norm, (*operands, given["eps"], momentum, per_example))
    elif target is _aten.embedding.default and given["padding_idx"] >= 0:
        call(_padded_embedding, (given["weight"], given["indices"], given["padding_idx"]))
    elif target in _CLIPS and (given.get("min_val", 0), given.get("max_val", 6)) == (0, 6) and _is_float(node):
        x = node.args[0]
        is_shared = len(x.users) > 1 or len(_views_above(x)) > 1 or x.op == "placeholder"
        call(_relu6, (x, _writes(node) and is_shared))
    elif getattr(target, "overloadpacket", None) is _aten.std:
        variance = getattr(_aten.var, target._overloadname)
        call(lambda *args, **kwargs: _root(variance(*args, **kwargs)), node.args, dict(node.kwargs))
    elif is_detach:
        call(_stop_gradient, node.args)
    elif target in (_aten.rnn_tanh.input, _aten.rnn_relu.input) and given["dropout"] and given["train"]:
        call(lambda *operands: _stacked_rnn(target, *operands), given.values())
    elif target is _aten.add_.Tensor and _is_count(node):
        call(_aten.add.Tensor, node.args, dict(node.kwargs))  # the imported batch norm counts for itself
    elif target is operator.getitem and _is_no_grad(node.args[0]) and _is_float(node):
        call(lambda results, index: _stop_gradient(results[index]), node.args)
    elif modes:
        names = [each.name for each in target._schema.arguments if not each.kwarg_only]
        call(target, (given[name] for name in names), {k: x for k, x in node.kwargs.items() if k not in names})


def _refuse_what_would_train_differently(op: str, given: dict[str, Any]) -> None:
    if "batch_norm" in op and op != "aten.batch_norm.default" and given.get("running_mean") is not None:
        raise UnsupportedError(f"the program has {op}. Pass the module, or the program before run_decompositions().")
    if given.get("scale_grad_by_freq") or ("embedding_bag" in op and given.get("padding_idx") not in (None, -1)):
        raise UnsupportedError("scale_grad_by_freq, and the padding_idx of an EmbeddingBag, are not imported.")
    if op == "aten.lstm.input" and len({x.meta["val"].shape[-1] for x in given["hx"]}) > 1:
        raise UnsupportedError("an LSTM's proj_size is not imported.")


def _is_float(node: Any) -> bool:
    return isinstance(x := node.meta.get("val"), torch.Tensor) and x.is_floating_point()


def _is_detach(node: Any) -> bool:
    if node.target is _aten.detach_.default:  # which also follows each tensor literal
        return _is_float(node) and node.args[0].target is not _aten.lift_fresh_copy.default
    if node.target is not _aten.detach.default:
        return False
    # Its marker makes a copy, which differs from a view if one side is written to and the other is then read.
    source = _views_above(node)[-1]
    written: set[bool] = set()  # whether through this view, or through another
    later = node.next
    while later.op != "root":
        for operand in later.all_input_nodes:
            if (chain := _views_above(operand))[-1] is not source:
                continue
            if written - {node in chain} and source.op == "placeholder":
                return False  # as a view, it is refused with the name of what changes
            if written - {node in chain}:
                raise UnsupportedError(
                    "the module changes a tensor in place while it shares memory with its detach() or .data. "
                    "Use clone(), or write x + (new - x).detach()."
                )
            if _writes(later) and later.args[0] is operand:
                written.add(node in chain)
        later = later.next
    return _is_float(node) and not (source.op == "placeholder" and True in written)


def _writes(node: Any) -> bool:
    schema = getattr(node.target, "_schema", None)
    return bool(schema and schema.is_mutable) and torch.Tag.inplace_view not in node.target.tags


def _views_above(node: Any) -> list[Any]:
    """A tensor, the one that it is a view of, and so on."""
    chain = [node]
    while True:
        call = node.args[0] if node.target is operator.getitem else node
        results = getattr(getattr(call.target, "_schema", None), "returns", ())
        if not results or results[0].alias_info is None or _arguments(call).get("copy"):
            return chain
        chain.append(node := call.args[0])


def _is_count(node: Any) -> bool:
    """Whether it adds to a batch norm's count of batches, which nothing else reads."""
    additions, first = (_aten.add_.Tensor, _aten.add.Tensor), node
    while first.target in additions:
        first = first.args[0]
    return first.op == "placeholder" and COUNTER in first.name and all(each.target in additions for each in node.users)


def _is_no_grad(node: Any) -> bool:
    return node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]


def _marker(op: str, x: Any, *others: Any, **attributes: Any) -> Any:
    """A node of our domain, whose result has the type of x."""
    return torch.onnx.ops.symbolic(f"{DOMAIN}::{op}", (x, *others), attributes, dtype=x.dtype, shape=x.shape, version=1)


def _stop_gradient(x: Any) -> Any:
    return _marker("StopGradient", x)


def _relu6(x: Any, in_place: bool) -> Any:
    """ONNX's Clip passes a gradient at 0, which is just where a dead channel lies."""
    return x.copy_(_marker("Relu6", x)) if in_place else _marker("Relu6", x)


def _root(variance: Any) -> Any:
    """The gradient for equal values, as in a row of padding, is 0. That of a plain square root would be NaN."""
    return torch.where(variance == 0, 0, torch.where(variance == 0, 1, variance).sqrt())


def _batch_norm(
    x: Any, mean: Any, variance: Any, gain: Any, bias: Any, epsilon: float, momentum: float | None, per_example: bool
) -> Any:
    gain, bias = (torch.ones_like(mean) if gain is None else gain), (torch.zeros_like(mean) if bias is None else bias)
    # Numbers go as text, since ONNX's floats have 32 bits.
    updates = {} if momentum is None else {"momentum": repr(momentum), "per_example": int(per_example)}
    return _marker("BatchNorm", x, gain, bias, mean, variance, epsilon=repr(epsilon), **updates)


def _padded_embedding(table: Any, indices: Any, padding: int) -> Any:
    rows = _aten.embedding.default(table, indices)
    return torch.where((indices == padding).unsqueeze(-1), _stop_gradient(rows), rows)


def _stacked_rnn(
    op: Any, x: Any, states: Any, weights: Any, biased: bool, depth: int, rate: float, _: bool, *layout: bool
) -> Any:
    """A layer at a time, since PyTorch's decomposition loses the dropout between them."""
    size, finals = len(weights) // depth, []
    for layer, state in enumerate(states.chunk(depth)):
        x = _aten.dropout.default(x, rate, True) if layer else x
        x, final = op(x, state, weights[layer * size : (layer + 1) * size], biased, 1, 0.0, True, *layout)
        finals.append(final)
    return x, torch.cat(finals)
