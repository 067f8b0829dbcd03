"""The one way in which a model is called outside the engine, where gradients may pass through it.

A plain call has two faults that the engine is free of:

- JAX keeps the trace of an inner `jit`, `checkpoint` or loop, with the weights it captured then.
- XLA on a CPU gets bfloat16 wrong, forwards and backwards. See `_passes/cpu/bfloat16_gradients.py`.

So each call first records what the model does now. If neither fault can touch it, as is usual, the
model is then simply called. Otherwise the recording is replayed, with any workaround that is
needed. Either way its rules for derivatives apply, and its state changes once.
"""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from smoothjax._backend.tuning import Tuning, tuning_for
from smoothjax._devices.layout import home_device
from smoothjax._passes.cpu.bfloat16_gradients import (
    bind_between_barriers,
    bind_with_wide_sums,
    uses_bfloat16,
)
from smoothjax._program.caches import afresh, tidy
from smoothjax._program.modules import Model, evaluation_copy, lending, reachable_nodes
from smoothjax._program.program import Program
from smoothjax._program.replay import Binder, Operation, Recording
from smoothjax._program.tracing import call_model
from smoothjax._validation import Context


class _Shelter(NamedTuple):
    """A `jit` of ours that encloses the call, and traces all of it anew.

    Attributes:
        tuning: It is compiled with these options.
        needs_replay: Whether bfloat16 may need a workaround all the same.
    """

    tuning: Tuning
    needs_replay: bool


_SHELTER = contextvars.ContextVar[_Shelter | None]("shelter", default=None)
# A thread that found another's copy lent to a module would later put those back, for good.
_LENDING = threading.RLock()


def run_frozen(model: Model, rows: jax.Array, context: Context = None) -> Any:
    """The outputs of a copy of the model in evaluation mode."""
    frozen = evaluation_copy(model)
    return run_function(lambda *arguments: call_model(frozen, *arguments), rows, context)


def run_as_it_is(model: Model, rows: jax.Array, context: Context = None) -> Any:
    """The outputs of the model in its present mode. BatchNorm and Dropout update their state."""
    modules = list(reachable_nodes(model))
    return run_function(
        lambda *arguments: call_model(model, *arguments), rows, context, modules=modules
    )


def run_function(
    function: Callable[..., Any], *arguments: Any, modules: Sequence[nnx.Pytree] = ()
) -> Any:
    """The result of a function of pytrees of arrays, which may change the state of `modules`."""
    shelter = _SHELTER.get()
    if shelter is not None and not shelter.needs_replay:
        return function(*arguments)

    def with_changes(*arguments: Any) -> tuple[Any, nnx.State]:
        """The same as a pure function, which also returns the variables that it has changed."""
        with _LENDING, lending(modules, nnx.clone(list(modules))):
            before = {path: jax.tree.leaves(value) for path, value in _flat_state(modules)}
            result = function(*arguments)
            changes = [
                (path, value)
                for path, value in _flat_state(modules)
                if not _are_same(jax.tree.leaves(value), before.get(path, []))
            ]
        return result, nnx.from_flat_state(changes)

    try:
        recording = Recording.of(with_changes, *arguments)
    except jax.errors.JAXTypeError:
        # It needs values, as an `if` or NumPy does. So it runs one operation at a time, or raises.
        with afresh():
            return function(*arguments)
    workaround = _workaround(arguments) if uses_bfloat16(recording) else None
    if workaround is None and recording.is_what_a_call_does(with_changes, *arguments):
        return function(*arguments)
    result, changes = recording.replay(*arguments, bind=workaround or Operation.bind)
    if changes:
        nnx.update(list(modules), changes)
    return result


@contextlib.contextmanager
def sheltered(tuning: Tuning, program: Program) -> Iterator[None]:
    """Encloses the whole body of a `jit` of ours, which is compiled with the tuning's options.

    All of it is traced anew, the backward pass too. So models are simply called, unless the
    `program` of the one that is differentiated needs a workaround, or there are no options.
    """
    outputs = (output for step in program.body.walk() for output in step.output_types)
    has_bfloat16 = any(output.dtype == jnp.bfloat16 for output in outputs)
    needs_replay = tuning.fuses_wrongly or (tuning.has_ynnpack and has_bfloat16)
    token = _SHELTER.set(_Shelter(tuning, needs_replay))
    try:
        with afresh():
            yield
    finally:
        _SHELTER.reset(token)
        tidy(weight_bytes=0)  # The weights are arguments.


def _workaround(arguments: Any) -> Binder | None:
    """What bfloat16 needs where these arguments are, under the options that will apply."""
    shelter = _SHELTER.get()
    if shelter is None:
        tuning = tuning_for(home_device(jax.tree.leaves(arguments)[0], None), traced=True)
    else:
        tuning = shelter.tuning
    if tuning.fuses_wrongly:
        return bind_between_barriers
    if tuning.has_ynnpack:  # It is a CPU.
        return bind_with_wide_sums
    return None


def _flat_state(modules: Sequence[nnx.Pytree]) -> list[tuple[Any, Any]]:
    return list(nnx.to_flat_state(nnx.state(list(modules))))


def _are_same(new: Sequence[object], old: Sequence[object]) -> bool:
    return list(map(id, new)) == list(map(id, old))
