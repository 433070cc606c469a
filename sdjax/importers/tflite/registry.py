"""The table of rules for TFLite's built-in ops, and the builder that they get.

A rule takes the op's options as keywords, with the schema's defaults. It is written for floats: the translator
dequantises its inputs and quantises its results.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from sdjax.formats.refusals import choice
from sdjax.importers.node_builder import NodeBuilder
from sdjax.importers.rule_tables import Function, Rule, RuleTable, calling
from sdjax.importers.tflite.tensors import Quantization
from sdjax.ir.dtypes import DType, is_float
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.graph import Value
from sdjax.ir.types import Shape

# What a rule gets for a quantised tensor: the numbers that it stands for, its codes, or whichever the graph holds.
Reads: TypeAlias = Literal["floats", "codes", "either"]

_RANGES = {"NONE": None, "RELU": (0, None), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}


@dataclass(frozen=True)
class LiteRule(Rule):
    reads: Reads = "floats"
    layer: tuple[int, int, int] | None = None  # the positions of the input, the weights and the bias
    sums: bool = False  # it adds up its first input, which is exact on codes, so their scale is applied afterwards
    state: tuple[int, ...] = ()  # the positions of the variable tensors that hold a recurrent layer's state
    read_options: Callable[[bytes], dict[str, Any]] | None = None  # of a custom op, unless they are a FlexBuffer's map


@dataclass
class LiteBuilder(NodeBuilder):
    shapes: Sequence[Shape | None]  # of the inputs, as declared
    result_shapes: Sequence[Shape | None]
    dtypes: Sequence[DType]  # of the results that the rule must give
    inline: Callable[[int, Sequence[Value], str], list[Value]]  # a subgraph, its arguments, the limit on its depth
    combiner: Callable[[int], str | None]  # see `Scope.combiner`
    rounding: Sequence[Quantization] = ()  # of an integer LSTM: its states, its hidden tensor and its result

    def typed(self, x: Value, position: int = 0) -> Value:
        """x in the dtype of a result."""
        return self("cast", x, self.dtypes[position])

    def rank(self, position: int) -> int:
        if (shape := self.shapes[position]) is None:
            raise UnsupportedError("with an input of unknown rank")
        return len(shape)

    def size(self, position: int, axis: int) -> int | None:
        """A declared size of an input, unless it is open."""
        return shape[axis] if (shape := self.shapes[position]) else None

    def times(self, x: Value, weights: Value, bias: Value | None = None) -> Value:
        """x @ weights.T + bias. In a loop, XLA would transpose the weights at every step, so that is done before it."""
        if self.builder.body is None or weights.body is not None:
            return self("linear", x, weights, bias, transpose_weights=True)
        bodies, self.builder.bodies = self.builder.bodies, []
        try:
            transposed = self("permute", weights, (1, 0))
        finally:
            self.builder.bodies = bodies
        return self("linear", x, transposed, bias)

    def activated(self, x: Value, activation: str) -> Value:
        if (bounds := choice("fused_activation_function", activation, _RANGES)) is None:
            return x
        if activation in ("RELU", "RELU6") and is_float(self.dtypes[0]):
            return self(activation.lower(), x)
        return self("clip", x, *bounds)


RULES: RuleTable[str, LiteRule] = RuleTable()


def rule(names: str, **traits: Any) -> Callable[[Function], Function]:
    """Register a function for the ops with these names. `traits` are fields of `LiteRule`."""
    return RULES.register(names.split(), lambda function: LiteRule(function, **traits))


def same_as(inputs: int, **ops: str) -> None:
    """Register ops that have no options, and mean what an op of sdjax does."""
    for name, op in ops.items():
        rule(name)(calling(op, inputs))
