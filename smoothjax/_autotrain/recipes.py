"""Choosing the options of `fit` for a network and its data, and saying what was chosen.

The networks for images have a tuned recipe: Muon, aimed at the average certified radius, with
moved images. Every other network gets the defaults of `fit`.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx

from smoothjax._autotrain.deep_recipe import cheap_options, deep_epochs, deep_loss, deep_window
from smoothjax._autotrain.moves import Moves, harmless_part, suggested_moves
from smoothjax._autotrain.picking import noise_level
from smoothjax._data.labelled import Readable
from smoothjax._display import counted
from smoothjax._networks.deepnet import DeepNet
from smoothjax._noise.base import Noise
from smoothjax._training.feed import in_equal_parts, suited_batch_size
from smoothjax._training.state import began_before_0_4
from smoothjax._training.target import Target
from smoothjax._validation import check_count

_DEFAULT_EPOCHS = 30
_LARGEST_SCORE = 3.8  # 100,000 samples certify no more.


class _Tuned(NamedTuple):
    """What differs between the tuned recipes.

    Attributes:
        largest_batch: That of a large data set.
        with_muon: Options of `fit`, unless the user gives an optimiser.
        with_target: More of them, unless the user gives a loss or an attack.
        of_target: Options of the `Target`.
    """

    epochs: int
    largest_batch: int
    with_muon: dict[str, Any]
    with_target: dict[str, Any]
    of_target: dict[str, Any]


class _Quick(NamedTuple):
    """What differs between the recipes of the small networks.

    Attributes:
        shown: The images that a training shows the network: about ten minutes on two cores.
        floor: The weight that hard inputs keep. A stronger network can afford to try them.
    """

    shown: int
    floor: float


_QUICK = {
    "fastnet": _Quick(shown=2_000_000, floor=0.02),
    "fastnet-deep": _Quick(shown=2_000_000, floor=0.1),
    "bandnet": _Quick(shown=3_600_000, floor=0.15),
}


class ChosenRecipe(NamedTuple):
    """Options of `fit`, a sentence about them, and the moves of images if they were chosen here."""

    options: dict[str, Any]
    description: str
    moves: Moves | None


def recipe_for(
    network: nnx.Module,
    name: str,
    inputs: Readable,
    labels: np.ndarray,
    noise: Noise,
    given: dict[str, Any],
    *,
    effort: float,
    is_new: bool,
) -> ChosenRecipe:
    """The options of `fit` for the network of this name. Those that are given take precedence."""
    if isinstance(network, DeepNet) and noise.norm:
        tuned = _for_deepnet(network, inputs, noise, given, effort, is_new)
    elif name in _QUICK and noise.norm:
        tuned = _for_quick_network(_QUICK[name], len(inputs), effort)
    else:
        options = {"epochs": default_epochs(effort)} | given
        return ChosenRecipe(options, _sentence(name, options["epochs"], []), None)

    batch_size = suited_batch_size(len(inputs), most=tuned.largest_batch)
    chosen: dict[str, Any] = {
        "epochs": tuned.epochs,
        "batch_size": in_equal_parts(batch_size, given.get("mesh")),
    }
    notes = []
    if "optimizer" not in given:
        chosen |= {"optimizer": "muon", **tuned.with_muon}
        notes.append("Muon")
    if not given.keys() & {"loss", "attack"}:  # A target would take the place of either.
        chosen |= tuned.with_target
        if "target_radius" not in given:
            most = float(noise.radius(jnp.float32(_LARGEST_SCORE)))
            chosen["target_radius"] = Target((0, most), width=0.6, head_start=0, **tuned.of_target)
            notes.append(f"target radii from 0 to {most:.3g}")
    moves = None
    if "augment" not in given:
        moves = suggested_moves(inputs, labels)
        if not began_before_0_4(given.get("state_path")):
            moves = harmless_part(moves, inputs, labels, noise)
        chosen["augment"] = moves.as_augment()
        notes.append(moves.describe())
    options = chosen | given
    return ChosenRecipe(options, _sentence(name, options["epochs"], notes), moves)


def default_epochs(effort: float) -> int:
    """For a network that has no recipe of its own."""
    return math.ceil(_DEFAULT_EPOCHS * effort)


def _for_quick_network(quick: _Quick, num_inputs: int, effort: float) -> _Tuned:
    epochs = math.ceil(effort * np.clip(round(quick.shown / num_inputs), 10, 100))
    return _Tuned(
        epochs=epochs,
        largest_batch=500,
        with_muon={},
        with_target={"num_samples": 2},
        of_target={"rate": 0.12, "floor": quick.floor, "slack": 1},
    )


def _for_deepnet(
    network: DeepNet,
    inputs: Readable,
    noise: Noise,
    given: dict[str, Any],
    effort: float,
    is_new: bool,
) -> _Tuned:
    epochs = given.get("epochs") or deep_epochs(network, len(inputs), effort, is_new)
    level = noise_level(inputs, noise)
    # A network that has been trained knows the classes already.
    cheap = cheap_options(epochs) if is_new and "cheap_share" not in given else {}
    return _Tuned(
        epochs=epochs,
        largest_batch=256,
        with_muon={"learning_rate": 0.01 if is_new else 0.008, "weight_decay": 0.1},
        with_target={"num_samples": 1, "loss": deep_loss(level), **cheap},
        of_target={"rate": 0.2, **deep_window(level)},
    )


def _sentence(name: str, epochs: int, notes: list[str]) -> str:
    length = counted(check_count("epochs", epochs), "epoch")
    if not notes:
        return f"Training {name} for {length}."
    return f"Training {name} for {length}, with {', '.join(notes)}."
