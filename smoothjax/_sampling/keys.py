"""Keys and random bits.

The caller's key is only a seed. Bits come from Threefry-2x32 with 20 rounds (Salmon et al., 2011),
keyed by input and phase, with the counter (sample, feature). So a sample does not depend on
how the work is batched or split, nor on the key's implementation being safe under `vmap`. The
cipher is written out because JAX's own is a loop on CPU, which XLA cannot fuse.
"""

import enum
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from smoothjax._noise.base import Bits, Noise, Shape

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA  # The constant of the cipher's key schedule.
_PHASE_TAG = 0x534D4A58  # Keeps phase keys apart from all that `fold_in` and `split` derive.


class Phase(enum.IntEnum):
    """The uses of noise. Each has a stream of its own. The numbers must never change."""

    SELECT = 0
    ESTIMATE = 1
    PREDICT = 2
    QUANTILE = 3
    TRAIN = 4
    PROBE = 5
    CALIBRATE = 6
    SETS = 7
    VALIDATE = 8
    AUDIT = 9
    SHARES = 10
    COIN = 11
    QUANTIZE = 12
    MEAN = 13


def seed_words(key: jax.Array) -> jax.Array:
    """Reduces keys of any implementation to two uint32 words each: `[..., 2]`."""
    try:
        data = jax.random.key_data(key)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"`key` must be a JAX key, such as `jax.random.key(0)`, not {key!r}."
        ) from error
    return data if data.shape[-1] == 2 else _absorb(data)


def one_seed(key: jax.Array) -> jax.Array:
    """The two words of what must be a single key."""
    words = seed_words(key)
    if words.ndim != 1:
        raise ValueError(
            f"`key` must be one key here, but is an array of keys with shape {words.shape[:-1]}."
        )
    return words


def as_key(words: jax.Array) -> jax.Array:
    """The inverse of `seed_words`."""
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def input_keys(key: jax.Array, num_inputs: int, share_noise: bool = False) -> jax.Array:
    """The words of each input's key, from one key or from one for each input."""
    if share_noise:
        return jnp.broadcast_to(one_seed(key), (num_inputs, 2))
    words = seed_words(key)
    if words.ndim == 1:
        # NumPy's range compiles nothing, but cannot have a length that `jax.export` leaves open.
        numpy = jnp if jax.export.is_symbolic_dim(num_inputs) else np
        return fold_in(words, numpy.arange(num_inputs, dtype=np.uint32))
    if words.shape[:-1] != (num_inputs,):
        raise ValueError(
            f"`key` must be one key, or one for each of the {num_inputs} inputs, "
            f"but is an array of keys with shape {words.shape[:-1]}."
        )
    return words


@jax.jit
def fold_in(words: jax.Array, data: ArrayLike) -> jax.Array:
    """Derives a key for each entry of `data`, as `jax.random.fold_in` does for Threefry keys."""
    return jnp.stack(_threefry(words, 0, data), axis=-1)


def phase_keys(words: jax.Array, phase: ArrayLike) -> jax.Array:
    """Derives the keys of one phase."""
    return jnp.stack(_threefry(words, _PHASE_TAG, phase), axis=-1)


def random_bits(words: jax.Array, samples: jax.Array, num_features: int) -> Bits:
    """The bits of some samples under one phase key: two arrays of `[samples, features]`."""
    return _threefry(words, samples[:, None], jnp.arange(num_features, dtype=jnp.uint32)[None])


def keyed_noise(noise: Noise, words: jax.Array, samples: jax.Array, shape: Shape) -> jax.Array:
    """The noise of numbered samples for inputs of this shape, as `[samples, features]`.

    Args:
        words: One phase key for all the samples, or one for each.
    """
    bits = random_bits(words[..., None, :], samples, math.prod(shape))
    return noise.for_flat_inputs(shape).draw(bits)


@jax.jit
def bound_to(words: jax.Array, inputs: jax.Array) -> jax.Array:
    """Derives from each input's key and its values a key that no other input shares."""
    values = inputs.reshape(len(inputs), math.prod(inputs.shape[1:])).astype(jnp.float32)
    features = jnp.arange(values.shape[1], dtype=jnp.uint32)[None]
    hashes = _threefry(words[:, None], jax.lax.bitcast_convert_type(values, jnp.uint32), features)
    return jnp.stack([part.sum(1, dtype=jnp.uint32) for part in hashes], axis=-1)


@jax.jit
def _absorb(data: jax.Array) -> jax.Array:
    """Two words that depend on every word of a longer key."""
    words = jnp.zeros((*data.shape[:-1], 2), jnp.uint32)
    for position in range(data.shape[-1]):
        words = fold_in(words, data[..., position])
    return words


def _threefry(words: jax.Array, high: ArrayLike, low: ArrayLike) -> Bits:
    """Encrypts the counter `(high, low)` under the key `words`. All three broadcast."""
    parts = [jnp.asarray(part) for part in (high, low, words[..., 0], words[..., 1])]
    left, right, key_0, key_1 = jnp.broadcast_arrays(*(part.astype(jnp.uint32) for part in parts))
    subkeys = (key_0, key_1, key_0 ^ key_1 ^ _PARITY)
    left = left + key_0
    right = right + key_1
    for step in range(20):
        rotation = _ROTATIONS[step % 8]
        left = left + right
        right = ((right << rotation) | (right >> (32 - rotation))) ^ left
        if step % 4 == 3:  # The key goes in again after every fourth step.
            injection = step // 4 + 1
            left = left + subkeys[injection % 3]
            right = right + subkeys[(injection + 1) % 3] + injection
    return left, right
