"""What the bundled networks share: remembered settings, normalisation, layers and checks.

Logs know a model by its operations, and a key decides its first weights by the order of its layers.
So neither may change in a network that has been released.
"""

import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._data.intake import Intake
from smoothjax._validation import Numbers


class Network(nnx.Module):
    """A module that remembers its settings, so that a checkpoint can build it again.

    Attributes:
        settings: The constructor's arguments, as pairs of a name and a value.
        intake: How its inputs are read. Only a network that was trained or loaded has it.
    """

    intake: Intake | None

    def _remember(self, arguments: dict[str, Any]) -> None:
        """Keeps the constructor's arguments, but not those that are saved as arrays."""
        names = inspect.signature(type(self).__init__).parameters
        kept = (name for name in names if name not in ("self", "rngs", "mean", "std"))
        self.settings = tuple((name, plain_setting(name, arguments[name])) for name in kept)


def plain_setting(name: str, value: Any) -> Any:
    """The value in a form that is hashable, and that JSON can hold."""
    if name == "dtype":
        return None if value is None else jnp.dtype(value).name
    if isinstance(value, Sequence | np.ndarray):
        return tuple(int(size) for size in value)
    return value.item() if isinstance(value, np.generic) else value


class Statistic(nnx.Variable):
    """A fixed array of a model: saved with it, but not trained."""


class Normalize(nnx.Module):
    """Computes `(x - mean) / std`. It is part of the model, so that it comes after the noise."""

    def __init__(self, mean: Numbers, std: Numbers, shape: Sequence[int]) -> None:
        if not np.all(np.asarray(std) > 0):
            raise ValueError(f"`std` must be positive, but is {std}. Use 1 for a constant feature.")
        self.mean = Statistic(jnp.array(np.broadcast_to(np.asarray(mean, np.float32), shape)))
        self.std = Statistic(jnp.array(np.broadcast_to(np.asarray(std, np.float32), shape)))

    def __call__(self, x: jax.Array) -> jax.Array:
        # Explicit, so that it also runs where JAX is set to refuse broadcasting between ranks.
        mean = jnp.broadcast_to(self.mean[...], x.shape)
        std = jnp.broadcast_to(self.std[...], x.shape)
        return (x - mean) * (1 / std)


def dense(inputs: int, outputs: int, dtype: DTypeLike | None, rngs: nnx.Rngs) -> nnx.Linear:
    """A dense layer whose sums stay in float32 or wider.

    Before JAX 0.12, a CPU uses its bfloat16 instructions only for such a product.
    """
    sums = None if dtype is None else jnp.promote_types(dtype, jnp.float32)
    return nnx.Linear(inputs, outputs, dtype=dtype, preferred_element_type=sums, rngs=rngs)


def dense_layers(widths: Sequence[int], dtype: DTypeLike | None, rngs: nnx.Rngs) -> nnx.List:
    """A dense layer from each width to the next."""
    pairs = itertools.pairwise(widths)
    return nnx.List(dense(inputs, outputs, dtype, rngs) for inputs, outputs in pairs)


def with_mirror_image(logits_of: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """The mean of the logits of images and of their mirror images."""
    return (logits_of(x) + logits_of(x[:, :, ::-1])) / 2


def count_patches(side: int, patch: int, stride: int) -> int:
    """How many patches it takes to cover a side. The last may reach past its end."""
    return max(math.ceil((side - patch) / stride), 0) + 1


def as_matrix(initializer: nnx.Initializer) -> nnx.Initializer:
    """Draws the same kernel as a matrix. With four axes, a CPU takes seconds to compile a draw."""

    def draw(key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
        return initializer(key, (math.prod(shape[:-1]), shape[-1]), dtype).reshape(shape)

    return draw


class Attention(nnx.Module):
    """Mixes tokens shaped `[batch, tokens, width]` (Vaswani et al., 2017)."""

    def __init__(self, width: int, heads: int, dtype: DTypeLike | None, rngs: nnx.Rngs) -> None:
        if heads < 1 or width % heads:
            raise ValueError(f"A width of {width} cannot be split between {heads} heads.")
        self.query = nnx.Linear(width, width, dtype=dtype, rngs=rngs)
        self.key = nnx.Linear(width, width, dtype=dtype, rngs=rngs)
        self.value = nnx.Linear(width, width, dtype=dtype, rngs=rngs)
        self.out = nnx.Linear(width, width, dtype=dtype, rngs=rngs)
        self.heads = heads
        self.dtype = jnp.dtype(dtype or "float32")

    def __call__(self, x: jax.Array) -> jax.Array:
        batch, tokens, width = x.shape
        size = width // self.heads

        def by_head(projected: jax.Array) -> jax.Array:
            split = projected.astype(self.dtype).reshape(batch, tokens, self.heads, size)
            return split.swapaxes(1, 2)

        query = by_head(self.query(x))
        key = by_head(self.key(x))
        value = by_head(self.value(x))
        # The sums and the softmax stay in float32, whatever type is multiplied.
        affinities = jnp.matmul(query, key.mT, preferred_element_type=jnp.float32)
        weights = nnx.softmax(affinities / math.sqrt(size)).astype(self.dtype)
        mixed = jnp.matmul(weights, value, preferred_element_type=jnp.float32)
        return self.out(mixed.swapaxes(1, 2).reshape(x.shape))


def variables(model: nnx.Module) -> dict[str, Any]:
    """The model's own variables, by names such as `layers.0.kernel`."""
    return {
        ".".join(map(str, path)): node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Variable)
    }


def check_pixels(x: jax.Array) -> None:
    """Refuses 8-bit images, which a pretrained network would silently misread."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"This model takes pixels from 0 to 1, not {x.dtype}. Divide them by 255.")


def check_shape(x: jax.Array, shape: Sequence[int | None]) -> None:
    """Requires a batch of inputs of this shape, where None stands for any size."""
    fits = len(x.shape) == len(shape) + 1 and all(
        wanted in (None, size) for wanted, size in zip(shape, x.shape[1:], strict=True)
    )
    if not fits:
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"This model takes inputs shaped [batch, {wanted}], not {x.shape}.")
