"""More inputs than the device should hold, through a fixed number of slots."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from smoothjax._backend.tuning import tuning_for
from smoothjax._devices.layout import home_device
from smoothjax._sampling.driver import Driver
from smoothjax._sampling.engine import State, first_state
from smoothjax._sampling.forward import Batch
from smoothjax._sampling.job import Job
from smoothjax._sampling.question import Findings, Start

_EMPTY = -1
_SHORTEST_STAGE = 16  # When the slots are counted, a shorter stage is taken to be this long.
_SHARERS = 128  # Inputs at work together, where they share their noise.
_TIMED = slice(3, 13)  # The slices that show the pace. The first ones compile, or are short.
_QUEUE = 64  # The fewest inputs that wait on the device, if there is room for them.


class Finished(NamedTuple):
    """The inputs that a slice finished, each with its findings and its part of the time.

    Attributes:
        reached: How many of each one's rows ran in each stage of a cascade.
    """

    numbers: np.ndarray
    findings: Findings
    seconds: np.ndarray
    reached: np.ndarray


def stream(
    job: Job,
    read: Callable[[np.ndarray], Batch],
    numbers: np.ndarray,
    width: int | None,
    start: Callable[[np.ndarray], Start] | None = None,
    on_pace: Callable[[float], None] = lambda _: None,
) -> Iterator[Finished]:
    """Samples what the job's question asks of the numbered inputs, roughly in order.

    Args:
        read: Given some of the numbers, returns those inputs as NumPy arrays.
        width: The most inputs that are at work together. By default, enough to fill each batch.
        start: Given some of the numbers, returns how far those inputs came in an earlier call.
        on_pace: Called once, after a few seconds, with the samples that run in a second.
    """
    if not len(numbers):
        return
    blank = jax.tree.map(np.zeros_like, read(numbers[:1]))
    width, queue = _slots(job, blank, width and min(width, len(numbers)))
    job, clock = dataclasses.replace(job, width=width), _Clock(on_pace)

    def fresh(part: np.ndarray, size: int) -> tuple[Batch, State]:
        """The inputs in new slots. The slots that are left over are done from the start."""

        def padded(array: np.ndarray) -> np.ndarray:
            return np.resize(array, (size, *array.shape[1:]))

        state = first_state(job, size, len(part))
        if start is not None:
            begun = state._replace(**start(part)._asdict())
            state = jax.tree.map(lambda x, y: padded(x).astype(y.dtype), begun, state)
        clock.admit(part, np.asarray(state.position)[: len(part)])
        return jax.tree.map(padded, read(part) if len(part) else blank), state

    held, waiting = np.full(width + queue, _EMPTY), numbers[width + queue :]
    held[: len(numbers)] = numbers[: len(held)]
    driver = Driver(job, *fresh(numbers[: len(held)], len(held)))
    under_way = collections.deque[tuple[np.ndarray, tuple]]()
    while len(waiting) or (held != _EMPTY).any():
        while driver.is_ready:
            kept = np.flatnonzero(held != _EMPTY)
            if len(waiting) and len(kept) < len(held):
                # The slots stay in order of arrival. The last new one is always left over.
                new, waiting = np.split(waiting, [min(len(held) - len(kept), queue)])
                sources = np.r_[kept, len(held) + np.minimum(np.arange(len(held)), queue)]
                driver.refill(*fresh(new, queue + 1), sources[: len(held)].astype(np.int32))
                held = np.r_[held[kept], new, np.full(len(held), _EMPTY)][: len(held)]
            driver.start(more=bool(len(waiting)))
            under_way.append((held, (driver.state.findings, driver.state.reached)))
        report, (then, kept_so_far) = driver.wait(), under_way.popleft()
        live = (then != _EMPTY) & np.isin(then, held)
        clock.share(report.seconds, then[live], report.position[live])
        slots = np.flatnonzero(live & report.done)
        held = np.where(np.isin(held, then[slots]), _EMPTY, held)
        if len(slots):
            findings, later = jax.tree.map(lambda x, at=slots: x[at], jax.device_get(kept_so_far))
            seconds, samples = clock.take(then[slots])
            yield Finished(then[slots], findings, seconds, np.c_[samples, later])


class _Clock:
    """Shares the time of each slice between the inputs, by the samples that each got."""

    def __init__(self, on_pace: Callable[[float], None]) -> None:
        self._seconds: dict[int, float] = collections.defaultdict(float)
        self._samples: dict[int, int] = collections.defaultdict(int)
        self._positions: dict[int, int] = {}
        self._on_pace, self._slices = on_pace, list[tuple[int, float]]()

    def admit(self, numbers: np.ndarray, positions: np.ndarray) -> None:
        self._positions.update(zip(numbers.tolist(), positions.tolist(), strict=True))

    def share(self, seconds: float, numbers: np.ndarray, positions: np.ndarray) -> None:
        pairs = zip(numbers.tolist(), positions.tolist(), strict=True)
        gains = {number: now - self._positions[number] for number, now in pairs}
        self.admit(numbers, positions)
        each = seconds / max(sum(gains.values()), 1)
        for number, gain in gains.items():
            self._seconds[number] += gain * each
            self._samples[number] += gain
        if len(self._slices) < _TIMED.stop:
            self._slices.append((sum(gains.values()), seconds))
            if len(self._slices) == _TIMED.stop:
                self._on_pace(float(np.divide(*np.sum(self._slices[_TIMED], axis=0))))

    def take(self, numbers: np.ndarray) -> list[np.ndarray]:
        """The seconds and the samples of inputs that are finished."""
        both = self._seconds, self._samples
        return [np.array([kept.pop(number) for number in numbers.tolist()]) for kept in both]


def _slots(job: Job, one: Batch, width: int | None) -> tuple[int, int]:
    """How many inputs are at work, and how many more wait on the device."""
    entries = max(sum(array.size for array in jax.tree.leaves(one)), 1)
    tuning = tuning_for(home_device(one.inputs, job.layout.mesh), traced=True)
    most = max(tuning.inputs // entries // 2, 2)
    if width is None:
        shortest = max(np.diff(job.question.stretches.ends, prepend=0).min(), _SHORTEST_STAGE)
        width = 2 + math.ceil(2 * job.program.rows * job.layout.replicas / shortest)
        width = min(max(width, _SHARERS * job.sharing.block), most)
    return width, min(max(2 * width, _QUEUE), most)
