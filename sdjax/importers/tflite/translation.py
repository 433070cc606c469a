"""Translating a subgraph: each op goes to its rule, between the dequantising and the quantising of its tensors."""

import functools
import struct
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from sdjax.formats.flatbuffer import Record, load_schema
from sdjax.formats.limits import Budget
from sdjax.formats.refusals import MALFORMED, reason, refuse_attributes
from sdjax.importers.tflite import rules as _rules  # noqa: F401  (importing them registers them)
from sdjax.importers.tflite.registry import RULES, LiteBuilder, LiteRule, Reads
from sdjax.importers.tflite.tensors import (
    PACKED_BITS,
    Quantization,
    TensorReader,
    dtype_of,
    is_filled,
    item,
    quantization_of,
    shape_of,
)
from sdjax.importers.tflite.variables import Variables
from sdjax.importers.values import as_list
from sdjax.ir.dtypes import FLOAT32, DType, is_float
from sdjax.ir.errors import ModelFileError, UnsupportedError, printable
from sdjax.ir.graph import Graph, Value, VariableType, skip_identity
from sdjax.ir.origin import ForeignNode
from sdjax.ir.types import TensorType
from sdjax.ops.builder import Builder

SCHEMA = load_schema("sdjax.importers.tflite")
OP_NAMES = SCHEMA.enums["BuiltinOperator"][1]
ABSENT = -1  # the index of an optional input that is left out

# The ops that lie between a model's last layer and its outputs.
_ENDINGS = frozenset(("SOFTMAX", "LOG_SOFTMAX", "LOGISTIC", "TANH", "RESHAPE", "SQUEEZE", "QUANTIZE", "DEQUANTIZE"))
STATEFUL = frozenset(("CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"))  # which have no rules
# The kernels that compute floats from 8-bit weights. Files of 2018 label those as uint8, though they are signed.
_HYBRID = (
    "FULLY_CONNECTED",
    "CONV_2D",
    "EMBEDDING_LOOKUP",
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    "UNIDIRECTIONAL_SEQUENCE_RNN",
)
_HANDLES = ("RESOURCE", "VARIANT")  # a variable and a tensor list, which branches and loops pass on
_MOST_CUSTOM_OPTIONS = 64


class Translator:
    """What the subgraphs of one model share."""

    def __init__(self, model: Record, reader: TensorReader, budget: Budget, dequantize: bool) -> None:
        self.model, self.reader, self.budget, self.dequantize = model, reader, budget, dequantize
        self.builder = Builder(Graph())
        self.graph = self.builder.graph
        self.constants: dict[tuple[Any, ...], Value] = {}
        self.variables = Variables(self.builder)
        self.keys: set[str] = set()  # the signature's names, which no other tensor may take
        self.named: set[Value] = set()
        self.unsupported: dict[str, list[str]] = {}  # what cannot be imported, and the nodes that have it

    def op_name(self, operator: Record) -> str:
        code = item(self.model["operator_codes"], operator["opcode_index"], "operator code")
        number = max(code["builtin_code"], code["deprecated_builtin_code"])  # old files have only the second
        name = OP_NAMES.get(number, f"built-in op {number}")
        if name != "CUSTOM":
            return name
        custom = code["custom_code"]
        return custom if custom in RULES and custom not in OP_NAMES.values() else f"custom op {custom}"

    def free_name(self, name: str) -> str:
        return self.graph.unique_name(name) if name in self.keys or self.graph.get(name) else name

    def placeholder(self, name: str, origin: ForeignNode, declared: TensorType) -> Value:
        return self.graph.add_value(Value(self.free_name(name), VariableType.PLACEHOLDER, origin, declared))


