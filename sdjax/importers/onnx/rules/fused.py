"""The float ops that ONNX Runtime's optimisers and model builders write, as the ops that they stand for."""

from collections.abc import Callable, Sequence
from typing import Any

from sdjax.importers.onnx.registry import NodeBuilder, rule
from sdjax.importers.onnx.rules.attention import MICROSOFT, refuse
from sdjax.importers.onnx.rules.convolutions import Ints, causal_conv_with_state, conv
from sdjax.importers.onnx.rules.layers import gemm
from sdjax.ir.errors import UnsupportedError
from sdjax.ir.graph import Value

# Each activation's op, and its parameters' names and defaults.
_ACTIVATIONS: dict[str, tuple[str, dict[str, float]]] = {
    "": ("identity", {}),
    "Relu": ("relu", {}),
    "Sigmoid": ("sigmoid", {}),
    "Tanh": ("tanh", {}),
    "Softplus": ("softplus", {}),
    "Softsign": ("softsign", {}),
    "HardSwish": ("hard_swish", {}),
    "Elu": ("elu", {"alpha": 1.0}),
    "LeakyRelu": ("leaky_relu", {"alpha": 0.01}),
    "ThresholdedRelu": ("thresholded_relu", {"cutoff": 1.0}),
    "HardSigmoid": ("hard_sigmoid", {"alpha": 0.2, "beta": 0.5}),
    "Selu": ("scaled_elu", {"alpha": 1.6732631921768188, "gamma": 1.0507010221481323}),
    "Clip": ("clip", {"low": float("-inf"), "high": float("inf")}),
}


