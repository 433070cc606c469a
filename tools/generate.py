"""Writes what is generated from the op registry: the stubs of the namespaces, and the op reference.

Run `make generate` after adding or changing an op. With --check, it only says whether a file is out of date.
"""

import enum
import inspect
import re
import sys
import types
import typing
from pathlib import Path

import numpy as np

from sdjax.api import namespaces
from sdjax.api.methods import methods_of
from sdjax.ops.signature import REQUIRED

ROOT = Path(__file__).resolve().parent.parent
CLASSES = {
    cls._namespace: cls for cls in vars(namespaces).values() if isinstance(cls, type) and "_namespace" in vars(cls)
}

NOTES = {
    "var": ["Methods of a variable `x`, which is the op's first operand.\n"],
    "op": ['Java\'s op names, for `sd.op("name", ...)`.\n'],
}
USED = set()
STUB_HEAD = """\
# Generated from the op registry by tools/generate.py. Do not edit.
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from numpy.typing import ArrayLike, DTypeLike

from sdjax.api.variable import SDVariable
{imports}
Operand: TypeAlias = SDVariable | ArrayLike | Sequence[Any]

class Namespace:
    def __init__(self, sd: Any) -> None: ...
"""


def spell(hint):
    """An attribute's type as callers may give it."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return " | ".join(spell(arg) for arg in args)
    if origin is tuple:
        return f"{spell(args[0])} | Sequence[{spell(args[0])}]"
    if origin is typing.Literal:
        return f"Literal{list(args)}"
    if origin is np.dtype:
        return "DTypeLike"
    if hint.__module__.startswith("sdjax"):
        USED.add(f"from {hint.__module__} import {hint.__name__}\n")
        return hint.__name__ + " | str" * issubclass(hint, enum.Enum)
    return {type(None): "None", object: "Any"}.get(hint) or hint.__name__


def annotation(param):
    if param.listed and not param.variadic:
        return "Sequence[Operand]"
    if param.operand:
        return "Operand | None" if param.default is None else "Operand"
    return spell(param.annotation) + (" | SDVariable | Sequence[Any]" if param.static else "")


def default(param):
    value = param.default
    return repr(str(value)) if isinstance(value, enum.Enum | np.dtype) else repr(value)


def parameters(op, namespace, typed):
    """The parameters of the method for `op`, as source text."""
    texts, starred = [], False
    for param in list(op.params.values())[namespace == "var" :]:
        if param.keyword_only and not starred:
            texts.append("*")
        starred |= param.keyword_only or param.variadic
        text = "*" * param.variadic + param.name + (f": {annotation(param)}" if typed else "")
        texts.append(text if param.default is REQUIRED else f"{text} = ..." if typed else f"{text}={default(param)}")
    if typed:
        name = "str | None" if op.results == 1 else "str | Sequence[str] | None"
        texts += ["*"] * (not starred) + [f"name: {name} = ..."]
    return texts


def stubs():
    lines = []
    for namespace, cls in CLASSES.items():
        base = "(Namespace)" if issubclass(cls, namespaces.Namespace) else ""
        lines.append(f'class {cls.__name__}{base}:\n    """{cls.__doc__}"""')
        for name, op in methods_of(namespace).items():
            result = "SDVariable" if op.results == 1 else "tuple[SDVariable, ...]"
            doc = inspect.getdoc(op.rule).replace("\n", "\n        ").replace("\n        \n", "\n\n")
            signature = ", ".join(["self", *parameters(op, namespace, typed=True)])
            lines.append(f'    def {name}({signature}) -> {result}:\n        """{doc}"""')
        lines.append("")
    return "\n".join([STUB_HEAD.format(imports="".join(sorted(USED))), *lines])


def description(op):
    """The op's docstring on one line, safe in a Markdown table."""
    parts = " ".join(inspect.getdoc(op.rule).split()).replace("|", "\\|").split("`")
    parts[::2] = [re.sub(r"(?<= )\*+(?= )|<", lambda match: "\\" + "\\".join(match[0]), part) for part in parts[::2]]
    return "`".join(parts)


def reference():
    lines = [
        "# Op reference\n",
        "Generated from the op registry by `make generate`. Every method also takes `name=`. An operand is a "
        "variable, an array, a list or a number. [Graphs](graphs.md) gives the rules for dtypes and shapes.",
    ]
    described = {}  # each op is described where it first appears
    for namespace in (*(each for each in CLASSES if each != "var"), "var", "op"):
        owner = {"sd": "sd", "var": "x"}.get(namespace, f"sd.{namespace}")
        lines += [f"\n## `{owner}`\n", *NOTES.get(namespace, []), "| Call | Result |", "|---|---|"]
        for name, op in methods_of(namespace).items():
            text = f"As `{described[op]}`." if op in described else description(op)
            described.setdefault(op, f'sd.op("{name}")' if namespace == "op" else f"{owner}.{name}")
            lines.append(f"| `{name}({', '.join(parameters(op, namespace, typed=False))})` | {text} |")
    return "\n".join(lines) + "\n"


def main():
    files = {ROOT / "sdjax/api/namespaces.pyi": stubs(), ROOT / "docs/ops.md": reference()}
    stale = [path for path, text in files.items() if not path.exists() or path.read_text("utf-8") != text]
    if "--check" in sys.argv:
        sys.exit(f"out of date, run `make generate`: {', '.join(path.name for path in stale)}" if stale else 0)
    for path in stale:
        path.write_text(files[path], "utf-8")


if __name__ == "__main__":
    main()
