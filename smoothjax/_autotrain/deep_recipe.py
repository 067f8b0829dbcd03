"""The options of `fit` that suit a `DeepNet`, for `recipes`.

A new network first learns the classes in cheap steps. Then it is aimed at the average certified
radius, still on one noisy copy of each image: a second copy gains no more than further steps do.
The numbers were chosen on held-out training images of CIFAR-10.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._networks.deepnet import DeepNet
from smoothjax._pooling import pooled_shape
from smoothjax._training.losses import gaussian_loss

# At an effort of 1, the images that are shown times the multiply-adds for each. It is meant to take
# about half an hour on two cores with bfloat16.
_WORK = 8.3e13
_FEWEST_EPOCHS = 10
_MOST_EPOCHS = 100  # Few images gain little from more.
_CHEAP_SHARE = 0.55
_EPOCHS_THAT_OVERFIT = 100

# Under strong noise most images are beyond help, and giving up on them enlarges the others' radii.
_NOISE_LEVELS = (1, 2, 4)
_FLOORS = (0.3, 0.1, 0.02)
_SLACKS = (1, 1, 0.3)
_POWERS = (0.2, 0.3, 0.4)  # Higher ones lower both the accuracy and the radius.


def deep_epochs(network: DeepNet, num_inputs: int, effort: float, is_new: bool) -> int:
    """So many that the time is in proportion to the effort, whatever the network's size."""
    epochs = effort * np.clip(
        _WORK / _multiply_adds(network) / num_inputs, _FEWEST_EPOCHS, _MOST_EPOCHS
    )
    return math.ceil(epochs if is_new else epochs * (1 - _CHEAP_SHARE))


def cheap_options(epochs: int) -> dict[str, Any]:
    return {"cheap_share": _CHEAP_SHARE, "mixup": 0.5 if epochs >= _EPOCHS_THAT_OVERFIT else 0.0}


def deep_window(noise_level: float) -> dict[str, float]:
    """The options of `Target` that say which images are given up on, and how far."""
    return {"floor": _by_level(noise_level, _FLOORS), "slack": _by_level(noise_level, _SLACKS)}


def deep_loss(noise_level: float) -> functools.partial:
    return functools.partial(_bounded_cross_entropy, power=_by_level(noise_level, _POWERS))


def _by_level(noise_level: float, values: tuple[float, ...]) -> float:
    return round(float(np.interp(noise_level, _NOISE_LEVELS, values)), 2)


def _bounded_cross_entropy(logits: jax.Array, labels: jax.Array, *, power: float) -> jax.Array:
    """`(1 - p^power) / power`, as in `soft_radius_loss`, which needs two copies."""
    return -jnp.expm1(-power * gaussian_loss(logits, labels)) / power


def _multiply_adds(network: DeepNet) -> int:
    """Of the convolutions, for one image."""
    _, height, width, _ = pooled_shape((1, *network.input_shape), network.pooling)
    total = 0
    for number, group in enumerate(network.groups, 1):
        pixels = math.ceil(height / 2**number) * math.ceil(width / 2**number)
        total += pixels * sum(layer.kernel.size for layer in group)
    return 2 * total if network.mirror else total
