"""Votes and predictions without a radius.

A prediction tests whether the class with the most votes is really ahead of the second. With early
stopping, that test is made at each look, with a share of alpha.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from smoothjax._bounds.binomial import check_alpha, check_enough_samples, lower_score
from smoothjax._certification.certificate import ABSTAIN
from smoothjax._certification.certify import top_and_rival
from smoothjax._certification.stopping import looks_up_to
from smoothjax._noise.base import Noise, Shape
from smoothjax._planning.asking import ask
from smoothjax._program.modules import Model
from smoothjax._sampling.keys import Phase
from smoothjax._sampling.question import Counting, Findings, Question, Stretches
from smoothjax._sampling.tally import Votes, leading_class
from smoothjax._validation import Context, check_count


def predict(
    key: jax.Array,
    model: Model,
    inputs: ArrayLike,
    noise: Noise,
    *,
    context: Context = None,
    num_samples: int = 1000,
    alpha: float = 0.001,
    stop_early: bool = False,
    batch_size: int | None = None,
    share_noise: bool = False,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> jax.Array:
    """The class of the smoothed classifier for each input, or `ABSTAIN` (Cohen et al., 2019).

    It returns the class with the most votes if a two-sided binomial test tells it from the second
    (Hung and Fithian, 2019). Arguments that are not listed here are those of `certify`.

    Guarantee:
        For each input, with probability at least `1 - alpha`, the result is `ABSTAIN` or the most
        probable class. Rows with a NaN count as votes for an extra class, and if that one is not
        clearly behind, the result is `ABSTAIN`. All of this holds with `stop_early` too.

    Args:
        stop_early: Ends an input as soon as its class is clear, which often takes 32 samples.
            `num_samples` is then the upper limit. The early tests use half of `alpha`, so an input
            that is very close to a tie abstains a little more often.
    """
    num_samples = check_count("num_samples", num_samples)
    looks, shares = looks_up_to(num_samples, stops=bool(stop_early))
    sides = 2  # Either of the two leading classes might seem to be ahead by chance.
    alpha = check_alpha(alpha, min(shares) / sides)
    check_enough_samples(num_samples, alpha * shares[-1] / sides)
    levels = alpha * np.array(shares, np.float32) / sides
    return ask(
        _Prediction(Stretches.of(Phase.PREDICT, looks), Votes(), levels),
        key,
        model,
        inputs,
        noise,
        context=context,
        batch_size=batch_size,
        share_noise=share_noise,
        mesh=mesh,
        progress=progress,
    )


@dataclasses.dataclass(frozen=True)
class _Prediction(Question[jax.Array]):
    """Each stretch ends in a test, at its entry of `levels`. The notes are its last verdict."""

    levels: jax.Array | np.ndarray

    def samples_at_once(self) -> int:
        # A larger batch would be filled with samples that a clear input never needs.
        return int(self.stretches.ends[0])

    def notes(self, size: int, totals: tuple[int, ...]) -> np.ndarray:
        return np.zeros(size, bool)

    def look(
        self, noise: Noise, findings: Findings, stretch: jax.Array
    ) -> tuple[Findings, jax.Array]:
        top, rival = top_and_rival(findings.totals, leading_class(findings.totals))
        level = jnp.take(jnp.asarray(self.levels), stretch, mode="clip")
        is_clear = lower_score(top, top + rival, level) > 0
        return findings._replace(notes=is_clear), ~is_clear

    def answer(
        self, noise: Noise, shape: Shape, findings: Findings, faults: jax.Array
    ) -> jax.Array:
        return jnp.where(findings.notes, leading_class(findings.totals), ABSTAIN)


def sample_counts(
    key: jax.Array,
    model: Model,
    inputs: ArrayLike,
    noise: Noise,
    *,
    context: Context = None,
    num_samples: int,
    batch_size: int | None = None,
    share_noise: bool = False,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> jax.Array:
    """The votes for each class, as int32 `[inputs, classes]`. The arguments are those of `certify`.

    For the same key, these are the estimation samples of `certify`. A row of logits with a NaN
    votes for no class, so the counts can sum to less than `num_samples`: never take the number of
    samples from their sum.
    """
    num_samples = check_count("num_samples", num_samples)
    question = Counting(Stretches.of(Phase.ESTIMATE, [num_samples]), Votes())
    return ask(
        question,
        key,
        model,
        inputs,
        noise,
        context=context,
        batch_size=batch_size,
        share_noise=share_noise,
        mesh=mesh,
        progress=progress,
    )
