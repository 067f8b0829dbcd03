"""Muon (Jordan et al., 2024) with its iteration in a type of choice.

Optax's iterates in float32. On a CPU with bfloat16 units, that costs more than the rest of a small
network's step.
"""

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

_QUINTIC = (3.4445, -4.775, 2.0315)


def muon(
    rate: optax.Schedule, weight_decay: float, dtype: DTypeLike
) -> optax.GradientTransformation:
    """Orthogonalises the momentum of matrices and kernels. All other weights get Adam."""
    matrices = optax.chain(
        optax.trace(0.95, nesterov=True),
        optax.stateless_with_tree_map(lambda update, _: _orthogonal(update, dtype)),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(rate),
    )
    return optax.partition(
        {True: matrices, False: optax.adam(rate)},
        lambda weights: jax.tree.map(lambda array: array.ndim >= 2, weights),
    )


def _orthogonal(update: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Brings the singular values near to 1."""
    matrix = update.reshape(-1, update.shape[-1])
    (rows, columns), (a, b, c) = matrix.shape, _QUINTIC
    x = (matrix / (jnp.linalg.norm(matrix) + 1e-12)).astype(dtype)
    for _ in range(5):
        if rows > columns:
            gram = jnp.einsum("ki,kj->ij", x, x)
            x = a * x + x @ (b * gram + c * (gram @ gram))
        else:
            gram = jnp.einsum("ik,jk->ij", x, x)
            x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x.astype(update.dtype).reshape(update.shape)
