"""Watching `forward` while it is traced, for what `torch.export` would drop in silence or could not follow."""

import dataclasses
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils import _pytree as pytree

from sdjax.ir.errors import UnsupportedError

CUMULATIVE = -1.0  # stands for a batch norm's `momentum=None`, which reads a tensor as a number


@contextmanager
def watched(module: Any) -> Iterator[dict[str, Any]]:
    """Trace within this. It yields the attributes that `forward` assigned, by path."""
    assigned: dict[str, Any] = {}
    before: list[Any] = []

    def start(*_: Any) -> None:
        before[:] = attributes_of(module), _generators()
        running.enter_context(_Calls())

    def finish(_: Any, __: Any, results: Any) -> Any:
        running.close()
        if _generators() != before[1]:
            raise UnsupportedError(
                "the module draws from Python's or NumPy's random generator, and a trace would repeat that one draw. "
                "Draw with torch.rand, or switch that part off."
            )
        assigned.update((k, x) for k, x in attributes_of(module).items() if k in before[0] and x is not before[0][k])
        _refuse_custom_gradients(results := _without_dataclasses(results))
        return results

    with ExitStack() as stack, ExitStack() as running:
        stack.enter_context(module.register_forward_pre_hook(start, prepend=True))
        stack.enter_context(module.register_forward_hook(finish))
        # This reads the mask, only to choose a faster kernel.
        hinted = mock.patch("torch.nn.modules.transformer._detect_is_causal_mask", _is_said_causal, create=True)
        stack.enter_context(hinted)
        if any(isinstance(each, torch.nn.LSTM | torch.nn.GRU) for each in module.modules()):
            stack.enter_context(_rnns_as_loops())
        for each in module.modules():
            if isinstance(each, torch.nn.modules.batchnorm._BatchNorm) and each.momentum is None:
                stack.enter_context(mock.patch.object(each, "momentum", CUMULATIVE))
        yield assigned


@contextmanager
def _rnns_as_loops() -> Iterator[None]:
    """Unrolled, they give the example's length to all that follows, even where the input's is open."""
    from torch.export import _patches

    with _patches.register_lstm_while_loop_decomposition(), _patches.register_gru_while_loop_decomposition():
        for op in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
            op._dispatch_cache.clear()
        yield


def _is_said_causal(mask: Any, is_causal: bool | None = None, size: int | None = None) -> bool:
    return is_causal is True


def attributes_of(module: Any) -> dict[str, Any]:
    """The plain attributes of a module and its parts, by path."""
    parts = module.named_modules()
    return {f"{path}.{name}".lstrip("."): x for path, each in parts for name, x in vars(each).items()}


def _generators() -> Any:
    return random.getstate(), pytree.tree_map_only(np.ndarray, bytes, np.random.get_state(legacy=False))


class _Calls(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Has each call leave in the trace what it does to gradients, or refuses it."""

    draw: Any = None  # the last result of `torch.rand`

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the bodies of control flow
            return function(*args, **(kwargs or {}))
        tensor = torch.Tensor
        x: Any = args[0] if args else None
        if function == tensor.data.__get__:
            return x.detach()
        if function == tensor.data.__set__:
            raise UnsupportedError("the module assigns to a tensor's .data as it runs, which PyTorch does not export.")
        if function is tensor.register_hook:
            raise _own_backward("a tensor's hook")
        is_draw = x is self.draw and function in (tensor.lt, tensor.__lt__)
        if is_draw and not x.ndim and isinstance(args[1], int | float) and args[1] <= 0:
            return False  # LayerDrop at a rate of 0, on which many transformers branch
        if torch.is_grad_enabled():
            result = function(*args, **(kwargs or {}))
            self.draw = result if function is torch.rand else self.draw
            return result
        return _without_gradient(function, args, kwargs or {})


def _without_gradient(function: Any, args: Any, kwargs: Any) -> Any:
    """The trace has no record of `inference_mode`, or of `no_grad` within `autocast`. So results are detached."""
    operands = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    versions = {x: x._version for x in operands if x.requires_grad and not x.is_inference()}
    result = function(*args, **kwargs)
    if any(x._version != version for x, version in versions.items()):
        raise UnsupportedError(
            "the module changes a tensor that has a gradient in place, under no_grad. "
            "For an activation, write x + (new - x).detach()."
        )
    if not (versions or torch.is_inference_mode_enabled()) or isinstance(result, torch.Size):
        return result
    return pytree.tree_map_only(torch.Tensor, lambda x: x if any(x is y for y in operands) else x.detach(), result)


def _own_backward(cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"the module has a backward pass of its own ({cause}), which PyTorch does not export. Write it "
        "with ordinary ops and detach(), or call requires_grad_(False) on the parameters before it."
    )


def _refuse_custom_gradients(results: Any) -> None:
    """Refuse the `autograd.Function`s and backward hooks that a gradient of the results passes through."""
    pending: list[Any] = [getattr(x, "grad_fn", None) for x in pytree.tree_leaves(results)]
    seen: set[Any] = {None}
    while pending:
        if (step := pending.pop()) not in seen:
            seen.add(step)
            pending += (each for each, _ in step.next_functions)
            # PyTorch's control flow has such functions too, which give the ordinary gradient.
            if (own := getattr(step, "_forward_cls", None)) and "_higher_order_ops" not in own.__module__:
                raise _own_backward(own.__name__)


def refuse_hooks(module: Any) -> None:
    """Those that leave no mark in a trace."""
    hooked = [name for name, x in module.named_parameters() if x.requires_grad and x._backward_hooks]
    hooked += [name for name, x in module.named_modules() if x._backward_hooks and not x._is_full_backward_hook]
    if hooked:
        raise _own_backward(f"a hook on {hooked[0]!r}")


def _without_dataclasses(results: Any) -> Any:
    """With dicts for the dataclasses that PyTorch has not been told of."""

    def fields(x: Any) -> Any:
        return {each.name: _without_dataclasses(getattr(x, each.name)) for each in dataclasses.fields(x)}

    if not any(map(dataclasses.is_dataclass, pytree.tree_leaves(results))):
        return results
    return pytree.tree_map(lambda x: fields(x) if dataclasses.is_dataclass(x) else x, results)
