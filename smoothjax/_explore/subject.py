"""What the widget computes: certificates, noisy copies, gradients and attacks.

No new choice compiles anything. The scale, alpha and the number of samples are arrays to the
compiled code, and every batch has the same size.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr

from smoothjax._certification.certificate import Certificate
from smoothjax._certification.certify import certification
from smoothjax._certification.shares import vote_shares
from smoothjax._certification.statistics import ceiling
from smoothjax._data.labelled import Examples, scaled
from smoothjax._noise.base import Noise, Shape
from smoothjax._noise.by_feature import only_noisy, smallest_scale
from smoothjax._planning.asking import ask
from smoothjax._program.modules import Model
from smoothjax._sampling.keys import as_key, fold_in, one_seed
from smoothjax._sampling.question import Findings, Question
from smoothjax._training.losses import soft_radius
from smoothjax._training.noisy import Noised, noisy_copies
from smoothjax._validation import Context

FEWEST_SAMPLES = 100  # It is also the size of a batch, which therefore never changes.
_ATTACK_STEPS = 10
_ATTACK_PATH = 2.5  # The length of all steps, in lengths of the attack. It leaves room to turn.
_COPIES_THROUGH_MODEL = 128  # For a gradient by backpropagation.
_COPIES_FROM_VOTES = 2000  # For one from the votes alone, which is far noisier.
Tick = Callable[[float], None]  # It gets the share of some work that is done, and may raise.


class Choice(NamedTuple):
    """What the controls are set to. The noise's scale is multiplied by `factor`."""

    row: int
    factor: float
    num_samples: int
    alpha: float


