"""What is kept of a model's outputs. A new kind of certificate adds a tally, not a loop.

A tally works in two steps. `read` reduces each row's output to a reading, and `add` adds readings
to their inputs' totals. They are apart because a row that ran ahead must wait between the two.
"""

import abc
import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np


class Tally(abc.ABC):
    """A way to add up outputs. Subclasses are frozen dataclasses, so that equal ones compile once.

    Totals have a row for each input, and start as zeros. Those of several devices are summed, so
    `add` must only add.
    """

    @abc.abstractmethod
    def check(self, shape: tuple[int, ...], rows: int) -> None:
        """Raises `ValueError` unless this is a right shape for the outputs of `rows` rows."""

    @abc.abstractmethod
    def totals_type(self, output: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        """The shape and type of one input's totals, from those of a model call."""

    @abc.abstractmethod
    def read(self, outputs: jax.Array, sound: jax.Array) -> jax.Array:
        """Reduces each row to all that `add` needs of it, such as the class that it votes for.

        Where the scalar `sound` is false, every output must count as NaN.
        """

    @abc.abstractmethod
    def add(
        self, totals: jax.Array, slots: jax.Array, samples: jax.Array, readings: jax.Array
    ) -> jax.Array:
        """Adds what `read` returned to the totals of each row's slot, if that is in range."""


@dataclasses.dataclass(frozen=True)
class Votes(Tally):
    """The votes for each class, in int32.

    A last column counts the rows that vote for none: those with a NaN, or an infinite tie.
    """

    def check(self, shape: tuple[int, ...], rows: int) -> None:
        if shape in ((rows,), (rows, 1)):
            raise ValueError(
                "`model` returns one number for each input, but must return a logit for each "
                "class. For a binary score `s`, return `jnp.stack([-s, s], axis=-1)`."
            )
        if len(shape) != 2 or shape[0] != rows or not shape[1]:
            raise ValueError(
                f"`model` must return logits shaped [batch, classes], but for a batch of {rows} "
                f"it returns the shape {shape}."
            )

    def totals_type(self, output: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*output.shape[1:-1], output.shape[-1] + 1), jnp.int32)

    def read(self, outputs: jax.Array, sound: jax.Array) -> jax.Array:
        # After an overflow, a tie says nothing of which logit was the largest.
        overflowed = jnp.isneginf(outputs).all(-1) | (jnp.isposinf(outputs).sum(-1) > 1)
        void = jnp.isnan(outputs).any(-1) | overflowed | ~sound
        return jnp.where(void, outputs.shape[-1], outputs.argmax(-1).astype(jnp.int32))

    def add(
        self, totals: jax.Array, slots: jax.Array, samples: jax.Array, readings: jax.Array
    ) -> jax.Array:
        return totals.at[slots, readings].add(1, mode="drop")


@dataclasses.dataclass(frozen=True)
class PixelVotes(Votes):
    """The votes of each pixel, from logits `[batch, ...pixels, classes]`."""

    def check(self, shape: tuple[int, ...], rows: int) -> None:
        if len(shape) < 3 or shape[0] != rows or shape[-1] < 2 or not math.prod(shape):
            raise ValueError(
                "`model` must return logits shaped [batch, height, width, classes], with two "
                f"classes or more on the last axis, but for a batch of {rows} it returns the shape "
                f"{shape}. For a binary score `s`, return `jnp.stack([-s, s], axis=-1)`."
            )

    def add(
        self, totals: jax.Array, slots: jax.Array, samples: jax.Array, readings: jax.Array
    ) -> jax.Array:
        votes = jax.nn.one_hot(readings, totals.shape[-1], dtype=totals.dtype)
        return totals.at[slots].add(votes, mode="drop")


@dataclasses.dataclass(frozen=True)
class AnyVotes(PixelVotes):
    """The votes of a classifier or of a segmentation model, since training takes either."""

    def check(self, shape: tuple[int, ...], rows: int) -> None:
        (PixelVotes() if len(shape) > 2 else Votes()).check(shape, rows)


