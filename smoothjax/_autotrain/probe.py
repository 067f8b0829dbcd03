"""Measuring whether a move, such as mirroring or shifting, makes any two classes look alike.

The measure is a *probe*: a linear classifier on fixed random features, fitted in closed form to a
sample of each class. It is fitted once to the images as they are, and once to moved ones. A move
that turns a "b" into a "d" leaves the second probe unable to tell those two apart, however rare
they are, and although their mean images may be the same.

Nothing here depends on the caller's key, so a resumed training gets the same answers.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._data.labelled import Readable, rows_at, scaled
from smoothjax._pooling import pool, pooling_that_leaves
from smoothjax._training.augment import Augment

_MOST_IMAGES = 10_000
_MOST_OF_A_CLASS = 500
_FEWEST_OF_A_CLASS = 5  # If the sample has no room for so many, there are too many classes.
_ENTRIES_AT_ONCE = 2**19
_POOLED_SIDE = 16
_FILTERS = 192
_PATCH = 5
_RIDGE = 5  # The penalty on the weights, where each group of features has a variance of 1.

# A probe on moved images is always a little worse, since it has more to learn. So a pair's
# confusion may rise by this much, and by so many standard errors more.
_HARMLESS_RISE = 0.02
_STANDARD_ERRORS = 3
_APART = 2  # Standard errors by which a pair must beat chance to count as told apart.
# Of a pair that the probe cannot tell apart, nothing is known. Among many classes of photographs
# there are always such pairs. This share allows none among 8 classes, and one among 10.
_MOST_UNKNOWN_PAIRS = 0.03


class Probe:
    """Tries moves on a sample of the images, in which rare classes count as much as common ones.

    Args:
        deviation: The standard deviation of the training noise. The probe sees such noise too. A
            mirrored "b" is rarely an exact "d", but the difference is too faint to outlast it.
    """

    def __init__(self, images: Readable, labels: np.ndarray, deviation: float) -> None:
        self._images = images
        self._deviation = deviation
        self._rows = _sample_of_each_class(labels)
        _, self._labels, self._counts = np.unique(
            labels[self._rows], return_inverse=True, return_counts=True
        )

    def finds_harmless(self, move: Augment) -> bool:
        """Whether the classes are measured to stay about as distinct under the move as without."""
        if not 2 <= len(self._counts) <= _MOST_IMAGES // _FEWEST_OF_A_CLASS:
            return False
        pairs = np.triu_indices(len(self._counts), 1)
        before = self._unmoved[pairs]
        after = self._confusion(move)[pairs]
        first, second = (self._counts[classes] for classes in pairs)
        fewer = np.minimum(first, second)

        # Half an image is added, since a few images that are all right prove little.
        expected = np.minimum(before + 0.5 / fewer, 0.5)
        error = np.sqrt(expected * (1 - expected) / fewer)
        # Among n pairs, chance alone takes the worst about sqrt(2 log n) standard errors up.
        allowed = max(_STANDARD_ERRORS, math.sqrt(2 * math.log(len(before))))
        if np.any(after - before > _HARMLESS_RISE + allowed * error):
            return False

        # The standard error of Mann and Whitney's statistic, where two classes do not differ.
        by_chance = np.sqrt((first + second + 1) / (12 * first * second))
        unknown = after > 0.5 - _APART * by_chance
        return bool(unknown.mean() <= _MOST_UNKNOWN_PAIRS)

    @functools.cached_property
    def _unmoved(self) -> np.ndarray:
        return self._confusion(lambda _, images: images)

    def _confusion(self, move: Augment) -> np.ndarray:
        with jax.set_mesh(None):
            groups = _features_of(self._images, self._rows, move, self._deviation)
        logits = _left_out_logits(np.hstack(list(map(_standardised, groups))), self._labels)
        return _pairwise_confusion(logits, self._labels)


def _sample_of_each_class(labels: np.ndarray) -> np.ndarray:
    """Ascending rows, with up to the same number from each class."""
    shuffled = np.random.default_rng(0).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    _, starts, counts = np.unique(labels[by_class], return_index=True, return_counts=True)
    place_in_class = np.arange(len(labels)) - np.repeat(starts, counts)
    most = np.clip(_MOST_IMAGES // len(counts), 1, _MOST_OF_A_CLASS)
    return np.sort(by_class[place_in_class < most])


def _features_of(
    images: Readable, rows: np.ndarray, move: Augment, deviation: float
) -> list[np.ndarray]:
    """Each group of `_features` for these rows, which are read a few at a time."""
    size = int(np.clip(_ENTRIES_AT_ONCE // math.prod(images.shape[1:]), 1, 256))
    compiled_move = jax.jit(move)
    parts = []
    for start in range(0, len(rows), size):
        # The last batch repeats its rows, so that nothing is compiled for another shape.
        batch = rows_at(images, np.resize(rows[start : start + size], size))
        pixels = np.asarray(scaled(batch, integers=False), np.float32)
        move_key, noise_key = jax.random.split(jax.random.key(start))
        moved = compiled_move(move_key, pixels)
        parts.append(jax.device_get(_features(noise_key, moved, deviation)))
    return [np.concatenate(group)[: len(rows)] for group in zip(*parts, strict=True)]


@jax.jit
def _features(key: jax.Array, images: jax.Array, deviation: float) -> list[jax.Array]:
    """Groups of features, from those that ignore where a shape is to those that show it exactly.

    The images are pooled as `FastNet` pools them, since it cannot use what that removes.
    """
    images = pool(images, pooling_that_leaves(_POOLED_SIDE, images.shape[1:]))
    images += deviation * jax.random.normal(key, images.shape, images.dtype)
    size, height, width, channels = images.shape
    shape = (min(_PATCH, height), min(_PATCH, width), channels, _FILTERS)
    filters = np.random.default_rng(0).standard_normal(shape, np.float32)
    filters -= filters.mean((0, 1))  # They answer to shapes, and not to brightness.
    responses = jax.lax.conv_general_dilated(
        images, jnp.asarray(filters), (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    strengths = jnp.abs(responses)
    quarters = [
        quarter[..., : _FILTERS // 2].mean((1, 2))
        for half in jnp.array_split(strengths, 2, axis=1)
        for quarter in jnp.array_split(half, 2, axis=2)
    ]
    # A very wide image would give more pixels than a closed form can afford.
    pixels = images.reshape(size, -1)
    pixels = pixels[:, :: math.ceil(pixels.shape[1] / 1024)]
    return [responses.max((1, 2)), strengths.mean((1, 2)), jnp.hstack(quarters), pixels]


def _standardised(group: np.ndarray) -> np.ndarray:
    """Centred, and with a total variance of 1, so that each group has the same say."""
    centred = np.nan_to_num(group - group.mean(0, dtype=np.float64))
    return centred / (np.sqrt(centred.var(0).sum()) or 1)


def _left_out_logits(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each image, the outputs of a ridge regression that was fitted to all the others."""
    size, width = features.shape
    targets = np.eye(labels.max() + 1)[labels]
    covariance = features.T @ features + _RIDGE * np.eye(width)
    solved = np.linalg.solve(covariance, features.T)
    fitted = features @ (solved @ targets) + targets.mean(0)
    # The share of an image's fitted output that comes from its own target. Taking it out gives
    # exactly the fit without that image.
    leverage = np.einsum("ij,ji->i", features, solved)[:, None] + 1 / size
    return (fitted - leverage * targets) / (1 - leverage)


def _pairwise_confusion(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For classes a and b, how often an image of b leans further towards a than one of a does.

    That is 0 where they are told apart, and 1/2 by chance, whatever the sizes of the classes.
    """
    counts = np.bincount(labels)
    own = logits[np.arange(len(labels)), labels]
    confusion = np.empty((len(counts), len(counts)))
    for label in range(len(counts)):
        members = logits[labels == label]
        lean_of_members = members[:, [label]] - members[:, labels]
        lean_of_others = logits[:, label] - own
        wrong = (1 + np.sign(lean_of_others - lean_of_members)) / 2
        confusion[label] = np.bincount(labels, wrong.mean(0)) / counts
    return confusion
