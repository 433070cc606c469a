"""The op registry, the machinery that runs and infers an op, and the ops, one family to a file."""

import importlib
import pkgutil

from sdjax.ops import families
from sdjax.ops.registry import OPS, Op

for _module in pkgutil.iter_modules(families.__path__):
    importlib.import_module(f"{families.__name__}.{_module.name}")

__all__ = ["OPS", "Op"]
