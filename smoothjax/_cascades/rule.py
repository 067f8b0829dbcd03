"""The one definition of a cascade: what a stage answers with, and whether it is sure."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._pytree import Pytree, static_field


@dataclasses.dataclass(frozen=True)
class Rule(Pytree):
    """The first stage that is sure of a row answers it. A row's route depends on that row alone.

    Attributes:
        margins: The lead that each stage but the last needs, to be sure.
        average: Whether a stage uses the mean of its own logits and those of the stages before.
    """

    margins: jax.Array | np.ndarray
    average: bool = static_field()

    def logits(self, stage: int, own: jax.Array, before: jax.Array | None) -> jax.Array:
        """What a stage would answer with, from its own logits and what the one before would."""
        own = own.astype(jnp.float32)
        if self.average and before is not None:
            return (stage * before + own) / (stage + 1)
        return own

    def is_sure(self, stage: int, logits: jax.Array) -> jax.Array:
        """Whether a stage answers each row. The last one always does."""
        if stage == len(self.margins):
            return jnp.ones(len(logits), bool)
        return lead_of(logits) >= jnp.asarray(self.margins)[stage]


def lead_of(logits: jax.Array) -> jax.Array:
    """The top logit less the next. It is NaN if any logit is, so that the row is passed on."""
    is_top = jax.nn.one_hot(logits.argmax(1), logits.shape[1], dtype=bool)
    runner_up = jnp.where(is_top, -jnp.inf, logits).max(1)
    # It is kept finite, so that an infinite margin passes on every row.
    lead = jnp.minimum(logits.max(1) - runner_up, jnp.finfo(logits.dtype).max)
    return jnp.where(jnp.isnan(logits).any(1), jnp.nan, lead)


def check_stage(shape: tuple[int, ...], first: tuple[int, ...]) -> None:
    """Requires that a stage gives logits like those of the first."""
    if len(shape) != 2 or shape[1] < 2 or shape[1:] != first[1:]:
        raise ValueError(
            "Each stage of a cascade must return logits shaped [batch, classes], for the same two "
            f"or more classes, but one returns {shape} where the first returns {first}."
        )
