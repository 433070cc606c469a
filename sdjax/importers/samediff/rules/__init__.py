"""How to read the ops that the table cannot describe. Where Java's kernel has a defect, so has what is built here."""

from sdjax.importers.samediff.rules import backward, elementwise, layers, reductions, shapes, tensor_arrays, windows

__all__ = ["backward", "elementwise", "layers", "reductions", "shapes", "tensor_arrays", "windows"]
