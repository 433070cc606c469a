"""Running a graph that cannot be traced statically, as jitted segments that are called from Python.

A segment ends where strings or data decide what runs next. A branch or a loop is one segment if it can be traced whole.
Steps whose sizes depend on data run in NumPy or on padded operands where they can, so that new sizes compile nothing.
"""

from collections import Counter, deque
from collections.abc import Hashable, Iterable, Mapping, MutableSequence, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdjax.ir.dtypes import is_text, makes_text
from sdjax.ir.errors import SdjaxError
from sdjax.ir.graph import IF, Value, VariableType
from sdjax.ir.origin import SourceLine
from sdjax.lowering.checks import verify
from sdjax.lowering.effects import Effects
from sdjax.lowering.frame import Frame, plain
from sdjax.lowering.interpreter import evaluate
from sdjax.lowering.optimize.pipeline import differentiable
from sdjax.lowering.options import CompileOptions
from sdjax.lowering.plan import KEY, TAPE, Plan, Step, all_steps
from sdjax.lowering.tape import NotStaticError, Tape, fingerprint, signature
from sdjax.ops import OPS
from sdjax.ops.context import MEASURE
from sdjax.ops.straight_through import Codes
from sdjax.ops.tensor_list import INDEXED_OPS
from sdjax.runtime.cache import ExecutableCache
from sdjax.runtime.derived import DerivedWeights
from sdjax.runtime.executable import Executable, Weights, compile_function, traceable
from sdjax.runtime.host_steps import HostStep, host_steps, rerun, run_on_host
from sdjax.runtime.padding import Signal, find_padding
from sdjax.runtime.varying import Phase, Variation

_LENGTHS = Value("true lengths", VariableType.PLACEHOLDER, SourceLine(__file__, 0))
_UNRECORDED: deque[Any] = deque(maxlen=0)


@dataclass(eq=False)
class _Segment:
    steps: Sequence[Step]
    eager: bool  # it is interpreted, and not jitted
    needs: list[Value]  # static operands from earlier segments
    host: list[Value]  # all that it may read from the host
    device: list[Value]
    live: list[Value]  # its results that other steps read
    masked: tuple[int, ...] = ()  # the positions of the steps that `Padding.masks` has


class _Call(NamedTuple):
    executable: Executable
    weights: list[Value]
    operands: list[Value]
    results: list[Value]


@dataclass(eq=False)
class Replay:
    """The programs and host steps of one run, for later runs with feeds of the same types, which then search no cache.

    That is how a classifier with string labels is run on one row in microseconds.
    """

    course: list[_Call | list[HostStep | None] | None] = field(default_factory=list)  # None is any other way to run

    @staticmethod
    def suits(plan: Plan) -> bool:
        """Whether the types of the feeds decide the course of a run."""
        return not (plan.uncertain or plan.has_control_flow or plan.random or plan.assigns)

    def finish(self, frame: Frame) -> None:
        """Prepare the later runs, given the frame of the recorded one."""
        self._frame = replace(frame, device={})
        self._parts = [rerun(part, self._frame) if isinstance(part, list) else part for part in self.course if part]

    def __call__(self, arguments: Iterable[tuple[Value, Any]]) -> list[Any] | None:
        """The plan's outputs, or None if the driver must run it after all. Call this with the runtime's lock."""
        frame = self._frame
        frame.device = values = frame.plan.baked.copy()
        values.update(arguments)
        try:
            for part in self._parts:
                if isinstance(part, _Call):
                    executable, weights, operands, made = part
                    results, effects = executable([values[v] for v in weights], [values[v] for v in operands])
                    if effects:
                        verify(effects.checks, values)
                    values.update(zip(made, results, strict=True))
                elif not part(values):
                    return None
            return [plain(values[value]) for value in frame.plan.outputs]
        finally:
            values.clear()


