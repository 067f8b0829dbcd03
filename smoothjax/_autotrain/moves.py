"""Choosing how images are mirrored and shifted in training.

Such moves stand in for more data, but only if an image keeps its class. The classes' mean images
suggest how bold to be. They cannot show that a move is harmless, since "/" and "\\" at random
places have the same mean. So each move must also pass a `Probe`.
"""

import functools
from typing import NamedTuple

import numpy as np

from smoothjax._autotrain.architectures import sample_rows
from smoothjax._autotrain.picking import mean_deviation
from smoothjax._autotrain.probe import Probe
from smoothjax._data.labelled import Readable, rows_at
from smoothjax._display import counted
from smoothjax._noise.base import Noise
from smoothjax._training.augment import Augment, crop_and_flip

_MOST_LOPSIDED = 0.03  # CIFAR-10 has 0.00, Fashion-MNIST 0.12, and handwritten digits 0.35.
_SHARE_OF_CENTRED = 0.28  # Of centred images, only so many are shifted.
_SHARE_OF_NOISE = 0.5  # The probe is weaker than a trained network, so it gets less noise.


class Moves(NamedTuple):
    """The arguments of `crop_and_flip`."""

    padding: int
    flip: bool
    share: float = 1.0

    def as_augment(self) -> Augment | None:
        if not self.padding and not self.flip:
            return None
        return functools.partial(crop_and_flip, **self._asdict())

    def describe(self) -> str:
        if self.share < 1:
            return "a few small shifts"
        parts = []
        if self.flip:
            parts.append("mirror images")
        if self.padding:
            parts.append(f"shifts of up to {counted(self.padding, 'pixel')}")
        return " and ".join(parts) or "the images left as they are"


def suggested_moves(images: Readable, labels: np.ndarray) -> Moves:
    """Bold moves if the classes' mean images are symmetric, as those of photographs are."""
    side = min(images.shape[1:3])
    rows = sample_rows(images)
    if _lopsidedness(np.asarray(rows_at(images, rows)), labels[rows]) < _MOST_LOPSIDED:
        return Moves(padding=round(side * 3 / 32), flip=True)
    # Where a class faces one way, the images are usually centred too.
    return Moves(padding=max(side // 28, 1), flip=False, share=_SHARE_OF_CENTRED)


def harmless_part(moves: Moves, images: Readable, labels: np.ndarray, noise: Noise) -> Moves:
    """The moves, without the mirror or the shifts where those are not measured to be harmless."""
    probe = Probe(images, labels, _SHARE_OF_NOISE * mean_deviation(noise))

    def is_harmless(*, padding: int, flip: bool) -> bool:
        return probe.finds_harmless(functools.partial(crop_and_flip, padding=padding, flip=flip))

    flip = moves.flip and is_harmless(padding=0, flip=True)
    if is_harmless(padding=moves.padding, flip=flip):
        return moves._replace(flip=flip)
    return Moves(padding=0, flip=flip)


def _lopsidedness(images: np.ndarray, labels: np.ndarray) -> float:
    """Of the differences between the classes' mean images, the share that a mirror reverses.

    Too few images to tell count as lopsided.
    """
    images = images.astype(np.float32)
    mirrored = images[:, :, ::-1]
    reversed_part = _spread_between_classes(images - mirrored, labels)
    kept_part = _spread_between_classes(images + mirrored, labels)
    if kept_part > abs(reversed_part):
        return reversed_part / (reversed_part + kept_part)
    return 1.0


def _spread_between_classes(images: np.ndarray, labels: np.ndarray) -> float:
    """The sum of squares between the classes' means, less what chance alone would give."""
    images = images - images.mean(0)
    groups = [images[labels == label] for label in np.unique(labels)]
    between = sum(len(group) * np.square(group.mean(0)).sum() for group in groups)
    within = (np.square(images).sum() - between) / max(len(images) - len(groups), 1)
    return float(between - (len(groups) - 1) * within)
