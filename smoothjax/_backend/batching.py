"""The default batch size, from what the model computes and what the device can hold."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator

import jax
import numpy as np
from jax.core import ShapedArray

from smoothjax._backend.fusion import suits_fusion
from smoothjax._backend.tuning import Tuning
from smoothjax._program.foreign import foreign
from smoothjax._program.program import Body, Program, Step
from smoothjax._program.signature import Variable

_FEWEST_ROWS = 4  # Unless memory is short.
_PER_WEIGHT = 8  # An activation may be this many times as big as the largest weight.
# The share of the memory left by the weights that a batch may take. The rest is for scratch space
# and other users.
_MEMORY_SHARE = 0.4


def trace_default_batch(
    trace: Callable[[int], Program],
    tuning: Tuning,
    features: int,
    most: int,
    kind: Hashable,
) -> Program:
    """Traces the model at a size that suits it, and that is about `most` or less.

    The size that suited the last model of this `kind` is tried first, to save a trace.
    """
    most = _power_of_two(2 * most - 1) if tuning.rounds_rows else most
    limit = min(
        _power_of_two(max(tuning.noise / max(features, 1), _FEWEST_ROWS)), tuning.rows, most
    )
    last = _last_rows(kind, limit)
    program = trace(last[0])
    fused = tuning.folds and suits_fusion(program)
    last[0] = rows = min(_fitting_rows(program, tuning, features, fused), limit)
    return program if rows == program.rows else trace(rows)


def entries_per_row(program: Program) -> float:
    """A rough measure of the model's work: the entries of all that it computes from one row."""
    return sum(_sizes(program.body, program.varying())) / program.rows


@functools.lru_cache(maxsize=64)
def _last_rows(kind: Hashable, limit: int) -> list[int]:
    """A mutable cell with the batch size that was last chosen for this kind of model."""
    return [limit]


def _fitting_rows(program: Program, tuning: Tuning, features: int, fused: bool) -> int:
    varying = program.varying()
    activation = max(_sizes(program.body, varying), default=1) / program.rows
    weight = max((array.size for array in program.weights), default=0)
    weight = max([weight, *(n.largest_weight for n in map(foreign, program.body.walk()) if n)])
    least = tuning.fused_activation if fused else tuning.activation
    entries = max(least, min(_PER_WEIGHT * weight, tuning.beside_large_weights))
    rows = max(entries / max(activation, 1e-9), _FEWEST_ROWS)
    if tuning.memory is not None:
        free = tuning.memory - sum(map(_bytes_on_a_device, program.weights))
        per_row = _peak_bytes(program.body, varying) / program.rows + 12 * max(features, 1)
        rows = min(rows, _MEMORY_SHARE * free / per_row)
    return _power_of_two(rows)


def _peak_bytes(body: Body, varying: set[Variable]) -> int:
    """The most memory that values of the rows need at once, if nothing is fused."""
    steps = body.operations
    last_use = {
        x: n for n, step in enumerate(steps) for x in step.operands if isinstance(x, Variable)
    }
    live: dict[Variable, int] = {}
    peak = 0
    for number, step in enumerate(steps):
        for x, aval in zip(step.outputs, step.output_types, strict=True):
            live[x] = _bytes(aval) if x in varying else 0
        inside = max((_peak_bytes(inner, varying) for inner in step.bodies), default=0)
        hidden = max(map(_bytes, _hidden(step, varying)), default=0)
        peak = max(peak, sum(live.values()) + inside + 3 * hidden)
        live = {x: size for x, size in live.items() if last_use.get(x, math.inf) > number}
    return peak


def _sizes(body: Body, varying: set[Variable]) -> Iterator[int]:
    """The entries of each array that is made from the rows."""
    for step in body.walk():
        if not varying.isdisjoint(step.outputs):
            yield from (aval.size for aval in (*step.output_types, *_hidden(step, varying)))


def _hidden(step: Step, varying: set[Variable]) -> Iterator[ShapedArray]:
    """The types of the arrays inside a step such as `shard_map` or a PyTorch module."""
    if not varying.isdisjoint(step.outputs):
        yield from step.sealed_types
        if network := foreign(step):
            batch = step.operand_types[0]
            yield ShapedArray((batch.shape[0], network.activation), batch.dtype)


def _bytes(aval: ShapedArray) -> int:
    return aval.size * aval.dtype.itemsize


def _bytes_on_a_device(array: jax.Array | np.ndarray) -> int:
    if isinstance(array, np.ndarray | jax.core.Tracer):
        return array.size * array.dtype.itemsize
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


def _power_of_two(value: float) -> int:
    return 2 ** math.floor(math.log2(max(value, 1)))
