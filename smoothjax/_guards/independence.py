"""A proof that each row of a program's output is the same function of that row's input alone.

It goes from the output back to the inputs, and asks one of two things of each value on the way:
that it has the rows at a given `Place`, or that it is shared, which is to say that no row affects
it. A broadcast has the rows along a new axis if its operand is shared. A captured array has them
nowhere, and an input has them only along its first axis. What the output does not use is ignored.

The proof takes one thing on trust: a callback whose rows the user has promised to be independent.
"""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from smoothjax._program.foreign import is_promised
from smoothjax._program.parameters import permutes_first
from smoothjax._program.primitives import IDENTITIES, Kind
from smoothjax._program.program import Body, Load, Program, Step, remembered
from smoothjax._program.signature import Operand, Variable


class Place(NamedTuple):
    """Where a value has the rows. `Place(0, 1, n, 1)` has row `r` of `n` at index `r` of axis 0.

    In general, index `i` belongs to the rows `r` with `r // unit % size == i // stride % size`.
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


@remembered
def is_independent(program: Program) -> bool:
    """Whether the operations and shapes prove the rows independent, for any weights.

    If they do not, the rows may still be independent.
    """
    if program.has_state:
        return False
    rows = program.rows
    proof = _Proof()
    if rows == 1:  # No other row can matter, but the output must still be a function of this one.
        proof.body(program.body, [{None}])
        return not proof.failed
    inputs = proof.body(program.body, [{Place(axis=0, stride=1, size=rows, unit=1)}])
    return not proof.failed and all(_inputs_meet(need) for needs in inputs for need in needs)


def _inputs_meet(need: Place | None) -> bool:
    """An input has row `r` at index `r` of its first axis, and is not shared."""
    return need is not None and need.axis == 0 and need.stride == need.unit


class _Proof:
    """Turns what is asked of results into what is asked of operands, and notes if that fails."""

    failed = False

    def require(self, condition: bool) -> None:
        if not condition:
            self.failed = True

    def body(self, body: Body, results: Sequence[Needs]) -> list[Needs]:
        """What is asked of the body's inputs."""
        asked: dict[int, Needs] = collections.defaultdict(set)  # By each variable's index.

        def ask(operands: Iterable[Operand], each: Iterable[Needs]) -> None:
            for operand, needs in zip(operands, each, strict=True):
                if isinstance(operand, Variable):
                    asked[operand.index] |= needs
                else:
                    self._require_shared(needs)

        ask(body.results, results)
        for step in reversed(body.steps):
            if isinstance(step, Load):
                self._require_shared(asked[step.output.index])
                continue
            outputs = [asked[output.index] for output in step.outputs]
            if any(outputs):
                ask(step.operands, self._step(step, outputs))
        return [asked[variable.index] for variable in body.inputs]

    def _require_shared(self, needs: Needs) -> None:
        """A weight or a literal is shared, and has the rows nowhere."""
        self.require(needs <= {None})

    def _step(self, step: Step, outputs: list[Needs]) -> list[Needs]:
        """What is asked of the step's operands."""
        if step.bodies:
            rules = {Kind.SCAN: self._scan, Kind.WHILE: self._while, Kind.COND: self._cond}
            return rules[step.kind](step, outputs)
        if step.kind in IDENTITIES:
            return outputs
        operands: list[Needs] = [set() for _ in step.operands]
        for number, needs in enumerate(outputs):
            for place in needs:
                found = _sources(step, number, place)
                self.require(found is not None)
                for operand, need in found or ():
                    operands[operand].add(need)
        return operands

    def _cond(self, step: Step, outputs: list[Needs]) -> list[Needs]:
        """Every row must take the same branch, so the index is shared."""
        return [{None}, *_union(*(self.body(branch, outputs) for branch in step.bodies))]

    def _while(self, step: Step, outputs: list[Needs]) -> list[Needs]:
        """Every row must make the same number of turns, so the result of the test is shared."""
        self.require(not step.tests_each_lane)
        test, body = step.bodies
        test_constants, body_constants = map(len, step.split_constants(step.operands))
        tested = self.body(test, [{None}])
        carry = _union(outputs, tested[test_constants:])
        return tested[:test_constants] + self._loop(body, slice(body_constants, None), carry, [])

    def _scan(self, step: Step, outputs: list[Needs]) -> list[Needs]:
        """What is scanned or stacked has an axis for the turns, which the body does not see."""
        carried = step.carried
        carry_count = carried.stop - carried.start
        stacked = [_shifted(needs - _along_turns(needs), by=-1) for needs in outputs[carry_count:]]
        operands = self._loop(step.bodies[0], carried, outputs[:carry_count], stacked)
        operands[carried.stop :] = [_shifted(needs, by=1) for needs in operands[carried.stop :]]
        for number in range(carry_count, len(outputs)):
            places = _along_turns(outputs[number])
            if places:
                operands = _union(operands, self._map(step, number, places))
        return operands

    def _map(self, step: Step, output: int, places: Needs) -> list[Needs]:
        """Handles a scan over the rows themselves, in which no turn may depend on another."""
        results: list[Needs] = [set() for _ in step.outputs]
        results[output] = {None}  # Whatever the output uses at all is then asked to be shared.
        used = self.body(step.bodies[0], results)
        self.require(not any(used[step.carried]))
        # Each slice that it uses must instead belong to the rows of its own turn.
        scanned = [set(places) if needs else set() for needs in used[step.carried.stop :]]
        return used[: step.carried.stop] + scanned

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


