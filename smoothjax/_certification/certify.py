"""Certification by Monte Carlo.

`certify` asks the engine a question whose first stretch of samples selects a class. Each later
stretch ends in a look, which bounds that class's probability from all the votes since the
selection, and asks any rule for stopping whether to go on. The answer is the best bound of any
look. Without a rule there is just one look, and the radius then has a gradient.
"""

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
from smoothjax._sampling.tally import Votes, leading_class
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

    The radius can be differentiated with respect to the inputs and the noise. `jax.grad` gives an
    unbiased estimate of the gradient of the expected radius. It runs the samples once more, and
    needs no gradient of the model. Certify whatever you have optimised again, with another key.

    Guarantee:
        For each input, with probability at least `1 - alpha`, the call abstains, or the smoothed
        classifier returns `prediction` everywhere strictly within `radius`. The statistics round to
        the safe side. A row of logits with a NaN votes for no class. An input that is not finite
        gets an abstention. Under a JAX transformation, a bad argument may be unable to raise an
        error, and then gives an abstention too. The certificate is for the model at the precision
        that it ran in, and a change of the context is not covered.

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
        reason = describe_shortfall(largest, num_samples, noise, alpha * shares[-1], runner_up)
        if reason:
            warn(reason)
    stretches = Stretches.of(Phase.ESTIMATE, looks, num_selection_samples)
    # The selection ends in no look, so its level is only a filler.
    levels = alpha * np.array([shares[0], *shares], np.float32)
    return _Certification(stretches, Votes(), levels, stop, runner_up)


class _Notes(NamedTuple):
    """What is known of each input besides its votes."""

    candidate: Counts
    used: Counts  # The estimation samples so far.
    score: jax.Array | np.ndarray  # The best of all looks so far, and 0 at least.
    best_look: Counts  # The votes, the rival's votes and the samples behind that score.
    selection: Counts  # The votes of the selection samples.
    label: Counts  # One more than the true class, or 0 if that is not known.


class _Evidence(NamedTuple):
    """What one bound is computed from."""

    top: jax.Array
    total: jax.Array
    rival: jax.Array
    level: jax.Array


@dataclasses.dataclass(frozen=True)
class _Certification(Question[Certificate]):
    """Stretch 0 selects a class. Each later one ends in a look, at its entry of `levels`."""

    levels: jax.Array | np.ndarray
    stop: Stop | None
    runner_up: bool = static_field()

    def notes(self, size: int, totals: tuple[int, ...]) -> _Notes:
        zeros = np.zeros(size, np.int32)
        return _Notes(
            candidate=zeros,
            used=zeros,
            score=np.zeros(size, np.float32),
            best_look=np.zeros((size, 3), np.int32),
            selection=np.zeros((size, *totals), np.int32),
            label=zeros,
        )

    def look(
        self, noise: Noise, findings: Findings, stretch: jax.Array
    ) -> tuple[Findings, jax.Array]:
        votes, notes = findings
        selects = stretch == 0
        looks = jnp.asarray(self.stretches.looks).astype(jnp.int32)
        used = jnp.take(looks, stretch, mode="clip")
        level = jnp.take(jnp.asarray(self.levels), stretch, mode="clip")
        top, rival = top_and_rival(votes, notes.candidate)
        now = _Evidence(top, used, rival, level)

        if self.stop is None:
            (score,) = self._scores(noise, [now], selects)
            best = jnp.maximum(notes.score, score)
            goes_on = jnp.ones_like(selects)
        else:
            score, hoped_for = self._scores(noise, [now, self._hopeful(now, looks[-1])], selects)
            best = jnp.maximum(notes.score, score)
            radius = noise.radius(best)
            # An input that is certified as another class than its label gains nothing from more.
            is_other_class = (notes.label > 0) & (notes.label != notes.candidate + 1)
            is_wrong = (best > 0) & (radius > 0) & is_other_class
            continues = self.stop._continues(radius, noise.radius(hoped_for))
            goes_on = selects | (continues & ~is_wrong)

        this_look = jnp.stack([top, rival, used], axis=1)
        notes = _Notes(
            candidate=jnp.where(selects, leading_class(votes), notes.candidate),
            used=used,
            score=best,
            best_look=jnp.where((score >= notes.score)[:, None], this_look, notes.best_look),
            selection=jnp.where(selects[:, None], votes, notes.selection),
            label=notes.label,
        )
        # The votes that chose the class must not count towards its bound.
        return Findings(jnp.where(selects[:, None], 0, votes), notes), goes_on

    def _hopeful(self, now: _Evidence, total: jax.Array) -> _Evidence:
        """What all the samples would show, if those to come went well."""
        seen = jnp.maximum(now.total, 1)[None]
        misses, rivals = hopeful_misses(jnp.stack([now.total - now.top, now.rival]), seen, total)
        last_level = jnp.asarray(self.levels[-1])
        return _Evidence(total - misses, total, jnp.minimum(rivals, misses), last_level)

    def _scores(self, noise: Noise, cases: list[_Evidence], selects: jax.Array) -> jax.Array:
        """The score of each case, or 0 if it certifies nothing, as `[cases, inputs]`.

        The cases are stacked, so that the long computation of the bound is compiled once.
        """
        stacked = jax.tree.map(lambda *parts: jnp.stack(jnp.broadcast_arrays(*parts)), *cases)
        rival = stacked.rival if self.runner_up else None
        scores = score_from_counts(stacked.top, stacked.total, rival, noise, stacked.level)
        return jnp.where((scores > 0) & ~selects[None], scores, 0).astype(jnp.float32)

    def answer(
        self, noise: Noise, shape: Shape, findings: Findings, faults: jax.Array
    ) -> Certificate:
        votes, notes = findings
        top, rival = top_and_rival(votes, notes.candidate)
        return make_certificate(
            noise,
            shape,
            candidate=notes.candidate,
            score=notes.score,
            count=top,
            runner_up_count=rival,
            num_samples=notes.used,
            votes=votes,
            faults=faults,
        )

    def slopes(self, noise: Noise, findings: Findings, cotangent: Certificate) -> jax.Array:
        """Each sample's slope is the radius, less what it would be had that sample voted right.

        The second term does not depend on the sample, and the gradient of a log density has the
        mean 0. So taking it off adds no bias, and leaves a slope only for the samples that missed.
        """
        if self.stop is not None or self.runner_up:
            raise TypeError(
                "The radius has no gradient with early stopping or the runner-up bound. Leave out "
                "`stop` and `bound`."
            )
        return cotangent.radius[:, None, None] * _missed_gains(noise, findings, self.levels[-1])


