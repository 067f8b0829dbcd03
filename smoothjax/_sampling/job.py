"""Everything that stays the same in a call while inputs come and go. `_planning` makes it."""

import dataclasses
from collections.abc import Callable
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp

from smoothjax._backend.affine import AffineSplit, split_affine
from smoothjax._backend.compilation import Compilation, compiled
from smoothjax._backend.hosting import hosted
from smoothjax._devices.layout import Layout
from smoothjax._noise.base import Noise
from smoothjax._pooling import pooled_size
from smoothjax._pytree import Pytree, static_field
from smoothjax._sampling.noisy_rows import Batch, NoisyRows
from smoothjax._sampling.question import Answer, Findings, Question, find_faults
from smoothjax._sampling.voter import Voter


class Sharing(NamedTuple):
    """Which work is shared when all inputs have the same key. The noise is the same either way.

    Attributes:
        block: Whether a block of noise is drawn once for all inputs.
        affine: Whether it also passes through the model's affine start just once.
    """

    block: bool = False
    affine: bool = False


@dataclasses.dataclass(frozen=True)
class Job(Pytree, Generic[Answer]):
    """The model, the question, and how they run. Its static fields select the compiled code.

    Attributes:
        pooling: The side of the pooling window, if the model pools before the noise. Else 1.
        width: The most inputs that are at work together. Later slots wait. None means all.
        sound: What the voter's `has_sound_weights` gives, if that has been computed already.
        own_noise: What `AffineSplit.own_noise` gives. No affine start is shared without it.
    """

    voter: Voter
    noise: Noise
    question: Question[Answer]
    layout: Layout = static_field()
    compilation: Compilation = static_field()
    sharing: Sharing = static_field()
    pooling: int = static_field()
    width: int | None = static_field(default=None)
    sound: jax.Array | None = None
    own_noise: jax.Array | None = None

    @property
    def rows_per_call(self) -> int:
        """On all replicas together."""
        return self.voter.rows * self.layout.replicas

    def own_places(self) -> jax.Array:
        """The places of this replica's rows among those of a call, inside `Layout.spread`."""
        first = jnp.uint32(self.layout.replica() * self.voter.rows)
        return first + jnp.arange(self.voter.rows, dtype=jnp.uint32)

    def compiled(self, function: Callable, *static: int) -> Callable:
        """`jax.jit` for a function that runs this job's model from Python."""
        jitted = compiled(function, self.compilation.options, *static)
        if self.compilation.is_hosted and self.layout.mesh is None:
            return hosted(jitted, *static)
        return jitted

    def noisy_rows(self, batch: Batch) -> NoisyRows:
        """The rows of these inputs, with no work shared between them."""
        return NoisyRows.of(self.noise, self.question, batch, self.pooling)

    def shared_rows(self, batch: Batch) -> NoisyRows:
        """The same, but after the model's affine start, if that is to be shared."""
        noisy = self.noisy_rows(batch)
        if self.own_noise is None:
            return noisy
        return noisy.through(self.affine_split(noisy), self.own_noise)

    def affine_split(self, noisy: NoisyRows) -> AffineSplit:
        """The first model in two parts, where `sharing.affine` says that there are such."""
        split = split_affine(self.voter.programs[0], noisy.batch.inputs, self.compilation)
        assert split is not None
        return split

    def faults(self, batch: Batch, good_model: jax.Array | bool = True) -> jax.Array:
        """For each input, 0 if the guarantee extends to it, or else the `Reason` why not."""
        return find_faults(self.noise, pooled_size(batch.inputs, self.pooling), good_model)

    def answer(self, batch: Batch, findings: Findings, good_model: jax.Array | bool) -> Answer:
        """What the question concludes, where `good_model` says whether it passed its checks."""
        inputs = pooled_size(batch.inputs, self.pooling)
        return _concluded(self.question, self.noise, inputs, findings, good_model)


@jax.jit  # It does not take the voter, so all models share its compiled code.
def _concluded(
    question: Question[Answer],
    noise: Noise,
    inputs: jax.Array,
    findings: Findings,
    good_model: jax.Array,
) -> Answer:
    faults = find_faults(noise, inputs, good_model)
    return question.answer(noise, inputs.shape[1:], findings, faults)
