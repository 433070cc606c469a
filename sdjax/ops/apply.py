"""Running one op's rule on arrays: tracers, abstract arrays or, for shape arithmetic, NumPy's."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from sdjax.ir.errors import ArgumentError, SdjaxError
from sdjax.ops.containers import Nothing, Table
from sdjax.ops.context import MEASURE, MEASURED, Context, available, current
from sdjax.ops.problems import Problem, dtype_problem, shape_problem
from sdjax.ops.promotion import promote, wrong_kind
from sdjax.ops.registry import Op
from sdjax.ops.signature import Operand
from sdjax.ops.tensor_list import TensorList
from sdjax.ops.text import CASTS, cast_text, is_text, makes_text, takes_text, through_codes


def apply(
    op: Op, params: Sequence[str], attrs: Mapping[str, Any], operands: Sequence[Any], context: Context
) -> tuple[Any, ...]:
    """The op's results for `operands`, each of which goes to the parameter named in `params`.

    Raises:
        Problem: The op cannot take these operands. Its subjects are positions in `operands`.
    """
    if makes_text(attrs) or any(map(is_text, operands)):
        _check_text(op, params, operands)
        if op.name in CASTS:
            dtype = attrs["dtype"] if op.name == "cast" else operands[1].dtype
            try:
                return (cast_text(getattr(operands[0], "array", operands[0]), dtype),)
            except Problem as problem:
                raise problem.about(operands) from None
        read = (
            x for name, x in zip(params, operands, strict=True) if (m := op.params[name].operand) and not m.shape_only
        )
        if not (op.host_only or (op.host and op.strings) or op.name == "identity") and any(map(is_text, read)):
            return through_codes(lambda coded: apply(op, params, attrs, coded, context), operands, attrs)
    if context.on_host and not (op.host or op.host_only):
        with jax.ensure_compile_time_eval(), jax.enable_x64(True):
            return _fold_through_jax(op, params, attrs, operands)
    context.sizing = attrs[op.measured] if attrs.get(op.measured) in (MEASURE, MEASURED) else None
    token = current.set(context)
    try:
        operands = promote([op.params[name].operand for name in params], operands)
        args, kwargs = _arguments(op, params, attrs, operands)
        with np.errstate(all="ignore"):  # the host gives inf and NaN as quietly as the device
            results = op.rule(*args, **kwargs)
    except Problem as problem:
        raise problem.about(operands) from None
    except SdjaxError:
        raise
    except (TypeError, ValueError, IndexError, OverflowError, ZeroDivisionError) as error:
        slots = " and ".join(["{}"] * len(operands)) or "its attributes"
        raise shape_problem(f"cannot run on {slots}: {error}", *range(len(operands))) from error
    finally:
        current.reset(token)
    if context.sizing == MEASURE:
        context.requirements.clear()  # they are about sizes that are not known yet; the real node makes them again
    results = (context.counts,) if context.sizing == MEASURE else (results,) if op.results == 1 else tuple(results)
    return tuple(map(_on_host, results)) if context.on_host else results


def _on_host(result: Any) -> Any:
    return result if isinstance(result, TensorList | Nothing | Table) else np.asarray(result)


def _check_text(op: Op, params: Sequence[str], operands: Sequence[Any]) -> None:
    markers = [op.params[name].operand for name in params]
    shared = [position for position, marker in enumerate(markers) if marker and marker.shared]
    for position, (marker, x) in enumerate(zip(markers, operands, strict=True)):
        if is_text(x) and not takes_text(op, marker):
            raise wrong_kind(marker or Operand("i"), x.dtype, position)
        if position in shared and is_text(x) != is_text(operands[shared[0]]):
            raise dtype_problem("cannot mix strings with numbers, as in {} and {}", shared[0], position)


def _arguments(
    op: Op, params: Sequence[str], attrs: Mapping[str, Any], operands: Sequence[Any]
) -> tuple[list[Any], dict[str, Any]]:
    given: dict[str, list[Any]] = {}
    for name, operand in zip(params, operands, strict=True):
        given.setdefault(name, []).append(operand)
    args, kwargs = [], {}
    for name, param in op.params.items():
        if param.variadic:
            args += given.get(name, [])
            continue
        argument = given.get(name, []) if param.listed else given[name][0] if name in given else attrs.get(name)
        if param.static and name in given:
            try:
                argument = param.read(argument)
            except (TypeError, ValueError) as error:
                raise Problem(ArgumentError, f"cannot use {{}} as {name}: {error}", params.index(name)) from None
        if isinstance(argument, np.dtype) and argument.kind != "O":
            argument = available(argument)
        if param.keyword_only:
            kwargs[name] = argument
        else:
            args.append(argument)
    return args, kwargs


def _fold_through_jax(
    op: Op, params: Sequence[str], attrs: Mapping[str, Any], operands: Sequence[Any]
) -> tuple[Any, ...]:
    """The slow way to a known value, for the rare op in shape arithmetic that NumPy cannot run."""
    context = Context()
    results = apply(op, params, attrs, operands, context)
    for requirement in context.requirements:
        requirement._replace(values=np.asarray(requirement.values)).check()
    return tuple(map(np.asarray, results))
