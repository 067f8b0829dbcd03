"""Telling whether a log is of this model, by what the model does on noisy inputs.

Fingerprints cannot see behind a callback, nor compare the traces of different releases. So a log
also stores the model's *behaviour*: its two highest outputs on noisy copies of some inputs. And as
noise depends only on the key, the samples behind a log's votes can be run again.
"""

import collections
import math
from statistics import NormalDist

import jax
import numpy as np

from smoothjax._noise.base import Noise
from smoothjax._runs.inputs import Data
from smoothjax._runs.proofs import NO_CLASS, PATCH
from smoothjax._runs.run import Run, take
from smoothjax._runs.settings import BEHAVIOUR_ROWS, ROUNDING
from smoothjax._sampling.driver import plain_outputs
from smoothjax._sampling.engine import Job
from smoothjax._sampling.keys import Phase, keyed_noise, phase_keys, random_bits
from smoothjax._sampling.question import Question

_SAMPLES = 4096  # The most that are run again for one input.
_INPUTS, _INPUTS_WITHOUT_BEHAVIOUR = 4, 32
_SHIFT = 0.1  # By how many standard deviations other hardware may move a share of the votes.
_UNLIKELY = math.log(1e-18)


def describe_outputs(job: Job, data: Data, chosen: np.ndarray) -> dict[str, list]:
    """The settings `logits` and `behaviour`. Their noise is fixed, and tells nothing of a key."""
    rows = job.program.rows
    first = jax.tree.map(lambda x: np.resize(x, (rows, *x.shape[1:])), data.read(chosen[:1]))
    logits = _finite(plain_outputs(job.program, job.layout, first)[0, :16].astype(np.float32))
    if not len(chosen):
        return {"logits": logits.tolist(), "behaviour": []}
    samples = np.arange(BEHAVIOUR_ROWS)
    found = _leaders(job, data, chosen[samples * len(chosen) // len(samples)], samples, None)
    behaviour = [[int(c), float(f"{a:.4g}"), float(f"{b:.4g}")] for c, a, b in found]
    return {"logits": logits.tolist(), "behaviour": behaviour}


def contradiction(job: Job, data: Data, stored: Run) -> str:
    """Runs the first samples of some rows again. Describes votes that do not fit, if any."""
    assert stored.count is not None and stored.candidate is not None
    usable = np.flatnonzero((stored.count > 0) & (stored.candidate >= 0))
    number = _INPUTS if stored.settings.get("behaviour") else _INPUTS_WITHOUT_BEHAVIOUR
    rows = take(stored, np.random.default_rng(0).permutation(usable)[:number])
    assert rows.num_samples is not None
    if not len(rows):
        return ""
    sizes = rows.num_samples if rows.task == PATCH else np.minimum(rows.num_samples, _SAMPLES)
    samples = np.concatenate([np.arange(size) for size in sizes])
    found = _leaders(job, data, np.repeat(rows.index, sizes), samples, job.question)
    for row, part in enumerate(np.split(found, np.cumsum(sizes)[:-1])):
        if problem := _misfit(rows, row, part):
            return f"the model's votes on input {rows.index[row]} ({problem})"
    return ""


def _misfit(run: Run, row: int, leaders: np.ndarray) -> str:
    assert not (run._votes is None or run.candidate is None or run.count is None)
    assert run.num_samples is not None
    classes, top, second = leaders.T
    stored, total = run._votes[row], int(run.num_samples[row])
    now = collections.Counter(classes.astype(int).tolist())
    close = int(np.sum(top - second <= ROUNDING * np.median(np.abs(leaders[:, 1:]).max(1))))
    known = collections.Counter(stored or {run.candidate[row]: int(run.count[row])})
    for name in known | now if stored else known:
        if name != NO_CLASS and not _fits(known[name], total, now[name], len(leaders), close):
            return (
                f"class {name} had {known[name]:,} of {total:,}, and now has {now[name]:,} of the "
                f"first {len(leaders):,}"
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


def _leaders(
    job: Job, data: Data, indices: np.ndarray, samples: np.ndarray, question: Question | None
) -> np.ndarray:
    """For a sample of each input, the class and the two highest outputs, as `[rows, 3]`.

    With a question, these are samples that its votes counted. Without, they have the fixed noise.
    """
    size, parts = job.program.rows, []
    noise, question = jax.device_get((job.noise, question))
    for first in range(0, len(indices), size):
        rows = np.minimum(np.arange(first, first + size), len(indices) - 1)
        distinct, places = np.unique(indices[rows], return_inverse=True)
        batch = jax.tree.map(lambda x, places=places: x[places], data.read(distinct))
        with jax.set_mesh(None):
            noisy = _noisy(noise, question, _finite(batch.inputs), batch.keys, samples[rows])
        outputs = plain_outputs(job.program, job.layout, batch._replace(inputs=np.asarray(noisy)))
        outputs = outputs[: len(indices) - first].astype(float)
        highest = np.partition(outputs, -2, axis=1)[:, :-3:-1]
        void = np.isnan(highest[:, 0]) | (np.isinf(highest).all(1) & np.equal(*highest.T))
        parts.append(np.c_[np.where(void, NO_CLASS, outputs.argmax(1)), _finite(highest)])
    return np.concatenate(parts)


@jax.jit
def _noisy(
    noise: Noise, question: Question | None, inputs: jax.Array, keys: jax.Array, samples: jax.Array
) -> jax.Array:
    shape, flat = inputs.shape[1:], noise.for_flat_inputs(inputs.shape[1:])
    if question is None:
        drawn = keyed_noise(noise, phase_keys(0 * keys, Phase.PROBE), samples, shape)
    else:
        bits = random_bits(phase_keys(keys, Phase.ESTIMATE)[:, None], samples, math.prod(shape))
        drawn = question.draw(flat, bits, samples)
    return flat.add_to_inputs(inputs.reshape(drawn.shape), drawn).reshape(inputs.shape)


def _finite(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values, posinf=0, neginf=0)
