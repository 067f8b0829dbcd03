"""What the widget computes. No new choice compiles anything."""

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
from smoothjax._planning.asking import ask
from smoothjax._program.modules import Model
from smoothjax._sampling.keys import as_key, fold_in, one_seed
from smoothjax._sampling.question import Findings, Question
from smoothjax._training.losses import soft_radius
from smoothjax._training.noisy import Noised, noisy_copies
from smoothjax._validation import Context

FEWEST_SAMPLES = 100  # It is also the size of a batch, which therefore never changes.
_STEPS = 10
Tick = Callable[[float], None]  # It gets the share of some work that is done, and may raise.


class Choice(NamedTuple):
    """What the controls are set to. The noise's scale is multiplied by `factor`."""

    row: int
    factor: float
    num_samples: int
    alpha: float


class Verdict(NamedTuple):
    """One input's certificate, with the votes of each class and the bound on its probability."""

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

    def input(self, row: int) -> tuple[np.ndarray, Context]:
        """As a batch of one, with its context."""
        batch = self.data.take(np.array([row]))
        return scaled(batch.inputs, self.noise.accepts_integer_inputs), batch.context

    def noise_at(self, factor: float) -> Noise:
        scale = np.asarray(self.noise.scale_as_given) * factor
        return dataclasses.replace(self.noise, **{self.noise.scale_field_name: scale})  # type: ignore[type-var]

    def scale_at(self, factor: float) -> float:
        """The smallest, if each feature has its own."""
        return float(np.min(np.asarray(self.noise.scale_as_given)) * factor)

    def copies(self, choice: Choice, number: int) -> np.ndarray:
        x, noise = self.input(choice.row)[0], self.noise_at(choice.factor)
        return np.asarray(_copies(self.key, x, noise, number))[0]

    def verdict(self, choice: Choice, tick: Tick, shift: np.ndarray | None = None) -> Verdict:
        """`certify`, for the input or for the input after a shift."""
        (x, context), noise = self.input(choice.row), self.noise_at(choice.factor)
        size, alpha = choice.num_samples, choice.alpha
        inner = certification(noise, size, FEWEST_SAMPLES, alpha, "one_vs_rest", None)
        found = ask(
            _WithVotes(inner.stretches, inner.tally, inner), self.key, self.model,
            x if shift is None else x + shift, noise, context=context, batch_size=FEWEST_SAMPLES,
            mesh=None, progress=False, on_slice=tick,
        )  # fmt: skip
        cert, votes, bound = jax.tree.map(lambda array: array[0], jax.device_get(found))
        radius = float(cert.radius)
        return Verdict(
            int(cert.prediction), radius, max(ceiling(size, noise, alpha), radius), int(cert.count),
            votes, float(bound), int(cert.reason),
        )  # fmt: skip

    def gradient(self, choice: Choice, label: int, shift: np.ndarray | None = None) -> np.ndarray:
        """The direction in which the radius of a class grows fastest, as a unit vector or zero."""
        (x, context), noise = self.input(choice.row), self.noise_at(choice.factor)
        arguments = x if shift is None else x + shift, context, np.int32(label), noise
        slope = np.asarray(self._through_model(*arguments)) if self._differentiable else 0 * x
        if not np.abs(slope).max() > 0:  # As for a tree, whose logits are flat.
            slope = np.asarray(self._from_votes(*arguments))
        return np.nan_to_num(slope[0] / (np.linalg.norm(slope) or 1))

    def attack(self, choice: Choice, label: int, length: float, tick: Tick) -> np.ndarray:
        """A shift of this length, in the noise's norm, that lowers the radius of a class."""
        shift = np.zeros(self.data.inputs.shape[1:], np.float32)
        for step in range(_STEPS if length else 0):
            tick(step / _STEPS)
            slope = self.gradient(choice, label, shift)
            if self.noise.norm == 1:  # The steepest step moves one feature.
                slope = slope * (np.abs(slope) == np.abs(slope).max())
            shift -= slope * (2.5 * length / _STEPS / (self._length(slope) or 1))
            shift *= min(length / (self._length(shift) or 1), 1)
        return shift * np.float32(length / (self._length(shift) or 1))

    def _length(self, shift: np.ndarray) -> float:
        return float(np.linalg.norm(shift.ravel(), self.noise.norm))

    @functools.cached_property
    def _through_model(self) -> Any:
        def radius(x: jax.Array, context: Context, label: jax.Array, noise: Noise) -> jax.Array:
            noised = Noised.of(self._other_key, self.model, x, noise, 128, context).frozen()
            return soft_radius(noised.logits(x), label[None], noise)[0]

        return jax.jit(jax.grad(radius))

    @functools.cached_property
    def _from_votes(self) -> Any:
        def share(x: jax.Array, context: Context, label: jax.Array, noise: Noise) -> jax.Array:
            options: dict[str, Any] = {"context": context, "num_samples": 2000}
            return vote_shares(self._other_key, self.model, x, noise, **options)[0, label]

        return jax.jit(jax.grad(share))

    @functools.cached_property
    def _differentiable(self) -> bool:
        try:
            self._through_model.trace(*self.input(0), np.int32(0), self.noise)
        except (NotImplementedError, TypeError, ValueError):  # As for a callback.
            return False
        return True

    @property
    def _other_key(self) -> jax.Array:
        return as_key(fold_in(one_seed(self.key), np.uint32(1)))


_copies = jax.jit(noisy_copies, static_argnums=3)


@dataclasses.dataclass(frozen=True)
class _WithVotes(Question[tuple[Certificate, jax.Array, jax.Array]]):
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
        return cert, findings.totals[:, :-1], bound
