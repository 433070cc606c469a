"""Checking the gradient of an imported StableHLO module against the VJP that jax2tf saved with it.

StableHLO records neither `stop_gradient` nor custom derivatives, so only the VJP can tell whether the function had
any. The graph does not follow the VJP, which would not see adapters and other edits. It differentiates its own ops,
once the two have agreed on seeded inputs.

How closely they can agree depends on the model, since rounding can flip a ReLU. So the saved VJP is also run on inputs
that are changed by a few roundings, and the difference must be of the order of what that does to it.

That costs two compilations, so it waits for the first differentiation. It runs in a second process, as this module's
`main`, since JAX is in the middle of a trace by then, and since XLA gets the file's VJP as it is.
"""

import base64
import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sdjax.importers.jax.stablehlo.builder import RULES, Block, name_of, read_type
from sdjax.importers.jax.stablehlo.bytecode import read_module
from sdjax.importers.jax.stablehlo.module import call_module
from sdjax.importers.jax.tracing import name_result, new_builder, placeholder
from sdjax.ir.dtypes import HostArray, is_float
from sdjax.ir.origin import caller

_SECONDS, _PARSER_BYTES, _ROWS = 900, 4 << 30, 4
# The range of the inputs, and the size of the cotangents. A large one shows a rule that clips.
_DRAWS = (((-2, 2), 1), ((0.05, 0.95), 1e3))
# The most that two gradients may differ by, relative to their norm, in single and in half precision.
_MOST, _MOST_IN_HALF = 5e-3, 0.1
_NUDGE = 1e-6  # a few roundings of a float32
_TRIES = 5
_FINDINGS: dict[tuple[str, tuple[bool, ...]], str] = {}


class Saved(NamedTuple):
    """A function of some arguments, and its VJP, which takes those and then a cotangent for each result."""

    module: str  # in base64
    vjp: str
    platforms: Sequence[str]
    reads: Sequence[int]  # which arguments are the module's operands, since JAX drops unused ones
    vjp_reads: Sequence[int]
    ranges: Sequence[tuple[float, float] | None]  # to draw each stored operand from


def describe(
    module: bytes, vjp: bytes, platforms: Sequence[str], reads: Any, vjp_reads: Any, arrays: Sequence[Any]
) -> str:
    """What `mismatch` needs, as text that a graph can be saved with. `arrays` has None for an operand not stored."""
    texts = [base64.b64encode(each).decode() for each in (module, vjp)]
    return json.dumps(Saved(texts[0], texts[1], platforms, reads, vjp_reads, list(map(_range, arrays))))


def _range(array: Any) -> tuple[float, float] | None:
    """One like the array's own, so that variances stay positive and activations do not blow up."""
    if array is None or not array.size or array.dtype.kind in "cO":
        return None
    sample = np.nan_to_num(np.asarray(array).flat[:4096].astype(np.float64), posinf=0, neginf=0)
    if not is_float(array.dtype):
        return sample.min(), sample.max()
    mean = sample.mean()
    spread = 1.7 * sample.std() or abs(mean) / 2 or 0.1  # a gain of zeros would hide all that lies before it
    return max(mean - spread, sample.min() / 2) if sample.min() > 0 else mean - spread, mean + spread


