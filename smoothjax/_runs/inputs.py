"""The inputs of a run: which are chosen, how they are read, and whether their labels fit."""

import collections
import dataclasses
import itertools
import math
import numbers
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.typing import ArrayLike

from smoothjax._data.exact_values import TakesExactValues, with_exact_values
from smoothjax._data.intake import columns_of, intake_of
from smoothjax._data.labelled import DataLike, Readable
from smoothjax._data.large_values import (
    check_clean_values,
    check_context_values,
    features_without_noise,
)
from smoothjax._data.matching import in_model_order
from smoothjax._data.opening import choose_examples
from smoothjax._data.suiting import check_suited
from smoothjax._devices.hosts import digest, to_numpy
from smoothjax._functions.own_labels import as_class_indices
from smoothjax._noise.base import Noise, check_noise
from smoothjax._planning.steps import check_accepted
from smoothjax._program.foreign import refuse_estimator
from smoothjax._program.modules import Model
from smoothjax._sampling.keys import input_keys, one_seed
from smoothjax._sampling.noisy_rows import Batch
from smoothjax._validation import Context, Numbers, check_inputs, input_type, warn

_DIGEST_BLOCK = 2**24  # Entries of the inputs. Stored fingerprints depend on it.
NEAR_CHANCE = "Accuracy is"  # How the warning starts.
_ENOUGH = 100  # Inputs after which accuracy near chance is reported.
_LOPSIDED = 0.1  # How far the largest class's share of them may exceed that in the whole run.


