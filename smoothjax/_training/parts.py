"""A model in training, taken apart into what is trained, what moves and what is frozen.

A step is a pure function of arrays, so an NNX module is split before training and merged again
inside each step. Any other model is a pytree, all of which is trained.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from smoothjax._program.foreign import refuse_estimator
from smoothjax._program.modules import Model
from smoothjax._pytree import Pytree, static_field
from smoothjax._validation import as_float

Arrays = Any  # A pytree of arrays: an `nnx.State`, or a model that is no NNX module.


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class TrainState(Pytree):
    """All that `Recipe.step` needs to go on. It is a pytree, and `model()` gives the result.

    Attributes:
        weights: The arrays that are trained.
        rest: An NNX module's other arrays that may change, such as BatchNorm's statistics.
        moments: The optimiser's state.
        average: The running averages of the floating-point arrays in `weights` and `rest`, or None.
        memory: The remembered radii of a `Target`, or None.
        frozen: The arrays that `wrt` left out.
        step: The number of steps taken.
        graph: The structure of an NNX module, or None for any other model.
    """

    # A state file holds the leaves of the first five, in this order.
    weights: Arrays
    rest: Arrays
    moments: optax.OptState
    average: list[jax.Array] | None
    memory: jax.Array | None
    frozen: Arrays
    step: jax.Array
    graph: nnx.GraphDef | None = static_field()

    def model(self) -> Model:
        """The model in evaluation mode, with the averaged weights if there are any.

        It holds copies of the arrays, so it outlives a donation of the state.
        """
        return finished(self.replace(frozen=jax.tree.map(jnp.copy, self.frozen)))

    def replace(self, **changes: Any) -> Self:
        """The same state with other values in the named fields."""
        return dataclasses.replace(self, **changes)


class Parts(NamedTuple):
    """A model as the fields of a `TrainState` that have these names."""

    graph: nnx.GraphDef | None
    weights: Arrays
    rest: Arrays
    frozen: Arrays


def take_apart(model: Model, wrt: nnx.filterlib.Filter) -> Parts:
    """The parts of a copy of the model in training mode."""
    if not isinstance(model, nnx.Module):
        _check_plain_model(model, wrt)
        return Parts(graph=None, weights=model, rest=None, frozen=None)
    model = nnx.clone(model)
    model.train()
    return _split(model, frozen_paths=_freeze(model, wrt))


def _split(model: nnx.Module, frozen_paths: set[tuple]) -> Parts:
    frozen, weights, rest = nnx.state(model, lambda path, _: path in frozen_paths, nnx.Param, ...)
    return Parts(nnx.graphdef(model), weights, rest, frozen)


def _check_plain_model(model: Model, wrt: nnx.filterlib.Filter) -> None:
    """Requires a model that is no NNX module to be a callable pytree of weights."""
    refuse_estimator(model)
    leaves = jax.tree.leaves(model)
    if not callable(model) or not leaves or not all(map(_is_float, leaves)):
        raise TypeError(
            "`model` must be a Flax NNX module, or a callable pytree of floating-point arrays "
            "such as `jax.tree_util.Partial(net.apply, variables)`."
        )
    if wrt is not nnx.Param:
        raise TypeError("`wrt` needs an NNX module. For any other model, use `optax.freeze`.")
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(model)]
    if any("'batch_stats'" in path for path in paths):
        raise TypeError(
            "`model` holds Linen's `batch_stats`, which would be trained as weights. To keep "
            "them fixed, capture them in the function, and pass only the `params` to `Partial`."
        )


def put_together(state: TrainState) -> Model:
    """The model in training mode. Calling it leaves the state as it is."""
    if state.graph is None:
        return state.weights
    return nnx.merge(state.graph, state.weights, state.rest, state.frozen, copy=True)


def finished(state: TrainState) -> Model:
    """`state.model()`, but with the state's own frozen arrays."""
    leaves, layout = jax.tree.flatten((state.weights, state.rest))
    if state.average is not None:
        means = iter(state.average)
        leaves = [next(means).astype(leaf.dtype) if _is_float(leaf) else leaf for leaf in leaves]
    weights, rest = jax.tree.unflatten(layout, map(jnp.copy, leaves))
    model = put_together(state.replace(weights=weights, rest=rest))
    if isinstance(model, nnx.Module):
        model.eval()
    return model


def rest_of(model: Model, state: TrainState) -> Arrays:
    """What `state.rest` has become in a model that `put_together` made."""
    if not isinstance(model, nnx.Module):
        return None
    frozen_paths = {path for path, _ in nnx.to_flat_state(state.frozen)}
    return _split(model, frozen_paths).rest


def averaged(weights: Arrays, rest: Arrays) -> list[jax.Array]:
    """The arrays of which an average is kept. In bfloat16, its small changes would be lost."""
    leaves = map(jnp.asarray, jax.tree.leaves((weights, rest)))
    return [as_float(leaf) for leaf in leaves if _is_float(leaf)]


def _is_float(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def _freeze(model: nnx.Module, wrt: nnx.filterlib.Filter) -> set[tuple]:
    """Puts the layers that `wrt` leaves out in evaluation mode. Returns the frozen paths."""
    if wrt is nnx.Param:
        return set()
    selects = nnx.filterlib.to_predicate(wrt)
    variables = nnx.to_flat_state(nnx.state(model))

    def is_chosen(path: tuple, variable: nnx.Variable) -> bool:
        # Statistics go with the parameters that are, or would be, in their place.
        if isinstance(variable, nnx.BatchStat):
            return selects(path, nnx.Param(variable.get_value()))
        return selects(path, variable)

    # Variables go by identity, since layers may share one under several paths.
    chosen = {id(variable) for path, variable in variables if is_chosen(path, variable)}
    parameters = {id(variable) for _, variable in variables if isinstance(variable, nnx.Param)}
    if not chosen & parameters:
        names = ", ".join(sorted({str(path[0]) for path, _ in variables}))
        raise ValueError(
            f"`wrt` selects no `nnx.Param` of the model, whose parts are {names}. Pass a filter "
            'such as `nnx.PathContains("head")`.'
        )

    frozen = parameters - chosen
    for _, module in nnx.iter_graph(model):
        if not isinstance(module, nnx.Module):
            continue
        nodes = (node for _, node in nnx.iter_graph(module))
        held = {id(node) for node in nodes if isinstance(node, nnx.Param | nnx.BatchStat)}
        if held and not held & chosen:
            module.eval()
            frozen |= held
    return {path for path, variable in variables if id(variable) in frozen}
