"""What `smoothjax train` starts from: a new network, a checkpoint, a pretrained one or a user's.

Each kind has its own way to the noise and its own way of reading the data. The network comes last,
since a new one is fitted to the inputs that are left once some have been held out.
"""

import dataclasses
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import click
import numpy as np
from flax import nnx

from smoothjax._autotrain.architectures import build_network
from smoothjax._autotrain.setting_up import trainable_copy
from smoothjax._checkpoints.checkpoint import load
from smoothjax._cli import examples, naming, noises, sources
from smoothjax._cli.examples import TrainingData
from smoothjax._cli.sources import Source
from smoothjax._cli.telling import say
from smoothjax._hub.classifier import Backbone
from smoothjax._noise.base import Noise
from smoothjax._program.foreign import is_torch_module

_TUNED_BY_NAME = ("fastnet", "deepnet")  # Any other --architecture gets the defaults of `fit`.


class Start(NamedTuple):
    """The noise and the data of a training, and its network to come.

    Attributes:
        build: Gives the network for the data and the noise that it will really be trained with.
        has_recipe: Whether options of `fit` are chosen for it, in place of the defaults.
        is_own: Whether it is the user's. Its settings then say nothing, even if it is a bundled
            network, since a factory may have changed its layers.
    """

    noise: Noise
    data: TrainingData
    build: Callable[[TrainingData, Noise], nnx.Module]
    has_recipe: bool = True
    is_own: bool = False


def start_anew(
    architecture: str | examples.Choose,
    source: Source,
    noise_options: dict[str, Any],
    *,
    dtype: str | None,
    seed: int,
) -> Start:
    """For the bundled network of this name, or the one that this function chooses for the data."""
    noise = noises.make_noise(noise_options)
    data = examples.read_examples(source, architecture, noise)

    def build(data: TrainingData, noise: Noise) -> nnx.Module:
        return build_network(
            data.architecture,
            data.inputs,
            data.num_logits,
            noise,
            nnx.Rngs(seed),
            intake=data.intake,
            dtype=dtype,
        )

    has_recipe = callable(architecture) or architecture.startswith(_TUNED_BY_NAME)
    return Start(noise, data, build, has_recipe)


def start_from(
    name: str,
    source: Source,
    noise_options: dict[str, Any],
    *,
    dtype: str | None,
    revision: str | None,
) -> Start:
    """For --model."""
    name = os.path.expanduser(name)
    if naming.is_factory(name):
        return _from_factory(name, source, noise_options, dtype)
    if naming.is_on_hub(name) or naming.checkpoint_path(name).is_dir():
        return _from_backbone(name, source, noise_options, dtype, revision)
    return _from_checkpoint(name, source, noise_options, dtype)


def _from_factory(
    factory: str, source: Source, noise_options: dict[str, Any], dtype: str | None
) -> Start:
    if dtype is not None:
        raise click.UsageError(f"--dtype is for the bundled networks, not {factory}.")
    noise = noises.make_noise(noise_options)
    data = examples.read_examples(source, None, noise)

    def build(*_: object) -> nnx.Module:
        network = naming.call_model_factory(factory)
        if is_torch_module(network):
            raise ValueError(
                f"--model {factory} is a PyTorch module, and only Flax models are trained here. "
                "Train it in PyTorch, on `x + sigma * torch.randn_like(x)`, and then use "
                "`smoothjax certify`."
            )
        return network

    return Start(noise, data, build, has_recipe=False, is_own=True)


def _from_backbone(
    name: str,
    source: Source,
    noise_options: dict[str, Any],
    dtype: str | None,
    revision: str | None,
) -> Start:
    """A network of Hugging Face gets a new head, so the data decide the classes."""
    noise = noises.make_noise(noise_options)  # A mistake shows before the download.
    # The backbone passes the size on to a folder. Other images it scales itself, after the noise.
    reading = dict(source.options)
    backbone = Backbone(name, revision, reading.pop("image_size", None))
    source = dataclasses.replace(source, options=reading)
    # No bundled network has this name. It only asks for images with their channels last.
    data = examples.read_examples(source, "classifier", noise, like=backbone)
    if isinstance(data.inputs, np.ndarray):
        sources.check_units(source, data.inputs, noise, None)
    return Start(noise, data, lambda data, _: backbone.with_head(data.num_logits, dtype))


def _from_checkpoint(
    name: str, source: Source, noise_options: dict[str, Any], dtype: str | None
) -> Start:
    path = naming.checkpoint_path(name)
    if not path.is_file():
        raise ValueError(
            f"--model {name} is no file, no shipped model, no name on Hugging Face such as "
            "timm/resnet18.a1_in1k, and not module:factory."
        )
    stored = load(path, dtype=dtype)
    network = trainable_copy(stored.model, name, say)
    noise = noises.make_noise(noise_options, stored.noise)
    return Start(noise, examples.examples_for(network, source, noise), lambda *_: network)
