"""Attacks on one input: one of a given length, and a search for the shortest that succeeds.

An attack takes steps down the gradient, each of which is pulled back into a ball in the noise's
norm. Fresh votes then judge it. It has changed the answer only if another class is clearly ahead.
So the length of one that succeeds is an upper bound on the true radius, and one that fails proves
nothing.
"""

import dataclasses

import numpy as np

from smoothjax._certification.certificate import ABSTAIN
from smoothjax._data.intake import intake_of
from smoothjax._explore.gradient import Differentiator
from smoothjax._explore.subject import Purpose, Subject, Tick, Verdict, part_of
from smoothjax._noise.by_feature import is_clean
from smoothjax._noise.quantized import QuantizedGaussian

_STEPS = 10
_STEPS_FROM_EARLIER = 4  # For an attack that starts from one of another length.
_PATH = 2.5  # The length of all steps, in lengths of the attack. It leaves room to turn.
_DOUBLINGS = 5
_TESTS = 12  # The most in one search. They share alpha equally.
_CLOSE_ENOUGH = 0.02  # The search ends once it has the length to within this share.


@dataclasses.dataclass(frozen=True, eq=False)
class Attack:
    """A moved input, and what its votes say.

    Attributes:
        length: That of `shift`, in the unit of the radius.
        answer: The class that is clearly ahead after it, or `ABSTAIN`.
        is_covered: Whether the certificate of the input covers it.
        was_searched: Whether it is the end of a search for the shortest.
    """

    moved: np.ndarray
    shift: np.ndarray
    length: float
    before: Verdict
    after: Verdict
    answer: int
    is_covered: bool
    was_searched: bool

    @property
    def has_changed_answer(self) -> bool:
        answers = (self.before.answer, self.answer)
        return ABSTAIN not in answers and self.answer != self.before.answer


class Attacker:
    """Attacks the input of one verdict. A feature that gets no noise stays as it is."""

    def __init__(self, subject: Subject, gradients: Differentiator, before: Verdict) -> None:
        self._subject = subject
        self._gradients = gradients
        self._before = before
        self._x = subject.input(before.choice.index).astype(np.float32)
        # An *offset* is a shift over these units, so that its norm can be set beside the radius.
        units = before.noise.scale_as_given if before.in_sigmas else 1
        self._units = np.where(is_clean(before.noise, self._x.shape), 0, units).astype(np.float32)

    def of_radii(self, radii: float, tick: Tick) -> Attack:
        """An abstention has no radius, so there the length is in scales of the noise."""
        length = radii * (self._before.radius or self._before.scale)
        offset = self._descend(length, None, part_of(tick, 0, 2))
        return self._judge(offset, None, part_of(tick, 1, 2))

    def shortest(self, tick: Tick) -> Attack:
        """The shortest that was found to change the answer, or else the longest that failed.

        The length doubles until an attack succeeds, and is then bisected.
        """
        failing_length = self._before.radius
        length = failing_length + self._before.scale / 2
        best: Attack | None = None
        for test in range(_TESTS):
            within = part_of(tick, test, _TESTS)
            start = None if best is None else self._offset_of(best.shift)
            offset = self._descend(length, start, part_of(within, 0, 2))
            attack = self._judge(offset, test, part_of(within, 1, 2))
            if attack.has_changed_answer:
                best = attack
            else:
                failing_length = length

            if best is None:
                if test == _DOUBLINGS:
                    break
                length *= 2
            elif best.length - failing_length > _CLOSE_ENOUGH * best.length:
                length = (failing_length + best.length) / 2
            else:
                break
        return best or attack

    def _descend(self, length: float, start: np.ndarray | None, tick: Tick) -> np.ndarray:
        """An offset of this length that lowers the radius of the leading class."""
        choice = self._before.choice
        if start is None:
            offset = np.zeros_like(self._x)
            steps = _STEPS
        else:
            offset = self._with_length(start, length)
            steps = _STEPS_FROM_EARLIER
        for step in range(steps):
            tick(step / steps)
            gradient = self._gradients.at(choice, self._before.leader, self._moved(offset))
            slope = gradient.values * self._units
            if self._before.noise.norm == 1:  # The steepest step moves one feature.
                slope = np.where(np.abs(slope) == np.abs(slope).max(), slope, 0)
            offset = self._in_range(offset - self._with_length(slope, _PATH * length / _STEPS))
            if self._length(offset) > length:
                offset = self._with_length(offset, length)
        return self._with_length(offset, length)

    def _judge(self, offset: np.ndarray, test: int | None, tick: Tick) -> Attack:
        """`test` counts the tests of a search. Each has fresh noise, and a share of alpha."""
        moved = self._moved(offset)
        shift = moved - self._x  # What is left of the offset after rounding and clipping.
        purpose = Purpose.ATTACK if test is None else Purpose.SEARCH + test
        key = self._subject.key_for(purpose)
        after = self._subject.verdict(self._before.choice, tick, moved, key)
        return Attack(
            moved=moved,
            shift=shift,
            length=self._length(self._offset_of(shift)),
            before=self._before,
            after=after,
            answer=after.clear_leader(1 if test is None else 1 / _TESTS),
            is_covered=self._before.certificate.covers(shift[None]).item(),
            was_searched=test is not None,
        )

    def _moved(self, offset: np.ndarray) -> np.ndarray:
        shift = self._in_range(offset) * self._units
        noise = self._before.noise
        if isinstance(noise, QuantizedGaussian):  # It certifies only inputs on its grid.
            top = noise.levels - 1
            return ((np.round(self._x * top) + np.trunc(shift * top)) / top).astype(np.float32)
        return (self._x + shift).astype(np.float32)

    def _in_range(self, offset: np.ndarray) -> np.ndarray:
        """Pixels stay in [0, 1], where the model or the noise is known to need that."""
        subject = self._subject
        takes_pixels = subject.has_images and intake_of(subject.model).takes_pixels
        if not takes_pixels and not isinstance(subject.noise, QuantizedGaussian):
            return offset
        return offset.clip(np.minimum(-self._x, 0), np.maximum(1 - self._x, 0))

    def _offset_of(self, shift: np.ndarray) -> np.ndarray:
        return shift / np.where(self._units > 0, self._units, np.inf).astype(float)

    def _with_length(self, offset: np.ndarray, length: float) -> np.ndarray:
        """The same direction at this length. Zero has no direction, and stays."""
        current = self._length(offset)
        return offset if current == 0 else offset.astype(float) * (length / current)

    def _length(self, offset: np.ndarray) -> float:
        return float(np.linalg.norm(offset.astype(float).ravel(), self._before.noise.norm))