class Scope:
    """One use of a subgraph. A quantised tensor is held as its codes, or as floats if the model is dequantised."""

    def __init__(self, translator: Translator, index: int, outer: "Scope | None" = None, limit: str = "") -> None:
        self.translator, self.index = translator, index
        self.builder, self.budget = translator.builder, translator.budget
        self.subgraph = item(translator.model["subgraphs"], index, "subgraph")
        self.path: tuple[int, ...] = (*(outer.path if outer else ()), index)
        if index in self.path[:-1]:
            raise ValueError(f"the subgraph {index} runs itself")
        self.depths: Counter[str] = outer.depths + Counter([limit]) if outer else Counter()
        for name, depth in self.depths.items():
            self.budget.require(name, depth)
        self.budget.add_nodes(len(self.subgraph["operators"]) + 1)
        self.values: dict[int, Value] = {}
        self.quantizations: dict[int, Quantization | None] = {}
        self.converted: dict[int, Value] = {}  # the other form of a quantised tensor
        self.folded: dict[int, int] = {}  # the results of DEQUANTIZE and DENSIFY that are read at once, and their data
        self.handles: dict[int, str] = {}  # the variables' keys
        self.endings: set[int] = set()  # the outputs, and the tensors that lead straight to them

    def tensor(self, index: int) -> Record:
        return item(self.subgraph["tensors"], index, "tensor")

    def name(self, index: int) -> str:
        return self.tensor(index)["name"] or f"tensor_{index}"

    def needed(self, wanted: Collection[int], *, effects: bool = False) -> tuple[list[Record], set[int]]:
        """The operators that compute some tensors, in the file's order, and the tensors that they read."""
        needed, operators = set(wanted), []
        self.endings = set(self.subgraph["outputs"]) if len(self.path) == 1 else set()
        for operator in reversed(self.subgraph["operators"]):
            op = self.translator.op_name(operator)
            if not self.endings.isdisjoint(operator["outputs"]) and op in _ENDINGS:
                self.endings.update(operator["inputs"][:1])
            if not needed.isdisjoint(operator["outputs"]) or (effects and op in ("CALL_ONCE", "ASSIGN_VARIABLE")):
                operators.append(operator)
                needed.update(operator["inputs"])
        reads_state = any(self.translator.op_name(each) == "VAR_HANDLE" for each in operators)
        return self.needed(wanted, effects=True) if reads_state and not effects else (operators[::-1], needed)

    def add_input(self, index: int) -> None:
        origin = ForeignNode("TFLite", "input", self.name(index))
        with self._collecting(origin, [index]):
            dtype_of(self.tensor(index))  # which refuses handles
            declared = TensorType(self._dtype(index, "either"), shape_of(self.tensor(index)))
            self.values[index] = self.translator.placeholder(origin.name, origin, declared)

    def results(self, operators: Sequence[Record], wanted: Sequence[int]) -> list[Value]:
        variables = Counter(i for each in operators for i in each["inputs"] if i != ABSENT and self._is_variable(i))
        for operator in operators:
            op = self.translator.op_name(operator)
            origin = ForeignNode("TFLite", op, self.name(operator["outputs"][0]) if operator["outputs"] else op.lower())
            with self._collecting(origin, operator["outputs"]):
                if op in STATEFUL:
                    self._use_variable(op, operator, origin)
                    continue
                if (rule := RULES.find(op)) is None:
                    raise UnsupportedError("")
                if any(variables[index] > 1 for index in operator["inputs"]):
                    raise UnsupportedError("with a variable tensor that other ops use too")
                if not self._folds(op, operator):
                    self._translate(rule, operator, origin)
        found = {}
        for index in wanted:
            with self._collecting(origin := ForeignNode("TFLite", "output", self.name(index)), [index]):
                found[index] = self._read(index, "either", origin)
        return [found.get(index) or self.values[index] for index in wanted]

    def inline(self, index: int, arguments: Sequence[Value], limit: str) -> list[Value]:
        """Import another subgraph at the builder's current position, and return its results."""
        inner = Scope(self.translator, index, self, limit)
        inputs, outputs = inner.subgraph["inputs"], inner.subgraph["outputs"]
        if len(inputs) != len(arguments):
            raise ValueError(f"its subgraph takes {len(inputs)} inputs, but gets {len(arguments)}")
        inner.values = dict(zip(inputs, arguments, strict=True))
        return inner.results(inner.needed(outputs, effects=True)[0], outputs)

    def combiner(self, index: int) -> str | None:
        """The one op that a subgraph applies to its two inputs, or None if it just gives the second."""
        subgraph = item(self.translator.model["subgraphs"], index, "subgraph")
        inputs, operators, outputs = subgraph["inputs"], subgraph["operators"], subgraph["outputs"]
        if len(inputs) == 2 and outputs == inputs[1:]:
            return None
        if len(inputs) == 2 and len(operators) == 1:
            (only,) = operators
            activation = (only["builtin_options"] or {}).get("fused_activation_function", "NONE")
            if (sorted(only["inputs"]), only["outputs"], activation) == (sorted(inputs), outputs, "NONE"):
                return self.translator.op_name(only)
        raise UnsupportedError("with a function of its own")

    def _use_variable(self, op: str, operator: Record, origin: ForeignNode) -> None:
        variables, options, inputs = self.translator.variables, operator["builtin_options"], operator["inputs"]
        is_initialising = self.depths["max_call_depth"] and not self.subgraph["outputs"] and self.builder.body is None
        if op == "CALL_ONCE":
            self.inline(options["init_subgraph_index"], [], "max_call_depth")
        elif op == "VAR_HANDLE":
            key = "/".join(filter(None, (options["container"], options["shared_name"])))
            self.handles[operator["outputs"][0]] = key
            if not is_initialising:
                self.values[operator["outputs"][0]] = variables.handle(key)
        elif op == "READ_VARIABLE":
            handle = skip_identity(self.values[inputs[0]])
            self.values[operator["outputs"][0]] = self.builder.call(
                "identity", origin, variables.latest.get(handle, handle)
            )
            if not handle.stored and variables.latest:
                raise UnsupportedError("in a loop, after a variable was assigned")
        elif is_initialising:
            key = self.handles[inputs[0]]
            name = self.translator.graph.unique_name(key or "variable")
            variables.initialise(key, name, self._read(inputs[1], "either", origin))
        elif self.builder.body is not None:
            raise UnsupportedError("in a branch or a loop")
        else:
            variables.assign(skip_identity(self.values[inputs[0]]), self._read(inputs[1], "either", origin))

    @contextmanager
    def _collecting(self, origin: ForeignNode, results: Sequence[int]) -> Iterator[None]:
        """Record what is unsupported and go on with dummy results, so that one error can list it all."""
        try:
            yield
        except UnsupportedError as error:
            self.translator.unsupported.setdefault(f"{origin.op} {error}".strip(), []).append(origin.name)
            self.values |= {i: self.translator.placeholder("unsupported", origin, TensorType()) for i in results}
        except ModelFileError:
            raise
        except MALFORMED as error:
            raise self.budget.damaged(printable(f"in the {origin.op} {origin.name!r}, {reason(error)}")) from error

    def _folds(self, op: str, operator: Record) -> bool:
        """Weights that are only stored compactly become plain arrays, so that they can be trained."""
        if op not in ("DEQUANTIZE", "DENSIFY") or (source := operator["inputs"][0]) in self.values:
            return False
        is_codes = op == "DEQUANTIZE" and not is_float(dtype_of(self.tensor(source)))
        if is_codes and not (self.translator.dequantize and self._quantization(source)):
            return False
        self.folded[operator["outputs"][0]] = self.folded.get(source, source)
        return True

    def _translate(self, rule: LiteRule, operator: Record, origin: ForeignNode) -> None:
        inputs, outputs, options = list(operator["inputs"]), operator["outputs"], _options(operator, rule)
        refuse_attributes(rule.unknown(options))
        if origin.op in _HYBRID and self.tensor(outputs[0])["type"] == "FLOAT32":
            self._relabel_as_signed([index for index in inputs[1:] if index != ABSENT])
        if any(index in self.values or index in self.folded for index in outputs):
            raise ValueError("a result is defined twice")
        rounding = self._rounding(rule, operator) if rule.state and self._quantization(inputs[0]) else ()
        for position in rule.state:
            if not self._is_variable(inputs[position]):
                raise UnsupportedError("with a state that is not a variable tensor")
            inputs[position] = ABSENT
        while inputs and inputs[-1] == ABSENT:
            inputs.pop()
        bias = self._bias_quantization(rule, inputs)
        if rule.reads == "floats" and not rounding:
            self._require_scales(origin.op, [index for index in inputs if index not in (ABSENT, *bias)], outputs)
        shapes = [None if index == ABSENT else shape_of(self.tensor(index)) for index in inputs]
        dtypes = [self._dtype(index, rule.reads) for index in outputs]
        declared = shapes, [shape_of(self.tensor(index)) for index in outputs], dtypes
        b = LiteBuilder(self.builder, self.budget, origin, len(outputs), *declared, self.inline, self.combiner)
        b.rounding = () if self.translator.dequantize else rounding
        summed = self._quantization(inputs[0]) if rule.sums and not self.translator.dequantize else None
        given = {inputs[0]: summed._replace(scale=np.ones_like(summed.scale))} if summed else bias
        operands = [None if i == ABSENT else self._read(i, rule.reads, origin, given.get(i)) for i in inputs]
        results = rule(b, operands, options)
        if summed:
            results = [b("mul", each, summed.scale.item()) for each in results]
        if len(results) != len(outputs):
            raise ValueError(f"it has {len(outputs)} results, not {len(results)}")
        for index, value in zip(outputs, results, strict=True):
            if (quantization := self._quantization(index)) and rule.reads != "either":
                if not self.translator.dequantize:
                    value = value if rule.reads == "codes" else self._convert("quantize", value, quantization, origin)
                elif rule.reads == "codes":
                    value = self._convert("dequantize", value, quantization, origin)
                elif self._saturates(index, quantization, origin.op):
                    value = b("clip", value, *quantization.bounds())
            if value.node is None or value in self.translator.named:  # the rule passed a tensor through
                value = b("identity", value)
            self.translator.graph.rename(value, self.translator.free_name(self.name(index)))
            self.translator.named.add(value)
            self.values[index] = as_list(value) if self.tensor(index)["type"] == "VARIANT" else value

    def _relabel_as_signed(self, weights: Sequence[int]) -> None:
        for index in weights:
            if (tensor := self.tensor(index))["type"] == "UINT8" and (given := self._quantization(index)):
                if given.zero_point.any() or index in self.values:
                    raise UnsupportedError("of floats with uint8 weights that are computed or have a zero point")
                tensor["type"] = "INT8"
                del self.quantizations[index]

    def _rounding(self, rule: LiteRule, operator: Record) -> list[Quantization]:
        """What `LiteBuilder.rounding` holds. Only LiteRT's kernel with 16-bit gates has five intermediates."""
        tensors = (*(operator["inputs"][n] for n in rule.state), *operator["intermediates"][4:], *operator["outputs"])
        found = [given for index in tensors if (given := self._quantization(index)) and not given.scale.ndim]
        if (
            len(found) != 4
            or len(tensors) != 4
            or not all(self._quantization(i) for i in operator["inputs"] if i != ABSENT)
        ):
            raise UnsupportedError("with this kind of integer activations")
        return found

    def _saturates(self, index: int, quantization: Quantization, op: str) -> bool:
        """Whether a dequantised tensor keeps its range, into which a converter may have folded an activation.

        The last layer must be free to learn new values, so it keeps only a range that starts at 0, as a ReLU's does.
        """
        return index not in self.endings or (op not in _ENDINGS and quantization.bounds()[0] == 0)

    def _require_scales(self, op: str, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        """Refuse the tensors for which computing on floats is not what the op's integer kernel does."""
        scaled = [index for index in (*inputs, *outputs) if self._quantization(index)]
        if any(dtype_of(self.tensor(index)).itemsize > 2 for index in scaled):
            raise UnsupportedError("with codes of over 16 bits")
        if any((given := self._quantization(index)) and given.scale.ndim for index in outputs):
            raise UnsupportedError("with a result that is quantised by channel")
        plain = {*inputs[:1], *outputs} - {*scaled}
        if op in ("QUANTIZE", "DEQUANTIZE") and not all(is_float(dtype_of(self.tensor(index))) for index in plain):
            raise UnsupportedError("of integers that have no scale")
        dtypes = {dtype_of(self.tensor(index)) for index in scaled}
        mixed = scaled and any(dtype_of(self.tensor(index)) in dtypes for index in plain)
        if mixed or (scaled and op != "QUANTIZE" and set(scaled).isdisjoint(inputs)):
            raise UnsupportedError("with a scale on only some of its integer tensors")

    def _bias_quantization(self, rule: LiteRule, inputs: Sequence[int]) -> dict[int, Quantization]:
        """An integer bias is added to the sums of codes, so it has their scale, whatever it declares."""
        if rule.layer is None or len(inputs) <= rule.layer[2]:
            return {}
        x, weights, bias = (inputs[position] for position in rule.layer)
        if not (first := self._quantization(x)) or not (second := self._quantization(weights)):
            return {}
        if second.block_size:
            raise UnsupportedError("with quantised inputs and weights in blocks")
        if (dtype := dtype_of(self.tensor(bias))).kind != "i":
            raise UnsupportedError("with quantised inputs and a bias that is not")
        scale = np.asarray(first.scale * second.scale)
        return {bias: Quantization(scale, np.zeros(scale.shape, dtype), 0)}

    def _is_variable(self, index: int) -> bool:
        return bool(self.tensor(index)["is_variable"])

    def _quantization(self, index: int) -> Quantization | None:
        if index not in self.quantizations and (tensor := self.tensor(index))["type"] not in _HANDLES:
            self.quantizations[index] = quantization_of(tensor, self.translator.reader, self.subgraph["tensors"])
        return self.quantizations.get(index)

    def _as_floats(self, reads: Reads) -> bool:
        return reads == "floats" or (reads == "either" and self.translator.dequantize)

    def _dtype(self, index: int, reads: Reads) -> DType:
        if self.tensor(index)["type"] in _HANDLES:
            return FLOAT32
        if self.tensor(index)["type"] in PACKED_BITS:
            raise UnsupportedError("with activations of under 8 bits")
        return FLOAT32 if self._quantization(index) and self._as_floats(reads) else dtype_of(self.tensor(index))

    def _read(self, index: int, reads: Reads, origin: ForeignNode, given: Quantization | None = None) -> Value:
        if self._is_variable(index):
            raise UnsupportedError("with a variable tensor")
        quantization, floats = given or self._quantization(self.folded.get(index, index)), self._as_floats(reads)
        if index not in self.values:
            floats = floats or (index in self.folded and is_float(dtype_of(self.tensor(index))))
            at_once = floats and self.translator.dequantize
            value = self._constant(index, quantization if at_once else None, origin)
            convert = floats and not at_once
            return self._convert("dequantize", value, quantization, origin) if quantization and convert else value
        if quantization is None or floats == self.translator.dequantize:
            return self.values[index]
        how = "dequantize" if floats else "quantize"
        if given:
            return self._convert(how, self.values[index], given, origin)
        if index not in self.converted:
            self.converted[index] = self._convert(how, self.values[index], quantization, origin)
        return self.converted[index]

    def _convert(self, how: str, x: Value, quantization: Quantization, origin: ForeignNode) -> Value:
        layout = {"axis": quantization.axis, "block_size": quantization.block_size}
        call = functools.partial(self.builder.call, f"{how}_linear", origin, **layout)
        if quantization.zero_point.itemsize > 4:  # a 64-bit bias, which the op would cut to 32 bits
            return call(self.builder.call("cast", origin, x, FLOAT32), quantization.scale)
        return call(x, quantization.scale, quantization.zero_point)

    def _constant(self, index: int, quantization: Quantization | None, user: ForeignNode) -> Value:
        translator, source = self.translator, self.folded.get(index, index)
        widen = index in self.folded and dtype_of(self.tensor(index)) == FLOAT32
        key: tuple[Any, ...] = (self.index, source, widen, quantization and quantization.scale.tobytes())
        if (value := translator.constants.get(key)) is not None:
            # A converter merges equal constants, such as biases of zeros. Sharing them would tie them in training.
            if not is_filled(array := translator.graph.arrays[value]):
                return value
            self.budget.allocate(array.nbytes)
            key, array = (*key, len(translator.constants)), array.copy()
        elif not translator.reader.is_constant(tensor := self.tensor(source)):
            raise ValueError(f"the tensor {self.name(source)!r} is read before anything computes it")
        else:
            array = translator.reader.array(tensor)
            if quantization or widen:
                self.budget.allocate(array.size * FLOAT32.itemsize)
                array = quantization.dequantize(array) if quantization else array.astype(FLOAT32)
        name, origin = translator.free_name(self.name(source)), user._replace(op="constant", name=self.name(source))
        value = self.builder.stored(name, VariableType.CONSTANT, array, origin, inline=array.size == 1)
        return translator.constants.setdefault(key, value)


def _options(operator: Record, rule: LiteRule) -> dict[str, Any]:
    """Those of an operator's options that are not at their defaults."""
    read = rule.read_options or _read_numbers
    try:
        found = read(bytes(operator["custom_options"])) if len(operator["custom_options"]) else {}
    except (*MALFORMED, struct.error):
        raise ValueError("its custom options are damaged") from None
    for union in ("builtin_options", "builtin_options_2"):
        for name, given in (operator[union] or {}).items():
            value = tuple(given) if isinstance(given, list) else given
            if value != SCHEMA.tables[operator[f"{union}_type"]][name].default:
                found[name] = value
    return found


def _read_numbers(data: bytes) -> dict[str, Any]:
    """A FlexBuffer's map of numbers. Keys that begin with an underscore are notes for the converter."""
    given = flexbuffers.GetRoot(data).AsMap
    if len(given) > _MOST_CUSTOM_OPTIONS:
        raise ValueError
    entries = {given.Keys[n].AsKey: given.Values[n] for n in range(len(given))}
    return {
        key: each.AsBool if each.IsBool else each.AsFloat if each.IsNumeric else None
        for key, each in entries.items()
        if not key.startswith("_")
    }
