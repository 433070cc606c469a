"""Branches, loops and tensor arrays."""

import numpy as np

from tests.java.calling import graph
from tests.ops.harness import array, floats

X = floats(2, 3)


def branch(java, sd, x, limit):
    return sd.ifCond(lambda sd: x.sum([]).gt(limit), lambda sd: x.mul(2.0).add(limit), lambda sd: sd.math().sin(x))


def constant_branch(java, sd, limit):
    return sd.ifCond(lambda sd: limit.gt(0.0), lambda sd: limit.add(1.0), lambda sd: sd.constant(array(7)))


def switch_and_merge(java, sd, x, predicate):
    off, on = sd.switchOp(x, predicate)
    return sd.merge(off.add(1.0), on.mul(3.0))


def count(sd):
    return sd.constant(array(0, np.int32))


def loop(java, sd, x, y):
    return sd.whileLoop([count(sd), x], lambda sd, v: v[0].lt(3.0), lambda sd, v: [v[0].add(1.0), v[1].mul(y).add(1.0)])


def loop_to_a_fed_bound(java, sd, x, bound):
    return sd.whileLoop(
        [count(sd), bound, x], lambda sd, v: v[0].lt(v[1]), lambda sd, v: [v[0].add(1.0), v[1], sd.math().cos(v[2])]
    )[2]


def branch_in_loop(java, sd, x):
    def step(sd, v):
        return [v[0].add(1.0), sd.ifCond(lambda sd: v[0].gt(1.0), lambda sd: v[1].mul(2.0), lambda sd: v[1].add(1.0))]

    return sd.whileLoop([count(sd), x], lambda sd, v: v[0].lt(4.0), step)[1]


def nested_loops(java, sd, x):
    def outer(sd, v):
        inner = sd.whileLoop(
            [v[0].add(0.0), v[1].add(0.0)], lambda sd, w: w[0].gt(0.0), lambda sd, w: [w[0].sub(1.0), w[1].add(1.0)]
        )
        return [v[0].add(1.0), inner[1].mul(2.0)]

    return sd.whileLoop([count(sd), x], lambda sd, v: v[0].lt(3.0), outer)[1]


def loop_in_branch(java, sd, x, limit):
    return sd.ifCond(lambda sd: limit.gt(0.0), lambda sd: loop(java, sd, x.neg(), x.mul(0.5))[1], lambda sd: x.neg())


def written(sd, x, y):
    items = sd.tensorArray("FLOAT")
    first = items.write(items.getVar(), 0, x.neg())  # Java cannot write a placeholder itself
    return items, items.write(first, 1, y.neg())


def array_stack(java, sd, x, y):
    items, flow = written(sd, x, y)
    return items.stack(flow)


def array_gather(java, sd, x, y):
    items, flow = written(sd, x, y)
    return items.gather(flow, [1, 0])


def array_read(java, sd, x, y):
    items, flow = written(sd, x, y)
    read = items.read(1)
    read.addControlDependency(flow)
    return read


def array_concat(java, sd, x, y):
    items, flow = written(sd, x, y)
    joined = items.concat(flow)
    joined.addControlDependency(flow)
    return joined


def array_size(java, sd, x, y):
    items, flow = written(sd, x, y)
    return items.size(flow)


def array_unstack(java, sd, x):
    items = sd.tensorArray("FLOAT")
    return items.stack(items.unstack(items.getVar(), x.neg()))


def array_scatter(java, sd, x):
    items = sd.tensorArray("FLOAT")
    return items.stack(items.scatter(items.getVar(), x.neg(), [1, 0]))


def indexed(java, sd, x):
    index = java["org.nd4j.autodiff.samediff.SDIndex"]
    return x.get([index.point(-1), index.interval(1, 3)])


def stored_arrays(java, sd):
    dtypes = ("bool", "int8", "int16", "int64", "uint8", "uint16", "uint32", "float16", "bfloat16", "float64")
    constants = [sd.constant(np.arange(6).reshape(2, 3).astype(dtype)) for dtype in dtypes]
    return [sd.identity(each) for each in constants]


CALLS = [
    *(graph("ifCond", X, array(limit))(branch) for limit in (-9, 9)),
    *(graph("ifCond", array(limit))(constant_branch) for limit in (-9, 9)),
    *(graph("switchOp", X, array(on, bool))(switch_and_merge) for on in (False, True)),
    graph("whileLoop", X, floats(3))(loop),
    *(graph("whileLoop", X, array(bound, np.int32))(loop_to_a_fed_bound) for bound in (0, 4)),
    graph("whileLoop", X)(branch_in_loop),
    graph("whileLoop", X)(nested_loops),
    *(graph("whileLoop", X, array(limit))(loop_in_branch) for limit in (-1, 1)),
    *(
        graph("tensorArray", X, X * 2)(each)
        for each in (array_stack, array_gather, array_read, array_concat, array_size)
    ),
    *(graph("tensorArray", X)(each) for each in (array_unstack, array_scatter)),
    graph("get", floats(2, 4, 2))(indexed),
    graph("constant")(stored_arrays),
]
