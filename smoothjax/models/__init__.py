"""Flax NNX networks with their preprocessing inside, and checkpoints for them."""

from smoothjax.models._bandnet import BandNet
from smoothjax.models._checkpoint import Checkpoint, load, save
from smoothjax.models._convnet import ConvNet
from smoothjax.models._denoiser import pretrained_denoiser
from smoothjax.models._fastnet import FastNet
from smoothjax.models._lenet import LeNet
from smoothjax.models._mlp import MLP
from smoothjax.models._pretrained import load_resnet, pretrained_resnet
from smoothjax.models._pretrained_vit import pretrained_vit
from smoothjax.models._resnet import ResNet
from smoothjax.models._shipped import pretrained
from smoothjax.models._vit import ViT

__all__ = [
    "MLP",
    "BandNet",
    "Checkpoint",
    "ConvNet",
    "FastNet",
    "LeNet",
    "ResNet",
    "ViT",
    "load",
    "load_resnet",
    "pretrained",
    "pretrained_denoiser",
    "pretrained_resnet",
    "pretrained_vit",
    "save",
]
