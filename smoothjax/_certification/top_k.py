"""The radius within which a label stays among the `k` most probable classes.

The label's probability is bounded from below, and those of its `k` strongest rivals from above. A
bisection then finds the longest shift after which the label still leads the weakest of them.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from smoothjax._bounds.binomial import check_alpha, lower_score
from smoothjax._bounds.elementary import divide, normal_cdf, normal_score
from smoothjax._certification.certificate import Certificate, make_certificate
from smoothjax._certification.statistics import as_counts
from smoothjax._data.matching import in_model_order
from smoothjax._noise.base import Noise, Shape
from smoothjax._noise.gaussian import check_gaussian
from smoothjax._planning.asking import ask
from smoothjax._program.modules import Model
from smoothjax._pytree import static_field
from smoothjax._sampling.keys import Phase
from smoothjax._sampling.question import Findings, Question, Reason, Stretches, first_reason
from smoothjax._sampling.tally import Votes
from smoothjax._validation import (
    Context,
    as_labels,
    check_count,
    check_inputs,
    check_labels,
    is_traced,
)

_FURTHEST = 10.0  # No bound on a probability has a larger score.
# The bisection's steps halve from the first on. With no more than these, each sum of them is exact.
_FIRST_STEP = 8.0
_NUM_STEPS = 23


def certify_top_k(
    key: jax.Array,
    model: Model,
    inputs: ArrayLike,
    labels: ArrayLike,
    noise: Noise,
    *,
    k: int,
    context: Context = None,
    num_samples: int = 100_000,
    alpha: float = 0.001,
    batch_size: int | None = None,
    share_noise: bool = False,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> Certificate:
    """Certifies that each label stays among the top `k` classes (after Jia et al., 2020).

    Each noisy copy votes for one class, and the top `k` are those with the largest probability of a
    vote. The result's `prediction` is the label where that is certified, and otherwise `ABSTAIN`.
    So `certified_accuracy` gives the top-k accuracy. Other arguments are those of `certify`.

    Guarantee:
        For each input, with probability at least `1 - alpha`, the call abstains, or fewer than `k`
        other classes are as probable as the label, everywhere strictly within `radius`. Rows with a
        NaN count as one more class. The label must not be chosen from the votes of this key. The
        radius rounds down, and the rest is as for `certify`.

    Args:
        labels: The class to certify for each input, usually the true one.
        noise: A `Gaussian`.
        k: From 1 to one less than the number of classes.

    Examples:
        The label is second. It would be third only after a move of 1.

        >>> model = lambda x: jnp.hstack([x + 1, 0 * x, -x - 3])
        >>> x, labels, noise = jnp.array([[0.0]]), jnp.array([1]), sj.Gaussian(1.0)
        >>> cert = sj.certify_top_k(jax.random.key(0), model, x, labels, noise, k=2)
        >>> print(cert.prediction, cert.radius > 0.5)
        [1] [ True]
    """
    level = top_k_level(noise, k, alpha)
    inputs = in_model_order(model, inputs)
    check_labels(labels, len(check_inputs(inputs)))
    stretches = Stretches.of(Phase.ESTIMATE, [check_count("num_samples", num_samples)])
    question = _TopK(stretches, Votes(), as_labels(labels), level, int(k))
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
        progress=progress,
    )


def top_k_radius(
    counts: ArrayLike,
    labels: ArrayLike,
    noise: Noise,
    *,
    k: int,
    alpha: float = 0.001,
    num_samples: ArrayLike | None = None,
) -> jax.Array:
    """The radius of `certify_top_k`, from votes that were counted already. It is 0 if none holds.

    Jia et al. bound the probability of every class, and so divide `alpha` by the number of classes.
    Only `k + 1` bounds are needed, so this radius is at least theirs, up to its rounding down.

    Guarantee:
        That of `certify_top_k`, if `labels` and the number of samples were fixed without looking at
        the votes. Traced arguments that are impossible give NaN.

    Args:
        counts: The votes for each class, as `[inputs, classes]`.
        labels: The class to certify for each input.
        noise: The `Gaussian` noise of the samples.
        k: From 1 to one less than the number of classes.
        alpha: The probability that a radius may overstate.
        num_samples: All samples of each input. By default, the sum of its votes, which must
            then be the same for all. Pass it with the result of `sample_counts`, which leaves out
            the rows with a NaN.

    Examples:
        >>> counts, labels = jnp.array([[600, 390, 10]]), jnp.array([1])
        >>> print(f"{sj.top_k_radius(counts, labels, sj.Gaussian(1.0), k=2)[0]:.2f}")
        0.77
    """
    level = top_k_level(noise, k, alpha)
    votes = as_counts("counts", counts)
    if votes.ndim != 2:
        raise ValueError(f"`counts` must be shaped [inputs, classes], not {votes.shape}.")
    check_k(k, votes.shape[1])
    check_labels(labels, *votes.shape)
    if not is_traced(counts, num_samples):
        voted = np.asarray(counts, np.int64).sum(1)
        if num_samples is None and len(set(voted)) > 1:
            raise ValueError(
                f"The inputs have from {voted.min()} to {voted.max()} votes, so some samples may "
                "have voted for no class. Pass `num_samples`: leaving those out would overstate."
            )
        if num_samples is None:
            num_samples = voted
        if np.any(voted > np.asarray(num_samples)):
            raise ValueError("The `counts` of an input must not exceed `num_samples`.")
    total = votes.sum(1) if num_samples is None else as_counts("num_samples", num_samples)
    return _radius(votes, as_labels(labels), total, noise, level, int(k))


def top_k_level(noise: Noise, k: int, alpha: float) -> float:
    """Checks the options, and returns the level of each of the `k + 1` bounds.

    The `k` most probable rivals are fixed classes, whatever the votes. If their bounds hold, the
    `i`-th of them is no more probable than any of the first `i`, one of which has at most the
    `i`-th largest count. So the `k` largest counts bound them in order, and no other matters.
    """
    check_gaussian(noise, "top-k certificates")
    bounds = check_count("k", k) + 1
    return check_alpha(alpha, 1 / bounds) / bounds


def check_k(k: int, num_classes: int) -> None:
    """Refuses a `k` for which there is nothing to certify."""
    if k >= num_classes:
        raise ValueError(
            f"`k` must be below the number of classes, {num_classes}: every label is always among "
            f"the top {k}."
        )


@jax.jit
def top_k_score(own: jax.Array, rivals: jax.Array, total: jax.Array, level: float) -> jax.Array:
    """The largest shift, in sigmas, that leaves the label ahead of one of its strongest rivals.

    For each `t`, the weakest of the `k` rivals has at most the mean probability of the weakest `t`,
    and the shift bound limits their sum. The margin in each binomial bound is also larger than the
    rounding here.

    Args:
        own: The label's votes, as `[inputs]`.
        rivals: The `k` largest other counts, in any order, as `[inputs, k]`.
    """
    total = jnp.broadcast_to(total, own.shape)[:, None]
    # An upper bound on a rival is a lower bound on all the rest. The weakest rival comes first.
    scores = lower_score(jnp.hstack([own[:, None], total - jnp.sort(rivals, 1)]), total, level)
    own_score, rest_scores = jnp.split(jnp.clip(scores, -_FURTHEST, _FURTHEST), [1], axis=1)
    sums = jnp.cumsum(normal_cdf(-rest_scores), 1)
    # Together, the rivals have no more than the label leaves.
    sum_scores = jnp.minimum(jnp.where(sums < 1, normal_score(sums), jnp.inf), -own_score)
    group_sizes = jnp.arange(1, rivals.shape[1] + 1, dtype=jnp.float32)[None]

    def try_step(_: int, search: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        shift, step = search
        shifted_sums = sum_scores + shift + step
        mean_scores = normal_score(divide(normal_cdf(shifted_sums), group_sizes))
        # For one rival, going through a probability near 1 would lose digits.
        weakest = jnp.where(group_sizes > 1, mean_scores, shifted_sums)
        still_leads = (own_score - (shift + step) > weakest).any(1, keepdims=True)
        return jnp.where(still_leads, shift + step, shift), step / 2

    start = (jnp.zeros_like(own_score), jnp.float32(_FIRST_STEP))
    shift, _ = jax.lax.fori_loop(0, _NUM_STEPS, try_step, start)
    return jnp.where(jnp.isnan(scores).any(1), jnp.nan, jnp.where(own > 0, shift[:, 0], 0))


@dataclasses.dataclass(frozen=True)
class _TopK(Question[Certificate]):
    """The class is given, so no samples select one."""

    labels: jax.Array | np.ndarray
    level: float
    k: int = static_field()

    def check_output(self, shape: tuple[int, ...], noise: Noise) -> None:
        check_k(self.k, shape[0])
        check_labels(self.labels, len(self.labels), shape[0])

    def answer(
        self, noise: Noise, shape: Shape, findings: Findings, faults: jax.Array
    ) -> Certificate:
        own, rivals = _split(findings.totals, self.labels, self.k)
        total = jnp.broadcast_to(self.stretches.total.astype(jnp.int32), own.shape)
        score = top_k_score(own, rivals, total, self.level)
        return make_certificate(
            noise,
            shape,
            candidate=jnp.asarray(self.labels),
            score=jnp.where(score > 0, score, 0),  # A NaN becomes 0 too.
            count=own,
            runner_up_count=rivals[:, 0],
            num_samples=total,
            votes=findings.totals,
            faults=first_reason(faults, (own < 0, Reason.BAD_ARGUMENT)),
        )


@functools.partial(jax.jit, static_argnums=5)
def _radius(
    votes: jax.Array, labels: jax.Array, total: jax.Array, noise: Noise, level: float, k: int
) -> jax.Array:
    void = total - votes.sum(1, dtype=jnp.int32)  # The samples that voted for no class.
    # Float32 cannot overflow here. It finds the sums that int32 has wrapped round.
    possible = (votes >= 0).all(1) & (void >= 0) & (votes.astype(jnp.float32).sum(1) <= 2.0**31)
    own, rivals = _split(jnp.hstack([votes, void[:, None]]), labels, k)
    return jnp.where(possible, noise.radius(top_k_score(own, rivals, total, level)), jnp.nan)


def _split(votes: jax.Array, labels: ArrayLike, k: int) -> tuple[jax.Array, jax.Array]:
    """The label's votes, or -1 if it is no class, and the `k` largest others, those of NaN too."""
    is_label = jax.nn.one_hot(labels, votes.shape[1] - 1, dtype=bool)
    is_label = jnp.pad(is_label, [(0, 0), (0, 1)])  # No label names the column of NaN.
    rivals, _ = jax.lax.top_k(jnp.where(is_label, 0, votes), k)
    return jnp.where(is_label, votes, -1).max(1), rivals
