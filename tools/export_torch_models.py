"""Export the models that the large ONNX tests and the benchmarks run, as a PyTorch user would.

Usage: python tools/export_torch_models.py [FOLDER]

It needs torch, transformers, onnx and onnxscript. The folder is by default $SDJAX_MODELS, or ~/.cache/sdjax-tests.
Files that are there already are kept. PyTorch's two exporters write very different graphs, so the tests take both.
"""

import os
import sys
from pathlib import Path

import torch
import transformers


class Logits(torch.nn.Module):
    """A model that takes its inputs by position and gives only its logits."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True))).logits


class Cached(torch.nn.Module):
    """A decoder that takes and gives each layer's keys and values."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, *past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.model(input_ids, past_key_values=cache, attention_mask=attention_mask, position_ids=position_ids)
        return result.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def with_logits(model, inputs, axes):
    """What each builder gives: the module, example inputs, the outputs' names, and the axes that vary."""
    return Logits(model, list(inputs)), inputs, ["logits"], dict.fromkeys(inputs, axes)


def distilgpt2():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    ids = torch.arange(16).reshape(2, 8)
    return with_logits(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, {0: "batch", 1: "length"})


def distilgpt2_cached():
    """With the names that Hugging Face's exports give their inputs and outputs."""
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    ids, parts = torch.arange(6).reshape(2, 3), [f"{layer}.{part}" for layer in range(6) for part in ("key", "value")]
    inputs = {"input_ids": ids, "attention_mask": torch.ones(2, 8, dtype=torch.int64), "position_ids": ids % 3 + 5}
    axes = {name: {0: "batch", 1: "length"} for name in ("input_ids", "position_ids", "logits")}
    axes["attention_mask"] = {0: "batch", 1: "past + length"}
    for part in parts:
        inputs[f"past_key_values.{part}"] = torch.zeros(2, 12, 5, 64)
        axes[f"past_key_values.{part}"] = {0: "batch", 2: "past"}
        axes[f"present.{part}"] = {0: "batch", 2: "past + length"}
    return Cached(model), inputs, ["logits", *(f"present.{part}" for part in parts)], axes


def of_images(model):
    return with_logits(model, {"pixel_values": torch.zeros(2, 3, 224, 224)}, {0: "batch", 2: "height", 3: "width"})


def resnet50():
    return of_images(transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"))


def mobilenetv2():
    """With seeded weights, and the statistics of a batch, so that the signal neither dies nor explodes."""
    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    model = transformers.MobileNetV2ForImageClassification(config).train()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            torch.nn.init.uniform_(layer.weight, 0.5, 1.5)
            torch.nn.init.normal_(layer.bias, 0.5, 0.3)
    with torch.no_grad():
        model(torch.randn(4, 3, 224, 224))
    return of_images(model)


# "unfolded" is the TorchScript exporter told to keep each batch norm apart from its convolution.
EXPORTERS = {
    resnet50: ("torchscript", "dynamo", "unfolded"),
    distilgpt2: ("torchscript", "dynamo"),
    mobilenetv2: ("torchscript", "unfolded"),
    distilgpt2_cached: ("torchscript",),
}


def export(build, path, exporter):
    module, inputs, outputs, axes = build()
    if exporter == "dynamo":
        options = {"dynamic_shapes": (tuple(dict.fromkeys(axes[name], torch.export.Dim.AUTO) for name in inputs),)}
    else:
        options = {"dynamic_axes": axes, "opset_version": 17, "do_constant_folding": exporter != "unfolded"}
    partial = path.with_suffix(".partial")
    torch.onnx.export(
        module.eval(),
        tuple(inputs.values()),
        partial,
        input_names=list(inputs),
        output_names=outputs,
        dynamo=exporter == "dynamo",
        **options,
    )
    partial.replace(path)


def main():
    default = os.environ.get("SDJAX_MODELS", "~/.cache/sdjax-tests")
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else default).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    for build, exporters in EXPORTERS.items():
        for exporter in exporters:
            if not (path := folder / f"{build.__name__}-{exporter}.onnx").exists():
                export(build, path, exporter)
            print(path)


if __name__ == "__main__":
    main()
