"""Moving inputs towards the decision boundary of the smoothed classifier.

`attack` takes many steps of projected gradient ascent, to fool the classifier. `boundary_shift`
takes one step of a length that it estimates, which is cheap enough for every step of training.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from smoothjax._data.admitting import admitted
from smoothjax._noise.base import Noise
from smoothjax._noise.by_feature import only_noisy
from smoothjax._program.modules import Model
from smoothjax._training.losses import checked, leads
from smoothjax._training.noisy import Noised
from smoothjax._validation import Context, as_float, check_count, check_inputs, check_positive

# `boundary_shift` moves an input by this share of its soft radius, and by this many standard
# deviations more. Both were chosen on Fashion-MNIST's validation images, at sigma = 0.5.
_SHARE = 0.6
_HEAD_START = 0.8
_WIDEST_SPREAD = 16.0  # Of the label's lead. Beyond it, each softmax is 0 or 1 and has no gradient.


def attack(
    key: jax.Array,
    model: Model,
    inputs: ArrayLike,
    labels: ArrayLike,
    noise: Noise,
    *,
    radius: ArrayLike,
    context: Context = None,
    num_steps: int = 10,
    num_samples: int = 16,
    step_size: ArrayLike | None = None,
    clip: tuple[float, float] | None = None,
) -> jax.Array:
    """SmoothAdv: l2 projected gradient ascent on the smoothed classifier (Salman et al., 2019).

    It lowers the mean softmax probability of the label, with the same noise at every step. Logits
    so steep that the softmax has no gradient are scaled down first. The model runs as a copy in
    evaluation mode. No gradient flows through the result. The steps are unrolled, so wrap the call
    in `jax.jit` to repeat it quickly. A feature that gets no noise does not move.

    Args:
        key: One key, or one for each input.
        model: As in `certify`.
        inputs: Floating-point inputs with a leading batch axis.
        labels: The classes to move away from.
        noise: The noise family.
        radius: The l2 radius of the ball to stay in: a scalar, or one for each input.
        context: Data of each input that is neither noised nor moved, as in `certify`.
        num_steps: The number of steps.
        num_samples: The noisy copies of each input.
        step_size: The length of a step, like `radius`. By default `2 * radius / num_steps`.
        clip: The least and the greatest value of a feature, such as `(0, 1)` for images.

    Returns:
        The perturbed inputs.
    """
    start = jax.lax.stop_gradient(check_inputs(admitted(model, inputs)))
    noised = Noised.of(key, model, start, noise, num_samples, context).frozen()
    reach = _per_input("radius", radius, start)
    num_steps = check_count("num_steps", num_steps)
    if step_size is None:
        stride = 2 * reach / num_steps
    else:
        stride = _per_input("step_size", step_size, start)

    def odds_against(delta: jax.Array) -> jax.Array:
        return _log_odds_against(noised.logits(start + delta), labels)

    delta = jnp.zeros_like(start)
    # A Python loop, since on a CPU the gradient of a convolution is many times slower in a `scan`.
    for _ in range(num_steps):
        gradient = only_noisy(noise, jax.grad(odds_against)(delta))
        delta = delta + stride * unit_vectors(gradient)
        delta = jax.lax.stop_gradient(into_ball(delta, reach))
        if clip is not None:  # An input that starts outside the range is not pulled into it.
            low, high = clip
            delta = jnp.clip(delta, jnp.minimum(low - start, 0), jnp.maximum(high - start, 0))

    # Rounding the sum may overshoot and leave the ball. Without the barrier, XLA cancels `start`.
    moved = jax.lax.optimization_barrier(start + delta)
    overshoots = jnp.abs(moved - start) > jnp.abs(delta)
    return jnp.where(overshoots, jnp.nextafter(moved, start), moved)


def _log_odds_against(logits: jax.Array, labels: ArrayLike) -> jax.Array:
    """Rises and falls with minus the label's probability, but does not saturate."""
    logits, is_label = checked(logits, labels, 1, "attack")
    spread = jax.lax.stop_gradient(leads(logits, is_label)).std(1)[:, None, None]
    log_p = jax.nn.log_softmax(logits / jnp.maximum(spread / _WIDEST_SPREAD, 1))
    log_others = jax.nn.logsumexp(log_p, (1, 2), where=~is_label)
    log_label = jax.nn.logsumexp(log_p, (1, 2), where=is_label)
    return jnp.sum(log_others - log_label)


