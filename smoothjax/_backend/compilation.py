"""How a job's programs are rewritten and compiled for the device that they run on.

`choose_compilation` only reads the programs, since it runs on every call. The passes that it lists
run while the engine is traced, so a call that reuses compiled code does not pay for them.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._backend.tuning import Tuning
from smoothjax._passes.channels import pad_channels
from smoothjax._passes.cpu.bfloat16 import check_bfloat16_is_reachable, store_bfloat16
from smoothjax._passes.cpu.convolutions import pad_beforehand, pair_pixels, put_channels_last
from smoothjax._passes.cpu.extremes import has_extremes, keep_nan
from smoothjax._passes.cpu.matrix_units import isolate_products, suits_matrix_units
from smoothjax._passes.cpu.onednn import suits_onednn
from smoothjax._passes.cpu.options import Options
from smoothjax._passes.cpu.releases import tell_of_slower_path
from smoothjax._passes.folding import Layer, fold
from smoothjax._passes.overflow import add_gauges, what_stays_finite
from smoothjax._program.foreign import networks_of
from smoothjax._program.interpreter import run_program
from smoothjax._program.narrowest import convolves_integers
from smoothjax._program.program import Program
from smoothjax._program.rewriting import Pass
from smoothjax._validation import Context


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithLayers(Program):
    """A program together with its `folded_layers`."""

    layers: tuple[Layer, ...]


@dataclasses.dataclass(frozen=True)
class Compilation:
    """A way to run programs, and the options that XLA must then be given.

    Attributes:
        passes: Those that every run gets, in order. They are compared, so each must be a function
            of a module or a frozen record.
        folds: Whether `fold` comes before them. It changes the rounding, and the others do not.
        has_gauges: Whether `add_gauges` comes first of all, as a deep model needs to be folded.
        is_hosted: Whether the compiled code should run under `hosting.hosted`.
    """

    passes: tuple[Pass, ...] = ()
    options: Options = ()
    folds: bool = False
    has_gauges: bool = False
    is_hosted: bool = False

    def rewritten(self, program: Program) -> Program:
        """The program after all the passes."""
        layers = program.layers if isinstance(program, WithLayers) else None
        if self.has_gauges:  # No gauge lies inside what is folded, so the layers still fit.
            program = add_gauges(program)
        if self.folds:
            program = fold(program, layers)
        for one_pass in self.passes:
            program = one_pass(program)
        return program

    def run(self, program: Program, rows: jax.Array, context: Context = None) -> jax.Array:
        """The program's output, under the current trace."""
        outputs = run_program(self.rewritten(program), rows, context)
        if not self.has_gauges:
            return outputs
        # Only a gauge gives a NaN here. It says that folding is not proved safe for that row.
        is_void = jnp.isnan(outputs)

        def with_those_unfolded() -> jax.Array:
            careful = Compilation((*self.passes, isolate_products))
            return jnp.where(is_void, careful.run(program, rows, context), outputs)

        return jax.lax.cond(is_void.any(), with_those_unfolded, lambda: outputs)


def choose_compilation(
    programs: Sequence[Program], tuning: Tuning, *, alone: bool, largest_input: np.float32 | None
) -> Compilation:
    """The fastest way that is known to be right for all of these programs.

    Args:
        alone: Whether the code around the programs has nothing that oneDNN would take.
        largest_input: A bound on the size of the rows' entries, if they are float32 and have one.
    """
    if tuning.fuses_wrongly:
        for program in programs:
            check_bfloat16_is_reachable(program)
    if tuning.is_held_back and _would_gain_from_a_tested_release(programs, tuning):
        tell_of_slower_path()

    folds = False
    has_gauges = False
    if alone and tuning.folds and largest_input is not None and all(map(suits_onednn, programs)):
        # After folding, the ReLU joins its convolution and drops a NaN. So none may go unseen.
        found = jax.device_get([what_stays_finite(each, largest_input) for each in programs])
        folds = all(each.with_gauges for each in found)
        has_gauges = folds and not all(each.as_it_is for each in found)
    matrix_units = alone and bool(tuning.matrix_options) and all(map(suits_matrix_units, programs))
    options = tuning.options
    if folds:
        options += tuning.folding_options
    if matrix_units:
        options += tuning.matrix_options
    integers = any(map(convolves_integers, programs))  # Such a program suits neither of those.
    if integers:
        options += tuning.integer_options

    # The order matters, since each pass sees the steps that those before it have written.
    passes: list[Pass] = []
    if tuning.has_eigen and not (folds or matrix_units or integers):
        passes.append(pair_pixels)
    if tuning.fuses_wrongly:  # Early, so that what the others write needs no barriers.
        passes.append(store_bfloat16)
    if tuning.channels_last:
        passes += [put_channels_last, pad_beforehand]
    if tuning.pads_channels:
        passes.append(pad_channels)
    if matrix_units:  # After the transposes, so that its barriers are next to the products.
        passes.append(isolate_products)
    if tuning.may_drop_nan:  # Last, so that it sees every maximum.
        passes.append(keep_nan)
    is_hosted = tuning.hosts and any(map(networks_of, programs))
    return Compilation(tuple(passes), options, folds, has_gauges, is_hosted)


def _would_gain_from_a_tested_release(programs: Sequence[Program], tuning: Tuning) -> bool:
    if tuning.has_eigen:  # The call may have options, so a tested release would use oneDNN.
        return all(map(suits_onednn, programs)) or all(map(suits_matrix_units, programs))
    return tuning.may_drop_nan and any(map(has_extremes, programs))


@functools.cache
def compiled(function: Callable, options: Options, *static: int) -> Callable:
    """`jax.jit` with options for XLA, and the positions of the static arguments."""
    return jax.jit(function, static_argnums=static, compiler_options=dict(options) or None)
