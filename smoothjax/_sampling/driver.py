"""Running the engine from Python, in short slices.

One long compiled loop could show no progress and would ignore Ctrl-C. So the host runs the loop in
slices, whose length it fits to the model's pace. It starts each slice before the one before has
ended, so that the device never waits while the host stores results and refills slots. A call like
an earlier one starts at that one's pace, and need not find it again from a single model call.
"""

import collections
import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from smoothjax._backend.memory import explained
from smoothjax._devices.layout import mover
from smoothjax._devices.placing import place
from smoothjax._guards.rows import REFUSAL
from smoothjax._program.primitives import Kind
from smoothjax._program.program import Program
from smoothjax._sampling.engine import Advanced, State, advance
from smoothjax._sampling.job import Job
from smoothjax._sampling.noisy_rows import Batch
from smoothjax._sampling.preparing import prepared
from smoothjax._sampling.question import Answer
from smoothjax._validation import MAX_COUNT, warn

SLICE_SECONDS = 0.4  # With two slices under way, Ctrl-C frees the device within a second.
_GROWTH = 16  # The most by which a slice may be longer than the one before.
_WORK_PER_WASTE = 5  # A slice is at least this many times the work that its pause may waste.
_UNSOUND = (
    "The model has a NaN among its weights, an infinite kernel or a negative variance. Its outputs "
    "cannot be trusted and count for no class, so every input gets an abstention."
)


class Slots(NamedTuple):
    """The inputs on the device, and how far each has come."""

    batch: Batch
    state: State


class SliceEnd(NamedTuple):
    """Where a slice ended.

    Attributes:
        state: The whole state, still on the device.
        done: Its `done`, on the host. Likewise `position`.
    """

    state: State
    done: np.ndarray
    position: np.ndarray
    seconds: float


class _Slice(NamedTuple):
    """What a slice gives.

    Attributes:
        agreed: The least of the calls that the hosts wished for.
    """

    advanced: Advanced
    agreed: jax.Array


class _Timing(NamedTuple):
    calls: int
    seconds: float


@dataclasses.dataclass
class _Pace:
    """The model calls that a host has last found to run in a second. 0 until it has timed any."""

    calls_per_second: float = 0.0


