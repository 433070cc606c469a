"""Convolutions, pools, normalisation, attention, recurrent layers and images."""

import numpy as np

from tests.java.calling import Built, Constant, imported, method, op_class
from tests.ops.harness import array, floats, positive

NCHW, NHWC, NCDHW, NDHWC = floats(1, 2, 5, 6), floats(1, 5, 6, 2), floats(1, 2, 3, 4, 5), floats(1, 3, 4, 5, 2)
RGB, BIAS = floats(1, 4, 5, 3, low=0, high=1), floats(3)
BOXES = array([[0, 0, 0.6, 0.6], [0.05, 0, 0.6, 0.6], [0.5, 0.4, 1.2, 1]])


def at(values):
    return array(values, np.int32)


def window(name, config, *operands, k, s=1, p=0, d=1, mode=None, layout=None, takes_kernel=False, python=None, **more):
    """A call whose config has a field for each axis, such as kH and kW."""
    axes = {1: [""], 2: "HW", 3: "DHW"}[len(k)]
    sizes = {"k": k, "s": s, "p": p, "d": d}
    fields = {
        key + axis: int(n) for key, each in sizes.items() for axis, n in zip(axes, np.resize(each, len(k)), strict=True)
    }
    if config in ("DeConv2D", "DeConv3D", "Pooling3D"):
        fields["isSameMode"] = mode == "SAME"
    else:
        fields["paddingMode"] = mode or "VALID"
    if layout and config.startswith("Pooling"):
        fields |= {"isNHWC": layout == "NHWC"} if len(k) == 2 else {"isNCDHW": layout == "NCDHW"}
    elif layout:
        fields["dataFormat"] = layout
    keywords = {"stride": s, "dilation": d, "padding": mode or p} | ({"data_format": layout} if layout else {})
    keywords |= ({"kernel": k} if takes_kernel or config.startswith("Pooling") else {}) | (python or {})
    call = method(f"cnn.{name}", *operands, Built(f"convolution.config.{config}Config", **fields, **more))
    return call.like(lambda f, *x: f(*x, **keywords))


def lstm(x, c=None, y=None, lengths=None, lead=(), peephole=False, python=None, **config):
    weights = {"weights": floats(*lead, 3, 8), "rWeights": floats(*lead, 2, 8), "bias": floats(*lead, 8)}
    weights |= {"peepholeWeights": floats(*lead, 6)} if peephole else {}
    given = [name for name, value in (("c_last", c), ("y_last", y), ("max_ts_length", lengths)) if value is not None]
    names = [*given, "weights", "r_weights", "bias", "peephole_weights"]
    built = Built("recurrent.weights.LSTMLayerWeights", **weights), Built("recurrent.config.LSTMLayerConfig", **config)
    call = method("rnn.lstmLayer", x, c, y, lengths, *built)
    return call.like(lambda f, x, *rest: f(x, **dict(zip(names, rest, strict=False)), **python or {}))


SEQUENCE, H, C = floats(4, 2, 3), floats(2, 2), floats(2, 2, seed=1)
_PEEPHOLES = {f"{gate}PeepholeWeights": floats(2, seed=n) for n, gate in enumerate(("input", "forget", "output"))}
BLOCK = Built("recurrent.weights.LSTMWeights", weights=floats(5, 8), bias=floats(8), **_PEEPHOLES)
BLOCK_CONFIG = Built(
    "recurrent.config.LSTMConfiguration", peepHole=True, dataFormat="TNS", forgetBias=0.5, clippingCellValue=0.8
)
_ALL = {"retFullSequence": True, "retLastH": True, "retLastC": True}
_RETURNED = {"ret_last_h": True, "ret_last_c": True}


def _block(bias, i, f, o):
    names = ("bias", "input_peephole_weights", "forget_peephole_weights", "output_peephole_weights")
    return dict(zip(names, (bias, i, f, o), strict=True)) | {"forget_bias": 0.5, "cell_clip": 0.8}


