"""Where a call runs: which devices hold its arrays, and how they split its rows.

Code that runs on each replica is written once, with `Layout.replica` and `Layout.total`. Where each
device is a replica, `spread` runs it under `shard_map`. Where a replica is a group of devices with
the weights split between them, it runs under a `vmap` that the compiler lays along the other axes.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Self

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from smoothjax._devices.placing import (
    Tree,
    keep_split,
    mesh_sharding,
    mesh_shardings,
    place,
    split_axes,
)
from smoothjax._validation import is_traced

AnyMesh = Mesh | AbstractMesh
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

    mesh: AnyMesh | None = None
    axes: tuple[str, ...] = ()
    manual: bool = True

    @property
    def replicas(self) -> int:
        if self.mesh is None:
            return 1
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @classmethod
    def around(cls, weights: object, mesh: Mesh | None) -> Self:
        """Leaves the weights as they are split, and the division of the work to the compiler."""
        chosen = choose_mesh(weights, mesh)
        if chosen is None:
            return cls()
        taken = split_axes(mesh_shardings(weights))
        free = tuple(axis for axis in chosen.axis_names if axis not in taken)
        return cls(chosen, free, manual=False)

    def with_automatic_axes(self) -> Self:
        """The same with axes along which the compiler divides any code."""
        if not isinstance(self.mesh, Mesh):
            return self
        names = self.mesh.axis_names
        mesh = Mesh(self.mesh.devices, names, axis_types=(AxisType.Auto,) * len(names))
        return dataclasses.replace(self, mesh=mesh)

    def put(self, tree: Tree) -> Tree:
        """Puts arrays on the mesh. Those that are split stay split, unless it is `manual`."""
        if not isinstance(self.mesh, Mesh):
            return tree
        if self.manual:
            return place(tree, self.mesh)
        return keep_split(tree, self.mesh)

    def put_rows(self, batch: Tree) -> Tree:
        """Splits the rows between the replicas. If they do not divide, each gets all."""
        if not isinstance(self.mesh, Mesh):
            return batch
        rows = len(jax.tree.leaves(batch)[0])
        if self.axes and rows % self.replicas == 0:
            return place(batch, self.mesh, PartitionSpec(self.axes))
        return place(batch, self.mesh)

    def replica(self) -> jax.Array | int:
        """Which replica this is, inside `spread`."""
        return jax.lax.axis_index(self._names) if self.replicas > 1 else 0

    def own(self, array: jax.Array) -> jax.Array:
        """Keeps an array that differs between the replicas on each one's own devices."""
        if self.manual or self.replicas == 1:
            return array
        # The `vmap` in `spread` adds the replicas' axes to this constraint.
        return jax.lax.with_sharding_constraint(array, PartitionSpec())

    def total(self, tree: Tree) -> Tree:
        """The sum over the replicas, inside `spread`."""
        return jax.lax.psum(tree, self._names) if self.replicas > 1 else tree

    def spread(self, function: Callable[..., Tree], *arguments: object) -> Tree:
        """Runs a function on each replica, under `jit`. All must return the same result."""
        if self.mesh is None:
            return function(*arguments)
        if self.manual:
            return self._on_each_device(function, arguments)
        return self._on_each_group(function, arguments)

    def _on_each_device(self, function: Callable[..., Tree], arguments: tuple) -> Tree:
        whole = PartitionSpec()
        # The traced model has no marks of which values vary by device, so none is checked.
        mapped = jax.shard_map(
            function, mesh=self.mesh, in_specs=whole, out_specs=whole, check_vma=False
        )
        return mapped(*jax.tree.map(_gathered, arguments))

    def _on_each_group(self, function: Callable[..., Tree], arguments: tuple) -> Tree:
        assert self.mesh is not None
        whole = PartitionSpec()

        def on_each_replica(*arguments: object) -> Tree:
            if self.replicas == 1:
                result = function(*arguments)
            else:
                # No argument is mapped. The replicas differ only through `replica`.
                result = jax.vmap(
                    lambda: function(*arguments),
                    out_axes=None,
                    axis_size=self.replicas,
                    axis_name=_REPLICA,
                    spmd_axis_name=self.axes,
                )()
            return jax.lax.with_sharding_constraint(result, whole)

        mesh = self.mesh.abstract_mesh
        with jax.sharding.use_abstract_mesh(mesh):
            if AxisType.Explicit not in mesh.axis_types:
                return on_each_replica(*arguments)
            # Under explicit axes, JAX would want a sharding stated for many of the operations.
            return jax.sharding.auto_axes(on_each_replica, out_sharding=whole)(*arguments)

    def context(self) -> contextlib.AbstractContextManager:
        """Makes the mesh the ambient one, in place of any other, outside `jit`."""
        return jax.set_mesh(self.mesh if isinstance(self.mesh, Mesh) else None)

    @property
    def _names(self) -> tuple[str, ...] | str:
        return self.axes if self.manual else _REPLICA


def choose_mesh(
    weights: object, mesh: Mesh | None, others: Iterable[AnyMesh] = (), *, traced: bool = False
) -> AnyMesh | None:
    """The mesh that the weights are split on, else the caller's, else one that is in use.

    In use are the meshes that the weights are on, then the `others`, then the ambient one. In a
    `traced` call the weights show no devices, so the caller's mesh comes first.
    """
    check_mesh(mesh)
    placed = mesh_shardings(weights)
    split = [sharding for sharding in placed if split_axes([sharding])]
    if split and mesh is not None and not traced:
        _check_same_devices(split[0], mesh)
        mesh = None
    ambient = jax.sharding.get_abstract_mesh() if traced else jax.sharding.get_mesh()
    of_weights = [sharding.mesh for sharding in split + placed]
    for candidate in [mesh, *of_weights, *others, ambient]:
        if candidate is not None and not candidate.empty:
            return candidate
    return None


def check_mesh(mesh: object) -> None:
    """Requires a mesh of real devices, or None."""
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"`mesh` must be a `jax.sharding.Mesh`, not {mesh!r}.")


def _check_same_devices(weights: NamedSharding, mesh: Mesh) -> None:
    """Requires that sharded weights are on the devices of the caller's mesh."""
    if weights.device_set != set(mesh.devices.flat):
        raise ValueError(
            "The model's weights are sharded over other devices than those of `mesh`. "
            "Leave out `mesh` to use the mesh that the weights are on."
        )


def mover(layout: Layout, arrays: object) -> Callable[[Tree], Tree]:
    """A function that puts arrays where the call runs. Weights that are split stay split."""
    if isinstance(layout.mesh, Mesh):
        return layout.put
    # Without a mesh, the call runs where the user has put an array, or else on the default device.
    for leaf in jax.tree.leaves(arrays):
        if isinstance(leaf, jax.Array) and leaf.committed:
            return functools.partial(jax.device_put, device=leaf.sharding)
    return jax.device_put


def home_device(inputs: object, mesh: object) -> jax.Device | None:
    """A device of this process that the call is known to run on."""
    if isinstance(mesh, Mesh):
        return next(iter(mesh.local_devices), None)
    if isinstance(inputs, jax.Array) and not is_traced(inputs):
        return next(iter(inputs.sharding.addressable_devices), None)
    return None


def _gathered(array: jax.Array) -> jax.Array:
    """Replicates an array that is split along explicit axes, which `shard_map` will not do."""
    sharding = mesh_sharding(array)
    if sharding is None or not is_traced(array) or not split_axes([sharding]):
        return array
    return jax.sharding.reshard(array, NamedSharding(sharding.mesh, PartitionSpec()))
