"""Running a step in NumPy at its operands' own sizes. A detector has hundreds, so each binds its arguments once."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sdjax.ir.dtypes import STRING, DType
from sdjax.ir.errors import SdjaxError
from sdjax.ir.graph import Value
from sdjax.kernels.native import library
from sdjax.lowering.frame import Frame
from sdjax.lowering.plan import Step
from sdjax.ops import OPS
from sdjax.ops.apply import arguments
from sdjax.ops.containers import Table
from sdjax.ops.context import MEASURE, MEASURED, Context, current
from sdjax.ops.dispatch import with_kernels
from sdjax.ops.numpy_rules import numpy_rule
from sdjax.ops.problems import Problem
from sdjax.ops.promotion import promote
from sdjax.ops.strings import misplaced_text

# The ops of classical models that take strings. The shapes of their results follow from those of their operands.
_HOST_ONLY = ("zip_maps", "text_position_in")
_ON_TEXT = (*_HOST_ONLY, "identity", "gather", "reshape", "as_rows", "as_matrix", "squeeze", "expand_dims", "concat")
_FAILURES = (Problem, SdjaxError, NotImplementedError, TypeError, ValueError, IndexError, ArithmeticError)
_MOST_KEPT_BYTES, _MOST_KEY_BYTES = 1 << 16, 256  # of a step's remembered results, and of an operand that it compares

_Place = tuple[Value, bool]  # a value, and whether it is on the host


def host_steps(steps: Sequence[Step], frame: Frame) -> list["HostStep | None"]:
    """One for each step without bodies."""
    hosted = [None if step.bodies else HostStep(step, frame) for step in steps]
    sources = dict[_Place, _Memo | None]()

    def is_steady(each: HostStep | None) -> bool:
        if each is None or not each.is_pure or frame.plan.has_strings:
            return False
        if steady := all(known or shape_only or (value, known) in sources for value, known, shape_only in each.reads):
            sources.update(dict.fromkeys(each.places))
        return steady

    for steady, group in itertools.groupby(hosted, is_steady):
        if steady:
            members = [each for each in group if each]
            members[0].memo = memo = _Memo(members, sources)
            sources.update(dict.fromkeys(memo.places, memo))
    return hosted


@np.errstate(all="ignore")  # no warnings for inf and NaN, as on the device
def run_on_host(steps: Sequence["HostStep | None"], start: int, frame: Frame, measured: dict[Value, Any]) -> int:
    """Run steps from `start` on for as long as NumPy can, and return the position of the first that has not run."""
    token = current.set(context := Context(on_host=True))
    try:
        while start < len(steps) and (step := steps[start]):
            if memo := step.memo:
                start += (count := memo.run(frame, context, measured))
                if count < len(memo.steps):
                    break
            elif step.run(frame, context, measured):
                start += 1
            else:
                break
    finally:
        current.reset(token)
    return start


def rerun(steps: Sequence["HostStep | None"], frame: Frame) -> Callable[[dict[Value, Any]], bool]:
    """A function that runs steps again on the frame's device values, or returns False if NumPy cannot.

    They must have run before, on operands of the same types.
    """
    bound = [step and step.bound() for step in steps]
    if not all(bound):
        return lambda _: run_on_host(steps, 0, frame, {}) == len(steps)
    moves = [each for each in bound if each]

    def run(values: dict[Value, Any]) -> bool:
        token = current.set(Context(on_host=True))
        try:
            for rule, fixed, kwargs, slots, result in moves:
                args = fixed.copy()
                for place, value in slots:
                    args[place] = np.asarray(values[value])
                found = rule(*args, **kwargs) if rule else args[0]
                values[result] = found if type(found) is Table else np.asarray(found)
        except _FAILURES:
            return False
        finally:
            current.reset(token)
        return True

    return run


class _Move(NamedTuple):
    """A step with all but its device operands in place. One with no rule passes its operand on."""

    rule: Callable[..., Any] | None
    args: list[Any]
    kwargs: dict[str, Any]
    slots: list[tuple[int, Value]]
    result: Value


class _Binding(NamedTuple):
    """A rule's arguments with the constants in place, and for each other operand its place and its conversion."""

    args: list[Any]
    kwargs: dict[str, Any]
    slots: list[tuple[int | str, Callable[[Any], Any] | None]]


