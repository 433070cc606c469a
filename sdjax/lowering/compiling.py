"""`jax.jit`, with a sign of life while it compiles, and a record of what it compiled for whoever asks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax

from sdjax.lowering.waiting import waiting


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """One function that was handed to XLA. Its arguments are lists of weights, feeds and the like.

    Attributes:
        name: "forward" for outputs, "backward" for gradients, "step" for a training step, and others for their parts.
        lowered: A `jax.stages.Lowered`, whose `compile()` gives XLA's own text, costs and memory use.
    """

    name: str
    jaxpr: Any
    lowered: Any

    @property
    def stablehlo(self) -> str:
        return self.lowered.as_text()

    def __repr__(self) -> str:
        return f"<Program {self.name}: {len(self.jaxpr.eqns):,} equations>"


_records: ContextVar[tuple[list[Program], ...]] = ContextVar("records", default=())


@contextmanager
def recording() -> Iterator[list[Program]]:
    """A list that gets each program that this thread compiles."""
    programs: list[Program] = []
    token = _records.set((*_records.get(), programs))
    try:
        yield programs
    finally:
        _records.reset(token)


class Jitted:
    """A jitted function that is always called with arguments of the same types."""

    __slots__ = ("__weakref__", "_function", "_ready")

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self._function, self._ready = jax.jit(function, **options), False

    def __call__(self, *arguments: Any) -> Any:
        if self._ready:
            return self._function(*arguments)
        with waiting("compiling"):
            self._record(arguments)
            results = self._function(*arguments)
        self._ready = True
        return results

    def compile(self, *arguments: Any) -> Any:
        """The executable, ahead of any call."""
        with waiting("compiling"):
            self._record(arguments)
            return self._function.lower(*arguments).compile()

    def _record(self, arguments: tuple[Any, ...]) -> None:
        if records := _records.get():
            traced = self._function.trace(*arguments)
            program = Program(traced.fun_name, traced.jaxpr, traced.lower())
            for programs in records:
                programs.append(program)
