"""Choosing among kernels by running them: the fastest that agrees with lax wins, and the verdict is kept on disk."""

import contextvars
import functools
import hashlib
import json
import math
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxlib.version
import numpy as np

from sdjax.ir.paths import cache_folder
from sdjax.kernels.derivatives import inexact

LAX = "lax"
Function = Callable[..., Any]  # from arrays to one array

_ROUNDS, _SECONDS = 5, 0.02
_MARGIN = 0.97  # of lax's time, so that noise does not displace it
_ERRORS = 4  # how many times lax's own error a kernel may have


class Verdict(NamedTuple):
    winner: str
    findings: dict[str, str]  # by candidate: its time, or why it was passed over

    def __str__(self) -> str:
        return f"{self.winner} won here: " + "; ".join(f"{name} {each}" for name, each in self.findings.items())


class Contest(NamedTuple):
    """Ways to compute one op for one signature. `functions` starts with that of lax."""

    description: str  # the op, its attributes and its operands' types
    functions: Mapping[str, Function]
    examples: Callable[[], Sequence[Any]]
    device: Any
    reverse: bool  # time the gradient too

    def known(self) -> Verdict | None:
        """The verdict of an earlier run, in this process or another."""
        if (path := self._path()) not in _verdicts:
            with suppress(OSError, ValueError, TypeError):
                winner, findings = json.loads(path.read_text("utf-8"))
                if winner in self.functions:
                    _verdicts[path] = Verdict(winner, dict(findings))
        return _verdicts.get(path)

    def decide(self) -> Verdict:
        if (verdict := self.known()) is not None:
            return verdict
        # A thread of its own is outside whatever JAX is tracing in this one.
        settings = jax.default_matmul_precision.value, jax.enable_x64.value
        with ThreadPoolExecutor(1) as pool:
            verdict = pool.submit(contextvars.copy_context().run, self._run, *settings).result()
        _verdicts[path := self._path()] = verdict
        with suppress(OSError):  # a read-only home only costs the next process a timing
            path.parent.mkdir(parents=True, exist_ok=True)
            (partial := path.with_suffix(f".{os.getpid()}")).write_text(json.dumps(verdict), "utf-8")
            partial.replace(path)
        return verdict

    def _path(self) -> Path:
        machine = self.device.device_kind, self.device.client.platform_version, jaxlib.version.__version__
        key = (
            _source_digest(),
            self.description,
            [*self.functions],
            self.reverse,
            jax.default_matmul_precision.value,
            machine,
        )
        return cache_folder("kernels") / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"

    def _run(self, precision: str | None, x64: bool) -> Verdict:
        times, findings = dict[str, float](), dict[str, str]()
        with (
            jax.enable_x64(x64),
            jax.default_device(self.device),
            jax.default_matmul_precision(precision),
            jax.numpy_rank_promotion("allow"),
            warnings.catch_warnings(action="ignore"),
        ):
            arrays, exact, allowed = jax.device_put(list(self.examples()), self.device), None, []
            for name, function in self.functions.items():
                try:
                    if name == LAX:
                        with jax.default_matmul_precision("highest"):
                            exact = _with_gradients(function)(*map(_widened, arrays))
                    errors = _errors((both := _with_gradients(function))(*arrays), exact)
                    if name == LAX:
                        least = _ERRORS * float(jnp.finfo(arrays[0].dtype).eps)
                        allowed = [_ERRORS * max(error, least) for error in errors]
                    if not all(error <= most for error, most in zip(errors, allowed, strict=True)):
                        findings[name] = "is wrong in its " + ("gradient" if errors[0] <= allowed[0] else "value")
                    else:
                        times[name] = _seconds(both if self.reverse else jax.jit(function), arrays)
                        findings[name] = f"{1e3 * times[name]:.3g} ms"
                except Exception as error:  # libraries refuse shapes, dtypes and devices in every way
                    findings[name] = f"failed ({type(error).__name__}: {str(error).partition(chr(10))[0][:100]})"
                if LAX not in times:  # nothing can be checked
                    return Verdict(LAX, findings)
        times[LAX] *= _MARGIN
        return Verdict(min(times, key=times.__getitem__), findings)


_verdicts: dict[Path, Verdict] = {}


@functools.cache
def _source_digest() -> str:
    """A verdict on one version of the kernels says nothing about another."""
    return hashlib.sha256(
        b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    ).hexdigest()


def _with_gradients(function: Function) -> Function:
    """A jitted function that gives the result, and the gradients of the float operands for a fixed cotangent."""

    def both(*arrays: Any) -> list[Any]:
        result, pull_back = jax.vjp(function, *arrays)
        # Small whole numbers, which every dtype holds exactly.
        cotangent = jnp.round(2 * jnp.sin(jnp.arange(result.size, dtype=np.float32))).reshape(result.shape)
        gradients = pull_back(cotangent.astype(result.dtype))
        return [result, *(gradient for gradient, x in zip(gradients, arrays, strict=True) if inexact(x))]

    return jax.jit(both)


def _widened(x: Any) -> Any:
    return x.astype(np.float32) if inexact(x) and x.dtype.itemsize < 4 else x


def _errors(found: Sequence[Any], exact: Any) -> list[float]:
    """Each array's largest error over its largest element. It is NaN if anything is."""
    pairs = [(np.asarray(x, np.float32), np.asarray(y, np.float32)) for x, y in zip(found, exact, strict=True)]
    return [float(abs(x - y).max() / max(abs(y).max(), 1e-3)) if x.shape == y.shape else math.inf for x, y in pairs]


def _seconds(function: Function, arrays: Sequence[Any]) -> float:
    """The best of a few rounds. Calls are queued, as the ops of a program are, so that dispatch hardly counts."""

    def mean(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = function(*arrays)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    mean(1)
    calls = min(math.ceil(_SECONDS / mean(1)), 100)
    return min(mean(calls) for _ in range(_ROUNDS))
