"""The cheap steps with which a training may begin: cross-entropy on one noisy copy."""

import dataclasses

import jax
import jax.numpy as jnp

from smoothjax._data.intake import intake_of
from smoothjax._training.losses import gaussian_loss
from smoothjax._training.protocols import Function, TrainStep, by_pixel
from smoothjax._validation import as_float

_SMOOTHING = 0.1  # The share of a label that is spread over all classes.


def cheap_step(
    step: TrainStep, mixup: float, factors: jax.Array | None
) -> tuple[TrainStep, Function]:
    """The step with its inputs blended, and the loss for it.

    Args:
        mixup: The largest share that an input takes of its neighbour in the batch.
        factors: The weight of each input. One that weighs nothing goes into no other.
    """
    if not mixup:
        return step, _smoothed_loss
    has_codes = any(intake_of(step.model).categories)
    if by_pixel(step.labels) or step.context is not None or has_codes or not step.noise.norm:
        raise ValueError(
            "`mixup` blends whole inputs, so it takes no context, no categorical column, no label "
            "for each pixel, and no noise that hides features. Leave it out."
        )
    key = jax.random.fold_in(step.key, len(step.inputs))  # Those below are the inputs' own.
    # The square leaves most inputs nearly as they are.
    shares = mixup * jax.random.uniform(key, (len(step.inputs),)) ** 2
    if factors is not None:
        shares = jnp.where(jnp.roll(factors, 1) > 0, shares, 0)

    def loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
        own = _smoothed_loss(logits, labels)
        return own + shares * (_smoothed_loss(logits, jnp.roll(labels, 1, 0)) - own)

    by_input = jnp.expand_dims(shares, range(1, step.inputs.ndim)).astype(step.inputs.dtype)
    blended = step.inputs + by_input * (jnp.roll(step.inputs, 1, 0) - step.inputs)
    return dataclasses.replace(step, inputs=blended), loss


def _smoothed_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Cross-entropy with smoothed labels, which keeps the logits in the range of the later loss."""
    against_all_classes = -jax.nn.log_softmax(as_float(logits)).mean((1, 2))
    return (1 - _SMOOTHING) * gaussian_loss(logits, labels) + _SMOOTHING * against_all_classes
