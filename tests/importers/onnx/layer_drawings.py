"""Nodes of the neural-network ops with drawn attributes and shapes.

Each function takes a generator and gives the op's name, its opset, its inputs in order (None for one that is left
out), its number of results and its attributes. The draws keep to where ONNX Runtime follows the specification.
"""

import numpy as np


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def maybe(rng, value):
    return pick(rng, value, None)


def numbers(rng, low, high, count):
    return rng.integers(low, high + 1, count).tolist()


def _window(rng, rank):
    kernel, strides, dilations = numbers(rng, 1, 3, rank), numbers(rng, 1, 3, rank), numbers(rng, 1, 2, rank)
    sizes = [(k - 1) * d + int(rng.integers(1, 6)) for k, d in zip(kernel, dilations, strict=True)]
    attributes = {"kernel_shape": kernel, "strides": strides, "dilations": dilations}
    return sizes, attributes | {"pads": [int(rng.integers(k)) for k in kernel * 2]}


def _auto_padded(rng, attributes):
    """ONNX Runtime takes no dilation with "same" padding, and lets that padding fall below 0."""
    if (mode := pick(rng, None, None, "VALID", "SAME_UPPER", "SAME_LOWER")) is None:
        return attributes
    if mode != "VALID":
        attributes = attributes | {"strides": np.minimum(attributes["strides"], attributes["kernel_shape"]).tolist()}
    return attributes | {"auto_pad": mode, "pads": None} | ({} if mode == "VALID" else {"dilations": None})


def conv(rng):
    (sizes, attributes), (groups, inputs, outputs) = _window(rng, pick(rng, 1, 2, 2, 3)), numbers(rng, 1, 3, 3)
    weights = normal(rng, groups * outputs, inputs, *attributes["kernel_shape"])
    operands = [normal(rng, 2, groups * inputs, *sizes), weights, maybe(rng, normal(rng, groups * outputs))]
    return "Conv", pick(rng, 7, 11, 22), operands, 1, _auto_padded(rng, attributes) | {"group": groups}


def conv_transpose(rng):
    (sizes, attributes), (groups, inputs, outputs) = _window(rng, pick(rng, 1, 2, 2, 3)), numbers(rng, 1, 3, 3)
    sizes, attributes = [n + 2 for n in sizes], _auto_padded(rng, attributes)
    strides, kernel = np.array(attributes["strides"]), np.array(attributes["kernel_shape"])
    attributes["output_padding"] = maybe(rng, rng.integers(strides).tolist())
    if rng.random() < 0.4:
        whole = strides * (np.array(sizes) - 1) + (kernel - 1) * (attributes["dilations"] or 1) + 1
        attributes |= {"output_shape": (whole - rng.integers(0, 3, len(sizes))).tolist(), "pads": None}
    weights = normal(rng, groups * inputs, outputs, *kernel)
    operands = [normal(rng, 2, groups * inputs, *sizes), weights, maybe(rng, normal(rng, groups * outputs))]
    return "ConvTranspose", pick(rng, 7, 11, 22), operands, 1, attributes | {"group": groups}


def _pool(rng):
    sizes, attributes = _window(rng, pick(rng, 1, 2, 2, 3))
    sizes = [max(n, d) for n, d in zip(sizes, attributes["dilations"], strict=True)]  # so no window is all padding
    return [normal(rng, 2, 2, *sizes)], _auto_padded(rng, attributes) | {"ceil_mode": pick(rng, 0, 1)}


def max_pool(rng):
    (x,), attributes = _pool(rng)
    x = pick(rng, x, np.round(x), (20 * x).astype(np.int8))
    return "MaxPool", pick(rng, 12, 22), [x], pick(rng, 1, 2), attributes | {"storage_order": pick(rng, 0, 1)}


def average_pool(rng):
    operands, attributes = _pool(rng)
    return "AveragePool", pick(rng, 19, 22), operands, 1, attributes | {"count_include_pad": pick(rng, 0, 1)}


def lp_pool(rng):
    operands, attributes = _pool(rng)
    return "LpPool", 18, operands, 1, attributes | {"p": pick(rng, 1, 2, 3)}


