"""What a Monte Carlo function asks of the engine.

A `Question` lists the stretches of an input's samples. At the look after each, it says whether the
input goes on. At the end it turns the findings into the result that the caller sees.
"""

import abc
import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._noise.base import Noise, Shape
from smoothjax._pytree import STATIC, Pytree
from smoothjax._sampling.keys import Phase, keyed_noise
from smoothjax._sampling.tally import Tally

Answer = TypeVar("Answer")
Counts = jax.Array | np.ndarray


class Reason(enum.IntEnum):
    """Why an input got no certificate. A result's `reason` holds these numbers, also under `jit`.

    Attributes:
        CERTIFIED: There was no abstention.
        TOO_FEW_VOTES: No class led clearly enough for the number of samples.
        BAD_INPUT: The input is not finite, or the noise refuses it.
        BAD_ARGUMENT: A traced argument would have been an error, such as a negative sigma.
        BAD_MODEL: The model has a NaN among its weights, gives a NaN more often than any class,
            or mixes the rows of its batch.
    """

    CERTIFIED = 0
    TOO_FEW_VOTES = 1
    BAD_INPUT = 2
    BAD_ARGUMENT = 3
    BAD_MODEL = 4


class Stretches(NamedTuple):
    """The sequence of samples that an input goes through, in uint32.

    Attributes:
        ends: The position at which each stretch ends.
        selection: How many samples at the start come from the selection stream.
        phase: The stream of all the others.
    """

    ends: Counts
    selection: Counts
    phase: Counts

    @classmethod
    def of(cls, phase: Phase, looks: Sequence[int], selection: int = 0) -> Self:
        """A stretch of selection, if any, then a stretch up to each count of samples in `looks`."""
        ends = [selection + look for look in looks]
        if selection:
            ends.insert(0, selection)
        return cls(
            ends=np.array(ends, np.uint32),
            selection=np.array(selection, np.uint32),
            phase=np.array(phase, np.uint32),
        )

    @property
    def total(self) -> jax.Array:
        """The samples of an input that never stops."""
        return jnp.asarray(self.ends)[-1]

    @property
    def looks(self) -> Counts:
        """At the end of each stretch, the samples so far that were not for selection."""
        return self.ends - self.selection

    def end_of(self, stretch: jax.Array) -> jax.Array:
        """The position at which each of these stretches ends. Any after the last is empty."""
        return jnp.take(jnp.asarray(self.ends), stretch, mode="clip")

    def start_of(self, stretch: jax.Array) -> jax.Array:
        return jnp.where(stretch > 0, self.end_of(stretch - 1), 0)

    def stretch_of(self, positions: jax.Array) -> jax.Array:
        return jnp.searchsorted(jnp.asarray(self.ends), positions, "right", method="compare_all")


class Findings(NamedTuple):
    """What is known of each input: the totals of the tally, and the question's own notes."""

    totals: jax.Array
    notes: Any


class Start(NamedTuple):
    """Where some inputs go on from, and what is known of them so far."""

    stretch: np.ndarray
    position: np.ndarray
    findings: Findings


@dataclasses.dataclass(frozen=True)
class Question(Pytree, abc.ABC, Generic[Answer]):
    """The samples to draw, what to keep of them, when to stop, and what to conclude.

    Subclasses are frozen dataclasses. Their fields are traced, so new values compile nothing.
    """

    stretches: Stretches
    # To a type checker, `static_field()` would be a default, which the later fields then need too.
    tally: Tally = dataclasses.field(metadata=STATIC)

    def check_output(self, shape: tuple[int, ...], noise: Noise) -> None:
        """Raises before any sampling if the question does not suit an output row of this shape."""

    def samples_at_once(self) -> int:
        """The most samples of one input that are worth running in one call."""
        return max(int(self.stretches.selection), int(self.stretches.looks[-1]))

    def draw(self, noise: Noise, keys: jax.Array, samples: jax.Array, shape: Shape) -> jax.Array:
        """The flat noise of the samples with these keys and numbers, for inputs of this shape."""
        return keyed_noise(noise, keys, samples, shape)

    def notes(self, size: int, totals: tuple[int, ...]) -> Any:
        """The notes on `size` inputs before any sample: a pytree of NumPy arrays.

        `totals` is the shape of one input's totals.
        """
        return ()

    def look(
        self, noise: Noise, findings: Findings, stretch: jax.Array
    ) -> tuple[Findings, jax.Array]:
        """Supposes that each input has just ended its `stretch`, and says whether it goes on.

        The engine keeps the outcome only for the inputs that really have ended it.
        """
        return findings, jnp.ones(stretch.shape, bool)

    @abc.abstractmethod
    def answer(self, noise: Noise, shape: Shape, findings: Findings, faults: jax.Array) -> Answer:
        """The result, for inputs that each have this shape.

        Args:
            faults: For each input, 0 or the `Reason` why it must get no certificate. Its totals
                then hold no vote for any class.
        """

    def slopes(self, noise: Noise, findings: Findings, cotangent: Answer) -> jax.Array:
        """The weight of each sample in the gradient of the expected answer (see `slopes.py`).

        It is shaped like the totals, with a second axis of two: for the selection samples and for
        the others. A sample weighs the sum of the entries that it was counted in.
        """
        raise TypeError(
            "This certificate has no gradient. Differentiate the radius of `certify`, "
            "`certify_mean` or `vote_shares`. To treat it as a constant, wrap it in "
            "`jax.lax.stop_gradient`."
        )


@dataclasses.dataclass(frozen=True)
class Counting(Question[jax.Array]):
    """Asks for the votes of each class. Rows that vote for no class are left out."""

    def answer(
        self, noise: Noise, shape: Shape, findings: Findings, faults: jax.Array
    ) -> jax.Array:
        return findings.totals[:, :-1]


def slopes_of_shares(counts: jax.Array, stretches: Stretches, cotangent: jax.Array) -> jax.Array:
    """`Question.slopes` for the counts over the number of samples, where none are for selection.

    Each sample is measured against the mean of the others, which adds no bias.
    """
    total = stretches.total.astype(jnp.float32)
    mean = (cotangent * (counts.astype(jnp.float32) / total)).sum(-1, keepdims=True)
    slopes = (cotangent - mean) / jnp.maximum(total - 1, 1)
    return jnp.stack([jnp.zeros_like(slopes), slopes], axis=1)


def find_faults(noise: Noise, inputs: jax.Array, good_model: jax.Array | bool = True) -> jax.Array:
    """For each input, 0 if the guarantee extends to it, or else the `Reason` why not."""
    return first_reason(
        jnp.zeros(len(inputs), jnp.int32),
        (~(noise.checked_scale >= 0).all(), Reason.BAD_ARGUMENT),
        (~jax.vmap(noise.accepts_input)(inputs), Reason.BAD_INPUT),
        (jnp.logical_not(good_model), Reason.BAD_MODEL),
    )


def first_reason(known: jax.Array, *cases: tuple[jax.Array, Reason]) -> jax.Array:
    """Fills the zeros among the `known` reasons with that of the first case that holds there."""
    for holds, reason in cases:
        known = jnp.where((known == 0) & holds, int(reason), known)
    return known
