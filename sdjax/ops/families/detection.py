"""Pooling regions of images [batch, channels, height, width], and choosing among a detector's boxes."""

import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sdjax.ops.context import index_dtype, nan_unless, require, require_range, settle, widened
from sdjax.ops.families.arithmetic import true_divide
from sdjax.ops.geometry import need_rank, need_shape
from sdjax.ops.problems import shape_problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Array, Float, Index, Ints, Size, Static
from sdjax.ops.windows import per_axis

Greedy: TypeAlias = Callable[[Array, Array, Array, Array, int], Array]


def _each_box(pool: Callable[[Array, Array], Array], x: Array, boxes: Array, owners: Array, bins: Ints) -> Array:
    """`pool(owner, box)`, which is [*bins, channels], for one box after another: all at once would fill the memory."""
    need_shape(owners, boxes.shape[:1], "a batch index for each box")
    require_range(owners, 0, len(x), f"got the batch index {{value}} for a batch of {len(x)}")
    if 0 in x.shape[2:]:
        raise shape_problem("cannot pool the empty images of {}", x)
    if len(boxes) == 0 or x.size == 0:
        return jnp.zeros((len(boxes), x.shape[1], *bins), x.dtype)
    owners = jnp.asarray(owners).astype(index_dtype())
    pooled = lax.map(jax.checkpoint(lambda each: pool(*each)), (owners, boxes)).transpose(0, 3, 1, 2)
    return nan_unless(((owners >= 0) & (owners < len(x)))[:, None, None, None], pooled.astype(x.dtype))


class _Taps(NamedTuple):
    """For each bin along one axis, the cells on either side of its samples: all [bins, taps]."""

    cells: Array
    weights: Array
    real: Array  # false for the taps that only fill the array
    samples: Array  # how many each bin has

    def spread(self, size: int, combine: str, empty: float) -> Array:
        """The weights as [bins, size], with those on one cell combined."""
        rows = jnp.arange(len(self.cells), dtype=np.int32)[:, None]
        blank = jnp.full((len(rows), size), empty, self.weights.dtype)
        return getattr(blank.at[rows, self.cells], combine)(jnp.where(self.real, self.weights, empty), mode="drop")


def _taps(start: Array, length: Array, bins: int, size: int, samples: int) -> _Taps:
    step = true_divide(length, jnp.asarray(bins, length.dtype))
    count = jnp.asarray(samples, step.dtype) if samples else jnp.ceil(lax.stop_gradient(step))
    corners, numbers = (start + jnp.arange(bins, dtype=step.dtype) * step)[:, None], jnp.zeros((bins, 1), step.dtype)
    if not samples:
        # Samples are over half a cell apart, so this many cover the image and one place on either side of it.
        samples = 2 * size + 8
        first = jnp.floor((-1 - corners) * count / jnp.where(step > 0, step, 1)) - 1
        numbers = lax.stop_gradient(jnp.clip(first, 0, jnp.maximum(count - 1, 0)))
    numbers += jnp.arange(samples, dtype=step.dtype)[None]
    places = corners + true_divide((numbers + 0.5) * step, jnp.maximum(count, 1))
    inside, places = (places >= -1) & (places <= size), jnp.clip(places, 0, size - 1)
    below = jnp.floor(places)
    cells = jnp.minimum(jnp.concatenate([below, below + 1], 1), size - 1).astype(np.int32)
    weights = jnp.where(jnp.tile(inside, 2), jnp.concatenate([below + 1 - places, places - below], 1), 0)
    return _Taps(cells, weights, jnp.tile(numbers < count, 2), jnp.maximum(count, 1))


def _weighted_maxima(image: Array, taps: _Taps) -> Array:
    """For image [size, a, channels], the greatest weight * cell of each bin, as [a, bins, channels]."""
    most, least = (taps.spread(len(image), *how)[:, :, None, None] for how in (("max", -1), ("min", 2)))
    products = jnp.where(most >= 0, jnp.where(image[None] > 0, most, least) * image[None], -math.inf)
    return jnp.swapaxes(jnp.where(jnp.any(taps.real), jnp.max(products, 1), 0), 0, 1)


