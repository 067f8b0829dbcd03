"""A multilayer perceptron, which normalises each feature by itself, as a table needs."""

import math
from collections.abc import Sequence

import jax
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._networks.network import Network, Normalize, dense_layers
from smoothjax._validation import Numbers


class MLP(Network):
    """Dense layers with ReLU, on flattened inputs.

    Args:
        input_shape: The shape of one input, or its number of features.
        num_classes: The number of logits.
        hidden: The widths of the hidden layers.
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
        mean: Numbers = 0.0,
        std: Numbers = 1.0,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self._remember(locals())
        shape = tuple(input_shape) if isinstance(input_shape, Sequence) else (input_shape,)
        self.normalize = Normalize(mean, std, shape)
        self.layers = dense_layers([math.prod(shape), *hidden, num_classes], dtype, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.normalize(x.reshape(len(x), *self.normalize.mean.shape))
        x = x.reshape(len(x), self.normalize.mean.size)
        for layer in self.layers[:-1]:
            x = nnx.relu(layer(x))
        return self.layers[-1](x)