class Driver:
    """Splits one plan into segments, and runs them."""

    def __init__(self, plan: Plan, cache: ExecutableCache, derived: DerivedWeights | None = None) -> None:
        """Without `derived`, the run can be differentiated by the caller's `grad` or `jvp`."""
        self._cache, self._derived, self._weights = cache, derived, set(plan.weights)
        self._reads = _reads(plan.steps) + Counter(plan.outputs)
        self._read_once = {value for value, count in self._reads.items() if count == 1}
        self._variation = Variation() if derived is None else Variation.of(plan)
        self._phases: dict[int, list[Phase]] = {}
        self._segments: dict[Hashable, _Segment] = {}
        self._host_steps: dict[Hashable, list[HostStep | None]] = {}
        self._signals: dict[Hashable, dict[int, Signal]] = {}
        self._course: MutableSequence[Any] = _UNRECORDED
        taped = [n for n, step in enumerate(plan.steps, 1) if _may_record(plan, step)]
        self._taped = plan.steps if plan.has_strings else plan.steps[: max(taped, default=0)]

    def run(
        self,
        plan: Plan,
        arguments: Mapping[Value, Any],
        fixed: Mapping[Value, Any],
        options: CompileOptions,
        *,
        for_tape: bool = False,
        replay: Replay | None = None,
    ) -> tuple[list[Any], Effects]:
        """As `evaluate`. With `for_tape`, it only fills the tape in `fixed`, and skips the steps that add nothing.

        Args:
            replay: Gets the course of this run. The caller must hold the runtime's lock.
        """
        # XLA must find a tape's sizes again, so it measures them too.
        in_phases = bool(self._variation.dynamic) and not for_tape and options.layout is None

        def drive(frame: Frame) -> None:
            frame.driver, frame.keeps_numpy = self._drive_phases if in_phases else self._drive, in_phases
            self._course = _UNRECORDED if replay is None else replay.course
            try:
                frame.driver(frame, self._taped if for_tape else plan.steps)
            finally:
                self._course = _UNRECORDED
            if replay is not None:
                replay.finish(frame)

        return evaluate(plan, arguments, {TAPE: Tape(), **fixed}, options, None, drive, () if for_tape else None)

    def _drive(self, frame: Frame, steps: Sequence[Step]) -> None:
        start = 0
        while start < len(steps):
            start += self._run_exact(frame, steps, start)

    def _drive_phases(self, frame: Frame, steps: Sequence[Step]) -> None:
        if (phases := self._phases.get(id(steps))) is None:
            phases = self._phases[id(steps)] = self._variation.phases(steps)
        for phase in phases:
            (self._drive_dynamic if phase.dynamic else self._drive)(frame, phase.steps)

    def _drive_dynamic(self, frame: Frame, steps: Sequence[Step]) -> None:
        """Run each step in the first way that suits it: in NumPy, padded, or compiled for its exact shapes."""
        if (hosted := self._host_steps.get(key := (id(steps), frame.options))) is None:
            hosted = self._host_steps[key] = host_steps(steps, frame)
        start, measured = 0, dict[Value, Any]()
        self._course.append(hosted)
        while (start := run_on_host(hosted, start, frame, measured)) < len(steps):
            step = steps[start]
            self._course.append(None)
            if step.on_host or step.node.op == IF or (step.bodies and step.node in self._variation.sizing):
                frame.interpret(frame, [step])
                start += 1
            else:
                start += self._run_padded(frame, steps, start) or self._run_exact(frame, steps, start)

    def _run_exact(self, frame: Frame, steps: Sequence[Step], start: int) -> int:
        """Run the segment that begins at `start`, and return its number of steps."""
        if (segment := self._segments.get(place := (id(steps), start, frame.options))) is None:
            segment = self._segments[place] = self._segment(frame, steps[start:])
        for value in segment.needs:
            frame.known(value)
        if not segment.eager:
            try:
                results, effects = self._run(frame, segment, frame.device)
            except NotStaticError:
                segment.eager = True
            else:
                frame.device.update(zip(segment.live, results, strict=True))
                if effects:
                    verify(effects.checks, frame.device)
                    frame.effects.updates.extend(effects.updates)
                if segment.steps[0].bodies:
                    frame.publish(segment.steps[0].node.outputs)
        if segment.eager:
            frame.interpret(frame, segment.steps)
            self._course += [None for step in segment.steps if not step.on_host]
        # Check now, since a shape or a condition computed from a bad index might be anything.
        verify(frame.effects.checks, frame.device)
        frame.effects.checks.clear()
        return len(segment.steps)

    def _run_padded(self, frame: Frame, steps: Sequence[Step], start: int) -> int:
        """Run as many steps as can be padded, and return their number."""
        signals = self._signals.setdefault((id(steps), start, frame.options), {})
        if (padding := find_padding(frame, steps[start:], self._variation, self._read_once, signals)) is None:
            return 0
        if (
            segment := self._segments.get(place := (id(steps), start, frame.options, padding.steps, *padding.masks))
        ) is None:
            segment = self._segments[place] = self._described(frame, steps[start : start + padding.steps])
            segment.masked = tuple(padding.masks)
            segment.device += [_LENGTHS] * bool(padding.masks)
        operands = {value: frame.device[value] for value in segment.device if value in frame.device}
        operands[_LENGTHS] = np.array([span.length for span in padding.masks.values()], np.int32)
        padded = [value for value in operands if value in padding.spans]
        try:
            runs = []
            for chunk in range(padding.chunks):
                pieces = {value: padding.padded(value, operands[value], chunk) for value in padded}
                runs.append(self._run(frame, segment, operands | pieces))
            for _, effects in runs:
                verify(effects.checks if effects else (), operands)
        except SdjaxError:  # the padding may be at fault, and if it is not, the error must show the real shapes
            return 0
        for value, *chunks in zip(segment.live, *(results for results, _ in runs), strict=True):
            frame.device[value] = padding.joined(value, chunks)
        return padding.steps

    def _segment(self, frame: Frame, steps: Sequence[Step]) -> _Segment:
        """The longest prefix of `steps` that needs none of its own device results on the host."""
        eager, length, uncertain = _is_eager(frame, steps[0]), 1, frame.plan.uncertain
        made = {(value, steps[0].on_host) for value in steps[0].node.outputs}
        for step in () if eager or steps[0].bodies else steps[1:]:
            waits = any(value in uncertain and (value, False) in made for value in _read(step, True))
            measures = frame.keeps_numpy and step.node in self._variation.sizing and _measures(step)
            if waits or measures or step.bodies or _is_eager(frame, step):
                break
            made.update((value, step.on_host) for value in step.node.outputs)
            length += 1
        return self._described(frame, steps[:length], eager)

    def _described(self, frame: Frame, own: Sequence[Step], eager: bool = False) -> _Segment:
        inside, uncertain = list(all_steps(own)), frame.plan.uncertain
        made = {(value, step.on_host) for step in own for value in step.node.outputs}
        host = [value for step in inside for value in _read(step, True)]
        host += [value for step in inside for region in step.node.regions for value in region.results]
        device = [value for step in inside for value in (step.node.reads() if step.bodies else _read(step, False))]
        statics = [value for step in own if not (step.on_host or step.bodies) for value in _read(step, True)]
        reads = _reads(own)
        results = [value for step in own if not step.on_host for value in step.node.outputs]
        return _Segment(
            own,
            eager or all(step.on_host for step in own),
            needs=[value for value in statics if value in uncertain],
            host=[value for value in dict.fromkeys(host) if (value, True) not in made],
            device=[value for value in dict.fromkeys((*device, KEY)) if (value, False) not in made],
            live=[value for value in results if self._reads[value] > reads[value]],
        )

    def _run(self, frame: Frame, segment: _Segment, operands: Mapping[Value, Any]) -> tuple[list[Any], Effects | None]:
        plan, options, interpret = frame.plan, frame.options, frame.interpret
        narrowing = frame.narrowing
        host = {v: frame.host[v] for v in segment.host if v in frame.host and v not in plan.baked}
        given = [v for v in segment.device if v in operands and operands[v] is not plan.baked.get(v)]
        weights, given = [v for v in given if v in self._weights], [v for v in given if v not in self._weights]
        arguments = [operands[value] for value in weights], [operands[value] for value in given]

        def compile_() -> Executable:
            folded, derived = dict[Value, Any](), self._derived

            def run(stored: list[Any], arrays: list[Any]) -> Any:
                device = {**plan.baked, **dict(zip((*weights, *given), (*stored, *arrays), strict=True))}
                inner = Frame(plan, options, interpret, {**plan.baked, **host}, device, {}, narrowing=narrowing)
                _interpret_masked(inner, segment)
                results = [x if isinstance(x := inner.device[v], Codes) else inner.array(v) for v in segment.live]
                made = (value for step in segment.steps for value in step.node.outputs)
                folded.update({value: inner.host[value] for value in made if value in inner.host})
                if derived is None:
                    return results, inner.effects
                return results, inner.effects.packed() if inner.effects.checks or inner.effects.updates else None

            if derived is None:
                return replace(traceable(differentiable(run, options.target)), folded=folded)
            compiled = compile_function(run, arguments, options, Weights(weights, derived), keep_memory=True)
            return replace(compiled, folded=folded)

        known = ((value, fingerprint(x)) for value, x in host.items())
        key = (segment, jax.enable_x64.value, *known, *weights, *given, *map(signature, arguments[1]))
        executable = self._cache.find(key) or self._cache.add(key, compile_(), segment=True)
        results, effects = executable(*arguments)
        self._course.append(_Call(executable, weights, given, segment.live))
        frame.host.update(executable.folded)
        return results, effects


