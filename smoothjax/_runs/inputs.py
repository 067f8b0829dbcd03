"""The inputs of a run: which are chosen, how they are read, and whether their labels fit."""

import collections
import dataclasses
import math
import numbers
from typing import Any

import jax
import numpy as np

from smoothjax._data.labelled import Readable
from smoothjax._devices.hosts import digest
from smoothjax._noise.base import Noise
from smoothjax._planning.steps import check_accepted
from smoothjax._pooling import pooled_size
from smoothjax._runs.run import Run
from smoothjax._sampling.forward import Batch
from smoothjax._validation import Context, check_inputs, input_type, warn

_DIGEST_BLOCK = 2**24  # Entries of the inputs. Stored fingerprints depend on it.
_ENOUGH = 100  # Inputs after which accuracy near chance is reported.
_LOPSIDED = 0.1  # How far the largest class's share of them may exceed that in the whole run.


@dataclasses.dataclass(frozen=True)
class Data:
    """The inputs of a run on the host, with their labels, context and keys."""

    inputs: Readable
    labels: np.ndarray
    context: Context
    keys: np.ndarray

    def read(self, indices: np.ndarray) -> Batch:
        """Some of the inputs, in the types that JAX will hold them in."""
        rows = self.inputs[indices] if len(indices) else np.zeros((0, *self.inputs.shape[1:]))
        context = jax.tree.map(
            lambda x: x[indices].astype(jax.dtypes.canonicalize_dtype(x.dtype)), self.context
        )
        rows = np.asarray(rows, input_type(self.inputs.dtype))
        return Batch._make([rows, context, self.keys[indices]])

    def describe(self, chosen: np.ndarray, noise: Noise, pooling: int) -> dict[str, Any]:
        """Fingerprints and checks the chosen inputs, so that a bad one is found before sampling."""
        step = max(_DIGEST_BLOCK // max(math.prod(self.inputs.shape[1:]), 1), 1)
        parts = [chosen[first : first + step] for first in range(0, len(chosen), step)]

        def checked(part: np.ndarray) -> jax.Array:
            block = check_inputs(self.inputs[part], integers=noise.accepts_integer_inputs)
            check_accepted(pooled_size(block, pooling), noise, part)
            return block

        context = (array[part] for array in jax.tree.leaves(self.context) for part in parts)
        return {
            "num_inputs": len(chosen),
            "indices": digest([chosen]),
            "inputs": digest(map(checked, parts)),
            "context": None if self.context is None else digest(context),
            # Labels that come with the items are known only once those have been read.
            "labels": digest([self.labels[chosen].astype(np.int64)]),
        }


def check_shard(shard: Any) -> tuple[int, int]:
    """Which shard to certify, and of how many."""
    pair = (0, 1) if shard is None else shard
    if np.shape(pair) != (2,) or not all(isinstance(x, numbers.Integral) for x in pair):
        raise TypeError(f"`shard` must be two integers, `(k, count)`, not {shard!r}.")
    if not 0 <= pair[0] < pair[1]:
        raise ValueError(
            f"`shard` is number {pair[0]} of {pair[1]}, but shards count from 0 to one less than "
            "their number. For a Slurm array of 8, use `--array=0-7`."
        )
    return int(pair[0]), int(pair[1])


def rows_to_judge(labels: np.ndarray) -> int:
    """How many of the first inputs are enough to judge accuracy: more if sorted by class."""
    largest_share = np.unique(labels, return_counts=True)[1].max(initial=0) / max(len(labels), 1)
    counts, most = collections.Counter[int](), 0
    for rows, label in enumerate(labels.tolist(), 1):
        counts[label] += 1
        most = max(most, counts[label])
        if rows >= _ENOUGH and most / rows <= largest_share + _LOPSIDED:
            return rows
    return len(labels)


def warn_near_chance(run: Run, num_logits: int) -> None:
    """Warns if guessing, or the model's own answers in a random order, would do about as well."""
    if len(run) < _ENOUGH // 4:
        return
    labels = np.bincount(run.label, minlength=num_logits)
    answers = np.bincount(run.prediction[run.prediction >= 0], minlength=num_logits)
    varied = len(run) - labels.max() >= _ENOUGH // 10
    chance = max(1 / num_logits, varied * float(labels @ answers) / len(run) ** 2)
    margin = max(2.5 * math.sqrt(chance * (1 - chance) / len(run)), 0.03 * (1 - chance))
    if (accuracy := run.correct.mean()) < chance + margin:
        warn(
            f"Accuracy is {accuracy:.0%} on the first {len(run)} inputs, where chance is "
            f"{chance:.1%}. The usual causes: the pixel scale ([0, 1] or [0, 255]), channels first "
            "or last, normalisation that is missing from the model, the label order, weights that "
            "were not loaded, or a model not trained with noise.",
        )
