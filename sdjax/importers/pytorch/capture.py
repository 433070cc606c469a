"""Tracing a module in both of its modes with `torch.export`, and reading a program's state and outputs."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.fx.experimental._config as shape_config
from torch.utils import _pytree as pytree

from sdjax.importers.pytorch import tracing
from sdjax.ir.dtypes import SUPPORTED, HostArray
from sdjax.ir.errors import ArgumentError, UnsupportedError

_NO_REAL_BOUND = 2**15  # kernels put larger bounds on a batch, for their own indices
_SIZES = (*range(1, 18), *(2**n + odd for n in range(5, 16) for odd in (0, 1)))  # at which a branch must go one way


def trace(module: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any) -> tuple[Any, Any]:
    """The module's programs for training and for inference."""
    args = () if args is None else tuple(args) if isinstance(args, tuple | list) else (args,)
    if not args and not kwargs:
        raise ArgumentError("a module needs example inputs: import_torch(module, (example,)).")
    # Copies, since the tracer takes one tensor that is given twice for a single input.
    examples = pytree.tree_map_only(
        (torch.Tensor, np.ndarray),
        lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x.detach().clone(),
        (args, dict(kwargs or {})),
    )
    tracing.refuse_hooks(module)
    if dynamic_shapes is not None:
        return _programs(module, examples, dynamic_shapes)
    # Recurrent states have the batch second, and by default so do the inputs of recurrent layers and attention.
    parts = module.modules()
    is_second = any(isinstance(x, torch.nn.RNNBase) or getattr(x, "batch_first", None) is False for x in parts)
    for count in (2, 1) if is_second else (1,):
        found = _open_programs(module, examples, count)
        for axis in range(count):
            # Attention and recurrent layers fix a size of 1, and a batch norm may refuse it.
            ones = [n for n, x in enumerate(_tensors(examples)) if x.shape[axis : axis + 1] == (1,)]
            if ones and not _is_open(found, ones, axis):
                doubled = pytree.tree_map_only(torch.Tensor, partial(_doubled, axis=axis), examples)
                wider = _open_programs(module, doubled, count)
                if wider and _is_open(wider, ones, axis) and not any(map(_squeezes_an_open_axis, wider)):
                    examples, found = doubled, wider
        if found:
            return found
    return _programs(module, examples, None)


def _programs(module: Any, examples: Any, shapes: Any) -> tuple[Any, Any]:
    args, kwargs = examples
    return _export(module, True, args, kwargs, shapes), _export(module, False, args, kwargs, shapes)


def _open_programs(module: Any, examples: Any, count: int) -> tuple[Any, Any] | None:
    """With as many of the first `count` axes open as the module allows. None if they would not hold for all sizes."""
    # A trace that fails leaves the axes of its examples marked as open.
    examples, shapes = pytree.tree_map_only(torch.Tensor, torch.clone, examples), torch.export.ShapesCollection()
    for x in _tensors(examples):
        if x.ndim:
            shapes[x] = dict.fromkeys(range(min(count, x.ndim)), torch.export.Dim.AUTO)
    try:
        found = _programs(module, examples, shapes)
    except UnsupportedError:
        raise
    except Exception:  # some modules trace only with numbers for sizes
        return None
    return None if any(map(_branches_on_a_size, found)) else found


def _tensors(examples: Any) -> list[Any]:
    return [x for x in pytree.tree_leaves(examples) if isinstance(x, torch.Tensor)]


def _doubled(x: Any, axis: int) -> Any:
    return torch.cat([x, x], axis) if x.shape[axis : axis + 1] == (1,) else x


def _is_open(programs: tuple[Any, Any] | None, positions: list[int], axis: int) -> bool:
    inputs = [list(_inputs(program).values()) for program in programs or ()]
    return bool(inputs) and all(_is_symbolic(each[n].shape[axis]) for each in inputs for n in positions)


def _is_symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _squeezes_an_open_axis(program: Any) -> bool:
    """Such a trace is wrong for a size of 1."""
    for node in program.graph.nodes:
        if str(node.target).startswith("aten.squeeze") and (shape := node.args[0].meta["val"].shape):
            axes = pytree.tree_leaves(node.args[1:]) or range(len(shape))
            if any(_is_symbolic(shape[axis]) for axis in axes):
                return True
    return False


def _branches_on_a_size(program: Any) -> bool:
    """Whether Python code took a branch that it would not take at some other size of an open axis."""
    sizes = [size.node for x in _inputs(program).values() for size in x.shape if isinstance(size, torch.SymInt)]
    ranges = [program.range_constraints[size.expr] for size in sizes if size.expr in program.range_constraints]
    if any(each.lower > 2 or each.upper < _NO_REAL_BOUND for each in ranges):
        return True
    # PyTorch's own branches, mostly on a size of 1, choose between layouts and kernels.
    internal = tuple(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__))
    examples = {size.expr: size.hint for size in sizes if size.expr.is_Symbol}
    for guard in sizes[0].shape_env.guards if sizes else ():
        if not getattr(guard.sloc.framework_loc, "filename", internal[0]).startswith(internal):
            condition = sizes[0].shape_env.replace(guard.expr)
            cases = (examples | {symbol: n} for symbol in condition.free_symbols & examples.keys() for n in _SIZES)
            if not all(each.free_symbols or each for each in map(condition.subs, cases)):
                return True
    return False


