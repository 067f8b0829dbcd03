"""The decisions that come before the first sample. `make_job` lists them in order."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from smoothjax._backend.affine import split_affine
from smoothjax._backend.batching import RowDemand, entries_per_row, trace_default_batch
from smoothjax._backend.compilation import Compilation, choose_compilation
from smoothjax._backend.replicas import choose_layout
from smoothjax._backend.tuning import Tuning, tuning_for
from smoothjax._devices.hosts import to_numpy
from smoothjax._devices.layout import Layout, check_mesh, home_device
from smoothjax._guards.demands import demands_met
from smoothjax._noise.base import Noise, is_added, is_built_in
from smoothjax._noise.by_feature import may_have_clean_features
from smoothjax._noise.correlated import CorrelatedGaussian
from smoothjax._planning.screening import after_trial
from smoothjax._pooling import pooled_shape, pooled_size, split_pooling
from smoothjax._program.bundled import for_tracing
from smoothjax._program.enclosing import is_enclosed
from smoothjax._program.modules import Model
from smoothjax._program.program import Program
from smoothjax._program.tracing import trace_model
from smoothjax._sampling.job import Job, Sharing
from smoothjax._sampling.noisy_rows import Batch
from smoothjax._sampling.question import Answer, Question
from smoothjax._sampling.voter import Voter
from smoothjax._validation import check_count, is_traced
from smoothjax._voters.choosing import choose_voter
from smoothjax._voters.composite import parts_of, voter_of
from smoothjax._voters.direct import Proved

# Drawing shared noise just once pays off if the model computes at most this many entries for each
# feature of its input.
_CHEAP = 256
# To share an affine start, its noise must be measured. So many rows for each value repay that.
_ROWS_PER_VALUE = 32


class _Request(NamedTuple):
    """What the caller has asked for.

    Attributes:
        num_inputs: How many inputs like the batch's are to be sampled together.
        pooling: The side of the pooling that was split off the model.
    """

    question: Question
    batch: Batch
    noise: Noise
    mesh: Mesh | None
    num_inputs: int
    pooling: int

    @property
    def seen(self) -> jax.ShapeDtypeStruct:
        """The inputs as the traced models get them."""
        inputs = self.batch.inputs
        return jax.ShapeDtypeStruct(pooled_shape(inputs.shape, self.pooling), inputs.dtype)

    @property
    def features(self) -> int:
        return math.prod(self.seen.shape[1:])

    @property
    def devices(self) -> int:
        return self.mesh.size if self.mesh else 1

    def tuning(self, traced: bool) -> Tuning:
        return tuning_for(home_device(self.batch.inputs, self.mesh), traced=traced)


class _Traced(NamedTuple):
    """A model at its batch size, and a way to trace it at another."""

    program: Program
    trace: Callable[[int], Program]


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
    """Traces the model, and chooses how to run it.

    Args:
        num_inputs: If given, the batch holds only examples of this many inputs. The caller must
            then pass the real ones to `check_accepted`.
    """
    check_mesh(mesh)
    pooling, rest = split_pooling(model, noise, batch.inputs.shape[1:])
    size = len(batch.inputs) if num_inputs is None else num_inputs
    request = _Request(question, batch, noise, mesh, size, pooling)

    with demands_met(noise):
        parts = [_trace(request, part, batch_size) for part in parts_of(rest)]
    noise.check_input_shape(batch.inputs.shape[1:])
    question.check_output(parts[0].program.output.shape[1:], noise)
    if num_inputs is None:
        check_accepted(batch.inputs, noise, pooling)

    voter = _choose_voter(request, rest, parts)
    traced = is_enclosed(voter, batch, noise, question)
    tuning = request.tuning(traced)
    layout = choose_layout(voter.programs, batch, mesh, traced)
    compilation = _choose_compilation(request, voter, tuning, layout)
    sharing = Sharing()
    if share_noise:
        sharing = _choose_sharing(request, voter, tuning, layout, compilation)
    job = Job(voter, noise, question, layout, compilation, sharing, pooling)
    return after_trial(job, batch, traced)


def check_accepted(
    inputs: jax.Array, noise: Noise, pooling: int = 1, indices: np.ndarray | None = None
) -> None:
    """Raises if the noise refuses a finite input. Traced or non-finite inputs abstain instead."""
    if is_traced(inputs, noise):
        return
    with jax.ensure_compile_time_eval():
        refused = np.flatnonzero(to_numpy(_is_refused(pooled_size(inputs, pooling), noise)))
    if len(refused):
        index = refused[0] if indices is None else indices[refused[0]]
        raise ValueError(f"`inputs[{index}]` {noise.describe_refusal()}")


@jax.jit
def _is_refused(inputs: jax.Array, noise: Noise) -> jax.Array:
    return jax.vmap(lambda x: jnp.isfinite(x).all() & ~noise.accepts_input(x))(inputs)


def _trace(request: _Request, model: Model, batch_size: int | None) -> _Traced:
    """Traces a model at the caller's batch size, or else at one that suits it and the device."""
    trace = functools.partial(
        trace_model,
        for_tracing(model),
        request.seen,
        context=request.batch.context,
        check=request.question.tally.check,
    )
    most = _most_rows(request)
    if batch_size is not None:
        return _Traced(trace(min(check_count("batch_size", batch_size), most)), trace)
    # Models with the same code and inputs will likely want the same size.
    code: object = getattr(model, "__code__", type(model))
    kind = code, request.seen.shape[1:]
    tuning = request.tuning(traced=is_enclosed(request.batch, request.noise, request.question))
    demand = RowDemand(most, _certain_rows(request))
    return _Traced(trace_default_batch(trace, tuning, request.features, demand, kind), trace)


