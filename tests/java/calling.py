"""How a call is declared, so that Java can make it and sdjax can make the same."""

import dataclasses
import importlib
import pkgutil
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np

import sdjax
from tests.java.bridge import JAVA_NAMES
from tests.ops.harness import as_list

SAMEDIFF = "org.nd4j.autodiff.samediff.SameDiff"
OPS = "org.nd4j.linalg.api.ops."
_PYTHON_NAMES = {
    "and": "and_",
    "or": "or_",
    "cReLU": "crelu",
    "isNaN": "is_nan",
    "col2Im": "col2im",
    "im2Col": "im2col",
    "dilation2D": "dilation2d",
    "depthWiseConv2d": "depthwise_conv2d",
    "lstmblock": "lstm_block",
    "reduceAMax": "amax",
    "reduceAmin": "amin",
    "reduceAmean": "amean",
}


def snake(name):
    return _PYTHON_NAMES.get(name) or re.sub("([A-Z])", r"_\1", name).lower()


class Built:
    """An object that a Java builder makes. Its fields may be arrays, which become placeholders."""

    def __init__(self, name, /, **fields):
        self.name, self.fields = name, fields


class Test:
    """A method of `Conditions`."""

    __test__ = False

    def __init__(self, name, *arguments):
        self.name, self.arguments = name, arguments


class Constant:
    """An array that is stored in the graph, not fed."""

    def __init__(self, values, dtype=np.int32):
        self.array = np.array(values, dtype)


@dataclasses.dataclass
class Call:
    """One call.

    Attributes:
        make: Given the JVM, Java's graph and the arguments, it gives the results.
        python: Given sdjax's method and the placeholders, it makes the same call. None passes Java's arguments on.
    """

    name: str
    arguments: tuple
    make: Callable
    is_method: bool = False
    python: Callable | None = None
    random: bool = False
    id: str = ""

    def like(self, python):
        return dataclasses.replace(self, python=python)

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def in_java(self, java):
        """Java's graph, its results, which are named out0, out1, ..., and its feeds."""
        sd, feeds = java[SAMEDIFF].create(), {}

        def convert(x):
            if isinstance(x, np.ndarray):
                feeds[name := f"in{len(feeds)}"] = x
                return sd.placeHolder(name, JAVA_NAMES[x.dtype], x.shape)
            if isinstance(x, Built):
                builder = java[f"{OPS}impl.layers.{x.name}"].builder()
                for field, value in x.fields.items():
                    getattr(builder, field)(convert(value))
                return builder.build()
            if isinstance(x, Test):
                return getattr(java["org.nd4j.linalg.indexing.conditions.Conditions"], x.name)(*x.arguments)
            return sd.constant(x.array) if isinstance(x, Constant) else list(map(convert, x)) if type(x) is list else x

        results = as_list(self.make(java, sd, *map(convert, self.arguments)))
        return sd, [result.rename(f"out{n}") for n, result in enumerate(results)], feeds

    def in_python(self):
        """The results of sdjax's method of the same name."""
        sd, feeds = sdjax.SameDiff(precision="highest"), {}

        def convert(x):
            if isinstance(x, np.ndarray):
                feeds[name := f"in{len(feeds)}"] = x
                return sd.placeholder(name, x.shape, x.dtype)
            if isinstance(x, Built):
                return list(map(convert, x.fields.values()))
            if isinstance(x, Test):
                return getattr(sdjax.Conditions, snake(x.name))(*x.arguments)
            return x.array if isinstance(x, Constant) else list(map(convert, x)) if type(x) is list else x

        arguments = list(map(convert, self.arguments))
        namespace, _, name = self.name.rpartition(".")
        found = getattr(getattr(sd, namespace) if namespace else sd, snake(name))
        results = self.python(found, *map(sd.get_variable, feeds)) if self.python else found(*arguments)
        return list(sd.output(feeds, as_list(results), training=self.random).values())


def method(name, *arguments):
    """A namespace method, such as "math.abs". Each NumPy array becomes a placeholder."""
    namespace, _, short = name.rpartition(".")

    def make(java, sd, *arguments):
        return getattr(getattr(sd, namespace)() if namespace else sd, short)(*arguments)

    return Call(name, arguments, make, is_method=True)


def op_class(name, *arguments):
    """An op that has no method, by its class's constructor."""
    return Call(name, arguments, lambda java, sd, *arguments: java[OPS + name].new(sd, *arguments).outputVariables())


def imported(name, *inputs, i=(), t=(), b=(), d=(), **properties):
    """A custom op that is put together from its arguments, as Java's importers do it."""

    def make(java, sd, *inputs):
        op = java[OPS + name].new()
        op.setSameDiff(sd)
        op.setOwnName("node")
        sd.putOpForId("node", op)
        sd.addArgsFor([each.name() for each in inputs], op)
        op.addIArgument(i)
        op.addTArgument(t)
        op.addBArgument(b)
        op.addDArgument(d)
        if properties:
            op.setPropertiesForFunction(properties)
        return op.outputVariables()

    return Call(name, inputs, make)


def graph(name, *arguments):
    """A decorator for a function of the JVM, Java's graph and the arguments, which builds what it likes."""
    return lambda make: Call(name, arguments, make)


def all_calls():
    """The CALLS of every module in `calls/`, by their ids."""
    modules = pkgutil.iter_modules([str(Path(__file__).with_name("calls"))])
    calls, seen = {}, Counter()
    for call in (
        each for module in modules for each in importlib.import_module(f"tests.java.calls.{module.name}").CALLS
    ):
        name = call.name.removeprefix("impl.")
        call = call.but(id=f"{name}-{seen[name]}")
        calls[call.id] = call
        seen[name] += 1
    return calls
