"""Tiny modules, each with an example input of a given batch size."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4, momentum=0.3)

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return y.relu_()


def resnet():
    """Its stem is frozen, one block is called twice, and one norm has no weights."""
    block = Block()
    stem = nn.Conv2d(2, 4, 3).requires_grad_(False), nn.BatchNorm2d(4, affine=False), nn.ReLU(True), nn.MaxPool2d(2)
    return nn.Sequential(*stem, Block(), block, block, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))


_SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(image_size=8, patch_size=4, num_channels=2, num_labels=3, initializer_range=0.3, **_SMALL)
    return ViTForImageClassification(config)


def bert(dropout=0.0):
    """Its head is tied to its embedding, whose row 0 is padding."""
    from transformers import BertConfig, BertForMaskedLM

    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": dropout}
    return BertForMaskedLM(
        BertConfig(vocab_size=11, max_position_embeddings=8, initializer_range=0.3, **_SMALL, **rates)
    )


def images(batch):
    return {"pixel_values": torch.randn(batch, 2, 8, 8)}


def tokens(batch):
    ids, mask = torch.randint(11, (batch, 5)), torch.ones(batch, 5, dtype=torch.int64)
    ids[:, 1], mask[0, 3:] = 0, 0
    return {"input_ids": ids, "attention_mask": mask}


class Quirks(nn.Module):
    """It branches on its mode, stops gradients, and has state that `forward` does not use."""

    def __init__(self):
        super().__init__()
        self.first, self.teacher, self.last, self.unused = (nn.Linear(4, 4) for _ in range(4))
        self.held, self.gain = nn.BatchNorm1d(4), nn.Parameter(torch.tensor(1.5))
        self.register_buffer("offset", torch.randn(4))
        self.register_buffer("table", torch.randn(4), persistent=False)

    def forward(self, x):
        h = self.held(self.first(x)) * self.gain + self.offset + torch.tensor([1.0, 2, 3, 4])
        with torch.no_grad():
            target = self.teacher(h).tanh()
        h = self.last((h * 0.5 if self.training else h.sin()) + self.table) + h.detach() * target
        return h * 0.3 if self.training else h.softmax(-1)


class Noisy(nn.Module):
    """Each result shows one kind of dropout."""

    def __init__(self, drops_paths):
        super().__init__()
        self.plain, self.channels, self.norm = nn.Dropout(0.25), nn.Dropout2d(0.5), nn.BatchNorm2d(4)
        self.drops_paths = drops_paths

    def forward(self, x):
        attended = nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5 if self.training else 0.0)
        found = {"plain": self.plain(x.abs()), "channels": self.channels(x.abs()), "attended": attended}
        if self.drops_paths:
            found["path"] = x * x.new_empty((x.shape[0], 1, 1, 1)).bernoulli_(0.5) / 0.5 if self.training else x
        return found | {"residual": self.plain(x) + x, "normed": self.norm(x)}


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Calling(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.layer, self.function = nn.Linear(4, 4), function
        for name, part in parts.items():
            setattr(self, name, part)
        self.register_buffer("seen", torch.zeros(4))

    def forward(self, x):
        return self.function(self, self.layer(x))


class Merging(nn.Linear):
    """As loralib's layers, it adds to its weights for eval mode."""

    def train(self, mode=True):
        self.weight.data += self.training - mode
        return super().train(mode)
