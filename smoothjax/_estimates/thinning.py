"""The question that an estimate asks of the engine, and the way between its findings and trails.

Its samples are those of `certify`. At each look it counts the misses, looks up the priority, and
goes on if that is above the input's hurdle. No bound is computed, so a look costs almost nothing.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._estimates.plan import ROOT_STEP, Plan
from smoothjax._estimates.trails import UNREACHED, Trails
from smoothjax._noise.base import Noise, Shape
from smoothjax._sampling.keys import Phase
from smoothjax._sampling.question import Findings, Question, Stretches
from smoothjax._sampling.stream import Sampled
from smoothjax._sampling.tally import Votes


class _Notes(NamedTuple):
    """What is known of each input besides its votes. The last two have a column for each look."""

    label: Any
    hurdle: Any
    candidate: Any
    misses: Any
    priorities: Any


@dataclasses.dataclass(frozen=True)
class Thinning(Question[Findings]):
    """Stretch 0 selects a class. `table` is that of the `Plan`."""

    table: jax.Array | np.ndarray

    @classmethod
    def of(cls, plan: Plan) -> Self:
        return cls(
            Stretches.of(Phase.ESTIMATE, plan.looks[1:], plan.selection), Votes(), plan.table
        )

    def notes(self, size: int, totals: tuple[int, ...]) -> _Notes:
        zeros = np.zeros(size, np.int32)
        by_look = np.zeros((size, len(self.table)), np.int32)
        return _Notes(zeros, zeros, zeros, by_look, by_look)

    def look(
        self, noise: Noise, findings: Findings, stretch: jax.Array
    ) -> tuple[Findings, jax.Array]:
        votes, notes = findings
        slots = jnp.arange(len(votes))
        selects = stretch == 0
        leader = votes[:, :-1].argmax(1).astype(jnp.int32)
        candidate = jnp.where(selects, leader, notes.candidate)
        misses = votes.sum(1, dtype=jnp.int32) - votes[slots, notes.label]

        all_misses = misses.astype(jnp.float32)
        all_misses += jnp.where(selects, 0, notes.misses[:, 0]).astype(jnp.float32)
        step = jnp.round(jnp.sqrt(all_misses) / ROOT_STEP).astype(jnp.int32)
        earned = jnp.asarray(self.table).at[stretch, step].get(mode="clip")
        priority = jnp.where(
            selects, earned, jnp.minimum(earned, notes.priorities[slots, stretch - 1])
        )
        # Once another class is selected, every figure of the input is known to be 0.
        priority = jnp.where(candidate == notes.label, priority, 0)

        notes = notes._replace(
            candidate=candidate,
            misses=notes.misses.at[slots, stretch].set(misses, mode="drop"),
            priorities=notes.priorities.at[slots, stretch].set(priority, mode="drop"),
        )
        # As in `certify`, the votes that chose the class do not count towards its radius.
        votes = jnp.where(selects[:, None], 0, votes)
        return Findings(votes, notes), priority > notes.hurdle

    def answer(self, noise: Noise, shape: Shape, findings: Findings, faults: jax.Array) -> Findings:
        return findings


def going_on(fresh: Sampled, known: Trails, ends: np.ndarray) -> Sampled:
    """The same inputs, with each that has a trail at the end of it.

    Args:
        known: Trails of some of the inputs. Each has had a look, and is due for another.
        ends: Those of the question's stretches.
    """
    sampled = jax.tree.map(np.array, fresh)  # A copy, which can be written to.
    stretch, position, (votes, notes) = sampled.start
    places = np.flatnonzero(np.isin(sampled.numbers, known.indices))
    trails = known.at(sampled.numbers[places])
    last_look = trails.lengths - 1
    stretch[places] = trails.lengths
    position[places] = ends[last_look]
    sampled.seconds[places] = trails.time

    samples = ends[last_look] - ends[0]
    misses = np.where(last_look > 0, trails.misses[np.arange(len(places)), last_look], 0)
    # Only the label's votes matter, so the misses may all stand as votes for no class.
    votes[places, trails.label] = samples - misses
    votes[places, -1] = misses
    notes.candidate[places] = trails.candidate
    notes.misses[places] = np.maximum(trails.misses, 0)
    notes.priorities[places] = trails.priorities
    return sampled


def with_goals(sampled: Sampled, labels: np.ndarray, hurdles: np.ndarray) -> Sampled:
    """Tells the question each input's label and hurdle."""
    findings = sampled.start.findings
    notes = findings.notes._replace(label=labels.astype(np.int32), hurdle=hurdles.astype(np.int32))
    return sampled._replace(start=sampled.start._replace(findings=findings._replace(notes=notes)))


def trails_of(finished: Sampled, coins: np.ndarray) -> Trails:
    """The trails of inputs that the engine has finished."""
    notes = finished.start.findings.notes
    looks_had = finished.start.stretch
    is_reached = np.arange(notes.misses.shape[1]) < looks_had[:, None]
    return Trails(
        indices=finished.numbers.astype(np.int64),
        label=notes.label.astype(np.int64),
        candidate=np.where(looks_had > 0, notes.candidate, -1).astype(np.int64),
        coin=coins,
        time=np.round(finished.seconds, 6),
        misses=np.where(is_reached, notes.misses, UNREACHED).astype(np.int64),
        priorities=notes.priorities.astype(np.int64),
    )
