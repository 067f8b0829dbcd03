"""A proof that each row of a program's output is the same function of that row's input alone.

It goes from the output back to the inputs, and asks one of two things of each value on the way:
that it has the rows at a given `Place`, or that it is shared, which is to say that no row affects
it. A broadcast has the rows along a new axis if its operand is shared. A captured array has them
nowhere, and an input has them only along its first axis. What the output does not use is ignored.
"""

import collections
import enum
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from smoothjax._program.axes import Site
from smoothjax._program.primitives import rule_of
from smoothjax._program.program import Body, Load, Operand, Program, Step
from smoothjax._program.signature import Slot

_RESHAPES = {"reshape", "squeeze"}
_IDENTITIES = {"optimization_barrier", "device_put"}  # Each output is its own operand.


class Verdict(enum.Enum):
    """How a proof ends. Only `PROVED` is certain: otherwise the rows may still be independent."""

    PROVED = enum.auto()
    POSITIONAL = enum.auto()  # The only obstacle is a constant with an entry for each row.
    UNKNOWN = enum.auto()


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


def prove_independent(program: Program) -> Verdict:
    """Tries to prove the rows independent from the operations and shapes, for any weights."""
    if any(step.equation.effects and _may_write(step) for step in program.body.walk()):
        return Verdict.UNKNOWN
    proof, rows = _Proof(), program.rows
    inputs = proof.body(program.body, [{Place(0, 1, rows, 1) if rows > 1 else None}])
    met = all(p and p.axis == 0 and p.stride == p.unit for needs in inputs for p in needs)
    if proof.unknown or not (met or rows == 1):
        return Verdict.UNKNOWN
    if not proof.misplaced:
        return Verdict.PROVED
    varying = program.varying()
    mixes = any(isinstance(x, Slot) and x in varying for x in proof.misplaced)
    return Verdict.UNKNOWN if mixes else Verdict.POSITIONAL


def is_independent(program: Program) -> bool:
    return prove_independent(program) is Verdict.PROVED


class _Proof:
    """Turns what is asked of results into what is asked of operands, and notes what is in the way.

    Attributes:
        unknown: Whether a needed operation has no rule.
        misplaced: The values that may not have the rows where they should.
    """

    def __init__(self) -> None:
        self.unknown = False
        self.misplaced: list[Operand] = []

    def body(self, body: Body, results: Sequence[Needs]) -> list[Needs]:
        asked: dict[int, Needs] = collections.defaultdict(set)

        def ask(operands: Iterable[Operand], each: Iterable[Needs]) -> None:
            for operand, needs in zip(operands, each, strict=True):
                if isinstance(operand, Slot):
                    asked[operand.index] |= needs
                elif any(needs):
                    self.misplaced.append(operand)

        ask(body.results, results)
        for step in reversed(body.steps):
            if isinstance(step, Load):
                if any(asked.get(step.output.index, ())):
                    self.misplaced.append(step.output)
            elif any(outputs := [asked[slot.index] for slot in step.outputs]):
                ask(step.operands, self._step(step, outputs))
        return [asked[slot.index] for slot in body.inputs]

    def _step(self, step: Step, outputs: list[Needs]) -> list[Needs]:
        name = step.name
        if step.bodies:
            return {"scan": self._scan, "while": self._while, "cond": self._cond}[name](
                step, outputs
            )
        if name in _IDENTITIES:
            return outputs
        operands: list[Needs] = [set() for _ in step.operands]
        if not step.is_plain:
            self.unknown = True
            return operands
        for number, needs in enumerate(outputs):
            for place in needs:
                found = _sources(step.equation, number, place)
                if found is None:
                    self.misplaced.append(step.outputs[number])
                for operand, need in found or ():
                    operands[operand].add(need)
        return operands

    def _cond(self, step: Step, outputs: list[Needs]) -> list[Needs]:
        return [{None}, *_union(*(self.body(branch, outputs) for branch in step.bodies))]

    def _while(self, step: Step, outputs: list[Needs]) -> list[Needs]:
        """Every row must make the same number of turns."""
        params = step.equation.params
        self.unknown |= bool(params["cond_jaxpr"].out_avals[0].shape)  # A test for each lane.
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
        self.unknown |= any(used[carried])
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
    equation: Any, output: int, place: Place | None
) -> Iterable[tuple[int, Place | None]] | None:
    """What one need of an output asks of the numbered operands. None if nothing would do."""
    if place is None:
        return [(number, None) for number in range(len(equation.invars))]
    shapes, shape = [x.aval.shape for x in equation.invars], equation.outvars[output].aval.shape
    if (name := equation.primitive.name) in _RESHAPES:
        permutes = name == "reshape" and equation.params["dimensions"] is not None
        digits = list(_digits(place, shape, shapes[0]))
        whole = math.prod(digit.size for digit in digits) == place.size
        return [(0, digit) for digit in digits] if whole and not permutes else None
    axes = rule_of(equation)(
        Site(equation.params, shapes, shape, place.axis, place.stride * place.size)
    )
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


def _may_write(step: Step) -> bool:
    """Whether a step with an effect could pass a value on other than through its outputs."""
    only_tells = not step.outputs and ("callback" in step.name or step.name == "debug_print")
    return not (step.bodies or step.name == "get" or only_tells)
