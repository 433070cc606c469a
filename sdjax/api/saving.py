"""Saving and loading a `SameDiff` through the registry of formats, and its weights alone.

Loading takes the class to instantiate, so that `SameDiff.load` and `sdjax.load` share it without an import cycle.
"""

from __future__ import annotations

import copy
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from sdjax.api.names import SD, Names, flatten_names, name_of
from sdjax.api.options import Options, options_of
from sdjax.api.overrides import read_overrides
from sdjax.api.training import restore_training, stored_training
from sdjax.formats.registry import (
    FORMATS,
    Format,
    alternatives,
    find_source,
    format_to_read,
    format_to_write,
    require_weights_suffix,
)
from sdjax.formats.safetensors import is_required, is_saved, read_weights, write_weights
from sdjax.importers.foreign import as_names
from sdjax.ir.dtypes import HostArray, is_float
from sdjax.ir.errors import ArgumentError, ModelFileError, UnknownNameError, did_you_mean, listing
from sdjax.ir.graph import Graph, Value, VariableType
from sdjax.ir.origin import ForeignNode
from sdjax.ir.stored import StoredModel
from sdjax.runtime.feeds import prepare
from sdjax.runtime.progress import show_progress
from sdjax.runtime.sharding import Streamed, is_split
from sdjax.runtime.weights import to_host
from sdjax.train.optimizer import matching
from sdjax.transforms.lora import adapters_of, merged_weights
from sdjax.transforms.paths import select
from sdjax.transforms.state_dict import recorded_state

if TYPE_CHECKING:
    from sdjax.api.samediff import SameDiff


def save(
    sd: SameDiff, path: Any, save_updater_state: bool = True, *, format: str | None = None, **options: Any
) -> None:
    """Write the graph and its weights. The write is atomic: an existing file stays until the new one is complete.

    Args:
        path: A path or a binary file. The suffix .onnx means ONNX, and .fb Java's format. That of a format which
            sdjax cannot write is refused, and any other means the native one.
        save_updater_state: The native and Java formats keep the training config and its counters, and with
            this the updater's state, so that `fit` resumes where it stopped.
        format: "native", "onnx", "samediff" or "savedmodel", where the suffix does not tell. A SavedModel is a folder,
            and needs TensorFlow.
        options: For ONNX: `outputs`, `opset` and `external_data`. For Java: `outputs` and `save_training_config`.
            For a SavedModel: `outputs`.
    """
    chosen = format_to_write(path, format)
    _require_options(options, chosen, lambda other: other.write_options)
    if not isinstance(save_updater_state, bool):
        raise ArgumentError(f"save_updater_state must be True or False, not {save_updater_state!r}.")
    if options.get("outputs") is not None:
        options["outputs"] = [name_of(sd._graph, each) for each in flatten_names(options["outputs"])]
    assert chosen.write is not None
    with sd._runtime.lock:
        model = to_stored(sd, save_updater_state and chosen.stores_training, streamed=chosen.name == "native")
        chosen.write(model, path, **options)


def read(cls: type[SD], path: Any, format: str | None, /, **options: Any) -> SD:
    """Load a model of the named format, or of the one that its content shows."""
    source = find_source(path, format)
    chosen = format_to_read(source, format)
    if not chosen.stores_training:
        options.pop("load_updater_state", None)  # which `SameDiff.load` passes for any file
    _require_options(options, chosen, _read_options)
    settings = cast(Options, {name: options.pop(name) for name in Options.__annotations__ if name in options})
    replaced = {name: options.pop(name) for name in ("seed", "precision") if name in options}
    outputs, limits, updater = (options.pop(name, None) for name in ("outputs", "limits", "updater"))
    if outputs is not None and not (outputs := as_names(outputs, "outputs")):
        raise ArgumentError("outputs= must name at least one tensor.")
    if "overrides" in chosen.read_options:
        options["overrides"] = read_overrides(cls, chosen.name, options.get("overrides"))
    if (shapes := options.pop("shapes", None)) and "check_shapes" in chosen.read_options:
        options.setdefault("check_shapes", True)  # or the sizes that the file fixes would be unknown
    assert chosen.read is not None
    try:
        with show_progress("loading"):
            model = chosen.read(source, outputs=outputs, limits=limits, **options)
    except MemoryError as error:  # a damaged size can be within the limits and still not fit
        raise ModelFileError(f"{source.label} needs more memory than there is, or is damaged. {error}") from None
    if shapes is not None:
        from sdjax.transforms.batch.opening import set_input_shapes

        set_input_shapes(model, shapes)
    model.seed = model.seed if replaced.get("seed") is None else replaced["seed"]
    model.precision = replaced.get("precision", model.precision)
    sd = from_stored(cls, model, settings)
    if updater is not None:
        if sd.training_config is None:
            raise ArgumentError(f"updater= goes into a saved training config, but {source.label} has none.")
        sd.training_config.updater = updater
    return sd


