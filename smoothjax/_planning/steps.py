"""From the arguments that all Monte Carlo functions share to a `Job` for the engine."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from smoothjax._backend.batching import entries_per_row, trace_default_batch
from smoothjax._backend.compilation import compiled
from smoothjax._backend.fusion import stays_finite, suits_fusion, suits_matrix_units
from smoothjax._backend.memory import explained
from smoothjax._backend.replicas import choose_layout
from smoothjax._backend.tuning import Tuning, tuning_for
from smoothjax._devices.hosts import to_numpy
from smoothjax._devices.layout import Layout, check_mesh, home_device, mover
from smoothjax._guards.demands import demands_met
from smoothjax._guards.rows import REFUSAL, TRIAL_ROWS, RowGuard, Rows, guard_rows
from smoothjax._noise.base import Noise, check_noise, is_added, is_built_in
from smoothjax._noise.correlated import CorrelatedGaussian
from smoothjax._pooling import pooled_shape, pooled_size, split_pooling
from smoothjax._program.bundled import for_tracing
from smoothjax._program.interpreter import Interpreter
from smoothjax._program.modules import Model
from smoothjax._program.program import Program
from smoothjax._program.tracing import trace_model
from smoothjax._sampling.forward import Batch, Sharing
from smoothjax._sampling.job import Job, Member
from smoothjax._sampling.keys import Phase, input_keys, keyed_noise, one_seed, phase_keys
from smoothjax._sampling.question import Answer, Question, find_faults
from smoothjax._staged import Staged, check_stage, is_staged
from smoothjax._validation import (
    Context,
    check_context,
    check_count,
    check_inputs,
    is_enclosed,
    is_traced,
)

# Drawing shared noise just once pays off if the model computes at most this many entries for each
# feature of its input.
_CHEAP = 256
_HIDDEN_BFLOAT16 = (
    "The model computes in bfloat16 inside a `shard_map`, a `custom_vmap` or an exported call. On "
    "a CPU, under `jit` or `grad`, XLA may compile that wrongly. Use float32, or call from Python."
)


def make_batch(
    key: jax.Array, inputs: ArrayLike, context: Context, noise: Noise, share_noise: bool
) -> Batch:
    """Checks the inputs and their context, and derives their keys."""
    check_noise(noise)
    array = check_inputs(inputs, integers=noise.accepts_integer_inputs)
    context = jax.tree.map(jnp.asarray, check_context(context, len(array)))
    keys = jnp.tile(one_seed(key), (len(array), 1)) if share_noise else input_keys(key, len(array))
    return Batch(array, context, keys)


def make_job(
    question: Question[Answer],
    model: Model,
    batch: Batch,
    noise: Noise,
    *,
    batch_size: int | None,
    share_noise: bool,
    mesh: Mesh | None,
    num_inputs: int | None = None,
) -> Job[Answer]:
    """Traces the model, and chooses how to run it on `num_inputs` inputs like the batch's."""
    check_mesh(mesh)
    size = len(batch.inputs) if num_inputs is None else num_inputs
    side, rest = split_pooling(model, noise, batch.inputs.shape[1:])
    seen = jax.ShapeDtypeStruct(pooled_shape(batch.inputs.shape, side), batch.inputs.dtype)
    features, device = math.prod(seen.shape[1:]), home_device(batch.inputs, mesh)
    most = _most_rows(question, size, mesh)

    def traced_at_best_size(part: Model) -> tuple[Program, Callable[[int], Program]]:
        trace = functools.partial(
            trace_model, for_tracing(part), seen, context=batch.context,
            check=question.tally.check,
        )  # fmt: skip
        if batch_size is not None:
            return trace(min(check_count("batch_size", batch_size), most)), trace
        kind: tuple[object, ...] = getattr(part, "__code__", type(part)), seen.shape[1:]
        tuning = tuning_for(device, traced=is_enclosed(batch, noise, question))
        return trace_default_batch(trace, tuning, features, most, kind), trace

    with demands_met(model, noise, batch.inputs):
        parts = rest.models if is_staged(rest) else [rest]
        programs, traces = zip(*map(traced_at_best_size, parts), strict=True)
    noise.check_input_shape(batch.inputs.shape[1:])
    question.check_output(programs[0].output.shape[1:], noise)
    if num_inputs is None:  # Otherwise the caller checks, since it knows the inputs' indices.
        check_accepted(pooled_size(batch.inputs, side), noise)

    guards = [guard_rows(*both) if size else None for both in zip(programs, traces, strict=True)]
    members = (
        _as_stages(rest, programs, guards) if is_staged(rest) else (Member(*programs, *guards),)
    )
    traced = is_enclosed(members, batch, noise, question)
    tuning, layout = tuning_for(device, traced=traced), choose_layout(programs, batch, mesh, traced)
    plain = _has_plain_noise(noise) and layout.manual and not any(guards)
    fused = plain and side == 1 and all(_may_fuse(p, batch, noise, tuning) for p in programs)
    matrix_units = plain and bool(tuning.matrix_options) and all(map(suits_matrix_units, programs))
    if tuning.fuses_wrongly and any(s.hides_bfloat16 for p in programs for s in p.body.walk()):
        raise ValueError(_HIDDEN_BFLOAT16)
    block = share_noise and size > 1 and entries_per_row(programs[0]) <= _CHEAP * features
    # The first layer can be split only where the noise is simply added.
    added = is_added(noise) and batch.context is None
    splits = added and guards[0] is None and tuning.splits_products and layout.manual
    job = Job(
        members,
        noise,
        question,
        layout,
        Interpreter(tuning.may_drop_nan, tuning.channels_last, matrix_units, tuning.fuses_wrongly),
        Sharing(block, start=block and splits),
        tuning.options + tuning.fused_options * fused + tuning.matrix_options * matrix_units,
        fused,
        side,
    )
    return dataclasses.replace(job, members=tuple(_tried(job, m, batch, traced) for m in members))