@op()
def roi_align(
    x: Float,
    boxes: Float,
    batch_indices: Index,
    bins: Ints,
    *,
    scale: float = 1.0,
    samples: int = 0,
    aligned: bool = True,
    reduction: Literal["mean", "max"] = "mean",
) -> Array:
    """Each box (x1, y1, x2, y2) * scale of its image, pooled to [channels, *bins] from bilinear samples.

    A bin has `samples` on each axis, or if that is 0 its length rounded up. `aligned` moves the boxes back by half a
    cell; without it they are at least one cell wide. "max" is, as in ONNX, the greatest term of any interpolation.
    """
    need_rank(x, 4, 4)
    need_rank(boxes, 2, 2)
    need_shape(boxes, (len(boxes), 4), "boxes of [count, 4]")
    bins, (height, width), images = per_axis(bins, 2, "bins"), x.shape[2:], jnp.moveaxis(widened(x), 1, 3)
    per_axis((samples,), 1, "samples", least=0)

    def pool(owner: Array, box: Array) -> Array:
        corners = box * scale - (0.5 if aligned else 0)
        lengths = corners[2:] - corners[:2] if aligned else jnp.maximum(corners[2:] - corners[:2], 1)
        rows = _taps(corners[1], lengths[1], bins[0], height, samples)
        columns = _taps(corners[0], lengths[0], bins[1], width, samples)
        if samples:
            patch = images.at[owner, rows.cells[:, :, None, None], columns.cells[None, None]].get(mode="clip")
            terms = patch * (rows.weights[:, :, None, None] * columns.weights[None, None])[..., None]
            return jnp.max(terms, (1, 3)) if reduction == "max" else jnp.sum(terms, (1, 3)) / samples**2
        image = lax.dynamic_index_in_dim(images, owner, keepdims=False)
        if reduction == "max":
            return _weighted_maxima(_weighted_maxima(image, rows), columns)
        total = jnp.einsum("yh,hwc,xw->yxc", rows.spread(height, "add", 0), image, columns.spread(width, "add", 0))
        return total / (rows.samples * columns.samples)

    return _each_box(pool, x, widened(boxes), batch_indices, bins)


@op()
def roi_max_pool(x: Float, boxes: Float, bins: Ints, *, scale: float = 1.0) -> Array:
    """The maxima of the bins of each box (batch index, x1, y1, x2, y2), scaled and rounded to cells; 0 for no cell."""
    need_rank(x, 4, 4)
    need_rank(boxes, 2, 2)
    need_shape(boxes, (len(boxes), 5), "boxes of [count, 5]")
    bins, images, boxes = per_axis(bins, 2, "bins"), jnp.moveaxis(x, 1, 3), lax.stop_gradient(widened(boxes))

    def along(image: Array, first: Array, last: Array, count: int) -> Array:
        step = true_divide(jnp.maximum(last - first + 1, 1), jnp.asarray(count, first.dtype))
        edges, cells = jnp.arange(count + 1, dtype=step.dtype)[:, None] * step, jnp.arange(len(image), dtype=step.dtype)
        member = (cells[None] >= first + jnp.floor(edges[:-1])) & (cells[None] < first + jnp.ceil(edges[1:]))
        found = jnp.max(jnp.where(member[:, :, None, None], image[None], -math.inf), 1)
        return jnp.swapaxes(jnp.where(jnp.any(member, 1)[:, None, None], found, 0), 0, 1)

    def pool(owner: Array, box: Array) -> Array:
        x1, y1, x2, y2 = lax.round(box * scale)
        return along(along(lax.dynamic_index_in_dim(images, owner, keepdims=False), y1, y2, bins[0]), x1, x2, bins[1])

    return _each_box(pool, x, boxes[:, 1:], boxes[:, 0].astype(np.int32), bins)


