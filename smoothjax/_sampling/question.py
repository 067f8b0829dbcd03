"""What a Monte Carlo function asks of the engine."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._noise.base import Bits, Noise
from smoothjax._pytree import STATIC, Pytree
from smoothjax._sampling.keys import Phase
from smoothjax._sampling.tally import Tally

Answer = TypeVar("Answer")
Counts = jax.Array | np.ndarray


class Stages(NamedTuple):
    """The sequence of samples that an input goes through, in uint32.

    Attributes:
        ends: The position at which each stage ends.
        selection: How many samples at the start come from the selection stream.
        phase: The stream of all the others.
    """

    ends: Counts
    selection: Counts
    phase: Counts

    @classmethod
    def of(cls, phase: Phase, looks: Sequence[int], selection: int = 0) -> Self:
        """A stage of selection, if any, then a stage up to each count of samples in `looks`."""
        ends = [selection] * bool(selection) + [selection + look for look in looks]
        return cls(*(np.array(part, np.uint32) for part in (ends, selection, phase)))


class Findings(NamedTuple):
    """What is known of each input: the totals of the tally, and the question's own notes."""

    totals: jax.Array
    notes: Any


class Start(NamedTuple):
    """How far some inputs came in an earlier call."""

    stage: np.ndarray
    position: np.ndarray
    findings: Findings


@dataclasses.dataclass(frozen=True)
class Question(Pytree, abc.ABC, Generic[Answer]):
    """The samples to draw, what to keep of them, when to stop, and what to conclude.

    Subclasses are frozen dataclasses. Their fields are traced, so new values compile nothing.
    """

    stages: Stages
    tally: Tally = dataclasses.field(metadata=STATIC)

    def check_output(self, shape: tuple[int, ...], noise: Noise) -> None:
        """Raises before any sampling if the question does not suit an output row of this shape."""

    def draw(self, noise: Noise, bits: Bits, samples: jax.Array) -> jax.Array:
        """The noise of the samples with these numbers, whose random bits are given."""
        return noise.draw(bits)

    def notes(self, size: int, totals: tuple[int, ...]) -> Any:
        """The notes on `size` inputs before any sample: a pytree of NumPy arrays.

        `totals` is the shape of one input's totals.
        """
        return ()

    def look(
        self, noise: Noise, findings: Findings, stage: jax.Array
    ) -> tuple[Findings, jax.Array]:
        """Supposes that each input has just ended its `stage`, and says whether it goes on.

        The engine keeps the outcome only for the inputs that really have ended it.
        """
        return findings, jnp.ones(stage.shape, bool)

    @abc.abstractmethod
    def answer(self, noise: Noise, inputs: jax.Array, findings: Findings) -> Answer:
        """The result. The totals of an input that the noise does not accept are still zero."""


@dataclasses.dataclass(frozen=True)
class Counting(Question[jax.Array]):
    """Asks for the votes of each class. Rows that vote for no class are left out."""

    def answer(self, noise: Noise, inputs: jax.Array, findings: Findings) -> jax.Array:
        return findings.totals[:, :-1]


def accepted(noise: Noise, inputs: jax.Array) -> jax.Array:
    """Which inputs the guarantee extends to. The others are never sampled."""
    return jax.vmap(noise.accepts_input)(inputs) & (noise.checked_scale > 0).all()
