"""The soft radius and the losses, from the logits of noisy copies: `[batch, samples, classes]`.

Labels are classes, or *soft*: a row of probabilities for each input. A term that fits the labels is
then their mean over that row, and a term about the radius takes the most probable class.
"""

import math
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr, ndtri
from jax.typing import ArrayLike

from smoothjax._bounds.binomial import check_alpha, lower_score
from smoothjax._noise.base import Noise
from smoothjax._noise.by_feature import smallest_scale
from smoothjax._noise.gaussian import Gaussian
from smoothjax._validation import (
    as_float,
    check_count,
    check_labels,
    check_positive,
    is_soft,
    top_labels,
)

_NO_HANDICAP = 1.0  # The soft radius, in standard deviations, up to which no handicap applies.
_SMALLEST_TAIL = 1e-30
_LARGEST_SCORE = 10.0  # Logits that do not vary have no finite score. No sampler reaches this one.
_SCORES = np.linspace(0, 8, 129, dtype=np.float32)  # Where a family's radius is inverted.


def soft_radius(
    logits: ArrayLike,
    labels: ArrayLike,
    sigma: ArrayLike | Noise,
    *,
    num_samples: int | None = None,
    alpha: float = 0.001,
) -> jax.Array:
    """A differentiable estimate of each input's radius. It is not a certificate.

    The label's *lead* is its logit less that of its strongest rival. The estimate is the mean of
    that lead, divided by its standard deviation, times `sigma`. For a two-class linear classifier,
    that tends to the signed distance to the boundary, whatever the scale of the logits. Unlike a
    share of votes, it still grows once every copy is right. It is negative where the label loses,
    and levels off at 10 sigma.

    Args:
        logits: From `noisy_logits`, shaped `[batch, samples, classes]`, with two samples or more.
        labels: The true classes.
        sigma: The standard deviation of Gaussian noise. For other noise, pass the family itself.
            For `Laplace` and `Uniform`, their standard deviation takes the place of sigma. For any
            other, the estimate goes through the family's formula, in its norm.
        num_samples: If given, it estimates the radius that so many samples would certify. That
            radius has a ceiling, which grows with sigma. Pass this when you optimise the noise.
        alpha: The level of that certificate.

    Examples:
        >>> model, x = lambda x: jnp.hstack([x, -x]), jnp.array([[1.0], [-0.5]])
        >>> key, noise = jax.random.key(0), sj.Gaussian(0.5)
        >>> logits = sj.noisy_logits(key, model, x, noise, num_samples=4096)
        >>> print(sj.soft_radius(logits, jnp.array([0, 0]), 0.5).round(1))
        [ 1.  -0.5]
    """
    noise = _as_noise(sigma)
    logits, is_label = checked(logits, labels, 2, "soft_radius")
    signed_score = _estimate(logits, is_label).score
    sign = jnp.where(signed_score < 0, -1, 1)
    score = jnp.where(signed_score < 0, -signed_score, signed_score)
    radius = noise.radius(score)
    if noise.norm == 1:  # The lead's tail may be the noise's own, which is no Gaussian's.
        radius = jnp.minimum(score * _deviation(noise), noise.radius(jnp.float32(_LARGEST_SCORE)))
        score = score_for(radius, noise)
    if num_samples is not None:
        total = check_count("num_samples", num_samples)
        if total > 2**24:  # Beyond this, float32 does not hold every count.
            raise ValueError(f"`num_samples` must be at most {2**24:,} here.")
        expected_votes = total - total * ndtr(-score)
        bound = lower_score(expected_votes, total, check_alpha(alpha))
        radius = noise.radius(jnp.maximum(noise.score_from_bounds(bound), 0))
    return sign * radius


def score_for(radius: jax.Array, noise: Noise) -> jax.Array:
    """Roughly the score at which the noise certifies a radius."""
    return jnp.interp(radius, noise.radius(jnp.asarray(_SCORES)), _SCORES)


