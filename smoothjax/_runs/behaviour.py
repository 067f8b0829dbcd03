"""Telling whether a log is of this model, by what the model does on noisy inputs.

Fingerprints cannot see behind a callback, nor compare the traces of different releases. So a log
also stores the model's *behaviour*: its two highest outputs on noisy copies of some inputs. And as
noise depends only on the key, the samples behind a log's votes can be run again.
"""

import collections
import dataclasses
import math
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._backend.memory import explained
from smoothjax._devices.hosts import to_numpy
from smoothjax._devices.layout import mover
from smoothjax._guards.rows import Rows
from smoothjax._program.fingerprint import fingerprints
from smoothjax._program.foreign import rests_on_a_promise
from smoothjax._program.modules import Model, evaluation_copy
from smoothjax._program.narrowest import precision_of
from smoothjax._program.tracing import trace_model
from smoothjax._runs.inputs import Data
from smoothjax._runs.run import Run
from smoothjax._runs.settings import BEHAVIOUR_ROWS, ROUNDING
from smoothjax._runs.tasks.task import NO_CLASS
from smoothjax._sampling.job import Job
from smoothjax._sampling.keys import Phase
from smoothjax._sampling.noisy_rows import Batch, NoisyRows, Tickets
from smoothjax._sampling.question import Stretches
from smoothjax._sampling.voter import outputs_of
from smoothjax._voters.audited import Audited
from smoothjax._voters.direct import RowByRow

_STORED_LOGITS = 16
# The stored inputs whose samples run again: a few if the log has a behaviour, and else more.
_FEW_INPUTS = 4
_MANY_INPUTS = 32
# The most samples that run again for one input: in batches, and if each must run alone.
_SAMPLES = 4096
_SAMPLES_ALONE = 256
_SHIFT = 0.1  # By how many standard deviations other hardware may move a share of the votes.
_UNLIKELY = math.log(1e-18)


class StoredVotes(NamedTuple):
    """What a log says of one input's estimation samples.

    Attributes:
        votes: Those of some classes, or of all if `is_whole`.
    """

    number: int
    votes: dict[int, int]
    is_whole: bool
    num_samples: int


class _Leaders(NamedTuple):
    """For each of some rows, the class that it votes for, and its two highest outputs."""

    classes: np.ndarray
    highest: np.ndarray


