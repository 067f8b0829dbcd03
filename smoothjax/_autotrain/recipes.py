"""Choosing the options of `fit` for a network and its data, and saying what was chosen.

The three networks for images have a tuned recipe: Muon, aimed at the average certified radius, with
moved images. Every other network gets the defaults of `fit`.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from smoothjax._autotrain.moves import Moves, harmless_part, suggested_moves
from smoothjax._data.labelled import Readable
from smoothjax._noise.base import Noise
from smoothjax._training.state import began_before_0_4
from smoothjax._training.target import Target
from smoothjax._validation import check_count

DEFAULT_EPOCHS = 30
_LARGEST_SCORE = 3.8  # 100,000 samples certify no more.


class _Tuned(NamedTuple):
    """What differs between the tuned recipes.

    Attributes:
        shown: The images that a training shows the network: about ten minutes on two cores.
        floor: The weight that hard inputs keep. A stronger network can afford to try them.
    """

    shown: int
    floor: float


_TUNED = {
    "fastnet": _Tuned(shown=2_000_000, floor=0.02),
    "fastnet-deep": _Tuned(shown=2_000_000, floor=0.1),
    "bandnet": _Tuned(shown=3_600_000, floor=0.15),
}


class ChosenRecipe(NamedTuple):
    """Options of `fit`, a sentence about them, and the moves of images if they were chosen here."""

    options: dict[str, Any]
    description: str
    moves: Moves | None


def recipe_for(
    name: str, inputs: Readable, labels: np.ndarray, noise: Noise, given: dict[str, Any]
) -> ChosenRecipe:
    """The options of `fit` for the network of this name. Those that are given take precedence."""
    chosen: dict[str, Any] = {"epochs": DEFAULT_EPOCHS}
    notes = []
    moves = None
    if name in _TUNED and noise.norm:
        tuned = _TUNED[name]
        chosen["epochs"] = int(np.clip(round(tuned.shown / len(inputs)), 10, 100))
        chosen["batch_size"] = int(np.clip(len(inputs) // 32, 16, 500))
        if "optimizer" not in given:
            chosen["optimizer"] = "muon"
            notes.append("Muon")
        if not given.keys() & {"loss", "attack"}:  # A target would take the place of either.
            chosen["num_samples"] = 2
            if "target_radius" not in given:
                most = float(noise.radius(jnp.float32(_LARGEST_SCORE)))
                chosen["target_radius"] = Target(
                    (0, most), slack=1, width=0.6, head_start=0, rate=0.12, floor=tuned.floor
                )
                notes.append(f"target radii from 0 to {most:.3g}")
        if "augment" not in given:
            moves = suggested_moves(inputs, labels)
            if not began_before_0_4(given.get("state_path")):
                moves = harmless_part(moves, inputs, labels, noise)
            chosen["augment"] = moves.as_augment()
            notes.append(moves.describe())
    options = chosen | given
    return ChosenRecipe(
        options, _sentence(name, check_count("epochs", options["epochs"]), notes), moves
    )


def _sentence(name: str, epochs: int, notes: list[str]) -> str:
    length = "1 epoch" if epochs == 1 else f"{epochs} epochs"
    if not notes:
        return f"Training {name} for {length}."
    return f"Training {name} for {length}, with {', '.join(notes)}."
