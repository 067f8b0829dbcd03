"""Turns every kind of training data into epochs of batches.

Data that can be read in any order gets a `ShuffledFeed`, and an iterable of batches a `LoaderFeed`.
Both can start at any epoch, so that a training resumes with the batches it would have had.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from smoothjax._data.items import Items
from smoothjax._data.labelled import DataLike, Examples, Minibatch
from smoothjax._data.loaders import count_batches, read_batches
from smoothjax._devices.hosts import digest, to_numpy
from smoothjax._noise.base import Shape
from smoothjax._validation import Context, check_count, is_soft

_SMALL = 2**28  # Entries. An array on a disk that has no more is read into memory once.
_WITNESSES = 64  # The items that stand for a data set in its fingerprint.


def training_examples(
    inputs: DataLike,
    labels: ArrayLike | None,
    context: Context = None,
    sample_weights: ArrayLike | None = None,
    *,
    integers: bool,
) -> Examples:
    """Examples that will be read in every epoch, and so are kept in memory if they are small."""
    data = Examples.of(inputs, labels, context, sample_weights, integers=integers, training=True)
    if isinstance(data.inputs, Items) or math.prod(data.inputs.shape) > _SMALL:
        return data
    return dataclasses.replace(data, inputs=to_numpy(data.inputs))


def suited_batch_size(num_inputs: int, *, most: int) -> int:
    """A small data set gets small batches, so that it has steps too."""
    return min(max(num_inputs // 32, 16), most)


def in_equal_parts(batch_size: int, mesh: Mesh | None) -> int:
    """Rounds a batch up to one that the devices can share."""
    return batch_size if mesh is None else batch_size + -batch_size % mesh.size


class ShuffledFeed:
    """Examples in a new order in each epoch, which depends only on the epoch and the seed.

    Attributes:
        known: The examples that are known before training.
        size: The inputs in a batch.
        steps: The batches in an epoch.
        num_inputs: The size of the data set, if it is known.
        settings: What a resuming call must match, besides the fingerprints of `known`.
    """

    def __init__(
        self, data: Examples, seed: np.ndarray, size: int | None, mesh: Mesh | None
    ) -> None:
        devices = 1 if mesh is None else mesh.size
        if len(data) < devices:
            raise ValueError(f"`inputs` must have at least {devices} rows, not {len(data)}.")
        if size is None:
            size = in_equal_parts(suited_batch_size(len(data), most=128), mesh)
        if check_count("batch_size", size) % devices:
            raise ValueError(f"`batch_size` must be a multiple of the mesh's {devices} devices.")
        self.known = data
        self.num_inputs = len(data)
        self._seed = seed
        self.size = min(int(size), len(data) - len(data) % devices)
        self.steps = len(data) // self.size
        self.settings = {"steps_per_epoch": None, "num_inputs": None}

    def batches(self, epochs: range, logits: Shape) -> Iterator[Minibatch]:
        for epoch in epochs:
            order = np.random.default_rng([*self._seed, epoch]).permutation(len(self.known))
            for rows in order[: self.steps * self.size].reshape(self.steps, self.size):
                yield self.known.take(rows, logits)


class LoaderFeed:
    """A loader, which is started again whenever it ends. Its first batch is what is `known`.

    The attributes are those of `ShuffledFeed`.
    """

    def __init__(
        self, loader: Iterable[object], steps: int | None, num_inputs: int | None, integers: bool
    ) -> None:
        if steps is None:
            steps = count_batches(loader)
        if steps is None:
            raise TypeError("`inputs` has no length, so pass `steps_per_epoch`.")
        self.steps = check_count("steps_per_epoch", steps)
        self.num_inputs = None if num_inputs is None else check_count("num_inputs", num_inputs)
        self.settings = {"steps_per_epoch": self.steps, "num_inputs": self.num_inputs}
        loaded = read_batches(_repeated(loader), integers)
        first = next(loaded)
        self.known, _ = first
        self.size = len(self.known)
        self._loaded = itertools.chain([first], loaded)  # An iterator cannot give it again.

    def batches(self, epochs: range, logits: Shape) -> Iterator[Minibatch]:
        """Those of earlier epochs are read and passed over."""
        start = epochs.start * self.steps
        stop = epochs.stop * self.steps
        for examples, index in itertools.islice(self._loaded, start, stop):
            batch = examples.checked(logits).take(np.arange(len(examples)))
            yield batch._replace(positions=self._positions(index, len(examples)))

    def _positions(self, index: np.ndarray | None, size: int) -> np.ndarray | None:
        if self.num_inputs is None:
            return None
        if index is None or index.shape != (size,) or index.dtype.kind not in "iu":
            raise ValueError(
                'With `num_inputs`, each batch must be a dict whose "index" holds the position of '
                "each of its inputs in the data set."
            )
        if index.min() < 0 or index.max() >= self.num_inputs:
            raise ValueError(
                f'"index" runs from {index.min()} to {index.max()} in a batch, but `num_inputs` '
                f"is {self.num_inputs}."
            )
        return index.astype(np.int32)


Feed = ShuffledFeed | LoaderFeed


def describe_examples(data: Examples) -> dict[str, str | None]:
    """Digests, read in pieces. State files store them, so what they cover must never change."""
    inputs = data.inputs
    labels = data.labels
    pieces = np.array_split(np.arange(len(inputs)), len(inputs) // 1024 + 1)
    if isinstance(inputs, Items):  # Reading all could take hours.
        rows = np.unique(np.linspace(0, len(inputs) - 1, _WITNESSES).astype(int))
        first = digest([inputs[rows]])
        is_random = digest([inputs[rows]]) != first  # As with a transform that crops at random.
        inputs_digest = f"{inputs.shape} {'random' if is_random else first}"
        if not inputs.labelled:
            labels = labels[rows]
    else:
        inputs_digest = digest(inputs[rows] for rows in pieces)

    context = jax.tree.leaves(data.context)
    context_pieces = (to_numpy(array)[rows] for array in context for rows in pieces)
    return {
        "inputs": inputs_digest,
        "labels": digest([labels.astype(np.float32 if is_soft(labels) else np.int64)]),
        "context": digest(context_pieces) if context else None,
        "sample_weights": None if data.sample_weights is None else digest([data.sample_weights]),
    }


def _repeated(loader: Iterable[object]) -> Iterator[object]:
    """The loader's batches for ever. `itertools.cycle` would keep them all, in one order."""
    while True:
        empty = True
        for batch in loader:
            empty = False
            yield batch
        if empty:
            raise ValueError(
                "`inputs` ran out of batches. An iterator must last for all the epochs: repeat "
                "it, or pass something that can be iterated over again, such as a data loader."
            )
