"""A model as a straight list of steps on one row, with all else computed beforehand."""

import dataclasses
from collections.abc import Iterator
from typing import Self

import jax
import numpy as np

from smoothjax._backend.compilation import compiled
from smoothjax._backend.tuning import tuning_for
from smoothjax._devices.hosts import to_numpy
from smoothjax._guards.nans import weights_are_sound
from smoothjax._passes.folding import fold
from smoothjax._passes.straightening import put_constants_second, straighten
from smoothjax._program.interpreter import compute_values
from smoothjax._program.program import Program, Step
from smoothjax._program.signature import Operand, Variable


@dataclasses.dataclass(frozen=True)
class Plain:
    """A program of one row, and what is known of it before any row is seen.

    Attributes:
        steps: Those that lead from the row to the output.
        constants: The value of each of their operands that does not depend on the row.
    """

    program: Program
    steps: list[Step]
    constants: dict[Variable, np.ndarray]

    @classmethod
    def of(cls, traced: Program) -> Self:
        program = fold(put_constants_second(straighten(traced)))
        steps = list(_needed_steps(program))[::-1]
        if program.has_state or not all(step.is_plain for step in steps):
            raise TypeError(
                "`quantize` cannot see into all of `model`: it has a callback, an exported "
                "function, a `shard_map`, a `jax.Ref` that it writes to, or an operation of its "
                "own. Quantise the JAX network by itself, and put the rest around the result."
            )
        varying = program.varying()
        used = [*(operand for step in steps for operand in step.operands), *program.body.results]
        variables = dict.fromkeys(operand for operand in used if isinstance(operand, Variable))
        names = tuple(name for name in variables if name not in varying)
        is_sound, values = compiled(_constants, tuning_for().options, 1)(program, names)
        if not is_sound:
            raise ValueError(
                "`model` has a NaN or an infinity among its weights, or computes one from them, "
                "as from a negative variance. In int8 that would turn into a number."
            )
        return cls(program, steps, dict(zip(names, map(to_numpy, values), strict=True)))

    def constant(self, operand: Operand) -> np.ndarray | None:
        """The operand's value, or None if it depends on the row."""
        if isinstance(operand, Variable):
            return self.constants.get(operand)
        return np.asarray(operand)


def _needed_steps(program: Program) -> Iterator[Step]:
    """The steps on the row that the output depends on, from the last to the first."""
    varying = program.varying()
    needed = {result for result in program.body.results if isinstance(result, Variable)}
    for step in reversed(program.body.operations):
        if any(output in needed and output in varying for output in step.outputs):
            needed.update(operand for operand in step.operands if isinstance(operand, Variable))
            yield step


def _constants(program: Program, names: tuple[Variable, ...]) -> tuple[jax.Array, list[jax.Array]]:
    values = compute_values(program, {}, without=program.varying())
    return weights_are_sound(program), [values[name] for name in names]
