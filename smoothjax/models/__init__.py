"""Flax NNX networks with their preprocessing inside, and checkpoints for them."""

from smoothjax.models._bandnet import BandNet
from smoothjax.models._checkpoint import Checkpoint, load, save
from smoothjax.models._convnet import ConvNet
from smoothjax.models._lenet import LeNet
from smoothjax.models._mlp import MLP
from smoothjax.models._pretrained import load_resnet, pretrained_resnet
from smoothjax.models._resnet import ResNet

__all__ = [
    "MLP",
    "BandNet",
    "Checkpoint",
    "ConvNet",
    "LeNet",
    "ResNet",
    "load",
    "load_resnet",
    "pretrained_resnet",
    "save",
]
