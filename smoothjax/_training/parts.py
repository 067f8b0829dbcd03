"""A model in training, taken apart into what is trained, what moves and what is frozen."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import nnx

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


def take_apart(
    model: Model, wrt: nnx.filterlib.Filter
) -> tuple[nnx.GraphDef | None, Arrays, Arrays, Arrays]:
    """The structure in training mode, and the trained, the other and the frozen arrays."""
    if not isinstance(model, nnx.Module):
        if not callable(model) or not all(map(_is_float, jax.tree.leaves(model) or [None])):
            raise TypeError(
                "`model` must be a Flax NNX module, or a callable pytree of floating-point arrays "
                "such as `jax.tree_util.Partial(net.apply, variables)`."
            )
        if wrt is not nnx.Param:
            raise TypeError("`wrt` needs an NNX module. For any other model, use `optax.freeze`.")
        if any(
            "'batch_stats'" in jax.tree_util.keystr(p) for p, _ in jax.tree.leaves_with_path(model)
        ):
            raise TypeError(
                "`model` holds Linen's `batch_stats`, which would be trained as weights. To keep "
                "them fixed, capture them in the function, and pass only the `params` to `Partial`."
            )
        return None, model, None, None
    model = nnx.clone(model)
    model.train()
    paths = _freeze(model, wrt)
    frozen, weights, rest = nnx.state(model, lambda path, _: path in paths, nnx.Param, ...)
    return nnx.graphdef(model), weights, rest, frozen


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
        leaves = [next(means).astype(x.dtype) if _is_float(x) else x for x in leaves]
    weights, rest = jax.tree.unflatten(layout, map(jnp.copy, leaves))
    model = put_together(state.replace(weights=weights, rest=rest))
    if isinstance(model, nnx.Module):
        model.eval()
    return model


def rest_of(model: Model, state: TrainState) -> Arrays:
    """What `state.rest` has become in a model that `put_together` made."""
    if not isinstance(model, nnx.Module):
        return None
    frozen = {path for path, _ in nnx.to_flat_state(state.frozen)}
    return nnx.state(model, lambda path, _: path in frozen, nnx.Param, ...)[2]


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
    selects, variables = nnx.filterlib.to_predicate(wrt), nnx.to_flat_state(nnx.state(model))
    chosen = {  # Statistics go with the parameters that are, or would be, in their place.
        id(v)
        for path, v in variables
        if selects(path, nnx.Param(v.get_value()) if isinstance(v, nnx.BatchStat) else v)
    }
    parameters = {id(variable) for _, variable in variables if isinstance(variable, nnx.Param)}
    if not chosen & parameters:
        names = ", ".join(sorted({str(path[0]) for path, _ in variables}))
        raise ValueError(
            f"`wrt` selects no `nnx.Param` of the model, whose parts are {names}. Pass a filter "
            'such as `nnx.PathContains("head")`.'
        )
    frozen = parameters - chosen
    for _, module in nnx.iter_graph(model):
        if isinstance(module, nnx.Module):
            nodes = (node for _, node in nnx.iter_graph(module))
            held = {id(node) for node in nodes if isinstance(node, nnx.Param | nnx.BatchStat)}
            if held and not held & chosen:
                module.eval()
                frozen |= held
    return {path for path, variable in variables if id(variable) in frozen}
