"""Walking a jaxpr, and the builder that the rules for its primitives use.

A rule takes the builder, the equation's operands, and by keyword those of its parameters that affect the result.
"""

import ast
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from sdjax.importers.node_builder import NodeBuilder
from sdjax.importers.rule_tables import Function, Rule, RuleTable
from sdjax.ir.dtypes import DType
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.graph import Value, VariableType

RULES: RuleTable[str, Rule] = RuleTable()

# Parameters that say where or how precisely to compute, or that repeat what the result's type says.
_HINTS = frozenset(
    {"accuracy", "precision", "sharding", "out_sharding", "weak_type", "unroll", "linear", "is_stable"}
    | {"unique_indices", "indices_are_sorted", "preferred_element_type", "out_dtype", "index_dtype", "new_dtype"}
)
_SIZE_OPS = {"Add": "add", "Sub": "sub", "Mult": "mul", "Pow": "pow", "floordiv": "floor_div", "mod": "floor_mod"}
_SIZE_OPS |= {"max": "maximum", "min": "minimum"}


def rule(names: str) -> Callable[[Function], Function]:
    return RULES.register(names.split(), Rule)


@dataclass(frozen=True)
class Seed:
    """A random key, or what one is made of, that the graph's own random stream replaces. Equal seeds draw alike."""

    derivation: Hashable