@dataclasses.dataclass(frozen=True)
class Data:
    """The inputs of a run on the host, with their labels, context and keys.

    Attributes:
        source: The inputs as the caller gave them.
        chosen: The indices of those to certify, in all shards together.
        exact_under: The noise, if the model `TakesExactValues` of whatever gets none.
    """

    source: DataLike
    inputs: Readable
    labels: np.ndarray
    context: Context
    keys: np.ndarray
    chosen: np.ndarray
    exact_under: Noise | None = None

    @classmethod
    def of(
        cls,
        key: jax.Array,
        model: Model,
        inputs: DataLike,
        labels: ArrayLike | None,
        noise: Noise,
        *,
        context: Context,
        every: int,
        indices: Numbers | None,
        share_noise: bool,
    ) -> Self:
        """From the arguments of `certify_dataset`."""
        check_noise(noise)
        refuse_estimator(model)  # Before its labels get an error of their own.
        labels = as_class_indices(model, inputs, labels)
        inputs = in_model_order(model, inputs)
        check_suited(model, inputs, noise, context)
        examples, chosen = choose_examples(
            inputs,
            labels,
            context,
            every=every,
            indices=indices,
            integers=noise.accepts_integer_inputs,
        )
        size = len(examples.inputs)
        words = one_seed(key) if share_noise else input_keys(key, size)
        return cls(
            source=inputs,
            inputs=examples.inputs,
            labels=examples.labels,
            context=jax.tree.map(to_numpy, examples.context),
            keys=np.broadcast_to(to_numpy(words), (size, 2)),
            chosen=chosen,
            exact_under=noise if isinstance(model, TakesExactValues) else None,
        )

    def read(self, indices: np.ndarray) -> Batch:
        """Some of the inputs, in the types that JAX will hold them in."""

        def as_held(array: np.ndarray) -> np.ndarray:
            return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)

        rows = self.inputs[indices] if len(indices) else np.zeros((0, *self.inputs.shape[1:]))
        context = jax.tree.map(lambda array: array[indices], self.context)
        if self.exact_under is not None:
            context = with_exact_values(rows.astype(self.inputs.dtype), context, self.exact_under)
        rows = np.asarray(rows, input_type(self.inputs.dtype))
        return Batch._make([rows, jax.tree.map(as_held, context), self.keys[indices]])

    def describe(self, chosen: np.ndarray, noise: Noise, pooling: int) -> dict[str, Any]:
        """Fingerprints and checks the chosen inputs, so that a bad one is found before sampling."""
        parts = self._in_blocks(chosen)

        def checked(part: np.ndarray) -> jax.Array:
            block = check_inputs(self.inputs[part], integers=noise.accepts_integer_inputs)
            check_accepted(block, noise, pooling, part)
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

    def check_large_values(self, model: Model, noise: Noise) -> None:
        """For a model that may get float64 in use."""
        check_context_values(model, self.context)
        if columns_of(self.source):  # It knows its titles, and whether it was rounded already.
            check_clean_values(model, self.source, noise)
        elif self.inputs.dtype == np.float64 and features_without_noise(noise).any():
            for part in self._in_blocks(self.chosen):
                check_clean_values(model, self.inputs[part], noise)

    def _in_blocks(self, chosen: np.ndarray) -> list[np.ndarray]:
        """The indices, in parts whose inputs fit in memory."""
        features = max(math.prod(self.inputs.shape[1:]), 1)
        step = max(_DIGEST_BLOCK // features, 1)
        return [chosen[first : first + step] for first in range(0, len(chosen), step)]

    def names(self, model: Model) -> dict[str, Any]:
        """The settings that let a report speak of columns and classes by their names."""
        shape = self.inputs.shape[1:]
        columns = columns_of(model) or columns_of(self.source)
        # The labels were made from the data's classes, if those are known.
        classes = intake_of(self.source).classes or intake_of(model).classes
        if shape != (len(columns),):
            columns = ()
        # The categories themselves stay out of a log, since they may be private.
        categories = intake_of(model).categories or intake_of(self.source).categories
        return {
            "shape": list(shape),
            "columns": list(columns) or None,
            "categorical": list(itertools.compress(columns, categories)) or None,
            "classes": list(classes) if isinstance(classes, tuple) else classes,
        }


class Shard(NamedTuple):
    """One of `size` parts of a run. It takes every `size`-th input, from position `number` on."""

    number: int
    size: int

    def part_of(self, chosen: np.ndarray) -> np.ndarray:
        return chosen[self.number :: self.size]


def check_shard(shard: Any) -> Shard:
    """Which shard to certify. None is the only one of one."""
    if shard is None:
        return Shard(0, 1)
    if np.shape(shard) != (2,) or not all(isinstance(x, numbers.Integral) for x in shard):
        raise TypeError(f"`shard` must be two integers, `(k, count)`, not {shard!r}.")
    number, size = shard
    if not 0 <= number < size:
        raise ValueError(
            f"`shard` is number {number} of {size}, but shards count from 0 to one less than "
            "their number. For a Slurm array of 8, use `--array=0-7`."
        )
    return Shard(int(number), int(size))


def rows_to_judge(labels: np.ndarray) -> int:
    """How many of the first inputs are enough to judge accuracy: more if sorted by class."""
    _, class_sizes = np.unique(labels, return_counts=True)
    largest_share = class_sizes.max(initial=0) / max(len(labels), 1)
    seen = collections.Counter[int]()
    most = 0
    for rows, label in enumerate(labels.tolist(), 1):
        seen[label] += 1
        most = max(most, seen[label])
        if rows >= _ENOUGH and most / rows <= largest_share + _LOPSIDED:
            return rows
    return len(labels)


def warn_near_chance(labels: np.ndarray, answers: np.ndarray, num_logits: int) -> None:
    """Warns if guessing, or the model's own answers in a random order, would do about as well."""
    size = len(labels)
    if size < _ENOUGH // 4:
        return
    label_counts = np.bincount(labels, minlength=num_logits)
    answer_counts = np.bincount(answers[answers >= 0], minlength=num_logits)
    chance = 1 / num_logits
    # Where nearly all inputs have one label, shuffled answers are right as often as any.
    if size - label_counts.max() >= _ENOUGH // 10:
        chance = max(chance, float(label_counts @ answer_counts) / size**2)
    margin = max(2.5 * math.sqrt(chance * (1 - chance) / size), 0.03 * (1 - chance))
    accuracy = np.mean(answers == labels)
    if accuracy < chance + margin:
        warn(
            f"{NEAR_CHANCE} {accuracy:.0%} on the first {size} inputs, where chance is "
            f"{chance:.1%}. The usual causes: the pixel scale ([0, 1] or [0, 255]), channels first "
            "or last, normalisation that is missing from the model, the label order, weights that "
            "were not loaded, or a model not trained with noise.",
        )
