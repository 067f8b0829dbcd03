"""Two passes that bring a program's layers into the open, in the form that `fold` recognises."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from smoothjax._program.interpreter import run_body
from smoothjax._program.parameters import portable_branch, turns_of
from smoothjax._program.primitives import PRODUCTS, Kind
from smoothjax._program.program import Program, Step
from smoothjax._program.rewriting import Editor, Value, rewrite

_MOST_TURNS = 64  # A longer scan is no stack of layers, and would take too long to compile.


def straighten(program: Program) -> Program:
    """The same function, with scans over layers unrolled, and no choice by the platform."""
    while any(map(_can_open, program.body.walk())):  # Opening one may bring out another.
        program = rewrite(program, functools.partial(_opening, program))
    return program


def _can_open(step: Step) -> bool:
    if step.kind is Kind.SCAN:
        return 0 < len(turns_of(step)) <= _MOST_TURNS and not step.kinds.isdisjoint(PRODUCTS)
    return step.kind is Kind.COND and portable_branch(step) is not None


def _opening(program: Program, editor: Editor, step: Step) -> Sequence[Value]:
    if not _can_open(step):
        return editor.keep(step)
    if step.kind is Kind.SCAN:
        return editor.call(functools.partial(_unrolled, program, step), *editor.operands(step))
    branch = portable_branch(step)
    assert branch is not None
    run = functools.partial(run_body, program, step.bodies[branch])
    return editor.call(run, *editor.operands(step, first=1))  # The first one chose the branch.


def _unrolled(program: Program, scan: Step, *operands: jax.Array) -> list[jax.Array]:
    constants = operands[: scan.carried.start]
    carry = list(operands[scan.carried])
    scanned = operands[scan.carried.stop :]
    stacked = {}
    for turn in turns_of(scan):
        slices = [jax.lax.index_in_dim(array, turn, keepdims=False) for array in scanned]
        results = run_body(program, scan.bodies[0], *constants, *carry, *slices)
        stacked[turn] = results[len(carry) :]
        carry = results[: len(carry)]
    in_order = [stacked[turn] for turn in sorted(stacked)]
    return [*carry, *(jnp.stack(parts) for parts in zip(*in_order, strict=True))]


def put_constants_second(program: Program) -> Program:
    """The same function up to rounding, with `c * x` and `x / c` as products `x * c`.

    A sum `c + x` likewise becomes `x + c`. A BatchNorm may be written in any of these ways.
    """
    varying = program.varying()

    def rule(editor: Editor, step: Step) -> Sequence[Value]:
        if step.bodies or not step.is_float32:
            return editor.keep(step)
        varies = step.among(varying)
        if step.kind is Kind.DIVIDE and varies == [True, False]:
            return editor.call(lambda x, divisor: x * (1 / divisor), *editor.operands(step))
        if step.kind is Kind.MULTIPLY and varies == [False, True]:
            return editor.call(lambda scale, x: x * scale, *editor.operands(step))
        if step.kind is Kind.ADD and varies == [False, True]:
            return editor.call(lambda shift, x: x + shift, *editor.operands(step))
        return editor.keep(step)

    return rewrite(program, rule)
