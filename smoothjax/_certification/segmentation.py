"""A class or an abstention for each pixel, all of which hold together.

As in `certify`, one stretch of samples selects and a second one counts, here for each pixel. Each
pixel is then a test of whether its class is probable enough for the radius. Holm's procedure finds
the number of votes above which the tests pass, with one level for the whole input.
"""

import dataclasses
import math
import operator
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from smoothjax._bounds.binomial import check_alpha, check_enough_samples, largest_failing_count
from smoothjax._bounds.elementary import divide
from smoothjax._certification.certificate import ABSTAIN, explain
from smoothjax._certification.statistics import describe_shortfall, score_from_counts
from smoothjax._data.matching import in_model_order
from smoothjax._derivatives import without_gradient
from smoothjax._noise.ablation import MOST_CHANNELS
from smoothjax._noise.base import Noise, Shape, check_noise
from smoothjax._planning.asking import ask, make_batch
from smoothjax._planning.steps import check_accepted
from smoothjax._program.modules import Model
from smoothjax._pytree import Pytree, static_field
from smoothjax._sampling.keys import Phase, as_key
from smoothjax._sampling.noisy_rows import Batch
from smoothjax._sampling.question import Findings, Question, Reason, Stretches, first_reason
from smoothjax._sampling.tally import PixelVotes, leading_class
from smoothjax._validation import (
    Context,
    as_labels,
    check_context,
    check_count,
    check_masks,
    check_radius,
    is_traced,
)

_GROUP = 2**21  # The most entries of the inputs whose votes are held at once, or one input.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Segmentation(Pytree):
    """What `certify_segmentation` returns: a pytree with arrays of `[inputs, ...pixels]`.

    Attributes:
        prediction: The class of each pixel under the smoothed model, or `ABSTAIN`.
        count: The votes for the class that the selection samples chose.
        reason: For each input, the number of the `Reason` why all its pixels abstain, or 0.
        num_classes: The number of the model's logits for each pixel.
    """

    prediction: jax.Array
    count: jax.Array
    reason: jax.Array
    num_classes: int = static_field()
    _zeros: jax.Array | None = None  # Floats, through which a gradient finds its refusal.

    def pixel_accuracy(self, labels: ArrayLike) -> jax.Array:
        """The share of all labelled pixels that are certified and right.

        Args:
            labels: The true class of each pixel, or -1 for one that is to be left out.
        """
        both, true, _ = self._pixels_by_class(labels)
        return both.sum() / true.sum()

    def mean_iou(self, labels: ArrayLike) -> jax.Array:
        """The mean over the classes of the intersection over the union, on all inputs together.

        An abstention misses its true class and claims no other. Classes that are neither true nor
        predicted anywhere are left out. `labels` are as for `pixel_accuracy`.
        """
        both, true, predicted = self._pixels_by_class(labels)
        return jnp.nanmean(both / (true + predicted - both))

    def _pixels_by_class(self, labels: ArrayLike) -> jax.Array:
        """For each class, its pixels that are predicted and true, true, and predicted."""
        check_masks(labels, self.prediction.shape, self.num_classes)
        truth = jnp.ravel(as_labels(labels))
        guess = jnp.where(truth < 0, ABSTAIN, self.prediction.ravel())
        both = jnp.where(guess == truth, truth, ABSTAIN)

        def count(classes: jax.Array) -> jax.Array:
            # `bincount` would count -1 as class 0, so it gets a bin of its own, which is dropped.
            bins = jnp.where(classes < 0, self.num_classes, classes)
            return jnp.bincount(bins, length=self.num_classes + 1)[:-1]

        counts = jnp.stack([count(both), count(truth), count(guess)]).astype(jnp.float32)
        return without_gradient(counts, self._zeros, "Pixels have no gradient. Use `noisy_logits`.")


