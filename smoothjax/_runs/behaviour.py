"""Telling whether a log is of this model, by what the model does on noisy inputs.

Fingerprints cannot see behind a callback, nor compare the traces of different releases. So a log
also stores the model's *behaviour*: its two highest outputs on noisy copies of some inputs. And as
noise depends only on the key, the samples behind a log's votes can be run again.
"""

import collections
import dataclasses
import math
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._backend.compilation import compiled
from smoothjax._backend.memory import explained
from smoothjax._devices.hosts import digest, to_numpy
from smoothjax._devices.layout import mover
from smoothjax._guards.rows import Rows
from smoothjax._program.fingerprint import fingerprints
from smoothjax._program.modules import Model, evaluation_copy
from smoothjax._program.tracing import trace_model
from smoothjax._runs.inputs import Data
from smoothjax._runs.run import Run
from smoothjax._runs.settings import BEHAVIOUR_ROWS, ROUNDING
from smoothjax._runs.tasks.task import NO_CLASS
from smoothjax._sampling.forward import Batch
from smoothjax._sampling.job import Job
from smoothjax._sampling.keys import Phase, phase_keys

_SAMPLES, _SAMPLES_ALONE = 4096, 256  # The most that run again for one input.
_CLEAN = -1  # In place of a phase: no noise.
_SHIFT = 0.1  # By how many standard deviations other hardware may move a share of the votes.
_UNLIKELY = math.log(1e-18)


