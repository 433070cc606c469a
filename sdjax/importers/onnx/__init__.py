"""The ONNX importer. Its modules are imported on first use, because `onnx` is slow to import."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name == "backend":
        return importlib.import_module(f"{__name__}.backend")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
