"""What one step of training computes."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from smoothjax._noise.base import Noise
from smoothjax._program.modules import Model, evaluation_copy
from smoothjax._sampling.keys import as_key, fold_in
from smoothjax._training.attack import boundary_shift
from smoothjax._training.losses import soft_radius_loss
from smoothjax._training.noisy import noisy_logits
from smoothjax._training.parts import Arrays, TrainState, is_float, join, rest_of
from smoothjax._validation import Context, as_float, check_inputs, check_masks

if TYPE_CHECKING:
    from smoothjax._training.recipe import Recipe

Function = Callable[..., jax.Array]
Array = jax.Array | np.ndarray

_DEFAULT_ATTACK = functools.partial(boundary_shift, num_samples=1)
_DEFAULT_LOSS = functools.partial(
    soft_radius_loss, max_handicap=0, consistency_weight=0.7, power=0.8
)
_TARGET_LOSS = functools.partial(_DEFAULT_LOSS, power=0.5)


class Batch(NamedTuple):
    """The inputs of a step, with a row for each in every other array."""

    inputs: Array
    labels: Array
    context: Context = None
    sample_weights: Array | None = None
    positions: Array | None = None  # In the data set.


def advance(
    recipe: "Recipe", seed: jax.Array, state: TrainState, batch: Batch
) -> tuple[TrainState, jax.Array]:
    """The next state, and the batch's mean loss and accuracy in one array."""
    key, augment_key = as_key(fold_in(fold_in(seed, state.step), np.arange(2, dtype=np.uint32)))
    _check_task(recipe, batch)
    inputs = scaled(batch.inputs, recipe.noise)
    inputs = inputs if recipe.augment is None else recipe.augment(augment_key, inputs)
    inputs = check_inputs(inputs, integers=recipe.noise.accepts_integer_inputs)
    batch, memory = _move(recipe, key, state, batch._replace(inputs=inputs))

    def objective(weights: Arrays) -> tuple[jax.Array, tuple[Arrays, jax.Array]]:
        model = join(state.replace(weights=weights))
        losses, accuracy = _losses(recipe, key, model, batch, state.step)
        if batch.sample_weights is not None:
            if losses.shape != batch.sample_weights.shape:
                raise ValueError(
                    f"To be weighed, `loss` must give a value for each input, not {losses.shape}."
                )
            losses = losses * batch.sample_weights
        return losses.mean(), (rest_of(model, state), accuracy)

    differentiate = jax.value_and_grad(objective, has_aux=True)
    (loss, (rest, accuracy)), gradients = differentiate(state.weights)
    optimizer = optax.with_extra_args_support(optimizer_of(recipe))
    updates, moments = optimizer.update(gradients, state.moments, state.weights)
    metrics = jnp.stack([loss.astype(jnp.float32), accuracy.astype(jnp.float32)])
    weights, average = optax.apply_updates(state.weights, updates), state.average
    if recipe.average is not None and average is not None:
        # With this share, the average holds nothing of the weights from before the first step.
        decay = float(np.log(recipe.average))
        share = jnp.expm1(decay) / jnp.expm1(decay * (state.step.astype(jnp.float32) + 1))
        pairs = zip(average, averaged(weights, rest), strict=True)
        # A constant may be infinite, as in an attention mask.
        average = [jnp.where(new == old, old, old + share * (new - old)) for old, new in pairs]
    changes = {"weights": weights, "rest": rest, "moments": moments, "average": average}
    return state.replace(**changes, memory=memory, step=state.step + 1), metrics


def scaled(inputs: Array, noise: Noise) -> Array:
    """Brings 8-bit pixels to [0, 1], unless the noise takes integers, as `certify` then does."""
    pixels = inputs.dtype == np.uint8 and not noise.accepts_integer_inputs
    return inputs.astype(np.float32) / np.float32(255) if pixels else inputs


def averaged(weights: Arrays, rest: Arrays) -> list[jax.Array]:
    """The arrays of which an average is kept. In bfloat16, its small changes would be lost."""
    leaves = map(jnp.asarray, jax.tree.leaves((weights, rest)))
    return [as_float(leaf) for leaf in leaves if is_float(leaf)]


