"""What shows through the transparent pixels of a folder's images, if the caller names no colour.

One choice holds for the whole folder. The first is torchvision's: drop the transparency, so that
the colours stored under it show. That turns black strokes on nothing into a black square, so each
choice is tried on each transparent image, and the first that keeps every picture is taken.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from smoothjax._validation import warn
from smoothjax.datasets._images import transparent_pixels

_GREY_LEVELS = {"white": 1.0, "black": 0.0, "#808080": 128 / 255}
_FAINT = 1 / 8  # An edge that keeps less than this share of its contrast has vanished.
_MOST_LOST = 1 / 4  # The share of its edges that a picture may lose.
_ADVICE = "Choose a colour for all such images with `background=` or `--background`."


def choose_background(paths: Sequence[Path]) -> str | None:
    """A colour, or None for the colours under the pixels. It warns if any pixel is transparent."""
    choices = [None, *_GREY_LEVELS]
    first = None
    for path in paths:
        pixels = transparent_pixels(path)
        if pixels is None:
            continue
        first = first or path
        choices = [choice for choice in choices if _share_lost(pixels, choice) <= _MOST_LOST]
        if not choices:
            raise ValueError(
                f"{path} has transparent pixels, and neither white, black nor grey behind them "
                f"keeps both its picture and those of the earlier images. {_ADVICE}"
            )
    if first is not None:
        fate = "the colours under them show"
        if choices[0] is not None:
            fate = f"every such image is laid on {choices[0]}"
        warn(f"{first} has transparent pixels, and {fate}. {_ADVICE}")
    return choices[0]


def _share_lost(pixels: np.ndarray, background: str | None) -> float:
    """How much of an RGBA picture vanishes, by the steps between neighbouring pixels.

    The picture is made of outlines, which are steps in opacity, and of steps in visible colour.
    Only an outline can vanish.
    """
    colours = pixels[..., :3] / np.float32(255)
    opacity = pixels[..., 3:] / np.float32(255)
    shown = colours
    if background is not None:
        shown = opacity * colours + (1 - opacity) * _GREY_LEVELS[background]

    lost = 0.0
    whole = 0.0
    for axis in (0, 1):
        outline = _steps(opacity, axis)
        lost += outline[_steps(shown, axis) < _FAINT * outline].sum()
        whole += np.maximum(outline, _steps(opacity * colours, axis)).sum()
    return lost / whole if whole else 0.0


def _steps(image: np.ndarray, axis: int) -> np.ndarray:
    """The difference between neighbours, in the channel where it is largest."""
    return np.abs(np.diff(image, axis=axis)).max(axis=-1)
