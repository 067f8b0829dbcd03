"""Certified bounds on the mean of a bounded output.

The engine counts each output into a histogram, which `_bounds/histogram.py` turns into bounds. The
values come from those counts alone. Gradients are attached to them in one of two ways:

- *Through the model.* With fine bins, a bound is a weighted sum of the sorted outputs. So the
  backward pass runs the same samples again, looks up each one's weight by its column, and sends it
  back through the model (`pathwise.py`).
- *Through the noise.* The share of each column is differentiated as a share of votes is
  (`_sampling/slopes.py`), which needs no gradient of the model.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from smoothjax._backend.memory import Room
from smoothjax._bounds.binomial import check_alpha
from smoothjax._bounds.histogram import (
    MOST_BINS,
    LowerTail,
    finite,
    from_each_column_on,
    scores_of_counts,
    slopes_of_scores,
)
from smoothjax._certification.mean_bound import MeanBound, within
from smoothjax._certification.pathwise import Paths
from smoothjax._data.admitting import admitted
from smoothjax._derivatives import with_gradient_of, without_gradient, zeros_with_gradient
from smoothjax._devices.hosts import to_numpy
from smoothjax._noise.base import Noise, Shape, check_noise
from smoothjax._noise.correlated import CorrelatedGaussian
from smoothjax._noise.gaussian import Gaussian
from smoothjax._noise.quantized import QuantizedGaussian
from smoothjax._planning.asking import ask, make_batch
from smoothjax._program.modules import Model
from smoothjax._pytree import static_field
from smoothjax._sampling.keys import Phase
from smoothjax._sampling.noisy_rows import Batch
from smoothjax._sampling.question import (
    Findings,
    Question,
    Reason,
    Stretches,
    first_reason,
    slopes_of_shares,
)
from smoothjax._sampling.tally import Histogram, look_up
from smoothjax._sampling.voter import where_rows
from smoothjax._validation import (
    Context,
    Numbers,
    check_count,
    check_radius,
    is_traced,
    warn,
)

# The Gaussian shift bound holds for every set under these. A subclass may draw something else.
_FAMILIES = (Gaussian, CorrelatedGaussian, QuantizedGaussian)
_BYTES_PER_COLUMN = 32  # The counts and the scores of both sides, and the steps between them.
_LARGEST_BOUND = 1e30  # It keeps the range, and the number of bins over it, within float32.
_NOT_THROUGH_MODEL = (
    "The gradient of `certify_mean` goes through the model, which failed. If the model has no "
    "gradient, as behind a callback, pass `through_model=False`."
)


def certify_mean(
    key: jax.Array,
    model: Model,
    inputs: ArrayLike,
    noise: Noise,
    *,
    bounds: tuple[Numbers, Numbers],
    radius: ArrayLike,
    context: Context = None,
    num_samples: int = 100_000,
    alpha: float = 0.001,
    num_bins: int = 1024,
    through_model: bool = True,
    batch_size: int | None = None,
    share_noise: bool = False,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> MeanBound:
    """Bounds the mean of each output under noise, everywhere within an l2 radius.

    The output may be a confidence, a reward, a similarity or any other number within known bounds.
    Its *smoothed mean* at `x` is the mean of `model(x + noise)`. Only a histogram of each output is
    kept, so the memory does not grow with the samples. The result also gives the bounds at any
    other radius, and the radius within which a mean stays beyond a threshold.

    `jax.grad` of the result reaches the inputs, the noise, the radius and the model's weights, so
    a model can be trained for this bound. Certify what you have trained again, with another key.

    Guarantee:
        For each input and each output separately, with probability at least `1 - alpha`, the
        smoothed mean is from `lower` to `upper` at every point within `radius`, and the same holds
        for all other radii at once. For all outputs together, divide `alpha` by their number.

        The argument, for an output `s` in `[a, b]` and `m` bins, is this. With the edges
        `t_j = a + j (b - a) / m`, `s` is at least `a + (b - a) / m` times the number of edges that
        it reaches. The edges are fixed beforehand, so the samples that reach one are a binomial
        count. The bound of Clopper and Pearson at `alpha / 2m` gives `z_j <= Phi^-1(P(s >= t_j))`.
        By the Gaussian shift bound, that event keeps a probability of `Phi(z_j - r / sigma)` after
        any shift of length `r` or less. So the mean is at least
        `a + (b - a) / m * sum_j Phi(z_j - r / sigma)` (after Kumar et al., 2020). The upper bound
        is the same for `-s`. Nothing but those `2m` binomial bounds can fail, whatever the radius.

        An output that is NaN or outside `bounds` counts as `a` for the lower bound and as `b` for
        the upper. So the result holds whichever value within `bounds` you put in its place, as by
        clipping. It says nothing of the mean of outputs that are left outside, which no number of
        samples can bound. Such samples are counted in the result, with a warning outside JAX
        transformations. An input that is not finite gets `bounds` itself, as does a bad argument
        that is traced. Both sides round outwards. As in `certify`, a change of the context, or of
        a feature without noise, is not covered.

    Args:
        key: One key, or one for each input.
        model: A function from `[batch, ...]` to real values `[batch]` or `[batch, ...]` that
            treats rows independently.
        inputs: Floating-point inputs with a leading batch axis.
        noise: `Gaussian`, `CorrelatedGaussian` or `QuantizedGaussian`. The last covers only
            changes that stay on its grid.
        bounds: The least and the greatest value of an output, chosen without looking at these
            samples. Each is a number, or an array that broadcasts to the outputs of one input.
            They cannot be traced. Narrower ones give a tighter result.
        radius: The l2 radius, a scalar.
        context: As in `certify`.
        num_samples: The samples for each input.
        alpha: The probability that an output's bounds are wrong.
        num_bins: The bins of equal width between the bounds. Each side may lose the width of one.
            More bins each get less of `alpha`. For an output that is only ever one of the two
            bounds, such as a success or a failure, 1 is best.
        through_model: Whether a gradient goes through the model. It then misses any jump of the
            output. If false, it is estimated from the noise, as in `certify`. That needs no
            gradient of the model and sees jumps, but varies more, and reaches neither the weights
            nor a feature without noise.
        batch_size: As in `certify`.
        share_noise: As in `certify`.
        mesh: As in `certify`.
        progress: As in `certify`.

    Examples:
        >>> key, x, noise = jax.random.key(0), jnp.array([2.0]), sj.Gaussian(0.5)
        >>> bound = sj.certify_mean(key, jax.nn.sigmoid, x, noise, bounds=(0, 1), radius=0.5)
        >>> print(f"{bound.lower[0]:.1f} {bound.upper[0]:.1f} {bound.radius_above(0.75)[0]:.1f}")
        0.8 0.9 0.8
    """
    _check_family(noise)
    radius = check_radius(radius)
    num_samples = check_count("num_samples", num_samples)
    histogram = _histogram(bounds, num_bins)
    num_bounds = 2 * num_bins  # Each side has a binomial bound for each edge.
    level = check_alpha(alpha, 1 / num_bounds) / num_bounds
    inputs = admitted(model, inputs)
    batch = make_batch(key, inputs, context, noise, share_noise)

    found = ask(
        _Histograms(
            Stretches.of(Phase.MEAN, [num_samples]), histogram, Room.of(batch.inputs, mesh)
        ),
        key,
        model,
        inputs,
        noise,
        context=context,
        batch_size=batch_size,
        share_noise=share_noise,
        mesh=mesh,
        progress=progress,
    )

    if not is_traced(found.shares):
        gradients = _Gradients()
    elif through_model:
        paths = Paths(Phase.MEAN, num_samples, histogram, batch_size, mesh)
        gradients = _Gradients(drift=_drift(paths, histogram, model, batch, noise, found))
    else:
        gradients = _Gradients(shares=_within_bounds(found.shares))
    plan = _Plan(histogram, num_samples, level)
    bound = _mean_bound(plan, found.counts, found.faults, gradients, noise, radius)
    if not is_traced(bound.num_nan):
        _warn_of_lost_samples(bound)
    return bound


def _check_family(noise: Noise) -> None:
    check_noise(noise)
    if type(noise) not in _FAMILIES:
        raise TypeError(
            "`noise` must be a `Gaussian`, a `CorrelatedGaussian` or a `QuantizedGaussian` for "
            f"`certify_mean`, not {noise!r}. The guarantee rests on the Gaussian shift bound."
        )


def _histogram(bounds: tuple[Numbers, Numbers], num_bins: int) -> Histogram:
    """Checks the bounds, and widens each to the next float32 if it lies between two."""
    if check_count("num_bins", num_bins) > MOST_BINS:
        raise ValueError(f"`num_bins` must be at most {MOST_BINS:,}, not {num_bins:,}.")
    if is_traced(bounds):
        raise TypeError("`bounds` cannot be traced. Pass Python numbers or NumPy arrays.")
    try:
        # Under `jit`, even a concrete array of JAX's would be traced as it is taken apart.
        ends = [np.asarray(end, float) for end in jax.device_get(bounds)]
        low, high = np.broadcast_arrays(*ends)
    except (TypeError, ValueError):
        raise TypeError(
            "`bounds` must be the least and the greatest value of an output, such as `(0, 1)`, or "
            f"two arrays of the same shape, not {bounds!r}."
        ) from None
    is_finite = np.maximum(np.abs(low), np.abs(high)) <= _LARGEST_BOUND
    if not is_finite.all() or not (high - low >= 1 / _LARGEST_BOUND).all():
        raise ValueError(
            f"`bounds` must be finite, with the first below the second, but are {bounds!r}. Clip "
            "an output that has no bounds, or use `certify_quantile`."
        )

    def rounded_down(values: np.ndarray) -> np.ndarray:
        nearest = values.astype(np.float32)
        return np.where(nearest > values, np.nextafter(nearest, np.float32(-np.inf)), nearest)

    return Histogram(
        starts=tuple(rounded_down(low.ravel()).tolist()),
        ends=tuple((-rounded_down(-high.ravel())).tolist()),
        shape=low.shape,
        num_bins=int(num_bins),
    )


class _Counted(NamedTuple):
    """Each output's histogram.

    Attributes:
        shares: The counts over the number of samples. They have a gradient through the noise.
    """

    counts: jax.Array
    shares: jax.Array
    faults: jax.Array


@dataclasses.dataclass(frozen=True)
class _Histograms(Question[_Counted]):
    """Asks for the histograms."""

    tally: Histogram = static_field()
    room: Room = static_field()

    def check_output(self, shape: Shape, noise: Noise) -> None:
        try:
            self.tally.ends_for(shape)
        except ValueError:
            raise ValueError(
                f"`bounds` have shape {self.tally.shape}, which does not broadcast to that of the "
                f"outputs of one input, {shape}."
            ) from None
        outputs = math.prod(shape)
        self.room.check(
            _BYTES_PER_COLUMN * outputs * self.tally.num_columns,
            caller="`certify_mean`",
            advice=(
                f"it keeps {self.room.num_inputs:,} inputs x {outputs:,} outputs x "
                f"{self.tally.num_bins:,} bins. Pass fewer `inputs` in each call, lower "
                "`num_bins`, or let `model` return fewer values."
            ),
        )

    def answer(self, noise: Noise, shape: Shape, findings: Findings, faults: jax.Array) -> _Counted:
        counts = findings.totals
        # An input with a fault keeps only its count of NaN, which is the last.
        counts = where_rows(faults == 0, counts, counts.at[..., :-1].set(0))
        shares = counts.astype(jnp.float32) / self.stretches.total.astype(jnp.float32)
        return _Counted(counts, shares, faults)

    def slopes(self, noise: Noise, findings: Findings, cotangent: _Counted) -> jax.Array:
        return slopes_of_shares(findings.totals, self.stretches, cotangent.shares)


def _within_bounds(histograms: jax.Array) -> jax.Array:
    """All columns but the last two, which count the outputs outside the bounds and the NaN."""
    return histograms[..., :-2]


def _drift(
    paths: Paths, histogram: Histogram, model: Model, batch: Batch, noise: Noise, found: _Counted
) -> jax.Array:
    """For each column within bounds, a zero whose gradient is the mean of those of its samples."""
    counts = _within_bounds(found.counts)
    zeros = jnp.zeros_like(counts, jnp.float32)
    if not zeros.size:
        return zeros

    def weighted_outputs(cotangent: jax.Array) -> jax.Array:
        weights = paths.placed(_weights_of_samples(cotangent, counts))
        # An input with a fault has no weight, but its NaN would still reach the model's gradient.
        inputs = where_rows(found.faults == 0, batch.inputs, 0)

        def term(outputs: jax.Array, slots: jax.Array) -> jax.Array:
            if not jnp.issubdtype(outputs.dtype, jnp.floating):
                raise TypeError(f"Its outputs are {outputs.dtype}, and so only jump.")
            columns = histogram.read(jax.lax.stop_gradient(outputs), jnp.bool_(True))
            values = jnp.where(columns < counts.shape[-1], outputs.astype(jnp.float32), 0)
            weighted = look_up(weights, slots, columns) * values
            return weighted.reshape(len(slots), -1).sum(1)

        return paths.sum(term, model, batch._replace(inputs=inputs), noise).sum()

    try:
        return zeros_with_gradient(zeros, weighted_outputs, _NOT_THROUGH_MODEL)
    except (TypeError, ValueError) as error:
        # The bound itself needs no second pass, so this is an error only if a gradient is taken.
        return without_gradient(zeros, found.shares, f"{_NOT_THROUGH_MODEL} {error}")


def _weights_of_samples(cotangent: jax.Array, counts: jax.Array) -> jax.Array:
    """Divides each column's weight among its samples. Those that are not within bounds get 0."""
    weights = cotangent / jnp.maximum(counts, 1).astype(jnp.float32)
    # The second pass may round otherwise than the engine, and so move a sample to a column that was
    # empty. It then takes the weight of the nearest column below that was not, or of the lowest.
    is_filled = counts > 0
    columns = jax.lax.broadcasted_iota(jnp.int32, counts.shape, counts.ndim - 1)
    lowest = is_filled.argmax(-1, keepdims=True).astype(jnp.int32)
    sources = jax.lax.cummax(jnp.where(is_filled, columns, lowest), counts.ndim - 1)
    weights = jnp.take_along_axis(jnp.where(is_filled, weights, 0), sources, -1)
    return jnp.pad(weights, [(0, 0)] * (counts.ndim - 1) + [(0, 2)])