def optimizer_of(recipe: "Recipe") -> optax.GradientTransformation:
    """The recipe's optimiser, or the default one."""
    if recipe.optimizer is not None:
        return recipe.optimizer
    peak, steps = recipe.learning_rate or 4e-3, recipe.steps
    schedule = optax.warmup_cosine_decay_schedule(peak / 10, peak, steps // 20, steps)
    return optax.adamw(schedule, weight_decay=0.05)


def _check_task(recipe: "Recipe", batch: Batch) -> None:
    if batch.labels.ndim > 1 and (recipe._target is not None or recipe.augment is not None):
        raise ValueError(
            "With a label for each pixel, there is no `target_radius`, and no `augment`, which "
            "would move the images but not their labels. Augment both in an iterable of batches."
        )


def _move(
    recipe: "Recipe", key: jax.Array, state: TrainState, batch: Batch
) -> tuple[Batch, jax.Array | None]:
    """The batch as the loss is to see it, after the target or the attack, and the new memory."""
    inputs, labels, context, weights, index = batch
    weights = None if weights is None else as_float(weights)
    if recipe._target is not None:
        progress = (state.step.astype(jnp.float32) + 1) / recipe.steps
        inputs, own, memory = recipe._target.step(
            key, state.memory, join(state), inputs, labels, recipe.noise,
            index=index, progress=progress, warmup=recipe.warmup, context=context,
        )  # fmt: skip
        return Batch(inputs, labels, context, own if weights is None else own * weights), memory
    attack = recipe.attack
    if isinstance(attack, str):
        moves = recipe.loss is None and recipe.noise.norm and labels.ndim == 1
        attack = _DEFAULT_ATTACK if moves else None
    if attack is not None:
        attack = _with_context("attack", _bind(attack, num_samples=recipe.num_samples), context)
        moved = attack(key, join(state), inputs, labels, recipe.noise)
        inputs = inputs + _strength(recipe, state.step) * (moved - inputs)
    return Batch(inputs, labels, context, weights), None


def _losses(
    recipe: "Recipe", key: jax.Array, model: Model, batch: Batch, number: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The loss of each input, and the accuracy on noisy copies."""
    loss = recipe.loss or (_DEFAULT_LOSS if recipe._target is None else _TARGET_LOSS)
    run = functools.partial(
        noisy_logits, key, inputs=batch.inputs, noise=recipe.noise, context=batch.context
    )

    def accuracy(logits: jax.Array) -> jax.Array:
        return jnp.mean(logits.argmax(-1) == batch.labels[:, None])

    if list(inspect.signature(loss).parameters)[:2] == ["key", "model"]:
        right = accuracy(run(evaluation_copy(model), num_samples=1))
        loss = _bind(loss, num_samples=recipe.num_samples, strength=_strength(recipe, number))
        loss = _with_context("loss", loss, batch.context)
        return loss(key, model, batch.inputs, batch.labels, recipe.noise), right
    logits = run(model, num_samples=recipe.num_samples)
    loss = _bind(loss, sigma=recipe.noise)
    if logits.ndim > 3:
        return _pixel_losses(loss, logits, batch.labels)
    right = accuracy(logits)
    return loss(logits, batch.labels), right


def _pixel_losses(loss: Function, logits: jax.Array, labels: Array) -> tuple[jax.Array, jax.Array]:
    """Each pixel counts as an input of the loss, unless its label is -1."""
    size, samples, *pixels, classes = logits.shape
    check_masks(labels, (size, *pixels), classes)
    logits, labels = jnp.moveaxis(logits, 1, -2).reshape(-1, samples, classes), labels.ravel()
    known = labels >= 0
    losses = jnp.where(known, loss(logits, jnp.maximum(labels, 0)), 0).reshape(size, -1).mean(1)
    right = (logits.argmax(-1) == labels[:, None]).mean(1).sum()
    return losses, right / jnp.maximum(known.sum(dtype=right.dtype), 1)


def _strength(recipe: "Recipe", number: jax.Array) -> jax.Array:
    return jnp.minimum((number.astype(jnp.float32) + 1) / max(recipe.warmup * recipe.steps, 1), 1)


def _bind(function: Function, **known: object) -> Function:
    """Passes on the arguments that the function takes, unless the caller has bound them."""
    free = inspect.signature(function).parameters.keys() - getattr(function, "keywords", {}).keys()
    return functools.partial(function, **{name: known[name] for name in known.keys() & free})


def _with_context(name: str, function: Function, context: Context) -> Function:
    if context is None:
        return function
    try:
        inspect.signature(function).bind_partial(context=context)
    except TypeError:
        raise TypeError(
            f"`{name}` must take the keyword `context`, since training was given one. Write it as "
            f"`{name}(key, model, inputs, labels, noise, *, context)`, and call the model as "
            "`model(noisy, context_rows)`."
        ) from None
    return functools.partial(function, context=context)
