"""Votes and predictions without a radius.

Both functions ask the engine for one stretch of votes. `sample_counts` returns them as they are.
`predict` tests whether the class with the most votes is ahead of its strongest rival.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import ArrayLike

from smoothjax._bounds.binomial import check_alpha, check_enough_samples, lower_score
from smoothjax._certification.certificate import ABSTAIN
from smoothjax._certification.certify import top_and_rival
from smoothjax._noise.base import Noise, Shape
from smoothjax._planning.asking import ask
from smoothjax._program.modules import Model
from smoothjax._sampling.keys import Phase
from smoothjax._sampling.question import Counting, Findings, Question, Stretches
from smoothjax._sampling.tally import Votes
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
    batch_size: int | None = None,
    share_noise: bool = False,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> jax.Array:
    """The class of the smoothed classifier for each input, or `ABSTAIN` (Cohen et al., 2019).

    It returns the class with the most votes if a two-sided binomial test tells it from the second
    (Hung and Fithian, 2019). The arguments are those of `certify`.

    Guarantee:
        For each input, with probability at least `1 - alpha`, the result is `ABSTAIN` or the most
        probable class. Rows with a NaN count as votes for an extra class, and if that one is not
        clearly behind, the result is `ABSTAIN`.
    """
    num_samples = check_count("num_samples", num_samples)
    level = check_alpha(alpha, 0.5) / 2  # The test has two sides.
    check_enough_samples(num_samples, level)
    question = _Prediction(Stretches.of(Phase.PREDICT, [num_samples]), Votes(), level)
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


@dataclasses.dataclass(frozen=True)
class _Prediction(Question[jax.Array]):
    """Of the votes for the two leaders, is the first one's share provably above a half?"""

    level: float

    def answer(
        self, noise: Noise, shape: Shape, findings: Findings, faults: jax.Array
    ) -> jax.Array:
        candidate = findings.totals[:, :-1].argmax(1).astype(jnp.int32)
        top, rival = top_and_rival(findings.totals, candidate)
        is_ahead = lower_score(top, top + rival, self.level) > 0
        return jnp.where(is_ahead, candidate, ABSTAIN)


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
