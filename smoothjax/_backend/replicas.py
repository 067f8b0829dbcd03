"""Choosing how the devices share a traced model."""

import jax
from jax.sharding import AxisType, Mesh

from smoothjax._devices.layout import Layout, choose_mesh, mesh_sharding, split_axes
from smoothjax._program.primitives import Kind
from smoothjax._program.program import Program
from smoothjax._validation import is_traced


def choose_layout(program: Program, data: object, mesh: Mesh | None, traced: bool) -> Layout:
    """The mesh of `choose_mesh`, and those of its axes that the model leaves for the rows."""
    if traced and mesh is None and AxisType.Manual in jax.sharding.get_abstract_mesh().axis_types:
        return Layout()  # The caller's own `shard_map` has divided the work.
    steps = list(program.body.walk())
    inner = [step.params["mesh"] for step in steps if step.kind is Kind.SHARD_MAP]
    placed = [s.mesh for s in map(mesh_sharding, jax.tree.leaves(data)) if s is not None]
    chosen = choose_mesh(program.weights, mesh, [*placed, *inner], traced=traced)
    if chosen is None:
        return Layout()
    split = [s for s in map(mesh_sharding, program.weights) if s is not None and split_axes([s])]
    # The type of a traced array shows its sharding only along explicit axes.
    unseen = is_traced(program.weights) and AxisType.Auto in chosen.axis_types
    if not (split or inner or (unseen and not program.has_callbacks)):
        return Layout(chosen, chosen.axis_names)
    if inner or program.has_callbacks:
        return Layout(chosen, (), manual=False)
    wishes = [step.placement for step in steps if step.kind is Kind.PLACEMENT]
    taken = split_axes([*split, *wishes])
    return Layout(chosen, tuple(a for a in chosen.axis_names if a not in taken), manual=False)
