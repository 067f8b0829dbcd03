"""What the bundled networks share."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._data.intake import Intake
from smoothjax._validation import Numbers


class Network(nnx.Module):
    """A module that remembers its settings, so that a checkpoint can build it again."""

    intake: Intake | None  # Set only on a network that was loaded.

    def _remember(self, arguments: dict[str, Any]) -> None:
        """Keeps the constructor's arguments, but not those that are saved as arrays."""
        names = inspect.signature(type(self).__init__).parameters
        kept = (name for name in names if name not in ("self", "rngs", "mean", "std"))
        self.settings = tuple((name, _plain(name, arguments[name])) for name in kept)


def _plain(name: str, value: Any) -> Any:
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
        mean, std = (jnp.broadcast_to(part[...], x.shape) for part in (self.mean, self.std))
        return (x - mean) * (1 / std)


def dense(inputs: int, outputs: int, dtype: DTypeLike | None, rngs: nnx.Rngs) -> nnx.Linear:
    """A dense layer whose sums stay in float32 or wider.

    Before JAX 0.12, a CPU uses its bfloat16 instructions only for such a product.
    """
    sums = None if dtype is None else jnp.promote_types(dtype, jnp.float32)
    return nnx.Linear(inputs, outputs, dtype=dtype, preferred_element_type=sums, rngs=rngs)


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
        self.query, self.key, self.value, self.out = (
            nnx.Linear(width, width, dtype=dtype, rngs=rngs) for _ in range(4)
        )
        self.heads, self.dtype = heads, jnp.dtype(dtype or "float32")

    def __call__(self, x: jax.Array) -> jax.Array:
        size = x.shape[-1] // self.heads
        query, key, value = (
            layer(x).astype(self.dtype).reshape(*x.shape[:2], self.heads, size).swapaxes(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        scores = jnp.matmul(query, key.mT, preferred_element_type=jnp.float32)
        weights = nnx.softmax(scores / math.sqrt(size)).astype(self.dtype)
        mixed = jnp.matmul(weights, value, preferred_element_type=jnp.float32)
        return self.out(mixed.swapaxes(1, 2).reshape(x.shape))


def variables(model: nnx.Module) -> dict[str, Any]:
    """The model's own variables, by names such as `layers.0.kernel`."""
    nodes = nnx.iter_graph(model)
    return {".".join(map(str, path)): x for path, x in nodes if isinstance(x, nnx.Variable)}


def check_pixels(x: jax.Array) -> None:
    """Refuses 8-bit images, which a pretrained network would silently misread."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"This model takes pixels from 0 to 1, not {x.dtype}. Divide them by 255.")


def check_shape(x: jax.Array, shape: Sequence[int | None]) -> None:
    """Requires a batch of inputs of this shape, where None stands for any size."""
    if len(x.shape) != len(shape) + 1 or any(
        wanted not in (None, size) for wanted, size in zip(shape, x.shape[1:], strict=True)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"This model takes inputs shaped [batch, {wanted}], not {x.shape}.")
