"""Reading Keras files and live models.

Keras fixes its back end when it is imported. So a file, or a model on another back end, is converted by a second
Python process, which hands back a native file. Only that process opens HDF5, whose library may crash.
"""

import faulthandler
import importlib.util
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sdjax.formats.limits import Budget, Limits
from sdjax.formats.native import reader, writer
from sdjax.formats.source import ModelSource, as_source
from sdjax.importers.keras.checks import OWN_CODE, check_archive, check_hdf5, reporting_damage
from sdjax.importers.keras.weights import require_model, weights_of
from sdjax.ir import errors
from sdjax.ir.errors import ModelFileError, UnsupportedError, printable
from sdjax.ir.graph import VariableType
from sdjax.ir.stored import StoredModel

_MEMBERS = ("config.json", "metadata.json", "model.weights.h5")
_SECONDS, _SECONDS_PER_BYTE = 60, 1e-6  # for HDF5's library to walk a file


def read(source: ModelSource, *, outputs: Sequence[str] | None, limits: Limits | None) -> StoredModel:
    is_hdf5 = source.head.startswith(b"\x89HDF")
    with tempfile.TemporaryDirectory() as folder:
        # A copy has the suffix that Keras goes by, and cannot change once it is checked.
        path = Path(folder, "model.h5" if is_hdf5 else "model.keras")
        with reporting_damage(source.label):
            _copy(source, path)
            budget = Budget(limits, source.label, path.stat().st_size)
            if not is_hdf5:
                check_archive(path, budget)
        return _converted(path, source.label, outputs, budget.limits)


def read_live(model: Any) -> StoredModel:
    require_model(model)
    if sys.modules["keras"].backend.backend() == "jax":
        from sdjax.importers.keras.conversion import convert

        return StoredModel(convert(model))
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model.keras"))
        result = read(ModelSource(f"the model {model.name!r}", path), outputs=None, limits=None)
    for name, (variable, _) in weights_of(model).items():  # the file records only whether a whole layer is frozen
        if not variable.trainable and (value := result.graph.get(name)):
            value.kind = VariableType.CONSTANT
    return result


def _copy(source: ModelSource, path: Path) -> None:
    if source.is_folder and source.path is not None:
        with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
            for name in _MEMBERS:
                archive.write(source.path / name, name)
    else:
        with source.open() as file, path.open("wb") as copy:
            shutil.copyfileobj(file, copy)


def _converted(path: Path, label: str, outputs: Sequence[str] | None, limits: Limits) -> StoredModel:
    if not all(map(importlib.util.find_spec, ("h5py", "keras"))):
        raise UnsupportedError("reading a Keras file needs Keras 3 and h5py. Run `pip install 'sdjax[keras]'`.")
    settings = {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    settings["HDF5_PLUGIN_PRELOAD"] = "::"  # so that a file cannot have a filter's library loaded
    result, failure = path.with_suffix(".sdjax"), path.with_suffix(".txt")
    # -P: import nothing from the working folder
    command = [sys.executable, "-P", "-m", __name__, str(path), label, json.dumps(asdict(limits))]
    run = subprocess.run(command, env=os.environ | settings, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if failure.exists():
        kind, _, text = failure.read_text("utf-8").partition("\n")
        raise getattr(errors, kind)("\n".join(map(printable, text.splitlines())))
    if run.returncode:
        last = printable(run.stderr.decode(errors="replace").strip().rpartition("\n")[2])
        raise ModelFileError(f"the process that converts {label} ended with the status {run.returncode}. {last}")
    return reader.read(as_source(result), outputs=outputs, limits=limits)


def _convert_file(path: Path, label: str, limits: Limits) -> None:
    """The work of the second process."""
    size = path.stat().st_size
    faulthandler.dump_traceback_later(_SECONDS + _SECONDS_PER_BYTE * size, exit=True)
    with reporting_damage(label):
        check_hdf5(path, Budget(limits, label, size))
    faulthandler.cancel_dump_traceback_later()

    import keras

    from sdjax.importers.keras.conversion import convert

    # Keras makes the weights that the config asks for before it looks at those in the file.
    budget, add_weight = Budget(limits, label, size), keras.Layer.add_weight

    def within_limits(layer: Any, *args: Any, **kwargs: Any) -> Any:
        shape = kwargs.get("shape", next((each for each in args if isinstance(each, tuple | list)), ()))
        budget.allocate(4 * math.prod(abs(int(each)) for each in shape or ()))
        return add_weight(layer, *args, **kwargs)

    keras.Layer.add_weight = within_limits
    try:
        model = keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:  # Keras raises every kind, and wraps ours
        budget.allocate(0)
        raise ModelFileError(f"Keras cannot load {label}: {str(error)[:1000]}\n{OWN_CODE}") from None
    try:
        writer.write(StoredModel(convert(model)), path.with_suffix(".sdjax"))
    except Exception as error:
        raise UnsupportedError(f"cannot import {label}: {str(error)[:1000]}") from None


if __name__ == "__main__":
    try:
        _convert_file(Path(sys.argv[1]), sys.argv[2], Limits(**json.loads(sys.argv[3])))
    except (ModelFileError, UnsupportedError) as error:
        Path(sys.argv[1]).with_suffix(".txt").write_text(f"{type(error).__name__}\n{error}", "utf-8", "replace")