def resize(rng):
    x, mode = normal(rng, 2, 2, *numbers(rng, 2, 9, 2)), pick(rng, "nearest", "linear", "cubic")
    alignments = "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": pick(rng, *alignments, "tf_crop_and_resize"),
        "nearest_mode": pick(rng, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        "antialias": int(mode != "nearest" and rng.random() < 0.4),
        "cubic_coeff_a": pick(rng, -0.75, -0.5),
        "exclude_outside": int(mode == "cubic" and rng.random() < 0.5),
        "extrapolation_value": 7.0,
        "axes": [2, 3],
    }
    region = np.float32([*rng.uniform(-0.2, 0.4, 2), *rng.uniform(0.6, 1.2, 2)])
    region = region if attributes["coordinate_transformation_mode"] == "tf_crop_and_resize" else None
    if rng.random() < 0.5:
        scales = np.float32([pick(rng, 0.5, 0.6, 0.75, 1.5, 1.7, 2, 3) for _ in range(2)])
        return "Resize", 19, [x, region, scales], 1, attributes
    sizes = np.int64([pick(rng, *(n for n in range(1, 14) if n != old)) for old in x.shape[2:]])
    policy = pick(rng, "stretch", "not_smaller", "not_larger" if min(sizes) > 4 else "stretch")
    return "Resize", 19, [x, region, None, sizes], 1, attributes | {"keep_aspect_ratio_policy": policy}


def old_resize(rng):
    x, mode = normal(rng, 1, 2, *numbers(rng, 2, 7, 2)), pick(rng, "nearest", "linear")
    opset = pick(rng, 7, 9, 10, 11)
    scales = np.float32([1, 1, *(pick(rng, 1.5, 2, 2.6, 3, *([0.5, 0.7] if opset > 9 else [])) for _ in range(2))])
    if opset == 7:
        return "Upsample", 7, [x], 1, {"mode": mode, "scales": scales.tolist()}
    if opset < 11:
        return "Upsample" if opset == 9 else "Resize", opset, [x, scales], 1, {"mode": mode}
    attributes = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
    return "Resize", 11, [x, np.float32([]), np.float32([]), np.int64(x.shape * scales)], 1, attributes


def _recurrent(rng, op, gates, functions, states, **attributes):
    (steps, batch, features, units), direction = numbers(rng, 1, 4, 4), pick(rng, "forward", "reverse", "bidirectional")
    sides = 1 + (direction == "bidirectional")
    operands = [
        normal(rng, steps, batch, features),
        *(normal(rng, sides, gates * units, n) / 2 for n in (features, units)),
    ]
    operands += [maybe(rng, normal(rng, sides, 2 * gates * units)), maybe(rng, np.int32(numbers(rng, 0, steps, batch)))]
    operands += [maybe(rng, normal(rng, sides, batch, units)) for _ in range(states)]
    operands += [maybe(rng, normal(rng, sides, 3 * units))] * (op == "LSTM")
    if rng.random() < 0.5:
        # ONNX Runtime's RNN takes an alpha and a beta for every activation, and not just for those that use them.
        plain = ["Relu", "Tanh", "Sigmoid", "Softsign"] * (op != "RNN")
        with_alpha, with_both = (
            ["LeakyRelu", "Elu", "ThresholdedRelu"] * (op != "RNN"),
            ["HardSigmoid", "ScaledTanh", "Affine"],
        )
        names = [pick(rng, *plain, *with_alpha, *with_both) for _ in range(sides * functions)]
        attributes["activations"] = names
        attributes["activation_alpha"] = (
            rng.uniform(0.2, 0.8, sum(name not in plain for name in names)).tolist() or None
        )
        attributes["activation_beta"] = rng.uniform(0.2, 0.8, sum(name in with_both for name in names)).tolist() or None
    attributes |= {"direction": direction, "hidden_size": units, "clip": maybe(rng, 0.7)}
    return op, pick(rng, 7, 14, 22), operands, 1 + states, attributes


def rnn(rng):
    return _recurrent(rng, "RNN", 1, 1, 1)


def gru(rng):
    return _recurrent(rng, "GRU", 3, 2, 1, linear_before_reset=pick(rng, 0, 1))


def lstm(rng):
    return _recurrent(rng, "LSTM", 4, 3, 2, input_forget=pick(rng, 0, 1))


def grid_sample(rng):
    rank = pick(rng, 2, 2, 3)
    grid = rng.uniform(-2.5, 2.5, (2, *numbers(rng, 2, 4, rank), rank)).astype(np.float32)
    attributes = {
        "mode": pick(rng, "nearest", "linear", "cubic" if rank == 2 else "linear"),
        "padding_mode": pick(rng, "zeros", "border", "reflection"),
        "align_corners": pick(rng, 0, 1),
    }
    return "GridSample", 20, [normal(rng, 2, 2, *numbers(rng, 2, 5, rank)), grid], 1, attributes


