"""Changing what the graph stores."""

from sdjax.ops.context import assign
from sdjax.ops.geometry import same_shape
from sdjax.ops.problems import dtype_problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Other, State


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