def _export(module: Any, training: bool, args: Any, kwargs: Any, shapes: Any) -> Any:
    def once() -> tuple[Any, dict[str, Any]]:
        with (
            tracing.watched(module) as assigned,
            torch.enable_grad(),  # so that the module's own `no_grad` blocks are recorded
            shape_config.patch(backed_size_oblivious=True),  # so that an example's batch of 1 is open too
        ):
            return torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False), assigned

    with _in_mode(module, training), ExitStack() as undo:
        before = tracing.attributes_of(module)
        program, assigned = once()
        # An attribute that `forward` assigns is a cache, unless its old value goes into the next call.
        carried = [name for name in program.graph_signature.lifted_tensor_constants if name in assigned]
        numbers = {name: x for name, x in assigned.items() if type(x) in (int, float) and x != before.get(name, x)}
        for name, x in numbers.items():
            path, _, attribute = name.rpartition(".")
            undo.callback(setattr, module.get_submodule(path), attribute, before[name])
            setattr(module.get_submodule(path), attribute, x)
        if numbers:
            carried += [name for name, x in once()[1].items() if name in numbers and x != numbers[name]]
    if carried:
        raise UnsupportedError(f"the module changes {carried[0]!r} as it runs. Only a batch norm's updates are kept.")
    return program


@contextmanager
def _in_mode(module: Any, training: bool) -> Iterator[None]:
    modes = {each: each.training for each in module.modules()}
    held = list(_held_in_inference(module)) if training and module.training else []
    # An override of `train` may set `requires_grad`, or merge an adapter into its weights.
    trainable = [(each, each.requires_grad) for each in module.parameters()]
    overriding = [each for each in modes if type(each).train is not torch.nn.Module.train]
    weights = {x: x.detach().clone() for each in overriding for x in each.parameters()}
    try:
        module.train(training)
        for each in held:
            each.eval()
        if not all(torch.allclose(x, old, 0, 0, equal_nan=True) for x, old in weights.items()):
            raise UnsupportedError("the module's train() changes its weights. For loralib, set merge_weights=False.")
        yield
    finally:
        for each in overriding:
            each.train(modes[each])
        for each, mode in modes.items():
            each.training = mode
        for each, flag in trainable:
            each.requires_grad_(flag)
        for x, old in weights.items():
            x.data.copy_(old)


def _held_in_inference(module: Any) -> Iterator[Any]:
    """The single layers and frozen parts that are in eval mode within a module that is training.

    A whole trainable part in eval mode is not among them, since that is how pretrained models are loaded.
    """
    for child in module.children():
        if child.training:
            yield from _held_in_inference(child)
        elif not list(child.children()) or not any(each.requires_grad for each in child.parameters()):
            yield child


def _inputs(program: Any) -> dict[str, Any]:
    nodes = (node for node in program.graph.find_nodes(op="placeholder"))
    found = {node.name: node.meta.get("val") for node in nodes if node.name in program.graph_signature.user_inputs}
    return {name: x for name, x in found.items() if isinstance(x, torch.Tensor)}


def batched_inputs(program: Any) -> list[str]:
    """The inputs whose first axis is open, and was as long in the example as that of the first such input."""
    sizes = {name: x.shape[0] for name, x in _inputs(program).items() if x.ndim}
    hints = {name: size.node.hint for name, size in sizes.items() if isinstance(size, torch.SymInt)}
    return [name for name, hint in hints.items() if hint is not None and hint == next(iter(hints.values()))]


def output_names(program: Any) -> list[str]:
    """A name for each tensor that the program returns: its keys and fields, or else "output" and its position."""

    def paths(spec: Any) -> list[tuple[Any, ...]]:
        if spec.is_leaf():
            return [()]
        children = spec.children() if hasattr(spec, "children") else spec.children_specs
        keys = getattr(spec.context, "_fields", spec.context)
        if not isinstance(keys, list | tuple) or len(keys) != len(children):
            keys = range(len(children))
        return [(key, *rest) for key, child in zip(keys, children, strict=True) for rest in paths(child)]

    results = [each for each in program.graph_signature.output_specs if each.kind.name == "USER_OUTPUT"]
    return [
        "_".join(map(str, path if path and isinstance(path[0], str) else ("output", *path)))
        for path, each in zip(paths(program.call_spec.out_spec), results, strict=True)
        if not isinstance(each.arg, torch.export.graph_signature.ConstantArgument)
    ]


class State(NamedTuple):
    """A state dict. A tensor that is tied goes by the first of its names."""

    ties: dict[str, str]  # for each entry, in order, the name of its tensor
    arrays: dict[str, HostArray]  # copies
    trained: set[str]


def state_of(source: Any) -> State:
    is_module = isinstance(source, torch.nn.Module)
    tensors = source.state_dict(keep_vars=True) if is_module else source.state_dict
    state, firsts = State({}, {}, set()), dict[Any, str]()
    for name, x in tensors.items():
        if not isinstance(x, torch.Tensor):
            continue
        if torch.nn.parameter.is_lazy(x):
            raise UnsupportedError(f"{name!r} belongs to a lazy layer. Call the module once before importing it.")
        if x.is_meta or x.is_quantized or x.is_complex() or x.layout != torch.strided:
            raise UnsupportedError(f"{name!r} is a meta, quantised, complex or sparse tensor, which is not imported.")
        first = firsts.setdefault(x.data_ptr() if x.numel() else name, name)
        if len({(each.shape, each.stride(), each.dtype) for each in (x, tensors[first])}) > 1:
            if x.requires_grad or tensors[first].requires_grad:
                raise UnsupportedError(
                    f"{name!r} and {first!r} are different views of one tensor, and would train apart. "
                    "Keep one parameter, and take its view in forward."
                )
            first = name
        state.ties[name] = first
        if name == first:
            state.arrays[name] = _array(x)
            state.trained.update([name] if x.requires_grad else [])
    return state


def _array(x: Any) -> HostArray:
    """Through its bytes, since PyTorch gives NumPy no bfloat16."""
    data = x.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return data.view(SUPPORTED[str(x.dtype).removeprefix("torch.")]).reshape(tuple(x.shape)).copy()