@jax.jit
def _missed_gains(noise: Noise, findings: Findings, level: jax.Array) -> jax.Array:
    """Minus the radius that a sample has cost, by its vote, as `[inputs, 2, classes + 1]`.

    The second axis is for a selection sample and for an estimation sample.
    """
    votes, notes = findings
    columns = jnp.arange(votes.shape[1])[None]
    top, _ = top_and_rival(votes, notes.candidate)
    counts = jnp.stack([top, jnp.minimum(top + 1, notes.used), votes[:, :-1].max(1)])
    scores = score_from_counts(counts, notes.used[None], None, noise, level)
    radius, with_one_more, of_leader = (
        jnp.where(score > 0, noise.radius(jnp.maximum(score, 0)), 0) for score in scores
    )
    is_candidate = columns == notes.candidate[:, None]
    estimation = jnp.where(is_candidate, 0, (radius - with_one_more)[:, None])
    # Only the leader of the estimation can have a radius. If another class was selected, one more
    # selection sample for the leader may have changed that.
    decides = _would_select(notes.selection, leading_class(votes)[:, None])
    selection = jnp.where(decides, -of_leader[:, None], 0)
    return jnp.stack([selection, estimation], axis=1)


def _would_select(selection: jax.Array, leader: jax.Array) -> jax.Array:
    """Whether moving one selection vote from a column to the leader would newly select it."""
    columns = jnp.arange(selection.shape[1])[None]
    leader_votes = jnp.take_along_axis(selection, leader, 1)
    # The votes with which the leader would beat each class. Ties go to the lower class.
    needed = selection + (columns < leader).astype(jnp.int32)
    is_no_rival = (columns == leader) | (columns == columns.size - 1)
    needed = jnp.where(is_no_rival, 0, needed)
    largest_two, _ = jax.lax.top_k(needed, 2)
    most, second_most = jnp.split(largest_two, 2, axis=1)
    # The sample's own class loses its vote, which matters if that class alone needs the most.
    needed_after = jnp.where((needed == most) & (most > second_most), most - 1, most)
    return (leader_votes < most) & (leader_votes + 1 >= needed_after) & (columns != leader)


def continued(
    question: Question, candidate: np.ndarray, votes: np.ndarray, labels: np.ndarray
) -> Start:
    """Where inputs go on that have these classes and votes from a smaller fixed-size run.

    An input without votes starts at the beginning. With early stopping, one that is certified as
    another class than its label gets no more samples.
    """
    used = votes.sum(1)
    begun = used > 0
    notes = question.notes(len(votes), votes.shape[1:])
    position = np.where(begun, used + question.stretches.selection, 0)
    notes = notes._replace(candidate=candidate, label=labels + 1)
    return Start(begun, position, Findings._make([votes, notes]))


def top_and_rival(votes: jax.Array, candidate: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The votes for the candidate, and the most in any other column, that of NaN included."""
    chosen = jax.nn.one_hot(candidate, votes.shape[1], dtype=bool)
    return jnp.where(chosen, votes, 0).max(1), jnp.where(chosen, 0, votes).max(1)
