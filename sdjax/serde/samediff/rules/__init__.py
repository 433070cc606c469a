"""How to write the ops that the table cannot describe, and those where Java's kernel of the name has a defect."""

from sdjax.serde.samediff.rules import (
    elementwise,
    indexing,
    layers,
    lists,
    losses,
    products,
    reductions,
    shapes,
    windows,
)

__all__ = ["elementwise", "indexing", "layers", "lists", "losses", "products", "reductions", "shapes", "windows"]
