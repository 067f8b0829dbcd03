"""Certified bounds on the quantiles of a real-valued model.

Within a radius, the quantile Phi(z) stays between the quantiles Phi(z +- radius / sigma) at the
input itself. The engine keeps every output, and the binomial bound says which of them, in sorted
order, lie beyond those two with confidence.
"""

import dataclasses
import math
from statistics import NormalDist

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import ArrayLike

from smoothjax._backend.memory import Room
from smoothjax._bounds.binomial import check_alpha, largest_failing_count, lower_score
from smoothjax._bounds.elementary import divide
from smoothjax._bounds.shift import Interval
from smoothjax._data.matching import in_model_order
from smoothjax._noise.base import Noise, Shape
from smoothjax._noise.by_feature import smallest_scale
from smoothjax._noise.gaussian import check_gaussian
from smoothjax._planning.asking import ask
from smoothjax._program.modules import Model
from smoothjax._sampling.keys import Phase
from smoothjax._sampling.question import Findings, Question, Stretches
from smoothjax._sampling.tally import Outputs
from smoothjax._validation import (
    Context,
    as_float,
    check_count,
    check_inputs,
    check_radius,
)


def certify_quantile(
    key: jax.Array,
    fn: Model,
    inputs: ArrayLike,
    noise: Noise,
    *,
    radius: ArrayLike,
    context: Context = None,
    quantile: float = 0.5,
    num_samples: int = 10_000,
    alpha: float = 0.001,
    batch_size: int | None = None,
    share_noise: bool = False,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> Interval:
    """Bounds a quantile of `fn` under noise, everywhere within an l2 radius (Chiang et al., 2020).

    Unlike `certify`, it keeps every output: it needs `4 * inputs * num_samples * outputs` bytes on
    each device, and up to three times that while it sorts. If the device has less than that in all,
    the call is refused. Under `jit` it only warns, since the compiled code may be meant for another
    machine.

    Guarantee:
        For each input and each output separately, with probability at least `1 - alpha`, the
        interval holds the quantile at every point within `radius`. For all outputs together,
        divide `alpha` by their number. A side is infinite where the samples are too few for it.
        A NaN output counts against both sides. An input that is not finite gets infinite sides.
        Sides of 2^24 or more move outwards by one float32, since integers are rounded there.

    Args:
        key: One key, or one for each input.
        fn: A function from `[batch, ...]` to real values `[batch]` or `[batch, ...]` that treats
            rows independently.
        inputs: Floating-point inputs with a leading batch axis.
        noise: A `Gaussian`.
        radius: The l2 radius, a scalar.
        context: As in `certify`.
        quantile: Which quantile to bound. By default, the median.
        num_samples: The samples for each input.
        alpha: The probability that an interval is wrong.
        batch_size: As in `certify`.
        share_noise: As in `certify`.
        mesh: As in `certify`.
        progress: As in `certify`.

    Returns:
        Lower and upper bounds, each shaped like `fn(inputs)`.

    Examples:
        >>> x, noise = jnp.array([3.0]), sj.Gaussian(0.5)
        >>> band = sj.certify_quantile(jax.random.key(0), lambda x: 2 * x, x, noise, radius=0.5)
        >>> print(f"{band.lower[0]:.0f} {band.upper[0]:.0f}")
        5 7
    """
    check_gaussian(noise, "`certify_quantile`")
    check_radius(radius)
    if not 0 < quantile < 1:
        raise ValueError(f"`quantile` must be strictly between 0 and 1, not {quantile}.")
    num_samples = check_count("num_samples", num_samples)
    level = check_alpha(alpha, 0.5) / 2  # For each side of the interval.
    stretches = Stretches.of(Phase.QUANTILE, [num_samples])
    inputs = in_model_order(fn, inputs)
    tally = _Sorted(num_samples, Room.of(check_inputs(inputs), mesh))
    question = _Quantile(stretches, tally, as_float(radius), NormalDist().inv_cdf(quantile), level)
    return ask(
        question,
        key,
        fn,
        inputs,
        noise,
        context=context,
        batch_size=batch_size,
        share_noise=share_noise,
        mesh=mesh,
        progress=progress,
    )


@dataclasses.dataclass(frozen=True)
class _Sorted(Outputs):
    """Outputs that must fit on a device while they are sorted."""

    room: Room

    def totals_type(self, output: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        one = super().totals_type(output)
        self.room.check(
            3 * one.size * one.dtype.itemsize,
            caller="`certify_quantile`",
            advice=(
                f"it keeps and sorts {self.room.num_inputs:,} inputs x {self.num_samples:,} "
                f"samples x {math.prod(one.shape[1:]):,} outputs. Pass fewer `inputs` in each "
                "call, lower `num_samples`, or let `fn` return fewer values."
            ),
        )
        return one


@dataclasses.dataclass(frozen=True)
class _Quantile(Question[Interval]):
    """The quantile is Phi(score)."""

    radius: jax.Array
    score: float
    level: float

    def answer(self, noise: Noise, shape: Shape, findings: Findings, faults: jax.Array) -> Interval:
        values = findings.totals  # [inputs, samples, ...outputs]
        is_valid = (faults == 0) & (self.radius >= 0)
        is_valid = is_valid.reshape(-1, *[1] * (values.ndim - 2))
        shift = divide(self.radius, smallest_scale(noise))
        # A lower bound on the values is minus an upper bound on their negatives.
        lower = -jnp.where(is_valid, self._upper_bound(-values, shift - self.score), jnp.inf)
        upper = jnp.where(is_valid, self._upper_bound(values, shift + self.score), jnp.inf)
        return Interval(lower, upper)

    def _upper_bound(self, values: jax.Array, score: jax.Array) -> jax.Array:
        """The least order statistic that is, with confidence, above the quantile Phi(score)."""
        total = values.shape[1]

        def is_enough(count: jax.Array) -> jax.Array:
            return lower_score(count, total, self.level) >= score

        # Counted from 0, this is the place of the first order statistic that is enough.
        place = largest_failing_count(is_enough, total)
        ordered = jnp.sort(jnp.where(jnp.isnan(values), jnp.inf, values), axis=1, stable=False)
        bound = jnp.take(ordered, place, axis=1, mode="clip")
        if bound.dtype == jnp.float32:
            # From this size on, an integer output may have been rounded to the nearest float32.
            is_rounded = (jnp.abs(bound) >= 2**24) & jnp.isfinite(bound)
            next_up = jnp.nextafter(bound, jnp.full_like(bound, jnp.inf))
            bound = jnp.where(is_rounded, next_up, bound)
        return jnp.where(place < total, bound, jnp.inf)