def describe_model(model: Model, job: Job, data: Data, chosen: np.ndarray) -> dict[str, Any]:
    """The settings that stand for the model. No batch size changes them, and no key."""
    first = data.read(chosen[:1])
    try:
        digests = fingerprints(trace_model(evaluation_copy(model), first.inputs, 1, first.context))
    except (TypeError, ValueError):  # It takes only one batch size, as an exported model may.
        digests = job.voter.fingerprints()

    rows = np.arange(BEHAVIOUR_ROWS if len(chosen) else 0)
    stretches = job.question.stretches
    # A task without selection has a fixed list of samples, and none beyond its end.
    samples = rows if stretches.selection else rows % stretches.ends[-1]
    evenly_spaced = chosen[rows * len(chosen) // BEHAVIOUR_ROWS]
    leaders = _leaders(job, data, evenly_spaced, samples, Phase.PROBE)
    behaviour = [
        [int(leader), float(f"{top:.4g}"), float(f"{second:.4g}")]
        for leader, (top, second) in zip(*leaders, strict=True)
    ]
    return digests | {
        "precision": precision_of(job.voter.programs),
        "independent_rows": rests_on_a_promise(job.voter.programs),
        "logits": first_logits(job, data, chosen),
        "behaviour": behaviour,
    }


def first_logits(job: Job, data: Data, chosen: np.ndarray) -> list[float]:
    """Some logits of the first chosen input, without noise."""
    first = chosen[:1]
    clean = _outputs(job, data.read(first), np.zeros_like(first), Phase.PROBE, clean=True)
    return _finite(clean[0, :_STORED_LOGITS].astype(np.float32)).tolist()


def contradiction(job: Job, data: Data, run: Run) -> str:
    """Runs the first samples of some stored rows again. Describes votes that do not fit, if any."""
    if run._settings and run._settings.behaviour:
        return replay(job, data, _some_rows(run, _FEW_INPUTS))
    stored = _some_rows(run, _MANY_INPUTS)
    found = replay(job, data, stored)
    if found or not isinstance(job.voter, Audited):
        return found
    # No audit saw these votes. A callback that mixes its rows would agree with them in batches.
    alone = dataclasses.replace(job, voter=RowByRow(job.voter.program, job.voter.guard))
    return replay(alone, data, stored, _SAMPLES_ALONE)


def _some_rows(run: Run, number: int) -> list[StoredVotes]:
    """Rows that have votes, chosen at random."""
    assert not (run.count is None or run.candidate is None or run.num_samples is None)
    usable = np.flatnonzero((run.count > 0) & (run.candidate >= 0))
    stored = []
    for row in np.random.default_rng(0).permutation(usable)[:number]:
        # A log of version 1 has only the votes of its candidate.
        whole = {} if run._votes is None else run._votes[row]
        votes = whole or {run.candidate[row]: int(run.count[row])}
        stored.append(StoredVotes(run.index[row], votes, bool(whole), int(run.num_samples[row])))
    return stored


def replay(job: Job, data: Data, stored: list[StoredVotes], most: int = _SAMPLES) -> str:
    """Runs up to `most` samples of each input again. Describes votes that do not fit, if any."""
    sizes = np.array([own.num_samples for own in stored], int)
    if job.question.stretches.selection:  # Otherwise the samples are not random, so all must run.
        sizes = np.minimum(sizes, most)
    indices = np.repeat(np.array([own.number for own in stored], int), sizes)
    ends = np.cumsum(sizes)
    samples = np.arange(len(indices)) - np.repeat(ends - sizes, sizes)
    leaders = _leaders(job, data, indices, samples, Phase.ESTIMATE)

    for own, size, end in zip(stored, sizes.tolist(), ends, strict=True):
        highest = leaders.highest[end - size : end]
        typical_size = np.median(np.abs(highest).max(1))
        near_ties = np.sum(highest[:, 0] - highest[:, 1] <= ROUNDING * typical_size)
        then = collections.Counter(own.votes)
        now = collections.Counter(leaders.classes[end - size : end].tolist())
        compared = then | now if own.is_whole else then
        for name in compared:
            if name == NO_CLASS or _fits(then[name], own.num_samples, now[name], size, near_ties):
                continue
            return (
                f"the model's votes on input {own.number} (class {name} had {then[name]:,} "
                f"of {own.num_samples:,}, and now has {now[name]:,} of the first {size:,})"
            )
    return ""


def _fits(stored: int, total: int, found: int, size: int, near_ties: int) -> bool:
    """Whether `found` of the first `size` votes is plausible, if `stored` of all `total` were cast.

    For the same model that count is hypergeometric, and so is certain if all samples ran again.
    Rounding may move it: by a small shift, and by chance among the near ties.
    """
    normal = NormalDist()
    density = normal.pdf(normal.inv_cdf((stored + 0.5) / (total + 1)))
    slack = 1 + math.ceil(_SHIFT * density * size + 5 * math.sqrt(near_ties))
    expected = round(size * stored / total)
    most_plausible = int(np.clip(expected, found - slack, found + slack))
    ways = _log_choose(stored, most_plausible) + _log_choose(total - stored, size - most_plausible)
    return ways - _log_choose(total, size) > _UNLIKELY


def _log_choose(n: int, k: int) -> float:
    if not 0 <= k <= n:
        return -math.inf
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def _leaders(
    job: Job, data: Data, indices: np.ndarray, samples: np.ndarray, phase: Phase
) -> _Leaders:
    """Runs one numbered sample of the input at each index."""
    size = job.voter.rows
    classes = np.zeros(len(indices), int)
    highest = np.zeros((len(indices), 2))
    for first in range(0, len(indices), size):
        rows = slice(first, first + size)
        batch = _read_with_repeats(data, indices[rows])
        if phase is Phase.PROBE:  # A model's behaviour must not depend on the run's key.
            batch = batch._replace(keys=0 * batch.keys)
        outputs = _outputs(job, batch, samples[rows], phase)[: len(batch.keys)]
        second, top = np.partition(outputs, -2, axis=1)[:, -2:].T  # A NaN is sorted last.
        is_void = np.isnan(top) | (np.isinf(top) & (top == second))  # As in `Votes.read`.
        classes[rows] = np.where(is_void, NO_CLASS, outputs.argmax(1))
        highest[rows] = _finite(np.stack([top, second], axis=1))
    return _Leaders(classes, highest)


def _read_with_repeats(data: Data, indices: np.ndarray) -> Batch:
    """Reads each input just once, since that may mean decoding an image."""
    distinct, places = np.unique(indices, return_inverse=True)
    batch = jax.tree.map(lambda array: array[places], data.read(distinct))
    return batch._replace(inputs=_finite(batch.inputs))


def _outputs(
    job: Job, batch: Batch, samples: np.ndarray, phase: Phase, clean: bool = False
) -> np.ndarray:
    """One call, as the engine would make it, with a row for each input. They repeat to fill it."""
    size = job.voter.rows

    def filled(array: np.ndarray) -> np.ndarray:
        return np.resize(array, (size, *array.shape[1:]))

    # Without a selection, a row's position is the number of its sample.
    stretches = Stretches.of(phase, [size])
    job = dataclasses.replace(job, question=dataclasses.replace(job.question, stretches=stretches))
    positions = filled(samples).astype(np.uint32)
    arguments = (job, jax.tree.map(filled, batch), positions, np.bool_(clean))
    with explained(size), job.layout.context():
        call = job.compiled(_call)
        outputs = call(*mover(job.layout, arguments)(arguments))
    return to_numpy(outputs).astype(float)


@dataclasses.dataclass(frozen=True)
class _PerhapsClean(NoisyRows):
    """Leaves out the noise if `clean`. That is traced, so that the model compiles only once."""

    clean: jax.Array | bool = False

    def at(self, tickets: Tickets) -> Rows:
        rows = super().at(tickets)
        inputs = jnp.where(self.clean, self.batch.inputs[tickets.slots], rows.inputs)
        return rows._replace(inputs=inputs)


def _call(job: Job, *arrays: Any) -> jax.Array:
    def call(job: Job, batch: Batch, samples: jax.Array, clean: jax.Array) -> jax.Array:
        noisy = _PerhapsClean(**vars(job.noisy_rows(batch)), clean=clean)
        tickets = Tickets.of(jnp.arange(len(samples), dtype=jnp.int32), samples)
        return outputs_of(job.voter, noisy, job.compilation, tickets)

    return job.layout.spread(call, job, *arrays)


def _finite(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values, posinf=0, neginf=0)