class _Memo:
    """Neighbouring steps that depend on shapes alone, as most that an exporter writes for indexing do.

    They rerun when their key changes. It has each operand's shape or bytes, or its id if another memo holds it.
    """

    def __init__(self, steps: Sequence["HostStep"], sources: Mapping[_Place, "_Memo | None"]) -> None:
        self.steps, self.places = steps, [place for each in steps for place in each.places]
        inner = set(self.places)
        reads = dict.fromkeys(read for each in steps for read in each.reads if read[:2] not in inner)
        self._reads = [(*read, sources.get(read[:2])) for read in reads]
        self._key: list[Hashable] | None = None
        self._identified: list[Any] = []  # kept, so that their ids are not reused
        self._results: tuple[dict[Value, Any], dict[Value, Any]] = {}, {}  # on the device, and on the host

    def run(self, frame: Frame, context: Context, measured: dict[Value, Any]) -> int:
        """The number of its steps that have their results in the frame afterwards."""
        sides = frame.device, frame.host
        key, identified = self._key_of(sides)
        if key is not None and key == self._key:
            frame.device.update(self._results[False])
            frame.host.update(self._results[True])
            return len(self.steps)
        for count, step in enumerate(self.steps):
            if not step.run(frame, context, measured):
                return count
        results: tuple[dict[Value, Any], dict[Value, Any]] = {}, {}
        for value, on_host in self.places:
            results[on_host][value] = x = sides[on_host].get(value)
            if type(x) is not np.ndarray or x.nbytes > _MOST_KEPT_BYTES:
                return len(self.steps)
        if key is not None:
            self._key, self._identified, self._results = key, identified, results
        return len(self.steps)

    def _key_of(self, sides: Sequence[dict[Value, Any]]) -> tuple[list[Hashable] | None, list[Any]]:
        key, identified = list[Hashable](), []
        for value, known, shape_only, source in self._reads:
            x = sides[known].get(value)
            if shape_only and isinstance(x, np.ndarray | jax.Array):
                key.append((x.shape, x.dtype))
            elif type(x) is not np.ndarray:
                return None, []
            elif source and source._results[known].get(value) is x:
                key.append(id(x))
                identified.append(x)
            elif x.nbytes <= _MOST_KEY_BYTES:
                key.append((x.shape, x.dtype, x.tobytes()))
                sides[known][value] = x.copy()  # a result may be a view of it, and its caller may change it
            else:
                return None, []
        return key, identified


