"""A model with its inputs, and what the votes say about one of them.

A new choice rarely compiles anything. The scale, alpha and the number of samples are arrays to the
compiled code, and up to 10,000 samples every batch has the same size.
"""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from smoothjax._bounds.binomial import check_alpha, lower_score
from smoothjax._certification.allowances import has_unequal_sigmas
from smoothjax._certification.certificate import ABSTAIN, Certificate
from smoothjax._certification.certify import certification
from smoothjax._certification.statistics import ceiling
from smoothjax._data.categories import Categories
from smoothjax._data.labelled import Examples, scaled
from smoothjax._noise.ablation import MOST_CHANNELS
from smoothjax._noise.base import Noise, Shape
from smoothjax._planning.asking import ask
from smoothjax._program.modules import Model
from smoothjax._sampling.keys import as_key, fold_in, one_seed
from smoothjax._sampling.question import Findings, Question, Reason
from smoothjax._training.noisy import noisy_copies
from smoothjax._validation import Context

SMALL_BATCH = 100
FEW_SAMPLES = 10_000  # More repay the time to compile the batch size that suits the model.
_SELECTION_SAMPLES = 100  # The default of `certify`.
_INPUTS_FOR_SPREAD = 500  # So many stand for all, in a picture or in the range of a column.
Tick = Callable[[float], None]  # It gets the share of some work that is done, and may raise.


class Purpose(enum.IntEnum):
    """Each has noise of its own, so that an attack is not fitted to the samples that judge it."""

    GRADIENT = 1
    ATTACK = 2
    SEARCH = 3  # Each test of a search takes the next number.


class Choice(NamedTuple):
    """What is certified. The noise's scale is multiplied by `factor`."""

    index: int  # type: ignore[assignment]
    factor: float
    num_samples: int
    alpha: float