def _as_stages(
    cascade: Staged, programs: Sequence[Program], guards: Sequence[RowGuard | None]
) -> tuple[Member, ...]:
    for program in programs:
        check_stage(program.output.shape, programs[0].output.shape)
    works = [max(entries_per_row(program) * program.rows, 1) for program in programs]
    margins = [*jnp.asarray(cascade.margins, jnp.float32), None]
    return tuple(
        Member(*parts, number * cascade.average, math.ceil(works[number] / works[0]))
        for number, parts in enumerate(zip(programs, guards, margins, strict=True))
    )


def check_accepted(inputs: jax.Array, noise: Noise, indices: np.ndarray | None = None) -> None:
    """Raises if the noise refuses a finite input. Traced or non-finite inputs abstain instead."""
    if is_traced(inputs, noise):
        return
    with jax.ensure_compile_time_eval():
        refused = np.flatnonzero(to_numpy(_refused(inputs, noise)))
    if len(refused):
        index = refused[0] if indices is None else indices[refused[0]]
        raise ValueError(f"`inputs[{index}]` {noise.describe_refusal()}")


@jax.jit
def _refused(inputs: jax.Array, noise: Noise) -> jax.Array:
    return jax.vmap(lambda x: jnp.isfinite(x).all() & ~noise.accepts_input(x))(inputs)


def _tried(job: Job, member: Member, batch: Batch, traced: bool) -> Member:
    """Raises if the member fails the trial of its rows. A `traced` job abstains instead."""
    if (guard := member.guard) is None:
        return member
    how, arrays = (job.layout, job.interpreter), (guard, job.noise, job.pooled(batch))
    if traced:
        passed = compiled(_trial, (), 0, 1)(*how, *jax.lax.stop_gradient(arrays))
        guard = dataclasses.replace(guard, passed=passed)
    else:
        with explained(guard.batched.rows), job.layout.context():
            if not compiled(_trial, job.options, 0, 1)(*how, *mover(job.layout, arrays)(arrays)):
                raise ValueError(REFUSAL)
    guard.warn_if_slow()
    return dataclasses.replace(member, guard=guard)


def _trial(
    layout: Layout, run: Interpreter, guard: RowGuard, noise: Noise, batch: Batch
) -> jax.Array:
    """The trial, on noisy copies of the first inputs that the noise accepts."""

    def failures(guard: RowGuard, noise: Noise, batch: Batch) -> jax.Array:
        good, shape = find_faults(noise, batch.inputs) == 0, batch.inputs.shape[1:]
        turns = jnp.arange(TRIAL_ROWS, dtype=jnp.int32)
        chosen = jnp.argsort(~good, stable=True)[turns % jnp.maximum(good.sum(dtype=jnp.int32), 1)]
        clean, context, keys = jax.tree.map(lambda x: x[chosen], batch)

        def draw(attempt: jax.Array) -> Rows:
            samples = attempt * TRIAL_ROWS + turns
            drawn = keyed_noise(noise, phase_keys(keys, Phase.PROBE), samples, shape)
            noisy = noise.for_flat_inputs(shape).add_to_inputs(clean.reshape(drawn.shape), drawn)
            return Rows(jnp.where(good.any(), noisy, 0).reshape(clean.shape), context)

        return layout.total((~guard.passes_trial(run, draw)).astype(jnp.int32))

    return layout.spread(failures, guard, noise, batch) == 0


def _most_rows(question: Question, size: int, mesh: Mesh | None) -> int:
    """The largest useful batch: each device's part of the longest phase, as a multiple of 4."""
    selection = int(question.stretches.selection)
    longest = max(selection, int(question.stretches.ends[-1]) - selection)
    return 4 * max(math.ceil(size * math.ceil(longest / 4) / (mesh.size if mesh else 1)), 1)


def _has_plain_noise(noise: Noise) -> bool:
    """Whether the noisy inputs have a known bound, and no products that oneDNN would take."""
    return is_built_in(type(noise)) and noise.norm > 0 and type(noise) is not CorrelatedGaussian


def _may_fuse(program: Program, batch: Batch, noise: Noise, tuning: Tuning) -> bool:
    """Whether the model's convolutions may be fused with their ReLUs."""
    if not (tuning.folds and suits_fusion(program)):
        return False
    # Inputs that are accepted in float32 are within 2^14 scales, or within [0, 1].
    largest = np.float32(2**15 * float(np.max(noise.scale_as_given)) + 1)
    return batch.inputs.dtype == jnp.float32 and bool(stays_finite(program, largest))
