"""The options of `smoothjax train` that say how to train, and what they turn into for `fit`.

Those that have the name of an argument of `fit` are passed on as they are.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import click
import numpy as np
from flax import nnx

from smoothjax._checkpoints.checkpoint import load
from smoothjax._cli import naming
from smoothjax._networks.prepared import Classifier
from smoothjax._training.adversarial import catrs_loss, smoothmix_loss
from smoothjax._training.attack import attack
from smoothjax._training.augment import crop_and_flip
from smoothjax._training.losses import consistency_loss, gaussian_loss, macer_loss, soft_radius_loss
from smoothjax._training.target import Target

LOSSES: dict[str, Callable | None] = {
    "default": None,
    "soft-radius": soft_radius_loss,
    "gaussian": gaussian_loss,
    "macer": macer_loss,
    "consistency": consistency_loss,
    "smoothmix": smoothmix_loss,
    "cat-rs": catrs_loss,
}


def asked_of_fit(
    *,
    target_radius: list[float] | None,
    loss: str,
    attack_radius: float | None,
    random_crop: int | None,
    flip: bool,
    teacher: str | None,
    keep_best: bool,
    best_by: str | None,
    **passed_on: Any,
) -> dict[str, Any]:
    """The arguments of `fit` that the user has set."""
    if target_radius is not None and attack_radius:
        raise click.UsageError("Pass --target-radius or --attack-radius, not both.")
    asked = passed_on | {"loss": LOSSES[loss]}
    if target_radius is not None:
        asked["target_radius"] = Target(np.squeeze(target_radius))
    if attack_radius:
        asked["attack"] = functools.partial(attack, radius=attack_radius)
    if random_crop or flip:
        asked["augment"] = functools.partial(crop_and_flip, padding=random_crop or 0, flip=flip)
    if teacher:
        asked["teacher"] = load(naming.checkpoint_path(teacher)).model
    if best_by:
        asked["keep_best"] = f"validation_{best_by}"
    elif keep_best:
        asked["keep_best"] = True
    return {name: value for name, value in asked.items() if value is not None}


def with_floor(target: Target | None, floor: float) -> Target:
    """The target that was asked for or chosen, with --floor."""
    if target is None:
        raise click.UsageError("--floor needs a --target-radius, since this recipe has none.")
    return dataclasses.replace(target, floor=floor)


def filter_for(parts: tuple[str, ...], network: nnx.Module) -> nnx.filterlib.Filter:
    """Selects the variables whose dotted paths begin with one of the parts."""
    if not parts or not isinstance(network, nnx.Module):
        return nnx.Param

    # A model of Hugging Face has all its weights under `network`, which may be left unsaid.
    outer = "network." if isinstance(network, Classifier) else ""

    def within(path: tuple, part: str) -> bool:
        dotted = ".".join(map(str, path))
        return f"{dotted}.".startswith((f"{part}.", f"{outer}{part}."))

    paths = [path for path, _ in nnx.to_flat_state(nnx.state(network, nnx.Param))]
    for part in parts:
        if not any(within(path, part) for path in paths):
            layers = dict.fromkeys(".".join(map(str, path[:-1] or path)) for path in paths)
            raise ValueError(
                f"--wrt {part} is no part of the network, whose last layers by name are "
                f"{', '.join(list(layers)[-8:])}."
            )
    return lambda path, _: any(within(path, part) for part in parts)