_RESIZES = ["Bilinear", "Bicubic", "Nearest", "Gaussian", "Lanczos3", "Lanczos5", "Mitchellcubic", "Area"]
_CONVOLUTION = "impl.layers.convolution."
CALLS = [
    window("conv1d", "Conv1D", floats(2, 2, 7), floats(3, 2, 3), BIAS, k=[3], s=2, p=1),
    window("conv1d", "Conv1D", floats(2, 7, 2), floats(2, 2, 3), k=[2], d=2, mode="CAUSAL", layout="NWC"),
    window("conv1d", "Conv1D", floats(2, 2, 7), floats(2, 2, 3), k=[2], s=2, mode="SAME"),
    window("conv2d", "Conv2D", NCHW, floats(2, 3, 2, 3), BIAS, k=[2, 3], s=[2, 1], p=[1, 2], d=[1, 2]),
    window("conv2d", "Conv2D", NHWC, floats(2, 3, 2, 3), k=[2, 3], s=2, mode="SAME", layout="NHWC"),
    window("conv2d", "Conv2D", NCHW, floats(1, 1, 2, 3), k=[1, 1], s=[2, 3], mode="SAME"),
    window(
        "conv2d", "Conv2D", NCHW, floats(3, 2, 2, 3), k=[2, 3], weightsFormat="OIYX", python={"weights_format": "OIYX"}
    ),
    window(
        "conv2d", "Conv2D", NCHW, floats(3, 2, 3, 2), k=[2, 3], weightsFormat="OYXI", python={"weights_format": "OYXI"}
    ),
    window(
        "conv3d", "Conv3D", NDHWC, floats(1, 2, 3, 2, 3), BIAS, k=[1, 2, 3], s=[1, 1, 2], p=[0, 1, 0], biasUsed=True
    ),
    window("conv3d", "Conv3D", NCDHW, floats(2, 2, 2, 2, 3), k=[2, 2, 2], s=2, mode="SAME", layout="NCDHW"),
    window("deconv2d", "DeConv2D", NCHW, floats(2, 3, 3, 2), BIAS, k=[2, 3], s=[2, 1], p=[0, 1]),
    window("deconv2d", "DeConv2D", NHWC, floats(3, 3, 3, 2), k=[3, 3], s=2, mode="SAME", layout="NHWC"),
    window("deconv2d", "DeConv2D", NCHW, floats(1, 2, 3, 2), k=[1, 2], s=3, mode="SAME"),
    window("deconv3d", "DeConv3D", NCDHW, floats(1, 2, 3, 3, 2), BIAS, k=[1, 2, 3], s=[1, 2, 1], layout="NCDHW"),
    window("deconv3d", "DeConv3D", NDHWC, floats(2, 2, 2, 1, 2), k=[2, 2, 2], mode="SAME", layout="NDHWC"),
    window("depthWiseConv2d", "Conv2D", NCHW, floats(2, 3, 2, 2), floats(4), k=[2, 3], s=[1, 2], p=1),
    window("depthWiseConv2d", "Conv2D", NHWC, floats(2, 2, 2, 2), k=[2, 2], mode="SAME", layout="NHWC"),
    window("separableConv2d", "Conv2D", NCHW, floats(2, 3, 2, 2), floats(1, 1, 4, 3), BIAS, k=[2, 3], s=[2, 1]),
    *(
        call
        for name in ("maxPooling", "avgPooling")
        for call in (
            window(f"{name}2d", "Pooling2D", NCHW, k=[2, 3], s=[2, 1], p=1),
            window(f"{name}2d", "Pooling2D", NHWC, k=[2, 3], s=2, mode="SAME", layout="NHWC"),
            window(f"{name}2d", "Pooling2D", NCHW, k=[2, 2], d=[2, 1]),
            window(f"{name}3d", "Pooling3D", NCDHW, k=[2, 2, 2], p=1, layout="NCDHW"),
            window(f"{name}3d", "Pooling3D", NDHWC, k=[1, 2, 3], s=[1, 1, 2], mode="SAME", layout="NDHWC"),
        )
    ),
    window("avgPooling2d", "Pooling2D", NCHW, k=[2, 3], p=1, extra=1.0, python={"count_include_pad": True}),
    window("maxPooling2d", "Pooling2D", NCHW, k=[1, 1], s=3, mode="SAME"),
    window("avgPooling3d", "Pooling3D", NCDHW, k=[2, 3, 3], s=2, mode="SAME", layout="NCDHW"),
    window("conv1d", "Conv1D", floats(2, 2, 8), floats(2, 2, 3), k=[2], s=2, mode="CAUSAL"),
    method("image.extractImagePatches", NHWC, [1, 2], [3, 2], [1, 2], True).like(
        lambda f, x: f(x, (1, 2), (3, 2), (1, 2), "same")
    ),
    window("maxPoolWithArgmax", "Pooling2D", NCHW, k=[2, 2], s=2),
    op_class(
        f"{_CONVOLUTION}Pooling2D",
        [NCHW],
        Built("convolution.config.Pooling2DConfig", kH=2, kW=2, extra=3.0, type="PNORM"),
    ),
    window("im2Col", "Conv2D", NCHW, k=[2, 3], s=[2, 1], p=[1, 0], takes_kernel=True),
    window("im2Col", "Conv2D", NCHW, k=[2, 2], s=2, mode="SAME", takes_kernel=True),
    window("col2Im", "Conv2D", floats(1, 2, 2, 2, 2, 3), k=[2, 2], s=2),
    imported(f"{_CONVOLUTION}Col2Im", floats(1, 2, 2, 2, 2, 3), i=[2, 2, 0, 0, 4, 6, 1, 1]),
    op_class(
        f"{_CONVOLUTION}DeConv2DTF",
        [Constant([1, 6, 7, 3]), floats(2, 2, 3, 2), NHWC],
        Built("convolution.config.DeConv2DConfig", kH=2, kW=2, dataFormat="NHWC"),
    ),
    op_class(
        f"{_CONVOLUTION}DeConv3DTF",
        Constant([1, 4, 5, 6, 1]),
        floats(2, 2, 2, 1, 2),
        NDHWC,
        Built("convolution.config.DeConv3DConfig", kD=2, kH=2, kW=2, dataFormat="NDHWC"),
    ),
    imported("impl.transforms.custom.Dilation2D", NHWC, floats(2, 3, 2), i=[1, 1, 1, 2, 1, 1, 2, 1, 1]),
    imported(
        "impl.transforms.custom.Dilation2D",
        NHWC,
        floats(2, 3, 2),
        Constant([1, 2, 1, 1]),
        Constant([1, 1, 2, 1]),
        i=[0],
    ),
    method("cnn.dilation2D", NHWC, floats(2, 3, 2), [2, 1], [1, 2], False).like(
        lambda f, x, w: f(x, w, (2, 1), (1, 2))
    ),
    method("cnn.extractImagePatches", NHWC, 2, 3, 2, 1, 1, 2, False).like(lambda f, x: f(x, (2, 3), (2, 1), (1, 2))),
    method("image.extractImagePatches", NHWC, [2, 3], [2, 1], [1, 1], True).like(
        lambda f, x: f(x, (2, 3), (2, 1), 1, "same")
    ),
    method(
        "cnn.localResponseNormalization",
        floats(1, 2, 2, 6),
        Built("convolution.config.LocalResponseNormalizationConfig", alpha=0.3, beta=0.7, bias=1.5, depth=2),
    ).like(lambda f, x: f(x, alpha=0.3, beta=0.7, bias=1.5, depth=2)),
    *(
        method(f"cnn.{name}", floats(1, 4, 4, 4), 2, layout)
        for name in ("spaceToDepth", "depthToSpace")
        for layout in ("NHWC", "NCHW")
    ),
    method("cnn.spaceToBatch", NHWC, [2, 2], [1, 0], [0, 2]).like(lambda f, x: f(x, 2, [(1, 0), (0, 2)])),
    method("cnn.spaceToBatch", floats(1, 4, 4, 1), [2, 2], [1, 1], [1, 1]).like(lambda f, x: f(x, 2, 1)),
    method("cnn.batchToSpace", floats(4, 2, 3, 1), [2, 2], [1, 0], [0, 2]).like(lambda f, x: f(x, 2, [(1, 0), (0, 2)])),
    imported("impl.transforms.custom.SpaceToBatchND", NHWC, Constant([3, 2]), Constant([[1, 0], [0, 2]])),
    imported("impl.transforms.custom.BatchToSpaceND", floats(6, 2, 3, 1), Constant([3, 2]), Constant([[1, 0], [0, 2]])),
    method("cnn.upsampling2d", NCHW, 2),
    method("cnn.upsampling2d", NHWC, 1, 2, False).like(lambda f, x: f(x, (1, 2), data_format="NHWC")),
    method("cnn.upsampling3d", NCDHW[..., :2].copy(), True, 1, 2, 3).like(lambda f, x: f(x, (1, 2, 3))),
    # Normalisation and attention
    method("nn.biasAdd", NCHW, floats(2), True),
    method("nn.biasAdd", NHWC, floats(2), False),
    method("nn.batchNorm", NCHW, floats(2), positive(2), floats(2, seed=1), floats(2, seed=2), 0.01, [1]),
    method("nn.layerNorm", floats(2, 3), BIAS, floats(3, seed=1), True, [1]),
    method("nn.layerNorm", NHWC, floats(2), False, [1, 2, 3]).like(
        lambda f, x, gain: f(x, gain, None, False, (1, 2, 3))
    ),
    method("nn.layerNorm", floats(2, 3, 4), floats(4), floats(4, seed=1), False, [2]),
    op_class("custom.FusedBatchNorm", NHWC, floats(2), floats(2, seed=1), 0, 1),
    imported(
        "custom.FusedBatchNorm", NHWC, floats(2), floats(2, seed=1), floats(2, seed=2), positive(2), i=[0, 0], t=[0.1]
    ),
    method("nn.dotProductAttention", floats(2, 3, 2), floats(2, 3, 4), floats(2, 5, 4), None, True),
    method("nn.dotProductAttention", floats(2, 3, 2), floats(2, 3, 4), floats(2, 5, 4), np.tri(2, 4, 1, "f4"), False),
    op_class(
        "impl.transforms.custom.DotProductAttention",
        floats(2, 3, 2),
        floats(2, 3, 4),
        floats(2, 5, 4),
        None,
        True,
        True,
    ),
    method(
        "nn.multiHeadDotProductAttention",
        *(floats(2, 3, 2), floats(2, 3, 4), floats(2, 3, 4, seed=1)),
        *(floats(2, 2, 3, seed=seed) for seed in range(3)),
        *(floats(4, 5), np.tri(2, 4, 1, "f4"), True),
    ),
    # Recurrent layers
    lstm(SEQUENCE),
    lstm(SEQUENCE, C, H, peephole=True, cellClip=0.7, **_ALL, python=_RETURNED | {"cell_clip": 0.7}),
    lstm(SEQUENCE, C, None, **_ALL, python=_RETURNED),
    lstm(
        SEQUENCE,
        cellAct="SOFTSIGN",
        gateAct="HARD_SIGMOID",
        python={"cell_act": "softsign", "gate_act": "hard_sigmoid"},
    ),
    lstm(floats(2, 4, 3), lengths=at([2, 4]), lstmdataformat="NTS", **_ALL, python=_RETURNED | {"data_format": "NTS"}),
    lstm(SEQUENCE, lengths=at([2, 4]), directionMode="BWD", python={"direction_mode": "bwd", "padding": "start"}),
    lstm(
        floats(2, 3, 4),
        lead=[2],
        lstmdataformat="NST",
        directionMode="BIDIR_SUM",
        python={"data_format": "NST", "direction_mode": "bidir_sum"},
    ),
    lstm(
        SEQUENCE,
        lengths=at([2, 4]),
        lead=[2],
        directionMode="BIDIR_CONCAT",
        **_ALL,
        python=_RETURNED | {"direction_mode": "bidir_concat"},
    ),
    lstm(
        SEQUENCE,
        lead=[2],
        lstmdataformat="T2NS",
        directionMode="BIDIR_EXTRA_DIM",
        python={"data_format": "T2NS", "direction_mode": "bidir_extra_dim"},
    ),
    *(
        lstm(SEQUENCE, cellAct=act, outAct=act, python={"cell_act": act, "out_act": act})
        for act in ("RELU", "ELU", "SOFTPLUS")
    ),
    method("rnn.lstmCell", floats(2, 3), C, H, BLOCK, BLOCK_CONFIG).like(
        lambda f, x, c, y, w, *rest: f(x, c, y, w, **_block(*rest))
    ),
    method("rnn.lstmblock", array(4), SEQUENCE, C, H, BLOCK, BLOCK_CONFIG).like(
        lambda f, n, x, c, y, w, *rest: f(x, c, y, weights=w, **_block(*rest))
    ),
    imported(
        "impl.layers.recurrent.LSTMCell",
        *(floats(2, 3), H, C, floats(3, 8), floats(2, 8), floats(6), floats(2, 2, seed=3), floats(8)),
        i=[1, 1],
        t=[0.8, 0.5, 0.3],
    ),
    method("rnn.gru", SEQUENCE, H, floats(3, 6), floats(2, 6), floats(6)),
    method(
        "rnn.gruCell",
        floats(2, 3),
        H,
        Built(
            "recurrent.weights.GRUWeights",
            ruWeight=floats(5, 4),
            cWeight=floats(5, 2),
            ruBias=floats(4),
            cBias=floats(2),
        ),
    ).like(lambda f, *x: f(*x)),
    method(
        "rnn.sru", floats(2, 2, 4), C, None, Built("recurrent.weights.SRUWeights", weights=floats(6, 2), bias=floats(4))
    ).like(lambda f, x, c, w, b: f(x, c, weights=w, bias=b)),
    method("rnn.sruCell", H, C, Built("recurrent.weights.SRUWeights", weights=floats(2, 6), bias=floats(4))).like(
        lambda f, *x: f(*x)
    ),
    # Images
    *(
        method(f"image.{name}", RGB)
        for name in ("rgbToHsv", "hsvToRgb", "rgbToYiq", "yiqToRgb", "rgbToYuv", "yuvToRgb")
    ),
    *(method(f"image.adjust{name}", RGB, 0.4) for name in ("Contrast", "Hue", "Saturation")),
    op_class("custom.RgbToGrayscale", RGB),
    method("image.cropAndResize", RGB, BOXES, at([0, 0, 0]), at([2, 3]), 0.5),
    *(
        method("image.imageResize", RGB, at([7, 4]), False, antialias, f"Resize{name}")
        for name in _RESIZES
        for antialias in (False, True)
    ),
    method("image.imageResize", RGB, at([8, 8]), True, False, "ResizeBilinear"),
    method("image.nonMaxSuppression", BOXES, array([0.5, 0.9, 0.3]), 3, 0.5, 0.1),
    op_class("impl.image.NonMaxSuppressionV3", BOXES, array([0.5, 0.9, 0.3]), at(3), array(0.5), array(0.4)),
    imported("custom.DrawBoundingBoxes", RGB, BOXES[None], array([[1, 0, 0], [0, 1, 0]])),
    *(
        call
        for flags in ((False, False), (True, False), (False, True))
        for call in (
            op_class("impl.image.ResizeBilinear", RGB, 7, 4, *flags),
            op_class("impl.image.ResizeBicubic", RGB, at([7, 4]), *flags),
            imported("impl.image.ResizeNearestNeighbor", RGB, at([7, 4]), b=flags),
        )
    ),
    op_class("impl.image.ResizeArea", RGB, 3, 2, False),
    imported("impl.image.ResizeArea", RGB, at([3, 2]), b=[True]),
]
