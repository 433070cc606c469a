"""Flex ops: those of TensorFlow that a converter with `SELECT_TF_OPS` leaves in the file. They go to its rules."""

from collections.abc import Sequence
from typing import Any

from flatbuffers import flexbuffers
from google.protobuf.message import DecodeError

from sdjax.formats.protobuf import message
from sdjax.formats.refusals import refuse_attributes
from sdjax.importers.node_builder import NodeBuilder
from sdjax.importers.tensorflow import rules as _rules  # noqa: F401  (importing them registers them)
from sdjax.importers.tensorflow.attributes import read_attribute
from sdjax.importers.tensorflow.registry import RULES as TENSORFLOW_RULES
from sdjax.importers.tensorflow.registry import TfBuilder, TfRule
from sdjax.importers.tensorflow.tensors import OtherType
from sdjax.importers.tflite.registry import LiteBuilder, rule
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.graph import Value
from sdjax.ir.types import Shape


class _FlexBuilder(TfBuilder):
    """The builder for a TensorFlow node that has no graph around it."""

    def __init__(self, outer: LiteBuilder) -> None:
        NodeBuilder.__init__(self, outer.builder, outer.budget, outer.origin, outer.result_count)
        self.shapes = outer.shapes

    constant, known = NodeBuilder.constant, NodeBuilder.known

    def _noted_shape(self, position: int) -> Shape | None:
        return self.shapes[position]

    def __getattr__(self, name: str) -> Any:
        if name in ("scope", "node", "model", "flow"):
            raise UnsupportedError("outside a TensorFlow graph")
        raise AttributeError(name)


def _read_node(data: bytes) -> dict[str, Any]:
    """The options are a FlexBuffer's vector of the op's name and its NodeDef."""
    try:
        return {"attributes": message("NodeDef", bytes(flexbuffers.GetRoot(data).AsVector[1].AsStringBytes)).attr}
    except DecodeError as error:
        raise ValueError from error


def _register(op: str, found: TfRule) -> None:
    @rule(f"Flex{op}", read_options=_read_node)
    def apply(b: LiteBuilder, *inputs: Value, attributes: Any = ()) -> Sequence[Value]:
        refuse_attributes(found.unknown(attributes))
        given = {key: read_attribute(attributes[key], b.budget) for key in attributes if found.takes(key)}
        if other := next((each for each in given.values() if isinstance(each, OtherType)), None):
            raise UnsupportedError(f"of the dtype {other.name}")
        results = found(_FlexBuilder(b), [b.required(x) for x in inputs], given)
        if len(results) < b.result_count or not all(isinstance(each, Value) for each in results):
            raise UnsupportedError("outside a TensorFlow graph")
        return results


for _op, (_found, *_) in TENSORFLOW_RULES.items():
    if not _found.handles:
        _register(_op, _found)