class HostStep:
    def __init__(self, step: Step, frame: Frame) -> None:
        node, baked, target = step.node, frame.plan.baked, frame.options.target
        self._step, self._op = step, (op := OPS[node.op])
        native = target and target.platform == "cpu" and target.kernels is not False
        self._rule = numpy_rule(op, library.status().instruction_set if native else "")
        if op.name in _HOST_ONLY:
            self._rule = op.rule
        if with_kernels(op, frame.options.kernels) is not op:
            self._rule = None
        self._sizing = node.attrs.get(op.measured) if node.attrs.get(op.measured) in (MEASURE, MEASURED) else None
        self._open = [n for n, value in enumerate(node.inputs) if value not in baked]
        if self._sizing == MEASURED:  # the rule counts for itself
            self._sizes = node.given(op.measured)[0]
            self._open = [n for n in self._open if node.inputs[n] is not self._sizes]
        markers = [op.params[node.params[n]].operand for n in self._open]
        self.reads = [
            (node.inputs[n], step.from_host[n], bool(marker and marker.shape_only))
            for n, marker in zip(self._open, markers, strict=True)
        ]
        self._alias = node.inputs[0] if node.op == "identity" and not step.on_host else None
        self._bindings: dict[Hashable, _Binding | None] = {}
        self.places = [(value, step.on_host) for value in node.outputs]
        self.is_pure = self._rule is not None and not (self._sizing or op.random)
        self.memo: _Memo | None = None  # of the steps that start with this one

    def run(self, frame: Frame, context: Context, measured: dict[Value, Any]) -> bool:
        """Store the step's results in the frame, or return False if NumPy cannot compute them.

        Args:
            measured: The results of ops that have been run to measure them, by the value that holds their sizes.
        """
        step, device, host = self._step, frame.device, frame.host
        if self._rule is None:
            return False
        if self._alias and type(x := device.get(self._alias)) is np.ndarray:
            device[step.node.outputs[0]] = x
            return True
        if self._sizing == MEASURED and (early := measured.pop(self._sizes, None)):
            twin, results = early
            if twin.inputs == step.node.inputs[:-1] and twin.attrs | {self._op.measured: MEASURED} == step.node.attrs:
                device.update(zip(step.node.outputs, results, strict=True))
                return True
        operands = []
        for value, known, shape_only in self.reads:
            if (x := (host if known else device).get(value)) is None:
                if step.on_host:  # it waits for a loop variable that the host does not know
                    return True
                x = frame.known(value)
            if type(x) is not np.ndarray:
                if not isinstance(x, jax.Array):
                    return False
                x = x if shape_only else np.asarray(x)
            operands.append(x)
        try:
            dtypes = tuple([x.dtype for x in operands])
            if dtypes not in self._bindings:
                self._bindings[dtypes] = self._bind(frame, operands)
            if (binding := self._bindings[dtypes]) is None:
                return False
            args, kwargs = binding.args.copy(), binding.kwargs.copy()
            for x, (place, convert) in zip(operands, binding.slots, strict=True):
                (args if type(place) is int else kwargs)[place] = convert(x) if convert else x  # type: ignore[index]
            context.sizing = self._sizing and MEASURE
            results = self._rule(*args, **kwargs)
        except _FAILURES:
            return False
        side = host if step.on_host else device
        if (type(results) is np.ndarray or type(results) is Table) and self._sizing != MEASURE:
            side[step.node.outputs[0]] = results
            return True
        results = [np.asarray(results)] if self._op.results == 1 else list(map(np.asarray, results))
        if self._sizing == MEASURE:
            measured[step.node.outputs[0]], results = (step.node, results), [context.counts]
        side.update(zip(step.node.outputs, results, strict=True))
        return True

    def bound(self) -> _Move | None:
        """The step as it has always run, if it only moves or looks up its operands, and so cannot warn."""
        node = self._step.node
        if self._alias:
            return _Move(None, [None], {}, [(0, self._alias)], node.outputs[0])
        bindings = list(self._bindings.values())
        if node.op not in _ON_TEXT or self._step.on_host or len(bindings) != 1 or (binding := bindings[0]) is None:
            return None
        slots = []
        for (value, known, _), (place, convert) in zip(self.reads, binding.slots, strict=True):
            if known or convert or not isinstance(place, int):
                return None
            slots.append((place, value))
        return _Move(self._rule, binding.args, binding.kwargs, slots, node.outputs[0])

    def _bind(self, frame: Frame, given: Sequence[Any]) -> _Binding | None:
        node, op = self._step.node, self._op
        found = dict(zip(self._open, given, strict=True))
        kept = [n for n, name in enumerate(node.params) if name != op.measured or not self._sizing]
        params, attrs = [node.params[n] for n in kept], dict(node.attrs)
        operands = [found[n] if n in found else frame.plan.baked[node.inputs[n]] for n in kept]
        dtypes = [*(x.dtype for x in operands), *(each for each in attrs.values() if isinstance(each, np.dtype))]
        if self._step.widened and np.dtype(np.float16) in dtypes:  # float32 passes from op to op in a program
            return None
        if STRING in dtypes:
            if not (op.name in _ON_TEXT or set(dtypes) == {STRING} == {attrs.get("dtype")}) or misplaced_text(
                op, params, operands
            ):
                return None
            dtypes = [dtype for dtype in dtypes if dtype != STRING]
        if not all(map(_is_plain, dtypes)) or any(op.params[n].listed and not op.params[n].variadic for n in params):
            return None
        promoted = promote([op.params[name].operand for name in params], operands)
        args, kwargs = arguments(op, params, attrs, promoted)
        places, count = dict[str, Any](), 0
        for name, param in op.params.items():
            places[name] = name if param.keyword_only else count
            count += params.count(name) if param.variadic else not param.keyword_only
        slots: list[tuple[int | str, Callable[[Any], Any] | None]] = []
        for n in self._open:
            param, place, dtype = op.params[params[n]], places[params[n]], promoted[n].dtype
            place = place + params[:n].count(param.name) if param.variadic else place
            (kwargs if param.keyword_only else args)[place] = None
            slots.append((place, param.read if param.static else None if dtype == found[n].dtype else _caster(dtype)))
        return _Binding(args, kwargs, slots)


def _is_plain(dtype: DType) -> bool:
    return dtype.kind in "biuf" and dtype.isbuiltin == 1


def _caster(dtype: DType) -> Callable[[Any], Any]:
    return lambda x: x.astype(dtype)
