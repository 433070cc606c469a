"""Inputs and constants, calls, branches and loops, and pass-through and assertion ops."""

import functools
from collections.abc import Sequence
from typing import Any

from sdjax.formats.refusals import refuse
from sdjax.importers.tensorflow.custom_gradients import with_checked_gradient
from sdjax.importers.tensorflow.registry import TfBuilder, rule
from sdjax.importers.tensorflow.tensors import Function
from sdjax.ir.dtypes import BOOL, STRING, DType, HostArray
from sdjax.ir.graph import Value
from sdjax.ir.types import Shape, TensorType
from sdjax.ops.strings import utf8

_SCALAR_PLACEHOLDERS = 22  # in graphs from before this version, an empty shape meant any shape


@rule("Placeholder PlaceholderV2")
def placeholder(b: TfBuilder, *, dtype: DType, shape: Shape | None = None) -> Value:
    shape = None if shape == () and b.model.producer < _SCALAR_PLACEHOLDERS else shape
    return b.model.placeholder(TensorType(dtype, shape), b.origin)


@rule("PlaceholderWithDefault")
def placeholder_with_default(b: TfBuilder, default: Value, *, dtype: DType, shape: Shape | None) -> Value:
    if b.scope.calls or (known := b.known(default)) is None:
        return default
    optional = b.constant(known)
    optional.inline, optional.feed_type = False, TensorType(dtype, shape)
    return optional


@rule("Const HostConst")
def const(b: TfBuilder, *, dtype: DType, value: HostArray) -> Value:
    if value.dtype != dtype:
        raise ValueError(f"it holds {value.dtype}, not {dtype}")
    b.model.constants[b.node] = b.model.constant(value, b.origin)
    return b.model.constants[b.node]


@rule("Identity RefIdentity", handles=True)
def identity(b: TfBuilder, x: Any) -> Any:
    return x


@rule("IdentityN", handles=True)
def identity_n(b: TfBuilder, *inputs: Any) -> Sequence[Any]:
    return inputs


@rule("Snapshot DeepCopy GuaranteeConst PreventGradient DebugGradientIdentity")
def copy(b: TfBuilder, x: Value, *, message: str = "") -> Value:
    return x


@rule("NoOp ControlTrigger")
def no_op(b: TfBuilder) -> Sequence[Value]:
    return ()


@rule("Print")
def print_(b: TfBuilder, x: Value, *data: Value, message: str = "", first_n: int = -1, summarize: int = 3) -> Value:
    return x


@rule("PrintV2")
def print_2(b: TfBuilder, text: Value, *, output_stream: str = "stderr", end: str = "\n") -> Sequence[Value]:
    return ()


@rule("Assert")
def assert_(b: TfBuilder, condition: Value, *data: Value, summarize: int = 3) -> Sequence[Value]:
    texts = [known for each in data if (known := b.known(each)) is not None and known.dtype == STRING]
    message = " ".join(str(word).strip() for text in texts for word in text.flat if word)
    b.flow.check(b("assert_all", condition, message[:500]))
    return ()


@rule("PartitionedCall StatefulPartitionedCall", handles=True)
def call(b: TfBuilder, *arguments: Any, f: Function, Tout: object = ()) -> Sequence[Any]:
    return b.scope.call(b.node, f.name, arguments)


@rule("XlaCallModule")
def xla_call_module(
    b: TfBuilder,
    *arguments: Value,
    version: int,
    module: str | bytes,
    Sout: object = (),
    Tout: object = (),
    platforms: tuple[str, ...] = (),
    dim_args_spec: tuple[str, ...] = (),
    function_list: object = (),
    has_token_input_output: bool = False,
    disabled_checks: object = (),
    use_shardy_partitioner: bool = False,
) -> Sequence[Value]:
    from sdjax.importers.jax.stablehlo.module import call_module  # here, since few models need the JAX importer

    refuse(dim_args_spec=dim_args_spec, function_list=function_list, has_token_input_output=has_token_input_output)

    def call(operands: Sequence[Value]) -> list[Value]:
        results, checks = call_module(b, utf8(module), operands, platforms)
        for check in checks:
            b.flow.check(check)
        return results

    is_checked = b.model.hooks.check_gradients
    results = with_checked_gradient(b, arguments, platforms, call) if is_checked else call(arguments)
    return [b("identity", x) for x in results]  # each gets a name, and one tensor may be several results


def _truth(b: TfBuilder, x: Value, dtype: DType | None) -> Value:
    """A scalar is true unless it is 0, and any other tensor unless it is empty."""
    if (dtype is None or dtype == BOOL) and b.is_scalar(x, 0):
        return x
    filled = b("logical_and", b("gt", b("rank", x), 0), b("gt", b("size", x), 0))
    return b("logical_or", filled, b("reduce_any", x))


@rule("If StatelessIf", handles=True)
def if_(
    b: TfBuilder,
    condition: Value,
    *arguments: Any,
    then_branch: Function,
    else_branch: Function,
    Tcond: DType | None = None,
    Tout: object = (),
    output_shapes: object = (),
) -> Sequence[Any]:
    yes, no = (functools.partial(b.scope.call, b.node, each.name, arguments) for each in (then_branch, else_branch))
    return b.flow.branch(_truth(b, b.flow.read(condition), Tcond), yes, no, b.origin)


@rule("Case StatelessCase", handles=True)
def case(
    b: TfBuilder,
    index: Value,
    *arguments: Any,
    branches: tuple[Function, ...],
    Tout: object = (),
    output_shapes: object = (),
) -> Sequence[Any]:
    if not branches:
        raise ValueError("it has no branch")
    sides = [functools.partial(b.scope.call, b.node, each.name, arguments) for each in branches]
    return b.flow.case(b.flow.read(index), sides, b.origin)


@rule("While StatelessWhile", handles=True)
def while_(b: TfBuilder, *starts: Any, cond: Function, body: Function, output_shapes: object = ()) -> Sequence[Any]:
    step = b.model.library.body(body.name)
    pairs = enumerate(zip(step.arguments, step.results, strict=True))
    unchanged = {position for position, (name, result) in pairs if step.origin_of(result) == (name, 0)}
    condition, advance = (functools.partial(b.scope.call, b.node, each.name) for each in (cond, body))
    return b.flow.loop(starts, condition, advance, b.origin, unchanged)
