"""The arrays of a network that the library did not define, by name."""

import jax
import numpy as np
from flax import nnx

from smoothjax._devices.hosts import to_numpy
from smoothjax._files.atomic import PathLike
from smoothjax._files.formats import check_tensors
from smoothjax._training.placement import is_key, put_like


def tensors_of(model: nnx.Module) -> dict[str, np.ndarray]:
    """Every array of the model. A random key is stored as its raw key data."""
    return {name: to_numpy(leaf) for name, leaf in _named(nnx.state(model)).items()}


def filled(model: nnx.Module, tensors: dict[str, np.ndarray], path: PathLike) -> nnx.Module:
    """A copy of the model that holds these arrays, in evaluation mode."""
    graph, state = nnx.split(model)
    leaves = _named(state)
    words = {name: jax.random.key_data(x) if is_key(x) else x for name, x in leaves.items()}
    check_tensors(tensors, {name: jax.typeof(x) for name, x in words.items()}, path)
    arrays = [put_like(leaf, tensors[name]) for name, leaf in leaves.items()]
    copy = nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), arrays), copy=True)
    copy.eval()
    return copy


def _named(state: nnx.State) -> dict[str, jax.Array]:
    named = {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }
    if len(named) < len(jax.tree.leaves(state)):
        raise ValueError("Two arrays of `model` have the same path. Use no dots in its dict keys.")
    return named
