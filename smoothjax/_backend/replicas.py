"""Choosing how the devices share a traced model.

A replica is a group of devices that holds one copy of the model. Where it can, each device is one,
and runs the whole model on its own rows under `shard_map`. If the model is itself spread over
devices, the axes of the mesh that it leaves free hold the replicas, and the compiler does the rest.
"""

from collections.abc import Sequence

import jax
from jax.sharding import AxisType, Mesh

from smoothjax._devices.layout import Layout, choose_mesh
from smoothjax._devices.placing import mesh_shardings, split_axes
from smoothjax._program.parameters import mesh_of, placement_of
from smoothjax._program.primitives import Kind
from smoothjax._program.program import Program
from smoothjax._validation import is_traced


def choose_layout(
    programs: Sequence[Program], data: object, mesh: Mesh | None, traced: bool
) -> Layout:
    """The mesh of `choose_mesh`, and those of its axes that the models leave for the rows."""
    if traced and mesh is None and AxisType.Manual in jax.sharding.get_abstract_mesh().axis_types:
        return Layout()  # The caller's own `shard_map` has divided the work.
    steps = [step for program in programs for step in program.body.walk()]
    weights = [weight for program in programs for weight in program.weights]
    inner_meshes = [mesh_of(step) for step in steps if step.kind is Kind.SHARD_MAP]
    data_meshes = [sharding.mesh for sharding in mesh_shardings(data)]
    chosen = choose_mesh(weights, mesh, [*data_meshes, *inner_meshes], traced=traced)
    if chosen is None:
        return Layout()

    has_callbacks = any(program.has_callbacks for program in programs)
    split_weights = [sharding for sharding in mesh_shardings(weights) if split_axes([sharding])]
    # The type of a traced array shows its sharding only along explicit axes.
    may_be_split = is_traced(weights) and AxisType.Auto in chosen.axis_types and not has_callbacks
    if not (split_weights or inner_meshes or may_be_split):
        return Layout(chosen, chosen.axis_names)
    if inner_meshes or has_callbacks:  # Neither can be mapped over replicas, so there is one.
        return Layout(chosen, (), manual=False)
    wishes = [placement_of(step) for step in steps if step.kind is Kind.PLACEMENT]
    taken = split_axes([*split_weights, *wishes])
    free = tuple(axis for axis in chosen.axis_names if axis not in taken)
    return Layout(chosen, free, manual=False)