def certify_segmentation(
    key: jax.Array,
    model: Model,
    inputs: ArrayLike,
    noise: Noise,
    *,
    radius: ArrayLike,
    context: Context = None,
    class_axis: Literal[1, -1] | None = None,
    num_samples: int = 300,
    num_selection_samples: int = 10,
    alpha: float = 0.001,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> Segmentation:
    """Certifies a class for each pixel at one radius, or abstains there (Fischer et al., 2021).

    Selection samples choose each pixel's class. Fresh samples then test whether it is probable
    enough for the radius, and Holm's procedure (1979) allows for the number of tests. The memory
    grows with the pixels and the classes of an input, but not with `num_samples`. Other arguments
    are those of `certify`.

    Guarantee:
        For each input, with probability at least `1 - alpha`, all pixels that do not abstain keep
        their class under the smoothed model, everywhere strictly within `radius`. The radius is
        that of a change to the whole input, and must be chosen without looking at the votes. A
        pixel with a NaN logit votes for no class. The rest is as for `certify`.

    Args:
        model: A function from `[batch, ...]` to logits `[batch, ...pixels, classes]`.
        noise: Any family that `certify` takes.
        radius: A scalar, in the norm of the noise.
        class_axis: 1 for logits `[batch, classes, ...pixels]`, as PyTorch's models give, or -1. By
            default the classes are last, and logits that seem to have them first are refused.

    Examples:
        >>> model, x = lambda x: jnp.stack([-x, x], axis=-1), jnp.array([[[-2.0, 0.1, 2.0]]])
        >>> key, noise = jax.random.key(0), sj.Gaussian(0.5)
        >>> print(sj.certify_segmentation(key, model, x, noise, radius=0.5).prediction)
        [[[ 0 -1  1]]]
    """
    check_noise(noise)
    samples = check_count("num_samples", num_samples)
    selection = check_count("num_selection_samples", num_selection_samples)
    stretches = Stretches.of(Phase.ESTIMATE, [samples], selection)
    if class_axis not in (None, 1, -1):
        raise ValueError(f"`class_axis` must be 1, -1 or None, not {class_axis!r}.")
    inputs = in_model_order(model, inputs)
    batch = make_batch(key, inputs, context, noise, share_noise=False)
    tally = _Masks(class_axis, batch.inputs.shape[1:])
    question = _Pixels(stretches, tally, check_radius(radius), check_alpha(alpha))
    noise.check_input_shape(batch.inputs.shape[1:])
    check_accepted(batch.inputs, noise)

    # `ask` gets the caller's own arrays, since it looks at what float32 would change.
    as_given: Any = inputs if isinstance(inputs, np.ndarray) else batch.inputs
    batch = Batch(as_given, check_context(context, len(as_given)), batch.keys)
    results = [
        ask(
            question,
            as_key(group.keys),
            model,
            group.inputs,
            noise,
            context=group.context,
            batch_size=batch_size,
            share_noise=False,
            mesh=mesh,
            progress=progress,
        )
        for group in _groups(batch)
    ]
    if len(results) == 1:
        return results[0]
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *results)


