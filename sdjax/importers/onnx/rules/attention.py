"""Attention and rotary embeddings, both the standard's and ONNX Runtime's."""

from collections.abc import Sequence
from typing import Any

from sdjax.formats.refusals import refuse
from sdjax.importers.onnx.registry import MICROSOFT, OnnxBuilder, rule
from sdjax.importers.onnx.rules.layers import stash_dtype
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.graph import Value

_STAGES = dict(enumerate(["scaled", "capped", "masked", "weights"]))


def _attend(
    b: OnnxBuilder,
    operands: Sequence[Value],
    scale: float | None,
    *,
    softcap: float = 0.0,
    stage: str | None = None,
    sinks: Value | float | None = None,
    **masking: Any,
) -> Sequence[Value]:
    """The attended values and, if a `stage` is given, the scores. `masking` is for `attention_mask`.

    It uses `scaled_dot_product_attention` where possible, since kernels and rewrites match that op.
    """
    plain = not softcap and stage is None and sinks is None
    causal = plain and masking.get("after") == 0 and masking.get("offsets") is None
    masking = {key: value for key, value in masking.items() if value is not None and not (causal and key == "after")}
    mask = b("attention_mask", *operands[:2], **masking) if masking.keys() - {"offsets", "pad_mask"} else None
    if plain:
        return [b("scaled_dot_product_attention", *operands, mask, causal=causal, scale=scale)]
    options = {"scale": scale, "softcap": softcap, "stage": stage or "weights"}
    return b.several("attention_with_scores", *operands, mask, sinks, **options)[: 1 + (stage is not None)]


def _with_past(b: OnnxBuilder, new: Sequence[Value], past: Sequence[Value | None]) -> tuple[list[Value], Value | None]:
    """The keys and values appended to their caches, and the caches' length."""
    if all(each is None for each in past):
        return list(new), None
    if None in past:
        raise ValueError("it has only one of the past keys and the past values")
    return [b("concat", old, each, axis=2) for old, each in zip(past, new, strict=True)], b("size_at", past[0], 2)


def _attention(since: int) -> None:
    @rule("Attention", since)
    def attention(
        b: OnnxBuilder,
        queries: Value,
        keys: Value,
        values: Value,
        mask: Value | None = None,
        past_keys: Value | None = None,
        past_values: Value | None = None,
        lengths: Value | None = None,
        *,
        is_causal: int = 0,
        kv_num_heads: int = 0,
        left_window_size: int = -1,
        q_num_heads: int = 0,
        qk_matmul_output_mode: int = 0,
        right_window_size: int = -1,
        scale: float | None = None,
        softcap: float = 0.0,
        softmax_precision: int = 1,
    ) -> Sequence[Value]:
        stash_dtype(softmax_precision)
        if qk_matmul_output_mode not in _STAGES or min(left_window_size, right_window_size) < -1:
            raise ValueError("its qk_matmul_output_mode or a window size is out of range")
        q, *new = b.several("split_heads", queries, keys, values, heads=q_num_heads, key_heads=kv_num_heads)
        present, offsets = _with_past(b, new, [past_keys, past_values])
        if offsets is None and lengths is not None:
            offsets = b("sub", lengths, b("size_at", q, 2))
        attended, *scores = _attend(
            b,
            [q, *present],
            scale,
            softcap=softcap,
            stage=_STAGES[qk_matmul_output_mode] if b.result_count > 3 else None,
            mask=mask,
            lengths=lengths,
            offsets=offsets,
            before=None if left_window_size < 0 else left_window_size,
            after=0 if is_causal else None if right_window_size < 0 else right_window_size,
            pad_mask=since > 23,
        )
        return [b("merge_heads", attended, queries), *present, *(b("cast_like", each, queries) for each in scores)]


_attention(23)
_attention(24)  # a mask may be shorter than the keys


def _score_bias(b: OnnxBuilder, padding: Value | None, keys: Value, fill: float, bias: Value | None) -> Value | None:
    if padding is None:
        return bias
    hiding = b("key_padding_bias", padding, keys, fill=fill)
    return hiding if bias is None else b("add", hiding, bias)


