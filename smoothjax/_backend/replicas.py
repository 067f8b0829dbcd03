"""Choosing how the devices share a traced model."""

import jax
from jax.sharding import AxisType, Mesh

from smoothjax._devices.layout import Layout, check_same_devices, mesh_sharding, split_axes
from smoothjax._program.primitives import Kind
from smoothjax._program.program import Program
from smoothjax._validation import is_traced


def choose_layout(program: Program, data: object, mesh: Mesh | None, traced: bool) -> Layout:
    """Uses the mesh that the weights are split on, else the caller's, else one that is in use."""
    split = [s for s in map(mesh_sharding, program.weights) if s is not None and split_axes([s])]
    if split and mesh is not None and not traced:
        check_same_devices(split[0], mesh)
        mesh = None
    ambient = jax.sharding.get_abstract_mesh()
    steps = list(program.body.walk())
    inner = [step.params["mesh"] for step in steps if step.kind is Kind.SHARD_MAP]
    arrays = map(mesh_sharding, jax.tree.leaves((program.weights, data)))
    meshes = [mesh, *(s.mesh for s in (*split, *arrays) if s is not None), *inner]
    meshes.append(ambient if traced else jax.sharding.get_mesh())
    if traced and mesh is None and AxisType.Manual in ambient.axis_types:
        return Layout()  # The caller's own `shard_map` has divided the work.
    chosen = next((m for m in meshes if m is not None and not m.empty), None)
    if chosen is None:
        return Layout()
    # The type of a traced array shows its sharding only along explicit axes.
    unseen = is_traced(program.weights) and AxisType.Auto in chosen.axis_types
    if not (split or inner or (unseen and not program.has_callbacks)):
        return Layout(chosen, chosen.axis_names)
    if inner or program.has_callbacks:
        return Layout(chosen, (), manual=False)
    wishes = [step.placement for step in steps if step.kind is Kind.PLACEMENT]
    taken = split_axes([*split, *wishes])
    return Layout(chosen, tuple(a for a in chosen.axis_names if a not in taken), manual=False)