def _microsoft(op_type: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return rule(op_type, 1, MICROSOFT)


def _activated(b: NodeBuilder, x: Value, activation: str, parameters: Sequence[float | None]) -> Value:
    if activation not in _ACTIVATIONS:
        raise UnsupportedError(f"with the activation {activation!r}")
    op, defaults = _ACTIVATIONS[activation]
    given = {name: value for name, value in zip(defaults, parameters, strict=False) if value is not None}
    return b(op, x, **defaults | given)


def _plus(b: NodeBuilder, x: Value, *others: Value | None) -> Value:
    for other in others:
        x = x if other is None else b("add", x, other)
    return x


@_microsoft("Gelu")
@_microsoft("BiasGelu")
def bias_gelu(b: NodeBuilder, x: Value, bias: Value | None = None) -> Value:
    return b("gelu", _plus(b, x, bias), approximate="none")


@_microsoft("FastGelu")
def fast_gelu(b: NodeBuilder, x: Value, bias: Value | None = None) -> Value:
    return b("gelu", _plus(b, x, bias), approximate="tanh")


@_microsoft("QuickGelu")
def quick_gelu(b: NodeBuilder, x: Value, *, alpha: float = 1.702) -> Value:
    return b("scaled_swish", x, alpha)


@_microsoft("GemmFastGelu")
def gemm_fast_gelu(b: NodeBuilder, x: Value, weights: Value, bias: Value | None = None) -> Value:
    return fast_gelu(b, b("mmul", x, weights), bias)


@_microsoft("BiasSplitGelu")
def bias_split_gelu(b: NodeBuilder, x: Value, bias: Value) -> Value:
    kept, gate = b.several("split", b("add", x, bias), 2, axis=-1)
    return b("gated_linear_unit", gate, kept, "gelu")


@_microsoft("ScaledSiLU")
def scaled_silu(b: NodeBuilder, x: Value, scale: Value | None = None, *, alpha: float = 1.0) -> Value:
    return b("swish", b("mul", x, alpha if scale is None else b("cast_like", scale, x)))


@_microsoft("BiasAdd")
def bias_add(b: NodeBuilder, x: Value, bias: Value, skip: Value) -> Value:
    return _plus(b, x, bias, skip)


@_microsoft("GatedAdd")
def gated_add(b: NodeBuilder, x: Value, y: Value, gate: Value, gate_weight: Value | None = None) -> Value:
    return b("add", x, b("mul", y, gate if gate_weight is None else b("sigmoid", b("mmul", gate, gate_weight))))


@_microsoft("FusedMatMul")
@_microsoft("TransposeMatMul")
def fused_matmul(
    b: NodeBuilder,
    x: Value,
    y: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    x, y = (b("move_axis", each, 0, -2) if moved else each for each, moved in ((x, transBatchA), (y, transBatchB)))
    product = b("mmul", x, y, bool(transA), bool(transB))
    return product if alpha == 1 else b("mul", product, alpha)


@_microsoft("FusedGemm")
def fused_gemm(
    b: NodeBuilder,
    *inputs: Value,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    product = gemm(b, *inputs, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(
        b, product, activation, [activation_alpha, activation_gamma if activation == "Selu" else activation_beta]
    )


@_microsoft("FusedConv")
def fused_conv(
    b: NodeBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    skip: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    result = conv(b, x, weights, bias, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides)
    return _activated(b, _plus(b, result, skip), activation, activation_params)


@_microsoft("NhwcConv")
def channels_last_conv(
    b: NodeBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    x, weights = (b("move_axis", each, -1, 1) for each in (x, weights))
    result = conv(b, x, weights, bias, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides)
    return b("move_axis", result, 1, -1)


@_microsoft("CausalConvWithState")
def causal_conv(
    b: NodeBuilder,
    *inputs: Value,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
) -> Sequence[Value]:
    refuse(channels_last=channels_last, ndim=ndim != 1, state_window=state_window)
    return causal_conv_with_state(b, *inputs, activation=activation, dilation=dilation)


@_microsoft("LinearAttentionGate")
def linear_attention_gate(
    b: NodeBuilder, x: Value, bias: Value, scale: Value, rates: Value | None = None
) -> Sequence[Value]:
    decay = b("cast_like", b("mul", b("softplus", b("add", x, bias)), scale), x)
    return [decay] if rates is None else [decay, b("sigmoid", rates)]


def _statistics(b: NodeBuilder, *statistics: Value) -> list[Value]:
    return [b("cast", each, "float32") for each in statistics[: b.result_count - 1]]


@_microsoft("SkipLayerNormalization")
def skip_layer_normalization(
    b: NodeBuilder,
    x: Value,
    skip: Value,
    gain: Value,
    offset: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> Sequence[Value]:
    total = _plus(b, x, skip, bias)
    result, *statistics = b.several("trailing_layer_norm", total, gain, offset, epsilon=epsilon)
    return [result, *_statistics(b, *statistics), total]


@_microsoft("SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    b: NodeBuilder, x: Value, skip: Value, gain: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> Sequence[Value]:
    total = _plus(b, x, skip, bias)
    result, inverse = b.several("trailing_rms_norm", total, gain, epsilon=epsilon)
    return [result] if b.result_count == 1 else [result, *_statistics(b, b("zeros_like", inverse), inverse), total]


@_microsoft("GatedRMSNorm")
def gated_rms_norm(
    b: NodeBuilder, x: Value, gain: Value, gate: Value, *, activation: str = "silu", epsilon: float = 1e-5
) -> Value:
    if activation not in ("silu", "swish", "sigmoid"):
        raise UnsupportedError(f"with the activation {activation!r}")
    rows = b("trailing_rms_norm", b("reshape", x, [-1, b("size_at", gain, 0)]), gain, epsilon=epsilon)
    opened = b("sigmoid" if activation == "sigmoid" else "swish", gate)
    return b("cast_like", b("mul", b("reshape", rows, b("shape_of", x)), opened), x)


@_microsoft("EmbedLayerNormalization")
def embed_layer_normalization(
    b: NodeBuilder,
    tokens: Value,
    segments: Value | None,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
    gain: Value,
    offset: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Sequence[Value]:
    positions = positions or b("range", 0, b("size_at", tokens, 1))
    total = b("add", b("gather", token_table, tokens), b("gather", position_table, positions))
    total = total if segments is None else b("add", total, b("gather", segment_table, segments))
    result = b("trailing_layer_norm", total, gain, offset, epsilon=epsilon)
    if b.result_count == 1:
        return [result]
    counted = b("zeros_like", tokens) if mask is None else b("eq", mask, 1)
    return [result, b("cast", b("reduce_sum", b("cast", counted, "int32"), 1), "int32"), total]


@_microsoft("GroupNorm")
def group_norm(
    b: NodeBuilder,
    x: Value,
    gain: Value,
    offset: Value,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    result = b("group_norm", x, groups, gain, offset, channels_first=not channels_last, epsilon=epsilon)
    return b("cast_like", b("swish", result) if activation else result, x)


@_microsoft("SkipGroupNorm")
def skip_group_norm(
    b: NodeBuilder,
    x: Value,
    gain: Value,
    offset: Value,
    skip: Value,
    bias: Value | None = None,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Sequence[Value]:
    if not channels_last:
        raise UnsupportedError("with channels_last=0")
    # A skip of [batch, channels] or [batch, 1, 1, channels] is the same for every pixel.
    flat = [b("size_at", x, 0), -1, b("size_at", x, -1)]
    joined = b("reshape", b("add", b("reshape", x, flat), b("reshape", skip, flat)), b("shape_of", x))
    total = _plus(b, joined, bias)
    return [group_norm(b, total, gain, offset, activation=activation, groups=groups, epsilon=epsilon), total]


@_microsoft("MoE")
def mixture_of_experts(
    b: NodeBuilder,
    x: Value,
    router: Value,
    first: Value,
    first_bias: Value | None,
    second: Value,
    second_bias: Value | None = None,
    fc3_experts_weights: Value | None = None,
    fc3_experts_bias: Value | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = float("inf"),
    use_sparse_mixer: int = 0,
) -> Value:
    refuse(fc3_experts_weights=fc3_experts_weights, use_sparse_mixer=use_sparse_mixer)
    shares, choices = b.several("top_k", b("softmax", router), k)
    if normalize_routing_weights:
        shares = b("lp_normalize", shares, p=1)
    hidden = b("grouped_mmul", b("as_matrix", x, -1), first, choices, first_bias, transpose_weights=True)
    if activation_type == "swiglu" and swiglu_fusion == 1:
        gate, linear = (b("slice_axes", hidden, [n], [2**62], [-1], [2]) for n in range(2))
        gate, linear = b("clip", gate, None, swiglu_limit), b("clip", linear, -swiglu_limit, swiglu_limit)
        hidden = b("gated_linear_unit", gate, b("add", linear, activation_beta), "swish", alpha=activation_alpha)
    elif op := {"relu": "relu", "gelu": "precise_gelu", "silu": "swish", "identity": "identity"}.get(activation_type):
        hidden = b(op, hidden)
    else:
        raise UnsupportedError(f"with the activation {activation_type!r} and swiglu_fusion={swiglu_fusion}")
    results = b("grouped_mmul", hidden, second, choices, second_bias, transpose_weights=True)
    return b("reshape", b("einsum", "rp,rpo->ro", shares, results), b("shape_of", x))
