"""The bundled networks by name, and building one to suit the values of the data."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from smoothjax._backend.memory import memory_shortage
from smoothjax._data.intake import Intake
from smoothjax._data.labelled import Readable, rows_at, scaled
from smoothjax._devices.hosts import to_numpy
from smoothjax._networks.bandnet import BandNet
from smoothjax._networks.convnet import ConvNet
from smoothjax._networks.deepnet import DeepNet
from smoothjax._networks.fastnet import FastNet
from smoothjax._networks.lenet import LeNet
from smoothjax._networks.mlp import MLP, flat_context
from smoothjax._networks.network import Normalize
from smoothjax._networks.resnet import ResNet
from smoothjax._noise.base import Noise, Shape
from smoothjax._pooling import StartsByPooling
from smoothjax._training.noisy import noisy_copies
from smoothjax._validation import Context

_SAMPLE = 5000  # Inputs that stand for the data.
_BYTES_FOR_AN_ENTRY = 24  # Of the sample: its statistics take about three copies in float64.
_BYTES_FOR_A_WEIGHT = 16  # Itself, its gradient and the optimiser's two moments, in float32.


def _resnet(depth: int, shape: Shape, classes: int, **options: Any) -> ResNet:
    return ResNet(depth, classes, channels=shape[2], **options)


ARCHITECTURES: dict[str, Callable[..., nnx.Module]] = {
    "mlp": MLP,
    "fastnet": FastNet,
    "fastnet-deep": functools.partial(FastNet, features=(48, 160), blocks=1, hidden=(160, 256)),
    "deepnet-small": DeepNet,
    "deepnet": functools.partial(DeepNet, features=(64, 128, 256), depths=(1, 3, 1)),
    "deepnet-large": functools.partial(DeepNet, features=(96, 192, 384), depths=(1, 4, 2)),
    "bandnet": BandNet,
    "convnet": ConvNet,
    "lenet": LeNet,
    "resnet20": functools.partial(_resnet, 20),
    "resnet110": functools.partial(_resnet, 110),
}


def architecture_of(network: nnx.Module) -> str:
    """The name under which `recipe_for` knows a bundled network."""
    if isinstance(network, FastNet) and dict(network.settings)["blocks"]:
        return "fastnet-deep"
    return type(network).__name__.lower()


def build_network(
    name: str,
    inputs: Readable,
    classes: int,
    noise: Noise,
    rngs: nnx.Rngs,
    *,
    intake: Intake,
    context: Context = None,
    **settings: Any,
) -> nnx.Module:
    """Builds it to standardise its noisy inputs: by column for a table, else by channel.

    Only an MLP takes a `context`, or the categorical columns that `intake` may list.
    """
    shape = inputs.shape[1:]
    if name != "mlp" and len(shape) != 3:
        raise ValueError(f"{name} needs images shaped [batch, height, width, channels].")
    noise.check_input_shape(shape)
    if intake.categories:
        settings["categories"] = tuple(map(len, intake.categories))
    if context is not None:
        normalize_context = _normalizer_of(context)
        settings["context_size"] = normalize_context.mean.size
    build = functools.partial(ARCHITECTURES[name], shape, classes, **settings)
    without_weights = nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0)))
    _check_memory(without_weights, name, shape)
    pooling = without_weights.pooling if isinstance(without_weights, StartsByPooling) else 1
    mean, std = _noisy_statistics(inputs, noise, pooling)
    network: Any = build(mean=mean, std=std, rngs=rngs)
    if context is not None:
        network.normalize_context = normalize_context
    return network


def _normalizer_of(context: Context) -> Normalize:
    """It standardises each number of a context, which gets no noise."""
    if not any(array.size for array in jax.tree.leaves(context)):
        raise ValueError("`context` holds no numbers. Leave it out.")
    flat = np.asarray(flat_context(context), np.float64)
    if not np.isfinite(flat).all():
        raise ValueError("`context` holds NaN or infinity. Fill in or drop those rows.")
    varies = flat.min(0) < flat.max(0)
    return Normalize(flat.mean(0), np.where(varies, flat.std(0), 1), flat.shape[1:])


def sample_rows(inputs: Readable) -> np.ndarray:
    """Evenly spaced rows, as many as memory allows."""
    size = _SAMPLE
    bytes_for_a_row = _BYTES_FOR_AN_ENTRY * math.prod(inputs.shape[1:])
    while size > 1 and memory_shortage(bytes_for_a_row * min(size, len(inputs)), None):
        size //= 2
    return np.arange(0, len(inputs), len(inputs) // size + 1)


def _noisy_statistics(
    inputs: Readable, noise: Noise, pooling: int
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation of what the network's first layer will see."""
    sample = to_numpy(rows_at(inputs, sample_rows(inputs)))
    sample = scaled(sample, noise.accepts_integer_inputs).astype(np.float64)
    has_columns_or_channels = sample.ndim in (2, 4)
    axes = tuple(range(sample.ndim - 1 if has_columns_or_channels else sample.ndim))
    if noise.norm:
        deviation = noise.checked_scale * noise.deviation_in_scales
        # Pooling averages the noise.
        spread = np.broadcast_to(deviation, sample[:1].shape).mean(axes) / pooling
    else:  # Hiding features adds no spread of its own, but constant ones need some.
        sample = np.asarray(noisy_copies(jax.random.key(0), sample, noise, 1)[:, 0], np.float64)
        spread = np.asarray(sample.std() or 1)
    std = np.sqrt(np.nan_to_num(sample.var(axes)) + spread**2)
    return sample.mean(axes), np.where(std > 0, std, 1)


def _check_memory(network: nnx.Module, name: str, shape: Shape) -> None:
    weights = jax.tree.leaves(network)
    shortage = memory_shortage(_BYTES_FOR_A_WEIGHT * sum(weight.size for weight in weights), None)
    if shortage:
        raise ValueError(
            f"Training {name} on inputs of shape {shape} {shortage}. Choose a smaller "
            "--image-size, or another --architecture."
        )