@dataclasses.dataclass(frozen=True, eq=False)
class Verdict:
    """The certificate of one input, as a batch of one, with the votes of each class."""

    certificate: Certificate
    votes: np.ndarray
    choice: Choice
    noise: Noise

    @property
    def prediction(self) -> int:
        return self.certificate.prediction.item()

    @property
    def reason(self) -> Reason:
        return Reason(self.certificate.reason.item())

    @property
    def leader(self) -> int:
        """The class with the most votes, which may be ahead by chance."""
        return int(self.votes.argmax())

    @property
    def bound(self) -> float:
        """On the probability of the prediction."""
        return self.certificate._least_probability()

    @property
    def in_sigmas(self) -> bool:
        """Whether lengths are told in sigmas, since the columns have different units."""
        return has_unequal_sigmas(self.noise, self.certificate._shape)

    @property
    def radius(self) -> float:
        if self.in_sigmas:
            return self.certificate.radius_in_sigmas().item()
        return self.certificate.radius.item()

    @property
    def scale(self) -> float:
        """That of the noise, in the unit of `radius`."""
        return 1.0 if self.in_sigmas else least_scale(self.noise)

    @property
    def ceiling(self) -> float:
        """The radius of unanimous votes, in the unit of `radius`."""
        most = ceiling(self.choice.num_samples, self.noise, self.choice.alpha)
        # The two are rounded in different ways, and no radius may show above its ceiling.
        return max(most * self.scale / least_scale(self.noise), self.radius)

    def clear_leader(self, share_of_alpha: float = 1.0) -> int:
        """The leader if it passes the test of `predict`, or else `ABSTAIN`.

        Unlike a certificate, that needs no majority, but only a clear lead over the second class.
        """
        share = share_of_alpha / 2  # Either of two classes might seem to be ahead by chance.
        level = check_alpha(self.choice.alpha, share) * share
        for_no_class = self.choice.num_samples - self.votes.sum()
        rival = max(np.delete(self.votes, self.leader).max(), for_no_class)
        top = self.votes[self.leader]
        score = lower_score(np.int32(top), np.int32(top + rival), np.float32(level))
        return self.leader if score.item() > 0 else ABSTAIN

    @property
    def answer(self) -> int:
        """The class of the smoothed classifier, if the votes tell it, or else `ABSTAIN`."""
        return self.clear_leader() if self.prediction == ABSTAIN else self.prediction


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    """A model with its inputs.

    Attributes:
        labels: The true class of each input, or -1 where that is not known.
        names: Those of the classes, by label.
        columns: The titles of a table's columns, if they are known.
        categories: If any column is categorical, those of each column.
    """

    model: Model
    data: Examples
    noise: Noise
    key: jax.Array
    labels: np.ndarray
    names: Mapping[int, str]
    columns: tuple[str, ...]
    categories: tuple[Categories, ...]

    @property
    def shape(self) -> Shape:
        return self.data.inputs.shape[1:]

    @property
    def has_images(self) -> bool:
        if len(self.shape) == 3:
            return min(self.shape[0], self.shape[2]) <= MOST_CHANNELS
        return len(self.shape) == 2

    @property
    def is_planar(self) -> bool:
        """There is nothing between the codes of two categories, so those make no plane."""
        return self.shape == (2,) and not self.categories

    def name(self, label: int) -> str:
        return self.names.get(label, f"class {label}")

    def title(self, feature: int) -> str:
        return self.columns[feature] if self.columns else f"feature {feature}"

    def batch(self, index: int) -> tuple[np.ndarray, Context]:
        """An input as a batch of one, with its context."""
        batch = self.data.take(np.array([index]))
        return scaled(batch.inputs, self.noise.accepts_integer_inputs), batch.context

    def input(self, index: int) -> np.ndarray:
        """An input, without a batch axis."""
        inputs, _ = self.batch(index)
        return inputs[0]

    def some_inputs(self) -> tuple[np.ndarray, np.ndarray]:
        """Evenly spaced inputs that are finite, each of them flat, and their labels."""
        indices = np.arange(0, len(self.data), len(self.data) // _INPUTS_FOR_SPREAD + 1)
        inputs = scaled(self.data.take(indices).inputs, self.noise.accepts_integer_inputs)
        flat = inputs.reshape(len(indices), -1).astype(float)
        is_finite = np.isfinite(flat).all(axis=1)
        return flat[is_finite], self.labels[indices[is_finite]]

    def noise_at(self, factor: float) -> Noise:
        scale = self.noise.scale_as_given
        if np.ndim(scale) == 0:  # From its decimal digits, a typed value comes out exactly.
            scale = least_scale(self.noise)
        noise: Any = self.noise  # Every family is a dataclass, though their base class is not.
        return dataclasses.replace(noise, **{noise.scale_field_name: np.multiply(scale, factor)})

    def key_for(self, purpose: int) -> jax.Array:
        return as_key(fold_in(one_seed(self.key), np.uint32(purpose)))

    def copies(self, choice: Choice, number: int) -> np.ndarray:
        inputs, _ = self.batch(choice.index)
        return np.asarray(_copies(self.key, inputs, self.noise_at(choice.factor), number))[0]

    def verdict(
        self,
        choice: Choice,
        tick: Tick,
        moved: np.ndarray | None = None,
        key: jax.Array | None = None,
    ) -> Verdict:
        """`certify`, for the input or for a `moved` one in its place."""
        inputs, context = self.batch(choice.index)
        noise = self.noise_at(choice.factor)
        question = certification(
            noise, choice.num_samples, _SELECTION_SAMPLES, choice.alpha, "one_vs_rest", None
        )
        certificate, totals = ask(
            _WithVotes(question.stretches, question.tally, question),
            self.key if key is None else key,
            self.model,
            inputs if moved is None else moved[None],
            noise,
            context=context,
            batch_size=SMALL_BATCH if choice.num_samples <= FEW_SAMPLES else None,
            mesh=None,
            progress=False,
            on_slice=tick,
        )
        votes = np.asarray(totals)[0, :-1]  # The last column counts the rows with a NaN.
        return Verdict(certificate, votes, choice, noise)


def least_scale(noise: Noise) -> float:
    """The smallest scale above 0, in the fewest digits: 0.1 and not 0.10000000149."""
    scales = np.asarray(noise.scale_as_given, np.float32)
    return float(str(scales[scales > 0].min()))


def ignore_progress(share: float) -> None:
    """The `Tick` of work that no one watches."""


def part_of(tick: Tick, number: int, count: int) -> Tick:
    """Reports the progress of one among `count` equal parts as that of the whole."""
    return lambda share: tick((number + share) / count)


_copies = jax.jit(noisy_copies, static_argnums=3)


@dataclasses.dataclass(frozen=True)
class _WithVotes(Question[tuple[Certificate, jax.Array]]):
    """`certify`'s question, whose answer also has the votes of each class."""

    inner: Question[Certificate]

    def notes(self, size: int, totals: tuple[int, ...]) -> Any:
        return self.inner.notes(size, totals)

    def look(
        self, noise: Noise, findings: Findings, stretch: jax.Array
    ) -> tuple[Findings, jax.Array]:
        return self.inner.look(noise, findings, stretch)

    def answer(
        self, noise: Noise, shape: Shape, findings: Findings, faults: jax.Array
    ) -> tuple[Certificate, jax.Array]:
        return self.inner.answer(noise, shape, findings, faults), findings.totals
