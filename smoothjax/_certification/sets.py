"""Conformal sets that keep their coverage under attack.

A class's *conformity* is its log-softmax on one noisy copy of the input. Calibration finds a
threshold that few true labels fall below, and a set holds the classes that reach it. A calibration
also keeps a few *witnesses*, inputs with their logits, by which it can tell another model.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from smoothjax._bounds.binomial import MARGIN
from smoothjax._bounds.elementary import divide, normal_cdf
from smoothjax._data.matching import in_model_order
from smoothjax._guards.rounding import gap
from smoothjax._guards.rows import Rows
from smoothjax._noise.base import Noise, Shape
from smoothjax._noise.by_feature import smallest_scale
from smoothjax._noise.gaussian import check_gaussian
from smoothjax._planning.asking import ask
from smoothjax._program.modules import Model
from smoothjax._pytree import Pytree, static_field
from smoothjax._sampling.keys import Phase, as_key, bound_to, input_keys
from smoothjax._sampling.question import Findings, Question, Stretches
from smoothjax._sampling.tally import Outputs, Votes
from smoothjax._validation import (
    Context,
    as_labels,
    check_context,
    check_inputs,
    check_labels,
    check_radius,
    is_traced,
)

# The threshold is lowered by this, relative to its size and 1. A class that ties with it must not
# drop out of its set because another program rounded it differently.
_TIES = 2.0**-14
_WITNESSES = 32  # The inputs by which a calibration knows its model.
_ANOTHER_DEVICE = 2.0**-6  # The gap that may be rounding. One witness may exceed it, at a jump.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Calibration(Pytree):
    """What `calibrate_sets` returns, and `predict_sets` needs. It is a pytree.

    It keeps 32 of the calibration inputs and their logits under noise, so that `predict_sets` can
    refuse another model.

    Attributes:
        threshold: A set holds the classes whose log-softmax is at least this.
        noise: The noise of the calibration, which predictions use too.
        radius: The l2 radius within which the coverage holds.
        coverage: The probability that a set holds the label.
        num_classes: The number of the model's logits.
    """

    threshold: jax.Array
    noise: Noise
    radius: ArrayLike
    coverage: float = static_field()
    num_classes: int = static_field()
    _inputs: jax.Array
    _context: Context
    _logits: jax.Array


def calibrate_sets(
    key: jax.Array,
    model: Model,
    inputs: ArrayLike,
    labels: ArrayLike,
    noise: Noise,
    *,
    radius: ArrayLike,
    coverage: float = 0.9,
    context: Context = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> Calibration:
    """Finds the threshold for sets that hold the label under attack (Zargarbashi et al., 2025).

    It runs one noisy copy of each input, and chooses a threshold that the label passes often
    enough, as in split conformal prediction. An attack can lower that share, by at most what
    `gaussian_shift_bound` allows. So the threshold aims higher, to leave `coverage` at `radius`. If
    the inputs are too few for that, the error says how many are needed. Other arguments are those
    of `certify`.

    Guarantee:
        A set from `predict_sets` holds the label with probability at least `coverage`, after any
        perturbation within `radius` that does not depend on the keys. The probability is an average
        over the calibration, the noise and the input: it is no promise about one input. The
        calibration inputs must be clean, drawn like the later ones, and unseen in training. The
        threshold rounds down. A row with a NaN, or an input that is not finite, counts as a miss.
        Where a traced radius or noise would have been an error, every set holds every class.

    Args:
        labels: The true classes.
        noise: A `Gaussian`. A sigma of about twice the radius or more keeps the sets small.
        radius: The l2 radius, a scalar. At 0, these are plain conformal sets of the noisy model.
        coverage: The probability that a set is to hold the label.

    Examples:
        >>> model, key = lambda x: jnp.hstack([-x, x]), jax.random.key(0)
        >>> x, labels = jnp.tile(jnp.array([[-3.0], [3.0]]), (100, 1)), jnp.arange(200) % 2
        >>> calibration = sj.calibrate_sets(key, model, x, labels, sj.Gaussian(0.5), radius=0.25)
        >>> print(sj.predict_sets(key, model, jnp.array([[4.0]]), calibration))
        [[False  True]]
    """
    check_gaussian(noise, "conformal sets")
    if not 0 < coverage < 1:
        raise ValueError(f"`coverage` must be strictly between 0 and 1, not {coverage}.")
    as_given = in_model_order(model, inputs)
    inputs = check_inputs(as_given)
    radius = check_radius(radius)
    check_labels(labels, len(inputs))
    score = NormalDist().inv_cdf(coverage)
    if not is_traced(radius, noise):
        with jax.ensure_compile_time_eval():
            _check_enough(len(inputs), float(_miss_rate(score, radius, noise)), coverage, radius)

    sample = functools.partial(ask, noise=noise, batch_size=batch_size, mesh=mesh)
    one_sample = Stretches.of(Phase.CALIBRATE, [1])
    question = _Threshold(one_sample, _Logits(1), as_labels(labels), radius, score)
    threshold = sample(question, key, model, as_given, context=context, progress=progress)

    spaced = np.linspace(0, len(inputs) - 1, _WITNESSES).astype(np.int32)
    rows = Rows(inputs, check_context(context, len(inputs)))
    kept = jax.tree.map(jnp.asarray, rows.at(spaced))
    logits = _witnessed(sample, model, kept)
    return Calibration(
        threshold=threshold,
        noise=noise,
        radius=radius,
        coverage=float(coverage),
        num_classes=logits.shape[1],
        _inputs=kept.inputs,
        _context=kept.context,
        _logits=logits,
    )


def predict_sets(
    key: jax.Array,
    model: Model,
    inputs: ArrayLike,
    calibration: Calibration,
    *,
    context: Context = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> jax.Array:
    """A set of classes for each input, as booleans `[inputs, classes]`, from one noisy copy each.

    The noise of an input follows from the key and from the input's values, so a service may pass
    the same key in every call. Other arguments are those of `certify`.

    Guarantee:
        That of `calibrate_sets`, while an attacker can neither read the key nor try inputs under
        it. Each call also runs 32 of the calibration inputs. If the log-softmax of two of them has
        moved by over 1.6%, the model has changed, and is refused. Under a JAX transformation, every
        set then holds every class instead. A row with a NaN, or an input that is not finite, also
        gets every class. A set may also be empty.
    """
    if not isinstance(calibration, Calibration):
        raise TypeError(f"`calibration` must come from `calibrate_sets`, not {calibration!r:.80}.")
    as_given = in_model_order(model, inputs)
    inputs = check_inputs(as_given)
    sample = functools.partial(ask, noise=calibration.noise, batch_size=batch_size, mesh=mesh)
    keys = bound_to(input_keys(key, len(inputs)), inputs)
    one_sample = Stretches.of(Phase.SETS, [1])
    question = _Sets(one_sample, _Logits(1), calibration.threshold, calibration.num_classes)
    sets = sample(question, as_key(keys), model, as_given, context=context, progress=progress)

    logits = _witnessed(sample, model, Rows(calibration._inputs, calibration._context))
    changed = _differ(calibration._logits, logits)
    if not is_traced(changed) and changed:
        raise ValueError(
            "`model` gives other logits than the model of `calibration`, so its sets would not "
            "have the coverage. Call `calibrate_sets` again with this model."
        )
    return sets | changed


def _witnessed(sample: Callable[..., jax.Array], model: Model, rows: Rows) -> jax.Array:
    """The logits on a noisy copy of each row. The noise is always the same."""
    question = _Witnesses(Stretches.of(Phase.PROBE, [1]), _Logits(1))
    key = jax.random.key(0)
    return sample(question, key, model, rows.inputs, context=rows.context, progress=False)


@jax.jit
def _differ(before: jax.Array, now: jax.Array) -> jax.Array:
    """Whether more than one witness has moved further than rounding explains."""
    gaps = gap(jax.nn.log_softmax(before), jax.nn.log_softmax(now))
    return (gaps > _ANOTHER_DEVICE).sum() > 1


@dataclasses.dataclass(frozen=True)
class _Logits(Outputs):
    """Outputs that are kept whole, and must be a classifier's."""

    def check(self, shape: tuple[int, ...], rows: int) -> None:
        Votes().check(shape, rows)


