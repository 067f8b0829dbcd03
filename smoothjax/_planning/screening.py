"""The trial of a model whose rows were not proved independent, on the job's own devices.

`RowGuard.passes_trial` is the test itself. Here it gets noisy copies of the first good inputs.
"""

import dataclasses

import jax
import jax.numpy as jnp

from smoothjax._backend.compilation import Compilation, compiled
from smoothjax._backend.memory import explained
from smoothjax._devices.layout import Layout, mover
from smoothjax._guards.rows import REFUSAL, TRIAL_ROWS, RowGuard, Rows
from smoothjax._noise.base import Noise
from smoothjax._sampling.job import Job
from smoothjax._sampling.keys import Phase
from smoothjax._sampling.noisy_rows import Batch, NoisyRows, Tickets
from smoothjax._sampling.question import Counting, Stretches, find_faults
from smoothjax._sampling.tally import Votes


def after_trial(job: Job, batch: Batch, traced: bool) -> Job:
    """Raises if a guarded model fails. A `traced` job cannot raise, and abstains instead."""
    static = job.layout, job.compilation, job.pooling
    static_argnums = range(len(static))

    def tried(guard: RowGuard) -> RowGuard:
        arrays = guard, job.noise, batch
        if traced:
            passed = compiled(_passes, (), *static_argnums)(*static, *jax.lax.stop_gradient(arrays))
            return dataclasses.replace(guard, passed=passed)
        passes = job.compiled(_passes, *static_argnums)
        with explained(guard.batched.rows), job.layout.context():
            if not passes(*static, *mover(job.layout, arrays)(arrays)):
                raise ValueError(REFUSAL)
        return guard

    return dataclasses.replace(job, voter=job.voter.with_guards(tried))


def _passes(
    layout: Layout,
    compilation: Compilation,
    pooling: int,
    guard: RowGuard,
    noise: Noise,
    batch: Batch,
) -> jax.Array:
    def failures(guard: RowGuard, noise: Noise, batch: Batch) -> jax.Array:
        probes = Counting(Stretches.of(Phase.PROBE, [TRIAL_ROWS]), Votes())
        noisy = NoisyRows.of(noise, probes, batch, pooling)
        is_good = find_faults(noise, noisy.batch.inputs) == 0
        good_first = jnp.argsort(~is_good, stable=True)
        turns = jnp.arange(TRIAL_ROWS, dtype=jnp.int32)
        slots = good_first[turns % jnp.maximum(is_good.sum(dtype=jnp.int32), 1)]

        def draw(attempt: jax.Array) -> Rows:
            positions = (attempt * TRIAL_ROWS + turns).astype(jnp.uint32)
            rows = noisy.at(Tickets.of(slots, positions))
            # If no input is good, all abstain anyway, and their NaN must not get the model refused.
            return rows._replace(inputs=jnp.where(is_good.any(), rows.inputs, 0))

        failed = ~guard.passes_trial(compilation, draw)
        return layout.total(failed.astype(jnp.int32))

    return layout.spread(failures, guard, noise, batch) == 0
