"""Moving inputs towards the decision boundary of the smoothed classifier."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from smoothjax._noise.base import Noise
from smoothjax._sampling.model import Model, evaluation_copy
from smoothjax._training.noisy import add_noise, draw_noise, logits_of
from smoothjax._training.radius import checked, leads, margin
from smoothjax._validation import as_float, check_count, check_inputs, check_positive

_KEPT = 0.5  # The soft radius, in standard deviations, that `boundary_shift` leaves an input.


def attack(
    key: jax.Array,
    model: Model,
    inputs: ArrayLike,
    labels: ArrayLike,
    noise: Noise,
    *,
    radius: ArrayLike,
    num_steps: int = 10,
    num_samples: int = 16,
    step_size: ArrayLike | None = None,
    clip: tuple[float, float] | None = None,
) -> jax.Array:
    """SmoothAdv: l2 projected gradient ascent on the smoothed classifier (Salman et al., 2019).

    It lowers the mean softmax probability of the label, with the same noise at every step. The
    model runs as a copy in evaluation mode. No gradient flows through the result. The steps are
    unrolled, so wrap the call in `jax.jit` to repeat it quickly.

    Args:
        key: One key, or one for each input.
        model: As in `certify`.
        inputs: Floating-point inputs with a leading batch axis.
        labels: The classes to move away from.
        noise: The noise family.
        radius: The l2 radius of the ball to stay in: a scalar, or one for each input.
        num_steps: The number of steps.
        num_samples: The noisy copies of each input.
        step_size: The length of a step, like `radius`. By default `2 * radius / num_steps`.
        clip: The least and the greatest value of a feature, such as `(0, 1)` for images.

    Returns:
        The perturbed inputs.
    """
    model, start = evaluation_copy(model), jax.lax.stop_gradient(check_inputs(inputs))
    drawn = draw_noise(key, start, noise, num_samples)
    reach, steps = _per_input("radius", radius, start), check_count("num_steps", num_steps)
    stride = 2 * reach / steps if step_size is None else _per_input("step_size", step_size, start)

    def odds_against(delta: jax.Array) -> jax.Array:
        """Rises and falls with minus the label's probability, but does not saturate."""
        logits = logits_of(model, add_noise(start + delta, noise, drawn))
        logits, is_label = checked(logits, labels, 1, "attack")
        log_p = jax.nn.log_softmax(logits)
        rest, own = (jax.nn.logsumexp(log_p, (1, 2), where=mask) for mask in (~is_label, is_label))
        return jnp.sum(rest - own)

    delta = jnp.zeros_like(start)
    for _ in range(steps):
        delta = delta + stride * _direction(jax.grad(odds_against)(delta))
        length = _length(delta)
        delta = jax.lax.stop_gradient(delta * jnp.where(length > reach, reach / length, 1))
        if clip is not None:  # An input that starts outside the range is not pulled into it.
            low, high = jnp.minimum(clip[0] - start, 0), jnp.maximum(clip[1] - start, 0)
            delta = jnp.clip(delta, low, high)
    moved = start + delta
    # Rounding the sum may overshoot, and would then leave the ball.
    return jnp.where(jnp.abs(moved - start) > jnp.abs(delta), jnp.nextafter(moved, start), moved)


def boundary_shift(
    key: jax.Array,
    model: Model,
    inputs: ArrayLike,
    labels: ArrayLike,
    noise: Noise,
    *,
    num_samples: int = 4,
    max_shift: float = 3.0,
) -> jax.Array:
    """Moves each input most of its soft radius towards the boundary, for training there.

    Noise around an input that is far from the boundary seldom crosses it, and so teaches little.
    One step against the gradient of the label's lead brings such inputs back into play, while
    hard inputs stay where they are. Pass the result to `noisy_logits` with the same key. The model
    runs as a copy in evaluation mode. No gradient flows through the result.

    Args:
        num_samples: The noisy copies of each input: two or more.
        max_shift: The longest move, in standard deviations of the noise.
    """
    check_positive("max_shift", max_shift, or_zero=True)
    model, start = evaluation_copy(model), check_inputs(inputs)
    drawn = draw_noise(key, start, noise, num_samples)

    def total_lead(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        pair = checked(logits_of(model, add_noise(x, noise, drawn)), labels, 2, "boundary_shift")
        return leads(*pair).sum(), margin(*pair).score

    gradient, z = jax.grad(total_lead, has_aux=True)(start)
    deviation = jnp.broadcast_to(noise._scale * noise._deviation, start.shape)
    distance = jnp.clip(z - _KEPT, 0, max_shift).reshape(-1, *[1] * (start.ndim - 1))
    return jax.lax.stop_gradient(start - distance * deviation * _direction(gradient * deviation))


def _per_input(name: str, value: ArrayLike, inputs: jax.Array) -> jax.Array:
    check_positive(name, value, or_zero=True)
    if (array := as_float(value)).shape not in ((), inputs.shape[:1]):
        raise ValueError(f"`{name}` must be a scalar or one for each input, not {array.shape}.")
    return array.reshape(-1, *[1] * (inputs.ndim - 1))


def _length(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(x).sum(range(1, x.ndim), keepdims=True))


def _direction(gradient: jax.Array) -> jax.Array:
    """Unit vectors, and zero where the gradient is. Scaling first keeps the squares in range."""
    gradient = jax.lax.stop_gradient(gradient)
    largest = jnp.abs(gradient).max(range(1, gradient.ndim), keepdims=True)
    gradient = gradient / jnp.where(largest > 0, largest, 1)
    return gradient / jnp.maximum(_length(gradient), 1)
