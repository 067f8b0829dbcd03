"""Which bundled network suits the data, the noise, the device and the time that the user has."""

import math
from typing import Any

import numpy as np

from smoothjax._backend.tuning import tuning_for
from smoothjax._data.labelled import Readable, rows_at, scaled
from smoothjax._devices.hosts import to_numpy
from smoothjax._devices.layout import home_device
from smoothjax._files.atomic import PathLike
from smoothjax._noise.base import Noise, Shape
from smoothjax._training.state import began_before_0_4, stored_network

_SAMPLE = 200  # Images that show the spread of the pixels.
_CIFAR_SIDE = 32
# From these noise levels on, so little detail is left that a CPU's time is better spent on a
# `FastNet`. A CPU without bfloat16 takes twice as long for a `DeepNet`.
_STRONG_NOISE = 6
_STRONG_NOISE_IN_FLOAT32 = 3
_LEAST_EFFORTS = {"deepnet-large": 16, "deepnet": 3, "deepnet-small": 0}


def architecture_for(
    inputs: Readable,
    noise: Noise,
    *,
    effort: float = 1,
    state_path: PathLike | None = None,
    mesh: Any = None,
) -> str:
    """The name of a network. Images may have their channels first or last."""
    shape = inputs.shape[1:]
    if len(shape) != 3 or not noise.norm:
        return "mlp"
    channels, shorter_side, longer_side = sorted(shape)
    has_channels_at_an_end = channels == shape[2] or shape[0] in (1, 3)
    if shorter_side < 16 or channels > 16 or not has_channels_at_an_end:
        return "mlp"
    if channels == 1 and longer_side <= 32:
        return "bandnet"
    if _suits_fastnet(inputs, noise, effort, state_path, mesh):
        return "fastnet"
    return next(name for name, least in _LEAST_EFFORTS.items() if effort >= least)


def noise_level(images: Readable, noise: Noise) -> float:
    """How much of the images the noise hides. On CIFAR-10, a sigma of 0.25 has the level 1.

    It is the noise's standard deviation over the pixels', had the images been pooled to 32 by 32.
    """
    rows = np.unique(np.linspace(0, len(images) - 1, _SAMPLE).astype(int))
    sample = scaled(to_numpy(rows_at(images, rows)), integers=False)
    spread = float(np.std(sample, dtype=np.float64))
    if not spread:
        return math.inf
    return mean_deviation(noise) * _CIFAR_SIDE / _side(images.shape[1:]) / spread


def mean_deviation(noise: Noise) -> float:
    """The standard deviation of the noise, averaged over the features."""
    return float(np.mean(noise.checked_scale * noise.deviation_in_scales))


def _side(shape: Shape) -> float:
    """That of a square image with as many pixels."""
    return math.sqrt(math.prod(shape) / min(shape))


def _suits_fastnet(
    images: Readable, noise: Noise, effort: float, state_path: PathLike | None, mesh: Any
) -> bool:
    # A training goes on with its network, also on another device.
    if began_before_0_4(state_path):
        return True
    begun = stored_network(state_path)
    if begun is not None:
        return begun == "FastNet"

    tuning = tuning_for(home_device(None, mesh))
    is_cpu = tuning.has_ynnpack  # That library is only for CPUs.
    if not is_cpu or effort > 1:
        return False
    strong = _STRONG_NOISE if tuning.matrix_options else _STRONG_NOISE_IN_FLOAT32
    return noise_level(images, noise) >= strong
