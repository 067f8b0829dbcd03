"""The direction in which a class's radius grows, for any model.

Where JAX can differentiate the model, it is the gradient of the soft radius. Otherwise it is that
of the class's share of the votes, which needs only the model's answers. No certificate depends on
either.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np

from smoothjax._certification.shares import vote_shares
from smoothjax._explore.subject import Choice, Purpose, Subject
from smoothjax._noise.base import Noise, has_density
from smoothjax._noise.by_feature import only_noisy
from smoothjax._noise.gaussian import Gaussian
from smoothjax._training.losses import soft_radius
from smoothjax._training.noisy import Noised
from smoothjax._validation import Context

_COPIES_THROUGH_MODEL = 128
_COPIES_FROM_VOTES = 4000  # The gradient from votes is far noisier.
_WIDENINGS = (1, 2, 4, 8)  # Of the noise, until enough copies fall on each side of the boundary.
_ENOUGH_DISSENT = 0.03


class Gradient(NamedTuple):
    """A gradient in one input, without a batch axis. It is 0 for a feature without noise.

    Attributes:
        of: What was differentiated, in words.
        errors: The standard error of each entry, if it comes from votes.
    """

    values: np.ndarray
    of: str
    errors: np.ndarray | float = 0.0


class Differentiator:
    """Keeps the compiled gradients of one model."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        key = subject.key_for(Purpose.GRADIENT)
        model = subject.model

        def radius(x: jax.Array, context: Context, label: jax.Array, noise: Noise) -> jax.Array:
            noised = Noised.of(key, model, x, noise, _COPIES_THROUGH_MODEL, context).frozen()
            return soft_radius(noised.logits(x), label[None], noise)[0]

        def share(x: jax.Array, context: Context, label: jax.Array, noise: Noise) -> jax.Array:
            copies = _COPIES_FROM_VOTES
            return vote_shares(key, model, x, noise, context=context, num_samples=copies)[0, label]

        self._radius_gradient = jax.jit(jax.grad(radius))
        self._share_and_gradient = jax.jit(jax.value_and_grad(share))

    def at(self, choice: Choice, label: int, x: np.ndarray) -> Gradient:
        """At `x`, which stands in the place of the chosen input."""
        if self._is_differentiable:
            _, context = self._subject.batch(choice.index)
            noise = self._subject.noise_at(choice.factor)
            gradient = self._radius_gradient(x[None], context, np.int32(label), noise)
            values = np.asarray(only_noisy(noise, gradient))[0]
            if np.abs(values).max() > 0:  # Not so for a tree, whose logits are flat, or for a NaN.
                return Gradient(values, "soft radius")
        return self._from_votes(choice, label, x)

    def _from_votes(self, choice: Choice, label: int, x: np.ndarray) -> Gradient:
        """Unanimous votes show no direction. Wider noise then reaches the boundary."""
        _, context = self._subject.batch(choice.index)
        for widening in _WIDENINGS:
            noise = self._subject.noise_at(choice.factor * widening)
            if not has_density(noise):
                noise = Gaussian(noise.scale_as_given * noise.deviation_in_scales)
            share, values = jax.device_get(
                self._share_and_gradient(x[None], context, np.int32(label), noise)
            )
            if _ENOUGH_DISSENT <= share <= 1 - _ENOUGH_DISSENT:
                break
        # Each copy adds its vote, less the mean, times its noise over sigma squared.
        scales = np.broadcast_to(noise.scale_as_given, x.shape)
        error_of_share = np.sqrt(share * (1 - share) / _COPIES_FROM_VOTES)
        errors = error_of_share / np.where(scales > 0, scales, np.inf)
        return Gradient(np.nan_to_num(values[0]), "share of the votes", errors)

    @functools.cached_property
    def _is_differentiable(self) -> bool:
        try:
            self._radius_gradient.trace(*self._subject.batch(0), np.int32(0), self._subject.noise)
        except (NotImplementedError, TypeError, ValueError):  # As for a callback.
            return False
        return True