def _interpret_masked(frame: Frame, segment: _Segment) -> None:
    """Trace a segment, with zeros past the true length in the input of each convolution along a padded axis."""
    start = 0
    for number, position in enumerate(segment.masked):
        frame.interpret(frame, segment.steps[start:position])
        x, start = frame.device[value := segment.steps[position].node.inputs[0]], position + 1
        real = jax.lax.broadcasted_iota(np.int32, (1, 1, x.shape[2]), 2) < frame.device[_LENGTHS][number]
        frame.device[value] = jnp.where(real, x, jnp.zeros((), x.dtype))
        frame.interpret(frame, [segment.steps[position]])
        frame.device[value] = x  # a native convolution takes the mask in, which is then never applied to all of x
    frame.interpret(frame, segment.steps[start:])


def _measures(step: Step) -> bool:
    return not step.bodies and step.node.attrs.get(OPS[step.node.op].measured) == MEASURE


def _may_record(plan: Plan, step: Step) -> bool:
    """Whether a step may add to the tape."""
    return bool(step.bodies or step.node.op in INDEXED_OPS or plan.uncertain & {*_read(step, True)})


def _read(step: Step, from_host: bool) -> list[Value]:
    return [value for value, known in zip(step.node.inputs, step.from_host, strict=True) if known == from_host]


def _reads(steps: Iterable[Step]) -> Counter[Value]:
    return Counter(value for step in all_steps(steps) for value in step.node.reads())


def _is_eager(frame: Frame, step: Step) -> bool:
    """Whether a step needs the host, or would have its segment compile again for each step of a loop."""
    node = step.node
    if any(is_text(side[value]) for value in node.reads() for side in (frame.device, frame.host) if value in side):
        return True
    if step.bodies:
        return False
    if step.on_host and node.outputs[0] in frame.plan.uncertain:
        return True
    op = OPS[node.op]
    return op.host_only or makes_text(node.attrs) or (op.infer is not None and bool(frame.path))
