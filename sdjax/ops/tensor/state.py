"""Ops that update stored tensors or depend on the training mode."""

from sdjax.ir.errors import UnsupportedError
from sdjax.ops.context import assign, is_training
from sdjax.ops.geometry import same_shape
from sdjax.ops.problems import dtype_problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Other, State


@op("sd", strings=True)
def assign_variable(stored: State, value: Other, *, resize: bool = False) -> Array:
    """`value`, which is also stored in a variable or constant for later runs whenever this op is computed.

    Within the run, other ops read the old value, unless they have a control dependency on this one. With
    `resize`, the value may have another shape, except in a run that is differentiated.
    """
    if not resize:
        same_shape(stored, value)
    if value.dtype != stored.dtype:
        raise dtype_problem(
            f"cannot store {{}}, which is {value.dtype}, in {{}}, which is {stored.dtype}", value, stored
        )
    assign("stored", value)
    return value


@op()
def by_mode(training: Other, inference: Other, *, by_default: bool = True) -> Array:
    """One of two tensors, by the training mode. With `training=None`, it is the first only if `by_default`."""
    return training if is_training(default=by_default) else inference


@op(infer=lambda x, **_: x)  # tracing for types is in inference mode
def training_only(x: Other, *, layer: str) -> Array:
    """x itself, a random draw of an imported layer whose inference mode its file lacks. That mode is an error."""
    if not is_training(default=True):
        raise UnsupportedError(
            f"the file does not say what the random layer {layer!r} gives in inference. Import the model with "
            "import_keras, export a call with training=False, or load it with inputs= naming that layer's result."
        )
    return x


@op()
def batch_norm_statistic(
    batch: Other, stored: State, updated: Other | None = None, *, by_default: bool = True
) -> Array:
    """`by_mode` for a batch's mean or variance and the running one, which `fit` sets to `updated`."""
    if not is_training(default=by_default):
        return stored.astype(batch.dtype).reshape(batch.shape)
    if updated is not None and is_training():
        assign("stored", updated)
    return batch
