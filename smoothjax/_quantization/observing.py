"""What each layer of the original gets and gives on noisy copies of some inputs.

The copies are those of the engine, from a stream of their own. So the model that comes of them is
independent of the samples that certify it, also under the same key.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._backend.tuning import tuning_for
from smoothjax._noise.base import Noise
from smoothjax._program.interpreter import compute_values
from smoothjax._program.program import Program
from smoothjax._program.signature import Variable
from smoothjax._quantization.layers import LinearLayer, work_of
from smoothjax._quantization.plain import Plain
from smoothjax._sampling.keys import Phase
from smoothjax._sampling.noisy_rows import Batch, NoisyRows, Tickets
from smoothjax._sampling.question import Counting, Stretches
from smoothjax._sampling.tally import Votes

_FEWEST_OBSERVED = 32  # Noisy copies.
MOST_OBSERVED = 256
_BUDGET = 10**11  # Multiplications: a few seconds of one core.
_AT_ONCE = 8  # Rows in one call.


class Spread(NamedTuple):
    """The values that each channel took, over all rows and positions."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    variance: np.ndarray

    @property
    def reach(self) -> np.ndarray:
        """The largest size of each channel."""
        return np.maximum(-self.low, self.high)

    @property
    def mean_square(self) -> np.ndarray:
        return self.variance + self.mean**2


class Seen(NamedTuple):
    """The channels of a layer's input and of its output."""

    input: Spread
    output: Spread


@dataclasses.dataclass(frozen=True)
class Observations:
    """What the copies showed.

    Attributes:
        largest_input: The size of the largest entry of any copy.
        copies: How many there were.
    """

    layers: dict[LinearLayer, Seen]
    largest_input: float
    copies: int


def observe_layers(
    plain: Plain, layers: Sequence[LinearLayer], batch: Batch, noise: Noise, pooling: int
) -> Observations:
    """Runs the original on copies of the batch's inputs. Their number depends on no clock."""
    calls = int(np.clip(_BUDGET // work_of(layers), _FEWEST_OBSERVED, MOST_OBSERVED)) // _AT_ONCE
    size = len(batch.inputs)
    copies = np.arange(calls * _AT_ONCE)
    slots = copies * size // len(copies)  # Evenly over the inputs, be they many or few.

    observe = functools.partial(_observe, layers, pooling)
    run = jax.jit(observe, compiler_options=dict(tuning_for().options) or None)
    parts = [
        jax.device_get(run(plain.program, batch, noise, slots[part], part))
        for part in np.split(copies, calls)
    ]
    largest, by_layer = jax.tree.map(lambda *rows: np.concatenate(rows, dtype=np.float64), *parts)
    if not all(np.isfinite(figures).all() for figures in jax.tree.leaves((largest, by_layer))):
        raise ValueError(
            "`model` computes a NaN, an infinity or values above 1e19 from noisy copies of "
            "`inputs`, so no scale would fit them. Check the model in float32 first."
        )
    seen = [Seen(_joined(rows.input), _joined(rows.output)) for rows in by_layer]
    return Observations(dict(zip(layers, seen, strict=True)), float(largest.max()), len(copies))


def _observe(
    layers: Sequence[LinearLayer],
    pooling: int,
    program: Program,
    batch: Batch,
    noise: Noise,
    slots: jax.Array,
    samples: jax.Array,
) -> tuple[jax.Array, list[Seen]]:
    """For each of these copies, its largest entry and what each layer sees of it."""
    question = Counting(Stretches.of(Phase.QUANTIZE, [MOST_OBSERVED]), Votes())
    tickets = Tickets.of(slots.astype(jnp.int32), samples.astype(jnp.uint32))
    rows = NoisyRows.of(noise, question, batch, pooling).at(tickets)

    def of_one(*arrays: jax.Array) -> tuple[jax.Array, list[Seen]]:
        given: dict[Variable, jax.Array] = {
            name: array[None] for name, array in zip(program.body.inputs, arrays, strict=True)
        }
        values = compute_values(program, given, without=set())
        seen = [
            Seen(
                _spread(layer.arrange_input(values[layer.input])),
                _spread(layer.arrange_output(values[layer.output])),
            )
            for layer in layers
        ]
        return jnp.abs(arrays[0]).max(), seen

    return jax.vmap(of_one)(*jax.tree.leaves(rows))


def _spread(values: jax.Array) -> Spread:
    lines = values.astype(jnp.float32).reshape(-1, values.shape[-1])
    return Spread(lines.min(0), lines.max(0), lines.mean(0), lines.var(0))  # type: ignore[arg-type]


def _joined(rows: Spread) -> Spread:
    """From the spread of each row to that of all."""
    variance = rows.variance.mean(0) + rows.mean.var(0)
    return Spread(rows.low.min(0), rows.high.max(0), rows.mean.mean(0), variance)
