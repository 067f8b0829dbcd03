"""All that is tuned for a kind of device, in one record for each.

`tuning_for` picks the record, and takes out what the call cannot have. A new backend needs only a
record of its own.
"""

import dataclasses

import jax

from smoothjax._passes.cpu.options import (
    INTEGER_PRODUCTS,
    NO_YNNPACK,
    ONEDNN,
    ONLY_ONEDNN,
    WIDE_VECTORS,
    Options,
    has_matrix_units,
    known_options,
)
from smoothjax._passes.cpu.releases import IS_TESTED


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
        folds: Whether a BatchNorm goes into its convolution, so that the ReLU can join it too.
            That drops a NaN, so it is done only where none can go unseen.
        folding_options: Further options, for a model that is folded.
        folded_activation: Takes the place of `activation` for such a model.
        foreign_activation: Likewise for a PyTorch module, which allocates each array anew.
        has_ynnpack: Whether XLA uses that library, unless an option says otherwise.
        matrix_options: Further options, for a model whose products in bfloat16 stand alone.
        integer_options: Further options, for a model with convolutions in int8.
        splits_products: Whether products are taken in full float32, so that `W (x + e)` may be
            computed as `W x + W e`.
        channels_last: Whether convolutions are rewritten to have their channels last.
        hosts: Whether PyTorch is run on the caller's thread. See `hosting`.
        pads_channels: Whether a convolution with very few input channels gets more, of zeros.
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
    folding_options: Options = ()
    folded_activation: int = 0
    foreign_activation: int = 0
    has_ynnpack: bool = False
    matrix_options: Options = ()
    integer_options: Options = ()
    splits_products: bool = False
    channels_last: bool = False
    hosts: bool = False
    pads_channels: bool = False

    @property
    def may_drop_nan(self) -> bool:
        """Whether maxima and minima may lose a NaN, as YNNPACK's do before JAX 0.12."""
        return not IS_TESTED and NO_YNNPACK not in self.options

    @property
    def fuses_wrongly(self) -> bool:
        """Whether two steps in bfloat16 and a reduction may be compiled into garbage."""
        return self.has_ynnpack and NO_YNNPACK not in self.options

    @property
    def has_eigen(self) -> bool:
        """Whether `options` leave the convolutions to Eigen."""
        return NO_YNNPACK in self.options

    @property
    def is_held_back(self) -> bool:
        """Whether this is a CPU with a release of JAX that lacks the fastest paths."""
        return self.has_ynnpack and not IS_TESTED


# A CPU is fastest while the arrays stay in its cache.
CPU = Tuning(
    rows=1024,
    noise=2**19,
    activation=2**20,
    beside_large_weights=2**28,
    inputs=2**24,
    options=(NO_YNNPACK, WIDE_VECTORS),
    folds=IS_TESTED,
    folding_options=(ONEDNN,) if IS_TESTED else (),
    folded_activation=2**21,
    foreign_activation=3 * 2**18,
    has_ynnpack=True,
    matrix_options=ONLY_ONEDNN if IS_TESTED and has_matrix_units() else (),
    integer_options=INTEGER_PRODUCTS,
    splits_products=True,
    channels_last=True,
    hosts=True,
)
# An accelerator needs enough work to hide the launch of each kernel. On an H200, ResNet-20 was
# fastest at these sizes.
ACCELERATOR = Tuning(
    rows=2**15,
    noise=2**28,
    activation=2**28,
    beside_large_weights=2**28,
    inputs=2**28,
    rounds_rows=True,
    folds=True,
    folded_activation=2**28,
    foreign_activation=2**28,
    pads_channels=True,
)


def tuning_for(device: jax.Device | None = None, *, traced: bool = False) -> Tuning:
    """The record for a device of this process, by default the one that JAX would use.

    A traced call gets no options, since only the outermost `jit` may have them. Nor does it split
    products, since it may be exported for any backend.
    """
    platform, memory = _describe(device)
    tuning = dataclasses.replace(CPU if platform == "cpu" else ACCELERATOR, memory=memory)
    if traced or jax.config.values["jax_disable_jit"]:
        return dataclasses.replace(
            tuning,
            options=(),
            folds=False,
            hosts=False,
            matrix_options=(),
            integer_options=(),
            splits_products=False,
        )
    return dataclasses.replace(
        tuning,
        options=known_options(tuning.options),
        folding_options=known_options(tuning.folding_options),
        integer_options=known_options(tuning.integer_options),
    )


def _describe(device: jax.Device | None) -> tuple[str, int | None]:
    """The device's platform, and its bytes of memory if it reports them."""
    platform = device.platform if device else jax.default_backend()
    stats = (device or jax.local_devices()[0]).memory_stats() or {}
    return platform, stats.get("bytes_limit")
