"""Arrays derived only from weights, such as transposed, folded or packed ones.

Each is computed once, shared by all the executables that need it, and recomputed when one of its weights changes.
One that only rearranges its weights takes their place, so that it costs no memory.
"""

import operator
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

import jax

from sdjax.ir.graph import Value
from sdjax.lowering.optimize.common.hoisting import LEAST_WORK, each_output, hoist
from sdjax.lowering.optimize.common.in_numpy import is_reversible, recover, run_in_numpy, suits_numpy
from sdjax.lowering.optimize.common.subexpressions import structure
from sdjax.lowering.optimize.trace import Trace, Var, size_in_bytes
from sdjax.runtime.sharding import bytes_per_device, is_split
from sdjax.runtime.weights import Released, WeightStore

Compiler = Callable[[Callable[..., Any], Sequence[Any]], Callable[..., Any]]  # of a function and example arguments
_LEAST_FOR_THREAD = 1 << 20  # elements
_MOST_ON_MESH = 1 / 8  # of a device's share of sharded weights


def within_share(trace: Trace, arrays: Mapping[Var, Any]) -> Trace:
    """`trace` with only those weights open to hoisting whose results add little to any device.

    A model is sharded for want of memory. So the smallest results are kept, each sharded as XLA propagates it.
    """
    if not any(map(is_split, arrays.values())) or not (parts := hoist(trace, quiet=True)):
        return trace
    room, refused = _MOST_ON_MESH * sum(map(bytes_per_device, arrays.values())), set[Var]()
    sizes: dict[Hashable, int] = {}
    for part in sorted(each_output(parts.once), key=lambda part: size_in_bytes(part.outputs[0])):
        sources, size = [arrays[var] for var in part.inputs], size_in_bytes(part.outputs[0])
        if any(map(is_split, sources)) and size <= room * sources[0].sharding.num_devices:
            if (key := (structure(part), *(x.sharding for x in sources))) not in sizes:
                (sharding,) = jax.jit(part.__call__).lower(*sources).compile().output_shardings
                aval = part.outputs[0].aval
                sizes[key] = bytes_per_device(jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding))
            size = sizes[key]
        if size <= room:
            room -= size
        else:
            refused.update(part.inputs)
    return replace(trace, weights=trace.weights - refused)


@dataclass(eq=False)
class _Derivation:
    """How one array is computed from a list of weights. Layers repeat, so many arrays share one."""

    trace: Trace
    compiler: Compiler
    executable: Callable[..., Any] | None = None

    @cached_property
    def is_reversible(self) -> bool:
        return is_reversible(self.trace)

    @cached_property
    def suits_numpy(self) -> bool:
        return suits_numpy(self.trace)

    def runs_in_numpy(self, weights: Sequence[Any]) -> bool:
        on_cpu = getattr(weights[0].device, "platform", None) == "cpu"  # on a mesh, `device` is a sharding
        return on_cpu and self.suits_numpy

    def __call__(self, weights: list[Any]) -> Any:
        trace = self.trace
        if self.runs_in_numpy(weights):
            with jax.enable_x64(True):
                return jax.device_put(run_in_numpy(trace, weights)[0], weights[0].device)
        weights = [x.on_device() if type(x) is Released else x for x in weights]

        def derive(weights: list[Any]) -> Any:
            return trace(*weights)[0]

        self.executable = self.executable or self.compiler(derive, [weights])
        return self.executable(weights)


@dataclass(eq=False)
class _Memo:
    """A derived array. It knows its weights by weak references, which CPython makes only one of for an object."""

    derivation: _Derivation
    sources: Sequence[Any] | None = None
    result: Any = None

    def update(self, weights: list[Any]) -> bool:
        """Whether it had to be computed."""
        sources = [x.original if type(x) is Released else weakref.ref(x) for x in weights]
        if self.sources is not None and all(map(operator.is_, sources, self.sources)):
            return False
        self.sources = self.result = None  # frees the old one first
        self.result, self.sources = self.derivation(weights), sources
        return True


