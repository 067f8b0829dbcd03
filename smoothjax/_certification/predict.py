"""Votes and predictions without a radius."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import ArrayLike

from smoothjax._bounds.binomial import check_alpha, check_enough_samples, lower_score
from smoothjax._certification.certificate import ABSTAIN
from smoothjax._certification.certify import top_and_rival
from smoothjax._noise.base import Noise
from smoothjax._sampling.engine import Sampler
from smoothjax._sampling.keys import Phase
from smoothjax._sampling.launch import launch, make_sampler
from smoothjax._sampling.model import Model
from smoothjax._validation import check_count


def predict(
    key: jax.Array,
    model: Model,
    inputs: ArrayLike,
    noise: Noise,
    *,
    num_samples: int = 1000,
    alpha: float = 0.001,
    batch_size: int | None = None,
    share_noise: bool = False,
    mesh: Mesh | None = None,
) -> jax.Array:
    """The class of the smoothed classifier for each input, or `ABSTAIN` (Cohen et al., 2019).

    It returns the class with the most votes if a two-sided binomial test tells it from the second
    (Hung and Fithian, 2019). The arguments are those of `certify`.

    Guarantee:
        For each input, with probability at least `1 - alpha`, the result is `ABSTAIN` or the most
        probable class. Rows with a NaN are a rival that is never returned.
    """
    num_samples, level = check_count("num_samples", num_samples), check_alpha(alpha, 0.5) / 2
    check_enough_samples(num_samples, level)
    sampler = make_sampler(
        key, model, inputs, noise,
        num_samples=num_samples, batch_size=batch_size, share_noise=share_noise, mesh=mesh,
    )  # fmt: skip
    return launch(_predict, sampler, num_samples, level)


def _predict(sampler: Sampler, num_samples: int, level: float) -> jax.Array:
    votes = sampler.votes(Phase.PREDICT, 0, num_samples, sampler.accepted())
    candidate = votes[:, :-1].argmax(1).astype(jnp.int32)
    top, rival = top_and_rival(votes, candidate)
    return jnp.where(lower_score(top, top + rival, level) > 0, candidate, ABSTAIN)


def sample_counts(
    key: jax.Array,
    model: Model,
    inputs: ArrayLike,
    noise: Noise,
    *,
    num_samples: int,
    batch_size: int | None = None,
    share_noise: bool = False,
    mesh: Mesh | None = None,
) -> jax.Array:
    """The votes for each class, as int32 `[inputs, classes]`. The arguments are those of `certify`.

    For the same key, these are the estimation samples of `certify`. A row of logits with a NaN
    votes for no class, so the counts can sum to less than `num_samples`: never take the number of
    samples from their sum.
    """
    num_samples = check_count("num_samples", num_samples)
    sampler = make_sampler(
        key, model, inputs, noise,
        num_samples=num_samples, batch_size=batch_size, share_noise=share_noise, mesh=mesh,
    )  # fmt: skip
    return launch(_count, sampler, num_samples)


def _count(sampler: Sampler, num_samples: int) -> jax.Array:
    return sampler.votes(Phase.ESTIMATE, 0, num_samples, sampler.accepted())[:, :-1]