def greedy_suppression(low: Array, high: Array, eligible: Array, iou_threshold: Array, limit: int) -> Array:
    """The positions of up to `limit` boxes that no earlier kept box overlaps too much, padded with -1."""
    areas = jnp.prod(high - low, 1)

    def keep_best(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, kept, left = state
        best = lax.argmax(left, 0, np.int32)
        shared = jnp.prod(jnp.maximum(jnp.minimum(high, high[best][None]) - jnp.maximum(low, low[best][None]), 0), 1)
        left &= ~((shared > 0) & (true_divide(shared, areas + areas[best] - shared) > iou_threshold))
        return count + 1, kept.at[count].set(best, mode="drop"), left.at[best].set(False, mode="drop")

    start = jnp.zeros((), np.int32), jnp.full(limit, -1, np.int32), eligible
    return lax.while_loop(lambda state: (state[0] < limit) & jnp.any(state[2]), keep_best, start)[1]


def suppress_by_class(
    greedy: Greedy,
    boxes: Array,
    scores: Array,
    limit: int,
    iou_threshold: Array | None,
    score_threshold: Array | None,
    centred: bool,
    size: Size,
) -> Array:
    """`batched_non_max_suppression`, with `greedy` for each list of boxes, which it gets best first."""
    need_rank(scores, 3, 3)
    batch, classes, count = scores.shape
    need_shape(boxes, (batch, count, 4), "boxes of [batch, boxes, 4]")
    for threshold in (iou_threshold, score_threshold):
        if threshold is not None and threshold.size != 1:
            raise shape_problem(f"needs one element in {{}}, not {threshold.size}", threshold)
    boxes, scores, limit = lax.stop_gradient(widened(boxes)), lax.stop_gradient(widened(scores)), min(limit, count)
    overlap = jnp.zeros((), boxes.dtype) if iou_threshold is None else lax.stop_gradient(iou_threshold).reshape(())
    require((overlap >= 0) & (overlap <= 1), "needs an iou_threshold in [0, 1]")
    if limit <= 0 or scores.size == 0:
        return jnp.full((*settle(jnp.zeros((), np.int32), size), 3), -1, index_dtype())
    a, b = boxes[..., :2], boxes[..., 2:]
    low, high = (a - b / 2, a + b / 2) if centred else (jnp.minimum(a, b), jnp.maximum(a, b))

    def one_class(low: Array, high: Array, scores: Array) -> Array:
        order = jnp.argsort(-scores, stable=True).astype(np.int32)
        pick = functools.partial(jnp.take, indices=order, axis=0, mode="clip")
        eligible = jnp.ones(count, bool) if score_threshold is None else pick(scores) > score_threshold.reshape(())
        kept = greedy(pick(low), pick(high), eligible, overlap, limit)
        return jnp.where(kept < 0, -1, jnp.take(order, kept, mode="clip"))

    kept = jax.vmap(jax.vmap(one_class, (None, None, 0)))(low, high, scores).ravel().astype(index_dtype())
    (length,) = settle(jnp.sum(kept >= 0), size)
    (places,) = jnp.nonzero(kept >= 0, size=length, fill_value=-1)
    rows = jnp.stack([places // (classes * limit), places // limit % classes, jnp.take(kept, places, mode="clip")], 1)
    return jnp.where(places[:, None] < 0, -1, rows)


@op()
def batched_non_max_suppression(
    boxes: Float,
    scores: Float,
    limit: Static[int],
    iou_threshold: Float | None = None,
    score_threshold: Float | None = None,
    *,
    centred: bool = False,
    size: Size = None,
) -> Array:
    """Rows (example, class, box) for up to `limit` boxes of each class of each example, best first.

    The boxes are [batch, boxes, 4], as two opposite corners or, if `centred`, a centre and two lengths. The scores are
    [batch, classes, boxes], and must be above `score_threshold`. A box is dropped if its intersection over union with
    a kept one is above `iou_threshold`, by default 0.
    """
    return suppress_by_class(greedy_suppression, boxes, scores, limit, iou_threshold, score_threshold, centred, size)
