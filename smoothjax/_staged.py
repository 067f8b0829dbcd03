"""What a cascade computes, row by row. The engine computes the same with less work."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TypeGuard

import jax
import jax.numpy as jnp

from smoothjax._program.modules import Model
from smoothjax._program.tracing import call_model
from smoothjax._pytree import Pytree, static_field
from smoothjax._validation import Context, Numbers


@dataclasses.dataclass(eq=False)
class Staged(Pytree):
    """A model whose first stage that is sure of a row answers it."""

    models: Sequence[Model]
    margins: Numbers
    _: dataclasses.KW_ONLY
    average: bool = static_field(default=False)

    def __call__(self, x: jax.Array, context: Context = None) -> jax.Array:
        *earlier, answer = each_stage(self, x, context)
        for number, logits in reversed(list(enumerate(earlier))):
            sure = lead_of(logits) >= jnp.asarray(self.margins)[number]
            answer = jnp.where(sure[:, None], logits, answer)
        return answer


def is_staged(model: object) -> TypeGuard[Staged]:
    """A subclass with a `__call__` of its own is a model like any other."""
    return isinstance(model, Staged) and type(model).__call__ is Staged.__call__


def each_stage(model: Staged, x: jax.Array, context: Context) -> Iterator[jax.Array]:
    """The logits that each stage would answer with."""
    logits = None
    for number, stage in enumerate(model.models):
        own = call_model(stage, x, context)
        check_stage(jnp.shape(own), jnp.shape(own if logits is None else logits))
        yield (logits := mixed(logits, own, number if model.average else 0))


def check_stage(shape: tuple[int, ...], first: tuple[int, ...]) -> None:
    """Requires that a stage gives logits like those of the first."""
    if len(shape) != 2 or shape[1] < 2 or shape[1:] != first[1:]:
        raise ValueError(
            "Each stage of a cascade must return logits shaped [batch, classes], for the same two "
            f"or more classes, but one returns {shape} where the first returns {first}."
        )


def mixed(before: jax.Array | None, own: jax.Array, earlier: int) -> jax.Array:
    """A stage's logits, averaged with the mean of so many earlier ones."""
    own = own.astype(jnp.float32)
    return own if before is None or not earlier else (earlier * before + own) / (earlier + 1)


def lead_of(logits: jax.Array) -> jax.Array:
    """The top logit less the next. It is never infinite. If it is NaN, the row is passed on."""
    is_top = jax.nn.one_hot(logits.argmax(1), logits.shape[1], dtype=bool)
    lead = logits.max(1) - jnp.where(is_top, -jnp.inf, logits).max(1)
    return jnp.where(
        jnp.isnan(logits).any(1), jnp.nan, jnp.minimum(lead, jnp.finfo(lead.dtype).max)
    )
