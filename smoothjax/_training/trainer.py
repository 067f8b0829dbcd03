"""A model in training: its state on the devices, and the compiled step that advances it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Generic, TypeVar

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from smoothjax._sampling.devices import home_device
from smoothjax._sampling.model import Model, call_model, evaluation_copy, trace_model
from smoothjax._sampling.tuning import tuning_for
from smoothjax._training.data import Examples
from smoothjax._training.placement import Placement
from smoothjax._training.recipe import Recipe, State
from smoothjax._validation import check_inputs

Module = TypeVar("Module", bound=nnx.Module)


def try_model(model: nnx.Module, data: Examples, placement: Placement) -> tuple[Placement, int]:
    """Traces the model. Returns the placement that it works in, and its number of classes.

    Explicit axes become automatic, unless the model names them, as `jax.sharding.reshard` does.
    """
    graph, state = nnx.split(model)
    rows = 2 * (placement.mesh.size if placement.mesh else 1)

    def trace(placement: Placement) -> tuple[Model, int]:
        with placement.context():
            placed = evaluation_copy(nnx.merge(graph, placement.keep(state), copy=True))
            program = trace_model(placed, check_inputs(data.inputs[:1]), rows, data.context)
        return placed, program.output.shape[1]

    automatic = placement.automatic()
    try:
        return automatic, trace(automatic)[1]
    except TypeError:
        if placement == automatic:
            raise
    (placed, classes), batch = trace(placement), data.take(np.zeros(rows, int))
    with placement.context():
        logits = jax.eval_shape(functools.partial(call_model, placed), batch.inputs, batch.context)
    # Explicit axes must agree, so the labels are split as the model splits its logits.
    axes = tuple(jax.tree.leaves(tuple(logits.sharding.spec)[:1]))
    return dataclasses.replace(placement, axes=axes), classes


class Trainer(Generic[Module]):
    """Trains a copy of a model.

    Attributes:
        state: The leaves of a `State`. A flat list spares each step the flattening of Flax's
            containers.
    """

    def __init__(
        self, model: Module, recipe: Recipe, seed: np.ndarray, placement: Placement
    ) -> None:
        model = nnx.clone(model)
        model.train()
        self._graph, self._recipe, self._placement = nnx.graphdef(model), recipe, placement
        weights, rest = placement.keep(nnx.state(model, nnx.Param, ...))
        with placement.context():
            moments = placement.keep(recipe.optimizer.init(weights))
        self.state, self._layout = jax.tree.flatten(State(weights, rest, moments))
        self._seed = placement.keep(seed)

    def step(self, number: int, batch: Examples) -> jax.Array:
        """Takes a step, and returns its loss and accuracy without waiting for them."""
        step, batch = self._compiled, self._placement.split(batch)
        with self._placement.context():
            self.state, metrics = step(self.state, self._seed, np.uint32(number), batch)
        return metrics

    def model(self) -> Module:
        """The model as it is now, in evaluation mode."""
        weights, rest, _ = jax.tree.unflatten(self._layout, self.state)
        model = nnx.merge(self._graph, *self._placement.hand_back((weights, rest)), copy=True)
        model.eval()
        return model

    def step_text(self, batch: Examples) -> str:
        """The program of a step. It is the same for any devices, unless the model names them."""
        step, arguments = jax.jit(self._flat_step), (self.state, self._seed, np.uint32(0))
        try:
            with jax.set_mesh(None):
                return step.lower(*jax.tree.map(_unplaced, (*arguments, batch))).as_text()
        except Exception:  # JAX has no one type of error for a missing mesh.
            if self._placement.mesh is None:
                raise
        with self._placement.context():
            return step.lower(*arguments, self._placement.split(batch)).as_text()

    @functools.cached_property
    def _compiled(self) -> Callable[..., tuple[list[jax.Array], jax.Array]]:
        mesh = self._placement.mesh
        with jax.set_mesh(None):
            options = dict(tuning_for(home_device(None, mesh)).options)
        if mesh is None:
            return jax.jit(self._flat_step, compiler_options=options)
        # Left to itself, the compiler may gather weights that were split.
        shardings = [leaf.sharding for leaf in self.state], NamedSharding(mesh, PartitionSpec())
        return jax.jit(self._flat_step, out_shardings=shardings, compiler_options=options)

    def _flat_step(
        self, leaves: list[jax.Array], seed: jax.Array, number: jax.Array, batch: Examples
    ) -> tuple[list[jax.Array], jax.Array]:
        state = jax.tree.unflatten(self._layout, leaves)
        state, metrics = self._recipe.step(self._graph, state, seed, number, batch)
        return jax.tree.leaves(state), metrics


def _unplaced(array: jax.Array) -> jax.ShapeDtypeStruct:
    kind = jax.typeof(array)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)
