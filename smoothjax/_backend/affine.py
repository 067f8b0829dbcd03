"""Sharing a model's first layer along with the noise.

Where a model starts with an affine map, `W (x + e) + b = (W x + b) + W e`. With shared noise, the
second term serves every input, and in a small dense network it is most of the arithmetic. So the
program is cut in two after its longest affine start, and `W e` is taken as that part's derivative.

In floats, `W x + b` is then rounded before the noise is added, which moves the input by the same
amount in every sample. A huge bias, or huge weights that cancel later, can make that many sigmas.
So the shortcut is taken only where `is_faithful` finds that the outputs do not feel it.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp

from smoothjax._backend.compilation import Compilation
from smoothjax._program.parameters import permutes_first, squeezed_axes
from smoothjax._program.primitives import Kind
from smoothjax._program.program import Body, Load, Program, Step
from smoothjax._program.signature import Variable

_ALIGNED = {Kind.ADD, Kind.SUBTRACT, Kind.NEGATE, Kind.SLICE, Kind.CONCATENATE}  # No axis moves.
# The most that rounding may move an output, as a share of what the noise moves it by. The noise
# itself may be rounded as coarsely, before an input is refused as too large.
_MOST_ROUNDING = 2.0**-9


@dataclasses.dataclass(frozen=True)
class AffineSplit:
    """A program as `rest(start(rows))`, where `start` is affine and ends with the step `cut`."""

    program: Program
    cut: Step
    rows: jax.ShapeDtypeStruct
    compilation: Compilation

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

    def is_faithful(self, inputs: jax.Array, noise: jax.Array) -> jax.Array:
        """Whether the outputs near all these inputs hardly depend on the rounding at the cut.

        Args:
            noise: One batch of flat noise. Each input is tried with one row of it or more.
        """
        size = self.rows.shape[0]
        starts = self.start(inputs)
        shape = (size, *starts.shape[1:])
        moves = self.linear(noise).reshape(shape)
        # With one sign for all, the errors of two values could cancel where real ones would not.
        signs = jax.random.rademacher(jax.random.key(0), shape, starts.dtype)

        def holds_for(slots: jax.Array) -> jax.Array:
            clean = starts[slots]
            noisy = self._start(inputs[slots] + noise.reshape(self.rows.shape)).reshape(shape)
            # The noise that the start has absorbed on its way, and a step between two floats.
            error = jnp.abs(noisy - clean - moves) + jnp.abs(clean) * jnp.finfo(clean.dtype).eps
            outputs = jax.lax.map(self.rest, jnp.stack([noisy, noisy + signs * error, clean]))
            usual, disturbed, without_noise = outputs.astype(jnp.float32)
            by_noise = jnp.abs(usual - without_noise).mean(0, keepdims=True)
            is_slight = jnp.abs(disturbed - usual) <= _MOST_ROUNDING * by_noise
            return (is_slight | (disturbed == usual)).all()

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


def split_affine(
    program: Program, inputs: jax.Array, compilation: Compilation
) -> AffineSplit | None:
    """Cuts the program after its affine start, if all that follows depends on that value alone.

    The value must be no larger than the input, since it is kept for every input. The program must
    take no context. Neither part is folded, since the cut may lie inside what would be joined.
    """
    if compilation.has_gauges:  # Their places were proved right only for the whole program.
        return None
    rows = jax.ShapeDtypeStruct((program.rows, *inputs.shape[1:]), inputs.dtype)
    varying = program.varying()
    steps = [step for step in program.body.operations if not _prepares_weights(step, varying)]
    cut = None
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
        shape = step.output_types[0].shape
        if not is_bypassed and shape[:1] == rows.shape[:1] and math.prod(shape) <= rows.size:
            cut = step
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
