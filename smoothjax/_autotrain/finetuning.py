"""The options of `fit` for a pretrained network, which must adapt without forgetting.

All layers are trained, since noise changes most what the first ones see. BatchNorm runs in training
mode, so its statistics become those of noisy images. The head has a rate of its own, and the body a
small one that rises slowly, while the head is still poor. Each image gets one noisy copy, as a step
is costly and a pretrained network learns more from further steps than from further copies.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx

from smoothjax._autotrain.moves import harmless_part, suggested_moves
from smoothjax._autotrain.recipes import ChosenRecipe
from smoothjax._data.intake import intake_of
from smoothjax._data.labelled import Readable
from smoothjax._devices.hosts import to_numpy
from smoothjax._display import counted
from smoothjax._networks.network import variables
from smoothjax._networks.prepared import Classifier
from smoothjax._networks.resnet import ResNet
from smoothjax._networks.vit import ViT
from smoothjax._noise.base import Noise
from smoothjax._training.feed import in_equal_parts
from smoothjax._training.losses import gaussian_loss
from smoothjax._validation import check_count, check_positive

_SHOWN = 10_000  # The images that a training shows the network, within the limits on its epochs.
_FEWEST_EPOCHS = 5
_MOST_EPOCHS = 30
_MANY_IMAGES = 5000  # From so many, larger batches still leave enough steps.


class _Family(NamedTuple):
    """The peak rates that suit a kind of network.

    Adam moves each weight by about its rate, whatever the weight's size, and those of timm's
    ResNets are 15 times as large as DINOv2's. So the body's rate is a share of that size.
    """

    body_share: float
    head_rate: float


_RESNET = _Family(body_share=0.008, head_rate=0.003)
_TRANSFORMER = _Family(body_share=0.0015, head_rate=0.001)  # DINOv2 breaks down at 0.006.


class _Rates(NamedTuple):
    body: float
    head: float


def pretrained_part(model: object) -> ResNet | ViT | None:
    """The network that is or lies inside the model, if it is one to fine-tune."""
    network = model.network if isinstance(model, Classifier) else model
    is_large = isinstance(network, ViT) or (isinstance(network, ResNet) and network.imagenet)
    was_trained = bool(intake_of(model).low) or model is not network
    if isinstance(network, ResNet | ViT) and is_large and was_trained:
        return network
    return None


def fine_tuning_recipe(
    network: ResNet | ViT,
    inputs: Readable,
    labels: np.ndarray,
    noise: Noise,
    given: dict[str, Any],
    effort: float,
) -> ChosenRecipe:
    """The options of `fit`. Those that are given take precedence."""
    if len(inputs.shape) != 4 or inputs.shape[3] not in (1, network.normalize.mean.size):
        raise ValueError(
            f"A pretrained {type(network).__name__} takes images shaped [batch, height, width, "
            f"{network.normalize.mean.size}], not {inputs.shape}."
        )
    epochs = math.ceil(effort * np.clip(round(_SHOWN / len(inputs)), _FEWEST_EPOCHS, _MOST_EPOCHS))
    batch_size = in_equal_parts(16 if len(inputs) < _MANY_IMAGES else 64, given.get("mesh"))
    options = {"epochs": epochs, "batch_size": batch_size} | given
    epochs = check_count("epochs", options["epochs"])
    notes = []

    if options.get("optimizer") is None:
        rates = _rates(network, options.pop("learning_rate", None))
        steps_per_epoch = max(len(inputs) // check_count("batch_size", options["batch_size"]), 1)
        weight_decay = options.pop("weight_decay", None)
        options["optimizer"] = _adam(rates, epochs * steps_per_epoch, weight_decay)
        notes.append(f"rates of {rates.head:.2g} for the head and {rates.body:.2g} for the rest")
    if not given.keys() & {"loss", "attack"}:
        if options.get("target_radius") is None:
            options["loss"] = gaussian_loss
            options.setdefault("num_samples", 1)
        else:  # The loss of a target compares an input's copies.
            options.setdefault("num_samples", 2)
    moves = None
    if "augment" not in given and noise.norm:
        moves = harmless_part(suggested_moves(inputs, labels), inputs, labels, noise)
        options["augment"] = moves.as_augment()
        notes.append(moves.describe())

    details = f", with {', and '.join(notes)}" if notes else ""
    description = f"Fine-tuning the {type(network).__name__} for {counted(epochs, 'epoch')}"
    return ChosenRecipe(options, f"{description}{details}.", moves)


def _rates(network: ResNet | ViT, body_rate: float | None) -> _Rates:
    """A rate that the caller gives is the body's, and the head's changes in proportion."""
    family = _RESNET if isinstance(network, ResNet) else _TRANSFORMER
    # One digit is enough, and is the same on any machine that resumes the training.
    suited = float(f"{family.body_share * _size_of_weights(network):.0e}")
    if body_rate is None:
        return _Rates(suited, family.head_rate)
    check_positive("learning_rate", body_rate)
    return _Rates(body_rate, family.head_rate * body_rate / suited)


def _size_of_weights(network: nnx.Module) -> float:
    """The standard deviation of the entries of a typical kernel in the body."""
    kernels = (
        to_numpy(variable.get_value())
        for name, variable in variables(network).items()
        if name.endswith(".kernel") and not name.startswith("head.")
    )
    return float(np.median([kernel.astype(np.float32).std() for kernel in kernels]))


def _adam(rates: _Rates, steps: int, weight_decay: float | None) -> optax.GradientTransformation:
    """Both rates rise over a tenth of the steps, and then fall to 0."""

    def at_its_rate(path: tuple, update: jax.Array) -> jax.Array:
        is_head = jax.tree_util.DictKey("head") in path
        return update * (rates.head if is_head else rates.body)

    rising_steps = steps // 10
    share = optax.warmup_cosine_decay_schedule(1 / (rising_steps + 1), 1, rising_steps, steps)
    adam = optax.adam(share)
    if weight_decay is not None:
        check_positive("weight_decay", weight_decay, or_zero=True)
        adam = optax.adamw(share, weight_decay=weight_decay)
    return optax.chain(
        optax.clip_by_global_norm(1),
        adam,
        optax.stateless(lambda updates, _: jax.tree.map_with_path(at_its_rate, updates)),
    )
