"""Finding out by trial whether a model's rows are independent, where that cannot be proved.

A few noisy inputs are run in several batches: as they are, then in other places and among other
neighbours. Each must always get the same output, up to rounding. How a model rounds cannot be seen
behind a callback, so it is measured. Nudging a row slightly in both directions should move its
output along a line. Any departure from that line is rounding, or a jump that rounding could cause.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._backend.memory import explained
from smoothjax._backend.tuning import Options
from smoothjax._devices.layout import Layout, mover
from smoothjax._guards.independence import Verdict, prove_independent
from smoothjax._noise.base import Noise
from smoothjax._program.interpreter import Interpreter
from smoothjax._program.program import Program
from smoothjax._sampling.engine import Job
from smoothjax._sampling.forward import Batch
from smoothjax._sampling.keys import Phase, fold_in, phase_keys, random_bits
from smoothjax._sampling.question import accepted
from smoothjax._validation import as_float

_ROWS = 8
_WIDEST = 2**16  # The most outputs of a row that are compared. A segmentation has millions.
_ATTEMPTS = 4  # The most attempts. A model that clearly passes the first gets no more.
_REPEATS = 8  # Runs of the first batch, to find randomness that a whole batch shares.
_TRIALS = _REPEATS + 4  # The batches of `_orders`.
_NUDGES = 8  # The most pairs of nudged batches. They run only while a difference is unexplained.
_NUDGE = 2.0**-5  # A nudge moves a row this share of the way to another noisy copy.
_MARGIN = 4  # A difference counts from this many times the rounding that was measured.
_UNMEASURED = 2.0**-11  # Integers cannot be nudged, so this share counts as their rounding.
_REPEATABLE = 2.0**-7  # Sums in no fixed order change outputs by less than this share.

_REFUSAL = """\
`model` gives a row different outputs depending on the other rows of its batch, on its place among \
them, or on chance, so no certificate would be valid. The usual causes are:
- BatchNorm or Dropout in training mode behind `jax.jit` or a closure. Call `.eval()` on the NNX \
module first, or pass the module itself.
- A Linen module that is applied with `train=True`. Pass `train=False`.
- In PyTorch: BatchNorm with `track_running_stats=False`, `F.dropout` without \
`training=self.training`, a sequence layer without `batch_first=True` or, behind a callback of \
your own, a module in training mode.
- A captured array with a row for each input, such as a mask. Pass it as `context=`, because a \
batch may hold noisy copies of any of the inputs, in any order."""


def check_rows(job: Job, trace: Callable[[int], Program], batch: Batch, traced: bool) -> Job:
    """Raises if the model's rows are not independent. A `traced` job is made to abstain instead.

    Args:
        trace: Traces the model on some number of rows.
        batch: Inputs to try it on. If the noise accepts none, zeros stand in.
    """
    program = job.program
    if program.rows == 1:  # A model that would mix rows is a mistake even where it has just one.
        program = _resized(program, trace, 2)
    verdict = prove_independent(program)
    if verdict is Verdict.PROVED:
        return job
    # A captured array may stand out only in a row that a smaller batch does not reach.
    if verdict is Verdict.UNKNOWN and program.rows > _ROWS:
        program = _resized(program, trace, _ROWS)
    if not len(batch.inputs):
        batch = jax.tree.map(lambda x: np.zeros((1, *x.shape[1:]), x.dtype), batch)
    how, arrays = (job.layout, job.interpreter), (program, job.noise, batch)
    if traced:
        return dataclasses.replace(job, independent=_compiled(())(*how, *arrays))
    with explained(program.rows), job.layout.context():
        if not _compiled(job.options)(*how, *mover(job.layout, arrays)(arrays)):
            raise ValueError(_REFUSAL)
    return job


def _resized(program: Program, trace: Callable[[int], Program], rows: int) -> Program:
    """The model on another number of rows, if it takes that many."""
    with contextlib.suppress(TypeError, ValueError):
        return trace(rows)
    return program


@functools.cache
def _compiled(options: Options) -> Callable:
    return jax.jit(_probe, static_argnums=(0, 1), compiler_options=dict(options) or None)


def _probe(
    layout: Layout, run: Interpreter, program: Program, noise: Noise, batch: Batch
) -> jax.Array:
    """Whether the rows seem independent on every replica."""

    def failures(program: Program, noise: Noise, batch: Batch) -> jax.Array:
        return layout.total(_fails(run, program, noise, batch).astype(jnp.int32))

    return layout.spread(failures, program, noise, batch) == 0


def _fails(run: Interpreter, program: Program, noise: Noise, batch: Batch) -> jax.Array:
    """Whether two attempts fail. One is not enough, since rounding may flip a class."""
    batch = _examples(noise, batch, program.rows)

    def goes_on(carry: tuple[jax.Array, ...]) -> jax.Array:
        made, failed, doubtful = carry
        return (made == 0) | (doubtful & (failed < 2) & (made < _ATTEMPTS))

    def turn(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        made, failed, doubtful = carry
        keys = fold_in(phase_keys(batch.keys, Phase.PROBE), made)
        count, outputs = _attempt(run, program, noise, batch._replace(keys=keys))
        fails = _differs(outputs, count, _has_integers(batch)) | _is_random(outputs)
        # The first pair of nudges explains most differences that are only rounding.
        return made + 1, failed + fails.astype(jnp.int32), doubtful | fails | (count > _TRIALS + 2)

    start: tuple[jax.Array, ...] = jnp.int32(0), jnp.int32(0), jnp.bool_(False)
    return jax.lax.while_loop(goes_on, turn, start)[1] > 1


def _attempt(
    run: Interpreter, program: Program, noise: Noise, batch: Batch
) -> tuple[jax.Array, jax.Array]:
    """How many batches ran, and their outputs. One loop runs them all, so they round alike."""
    size, orders = program.rows, jnp.asarray(_orders(program.rows))
    rows, integers = _noisy(noise, batch, 0), _has_integers(batch)

    def goes_on(carry: tuple[jax.Array, jax.Array]) -> jax.Array:
        count, outputs = carry
        return (count < _TRIALS) | ((count < len(orders)) & _differs(outputs, count, integers))

    def turn(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        count, outputs = carry
        given = rows
        if not integers:
            step = _NUDGE * (_noisy(noise, batch, count // 2) - rows)
            given = jnp.where(count < _TRIALS, rows, jnp.where(count % 2, rows - step, rows + step))
        arguments = jax.tree.map(lambda x: x[orders[count]], (given, batch.context))
        output = run(program, *arguments).reshape(size, -1)
        return count + 1, outputs.at[count].set(output[:, compared])

    width = program.output.size // size
    random = np.random.default_rng(0)
    compared = slice(None) if width <= _WIDEST else random.choice(width, _WIDEST, replace=False)
    blank = jnp.zeros((len(orders), size, min(width, _WIDEST)), program.output.dtype)
    return jax.lax.while_loop(goes_on, turn, (jnp.int32(0), blank))


def _orders(size: int) -> np.ndarray:
    """Which row is at each place of each batch. The nudged batches follow the trials.

    Batch statistics are at their most extreme for a row that is alone among copies of another,
    and for copies alone. That shows even in a model that returns only its class.
    """
    places = np.arange(size, dtype=np.int32)
    alone = [(places == size - 1) & (size > 2), (places != 0) | (size <= 2)]
    trials = [*[places] * _REPEATS, np.roll(places, 1), *alone, np.full(size, size - 1)]
    return np.minimum(np.array([*trials, *[places] * (2 * _NUDGES)], np.int32), size - 1)


def _examples(noise: Noise, batch: Batch, size: int) -> Batch:
    """The first inputs that the noise accepts, repeated to fill a batch."""
    good = accepted(noise, batch.inputs)
    turns = jnp.arange(size, dtype=jnp.int32) % jnp.maximum(good.sum(dtype=jnp.int32), 1)
    chosen = jnp.argsort(~good, stable=True)[turns]
    batch = jax.tree.map(lambda x: jnp.asarray(x)[chosen], batch)
    return batch._replace(inputs=jnp.where(good.any(), batch.inputs, 0))


def _noisy(noise: Noise, batch: Batch, number: jax.Array | int) -> jax.Array:
    """A noisy copy of each input. Each `number` gives different copies."""
    size, *shape = batch.inputs.shape
    noise, features = noise.for_flat_inputs(tuple(shape)), math.prod(shape)
    samples = jnp.arange(size, dtype=jnp.uint32) + jnp.asarray(number * size).astype(jnp.uint32)
    bits = random_bits(batch.keys[:, None], samples, features)
    flat = noise.add_to_inputs(batch.inputs.reshape(size, features), noise.draw(bits))
    return flat.reshape(batch.inputs.shape)


def _has_integers(batch: Batch) -> bool:
    return jnp.issubdtype(batch.inputs.dtype, jnp.integer)


def _differs(outputs: jax.Array, count: jax.Array, integers: bool) -> jax.Array:
    """Whether a trial changed a row's output by more than the first `count` batches explain."""
    values, orders = as_float(outputs), _orders(outputs.shape[1])[1:_TRIALS]
    first, up, down = values[:1], values[_TRIALS::2], values[_TRIALS + 1 :: 2]
    bend = jnp.abs((up - first) + (down - first))
    bend = jnp.where(jnp.isfinite(bend), bend, jnp.maximum(_gap(up, first), _gap(down, first)))
    done = jnp.arange(_TRIALS + 1, len(values), 2, dtype=jnp.int32) < count
    # Each row has its own allowance, so a row on the edge between two classes widens no other's.
    rounding = jnp.where(done[:, None], bend.max(-1), 0).max(0)
    rounding = jnp.maximum(rounding, _median(rounding))
    allowed = _MARGIN * rounding[:, None] + _last_places(outputs)[None]
    if integers:
        allowed += _UNMEASURED * _median(_sizes(outputs))
    return (_gap(values[1:_TRIALS], values[0][orders]) > allowed[orders]).any()