def soft_radius_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    sigma: ArrayLike | Noise,
    *,
    max_handicap: ArrayLike | None = None,
    consistency_weight: float = 3.0,
    power: float = 0.5,
) -> jax.Array:
    """A classification loss that keeps enlarging the radius of inputs that are already right.

    Cross-entropy has little gradient once all copies of an input are right, which happens at a
    radius of about 1 sigma, whereas 100,000 samples can certify up to 3.8 sigma. So each input is
    judged as if it stood nearer to the boundary: its label's logit is lowered by an amount, the
    *handicap*, which is the part of its soft radius beyond 1 sigma. The handicap is measured in
    standard deviations of the label's lead over the other logits, so gradients both raise that
    lead and make it vary less. The loss on these logits is the generalised cross-entropy
    `(1 - p^power) / power` of Zhang and Sabuncu (2018), which gives little weight to inputs that
    are far from right, plus the consistency term of Jeong and Shin (2020).

    Args:
        logits: From `noisy_logits`, with two samples or more. Four are enough.
        labels: The true classes.
        sigma: The standard deviation of Gaussian noise, or any noise family.
        max_handicap: The largest handicap, in the units of the inputs. By default two standard
            deviations of the noise. After `boundary_shift`, which does the same job, pass 0.
        consistency_weight: The weight of the consistency term. A larger one trades accuracy for
            radius. After `boundary_shift`, pass 0.7.
        power: Near 0 the loss is cross-entropy, and at 1 the probability of an error. A larger
            power gives hard inputs less weight, and learns many classes more slowly. After
            `boundary_shift`, pass 0.8.
    """
    noise = _as_noise(sigma)
    logits, is_label = checked(logits, labels, 2, "soft_radius_loss")
    check_positive("power", power)
    most_deviations: ArrayLike = 2.0
    if max_handicap is not None:
        check_positive("max_handicap", max_handicap, or_zero=True)
        most_deviations = as_float(max_handicap) / _deviation(noise)

    estimate = _estimate(logits, is_label)
    deviations = jnp.clip(estimate.score - _NO_HANDICAP, 0, most_deviations)
    # The gradient reaches the spread but not the score, or the handicap would undo each gain.
    handicap = jax.lax.stop_gradient(deviations) * estimate.spread
    log_p = jax.nn.log_softmax(jnp.where(is_label, logits - handicap[:, None, None], logits))
    error = _at_labels(-jnp.expm1(power * log_p) / power, labels, is_label)
    return error.mean(1) + consistency_weight * _disagreement(jax.nn.log_softmax(logits))


def gaussian_loss(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """Gaussian augmentation: the mean cross-entropy of the copies (Cohen et al., 2019)."""
    logits, is_label = checked(logits, labels, 1, "gaussian_loss")
    return -_at_labels(jax.nn.log_softmax(logits), labels, is_label).mean(1)


def consistency_loss(
    logits: ArrayLike, labels: ArrayLike, *, weight: float = 10.0, entropy_weight: float = 0.5
) -> jax.Array:
    """Cross-entropy, plus terms that make the copies agree (Jeong and Shin, 2020).

    Args:
        logits: From `noisy_logits`, with two samples or more.
        labels: The true classes.
        weight: The paper's lambda, for the mean KL divergence from the mean softmax to each copy's.
        entropy_weight: The paper's eta, for the entropy of the mean softmax.
    """
    logits, is_label = checked(logits, labels, 2, "consistency_loss")
    log_p = jax.nn.log_softmax(logits)
    log_mean = _log_mean(log_p)
    entropy = -jnp.sum(jnp.exp(log_mean) * log_mean, -1)
    cross_entropy = -_at_labels(log_p, labels, is_label).mean(1)
    return cross_entropy + weight * _disagreement(log_p) + entropy_weight * entropy


def macer_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    sigma: ArrayLike | Noise,
    *,
    weight: float = 12.0,
    gamma: float = 8.0,
    beta: float = 16.0,
) -> jax.Array:
    """MACER: minus the log of the mean softmax, plus a hinge on the radius (Zhai et al., 2020).

    Args:
        logits: From `noisy_logits`, with two samples or more. The paper uses 16.
        labels: The true classes.
        sigma: The standard deviation of Gaussian noise, or a Gaussian family.
        weight: The paper's lambda, for the hinge.
        gamma: The value of `Phi^-1(p_top) - Phi^-1(p_runner_up)` at which the hinge ends.
        beta: The inverse temperature of the softmax that stands in for votes.
    """
    noise = _as_noise(sigma)
    if noise.norm != 2:
        raise ValueError(f"`macer_loss` needs Gaussian noise. For {noise}, use another loss.")
    logits, is_label = checked(logits, labels, 2, "macer_loss")

    is_own = is_label[:, 0]
    log_shares = _log_mean(jax.nn.log_softmax(beta * logits))
    log_others = jnp.where(is_own, -jnp.inf, log_shares)
    log_own = log_shares.sum(-1, where=is_own)
    log_rival = log_others.max(-1)
    own_score = _score(log_own, jax.nn.logsumexp(log_others, -1))
    rival_score = _score(log_rival, jnp.log1p(-_tail(log_rival)))
    gap = own_score - rival_score
    hinge = jnp.where(log_own > log_rival, jnp.maximum(gamma - gap, 0), 0)

    log_mean = _log_mean(jax.nn.log_softmax(logits))[:, None]
    cross_entropy = -_at_labels(log_mean, labels, is_label[:, :1])[:, 0]
    return cross_entropy + weight * noise.radius(hinge) / 2