def boundary_shift(
    key: jax.Array,
    model: Model,
    inputs: ArrayLike,
    labels: ArrayLike,
    noise: Noise,
    *,
    context: Context = None,
    num_samples: int = 1,
    max_shift: float = 2.0,
) -> jax.Array:
    """Moves each input towards the boundary, as far as its soft radius allows, for training there.

    Noise around an input that is far from the boundary seldom crosses it, and so teaches little.
    One step against the gradient of the label's lead brings such an input nearer to the boundary.
    The *lead* is the label's logit less the largest other. An input whose soft radius is `z`
    standard deviations moves by `0.6 z + 0.8` of them, and one that is far on the wrong side of the
    boundary does not move. The lead's standard deviation is estimated from its gradient, so one
    noisy copy is enough. For a linear model, this gives what `soft_radius` estimates.

    Pass the result to `noisy_logits` with the same key. The model runs as a copy in evaluation
    mode. No gradient flows through the result. The first five arguments are those of `attack`.

    Args:
        context: Data of each input that is neither noised nor moved, as in `certify`.
        num_samples: The noisy copies of each input.
        max_shift: The longest move, in standard deviations of the noise.
    """
    check_positive("max_shift", max_shift, or_zero=True)
    start = jax.lax.stop_gradient(check_inputs(admitted(model, inputs)))
    boundary = locate_boundary(key, model, start, labels, noise, context, num_samples)
    distance = jnp.clip(_SHARE * boundary.distance + _HEAD_START, 0, max_shift)
    return jax.lax.stop_gradient(start - distance * boundary.outwards)


class Boundary(NamedTuple):
    """To first order, the boundary is at `start - distance * outwards`.

    Attributes:
        distance: Each input's soft radius in standard deviations, with the axes of the inputs.
        outwards: A step away from the boundary, one standard deviation of the noise long.
    """

    distance: jax.Array
    outwards: jax.Array


def locate_boundary(
    key: jax.Array,
    model: Model,
    start: jax.Array,
    labels: ArrayLike,
    noise: Noise,
    context: Context,
    num_samples: int,
) -> Boundary:
    """Estimates where each input's boundary is, from the label's lead and its gradient."""
    noised = Noised.of(key, model, start, noise, num_samples, context).frozen()

    def total_lead(inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits, is_label = checked(noised.logits(inputs), labels, 1, "boundary_shift")
        lead = leads(logits, is_label).mean(1)
        return lead.sum(), lead

    gradient, lead = jax.grad(total_lead, has_aux=True)(start)
    # In units of the noise, the length of the gradient is the lead's standard deviation.
    slope = noise.stretch(only_noisy(noise, gradient))
    direction = unit_vectors(slope)
    spread = jnp.sum(slope * direction, range(1, start.ndim), keepdims=True)
    distance = lead.reshape(spread.shape) / jnp.where(spread > 0, spread, 1)
    return Boundary(distance, noise.stretch(direction))


def _per_input(name: str, value: ArrayLike, inputs: jax.Array) -> jax.Array:
    """A length for all inputs or for each, shaped to broadcast against them."""
    check_positive(name, value, or_zero=True)
    array = as_float(value)
    if array.shape not in ((), inputs.shape[:1]):
        raise ValueError(f"`{name}` must be a scalar or one for each input, not {array.shape}.")
    return array.reshape(-1, *[1] * (inputs.ndim - 1))


def into_ball(deltas: jax.Array, radius: ArrayLike) -> jax.Array:
    """Shortens each row that is longer than the radius."""
    lengths = _lengths(deltas)
    return deltas * jnp.where(lengths > radius, radius / lengths, 1)


def _lengths(rows: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(rows).sum(range(1, rows.ndim), keepdims=True))


def unit_vectors(gradient: jax.Array) -> jax.Array:
    """Unit vectors, and zero where the gradient is. Scaling first keeps the squares in range."""
    gradient = jax.lax.stop_gradient(gradient)
    largest = jnp.abs(gradient).max(range(1, gradient.ndim), keepdims=True)
    gradient = gradient / jnp.where(largest > 0, largest, 1)
    return gradient / jnp.maximum(_lengths(gradient), 1)
