"""A model in training: its state on the devices, and the compiled step that advances it.

`try_model` first traces the model on a few rows, which finds mistakes early and settles how the
devices share the work. A `Trainer` then compiles `Recipe.step` once, with XLA's options for the
device, and calls it on flat lists of arrays.
"""

import dataclasses
import functools
import hashlib
from typing import Generic, NamedTuple, TypeVar, cast

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef

from smoothjax._backend.differentiable import sheltered
from smoothjax._backend.memory import memory_shortage
from smoothjax._backend.stepping import Stepping, choose_stepping
from smoothjax._backend.tuning import Tuning, tuning_for
from smoothjax._data.labelled import Examples, Minibatch, scaled
from smoothjax._devices.layout import Layout, choose_mesh, home_device
from smoothjax._devices.placing import keep_split, off_mesh
from smoothjax._noise.base import Noise
from smoothjax._program.modules import Model, evaluation_copy
from smoothjax._program.program import Program
from smoothjax._program.tracing import call_model, trace_model
from smoothjax._sampling.keys import as_key
from smoothjax._sampling.tally import AnyVotes
from smoothjax._training.parts import finished
from smoothjax._training.protocols import Metrics
from smoothjax._training.recipe import Recipe
from smoothjax._validation import check_inputs

Module = TypeVar("Module", bound=nnx.Module)
Leaves = list[jax.Array]

_EMBEDDED = "jax_embedded_constants_max_bytes"  # A program's text leaves out larger arrays.


class Tried(NamedTuple):
    """The layout that a model works in, and the model as it was traced there."""

    layout: Layout
    program: Program


def try_model(model: nnx.Module, data: Examples, noise: Noise, layout: Layout) -> Tried:
    """Traces the model on two rows for each device.

    Explicit axes become automatic, unless the model names them, as `jax.sharding.reshard` does.
    """
    graph, state = nnx.split(model)
    rows = 2 * (layout.mesh.size if layout.mesh else 1)
    batch = data.take(np.zeros(rows, int))
    integers = noise.accepts_integer_inputs
    inputs = check_inputs(scaled(batch.inputs, integers), integers=integers)

    def placed(layout: Layout) -> Model:
        return evaluation_copy(nnx.merge(graph, layout.put(state), copy=True))

    def trace(layout: Layout) -> Program:
        with layout.context():
            return trace_model(placed(layout), inputs, rows, batch.context, AnyVotes().check)

    automatic = layout.with_automatic_axes()
    try:
        return Tried(automatic, trace(automatic))
    except TypeError:
        if layout == automatic:
            raise
    program = trace(layout)
    with layout.context():
        call = functools.partial(call_model, placed(layout))
        logits = jax.eval_shape(call, inputs, batch.context)
    # Explicit axes must agree, so the labels are split as the model splits its logits.
    batch_axes = tuple(jax.tree.leaves(tuple(logits.sharding.spec)[:1]))
    return Tried(dataclasses.replace(layout, axes=batch_axes), program)


def check_fits(needed: int, mesh: object) -> None:
    """Refuses a training that needs more bytes on each device than one has."""
    shortage = memory_shortage(needed, home_device(None, mesh))
    if shortage:
        raise ValueError(
            f"A step of this training {shortage}. Lower `num_samples`, `batch_size` or any "
            "`num_inputs`, or use smaller inputs or a smaller model."
        )


