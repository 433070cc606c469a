"""Reading StableHLO's bytecode into plain data.

MLIR's parser is native code that was not written for damaged input, and may crash, hang or ask for any amount of
memory. So this file also runs as a script, which imports nothing of sdjax, and only that process meets the parser.

A block is `{"arguments", "operations"}`, and its last operation gives its results. An operation is `{"name",
"operands", "results", "attributes", "regions"}`. Operands are numbers, and an argument or a result is `[number, type]`.
"""

import base64
import contextlib
import json
import os
import subprocess
import sys
from typing import Any

import numpy as np

_SECONDS, _SECONDS_PER_BYTE = 60, 1e-5
_STRUCTURES = {
    "dot": "DotDimensionNumbers",
    "conv": "ConvDimensionNumbers",
    "gather": "GatherDimensionNumbers",
    "scatter": "ScatterDimensionNumbers",
}


def read_module(data: bytes, memory: int) -> dict[str, Any]:
    """The module's functions by name, as blocks. Raises ValueError if it is damaged, or needs over `memory` bytes."""
    command = [sys.executable, "-P", __file__, str(memory)]  # -P: import nothing from this folder
    settings = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    limit = _SECONDS + _SECONDS_PER_BYTE * len(data)
    try:
        run = subprocess.run(
            command, input=data, env=os.environ | settings, capture_output=True, timeout=limit, check=False
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"reading its StableHLO took over {limit:.0f} s") from None
    if run.returncode:
        cause = run.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200] or f"status {run.returncode}"
        raise ValueError(f"its StableHLO is damaged, too large for max_expansion, or newer than jaxlib ({cause})")
    return dict(json.loads(run.stdout))


def _attribute(attribute: Any) -> Any:
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import stablehlo

    if isinstance(attribute, ir.DenseElementsAttr):
        with contextlib.suppress(TypeError, ValueError):  # NumPy lacks the dtype
            if not attribute.is_splat:
                return {"type": str(attribute.type), "bytes": base64.b64encode(np.array(attribute).tobytes()).decode()}
        return {"type": str(attribute.type), "text": str(attribute).removeprefix("dense<").partition(">")[0]}
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
        return list(attribute)
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FlatSymbolRefAttr):
        return attribute.value
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes.decode(errors="replace")
    if isinstance(attribute, ir.ArrayAttr):
        return [_attribute(each) for each in attribute]
    if isinstance(attribute, ir.DictAttr):
        return _attributes(attribute)
    text = str(attribute)
    if kind := _STRUCTURES.get(text.removeprefix("#stablehlo.").partition("<")[0]):
        numbers = getattr(stablehlo, kind)(attribute)
        return {key: getattr(numbers, key) for key, each in vars(type(numbers)).items() if isinstance(each, property)}
    return text.removesuffix(">").rpartition(" ")[2] if text.startswith("#stablehlo<") else text


def _block(block: Any, numbers: dict[Any, int]) -> dict[str, Any]:
    def defined(values: Any) -> list[Any]:
        return [[numbers.setdefault(value, len(numbers)), str(value.type)] for value in values]

    arguments = defined(block.arguments)
    operations = [
        {
            "name": op.name,
            "operands": [numbers[value] for value in op.operands],
            "regions": [_block(region.blocks[0], numbers) for region in op.regions],
            "results": defined(op.results),
            "attributes": _attributes(op.attributes),
        }
        for op in (each.operation for each in block.operations)
    ]
    return {"arguments": arguments, "operations": operations}


def _attributes(attributes: Any) -> dict[str, Any]:
    named = (attributes[position] for position in range(len(attributes)))
    return {each.name: _attribute(each.attr) for each in named}


def _main(memory: int) -> None:
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import sdy, stablehlo

    with contextlib.suppress(ImportError, ValueError, OSError, OverflowError):  # not every system has these limits
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    with ir.Context() as context:
        context.enable_multithreading(False)
        stablehlo.register_dialect(context)
        sdy.register_dialect(context)
        module = stablehlo.deserialize_portable_artifact(context, sys.stdin.buffer.read())
        module.operation.verify()
        functions = [each.operation for each in module.body.operations if each.operation.name == "func.func"]
        found = {_attribute(op.attributes["sym_name"]): _block(op.regions[0].blocks[0], {}) for op in functions}
    sys.stdout.write(json.dumps(found))


if __name__ == "__main__":
    _main(int(sys.argv[1]))
