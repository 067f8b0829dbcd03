"""The default batch size, from what the model computes and what the device can hold.

A batch is as large as three limits allow: on its noise, on the largest array that the model
computes, and on the device's memory. The last two are read from a trace, so a model may be traced
twice. The size is a power of two, so that small changes to a model do not change it.

A model that is slow to call, such as a forest of scikit-learn, gets larger batches. The rows that
are sure to be needed are split evenly between them, since a spare row costs as much as a real one.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray

from smoothjax._backend.tuning import Tuning
from smoothjax._passes.cpu.onednn import suits_onednn
from smoothjax._program.foreign import foreign, networks_of
from smoothjax._program.program import Body, Program, Step, last_uses, remembered
from smoothjax._program.signature import Variable

_FEWEST_ROWS = 4  # Unless memory is short.
_PER_WEIGHT = 8  # An activation may be this many times as big as the largest weight.
# The share of the memory left by the weights that a batch may take. The rest is for scratch space
# and other users.
_MEMORY_SHARE = 0.4
_BYTES_PER_FEATURE = 12  # Three arrays of float32: a row's input, its noise and their sum.
_LIVE_WHEN_SEALED = 3  # How many arrays as large as its largest a sealed step is taken to hold.
# A batch of a model that is slow to call has so many rows, if its arrays then still fit a cache.
_SLOW_CALL_ROWS = 2**14
_CACHED_ENTRIES = 2**20
# Wider inputs still get a whole prediction of the default size in one call, up to so many entries.
_PREDICTION_ROWS = 2**10
_MOST_ENTRIES = 2**22
_EVEN_CALLS = 16  # Among more calls, one that is partly empty matters less than compiling anew.


class RowDemand(NamedTuple):
    """The rows that one device will be asked for.

    Attributes:
        most: The largest batch that is of any use.
        certain: Those that run whatever the votes are.
    """

    most: int
    certain: int


def trace_default_batch(
    trace: Callable[[int], Program],
    tuning: Tuning,
    features: int,
    demand: RowDemand,
    kind: Hashable,
) -> Program:
    """Traces the model at a size that suits it and the demand.

    The size that suited the last model of this `kind` is tried first, to save a trace.
    """
    most = demand.most
    if tuning.rounds_rows:
        most = _power_of_two(2 * most - 1)  # Rounds up.
    noise_allows = _power_of_two(max(tuning.noise / max(features, 1), _FEWEST_ROWS))
    limit = min(noise_allows, tuning.rows, most)

    guess = _guess_for(kind, limit)
    program = trace(guess.rows)
    rows = min(_fitting_rows(program, tuning, features), limit)
    if any(network.is_slow_to_call for network in networks_of(program)):
        rows = max(rows, _rows_for_few_calls(program, features, demand.certain))
    guess.rows = rows
    return program if rows == program.rows else trace(rows)


@remembered
def entries_per_row(program: Program) -> float:
    """A rough measure of the model's work: the entries of all that it computes from one row."""
    return sum(_sizes(program.body, program.varying())) / program.rows


@dataclasses.dataclass
class _Guess:
    """The batch size that was last chosen for a kind of model."""

    rows: int


@functools.lru_cache(maxsize=64)
def _guess_for(kind: Hashable, limit: int) -> _Guess:
    return _Guess(limit)


def _rows_for_few_calls(program: Program, features: int, certain: int) -> int:
    entries_of_a_row = max(features, _largest_activation(program) / program.rows, 1)
    cached = min(_SLOW_CALL_ROWS, _CACHED_ENTRIES / entries_of_a_row)
    of_a_prediction = min(_PREDICTION_ROWS, _MOST_ENTRIES / entries_of_a_row)
    limit = _power_of_two(max(cached, of_a_prediction))
    calls = math.ceil(certain / limit)
    if calls > _EVEN_CALLS:
        return limit
    return math.ceil(certain / max(calls, 1))


def _fitting_rows(program: Program, tuning: Tuning, features: int) -> int:
    """The most rows that the device's caches and its memory allow."""
    usual = tuning.activation
    if tuning.folds and suits_onednn(program):
        usual = tuning.folded_activation
    elif networks_of(program):
        usual = tuning.foreign_activation
    # Each call reads all the weights again, which only a larger batch can repay.
    beside_weights = min(_PER_WEIGHT * _largest_weight(program), tuning.beside_large_weights)
    entries_of_a_row = _largest_activation(program) / program.rows
    rows = max(usual, beside_weights) / max(entries_of_a_row, 1e-9)
    rows = max(rows, _FEWEST_ROWS)

    if tuning.memory is not None:
        free = tuning.memory - sum(map(_bytes_on_a_device, program.weights))
        bytes_of_a_row = _peak_bytes_of(program) / program.rows
        bytes_of_a_row += _BYTES_PER_FEATURE * max(features, 1)
        rows = min(rows, _MEMORY_SHARE * free / bytes_of_a_row)
    return _power_of_two(rows)


@remembered
def _largest_activation(program: Program) -> int:
    return max(_sizes(program.body, program.varying()), default=1)


@remembered
def _peak_bytes_of(program: Program) -> int:
    return _peak_bytes(program.body, program.varying())


def _largest_weight(program: Program) -> int:
    """Its entries. Those of a PyTorch module count too."""
    sizes = [array.size for array in program.weights]
    sizes += [network.largest_weight for network in networks_of(program)]
    return max(sizes, default=0)


def _peak_bytes(body: Body, varying: set[Variable]) -> int:
    """The most memory that values of the rows need at once, if nothing is fused."""
    last_use = last_uses(body.operations)
    live: dict[Variable, int] = {}
    peak = 0
    for number, step in enumerate(body.operations):
        for output, aval in zip(step.outputs, step.output_types, strict=True):
            live[output] = _bytes(aval) if output in varying else 0
        inside = max((_peak_bytes(inner, varying) for inner in step.bodies), default=0)
        sealed = _LIVE_WHEN_SEALED * max(map(_bytes, _hidden(step, varying)), default=0)
        peak = max(peak, sum(live.values()) + inside + sealed)
        live = {name: size for name, size in live.items() if last_use.get(name, math.inf) > number}
    return peak


def _sizes(body: Body, varying: set[Variable]) -> Iterator[int]:
    """The entries of each array that is made from the rows."""
    for step in body.walk():
        if not varying.isdisjoint(step.outputs):
            yield from (aval.size for aval in (*step.output_types, *_hidden(step, varying)))


def _hidden(step: Step, varying: set[Variable]) -> Iterator[ShapedArray]:
    """The types of the arrays inside a step such as `shard_map` or a PyTorch module."""
    if varying.isdisjoint(step.outputs):
        return
    yield from step.sealed_types
    network = foreign(step)
    if network is not None:
        batch = step.operand_types[0]
        yield ShapedArray((batch.shape[0], network.activation), batch.dtype)


def _bytes(aval: ShapedArray) -> int:
    return aval.size * aval.dtype.itemsize


def _bytes_on_a_device(array: jax.Array | np.ndarray) -> int:
    if isinstance(array, np.ndarray | jax.core.Tracer):
        return array.size * array.dtype.itemsize
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


def _power_of_two(value: float) -> int:
    """The largest that is at most the value, or 1."""
    return 2 ** math.floor(math.log2(max(value, 1)))
