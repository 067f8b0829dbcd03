"""For each primitive, where an axis of its output comes from.

A rule is given an axis of the output. If the primitive does the same at each index of that axis,
and reads only that index, the rule returns the matching axis of each operand. An operand that
every index reads in full gets None. In any other case the rule returns None as a whole.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

Sources = Sequence[int | None] | None


class Site(NamedTuple):
    """A primitive, and an axis of its output along which the rows repeat with some period.

    Attributes:
        shapes: Those of its operands.
        output: The shape of the output.
        period: After so many indices, the axis starts again with the first row.
    """

    params: Mapping[str, Any]
    shapes: Sequence[tuple[int, ...]]
    output: tuple[int, ...]
    axis: int
    period: int

    def same_axis(self, allowed: bool = True) -> Sources:
        """The same axis of each operand that is not a scalar, or None if not `allowed`."""
        return [self.axis if shape else None for shape in self.shapes] if allowed else None

    def holds_whole_periods(self) -> bool:
        """Whether operands can be cut or joined along the axis without shifting the rows."""
        return all(shape[self.axis] % self.period == 0 for shape in self.shapes)


Rule = Callable[[Site], Sources]


def _without(rank: int, dropped: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in dropped]


def elementwise(site: Site) -> Sources:
    """A scalar, or an axis of length 1, is broadcast."""
    return [site.axis if shape and shape[site.axis] != 1 else None for shape in site.shapes]


def broadcast(site: Site) -> Sources:
    shape = site.shapes[0]
    for source, target in enumerate(site.params["broadcast_dimensions"]):
        if target == site.axis and shape[source] != 1:
            return [source]
    return [None]


def tile(site: Site) -> Sources:
    if len(site.shapes[0]) != len(site.output):
        return None
    if site.shapes[0][site.axis] == 1:
        return [None]
    return site.same_axis(site.holds_whole_periods())


def stack(site: Site) -> Sources:
    new = site.params["axis"]
    if site.axis == new:
        return None
    source = site.axis - 1 if site.axis > new else site.axis
    return [source] * len(site.shapes)


def split(site: Site) -> Sources:
    whole = all(size % site.period == 0 for size in site.params["sizes"])
    return site.same_axis(site.axis != site.params["axis"] or whole)


def static_slice(site: Site) -> Sources:
    start = site.params["start_indices"][site.axis]
    strides = site.params["strides"]
    dense = strides is None or strides[site.axis] == 1
    return site.same_axis(dense and start % site.period == 0 and site.holds_whole_periods())


def dynamic_slice(site: Site) -> Sources:
    """A slice as long as the axis starts at 0, whatever its index. So does an update."""
    lengths = [shape[site.axis] for shape in site.shapes if shape]
    return site.same_axis(all(length == site.output[site.axis] for length in lengths))


def reduce(site: Site) -> Sources:
    axes = site.params["axes" if "axes" in site.params else "dimensions"]
    axis = _without(len(site.shapes[0]), axes)[site.axis]
    return [axis if shape else None for shape in site.shapes]


def window(site: Site) -> Sources:
    names = "window_dimensions", "window_strides", "base_dilation", "window_dilation"
    single = all(site.params[name][site.axis] == 1 for name in names)
    return site.same_axis(single and not any(site.params["padding"][site.axis]))


def product(site: Site) -> Sources:
    """The output has the paired axes, then the left operand's free ones, and then the right's."""
    (left_summed, right_summed), (left_paired, right_paired) = site.params["dimension_numbers"]
    left_free = _without(len(site.shapes[0]), (*left_summed, *left_paired))
    right_free = _without(len(site.shapes[1]), (*right_summed, *right_paired))
    sources = [
        *zip(left_paired, right_paired, strict=True),
        *((axis, None) for axis in left_free),
        *((None, axis) for axis in right_free),
    ]
    return sources[site.axis]


def convolution(site: Site) -> Sources:
    layout = site.params["dimension_numbers"]
    plain = site.axis == layout.out_spec[0] and site.params["batch_group_count"] == 1
    return [layout.lhs_spec[0], None] if plain else None


def gather(site: Site) -> Sources:
    """Its operands are an array and the indices into it."""
    layout = site.params["dimension_numbers"]
    shape = site.shapes[0]
    if site.axis in layout.offset_dims:  # An axis of the slices, which must span the array's.
        kept = _without(len(shape), (*layout.collapsed_slice_dims, *layout.operand_batching_dims))
        axis = kept[layout.offset_dims.index(site.axis)]
        whole = site.output[site.axis] == shape[axis] and axis not in layout.start_index_map
        return [axis, None] if whole else None
    # An axis of the indices. Unless the array has one to match, each index may read all of it.
    axis = _without(len(site.output), layout.offset_dims).index(site.axis)
    paired = zip(layout.start_indices_batching_dims, layout.operand_batching_dims, strict=True)
    return [dict(paired).get(axis), axis]


def scatter(site: Site) -> Sources:
    """Its operands are an array, the indices into it, and the updates."""
    layout = site.params["dimension_numbers"]
    updates = site.shapes[2]
    if site.axis in layout.operand_batching_dims:  # All three have this axis.
        axis = layout.scatter_indices_batching_dims[layout.operand_batching_dims.index(site.axis)]
        return [site.axis, axis, _without(len(updates), layout.update_window_dims)[axis]]
    if site.axis in (*layout.inserted_window_dims, *layout.scatter_dims_to_operand_dims):
        return None  # The indices choose where on this axis to write.
    kept = _without(len(site.output), (*layout.inserted_window_dims, *layout.operand_batching_dims))
    axis = layout.update_window_dims[kept.index(site.axis)]
    return [site.axis, None, axis] if updates[axis] == site.output[site.axis] else None


def along(name: str) -> Rule:
    """The rule of a primitive that works along one axis, by default the last."""

    def rule(site: Site) -> Sources:
        worked_along = site.params.get(name, -1) % len(site.output)
        return site.same_axis(site.axis != worked_along)

    return rule


def nowhere(site: Site) -> Sources:
    """For a primitive that mixes every axis, or that the proof handles without a rule."""
    return None


def bitcast(site: Site) -> Sources:
    return site.same_axis(site.shapes[0] == site.output)


def concatenate(site: Site) -> Sources:
    return site.same_axis(site.holds_whole_periods())


def fft(site: Site) -> Sources:
    return site.same_axis(site.axis < len(site.output) - len(site.params["fft_lengths"]))


def iota(site: Site) -> Sources:
    return site.same_axis(site.axis != site.params["dimension"])


def pad(site: Site) -> Sources:
    return site.same_axis(not any(site.params["padding_config"][site.axis]))


def reverse(site: Site) -> Sources:
    return site.same_axis(site.axis not in site.params["dimensions"])


def transpose(site: Site) -> Sources:
    return [site.params["permutation"][site.axis]]


def unstack(site: Site) -> Sources:
    return [site.axis + 1 if site.axis >= site.params["axis"] else site.axis]
