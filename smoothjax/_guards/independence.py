"""A proof that each row of a program's output is the same function of that row's input alone.

It goes from the output back to the inputs, and asks one of two things of each value on the way:
that it has the rows at a given `Place`, or that it is shared, which is to say that no row affects
it. A broadcast has the rows along a new axis if its operand is shared. A captured array has them
nowhere, and an input has them only along its first axis. What the output does not use is ignored.
"""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from smoothjax._program.primitives import Kind
from smoothjax._program.program import Body, Load, Program, Step
from smoothjax._program.signature import Operand, Variable


class Place(NamedTuple):
    """Index `i` of the axis belongs to the rows `r` with `r // unit % size == i // stride % size`.

    A value has the rows there if each of its `size` parts is the same function of its own rows.
    After a reshape has split the rows over several axes, there is a place for each digit of `r`.
    A value that has the rows at all of these has them one by one.
    """

    axis: int
    stride: int
    size: int
    unit: int

    def on(self, axis: int | None) -> "Place | None":
        return None if axis is None else Place(axis, self.stride, self.size, self.unit)


Needs = set[Place | None]  # What is asked of one value. None asks that it is shared.


def is_independent(program: Program) -> bool:
    """Whether the operations and shapes prove the rows independent, for any weights.

    If they do not, the rows may still be independent.
    """
    proof, rows = _Proof(), program.rows
    inputs = proof.body(program.body, [{Place(0, 1, rows, 1) if rows > 1 else None}])
    met = all(p and p.axis == 0 and p.stride == p.unit for needs in inputs for p in needs)
    return (met or rows == 1) and not (proof.failed or program.has_state)


class _Proof:
    """Turns what is asked of results into what is asked of operands, and notes if that fails."""

    failed = False

    def body(self, body: Body, results: Sequence[Needs]) -> list[Needs]:
        asked: dict[int, Needs] = collections.defaultdict(set)

        def ask(operands: Iterable[Operand], each: Iterable[Needs]) -> None:
            for operand, needs in zip(operands, each, strict=True):
                if isinstance(operand, Variable):
                    asked[operand.index] |= needs
                else:
                    self.failed |= any(needs)

        ask(body.results, results)
        for step in reversed(body.steps):
            if isinstance(step, Load):
                self.failed |= any(asked[step.output.index])
            elif any(outputs := [asked[x.index] for x in step.outputs]):
                ask(step.operands, self._step(step, outputs))
        return [asked[x.index] for x in body.inputs]

    def _step(self, step: Step, outputs: list[Needs]) -> list[Needs]:
        if step.bodies:
            rules = {Kind.SCAN: self._scan, Kind.WHILE: self._while, Kind.COND: self._cond}
            return rules[step.kind](step, outputs)
        if step.kind is Kind.IDENTITY:
            return outputs
        operands: list[Needs] = [set() for _ in step.operands]
        for number, needs in enumerate(outputs):
            for place in needs:
                found = _sources(step, number, place) if step.is_plain else None
                self.failed |= found is None
                for operand, need in found or ():
                    operands[operand].add(need)
        return operands

    def _cond(self, step: Step, outputs: list[Needs]) -> list[Needs]:
        return [{None}, *_union(*(self.body(branch, outputs) for branch in step.bodies))]

    def _while(self, step: Step, outputs: list[Needs]) -> list[Needs]:
        """Every row must make the same number of turns."""
        params = step.params
        self.failed |= step.tests_each_lane
        test, own = self.body(step.bodies[0], [{None}]), params["cond_nconsts"]
        carried = slice(params["body_nconsts"], None)
        return test[:own] + self._loop(step.bodies[1], carried, _union(outputs, test[own:]), [])

    def _scan(self, step: Step, outputs: list[Needs]) -> list[Needs]:
        carried, body = step.carried, step.bodies[0]
        count = carried.stop - carried.start
        stacked = [
            {p and p.on(p.axis - 1) for p in ys if not p or p.axis} for ys in outputs[count:]
        ]
        operands = self._loop(body, carried, outputs[:count], stacked)
        for number in range(carried.stop, len(operands)):
            operands[number] = {p and p.on(p.axis + 1) for p in operands[number]}
        for number in range(count, len(outputs)):
            if places := {p for p in outputs[number] if p and not p.axis}:
                operands = _union(operands, self._map(step, number, places))
        return operands

    def _map(self, step: Step, output: int, places: Iterable[Place]) -> list[Needs]:
        """Handles a scan over the rows themselves, in which no turn may depend on another."""
        results: list[Needs] = [{None} if n == output else set() for n in range(len(step.outputs))]
        used, carried = self.body(step.bodies[0], results), step.carried
        self.failed |= any(used[carried])
        return used[: carried.stop] + [set(places if x else ()) for x in used[carried.stop :]]

    def _loop(
        self, body: Body, carried: slice, carry: list[Needs], others: list[Needs]
    ) -> list[Needs]:
        """Adds to what is asked of the carry until another turn of the loop asks nothing new."""
        while True:
            inputs = self.body(body, carry + others)
            inputs[carried] = _union(carry, inputs[carried])
            if inputs[carried] == carry:
                return inputs
            carry = inputs[carried]


def _union(*lists: Sequence[Needs]) -> list[Needs]:
    return [set().union(*each) for each in zip(*lists, strict=True)]


def _sources(
    step: Step, output: int, place: Place | None
) -> Iterable[tuple[int, Place | None]] | None:
    """What one need of an output asks of the numbered operands. None if nothing would do."""
    if place is None:
        return [(number, None) for number in range(len(step.operands))]
    if step.kind in (Kind.RESHAPE, Kind.SQUEEZE):
        permutes = step.kind is Kind.RESHAPE and step.params["dimensions"] is not None
        digits = list(_digits(place, step.output_types[0].shape, step.operand_types[0].shape))
        whole = math.prod(digit.size for digit in digits) == place.size
        return [(0, digit) for digit in digits] if whole and not permutes else None
    axes = step.sources(output, place.axis, place.stride * place.size)
    return None if axes is None else enumerate(map(place.on, axes))


def _digits(place: Place, shape: Sequence[int], before: Sequence[int]) -> Iterator[Place]:
    """The parts of a place that lay neatly within one axis before a reshape."""
    first = place.stride * math.prod(shape[place.axis + 1 :])  # All are steps of the flat index.
    last = first * place.size
    for axis, size in enumerate(before):
        step = math.prod(before[axis + 1 :])
        low, high = max(first, step), min(last, step * size)
        if low < high and not (
            low % first or low % step or high % low or last % high or step * size % high
        ):
            yield Place(axis, low // step, high // low, place.unit * (low // first))
