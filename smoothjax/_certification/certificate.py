"""The result of certification.

Beside each radius, a `Certificate` keeps the score and the noise that it came from. From those, the
noise family can give the radius in another norm, or test a perturbation against the whole region.
`allowances.py` explains the radius in sigmas, and what it allows each column of a table.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from smoothjax._bounds.elementary import divide, expm1, log
from smoothjax._certification.allowances import (
    allowances_in_words,
    check_has_sigmas,
    column_titles,
    has_unequal_sigmas,
    sigmas_per_radius,
)
from smoothjax._data.intake import columns_of
from smoothjax._data.titles import frame_titles
from smoothjax._derivatives import with_gradient_of, without_gradient
from smoothjax._display import counted, format_radius, preview_html, preview_text
from smoothjax._noise.base import Noise, Shape
from smoothjax._noise.by_feature import count_noisy, smallest_scale
from smoothjax._pytree import Pytree, static_field
from smoothjax._sampling.question import Reason, first_reason
from smoothjax._validation import (
    Numbers,
    as_float,
    as_labels,
    check_labels,
    check_norm,
    check_positive,
    is_traced,
)

ABSTAIN = -1
"""The prediction where the votes support no class."""

# These cover the rounding of a division, and of the steps after it together with that of `covers`.
_SIGMAS_MARGIN = 1 - 1e-6
_ALLOWANCE_MARGIN = 1 - 1e-5


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Certificate(Pytree):
    """Predictions with their certified radii: a pytree whose leaves have an entry for each input.

    Attributes:
        prediction: The class of the smoothed classifier, or `ABSTAIN`.
        radius: The prediction holds strictly within this distance. 0 for an abstention.
        count: The votes for the class that the selection samples chose.
        runner_up_count: The most votes of any other class. Samples whose logits have a NaN count as
            one more class.
        num_samples: The estimation samples used.
        reason: Why it abstained, as the number of a `Reason`. It is 0 where it did not.
        norm: The norm of `radius`: 2 for the Gaussian families, 1 for `Laplace` and `Uniform`,
            and 0 for `Ablation`.
    """

    prediction: jax.Array
    radius: jax.Array
    count: jax.Array
    runner_up_count: jax.Array
    num_samples: jax.Array
    reason: jax.Array
    norm: float = static_field()
    _score: jax.Array
    _noise: Noise
    _shape: Shape = static_field()

    def radius_in(self, norm: float) -> jax.Array:
        """The radius of the largest certified ball in the norm 1, 2 or `math.inf`."""
        if norm == self.norm:
            return self.radius
        check_norm(norm)
        radius = self._each(lambda noise, score: noise.radius_in(score, norm, self._shape))
        radius = jnp.where(self.prediction == ABSTAIN, 0, radius)
        if not is_traced(self.radius):
            return radius

        def ratio(noise: Noise, _: jax.Array) -> jax.Array:
            one = jnp.float32(1)
            return noise.radius_in(one, norm, self._shape) / noise.radius(one)

        # Only `self.radius` carries the gradient of the votes, and the two are in proportion.
        return with_gradient_of(radius, self.radius * self._each(ratio))

    def radius_in_sigmas(self) -> jax.Array:
        """The radius as a multiple of sigma, or of the scale of another family. It rounds down.

        With a sigma for each feature, the prediction holds for every `delta` whose
        `delta / sigma` is shorter than this, in `norm`. Unlike `radius`, it does not depend on the
        unit of any feature. A feature whose sigma is 0 may not change.
        """

        def in_sigmas(noise: Noise, _: jax.Array, radius: jax.Array) -> jax.Array:
            check_has_sigmas(noise)
            # A traced scale that is not valid is NaN, and every radius is then 0.
            return divide(radius, jnp.nan_to_num(smallest_scale(noise), nan=1)) * _SIGMAS_MARGIN

        return self._each(in_sigmas, self.radius)

    def allowances(self, *, at_once: bool = False) -> jax.Array:
        """How far each feature may move, up or down, in its own unit. It is shaped like the inputs.

        It is 0 for an abstention, and for a feature whose sigma is 0. A table's columns are in the
        order that the model takes them, which need not be that of your DataFrame.

        Guarantee:
            That of `certify`, for a move of less than the allowance. By default, only one feature
            may move: two that each use their whole allowance are not covered. It rounds down.
            With `QuantizedGaussian`, the move must stay on the grid.

        Args:
            at_once: Gives the smaller allowances that all features may use at the same time.

        Examples:
            The model reads the first column, which is 10,000 from its boundary.

            >>> model = lambda x: jnp.stack([x[:, 0] - 50_000, 50_000 - x[:, 0]], -1)
            >>> x, noise = jnp.array([[60_000.0, 40.0]]), sj.Gaussian([5000, 2])
            >>> cert = sj.certify(jax.random.key(0), model, x, noise, num_samples=1000)
            >>> print(cert.allowances()[0, 0] < 10_000, cert.covers(cert.allowances(at_once=True)))
            True [ True]
        """

        def allowed(noise: Noise, _: jax.Array, in_sigmas: jax.Array) -> jax.Array:
            sigmas = jnp.broadcast_to(jnp.nan_to_num(noise.checked_scale), self._shape)
            if at_once:
                num_noisy = count_noisy(noise, self._shape)
                # This is `num_noisy ** (1 / norm)`, for which a TPU's own power is too rough.
                in_sigmas = divide(in_sigmas, 1 + expm1(log(num_noisy) * (1 / self.norm)))
            return sigmas * in_sigmas * _ALLOWANCE_MARGIN

        return self._each(allowed, self.radius_in_sigmas())

    def describe_allowances(self, index: int, *, columns: Sequence[str] | object = ()) -> str:
        """One input's `allowances` in words, by column: one at a time, and all at once.

        Args:
            index: The place of the input in the batch.
            columns: The titles, in the order that the model takes them, or a model that knows them.
        """
        if not self._displayable():
            raise ValueError("Only a concrete certificate of one batch can be put in words.")
        titles = column_titles(_titles_from(columns), self._shape)
        own = jax.tree.map(lambda leaf: np.asarray(leaf)[index], self)
        check_has_sigmas(own._noise)
        if own.prediction == ABSTAIN:
            return f"Input {index} has no certificate, since the smoothed classifier abstained."
        claim = f"Input {index} keeps class {own.prediction}"
        return allowances_in_words(claim, float(own.radius), own._noise, titles)

    def covers(self, delta: ArrayLike) -> jax.Array:
        """Whether each input's prediction is certified to survive the perturbation `delta`.

        It tests the whole certified region, which can be larger than any ball in it.

        Args:
            delta: A perturbation of each input, shaped like the inputs. A table's columns are in
                the order that the model takes them.
        """
        if frame_titles(delta):  # The inputs were matched by title, but a certificate keeps none.
            raise TypeError(
                "`delta` must be a plain array, with the columns in the order that the model takes "
                "them. For a DataFrame, pass `delta[titles].to_numpy()`."
            )
        delta = as_float(delta)
        expected = (*self.prediction.shape, *self._shape)
        if delta.shape != expected:
            raise ValueError(
                f"`delta` must be shaped like the inputs, {expected}, not {delta.shape}."
            )
        covered = self._each(lambda noise, score, delta: noise.covers(score, delta), delta)
        return covered & (self.prediction != ABSTAIN)

    def _each(self, function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
        """Calls `function(noise, score, *arrays)` for each input. `vmap` may have added axes."""
        for _ in self.prediction.shape:
            function = jax.vmap(function)
        return function(self._noise, self._score, *arrays)

    def _least_probability(self) -> float:
        """The bound of a single input, which float32 might round up."""
        return NormalDist().cdf(self._score.item())

    def __repr__(self) -> str:
        if not self._displayable():
            return f"Certificate(prediction={self.prediction!r}, radius={self.radius!r}, ...)"
        return preview_text(*self._preview())

    def _repr_html_(self) -> str | None:
        return preview_html(*self._preview()) if self._displayable() else None

    def _displayable(self) -> bool:
        """As a pytree, it may also hold tracers, shapes, or whatever `jax.tree.map` has made."""
        shapes = {getattr(leaf, "shape", None) for leaf in (self.prediction, self.radius)}
        concrete = isinstance(self.radius, jax.Array | np.ndarray) and not is_traced(self)
        return concrete and len(shapes) == 1 and self.radius.ndim == 1

    def _preview(self) -> tuple[str, list[str], int, Callable[[int], list[object]]]:
        prediction, radius, count, used, reason = jax.device_get(
            (self.prediction, self.radius, self.count, self.num_samples, self.reason)
        )
        abstained = np.sum(prediction == ABSTAIN)
        title = f"Certificate of {counted(len(radius), 'input')}, {abstained:,} abstained"
        norm = "l-infinity" if self.norm == math.inf else f"l{self.norm}"

        def noise_at(index: int) -> Noise:
            return jax.tree.map(lambda leaf: np.asarray(leaf[index]), self._noise)

        shows_sigmas = len(radius) > 0 and has_unequal_sigmas(noise_at(0), self._shape)

        def row(index: int) -> list[object]:
            why = Reason(reason[index]).name.lower().replace("_", " ")
            answer = f"abstain ({why})" if prediction[index] == ABSTAIN else prediction[index]
            radii = [float(radius[index])]
            if shows_sigmas:
                radii.insert(0, radii[0] * sigmas_per_radius(noise_at(index)))
            return [index, answer, *map(format_radius, radii), count[index], used[index]]

        units = ["radius in sigmas", f"{norm} radius"] if shows_sigmas else [f"{norm} radius"]
        return title, ["input", "prediction", *units, "votes", "samples"], len(radius), row


def _titles_from(columns: Any) -> Sequence[str]:
    """A table is refused, since its columns may be in another order than the model's."""
    if callable(columns):
        return columns_of(columns)
    if isinstance(columns, str) or np.ndim(columns) != 1:
        raise TypeError(
            "`columns` must be a list of titles, or a model that knows them, not a "
            f"{type(columns).__name__}."
        )
    return list(columns)