def mismatch(saved: str, shapes: Sequence[Sequence[Any]]) -> str:
    """Why the module's ops cannot be differentiated, for operands of these shapes. Empty if they can."""
    sizes = [[size if isinstance(size, int) else _ROWS for size in shape] for shape in shapes]
    key = saved, tuple(size > 1 for shape in sizes for size in shape)  # a short axis can hide a difference
    if key not in _FINDINGS:
        settings = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "JAX_PLATFORMS": "cpu"}
        try:
            run = subprocess.run(
                [sys.executable, "-P", "-m", __name__],
                input=f"[{saved}, {sizes}]",
                env=os.environ | settings,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            return f"checking it against the saved gradient took over {_SECONDS} s"
        if run.returncode:
            cause = run.stderr.strip().rpartition("\n")[2][:200] or f"status {run.returncode}"
            return f"it could not be checked against the saved gradient ({cause})"
        _FINDINGS[key] = json.loads(run.stdout.rpartition("\n")[2])
    return _FINDINGS[key]


def _operations(block: Block) -> Iterator[Any]:
    for operation in block["operations"]:
        yield operation
        for region in operation["regions"]:
            yield from _operations(region)


def _compiled(saved: Saved, functions: dict[str, Block]) -> tuple[Callable[..., Any], list[Any], int]:
    """The VJP as a function, the types of its operands, and the number of its results."""
    for name in {name_of(operation) for each in functions.values() for operation in _operations(each)}:
        if name in ("infeed", "outfeed", "send", "recv") or (name.startswith("@") and name not in RULES):
            raise ValueError(f"it has {name}, and custom calls and callbacks are never run")
    main, scope = functions["main"], jax.export.SymbolicScope()
    types = [read_type(text) for _, text in main["arguments"][len(saved.platforms) > 1 :]]
    texts = dict([*main["arguments"], *(result for each in main["operations"] for result in each["results"])])
    results = [read_type(texts[number]) for number in main["operations"][-1]["operands"]]

    def sizes(position: int, shape: Sequence[int | None]) -> Any:
        names = (f"size{position}_{axis}" if size is None else str(size) for axis, size in enumerate(shape))
        return jax.export.symbolic_shape(",".join(names), scope=scope) if shape else ()

    # JAX calls a module only as an `Exported`, so one with the same signature lends its description.
    platforms = ["cuda", "rocm", "tpu"][: max(len(saved.platforms) - 1, 0)]
    platforms.insert(saved.platforms.index("CPU") if "CPU" in saved.platforms else 0, "cpu")
    stand_in = jax.jit(lambda *_: [jax.numpy.zeros(sizes(n, shape), dtype) for n, (dtype, shape) in enumerate(results)])
    specs = (jax.ShapeDtypeStruct(sizes(n, t[1]), t[0]) for n, t in zip(saved.vjp_reads, types, strict=True))
    exported = dataclasses.replace(
        jax.export.export(stand_in, platforms=platforms)(*specs),
        mlir_module_serialized=base64.b64decode(saved.vjp),
        module_kept_var_idx=tuple(range(len(types))),
        uses_global_constants=True,
    )
    return jax.jit(exported.call), types, len(results)


def _compare(saved: Saved, shapes: Sequence[Sequence[int]]) -> str:
    from sdjax.api.samediff import SameDiff

    functions, module = read_module(base64.b64decode(saved.vjp), _PARSER_BYTES), base64.b64decode(saved.module)
    vjp, vjp_types, count = _compiled(saved, functions)
    types = [read_type(text) for _, text in read_module(module, _PARSER_BYTES)["main"]["arguments"]]
    types = types[len(saved.platforms) > 1 :]
    b, rng = new_builder(caller()), np.random.default_rng(0)
    operands = [placeholder(b, f"argument{n}", *each) for n, each in zip(saved.reads, types, strict=True)]
    results = call_module(b, module, operands, saved.platforms)[0]
    b.builder.graph.outputs = [name_result(b, x, f"result{n}") for n, x in enumerate(results)]
    sd = SameDiff._of(b.builder.graph, 0, "highest", {"optimize": False})
    floats = {n: x.name for n, x in zip(saved.reads, operands, strict=True) if is_float(x.type.dtype)}
    defined = (text for f in functions.values() for each in _operations(f) for _, text in each["results"])
    is_half = any(text.endswith("f16>") for text in defined)

    def draw(dtype: Any, shape: Any, within: Any, default: Any) -> HostArray:
        if is_float(dtype):
            low, high = within or default
            return np.asarray(rng.uniform(low, high, shape), dtype)
        least, most = map(int, within or (0, 2))
        return np.asarray(rng.integers(least, most, shape, endpoint=True)).astype(dtype)

    def gradients(shapes: Sequence[Any], span: Any, scale: float) -> tuple[list[Any], float]:
        """For each float argument, the imported, the saved and the nudged gradient. Then the cotangents' norm."""
        pairs = zip(saved.reads, types, shapes, saved.ranges, strict=True)
        given = {n: draw(dtype, shape, within, span) for n, (dtype, _), shape, within in pairs}
        feeds = {f"argument{n}": x for n, x in given.items()}
        outputs = sd.output(feeds)
        given |= {count + n: draw(y.dtype, y.shape, None, (-scale, scale)) for n, y in enumerate(outputs.values())}
        cotangents = {name: given[count + n] for n, name in enumerate(outputs) if is_float(outputs[name].dtype)}
        found = sd.calculate_gradients(feeds, list(floats.values()), cotangents=cotangents) if floats else {}
        reads = zip(saved.vjp_reads, vjp_types, strict=True)
        arguments = [given[n].astype(t[0]) if n in given else draw(t[0], t[1], None, span) for n, t in reads]
        both = enumerate(zip(vjp(*arguments), vjp(*(_nudged(x, rng) for x in arguments)), strict=True))
        rows = [(found[floats[n]] if n in floats else 0, *pair) for n, pair in both if is_float(pair[0].dtype)]
        return [[np.asarray(x, np.float64) for x in row] for row in rows], _norm(*cotangents.values())

    # A few rows are enough, where the module's assumptions about its shapes allow.
    few = [[min(s[0], _ROWS), *s[1:]] if t[1][:1] == (None,) else s for s, t in zip(shapes, types, strict=True)]
    finding = "the saved gradient is not finite on any of the inputs that were tried"
    for span, scale in _DRAWS:
        agreed = set[int]()
        # A flip may fall between the two gradients by chance, and then goes away with other inputs. A rule does not.
        for _ in range(_TRIES):
            try:
                rows, incoming = gradients(few, span, scale)
            except Exception:  # JAX's error for a shape assertion has no class of its own
                rows, incoming = gradients(few := list(shapes), span, scale)
            finite = [np.isfinite(expected) for _, expected, _ in rows]
            norms = [_norm(row[1][kept]) for row, kept in zip(rows, finite, strict=True)]
            # Rounding is all there is of a gradient that should be 0, as that of a key's bias.
            noise = (1e-2 if is_half else 1e-5) * (max(norms, default=0) + incoming / 10)
            for n, ((found, expected, nudged), kept) in enumerate(zip(rows, finite, strict=True)):
                difference = _norm((found - expected)[kept]) - noise
                if not difference <= (_MOST_IN_HALF if is_half else _MOST) * norms[n]:
                    return _differs(expected)
                if is_half or not difference > 10 * _norm((nudged - expected)[kept]):
                    agreed.add(n)
            if len(agreed) == len(rows):
                break
        else:
            return _differs(next(row[1] for n, row in enumerate(rows) if n not in agreed))
        finding = "" if 2 * sum(each.all() for each in finite) >= len(finite) else finding
    return finding


def _differs(gradient: HostArray) -> str:
    return f"its saved gradient for an argument of the shape {gradient.shape} is not that of its ops"


def _nudged(x: HostArray, rng: np.random.Generator) -> HostArray:
    return np.asarray(x * (1 + rng.uniform(-_NUDGE, _NUDGE, x.shape)), x.dtype) if is_float(x.dtype) else x


def _norm(*arrays: Any) -> float:
    return float(np.sqrt(sum(np.square(np.asarray(x, np.float64)).sum() for x in arrays)))


if __name__ == "__main__":
    _saved, _shapes = json.load(sys.stdin)
    with jax.enable_x64(True), np.errstate(all="ignore"):
        sys.stdout.write("\n" + json.dumps(_compare(Saved(*_saved), _shapes)))
