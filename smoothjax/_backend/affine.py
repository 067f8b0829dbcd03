"""Sharing a model's first layer along with the noise.

Where a model starts with an affine map, `W (x + e) + b = (W x + b) + W e`. With shared noise, the
second term serves every input, and in a small dense network it is most of the arithmetic. So the
program is cut in two within its affine start, and `W e` is taken as the first part's derivative.

In floats, `W x + b` is then rounded before the noise is added, which moves the input by the same
amount in every sample. A huge bias, or huge weights that cancel later, can make that many sigmas.
So the shortcut is taken only where that move is tiny.

The move is measured at the cut. A value's *own noise* is the standard deviation that it has left
when all the others are known. To change that value alone by so much, the input must move by one
sigma. So each value's rounding, over its own noise, is a move in sigmas, whatever the rest of the
model does. A trial on the outputs would not do: it misses a jump that few samples reach, and a
small lead between two logits that the noise moves together.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from smoothjax._backend.compilation import Compilation
from smoothjax._program.parameters import permutes_first, squeezed_axes
from smoothjax._program.primitives import PRODUCTS, Kind
from smoothjax._program.program import Body, Load, Program, Step
from smoothjax._program.signature import Variable
from smoothjax._program.tracing import Shaped

_ALIGNED = {Kind.ADD, Kind.SUBTRACT, Kind.NEGATE, Kind.SLICE, Kind.CONCATENATE}  # No axis moves.
# The most that rounding may move an input, in sigmas. The noise itself may be rounded as coarsely,
# before an input is refused as too large.
_MOST_ROUNDING = 2.0**-9
_WIDEST = 1024  # In values at the cut. The work of `own_noise` grows with the cube of their number.
_SPARE_ROWS = 256  # With so many more rows than values, each own noise is known to about 4%.

# From the numbers of one batch of samples to their flat noise.
Draw = Callable[[jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class AffineSplit:
    """A program as `rest(start(rows))`, where `start` is affine and ends with the step `cut`."""

    program: Program
    cut: Step
    rows: jax.ShapeDtypeStruct
    compilation: Compilation

    @property
    def width(self) -> int:
        """How many values a row has at the cut."""
        return math.prod(self.cut.output_types[0].shape[1:])

    def start(self, inputs: jax.Array) -> jax.Array:
        """The affine map of any number of inputs."""
        size = self.rows.shape[0]
        spare = -len(inputs) % size  # The program takes only whole batches.
        padded = jnp.pad(inputs, [(0, spare)] + [(0, 0)] * (inputs.ndim - 1))
        features = jax.lax.map(self._start, padded.reshape(-1, *self.rows.shape))
        return features.reshape(-1, *features.shape[2:])[: len(inputs)]

    def linear(self, noise: jax.Array) -> jax.Array:
        """The linear part of the map, on one batch of flat noise."""
        noise = noise.reshape(self.rows.shape)
        _, tangents = jax.jvp(self._start, (jnp.zeros_like(noise),), (noise,))
        return tangents.reshape(len(noise), -1)

    def rest(self, features: jax.Array) -> jax.Array:
        """The outputs, from one batch of values at the cut."""
        before, after = self._halves()
        varying = self.program.varying()
        # What the start does to weights alone is repeated, since the rest may need it too.
        on_weights = [
            step for step in before if isinstance(step, Load) or varying.isdisjoint(step.outputs)
        ]
        body = Body.of(self.cut.outputs, [*on_weights, *after], self.program.body.results)
        return self.compilation.run(dataclasses.replace(self.program, body=body), features)

    def own_noise(self, draw: Draw) -> jax.Array:
        """That of each value at the cut. It is tiny, 0 or NaN for one that the others decide."""
        size = self.rows.shape[0]
        num_rows = self.width + _SPARE_ROWS
        samples = jnp.arange(math.ceil(num_rows / size) * size, dtype=jnp.uint32)
        moves = jax.lax.map(lambda some: self.linear(draw(some)), samples.reshape(-1, size))
        moves = moves.reshape(-1, self.width)[:num_rows]

        # A value that never moves would make all the others NaN, so any noise stands in for it.
        scales = jnp.abs(moves).max(0, keepdims=True)
        stand_in = jax.random.normal(jax.random.key(0), moves.shape, moves.dtype)
        scaled = jnp.where(scales == 0, stand_in, moves / scales)

        # With `scaled = Q R`, the part of column j that no other explains is as long as one over
        # row j of the inverse of R. Their covariance would instead lose half of float32's digits.
        triangle = jnp.linalg.qr(scaled, mode="r")
        identity = jnp.eye(self.width, dtype=triangle.dtype)
        inverse = jax.scipy.linalg.solve_triangular(triangle, identity)
        unexplained = 1 / jnp.linalg.norm(inverse, axis=1)
        return scales[0] * unexplained / math.sqrt(_SPARE_ROWS + 1)  # The degrees of freedom.

    def is_faithful(self, inputs: jax.Array, draw: Draw, own_noise: jax.Array) -> jax.Array:
        """Whether the rounding at the cut hardly moves any of these inputs."""
        size = self.rows.shape[0]
        starts = self.start(inputs).reshape(len(inputs), self.width)
        noise = draw(jnp.arange(size, dtype=jnp.uint32))
        moves = self.linear(noise)

        def holds_for(slots: jax.Array) -> jax.Array:
            noisy = self._start(inputs[slots] + noise.reshape(self.rows.shape)).reshape(moves.shape)
            # What the start has lost on its way, and a step between two floats at its end.
            lost = jnp.abs(noisy - starts[slots] - moves)
            errors = lost + jnp.abs(noisy) * jnp.finfo(noisy.dtype).eps
            in_sigmas = jnp.where(errors == 0, 0, errors / own_noise[None])
            # The errors have no common direction, so they add in squares. A NaN fails.
            return (jnp.linalg.norm(in_sigmas, axis=1) <= _MOST_ROUNDING).all()

        # Each input is tried with one row of noise or more.
        slots = jnp.arange(math.ceil(len(inputs) / size) * size) % len(inputs)
        return jax.lax.map(holds_for, slots.reshape(-1, size)).all()

    def _start(self, rows: jax.Array) -> jax.Array:
        before, _ = self._halves()
        # A step without outputs only prints, and `rest` does that.
        steps = [step for step in before if isinstance(step, Load) or step.outputs]
        body = Body.of(self.program.body.inputs, steps, self.cut.outputs)
        (features,) = self.cut.output_types
        output = jax.ShapeDtypeStruct(features.shape, features.dtype)
        return self.compilation.run(Program(self.program.weights, body, output), rows)

    def _halves(self) -> tuple[tuple[Step | Load, ...], tuple[Step | Load, ...]]:
        """The steps up to and with the cut, and those after it."""
        steps = self.program.body.steps
        # Two steps that compute the same are equal, so the cut is found by identity.
        count = 1 + next(place for place, step in enumerate(steps) if step is self.cut)
        return steps[:count], steps[count:]


def split_affine(program: Program, inputs: Shaped, compilation: Compilation) -> AffineSplit | None:
    """Cuts the program within its affine start, where all that follows depends on one array alone.

    The cut is at the narrowest such array, and before any bias, which is then added after the
    noise. The program must take no context. Neither part is folded, since the cut may lie inside
    what would be joined.
    """
    if compilation.has_gauges:  # Their places were proved right only for the whole program.
        return None
    rows = jax.ShapeDtypeStruct((program.rows, *inputs.shape[1:]), inputs.dtype)
    varying = program.varying()
    steps = [step for step in program.body.operations if not _prepares_weights(step, varying)]
    cut = None
    narrowest = min(rows.size, _WIDEST * program.rows)  # The array is kept for every input.
    for position, step in enumerate(steps):
        if not (step.is_float32 and _is_affine(step, step.among(varying), program.rows)):
            break
        used_later = [operand for later in steps[position + 1 :] for operand in later.operands]
        used_later += program.body.results
        # Variables are numbered in order, so a lower number is a value from before this step.
        is_bypassed = any(
            operand in varying and operand.index < step.outputs[0].index
            for operand in used_later
            if isinstance(operand, Variable)
        )
        output = step.output_types[0]
        saves_work = output.size < narrowest or (output.size == narrowest and step.kind in PRODUCTS)
        has_rows = output.size > 0 and output.shape[:1] == rows.shape[:1]
        if saves_work and has_rows and not is_bypassed:
            cut = step
            narrowest = output.size
    if cut is None:
        return None
    return AffineSplit(program, cut, rows, dataclasses.replace(compilation, folds=False))


def _prepares_weights(step: Step, varying: set[Variable]) -> bool:
    """Whether it has nothing to do with the rows, and may be repeated."""
    return step.is_plain and not any(step.among(varying)) and varying.isdisjoint(step.outputs)


def _is_affine(step: Step, varies: list[bool], rows: int) -> bool:
    """Whether it is affine in the rows, and leaves each an equal, consecutive part of axis 0.

    Shapes cannot tell the second: under `vmap`, `W @ x` puts first a hidden axis that may be as
    long as the batch.
    """
    if len(step.outputs) != 1:
        return False
    shape = step.output_types[0].shape
    match step.kind:
        case Kind.RESHAPE:
            return not permutes_first(step) and len(shape) > 0 and shape[0] % rows == 0
        case Kind.SQUEEZE:
            return 0 not in squeezed_axes(step)
        case Kind.TRANSPOSE | Kind.DOT | Kind.CONVOLUTION if shape:
            sources = tuple(step.sources(output=0, axis=0, period=1) or ())
            # The rows come from axis 0 of the first operand, and any second is a constant.
            return sources in ((0,), (0, None)) and not any(varies[1:])
        case Kind.MULTIPLY:
            linear = not all(varies)
        case Kind.DIVIDE:
            linear = not varies[1]
        case kind:
            linear = kind in _ALIGNED
    pairs = zip(step.operand_types, varies, strict=True)
    return linear and all(operand.shape[:1] == shape[:1] for operand, has_rows in pairs if has_rows)
