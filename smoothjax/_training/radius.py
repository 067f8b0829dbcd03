"""The soft radius."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from smoothjax._noise.base import Noise
from smoothjax._noise.gaussian import Gaussian
from smoothjax._validation import as_float, check_labels

_LARGEST_SCORE = 10.0  # Logits that do not vary have no finite score. No sampler reaches this one.


class Margin(NamedTuple):
    """The label's lead over its strongest rival, summed up over the noisy copies of each input."""

    score: jax.Array  # The mean, in standard deviations. It estimates Phi^-1(p).
    spread: jax.Array  # The standard deviation.


def soft_radius(logits: ArrayLike, labels: ArrayLike, sigma: ArrayLike | Noise) -> jax.Array:
    """A differentiable estimate of each input's radius. It is not a certificate.

    It is `sigma` times the mean over the standard deviation of the label's lead over its strongest
    rival. For a two-class linear classifier, that tends to the signed distance to the boundary,
    whatever the scale of the logits. Unlike a share of votes, it still grows once every copy is
    right. It is negative where the label loses, and levels off at 10 sigma.

    Args:
        logits: From `noisy_logits`, shaped `[batch, samples, classes]`, with two samples or more.
        labels: The true classes.
        sigma: The standard deviation of Gaussian noise. For other noise, pass the family itself:
            the estimate then goes through that family's formula, in its norm.

    Examples:
        >>> model, x = lambda x: jnp.hstack([x, -x]), jnp.array([[1.0], [-0.5]])
        >>> key, noise = jax.random.key(0), sj.Gaussian(0.5)
        >>> logits = sj.noisy_logits(key, model, x, noise, num_samples=4096)
        >>> print(sj.soft_radius(logits, jnp.array([0, 0]), 0.5).round(1))
        [ 1.  -0.5]
    """
    noise = as_noise(sigma)
    z = margin(*checked(logits, labels, 2, "soft_radius")).score
    return jnp.where(z < 0, -1, 1) * noise.radius(jnp.where(z < 0, -z, z))


def as_noise(sigma: ArrayLike | Noise) -> Noise:
    """A bare sigma stands for Gaussian noise."""
    return sigma if isinstance(sigma, Noise) else Gaussian(sigma)


def checked(
    logits: ArrayLike, labels: ArrayLike, fewest: int, caller: str
) -> tuple[jax.Array, jax.Array]:
    """The logits in float32 or wider, and a mask of the labels, both `[batch, samples, classes]`.

    The logits of a traced label that is out of range become NaN.
    """
    array = as_float(logits)
    if array.ndim != 3 or array.shape[2] < 2:
        raise ValueError(
            "`logits` must be shaped [batch, samples, classes], as from `noisy_logits`, with two "
            f"classes or more, not {array.shape}."
        )
    if array.shape[1] < fewest:
        raise ValueError(
            f"`{caller}` needs at least {fewest} samples of each input, but `logits` has "
            f"{array.shape[1]}. Raise `num_samples`."
        )
    check_labels(labels, len(array), array.shape[2])
    is_label = jax.nn.one_hot(jnp.asarray(labels), array.shape[2], dtype=bool)[:, None]
    known = is_label.any(-1, keepdims=True)
    return array + jnp.where(known, 0, jnp.nan), jnp.broadcast_to(is_label | ~known, array.shape)


def leads(logits: jax.Array, is_label: jax.Array) -> jax.Array:
    """The label's logit less the largest other, for each copy."""
    chex.assert_equal_shape([logits, is_label])
    return logits.sum(-1, where=is_label) - jnp.where(is_label, -jnp.inf, logits).max(-1)


def margin(logits: jax.Array, is_label: jax.Array) -> Margin:
    """Works on leads scaled to 1, so that their squares neither overflow nor vanish."""
    lead = leads(logits, is_label)
    size = jax.lax.stop_gradient(jnp.abs(lead).max(1))
    size = jnp.where(size > 1e-30, size, 1)
    lead = lead / size[:, None]
    mean, variance = lead.mean(1), lead.var(1, ddof=1)
    spread = jnp.sqrt(jnp.maximum(variance, (mean / _LARGEST_SCORE) ** 2) + 1e-12)
    return Margin(mean / spread, spread * size)