def describe_model(model: Model, job: Job, data: Data, chosen: np.ndarray) -> dict[str, Any]:
    """The settings that stand for the model. No batch size changes them, and no key."""
    first, rows = data.read(chosen[:1]), np.arange(BEHAVIOUR_ROWS if len(chosen) else 0)
    try:
        digests = fingerprints(trace_model(evaluation_copy(model), first.inputs, 1, first.context))
    except (TypeError, ValueError):  # It takes only one batch size, as an exported model may.
        digests = _members_digests(job)
    logits = _finite(_outputs(job, first, rows[:1], _CLEAN)[0, :16].astype(np.float32))
    samples = rows if job.question.stretches.selection else rows % job.question.stretches.ends[-1]
    found = _leaders(job, data, chosen[rows * len(chosen) // BEHAVIOUR_ROWS], samples, Phase.PROBE)
    behaviour = [[int(c), float(f"{a:.4g}"), float(f"{b:.4g}")] for c, a, b in found]
    return digests | {"logits": logits.tolist(), "behaviour": behaviour}


def _members_digests(job: Job) -> dict[str, str]:
    """`fingerprints` of the programs that run, and for a cascade of how they are joined."""
    first, *later = each = [fingerprints(member.program) for member in job.members]
    if not later:
        return first
    routes = [to_numpy(member.margin) for member in job.members[:-1]]
    routes.append(np.array(job.members[-1].averaged))
    texts = {name: "".join(own[name] for own in each).encode() for name in first}
    return {name: digest([np.frombuffer(text, np.uint8), *routes]) for name, text in texts.items()}


def contradiction(job: Job, data: Data, run: Run) -> str:
    """Runs the first samples of some stored rows again. Describes votes that do not fit, if any."""
    if run._settings and run._settings.behaviour:
        return _replay(job, data, run, 4, _SAMPLES)
    if (found := _replay(job, data, run, 32, _SAMPLES)) or not job.members[0].is_audited:
        return found
    # No audit saw these votes. A callback that mixes its rows would agree with them in batches.
    first: Any = job.members[0]
    first = dataclasses.replace(first, guard=dataclasses.replace(first.guard, audits=False))
    alone = dataclasses.replace(job, members=(first, *job.members[1:]))
    return _replay(alone, data, run, 32, _SAMPLES_ALONE)


def _replay(job: Job, data: Data, run: Run, number: int, most: int) -> str:
    assert not (run.count is None or run.candidate is None or run.num_samples is None)
    usable = np.flatnonzero((run.count > 0) & (run.candidate >= 0))
    rows = np.random.default_rng(0).permutation(usable)[:number]
    # An exact task has no selection. Its samples are not random, so all of them run.
    sizes = run.num_samples[rows].clip(0, most if job.question.stretches.selection else None)
    samples = np.concatenate([rows[:0], *map(np.arange, sizes)])
    found = _leaders(job, data, np.repeat(run.index[rows], sizes), samples, Phase.ESTIMATE)
    for row, part in zip(rows, np.split(found, np.cumsum(sizes)), strict=False):
        votes, total = {} if run._votes is None else run._votes[row], int(run.num_samples[row])
        then = collections.Counter(votes or {run.candidate[row]: int(run.count[row])})
        now, size = collections.Counter(part[:, 0].astype(int).tolist()), len(part)
        close = np.sum(part[:, 1] - part[:, 2] <= ROUNDING * np.median(np.abs(part[:, 1:]).max(1)))
        for name in then | now if votes else then:
            if name != NO_CLASS and not _fits(then[name], total, now[name], size, close):
                return (
                    f"the model's votes on input {run.index[row]} (class {name} had {then[name]:,} "
                    f"of {total:,}, and now has {now[name]:,} of the first {size:,})"
                )
    return ""


def _fits(stored: int, total: int, found: int, size: int, close: int) -> bool:
    """Whether `found` of the first `size` votes is plausible, if `stored` of all `total` were cast.

    For the same model that count is hypergeometric, and so is certain if all samples ran again.
    Rounding may move it: by a small shift, and by chance among the `close` votes, the near ties.
    """
    normal, expected = NormalDist(), size * stored / total
    density = normal.pdf(normal.inv_cdf((stored + 0.5) / (total + 1)))
    slack = 1 + math.ceil(_SHIFT * density * size + 5 * math.sqrt(close))
    found = int(np.clip(round(expected), found - slack, found + slack))
    ways = _log_choose(stored, found) + _log_choose(total - stored, size - found)
    return ways - _log_choose(total, size) > _UNLIKELY


def _log_choose(n: int, k: int) -> float:
    if not 0 <= k <= n:
        return -math.inf
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def _leaders(job: Job, data: Data, at: np.ndarray, samples: np.ndarray, phase: int) -> np.ndarray:
    """For a sample of the input at each index, the class and the two highest outputs."""
    size, parts, keyed = job.program.rows, [np.zeros((0, 3))], phase != Phase.PROBE
    for first in range(0, len(at), size):
        distinct, places = np.unique(at[first : first + size], return_inverse=True)
        batch = jax.tree.map(lambda x, places=places: x[places], data.read(distinct))
        batch = batch._replace(inputs=_finite(batch.inputs), keys=batch.keys * keyed)
        outputs = _outputs(job, batch, samples[first : first + size], phase)[: len(places)]
        highest = np.partition(outputs, -2, axis=1)[:, :-3:-1]
        void = np.isnan(highest[:, 0]) | (np.isinf(highest).all(1) & np.equal(*highest.T))
        parts.append(np.c_[np.where(void, NO_CLASS, outputs.argmax(1)), _finite(highest)])
    return np.concatenate(parts)


def _outputs(job: Job, batch: Batch, samples: np.ndarray, phase: int) -> np.ndarray:
    """One model call, as the engine would make it. The rows are repeated to fill it."""
    size = job.program.rows
    rows = jax.tree.map(lambda x: np.resize(x, (size, *x.shape[1:])), (batch, samples))
    arguments = job, *rows, np.int32(phase)
    with explained(size), job.layout.context():
        outputs = compiled(_call, job.options)(*mover(job.layout, arguments)(arguments))
    return to_numpy(outputs).astype(float)


def _call(job: Job, *arrays: Any) -> jax.Array:
    def call(job: Job, batch: Batch, samples: jax.Array, phase: jax.Array) -> jax.Array:
        clean = job.pooled(batch).inputs
        shape = clean.shape[1:]
        drawn = job.question.draw(job.noise, phase_keys(batch.keys, phase), samples, shape)
        noisy = job.noise.for_flat_inputs(shape).add_to_inputs(clean.reshape(drawn.shape), drawn)
        noisy = jnp.where(phase == _CLEAN, clean, noisy.reshape(clean.shape))
        return job.outputs(Rows(noisy, batch.context))

    return job.layout.spread(call, job, *arrays)


def _finite(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values, posinf=0, neginf=0)
