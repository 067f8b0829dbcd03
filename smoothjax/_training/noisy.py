"""Random copies of inputs, noisy or moved, and a model's logits on them, with gradients."""

import functools
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from smoothjax._backend.differentiable import run_as_it_is, run_frozen
from smoothjax._data.intake import admitted
from smoothjax._derivatives import without_gradient
from smoothjax._noise.base import Noise, Shape, check_noise, is_added
from smoothjax._pooling import pool, pooled_shape, split_pooling
from smoothjax._program.modules import Model
from smoothjax._sampling.keys import Phase, fold_in, input_keys, keyed_noise, phase_keys
from smoothjax._sampling.tally import AnyVotes
from smoothjax._validation import Context, check_context, check_count, check_inputs


def noisy_logits(
    key: jax.Array,
    model: Model,
    inputs: ArrayLike,
    noise: Noise,
    *,
    num_samples: int,
    context: Context = None,
) -> jax.Array:
    """The logits of `num_samples` noisy copies of each input: `[batch, samples, classes]`.

    The model is called once, on one flat batch, in whatever mode it is in, so BatchNorm and
    Dropout work as in any training step. Gradients reach the weights, the inputs and the scale of
    the noise. The same key gives the noise that `attack` and `boundary_shift` use, and never the
    noise of `certify`. A segmentation model gives `[batch, samples, ...pixels, classes]`.

    With `context`, a pytree of arrays with a row for each input, the model is called as
    `model(noisy, context_rows)`. Each copy has the context of its input, without noise.

    Examples:
        >>> model, x = lambda x: x @ jnp.ones((5, 3)), jnp.zeros((2, 5))
        >>> sj.noisy_logits(jax.random.key(0), model, x, sj.Gaussian(0.5), num_samples=4).shape
        (2, 4, 3)
    """
    check_noise(noise)
    batch = check_inputs(admitted(model, inputs), integers=noise.accepts_integer_inputs)
    return Noised.of(key, model, batch, noise, num_samples, context).logits(batch)


def crop_and_flip(
    key: jax.Array, images: ArrayLike, *, padding: int = 4, flip: bool = True, share: float = 1.0
) -> jax.Array:
    """Moves each image by a few pixels and mirrors half of them. Pass it as `augment`.

    Args:
        key: One key. Each image gets its own move.
        images: Shaped `[batch, height, width, channels]`.
        padding: The longest move along each axis. The pixels at the edge fill the gap, since a
            black border is something that test images never have.
        flip: Whether to mirror left and right. Turn it off for digits and text.
        share: The share of the images that are changed. A small one suits centred images.
    """
    batch, most = jnp.asarray(images), check_count("padding", padding, minimum=0)
    if batch.ndim != 4 or (batch.shape[1] in (1, 3) and batch.shape[3] > 4):
        raise ValueError(
            f"`images` must be shaped [batch, height, width, channels], not {batch.shape}. For "
            "channels first, use `jnp.moveaxis` before and after."
        )
    _, height, width, channels = batch.shape

    def change(key: jax.Array, image: jax.Array) -> jax.Array:
        crop_key, flip_key = jax.random.split(key)
        start = functools.partial(jax.random.randint, shape=(), minval=0, maxval=2 * most + 1)
        down, right, _ = jax.vmap(start)(jax.random.split(crop_key, 3)) - most
        rows = jnp.clip(jnp.arange(height) + down, 0, height - 1)
        columns = jnp.clip(jnp.arange(width) + right, 0, width - 1)
        columns = jnp.where(flip & jax.random.bernoulli(flip_key), columns[::-1], columns)
        # One gather is several times as fast as padding, slicing and reversing.
        pixels = image.reshape(height * width, channels).at[rows[:, None] * width + columns[None]]
        return pixels.get(mode="promise_in_bounds", wrap_negative_indices=False)

    if not 0 <= share <= 1:
        raise ValueError(f"`share` must be from 0 to 1, not {share}.")
    changed = jax.vmap(change)(jax.random.split(key, len(batch)), batch)
    if share == 1:
        return changed
    chosen = jax.random.bernoulli(jax.random.fold_in(key, len(batch)), share, (len(batch), 1, 1, 1))
    return jnp.where(chosen, changed, batch)


