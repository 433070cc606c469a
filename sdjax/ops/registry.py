"""The table of ops. An op is one typed function, entered here by the `op` decorator."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from sdjax.ops.signature import Param, read_signature

_Rule = TypeVar("_Rule", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    rule: Callable[..., Any]
    params: dict[str, Param]
    methods: tuple[str, ...]
    host: bool
    results: int | Callable[[Mapping[str, Any]], int]

    def count_results(self, attrs: Mapping[str, Any]) -> int:
        return self.results if isinstance(self.results, int) else self.results(attrs)


OPS: dict[str, Op] = {}


def op(
    *methods: str, host: bool = False, results: int | Callable[[Mapping[str, Any]], int] = 1
) -> Callable[[_Rule], _Rule]:
    """Register a function as the op of its name, less any trailing underscore.

    The function is returned as it is, so one rule can be composed of others.

    Args:
        methods: Where users find the op: a namespace ("math"), or a namespace and another name
            ("math.max"). "sd" is `SameDiff` itself and "var" is `SDVariable`.
        host: The rule is written on `xp`, so NumPy can run it when it is part of shape arithmetic.
        results: How many tensors the rule returns, or a function of its attributes that says so.
            Unless this is 1, the rule returns a tuple.
    """

    def register(rule: _Rule) -> _Rule:
        name = rule.__name__.removesuffix("_")
        assert name not in OPS, f"two ops are named {name}"
        paths = tuple(path if "." in path else f"{path}.{name}" for path in methods)
        OPS[name] = Op(name, rule, read_signature(rule), paths, host, results)
        return rule

    return register
