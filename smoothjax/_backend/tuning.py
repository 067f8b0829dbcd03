"""All that is tuned for a backend, in one record."""

import dataclasses
import functools
from pathlib import Path

import jax
import jaxlib.version
import numpy as np

Options = tuple[tuple[str, str | int | bool], ...]  # For XLA, in a form that can be hashed.
# Whether this is a release on which the tests have shown oneDNN to be right, and maxima to keep a
# NaN. Each new one must pass `tests/backend` and `tests/guards` before it is listed.
_TESTED = (jax.__version__, jaxlib.version.__version__) in {("0.12.1", "0.12.1")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuning:
    """What suits a backend. Nothing here changes the noise or the looks.

    Attributes:
        rows: The most rows in a model call of the default size.
        noise: The most entries in the noisy inputs of such a call.
        activation: The most entries in the largest array that the model computes.
        beside_large_weights: How far that limit may rise for a model with large weights, which
            each call must read again.
        rounds_rows: Whether a short call's batch is rounded up to a power of two, so that calls
            with other numbers of samples share compiled code.
        inputs: The most entries of a data set's inputs that are on the device at once.
        memory: The bytes of memory of one device, if the backend reports them.
        options: The options for XLA, where no `jit` of the caller's encloses the call.
        folds: Whether a BatchNorm goes into its convolution, so that the backend can fuse the ReLU
            too. That drops a NaN, so it is done only where none can arise.
        fused_options: Further options, for such a model.
        fused_activation: Takes the place of `activation` for such a model.
        has_ynnpack: Whether XLA uses that library, unless an option says otherwise.
        matrix_options: Further options, for a model whose products in bfloat16 stand alone.
        splits_products: Whether products are taken in full float32, so that `W (x + e)` may be
            computed as `W x + W e`.
        channels_last: Whether convolutions are rewritten to have their channels last. On a CPU, XLA
            does that only outside loops, and runs any other layout ten times as slowly.
    """

    rows: int
    noise: int
    activation: int
    beside_large_weights: int
    inputs: int
    rounds_rows: bool = False
    memory: int | None = None
    options: Options = ()
    folds: bool = False
    fused_options: Options = ()
    fused_activation: int = 0
    has_ynnpack: bool = False
    matrix_options: Options = ()
    splits_products: bool = False
    channels_last: bool = False

    @property
    def may_drop_nan(self) -> bool:
        """Whether maxima and minima may lose a NaN, as YNNPACK's do before JAX 0.12."""
        return not _TESTED and NO_YNNPACK not in self.options

    @property
    def fuses_wrongly(self) -> bool:
        """Whether two steps in bfloat16 and a reduction may be compiled into garbage."""
        return self.has_ynnpack and NO_YNNPACK not in self.options


# Leaves only products to YNNPACK, whose convolutions take up to twice as long as Eigen's and whose
# reductions can drop a NaN.
NO_YNNPACK = ("xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT")
_ONEDNN = ("xla_cpu_experimental_onednn_custom_call", True)
# Matrix units multiply in bfloat16: Intel's AMX five times as fast, and AVX-512 BF16 up to twice.
# Only oneDNN uses them.
_HAS_UNITS = (_CPUS := Path("/proc/cpuinfo")).exists() and "_bf16" in _CPUS.read_text()
# A CPU is fastest while the arrays stay in its cache.
CPU = Tuning(
    rows=1024,
    noise=2**19,
    activation=2**20,
    beside_large_weights=2**28,
    inputs=2**24,
    options=(
        NO_YNNPACK,
        # Draws noise faster on processors that have AVX-512.
        ("xla_cpu_prefer_vector_width", 512),
    ),
    # oneDNN's convolutions are faster still, but its ReLU turns a NaN into 0.
    folds=_TESTED,
    fused_options=(_ONEDNN,) * _TESTED,
    fused_activation=2**21,
    has_ynnpack=True,
    matrix_options=(_ONEDNN, (NO_YNNPACK[0], "")) * (_TESTED and _HAS_UNITS),
    splits_products=True,
    channels_last=True,
)
# An accelerator needs enough work to hide the launch of each kernel. On an H200, ResNet-20 was
# fastest at these sizes. Folding is faster still, but its votes have not been checked there.
ACCELERATOR = Tuning(
    rows=2**15, noise=2**28, activation=2**28, beside_large_weights=2**28, inputs=2**28,
    rounds_rows=True, fused_activation=2**28,
)  # fmt: skip


def tuning_for(device: jax.Device | None = None, *, traced: bool = False) -> Tuning:
    """The record for a device of this process, by default the one that JAX would use.

    A traced call gets no options, since only the outermost `jit` may have them. Nor does it split
    products, since it may be exported for any backend.
    """
    platform, memory = _describe(device)
    tuning = dataclasses.replace(CPU if platform == "cpu" else ACCELERATOR, memory=memory)
    if traced or jax.config.values["jax_disable_jit"]:
        return dataclasses.replace(
            tuning, options=(), folds=False, matrix_options=(), splits_products=False
        )
    return dataclasses.replace(
        tuning, options=known(tuning.options), fused_options=known(tuning.fused_options)
    )


def _describe(device: jax.Device | None) -> tuple[str, int | None]:
    stats = (device or jax.local_devices()[0]).memory_stats() or {}
    return device.platform if device else jax.default_backend(), stats.get("bytes_limit")


@functools.cache
def known(options: Options) -> Options:
    """Leaves out the options that this release of XLA has dropped."""

    def compiles(options: Options) -> bool:
        try:
            jax.jit(lambda x: x, compiler_options=dict(options)).lower(np.float32(0)).compile()
        except (jax.errors.JaxRuntimeError, ValueError):
            return False
        return True

    if not options or compiles(options):
        return options
    return tuple(option for option in options if compiles((option,)))
