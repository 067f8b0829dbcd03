"""The public `quantize`: check the arguments, lower each part of the model, and compare."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from smoothjax._cascades.cascade import Cascade
from smoothjax._data.admitting import admitted
from smoothjax._data.intake import Intake, intake_of
from smoothjax._data.labelled import is_on_demand, rows_at, scaled
from smoothjax._guards.demands import demands_met
from smoothjax._noise.base import Noise, check_noise
from smoothjax._planning.asking import make_batch
from smoothjax._planning.steps import check_accepted
from smoothjax._pooling import pooled_shape, split_model
from smoothjax._program.building import flatten
from smoothjax._program.enclosing import is_enclosed
from smoothjax._program.foreign import is_torch_module
from smoothjax._program.modules import Model, evaluation_copy
from smoothjax._program.program import Program
from smoothjax._program.stored import as_if_loaded
from smoothjax._program.tracing import trace_model
from smoothjax._quantization.comparison import check_rows_are_independent, compare, complaints
from smoothjax._quantization.half import HalfWriter
from smoothjax._quantization.int8 import Int8Writer
from smoothjax._quantization.layers import find_layers, work_of
from smoothjax._quantization.observing import MOST_OBSERVED, observe_layers
from smoothjax._quantization.plain import Plain
from smoothjax._quantization.quantized_model import Quantized, RowType, context_names
from smoothjax._quantization.writing import Writer
from smoothjax._sampling.noisy_rows import Batch
from smoothjax._sampling.tally import Outputs
from smoothjax._torch.model import from_torch
from smoothjax._torch.precision import lower_precision, runs_in_pytorch
from smoothjax._validation import (
    Context,
    check_context,
    check_count,
    check_inputs,
    warn,
)
from smoothjax._voters.composite import parts_of

DTYPES = ("int8", "bfloat16", "float16")
MOST_INPUTS = 2 * MOST_OBSERVED  # Half of them calibrate, and the others compare.
_FEWEST_TO_SPLIT = 16

# The comparison takes about so many multiplications: some seconds of one core.
_BUDGET = 5 * 10**11
_FEWEST_COMPARED = 64
_MOST_COMPARED = 2**15
_COMPARED_IN_PYTORCH = 256  # Its multiplications cannot be counted.
_MOST_OUTPUTS = 2**24  # Entries that the comparison keeps.


class _Lowered(NamedTuple):
    """A model in fewer bits, and how many copies it is worth comparing on."""

    model: Any
    copies: int


def quantize(
    key: jax.Array,
    model: Model,
    inputs: Any,
    noise: Noise,
    *,
    dtype: DTypeLike = "int8",
    context: Context = None,
    num_samples: int | None = None,
    verbose: bool = True,
) -> Any:
    """A faster model, whose convolutions and dense layers multiply in fewer bits.

    A JAX model is traced and rewritten, so its code needs no change. BatchNorm is folded, and a
    layer is left alone where that is faster or where rounding would hurt it. A PyTorch module is
    compiled by PyTorch, in half precision. Each stage of a `Cascade` is quantised by itself.

    The two models are then compared on fresh noisy copies. It prints how often their votes agree
    and how fast each ran, keeps that as the result's `report`, and warns if either is bad. The
    model itself depends only on the arguments, never on a timing.

    Guarantee:
        The result is another base classifier. Its certificates hold for it, and say nothing about
        the original, so the quantised model must also be what predicts. `models.save` keeps it.
        A row in which a NaN or an overflow would be rounded into a number votes for no class.

    Args:
        key: A JAX random key, for the noisy copies. It may be the one that later certifies.
        model: Any model that `certify` takes, or a PyTorch module.
        inputs: A few dozen or more, like those to be certified and of the same shape. Of a larger
            set, 512 are taken at even steps. No labels are needed.
        noise: The noise that the model will be certified with.
        dtype: `"int8"`, which suits a CPU, or `"bfloat16"` or `"float16"`, which suit a GPU.
        context: Arrays with a row for each input, as for `certify`.
        num_samples: About how many noisy copies the models are compared on. By default that is
            from 64 for a large network to 32,768 for a small one. 0 leaves the comparison out.
        verbose: Whether to print the report.

    Returns:
        A `Quantized` for a JAX model, a `Cascade` for a cascade, and a model like that of
        `from_torch` for a PyTorch module.

    Examples:
        >>> from flax import nnx
        >>> network = sj.models.MLP((256,), 10, hidden=(256, 256), rngs=nnx.Rngs(0))
        >>> x = jax.random.normal(jax.random.key(0), (32, 256))
        >>> sj.quantize(jax.random.key(1), network, x, sj.Gaussian(0.25), num_samples=0)
        Quantized(2 of 3 layers in int8)
    """
    name = _checked_dtype(dtype)
    check_noise(noise)
    if num_samples is not None:
        check_count("num_samples", num_samples, minimum=0)
    if is_enclosed(key, inputs, noise):
        raise TypeError(
            "Call `quantize` outside `jit`, since it needs values. Its result works inside."
        )
    original = from_torch(model) if is_torch_module(model) else model
    batch = _some_inputs(key, original, inputs, context, noise)
    check_rows_are_independent(original, batch, noise)
    calibrating = comparing = np.arange(len(batch.inputs))
    # Of very few inputs, none can be spared. The copies that compare are fresh all the same.
    if len(batch.inputs) >= _FEWEST_TO_SPLIT:
        calibrating = calibrating[::2]
        comparing = comparing[1::2]

    fast, copies = _lower(original, _take(batch, calibrating), noise, name)
    if num_samples == 0:
        return fast
    copies = num_samples or copies
    comparing = comparing[evenly_spaced(len(comparing), math.ceil(copies / 2))]
    report = compare(original, fast, _take(batch, comparing), noise, name, copies)
    object.__setattr__(fast, "report", report)  # That of `from_torch` is frozen.
    if verbose:
        print(report)
    for complaint in complaints(report):
        warn(complaint)
    return fast


def evenly_spaced(size: int, most: int) -> np.ndarray:
    """At most so many positions among `size`, ascending."""
    count = min(size, most)
    return np.arange(count) * size // max(count, 1)


def _checked_dtype(dtype: DTypeLike) -> str:
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = None
    if name is None or name not in DTYPES:
        raise ValueError(f'`dtype` must be "int8", "bfloat16" or "float16", not {dtype!r}.')
    return name


def _some_inputs(
    key: jax.Array, model: Model, inputs: Any, context: Context, noise: Noise
) -> Batch:
    """A checked sample of the inputs. Of a folder of images, no more than that is read."""
    inputs = admitted(model, inputs)
    integers = noise.accepts_integer_inputs
    if not is_on_demand(inputs):
        inputs = check_inputs(inputs, integers=integers)
    places = evenly_spaced(len(inputs), MOST_INPUTS)
    if not len(places):
        raise ValueError("`inputs` is empty. Pass a few dozen like those to be certified.")
    context = jax.tree.map(lambda array: array[places], check_context(context, len(inputs)))
    chosen = scaled(rows_at(inputs, places), integers)
    batch = make_batch(key, chosen, context, noise, share_noise=False)
    noise.check_input_shape(batch.inputs.shape[1:])
    is_finite = np.isfinite(chosen).reshape(len(places), -1).all(1)
    if not is_finite.all():
        raise ValueError(
            f"`inputs[{places[~is_finite][0]}]` holds NaN or infinity. Fill in or drop that row."
        )
    check_accepted(batch.inputs, noise, indices=places)
    return batch


def _take(batch: Batch, places: np.ndarray) -> Batch:
    return jax.tree.map(lambda array: array[places], batch)


def _lower(model: Model, batch: Batch, noise: Noise, dtype: str) -> _Lowered:
    if runs_in_pytorch(model):
        return _Lowered(lower_precision(model, dtype), _COMPARED_IN_PYTORCH)
    if isinstance(model, Quantized):
        raise ValueError(f"`model` is quantised already, to {model.dtype}. Pass the original.")
    if not isinstance(model, Cascade) or len(parts_of(model)) == 1:
        return _lower_jax_model(model, batch, noise, dtype)
    stages = [
        _Lowered(stage, _MOST_COMPARED)
        if isinstance(stage, Quantized)
        else _lower(stage, batch, noise, dtype)
        for stage in model.models
    ]
    cascade = Cascade([stage.model for stage in stages], model.margins, average=model.average)
    cascade.intake = model.intake
    return _Lowered(cascade, min(stage.copies for stage in stages))


def _lower_jax_model(model: Model, batch: Batch, noise: Noise, dtype: str) -> _Lowered:
    pooling, rest = split_model(model, batch.inputs.shape[1:])
    seen = jax.ShapeDtypeStruct(pooled_shape(batch.inputs.shape, pooling), batch.inputs.dtype)
    with demands_met(noise) as demands:
        traced = _trace_one_row(rest, seen, batch.context)
    plain = Plain.of(traced)
    layers = list(find_layers(plain))
    calibration = observe_layers(plain, layers, batch, noise, pooling)

    writer: Writer
    if dtype == "int8":
        writer = Int8Writer(plain, calibration)
    else:
        writer = HalfWriter(plain, calibration, jnp.dtype(dtype))
    if not writer.chosen:
        warn(
            f"None of the model's {len(layers)} convolutions and dense layers would gain from "
            f"{dtype} without a loss of precision, so all are left as they are. Keep the original, "
            "or try another `dtype`."
        )
    context = jax.tree.leaves(batch.context)
    one_row = [jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype) for x in (seen, *context)]
    code, output = jax.make_jaxpr(writer, return_shape=True)(*one_row)
    intake = intake_of(model)
    program = flatten(code, jax.ShapeDtypeStruct(output.shape, output.dtype))
    fast = Quantized(
        _program=as_if_loaded(program, one_row),
        _takes=tuple(RowType(x.shape[1:], x.dtype.name) for x in (batch.inputs, *context)),
        _context_names=context_names(batch.context),
        _pooling=pooling,
        _demands=tuple(demands),
        dtype=dtype,
        lowered_layers=len(writer.chosen),
        layers=len(layers),
        intake=None if intake == Intake() else intake,
    )
    affordable = min(_BUDGET // work_of(layers), _MOST_OUTPUTS // output.size, _MOST_COMPARED)
    return _Lowered(fast, max(affordable, _FEWEST_COMPARED))


def _trace_one_row(model: Model, inputs: jax.ShapeDtypeStruct, context: Context) -> Program:
    """The model on a batch of one, which is what the engine lets count of any model."""
    return trace_model(evaluation_copy(model), inputs, 1, context, check=Outputs(1).check)
