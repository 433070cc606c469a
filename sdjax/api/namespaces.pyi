# Generated from the op registry by tools/generate.py. Do not edit.
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from numpy.typing import ArrayLike, DTypeLike

from sdjax.api.variable import SDVariable
from sdjax.ops.options import LossReduce

Operand: TypeAlias = SDVariable | ArrayLike | Sequence[Any]

class Namespace:
    def __init__(self, sd: Any) -> None: ...

class SDBaseOps:
    """The ops that are methods of `SameDiff` itself."""
    def all(self, x: Operand, axis: int | Sequence[int] | None | SDVariable | Sequence[Any] = ..., *, keepdims: bool = ..., name: str | None = ...) -> SDVariable:
        """Whether every element is true, or not zero."""
    def any(self, x: Operand, axis: int | Sequence[int] | None | SDVariable | Sequence[Any] = ..., *, keepdims: bool = ..., name: str | None = ...) -> SDVariable:
        """Whether some element is true, or not zero."""
    def argmax(self, x: Operand, axis: int | Sequence[int] | None | SDVariable | Sequence[Any] = ..., *, keepdims: bool = ..., last: bool = ..., name: str | None = ...) -> SDVariable:
        """The int64 position of the greatest element: the first of ties, or the `last`.

        Over several axes, it is the position in their row-major order."""
    def argmin(self, x: Operand, axis: int | Sequence[int] | None | SDVariable | Sequence[Any] = ..., *, keepdims: bool = ..., last: bool = ..., name: str | None = ...) -> SDVariable:
        """The int64 position of the least element: the first of ties, or the `last`.

        Over several axes, it is the position in their row-major order."""
    def argwhere(self, x: Operand, *, size: int | Sequence[int] | None | SDVariable | Sequence[Any] = ..., name: str | None = ...) -> SDVariable:
        """The int64 coordinates of the elements that are not zero, one to a row. Rows of -1 pad them to `size`."""
    def assign_variable(self, stored: Operand, value: Operand, *, name: str | None = ...) -> SDVariable:
        """`value`, which a run that computes this also stores in a variable or constant, for the runs after it.

        Within the run, other ops read the old value, unless they have a control dependency on this one."""
    def broadcast_to(self, x: Operand, shape: int | Sequence[int] | SDVariable | Sequence[Any], *, both_ways: bool = ..., name: str | None = ...) -> SDVariable:
        """x repeated to fill `shape`. With `both_ways`, the shape also stretches to fit x."""
    def cast_to(self, x: Operand, dtype: DTypeLike, *, name: str | None = ...) -> SDVariable:
        """x as another dtype. Floats become integers by rounding toward zero."""
    def concat(self, *inputs: Operand, axis: int | SDVariable | Sequence[Any], name: str | None = ...) -> SDVariable:
        """The tensors joined along an existing axis."""
    def eq(self, x: Operand, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x == y, as booleans."""
    def expand_dims(self, x: Operand, axis: int | Sequence[int] | SDVariable | Sequence[Any], *, name: str | None = ...) -> SDVariable:
        """x with new axes of size 1, at these positions of the result."""
    def fill(self, shape: int | Sequence[int] | SDVariable | Sequence[Any], dtype: DTypeLike = ..., value: bool | int | float = ..., *, name: str | None = ...) -> SDVariable:
        """A tensor in which every element is `value`."""
    def gather(self, x: Operand, indices: Operand, axis: int | SDVariable | Sequence[Any] = ..., *, name: str | None = ...) -> SDVariable:
        """The slices of x at `indices` along an axis, which the axes of `indices` replace."""
    def gather_nd(self, x: Operand, indices: Operand, *, batch_dims: int = ..., name: str | None = ...) -> SDVariable:
        """The slices of x whose coordinates the last axis of `indices` holds.

        The first `batch_dims` axes are shared by both, and each batch is indexed on its own."""
    def gt(self, x: Operand, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x > y, as booleans."""
    def gte(self, x: Operand, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x >= y, as booleans."""
    def identity(self, x: Operand, *, name: str | None = ...) -> SDVariable:
        """x itself, under another name."""
    def lt(self, x: Operand, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x < y, as booleans."""
    def lte(self, x: Operand, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x <= y, as booleans."""
    def max(self, x: Operand, axis: int | Sequence[int] | None | SDVariable | Sequence[Any] = ..., *, keepdims: bool = ..., name: str | None = ...) -> SDVariable:
        """The greatest element; of none, the least value of the dtype. Ties share the gradient."""
    def mean(self, x: Operand, axis: int | Sequence[int] | None | SDVariable | Sequence[Any] = ..., *, keepdims: bool = ..., truncate: bool = ..., name: str | None = ...) -> SDVariable:
        """The mean. Integers give float64, or, with `truncate`, their own dtype, rounded toward zero."""
    def min(self, x: Operand, axis: int | Sequence[int] | None | SDVariable | Sequence[Any] = ..., *, keepdims: bool = ..., name: str | None = ...) -> SDVariable:
        """The least element; of none, the greatest value of the dtype. Ties share the gradient."""
    def mmul(self, x: Operand, y: Operand, transpose_x: bool = ..., transpose_y: bool = ..., transpose_z: bool = ..., *, name: str | None = ...) -> SDVariable:
        """x @ y as in NumPy: leading axes broadcast, and a vector acts as a row or a column.

        The flags swap the last two axes of x, of y and of the result."""
    def neq(self, x: Operand, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x != y, as booleans."""
    def one_hot(self, indices: Operand, depth: int | SDVariable | Sequence[Any], axis: int = ..., on: bool | int | float = ..., off: bool | int | float = ..., dtype: DTypeLike = ..., *, name: str | None = ...) -> SDVariable:
        """`on` at each index along a new axis of size `depth`, and `off` elsewhere.

        An index outside [0, depth) gives `off` throughout, which is how padding is usually marked."""
    def ones_like(self, x: Operand, dtype: DTypeLike | None = ..., *, name: str | None = ...) -> SDVariable:
        """Ones in the shape of x, and by default in its dtype."""
    def permute(self, x: Operand, axes: int | Sequence[int] | None | SDVariable | Sequence[Any] = ..., *, name: str | None = ...) -> SDVariable:
        """x with its axes in the order `axes`; by default, reversed."""
    def prod(self, x: Operand, axis: int | Sequence[int] | None | SDVariable | Sequence[Any] = ..., *, keepdims: bool = ..., name: str | None = ...) -> SDVariable:
        """The product, in the dtype of x. Booleans and integers of under 32 bits give int64."""
    def range(self, start: bool | int | float | SDVariable | Sequence[Any], stop: bool | int | float | SDVariable | Sequence[Any], step: bool | int | float | SDVariable | Sequence[Any] = ..., dtype: DTypeLike | None = ..., *, name: str | None = ...) -> SDVariable:
        """start, start + step, ... short of stop. The dtype defaults to int64 for integers, else float32."""
    def rank(self, x: Operand, *, name: str | None = ...) -> SDVariable:
        """The number of axes, as an int64 scalar."""
    def reshape(self, x: Operand, shape: int | Sequence[int] | SDVariable | Sequence[Any], *, zero_copies: bool = ..., name: str | None = ...) -> SDVariable:
        """The elements of x, in row-major order, in another shape.

        One size may be -1, for whatever is left. With `zero_copies`, a 0 stands for that axis's size in x."""
    def shape(self, x: Operand, *, start: int = ..., end: int | None = ..., name: str | None = ...) -> SDVariable:
        """The sizes `x.shape[start:end]` when the graph runs, as an int64 vector."""
    def size(self, x: Operand, *, name: str | None = ...) -> SDVariable:
        """The number of elements, as an int64 scalar."""
    def size_at(self, x: Operand, axis: int, *, name: str | None = ...) -> SDVariable:
        """The size of one axis, as an int64 scalar."""
    def split(self, x: Operand, num_split: int, axis: int | SDVariable | Sequence[Any] = ..., *, sizes: int | Sequence[int] | None | SDVariable | Sequence[Any] = ..., ragged: bool = ..., name: str | Sequence[str] | None = ...) -> tuple[SDVariable, ...]:
        """x cut along an axis into `num_split` equal parts, or into parts of the given `sizes`.

        One of the sizes may be -1, for whatever is left. With `ragged`, parts are rounded up and the last is short."""
    def squeeze(self, x: Operand, axis: int | Sequence[int] | None | SDVariable | Sequence[Any] = ..., *, name: str | None = ...) -> SDVariable:
        """x without the given axes, which must have size 1; by default, without all such axes."""
    def stack(self, *inputs: Operand, axis: int, name: str | None = ...) -> SDVariable:
        """Tensors of one shape, joined along a new axis."""
    def stop_gradient(self, x: Operand, *, name: str | None = ...) -> SDVariable:
        """x itself, treated as a constant by differentiation."""
    def sum(self, x: Operand, axis: int | Sequence[int] | None | SDVariable | Sequence[Any] = ..., *, keepdims: bool = ..., name: str | None = ...) -> SDVariable:
        """The sum, in the dtype of x. Booleans and integers of under 32 bits give int64."""
    def tile(self, x: Operand, repeat: int | Sequence[int] | SDVariable | Sequence[Any], *, name: str | None = ...) -> SDVariable:
        """x repeated `repeat[i]` times along each axis i."""
    def transpose(self, x: Operand, axes: int | Sequence[int] | None | SDVariable | Sequence[Any] = ..., *, name: str | None = ...) -> SDVariable:
        """x with its axes in the order `axes`; by default, reversed."""
    def where(self, condition: Operand, x: Operand, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x where the condition holds, and y elsewhere."""
    def zeros_like(self, x: Operand, dtype: DTypeLike | None = ..., *, name: str | None = ...) -> SDVariable:
        """Zeros in the shape of x, and by default in its dtype."""

class SDVariableOps:
    """The ops that are methods of `SDVariable`, which is their first operand."""
    def add(self, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x + y."""
    def all(self, axis: int | Sequence[int] | None | SDVariable | Sequence[Any] = ..., *, keepdims: bool = ..., name: str | None = ...) -> SDVariable:
        """Whether every element is true, or not zero."""
    def any(self, axis: int | Sequence[int] | None | SDVariable | Sequence[Any] = ..., *, keepdims: bool = ..., name: str | None = ...) -> SDVariable:
        """Whether some element is true, or not zero."""
    def argmax(self, axis: int | Sequence[int] | None | SDVariable | Sequence[Any] = ..., *, keepdims: bool = ..., last: bool = ..., name: str | None = ...) -> SDVariable:
        """The int64 position of the greatest element: the first of ties, or the `last`.

        Over several axes, it is the position in their row-major order."""
    def argmin(self, axis: int | Sequence[int] | None | SDVariable | Sequence[Any] = ..., *, keepdims: bool = ..., last: bool = ..., name: str | None = ...) -> SDVariable:
        """The int64 position of the least element: the first of ties, or the `last`.

        Over several axes, it is the position in their row-major order."""
    def astype(self, dtype: DTypeLike, *, name: str | None = ...) -> SDVariable:
        """x as another dtype. Floats become integers by rounding toward zero."""
    def cast_to(self, dtype: DTypeLike, *, name: str | None = ...) -> SDVariable:
        """x as another dtype. Floats become integers by rounding toward zero."""
    def div(self, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x / y, rounded toward zero for integers. The `/` operator gives floats instead."""
    def eq(self, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x == y, as booleans."""
    def expand_dims(self, axis: int | Sequence[int] | SDVariable | Sequence[Any], *, name: str | None = ...) -> SDVariable:
        """x with new axes of size 1, at these positions of the result."""
    def gt(self, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x > y, as booleans."""
    def gte(self, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x >= y, as booleans."""
    def lt(self, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x < y, as booleans."""
    def lte(self, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x <= y, as booleans."""
    def max(self, axis: int | Sequence[int] | None | SDVariable | Sequence[Any] = ..., *, keepdims: bool = ..., name: str | None = ...) -> SDVariable:
        """The greatest element; of none, the least value of the dtype. Ties share the gradient."""
    def mean(self, axis: int | Sequence[int] | None | SDVariable | Sequence[Any] = ..., *, keepdims: bool = ..., truncate: bool = ..., name: str | None = ...) -> SDVariable:
        """The mean. Integers give float64, or, with `truncate`, their own dtype, rounded toward zero."""
    def min(self, axis: int | Sequence[int] | None | SDVariable | Sequence[Any] = ..., *, keepdims: bool = ..., name: str | None = ...) -> SDVariable:
        """The least element; of none, the greatest value of the dtype. Ties share the gradient."""
    def mmul(self, y: Operand, transpose_x: bool = ..., transpose_y: bool = ..., transpose_z: bool = ..., *, name: str | None = ...) -> SDVariable:
        """x @ y as in NumPy: leading axes broadcast, and a vector acts as a row or a column.

        The flags swap the last two axes of x, of y and of the result."""
    def mul(self, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x * y."""
    def neg(self, *, name: str | None = ...) -> SDVariable:
        """-x."""
    def neq(self, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x != y, as booleans."""
    def pow(self, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x to the power y. An integer x takes no negative power."""
    def prod(self, axis: int | Sequence[int] | None | SDVariable | Sequence[Any] = ..., *, keepdims: bool = ..., name: str | None = ...) -> SDVariable:
        """The product, in the dtype of x. Booleans and integers of under 32 bits give int64."""
    def squeeze(self, axis: int | Sequence[int] | None | SDVariable | Sequence[Any] = ..., *, name: str | None = ...) -> SDVariable:
        """x without the given axes, which must have size 1; by default, without all such axes."""
    def stop_gradient(self, *, name: str | None = ...) -> SDVariable:
        """x itself, treated as a constant by differentiation."""
    def sub(self, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x - y."""
    def sum(self, axis: int | Sequence[int] | None | SDVariable | Sequence[Any] = ..., *, keepdims: bool = ..., name: str | None = ...) -> SDVariable:
        """The sum, in the dtype of x. Booleans and integers of under 32 bits give int64."""

class SDMath(Namespace):
    """`sd.math`: element-wise mathematics and statistics."""
    def abs(self, x: Operand, *, name: str | None = ...) -> SDVariable:
        """The absolute value. Its gradient at 0 is 0."""
    def add(self, x: Operand, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x + y."""
    def and_(self, x: Operand, y: Operand, *, name: str | None = ...) -> SDVariable:
        """True where both booleans are."""
    def ceil(self, x: Operand, *, name: str | None = ...) -> SDVariable:
        """x rounded up."""
    def cos(self, x: Operand, *, name: str | None = ...) -> SDVariable:
        """The cosine of x in radians."""
    def count_non_zero(self, x: Operand, axis: int | Sequence[int] | None | SDVariable | Sequence[Any] = ..., *, keepdims: bool = ..., name: str | None = ...) -> SDVariable:
        """How many elements are not zero, as int64."""
    def div(self, x: Operand, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x / y, rounded toward zero for integers. The `/` operator gives floats instead."""
    def erf(self, x: Operand, *, name: str | None = ...) -> SDVariable:
        """The Gauss error function."""
    def exp(self, x: Operand, *, name: str | None = ...) -> SDVariable:
        """e to the power x."""
    def floor(self, x: Operand, *, name: str | None = ...) -> SDVariable:
        """x rounded down."""
    def floor_div(self, x: Operand, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x // y: the quotient, rounded down."""
    def floor_mod(self, x: Operand, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x % y: the remainder, with the sign of y."""
    def is_nan(self, x: Operand, *, name: str | None = ...) -> SDVariable:
        """True where x is NaN."""
    def log(self, x: Operand, *, name: str | None = ...) -> SDVariable:
        """The natural logarithm."""
    def log1p(self, x: Operand, *, name: str | None = ...) -> SDVariable:
        """log(1 + x), accurate for small x."""
    def max(self, x: Operand, y: Operand, *, name: str | None = ...) -> SDVariable:
        """The greater of x and y, element by element. NaN wins."""
    def min(self, x: Operand, y: Operand, *, name: str | None = ...) -> SDVariable:
        """The lesser of x and y, element by element. NaN wins."""
    def mul(self, x: Operand, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x * y."""
    def neg(self, x: Operand, *, name: str | None = ...) -> SDVariable:
        """-x."""
    def or_(self, x: Operand, y: Operand, *, name: str | None = ...) -> SDVariable:
        """True where either boolean is."""
    def pow(self, x: Operand, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x to the power y. An integer x takes no negative power."""
    def reciprocal(self, x: Operand, *, name: str | None = ...) -> SDVariable:
        """1 / x."""
    def rsqrt(self, x: Operand, *, name: str | None = ...) -> SDVariable:
        """1 / sqrt(x)."""
    def sign(self, x: Operand, *, name: str | None = ...) -> SDVariable:
        """-1, 0 or 1, by the sign of x."""
    def sin(self, x: Operand, *, name: str | None = ...) -> SDVariable:
        """The sine of x in radians."""
    def sqrt(self, x: Operand, *, name: str | None = ...) -> SDVariable:
        """The square root."""
    def square(self, x: Operand, *, name: str | None = ...) -> SDVariable:
        """x * x."""
    def sub(self, x: Operand, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x - y."""
    def tanh(self, x: Operand, *, name: str | None = ...) -> SDVariable:
        """The hyperbolic tangent."""
    def xor(self, x: Operand, y: Operand, *, name: str | None = ...) -> SDVariable:
        """True where exactly one of the booleans is."""

class SDNN(Namespace):
    """`sd.nn`: activations and layers."""
    def gelu(self, x: Operand, *, approximate: Literal['sigmoid', 'tanh', 'none'] = ..., name: str | None = ...) -> SDVariable:
        """The Gaussian error linear unit: x * Phi(x) with `approximate="none"`, as in PyTorch.

        The default is Java's x * sigmoid(1.702 x); "tanh" is the form that GPT-2 uses."""
    def linear(self, x: Operand, weights: Operand, bias: Operand | None = ..., *, name: str | None = ...) -> SDVariable:
        """x @ weights + bias, for weights of shape (in, out)."""
    def log_softmax(self, x: Operand, axis: int = ..., *, name: str | None = ...) -> SDVariable:
        """The logarithm of `softmax`, without its underflow."""
    def relu(self, x: Operand, cutoff: float = ..., *, name: str | None = ...) -> SDVariable:
        """max(x, cutoff). Its gradient at the cutoff is 0."""
    def sigmoid(self, x: Operand, *, name: str | None = ...) -> SDVariable:
        """1 / (1 + exp(-x))."""
    def softmax(self, x: Operand, axis: int = ..., *, name: str | None = ...) -> SDVariable:
        """exp(x), scaled to sum to 1 along an axis."""
    def tanh(self, x: Operand, *, name: str | None = ...) -> SDVariable:
        """The hyperbolic tangent."""

class SDCNN(Namespace):
    """`sd.cnn`: convolutions and pooling."""

class SDRNN(Namespace):
    """`sd.rnn`: recurrent layers."""

class SDImage(Namespace):
    """`sd.image`: resizing, cropping and colour."""

class SDRandom(Namespace):
    """`sd.random`: random numbers, drawn anew at each run."""
    def normal(self, mean: float = ..., stddev: float = ..., dtype: DTypeLike = ..., shape: int | Sequence[int] | SDVariable | Sequence[Any] = ..., *, name: str | None = ...) -> SDVariable:
        """Draws from a normal distribution."""

class SDLinalg(Namespace):
    """`sd.linalg`: linear algebra."""
    def matmul(self, x: Operand, y: Operand, transpose_x: bool = ..., transpose_y: bool = ..., transpose_z: bool = ..., *, name: str | None = ...) -> SDVariable:
        """x @ y as in NumPy: leading axes broadcast, and a vector acts as a row or a column.

        The flags swap the last two axes of x, of y and of the result."""
    def mmul(self, x: Operand, y: Operand, transpose_x: bool = ..., transpose_y: bool = ..., transpose_z: bool = ..., *, name: str | None = ...) -> SDVariable:
        """x @ y as in NumPy: leading axes broadcast, and a vector acts as a row or a column.

        The flags swap the last two axes of x, of y and of the result."""

class SDBitwise(Namespace):
    """`sd.bitwise`: ops on the bits of integers."""
    def and_(self, x: Operand, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x & y."""
    def or_(self, x: Operand, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x | y."""
    def xor(self, x: Operand, y: Operand, *, name: str | None = ...) -> SDVariable:
        """x ^ y."""

class SDLoss(Namespace):
    """`sd.loss`: loss functions. Each marks its result as a loss of the graph."""
    def mean_squared_error(self, labels: Operand, predictions: Operand, weights: Operand | None = ..., loss_reduce: LossReduce | str = ..., *, name: str | None = ...) -> SDVariable:
        """(predictions - labels)^2 for each element, with no factor of a half."""
    def sigmoid_cross_entropy(self, labels: Operand, logits: Operand, weights: Operand | None = ..., loss_reduce: LossReduce | str = ..., label_smoothing: float = ..., *, name: str | None = ...) -> SDVariable:
        """Binary cross entropy for each element. Smoothing s makes the labels y (1 - s) + s / 2."""
    def softmax_cross_entropy(self, labels: Operand, logits: Operand, weights: Operand | None = ..., loss_reduce: LossReduce | str = ..., label_smoothing: float = ..., *, name: str | None = ...) -> SDVariable:
        """Cross entropy over the last axis against one-hot or soft labels, with a weight for each example.

        Smoothing s makes the labels y (1 - s) + s / classes."""
    def sparse_softmax_cross_entropy(self, logits: Operand, labels: Operand, *, name: str | None = ...) -> SDVariable:
        """Cross entropy over the last axis against class numbers: one loss for each example, not reduced."""
