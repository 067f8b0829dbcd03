"""Random copies of inputs, noisy or moved, and a model's logits on them, with gradients."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from smoothjax._noise.base import Noise, check_noise
from smoothjax._program.modules import Model
from smoothjax._program.tracing import call_model
from smoothjax._sampling.keys import Phase, input_keys, keyed_noise, phase_keys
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
    return logits_of(model, noisy_copies(key, inputs, noise, num_samples), context)


def crop_and_flip(
    key: jax.Array, images: ArrayLike, *, padding: int = 4, flip: bool = True
) -> jax.Array:
    """Moves each image by a few pixels and mirrors half of them, with PIX. Pass it as `augment`.

    Args:
        key: One key. Each image gets its own move.
        images: Shaped `[batch, height, width, channels]`.
        padding: The longest move along each axis. The pixels at the edge fill the gap, since a
            black border is something that test images never have.
        flip: Whether to mirror left and right. Turn it off for digits and text.
    """
    import dm_pix

    batch, margin = jnp.asarray(images), 2 * check_count("padding", padding, minimum=0)
    if batch.ndim != 4 or (batch.shape[1] in (1, 3) and batch.shape[3] > 4):
        raise ValueError(
            f"`images` must be shaped [batch, height, width, channels], not {batch.shape}. For "
            "channels first, use `jnp.moveaxis` before and after."
        )
    _, height, width, _ = batch.shape

    def change(key: jax.Array, image: jax.Array) -> jax.Array:
        crop_key, flip_key = jax.random.split(key)
        padded = dm_pix.pad_to_size(image, height + margin, width + margin, mode="edge")
        moved = dm_pix.random_crop(crop_key, padded, image.shape)
        return jnp.asarray(dm_pix.random_flip_left_right(flip_key, moved) if flip else moved)

    return jax.vmap(change)(jax.random.split(key, len(batch)), batch)


def noisy_copies(key: jax.Array, inputs: ArrayLike, noise: Noise, num_samples: int) -> jax.Array:
    """The copies themselves: `[batch, samples, ...]`."""
    check_noise(noise)
    batch = check_inputs(inputs, integers=noise.accepts_integer_inputs)
    return add_noise(batch, noise, draw_noise(key, batch, noise, num_samples))


def draw_noise(key: jax.Array, inputs: jax.Array, noise: Noise, num_samples: int) -> jax.Array:
    """The noise alone."""
    check_noise(noise)
    noise.check_input_shape(inputs.shape[1:])
    keys, size = input_keys(key, len(inputs)), check_count("num_samples", num_samples)
    return _draw(keys, noise, size, inputs.shape[1:])


@functools.partial(jax.jit, static_argnums=(2, 3))
def _draw(keys: jax.Array, noise: Noise, num_samples: int, shape: tuple[int, ...]) -> jax.Array:
    samples = jnp.arange(num_samples, dtype=jnp.uint32)
    draw = jax.vmap(lambda words: keyed_noise(noise, words, samples, shape))
    return draw(phase_keys(keys, Phase.TRAIN)).reshape(len(keys), num_samples, *shape)


def add_noise(inputs: jax.Array, noise: Noise, drawn: jax.Array) -> jax.Array:
    """Adds what `draw_noise` returned."""
    return noise.add_to_inputs(inputs[:, None], drawn)


def logits_of(model: Model, copies: jax.Array, context: Context) -> jax.Array:
    """Calls the model on `[batch, samples, ...]`, with context that is `[batch, ...]`."""
    rows = math.prod(copies.shape[:2])

    def for_each_copy(array: jax.Array) -> jax.Array:
        repeated = jnp.broadcast_to(array[:, None], (*copies.shape[:2], *array.shape[1:]))
        return repeated.reshape(rows, *array.shape[1:])

    context = jax.tree.map(for_each_copy, check_context(context, len(copies)))
    logits = call_model(model, copies.reshape(rows, *copies.shape[2:]), context)
    AnyVotes().check(jnp.shape(logits), rows)
    return logits.reshape(*copies.shape[:2], *logits.shape[1:])
