"""Writing small TFLite models, for the fuzzer and the tests."""

from typing import Any

import numpy as np

from sdjax.formats.flatbuffer import Record
from sdjax.importers.tflite.translation import OP_NAMES, SCHEMA

_NUMBERS = {name: number for number, name in OP_NAMES.items()}


def tensor(name: str, dtype: Any = "f4", shape: Any = (), scale: Any = None, zero: Any = 0, **fields: Any) -> Record:
    """None in the shape is an open size. `axis=` is that of the scales, and `data=` makes it a constant."""
    made = {"name": name, "type": np.dtype(dtype).name.upper(), "shape": [1 if n is None else n for n in shape]}
    if None in shape:
        made["shape_signature"] = [-1 if n is None else n for n in shape]
    if scale is not None:
        scales, zeros = np.broadcast_arrays(np.ravel(scale), zero)
        made["quantization"] = {"scale": scales, "zero_point": zeros, "quantized_dimension": fields.pop("axis", 0)}
    return made | fields


def constant(name: str, array: Any, dtype: Any = None, **fields: Any) -> Record:
    array = np.asarray(array, dtype)
    return tensor(name, array.dtype, array.shape, data=array.tobytes(), **fields)


def operator(op: str, inputs: Any, outputs: Any, table: str = "", **options: Any) -> Record:
    """Inputs are tensors or None. `table` names the options' table, less "Options"."""
    union = "builtin_options_2" if table.startswith("Stable") else "builtin_options"
    given = {f"{union}_type": f"{table}Options", union: options} if table else {}
    return {"op": op, "inputs": inputs, "outputs": outputs, **given}


def model(*subgraphs: tuple[Any, Any, Any], signatures: Any = (), **fields: Any) -> Record:
    """Each subgraph is its inputs, its operators and its outputs. A signature is a key, and keys for those tensors."""
    buffers: list[Record] = [{}]
    ops = list(dict.fromkeys(each["op"] for _, operators, _ in subgraphs for each in operators))
    made = [_subgraph(*each, ops, buffers) for each in subgraphs]
    numbers = [_NUMBERS.get(op, _NUMBERS["CUSTOM"]) for op in ops]
    codes = [
        {"builtin_code": n, "deprecated_builtin_code": min(n, 127), "custom_code": None if op in _NUMBERS else op}
        | {"version": 1 + (op == "BROADCAST_TO")}  # LiteRT has no version 1 of it
        for op, n in zip(ops, numbers, strict=True)
    ]
    definitions = [
        {"signature_key": key, "subgraph_index": n}
        | {
            side: [{"name": name, "tensor_index": i} for name, i in zip(keys, made[n][side], strict=True)]
            for side, keys in zip(("inputs", "outputs"), sides, strict=True)
        }
        for n, (key, *sides) in enumerate(signatures)
    ]
    parts = {"operator_codes": codes, "subgraphs": made, "buffers": buffers, "signature_defs": definitions}
    return {"version": 3, **parts, **fields}


def _subgraph(inputs: Any, operators: Any, outputs: Any, ops: list[str], buffers: list[Record]) -> Record:
    tensors: list[Record] = []
    places: dict[int, int] = {id(None): -1}

    def indices(listed: Any) -> list[int]:
        for each in listed:
            if id(each) not in places:
                places[id(each)] = len(tensors)
                tensors.append({key: value for key, value in each.items() if key != "data"})
                if "data" in each:
                    tensors[-1]["buffer"] = len(buffers)
                    buffers.append({"data": np.frombuffer(each["data"], np.uint8)})
        return [places[id(each)] for each in listed]

    ends = {"inputs": indices(inputs), "outputs": indices(outputs)}
    nodes = [
        {key: value for key, value in each.items() if key != "op"}
        | {
            "opcode_index": ops.index(each["op"]),
            "inputs": indices(each["inputs"]),
            "outputs": indices(each["outputs"]),
            "intermediates": indices(each.get("intermediates", ())),
        }
        for each in operators
    ]
    return {"tensors": tensors, "operators": nodes, **ends}


def encoded(*subgraphs: tuple[Any, Any, Any], **fields: Any) -> bytes:
    return SCHEMA.encode(model(*subgraphs, **fields))


def quantised() -> bytes:
    """relu(x @ w.T + b) in int8, between floats. The ReLU is folded into the range of `h`, which is 0 to 25.5."""
    x, y = tensor("x:0", shape=(None, 2)), tensor("y:0", shape=(None, 2))
    q, h = tensor("q", "i1", (None, 2), 0.5, 3), tensor("h", "i1", (None, 2), 0.1, -128)
    w = constant("w", [[1, 2], [-3, 4]], "i1", scale=[0.2, 0.4])
    b = constant("b", [10, -5], "i4", scale=[0.1, 0.2])
    layer = operator("FULLY_CONNECTED", [q, w, b], [h], "FullyConnected")
    operators = [operator("QUANTIZE", [x], [q]), layer, operator("DEQUANTIZE", [h], [y])]
    return encoded(([x], operators, [y]), signatures=[("serving_default", ["x"], ["y"])])


