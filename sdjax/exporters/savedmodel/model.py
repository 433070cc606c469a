"""A graph in inference mode as a SavedModel: one StableHLO program with symbolic sizes, and its weights."""

import copy
import os
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sdjax.api.exporting import input_specs, tracing_errors
from sdjax.api.samediff import SameDiff
from sdjax.exporters.onnx.outputs import default_outputs, named_outputs
from sdjax.exporters.savedmodel.folder import replacing_folder, require_replaceable
from sdjax.formats.source import DEFAULT_SIGNATURE
from sdjax.ir.errors import ArgumentError, SaveError, UnsupportedError
from sdjax.ir.graph import VariableType
from sdjax.ir.paths import as_path
from sdjax.ir.stored import StoredModel
from sdjax.lowering.symbolic import symbolic_sizes

_PLATFORMS = ("cpu", "cuda")
_ADVICE = "A SavedModel keeps open axes open, so give the placeholders fixed sizes, or save as ONNX"


def write(model: StoredModel, path: Any, *, outputs: Any = None) -> None:
    if hasattr(path, "write"):
        raise ArgumentError("a SavedModel is a folder, so it needs a path and not an open file.")
    require_replaceable(target := Path(os.path.abspath(as_path(path))))
    wanted = default_outputs(model) if outputs is None else named_outputs(model.graph, outputs)
    tf, jax2tf = _tensorflow()
    graph = copy.copy(model.graph)
    graph.arrays = {value: np.asarray(array) for value, array in graph.arrays.items()}
    # TensorFlow has none of sdjax's kernels, and its own XLA optimises for the machine that serves.
    sd = SameDiff._of(graph, model.seed, model.precision, {"optimize": False, "device": "cpu"})
    sd.kernels = False
    plan = sd._runtime.plan(tuple(wanted.values()))
    if unknown := [value.name for value in plan.placeholders if value.type.shape is None]:
        raise UnsupportedError(f"a SavedModel needs the rank of each input, and {unknown[0]!r} has no declared shape.")
    with jax.enable_x64(True):  # so that the signature has the graph's own dtypes
        specs = input_specs(plan, {})
        function, _ = sd.as_function(list(wanted), training=False)
        weights = [value for value in dict.fromkeys(plan.weights) if value not in plan.baked]

        def run(arrays: list[Any], feeds: list[Any], seed: Any) -> Any:
            params = {v.name: x for v, x in zip(weights, arrays, strict=True) if v.kind is VariableType.VARIABLE}
            state = {v.name: x for v, x in zip(weights, arrays, strict=True) if v.name not in params}
            baked = {v.name: graph.arrays[v] for v in plan.baked if v.kind is VariableType.VARIABLE}
            key = jax.random.key(seed) if plan.random else None
            return function(params | baked, dict(zip(specs, feeds, strict=True)), state=state, key=key)

        def new_seed() -> Any:
            return tf.random.uniform((), maxval=2**63 - 1, dtype=tf.int64) if plan.random else tf.zeros((), tf.int64)

        root = tf.Module()
        root.weights = [
            tf.Variable(graph.arrays[v], trainable=v.kind is VariableType.VARIABLE, name=_legal(v.name))
            for v in weights
        ]
        keys = [_legal(name) for name in specs]
        if len(set(keys)) < len(keys):
            raise UnsupportedError(f"the inputs' names must differ in the characters that TensorFlow allows: {keys}.")
        signature = [
            tf.TensorSpec([size if isinstance(size, int) else None for size in spec.shape], spec.dtype, key)
            for key, spec in zip(keys, specs.values(), strict=True)
        ]

        def trace(constraints: set[str], bounds: set[str]) -> Any:
            converted = jax2tf.convert(
                run,
                polymorphic_shapes=[None, [", ".join(map(str, spec.shape)) for spec in specs.values()], None],
                polymorphic_constraints=sorted(constraints),
                with_gradient=False,
                native_serialization_platforms=_PLATFORMS,
            )
            serve = tf.function(
                lambda *feeds: converted(list(root.weights), list(feeds), new_seed()),
                input_signature=signature,
                autograph=False,
            )
            with tracing_errors(specs, _ADVICE), symbolic_sizes(bounds):
                return serve.get_concrete_function()

        try:
            serving = trace(set(), bounds := set[str]())
        except UnsupportedError:
            if not bounds:
                raise
            serving = trace(bounds, set())  # as for a sequence that must fit a table of positions
        _refuse_lapack(serving)
        with replacing_folder(target) as folder:
            options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
            try:
                tf.saved_model.save(root, str(folder), {DEFAULT_SIGNATURE: serving}, options)
            except tf.errors.OpError as error:
                raise SaveError(f"cannot write {str(target)!r}: {error.message}. Nothing was changed.") from error


def _tensorflow() -> tuple[Any, Any]:
    try:
        import tensorflow
        from jax.experimental import jax2tf
    except ImportError as error:
        raise UnsupportedError('writing a SavedModel needs TensorFlow: pip install "sdjax[tensorflow]".') from error
    return tensorflow, jax2tf


def _refuse_lapack(serving: Any) -> None:
    """Such a model would be written and loaded, and fail at its first call."""
    programs = (op.get_attr("module") for op in serving.graph.get_operations() if op.type == "XlaCallModule")
    if any(re.search(rb"lapack_\w+_ffi", program) for program in programs):
        raise UnsupportedError("the graph has a matrix decomposition or solve, whose kernel TensorFlow lacks.")


def _legal(name: str) -> str:
    """The name, with "_" for each character that TensorFlow's names cannot have."""
    name = re.sub(r"[^A-Za-z0-9_./-]", "_", name)
    return name if name[0].isalnum() else f"x{name}"