@rule("Attention", 1, MICROSOFT)
def projected_attention(
    b: OnnxBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    padding: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Sequence[Value]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    joined = b("linear", x, weights, bias)
    parts = b.several("split_v", joined, qkv_hidden_sizes, axis=2) if qkv_hidden_sizes else [joined]
    q, *new = b.several("split_heads", *parts, heads=num_heads, key_heads=num_heads)
    present, offsets = _with_past(b, new, [] if past is None else [b("gather", past, n) for n in range(2)])
    mask = _score_bias(b, padding, present[0], mask_filter_value, attention_bias)
    (attended,) = _attend(
        b, [q, *present], scale or None, mask=mask, offsets=offsets, after=0 if unidirectional == 1 else None
    )
    return [b("merge_heads", attended, x), *([b("stack", *present, axis=0)] if b.result_count > 1 else [])]


@rule("MultiHeadAttention", 1, MICROSOFT)
def multi_head_attention(
    b: OnnxBuilder,
    queries: Value,
    keys: Value | None = None,
    values: Value | None = None,
    bias: Value | None = None,
    padding: Value | None = None,
    attention_bias: Value | None = None,
    past_keys: Value | None = None,
    past_values: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Sequence[Value]:
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if past_keys is not None and b.result_count < 3:  # ONNX Runtime joins the past and the new keys only in those
        raise UnsupportedError("with a past and no present outputs")
    q, *new = b.several("split_heads", queries, keys, values, bias, heads=num_heads, key_heads=num_heads)
    present, offsets = _with_past(b, new, [past_keys, past_values])
    if (
        unidirectional == 1 and keys is not None
    ):  # the last query sees every key, even if there are more keys than queries
        steps = b("size_at", q, 2)
        is_last = b("eq", b("reshape", b("range", 0, steps), (1, -1)), b("sub", steps, 1))
        offsets = b("where", is_last, b("size_at", present[0], 2), offsets or 0)
    attended, *scores = _attend(
        b,
        [q, *present],
        scale or None,
        stage="masked" if b.result_count > 3 else None,
        mask=_score_bias(b, padding, present[0], mask_filter_value, attention_bias),
        offsets=offsets,
        after=0 if unidirectional == 1 else None,
    )
    return [b("merge_heads", attended, queries), *present, *scores]


@rule("GroupQueryAttention", 1, MICROSOFT)
def group_query_attention(
    b: OnnxBuilder,
    queries: Value,
    keys: Value | None,
    values: Value | None,
    past_keys: Value | None,
    past_values: Value | None,
    last_positions: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    attention_bias: Value | None = None,
    sinks: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    query_gain: Value | None = None,
    key_gain: Value | None = None,
    query_lengths: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> Sequence[Value]:
    if k_scale or v_scale or {k_quant_type, v_quant_type} != {"NONE"}:
        raise UnsupportedError("with a quantised cache")
    if local_window_size == 0:  # ONNX Runtime's kernels disagree on whether it hides every key or none
        raise UnsupportedError("with local_window_size=0")
    refuse(qk_output=qk_output)
    if sliding_window_cache and (local_window_size < 0 or past_keys is None or past_values is None):
        raise ValueError("sliding_window_cache needs a local_window_size and a past")
    if sliding_window_cache and query_lengths is not None:
        raise UnsupportedError("with both sliding_window_cache and query_seqlens")
    q, k, v = b.several("split_heads", queries, keys, values, heads=num_heads, key_heads=kv_num_heads)
    lengths = b("add", b("reshape", last_positions, (-1,)), 1)
    # A layer that shares another's cache has no new keys: its past already reaches to the last query.
    steps, new_steps = b("size_at", q, 2), b("size_at", k, 2)
    starts, key_starts = (b("maximum", b("sub", lengths, query_lengths or n), 0) for n in (steps, new_steps))
    if query_gain is not None:
        q = b("rms_norm", q, query_gain, epsilon=q_norm_epsilon or qk_norm_epsilon, trailing=True)
    if key_gain is not None:
        k = b("rms_norm", k, key_gain, epsilon=k_norm_epsilon or qk_norm_epsilon, trailing=True)
    if do_rotary == 1:
        if positions is not None and query_lengths is None:  # a first prompt counts on from the first position
            counted = b("add", b("gather", b("reshape", positions, (-1,)), 0), b("range", 0, steps))
            positions = b("where", b("eq", b("reshape", total_length, ()), steps), counted, positions)
        key_positions = positions and b("slice_axes", positions, [0], b("reshape", new_steps, (1,)), [1])
        q = b("rotate_by_tables", q, cos, sin, positions or starts, interleaved=rotary_interleaved == 1)
        k = b("rotate_by_tables", k, cos, sin, key_positions or starts, interleaved=rotary_interleaved == 1)
    real = query_lengths and b(
        "lt", b("reshape", b("range", 0, steps), (-1, 1)), b("reshape", query_lengths, (-1, 1, 1, 1))
    )

    def unpadded(x: Value) -> Value:
        return x if real is None else b("where", real, x, 0)

    pasts = whole = [past_keys, past_values]
    if sliding_window_cache:
        whole = [b("unwindow_cache", past, key_starts, total_length, window=local_window_size) for past in pasts]
    present = [
        b("extend_cache", unpadded(new), past, starts=key_starts, least_size=total_length)
        for new, past in zip((k, v), whole, strict=True)
    ]
    offsets, sink = starts, sinks or (0.0 if smooth_softmax == 1 else None)  # the default in files is also -1
    if local_window_size > 0 and (softcap > 0 or sink is not None):
        # ONNX Runtime's kernel for these gives a query that is padding the window of the last real one.
        to_last = b("sub", b("reshape", lengths, (-1, 1)), b("range", 1, b("add", steps, 1)))
        offsets = b("minimum", b("reshape", starts, (-1, 1)), to_last)
    (attended,) = _attend(
        b,
        [q, *present],
        scale or None,
        softcap=softcap,
        sinks=sink,
        mask=attention_bias,
        lengths=lengths,
        offsets=offsets,
        before=local_window_size - 1 if local_window_size > 0 else None,
        after=0 if causal else None,
        pad_mask=True,
    )
    if sliding_window_cache:
        present = [
            b("window_cache", *pair, lengths, window=local_window_size) for pair in zip(present, pasts, strict=True)
        ]
    return [b("merge_heads", unpadded(attended), queries), *present]


@rule("RotaryEmbedding", 23)
def rotary_embedding(
    b: OnnxBuilder, *inputs: Value | None, interleaved: int = 0, num_heads: int = 0, rotary_embedding_dim: int = 0
) -> Value:
    size = rotary_embedding_dim or None
    return b("rotate_by_tables", *inputs, heads=num_heads, interleaved=bool(interleaved), rotary_size=size)


@rule("RotaryEmbedding", 1, MICROSOFT)
def microsoft_rotary_embedding(
    b: OnnxBuilder,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    if rotary_embedding_dim and (b.type(cos).shape or (None,))[-1] not in (None, rotary_embedding_dim // 2):
        raise UnsupportedError("with tables of another width than rotary_embedding_dim / 2")  # ONNX Runtime mixes rows
    options = {"interleaved": interleaved, "num_heads": num_heads, "rotary_embedding_dim": rotary_embedding_dim}
    return rotary_embedding(b, x, cos, sin, positions, **options)


@rule("LinearAttention", 27)
@rule("LinearAttention", 1, MICROSOFT)
def linear_attention(
    b: OnnxBuilder,
    queries: Value,
    keys: Value,
    values: Value,
    state: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
) -> Sequence[Value]:
    refuse(state_window=state_window)
    implied = "_".join(name for name, given in (("gated", decay), ("delta", beta)) if given) or "linear"
    if update_rule != implied:
        raise ValueError(f"its update_rule is {update_rule!r}, but it has the inputs of {implied!r}")
    options = {"heads": q_num_heads, "value_heads": v_num_heads or kv_num_heads, "scale": scale or None}
    operands = queries, keys, values, state, decay, beta
    return b.several("linear_attention", *operands, keep_states=b.result_count > 2, **options)
