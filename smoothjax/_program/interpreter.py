"""Running a `Program` under the current trace, step by step.

Each step binds its primitive again. Control flow is built anew around its bodies, since those may
load weights or have been rewritten. Shardings are dropped, because the program may run on another
mesh than it was traced on. Any other change to a program is the job of a pass: see `rewriting`.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence, Set
from typing import cast

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.sharding import NamedSharding

from smoothjax._program.parameters import placement_of, without_mesh
from smoothjax._program.primitives import Kind
from smoothjax._program.program import Body, Load, Program, Step
from smoothjax._program.signature import MAY_DRAW, Operand, Variable, partitionable
from smoothjax._validation import Context

Values = dict[Variable, jax.Array]
Arrays = Sequence[jax.Array]
BodyCall = Callable[..., list[jax.Array]]  # From the inputs of a body to its results.


def run_program(program: Program, rows: jax.Array, context: Context = None) -> jax.Array:
    """The program's output for a batch of rows."""
    (output,) = run_body(program, program.body, rows, *jax.tree.leaves(context))
    return output


def compute_values(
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
            values[step.output] = _loaded(program, step)
            continue
        if without is not None and not (step.outputs and without.isdisjoint(step.outputs)):
            continue
        if all(is_known(values, operand) for operand in step.operands):
            operands = [fetch(values, operand) for operand in step.operands]
            with _attributed_to(step):
                outputs = run_step(program, step, operands)
            values.update(zip(step.outputs, outputs, strict=True))
    return values


def is_known(values: Values, operand: Operand) -> bool:
    """Whether `fetch` has a value for the operand."""
    return not isinstance(operand, Variable) or operand in values


def fetch(values: Values, operand: Operand) -> jax.Array:
    """The value of a variable, or a literal, which serves as an array."""
    return values[operand] if isinstance(operand, Variable) else cast(jax.Array, operand)


def apply_step(step: Step, *operands: jax.Array) -> Arrays:
    """The outputs of a step that is not control flow."""
    if step.kind is Kind.PLACEMENT:
        return [_constrain(operands[0], placement_of(step))]
    primitive = step.equation.primitive
    with contextlib.ExitStack() as stack:
        if step.kind in MAY_DRAW:
            stack.enter_context(jax.threefry_partitionable(partitionable(step.equation)))
        results = primitive.bind(*operands, **primitive.get_bind_params(without_mesh(step)))
    return results if primitive.multiple_results else [results]


def run_body(program: Program, body: Body, *arguments: jax.Array) -> list[jax.Array]:
    """The results of one of the program's bodies."""
    values = compute_values(program, dict(zip(body.inputs, arguments, strict=True)), body=body)
    return [fetch(values, result) for result in body.results]


def run_step(program: Program, step: Step, operands: list[jax.Array]) -> Arrays:
    """The outputs of any step of the program."""
    bodies = [functools.partial(run_body, program, body) for body in step.bodies]
    match step.kind:
        case Kind.SCAN:
            return _scan(step, bodies[0], operands)
        case Kind.WHILE:
            return _while(step, bodies, operands)
        case Kind.COND:
            return _cond(step, bodies, operands)
    return apply_step(step, *operands)


def _loaded(program: Program, load: Load) -> jax.Array:
    weight = program.weights[load.weight]
    return cast(jax.Array, jax.new_ref(weight) if load.mutable else weight)


def _attributed_to(step: Step) -> contextlib.AbstractContextManager:
    """Makes errors and profiles point to the model's own lines and scopes."""
    names = source_info_util.current_name_stack() + step.names
    return source_info_util.user_context(step.equation.source_info.traceback, name_stack=names)


def _scan(step: Step, body: BodyCall, operands: list[jax.Array]) -> Arrays:
    constants = operands[: step.carried.start]
    scanned = operands[step.carried.stop :]

    def turn(carry: list[jax.Array], slices: Arrays) -> tuple[list[jax.Array], Arrays]:
        results = body(*constants, *carry, *slices)
        return results[: len(carry)], results[len(carry) :]

    options = {name: step.params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = jax.lax.scan(turn, operands[step.carried], scanned, **options)
    return [*carry, *stacked]


def _while(step: Step, bodies: Sequence[BodyCall], operands: list[jax.Array]) -> Arrays:
    test, body = bodies
    constants = operands[: step.carried.start]
    test_constants, body_constants = step.split_constants(constants)

    def goes_on(carry: list[jax.Array]) -> jax.Array:
        (lanes,) = test(*test_constants, *carry)
        return jnp.any(lanes)

    def turn(carry: list[jax.Array]) -> list[jax.Array]:
        if not step.tests_each_lane:
            return body(*body_constants, *carry)
        # Under `vmap` each mapped value has its own test, and one that fails it stands still.
        (lanes,) = test(*test_constants, *carry)
        masks = (jax.lax.broadcast_in_dim(lanes, x.shape, range(lanes.ndim)) for x in carry)
        return list(map(jax.lax.select, masks, body(*body_constants, *carry), carry))

    return jax.lax.while_loop(goes_on, turn, operands[step.carried])


def _cond(step: Step, bodies: Sequence[BodyCall], operands: list[jax.Array]) -> Arrays:
    index, *arguments = operands
    platforms = step.params.get("branches_platforms")
    if platforms is None:
        return jax.lax.switch(index, bodies, *arguments)
    # It was a `platform_dependent`. As a plain `switch`, every platform would compile every branch.
    branches = {}
    for names, body in zip(platforms, bodies, strict=True):
        branches.update(dict.fromkeys(names or ["default"], body))
    return jax.lax.platform_dependent(*arguments, **branches)


def _constrain(value: jax.Array, sharding: object) -> jax.Array:
    """A device that runs the whole model on rows of its own has no use for constraints."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or not mesh.are_all_axes_auto or not isinstance(sharding, NamedSharding):
        return value
    return jax.lax.with_sharding_constraint(value, NamedSharding(mesh, sharding.spec))
