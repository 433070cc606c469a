"""Walking a StableHLO module. Most of its ops are JAX's primitives, and go to their rules.

A rule takes the builder, the operation's operands, and by keyword those of its attributes that affect the result.
"""

import base64
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from sdjax.formats.refusals import refuse_attributes
from sdjax.importers.jax.translation import RULES as PRIMITIVES
from sdjax.importers.jax.translation import JaxBuilder, is_open
from sdjax.importers.rule_tables import Function, Rule, RuleTable
from sdjax.ir.dtypes import INT64, DType, HostArray, as_dtype, is_float
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.graph import Value
from sdjax.ir.types import MAX_RANK

RULES: RuleTable[str, Rule] = RuleTable()
Block = dict[str, Any]  # as bytecode.py describes it

_DTYPES = {"i1": "bool", "bf16": "bfloat16", "complex<f32>": "complex64", "complex<f64>": "complex128"}
_DTYPES |= {f"f{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {f"{sign}i{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
# Attributes that say where or how precisely to compute, or that repeat what the types say. So do all with a dialect.
_HINTS = {"precision_config", "algorithm", "result_accuracy", "indices_are_sorted", "unique_indices", "is_stable"}
_HINTS |= {"known_expanding_dimensions", "known_nonexpanding_dimensions", "no_inline", "version"}
_HINTS |= {"call_target_name", "api_version", "backend_config", "has_side_effect", "called_computations"}
_HINTS |= {"operand_layouts", "result_layouts", "output_operand_aliases", "indices_of_shape_operands"}


def rule(names: str) -> Callable[[Function], Function]:
    """Register a function for these ops. A custom call goes by its target, as `@target`."""
    return RULES.register(names.split(), Rule)


def name_of(operation: Any) -> str:
    name = operation["name"].removeprefix("stablehlo.")
    return f"@{operation['attributes']['call_target_name']}" if name == "custom_call" else name


def read_type(text: str) -> tuple[DType, tuple[int | None, ...]]:
    found = re.fullmatch(r"tensor<((?:(?:\d+|\?)x)*)(.*)>", text)
    if not found or found[2] not in _DTYPES or found[1].count("x") > MAX_RANK:
        raise UnsupportedError(f"with the type {text[:60]}")
    return as_dtype(_DTYPES[found[2]]), tuple(None if size == "?" else int(size) for size in found[1].split("x")[:-1])


def read_elements(attribute: Any) -> HostArray:
    """A dense attribute. One that repeats a single element is a view, which takes no memory."""
    dtype, sizes = read_type(attribute["type"])
    shape, text = [size or 0 for size in sizes], attribute.get("text", "")
    if "bytes" in attribute or text.startswith('"'):
        data = bytes.fromhex(text[3:-1]) if text else base64.b64decode(attribute["bytes"])
        return np.frombuffer(data, dtype).reshape(shape)
    part = np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype

    def number(word: str) -> Any:
        if word.startswith("0x"):  # the bits of a float
            return np.array(int(word, 16), f"u{part.itemsize}").view(part)[()]
        return word == "true" if word.isalpha() else float(word) if is_float(part) else int(word)

    array = np.array([number(word) for word in re.findall(r"[-+.\w]+", text)], part).view(dtype)
    return np.broadcast_to(array[0], shape) if array.size == 1 else array.reshape(shape)


class _Sizes(dict[str, Value]):
    """The tensor for each open size. It is built where it is read, since one from inside a loop cannot leave it."""

    def __init__(self) -> None:
        self.makers: dict[str, Callable[[], Value]] = {}

    def __missing__(self, name: str) -> Value:
        return self.makers[name]()


@dataclass
class HloBuilder(JaxBuilder):
    """StableHLO has no names for its open sizes, so each gets a symbol of its own, and no two are known to be equal."""

    symbols: _Sizes = field(default_factory=_Sizes)
    functions: dict[str, Block] = field(default_factory=dict)
    operation: Any = None
    values: dict[int, Value] = field(default_factory=dict)  # of the open function
    types: dict[Value, tuple[DType, tuple[Any, ...]]] = field(default_factory=dict)
    entries: dict[Value, list[Any]] = field(default_factory=dict)  # of small integer tensors: numbers and symbols
    made_by: dict[Value, tuple[str, Sequence[Value]]] = field(default_factory=dict)
    unbroadcast: dict[Value, Value] = field(default_factory=dict)
    checks: list[Value] = field(default_factory=list)
    calls: int = 0
    scope: Any = field(default_factory=jax.export.SymbolicScope)

    def symbol(self, make: Callable[[], Value]) -> Any:
        name = f"size{len(self.symbols.makers)}"
        self.symbols.makers[name] = make
        return jax.export.symbolic_shape(name, scope=self.scope)[0]

    def declare(self, x: Value, text: str) -> Value:
        if x not in self.types:
            dtype, shape = read_type(text)
            sizes = (
                self.symbol(lambda axis=axis: self("size_at", x, axis)) if size is None else size  # type: ignore[misc]
                for axis, size in enumerate(shape)
            )
            self.types[x] = dtype, tuple(sizes)
        return x

    def items(self, x: Value) -> list[Any]:
        """The elements of a small integer tensor, as numbers or symbols."""
        if x not in self.entries:
            shape = self.types[x][1]
            if any(map(is_open, shape)) or math.prod(shape) > 2 * MAX_RANK:
                raise ValueError(f"it takes a tensor of the shape {shape} for a list of sizes")

            def item(at: int) -> Value:
                return self("cast", self("gather", self("reshape", x, (-1,)), at) if shape else x, INT64)

            self.entries[x] = [self.symbol(lambda at=at: item(at)) for at in range(math.prod(shape))]  # type: ignore[misc]
        return self.entries[x]

    def number(self, x: Value) -> int | None:
        """The value of an integer scalar, if it is known."""
        found = self.entries.get(x, ())
        return found[0] if len(found) == 1 and not is_open(found[0]) else None

    def result_type(self, position: int = 0) -> tuple[DType, tuple[int | None, ...]]:
        return read_type(self.operation["results"][position][1])

    def result_shape(self, sizes: Value | None) -> tuple[Any, ...]:
        """The declared shape, with its open sizes from the operand of a `dynamic_` op."""
        shape = self.result_type()[1]
        if sizes is None:
            return shape
        return tuple(item if size is None else size for size, item in zip(shape, self.items(sizes), strict=True))

    def primitive(self, name: str, /, *operands: Value, result: Sequence[Any] | None = None, **parameters: Any) -> Any:
        """What the rule of a JAX primitive builds. `result` is the first result's shape, for a rule that reads it."""

        def variable(dtype: DType, shape: Sequence[Any]) -> Any:
            return SimpleNamespace(aval=SimpleNamespace(dtype=dtype, shape=shape))

        types = [self.result_type(position) for position in range(len(self.operation["results"]))]
        self.equation = SimpleNamespace(
            primitive=SimpleNamespace(name=name),
            params={"update_jaxpr": None},
            invars=[variable(*self.types[x]) for x in operands],
            outvars=[variable(dtype, shape if result is None else result) for dtype, shape in types],
        )
        return PRIMITIVES[name][0].function(self, *operands, **parameters)

    def refusal(self, detail: str = "", advice: str = "") -> UnsupportedError:
        return UnsupportedError(f"with StableHLO's {name_of(self.operation)[:80]} {detail}".strip())

    def call(self, function: str, operands: Sequence[Value]) -> list[Value]:
        if function not in self.functions:
            raise ValueError(f"its module has no function {function[:80]!r}")
        self.budget.require("max_call_depth", self.calls + 1)
        outer, self.values, self.calls = self.values, {}, self.calls + 1
        results = self.run(self.functions[function], operands)
        self.values, self.calls = outer, self.calls - 1
        return results

    def run(self, block: Block, arguments: Sequence[Value]) -> list[Value]:
        """The results of a function's body or a region."""
        self.budget.require("max_nesting", len(self.builder.bodies))
        if len(arguments) != len(block["arguments"]):
            raise ValueError(f"it gives {len(arguments)} arguments to a function of {len(block['arguments'])}")
        (*operations, last), outer = block["operations"], self.operation
        self._define(block["arguments"], arguments)
        for operation in operations:
            self.budget.add_nodes()
            self.operation, name = operation, name_of(operation)
            operands = [self.values[number] for number in operation["operands"]]
            if (found := RULES.find(name)) is None:
                raise self.refusal("(custom calls and callbacks are never run)" if name.startswith("@") else "")
            given = {key.removeprefix("mhlo."): each for key, each in operation["attributes"].items()}
            refuse_attributes(k for k in found.unknown(operation["attributes"]) if k not in _HINTS and "." not in k)
            results = found(self, operands, {key: each for key, each in given.items() if found.takes(key)})
            self._define(operation["results"], results)
            for x in results:
                self.made_by.setdefault(x, (name, operands))
        self.operation = outer
        return [self.values[number] for number in last["operands"]]

    def _define(self, declared: Sequence[Any], values: Sequence[Value]) -> None:
        for (number, text), x in zip(declared, values, strict=True):
            self.values[number] = self.declare(x, text)
