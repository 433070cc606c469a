"""A traced program as a flat list of equations, with conversions from and to a jaxpr."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend import core

Var: TypeAlias = Any
Atom: TypeAlias = Any  # a variable, or a literal scalar
Equation: TypeAlias = Any

_Closed: Any = getattr(core, "ClosedJaxpr")  # noqa: B009 (JAX 0.12 has it only at run time)
_WITH_OWN_GRADIENTS = ("custom_jvp_call", "custom_vjp_call")
REMATERIALISED = ("checkpoint", "remat2")
_EINSUM = re.compile(r"[\w.,]*->[\w.]*")  # the scope that `jnp.einsum` adds
_UNNAMED = core.DebugInfo("sdjax", "the optimised program", None, None)


@dataclass(frozen=True)
class Trace:
    inputs: Sequence[Var]
    equations: Sequence[Equation]
    outputs: Sequence[Atom]
    constants: dict[Var, Any] = field(default_factory=dict)
    weights: frozenset[Var] = frozenset()  # the inputs that seldom change, so work on them alone is hoisted
    releases: bool = False  # whether a weight is freed if only a rearranged copy of it is read

    def has(self, *primitives: str) -> bool:
        return any(equation.primitive.name in primitives for equation in self.equations)

    def uses(self) -> Counter[Var]:
        return Counter(variables((*(atom for each in self.equations for atom in each.invars), *self.outputs)))

    def closed(self) -> Any:
        jaxpr = core.Jaxpr(
            list(self.constants), list(self.inputs), list(self.outputs), list(self.equations), debug_info=_UNNAMED
        )
        return _Closed(jaxpr, list(self.constants.values()))

    def __call__(self, *arrays: Any) -> list[Any]:
        return core.jaxpr_as_fun(self.closed())(*arrays)


def without_dead_code(trace: Trace) -> Trace:
    live, kept = set(variables(trace.outputs)), []
    for equation in reversed(trace.equations):
        if not live.isdisjoint(equation.outvars):
            live.update(variables(equation.invars))
            kept.append(equation)
    constants = {var: value for var, value in trace.constants.items() if var in live}
    return replace(trace, equations=kept[::-1], constants=constants)


def as_closed(jaxpr: Any) -> Any:
    return jaxpr if isinstance(jaxpr, _Closed) else _Closed(jaxpr, [])


def is_literal(atom: Atom) -> bool:
    return isinstance(atom, core.Literal)


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def fresh(like: Atom, shape: Sequence[int] | None = None) -> Var:
    """A new variable of the same type, or of another shape."""
    aval = like.aval
    if shape is not None:
        aval = aval.update(shape=tuple(shape), sharding=aval.sharding.update(spec=jax.P(*[None] * len(shape))))
    return core.Var(aval)


def size_in_bytes(atom: Atom) -> int:
    return atom.aval.size * atom.aval.dtype.itemsize


def node_of(equation: Equation) -> str:
    """The name of the node that an equation was traced for, which the interpreter gives as a scope."""
    scopes = [entry.name for entry in equation.source_info.name_stack.stack if type(entry).__name__ == "Scope"]
    return next((name for name in reversed(scopes) if not _EINSUM.fullmatch(name)), "")


def is_optimisable(closed: Any, *, on_mesh: bool = False) -> bool:
    """Whether a program is pure and works on whole arrays of known sizes, as all but a mesh's passes assume."""
    jaxpr = closed.jaxpr
    avals = [var.aval for var in (*jaxpr.constvars, *jaxpr.invars)]
    if jaxpr.effects or jaxpr.is_high or not (on_mesh or jax.sharding.get_abstract_mesh().empty):
        return False
    return all(
        isinstance(aval, jax.core.ShapedArray)
        and all(isinstance(size, int | np.integer) for size in aval.shape)
        and (on_mesh or aval.sharding.mesh.empty)
        for aval in avals
    )


def without_high_primitives(closed: Any) -> Any:
    """JAX 0.12 traces `nonzero`, `searchsorted` and others as high-level primitives, which no pass could keep."""
    if not closed.jaxpr.is_high or closed.jaxpr.effects:
        return closed
    low = jax.jit(core.jaxpr_as_fun(closed)).trace(*closed.in_avals).lojax.jaxpr
    return low if len(low.in_avals) == len(closed.in_avals) else closed  # or it closes over tracers


def flatten(closed: Any, final: bool) -> Trace:
    """The program with its calls inlined. A `final` one is never differentiated, so it loses its gradient rules."""
    inputs, equations, constants = [fresh(var) for var in closed.jaxpr.invars], list[Equation](), dict[Var, Any]()
    return Trace(inputs, equations, splice(closed, inputs, equations.append, constants, final), constants)


def splice(
    closed: Any,
    arguments: Sequence[Atom],
    append: Callable[[Equation], None],
    constants: dict[Var, Any],
    final: bool,
    source: Any = None,
) -> list[Atom]:
    """Append a copy of a program's equations, which takes `arguments`, and return its results."""
    jaxpr = closed.jaxpr
    names = dict(zip(jaxpr.invars, arguments, strict=True))
    for var, value in zip(jaxpr.constvars, closed.consts, strict=True):
        names[var] = fresh(var)
        constants[names[var]] = value

    def read(atoms: Sequence[Atom]) -> list[Atom]:
        return [atom if isinstance(atom, core.Literal) else names[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        operands, origin = read(equation.invars), source or equation.source_info
        if (called := _called(equation, final)) is not None:
            results = splice(called, operands, append, constants, final, origin)
        elif final and equation.primitive.name == "stop_gradient":
            results = operands
        else:
            results = [fresh(var) for var in equation.outvars]
            append(equation.replace(invars=operands, outvars=results, source_info=origin))
        names.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _called(equation: Equation, final: bool) -> Any:
    name, params = equation.primitive.name, equation.params
    if name == "jit":
        shardings = (*params["in_shardings"], *params["out_shardings"])
        return None if any(isinstance(each, jax.sharding.Sharding) for each in shardings) else params["jaxpr"]
    if final and name in REMATERIALISED and not params["prevent_cse"]:
        return as_closed(params["jaxpr"])
    return params["call_jaxpr"] if final and name in _WITH_OWN_GRADIENTS else None


def scan_sizes(equation: Equation) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried. JAX 0.12 keeps these as trees."""
    params = equation.params
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def scan_options(params: Any) -> dict[str, Any]:
    return {name: params[name] for name in ("length", "reverse", "unroll")}
