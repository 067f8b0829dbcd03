"""How a job's programs are rewritten and compiled for the device that they run on."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from smoothjax._backend.folding import fold
from smoothjax._backend.fusion import stays_finite, suits_fusion, suits_matrix_units
from smoothjax._backend.tuning import Options, Tuning
from smoothjax._program.interpreter import Interpreter
from smoothjax._program.program import Program
from smoothjax._validation import Context

_HIDDEN_BFLOAT16 = (
    "The model computes in bfloat16 inside a `shard_map`, a `custom_vmap` or an exported call. On "
    "a CPU, under `jit` or `grad`, XLA may compile that wrongly. Use float32, or call from Python."
)


@dataclasses.dataclass(frozen=True)
class Compilation:
    """A way to run programs, and the options that XLA must then be given."""

    interpreter: Interpreter = dataclasses.field(default_factory=Interpreter)
    options: Options = ()
    folds: bool = False

    def run(self, program: Program, rows: jax.Array, context: Context = None) -> jax.Array:
        """The program's output, under the current trace."""
        return self.interpreter(fold(program) if self.folds else program, rows, context)


def choose_compilation(
    programs: Sequence[Program], tuning: Tuning, *, alone: bool, largest_input: np.float32 | None
) -> Compilation:
    """The fastest way that is known to be right for all of these programs.

    Args:
        alone: Whether the code around the programs has nothing that oneDNN would take.
        largest_input: A bound on the size of the rows' entries, if they are float32 and have one.
    """
    if tuning.fuses_wrongly and any(s.hides_bfloat16 for p in programs for s in p.body.walk()):
        raise ValueError(_HIDDEN_BFLOAT16)
    folds = alone and tuning.folds and largest_input is not None
    folds = folds and all(suits_fusion(p) and stays_finite(p, largest_input) for p in programs)
    matrix_units = alone and bool(tuning.matrix_options) and all(map(suits_matrix_units, programs))
    return Compilation(
        Interpreter(tuning.may_drop_nan, tuning.channels_last, matrix_units, tuning.fuses_wrongly),
        tuning.options + tuning.fused_options * folds + tuning.matrix_options * matrix_units,
        folds,
    )


@functools.cache
def compiled(function: Callable, options: Options, *static: int) -> Callable:
    """`jax.jit` with options for XLA, and the positions of the static arguments."""
    return jax.jit(function, static_argnums=static, compiler_options=dict(options) or None)
