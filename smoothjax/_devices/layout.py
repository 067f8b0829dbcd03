"""Where a call runs: which devices hold its arrays, and how they split its rows."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from smoothjax._devices.hosts import to_numpy
from smoothjax._validation import is_traced

Tree = TypeVar("Tree")
_REPLICA = "replica"


@dataclasses.dataclass(frozen=True)
class Layout:
    """How devices share a model. A replica is a group of them that holds one whole copy.

    Attributes:
        mesh: None for a single device.
        axes: The axes of the mesh along which there are replicas. The others split the weights.
        manual: Whether each device is a replica, and runs code of its own. If not, the compiler
            divides the work.
    """

    mesh: Mesh | AbstractMesh | None = None
    axes: tuple[str, ...] = ()
    manual: bool = True

    @property
    def replicas(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes) if self.mesh else 1

    def replica(self) -> jax.Array | int:
        """Which replica this is, inside `spread`."""
        return jax.lax.axis_index(self._names) if self.replicas > 1 else 0

    def own(self, array: jax.Array) -> jax.Array:
        """Keeps an array that differs between the replicas on each one's own devices."""
        if self.manual or self.replicas == 1:
            return array
        return jax.lax.with_sharding_constraint(array, PartitionSpec())

    def total(self, tree: Tree) -> Tree:
        """The sum over the replicas, inside `spread`."""
        return jax.lax.psum(tree, self._names) if self.replicas > 1 else tree

    def spread(self, function: Callable[..., Tree], *arguments: Any) -> Tree:
        """Runs a function on each replica, under `jit`. All must return the same result."""
        if self.mesh is None:
            return function(*arguments)
        whole = PartitionSpec()
        if self.manual:
            # The traced model has no marks of which values vary by device, so none is checked.
            return jax.shard_map(
                function, mesh=self.mesh, in_specs=whole, out_specs=whole, check_vma=False
            )(*jax.tree.map(_gathered, arguments))

        def mapped(*arguments: Any) -> Tree:
            if self.replicas == 1:
                return function(*arguments)
            options: dict[str, Any] = {"axis_name": _REPLICA, "spmd_axis_name": self.axes}
            return jax.vmap(
                lambda: function(*arguments), out_axes=None, axis_size=self.replicas, **options
            )()

        def automatic(*arguments: Any) -> Tree:
            return jax.lax.with_sharding_constraint(mapped(*arguments), whole)

        mesh = self.mesh.abstract_mesh
        with jax.sharding.use_abstract_mesh(mesh):
            if AxisType.Explicit not in mesh.axis_types:
                return automatic(*arguments)
            return jax.sharding.auto_axes(automatic, out_sharding=whole)(*arguments)

    def context(self) -> contextlib.AbstractContextManager:
        """Makes the mesh the ambient one, in place of any other, outside `jit`."""
        return jax.set_mesh(self.mesh if isinstance(self.mesh, Mesh) else None)

    @property
    def _names(self) -> tuple[str, ...] | str:
        return self.axes if self.manual else _REPLICA


def check_mesh(mesh: object) -> None:
    """Requires a mesh of real devices, or None."""
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"`mesh` must be a `jax.sharding.Mesh`, not {mesh!r}.")


def check_same_devices(weights: NamedSharding, mesh: Mesh) -> None:
    """Requires that sharded weights are on the devices of the caller's mesh."""
    if weights.device_set != set(mesh.devices.flat):
        raise ValueError(
            "The model's weights are sharded over other devices than those of `mesh`. "
            "Leave out `mesh` to use the mesh that the weights are on."
        )


def place(tree: Tree, mesh: Mesh, spec: PartitionSpec | None = None) -> Tree:
    """Puts arrays on a mesh: split as `spec` says, or whole on each device.

    What every process has in full is sliced where it is. `jax.device_put` would first gather it
    from all of them, to compare.
    """
    sharding = NamedSharding(mesh, spec or PartitionSpec())

    def put(leaf: Any) -> jax.Array:
        if sharding.is_fully_addressable:
            return jax.device_put(leaf, sharding)
        if isinstance(leaf, jax.Array) and leaf.sharding.device_set == sharding.device_set:
            return jax.device_put(leaf, sharding)
        whole = to_numpy(leaf)
        array = jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)
        if jax.dtypes.issubdtype(getattr(leaf, "dtype", int), jax.dtypes.prng_key):
            return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
        return array

    with jax.set_mesh(None):
        return jax.tree.map(put, tree)


def mover(layout: Layout, arrays: object) -> Callable[[Tree], Tree]:
    """A function that puts arrays where the call runs. Weights that are split stay split."""
    mesh = layout.mesh
    if isinstance(mesh, Mesh):

        def put(leaf: Any) -> Any:
            stays = (
                not layout.manual
                and split_axes([mesh_sharding(leaf)])
                and leaf.sharding.mesh == mesh
            )
            return leaf if stays else place(leaf, mesh)

        return lambda tree: jax.tree.map(put, tree)
    leaves = (x for x in jax.tree.leaves(arrays) if isinstance(x, jax.Array) and x.committed)
    return functools.partial(jax.device_put, device=next((x.sharding for x in leaves), None))


def home_device(inputs: object, mesh: object) -> jax.Device | None:
    """A device of this process that the call is known to run on."""
    if isinstance(mesh, Mesh):
        return next(iter(mesh.local_devices), None)
    if isinstance(inputs, jax.Array) and not is_traced(inputs):
        return next(iter(inputs.sharding.addressable_devices), None)
    return None


def mesh_sharding(array: object) -> NamedSharding | None:
    """The sharding of an array that is on a mesh."""
    sharding = getattr(jax.typeof(array) if is_traced(array) else array, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


def split_axes(shardings: Iterable[object]) -> set[str]:
    """The axes of more than one device along which the shardings split anything."""
    return {
        axis
        for sharding in shardings
        if isinstance(sharding, NamedSharding)
        for axis in jax.tree.leaves(tuple(sharding.spec))
        if sharding.mesh.shape.get(axis, 1) > 1
    }


def _gathered(array: jax.Array) -> jax.Array:
    """Replicates an array that is split along explicit axes, which `shard_map` will not do."""
    sharding = mesh_sharding(array)
    if sharding is None or not is_traced(array) or not split_axes([sharding]):
        return array
    return jax.sharding.reshard(array, NamedSharding(sharding.mesh, PartitionSpec()))