def _most_rows(request: _Request) -> int:
    """The largest useful batch: each device's part of what the inputs take, as a multiple of 4."""
    groups_of_four = request.num_inputs * math.ceil(request.question.samples_at_once() / 4)
    return 4 * max(math.ceil(groups_of_four / request.devices), 1)


def _certain_rows(request: _Request) -> int:
    """Each device's part of the samples up to the first look at which an input may stop."""
    stretches = request.question.stretches
    first_look = min(int(end) for end in stretches.ends if end > stretches.selection)
    return math.ceil(request.num_inputs * first_look / request.devices)


def _choose_voter(request: _Request, model: Model, parts: list[_Traced]) -> Voter:
    if request.num_inputs == 0:  # No row will vote, and there is no input for a trial.
        return voter_of(model, [Proved(part.program) for part in parts])
    return voter_of(model, [choose_voter(part.program, part.trace) for part in parts])


def _choose_compilation(
    request: _Request, voter: Voter, tuning: Tuning, layout: Layout
) -> Compilation:
    """Options for XLA hold for all of the engine's code, so the faster ones need it to be plain."""
    noise = request.noise
    # These families have a known bound, and draw their noise with no product of their own.
    plain_noise = (
        is_built_in(type(noise)) and noise.norm > 0 and type(noise) is not CorrelatedGaussian
    )
    alone = plain_noise and layout.manual and voter.is_proved

    largest_input = None
    may_fold = alone and tuning.folds and request.pooling == 1 and request.seen.dtype == jnp.float32
    if may_fold and not may_have_clean_features(noise):  # A clean feature may have any size.
        # Inputs that are accepted in float32 are within 2^14 scales, or within [0, 1].
        largest_input = np.float32(2**15 * float(np.max(noise.scale_as_given)) + 1)
    return choose_compilation(voter.programs, tuning, alone=alone, largest_input=largest_input)


def _choose_sharing(
    request: _Request, voter: Voter, tuning: Tuning, layout: Layout, compilation: Compilation
) -> Sharing:
    """What to compute just once, where all inputs get the same noise."""
    is_cheap = entries_per_row(voter.programs[0]) <= _CHEAP * request.features
    if request.num_inputs <= 1 or not is_cheap:
        return Sharing()
    # `W (x + e)` is `W x + W e` only if the noise is simply added, and nothing else goes in.
    is_linear = is_added(request.noise) and request.batch.context is None
    may_split = voter.first.is_proved and tuning.splits_products and layout.manual
    # A clean feature may be so large that `W x` would absorb `W e` when the two are added.
    is_bounded = not may_have_clean_features(request.noise)
    # Rounding is measured against the noise's standard deviation, which heavy tails would inflate.
    has_light_tails = is_built_in(type(request.noise))
    if not (is_linear and may_split and is_bounded and has_light_tails):
        return Sharing(block=True)

    split = split_affine(voter.programs[0], request.seen, compilation)
    rows = request.num_inputs * int(request.question.stretches.ends[-1])
    return Sharing(block=True, affine=split is not None and rows >= _ROWS_PER_VALUE * split.width)
