"""Getting a `Sampler` ready, and running a computation on it on one device or many."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from smoothjax._noise.base import Noise, check_noise
from smoothjax._sampling.engine import UNIT, Sampler
from smoothjax._sampling.extremes import MAY_DROP_NAN
from smoothjax._sampling.keys import input_keys, one_seed
from smoothjax._sampling.model import Model, evaluation_copy, trace_model
from smoothjax._sampling.program import Program
from smoothjax._validation import check_count, check_inputs, is_traced

Result = TypeVar("Result")


class _Budget(NamedTuple):
    """The most that one model call may have of each."""

    rows: int
    noise: int  # Entries of the noisy inputs.
    activation: int  # Entries of the largest array that the model computes.
    beside_large_weights: int  # The same, where the weights earn more.


# A CPU is fastest while the arrays stay in its cache. An accelerator needs enough work to hide the
# launch of each kernel.
_CPU_BUDGET = _Budget(rows=1024, noise=2**19, activation=2**20, beside_large_weights=2**28)
_ACCELERATOR_BUDGET = _Budget(rows=2**15, noise=2**28, activation=2**28, beside_large_weights=2**28)
# Each call reads all the weights again, so large weights earn an activation this many times as big.
_PER_WEIGHT = 8

CPU_OPTIONS: dict[str, Any] = {
    # Leaves only products to YNNPACK, whose convolutions take up to twice as long as Eigen's and
    # whose reductions can drop a NaN. oneDNN's convolutions are faster still, but drop it too.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    # Draws noise faster on processors that have AVX-512.
    "xla_cpu_prefer_vector_width": 512,
}


def make_sampler(
    key: Any,
    model: Model,
    inputs: Any,
    noise: Noise,
    *,
    num_samples: int,
    batch_size: int | None,
    share_noise: bool,
    mesh: Mesh | None,
    classifier: bool = True,
) -> Sampler:
    """Checks the arguments that all Monte Carlo functions share, and traces the model."""
    check_noise(noise)
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"`mesh` must be a `jax.sharding.Mesh`, not {mesh!r}.")
    inputs = check_inputs(inputs)
    if mesh is not None:  # JAX checks that all processes pass equal arrays, and NaN equals nothing.
        inputs = jnp.where(jnp.isnan(inputs), jnp.inf, inputs)
    keys = one_seed(key) if share_noise else input_keys(key, len(inputs))
    work = math.ceil(len(inputs) * math.ceil(num_samples / UNIT) / (mesh.size if mesh else 1))
    most = UNIT * max(work, 1)
    program = _trace_batch(evaluation_copy(model), inputs, batch_size, most, classifier)
    noise.check_input_shape(inputs.shape[1:])
    check_accepted(inputs, noise)
    # Splitting a product in two is harmless only where it is taken in full float32, as on a CPU,
    # and where the noise is simply added.
    share_start = (
        share_noise and _on_cpu(inputs, mesh) and type(noise).add_to_inputs is Noise.add_to_inputs
    )
    return Sampler(program, inputs, keys, noise, mesh, share_start)


def launch(
    compute: Callable[..., Result], sampler: Sampler, *arrays: Any, **static: Hashable
) -> Result:
    """Calls `compute(sampler, *arrays, **static)`, compiled, and on every device of the mesh."""
    # Only the outermost `jit` may have options. Under another, even a constant is traced.
    outermost = not is_traced(sampler, arrays, jax.lax.iota(jnp.int32, 1))
    tuned = outermost and _on_cpu(sampler.inputs, sampler.mesh)
    if MAY_DROP_NAN and (not outermost or jax.config.values["jax_disable_jit"]):
        program = dataclasses.replace(sampler.program, mend_extremes=True)
        sampler = dataclasses.replace(sampler, program=program)
    arguments = (sampler, *arrays)
    if sampler.mesh is not None:
        arguments = jax.device_put(arguments, NamedSharding(sampler.mesh, PartitionSpec()))
    return (_run_tuned if tuned else _run_plain)(compute, tuple(static.items()), *arguments)


def _run(compute: Callable, static: tuple, sampler: Sampler, *arrays: Any) -> Any:
    bound: Callable = functools.partial(compute, **dict(static))
    if sampler.mesh is not None:
        # The traced model has no marks of which values vary by device, so they cannot be checked.
        whole = PartitionSpec()
        bound = jax.shard_map(
            bound, mesh=sampler.mesh, in_specs=whole, out_specs=whole, check_vma=False
        )
    return bound(sampler, *arrays)


_run_plain = jax.jit(_run, static_argnums=(0, 1))
_run_tuned = jax.jit(_run, static_argnums=(0, 1), compiler_options=CPU_OPTIONS)


def _on_cpu(inputs: jax.Array, mesh: Mesh | None) -> bool:
    """Whether the call is known to run on a CPU. A traced one may be exported for anything."""
    if is_traced(inputs):
        return False
    devices = inputs.devices() if mesh is None else mesh.devices.flat
    return all(device.platform == "cpu" for device in devices)


def check_accepted(inputs: Any, noise: Noise, indices: Any = None) -> None:
    """Raises for a concrete, finite input that the noise cannot certify. The rest abstain."""
    if is_traced(inputs, noise):
        return
    with jax.ensure_compile_time_eval():
        refused = np.flatnonzero(_refused(inputs, noise))
    if len(refused):
        index = refused[0] if indices is None else indices[refused[0]]
        raise ValueError(f"`inputs[{index}]` {noise.describe_refusal()}")


@jax.jit
def _refused(inputs: jax.Array, noise: Noise) -> jax.Array:
    return jax.vmap(lambda x: jnp.isfinite(x).all() & ~noise.accepts_input(x))(inputs)


def _trace_batch(
    model: Model, inputs: jax.Array, batch_size: int | None, most: int, classifier: bool
) -> Program:
    """Traces the model at the given batch size, or at one that suits its largest activation."""
    trace = functools.partial(trace_model, model, inputs, classifier=classifier)
    if batch_size is not None:
        return trace(min(check_count("batch_size", batch_size), most))
    budget = _CPU_BUDGET if jax.default_backend() == "cpu" else _ACCELERATOR_BUDGET
    rows = min(_fitting_rows(budget.noise, math.prod(inputs.shape[1:])), budget.rows, most)
    program = trace(rows)
    activation = max((value.aval.size for value in program.activations()), default=1)
    weight = max((np.size(array) for array in program.weights), default=0)
    entries = max(budget.activation, min(_PER_WEIGHT * weight, budget.beside_large_weights))
    fitting = _fitting_rows(entries, activation / rows)
    return program if rows <= fitting else trace(fitting)


def _fitting_rows(entries: int, entries_per_row: float) -> int:
    return 2 ** math.floor(math.log2(max(entries / max(entries_per_row, 1), UNIT)))
