"""Choosing how the devices share a traced model."""

from collections.abc import Sequence

import jax
from jax.sharding import AxisType, Mesh

from smoothjax._devices.layout import Layout, choose_mesh, mesh_sharding, split_axes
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
    has_callbacks = any(program.has_callbacks for program in programs)
    inner = [step.params["mesh"] for step in steps if step.kind is Kind.SHARD_MAP]
    placed = [s.mesh for s in map(mesh_sharding, jax.tree.leaves(data)) if s is not None]
    chosen = choose_mesh(weights, mesh, [*placed, *inner], traced=traced)
    if chosen is None:
        return Layout()
    split = [s for s in map(mesh_sharding, weights) if s is not None and split_axes([s])]
    # The type of a traced array shows its sharding only along explicit axes.
    unseen = is_traced(weights) and AxisType.Auto in chosen.axis_types
    if not (split or inner or (unseen and not has_callbacks)):
        return Layout(chosen, chosen.axis_names)
    if inner or has_callbacks:
        return Layout(chosen, (), manual=False)
    wishes = [step.placement for step in steps if step.kind is Kind.PLACEMENT]
    taken = split_axes([*split, *wishes])
    return Layout(chosen, tuple(a for a in chosen.axis_names if a not in taken), manual=False)
