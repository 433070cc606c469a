"""Export the models that the large ONNX tests compare, as a PyTorch user would.

Usage: python tools/export_torch_models.py [FOLDER]

It needs torch, transformers, onnx and onnxscript. The folder is by default $SDJAX_MODELS, or ~/.cache/sdjax-tests.
Each model goes through both of PyTorch's exporters, which write very different graphs.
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


def distilgpt2():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    ids = torch.arange(16).reshape(2, 8)
    return model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, {0: "batch", 1: "length"}


def resnet50():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return model, {"pixel_values": torch.zeros(2, 3, 224, 224)}, {0: "batch", 2: "height", 3: "width"}


def export(build, path, dynamo):
    model, inputs, axes = build()
    if dynamo:
        options = {"dynamic_shapes": ((dict.fromkeys(axes, torch.export.Dim.AUTO),) * len(inputs),)}
    else:
        options = {"dynamic_axes": dict.fromkeys(inputs, axes), "opset_version": 17}
    partial = path.with_suffix(".partial")
    torch.onnx.export(
        Logits(model, list(inputs)).eval(),
        tuple(inputs.values()),
        partial,
        input_names=list(inputs),
        output_names=["logits"],
        dynamo=dynamo,
        **options,
    )
    partial.replace(path)


def main():
    default = os.environ.get("SDJAX_MODELS", "~/.cache/sdjax-tests")
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else default).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    for exporter in ("torchscript", "dynamo"):
        for build in (resnet50, distilgpt2):
            if not (path := folder / f"{build.__name__}-{exporter}.onnx").exists():
                export(build, path, exporter == "dynamo")
            print(path)


if __name__ == "__main__":
    main()
