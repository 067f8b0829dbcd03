"""Putting arrays on a mesh, and taking them off it."""

from collections.abc import Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from smoothjax._devices.hosts import to_numpy
from smoothjax._validation import is_key, is_traced

Tree = TypeVar("Tree")


def place(tree: Tree, mesh: Mesh, spec: PartitionSpec | None = None) -> Tree:
    """Puts arrays on a mesh: split as `spec` says, or whole on each device.

    What every process has in full is sliced where it is. `jax.device_put` would first gather it
    from all of them, to compare.
    """
    sharding = NamedSharding(mesh, spec or PartitionSpec())

    def put(leaf: ArrayLike) -> jax.Array:
        on_these = isinstance(leaf, jax.Array) and leaf.sharding.device_set == sharding.device_set
        if on_these or sharding.is_fully_addressable:
            return jax.device_put(leaf, sharding)
        whole = to_numpy(leaf)
        placed = jax.make_array_from_callback(whole.shape, sharding, lambda part: whole[part])
        return _typed_like(leaf, placed)

    with jax.set_mesh(None):
        return jax.tree.map(put, tree)


def keep_split(tree: Tree, mesh: Mesh) -> Tree:
    """Like `place`, but what is split along this mesh's axes stays so, whatever their type."""

    def put(leaf: ArrayLike) -> ArrayLike:
        old = mesh_sharding(leaf)
        if old is None or not split_axes([old]) or old.mesh.shape != mesh.shape:
            return place(leaf, mesh)
        if old.mesh == mesh:
            return leaf
        return place(leaf, mesh, old.spec)  # Such as from explicit axes to automatic ones.

    return jax.tree.map(put, tree)


def off_mesh(leaf: Tree) -> Tree | jax.Array:
    """Takes an array off its mesh. The copy is committed to no device, so it suits any call."""
    if mesh_sharding(leaf) is None:
        return leaf
    with jax.set_mesh(None):
        return _typed_like(leaf, to_numpy(leaf))


def put_like(old: jax.Array, values: np.ndarray) -> jax.Array:
    """The inverse of `to_numpy`: the values as an array or a key, on the mesh of `old`."""
    sharding = mesh_sharding(old)
    with jax.set_mesh(None):
        if sharding is not None and isinstance(sharding.mesh, Mesh):
            return _typed_like(old, place(values, sharding.mesh, sharding.spec))
        return _typed_like(old, values)


def mesh_sharding(array: object) -> NamedSharding | None:
    """The sharding of an array that is on a mesh."""
    if is_traced(array):  # It has no devices, but its type may have a sharding.
        array = jax.typeof(array)
    sharding = getattr(array, "sharding", None)
    if isinstance(sharding, NamedSharding) and not sharding.mesh.empty:
        return sharding
    return None


def mesh_shardings(tree: object) -> list[NamedSharding]:
    """The shardings of those of its arrays that are on a mesh."""
    shardings = map(mesh_sharding, jax.tree.leaves(tree))
    return [sharding for sharding in shardings if sharding is not None]


def split_axes(shardings: Iterable[object]) -> set[str]:
    """The axes of more than one device along which the shardings split anything."""
    axes: set[str] = set()
    for sharding in shardings:
        if isinstance(sharding, NamedSharding):
            named = jax.tree.leaves(tuple(sharding.spec))  # An entry is None, a name or several.
            axes.update(axis for axis in named if sharding.mesh.shape.get(axis, 1) > 1)
    return axes


def _typed_like(old: object, array: ArrayLike) -> jax.Array:
    """Makes words into keys again, if `old` held keys."""
    if isinstance(old, jax.Array) and is_key(old):
        return jax.random.wrap_key_data(jnp.asarray(array), impl=jax.random.key_impl(old))
    return jnp.asarray(array)