@dataclass
class JaxBuilder(NodeBuilder):
    """Builds each distinct node once, so that two traces of one model share what they have in common."""

    symbols: dict[str, Value] = field(default_factory=dict)  # the open sizes, by JAX's names for them
    on_name: Callable[[str, Value], Value] = lambda name, value: value  # for `checkpoint_name`
    equation: Any = None
    in_derivative: bool = False  # within a custom one, whose rule calls its own function again
    built: dict[Hashable, Any] = field(default_factory=dict)

    def several(self, op: str, /, *args: Any, **kwargs: Any) -> Sequence[Value]:
        key = (op, self.builder.body, _frozen(args), _frozen(list(kwargs.items())))
        if key not in self.built:
            self.built[key] = super().several(op, *args, **kwargs)
        return self.built[key]

    def constant(self, data: Any, dtype: Any = None) -> Value:
        array = np.asarray(data, dtype)
        key = (array.dtype, array.shape, array.tobytes() if array.size <= 1 else id(data))
        if key not in self.built:
            name = self.builder.name(None, "constant")
            value = self.builder.stored(name, VariableType.CONSTANT, array.copy(), self.origin, inline=array.size == 1)
            self.built[key] = value, data  # which keeps its id from being reused
        return self.built[key][0]

    def shape_of(self, position: int) -> tuple[Any, ...]:
        """The shape of an operand. An open size is one of JAX's symbolic expressions."""
        return tuple(self.equation.invars[position].aval.shape)

    def dtype_of(self, position: int) -> DType:
        return np.dtype(self.equation.invars[position].aval.dtype)

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape of the first result."""
        return tuple(self.equation.outvars[0].aval.shape)

    @property
    def dtype(self) -> DType:
        """The dtype of the first result."""
        return np.dtype(self.equation.outvars[0].aval.dtype)

    def converted(self, x: Value, position: int) -> Value:
        """The operand x in the dtype of the result."""
        return x if self.dtype_of(position) == self.dtype else self("cast", x, self.dtype)

    def size(self, size: Any) -> Any:
        """An int, or for an open size the tensor that computes it."""
        return (
            self._evaluated(ast.parse(str(size).replace("^", "**"), mode="eval").body) if is_open(size) else int(size)
        )

    def sizes(self, shape: Sequence[Any]) -> list[Any]:
        return [self.size(size) for size in shape]

    def _evaluated(self, term: ast.expr) -> Any:
        # JAX has no public way to take a symbolic size apart, but its text is a documented syntax.
        match term:
            case ast.Constant(value=int(number)):
                return number
            case ast.Name(id=name):
                return self.symbols[name]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return self("neg", inner) if isinstance(inner := self._evaluated(operand), Value) else -inner
            case ast.BinOp(left=left, op=operator, right=right) if type(operator).__name__ in _SIZE_OPS:
                return self(_SIZE_OPS[type(operator).__name__], self._evaluated(left), self._evaluated(right))
            case ast.Call(func=ast.Name(id=name), args=arguments) if name in _SIZE_OPS:
                return self(_SIZE_OPS[name], *map(self._evaluated, arguments))
        raise self.refusal(f"with the size {ast.unparse(term)}")

    def reshaped(self, x: Value, shape: Sequence[Any]) -> Value:
        if sum(map(is_open, shape)) == 1 and 0 not in shape:
            return self("reshape", x, [-1 if is_open(size) else int(size) for size in shape])
        return self("reshape", x, self.sizes(shape))

    def permuted(self, x: Value, axes: Sequence[int]) -> Value:
        return x if list(axes) == sorted(axes) else self("permute", x, ints(axes))

    def positions(self, size: Any, axis: int = 0, rank: int = 1) -> Value:
        """0, 1, ... along one axis of a tensor whose other sizes are 1, as int64."""
        steps = self("range", 0, self.size(size), 1)
        return steps if rank == 1 else self("reshape", steps, [-1 if each == axis else 1 for each in range(rank)])

    def refusal(self, detail: str = "", advice: str = "Compute that part in a sdjax.custom_op.") -> UnsupportedError:
        what = f"{self.equation.primitive.name} {detail}".strip()
        return UnsupportedError(f"sdjax cannot import JAX's primitive {what}. {advice}\n  {self.origin}")

    def inline(self, program: Any, operands: Sequence[Any]) -> list[Any]:
        """The results of a jaxpr, which may be closed, for these operands."""
        jaxpr, outer = getattr(program, "jaxpr", program), self.equation
        constants = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))
        values = dict(zip(jaxpr.invars, operands, strict=True))

        def read(atom: Any) -> Any:
            if not isinstance(atom, Literal) and atom in values:
                return values[atom]
            if jnp.issubdtype(atom.aval.dtype, jax.dtypes.prng_key):
                raise UnsupportedError(f"sdjax cannot import a JAX random key. {RANDOM_ADVICE}\n  {self.origin}")
            return self.constant(atom.val if isinstance(atom, Literal) else constants[atom], atom.aval.dtype)

        for self.equation in _live(jaxpr):
            results = self._apply([read(atom) for atom in self.equation.invars])
            values.update(zip(self.equation.outvars, results, strict=True))
        self.equation = outer
        return [read(atom) for atom in jaxpr.outvars]

    def expanded(self, function: Callable[..., Any], operands: Sequence[Any]) -> list[Any]:
        """The results of `function`, which says in other primitives what the equation does."""
        types = [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in self.equation.invars]
        return self.inline(jax.make_jaxpr(function)(*types), operands)

    def _apply(self, operands: list[Any]) -> Sequence[Any]:
        name, found = self.equation.primitive.name, RULES.find(self.equation.primitive.name)
        if any(isinstance(x, Seed) for x in operands) and name not in (*CALLS, "random_bits"):
            return self._derived(operands)
        if found is None:
            raise self.refusal(advice=RANDOM_ADVICE) if name.startswith(("random_", "threefry")) else self.refusal()
        parameters = self.equation.params
        unknown = [key for key in found.unknown(parameters.keys() - _HINTS) if parameters[key] is not None]
        if unknown and not any(each.kind is each.VAR_KEYWORD for each in found.signature.parameters.values()):
            raise self.refusal(f"with the parameter {unknown[0]}")
        return found(self, operands, {key: value for key, value in parameters.items() if found.takes(key)})

    def _derived(self, operands: list[Any]) -> list[Seed]:
        equation = self.equation
        gives_floats = any(jnp.issubdtype(result.aval.dtype, np.floating) for result in equation.outvars)
        if gives_floats or equation.primitive.name in ("scan", "while", "cond"):
            raise self.refusal("with a random key among its operands", RANDOM_ADVICE)
        derivation = (equation.primitive.name, str(equation.params), tuple(operands))
        return [Seed((derivation, position)) for position in range(len(equation.outvars))]

    def folded(self, op: str, operands: Sequence[Any]) -> Any:
        return functools.reduce(lambda x, y: self(op, x, y), operands)


CALLS = ("jit", "pjit", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint")
RANDOM_ADVICE = "Draw with sd.random or sd.nn.dropout, and pass the result in."


def is_open(size: Any) -> bool:
    return bool(jax.export.is_symbolic_dim(size))


def ints(numbers: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(int, numbers))


def _frozen(argument: Any) -> tuple[Any, ...]:
    return tuple(map(_frozen, argument)) if isinstance(argument, list | tuple) else (type(argument), argument)


def _live(jaxpr: Any) -> list[Any]:
    """The equations that the results need, and those with an effect other than printing."""
    needed, kept = {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}, []
    for equation in reversed(jaxpr.eqns):
        has_effect = equation.effects and not equation.primitive.name.startswith("debug_")
        if has_effect or not needed.isdisjoint(equation.outvars):
            kept.append(equation)
            needed.update(atom for atom in equation.invars if not isinstance(atom, Literal))
    return kept[::-1]
