"""Writing a model's steps anew, while JAX traces one row. A subclass lowers some of them.

A cast to int8 turns a NaN into a number, and a ReLU that is fused with a convolution may turn one
into 0. So each value carries a bound on its size. Where a step needs numbers and the bound does not
prove them, the writer adds a check, and the bound starts again from there. A row that fails any
check has NaN for its outputs, and so votes for no class.
"""

import abc
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._program.interpreter import run_step
from smoothjax._program.parameters import changes_nothing
from smoothjax._program.program import Step
from smoothjax._program.signature import Operand, Variable
from smoothjax._quantization.layers import LinearLayer
from smoothjax._quantization.observing import Observations
from smoothjax._quantization.plain import Plain
from smoothjax._quantization.sizes import FINITE, bound_of_constant, bound_of_step, gain_of
from smoothjax._quantization.slicing import in_slices

# A layer is left alone if rounding would add more than this share to its output's deviation.
MOST_ERROR = 0.1


class Held(NamedTuple):
    """A value of the new program, and a bound on its size in a row that passes the checks."""

    array: jax.Array
    bound: float

    @classmethod
    def of(cls, array: jax.Array, bound: float) -> "Held":
        """Drops a bound below which the array's type could overflow. Integers may always wrap."""
        if array.dtype == bool:
            return cls(array, 1.0)
        if not jnp.issubdtype(array.dtype, jnp.floating):
            return cls(array, math.inf)
        fits = bound <= min(FINITE, float(jnp.finfo(array.dtype).max) / 2)
        return cls(array, bound if fits else math.inf)


class Writer(abc.ABC):
    """Call it once, under a trace, with one row and the arrays of its context.

    Attributes:
        chosen: The layers that get the lower precision.
    """

    def __init__(self, plain: Plain, calibration: Observations) -> None:
        self.plain = plain
        self.calibration = calibration
        self.chosen: set[LinearLayer] = set()
        self.values: dict[Variable, Held] = {}
        self._layers = {layer.output: layer for layer in calibration.layers}
        self._checks: list[jax.Array] = []
        self._scales: list[jax.Array] = []

    @abc.abstractmethod
    def lower(self, layer: LinearLayer) -> Held:
        """The output of a chosen layer."""

    @property
    def largest_input(self) -> float:
        """The size above which an entry of the input makes its row void."""
        return math.inf

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        body = self.plain.program.body
        for name, array in zip(body.inputs, arrays, strict=True):
            self.values[name] = Held(array, math.inf)
        if self.largest_input < math.inf and jnp.issubdtype(arrays[0].dtype, jnp.floating):
            self.require(body.inputs[0], needed=FINITE, checked=self.largest_input)
        for step in self.plain.steps:
            self.values.update(zip(step.outputs, self._write(step), strict=True))
        output = self.read(body.results[0], self.plain.program.output.dtype).array
        return self._voided(output)

    def read(self, operand: Operand, dtype: np.dtype) -> Held:
        """An operand, in the type that the original has for it."""
        constant = self.plain.constant(operand)
        if constant is None:
            return self.values[cast(Variable, operand)]
        return Held(self._compact(constant.astype(dtype)), bound_of_constant(constant))

    def require(self, name: Variable, *, needed: float, checked: float) -> Held:
        """The value, with a bound of at most `needed`. Any check allows sizes up to `checked`."""
        array, bound = self.values[name]
        if not bound <= needed:
            self._checks.append((jnp.abs(array) <= checked).all())  # False for a NaN.
            self.values[name] = Held(array, checked)
        return self.values[name]

    def scale(self, vector: np.ndarray, dtype: jax.typing.DTypeLike = np.float32) -> jax.Array:
        """A scale or a shift as a weight. Should it ever not be finite, every row is void."""
        array = jnp.asarray(vector.astype(dtype))
        self._scales.append(array)
        return array

    def keep(self, step: Step) -> Sequence[Held]:
        """The outputs of any other step."""
        pairs = zip(step.operands, step.operand_types, strict=True)
        return self.apply(step, [self.read(operand, kind.dtype) for operand, kind in pairs])

    def apply(self, step: Step, operands: Sequence[Held]) -> Sequence[Held]:
        """The step on these operands."""
        if changes_nothing(step):
            return operands
        arrays = [operand.array for operand in operands]
        bound = bound_of_step(step, [operand.bound for operand in operands])
        sliced = in_slices(step, arrays[0])
        outputs = run_step(self.plain.program, step, arrays) if sliced is None else [sliced]
        return [Held.of(output, bound) for output in outputs]

    def _write(self, step: Step) -> Sequence[Held]:
        layer = self._layers.get(step.outputs[0])
        if layer is None:
            return self.keep(step)
        if layer in self.chosen:
            return [self.lower(layer)]
        (output,) = self.keep(step)
        bound = self.values[layer.input].bound * gain_of(layer.kernel)
        return [Held.of(output.array, bound)]

    def _compact(self, constant: np.ndarray) -> jax.Array:
        """The constant as a weight that has only one entry along an axis where all are equal."""
        smaller = constant
        for axis in range(constant.ndim):
            first = smaller[(slice(None),) * axis + (slice(0, 1),)]
            if ((smaller == first) | (np.isnan(smaller) & np.isnan(first))).all():
                smaller = first
        if smaller.ndim == 0:
            return cast(jax.Array, smaller)  # A literal.
        if smaller.size == 1 and not np.isfinite(smaller).all():
            # The unused branch of a `where`, as in `jnp.var`. Among the weights it would void
            # every row.
            return jnp.broadcast_to(smaller.reshape(()), constant.shape)
        is_vector = smaller.size == max(smaller.shape)
        if is_vector and jnp.issubdtype(smaller.dtype, jnp.floating) and np.isfinite(smaller).all():
            return jnp.broadcast_to(self.scale(smaller, smaller.dtype), constant.shape)
        return jnp.broadcast_to(jnp.asarray(smaller), constant.shape)

    def _voided(self, output: jax.Array) -> jax.Array:
        """The output, or NaN if a check has failed."""
        checks = list(self._checks)
        for dtype in dict.fromkeys(scale.dtype for scale in self._scales):
            alike = [scale.ravel() for scale in self._scales if scale.dtype == dtype]
            checks.append(jnp.isfinite(jax.lax.concatenate(alike, 0)).all())
        output = jnp.asarray(output, jnp.promote_types(output.dtype, jnp.float32))
        if not checks:
            return output
        return jnp.where(functools.reduce(jnp.logical_and, checks), output, jnp.nan)