@dataclass(eq=False)
class DerivedArguments:
    """From an executable's weights to what it takes in their place. Use it with the lock."""

    parts: list[tuple[_Memo | None, list[int]]]  # with the positions of their weights. None is a weight as it is.
    values: Sequence[Value]
    store: WeightStore | None
    peers: "weakref.WeakSet[DerivedArguments]"
    _last: tuple[list[Any], list[Any]] | None = None

    def of(self, weights: Any) -> list[Any]:
        if (last := self._last) is None or not all(map(operator.is_, weights, last[0])):
            last = self._last = None
            self._update(weights)
            last = self._last = list(weights), [memo.result if memo else weights[at[0]] for memo, at in self.parts]
        return last[1]

    def examples(self, weights: Any) -> list[Any]:
        """The arguments to compile for. Those that NumPy will make are only types."""
        self._restore(weights)
        found = []
        for memo, at in self.parts:
            if memo is None:
                found.append(weights[at[0]])
            elif memo.derivation.runs_in_numpy([weights[at[0]]]):
                aval, sharding = memo.derivation.trace.outputs[0].aval, weights[at[0]].sharding
                found.append(jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding))
            else:  # this may compile, which belongs on the caller's thread
                memo.update([weights[place] for place in at])
                found.append(memo.result)
        return found

    @contextmanager
    def preparing(self, weights: Any) -> Iterator[Callable[[], Any]]:
        """A block that compiles, while another thread makes what `examples` left.

        The block starts that thread with the function that it gets, once XLA takes over. Before, both need the GIL.
        """
        if sum(weights[at[0]].size for memo, at in self.parts if memo and not memo.sources) < _LEAST_FOR_THREAD:
            self.of(weights)
            yield lambda: None
            return
        with ThreadPoolExecutor(1, "sdjax-packing") as pool:
            yield (start := cache(partial(pool.submit, self.of, weights)))
            start().result()

    def _restore(self, weights: list[Any]) -> None:
        for memo, at in self.parts:
            if memo is None and self.store and type(weights[at[0]]) is Released:
                weights[at[0]] = self.store.restore(self.values[at[0]], weights[at[0]])

    def _update(self, weights: list[Any]) -> None:
        """Each weight is released as soon as nothing more is derived from it, which keeps the peak low."""
        self._restore(weights)
        last_use = {place: number for number, (_, at) in enumerate(self.parts) for place in at}
        last_use |= {at[0]: -1 for memo, at in self.parts if memo is None}
        recoveries, forgotten = dict[int, Callable[[], Any]](), False
        for number, (memo, at) in enumerate(self.parts):
            if memo and memo.update([weights[place] for place in at]):
                for peer in () if forgotten else self.peers:  # they would keep the old arrays alive
                    peer._last = None
                forgotten, derivation = True, memo.derivation
                if derivation.is_reversible and derivation.runs_in_numpy([weights[at[0]]]):
                    recoveries |= {p: partial(recover, derivation.trace, n, memo.result) for n, p in enumerate(at)}
            for place in at:
                if (
                    self.store
                    and last_use[place] == number
                    and place in recoveries
                    and weights[place].size >= LEAST_WORK
                ):
                    weights[place] = self.store.release(self.values[place], weights[place], recoveries[place])


@dataclass(eq=False)
class DerivedWeights:
    """One graph's derived weights. An entry lives as long as an executable that needs it."""

    arrays: weakref.WeakValueDictionary[Hashable, _Memo] = field(default_factory=weakref.WeakValueDictionary)
    derivations: weakref.WeakValueDictionary[Hashable, _Derivation] = field(default_factory=weakref.WeakValueDictionary)
    rewrites: dict[tuple[str, str], None] = field(default_factory=dict)  # those made so far, and their nodes
    _users: weakref.WeakSet[DerivedArguments] = field(default_factory=weakref.WeakSet)

    def free(self) -> None:
        """Drop every array. Each is computed again when it is next needed."""
        for memo in self.arrays.values():
            memo.sources = memo.result = None
        for derivation in self.derivations.values():
            derivation.executable = None  # it is bound to the device that the weights were on
        for user in self._users:
            user._last = None

    def arguments(
        self, hoisted: Trace, weights: Sequence[Value], compiler: Compiler, store: WeightStore | None
    ) -> DerivedArguments:
        """The outputs of `hoisted`, whose inputs are `weights`."""
        places, parts = {var: place for place, var in enumerate(hoisted.inputs)}, []
        for trace in each_output(hoisted):
            sources, memo = [places[var] for var in trace.inputs], None
            if trace.equations:
                derivation = self.derivations.setdefault(key := structure(trace), _Derivation(trace, compiler))
                memo = self.arrays.setdefault((key, *(weights[place] for place in sources)), _Memo(derivation))
            parts.append((memo, sources))
        self._users.add(found := DerivedArguments(parts, weights, store, self._users))
        return found
