"""How an op declares its test cases. `test_generic.py` runs every check on each of them."""

import dataclasses
import functools
import importlib
import os
import pkgutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import sdjax
from sdjax.ops import OPS


@dataclasses.dataclass
class Case:
    op: str
    reference: Callable
    args: tuple
    kwargs: dict
    gradient: bool | tuple[int, ...] = True
    result_dtype: Any = None
    half: bool = True
    batchable: bool = True
    tolerance: float = 1.0
    training: bool = False
    open_sizes: bool = True
    random: bool = False
    exact_shape: bool = True
    call: Callable | None = None

    def but(self, **changes):
        """This case with other expectations:

        gradient: False where the reference jumps or has a kink at the inputs, or the positions, among the
            arrays, of those to check.
        result_dtype: The dtype of a float result (a list for several), if not that of the float inputs.
        half: False where 16-bit floats cannot give a comparable result.
        batchable: False where the inputs' values decide a shape, which rules out the caller's jit and vmap.
        tolerance: A factor on all tolerances, for an ill-conditioned op.
        call: `call(sd, *args)` builds the results, for an op that cannot stand alone.
        exact_shape: False where inference cannot know the sizes of the results.
        training: True to run it in training mode.
        open_sizes: False where the number of results follows from a size.
        """
        return dataclasses.replace(self, **changes)

    @property
    def arrays(self):
        items = [item for x in (*self.args, *self.kwargs.values()) for item in (x if isinstance(x, list) else [x])]
        return [item for item in items if isinstance(item, np.ndarray)]

    def build(self, arrays, open_sizes=False, seed=0, through=None):
        """A graph that calls the op, its results, and the feeds for it. `through(sd)` gives the method to call."""
        sd = sdjax.SameDiff(seed, precision="highest")
        feeds, remaining = {}, iter(arrays)

        def operand(x):
            if not isinstance(x, np.ndarray):
                return [operand(item) for item in x] if isinstance(x, list) else x
            feeds[name := f"in{len(feeds)}"] = x = next(remaining)
            return sd.placeholder(name, [None] * x.ndim if open_sizes else x.shape, x.dtype)

        args, kwargs = [operand(x) for x in self.args], {key: operand(x) for key, x in self.kwargs.items()}
        through = through or (self.call and (lambda sd: functools.partial(self.call, sd)))
        results = through(sd)(*args, **kwargs) if through else sd._build(OPS[self.op], args, kwargs, None)
        return sd, as_list(results), feeds


def case(op, reference, /, *args, **kwargs):
    """A call of `op`, in which each NumPy array, also in a list, becomes a fed placeholder. All else stays as it is.

    `reference` gets just the arrays, in order, with floats as float64, and returns the result or a list of
    them. It must not use sdjax or JAX. Gradients are checked against its finite differences.
    """
    return Case(op, reference, args, kwargs)


def random_case(op, check, /, *args, **kwargs):
    """A call of a random op. `check(*results, *arrays)` asserts their dtype, shape and distribution."""
    return Case(op, check, args, kwargs, random=True, training=True)


def as_list(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def _generator(*key):
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def floats(*shape, low=-2.0, high=2.0, seed=0):
    """Float32 values that depend on the arguments alone: give two arrays of one shape different seeds."""
    return np.asarray(_generator(shape, low, high, seed).uniform(low, high, shape), np.float32)


def positive(*shape, seed=0):
    return floats(*shape, low=0.25, high=3.0, seed=seed)


def ints(*shape, low=-9, high=10, dtype=np.int32, seed=0):
    return np.asarray(_generator(shape, low, high, seed).integers(low, high, shape), dtype)


def bools(*shape, seed=0):
    return np.asarray(_generator(shape, seed).random(shape) < 0.5)


def array(values, dtype=np.float32):
    return np.array(values, dtype)


def all_cases():
    """The CASES of every module in `cases/`, or of those that the environment's CASES=a,b names."""
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).with_name("cases"))])]
    names = os.environ["CASES"].split(",") if os.environ.get("CASES") else names
    return [each for name in names for each in importlib.import_module(f"tests.ops.cases.{name}").CASES]
