"""Running a `Program` under the current trace, which may be on another mesh than its own."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.sharding import NamedSharding

from smoothjax._program.primitives import OPAQUE, PRODUCTS, REDUCTIONS, Kind
from smoothjax._program.program import Body, Load, Program, Step
from smoothjax._program.signature import MAY_DRAW, Operand, Variable, partitionable
from smoothjax._validation import Context

Values = dict[Variable, jax.Array]
Arrays = Sequence[jax.Array]
BodyCall = Callable[..., list[jax.Array]]  # From the inputs of a body to its results.
_stored = jax.lax.optimization_barrier
# The maxima and minima, and the side that each picks.
_SIGNS = {
    **dict.fromkeys([Kind.MAX, Kind.AXIS_MAX, Kind.WINDOW_MAX, Kind.RUNNING_MAX], 1),
    **dict.fromkeys([Kind.MIN, Kind.AXIS_MIN, Kind.WINDOW_MIN, Kind.RUNNING_MIN], -1),
}


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """A way to run programs.

    Attributes:
        mend_extremes: Whether maxima and minima need help to keep a NaN. If they drop it, a model
            that computes NaN may seem constant, and be certified at the largest radius.
        channels_last: Whether convolutions get their channels last, between transposes.
        isolates: Whether barriers keep each product and reduction from being fused with others.
        stores_bfloat16: Whether a barrier follows each value in bfloat16, so that none is fused.
    """

    mend_extremes: bool = False
    channels_last: bool = False
    isolates: bool = False
    stores_bfloat16: bool = False

    def __call__(self, program: Program, rows: jax.Array, context: Context = None) -> jax.Array:
        return self._call(program, program.body, rows, *jax.tree.leaves(context))[0]

    def values(
        self,
        program: Program,
        given: Mapping[Variable, jax.Array],
        *,
        body: Body | None = None,
        without: Set[Variable] | None = None,
    ) -> Values:
        """Computes every value that follows from the given ones. XLA drops those that are unused.

        Args:
            body: One of the program's bodies, by default the outermost.
            without: Leaves out the steps that compute these, and those that only have an effect.
        """
        values: Values = dict(given)
        for step in (body or program.body).steps:
            if isinstance(step, Load):
                weight = program.weights[step.weight]
                value = jax.new_ref(weight) if step.mutable else weight
                values.setdefault(step.output, cast(jax.Array, value))
                continue
            wanted = without is None or (step.outputs and without.isdisjoint(step.outputs))
            if wanted and all(x in values for x in step.operands if isinstance(x, Variable)):
                names = source_info_util.current_name_stack() + step.names
                with source_info_util.user_context(
                    step.equation.source_info.traceback, name_stack=names
                ):
                    results = self.apply(program, step, [fetch(values, x) for x in step.operands])
                pairs = zip(step.outputs, results, strict=True)
                values.update((x, result) for x, result in pairs if x not in given)
        return values

    def apply(self, program: Program, step: Step, operands: list[jax.Array]) -> Arrays:
        """The outputs of one step."""
        outputs = self._apply(program, step, operands)
        if self.stores_bfloat16:
            return [_stored(x) if _is_bfloat16(x) else x for x in outputs]
        return outputs

    def _apply(self, program: Program, step: Step, operands: list[jax.Array]) -> Arrays:
        if step.bodies:
            bodies = [functools.partial(self._call, program, body) for body in step.bodies]
            run = {Kind.SCAN: _scan, Kind.WHILE: _while, Kind.COND: _cond}[step.kind]
            return run(step, bodies, operands)
        if step.kind is Kind.PLACEMENT:
            return [_constrain(operands[0], step.placement)]
        if step.kind in PRODUCTS:
            product = functools.partial(self._product, step)
            if self.channels_last and step.kind is Kind.CONVOLUTION:
                return [_convolve_channels_last(step, product, *operands)]
            return [product(*operands)]
        outputs = _keeping_nan(step, operands) if self.mend_extremes else _bind(step, *operands)
        return list(map(self._alone, outputs)) if step.kind in REDUCTIONS else outputs

    def _product(self, step: Step, *operands: jax.Array, **changes: object) -> jax.Array:
        params = _without_mesh(step) | changes
        grouped = step.params.get("feature_group_count", 1) > 1
        if self.isolates and grouped and _is_bfloat16(operands[0]):
            # In float32 the products are the same, and a hundred times as fast.
            operands = tuple(x.astype(jnp.float32) for x in operands)
            params |= {"preferred_element_type": None}
        y = self._alone(step.equation.primitive.bind(*map(self._alone, operands), **params))
        return y.astype(dtype) if y.dtype != (dtype := step.output_types[0].dtype) else y

    def _alone(self, value: jax.Array) -> jax.Array:
        return _stored(value) if self.isolates else value

    def _call(self, program: Program, body: Body, *arguments: jax.Array) -> list[jax.Array]:
        values = self.values(program, dict(zip(body.inputs, arguments, strict=True)), body=body)
        return [fetch(values, result) for result in body.results]


def fetch(values: Values, operand: Operand) -> jax.Array:
    """The value of a variable, or a literal, which serves as an array."""
    return values[operand] if isinstance(operand, Variable) else cast(jax.Array, operand)


def _is_bfloat16(value: object) -> bool:
    return may_hold_nan(value) and jax.typeof(value).dtype == jnp.bfloat16


def _bind(step: Step, *operands: jax.Array) -> Arrays:
    primitive = step.equation.primitive
    with contextlib.ExitStack() as stack:
        if step.kind in MAY_DRAW:
            stack.enter_context(jax.threefry_partitionable(partitionable(step.equation)))
        results = primitive.bind(*operands, **primitive.get_bind_params(_without_mesh(step)))
    return results if primitive.multiple_results else [results]


def _convolve_channels_last(
    step: Step, convolve: Callable[..., jax.Array], x: jax.Array, kernel: jax.Array
) -> jax.Array:
    """The same convolution with the axes `[batch, ..., channels]` and `[..., inputs, outputs]`."""
    axes, rank = step.params["dimension_numbers"], x.ndim
    images, kernels = (0, rank - 1, *range(1, rank - 1)), (rank - 1, rank - 2, *range(rank - 2))

    def moved(array: jax.Array, old: Sequence[int], new: Sequence[int]) -> jax.Array:
        return jax.lax.transpose(array, [old[new.index(axis)] for axis in range(rank)])

    numbers = jax.lax.ConvDimensionNumbers(images, kernels, images)
    operands = moved(x, axes.lhs_spec, images), moved(kernel, axes.rhs_spec, kernels)
    return moved(convolve(*operands, dimension_numbers=numbers), images, axes.out_spec)


def _keeping_nan(step: Step, operands: Arrays) -> Arrays:
    """The outputs of a step, with any NaN put back that a maximum or a minimum on a CPU drops."""
    if step.kind in OPAQUE and not step.kinds.isdisjoint({Kind.UNKNOWN, *_SIGNS}):
        # What it does with a NaN cannot be followed, so one that goes in spoils all that comes out.
        spoiled = any_true(jnp.isnan(x).any() for x in operands if may_hold_nan(x))
        outputs = _bind(step, *operands)
        return [jnp.where(spoiled, jnp.nan, x) if may_hold_nan(x) else x for x in outputs]
    kinds = step.kinds - {Kind.REDUCTION}
    sign = _SIGNS.get(kinds.pop()) if len(kinds) == 1 == len(step.outputs) else None
    if sign is None or not jnp.issubdtype(dtype := step.output_types[0].dtype, jnp.floating):
        return _bind(step, *operands)

    def mended(*operands: jax.Array) -> Arrays:
        (mark,) = _bind(step, *(jnp.where(jnp.isnan(x), sign, 0).astype(dtype) for x in operands))
        return [jnp.where(mark == sign, jnp.nan, _bind(step, *operands)[0])]

    plain = functools.partial(_bind, step)
    return jax.lax.platform_dependent(*operands, cpu=mended, default=plain)


def may_hold_nan(value: object) -> bool:
    """Whether it is an array of real or complex floats, and no `jax.Ref`."""
    aval = jax.typeof(value)
    return isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.inexact)


def any_true(flags: Iterable[jax.Array | np.bool_]) -> jax.Array:
    """Like `any`, for scalars that may be traced."""
    return jnp.stack([False, *(x for x in flags if x is not np.False_)]).any()


def _scan(step: Step, bodies: Sequence[BodyCall], operands: list[jax.Array]) -> Arrays:
    carried, options = step.carried, step.params

    def turn(carry: list[jax.Array], slices: Arrays) -> tuple[list[jax.Array], Arrays]:
        results = bodies[0](*operands[: carried.start], *carry, *slices)
        return results[: len(carry)], results[len(carry) :]

    carry, stacked = jax.lax.scan(
        turn,
        operands[carried],
        operands[carried.stop :],
        **{name: options[name] for name in ("length", "reverse", "unroll")},
    )
    return [*carry, *stacked]


def _while(step: Step, bodies: Sequence[BodyCall], operands: list[jax.Array]) -> Arrays:
    def call(which: int, carry: list[jax.Array]) -> list[jax.Array]:
        return bodies[which](*step.arguments([*operands[: step.carried.start], *carry])[which])

    def turn(carry: list[jax.Array]) -> list[jax.Array]:
        """Under `vmap` each mapped value has its own test, and one that fails it stands still."""
        if not step.tests_each_lane:
            return call(1, carry)
        (lanes,) = call(0, carry)
        masks = (jax.lax.broadcast_in_dim(lanes, x.shape, range(lanes.ndim)) for x in carry)
        return list(map(jax.lax.select, masks, call(1, carry), carry))

    return jax.lax.while_loop(
        lambda carry: jnp.any(call(0, carry)[0]), turn, operands[step.carried]
    )


def _cond(step: Step, bodies: Sequence[BodyCall], operands: list[jax.Array]) -> Arrays:
    platforms = step.params.get("branches_platforms")
    if platforms is None:
        return jax.lax.switch(operands[0], bodies, *operands[1:])
    pairs = zip(platforms, bodies, strict=True)
    branches = {name: body for names, body in pairs for name in names or ["default"]}
    return jax.lax.platform_dependent(*operands[1:], **branches)


def _constrain(value: jax.Array, sharding: object) -> jax.Array:
    """A device that runs the whole model on rows of its own has no use for constraints."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or not mesh.are_all_axes_auto or not isinstance(sharding, NamedSharding):
        return value
    return jax.lax.with_sharding_constraint(value, NamedSharding(mesh, sharding.spec))


def _without_mesh(step: Step) -> dict[str, object]:
    """The engine leaves shardings to the compiler, so those that were part of types are dropped."""
    params = dict(step.params)
    if step.kind is Kind.SHARD_MAP:
        mesh = jax.sharding.get_abstract_mesh()
        return params if mesh.empty else {**params, "mesh": mesh}
    if step.equation.primitive is jax.lax.device_put_p:
        places = tuple(None if isinstance(x, NamedSharding) else x for x in params["devices"])
        return {**params, "devices": places}
    return {key: None if isinstance(x, NamedSharding) else x for key, x in params.items()}
