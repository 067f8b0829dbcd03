"""The parameters of JAX's primitives, in plain words, for the packages that must not read them.

Each function takes a step of one kind. If JAX renames a parameter, only this package changes.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from smoothjax._program.primitives import Kind
from smoothjax._program.program import Step

Padding = tuple[tuple[int, int], ...]  # Before and after each axis.


class Axes(NamedTuple):
    """Where a convolution's arrays have their axes.

    Attributes:
        images: The batch, the channels and then the spatial axes of its first operand.
        kernel: The output channels, the input channels and then the spatial axes of its second.
        output: As for `images`.
    """

    images: tuple[int, ...]
    kernel: tuple[int, ...]
    output: tuple[int, ...]

    @classmethod
    def channels_last(cls, rank: int) -> Self:
        """Images `[batch, ..., channels]`, and a kernel `[..., inputs, outputs]`."""
        images = (0, rank - 1, *range(1, rank - 1))
        kernel = (rank - 1, rank - 2, *range(rank - 2))
        return cls(images, kernel, images)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvolutionStep:
    """The settings of a convolution. Call it to convolve, perhaps after `dataclasses.replace`.

    Attributes:
        image_dilation: How far apart the pixels are put, with zeros between them.
        sum_type: The type of the output, or None for that of the operands.
    """

    axes: Axes
    strides: tuple[int, ...]
    padding: Padding
    image_dilation: tuple[int, ...]
    sum_type: DTypeLike | None
    step: Step

    @classmethod
    def of(cls, step: Step) -> Self:
        return cls(
            axes=Axes(*step.params["dimension_numbers"]),
            strides=tuple(step.params["window_strides"]),
            padding=tuple(map(tuple, step.params["padding"])),
            image_dilation=tuple(step.params["lhs_dilation"]),
            sum_type=step.params["preferred_element_type"],
            step=step,
        )

    @property
    def kernel_dilation(self) -> tuple[int, ...]:
        return tuple(self._params["rhs_dilation"])

    @property
    def is_dilated(self) -> bool:
        return any(n != 1 for n in (*self.image_dilation, *self.kernel_dilation))

    @property
    def has_default_precision(self) -> bool:
        """Whether the caller has left it to the device how finely float32 is multiplied."""
        return self._params["precision"] is None

    @property
    def groups_channels(self) -> bool:
        return self._params["feature_group_count"] > 1

    @property
    def groups_rows(self) -> bool:
        return self._params["batch_group_count"] > 1

    @property
    def _params(self) -> Mapping[str, Any]:
        return self.step.params

    def __call__(self, images: jax.Array, kernel: jax.Array) -> jax.Array:
        changes = {
            "dimension_numbers": jax.lax.ConvDimensionNumbers(*self.axes),
            "window_strides": self.strides,
            "padding": self.padding,
            "lhs_dilation": self.image_dilation,
            "preferred_element_type": self.sum_type,
        }
        return self.step.equation.primitive.bind(
            images, kernel, **without_mesh(self.step) | changes
        )


class Window(NamedTuple):
    """The window of a pooling, with an entry for each axis of its operand."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    padding: Padding
    is_dilated: bool


def window_of(step: Step) -> Window:
    params = step.params
    dilations = (*params["base_dilation"], *params["window_dilation"])
    is_dilated = any(n != 1 for n in dilations)
    sizes = params["window_dimensions"]
    return Window(sizes, params["window_strides"], params["padding"], is_dilated)


def window_of_max_gradient(step: Step) -> Window | None:
    """That of a max pooling, if the step is its gradient: a function of slopes and the images."""
    params = step.params
    if step.signature.name != "select_and_scatter_add" or params["select_prim"] is not jax.lax.ge_p:
        return None
    return Window(params["window_dimensions"], params["window_strides"], params["padding"], False)


def terms_of(step: Step) -> int:
    """How many entries an `AXIS_SUM` or a `WINDOW_SUM` adds up for each entry of its output."""
    if step.kind is Kind.WINDOW_SUM:
        return math.prod(window_of(step).sizes)
    shape = step.operand_types[0].shape
    return math.prod(shape[axis] for axis in step.params["axes"])