def make_certificate(
    noise: Noise,
    shape: Shape,
    *,
    candidate: jax.Array,
    score: jax.Array,
    count: jax.Array,
    runner_up_count: jax.Array,
    num_samples: jax.Array,
    votes: jax.Array,
    faults: jax.Array,
) -> Certificate:
    """Certifies each candidate whose score is positive."""
    radius = noise.radius(score)
    certified = (score > 0) & (radius > 0)

    def for_each_input(leaf: jax.Array) -> jax.Array:
        """With a row for each input in every leaf, a certificate can be sliced as a pytree."""
        return jnp.broadcast_to(leaf, (len(score), *jnp.shape(leaf)))

    return Certificate(
        prediction=jnp.where(certified, candidate, ABSTAIN),
        radius=jnp.where(certified, radius, 0),
        count=count,
        runner_up_count=runner_up_count,
        num_samples=num_samples,
        reason=explain(certified, votes, faults),
        norm=noise.norm,
        _score=score,
        _noise=jax.tree.map(for_each_input, noise.for_certificate()),
        _shape=shape,
    )


def explain(certified: jax.Array, votes: jax.Array, faults: jax.Array) -> jax.Array:
    """The `Reason` of each input, from its votes, of which the last are those for no class."""
    return first_reason(
        faults,
        (~certified & (votes[:, -1] > votes[:, :-1].max(1)), Reason.BAD_MODEL),
        (~certified, Reason.TOO_FEW_VOTES),
    )


