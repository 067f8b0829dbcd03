"""Work that is the same for all inputs, done once before the slices of a call from Python.

Otherwise each slice would search the weights for a NaN, and each call of a folded model would scale
its kernels. On a CPU, that is a quarter of the time of ResNet-50. The noise at the cut of a shared
affine start is measured here too.
"""

import dataclasses

import jax

from smoothjax._backend.compilation import WithLayers, compiled
from smoothjax._passes.folding import Layer, folded_layers
from smoothjax._program.program import Program
from smoothjax._sampling.job import Job
from smoothjax._sampling.noisy_rows import Batch
from smoothjax._sampling.question import Answer

_FEWEST_WEIGHTS = 2**20  # With fewer entries, the work is not worth compiling apart.


def prepared(job: Job[Answer], batch: Batch) -> Job[Answer]:
    """The same job, with the results of that work. Its arrays must be on their devices."""
    if job.sharing.affine:
        job = dataclasses.replace(job, own_noise=job.compiled(_own_noise)(job, batch))
    return _with_prepared_weights(job)


def _own_noise(job: Job, batch: Batch) -> jax.Array:
    def compute(job: Job, batch: Batch) -> jax.Array:
        noisy = job.noisy_rows(batch)
        return job.affine_split(noisy).own_noise(noisy.draw_for_trial)

    return job.layout.spread(compute, job, batch)


def _with_prepared_weights(job: Job[Answer]) -> Job[Answer]:
    entries = sum(weight.size for program in job.voter.programs for weight in program.weights)
    if entries < _FEWEST_WEIGHTS:
        return job
    sound, layers = compiled(_from_weights, job.compilation.options)(job)
    parts, structure = jax.tree.flatten(job.voter, _is_program)
    for place, found in layers.items():
        program = parts[place]
        parts[place] = WithLayers(
            program.weights, program.body, program.output, layers=tuple(found)
        )
    return dataclasses.replace(job, voter=jax.tree.unflatten(structure, parts), sound=sound)


def _from_weights(job: Job) -> tuple[jax.Array, dict[int, list[Layer]]]:
    """Whether the weights are sound, and the folded layers by their programs' places."""

    def compute(job: Job) -> tuple[jax.Array, dict[int, list[Layer]]]:
        layers = {}
        for place, part in enumerate(jax.tree.leaves(job.voter, _is_program)):
            if job.compilation.folds and _is_program(part):
                layers[place] = folded_layers(part)
        return job.voter.has_sound_weights(), layers

    return job.layout.spread(compute, job)


def _is_program(value: object) -> bool:
    return isinstance(value, Program)
