"""Encoders as users write them, for a frame of four numbers."""

import collections

import numpy as np
import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self, observation_space):
        super().__init__()
        self.layer = nn.Linear(4, 6)
        self.build()

    def build(self):
        pass

    def forward(self, observation):
        return self.features(self.layer(observation["frame"][:, [0, 1, 2, -1]]))

    def features(self, x):
        return x.tanh()


class Frozen(Encoder):
    def build(self):
        self.fixed = nn.Linear(6, 6).requires_grad_(False)
        self.unused = nn.Linear(3, 3)
        self.index = nn.Parameter(torch.arange(6), requires_grad=False)

    def features(self, x):
        return self.fixed(x)[:, self.index]


class AllFrozen(Encoder):
    def build(self):
        self.requires_grad_(False)


class Pretrained(Encoder):
    """A BatchNorm that its owner has put into eval mode, and one that `train` keeps there."""

    def build(self):
        self.fixed, self.kept = nn.BatchNorm1d(6).eval(), nn.BatchNorm1d(6)
        self.fixed.running_mean.fill_(3)

    def train(self, mode=True):
        super().train(mode)
        self.kept.eval()
        return self

    def features(self, x):
        with torch.no_grad():
            fixed = self.fixed(x)
        return fixed + self.kept(x)


class Regularised(Encoder):
    def build(self):
        self.norm, self.dropout = nn.BatchNorm1d(6), nn.Dropout(0.5)

    def features(self, x):
        return self.dropout(self.norm(x))


class Shared(Encoder):
    def build(self):
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.second.weight, self.again = self.first.weight, self.first

    def features(self, x):
        return self.again(self.second(self.first(x).relu()))


class RandomConstants(Encoder):
    """None of them is in the state_dict, and no seed decides two of them."""

    def build(self):
        unseeded = np.random.default_rng()
        self.projection = torch.randn(6, 6)
        self.register_buffer("shift", torch.randn(6), persistent=False)
        self.scale, self.order = unseeded.random(), unseeded.permutation(6).tolist()
        self.hidden = {"layer": nn.Linear(6, 6).requires_grad_(False)}

    def features(self, x):
        return self.hidden["layer"](x @ self.projection + self.shift)[:, self.order] * self.scale


class Attention(Encoder):
    def build(self):
        self.block = nn.TransformerEncoderLayer(2, 1, 4, batch_first=True)

    def features(self, x):
        return self.block(x.view(-1, 3, 2)).flatten(1)


class Everything(nn.Module):
    """All of the above side by side, but for what no seed decides."""

    def __init__(self, observation_space):
        super().__init__()
        kinds = Frozen, AllFrozen, Pretrained, Regularised, Shared, Attention
        self.parts = nn.ModuleDict({kind.__name__: kind(observation_space) for kind in kinds})

    def forward(self, observation):
        return torch.cat([part(observation) for part in self.parts.values()], 1)


class InADict(Encoder):
    def build(self):
        self.layers = {"top": nn.Linear(6, 6)}

    def features(self, x):
        return self.layers["top"](x)


class InAClosure(Encoder):
    def build(self):
        top = nn.Linear(6, 6)
        self.features = lambda x: top(x)


class Block(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        stride = n_out // n_in
        self.conv1, self.bn1 = (
            nn.Conv2d(n_in, n_out, 3, stride, 1, bias=False),
            nn.BatchNorm2d(n_out),
        )
        self.conv2, self.bn2 = nn.Conv2d(n_out, n_out, 3, 1, 1, bias=False), nn.BatchNorm2d(n_out)
        shortcut = [nn.Conv2d(n_in, n_out, 1, stride, bias=False), nn.BatchNorm2d(n_out)]
        self.downsample = nn.Sequential(*shortcut if stride > 1 else [])

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet(nn.Module):
    """timm's pretrained ResNet-18. Its last block is fine-tuned, with fixed BatchNorm statistics.

    The layers are written out, since timm needs a torchvision that is built for this very torch.
    """

    def __init__(self, observation_space):
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        super().__init__()
        layers = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64)}
        layers |= {"relu": nn.ReLU(), "maxpool": nn.MaxPool2d(3, 2, 1)}
        for i, (n_in, n_out) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
            layers[f"layer{i}"] = nn.Sequential(Block(n_in, n_out), Block(n_out, n_out))
        layers |= {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()}
        self.backbone = nn.Sequential(collections.OrderedDict(layers))
        weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
        self.backbone.load_state_dict({k: v for k, v in weights.items() if not k.startswith("fc.")})
        self.backbone.eval().requires_grad_(False).layer4[1].requires_grad_(True)

    def forward(self, observation):
        return self.backbone(observation["frame"][:, :3] / 255)
