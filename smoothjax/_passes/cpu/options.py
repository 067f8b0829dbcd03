"""The options that XLA is given on a CPU, and a way to leave out those that it no longer knows."""

import functools
from pathlib import Path

import jax
import numpy as np

Options = tuple[tuple[str, str | int | bool], ...]  # For XLA, in a form that can be hashed.

_YNNPACK_TAKES = "xla_cpu_experimental_ynn_fusion_type"
# Leaves only dense products to YNNPACK. Its convolutions take up to twice as long as Eigen's, and
# its reductions have the faults in `extremes` and `bfloat16`.
NO_YNNPACK = (_YNNPACK_TAKES, "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT")
# Gives YNNPACK the convolutions back. In int8, Eigen's take dozens of times as long. It must follow
# `NO_YNNPACK`, whose value it replaces.
INTEGER_PRODUCTS: Options = (
    (_YNNPACK_TAKES, f"{NO_YNNPACK[1]},LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"),
)
# Draws noise faster on processors that have AVX-512.
WIDE_VECTORS = ("xla_cpu_prefer_vector_width", 512)
ONEDNN = ("xla_cpu_experimental_onednn_custom_call", True)
# Takes the dense products from YNNPACK too, since only oneDNN uses matrix units. It must follow
# `NO_YNNPACK`, whose value it replaces.
ONLY_ONEDNN: Options = (ONEDNN, (_YNNPACK_TAKES, ""))


def has_matrix_units() -> bool:
    """Whether the processor multiplies in bfloat16.

    Intel's AMX does so five times as fast as in float32, and AVX-512 BF16 up to twice as fast.
    """
    description = Path("/proc/cpuinfo")
    return description.exists() and "_bf16" in description.read_text()


@functools.cache
def known_options(options: Options) -> Options:
    """Leaves out the options that this release of XLA has dropped."""
    if not options or _compiles_with(options):
        return options
    return tuple(option for option in options if _compiles_with((option,)))


def _compiles_with(options: Options) -> bool:
    """XLA has no list of its options, but refuses to compile with one that it does not know."""
    identity = jax.jit(lambda x: x, compiler_options=dict(options))
    try:
        identity.lower(np.float32(0)).compile()
    except (jax.errors.JaxRuntimeError, ValueError):
        return False
    return True
