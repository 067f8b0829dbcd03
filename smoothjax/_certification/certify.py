"""Certification by Monte Carlo."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from smoothjax._bounds.binomial import check_alpha, check_enough_samples
from smoothjax._certification.certificate import Certificate, make_certificate
from smoothjax._certification.statistics import describe_shortfall, score_from_counts
from smoothjax._certification.stopping import Stop, StopAtRadii, hopeful_misses, plan_looks
from smoothjax._noise.base import Noise, Shape, check_noise
from smoothjax._planning.asking import ask
from smoothjax._program.modules import Model
from smoothjax._pytree import static_field
from smoothjax._sampling.keys import Phase
from smoothjax._sampling.question import Counts, Findings, Question, Start, Stretches
from smoothjax._sampling.tally import Votes
from smoothjax._validation import Context, check_count, is_traced, warn


def certify(
    key: jax.Array,
    model: Model,
    inputs: ArrayLike,
    noise: Noise,
    *,
    context: Context = None,
    num_samples: int = 100_000,
    num_selection_samples: int = 100,
    alpha: float = 0.001,
    bound: Literal["one_vs_rest", "runner_up"] = "one_vs_rest",
    stop: Stop | None = None,
    batch_size: int | None = None,
    share_noise: bool = False,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> Certificate:
    """Predicts with the smoothed classifier, and certifies a radius (Cohen et al., 2019).

    A *sample* is one noisy copy of an input, and it votes for the class that the model gives it. A
    few *selection samples* choose a class for each input. Many fresh *estimation samples* then
    bound the probability of that class. The call is compiled, stops at Ctrl-C, and works under
    `jax.jit` and `jax.vmap`. New weights, noise scales and inputs of the same shapes reuse the
    compiled code.

    `jax.grad` of the radius estimates, without bias, the gradient of its expected value in the
    inputs and in the noise. That runs the model forwards once more, and needs no gradient of it.
    Certify whatever you have optimised again, with another key.

    Guarantee:
        For each input, with probability at least `1 - alpha`, the call abstains, or the smoothed
        classifier returns `prediction` everywhere strictly within `radius`. The statistics round
        to the safe side. A row of logits with a NaN votes for no class. An input that is not
        finite gets an abstention. So does a bad argument whose value is hidden by a JAX
        transformation, and so cannot raise an error. The certificate is for the model at the
        precision that it ran in, and a change of the context is not covered.

    Args:
        key: One key, or one for each input.
        model: A function from `[batch, ...]` to logits `[batch, classes]` that treats rows
            independently. An NNX module runs as a copy in evaluation mode. For Linen, pass
            `jax.tree_util.Partial(net.apply, variables)`.
        inputs: Floating-point inputs with a leading batch axis. Noise is added to them as they
            are, so preprocessing belongs inside the model. With `Ablation`, they may be integers.
        noise: The noise family, such as `Gaussian(0.5)`.
        context: Data of each input that gets no noise, such as an attention mask: an array, or a
            pytree of arrays, with a row for each input. The model is then called as
            `model(noisy, context_rows)`, where each row has the context of its own input.
        num_samples: The estimation samples for each input. With `stop`, the upper limit.
        num_selection_samples: The samples that choose the class.
        alpha: The probability of a wrong certificate, from 1e-12 to 0.1.
        bound: `"one_vs_rest"` bounds the top class alone. `"runner_up"` also bounds the second,
            which certifies more where the other votes are spread over several classes.
        stop: `StopAtRadii` or `StopWithin`, to stop early with the same guarantee.
        batch_size: The most rows in one model call, on each device. It sets the memory used, and
            does not change the noise. By default it is chosen from the model and the backend.
        share_noise: Draws each noise sample once for all inputs, which is faster for small
            models. Each input keeps its own guarantee, but failures become correlated: many
            certificates can be wrong together.
        mesh: Devices to split the samples between. The noise is the same as on one device. By
            default, the mesh that the weights or the inputs are on, or that `jax.set_mesh` set.
        progress: Whether to show a progress bar. There is none under a JAX transformation.

    Examples:
        The input is at distance 1 from this model's boundary.

        >>> model = lambda x: jnp.stack([x[:, 0], -x[:, 0]], axis=-1)
        >>> cert = sj.certify(jax.random.key(0), model, jnp.array([[1.0, 0.0]]), sj.Gaussian(0.5))
        >>> print(cert.prediction, (0.97 < cert.radius) & (cert.radius <= 1))
        [0] [ True]
    """
    question = certification(noise, num_samples, num_selection_samples, alpha, bound, stop)
    return ask(
        question, key, model, inputs, noise, context=context,
        batch_size=batch_size, share_noise=share_noise, mesh=mesh, progress=progress,
    )  # fmt: skip


def certification(
    noise: Noise,
    num_samples: int,
    num_selection_samples: int,
    alpha: float,
    bound: str,
    stop: Stop | None,
) -> Question[Certificate]:
    """Checks the options of `certify`, and plans its looks."""
    num_samples = check_count("num_samples", num_samples)
    num_selection_samples = check_count("num_selection_samples", num_selection_samples)
    if bound not in ("one_vs_rest", "runner_up"):
        raise ValueError(f'`bound` must be "one_vs_rest" or "runner_up", not {bound!r}.')
    runner_up = bound == "runner_up"
    looks, shares = plan_looks(num_samples, stop)
    sides = 2 if runner_up else 1
    alpha = check_alpha(alpha, min(shares) / sides)
    check_enough_samples(num_samples, alpha * shares[-1] / sides)
    check_noise(noise)
    if runner_up:  # A family without a proof for it raises.
        jax.eval_shape(lambda z: noise.score_from_bounds(z, z), np.zeros(1, np.float32))
    if isinstance(stop, StopAtRadii) and not is_traced(stop, noise):
        largest = float(np.max(stop.radii))
        if reason := describe_shortfall(largest, num_samples, noise, alpha * shares[-1], runner_up):
            warn(reason)
    stretches = Stretches.of(Phase.ESTIMATE, looks, num_selection_samples)
    levels = alpha * np.array([shares[0], *shares], np.float32)
    return _Certification(stretches, Votes(), levels, stop, runner_up)


class _Notes(NamedTuple):
    """What is known of each input besides its votes."""

    candidate: Counts
    used: Counts
    score: jax.Array | np.ndarray  # The best of all looks so far, and 0 at least.
    best_look: Counts  # The votes, the rival's votes and the samples behind that score.
    selection: Counts  # The votes of the selection samples.
    label: Counts  # One more than the true class, or 0 if that is not known.


@dataclasses.dataclass(frozen=True)
class _Certification(Question[Certificate]):
    """Stretch 0 selects a class. Each later one ends in a look, at its entry of `levels`."""

    levels: jax.Array | np.ndarray
    stop: Stop | None
    runner_up: bool = static_field()

    def notes(self, size: int, totals: tuple[int, ...]) -> _Notes:
        zeros = np.zeros(size, np.int32)
        look, votes = np.zeros((size, 3), np.int32), np.zeros((size, *totals), np.int32)
        return _Notes(zeros, zeros, zeros.astype(np.float32), look, votes, zeros)

    def look(
        self, noise: Noise, findings: Findings, stretch: jax.Array
    ) -> tuple[Findings, jax.Array]:
        (votes, notes), selects = findings, stretch == 0
        looks = jnp.asarray(self.stretches.ends - self.stretches.selection).astype(jnp.int32)
        used, level = (jnp.take(x, stretch, mode="clip") for x in (looks, jnp.asarray(self.levels)))
        top, rival = top_and_rival(votes, notes.candidate)
        cases = [(top, used, rival, level)]
        if self.stop is not None:  # What all the samples might certify, in the same computation.
            total, seen = looks[-1], jnp.maximum(used, 1)[None]
            misses, rivals = hopeful_misses(jnp.stack([used - top, rival]), seen, total)
            cases.append((total - misses, total, jnp.minimum(rivals, misses), self.levels[-1]))
        tops, totals, rivals, levels = (
            jnp.stack(jnp.broadcast_arrays(*column)) for column in zip(*cases, strict=True)
        )
        z = score_from_counts(tops, totals, rivals if self.runner_up else None, noise, levels)
        z = jnp.where((z > 0) & ~selects[None], z, 0).astype(jnp.float32)
        best, goes_on = jnp.maximum(notes.score, z[0]), jnp.ones_like(selects)
        if self.stop is not None:
            radius, other = noise.radius(best), notes.label != notes.candidate + 1
            wrong = (best > 0) & (radius > 0) & (notes.label > 0) & other
            goes_on = selects | (self.stop._continues(radius, noise.radius(z[1])) & ~wrong)
        candidate = jnp.where(selects, votes[:, :-1].argmax(1).astype(jnp.int32), notes.candidate)
        selection = jnp.where(selects[:, None], votes, notes.selection)
        # The votes that chose the class must not count towards its bound.
        votes = jnp.where(selects[:, None], 0, votes)
        look = jnp.stack([top, rival, used], axis=1)
        look = jnp.where((z[0] >= notes.score)[:, None], look, notes.best_look)
        return Findings(votes, _Notes(candidate, used, best, look, selection, notes.label)), goes_on

    def answer(
        self, noise: Noise, shape: Shape, findings: Findings, faults: jax.Array
    ) -> Certificate:
        votes, (candidate, used, score, *_) = findings
        top, rival = top_and_rival(votes, candidate)
        return make_certificate(noise, shape, candidate, score, top, rival, used, votes, faults)

    def slopes(self, noise: Noise, findings: Findings, cotangent: Certificate) -> jax.Array:
        """Each sample's slope is the radius, less what it would be had that sample voted right.

        The second term does not depend on the sample, and a score has the mean 0. So taking it off
        adds no bias, and leaves a slope only for the samples that missed.
        """
        if self.stop is not None or self.runner_up:
            raise TypeError(
                "The radius has no gradient with early stopping or the runner-up bound. Leave out "
                "`stop` and `bound`."
            )
        return cotangent.radius[:, None, None] * _missed_gains(noise, findings, self.levels[-1])


@jax.jit
def _missed_gains(noise: Noise, findings: Findings, level: jax.Array) -> jax.Array:
    (votes, notes), columns = findings, jnp.arange(findings.totals.shape[1])[None]
    top, leader = top_and_rival(votes, notes.candidate)[0], votes[:, :-1].argmax(1)
    counts = jnp.stack([top, jnp.minimum(top + 1, notes.used), votes[:, :-1].max(1)])
    z = score_from_counts(counts, notes.used[None], None, noise, level)
    radius, one_more, leaders = (jnp.where(x > 0, noise.radius(jnp.maximum(x, 0)), 0) for x in z)
    estimation = jnp.where(columns == notes.candidate[:, None], 0, (radius - one_more)[:, None])
    # Only the leader of the estimation can have a radius. If another class was selected, one more
    # selection sample for the leader may have changed that.
    chosen, own = jnp.take_along_axis(notes.selection, leader[:, None], 1), leader[:, None]
    needed = notes.selection + (columns < own).astype(jnp.int32)  # Ties go to the lower class.
    needed = jnp.where((columns == own) | (columns == columns.size - 1), 0, needed)
    first, second = jnp.split(jax.lax.top_k(needed, 2)[0], 2, axis=1)
    # The sample's own class loses its vote, which matters if that class alone needs the most.
    most = jnp.where((needed == first) & (first > second), first - 1, first)
    decides = (chosen < first) & (chosen + 1 >= most) & (columns != own)
    return jnp.stack([jnp.where(decides, -leaders[:, None], 0), estimation], axis=1)


def continued(
    question: Question, candidate: np.ndarray, votes: np.ndarray, labels: np.ndarray
) -> Start:
    """Where inputs go on that have these classes and votes from a smaller fixed-size run.

    An input without votes starts at the beginning. With early stopping, one that is certified as
    another class than its label gets no more samples.
    """
    used = votes.sum(1)
    begun, notes = used > 0, question.notes(len(votes), votes.shape[1:])
    position = np.where(begun, used + question.stretches.selection, 0)
    notes = notes._replace(candidate=candidate, label=labels + 1)
    return Start(begun, position, Findings._make([votes, notes]))


def top_and_rival(votes: jax.Array, candidate: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The votes for the candidate, and the most in any other column, that of NaN included."""
    chosen = jax.nn.one_hot(candidate, votes.shape[1], dtype=bool)
    return jnp.where(chosen, votes, 0).max(1), jnp.where(chosen, 0, votes).max(1)
