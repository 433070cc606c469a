"""Ops that change what the graph stores, or stand for a choice between branches."""

from sdjax.ops.context import assign, require, xp
from sdjax.ops.geometry import same_shape
from sdjax.ops.problems import dtype_problem, shape_problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Mask, Other, State, Tensor


@op("sd")
def assign_variable(stored: State, value: Other) -> Array:
    """`value`, which a run that computes this also stores in a variable or constant, for the runs after it.

    Within the run, other ops read the old value, unless they have a control dependency on this one.
    """
    same_shape(stored, value)
    if value.dtype != stored.dtype:
        raise dtype_problem(
            f"cannot store {{}}, which is {value.dtype}, in {{}}, which is {stored.dtype}", value, stored
        )
    assign("stored", value)
    return value


@op()
def switch(x: Tensor, predicate: Mask, *, when: bool) -> Array:
    """x, on the side of a `switch_op` that is live when the predicate is `when`."""
    if predicate.size != 1:
        raise shape_problem(f"needs one boolean, but {{}} has {predicate.size}", predicate)
    require(xp.equal(predicate, when), "was needed on the side of the switch that was not taken; merge the sides")
    return x
