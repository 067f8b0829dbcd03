"""A multilayer perceptron, which normalises each feature by itself, as a table needs.

It spreads the code of a categorical feature over an entry for each category, of which one is 1.
That happens after the noise, so the inputs keep one feature for each column of their table.
"""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._networks.network import Network, Normalize, dense_layers
from smoothjax._validation import Context, Numbers


class MLP(Network):
    """Dense layers with ReLU, on flattened inputs.

    Args:
        input_shape: The shape of one input, or its number of features.
        num_classes: The number of logits.
        hidden: The widths of the hidden layers.
        categories: For each feature of a table, its number of categories, or 0 if it is numeric.
            A categorical feature holds a code from 0, and any other value stands for no category.
        context_size: The numbers in one input's context, if it is called as `model(x, context)`.
            The context's arrays are flattened, and join the features.
        mean: Subtracted from the noisy input: a scalar, or an array that broadcasts to one input.
        std: Divides the noisy input, like `mean`.
        dtype: The type to multiply in, such as `jnp.bfloat16`. Weights and logits stay in float32.
        rngs: The random keys that initialise the weights.
    """

    def __init__(
        self,
        input_shape: int | Sequence[int],
        num_classes: int,
        *,
        hidden: Sequence[int] = (256, 256),
        categories: Sequence[int] = (),
        context_size: int = 0,
        mean: Numbers = 0.0,
        std: Numbers = 1.0,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self._remember(locals())
        shape = tuple(input_shape) if isinstance(input_shape, Sequence) else (input_shape,)
        if len(categories) and (shape != (len(categories),) or min(categories) < 0):
            raise ValueError(
                f"`categories` must have a count for each feature of a table, but is {categories} "
                f"for inputs of shape {shape}."
            )
        # These two are kept only if they are used, since `load` would miss them in older files.
        self.settings = tuple(
            (name, value)
            for name, value in self.settings
            if value or name not in ("categories", "context_size")
        )
        self.normalize = Normalize(mean, std, shape)
        if context_size:
            self.normalize_context = Normalize(0.0, 1.0, (context_size,))
        width = math.prod(shape) + sum(count - 1 for count in categories if count) + context_size
        self.layers = dense_layers([width, *hidden, num_classes], dtype, rngs)

    def __call__(self, x: jax.Array, context: Context = None) -> jax.Array:
        given = x.reshape(len(x), *self.normalize.mean.shape)
        x = self.normalize(given).reshape(len(x), self.normalize.mean.size)
        settings = dict(self.settings)
        if "categories" in settings:
            x = _with_categories(x, given, settings["categories"])
        if "context_size" in settings:
            flat = _of_size(context, settings["context_size"])
            x = jnp.concatenate([x, self.normalize_context(flat)], 1)
        elif context is not None:
            raise TypeError("This MLP was built without a `context_size`, so it takes no context.")
        for layer in self.layers[:-1]:
            x = nnx.relu(layer(x))
        return self.layers[-1](x)


def flat_context(context: Context) -> jax.Array:
    """The arrays of a context side by side, as `[batch, numbers]` in float32."""
    arrays = [jnp.asarray(array, jnp.float32) for array in jax.tree.leaves(context)]
    flat = [array.reshape(len(array), math.prod(array.shape[1:])) for array in arrays]
    return jnp.concatenate(flat, 1)


def _of_size(context: Context, size: int) -> jax.Array:
    flat = flat_context(context) if jax.tree.leaves(context) else None
    if flat is None or flat.shape[1] != size:
        found = "none" if flat is None else flat.shape[1]
        raise ValueError(
            f"This MLP takes a context with {size} numbers for each input, but got {found}. In "
            "Python, pass `context=` as it was passed in training."
        )
    return flat


def _with_categories(normalised: jax.Array, given: jax.Array, counts: Sequence[int]) -> jax.Array:
    """The numeric features as they were normalised, and each code spread over its categories."""
    parts = []
    start = 0
    # Neighbouring numeric features are one slice, which keeps the program of a wide table short.
    for count, group in itertools.groupby(counts):
        end = start + len(list(group))
        if count:
            codes = jnp.arange(count, dtype=given.dtype)
            is_category = given[:, start:end, None] == codes[None, None]
            parts.append(is_category.reshape(len(given), (end - start) * count))
        else:
            parts.append(normalised[:, start:end])
        start = end
    return jnp.concatenate([part.astype(normalised.dtype) for part in parts], 1)
