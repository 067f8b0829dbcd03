"""The two optimisers that a `Recipe` can name, and their schedule.

Muon (Jordan et al., 2024) makes the update of a matrix orthogonal. Optax applies it only to arrays
of two axes, and gives all others to Adam, unless it is told how to read them as matrices.
"""

from collections.abc import Callable
from typing import Any

import jax
import optax
from optax.contrib import MuonDimensionNumbers

ScheduleOfPeak = Callable[[float], optax.Schedule]


def schedule(peak: float, steps: int, held: int) -> optax.Schedule:
    """Rises from a tenth of the peak over a twentieth of the steps, and then falls to 0.

    Args:
        held: It stays at the peak until this step.
    """
    warmup = steps // 20
    if held <= warmup:
        return optax.warmup_cosine_decay_schedule(peak / 10, peak, warmup, steps)
    rising = optax.linear_schedule(peak / 10, peak, max(warmup, 1))
    return optax.join_schedules([rising, optax.cosine_decay_schedule(peak, steps - held)], [held])


def adamw(
    schedule_of: ScheduleOfPeak, peak: float | None, weight_decay: float | None
) -> optax.GradientTransformation:
    """None stands for the default."""
    return optax.adamw(
        schedule_of(0.004 if peak is None else peak),
        weight_decay=0.05 if weight_decay is None else weight_decay,
    )


def muon(
    schedule_of: ScheduleOfPeak,
    peak: float | None,
    weight_decay: float | None,
    *,
    takes_kernels: bool = True,
) -> optax.GradientTransformation:
    """Muon for matrices and kernels, and Adam for vectors. None stands for the default.

    Args:
        takes_kernels: False leaves the kernels to Adam, as in a training that was begun that way.
    """
    return optax.contrib.muon(
        schedule_of(0.015 if peak is None else peak),
        weight_decay=0.03 if weight_decay is None else weight_decay,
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
