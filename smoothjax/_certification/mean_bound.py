"""The result of `certify_mean`.

It keeps the scores of each output's histogram, from which it gives the bounds at any other radius
without a new sample.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from smoothjax._bounds.histogram import LowerTail
from smoothjax._bounds.shift import Interval
from smoothjax._display import counted, format_radius, preview_html, preview_text
from smoothjax._pytree import Pytree
from smoothjax._validation import Numbers, as_float, check_positive, is_traced


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class MeanBound(Pytree):
    """What `certify_mean` returns: a pytree whose leaves have an entry for each input.

    All but `reason` are shaped like the model's outputs. The bounds at every radius, and the radii
    for every threshold, hold together, so you may choose among them after seeing them.

    Attributes:
        lower: The smoothed mean is at least this, everywhere within the radius of the call.
        upper: It is at most this.
        mean: An estimate of it at the input itself, and no bound. It is the mean of the samples
            that were within `bounds`, and is accurate to half the width of a bin. It is NaN if
            there were no such samples.
        num_outside: The samples whose output was outside `bounds`.
        num_nan: Those whose output was NaN.
        reason: For each input, the number of a `Reason`. It is 0 unless something was wrong, and
            the result is then only `bounds` itself.
    """

    lower: jax.Array
    upper: jax.Array
    mean: jax.Array
    num_outside: jax.Array
    num_nan: jax.Array
    reason: jax.Array
    _of_output: LowerTail
    _of_negative: LowerTail

    def at(self, radius: Numbers) -> Interval:
        """The bounds within another radius. For a list of radii, they gain a first axis."""
        check_positive("radius", radius, or_zero=True)
        radii = as_float(radius).astype(jnp.float32)
        return _intervals(self._of_output, self._of_negative, radii)

    def radius_above(self, threshold: ArrayLike) -> jax.Array:
        """The largest radius within which each mean is certified to stay above the threshold.

        It rounds down. It is 0 where that cannot be certified even at the input itself, and has no
        gradient there: to train such inputs, raise `lower`. It is infinite for a threshold below
        `bounds`.

        Args:
            threshold: A number, or an array that broadcasts to the shape of `lower`.
        """
        return self._of_output.radius_above(self._checked(threshold))

    def radius_below(self, threshold: ArrayLike) -> jax.Array:
        """Like `radius_above`, for each mean to stay below the threshold."""
        return self._of_negative.radius_above(-self._checked(threshold))

    def _checked(self, threshold: ArrayLike) -> jax.Array:
        if not is_traced(threshold) and np.isnan(np.asarray(threshold, float)).any():
            raise ValueError("`threshold` must be a number, not NaN.")
        array = as_float(threshold).astype(jnp.float32)
        try:
            return jnp.broadcast_to(array, self.lower.shape)
        except ValueError:
            raise ValueError(
                f"`threshold` has shape {array.shape}, which does not broadcast to that of the "
                f"outputs, {self.lower.shape}. For several thresholds, use `jax.vmap`."
            ) from None

    def __repr__(self) -> str:
        if not self._displayable():
            return f"MeanBound(lower={self.lower!r}, upper={self.upper!r}, ...)"
        return preview_text(*self._preview())

    def _repr_html_(self) -> str | None:
        return preview_html(*self._preview()) if self._displayable() else None

    def _displayable(self) -> bool:
        """As a pytree, it may also hold tracers, shapes, or whatever `jax.tree.map` has made."""
        are_arrays = all(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(self))
        return are_arrays and not is_traced(self) and np.ndim(self.reason) == 1

    def _preview(self) -> tuple[str, list[str], int, Callable[[int], list[object]]]:
        lower, mean, upper, outside, nans = jax.device_get(
            (self.lower, self.mean, self.upper, self.num_outside, self.num_nan)
        )
        outputs = counted(math.prod(lower.shape[1:]), "output")
        title = f"Bounds on the mean of {outputs}, for {counted(len(lower), 'input')}"

        def row(number: int) -> list[object]:
            place = np.unravel_index(number, lower.shape)
            # `format_radius` rounds down, so the upper bound goes through its negative.
            rounded_up = -float(format_radius(-upper[place]))
            figures = [format_radius(lower[place]), f"{mean[place]:.4g}", f"{rounded_up:zg}"]
            return [", ".join(map(str, place)), *figures, outside[place], nans[place]]

        first = "input" if lower.ndim == 1 else "input, output"
        return title, [first, "lower", "mean", "upper", "outside", "NaN"], lower.size, row


@jax.jit
def _intervals(of_output: LowerTail, of_negative: LowerTail, radii: jax.Array) -> Interval:
    """The bounds at each of the radii, whose axes come first."""
    shape = radii.shape + of_output.start.shape
    # One radius at a time, since each takes as much memory as the histograms.
    found = jax.lax.map(lambda radius: within(of_output, of_negative, radius), radii.ravel())
    return jax.tree.map(lambda side: side.reshape(shape), found)


def within(of_output: LowerTail, of_negative: LowerTail, radius: jax.Array) -> Interval:
    """Both bounds at one radius."""
    return Interval(of_output.least_mean(radius), -of_negative.least_mean(radius))
