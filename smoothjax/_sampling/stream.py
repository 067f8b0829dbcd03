"""More inputs than the device should hold, through a fixed number of slots.

The first slots are at work, and the others hold inputs that wait. Between slices, the finished
inputs leave, the rest move up, and new ones come in behind them. Since the driver stays a slice
ahead, what the host learns of a slice refers to the slots as they were when it was started.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from smoothjax._backend.tuning import tuning_for
from smoothjax._devices.layout import home_device
from smoothjax._sampling.driver import Driver, SliceEnd, Slots
from smoothjax._sampling.engine import State, first_state
from smoothjax._sampling.job import Job
from smoothjax._sampling.noisy_rows import Batch
from smoothjax._sampling.question import Start
from smoothjax._sampling.voter import Record

_EMPTY = -1  # In place of the number of a slot's input.
_SHORTEST_STRETCH = 16  # When the slots are counted, a shorter stretch is taken to be this long.
_FEWEST_WAITING = 64  # Inputs that wait on the device, if there is room for them.
# Inputs that share their noise finish together. More of them save more work, but their rows come
# later, so a group has at most this many samples, within these numbers of inputs.
_GROUP_SAMPLES = 13_000_000
_FEWEST_SHARERS = 32
_MOST_SHARERS = 128


class Sampled(NamedTuple):
    """Some inputs, and how far they have come.

    Attributes:
        start: Where they would go on from, with their findings.
        record: The voter's record of them.
        seconds: Each one's part of the time so far.
    """

    numbers: np.ndarray
    start: Start
    record: Record
    seconds: np.ndarray


class Update(NamedTuple):
    """What one slice did.

    Attributes:
        finished: The inputs that it finished, if any.
        unfinished: Fetches those that are part of the way through. That takes a moment.
        samples: The samples that it ran.
    """

    finished: Sampled | None
    unfinished: Callable[[], Sampled]
    samples: int
    seconds: float


def stream(
    job: Job,
    read: Callable[[np.ndarray], Batch],
    start: Callable[[np.ndarray], Sampled],
    numbers: np.ndarray,
    width: int | None = None,
    fewest_at_work: int = 1,
) -> Iterator[Update]:
    """Samples what the job's question asks of the numbered inputs, roughly in order.

    Args:
        read: Given some of the numbers, returns those inputs as NumPy arrays.
        start: Given some of the numbers, returns how far those inputs have come already.
        width: The most inputs that are at work together. By default, enough to fill each batch.
        fewest_at_work: The least that this default may be, if there is room for so many.
    """
    if not len(numbers):
        return
    most = _most_inputs(job, read(numbers[:1]))
    if width is None:
        width = min(max(_default_width(job), fewest_at_work), most)
    else:
        width = min(width, len(numbers))
    job = dataclasses.replace(job, width=width)
    refill_size = min(max(2 * width, _FEWEST_WAITING), most)
    feeder = _Feeder(job, read, start, numbers, refill_size)
    driver = Driver(job, feeder.first_slots())
    held_by_slice = collections.deque[np.ndarray]()
    while feeder.has_inputs:
        while driver.is_ready:
            feeder.refill(driver)
            driver.start(more=len(feeder.waiting) > 0)
            held_by_slice.append(feeder.held)
        yield feeder.take_update(driver.wait(), held_by_slice.popleft())


def unsampled(job: Job, numbers: np.ndarray) -> Sampled:
    """Inputs that have had no samples."""
    size = len(numbers)
    return _as_sampled(numbers, first_state(job, size, size), np.zeros(size))


def _as_sampled(numbers: np.ndarray, state: State, seconds: np.ndarray) -> Sampled:
    start = Start(np.asarray(state.stretch), np.asarray(state.position), state.findings)
    return Sampled(numbers, start, state.record, seconds)


class _Feeder:
    """Knows which input is in which slot, and how much time each has taken.

    Attributes:
        held: The number of the input in each slot, in their order of arrival.
        waiting: The numbers of the inputs that are not yet on the device.
    """

    def __init__(
        self,
        job: Job,
        read: Callable[[np.ndarray], Batch],
        start: Callable[[np.ndarray], Sampled],
        numbers: np.ndarray,
        refill_size: int,
    ) -> None:
        assert job.width is not None
        self._job = job
        self._read = read
        self._start = start
        self._refill_size = refill_size
        self.held = np.full(job.width + refill_size, _EMPTY)
        self.waiting = numbers
        self._positions: dict[int, int] = {}
        self._seconds: dict[int, float] = {}

    @property
    def has_inputs(self) -> bool:
        return len(self.waiting) > 0 or bool((self.held != _EMPTY).any())

    def first_slots(self) -> Slots:
        new = self._admit(len(self.held))
        self.held[: len(new)] = new
        return self._slots_of(new, len(self.held))

    def refill(self, driver: Driver) -> None:
        """Moves the unfinished inputs to the front, and puts new ones behind them."""
        size = len(self.held)
        kept = np.flatnonzero(self.held != _EMPTY)
        free = size - len(kept)
        if not len(self.waiting) or not free:
            return
        new = self._admit(min(free, self._refill_size))
        # A refill always has the same size, so that it compiles once. Its last slot is never
        # filled, and is copied to every place that stays empty.
        from_new = size + np.minimum(np.arange(free), self._refill_size)
        sources = np.concatenate([kept, from_new]).astype(np.int32)
        driver.refill(self._slots_of(new, self._refill_size + 1), sources)
        self.held = np.concatenate([self.held[kept], new, np.full(free - len(new), _EMPTY)])

    def take_update(self, end: SliceEnd, held_then: np.ndarray) -> Update:
        """Frees the slots that a slice has finished. It was started with the inputs `held_then`."""
        # An input that the slice before has finished may still have been in this one's slots.
        live = (held_then != _EMPTY) & np.isin(held_then, self.held)
        samples = self._share_time(end.seconds, held_then[live], end.position[live])

        seconds = np.array([self._seconds.get(number, 0) for number in held_then.tolist()])

        def sampled(slots: np.ndarray) -> Sampled:
            state = jax.tree.map(lambda array: array[slots], jax.device_get(end.state))
            return _as_sampled(held_then[slots], state, seconds[slots])

        finished = None
        if (live & end.done).any():
            finished = sampled(live & end.done)
            self.held = np.where(np.isin(self.held, finished.numbers), _EMPTY, self.held)
            for number in finished.numbers.tolist():
                del self._positions[number], self._seconds[number]
        begun = live & ~end.done & (end.position > 0)
        return Update(finished, lambda: sampled(begun), samples, end.seconds)

    def _admit(self, count: int) -> np.ndarray:
        new, self.waiting = np.split(self.waiting, [count])
        return new

    def _slots_of(self, numbers: np.ndarray, size: int) -> Slots:
        """The inputs in `size` new slots. The slots that are left over are done from the start."""

        def padded(array: np.ndarray) -> np.ndarray:
            return np.resize(array, (size, *array.shape[1:]))

        _, start, record, seconds = self._start(numbers)
        self._positions.update(zip(numbers.tolist(), start.position.tolist(), strict=True))
        self._seconds.update(zip(numbers.tolist(), seconds.tolist(), strict=True))
        blank = first_state(self._job, size, len(numbers))
        state = blank._replace(record=record, **start._asdict())
        return jax.tree.map(padded, Slots(self._read(numbers), state))

    def _share_time(self, seconds: float, numbers: np.ndarray, positions: np.ndarray) -> int:
        """Shares a slice's time between the inputs by the samples that each got. Returns all."""
        now = dict(zip(numbers.tolist(), positions.tolist(), strict=True))
        gains = {number: now[number] - self._positions[number] for number in now}
        samples = sum(gains.values())
        for number, gain in gains.items():
            self._seconds[number] += seconds * gain / max(samples, 1)
        self._positions.update(now)
        return samples


def _most_inputs(job: Job, one: Batch) -> int:
    """The most inputs that may be at work. The same number may also wait on the device."""
    entries = max(sum(array.size for array in jax.tree.leaves(one)), 1)
    tuning = tuning_for(home_device(one.inputs, job.layout.mesh), traced=True)
    return max(tuning.inputs // entries // 2, 2)


def _default_width(job: Job) -> int:
    """Enough inputs to fill two calls, even if all of them are in the shortest stretch."""
    ends = np.asarray(job.question.stretches.ends)
    shortest = max(np.diff(ends, prepend=0).min(), _SHORTEST_STRETCH)
    width = 2 + math.ceil(2 * job.rows_per_call / shortest)
    if not job.sharing.block:
        return width
    sharers = np.clip(_GROUP_SAMPLES // int(ends[-1]), _FEWEST_SHARERS, _MOST_SHARERS)
    return max(width, int(sharers))