def _is_random(outputs: jax.Array) -> jax.Array:
    """Whether the same batch gave other outputs, which the nudges would take for rounding."""
    first, again = as_float(outputs[:1]), as_float(outputs[1:_REPEATS])
    # The median sets the scale, since a masked logit would inflate the maximum.
    allowed = _REPEATABLE * _median(_sizes(outputs)) + _last_places(outputs)
    changed = (_gap(first, again) > allowed[None, None]).any(-1)
    return 4 * changed.sum(1).max() >= changed.shape[1]


def _last_places(outputs: jax.Array) -> jax.Array:
    """A few units in the last place of each entry, whose type may be wider than its precision."""
    first = as_float(outputs[0])
    if not jnp.issubdtype(outputs.dtype, jnp.floating):
        return jnp.zeros_like(first[0])
    narrow = (_gap(jax.lax.reduce_precision(first, 8, 10), first) == 0).all()
    sizes = _sizes(outputs)
    # An entry that is small by cancellation rounds as a typical one does.
    wide = 2.0**-18 * jnp.maximum(sizes, _median(sizes))
    return jnp.where(narrow | (outputs.dtype.itemsize < 4), 2.0**-6 * sizes, wide)


def _sizes(outputs: jax.Array) -> jax.Array:
    """The largest finite size of each entry in the first batch."""
    first = as_float(outputs[0])
    return jnp.where(jnp.isfinite(first), jnp.abs(first), 0).max(0)


def _median(values: jax.Array) -> jax.Array:
    """The middle value, or the lower of the two in the middle."""
    return jnp.sort(values)[(len(values) - 1) // 2]


def _gap(a: jax.Array, b: jax.Array) -> jax.Array:
    """The distance, where a NaN equals a NaN and is infinitely far from a number."""
    distance = jnp.where(jnp.isnan(a) | jnp.isnan(b), jnp.inf, jnp.abs(a - b))
    return jnp.where((a == b) | (jnp.isnan(a) & jnp.isnan(b)), 0, distance)
