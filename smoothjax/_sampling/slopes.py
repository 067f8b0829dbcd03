"""The gradient of an expected answer through its votes.

The mean of any function of the votes is smooth in the inputs and in the noise. Its gradient is a
weighted sum, over the samples, of the gradients of their log density. The question gives each
sample's weight, its *slope*, by what it voted for. The samples are drawn again, so none is stored,
and the model runs only forwards.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from smoothjax._noise.base import Noise
from smoothjax._sampling.job import Job
from smoothjax._sampling.noisy_rows import Batch, NoisyRows, Tickets
from smoothjax._sampling.tally import look_up
from smoothjax._sampling.voter import outputs_of

_PIECES = 16  # Of a batch. Only as many are differentiated as hold rows with a slope.


class Gradients(NamedTuple):
    noise: Noise
    inputs: jax.Array


class _Progress(NamedTuple):
    """Where the next call starts.

    Attributes:
        rank: Of its first row's input, among the inputs that have a slope.
        position: Of that row.
    """

    rank: jax.Array
    position: jax.Array
    sums: Gradients


def gradients_through_votes(job: Job, batch: Batch, slopes: jax.Array) -> Gradients:
    """`slopes` is what `Question.slopes` gave."""

    def seen_by_noise(inputs: jax.Array) -> jax.Array:
        return job.noisy_rows(batch._replace(inputs=inputs)).batch.inputs

    seen, pull_back = jax.vjp(seen_by_noise, batch.inputs)
    if not seen.size:
        return jax.tree.map(jnp.zeros_like, Gradients(job.noise, batch.inputs))
    sums = job.layout.spread(_sum_over_samples, job, batch, slopes)
    (in_inputs,) = pull_back(sums.inputs.reshape(seen.shape))
    return sums._replace(inputs=in_inputs)


def _sum_over_samples(job: Job, batch: Batch, slopes: jax.Array) -> Gradients:
    """Goes through the samples of the inputs that have a slope, end to end."""
    layout = job.layout
    stretches = job.question.stretches
    noisy = job.noisy_rows(batch)
    has_slope = (slopes != 0).reshape(len(slopes), -1).any(1)
    slots_by_rank = jnp.argsort(~has_slope)
    # Each input has two rows here: for its selection samples, and for the others.
    by_phase = slopes.reshape(-1, *slopes.shape[2:])
    count = has_slope.sum(dtype=jnp.uint32)
    own_places = job.own_places()

    def call(progress: _Progress) -> _Progress:
        further, positions = jnp.divmod(progress.position + own_places, stretches.total)
        ranks = progress.rank + further
        slots = slots_by_rank[jnp.minimum(ranks, count - 1)]
        tickets = Tickets(layout.own(slots), layout.own(positions), wanted=ranks < count)

        # Without the barrier, XLA would draw the noise again for each of its uses.
        drawn = jax.lax.optimization_barrier(noisy.draw(tickets))
        outputs = outputs_of(job.voter, noisy.with_noise(drawn), job.compilation, tickets)
        readings = job.question.tally.read(outputs, jnp.bool_(True))
        after_selection = (tickets.positions >= stretches.selection).astype(tickets.slots.dtype)
        of_outputs = look_up(by_phase, 2 * tickets.slots + after_selection, readings)
        weights = jnp.where(tickets.wanted, of_outputs.reshape(len(readings), -1).sum(1), 0)
        sums = _add_batch(progress.sums, noisy, tickets.slots, weights, drawn)

        further, position = jnp.divmod(progress.position + job.rows_per_call, stretches.total)
        return _Progress(progress.rank + further, position, sums)

    flat_inputs = noisy.batch.inputs.reshape(len(slopes), -1)
    zeros = jax.tree.map(jnp.zeros_like, Gradients(job.noise, flat_inputs))
    start = _Progress(rank=jnp.uint32(0), position=jnp.uint32(0), sums=zeros)
    end = jax.lax.while_loop(lambda progress: progress.rank < count, call, start)
    return layout.total(end.sums)


def _add_batch(
    sums: Gradients, noisy: NoisyRows, slots: jax.Array, weights: jax.Array, drawn: jax.Array
) -> Gradients:
    """Adds the weighted gradients of one batch. Rows of weight 0, usually most, are skipped."""
    weighted_first = jnp.argsort(weights == 0)
    count = (weights != 0).sum()
    size = math.ceil(len(slots) / _PIECES)

    def add_piece(number: jax.Array, sums: Gradients) -> Gradients:
        places = number * size + jnp.arange(size)
        rows = weighted_first[jnp.minimum(places, count - 1)]
        factors = jnp.where(places < count, weights[rows], 0)

        def weighted_log_density(noise: Noise, drawn: jax.Array) -> jax.Array:
            return (factors * noise.for_flat_inputs(noisy.shape).log_density(drawn)).sum()

        in_noise, in_drawn = jax.grad(weighted_log_density, (0, 1))(noisy.noise, drawn[rows])
        # The noisy copy stays where it is, so its noise moves against the input.
        in_inputs = sums.inputs.at[slots[rows]].subtract(in_drawn.astype(sums.inputs.dtype))
        return Gradients(jax.tree.map(jnp.add, sums.noise, in_noise), in_inputs)

    return jax.lax.fori_loop(0, (count + size - 1) // size, add_piece, sums)