def _read_options(format: Format) -> list[str]:
    training = ("load_updater_state", "updater") if format.stores_training else ()
    common = ("outputs", "shapes", "limits", "seed", "precision")
    return [*format.read_options, *training, *common, *Options.__annotations__]


def _require_options(given: Iterable[str], format: Format, taken_by: Callable[[Format], Sequence[str]]) -> None:
    known = taken_by(format)
    for name in sorted(set(given) - set(known)):
        others = [each.title for each in FORMATS if name in taken_by(each)]
        hint = f" It is for {alternatives(others)}." if others else did_you_mean(name, known)
        raise ArgumentError(f"{name}= does not apply to {format.title}.{hint}")


def load(cls: type[SameDiff], /, path: Any, load_updater_state: bool = True, **options: Any) -> SameDiff:
    """`sdjax.load`, under Java's name."""
    if options.get("signature") is None:
        options.pop("signature", None)
    return read(cls, path, None, load_updater_state=load_updater_state, **options)


def import_frozen_tf(cls: type[SameDiff], /, path: Any, **options: Any) -> SameDiff:
    """`sdjax.import_tensorflow`, under Java's name."""
    return read(cls, path, "tensorflow", **options)


def as_flat_buffers(sd: SameDiff, save_updater_state: bool = True, *, format: str = "native") -> bytes:
    """What `save` would write."""
    sd.save(file := io.BytesIO(), save_updater_state, format=format)
    return file.getvalue()


def as_flat_file(sd: SameDiff, path: Any, save_updater_state: bool = True) -> None:
    """Write Java's format."""
    sd.save(path, save_updater_state, format="samediff")


def state_dict(sd: SameDiff) -> dict[str, HostArray]:
    """Copies of the weights as NumPy arrays, under the source's names and in its layouts, with adapters merged.

    After `import_torch` these are exactly the entries of the module's own state dict, with float32 for bfloat16.
    Otherwise they are the variables and the named constants. An adapter of quantised weights cannot be merged, so its
    factors are entries too.
    """
    graph = sd._graph
    with sd._runtime.lock:
        if (entries := recorded_state(graph)) is not None:
            arrays = _merged(graph, entries)
            return {name: x.astype(np.float32) if _is_foreign_float(x) else x for name, x in arrays.items()}
        return _merged(graph, {v.name: v for v in _unmerged(graph) if is_required(v) or v.role == "weight"})


def _is_foreign_float(array: HostArray) -> bool:
    """Whether it is bfloat16 or a float8, which `torch.tensor` cannot read."""
    return is_float(array.dtype) and not np.issubdtype(array.dtype, np.floating)


def _unmerged(graph: Graph) -> list[Value]:
    """The stored tensors, but for the factors that merging removes."""
    factors = {value for node in adapters_of(graph).values() for value in node.inputs[1:]}
    return [value for value in graph.values if is_saved(value) and value not in factors]


def _merged(graph: Graph, entries: Mapping[str, Value]) -> dict[str, HostArray]:
    adapters = adapters_of(graph)
    return {
        name: np.array(merged_weights(graph, adapters[value]) if value in adapters else to_host(graph.arrays[value]))
        for name, value in entries.items()
    }


def _with_additions(graph: Graph, entries: Mapping[str, Value]) -> dict[str, Value]:
    """A source's state dict, and what has been added to the graph since, such as a new head."""
    imported = set(entries.values())
    added = (v for v in _unmerged(graph) if v not in imported and not isinstance(v.origin, ForeignNode))
    return {**entries, **{value.name: value for value in added if is_required(value)}}


def save_weights(sd: SameDiff, path: Any, names: Names | None = None) -> None:
    """Write stored tensors to a safetensors file, by name.

    Args:
        names: Names or patterns. By default, all variables and constants, except strings and scalars that have
            no name of their own. After `import_torch`, the default is `state_dict()` and any weights added since.
    """
    require_weights_suffix(path)
    with sd._runtime.lock:
        if names is None and (entries := recorded_state(sd._graph)) is not None:
            write_weights(_merged(sd._graph, _with_additions(sd._graph, entries)), path)
            return
        values = filter(is_saved, sd._graph.values) if names is None else _matching(sd, names)
        write_weights({value.name: to_host(sd._graph.arrays[value]) for value in values}, path)


