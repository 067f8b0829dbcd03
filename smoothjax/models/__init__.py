"""Flax NNX networks with their preprocessing inside, and checkpoints for them.

This is their public face. The code is in `_networks`, `_checkpoints` and `_hub`, and only the
shipped models live here.
"""

from smoothjax._checkpoints.checkpoint import Checkpoint, load, save
from smoothjax._hub.denoiser import pretrained_denoiser
from smoothjax._hub.resnets import load_resnet, pretrained_resnet
from smoothjax._hub.vits import pretrained_vit
from smoothjax._networks.bandnet import BandNet
from smoothjax._networks.convnet import ConvNet
from smoothjax._networks.deepnet import DeepNet
from smoothjax._networks.fastnet import FastNet
from smoothjax._networks.lenet import LeNet
from smoothjax._networks.mlp import MLP
from smoothjax._networks.resnet import ResNet
from smoothjax._networks.vit import ViT
from smoothjax.models._shipped import pretrained

__all__ = [
    "MLP",
    "BandNet",
    "Checkpoint",
    "ConvNet",
    "DeepNet",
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
