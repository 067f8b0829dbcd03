"""The epoch that did best on held-out data, which `fit` can return in place of the last.

Of that epoch's model, only the arrays that training changes are kept. They are all that the state
file must add, and they turn the model of any later epoch back into that one.
"""

import math
from typing import Literal, NamedTuple

import jax
from flax import nnx

from smoothjax._training.parts import Arrays, take_apart
from smoothjax._validation import check_count

Criterion = Literal["validation_accuracy", "validation_radius", "validation_target"]


class Peak(NamedTuple):
    """An epoch, counted from 1, and its held-out figure."""

    epoch: int
    figure: float


def criterion_for(
    keep_best: bool | Criterion, patience: int | None, *, has_validation: bool, has_target: bool
) -> str | None:
    """The name of the figure by which these options of `fit` compare epochs, if they do."""
    if patience is not None:
        check_count("patience", patience)
    elif keep_best is False:
        return None
    if not has_validation:
        raise ValueError(
            "`keep_best` and `patience` compare the epochs on held-out data, so pass `validation`."
        )
    reported = ["validation_accuracy", "validation_radius"]
    if has_target:
        reported.append("validation_target")
    if isinstance(keep_best, bool):
        return reported[-1]  # What the training itself aims at.
    if keep_best not in reported:
        raise ValueError(
            f"`keep_best` must be True, False or one of {reported}, not {keep_best!r}. Only a "
            "training with a `target_radius` has a `validation_target`."
        )
    return keep_best


class BestEpoch:
    """Follows one figure over the epochs. Of several that tie, the first is the best.

    Attributes:
        criterion: The figure's name. More of it is better.
        peak: The best epoch so far.
        arrays: Those of its model that training changes. They are the first model's until then.

    Args:
        patience: As in `fit`.
        cheap_epochs: Those that have cheap steps. They use up no patience, since the figure may
            well rest until the real loss begins.
    """

    def __init__(
        self,
        criterion: str,
        first: nnx.Module,
        wrt: nnx.filterlib.Filter,
        *,
        patience: int | None,
        cheap_epochs: int,
    ) -> None:
        self.criterion = criterion
        self._patience = patience
        self._cheap_epochs = cheap_epochs
        self._wrt = wrt
        self.peak = Peak(epoch=0, figure=-math.inf)
        self.arrays, self._structure = jax.tree.flatten(self._changing(first))

    def consider(self, epoch: int, model: nnx.Module, figures: dict[str, float]) -> None:
        """Takes in a finished epoch."""
        if figures[self.criterion] > self.peak.figure:
            self.peak = Peak(epoch, figures[self.criterion])
            self.arrays = jax.tree.leaves(self._changing(model))

    def is_out_of_patience(self, peak: Peak, epochs_done: int) -> bool:
        """Whether so many epochs have passed since the peak that the training is to stop."""
        waited = epochs_done - max(peak.epoch, self._cheap_epochs)
        return self._patience is not None and waited >= self._patience

    def put_into(self, model: nnx.Module) -> None:
        """Makes the model of a later epoch into that of the best."""
        nnx.update(model, *jax.tree.unflatten(self._structure, self.arrays))

    def _changing(self, model: nnx.Module) -> tuple[Arrays, Arrays]:
        parts = take_apart(model, self._wrt)
        return parts.weights, parts.rest