class Driver(Generic[Answer]):
    """Runs slices of a job. Where processes share a mesh, each must make the same calls."""

    def __init__(self, job: Job[Answer], slots: Slots) -> None:
        self._move = mover(job.layout, (job, slots.batch))
        self._job, self._slots = self._move((job, slots))
        with self._running():
            self._job = prepared(self._job, self._slots.batch)
        self._run_slice = job.compiled(_run_slice)
        self._has_callbacks = any(program.has_callbacks for program in job.voter.programs)
        self._under_way = collections.deque[_Slice]()
        self._timings = collections.deque[_Timing](maxlen=2)
        self._pace = _pace_for(self._job, self._slots)
        # The calls that this host wants in the next slice.
        self._wish = int(np.clip(SLICE_SECONDS * self._pace.calls_per_second, 1, MAX_COUNT))
        # Those that all hosts agreed on for the last. It decides how many slices a host starts, so
        # it may not depend on what one host remembers.
        self._agreed = 1
        self._since = 0.0  # When the device began the oldest slice that is under way.
        self._sound = True

    @property
    def is_ready(self) -> bool:
        """Whether to start another slice now."""
        if not self._under_way:
            return True
        # A callback may hold up the host's thread. And where the shortest slice is already too
        # long, a second one would only make Ctrl-C wait twice as long.
        if self._has_callbacks or self._agreed <= _shortest_slice(self._job):
            return False
        return len(self._under_way) == 1

    def start(self, more: bool = False) -> None:
        """Starts a slice without waiting for it. `more` says that further inputs will come."""
        if not self._under_way:
            self._since = time.perf_counter()
        with self._running():
            started = self._run_slice(self._job, self._slots, self._wishes(), more)
        self._slots = self._slots._replace(state=started.advanced.state)
        self._under_way.append(started)

    def wait(self) -> SliceEnd:
        """Waits for the oldest slice, and fits the length of the next to the model's pace."""
        advanced, agreed = self._under_way.popleft()
        state = advanced.state
        with self._running():  # All is fetched at once, since each fetch waits for the device.
            done, position, spent, sound, apart, agreed = jax.device_get(
                (state.done, state.position, advanced.spent, advanced.sound, advanced.apart, agreed)
            )
        if not apart:
            raise ValueError(REFUSAL)
        if self._sound and not sound:
            warn(_UNSOUND)
        self._sound = bool(sound)

        now = time.perf_counter()
        seconds = now - self._since
        self._since = now
        self._agreed = int(agreed)
        self._fit_wish(_Timing(int(spent), seconds))
        return SliceEnd(state, np.asarray(done), np.asarray(position), seconds)

    def refill(self, new: Slots, sources: np.ndarray) -> None:
        """Rearranges the slots. `sources` picks from the present ones, followed by the new."""
        with self._running():
            self._slots = _pick(self._slots, *self._move((new, sources)))

    def answer(self) -> Answer:
        """What the question concludes from the findings."""
        with self._running():
            return self._job.answer(self._slots.batch, self._slots.state.findings, self._sound)

    def _fit_wish(self, timing: _Timing) -> None:
        # Two slices are timed together, since the host may notice late that the first has ended.
        self._timings.append(timing)
        calls = sum(timing.calls for timing in self._timings)
        seconds = sum(timing.seconds for timing in self._timings)
        self._pace.calls_per_second = calls / max(seconds, 1e-6)
        fitting = SLICE_SECONDS * self._pace.calls_per_second
        self._wish = int(np.clip(fitting, 1, min(_GROWTH * self._agreed, MAX_COUNT)))

    def _wishes(self) -> jax.Array | np.ndarray:
        """The wish of each device's host. Hosts have their own clocks, so they may differ."""
        mesh = self._job.layout.mesh
        if not isinstance(mesh, Mesh) or not mesh.is_multi_process:
            return np.array([self._wish], np.uint32)
        wishes = np.full(mesh.size, self._wish, np.uint32)
        return place(wishes, mesh, PartitionSpec(mesh.axis_names))

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with explained(self._job.voter.rows), self._job.layout.context():
            yield


def _pace_for(job: Job, slots: Slots) -> _Pace:
    """The record that all calls with this compiled code share, if they must be about as fast."""
    for program in job.voter.programs:
        if _may_change_its_pace(program):
            return _Pace()
    arrays, structure = jax.tree.flatten((job, slots))
    shapes = tuple(array.shape for array in arrays)
    # Only a hash is kept, so that this keeps no model alive.
    return _shared_pace(hash((structure, shapes, slots.batch.inputs.sharding)))


def _may_change_its_pace(program: Program) -> bool:
    """Whether other inputs or weights could make it much slower, and so make Ctrl-C wait."""
    branches = not program.body.kinds.isdisjoint({Kind.WHILE, Kind.COND})
    return branches or program.has_callbacks or not program.is_plain


@functools.lru_cache(maxsize=256)
def _shared_pace(code: int) -> _Pace:
    return _Pace()


def _shortest_slice(job: Job) -> int:
    """In calls. A pause makes the voter catch up, which must not be much of a slice's work."""
    return int(np.clip(_WORK_PER_WASTE * job.voter.catch_up_cost, 1, MAX_COUNT))


def _run_slice(job: Job, slots: Slots, wishes: jax.Array, more: jax.Array) -> _Slice:
    agreed = wishes.min()
    budget = jnp.maximum(agreed, _shortest_slice(job))
    advanced = job.layout.spread(advance, job, slots.batch, slots.state, budget, more)
    return _Slice(advanced, agreed)


@jax.jit
def _pick(old: Slots, new: Slots, sources: jax.Array) -> Slots:
    return jax.tree.map(lambda *both: jnp.concatenate(both)[sources], old, new)
