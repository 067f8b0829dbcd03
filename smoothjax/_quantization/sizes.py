"""Bounds on the size of a row's values, which show where no NaN or infinity can be.

A finite bound on a value proves that it is a number. Anything that is not listed here gets an
infinite bound, which costs a check at run time and never a wrong vote.
"""

import math
from collections.abc import Sequence

import numpy as np

from smoothjax._program.parameters import is_squashing, only_copies, terms_of
from smoothjax._program.primitives import Kind
from smoothjax._program.program import Step

# Far enough below the largest float32 that no rounding closes the gap.
FINITE = 2.0**100
_PICKING = {Kind.MAX, Kind.MIN, Kind.AXIS_MAX, Kind.AXIS_MIN, Kind.WINDOW_MAX, Kind.WINDOW_MIN}


def bound_of_step(step: Step, operands: Sequence[float]) -> float:
    """A bound on the outputs of a step that is no layer, from bounds on its operands."""
    largest = max(operands)
    if not largest <= FINITE:
        return math.inf
    if step.kind in (Kind.ADD, Kind.SUBTRACT):
        return sum(operands)
    if step.kind is Kind.MULTIPLY:
        return math.prod(operands)
    if step.kind in (Kind.AXIS_SUM, Kind.WINDOW_SUM):
        return largest * terms_of(step)
    if is_squashing(step):
        return 1.0
    if step.kind in _PICKING or only_copies(step):
        return largest
    return math.inf


def bound_of_constant(array: np.ndarray) -> float:
    largest = float(np.abs(array.astype(np.float64)).max(initial=0))
    return math.inf if math.isnan(largest) else largest


def gain_of(kernel: np.ndarray) -> float:
    """The most that a layer can multiply the size of its input by. Outputs are the last axis."""
    return float(np.abs(kernel).reshape(-1, kernel.shape[-1]).sum(0, dtype=np.float64).max())
