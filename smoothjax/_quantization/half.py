"""Layers in bfloat16 or float16.

cuDNN runs `relu(convolution + shortcut + bias)` as one kernel only if all of it has one type. So a
convolution's output stays in 16 bits through the sums, maxima and copies that follow it, up to the
next convolution. Any other step gets float32 again. A dense layer's output is float32 at once.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._program.parameters import Axes, dot_into, only_copies
from smoothjax._program.primitives import Kind
from smoothjax._program.program import Step
from smoothjax._program.signature import Operand, Variable
from smoothjax._quantization.layers import ConvolutionLayer, LinearLayer, multiplies_floats
from smoothjax._quantization.observing import Observations, Seen
from smoothjax._quantization.plain import Plain
from smoothjax._quantization.sizes import FINITE, bound_of_constant, gain_of
from smoothjax._quantization.writing import MOST_ERROR, Held, Writer

_HEADROOM = 8  # A layer is left alone unless its values stayed so far below the check.
_LEAST_WIDTH = 16  # A dense layer with fewer inputs or outputs gains nothing.


class _Limits(NamedTuple):
    """The size that a product's input may have, and the size up to which a check lets it pass."""

    needed: float
    checked: float


# Products are summed in float32. With inputs within these limits they give no NaN, which a fused
# ReLU could drop. In float16 they may give an infinity, which the next check finds. A shortcut and
# a bias within the limit cannot make up for minus infinity, so a ReLU is right to make that 0.
# bfloat16 has the range of float32, so one check in a dozen layers is enough.
_LIMITS = {"float16": _Limits(2.0**14, 2.0**14), "bfloat16": _Limits(FINITE, 2.0**32)}
_LARGEST_GAIN = 2.0**20