class Noised(NamedTuple):
    """A model with the noise of one key, which is drawn after any pooling that it starts with."""

    side: int
    rest: Model
    noise: Noise
    drawn: jax.Array
    context: Context
    is_frozen: bool = False

    @classmethod
    def of(
        cls,
        key: jax.Array,
        model: Model,
        inputs: jax.Array,
        noise: Noise,
        num_samples: int,
        context: Context,
    ) -> Self:
        check_noise(noise)
        noise.check_input_shape(inputs.shape[1:])
        keys, size = input_keys(key, len(inputs)), check_count("num_samples", num_samples)
        side, rest = split_pooling(model, noise, inputs.shape[1:])
        drawn = _draw(keys, noise, size, pooled_shape(inputs.shape, side)[1:])
        return cls(side, rest, noise, drawn, context)

    def frozen(self) -> Self:
        """The same in evaluation mode."""
        return self._replace(is_frozen=True)

    def logits(self, inputs: jax.Array) -> jax.Array:
        """`[batch, samples, classes]`, for the first inputs or for others of their shape."""
        copies = self.noise.add_to_inputs(pool(inputs, self.side)[:, None], self.drawn)
        logits = logits_of(self.rest, copies, self.context, frozen=self.is_frozen)
        if is_added(self.noise):
            return logits
        message = (
            f"The noisy copies of {type(self.noise).__name__} jump as its "
            f"`{self.noise.scale_field_name}` changes, so they have no gradient in it. Compare "
            "several values instead."
        )
        return without_gradient(logits, self.noise, message)


def noisy_copies(
    key: jax.Array, inputs: ArrayLike, noise: Noise, num_samples: int, model: Model = jnp.asarray
) -> jax.Array:
    """The whole copies, `[batch, samples, ...]`, on which `noisy_logits` runs this model."""
    check_noise(noise)
    batch = check_inputs(inputs, integers=noise.accepts_integer_inputs)
    noised = Noised.of(key, model, batch, noise, num_samples, None)
    side, drawn = noised.side, noised.drawn
    if side > 1:  # Other noise fills in the detail that pooling drops.
        keys = fold_in(input_keys(key, len(batch)), np.uint32(1))
        detail = _draw(keys, noise, num_samples, batch.shape[1:])
        coarse, spread = jax.vjp(jax.vmap(functools.partial(pool, side=side)), detail)
        drawn = detail + spread(drawn - coarse)[0]
    return noise.add_to_inputs(batch[:, None], drawn)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _draw(keys: jax.Array, noise: Noise, num_samples: int, shape: Shape) -> jax.Array:
    samples = jnp.arange(num_samples, dtype=jnp.uint32)
    draw = jax.vmap(lambda words: keyed_noise(noise, words, samples, shape))
    # Fused with a sum over the few channels of an image, the cipher would not be vectorised.
    drawn = jax.lax.optimization_barrier(draw(phase_keys(keys, Phase.TRAIN)))
    return drawn.reshape(len(keys), num_samples, *shape)


def logits_of(
    model: Model, copies: jax.Array, context: Context, *, frozen: bool = False
) -> jax.Array:
    """Calls the model on `[batch, samples, ...]`, with context that is `[batch, ...]`."""
    rows = math.prod(copies.shape[:2])

    def for_each_copy(array: jax.Array) -> jax.Array:
        repeated = jnp.broadcast_to(array[:, None], (*copies.shape[:2], *array.shape[1:]))
        return repeated.reshape(rows, *array.shape[1:])

    context = jax.tree.map(for_each_copy, check_context(context, len(copies)))
    run = run_frozen if frozen else run_as_it_is
    logits = run(model, copies.reshape(rows, *copies.shape[2:]), context)
    AnyVotes().check(jnp.shape(logits), rows)
    return logits.reshape(*copies.shape[:2], *logits.shape[1:])


def frozen_logits(model: Model, copies: jax.Array, context: Context) -> jax.Array:
    """In evaluation mode. Under `jax.grad`, Flax lets only such a new copy draw from its `Rngs`."""
    return logits_of(model, copies, context, frozen=True)
