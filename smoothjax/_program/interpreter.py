"""Running a `Program` under the current trace, which may be on another mesh than its own."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.sharding import NamedSharding

from smoothjax._backend.folding import Folded, fold
from smoothjax._program.extremes import keeping_nan
from smoothjax._program.program import Body, Load, Operand, Program, Step
from smoothjax._program.signature import Slot, partitionable
from smoothjax._validation import Context

# Operations that only say where a value should be, and the parameter that says it.
PLACEMENTS = {"sharding_constraint": "sharding", "reshard": "dst_sharding"}

Values = dict[Slot, Any]


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """A way to run programs.

    Attributes:
        mend_extremes: Whether maxima and minima need help to keep a NaN.
        fused: Whether oneDNN runs the convolutions.
    """

    mend_extremes: bool = False
    fused: bool = False

    def __call__(self, program: Program, rows: jax.Array, context: Context = None) -> jax.Array:
        body = fold(program.body) if self.fused else program.body
        return self._call(program, body, rows, *jax.tree.leaves(context))[0]

    def values(self, program: Program, body: Body, given: Mapping[Slot, jax.Array]) -> Values:
        """Computes every value that follows from the given slots. XLA drops the unused ones."""
        values: Values = dict(given)
        for step in body.steps:
            if isinstance(step, Load):
                weight = program.weights[step.weight]
                values.setdefault(step.output, jax.new_ref(weight) if step.mutable else weight)
            elif all(x in values for x in step.operands if isinstance(x, Slot)):
                names = source_info_util.current_name_stack() + step.names
                with source_info_util.user_context(
                    step.equation.source_info.traceback, name_stack=names
                ):
                    results = self._apply(program, step, [fetch(values, x) for x in step.operands])
                values.update(
                    (s, x) for s, x in zip(step.outputs, results, strict=True) if s not in given
                )
        return values

    def _call(self, program: Program, body: Body, *arguments: Any) -> list[Any]:
        values = self.values(program, body, dict(zip(body.inputs, arguments, strict=True)))
        return [fetch(values, result) for result in body.results]

    def _apply(self, program: Program, step: Step, operands: list[Any]) -> Sequence[Any]:
        bodies = [functools.partial(self._call, program, body) for body in step.bodies]
        if bodies:
            return {"scan": _scan, "while": _while, "cond": _cond}[step.name](
                step, bodies, operands
            )
        if step.name in PLACEMENTS:
            return [_constrain(operands[0], step.equation.params[PLACEMENTS[step.name]])]
        primitive, params = step.equation.primitive, _without_mesh(step)
        operation: Callable = functools.partial(primitive.bind, **primitive.get_bind_params(params))
        if step.name.startswith("random_"):  # The bits depend on a setting at the time of tracing.
            with jax.threefry_partitionable(partitionable(step.equation)):
                return [operation(*operands)]
        if self.mend_extremes:
            operation = keeping_nan(step.equation, operation)
        results: Any = (
            step.apply(operation, operands) if isinstance(step, Folded) else operation(*operands)
        )
        return results if primitive.multiple_results else [results]


def fetch(values: Values, operand: Operand) -> Any:
    """The value in a slot, or a literal."""
    return values[operand] if isinstance(operand, Slot) else operand


def _scan(step: Step, bodies: Sequence[Callable], operands: list[Any]) -> Sequence[Any]:
    carried, options = step.carried, step.equation.params

    def turn(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        results = bodies[0](*operands[: carried.start], *carry, *slices)
        return results[: len(carry)], results[len(carry) :]

    carry, stacked = jax.lax.scan(
        turn,
        operands[carried],
        operands[carried.stop :],
        **{name: options[name] for name in ("length", "reverse", "unroll")},
    )
    return [*carry, *stacked]


def _while(step: Step, bodies: Sequence[Callable], operands: list[Any]) -> Sequence[Any]:
    def call(which: int, carry: list[Any]) -> list[Any]:
        return bodies[which](*step.arguments([*operands[: step.carried.start], *carry])[which])

    def turn(carry: list[Any]) -> list[Any]:
        """Under `vmap` there is a test for each lane, and a lane that fails it stands still."""
        if not step.equation.params["cond_jaxpr"].out_avals[0].shape:
            return call(1, carry)
        (lanes,) = call(0, carry)
        masks = (jax.lax.broadcast_in_dim(lanes, x.shape, range(lanes.ndim)) for x in carry)
        return list(map(jax.lax.select, masks, call(1, carry), carry))

    return jax.lax.while_loop(
        lambda carry: jnp.any(call(0, carry)[0]), turn, operands[step.carried]
    )


def _cond(step: Step, bodies: Sequence[Callable], operands: list[Any]) -> Sequence[Any]:
    platforms = step.equation.params.get("branches_platforms")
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


def _without_mesh(step: Step) -> dict[str, Any]:
    """The engine leaves shardings to the compiler, so those that were part of types are dropped."""
    params = step.equation.params
    if step.name == "shard_map":
        mesh = jax.sharding.get_abstract_mesh()
        return params if mesh.empty else {**params, "mesh": mesh}
    if step.name == "device_put":
        places = tuple(None if isinstance(x, NamedSharding) else x for x in params["devices"])
        return {**params, "devices": places}
    return {key: None if isinstance(x, NamedSharding) else x for key, x in params.items()}
