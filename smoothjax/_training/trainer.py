"""A model in training: its state on the devices, and the compiled step that advances it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef

from smoothjax._backend.tuning import tuning_for
from smoothjax._devices.layout import home_device
from smoothjax._noise.base import Noise, Shape
from smoothjax._program.modules import Model, evaluation_copy
from smoothjax._program.tracing import call_model, trace_model
from smoothjax._sampling.tally import AnyVotes
from smoothjax._training.data import Examples
from smoothjax._training.parts import TrainState, finished
from smoothjax._training.placement import Placement
from smoothjax._training.recipe import Recipe, first_state
from smoothjax._training.reuse import reused
from smoothjax._training.step import Batch, advance, scaled
from smoothjax._validation import check_inputs

Module = TypeVar("Module", bound=nnx.Module)
Leaves = list[Any]

_CHANGING = ("weights", "rest", "moments", "average", "memory")  # In the order of a state file.


def try_model(
    model: nnx.Module, data: Examples, noise: Noise, placement: Placement
) -> tuple[Placement, Shape]:
    """Traces the model. Returns the placement that it works in, and the shape of a row of logits.

    Explicit axes become automatic, unless the model names them, as `jax.sharding.reshard` does.
    """
    graph, state = nnx.split(model)
    rows = 2 * (placement.mesh.size if placement.mesh else 1)
    batch = data.take(np.zeros(rows, int))
    inputs = check_inputs(scaled(batch.inputs, noise), integers=noise.accepts_integer_inputs)

    def trace(placement: Placement) -> tuple[Model, Shape]:
        with placement.context():
            placed = evaluation_copy(nnx.merge(graph, placement.keep(state), copy=True))
            program = trace_model(placed, inputs, rows, batch.context, AnyVotes().check)
        return placed, program.output.shape[1:]

    automatic = placement.automatic()
    try:
        return automatic, trace(automatic)[1]
    except TypeError:
        if placement == automatic:
            raise
    placed, shape = trace(placement)
    with placement.context():
        logits = jax.eval_shape(functools.partial(call_model, placed), inputs, batch.context)
    # Explicit axes must agree, so the labels are split as the model splits its logits.
    axes = tuple(jax.tree.leaves(tuple(logits.sharding.spec)[:1]))
    return dataclasses.replace(placement, axes=axes), shape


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
        recipe: Recipe,
        seed: np.ndarray,
        placement: Placement,
        num_inputs: int | None,
        wrt: nnx.filterlib.Filter,
    ) -> None:
        graph, arrays = nnx.split(model)
        placed = nnx.merge(graph, placement.keep(arrays), copy=True)
        with placement.context():
            state = placement.keep(first_state(recipe, placed, num_inputs, wrt))
        self.state, changing = jax.tree.flatten([getattr(state, name) for name in _CHANGING])
        self.frozen, frozen = jax.tree.flatten(state.frozen)
        numbers, plan = jax.tree.flatten(recipe)
        self._layout = _Layout(state.graph, changing, frozen, plan)
        self._recipe, self._placement = recipe, placement
        self._seed, self._numbers = placement.keep((seed, numbers))
        self._compiled: jax.stages.Wrapped | None = None

    def step(self, number: int, batch: Batch) -> jax.Array:
        """Takes a step, and returns its loss and accuracy without waiting for them."""
        arguments = self._arguments(number, self._placement.split(batch))
        with self._placement.context():
            if self._compiled is None:
                self._compiled = self._compile(arguments)
            self.state, metrics = self._compiled(*arguments)
        return metrics

    def model(self) -> Module:
        """The model as it is now, in evaluation mode."""
        with self._placement.context():
            graph, arrays = nnx.split(finished(self._layout.state(self.state, self.frozen, None)))
        return nnx.merge(graph, self._placement.hand_back(arrays), copy=True)

    def step_text(self, batch: Batch) -> str:
        """The program of a step. It is the same for any devices, unless the model names them."""
        step = jax.jit(self._layout.flat_step(self._recipe), keep_unused=True)
        try:
            with jax.set_mesh(None):
                return step.lower(*jax.tree.map(_unplaced, self._arguments(0, batch))).as_text()
        except Exception:  # JAX has no one type of error for a missing mesh.
            if self._placement.mesh is None:
                raise
        with self._placement.context():
            return step.lower(*self._arguments(0, self._placement.split(batch))).as_text()

    def _arguments(self, number: int, batch: Batch) -> tuple:
        return self.state, self._seed, np.uint32(number), batch, self.frozen, self._numbers

    def _compile(self, arguments: tuple) -> jax.stages.Wrapped:
        mesh = self._placement.mesh
        with jax.set_mesh(None):
            options = tuning_for(home_device(None, mesh)).options
        settings: dict[str, Any] = {"compiler_options": dict(options), "donate_argnums": 0}
        settings["keep_unused"] = True  # Or the program's text would not say which it reads.
        if mesh is not None:  # Left to itself, the compiler may gather weights that were split.
            whole = NamedSharding(mesh, PartitionSpec())
            settings["out_shardings"] = [leaf.sharding for leaf in self.state], whole
        try:
            return reused(jax.jit(self._layout.flat_step(), **settings), arguments, (mesh, options))
        except TypeError:  # A loss or an attack of the caller's may need a concrete sigma.
            return jax.jit(self._layout.flat_step(self._recipe), **settings)


@dataclasses.dataclass(frozen=True)
class _Layout:
    """How flat lists make up a state and a recipe. It holds no arrays, so it may be kept."""

    graph: nnx.GraphDef | None
    changing: PyTreeDef
    frozen: PyTreeDef
    recipe: PyTreeDef

    def state(self, leaves: Leaves, frozen: Leaves, number: Any) -> TrainState:
        parts = dict(zip(_CHANGING, jax.tree.unflatten(self.changing, leaves), strict=True))
        fixed = jax.tree.unflatten(self.frozen, frozen)
        return TrainState(**parts, frozen=fixed, step=number, graph=self.graph)

    def flat_step(self, constant: Recipe | None = None) -> Callable[..., tuple[Leaves, jax.Array]]:
        """The step. The recipe's numbers are among its arguments, unless it is given here."""

        def _flat_step(  # The name is part of a state file's fingerprint.
            leaves: Leaves,
            seed: jax.Array,
            number: jax.Array,
            batch: Batch,
            frozen: Leaves,
            numbers: Leaves,
        ) -> tuple[Leaves, jax.Array]:
            recipe = constant or jax.tree.unflatten(self.recipe, numbers)
            state, metrics = advance(recipe, seed, self.state(leaves, frozen, number), batch)
            return jax.tree.leaves([getattr(state, name) for name in _CHANGING]), metrics

        return _flat_step


def _unplaced(array: jax.Array) -> jax.ShapeDtypeStruct:
    kind = jax.typeof(array)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)