def certified_accuracy(cert: Certificate, labels: ArrayLike, radii: Numbers) -> jax.Array:
    """The share of inputs that are predicted correctly with a radius of at least `r`, for each `r`.

    Abstentions count as wrong. The result is shaped like `radii`, and NaN if there are no inputs.
    """
    if not hasattr(cert, "radius"):
        raise TypeError(f"`cert` must hold radii, which a {type(cert).__name__} does not.")
    check_labels(labels, cert.prediction.shape[-1])
    check_positive("radii", radii, or_zero=True)
    shares = _certified_accuracy(cert.prediction, cert.radius, as_labels(labels), as_float(radii))
    return without_gradient(
        shares, (cert.radius, radii), "Accuracy has no gradient. Differentiate `cert.radius`."
    )


@jax.jit
def _certified_accuracy(
    prediction: jax.Array, radius: jax.Array, labels: ArrayLike, radii: jax.Array
) -> jax.Array:
    correct = (prediction == jnp.broadcast_to(labels, prediction.shape)) & (prediction != ABSTAIN)

    def share_at(least: jax.Array) -> jax.Array:
        return (correct & (radius >= least)).mean(-1)

    shares = jax.vmap(share_at, out_axes=-1)(radii.ravel())
    return shares.reshape(prediction.shape[:-1] + radii.shape)
