"""PyTorch twins of the benchmarked networks. The ResNets name their tensors as torchvision does."""

import itertools
from collections import OrderedDict

import torch
from torch import nn


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, 256), nn.ReLU(True), nn.Linear(256, 256), nn.ReLU(True), nn.Linear(256, 10)
    )


def lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.ReLU(True)),
        *(nn.Conv2d(20, 50, 5), nn.MaxPool2d(2), nn.ReLU(True)),
        *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU(True), nn.Linear(500, 10)),
    )


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        shapes = [(inputs, width, 3, stride), (width, width, 3, 1)]
        if bottleneck:
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, 4 * width, 1, 1)]
        self.depth, self.outputs = len(shapes), shapes[-1][1]
        for number, (i, o, size, step) in enumerate(shapes, 1):
            self.add_module(f"conv{number}", nn.Conv2d(i, o, size, step, size // 2, bias=False))
            self.add_module(f"bn{number}", nn.BatchNorm2d(o))
        self.downsample = nn.Sequential()
        if stride > 1 or inputs != self.outputs:
            self.downsample.append(nn.Conv2d(inputs, self.outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(self.outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x
        for number in range(1, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y))
            y = y.relu_() if number < self.depth else y.add_(self.downsample(x)).relu_()
        return y


def resnet(depth: int, classes: int) -> nn.Module:
    imagenet = depth in (18, 50)
    stages = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}.get(depth, (depth // 6,) * 3)
    base, size, stride = (64, 7, 2) if imagenet else (16, 3, 1)
    parts = OrderedDict(
        conv1=nn.Conv2d(3, base, size, stride, size // 2, bias=False),
        bn1=nn.BatchNorm2d(base),
        relu=nn.ReLU(True),
        maxpool=nn.MaxPool2d(3, 2, 1) if imagenet else nn.Identity(),
    )
    features = base
    for stage, length in enumerate(stages):
        layer = parts[f"layer{stage + 1}"] = nn.Sequential()
        for position in range(length):
            stride = 2 if stage and not position else 1
            layer.append(Block(features, base * 2**stage, stride, depth == 50))
            features = layer[-1].outputs
    parts.update(pool=nn.AdaptiveAvgPool2d(1), flat=nn.Flatten(), fc=nn.Linear(features, classes))
    return nn.Sequential(parts)


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def fastnet(settings: dict) -> nn.Module:
    """What follows the pooling of a 32x32 image. It pads with zeros, which PyTorch does faster."""
    (first, second), widths = settings["features"], [*settings["hidden"]]
    layers: list[nn.Module] = [nn.Conv2d(3, first, 4, 2), nn.SiLU()]
    for _ in range(settings["blocks"]):
        layers.append(Residual(nn.Conv2d(first, first, 3, padding=1), nn.SiLU()))
    layers += [nn.Conv2d(first, second, 3, 2), nn.SiLU(), nn.Flatten()]
    for inputs, outputs in zip([9 * second, *widths], widths, strict=False):
        layers += [nn.Linear(inputs, outputs), nn.SiLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], 10))


def deepnet(settings: dict) -> nn.Module:
    """`sj.models.DeepNet`, for colour images that it does not pool."""
    layers: list[nn.Module] = []
    channels = 3
    for width, depth in zip(settings["features"], settings["depths"], strict=True):
        layers += [nn.Conv2d(channels, width, 3 if layers else 4, 2, 1), nn.SiLU()]
        layers += [Residual(nn.Conv2d(width, width, 3, padding=1), nn.SiLU()) for _ in range(depth)]
        channels = width
    head = nn.Linear(channels, settings["num_classes"])
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


class Ensemble(nn.Module):
    """A small `FastNet`, and a deep one that also sees the mirror image."""

    def __init__(self, settings: list[dict], dtype: torch.dtype) -> None:
        super().__init__()
        self.small, self.deep = (fastnet(each).to(dtype) for each in settings)
        self.dtype = dtype

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = nn.functional.avg_pool2d(x, 2).to(self.dtype)
        return self.small(x) + (self.deep(x) + self.deep(x.flip(3))) / 2


class BandNet(nn.Module):
    """`sj.models.BandNet`, for 28x28 grey images."""

    def __init__(self, settings: dict, dtype: torch.dtype) -> None:
        super().__init__()
        self.band = settings["band"]
        self.dtype = dtype
        num_bands = 2 * 28 // self.band - 1
        widths = [num_bands * settings["features"], *settings["hidden"], settings["num_classes"]]
        layers: list[nn.Module] = [nn.Linear(28 * self.band, settings["features"]), nn.Flatten()]
        for inputs, outputs in itertools.pairwise(widths):
            layers += [nn.SiLU(), nn.Linear(inputs, outputs)]
        self.layers = nn.Sequential(*layers).to(dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        bands = x.flatten(1).to(self.dtype).unfold(1, 28 * self.band, 14 * self.band)
        return self.layers(bands)
