"""How a model that is made of other models gets a voter of its own.

Planning traces each part at the batch size that suits it, and chooses each one's voter. The model
then joins those into one. So a new kind needs no change to planning or to the engine.
"""

import abc
from collections.abc import Sequence

from smoothjax._program.modules import Model
from smoothjax._sampling.voter import Voter
from smoothjax._voters.direct import DirectVoter


class Composite(abc.ABC):
    """A model whose voter computes what its `__call__` does, with less work."""

    @abc.abstractmethod
    def _parts(self) -> Sequence[Model] | None:
        """The models that it is made of, or None if it must be traced as a whole."""

    @abc.abstractmethod
    def _voter(self, parts: Sequence[DirectVoter]) -> Voter:
        """Its voter, from those of its parts."""


def parts_of(model: Model) -> Sequence[Model]:
    """The models to trace. For most, that is the model itself."""
    if isinstance(model, Composite):
        return model._parts() or [model]
    return [model]


def voter_of(model: Model, parts: Sequence[DirectVoter]) -> Voter:
    """The model's voter, from those of `parts_of(model)`."""
    if isinstance(model, Composite) and model._parts():
        return model._voter(parts)
    (whole,) = parts
    return whole
