"""Exact certificates against square patches.

The engine runs one sample for each place of the band, so nothing is random. The patch size then
follows from the lead of the winning class, by counting alone.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import ArrayLike

from smoothjax._certification.certificate import ABSTAIN, explain
from smoothjax._data.matching import in_model_order
from smoothjax._noise.bands import Bands, bands_at
from smoothjax._noise.base import Noise, Shape
from smoothjax._planning.asking import ask
from smoothjax._program.modules import Model
from smoothjax._pytree import Pytree
from smoothjax._sampling.keys import Phase
from smoothjax._sampling.question import Findings, Question, Stretches
from smoothjax._sampling.tally import Votes
from smoothjax._validation import Context, check_inputs


@dataclasses.dataclass(frozen=True, kw_only=True)
class PatchCertificate(Pytree):
    """What `certify_patch` returns: a pytree whose leaves have an entry for each input.

    Attributes:
        prediction: The class with the most votes, or `ABSTAIN`.
        patch_size: The side of the largest square patch that is proved harmless. It may be 0.
        counts: The votes for each class, as `[inputs, classes]`.
        reason: Why it abstained, as the number of a `Reason`. It is 0 where it did not.
    """

    prediction: jax.Array
    patch_size: jax.Array
    counts: jax.Array
    reason: jax.Array


def certify_patch(
    model: Model,
    inputs: ArrayLike,
    *,
    band: int,
    fill: float = 0,
    axis: int = 1,
    context: Context = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> PatchCertificate:
    """Predicts by the votes of bands, and certifies a patch size (Levine and Feizi, 2020).

    The model sees one band of columns at a time, at each place, and votes on it. A patch of side
    `m` meets `m + band - 1` of those bands, so it can change only that many votes. Train the model
    with `fit`, and the noise `Bands(band, fill=fill)`. Other arguments are those of `certify`.

    Guarantee:
        Whatever finite values are put in one square of side `patch_size` or less, anywhere in the
        input, this function gives the same `prediction`. Nothing is sampled, so there is no
        `alpha`. Ties go to the lower class. Bands whose logits have a NaN vote for an extra class.
        If that class wins, or if the input is not finite, the result is an abstention. The
        certificate is for the model as it ran, and a change of the context is not covered.

    Args:
        inputs: Images with a leading batch axis. Integers reach the model with 32 bits or more.
        band: The number of columns in a band.
        fill: What the model sees outside the band.
        axis: The axis of one input that holds the columns. For channels first, pass 2.

    Examples:
        >>> model = lambda x: jnp.stack([-x.sum((1, 2)), x.sum((1, 2))], axis=-1)
        >>> cert = sj.certify_patch(model, jnp.ones((1, 28, 28)), band=2)
        >>> print(cert.prediction, cert.patch_size)
        [1] [12]
    """
    bands = Bands(band, fill=fill, axis=axis)
    inputs = in_model_order(model, inputs)
    question = patch_question(bands, check_inputs(inputs, integers=True).shape[1:])
    unused_key = jax.random.key(0)
    return ask(
        question,
        unused_key,
        model,
        inputs,
        bands,
        context=context,
        batch_size=batch_size,
        mesh=mesh,
        progress=progress,
    )


def patch_question(bands: Bands, shape: Shape) -> Question[PatchCertificate]:
    """One vote from each place of the band."""
    bands.check_input_shape(shape)
    return _Patches(Stretches.of(Phase.ESTIMATE, [shape[bands.axis]]), Votes())


@dataclasses.dataclass(frozen=True)
class _Patches(Question[PatchCertificate]):
    """Sample `j` is the band at place `j`."""

    def draw(self, noise: Noise, keys: jax.Array, samples: jax.Array, shape: Shape) -> jax.Array:
        assert isinstance(noise, Bands)
        return bands_at(noise, shape, samples)

    def answer(
        self, noise: Noise, shape: Shape, findings: Findings, faults: jax.Array
    ) -> PatchCertificate:
        assert isinstance(noise, Bands)
        votes = findings.totals
        prediction, size = largest_patch(votes, noise.band)
        return PatchCertificate(
            prediction=prediction,
            patch_size=size,
            counts=votes[:, :-1],
            reason=explain(prediction >= 0, votes, faults),
        )


@jax.jit
def largest_patch(votes: jax.Array, band: int) -> tuple[jax.Array, jax.Array]:
    """The prediction and its patch size, from votes whose last column is that of NaN."""
    columns = jnp.arange(votes.shape[1], dtype=jnp.int32)[None]
    top = votes.max(1)
    winner = votes.argmax(1).astype(jnp.int32)
    # A lower class wins a tie, so it counts as one vote stronger.
    wins_ties = (columns < winner[:, None]).astype(votes.dtype)
    rival = jnp.where(columns == winner[:, None], 0, votes + wins_ties).max(1)
    # Each band that the patch meets can take a vote from the winner, and give it to the rival.
    size = jnp.maximum((top - rival) // 2 - band + 1, 0)
    answers = (top > 0) & (winner < votes.shape[1] - 1)
    return jnp.where(answers, winner, ABSTAIN), jnp.where(answers, size, 0)
