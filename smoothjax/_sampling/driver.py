"""Driving the engine to the end.

Under a caller's JAX transformation, that is the one loop of `enclosed`. From Python, the host runs
the engine in short slices and stays one ahead, so that the device never waits while the host shows
progress, takes Ctrl-C, stores results and refills slots.
"""

import collections
import contextlib
import time
from collections.abc import Iterator
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from smoothjax._backend.compilation import compiled
from smoothjax._backend.memory import explained
from smoothjax._devices.layout import mover
from smoothjax._devices.placing import place
from smoothjax._guards.rows import REFUSAL
from smoothjax._sampling.enclosed import concluded
from smoothjax._sampling.engine import State, advance, keeps_rows_apart
from smoothjax._sampling.forward import Batch
from smoothjax._sampling.job import Job
from smoothjax._sampling.question import Answer
from smoothjax._validation import MAX_COUNT, warn

Slots = tuple[Batch, State]
SLICE_SECONDS = 0.4  # With two slices under way, Ctrl-C frees the device within a second.
_GROWTH = 16  # The most by which a slice may be longer than the one before.
# A pause may cost a partly empty batch of a cascade's later stage, so a slice is worth this many.
_LATER_CALLS = 5
_UNSOUND = (
    "The model has a NaN among its weights, an infinite kernel or a negative variance. Its outputs "
    "cannot be trusted and count for no class, so every input gets an abstention."
)


class SliceEnd(NamedTuple):
    """Where a slice ended."""

    done: np.ndarray
    position: np.ndarray
    seconds: float


class Driver(Generic[Answer]):
    """Runs slices of a job. Where processes share a mesh, each must make the same calls."""

    def __init__(self, job: Job[Answer], batch: Batch, state: State) -> None:
        self._move = mover(job.layout, (job, batch))
        self._job, self._slots = self._move((job, (batch, state)))
        self._advance = compiled(_run_slice, job.options)
        # Callbacks may hold up the host's thread.
        self._has_callbacks = any(member.program.has_callbacks for member in job.members)
        self._under_way = collections.deque[tuple[jax.Array, ...]]()
        self._timings = collections.deque[tuple[int, float]](maxlen=2)  # Calls, and seconds.
        self._wish, self._budget, self._since = 1, 1, 0.0
        self._sound = True

    @property
    def is_ready(self) -> bool:
        """Whether to start a slice. None is queued ahead if one model call fills a slice."""
        runs_ahead = self._budget > max(_least_calls(self._job), 1) and not self._has_callbacks
        return len(self._under_way) <= runs_ahead

    def start(self, more: bool = False) -> None:
        """Starts a slice without waiting for it. `more` says that further inputs will come."""
        if not self._under_way:
            self._since = time.perf_counter()
        with self._running():
            state, *counts = self._advance(self._job, *self._slots, self._wishes(), more)
        self._slots = self._slots[0], state
        self._under_way.append((state.done, state.position, *counts))

    def wait(self) -> SliceEnd:
        """Waits for the oldest slice, and fits the length of the next to the model's pace."""
        with self._running():
            done, position, calls, sound, apart, budget = jax.device_get(self._under_way.popleft())
        if not apart:
            raise ValueError(REFUSAL)
        if self._sound and not sound:
            warn(_UNSOUND)
        self._sound = bool(sound)
        before, self._since = self._since, time.perf_counter()
        self._timings.append((int(calls), self._since - before))
        made, seconds = map(sum, zip(*self._timings, strict=True))
        self._budget = int(budget)
        fitting = SLICE_SECONDS * made / max(seconds, 1e-6)
        self._wish = int(np.clip(fitting, 1, min(_GROWTH * self._budget, MAX_COUNT)))
        return SliceEnd(done, position, self._since - before)

    def refill(self, batch: Batch, state: State, sources: np.ndarray) -> None:
        """Rearranges the slots. `sources` picks from the present ones, followed by the new."""
        with self._running():
            self._slots = _pick(self._slots, *self._move(((batch, state), sources)))

    @property
    def state(self) -> State:
        """The state after all the slices started so far. It is final for finished slots."""
        return self._slots[1]

    def answer(self) -> Answer:
        """What the question concludes from the findings."""
        (batch, state), job = self._slots, self._job
        with self._running():
            return concluded(
                job.question, job.noise, job.judged(batch), state.findings, self._sound
            )

    def _wishes(self) -> jax.Array | np.ndarray:
        """The model calls that each device's host wants in the next slice. The least is used."""
        mesh = self._job.layout.mesh
        if not isinstance(mesh, Mesh) or not mesh.is_multi_process:
            return np.array([self._wish], np.uint32)
        wishes = np.full(mesh.size, self._wish, np.uint32)
        return place(wishes, mesh, PartitionSpec(mesh.axis_names))

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with explained(self._job.program.rows), self._job.layout.context():
            yield


def _least_calls(job: Job) -> int:
    return min(_LATER_CALLS * sum(member.cost for member in job.members[1:]), MAX_COUNT)


def _run_slice(
    job: Job, batch: Batch, state: State, wishes: jax.Array, more: jax.Array
) -> tuple[State, jax.Array, jax.Array, jax.Array, jax.Array]:
    budget = jnp.maximum(wishes.min(), _least_calls(job))
    state, calls, sound = job.layout.spread(advance, job, batch, state, budget, more)
    return state, calls, sound, keeps_rows_apart(job, state), wishes.min()


@jax.jit
def _pick(old: Slots, new: Slots, sources: jax.Array) -> Slots:
    return jax.tree.map(lambda *both: jnp.concatenate(both)[sources], old, new)
