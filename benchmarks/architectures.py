"""Small variants of well-known architectures with seeded weights, and their export to ONNX with fixed shapes.

Usage: python -m benchmarks.architectures [NAME ...]. The benchmarks run it for the files that they lack.
"""

import sys
import warnings

import numpy as np
import timm
import torch
import torchvision
import transformers
from torch import nn

from benchmarks import models


class Calling(nn.Module):
    """A module whose result is `function(module, *inputs)`."""

    def __init__(self, module, function):
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *inputs):
        return self.function(self.module, *inputs)


def image(size=224):
    return torch.randn(1, 3, size, size)


def tokens(length):
    return torch.randint(1000, (1, length))


def from_torchvision(name, size=224, **options):
    return lambda: (torchvision.models.get_model(name, **options), image(size))


def from_timm(name, size=224, **options):
    return lambda: (timm.create_model(name, **options), image(size))


def from_transformers(name, *inputs, function=lambda model, x: model(x)[0], **config):
    kind = getattr(transformers, name)
    return Calling(kind(kind.config_class(**config)), function), *inputs


def t5():
    def logits(model, source, target):
        return model(input_ids=source, decoder_input_ids=target, use_cache=False).logits

    sizes = {"vocab_size": 4000, "num_layers": 2, "num_decoder_layers": 2, "feed_forward_proj": "gated-gelu"}
    return from_transformers("T5ForConditionalGeneration", tokens(128), tokens(32), function=logits, d_ff=1024, **sizes)


def deberta():
    sizes = {"vocab_size": 4000, "hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
    positions = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 256}
    return from_transformers("DebertaV2Model", tokens(128), num_hidden_layers=3, **sizes, **positions)


def wav2vec2():
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536, "conv_dim": (256,) * 7}
    return from_transformers("Wav2Vec2ForCTC", torch.randn(1, 32000), num_hidden_layers=2, **sizes)


