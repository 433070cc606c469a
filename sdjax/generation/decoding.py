"""Running a decoder over a cache that stays on the device.

A program is traced for one sequence, and mapped over the batch. So each row has its own length and no padding before
it, and gives what it would give alone.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sdjax.generation.sampling import Sampling, choose
from sdjax.ir.dtypes import HostArray
from sdjax.ir.errors import NonFiniteError, OutOfRangeError, UnsupportedError, listing
from sdjax.ir.graph import Value
from sdjax.lowering.checks import PackedChecks, verify
from sdjax.lowering.decoders.bounded import Bounded, LengthError
from sdjax.lowering.decoders.layers import Layers, find_stretches
from sdjax.lowering.decoders.wiring import Pass, Role, Wiring
from sdjax.lowering.frame import Frame
from sdjax.lowering.interpreter import evaluate
from sdjax.lowering.options import CompileOptions
from sdjax.lowering.plan import KEY, Plan, Step
from sdjax.runtime.executable import Executable, StatefulExecutable, Weights, compile_function
from sdjax.runtime.runtime import Runtime

CHUNK = 256  # tokens of a prompt that are read at once
_LEAST_CHUNK, _LEAST_CAPACITY = 16, 128

Rows = Sequence[Sequence[int]]


class Chunk(NamedTuple):
    """The tokens of one call. Each array has the batch as its first axis."""

    tokens: Any  # a short row repeats its last token, which no earlier one attends to
    start: Any  # how many tokens come before them
    last: Any  # the index of the last real one
    targets: Any = None  # for scoring: the token that follows each


class Pending(NamedTuple):
    """The results of a call, which may still be running."""

    results: Any  # tokens [batch, 1], or scores
    is_sound: Any
    checks: PackedChecks
    earlier: Sequence[Any] = ()  # those of the prompt's other chunks


def power_of_two(size: int, least: int = _LEAST_CHUNK) -> int:
    return max(least, 1 << (size - 1).bit_length())


def capacity_for(length: int) -> int:
    """Four sizes to each doubling: without the native kernels a step reads the whole cache, and each size compiles."""
    unit = max(_LEAST_CAPACITY, power_of_two(length) // 8)
    return -(-length // unit) * unit


class Session:
    """The cache of one batch, for sequences of up to `length` tokens.

    Args:
        context: The most that the cache may be rounded up to.
        sources: What an encoder gave, with the batch as a new first axis.
        single: Whether the pass with a cache is right only for one token at a time.
    """

    def __init__(
        self,
        runtime: Runtime,
        wiring: Wiring,
        batch: int,
        length: int,
        context: int | None,
        sources: Mapping[Value, Any],
        single: bool,
    ) -> None:
        self.runtime, self.wiring, self.batch, self.length = runtime, wiring, batch, length
        self.context = context or 1 << 30
        self.capacity = min(capacity_for(length), self.context)
        self.single = single or wiring.first is not None or wiring.fixed_steps == 1
        self._sources = list(sources)
        self._given = runtime.weights.place([x if batch > 1 else x[0] for x in sources.values()])
        self._running: StatefulExecutable | None = None
        self._cache: list[Any] = []  # if it is made before the first call
        if wiring.caches and wiring.fixed_steps not in (None, 1):
            raise UnsupportedError(f"the decoder takes exactly {wiring.fixed_steps} tokens, so it cannot add one.")

    def read(self, rows: Rows, sampling: Sampling) -> Pending:
        """Fill the cache with `rows`, and choose the token after each."""
        *earlier, (_, tokens) = self._in_chunks(rows, sampling)
        return tokens._replace(earlier=[each for _, each in earlier])

    def expect_advance(self, sampling: Sampling) -> None:
        """Start compiling `advance`, which then goes on beside the tracing of `read`."""
        if self.runtime.weights.layout:  # there the program follows the shardings of the real arguments
            return
        zeros, chunk = np.zeros(self.batch, np.int32), np.zeros((self.batch, 1), np.int32)
        with self.runtime.lock:
            self._cache = self._empty_cache()
            self._executable(self.wiring.step, self._cache, Chunk(chunk, zeros, zeros), sampling, ahead=True)

    def advance(self, last: Pending, starts: Sequence[int], sampling: Sampling) -> Pending:
        """Add the tokens that the last call chose, which follow `starts` others. Nothing waits for the device."""
        chunk = Chunk(last.results, _int32(starts), np.zeros(len(starts), np.int32))
        return self._call(self.wiring.step, chunk, sampling)

    def wait(self, pending: Pending) -> HostArray:
        for each in (*pending.earlier, pending):
            if not np.asarray(each.is_sound):
                self._explain(each.checks)
        return np.asarray(pending.results)

    def score(self, rows: Rows) -> list[HostArray]:
        """The log-probability of each token but the first."""
        found = [np.zeros(len(row) - 1, np.float32) for row in rows]
        for chunk, scores in self._in_chunks([row[:-1] for row in rows], None, [row[1:] for row in rows]):
            for row, start, last, part in zip(found, chunk.start, chunk.last, self.wait(scores), strict=True):
                row[start : start + last + 1] = part[: last + 1]
        return found

    def _in_chunks(
        self, rows: Rows, sampling: Sampling | None, targets: Rows | None = None
    ) -> Iterator[tuple[Chunk, Pending]]:
        """A row's last chunk overlaps the one before, so it is full. A row that is done reads that chunk again."""
        wiring, longest = self.wiring, max(map(len, rows))
        way = wiring.first if wiring.first and not (self._sources and wiring.caches) else wiring.step
        if not wiring.caches:  # sizes grow fourfold, since each new token reads them all again
            size = next(size for n in range(16) if (size := 32 << 2 * n) >= longest)
            steps = wiring.fixed_steps or (longest if wiring.mixes_positions else min(size, self.context))
        elif way is wiring.step and self.single:
            steps = 1
        elif wiring.mixes_positions:
            steps = longest
        else:
            steps = min(power_of_two(longest), self.capacity, CHUNK if way is wiring.step else self.capacity)
        for offset in range(0, longest, steps):
            starts = _int32([min(offset, max(len(row) - steps, 0)) for row in rows])
            places = [np.minimum(np.arange(at, at + steps), len(row) - 1) for at, row in zip(starts, rows, strict=True)]
            tokens, following = (
                each and _int32([np.take(*pair) for pair in zip(each, places, strict=True)]) for each in (rows, targets)
            )
            chunk = Chunk(tokens, starts, _int32([each[-1] - each[0] for each in places]), following)
            yield chunk, self._call(way, chunk, sampling)

    def _call(self, way: Pass, chunk: Chunk, sampling: Sampling | None) -> Pending:
        runtime = self.runtime
        with runtime.lock:
            state = self._running.state if self._running else self._cache or self._empty_cache()
            plan, executable = self._executable(way, state, chunk, sampling)
            weights = runtime.weights.on_device(plan.weights, released=executable.derived is not None)
            self._running = StatefulExecutable(executable, weights, state)
            return Pending(*self._running(self._given, chunk, sampling))

    def _executable(
        self, way: Pass, state: list[Any], chunk: Chunk, sampling: Sampling | None, ahead: bool = False
    ) -> tuple[Plan, Executable]:
        runtime, arguments = self.runtime, (self._given, chunk, sampling)
        plan, options = runtime.plan((way.logits, *way.presents)), runtime.options_for(False)
        leaves, structure = jax.tree.flatten(arguments)
        key = (_decode, plan, options, self.capacity, structure, *(leaf.shape for leaf in leaves))
        if (executable := runtime.cache.find(key)) is None:
            decode = _decode(partial(_one_row, self.wiring, way, plan, options, self.capacity, self._sources))
            weights = runtime.weights.on_device(plan.weights, released=True)
            stored = Weights(plan.weights, runtime.derived, runtime.weights)
            layout = runtime.weights.layout
            shardings = layout and ([x.sharding for x in state], layout.sharding(None))
            with runtime.on_device():
                executable = compile_function(
                    decode,
                    (weights, state, *arguments),
                    options,
                    stored,
                    donate=(1,),
                    out_shardings=shardings,
                    ahead=ahead,
                )
            runtime.cache.add(key, executable)
        return plan, executable

    def _empty_cache(self) -> list[Any]:
        batch = (self.batch,) * (self.batch > 1)
        shapes = [(batch + cache.sized(self.capacity), cache.past.type.dtype) for cache in self.wiring.caches]
        cache, store = [np.zeros(*each) for each in shapes], self.runtime.weights
        return [*map(store.layout.place_rows, cache)] if store.layout and batch else store.place(cache)

    def _explain(self, checks: PackedChecks) -> None:
        for table in () if checks.extremes is None else np.asarray(checks.extremes).reshape(self.batch, -1, 2):
            try:
                verify(replace(checks, extremes=table), {})
            except OutOfRangeError as error:
                raise OutOfRangeError(f"the text seems to be longer than the model's context: {error}") from None
        raise NonFiniteError("the model's logits are NaN or infinite, so there is no next token.")


