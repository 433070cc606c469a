"""The report of `sdjax inspect`, as plain data and as text."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from sdjax.api.display.costs import bytes_of, show_bytes
from sdjax.api.display.summary import columns
from sdjax.api.names import default_outputs
from sdjax.api.samediff import SameDiff
from sdjax.formats.registry import format_to_read
from sdjax.formats.source import as_source
from sdjax.ir.dtypes import dtype_name
from sdjax.ir.errors import SdjaxError, UnsupportedError, printable
from sdjax.ir.graph import VariableType
from sdjax.ir.origin import ForeignNode
from sdjax.ir.types import TensorType
from sdjax.ops.inference import type_of

Record = dict[str, Any]
_WEIGHTS_SHOWN = 10


def describe(sd: SameDiff) -> Record:
    graph = sd._graph
    # An op of a file may have become several nodes, and it goes by its name in that file.
    ops = dict.fromkeys(node.origin if isinstance(node.origin, ForeignNode) else node for node in graph.nodes)
    return {
        "inputs": [_tensor(v.name, v.type, v.axis_names) for v in graph.of_kind(VariableType.PLACEHOLDER)],
        "outputs": [_tensor(v.name, type_of(graph, v)) for v in default_outputs(sd)],
        "weights": [
            _tensor(v.name, v.type) | {"trainable": v.kind is VariableType.VARIABLE, "bytes": bytes_of(graph, v)}
            for v in graph.values
            if v.stored and not v.inline
        ],
        "ops": dict(Counter(op.op.removesuffix(" node") for op in ops).most_common()),
        "unsupported": [],
    }


def describe_signatures(path: str) -> Record:
    """The inputs and outputs of each signature of a SavedModel. Loading reports whatever is wrong with the file."""
    from sdjax.importers.tensorflow.files import open_model
    from sdjax.importers.tensorflow.signatures import declared_signatures

    try:
        source = as_source(path)
        is_tensorflow = format_to_read(source).name in ("tensorflow", "savedmodel")
        signatures = declared_signatures(open_model(source, None)) if is_tensorflow else {}
    except SdjaxError:
        return {}
    return {
        _text(key): {
            role: [_tensor(name, type) for name, type in types.items()]
            for role, types in zip(("inputs", "outputs"), sides, strict=True)
        }
        for key, sides in signatures.items()
    }


def describe_refused(path: str, error: UnsupportedError) -> Record:
    """Of a model that cannot be loaded. What only loading would tell is None."""
    parts = [line.strip() for line in str(error).split("\n")[1:] if line.startswith("  ")]
    listed = parts and str(error).split("\n")[0].endswith(":")
    found: Record = dict.fromkeys(("inputs", "outputs", "weights", "ops"))
    return found | (_onnx_outline(path) if listed else {}) | {"unsupported": parts if listed else [str(error)]}


def _onnx_outline(path: str) -> Record:
    """What the file declares, if it is an ONNX model."""
    import onnx
    from google.protobuf.message import DecodeError

    from sdjax.importers.onnx.tensors import read_axis_names, read_type

    def declared(info: Any) -> Record:
        try:
            return _tensor(info.name, read_type(info.type), read_axis_names(info.type))
        except SdjaxError:
            return _tensor(info.name, TensorType())

    try:
        graph = onnx.ModelProto.FromString(as_source(path).data).graph
    except (SdjaxError, DecodeError):
        return {}
    stored = {tensor.name for tensor in graph.initializer}
    found = {
        "inputs": [declared(info) for info in graph.input if info.name not in stored],
        "outputs": [declared(info) for info in graph.output],
        "ops": dict(Counter(_text(node.op_type) for node in graph.node).most_common()),
    }
    return found if graph.output else {}


def _text(name: str | bytes) -> str:
    """Protobuf gives bytes for a name that is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def _tensor(name: str, type: TensorType, axis_names: Sequence[str | None] = ()) -> Record:
    """An open size is its name, or None."""
    names = {axis: _text(name) for axis, name in enumerate(axis_names) if name}
    shape = None if type.shape is None else [names.get(axis) if n is None else n for axis, n in enumerate(type.shape)]
    kind = "map" if type.keys is not None else "sequence" if type.is_list else "tensor"
    dtype = None if type.dtype is None else dtype_name(type.dtype)
    return {"name": _text(name), "type": kind, "dtype": dtype, "shape": shape}


def as_text(found: Mapping[str, Any]) -> str:
    sections = {
        f"signature {printable(key)}" + " (described below)" * (key == found["signature"]): [
            (role[:-1], *_row(each)) for role, tensors in sides.items() for each in tensors
        ]
        for key, sides in found.get("signatures", {}).items()
    }
    sections |= {key: [_row(each) for each in found[key]] for key in ("inputs", "outputs") if found[key] is not None}
    if weights := found["weights"]:
        trainable = sum(math.prod(each["shape"]) for each in weights if each["trainable"])
        size = show_bytes(sum(each["bytes"] for each in weights))
        largest = sorted(weights, key=lambda each: -each["bytes"])[:_WEIGHTS_SHOWN]
        title = f"weights ({len(weights):,}, with {trainable:,} trainable parameters, in {size})"
        title += f", the {len(largest)} largest" if len(largest) < len(weights) else ""
        sections[title] = [(*_row(each), "trainable" if each["trainable"] else "constant") for each in largest]
    if ops := found["ops"]:
        sections[f"ops ({sum(ops.values()):,})"] = [(op, f"{number:,}") for op, number in ops.items()]
    sections["unsupported"] = [(part,) for part in found["unsupported"]]
    return "\n".join(
        f"{title}:" + ("".join(f"\n  {line}" for line in columns(rows)) or " none") for title, rows in sections.items()
    )


def _row(tensor: Record) -> tuple[str, ...]:
    sizes = ", ".join("?" if size is None else str(size) for size in tensor["shape"] or ())
    kind = "" if tensor["type"] == "tensor" else f"{tensor['type']} of "
    return tensor["name"], "any shape" if tensor["shape"] is None else f"({sizes})", f"{kind}{tensor['dtype'] or '?'}"