class _Plan(NamedTuple):
    """What was fixed before the first sample. `level` is that of one binomial bound."""

    histogram: Histogram
    num_samples: int
    level: float


class _Gradients(NamedTuple):
    """What carries a gradient to the columns within bounds. At least one of the two is None."""

    shares: jax.Array | None = None
    drift: jax.Array | None = None


@functools.partial(jax.jit, static_argnums=0)
def _mean_bound(
    plan: _Plan,
    counts: jax.Array,
    faults: jax.Array,
    gradients: _Gradients,
    noise: Noise,
    radius: jax.Array,
) -> MeanBound:
    inside = _within_bounds(counts)
    shape = inside.shape[:-1]
    start, end = (jnp.broadcast_to(side, shape) for side in plan.histogram.ends_for(shape[1:]))
    # Each of these families certifies a radius in proportion to the score.
    sigma = jnp.broadcast_to(noise.radius(jnp.float32(1)).astype(jnp.float32), shape)
    scores = _scores_of_both_sides(plan, inside, gradients.shares, noise)

    drift = gradients.drift
    of_output = LowerTail(scores[0], start, end, sigma, drift)
    mirrored_drift = None if drift is None else -drift[..., ::-1]
    of_negative = LowerTail(scores[1], -end, -start, sigma, mirrored_drift)
    interval = within(of_output, of_negative, radius)
    is_bad_radius = ~((radius >= 0) & (radius < jnp.inf))
    return MeanBound(
        lower=interval.lower,
        upper=interval.upper,
        mean=_estimate(inside, gradients, plan.num_samples, start, end),
        num_outside=counts[..., -2],
        num_nan=counts[..., -1],
        reason=first_reason(faults, (is_bad_radius, Reason.BAD_ARGUMENT)),
        _of_output=of_output,
        _of_negative=of_negative,
    )


