"""The model that `quantize` returns for a JAX model."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from smoothjax._data.intake import Intake
from smoothjax._guards.demands import Demand, demand
from smoothjax._noise.base import Shape
from smoothjax._pooling import MayPool, Pooled, pool, pooled_shape
from smoothjax._program.caches import as_usual
from smoothjax._program.interpreter import run_program
from smoothjax._program.program import Program
from smoothjax._pytree import Pytree, static_field
from smoothjax._quantization.comparison import QuantizationReport
from smoothjax._validation import Context


class RowType(NamedTuple):
    """The shape of one input, or of its row of the context, and the name of its type."""

    shape: Shape
    dtype: str


def context_names(context: Context) -> tuple[str, ...]:
    """Where each array is in the context, such as `['gain']` or `[0]`."""
    return tuple(jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(context))


@dataclasses.dataclass(eq=False, kw_only=True, repr=False)
class Quantized(Pytree, MayPool):
    """What `quantize` makes of a JAX model: a function of a batch, and a pytree of its weights.

    It keeps nothing of the original, so later changes to that do not reach it.

    Attributes:
        dtype: The name of the type that its layers were lowered to.
        lowered_layers: How many convolutions and dense layers multiply in that type.
        layers: How many there are. The others were left as they were.
        report: How it compared with the original. A model that was loaded has None.
        intake: How its inputs are read, as for the original.
    """

    _program: Program  # Of one row, after any pooling.
    _takes: tuple[RowType, ...] = static_field()  # The input, and each array of the context.
    _context_names: tuple[str, ...] = static_field()
    _pooling: int = static_field()
    _demands: tuple[Demand, ...] = static_field()
    dtype: str = static_field()
    lowered_layers: int = static_field()
    layers: int = static_field()
    intake: Intake | None = static_field(default=None)
    report: QuantizationReport | None = static_field(default=None)

    def __call__(self, x: ArrayLike, context: Context = None) -> jax.Array:
        names = context_names(context)
        if names != self._context_names:
            raise ValueError(
                f"This model was quantised with {_described(self._context_names)}, but is given "
                f"{_described(names)}."
            )
        rows, *others = self._checked([x, *jax.tree.leaves(context)])
        for check in self._demands:
            demand(check)
        with as_usual():  # The program captures nothing, so JAX may keep its trace.
            return _run(self._program, pool(rows, self._pooling), others)

    def __repr__(self) -> str:
        return f"Quantized({self.lowered_layers} of {self.layers} layers in {self.dtype})"

    def _checked(self, given: list[ArrayLike]) -> list[jax.Array]:
        arrays = []
        for array, wanted in zip(map(jnp.asarray, given), self._takes, strict=True):
            if not array.ndim or array.shape[1:] != wanted.shape:
                sides = ", ".join(["batch", *map(str, wanted.shape)])
                raise ValueError(
                    f"This model was quantised for arrays shaped [{sides}], not {array.shape}. "
                    "For another size, quantise the original again."
                )
            if not _fits(array.dtype, jnp.dtype(wanted.dtype)):
                raise TypeError(f"This model was quantised for {wanted.dtype}, not {array.dtype}.")
            arrays.append(array.astype(wanted.dtype))
        return arrays

    def _split_pooling(self, shape: Shape) -> Pooled | None:
        first, *others = self._takes
        if self._pooling == 1 or shape != first.shape:
            return None
        pooled = first._replace(shape=pooled_shape((1, *shape), self._pooling)[1:])
        rest = dataclasses.replace(self, _takes=(pooled, *others), _pooling=1)
        return Pooled(self._pooling, rest)


@jax.jit
def _run(program: Program, rows: jax.Array, context: list[jax.Array]) -> jax.Array:
    def of_one(row: jax.Array, context: list[jax.Array]) -> jax.Array:
        return run_program(program, row[None], [array[None] for array in context])[0]

    return jax.vmap(of_one)(rows, context)


def _described(names: tuple[str, ...]) -> str:
    return ", ".join(f"`context{name}`" for name in names) or "no `context`"


def _fits(given: np.dtype, wanted: np.dtype) -> bool:
    """Floats may round, but an integer must not wrap."""
    if jnp.issubdtype(wanted, jnp.floating):
        return jnp.issubdtype(given, jnp.floating)
    return np.can_cast(given, wanted)