@dataclasses.dataclass(frozen=True)
class _Witnesses(Question[jax.Array]):
    """The logits of each input's one copy."""

    def answer(
        self, noise: Noise, shape: Shape, findings: Findings, faults: jax.Array
    ) -> jax.Array:
        return findings.totals[:, 0]


@dataclasses.dataclass(frozen=True)
class _Threshold(Question[jax.Array]):
    """The threshold on the conformity, for the coverage Phi(score)."""

    labels: jax.Array | np.ndarray
    radius: ArrayLike
    score: float

    def check_output(self, shape: tuple[int, ...], noise: Noise) -> None:
        check_labels(self.labels, len(self.labels), shape[0])

    def answer(
        self, noise: Noise, shape: Shape, findings: Findings, faults: jax.Array
    ) -> jax.Array:
        conformity, is_known = _conformity(findings, faults)
        is_label = jax.nn.one_hot(self.labels, conformity.shape[1], dtype=bool)
        of_labels = jnp.where(is_label & is_known, conformity, -jnp.inf).max(1)
        # A new value is below the j-th smallest of n with probability at most j / (n + 1).
        rank = (len(of_labels) + 1) * _miss_rate(self.score, self.radius, noise)
        is_possible = (rank >= 1) & (jnp.asarray(self.radius) >= 0)
        rank = jnp.where(is_possible, rank, 0).astype(jnp.int32)
        # At rank 0 stands a threshold that lets every class in.
        ordered = jnp.sort(jnp.concatenate([jnp.full(1, -jnp.inf, of_labels.dtype), of_labels]))
        threshold = jnp.take(ordered, rank, mode="clip")
        return threshold - _TIES * (1 + jnp.abs(threshold))


