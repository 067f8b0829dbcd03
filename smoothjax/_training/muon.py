"""Muon (Jordan et al., 2024) for kernels of any rank.

Muon makes the update of a matrix orthogonal. Optax applies it only to arrays of two axes, and gives
all others to Adam, unless it is told how to read them as matrices.
"""

from typing import Any

import jax
import optax
from optax.contrib import MuonDimensionNumbers

_WEIGHT_DECAY = 0.03


def muon(schedule: optax.Schedule, *, takes_kernels: bool = True) -> optax.GradientTransformation:
    """Muon for matrices and kernels, and Adam for vectors.

    Args:
        takes_kernels: False leaves the kernels to Adam, as in a training that was begun that way.
    """
    return optax.contrib.muon(
        schedule,
        weight_decay=_WEIGHT_DECAY,
        muon_weight_dimension_numbers=_as_matrices if takes_kernels else None,
    )


def _as_matrices(weights: Any) -> Any:
    return jax.tree.map(_as_matrix, weights)


def _as_matrix(weight: jax.Array) -> MuonDimensionNumbers | None:
    """The axes of the matrix's rows and of its columns, or None for what is no matrix."""
    if weight.ndim == 2:
        return MuonDimensionNumbers()
    if sum(side > 1 for side in weight.shape) < 2:  # Such as a bias that is shaped to broadcast.
        return None
    axes = tuple(range(weight.ndim))
    # Flax has a kernel's outputs on its last axis, and Equinox on its first. Either way they
    # outnumber the few pixels at the other end.
    if weight.shape[-1] >= weight.shape[0]:
        return MuonDimensionNumbers(reduction_axis=axes[:-1], output_axis=axes[-1:])
    return MuonDimensionNumbers(reduction_axis=axes[1:], output_axis=axes[:1])
