"""Moving inputs towards the decision boundary of the smoothed classifier."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from smoothjax._data.intake import admitted
from smoothjax._noise.base import Noise
from smoothjax._program.modules import Model
from smoothjax._training.losses import checked, leads
from smoothjax._training.noisy import Noised
from smoothjax._validation import Context, as_float, check_count, check_inputs, check_positive

_SHARE, _HEAD_START = 0.6, 0.8  # Chosen on Fashion-MNIST's validation images, at sigma = 0.5.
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
    in `jax.jit` to repeat it quickly.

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
    reach, steps = _per_input("radius", radius, start), check_count("num_steps", num_steps)
    stride = 2 * reach / steps if step_size is None else _per_input("step_size", step_size, start)

    def odds_against(delta: jax.Array) -> jax.Array:
        """Rises and falls with minus the label's probability, but does not saturate."""
        logits, is_label = checked(noised.logits(start + delta), labels, 1, "attack")
        spread = jax.lax.stop_gradient(leads(logits, is_label)).std(1)[:, None, None]
        log_p = jax.nn.log_softmax(logits / jnp.maximum(spread / _WIDEST_SPREAD, 1))
        rest, own = (jax.nn.logsumexp(log_p, (1, 2), where=mask) for mask in (~is_label, is_label))
        return jnp.sum(rest - own)

    delta = jnp.zeros_like(start)
    for _ in range(steps):
        delta = delta + stride * unit_vectors(jax.grad(odds_against)(delta))
        length = length_of(delta)
        delta = jax.lax.stop_gradient(delta * jnp.where(length > reach, reach / length, 1))
        if clip is not None:  # An input that starts outside the range is not pulled into it.
            low, high = jnp.minimum(clip[0] - start, 0), jnp.maximum(clip[1] - start, 0)
            delta = jnp.clip(delta, low, high)
    # Rounding the sum may overshoot and leave the ball. Without the barrier, XLA cancels `start`.
    moved = jax.lax.optimization_barrier(start + delta)
    return jnp.where(jnp.abs(moved - start) > jnp.abs(delta), jnp.nextafter(moved, start), moved)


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
    z, outwards = locate_boundary(key, model, start, labels, noise, context, num_samples)
    distance = jnp.clip(_SHARE * z + _HEAD_START, 0, max_shift)
    return jax.lax.stop_gradient(start - distance * outwards)


def locate_boundary(
    key: jax.Array,
    model: Model,
    start: jax.Array,
    labels: ArrayLike,
    noise: Noise,
    context: Context,
    num_samples: int,
) -> tuple[jax.Array, jax.Array]:
    """Each input's soft radius `z`, and a step `outwards` of one standard deviation of the noise.

    To first order, the boundary is at `start - z * outwards`.
    """
    noised = Noised.of(key, model, start, noise, num_samples, context).frozen()

    def total_lead(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        lead = leads(*checked(noised.logits(x), labels, 1, "boundary_shift")).mean(1)
        return lead.sum(), lead

    gradient, lead = jax.grad(total_lead, has_aux=True)(start)
    slope = noise.stretch(gradient)
    direction = unit_vectors(slope)
    spread = jnp.sum(slope * direction, range(1, start.ndim), keepdims=True)
    return lead.reshape(spread.shape) / jnp.where(spread > 0, spread, 1), noise.stretch(direction)


def _per_input(name: str, value: ArrayLike, inputs: jax.Array) -> jax.Array:
    check_positive(name, value, or_zero=True)
    if (array := as_float(value)).shape not in ((), inputs.shape[:1]):
        raise ValueError(f"`{name}` must be a scalar or one for each input, not {array.shape}.")
    return array.reshape(-1, *[1] * (inputs.ndim - 1))


def length_of(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(x).sum(range(1, x.ndim), keepdims=True))


def unit_vectors(gradient: jax.Array) -> jax.Array:
    """Unit vectors, and zero where the gradient is. Scaling first keeps the squares in range."""
    gradient = jax.lax.stop_gradient(gradient)
    largest = jnp.abs(gradient).max(range(1, gradient.ndim), keepdims=True)
    gradient = gradient / jnp.where(largest > 0, largest, 1)
    return gradient / jnp.maximum(length_of(gradient), 1)