@dataclasses.dataclass(frozen=True)
class _Sets(Question[jax.Array]):
    """A class is left out only if it is known to fall below the threshold."""

    threshold: jax.Array
    num_classes: int = static_field()

    def check_output(self, shape: tuple[int, ...], noise: Noise) -> None:
        if shape[0] != self.num_classes:
            raise ValueError(
                f"`calibration` is of a model with {self.num_classes} classes, but `model` has "
                f"{shape[0]}. Calibrate the model that predicts."
            )

    def answer(
        self, noise: Noise, shape: Shape, findings: Findings, faults: jax.Array
    ) -> jax.Array:
        conformity, is_known = _conformity(findings, faults)
        return ~(is_known & (conformity < jnp.asarray(self.threshold, conformity.dtype)))


def _conformity(findings: Findings, faults: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The log-softmax of each input's copy, and a column that says where it means something."""
    logits = findings.totals[:, 0]
    conformity = jax.nn.log_softmax(logits)
    has_nan = (jnp.isnan(logits) | jnp.isnan(conformity)).any(1)
    return conformity, ((faults == 0) & ~has_nan)[:, None]


@jax.jit
def _miss_rate(score: float, radius: ArrayLike, noise: Noise) -> jax.Array:
    """The share of clean labels that the sets may miss. Rounds down."""
    shifted = jnp.float32(score) + divide(radius, smallest_scale(noise)) + MARGIN
    return normal_cdf(-shifted.astype(jnp.float32)) * (1 - 1e-6)


def _check_enough(size: int, miss_rate: float, coverage: float, radius: ArrayLike) -> None:
    if (size + 1) * miss_rate < 1:
        needed = f"{math.ceil(1 / miss_rate) - 1:,}" if miss_rate > 1e-12 else "a trillion"
        raise ValueError(
            f"A coverage of {coverage} at the radius {radius:g} needs at least {needed} "
            f"calibration inputs, but there are {size:,}. Add inputs, or raise sigma."
        )