def reduced_axes(step: Step) -> tuple[int, ...]:
    """Those of an `AXIS_SUM` or an `AXIS_MAX`."""
    return tuple(step.params["axes"])


def is_dense_layer(step: Step) -> bool:
    """Whether a `DOT` is `x @ matrix`."""
    left, right = step.operand_types
    summed, paired = step.params["dimension_numbers"]
    return summed == ((left.ndim - 1,), (0,)) and paired == ((), ()) and right.ndim == 2


def summed_axes(step: Step) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The axes of each operand that a `DOT` sums over."""
    (left, right), _ = step.params["dimension_numbers"]
    return tuple(left), tuple(right)


def pairs_axes(step: Step) -> bool:
    """Whether a `DOT` is a stack of products, as in attention."""
    _, (left, _) = step.params["dimension_numbers"]
    return len(left) > 0


def dot_into(step: Step, left: jax.Array, right: jax.Array, sum_type: DTypeLike) -> jax.Array:
    """A `DOT` of operands that may have another type than it was traced with."""
    numbers = step.params["dimension_numbers"]
    return jax.lax.dot_general(left, right, numbers, preferred_element_type=sum_type)


def is_squashing(step: Step) -> bool:
    """Whether it turns every number into one from -1 to 1."""
    return step.signature.name in ("logistic", "tanh", "erf")


def only_copies(step: Step) -> bool:
    """Whether each entry of its output is one of its operands' entries, or that one's negative."""
    kinds = (Kind.RESHAPE, Kind.SQUEEZE, Kind.TRANSPOSE, Kind.SLICE, Kind.CONCATENATE, Kind.NEGATE)
    names = ("abs", "broadcast_in_dim", "pad", "rev", "select_n", "split", "stack", "tile")
    return step.kind in (*kinds, Kind.BARRIER) or step.signature.name in names


def changes_nothing(step: Step) -> bool:
    """Whether each output is its own operand, with at most another name, place or gradient."""
    is_marker = step.signature.name in ("copy", "name", "stop_gradient")
    return is_marker or step.kind in (Kind.PLACEMENT, Kind.TRANSFER)


def turns_of(step: Step) -> range:
    """The slices of a `SCAN`, in the order in which it takes them."""
    turns = range(step.params["length"])
    return turns[::-1] if step.params["reverse"] else turns


def portable_branch(step: Step) -> int | None:
    """The number of the default branch, if a `COND` chooses by the platform and has one."""
    platforms = step.params.get("branches_platforms") or ()
    return platforms.index(None) if None in platforms else None


def permutes_first(step: Step) -> bool:
    """Whether a `RESHAPE` transposes its operand before it reshapes it."""
    return step.params["dimensions"] is not None


def squeezed_axes(step: Step) -> Sequence[int]:
    """The axes that a `SQUEEZE` removes."""
    return step.params["dimensions"]


def mesh_of(step: Step) -> Any:
    """The mesh of a `SHARD_MAP`, which may be abstract."""
    return step.params["mesh"]


def placement_of(step: Step) -> jax.sharding.Sharding:
    """Where a `PLACEMENT` wants its operand."""
    return step.params["sharding" if "sharding" in step.params else "dst_sharding"]


def without_mesh(step: Step) -> dict[str, object]:
    """The parameters of any step, without the mesh that it was traced on.

    The engine leaves shardings to the compiler, so those that were part of types are dropped.
    """

    def unplaced(value: object) -> object:
        return None if isinstance(value, NamedSharding) else value

    params = dict(step.params)
    if step.kind is Kind.SHARD_MAP:
        mesh = jax.sharding.get_abstract_mesh()
        return params if mesh.empty else {**params, "mesh": mesh}
    if step.kind is Kind.TRANSFER:
        return {**params, "devices": tuple(map(unplaced, params["devices"]))}
    return {key: unplaced(value) for key, value in params.items()}