def deform_conv(rng):
    (sizes, attributes), (groups, offset_groups) = _window(rng, 2), numbers(rng, 1, 2, 2)
    kernel, pads = np.array(attributes["kernel_shape"]), np.reshape(attributes["pads"], (2, 2)).sum(0)
    counts = (sizes + pads - (kernel - 1) * attributes["dilations"] - 1) // attributes["strides"] + 1
    cells = offset_groups * kernel.prod()
    operands = [normal(rng, 2, 4, *sizes), normal(rng, 2, 4 // groups, *kernel), normal(rng, 2, 2 * cells, *counts)]
    operands += [maybe(rng, normal(rng, 2)), maybe(rng, normal(rng, 2, cells, *counts))]
    return "DeformConv", 19, operands, 1, attributes | {"group": groups, "offset_group": offset_groups}


def _boxes(rng, count):
    corners = rng.uniform(-8, 10, (count, 2))
    return np.float32(np.hstack([corners, corners + rng.uniform(0.2, pick(rng, 6, 20, 90), (count, 2))]))


def roi_align(rng):
    attributes = {
        "coordinate_transformation_mode": pick(rng, "half_pixel", "output_half_pixel"),
        "mode": pick(rng, "avg", "max"),
        "output_height": pick(rng, 1, 3),
        "output_width": 2,
        "sampling_ratio": pick(rng, 0, 0, 1, 2),
        "spatial_scale": pick(rng, 1.0, 0.5),
    }
    operands = [normal(rng, 2, 2, 6, 7) - pick(rng, 0, 3), _boxes(rng, 6), rng.integers(0, 2, 6)]
    return "RoiAlign", 16, operands, 1, attributes


def max_roi_pool(rng):
    boxes = np.hstack([np.float32(rng.integers(0, 2, (5, 1))), _boxes(rng, 5)])
    attributes = {"pooled_shape": numbers(rng, 1, 7, 2), "spatial_scale": pick(rng, 1.0, 0.5)}
    return "MaxRoiPool", 7, [normal(rng, 2, 2, 8, 9), boxes], 1, attributes


def non_max_suppression(rng):
    boxes, scores = np.float32(rng.uniform(1, 4, (2, 12, 4))), np.float32(rng.integers(0, 8, (2, 3, 12)) / 8)
    operands = [boxes, scores, np.int64([pick(rng, 0, 2, 5, 2**31 - 1)]), maybe(rng, np.float32([rng.random() / 2]))]
    operands += [maybe(rng, np.float32([0.5]))]
    return "NonMaxSuppression", 11, operands, 1, {"center_point_box": pick(rng, 0, 1)}


def attention(rng):
    (length, steps, past), groups, flat = numbers(rng, 1, 4, 3), pick(rng, 1, 2, 4), pick(rng, False, True)
    length += steps > 1  # ONNX Runtime hides no key from a lone query
    shapes = [(4, length, 8), (groups, steps, 8), (groups, steps, 6)]
    operands = [normal(rng, 2, t, h * f) if flat else normal(rng, 2, h, t, f) for h, t, f in shapes]
    past *= pick(rng, 0, 1)
    mask = normal(rng, *pick(rng, (), (4,), (2, 1), (2, 4)), length, past + steps)
    operands += [pick(rng, None, mask, mask > -1), *([normal(rng, 2, groups, past, n) for n in (8, 6)] if past else [])]
    attributes = {"is_causal": pick(rng, 0, 1), "scale": maybe(rng, 0.3), "softcap": maybe(rng, 1.5)}
    attributes |= {"q_num_heads": 4, "kv_num_heads": groups} if flat else {}
    return "Attention", pick(rng, 23, 24), operands, 3 if past else 1, attributes


def _padding(rng, length, steps, *forms):
    ends = np.int32(numbers(rng, 1, steps, 2))
    kept = np.int32(rng.random((2, length, steps)) < 0.7)
    kept[..., 0] = 1
    return pick(
        rng, None, ends, kept[:, 0], kept, *([np.int32([steps, steps, 0, steps - 1])] if "starts" in forms else [])
    )


def microsoft_attention(rng):
    length, past, causal = pick(rng, 2, 4), pick(rng, 0, 3), pick(rng, 0, 1)
    sizes = None if past else maybe(rng, [8, 8, 12])
    width, steps = sum(sizes or [24]), length + past
    padding = _padding(rng, length, steps, *([] if causal else ["starts"]))
    operands = [normal(rng, 2, length, 6), normal(rng, 6, width) / 2, normal(rng, width), padding]
    operands += (
        [normal(rng, 2, 2, 2, past, 4)] if past else [None, maybe(rng, normal(rng, pick(rng, 1, 2), 2, length, steps))]
    )
    attributes = {"num_heads": 2, "unidirectional": causal, "qkv_hidden_sizes": sizes, "scale": maybe(rng, 0.3)}
    return "com.microsoft.Attention", 17, operands, 1 + bool(past), attributes | {"mask_filter_value": maybe(rng, -3.0)}


def multi_head_attention(rng):
    (length, steps), past, causal = numbers(rng, 1, 4, 2), pick(rng, 0, 3), pick(rng, 0, 1)
    steps = length if causal or past else steps
    split = not past and not causal and rng.random() < 0.3
    operands = [
        normal(rng, 2, length, 8),
        *(normal(rng, *((2, 2, steps, 4) if split else (2, steps, 8))) for _ in "kv"),
    ]
    operands += [maybe(rng, normal(rng, 24)), _padding(rng, length, past + steps)]
    operands += [maybe(rng, normal(rng, 2, pick(rng, 1, 2), length, past + steps))]
    operands += [normal(rng, 2, 2, past, 4) for _ in "kv" if past]
    attributes = {"num_heads": 2, "unidirectional": causal, "scale": maybe(rng, 0.3)}
    return "com.microsoft.MultiHeadAttention", 17, operands, 3 if past else 1, attributes


def _tables(rng, pairs):
    angles = rng.uniform(0, 6, (16, pairs))
    return [np.float32(np.cos(angles)), np.float32(np.sin(angles))]


def group_query_attention(rng):
    batch, length, past = pick(rng, (2, 4, 0), (2, 1, 5), (1, 3, 2))  # a prompt, a ragged step, a later chunk
    groups, total, rotary = pick(rng, 1, 2), past + length, pick(rng, 0, 1)
    parts = [normal(rng, batch, length, heads * 32) for heads in (4, groups, groups)]
    operands = pick(rng, parts, [np.concatenate(parts, 2), None, None])
    room = past + pick(rng, 0, length + 2)  # a cache that grows, or a buffer with room to spare
    operands += [normal(rng, batch, groups, room, 32) * (np.arange(room) < past)[:, None] for _ in "kv"]
    operands += [np.int32([total - 1, total - 1 - 2 * (length == 1)][:batch]), np.int32(total)]
    operands += _tables(rng, pick(rng, 8, 16)) if rotary else [None, None]
    operands += [maybe(rng, np.tile(np.arange(past + 1, total + 1), (batch, 1))) if rotary else None]
    operands += [maybe(rng, normal(rng, batch, 1, length, total)), pick(rng, None, None, normal(rng, 4))]
    attributes = {"num_heads": 4, "kv_num_heads": groups, "do_rotary": rotary, "rotary_interleaved": pick(rng, 0, 1)}
    attributes |= {"local_window_size": maybe(rng, 2), "softcap": maybe(rng, 1.5), "scale": maybe(rng, 0.1)}
    return "com.microsoft.GroupQueryAttention", 17, operands, 3, attributes | {"smooth_softmax": pick(rng, -1, 0, 1)}


def microsoft_rotary_embedding(rng):
    x, size = normal(rng, *pick(rng, (2, 3, 16), (2, 2, 3, 8))), pick(rng, 0, 4)
    positions = pick(rng, rng.integers(0, 16, (2, 3)), np.int64([5]))
    attributes = {"interleaved": pick(rng, 0, 1), "rotary_embedding_dim": size, "num_heads": 2 if size else None}
    return "com.microsoft.RotaryEmbedding", 17, [x, positions, *_tables(rng, size // 2 or 4)], 1, attributes


def mixture_of_experts(rng):
    activation, rows = pick(rng, "relu", "gelu", "silu", "identity", "swiglu"), pick(rng, 1, 3)
    width = 6 * (1 + (activation == "swiglu"))
    operands = [
        normal(rng, 1, rows, 8),
        normal(rng, rows, 4),
        normal(rng, 4, width, 8),
        maybe(rng, normal(rng, 4, width)),
    ]
    operands += [normal(rng, 4, 8, 6), maybe(rng, normal(rng, 4, 8))]
    attributes = {"k": pick(rng, 1, 2), "normalize_routing_weights": pick(rng, 0, 1), "activation_type": activation}
    if activation == "swiglu":
        attributes |= {
            "swiglu_fusion": 1,
            "activation_alpha": 1.7,
            "activation_beta": 1.0,
            "swiglu_limit": maybe(rng, 2.0),
        }
    return "com.microsoft.MoE", 17, operands, 1, attributes


# The first are drawn often; the others take longer to compile.
WINDOWS = [conv, conv_transpose, max_pool, average_pool, lp_pool, resize]
OTHERS = [old_resize, rnn, gru, lstm, grid_sample, deform_conv, roi_align, max_roi_pool, non_max_suppression, attention]
OTHERS += [
    microsoft_attention,
    multi_head_attention,
    group_query_attention,
    microsoft_rotary_embedding,
    mixture_of_experts,
]