class Verdict(NamedTuple):
    """One input's certificate, with the votes of each class and the bound on its probability.

    Attributes:
        top_votes: Those of the class that the selection samples chose.
        reason: A `Reason`, for an abstention.
    """

    prediction: int
    radius: float
    ceiling: float
    top_votes: int
    votes: np.ndarray
    bound: float
    reason: int


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    """A model with its inputs."""

    model: Model
    data: Examples
    noise: Noise
    key: jax.Array
    names: Mapping[int, str]
    columns: tuple[str, ...]

    def name(self, label: int) -> str:
        return self.names.get(label, f"class {label}")

    def batch(self, row: int) -> tuple[np.ndarray, Context]:
        """An input as a batch of one, with its context."""
        batch = self.data.take(np.array([row]))
        return scaled(batch.inputs, self.noise.accepts_integer_inputs), batch.context

    def input(self, row: int) -> np.ndarray:
        """An input, without a batch axis."""
        inputs, _ = self.batch(row)
        return inputs[0]

    def noise_at(self, factor: float) -> Noise:
        scale = np.asarray(self.noise.scale_as_given) * factor
        noise: Any = self.noise  # Every family is a dataclass, though their base class is not.
        return dataclasses.replace(noise, **{noise.scale_field_name: scale})

    def scale_at(self, factor: float) -> float:
        """The smallest, if each feature has its own."""
        return float(np.asarray(smallest_scale(self.noise)) * factor)

    def copies(self, choice: Choice, number: int) -> np.ndarray:
        inputs, _ = self.batch(choice.row)
        return np.asarray(_copies(self.key, inputs, self.noise_at(choice.factor), number))[0]

    def verdict(self, choice: Choice, tick: Tick, shift: np.ndarray | None = None) -> Verdict:
        """`certify`, for the input or for the input after a shift."""
        inputs, context = self.batch(choice.row)
        if shift is not None:
            inputs = inputs + shift
        noise = self.noise_at(choice.factor)
        question = certification(
            noise, choice.num_samples, FEWEST_SAMPLES, choice.alpha, "one_vs_rest", None
        )
        found = ask(
            _WithVotes(question.stretches, question.tally, question),
            self.key,
            self.model,
            inputs,
            noise,
            context=context,
            batch_size=FEWEST_SAMPLES,
            mesh=None,
            progress=False,
            on_slice=tick,
        )
        cert, votes, bound = jax.tree.map(lambda array: array[0], jax.device_get(found))
        radius = float(cert.radius)
        return Verdict(
            prediction=int(cert.prediction),
            radius=radius,
            # The two are rounded in different ways, and no radius may show above its ceiling.
            ceiling=max(ceiling(choice.num_samples, noise, choice.alpha), radius),
            top_votes=int(cert.count),
            votes=votes,
            bound=float(bound),
            reason=int(cert.reason),
        )

    def gradient(self, choice: Choice, label: int, shift: np.ndarray | None = None) -> np.ndarray:
        """The direction in which the radius of a class grows fastest, as a unit vector or zero."""
        inputs, context = self.batch(choice.row)
        if shift is not None:
            inputs = inputs + shift
        arguments = (inputs, context, np.int32(label), self.noise_at(choice.factor))
        slope = np.zeros_like(inputs)
        if self._differentiable:
            slope = np.asarray(only_noisy(self.noise, self._through_model(*arguments)))
        if not np.abs(slope).max() > 0:  # As for a tree, whose logits are flat, or for a NaN.
            slope = np.asarray(self._from_votes(*arguments))
        return np.nan_to_num(slope[0] / (np.linalg.norm(slope) or 1))

    def attack(self, choice: Choice, label: int, length: float, tick: Tick) -> np.ndarray:
        """A shift of this length, in the noise's norm, that lowers the radius of a class.

        It is found by steps down the gradient, each of which is pulled back into the ball.
        """
        shift = np.zeros(self.data.inputs.shape[1:], np.float32)
        step_length = _ATTACK_PATH * length / _ATTACK_STEPS
        for step in range(_ATTACK_STEPS):
            tick(step / _ATTACK_STEPS)
            slope = self.gradient(choice, label, shift)
            if self.noise.norm == 1:  # The steepest step moves one feature.
                slope = np.where(np.abs(slope) == np.abs(slope).max(), slope, 0)
            shift -= self._with_length(slope, step_length)
            if self._length(shift) > length:
                shift = self._with_length(shift, length)
        return self._with_length(shift, length)

    def _with_length(self, shift: np.ndarray, length: float) -> np.ndarray:
        """The same direction at this length. Zero has no direction, and stays."""
        current = self._length(shift)
        if current == 0:
            return shift
        return shift * np.float32(length / current)

    def _length(self, shift: np.ndarray) -> float:
        return float(np.linalg.norm(shift.ravel(), self.noise.norm))

    @functools.cached_property
    def _through_model(self) -> Any:
        def radius(x: jax.Array, context: Context, label: jax.Array, noise: Noise) -> jax.Array:
            copies = _COPIES_THROUGH_MODEL
            noised = Noised.of(self._other_key, self.model, x, noise, copies, context).frozen()
            return soft_radius(noised.logits(x), label[None], noise)[0]

        return jax.jit(jax.grad(radius))

    @functools.cached_property
    def _from_votes(self) -> Any:
        def share(x: jax.Array, context: Context, label: jax.Array, noise: Noise) -> jax.Array:
            shares = vote_shares(
                self._other_key,
                self.model,
                x,
                noise,
                context=context,
                num_samples=_COPIES_FROM_VOTES,
            )
            return shares[0, label]

        return jax.jit(jax.grad(share))

    @functools.cached_property
    def _differentiable(self) -> bool:
        try:
            self._through_model.trace(*self.batch(0), np.int32(0), self.noise)
        except (NotImplementedError, TypeError, ValueError):  # As for a callback.
            return False
        return True

    @property
    def _other_key(self) -> jax.Array:
        """For gradients, so that an attack is not fitted to the samples that then judge it."""
        return as_key(fold_in(one_seed(self.key), np.uint32(1)))


_copies = jax.jit(noisy_copies, static_argnums=3)


@dataclasses.dataclass(frozen=True)
class _WithVotes(Question[tuple[Certificate, jax.Array, jax.Array]]):
    """`certify`'s question, whose answer also has each class's votes and the bound on the top's."""

    inner: Question[Certificate]

    def notes(self, size: int, totals: tuple[int, ...]) -> Any:
        return self.inner.notes(size, totals)

    def look(
        self, noise: Noise, findings: Findings, stretch: jax.Array
    ) -> tuple[Findings, jax.Array]:
        return self.inner.look(noise, findings, stretch)

    def answer(
        self, noise: Noise, shape: Shape, findings: Findings, faults: jax.Array
    ) -> tuple[Certificate, jax.Array, jax.Array]:
        cert = self.inner.answer(noise, shape, findings, faults)
        bound = jnp.where(cert.radius > 0, ndtr(findings.notes.score), 0)
        votes = findings.totals[:, :-1]  # The last column counts the rows with a NaN.
        return cert, votes, bound