def keyword_spotter():
    """A log-mel front end, and separable 1-D convolutions as in MatchboxNet."""

    def run(layers, audio):
        spectrum = torch.stft(audio, 512, 160, window=torch.hann_window(512), return_complex=False)
        return layers[1:](torch.log(layers[0](spectrum.square().sum(-1)).abs() + 1)).mean(-1)

    layers = [nn.Conv1d(257, 64, 1, bias=False), nn.Conv1d(64, 128, 11, 2, 5), nn.ReLU()]
    for kernel in (13, 15, 17, 29):
        layers += [nn.Conv1d(128, 128, kernel, padding=kernel // 2, groups=128), nn.Conv1d(128, 128, 1)]
        layers += [nn.BatchNorm1d(128), nn.ReLU()]
    return Calling(nn.Sequential(*layers, nn.Conv1d(128, 35, 1)), run), torch.randn(1, 80000)


class UNet(nn.Module):
    def __init__(self, inputs=3, widths=(16, 32, 64, 128, 256)):
        super().__init__()
        width, *deeper = widths
        self.down, self.inner = self.block(inputs, width), UNet(width, deeper) if deeper else None
        if deeper:
            self.up, self.merge = nn.ConvTranspose2d(deeper[0], width, 2, 2), self.block(2 * width, width)

    @staticmethod
    def block(inputs, width):
        return nn.Sequential(*(torchvision.ops.Conv2dNormActivation(each, width) for each in (inputs, width)))

    def forward(self, x):
        x = self.down(x)
        return self.merge(torch.cat([x, self.up(self.inner(torch.max_pool2d(x, 2)))], 1)) if self.inner else x


def detr():
    stages = {"depths": [1] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic", "out_features": ["stage4"]}
    sizes = {"encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 1024, "decoder_ffn_dim": 1024}
    backbone = transformers.ResNetConfig(**stages)
    return from_transformers("DetrForObjectDetection", image(384), backbone_config=backbone, **sizes)


def ssdlite():
    """The network, without the decoding of its boxes."""

    def run(model, x):
        return torch.cat(list(model.head(list(model.backbone(x).values())).values()), -1)

    return Calling(torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None), run), image(320)


def deeplabv3():
    model = torchvision.models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None)
    return Calling(model, lambda model, x: model(x)["out"]), image(256)


def r3d():
    video = torchvision.models.video.resnet
    model = video.VideoResNet(video.BasicBlock, [video.Conv3DSimple] * 4, [1] * 4, video.BasicStem)
    return model, torch.randn(1, 3, 8, 64, 64)


def llama():
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "num_key_value_heads": 2, "intermediate_size": 1024}
    options = {"function": lambda model, x: model(x, use_cache=False).logits, "vocab_size": 4000}
    return from_transformers("LlamaForCausalLM", tokens(256), num_hidden_layers=2, **sizes, **options)


def whisper_tiny_encoder():
    """The configuration's defaults are whisper-tiny's."""
    return from_transformers("WhisperModel", torch.randn(1, 80, 3000), function=lambda model, x: model.encoder(x)[0])


NETWORKS = {
    "resnext50": from_torchvision("resnext50_32x4d"),
    "regnet-y": from_torchvision("regnet_y_400mf"),
    "efficientnet-b0": from_torchvision("efficientnet_b0"),
    "mobilenetv3": from_timm("tf_mobilenetv3_large_100"),
    "shufflenetv2": from_torchvision("shufflenet_v2_x1_0"),
    "densenet121": from_torchvision("densenet121"),
    "convnext": from_timm("convnext_atto", conv_mlp=False),
    "squeezenet": from_torchvision("squeezenet1_1"),
    "inception-v3": from_torchvision("inception_v3", 299, aux_logits=False, init_weights=False),
    "ghostnet": from_timm("ghostnet_100"),
    "mobilevit": from_timm("mobilevit_xxs", 256),
    "deit": from_timm("deit_tiny_patch16_224", depth=6),
    "swin": from_timm("swin_tiny_patch4_window7_224", depths=(2, 2, 2, 2)),
    "t5": t5,
    "deberta": deberta,
    "wav2vec2": wav2vec2,
    "keyword-spotter": keyword_spotter,
    "segformer": lambda: from_transformers("SegformerForSemanticSegmentation", image(256), num_labels=150),
    "unet": lambda: (nn.Sequential(UNet(), nn.Conv2d(16, 2, 1)), image(256)),
    "detr": detr,
    "ssdlite": ssdlite,
    "resnest": from_timm("resnest14d", 160),
    "hrnet": from_timm("hrnet_w18_small", 160),
    "poolformer": from_timm("poolformer_s12"),
    "maxvit": from_timm("maxvit_pico_rw_256", 256, depths=(1, 1, 1, 1)),
    "r3d": r3d,
    "llama": llama,
    "deeplabv3": deeplabv3,
    "whisper-tiny-encoder": whisper_tiny_encoder,
}
# It writes very different graphs from the TorchScript exporter, and is slower.
BY_DYNAMO = ("deit", "convnext", "llama")


@torch.no_grad()
def randomise(module, inputs):
    """Biases and gains that differ, and batch norms with a batch's statistics, so that the signal stays alive."""
    for parameter in module.parameters():
        if parameter.ndim == 1:
            parameter += 0.1 * torch.randn_like(parameter)
    norms = [layer for layer in module.eval().modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.train().momentum = 1.0
        norm.weight.uniform_(0.4, 1.0)
        norm.bias.normal_(0.5, 0.3)
    if norms:
        module(*(torch.cat([x, torch.randn_like(x)]) for x in inputs))
    for norm in norms:
        norm.running_var += 0.05 * norm.running_var.mean()
    return module.eval()


def export_network(name, path):
    torch.manual_seed(0)
    module, *inputs = NETWORKS[name]()
    options = {"external_data": False, "verbose": False} if name in BY_DYNAMO else {"opset_version": 17}
    torch.onnx.export(randomise(module, inputs), tuple(inputs), path, dynamo=name in BY_DYNAMO, **options)


def export_trees(name, path):
    """A regression by 200 trees, for 1,000 rows."""
    import lightgbm
    import onnxmltools
    import xgboost

    x = np.random.default_rng(0).standard_normal((3000, 30), np.float32)
    y = np.sin(x[:, :10] * x[:, 10:20]).sum(1)
    model = xgboost.XGBRegressor(n_jobs=1) if name == "xgboost" else lightgbm.LGBMRegressor(n_jobs=1, verbose=-1)
    types = [("x", onnxmltools.convert.common.data_types.FloatTensorType([1000, 30]))]
    converted = getattr(onnxmltools, f"convert_{name}")(
        model.set_params(n_estimators=200).fit(x, y), initial_types=types
    )
    path.write_bytes(converted.SerializeToString())


def main(names):
    warnings.simplefilter("ignore")  # the tracer warns of each size that it fixes
    for name in names or (*NETWORKS, "xgboost", "lightgbm"):
        if not (path := models.seeded_file(name)).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            (export_network if name in NETWORKS else export_trees)(name, partial := path.with_suffix(".partial"))
            partial.replace(path)


if __name__ == "__main__":
    main(sys.argv[1:])