def load_weights(sd: SameDiff, path: Any, *, strict: bool = True) -> list[str]:
    """Set stored tensors from a safetensors file or a dict, all or none, and return their names.

    A PyTorch checkpoint also fits an ONNX export of its module, as far as the file says what became of each weight.

    Args:
        strict: Refuse a name that is no stored tensor's, and a file that lacks a variable or a named
            constant, such as batch-norm statistics or a scale. Shapes and axes may be absent.
    """
    graph = sd._graph
    arrays = (
        {name_of(graph, k): _plain(x) for k, x in path.items()} if isinstance(path, Mapping) else read_weights(path)
    )
    entries = recorded_state(graph)
    named = {name: (entries or {}).get(name) or graph.get(name) for name in arrays}
    found = {value: arrays[name] for name, value in named.items() if value and value.stored}
    unknown = [name for name, value in named.items() if value not in found]
    required: Iterable[Value] = filter(is_required, graph.values)
    if unknown and entries is None and "onnx" in graph.attachments:  # it may be the checkpoint of an exported module
        from sdjax.exporters.onnx.source import Source
        from sdjax.importers.onnx.checkpoints import fit_checkpoint

        fitted, used = fit_checkpoint(graph, Source(graph).model, arrays)
        found, unknown = found | fitted, [name for name in unknown if name not in used]
        if used:  # which lacks the constants that the exporter made
            required = [
                v for v in required if v.kind is VariableType.VARIABLE or v.role == "weight" or "running_" in v.name
            ]
    if unknown and (strict or not found):
        hint = did_you_mean(unknown[0], (value.name for value in graph.arrays))
        advice = " With strict=False they are left out." if found else ""
        raise UnknownNameError(f"the graph stores nothing named {listing(unknown)}.{hint}{advice}")
    if strict and entries is not None:
        required = dict.fromkeys(_with_additions(graph, entries).values())
        for node in adapters_of(graph).values():
            if found.keys().isdisjoint(factors := node.inputs[1:]):  # the weights include it, so it starts afresh
                zeroed = next((value for value in factors if value.name.endswith("lora_b")), factors[1])
                found[zeroed] = np.zeros_like(to_host(graph.arrays[zeroed]))
            else:
                required = [*required, *factors]
    if strict and (absent := [value.name for value in required if value not in found]):
        raise UnknownNameError(f"the weights lack {listing(absent)}. With strict=False, these keep their values.")
    prepared = {value: prepare(value, value.type, array, "the new value") for value, array in found.items()}
    with sd._runtime.lock:
        for value, array in prepared.items():
            # A scalar that is written stops being compiled in, which would slow the model for nothing.
            if not (value.inline and to_host(array).tobytes() == to_host(graph.arrays[value]).tobytes()):
                sd._runtime.weights.write(value, array)
    return [value.name for value in prepared]


def _plain(x: Any) -> Any:
    """NumPy cannot read a PyTorch tensor that has a gradient, is on a GPU, or is bfloat16."""
    if not type(x).__module__.startswith("torch"):
        return x
    x = x.detach().cpu()
    return (x.float() if x.is_floating_point() and x.element_size() < 4 else x).numpy()


def _matching(sd: SameDiff, names: Names) -> list[Value]:
    graph, found = sd._graph, list[Value]()
    scalars = [value for value in graph.values if value.inline and is_saved(value)]  # which `select` leaves out
    for pattern in (name_of(graph, name) for name in flatten_names(names)):
        named = [] if graph.get(pattern) else [value for value in scalars if fnmatchcase(value.name, pattern)]
        found += [*select(graph, [pattern]), *named] if named else matching(graph, pattern, "names")
    return list(dict.fromkeys(found))


def to_stored(
    sd: SameDiff, with_state: bool = True, seen: dict[int, StoredModel] | None = None, *, streamed: bool = False
) -> StoredModel:
    """The graph as writers take it. Its arrays are valid only while the caller holds the lock.

    Args:
        streamed: The writer takes each array through `np.asarray`, so sharded ones need not be gathered until then.
    """
    seen = {} if seen is None else seen
    if id(sd) in seen:
        return seen[id(sd)]
    runtime, graph = sd._runtime, sd._graph
    if runtime.weights.layout is not None:
        graph, read = copy.copy(graph), Streamed if streamed else to_host
        graph.arrays = {value: read(array) if is_split(array) else array for value, array in graph.arrays.items()}
    model = seen[id(sd)] = StoredModel(graph, sd.seed, runtime.draws, runtime.options.precision, shared=sd._shared)
    model.functions = {
        name: to_stored(function, with_state, seen, streamed=streamed) for name, function in sd._functions.items()
    }
    model.training = stored_training(sd, with_state)
    if model.training and model.training.state and not streamed:
        model.training.state = {path: np.asarray(leaf) for path, leaf in model.training.state.items()}
    return model


def from_stored(cls: type[SD], model: StoredModel, options: Options, seen: dict[int, Any] | None = None) -> SD:
    """The `SameDiff` for what a reader returned. `seen` has the sub-functions so far, which may be shared."""
    seen = {} if seen is None else seen
    if id(model) not in seen:
        sd = seen[id(model)] = cls._of(model.graph, model.seed, model.precision, options)
        sd._runtime.draws, sd._shared = model.draws, dict(model.shared)
        sd._functions = {name: from_stored(cls, each, options_of(sd), seen) for name, each in model.functions.items()}
        if model.training is not None:
            restore_training(sd, model.training)
    return seen[id(model)]