def _decode(one_row: Callable[..., Any]) -> Callable[..., Any]:
    def decode(weights: list[Any], state: list[Any], given: list[Any], chunk: Chunk, sampling: Sampling | None) -> Any:
        if len(chunk.tokens) > 1:
            state, logits, holds, checks = jax.vmap(partial(one_row, weights))(state, given, chunk)
        else:
            state, logits, holds, checks = one_row(weights, state, given, jax.tree.map(lambda x: x[0], chunk))
            logits = logits[None]
        is_sound = holds.all() & jnp.isfinite(logits.max(-1)).all()
        if sampling is not None:
            if sampling.history is not None:  # the host has not seen the newest token
                sampling = sampling._replace(history=jnp.concatenate([sampling.history, chunk.tokens], 1))
            return state, (choose(logits[:, 0], sampling)[:, None], is_sound, checks)
        scores = jnp.take_along_axis(logits, chunk.targets[..., None], -1)[..., 0] - jax.nn.logsumexp(logits, -1)
        return state, (scores, is_sound, checks)

    return decode


def _one_row(
    wiring: Wiring,
    way: Pass,
    plan: Plan,
    options: CompileOptions,
    capacity: int,
    sources: Sequence[Value],
    weights: list[Any],
    state: list[Any],
    given: list[Any],
    chunk: Chunk,
) -> tuple[list[Any], Any, Any, PackedChecks]:
    """The new cache, the float32 logits [steps or 1, vocabulary], whether all checks hold, and the checks."""
    steps, by_role = len(chunk.tokens), {role: value for value, role in wiring.roles.items()}
    most = capacity - steps if wiring.caches and way is wiring.step else 0
    total = by_role.get(Role.TOTAL_LENGTH)
    if plan.needs_driver or set(plan.fixed) - {total}:
        culprits = [plan.dynamic_shape] if plan.dynamic_shape else plan.fixed
        raise UnsupportedError(f"cannot generate: shapes depend on the data in {listing(v.name for v in culprits)}.")
    feeds = wiring.feeds(chunk.tokens[None], chunk.start, most + steps) | dict(zip(sources, given, strict=True))
    feeds |= {c.past: lax.slice_in_dim(x, 0, most, axis=c.axis) for c, x in zip(wiring.caches, state, strict=True)}
    feeds[KEY] = jnp.zeros(2, np.uint32)  # dropout takes a key even where it is off
    fixed = {v: np.full((1,) * len(v.type.shape or ()), most + steps, v.type.dtype) for v in plan.fixed}

    positions = {steps}  # how many the logits may have

    def last_of(x: Any) -> Any:
        return lax.dynamic_slice_in_dim(x, chunk.last, 1, 1) if chunk.targets is None and x.shape[1] > 1 else x

    def drive(frame: Frame) -> None:
        run = Bounded(frame, most - chunk.start, most)
        if most:
            run.axes = {cache.past: (cache.axis,) for cache in wiring.caches}
            run.axes |= {by_role[Role.MASK]: (1,)} if Role.MASK in by_role else {}
            run.hosts = {value: [x - slack for slack in run.trials] for value, x in fixed.items()}
            run.buffers = {cache.past: x for cache, x in zip(wiring.caches, state, strict=True)}

        def run_step(step: Step) -> None:
            hidden = step.node.inputs[0] if step.node is way.head and not step.on_host else None
            if hidden and frame.device[hidden].shape[:-1] == (1, steps):
                run.interpret(step, {hidden: (kept := last_of(frame.array(hidden)))})
                positions.add(kept.shape[1])
            else:
                run.run(step)

        layers = Layers(run)
        for stretch in find_stretches(plan, [cache.past for cache in wiring.caches]):
            layers.run(stretch, run_step)
        for cache, present in zip(wiring.caches, way.presents, strict=True):
            is_bounded = run.axes.get(present) == (cache.axis,) or not most
            if frame.device[present].shape != cache.sized(most + steps) or not is_bounded:
                raise LengthError(f"{present.name!r} is not {cache.past.name!r} with the new tokens' steps appended.")

    arguments = feeds | dict(zip(plan.weights, weights, strict=True))
    (logits, *presents), effects = evaluate(plan, arguments, fixed, options, drive=drive)
    if logits.ndim != 3 or len(logits) != 1 or logits.shape[1] not in positions:
        raise UnsupportedError(f"{way.logits.name!r} is {logits.shape} for {steps} tokens, and not logits for each.")
    state = [
        new.astype(old.dtype)
        if new.shape == old.shape
        else lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), 0, c.axis)
        for c, old, new in zip(wiring.caches, state, presents, strict=True)
    ]
    checks = [
        replace(each, feed=None, extremes=jnp.stack([feeds[each.feed].min(), feeds[each.feed].max()]))
        if each.feed
        else each
        for each in effects.checks
    ]
    holds = jnp.stack([jnp.asarray(True), *(check.holds() for check in checks)]).all()
    return state, last_of(logits)[0].astype(np.float32), holds, PackedChecks.of(checks)


def _int32(numbers: Sequence[Any]) -> Any:
    return np.array(numbers, np.int32)
