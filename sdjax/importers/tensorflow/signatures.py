"""Choosing a SavedModel's signature, and finding the tensors behind its keys."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sdjax.formats.source import DEFAULT_SIGNATURE
from sdjax.importers.dataflow import Ref
from sdjax.importers.tensorflow.files import ModelFiles
from sdjax.importers.tensorflow.library import tensor_ref
from sdjax.importers.tensorflow.restoring import INIT_SIGNATURE
from sdjax.importers.tensorflow.tensors import read_shape, read_type
from sdjax.ir.errors import ArgumentError, ModelFileError, UnknownNameError, did_you_mean, listing
from sdjax.ir.types import TensorType

Keys = dict[str, Ref]


def chosen_signature(files: ModelFiles, key: str | None, outputs: Sequence[str] | None) -> tuple[Keys, Keys]:
    """The inputs and the outputs of the chosen signature, by their keys; none for a model that has no signature."""
    signatures = files.meta.signature_def
    keys = sorted(set(signatures) - {INIT_SIGNATURE})
    if key is not None and files.kind == "GraphDef":
        raise ArgumentError(f"signature= is for SavedModels, but {files.label} is a frozen graph. Use outputs=.")
    if key is None:
        if not keys and files.meta.object_graph_def.nodes:
            raise ModelFileError(
                f"{files.label} was saved with no signature. Save it again with "
                "tf.saved_model.save(model, folder, signatures=function), or with model.export(folder) in Keras."
            )
        having = [each for each in keys if outputs and all(name in signatures[each].outputs for name in outputs)]
        choices = [DEFAULT_SIGNATURE] if DEFAULT_SIGNATURE in keys else having or keys
        nodes = {node.name for node in files.meta.graph_def.node}
        if not keys or (len(choices) > 1 and outputs and all(tensor_ref(name)[0] in nodes for name in outputs)):
            return {}, {}
        if len(choices) > 1:
            raise ArgumentError(f"{files.label} has the signatures {listing(keys, 20)}. Choose one with signature=.")
        key = choices[0]
    if key not in keys:
        hint = did_you_mean(str(key), keys) or f" It has {listing(keys, 20)}."
        raise UnknownNameError(f"{files.label} has no signature {key!r}.{hint}")
    return _tensors(signatures[key].inputs), _tensors(signatures[key].outputs)


def declared_signatures(files: ModelFiles) -> dict[str, tuple[dict[str, TensorType], ...]]:
    """Each signature's inputs and outputs, with their types as the file states them."""

    def types(infos: Mapping[str, Any]) -> dict[str, TensorType]:
        dtypes = {key: read_type(info.dtype) for key, info in sorted(infos.items())}
        return {
            key: TensorType(dtype if isinstance(dtype, np.dtype) else None, read_shape(infos[key].tensor_shape))
            for key, dtype in dtypes.items()
        }

    signatures = sorted(files.meta.signature_def.items())
    return {key: (types(each.inputs), types(each.outputs)) for key, each in signatures if key != INIT_SIGNATURE}


def _tensors(infos: Mapping[str, Any]) -> Keys:
    """The tensors by key. A sparse or ragged one is its parts, as "key/values"."""
    found: dict[str, str] = {}
    for key, info in sorted(infos.items()):
        if info.HasField("coo_sparse"):
            parts = ("indices", "values", "dense_shape")
            found |= {f"{key}/{part}": getattr(info.coo_sparse, f"{part}_tensor_name") for part in parts}
        else:
            found |= {f"{key}/{n}": part.name for n, part in enumerate(info.composite_tensor.components)} or {
                key: info.name
            }
    return {key: tensor_ref(name) for key, name in found.items()}