def _deviation(noise: Noise) -> jax.Array:
    """The standard deviation of the noise, in the feature where it is least."""
    return smallest_scale(noise) * noise.deviation_in_scales


def _as_noise(sigma: ArrayLike | Noise) -> Noise:
    """A bare sigma stands for Gaussian noise."""
    return sigma if isinstance(sigma, Noise) else Gaussian(sigma)


def checked(
    logits: ArrayLike, labels: ArrayLike, fewest: int, caller: str
) -> tuple[jax.Array, jax.Array]:
    """The logits in float32 or wider, and a mask of the labels, both `[batch, samples, classes]`.

    The logits of a traced label that is out of range become NaN.

    Args:
        fewest: The samples of each input that are needed.
        caller: The public function to name in an error.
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
    num_classes = array.shape[2]
    labels = top_labels(labels, num_classes)
    check_labels(labels, len(array), num_classes)
    is_label = jax.nn.one_hot(jnp.asarray(labels), num_classes, dtype=bool)[:, None]
    # A label that is no class marks every logit, so that its NaN reaches any loss.
    known = is_label.any(-1, keepdims=True)
    return array + jnp.where(known, 0, jnp.nan), jnp.broadcast_to(is_label | ~known, array.shape)


def leads(logits: jax.Array, is_label: jax.Array) -> jax.Array:
    """The label's logit less the largest other, for each copy."""
    chex.assert_equal_shape([logits, is_label])
    return logits.sum(-1, where=is_label) - jnp.where(is_label, -jnp.inf, logits).max(-1)


class _Estimate(NamedTuple):
    """What the leads of an input's copies say about it.

    Attributes:
        score: Their mean over their standard deviation. For a Gaussian lead, that is Phi^-1(p).
        spread: That standard deviation.
    """

    score: jax.Array
    spread: jax.Array


def _estimate(logits: jax.Array, is_label: jax.Array) -> _Estimate:
    lead = leads(logits, is_label)
    # The leads are scaled to 1 first, so that their squares neither overflow nor vanish.
    size = jax.lax.stop_gradient(jnp.abs(lead).max(1))
    size = jnp.where(size > 1e-30, size, 1)
    lead = lead / size[:, None]
    mean = lead.mean(1)
    variance = jnp.maximum(lead.var(1, ddof=1), (mean / _LARGEST_SCORE) ** 2)
    spread = jnp.sqrt(variance + 1e-12)  # The root has no gradient at 0.
    return _Estimate(mean / spread, spread * size)


def _at_labels(values: jax.Array, labels: ArrayLike, is_label: jax.Array) -> jax.Array:
    """Of a value for each copy and class, that of the label, or the mean under a soft label."""
    chex.assert_equal_shape([values, is_label])
    if not is_soft(labels):
        return values.sum(-1, where=is_label)
    shares = jnp.broadcast_to(as_float(labels)[:, None], values.shape)
    # A class without a share may have an infinite value, and 0 times that is NaN.
    return (shares * jnp.where(shares > 0, values, 0)).sum(-1)


def _log_mean(log_p: jax.Array) -> jax.Array:
    """The logarithm of the mean softmax of each input's copies."""
    chex.assert_rank(log_p, 3)
    return jax.nn.logsumexp(log_p, 1) - math.log(log_p.shape[1])


def _disagreement(log_p: jax.Array) -> jax.Array:
    """The mean KL divergence from an input's mean softmax to that of each copy."""
    log_mean = _log_mean(log_p)
    return jnp.sum(jnp.exp(log_mean) * (log_mean - log_p.mean(1)), -1)


def _tail(log_p: jax.Array) -> jax.Array:
    """A probability of at most a half, kept from 0, where `ndtri` is infinite."""
    return jnp.clip(jnp.exp(log_p), _SMALLEST_TAIL, 0.5)


def _score(log_p: jax.Array, log_rest: jax.Array) -> jax.Array:
    """Phi^-1(p), from the smaller of p and 1 - p: a softmax that rounds to 1 has no gradient."""
    small = log_p < log_rest
    return jnp.where(small, 1, -1) * ndtri(_tail(jnp.where(small, log_p, log_rest)))