class HalfWriter(Writer):
    """Lowers each layer that is wide enough, and whose values the type holds well."""

    def __init__(self, plain: Plain, calibration: Observations, dtype: np.dtype) -> None:
        super().__init__(plain, calibration)
        self._dtype = dtype
        self._limits = _LIMITS[dtype.name]
        self.chosen = {
            layer for layer, seen in calibration.layers.items() if self._suits(layer, seen)
        }

    def lower(self, layer: LinearLayer) -> Held:
        kernel = layer.kernel.astype(self._dtype)
        dtype = layer.step.output_types[0].dtype
        if not isinstance(layer, ConvolutionLayer):
            x, bound = self._for_dense_product(layer.input)
            y = jnp.matmul(layer.arrange_input(x), kernel, preferred_element_type=jnp.float32)
            return Held(layer.restore_output(y).astype(dtype), math.inf)

        x, bound = self._checked(layer.input)
        x = layer.arrange_input(x.astype(self._dtype))
        axes = Axes.channels_last(x.ndim)
        convolve = dataclasses.replace(layer.settings, axes=axes, sum_type=None)
        y = convolve(x, jnp.asarray(kernel))
        return Held(layer.restore_output(y), bound * gain_of(layer.kernel))

    def keep(self, step: Step) -> Sequence[Held]:
        of_row = [operand for operand in step.operands if self.plain.constant(operand) is None]
        names = cast(list[Variable], of_row)
        if step.kind is Kind.DOT and len(names) == 2 and self._lowers_attention(step):
            left, right = (self._for_dense_product(name).array for name in names)
            product = dot_into(step, left, right, jnp.float32)
            return [Held(product.astype(step.output_types[0].dtype), math.inf)]
        if not self._stays_half(step, names):
            return super().keep(step)
        if step.kind is Kind.ADD and len(names) == 2:
            # Two infinities could make a NaN. The earlier operand is the shortcut, and a check on
            # the other would keep its convolution from being fused.
            self._checked(min(names, key=lambda name: name.index))
        outputs = self.apply(step, [self._in_half(operand) for operand in step.operands])
        if step.kind is Kind.WINDOW_MAX:
            return [Held(_stored_as_a_batch(array), bound) for array, bound in outputs]
        return outputs

    def read(self, operand: Operand, dtype: np.dtype) -> Held:
        held = super().read(operand, dtype)
        if self.plain.constant(operand) is not None or held.array.dtype == dtype:
            return held
        array, bound = self._checked(cast(Variable, operand))
        # Without options, XLA on a CPU fuses steps in bfloat16 and a later reduction into garbage.
        # See `_passes/cpu/bfloat16.py`, which does not run when the model is called directly.
        return Held(jax.lax.optimization_barrier(array).astype(dtype), bound)

    def _in_half(self, operand: Operand) -> Held:
        return super().read(operand, self._dtype)

    def _checked(self, name: Variable) -> Held:
        return self.require(name, needed=self._limits.needed, checked=self._limits.checked)

    def _for_dense_product(self, name: Variable) -> Held:
        """bfloat16 holds what float32 does, so a NaN goes the same way as in the original."""
        array, bound = self.values[name] if self._dtype == jnp.bfloat16 else self._checked(name)
        return Held(array.astype(self._dtype), bound)

    def _lowers_attention(self, step: Step) -> bool:
        """Its operands were not calibrated, so only bfloat16 is sure to hold them."""
        has_dense = any(not isinstance(layer, ConvolutionLayer) for layer in self.chosen)
        return self._dtype == jnp.bfloat16 and has_dense and multiplies_floats(step)

    def _stays_half(self, step: Step, of_row: list[Variable]) -> bool:
        is_simple = step.kind in (Kind.ADD, Kind.MAX, Kind.WINDOW_MAX) or only_copies(step)
        if not is_simple or any(self.values[name].array.dtype != self._dtype for name in of_row):
            return False
        constants = (self.plain.constant(operand) for operand in step.operands)
        return all(
            bound_of_constant(constant) <= self._limits.checked
            and jnp.issubdtype(constant.dtype, jnp.floating)
            for constant in constants
            if constant is not None
        )

    def _suits(self, layer: LinearLayer, seen: Seen) -> bool:
        if not isinstance(layer, ConvolutionLayer) and min(layer.kernel.shape) < _LEAST_WIDTH:
            return False
        largest = max(seen.input.reach.max(), seen.output.reach.max(), np.abs(layer.kernel).max())
        if largest * _HEADROOM > self._limits.checked or gain_of(layer.kernel) > _LARGEST_GAIN:
            return False
        return self._error(layer, seen) <= MOST_ERROR

    def _error(self, layer: LinearLayer, seen: Seen) -> float:
        """The deviation that rounding is expected to add, as a share of the output's."""
        floats = jnp.finfo(self._dtype)

        def rounding_variance(mean_square: np.ndarray) -> np.ndarray:
            return (
                float(floats.eps) ** 2 * mean_square + float(floats.smallest_subnormal) ** 2
            ) / 12

        lost = layer.kernel.astype(self._dtype).astype(np.float32) - layer.kernel
        # A grouped convolution has fewer inputs for each output. Its groups are taken as alike.
        inputs = seen.input.mean_square.reshape(-1, layer.kernel.shape[-2]).mean(0)
        added = _by_input(layer.kernel) @ rounding_variance(inputs) + _by_input(lost) @ inputs
        if isinstance(layer, ConvolutionLayer):
            added += rounding_variance(seen.output.mean_square).sum()
        return math.sqrt(added / max(seen.output.variance.sum(), np.finfo(np.float64).tiny))


def _stored_as_a_batch(x: jax.Array) -> jax.Array:
    """The same array, which XLA can now give to cuDNN as a shortcut.

    Mapped over a batch, each value has an axis of size 1, which only a convolution drops. XLA joins
    a sum to the convolution only if it sees that the other term has been without that axis too.
    """
    if x.shape[0] != 1:
        return x
    return jax.lax.optimization_barrier(x.reshape(x.shape[1:])).reshape(x.shape)


def _by_input(kernel: np.ndarray) -> np.ndarray:
    """The sum of the squares that each input channel is multiplied with."""
    return np.square(kernel).reshape(-1, *kernel.shape[-2:]).sum((0, 2), dtype=np.float64)