def looping() -> bytes:
    """y = x * w ** 3 if c else -x, with a float16 w of [2, 3]."""

    def state() -> list[Record]:
        return [tensor("i", "i4"), tensor("v", shape=(2,))]

    x, y, c = tensor("x", shape=(2,)), tensor("y", shape=(2,)), tensor("c", "?")
    branch = operator("IF", [c, x], [y], "If", then_subgraph_index=1, else_subgraph_index=2)
    (i, v), (j, u), going, w = state(), state(), tensor("going", "?"), tensor("wide", shape=(2,))
    loop = operator(
        "WHILE", [constant("zero", 0, "i4"), x], [j, u], "While", cond_subgraph_index=3, body_subgraph_index=4
    )
    step = [
        operator("DEQUANTIZE", [constant("w", [2, 3], "f2")], [w]),
        operator("ADD", [i, constant("one", 1, "i4")], [j], "Add"),
        operator("MUL", [v, w], [u], "Mul"),
    ]
    return encoded(
        ([x, c], [branch], [y]),
        ([x], [loop], [u]),
        ([x], [operator("NEG", [x], [y])], [y]),
        ([i, v], [operator("LESS", [i, constant("three", 3, "i4")], [going])], [going]),
        ([i, v], step, [j, u]),
    )


def sparse() -> bytes:
    """x @ w.T for w = [[0, 0, 1, 2], [3, 4, 0, 0]], which is stored in blocks of 1 by 2."""
    lists = {"array_segments": {"values": [0, 1, 2]}, "array_indices": {"values": [1, 0]}}
    columns = {"format": "SPARSE_CSR", **lists} | {f"{key}_type": "Int32Vector" for key in lists}
    sparsity = {"traversal_order": [0, 1, 2], "block_map": [1]}
    sparsity["dim_metadata"] = [{"dense_size": 2}, columns, {"dense_size": 2}]
    packed = tensor("w", shape=(2, 4), data=np.array([1, 2, 3, 4], "f4").tobytes(), sparsity=sparsity)
    x, w, y = tensor("x", shape=(1, 4)), tensor("dense", shape=(2, 4)), tensor("y", shape=(1, 2))
    layer = operator("FULLY_CONNECTED", [x, w, None], [y], "FullyConnected")
    return encoded(([x], [operator("DENSIFY", [packed], [w]), layer], [y]))


def blockwise() -> bytes:
    """x @ w.T, where each row of w has 32 codes of 1 and 32 of -2 in 4 bits, and the scales are [[1, 2], [3, 4]]."""
    x, y, scales = tensor("x", shape=(1, 64)), tensor("y", shape=(1, 2)), constant("scales", [[1, 2], [3, 4]], "f2")
    details = {"scales": 3, "zero_points": -1, "block_size": 32}
    quantization = {"details_type": "BlockwiseQuantization", "details": details}
    w = tensor("w", shape=(2, 64), type="INT4", data=(b"\x11" * 16 + b"\xee" * 16) * 2, quantization=quantization)
    layer = operator("FULLY_CONNECTED", [x, w, None], [y], "FullyConnected") | {"intermediates": [scales]}
    made = model(([x], [layer], [y]))
    made["subgraphs"][0]["operators"][0]["intermediates"] = []  # they only brought the scales into the file
    return SCHEMA.encode(made)


def convolutional() -> bytes:
    x, c, d, p = (tensor(name, shape=(None, 2, 2, 2)) for name in "xcdp")
    flat, a, b = (tensor(name, shape=(None, n)) for name, n in (("flat", 8), ("a", 4), ("b", 4)))
    k, bias = constant("k", np.arange(4).reshape(2, 1, 1, 2), "f4"), constant("bias", [0, 0], "f4")
    window = {"stride_w": 1, "stride_h": 1, "fused_activation_function": "RELU6"}
    operators = [
        operator("CONV_2D", [x, k, bias], [c], "Conv2D", **window),
        operator("DEPTHWISE_CONV_2D", [c, constant("e", [[[[1, 2]]]], "f4"), bias], [d], "DepthwiseConv2D", **window),
        operator("MAX_POOL_2D", [d], [p], "Pool2D", filter_width=2, filter_height=1, **window),
        operator("RESHAPE", [p, constant("shape", [-1, 8], "i4")], [flat]),
        operator("SPLIT", [constant("axis", 1, "i4"), flat], [a, b], "Split", num_splits=2),
    ]
    return encoded(([x], operators, [a, b]))
