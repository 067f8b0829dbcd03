"""Where training runs: which devices hold the weights, and how they split a batch."""

import contextlib
import dataclasses
import math
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from smoothjax._devices.hosts import to_numpy
from smoothjax._devices.layout import check_mesh, check_same_devices, place
from smoothjax._validation import is_key

Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True)
class Placement:
    """The devices of a call of `fit`.

    Attributes:
        mesh: Where the steps run. None for a single device.
        axes: The axes of the mesh that split no weights, and so are free to split a batch.
        home: The mesh that the caller's weights are on, if any.
    """

    mesh: Mesh | None = None
    axes: tuple[str, ...] = ()
    home: Mesh | None = None

    @classmethod
    def choose(cls, model: nnx.Module, mesh: Mesh | None) -> Self:
        """Uses the mesh that the weights are split on, else the caller's, else one in use."""
        check_mesh(mesh)
        shardings = [s for s in map(_sharding, jax.tree.leaves(nnx.state(model))) if s is not None]
        split = [s for s in shardings if not s.is_fully_replicated]
        home = next((s.mesh for s in split + shardings if isinstance(s.mesh, Mesh)), None)
        if split and mesh is not None:
            check_same_devices(split[0], mesh)
        if any(s.mesh != home for s in split):
            raise ValueError("The model's weights are sharded over several meshes. Use just one.")
        chosen = (home if split else mesh) or home or jax.sharding.get_mesh()
        if chosen.empty:
            return cls()
        taken = jax.tree.leaves([tuple(s.spec) for s in split])
        return cls(chosen, tuple(axis for axis in chosen.axis_names if axis not in taken), home)

    @property
    def spans_processes(self) -> bool:
        """Whether there are several JAX processes, and all of them take part."""
        devices = self.mesh.devices.flat if self.mesh else ()
        return len({device.process_index for device in devices}) == jax.process_count() > 1

    def automatic(self) -> Self:
        """The same with automatic axes, along which the compiler divides any code."""
        if self.mesh is None:
            return self
        names = self.mesh.axis_names
        mesh = Mesh(self.mesh.devices, names, axis_types=(AxisType.Auto,) * len(names))
        return dataclasses.replace(self, mesh=mesh)

    def context(self) -> contextlib.AbstractContextManager:
        """Makes the mesh the ambient one, so that the model's constraints can name its axes."""
        return jax.set_mesh(self.mesh)

    def keep(self, tree: Tree) -> Tree:
        """Puts weights on the mesh. Those that are split stay split."""
        return tree if self.mesh is None else _onto(tree, self.mesh)

    def split(self, batch: Tree) -> Tree:
        """Splits the rows between the devices. If they do not divide, each device gets all."""
        if self.mesh is None:
            return batch
        parts = math.prod(self.mesh.shape[axis] for axis in self.axes)
        divides = self.axes and len(jax.tree.leaves(batch)[0]) % parts == 0
        return place(batch, self.mesh, PartitionSpec(self.axes) if divides else None)

    def hand_back(self, tree: Tree) -> Tree:
        """Puts weights on the mesh that they came from, or else on one device of this process."""
        if self.mesh is None:
            return tree
        if self.home is not None:
            return _onto(tree, self.home)
        with jax.default_device(self.mesh.local_devices[0]):
            return jax.tree.map(local, tree)


def local(leaf: Tree) -> Tree | jax.Array:
    """Takes an array off its mesh. The copy is committed to no device, so it suits any call."""
    if _sharding(leaf) is None:
        return leaf
    with jax.set_mesh(None):
        array = jnp.asarray(to_numpy(leaf))
        return _wrap_like(leaf, array)


def put_like(old: jax.Array, values: np.ndarray) -> jax.Array:
    """The inverse of `to_numpy`: the values as an array or a key, on the mesh of `old`."""
    sharding = _sharding(old)
    with jax.set_mesh(None):
        if sharding is not None and isinstance(sharding.mesh, Mesh):
            return _wrap_like(old, place(values, sharding.mesh, sharding.spec))
        return _wrap_like(old, jnp.asarray(values))


def _wrap_like(old: Any, array: Any) -> jax.Array:
    return jax.random.wrap_key_data(array, impl=jax.random.key_impl(old)) if is_key(old) else array


def _onto(tree: Tree, mesh: Mesh) -> Tree:
    def put(leaf: jax.Array) -> jax.Array:
        sharding = _sharding(leaf)
        if sharding is None or sharding.is_fully_replicated:
            return place(leaf, mesh)
        return place(leaf, mesh, sharding.spec)

    return jax.tree.map(put, tree)


def _sharding(array: object) -> NamedSharding | None:
    """The sharding of an array that is on a mesh."""
    sharding = getattr(array, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None
