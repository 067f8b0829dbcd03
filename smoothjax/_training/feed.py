"""Turns every kind of training data into epochs of batches."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from smoothjax._training.data import Examples
from smoothjax._training.step import Batch
from smoothjax._training.stream import Stream, is_stream
from smoothjax._validation import Context, check_count


class Feed(NamedTuple):
    """The data of a call of `fit`.

    Attributes:
        known: The examples that are known before training: all of them, or a stream's first batch.
        size: The inputs in a batch.
        steps: The batches in an epoch.
        num_inputs: The size of the data set, if it is known.
        batches: Gives the batches of a range of epochs. It takes the shape of a row of logits too.
        settings: What a resuming call must match, besides the fingerprints of `known`.
    """

    known: Examples
    size: int
    steps: int
    num_inputs: int | None
    batches: Callable[..., Iterator[Batch]]
    settings: dict[str, int | None]

    def example(self) -> Batch:
        """A batch with the shapes of those to come."""
        batch = self.known.take(np.arange(self.size))
        return batch._replace(positions=None) if self.num_inputs is None else batch


def open_feed(
    seed: np.ndarray,
    inputs: Any,
    labels: ArrayLike | None,
    *,
    context: Context,
    sample_weights: ArrayLike | None,
    batch_size: int | None,
    steps_per_epoch: int | None,
    num_inputs: int | None,
    devices: int,
    integers: bool,
) -> Feed:
    """Sees what kind of data it is, and refuses the arguments that belong to the other kind."""
    if num_inputs is not None:
        num_inputs = check_count("num_inputs", num_inputs)
    if is_stream(inputs):
        _refuse(
            "comes from the batches themselves when `inputs` is an iterable. Pass None",
            labels=labels, context=context, sample_weights=sample_weights, batch_size=batch_size,
        )  # fmt: skip
        stream = Stream(inputs, steps_per_epoch, num_inputs, integers)
        settings = {"steps_per_epoch": stream.steps, "num_inputs": num_inputs}
        size = len(stream.first)
        return Feed(stream.first, size, stream.steps, num_inputs, stream.batches, settings)
    _refuse(
        "is only for an iterable of batches. Leave it out",
        steps_per_epoch=steps_per_epoch, num_inputs=num_inputs,
    )  # fmt: skip
    data = Examples.of(inputs, labels, context, sample_weights, integers=integers)
    size = _batch_size(batch_size, len(data), devices)
    steps = len(data) // size
    batches = functools.partial(data.batches, seed, steps=steps, size=size)
    return Feed(
        data, size, steps, len(data), batches, {"steps_per_epoch": None, "num_inputs": None}
    )


def _refuse(reason: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"`{name}` {reason}.")


def _batch_size(asked: int | None, num_inputs: int, devices: int) -> int:
    if num_inputs < devices:
        raise ValueError(f"`inputs` must have at least {devices} rows, not {num_inputs}.")
    if asked is None:
        asked = devices * math.ceil(min(max(num_inputs // 32, 16), 128) / devices)
    if check_count("batch_size", asked) % devices:
        raise ValueError(f"`batch_size` must be a multiple of the mesh's {devices} devices.")
    return min(asked, num_inputs - num_inputs % devices)
