"""From a histogram of a bounded output to a bound on its mean, at any radius.

An output s from `start` to `end` is at least `start`, plus the width of a bin for each edge that it
reaches. So its mean is at least `start`, plus that width times the sum of the probabilities of
reaching each edge. The binomial bound gives each of those a score z, and the shift bound turns that
into Phi(z - radius / sigma). This is the argument of Kumar et al. (2020), with a binomial bound for
each edge in place of their one band, which is far wider in the tails.

A histogram has these *columns*: outputs equal to `start`, each bin, and outputs equal to `end`.
The two at the ends make an output of zeros and ones lose nothing to the bins. Only the lower bound
is written here. The upper one is minus the lower bound on -s, whose columns are these in reverse.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr

from smoothjax._bounds.binomial import lower_score
from smoothjax._bounds.elementary import divide, normal_cdf
from smoothjax._derivatives import with_gradient_of
from smoothjax._pytree import Pytree

MOST_BINS = 2**16  # The sum over the edges then still keeps 14 bits of each term.

_NO_SCORE = -30.0  # That of a count of 0. Minus infinity would make gradients NaN.
_FIRST_EDGE = 2  # The columns before it hold outputs that may be as low as `start`.
_FARTHEST_SHIFT = 16.0  # In sigmas. No count has a score above 7, so nothing is left there.
_HALVINGS = 24

# Taken off each bound, as shares of the range and of the larger size of its ends. The first covers
# an output that rounding put in the next bin (3e-7), `normal_cdf` (1e-6), and the sampler of
# `QuantizedGaussian` at the moved input (1e-7). The second covers an output that counts as an end
# but is one float short of it (2^-23), and its cast to float32 and the last sums (2^-24 each).
_RANGE_MARGIN = 2e-6
_SIZE_MARGIN = 2.0**-21


def from_each_column_on(histogram: jax.Array) -> jax.Array:
    """For each column, the sum of it and of all those above it."""
    return jax.lax.cumsum(histogram, histogram.ndim - 1, reverse=True)


def scores_of_counts(counts: jax.Array, total: int, level: float) -> jax.Array:
    """`lower_score` of very many counts, which is minus infinity for 0."""
    if counts.size <= total:
        return lower_score(counts, total, level)
    return lower_score(jnp.arange(total + 1, dtype=jnp.int32), total, level)[counts]


def slopes_of_scores(counts: jax.Array, total: int, level: float) -> jax.Array:
    """How fast `lower_score` grows with the share `counts / total`. It is 0 for a count of 0."""
    # At large counts, neighbouring scores differ by less than float32 rounds them.
    step = jnp.maximum(jnp.minimum(counts, total - counts) // 8, 1)
    fewer = jnp.maximum(counts - step, 1)
    more = counts + jnp.minimum(step, total - counts)
    low, high = scores_of_counts(jnp.stack([fewer, more]), total, level)
    slopes = (high - low) * total / jnp.maximum(more - fewer, 1).astype(jnp.float32)
    return jnp.where(counts > 0, slopes, 0)


def finite(scores: jax.Array) -> jax.Array:
    """The same scores, with a number for a count of 0 whose probability is 0 in float32 too."""
    return jnp.where(scores > _NO_SCORE, scores, _NO_SCORE)


@dataclasses.dataclass(frozen=True)
class LowerTail(Pytree):
    """All that bounds some means from below. Each array starts with the shape of those means.

    Attributes:
        scores: For each column, a lower bound on Phi^-1 of the probability of it or a higher one.
        start: The least value of the output. Likewise `end`.
        sigma: The radius that moves a score by 1. It is NaN for noise that is not valid.
        drift: For each column, a zero whose gradient is the mean of those of its samples. None
            where no gradient goes through the model.
    """

    scores: jax.Array
    start: jax.Array
    end: jax.Array
    sigma: jax.Array
    drift: jax.Array | None

    @jax.jit
    def least_mean(self, radius: jax.Array) -> jax.Array:
        """A lower bound on each mean within the radius. It rounds down."""
        radius = jnp.broadcast_to(radius, self.start.shape)
        fixed, fixed_radius = jax.lax.stop_gradient((self, radius))
        return with_gradient_of(fixed._rounded_down(fixed_radius), self._smooth(radius))

    @jax.jit
    def radius_above(self, threshold: jax.Array) -> jax.Array:
        """The largest radius at which `least_mean` exceeds the threshold, or 0. It rounds down."""
        threshold = jnp.broadcast_to(threshold, self.start.shape)
        fixed, fixed_threshold = jax.lax.stop_gradient((self, threshold))

        # Each radius that is kept has passed the test, so rounding cannot mislead the search.
        def halve(step: jax.Array, passed: jax.Array) -> jax.Array:
            share = jnp.ldexp(jnp.float32(_FARTHEST_SHIFT / 2), -step.astype(jnp.int32))
            larger = passed + share * fixed.sigma
            return jnp.where(fixed._rounded_down(larger) > fixed_threshold, larger, passed)

        radius = jax.lax.fori_loop(0, _HALVINGS, halve, jnp.zeros_like(fixed.start))

        # The bound stays at the threshold, so the radius moves by the bound's change over its fall.
        _, fall = jax.jvp(fixed._smooth, (radius,), (-jnp.ones_like(radius),))
        is_root = (radius > 0) & (fall > 0) & (threshold >= self.start)
        change = (self._smooth(radius) - threshold) / jnp.where(is_root, fall, 1)
        radius = with_gradient_of(radius, jnp.where(is_root, change, 0))

        is_certain = threshold < self.start
        has_samples = self.scores[..., 0] > _NO_SCORE
        return jnp.where(has_samples, jnp.where(is_certain, jnp.inf, radius), 0)

    def _shifted(self, radius: jax.Array) -> jax.Array:
        """The scores at the worst input within the radius. A bad radius or sigma leaves none."""
        is_valid = (radius >= 0) & (radius < 2 * _FARTHEST_SHIFT * self.sigma)
        shift = divide(jnp.where(is_valid, radius, 0), jnp.where(is_valid, self.sigma, 1))
        return jnp.where(is_valid[..., None], self.scores - shift[..., None], _NO_SCORE)

    def _rounded_down(self, radius: jax.Array) -> jax.Array:
        """The bound itself."""
        probabilities = normal_cdf(self._shifted(radius)[..., _FIRST_EDGE:])
        # A sum of many floats could round up by far more than the margin. One of integers is exact.
        num_bins = probabilities.shape[-1]
        units = min(2**30 // num_bins, 2**24)
        total = (probabilities * units).astype(jnp.int32).sum(-1, dtype=jnp.int32)
        share = total.astype(jnp.float32) * (1 / (units * num_bins)) - _RANGE_MARGIN
        size = jnp.maximum(jnp.abs(self.start), jnp.abs(self.end))
        bound = self.start + ((self.end - self.start) * share - size * _SIZE_MARGIN)
        return jnp.maximum(bound, self.start)

    def _smooth(self, radius: jax.Array) -> jax.Array:
        """The bound without its rounding, for the gradients.

        It is also a weighted sum of the samples, in which each column weighs what the worst input
        leaves of its probability. So that is what the column's drift is multiplied by.
        """
        probabilities = ndtr(self._shifted(radius))
        bound = self.start + (self.end - self.start) * probabilities[..., _FIRST_EDGE:].mean(-1)
        if self.drift is None:
            return bound
        weights = -jnp.diff(probabilities, axis=-1, append=jnp.float32(0))
        return bound + (jax.lax.stop_gradient(weights) * self.drift).sum(-1)
