"""Many architectures against ONNX Runtime, to find the kinds of layer that run badly. The first run exports them."""

import statistics

from benchmarks import models, runners
from benchmarks.runners import ERROR, ONNX_RUNTIME
from benchmarks.tables import Table, ratios

CASES = {
    "resnext50": "ResNeXt-50, groups of 4 to 32 channels",
    "regnet-y": "RegNetY-400MF",
    "efficientnet-b0": "EfficientNet-B0",
    "mobilenetv3": "MobileNetV3",
    "shufflenetv2": "ShuffleNetV2",
    "densenet121": "DenseNet-121",
    "convnext": "ConvNeXt Atto",
    "squeezenet": "SqueezeNet 1.1",
    "inception-v3": "Inception v3",
    "ghostnet": "GhostNet",
    "mobilevit": "MobileViT XXS",
    "deit": "DeiT Tiny, 6 layers",
    "swin": "Swin Tiny, 8 layers",
    "t5": "T5, 2 + 2 layers",
    "deberta": "DeBERTa v2, 3 layers",
    "wav2vec2": "wav2vec 2.0, 2 layers, 2 s",
    "keyword-spotter": "An STFT and separable 1-D convolutions, 5 s",
    "segformer": "SegFormer B0, 256x256",
    "unet": "U-Net, 256x256",
    "detr": "DETR, 2 + 2 layers, 384x384",
    "ssdlite": "SSDlite's network, 320x320",
    "resnest": "ResNeSt-14, 160x160",
    "hrnet": "HRNet-W18 Small, 160x160",
    "poolformer": "PoolFormer S12, with group norms",
    "maxvit": "MaxViT Pico, 4 blocks, 256x256",
    "r3d": "A 3-D ResNet-10, 8 frames of 64x64",
    "llama": "Llama, 2 layers, 256 tokens",
    "xgboost": "XGBoost, 200 trees, 1,000 rows",
    "lightgbm": "LightGBM, 200 trees, 1,000 rows",
}
TOLERANCE = 2e-4


def main(names=CASES):
    models.export_seeded(*names)
    medians = []
    with Table("Wide set, batch 1", "sdjax", ONNX_RUNTIME, ERROR) as table:
        for name in names:
            with table.attempt(name):
                makers = {"sdjax": runners.by_sdjax, ONNX_RUNTIME: runners.by_onnxruntime}
                loaded = table.enter(makers, models.path_of(name))
                times = runners.compare(table, CASES[name], loaded, models.feeds_for(name), TOLERANCE)
                if ONNX_RUNTIME in times:
                    medians.append(statistics.median(ratios(times["sdjax"], times[ONNX_RUNTIME])))
        for label, reduce in [("Geometric mean", statistics.geometric_mean), ("Maximum", max)] * bool(medians):
            table.add(f"**{label} of these {len(medians)}**", {ONNX_RUNTIME: f"**{reduce(medians):.2f}**"})
