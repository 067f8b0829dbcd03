"""The layers of a model: products of its row with a fixed kernel, each brought into one form.

In that form the channels are the last axis of the inputs and of the outputs. The kernel is
`[*taps, inputs, outputs]`, where a dense layer has no taps.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._program.parameters import Axes, ConvolutionStep, pairs_axes, summed_axes
from smoothjax._program.primitives import PRODUCTS, Kind
from smoothjax._program.program import Step
from smoothjax._program.signature import Variable
from smoothjax._quantization.plain import Plain


@dataclasses.dataclass(frozen=True, eq=False)
class LinearLayer(abc.ABC):
    """A product with a fixed kernel.

    Attributes:
        side: Which operand of the step depends on the row.
        weights: The other operand, as the step takes it.
    """

    step: Step
    side: int
    weights: np.ndarray

    @property
    def input(self) -> Variable:
        return cast(Variable, self.step.operands[self.side])

    @property
    def output(self) -> Variable:
        return self.step.outputs[0]

    @property
    def positions(self) -> int:
        """How many pixels or tokens of a row the kernel is applied at."""
        return self.step.output_types[0].size // self.kernel.shape[-1]

    @property
    def multiplications(self) -> int:
        return self.positions * self.kernel.size

    @property
    @abc.abstractmethod
    def kernel(self) -> np.ndarray:
        """The weights in float32, as `[*taps, inputs, outputs]`."""

    @property
    @abc.abstractmethod
    def input_axes(self) -> tuple[int, ...]:
        """The axes of the input that `arrange_input` goes by."""

    @abc.abstractmethod
    def arrange_input(self, x: jax.Array) -> jax.Array:
        """From the step's operand to the common form."""

    @abc.abstractmethod
    def arrange_output(self, y: jax.Array) -> jax.Array:
        """From the step's output to the common form."""

    @abc.abstractmethod
    def restore_output(self, y: jax.Array) -> jax.Array:
        """Undoes `arrange_output`."""


class ConvolutionLayer(LinearLayer):
    @functools.cached_property
    def settings(self) -> ConvolutionStep:
        return ConvolutionStep.of(self.step)

    @functools.cached_property
    def kernel(self) -> np.ndarray:
        moved = np.moveaxis(self.weights, self.settings.axes.kernel, self._common.kernel)
        return moved.astype(np.float32)

    @property
    def input_axes(self) -> tuple[int, ...]:
        return tuple(self.settings.axes.images)

    def arrange_input(self, x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x, self.input_axes, self._common.images)

    def restore_input(self, x: jax.Array) -> jax.Array:
        """Undoes `arrange_input`."""
        return jnp.moveaxis(x, self._common.images, self.input_axes)

    def arrange_output(self, y: jax.Array) -> jax.Array:
        return jnp.moveaxis(y, self.settings.axes.output, self._common.output)

    def restore_output(self, y: jax.Array) -> jax.Array:
        return jnp.moveaxis(y, self._common.output, self.settings.axes.output)

    @property
    def _common(self) -> Axes:
        return Axes.channels_last(self.weights.ndim)


class DenseLayer(LinearLayer):
    """Its common form is a matrix, with a line for each token."""

    @functools.cached_property
    def kernel(self) -> np.ndarray:
        summed = summed_axes(self.step)[1 - self.side]
        moved = np.moveaxis(self.weights, summed, range(len(summed)))
        return moved.reshape(math.prod(moved.shape[: len(summed)]), -1).astype(np.float32)

    @property
    def input_axes(self) -> tuple[int, ...]:
        return summed_axes(self.step)[self.side]

    def arrange_input(self, x: jax.Array) -> jax.Array:
        summed = self.input_axes
        return jnp.moveaxis(x, summed, range(-len(summed), 0)).reshape(-1, len(self.kernel))

    def arrange_output(self, y: jax.Array) -> jax.Array:
        # The output has the axes of the first operand first.
        outputs = self.kernel.shape[1]
        return y.reshape(-1, outputs) if self.side == 0 else y.reshape(outputs, -1).T

    def restore_output(self, y: jax.Array) -> jax.Array:
        return (y if self.side == 0 else y.T).reshape(self.step.output_types[0].shape)


def find_layers(plain: Plain) -> Iterator[LinearLayer]:
    """In the order in which they run. A product of two values of the row is no layer."""
    for step in plain.steps:
        if step.kind not in PRODUCTS or not multiplies_floats(step):
            continue
        left, right = map(plain.constant, step.operands)
        if step.kind is Kind.CONVOLUTION:
            if right is not None and not ConvolutionStep.of(step).groups_rows:
                yield ConvolutionLayer(step, 0, right)
        elif right is not None and not pairs_axes(step):
            yield DenseLayer(step, 0, right)
        elif left is not None and not pairs_axes(step):
            yield DenseLayer(step, 1, left)


def work_of(layers: Iterable[LinearLayer]) -> int:
    """Their multiplications for one row. It is at least 1, so that it can divide a budget."""
    return max(sum(layer.multiplications for layer in layers), 1)


def multiplies_floats(product: Step) -> bool:
    arrays = (*product.operand_types, *product.output_types)
    return all(array.size and jnp.issubdtype(array.dtype, jnp.floating) for array in arrays)
