"""The public functions that load a model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from importlib.util import find_spec
from typing import Any, Unpack

from sdjax.api import saving
from sdjax.api.options import Options
from sdjax.api.samediff import SameDiff
from sdjax.formats.limits import Limits
from sdjax.importers.foreign import ImportedNode
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.origin import caller
from sdjax.runtime.weights import to_host
from sdjax.transforms.lora import adapters_of

Strings = str | Iterable[str]


def load(
    path: Any,
    *,
    outputs: Strings | None = None,
    signature: str | None = None,
    shapes: Mapping[str, Any] | None = None,
    **options: Any,
) -> SameDiff:
    """Read a model, telling its format by its content: native, ONNX, TensorFlow, TFLite, Keras or Java SameDiff.

    The result does not depend on the file, unless `memory_map=True` is given.

    Args:
        path: The path of a file or of a SavedModel's folder, bytes, a file opened in binary mode, or a parsed proto.
            "hf://org/repo/file" downloads from the Hugging Face Hub. A folder or a repository with one model needs
            no file name.
        outputs: Read only what these tensors need, and make them the graph's outputs.
        signature: The signature of a TensorFlow SavedModel or of a TFLite model.
        shapes: New shapes for some inputs. None opens an axis that the exporter fixed, such as a batch of 1. The result
            equals the fixed model's row by row, or the load is refused with the node that stands in the way.
        options: As for `import_onnx`, `import_tensorflow` and `import_samediff`. Besides `limits` and the arguments
            of `SameDiff`, the native format takes `load_updater_state`, `memory_map`, and `updater`, for a config
            whose optax chain must be given again. A TFLite model takes `dequantize=True`, which makes its quantised
            weights trainable floats.
    """
    return saving.load(SameDiff, path, outputs=outputs, signature=signature, shapes=shapes, **options)


def import_onnx(
    path: Any,
    *,
    outputs: Strings | None = None,
    data_folder: Any = None,
    memory_map: bool = False,
    overrides: Mapping[str, Callable[..., Any]] | None = None,
    limits: Limits | None = None,
    seed: int = 0,
    precision: Any = "highest",
    **options: Unpack[Options],
) -> SameDiff:
    """Read an ONNX model. Its tensors keep their names, and its weights are trainable variables.

    Args:
        path: A path, bytes, a file opened in binary mode, or an `onnx.ModelProto`.
        outputs: Import only what these tensors need, and make them the graph's outputs.
        data_folder: Where the model's external data is, if not beside the file.
        memory_map: Map the external data instead of reading it. Its files must then not change while the graph lives.
        overrides: Functions that import some nodes, by node name or op type: see `register_importer`.
        limits: What loading may cost, for a file that needs more than the defaults.
        seed, precision, options: As for `SameDiff`, but matmuls default to full precision,
            which is what the model's own runtime gives.
    """
    return _import("onnx", **locals())


def import_tensorflow(
    path: Any,
    *,
    outputs: Strings | None = None,
    signature: str | None = None,
    inputs: Strings | Mapping[str, Any] | None = None,
    tags: Strings | None = None,
    overrides: Mapping[str, Callable[..., Any]] | None = None,
    skip: Strings | Callable[[ImportedNode], bool] | None = None,
    check_gradients: bool = True,
    limits: Limits | None = None,
    seed: int = 0,
    precision: Any = "highest",
    **options: Unpack[Options],
) -> SameDiff:
    """Read a frozen graph or a SavedModel, without TensorFlow.

    Tensors keep their names, as "a" or "a:0", and those of a signature go by its keys. Variables keep their
    trainable flag. A frozen graph's weights are constants until `convert_to_variables()`.

    A sparse input or output is "key/indices", "key/values" and "key/dense_shape", and a ragged one "key/0", "key/1"
    and so on. An input with the key of an output is "key_input". Functions are inlined, and their tensors keep their
    names, such as "functional_1/dense_1/Relu". A PlaceholderWithDefault with a constant default may be fed or left out.

    Args:
        path: A SavedModel's folder, its saved_model.pb or .pbtxt, or a folder with one numbered version. A GraphDef,
            binary or text (UTF-8 or UTF-16; a misspelt field of a node is refused). The .meta file of a checkpoint,
            with `outputs`. Also bytes, a file opened in binary mode, or TensorFlow's parsed message.
        outputs: Import only what these tensors need, and make them the graph's outputs. By default they are the
            signature's, or else the tensors that nothing reads.
        signature: The key of a SavedModel's signature; by default "serving_default", or the only one.
        inputs: Tensors to make placeholders, which cuts off whatever computes them. A dict also gives their dtypes,
            for where the file does not.
        tags: The tags of a SavedModel's graph; by default "serve", or those of the only graph.
        overrides: Functions that import some nodes, by node name or op type, like Java's TFImportOverride: see
            `register_importer`.
        skip: Nodes to leave out: names and op types, or a function that is given each node, without its inputs, like
            Java's TFOpImportFilter. An override gets None for a skipped input.
        check_gradients: An `XlaCallModule` does not record `stop_gradient` or custom derivatives, so it can be
            differentiated only if the file has a gradient for it that agrees. False differentiates its ops regardless.
        limits: What loading may cost.
        seed, precision, options: As for `SameDiff`, but matmuls default to full precision.
    """
    return _import("tensorflow", **locals())


def import_samediff(
    path: Any,
    load_updater_state: bool = True,
    *,
    outputs: Strings | None = None,
    load_training_config: bool = True,
    check_shapes: bool = False,
    limits: Limits | None = None,
    seed: int = 0,
    precision: Any = "highest",
    **options: Unpack[Options],
) -> SameDiff:
    """Read a FlatBuffers file of Java SameDiff, with its losses, its training config and its updater state.

    Args:
        path: A path, bytes, or a file opened in binary mode.
        load_updater_state: False starts the updater afresh. The counters are kept.
        outputs: Import only what these tensors need, and make them the graph's outputs. The config is left out.
        load_training_config: False leaves out the config and the updater state.
        check_shapes: Hold feeds to the sizes that the placeholders declare, which Java does not.
        limits: What the file may cost to load.
        seed, precision, options: As for `SameDiff`, but matmuls default to full precision.
    """
    return _import("samediff", **locals())


def import_jax(
    fn: Callable[..., Any],
    params: Any,
    feeds: Mapping[str, Any],
    *,
    seed: int = 0,
    precision: Any = None,
    **options: Unpack[Options],
) -> SameDiff:
    """Trace a JAX function into a graph: the inverse of `SameDiff.as_function`.

    Args:
        fn: `fn(params, feeds)` returns a dict of arrays, whose keys name the outputs.
        params: A pytree. Its float arrays become variables, named by their paths, such as "layers/0/kernel". Arrays
            that `fn` closes over become constants, and so do Flax's batch statistics.
        feeds: An example for each placeholder, by name. The first axis is left open, where `fn` allows, in those
            that have as many rows as the first.
        seed, precision, options: As for `SameDiff`.
    """
    from sdjax.importers.jax.tracing import import_function  # its rules are loaded only if they are used

    return SameDiff._of(import_function(fn, params, feeds, caller()), seed, precision, options)


def import_keras(model: Any, *, seed: int = 0, precision: Any = "highest", **options: Unpack[Options]) -> SameDiff:
    """Import a live Keras 3 model, and leave it unchanged. Tensors and weights go by their layers' names.

    `output` computes its inference mode, and `fit` its training mode. Custom layers need Keras's JAX back end.

    Args:
        seed, precision, options: As for `SameDiff`, but matmuls default to full precision.
    """
    from sdjax.importers.keras.model import read_live

    return SameDiff._of(read_live(model).graph, seed, precision, options)


def set_keras_weights(model: Any, sd: SameDiff) -> None:
    """Copy a graph's weights and running statistics into the Keras model that it came from, with adapters merged."""
    from sdjax.importers.keras.weights import assign_weights

    if adapters_of(sd._graph):
        (sd := sd.dup()).merge_lora()
    with sd._runtime.lock:
        assign_weights(model, {value.name: to_host(array) for value, array in sd._graph.arrays.items()})


