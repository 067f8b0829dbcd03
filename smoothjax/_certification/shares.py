"""The smoothed classifier's class probabilities, with their gradients.

Shares of votes come from the engine, whose gradient needs none of the model's. With a temperature,
the gradient goes through the model instead, in the loop of `pathwise.py`.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import ArrayLike

from smoothjax._certification.pathwise import Paths
from smoothjax._data.admitting import admitted
from smoothjax._devices.layout import check_mesh
from smoothjax._noise.base import Noise, Shape
from smoothjax._planning.asking import ask, make_batch
from smoothjax._program.modules import Model
from smoothjax._sampling.keys import Phase
from smoothjax._sampling.question import Findings, Question, Stretches, slopes_of_shares
from smoothjax._sampling.tally import Votes
from smoothjax._validation import Context, as_float, check_count, check_positive


def vote_shares(
    key: jax.Array,
    model: Model,
    inputs: ArrayLike,
    noise: Noise,
    *,
    context: Context = None,
    num_samples: int = 1000,
    temperature: ArrayLike | None = None,
    batch_size: int | None = None,
    share_noise: bool = False,
    mesh: Mesh | None = None,
) -> jax.Array:
    """Each class's share of the votes, as `[inputs, classes]`. It is an estimate, and no bound.

    `jax.grad` gives an unbiased estimate of the gradient of the true probabilities, with respect to
    the inputs and the noise. It needs no gradient of the model. The memory does not grow with
    `num_samples`. The noise is never that of `certify`, even from the same key. Other arguments are
    those of `certify`.

    Args:
        temperature: Gives instead the mean of `softmax(logits / temperature)`. Its gradient goes
            through the model, so it reaches the weights too, and varies far less where an input has
            many features. It misses any jump of the model, as between the stages of a `Cascade`.
            Wrap such a call in `jax.jit` to repeat it quickly.

    Examples:
        >>> model, noise = lambda x: jnp.hstack([x, -x]), sj.Gaussian(1.0)
        >>> share = lambda x: sj.vote_shares(jax.random.key(0), model, x, noise)[0, 0]
        >>> value, slope = jax.value_and_grad(share)(jnp.zeros((1, 1)))
        >>> print(f"{value:.1f} {slope[0, 0]:.1f}")
        0.5 0.4
    """
    if temperature is None:
        # The gradient measures each sample against the others, so there must be two.
        num_samples = check_count("num_samples", num_samples, minimum=2)
        question = _Shares(Stretches.of(Phase.SHARES, [num_samples]), Votes())
        return ask(
            question,
            key,
            model,
            inputs,
            noise,
            context=context,
            batch_size=batch_size,
            share_noise=share_noise,
            mesh=mesh,
            progress=False,
        )

    num_samples = check_count("num_samples", num_samples)
    check_mesh(mesh)
    check_positive("temperature", temperature)
    batch = make_batch(key, admitted(model, inputs), context, noise, share_noise)
    noise.check_input_shape(batch.inputs.shape[1:])

    def softmax(logits: jax.Array, _: jax.Array) -> jax.Array:
        return jax.nn.softmax(as_float(logits) / temperature).astype(jnp.float32)

    paths = Paths(Phase.SHARES, num_samples, Votes(), batch_size, mesh)
    return paths.sum(softmax, model, batch, noise) / num_samples


@dataclasses.dataclass(frozen=True)
class _Shares(Question[jax.Array]):
    """The votes over the number of samples, or NaN for an input with a fault."""

    def answer(
        self, noise: Noise, shape: Shape, findings: Findings, faults: jax.Array
    ) -> jax.Array:
        total = self.stretches.total.astype(jnp.float32)
        shares = findings.totals[:, :-1].astype(jnp.float32) / total
        return jnp.where(faults[:, None] == 0, shares, jnp.nan)

    def slopes(self, noise: Noise, findings: Findings, cotangent: jax.Array) -> jax.Array:
        values = jnp.pad(cotangent, [(0, 0), (0, 1)])  # A vote for no class is worth nothing.
        return slopes_of_shares(findings.totals, self.stretches, values)
