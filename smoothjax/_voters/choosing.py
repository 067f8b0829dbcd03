"""Choosing the cheapest voter that keeps a traced model's rows apart."""

import contextlib
from collections.abc import Callable, Iterable

from smoothjax._guards.independence import is_independent
from smoothjax._guards.rows import RowGuard
from smoothjax._program.program import Program
from smoothjax._validation import warn
from smoothjax._voters.audited import Audited
from smoothjax._voters.direct import DirectVoter, Proved, RowByRow

_FEW_COPIES = 4


def choose_voter(program: Program, trace: Callable[[int], Program]) -> DirectVoter:
    """`trace` gives the same model on another number of rows."""
    if program.rows == 1:
        # A single row is always alone, but a model that would mix rows is still a mistake.
        pair = _resized(program, trace, [2])
        takes_no_pair = pair is program
        if takes_no_pair or is_independent(pair):
            return Proved(program)
        return RowByRow(program, RowGuard(batched=pair, single=program))
    if is_independent(program):
        return Proved(program)

    smaller_sizes = [2**power for power in range((program.rows - 1).bit_length())]
    single = _resized(program, trace, smaller_sizes)
    guard = RowGuard(batched=program, single=single)
    if program.calls_out or single.calls_out:
        return Audited(program, guard)
    if single.rows > _FEW_COPIES:
        warn(
            "`model` cannot be proved to treat its rows independently, and takes no batch of "
            f"fewer than {single.rows}. So each row runs as {single.rows} copies, which is slow. "
            "Let it take a batch of one, as `jax.export` does with a symbolic size."
        )
    return RowByRow(program, guard)


def _resized(program: Program, trace: Callable[[int], Program], sizes: Iterable[int]) -> Program:
    """The model at the first of these sizes that it takes, or else the program itself."""
    for size in sizes:
        with contextlib.suppress(TypeError, ValueError):
            other = trace(size)
            if other.output.shape[1:] == program.output.shape[1:]:
                return other
    return program
