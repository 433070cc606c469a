"""What the finders share: a trace's dataflow in both directions, and the description of a match."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sdjax.kernels.native import library
from sdjax.kernels.native.hints import hint_p
from sdjax.lowering.optimize.editor import Editor
from sdjax.lowering.optimize.trace import Atom, Equation, Trace, Var, is_literal, size_in_bytes, variables

PREFIX = "native "  # of each kernel's name and pattern, and of the rewrites that `sd.explain()` lists
KERNEL = "ffi_call"
RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")


class Fusion(NamedTuple):
    """One kernel call that computes `result` from `inputs`, which are atoms of the old trace. Some may be None."""

    name: str
    inputs: Iterable[Atom]
    result: Var
    emit: Callable[[Editor], Atom]


class Dataflow:
    def __init__(self, trace: Trace, rounding: bool) -> None:
        self.rounding = rounding  # whether a kernel may change more than the order of sums
        self.weight_bytes = sum(map(size_in_bytes, trace.weights))
        self.fused: set[Var] = set()  # the results of equations that a fusion has taken
        self.shared: dict[Hashable, Any] = {}  # for finders whose fusions work together
        self._trace, self._outputs = trace, set(variables(trace.outputs))
        self._producers: dict[Var, Equation] = {}
        self._users: dict[Var, list[Equation]] = defaultdict(list)
        self._varying = set(trace.inputs) - trace.weights
        for equation in trace.equations:
            self._producers.update(dict.fromkeys(equation.outvars, equation))
            operands = set(variables(equation.invars))
            for var in operands:
                self._users[var].append(equation)
            if not self._varying.isdisjoint(operands):
                self._varying.update(equation.outvars)

    def is_weight_only(self, *atoms: Atom) -> bool:
        """Whether these follow from weights and constants alone, so that work on them is done once."""
        return bool(self._trace.weights) and self._varying.isdisjoint(variables(atoms))

    def is_input(self, atom: Atom) -> bool:
        return not is_literal(atom) and atom not in self._producers

    def weights_first(self) -> Trace:
        """The trace with its work on weights at the start, where any equation can read it."""
        ordered = sorted(self._trace.equations, key=lambda equation: not self.is_weight_only(*equation.invars))
        return replace(self._trace, equations=ordered)

    def is_replaced_by_copy(self, atom: Atom) -> bool:
        """Whether `atom` is all that the program reads of a weight, so that a packed copy of it costs no memory."""
        while (
            self._trace.releases and not is_literal(atom) and len(self._users[atom]) == 1 and atom not in self._outputs
        ):
            if (move := self.producer(atom, "reshape", "squeeze", "transpose")) is None:
                return atom in self._trace.weights
            atom = move.invars[0]
        return False

    def producer(self, atom: Atom, *primitives: str) -> Equation | None:
        """The equation that gives `atom`, if it is one of these primitives."""
        found = None if atom is None or is_literal(atom) else self._producers.get(atom)
        return found if found is not None and found.primitive.name in primitives else None

    def hint(self, atom: Atom, kernel: str) -> Equation | None:
        """The hint of this name that gives `atom`."""
        found = self.producer(atom, hint_p.name)
        return found if found is not None and found.params["kernel"] == kernel else None

    def users(self, var: Var) -> list[Equation]:
        return self._users[var]

    def only_user(self, var: Var, *primitives: str) -> Equation | None:
        """The one equation that reads `var`, if it is one of these primitives and no fusion has taken it."""
        users = self._users[var]
        if len(users) != 1 or var in self._outputs or users[0].primitive.name not in primitives:
            return None
        return None if users[0].outvars[0] in self.fused else users[0]

    def scalar(self, atom: Atom) -> float | None:
        """The value of every element of `atom`, if that is one constant."""
        if is_literal(atom):
            value = atom.val if atom.aval.size == 1 else None
        elif atom in self._trace.constants and atom.aval.size == 1:
            value = self._trace.constants[atom]
        elif equation := self.producer(atom, *RESHAPES, "transpose", "convert_element_type"):
            value = self.scalar(equation.invars[0])
        else:
            return None
        if value is None or atom.aval.dtype not in (np.float32, np.float64, np.uint8, np.int8, np.int32, np.int64):
            return None
        with np.errstate(all="ignore"):
            return float(np.asarray(value).astype(atom.aval.dtype).item())

    def entries(self, atom: Atom) -> list[Any] | None:
        """The flat data of a constant."""
        atom = self.before_reshapes(atom)
        value = atom.val if is_literal(atom) else self._trace.constants.get(atom)
        return None if value is None else np.asarray(value).ravel().tolist()

    def before_reshapes(self, atom: Atom) -> Atom:
        while (reshape := self.producer(atom, *RESHAPES)) and is_reshape(reshape):
            atom = reshape.invars[0]
        return atom

    def unrounded(self, atom: Atom) -> Atom:
        """Without the `where(x == x, x, nan)` of `rounded`. A kernel reads x from memory, where it is rounded."""
        while (choice := self.producer(atom, "select_n")) and (test := self.producer(choice.invars[0], "eq")):
            _, otherwise, x = choice.invars
            if any(each is not x for each in test.invars) or not math.isnan(self.scalar(otherwise) or 0):
                break
            atom = x
        return atom

    def with_scalar(self, atom: Atom, primitive: str) -> tuple[Atom, float] | None:
        """(x, c) if `atom` is a commutative primitive of x and a constant c."""
        for x, other in both_orders(self.producer(atom, primitive)):
            if (constant := self.scalar(other)) is not None and x.aval.shape == atom.aval.shape:
                return x, constant
        return None

    def divisor(self, division: Equation) -> Atom:
        """Without the `where(x == x, y, 1)` that `true_divide` hides it in, which changes no quotient."""
        x, y = division.invars
        choice = self.producer(y, "select_n")
        if choice and is_literal(known := choice.invars[0]) and known.aval.dtype == bool and known.val:
            return self.unbroadcast(choice.invars[2])  # x is a constant
        test = choice and self.producer(self.unbroadcast(choice.invars[0]), "eq")
        if choice and test and all(each is x or self._same_scalar(each, x) for each in test.invars):
            return self.unbroadcast(choice.invars[2])
        return y

    def _same_scalar(self, a: Atom, b: Atom) -> bool:
        return self.scalar(a) is not None and self.scalar(a) == self.scalar(b)

    def unbroadcast(self, atom: Atom) -> Atom:
        """Without broadcasts that keep its rank."""
        while (equation := self.producer(atom, "broadcast_in_dim")) and _keeps_axes(equation):
            atom = equation.invars[0]
        return atom

    def between(self, inputs: Iterable[Atom], result: Var) -> list[Equation]:
        """The equations that compute `result` from `inputs`, without those that only make constants."""
        seen, waiting, equations = set(variables(x for x in inputs if x is not None)), [result], []
        while waiting:
            if (var := waiting.pop()) not in seen and var in self._producers and self.scalar(var) is None:
                equations.append(equation := self._producers[var])
                seen.update(equation.outvars)
                waiting += variables(equation.invars)
        return equations

    def is_private(self, inputs: Iterable[Atom], result: Var) -> bool:
        """Whether nothing else needs what lies between `inputs` and `result`, so that a kernel would replace it."""
        inner = {var for equation in self.between(inputs, result) for var in equation.outvars}
        return self.fused.isdisjoint(inner) and all(self.is_read_within(var, inner) for var in inner - {result})

    def is_read_within(self, var: Var, results: set[Var]) -> bool:
        return var not in self._outputs and all(results.issuperset(user.outvars) for user in self._users[var])


def _keeps_axes(broadcast: Equation) -> bool:
    return tuple(broadcast.params["broadcast_dimensions"]) == tuple(range(broadcast.outvars[0].aval.ndim))


def is_reshape(equation: Equation) -> bool:
    """Whether one of RESHAPES leaves the flat data as it is."""
    order = equation.params.get("broadcast_dimensions", ())
    permutes = list(order) != sorted(order) or (equation.primitive.name == "reshape" and equation.params["dimensions"])
    return not permutes and equation.invars[0].aval.size == equation.outvars[0].aval.size


def both_orders(equation: Equation | None) -> Iterator[tuple[Atom, Atom]]:
    if equation is not None:
        yield equation.invars[0], equation.invars[1]
        yield equation.invars[1], equation.invars[0]


def other_operand(equation: Equation, var: Var) -> Atom | None:
    """The second operand of a binary equation whose result has the shape of `var`."""
    others = [atom for atom in equation.invars if atom is not var]
    return others[0] if len(others) == 1 and equation.outvars[0].aval.shape == var.aval.shape else None


def call(edit: Editor, kernel: Callable[..., Any], *operands: Atom | None, **static: Hashable) -> Atom:
    """Emits a function of `kernels.native.calls` on atoms of the new trace, with None for those that are left out."""
    given = tuple(atom is not None for atom in operands)
    atoms = (atom for atom in operands if atom is not None)
    return edit.emit(_with_gaps, *atoms, kernel=kernel, given=given, isa=library.status().instruction_set, **static)


def _with_gaps(*arrays: Any, kernel: Callable[..., Any], given: tuple[bool, ...], **static: Any) -> Any:
    remaining = iter(arrays)
    return kernel(*(next(remaining) if is_given else None for is_given in given), **static)


def renamed(edit: Editor, atom: Atom | None) -> Atom | None:
    """What an atom of the old trace is in the new one."""
    return None if atom is None else edit.read([atom])[0]
