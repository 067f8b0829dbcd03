"""A pass that keeps a NaN in maxima and minima.

On JAX 0.10.2, YNNPACK's maxima and minima can drop a NaN, as in a ReLU before a mean. A model that
computes NaN may then seem constant, and be certified at the largest radius. So each such step runs
twice: on its operands, and on marks that show where they are NaN. JAX 0.12.1 does not need this.
See `test_maxima_drop_a_nan` in `tests/backend/test_workarounds.py`.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from smoothjax._program.interpreter import apply_step
from smoothjax._program.primitives import OPAQUE, Kind
from smoothjax._program.program import Program, Step
from smoothjax._program.rewriting import Editor, Value, rewrite

# For each maximum and minimum, a mark that it prefers to 0.
_MARKS = {
    **dict.fromkeys([Kind.MAX, Kind.AXIS_MAX, Kind.WINDOW_MAX, Kind.RUNNING_MAX], 1),
    **dict.fromkeys([Kind.MIN, Kind.AXIS_MIN, Kind.WINDOW_MIN, Kind.RUNNING_MIN], -1),
}


def keep_nan(program: Program) -> Program:
    """The same function, with any NaN put back that a maximum or a minimum on a CPU drops."""
    return rewrite(program, _keeping_nan)


def has_extremes(program: Program) -> bool:
    """Whether `keep_nan` would make a step run twice."""
    return any(_mark_for(step) is not None for step in program.body.walk())


def _keeping_nan(editor: Editor, step: Step) -> Sequence[Value]:
    if step.kind in OPAQUE and not step.kinds.isdisjoint({Kind.UNKNOWN, *_MARKS}):
        return _spoiled_by_any_nan(editor, step)
    mark = _mark_for(step)
    if mark is None:
        return editor.keep(step)

    def on_any_platform(*operands: jax.Array) -> Sequence[jax.Array]:
        """Traced code may be exported for another platform, which should not pay for this."""
        return jax.lax.platform_dependent(
            *operands,
            cpu=functools.partial(_with_marks, step, mark),
            default=functools.partial(apply_step, step),
        )

    return editor.call(on_any_platform, *editor.operands(step))


def _mark_for(step: Step) -> int | None:
    """The mark for a maximum or a minimum of floats, and None for any other step."""
    if step.bodies or len(step.outputs) != 1:
        return None
    if not jnp.issubdtype(step.output_types[0].dtype, jnp.floating):
        return None
    kinds = step.kinds - {Kind.REDUCTION}  # A `reduce` counts as the one function that it holds.
    return _MARKS.get(kinds.pop()) if len(kinds) == 1 else None


def _with_marks(step: Step, mark: int, *operands: jax.Array) -> list[jax.Array]:
    dtype = step.output_types[0].dtype
    marks = [jnp.where(jnp.isnan(operand), mark, 0).astype(dtype) for operand in operands]
    (picked,) = apply_step(step, *marks)
    (output,) = apply_step(step, *operands)
    return [jnp.where(picked == mark, jnp.nan, output)]


def _spoiled_by_any_nan(editor: Editor, step: Step) -> list[Value]:
    """What a sealed step does with a NaN cannot be followed, so one spoils all that comes out."""
    floats = [operand for operand in editor.operands(step) if operand.is_float]
    (has_nan,) = editor.call(_has_any_nan, *floats)
    outputs = []
    for output in editor.keep(step):
        outputs += editor.call(_nan_if, has_nan, output) if output.is_float else [output]
    return outputs


def _has_any_nan(*arrays: jax.Array) -> jax.Array:
    return jnp.stack([False, *(jnp.isnan(array).any() for array in arrays)]).any()


def _nan_if(condition: jax.Array, array: jax.Array) -> jax.Array:
    return jnp.where(condition, jnp.nan, array)
