"""The steps between having a network and calling `fit`, which `train` and its command share."""

from collections.abc import Callable
from typing import Any

import numpy as np
from flax import nnx

from smoothjax._autotrain.finetuning import fine_tuning_recipe, pretrained_part
from smoothjax._autotrain.magnitudes import check_magnitudes
from smoothjax._autotrain.recipes import default_epochs, recipe_for
from smoothjax._cascades.cascade import Cascade
from smoothjax._data.intake import Intake, intake_of
from smoothjax._data.labelled import Readable
from smoothjax._networks.deepnet import DeepNet
from smoothjax._networks.fastnet import FastNet
from smoothjax._noise.base import Noise
from smoothjax._quantization.quantized_model import Quantized
from smoothjax._training.state import began_before_0_4

Say = Callable[[str], None]  # It tells the user of a choice.


def trainable_copy(model: Any, name: str, say: Say) -> nnx.Module:
    """A copy of a model to train further. Of a cascade, that is its last and strongest stage."""
    network = model.models[-1] if isinstance(model, Cascade) else model
    if isinstance(network, Quantized):
        raise ValueError(f"{name} is quantised, so it cannot be trained. Train its original.")
    if not isinstance(network, nnx.Module):
        raise TypeError(f"{name} must be a Flax NNX module, not {type(network).__name__}.")
    if not nnx.state(network, nnx.Param):
        raise ValueError(
            f"{name} has no `nnx.Param` to train, as one that runs in PyTorch has none. Of the "
            "models of Hugging Face, only ResNet-18 to 152, ViT and DINOv2 can be trained here."
        )
    copy: Any = nnx.clone(network)
    if network is not model:
        say(f"{name} is a cascade, so its last stage is trained.")
        copy.intake = intake_of(model)
    return copy


def options_for(
    network: nnx.Module,
    name: str | None,
    inputs: Readable,
    labels: np.ndarray | None,
    intake: Intake,
    noise: Noise,
    given: dict[str, Any],
    say: Say,
    *,
    effort: float,
    is_new: bool,
) -> dict[str, Any]:
    """Checks that the data can be certified, and fills in the options of `fit` that are not given.

    Args:
        network: It is changed where the data call for that, so it must be ours.
        name: That under which `recipe_for` knows it, or None if it gets the defaults of `fit`.
        labels: The likeliest class of each input, or None for data that hold their own.
        given: Options of `fit`.
        effort: A factor for the time that the training takes.
        is_new: Whether the network has its first weights.
    """
    # A training resumes as it began, and earlier releases had fewer checks and recipes.
    began_now = not began_before_0_4(given.get("state_path"))
    if labels is not None and began_now:
        check_magnitudes(network, inputs, noise, intake.columns)
    if labels is None or name is None:
        return {"epochs": default_epochs(effort)} | given

    pretrained = pretrained_part(network)
    if pretrained is not None and began_now:
        choice = fine_tuning_recipe(pretrained, inputs, labels, noise, given, effort)
    else:
        choice = recipe_for(
            network, name, inputs, labels, noise, given, effort=effort, is_new=is_new
        )
    say(choice.description)

    may_face_one_way = choice.moves is not None and not choice.moves.flip
    is_symmetric = isinstance(network, FastNet | DeepNet) and network.mirror
    if is_symmetric and may_face_one_way and began_now:
        # It gives an image and its mirror image the same answer, whatever it is taught.
        network.mirror = False  # type: ignore[attr-defined]
        say("The network will no longer average an image with its mirror image.")
    return choice.options