class Trainer(Generic[Module]):
    """Trains a copy of a model.

    Attributes:
        state: The leaves of a `TrainState` that change. Each step donates them. A flat list spares
            the step the flattening of Flax's containers.
        frozen: Its frozen leaves. They are the caller's own arrays, and are never donated.
    """

    def __init__(
        self,
        model: Module,
        traced: Program,
        recipe: Recipe,
        seed: np.ndarray,
        layout: Layout,
        num_inputs: int | None,
        wrt: nnx.filterlib.Filter,
    ) -> None:
        graph, arrays = nnx.split(model)
        with jax.set_mesh(None):
            self._home = choose_mesh(arrays, None)
            tuning = tuning_for(home_device(None, layout.mesh))
        placed = nnx.merge(graph, layout.put(arrays), copy=True)
        with layout.context():
            state = layout.put(recipe._start(placed, num_inputs, wrt))

        # The leaves of a state are in this order: those that change, the frozen, and the step.
        leaves, self._structure = jax.tree.flatten(state)
        self.frozen = jax.tree.leaves(state.frozen)
        self.state = leaves[: -1 - len(self.frozen)]

        self._layout = layout
        self._seed = layout.put(seed)
        self._step = functools.partial(_flat_step, recipe, self._structure, tuning, traced)
        self._traced = traced
        self._tuning = tuning
        self.recipe = recipe
        self._full_step: jax.stages.Wrapped | None = None
        self._cheap_step: jax.stages.Wrapped | None = None

    def step(self, number: int, batch: Minibatch) -> Metrics:
        """Takes a step, and returns its metrics without waiting for them."""
        arguments = self._arguments(number, self._layout.put_rows(batch))
        with self._layout.context():
            if self._full_step is None:  # Now, so that it cannot fail after the cheap steps.
                self._full_step = self._compile(arguments, is_cheap=False)
            step = self._full_step
            if number < self.recipe._cheap_steps:
                if self._cheap_step is None:
                    self._cheap_step = self._compile(arguments, is_cheap=True)
                step = self._cheap_step
            self.state, metrics = step(*arguments)
        return metrics

    def model(self) -> Module:
        """The model as it is now, in evaluation mode.

        Its weights are on the mesh that the caller's were on, or else on one device.
        """
        with self._layout.context():
            state = jax.tree.unflatten(self._structure, [*self.state, *self.frozen, None])
            graph, arrays = nnx.split(finished(state))
        if isinstance(self._home, Mesh):
            arrays = keep_split(arrays, self._home)
        elif self._layout.mesh is not None:
            with jax.default_device(home_device(None, self._layout.mesh)):
                arrays = jax.tree.map(off_mesh, arrays)
        return cast(Module, nnx.merge(graph, arrays, copy=True))

    def step_digest(self, batch: Minibatch) -> str:
        """A fingerprint of the step's program, with every array that it captures.

        It is the same for any devices, unless the model names them.
        """
        limit = jax.config.values[_EMBEDDED]
        jax.config.update(_EMBEDDED, 2**62)
        try:
            return hashlib.sha256(self._lower(batch).as_text().encode()).hexdigest()[:16]
        finally:
            jax.config.update(_EMBEDDED, limit)

    def _lower(self, batch: Minibatch) -> jax.stages.Lowered:
        """Lowers the step for no device in particular, or on the mesh if the model needs that."""
        step = jax.jit(self._step, keep_unused=True)
        try:
            with jax.set_mesh(None):
                return step.lower(*jax.tree.map(_unplaced, self._arguments(0, batch)))
        except Exception:  # JAX has no one type of error for a missing mesh.
            if self._layout.mesh is None:
                raise
        with self._layout.context():
            return step.lower(*self._arguments(0, self._layout.put_rows(batch)))

    def _arguments(self, number: int, batch: Minibatch) -> tuple:
        return self.state, self.frozen, self._seed, np.uint32(number), batch

    def _compile(self, arguments: tuple, is_cheap: bool) -> jax.stages.Wrapped:
        """Each training has its own, so it sees whatever its functions capture now."""
        mesh = self._layout.mesh
        plain = functools.partial(self._step, is_cheap=is_cheap)
        if mesh is None:
            stepping = choose_stepping(plain, arguments, self._traced, self._tuning)
            shardings = None
        else:
            stepping = Stepping(plain, self._tuning.options)
            # Left to itself, the compiler may gather weights that were split.
            replicated = NamedSharding(mesh, PartitionSpec())
            shardings = ([leaf.sharding for leaf in self.state], replicated)
        step = jax.jit(
            stepping.step,
            compiler_options=dict(stepping.options),
            donate_argnums=0,
            out_shardings=shardings,
        )
        if not jax.config.values["jax_disable_jit"]:
            # JAX keeps what is compiled here, so the first call does not compile again.
            memory = step.lower(*arguments).compile().memory_analysis()
            if memory is not None:
                check_fits(memory.argument_size_in_bytes + memory.temp_size_in_bytes, mesh)
        return step


def _flat_step(
    recipe: Recipe,
    structure: PyTreeDef,
    tuning: Tuning,
    traced: Program,
    leaves: Leaves,
    frozen: Leaves,
    seed: jax.Array,
    number: jax.Array,
    batch: Minibatch,
    *,
    is_cheap: bool = False,
) -> tuple[Leaves, Metrics]:
    """`Recipe.step` on the leaves of a state. It returns those that change."""
    state = jax.tree.unflatten(structure, [*leaves, *frozen, number])
    with sheltered(tuning, traced):
        state, metrics = recipe._step(as_key(seed), batch, state, is_cheap=is_cheap)
    return jax.tree.leaves(state)[: len(leaves)], metrics


def _unplaced(array: jax.Array) -> jax.ShapeDtypeStruct:
    kind = jax.typeof(array)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)