def _along_turns(needs: Needs) -> Needs:
    """The places on the first axis, along which a scan stacks its turns."""
    return {place for place in needs if place is not None and place.axis == 0}


def _shifted(needs: Needs, by: int) -> Needs:
    """The same needs, of a value that has `by` more axes in front."""
    return {None if place is None else place.on(place.axis + by) for place in needs}


def _sources(
    step: Step, output: int, place: Place | None
) -> Iterable[tuple[int, Place | None]] | None:
    """What one need of an output asks of the numbered operands. None if nothing would do."""
    if is_promised(step):
        # It does the same at each index of its first axis, and may mix anything along the others.
        keeps_apart = place is None or place.axis == 0
        return [(number, place) for number in range(len(step.operands))] if keeps_apart else None
    if not step.is_plain:
        return None
    if place is None:
        return [(number, None) for number in range(len(step.operands))]
    if step.kind is Kind.RESHAPE and permutes_first(step):
        return None
    if step.kind in (Kind.RESHAPE, Kind.SQUEEZE):
        digits = list(_digits(place, step.output_types[0].shape, step.operand_types[0].shape))
        if math.prod(digit.size for digit in digits) != place.size:  # Some part was not found.
            return None
        return [(0, digit) for digit in digits]
    axes = step.sources(output, place.axis, period=place.stride * place.size)
    return None if axes is None else enumerate(map(place.on, axes))


def _digits(place: Place, shape: Sequence[int], before: Sequence[int]) -> Iterator[Place]:
    """The parts of a place that lay neatly within one axis before a reshape.

    A reshape keeps the flat index. A place and an axis are each a range of its digits, from the
    step between two neighbours up to the period after which they repeat. For example, reshaping
    `[2, 3, 5]` to `[6, 5]` gives the first axis the range from 5 to 30. It came from the ranges
    from 5 to 15 and from 15 to 30.
    """
    place_step = place.stride * math.prod(shape[place.axis + 1 :])
    place_period = place_step * place.size
    for axis, size in enumerate(before):
        axis_step = math.prod(before[axis + 1 :])
        axis_period = axis_step * size
        low = max(place_step, axis_step)
        high = min(place_period, axis_period)
        if low >= high:
            continue
        starts_neatly = low % place_step == 0 and low % axis_step == 0
        ends_neatly = place_period % high == 0 and axis_period % high == 0
        if starts_neatly and ends_neatly and high % low == 0:
            unit = place.unit * (low // place_step)
            yield Place(axis, stride=low // axis_step, size=high // low, unit=unit)
