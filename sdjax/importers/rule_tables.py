"""What the tables of rules share, for every format that is read or written."""

import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
_Rule = TypeVar("_Rule")


def import_modules(package: str) -> None:
    """Import every module of a package, which registers their rules."""
    for module in pkgutil.iter_modules(sys.modules[package].__path__):
        importlib.import_module(f"{package}.{module.name}")


def registering(table: dict[str, Any], *names: str) -> Callable[[_Rule], _Rule]:
    """A decorator that enters a rule in `table` under each of the names."""

    def register(rule: _Rule) -> _Rule:
        for name in names:
            assert name not in table, f"two rules for {name}"
            table[name] = rule
        return rule

    return register


def is_attribute(signature: inspect.Signature, name: str) -> bool:
    """Whether a rule takes an attribute: its inputs go by position, and its attributes only by keyword."""
    return name in signature.parameters and signature.parameters[name].kind is inspect.Parameter.KEYWORD_ONLY


def with_attributes_of(other: Callable[..., Any]) -> Callable[[Function], Function]:
    """Declare that a rule's `**` parameter takes the attributes of `other`, so that any others are refused."""

    def declare(function: Function) -> Function:
        *own, _ = inspect.signature(function).parameters.values()
        theirs = inspect.signature(other)
        shared = [each for name, each in theirs.parameters.items() if is_attribute(theirs, name)]
        vars(function)["__signature__"] = inspect.Signature(own + shared)
        return function

    return declare