def import_torch(
    module: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    limits: Limits | None = None,
    seed: int = 0,
    precision: Any = "highest",
    **options: Unpack[Options],
) -> SameDiff:
    """Import a PyTorch module, which is left unchanged. Its weights keep their names and their `requires_grad`.

    `fit` runs it in training mode and `output` in eval mode, whichever it is in now. `state_dict` is the way back.

    Args:
        module: A `torch.nn.Module`, or an `ExportedProgram`, which needs no examples.
        args, kwargs: Example inputs, as the module is called with them. Its tensors become the placeholders.
        dynamic_shapes: The open axes, as for `torch.export.export`, such as `{"ids": {0: Dim.AUTO, 1: Dim.AUTO}}`. By
            default, the first axis of each input is open, unless the module fixes it or branches on it.
        limits: What importing may cost.
        seed, precision, options: As for `SameDiff`, but matmuls default to full precision.
    """
    if missing := [name for name in ("torch", "onnxscript") if find_spec(name) is None]:
        raise UnsupportedError(f'import_torch needs {" and ".join(missing)}: pip install "sdjax[torch]".')
    from sdjax.importers.pytorch.model import read

    model = read(module, args, kwargs, dynamic_shapes, limits)
    model.seed, model.precision = seed, precision
    return saving.from_stored(SameDiff, model, options)


def _import(format: str, /, path: Any, options: Options, **named: Any) -> SameDiff:
    """Takes all the parameters of an `import_` function, whose signature is there for help and type checkers."""
    return saving.read(SameDiff, path, format, **named, **options)