def _scores_of_both_sides(
    plan: _Plan, counts: jax.Array, shares: jax.Array | None, noise: Noise
) -> jax.Array:
    """The scores of the output and those of its negative, on a new first axis."""

    def tails(histogram: jax.Array) -> jax.Array:
        return from_each_column_on(jnp.stack([histogram, histogram[..., ::-1]]))

    reached = tails(counts)
    scores = scores_of_counts(reached, plan.num_samples, plan.level)
    scores = finite(noise.score_from_bounds(scores))  # It allows for a sampler's error.
    if shares is None:
        return scores
    slopes = slopes_of_scores(reached, plan.num_samples, plan.level)
    return with_gradient_of(scores, slopes * tails(shares))


def _estimate(
    counts: jax.Array, gradients: _Gradients, num_samples: int, start: jax.Array, end: jax.Array
) -> jax.Array:
    """The mean of the samples within bounds, each at the middle of its bin."""
    shares = counts.astype(jnp.float32) / num_samples
    if gradients.shares is not None:
        shares = with_gradient_of(shares, gradients.shares)
    num_bins = counts.shape[-1] - 2
    middles = np.clip((np.arange(num_bins + 2, dtype=np.float32) - 0.5) / num_bins, 0, 1)
    values = start[..., None] + (end - start)[..., None] * jnp.broadcast_to(middles, counts.shape)
    if gradients.drift is not None:
        values = values + gradients.drift
    total = shares.sum(-1)
    mean = (shares * values).sum(-1) / jnp.where(total > 0, total, 1)
    return jnp.where(total > 0, mean, jnp.nan)


def _warn_of_lost_samples(bound: MeanBound) -> None:
    outside = int(to_numpy(bound.num_outside).sum(dtype=np.int64))
    nans = int(to_numpy(bound.num_nan).sum(dtype=np.int64))
    if outside:
        warn(
            f"The model's output was outside `bounds` {outside:,} times. Each counts against both "
            "sides, which hold for the output clipped to `bounds`, and not for the output as it "
            "is. Widen `bounds`, or clip inside the model, which gives a tighter result."
        )
    if nans:
        warn(f"The model's output was NaN {nans:,} times. Each counts against both sides.")
