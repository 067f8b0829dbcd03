"""A pass that keeps XLA from fusing steps in bfloat16, by storing each value.

Without options, XLA gives YNNPACK a reduction together with the steps that lead to it. If two of
those are in bfloat16, as in `relu(relu(x) + 1).max()`, the result is garbage. JAX 0.12.1 has this
fault. No test shows it on 0.10.2, but what sets it off is not fully known, so every release gets
the barriers. See `test_bfloat16_is_fused_into_garbage` in `tests/backend/test_workarounds.py`.
"""

import jax
import jax.numpy as jnp

from smoothjax._program.program import Program, Step
from smoothjax._program.rewriting import Editor, Value, rewrite


def store_bfloat16(program: Program) -> Program:
    """The same function, with a barrier after each value in bfloat16."""
    return rewrite(program, _storing)


def check_bfloat16_is_reachable(program: Program) -> None:
    """Refuses a program that computes in bfloat16 where no barrier can be put."""
    if any(step.hides_bfloat16 for step in program.body.walk()):
        raise ValueError(
            "The model computes in bfloat16 inside a `shard_map`, a `custom_vmap` or an exported "
            "call. On a CPU, under `jit` or `grad`, XLA may compile that wrongly. Use float32, or "
            "call from Python."
        )


def stored(editor: Editor, value: Value) -> Value:
    """The value behind a barrier, across which the compiler joins nothing."""
    (result,) = editor.call(jax.lax.optimization_barrier, value)
    return result


def _storing(editor: Editor, step: Step) -> list[Value]:
    outputs = editor.keep(step)
    return [stored(editor, output) if _is_bfloat16(output) else output for output in outputs]


def _is_bfloat16(value: Value) -> bool:
    return value.is_float and value.type.dtype == jnp.bfloat16