def _groups(batch: Batch) -> Iterator[Batch]:
    """The inputs a few at a time, since each needs a count for every pixel and class."""
    entries = max(math.prod(batch.inputs.shape[1:]), 1)
    size = max(_GROUP // entries, 1)
    if len(batch.inputs) <= size:
        yield batch
        return
    for first in range(0, len(batch.inputs), size):
        yield jax.tree.map(operator.itemgetter(slice(first, first + size)), batch)


@dataclasses.dataclass(frozen=True)
class _Masks(PixelVotes):
    """The votes of each pixel, from logits that have their classes first or last."""

    class_axis: int | None
    input_shape: Shape

    def check(self, shape: Shape, rows: int) -> None:
        super().check(self.classes_last(shape), rows)
        if self.class_axis is None and _seems_classes_first(shape[1:], self.input_shape):
            raise ValueError(
                f"`model` returns logits of shape {shape[1:]} for an input of shape "
                f"{self.input_shape}, so their {shape[1]} classes seem to come first. If so, pass "
                f"`class_axis=1`. If there are {shape[-1]} classes, pass `class_axis=-1`."
            )

    def classes_last(self, shape: Shape) -> Shape:
        return (*shape[:1], *shape[2:], *shape[1:2]) if self.class_axis == 1 else shape

    def totals_type(self, output: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return super().totals_type(
            jax.ShapeDtypeStruct(self.classes_last(output.shape), output.dtype)
        )

    def read(self, outputs: jax.Array, sound: jax.Array) -> jax.Array:
        return super().read(jnp.moveaxis(outputs, self.class_axis or -1, -1), sound)


def _seems_classes_first(logits: Shape, given: Shape) -> bool:
    """By which axes are the input's pixels, whole or shrunk alike. Failing that, by the fewer."""
    num_pixel_axes = len(logits) - 1
    # The input's pixels are its first axes or its last, depending on where its channels are.
    candidates = []
    if len(given) >= num_pixel_axes:
        candidates = [given[:num_pixel_axes], given[-num_pixel_axes:]]
    without_channels = [sizes for sizes in candidates if min(sizes) > MOST_CHANNELS]
    if without_channels:
        candidates = without_channels

    def are_pixels(sizes: Shape) -> bool:
        for candidate in candidates:
            factors = np.divide(candidate, sizes)
            is_shrunk_alike = num_pixel_axes > 1 and np.ptp(factors) < 0.1 * factors.min()
            if (factors == 1).all() or is_shrunk_alike:
                return True
        return False

    fits_first = are_pixels(logits[1:])
    fits_last = are_pixels(logits[:-1])
    if fits_first != fits_last:
        return fits_first
    return logits[0] < logits[-1] and (fits_first or num_pixel_axes > 1)


class _Holm(NamedTuple):
    """A turn of Holm's procedure.

    Attributes:
        left_before: The pixels that had not passed before this turn.
        left: Those that have still not passed.
        most_that_fail: A pixel passes if it has more votes than this.
    """

    left_before: jax.Array
    left: jax.Array
    most_that_fail: jax.Array


@dataclasses.dataclass(frozen=True)
class _Pixels(Question[Segmentation]):
    """Stretch 0 selects the classes, which are the notes. Stretch 1 counts their votes."""

    radius: jax.Array | np.ndarray
    alpha: float

    def check_output(self, shape: tuple[int, ...], noise: Noise) -> None:
        totals = self.tally.totals_type(jax.ShapeDtypeStruct((1, *shape), bool))
        pixels = math.prod(totals.shape[:-1])  # The totals have their classes last in any case.
        samples = int(self.stretches.looks[-1])
        level = check_alpha(self.alpha, 1 / pixels) / pixels
        check_enough_samples(samples, level)
        if is_traced(self.radius, noise):
            return
        reason = describe_shortfall(float(self.radius), samples, noise, level)
        if reason:
            raise ValueError(f"All {pixels:,} pixels would abstain. {reason}")

    def notes(self, size: int, totals: tuple[int, ...]) -> np.ndarray:
        return np.zeros((size, *totals[:-1]), np.int32)

    def look(
        self, noise: Noise, findings: Findings, stretch: jax.Array
    ) -> tuple[Findings, jax.Array]:
        votes, chosen = findings
        selects = stretch == 0
        pixel_selects = selects.reshape(-1, *[1] * (chosen.ndim - 1))
        chosen = jnp.where(pixel_selects, leading_class(votes), chosen)
        # The votes that chose a class must not count towards its test.
        votes = jnp.where(pixel_selects[..., None], 0, votes)
        return Findings(votes, chosen), jnp.ones_like(selects)

    def answer(
        self, noise: Noise, shape: Shape, findings: Findings, faults: jax.Array
    ) -> Segmentation:
        votes, chosen = findings
        count = jnp.take_along_axis(votes, chosen[..., None], -1)[..., 0]
        passes = jax.vmap(lambda count: count > self._most_that_fail(count, noise))(count)
        prediction = jnp.where(passes, chosen, ABSTAIN)
        pixels = tuple(range(1, count.ndim))
        faults = first_reason(faults, (~(jnp.asarray(self.radius) >= 0), Reason.BAD_ARGUMENT))
        reason = explain(passes.any(pixels), votes.max(pixels), faults)
        return Segmentation(
            prediction=prediction,
            count=count,
            reason=reason,
            num_classes=votes.shape[-1] - 1,
            _zeros=jnp.zeros(len(count), jnp.float32),
        )

    def _most_that_fail(self, count: jax.Array, noise: Noise) -> jax.Array:
        """Holm's procedure for one input: pixels pass if they have more votes than the result.

        It divides alpha by the number of pixels that have not passed yet, until no more pass. That
        is the same as going through them one by one, and needs no bound for each pixel.
        """
        total = jnp.asarray(self.stretches.looks[-1]).astype(jnp.int32)

        def turn(holm: _Holm) -> _Holm:
            level = divide(jnp.float32(self.alpha), holm.left.astype(jnp.float32))

            def proves(votes: jax.Array) -> jax.Array:
                score = score_from_counts(votes, total, None, noise, level)
                reached = noise.radius(jnp.maximum(score, 0))
                return (score > 0) & (reached > 0) & (reached >= self.radius) & (self.radius >= 0)

            most = largest_failing_count(proves, total)
            return _Holm(holm.left, (count <= most).sum(dtype=jnp.int32), most)

        def goes_on(holm: _Holm) -> jax.Array:
            return (holm.left > 0) & (holm.left < holm.left_before)

        start = _Holm(jnp.int32(count.size + 1), jnp.int32(count.size), total)
        return jax.lax.while_loop(goes_on, turn, start).most_that_fail