@dataclasses.dataclass(frozen=True)
class Outputs(Tally):
    """Every output, as `[inputs, num_samples, ...]`."""

    num_samples: int

    def check(self, shape: tuple[int, ...], rows: int) -> None:
        _check_any_outputs("fn", shape, rows)

    def totals_type(self, output: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        dtype = jnp.float64 if output.dtype == jnp.float64 else jnp.float32
        return jax.ShapeDtypeStruct((self.num_samples, *output.shape[1:]), dtype)

    def read(self, outputs: jax.Array, sound: jax.Array) -> jax.Array:
        dtype = self.totals_type(jax.ShapeDtypeStruct(outputs.shape, outputs.dtype)).dtype
        return jnp.where(sound, outputs.astype(dtype), jnp.nan)

    def add(
        self, totals: jax.Array, slots: jax.Array, samples: jax.Array, readings: jax.Array
    ) -> jax.Array:
        return totals.at[slots, samples].add(readings, mode="drop")


@dataclasses.dataclass(frozen=True)
class Histogram(Tally):
    """How often each output fell in each of some bins of equal width, in int32.

    The columns count the outputs that equal the start, those in each bin, those that equal the end,
    those outside, and those that are NaN. The column depends only on the output itself.

    Attributes:
        starts: The least value of each output, flattened. Each is a float32. Likewise `ends`.
        shape: That of those two before flattening. It broadcasts to the outputs of one row.
    """

    starts: tuple[float, ...]
    ends: tuple[float, ...]
    shape: tuple[int, ...]
    num_bins: int

    @property
    def num_columns(self) -> int:
        return self.num_bins + 4

    def ends_for(self, shape: tuple[int, ...]) -> list[np.ndarray]:
        """The starts and the ends for one row's outputs of this shape, after a batch axis of 1."""
        sides = np.array([self.starts, self.ends], np.float32).reshape(2, *self.shape)
        return [np.broadcast_to(side, shape)[None] for side in sides]

    def check(self, shape: tuple[int, ...], rows: int) -> None:
        _check_any_outputs("model", shape, rows)

    def totals_type(self, output: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*output.shape[1:], self.num_columns), jnp.int32)

    def read(self, outputs: jax.Array, sound: jax.Array) -> jax.Array:
        values = outputs.astype(jnp.float32)
        start, end = self.ends_for(values.shape[1:])
        bins_per_unit = (self.num_bins / (end.astype(float) - start)).astype(np.float32)
        bins = ((values - start) * bins_per_unit).astype(jnp.int32)
        columns = 1 + jnp.clip(bins, 0, self.num_bins - 1)
        # A bound such as 0.7 lies between two floats. It was widened to one, and an output that
        # equals it may be the other.
        columns = jnp.where(values <= np.nextafter(start, end), 0, columns)
        columns = jnp.where(values >= np.nextafter(end, start), self.num_bins + 1, columns)
        columns = jnp.where((values < start) | (values > end), self.num_bins + 2, columns)
        return jnp.where(jnp.isnan(values) | ~sound, self.num_bins + 3, columns)

    def add(
        self, totals: jax.Array, slots: jax.Array, samples: jax.Array, readings: jax.Array
    ) -> jax.Array:
        return totals.at[_entries(slots, readings)].add(1, mode="drop")


def leading_class(votes: jax.Array) -> jax.Array:
    """The class with the most votes, from totals whose last column counts the votes for none."""
    return votes[..., :-1].argmax(-1).astype(jnp.int32)


def look_up(table: jax.Array, slots: jax.Array, readings: jax.Array) -> jax.Array:
    """The entry that each reading was counted in, from a table that is shaped like counts."""
    return table[_entries(slots, readings)]


def _entries(slots: jax.Array, readings: jax.Array) -> tuple[jax.Array, ...]:
    """The index of each reading in counts of `[inputs, ...outputs, columns]`."""
    rows, *outputs = jnp.indices(readings.shape, jnp.int32, sparse=True)
    return slots.reshape(rows.shape), *outputs, readings


def _check_any_outputs(name: str, shape: tuple[int, ...], rows: int) -> None:
    if shape[:1] != (rows,) or not math.prod(shape):
        raise ValueError(
            f"`{name}` must return an array shaped [batch, ...], but for a batch of {rows} "
            f"it returns the shape {shape}."
        )
