"""Pictures of single inputs: their votes, noisy copies and segmentations."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from smoothjax._noise.base import Noise
from smoothjax._training.noisy import noisy_copies
from smoothjax._validation import import_extra
from smoothjax.plot._style import Axes, colour, labelled_axes, literal

_TINT = 0.6  # The share of a class's colour over an image.


def votes(counts: ArrayLike, *, class_names: Sequence[str] | None = None, ax: Axes = None) -> Axes:
    """One input's row of `sample_counts`, as bars."""
    heights = np.asarray(counts)
    if heights.ndim != 1:
        raise ValueError(f"`counts` must be the votes of one input, not shaped {heights.shape}.")
    ax = labelled_axes(ax, "class", "votes")
    classes = range(len(heights))
    ax.bar(classes, heights, color=colour(0))
    names = [literal(name) for name in class_names or classes]
    ax.set_xticks(classes, names, rotation=90 if max(map(len, names)) > 3 else 0)
    return ax


def noisy_images(
    key: jax.Array, image: ArrayLike, noise: Noise, *, num_samples: int = 7, ax: Axes = None
) -> Axes:
    """An image in [0, 1], shaped `[height, width, channels]`, beside noisy copies of it."""
    pixels = np.atleast_3d(np.asarray(image))
    ax = labelled_axes(ax, "noisy copy", "row")
    copies = np.asarray(noisy_copies(key, pixels[None], noise, num_samples)[0])
    # A white column separates each picture from the next.
    gapped = np.pad([pixels, *copies], [(0, 0), (0, 0), (0, 1), (0, 0)], constant_values=1)
    strip = np.hstack(list(gapped))[:, :-1]
    ax.imshow(strip.clip(0, 1), cmap="gray", vmin=0, vmax=1)
    width = pixels.shape[1]
    centres = np.arange(num_samples + 1) * (width + 1) + (width - 1) / 2
    ax.set_xticks(centres, ["clean", *range(1, num_samples + 1)])
    return ax


def segmentation(
    mask: ArrayLike,
    *,
    image: ArrayLike | None = None,
    class_names: Sequence[str] | None = None,
    ax: Axes = None,
) -> Axes:
    """One input's classes in colour, and white where it abstains or has no label.

    Args:
        mask: The class of each pixel, or -1, such as one entry of `Segmentation.prediction`.
        image: Shines through the colours. It is in [0, 1], and has the mask's height and width.
        class_names: Adds a legend of the classes in the mask. Colours repeat after 20 classes.
    """
    classes = np.asarray(mask)
    if classes.ndim != 2 or classes.dtype.kind not in "iu":
        raise ValueError(
            f"`mask` must be the classes of one input, [height, width], not {classes.dtype} of "
            f"shape {classes.shape}."
        )
    pairs = np.array(import_extra("matplotlib", "examples").colormaps["tab20"].colors)
    palette = np.concatenate([pairs[::2], pairs[1::2]])  # The ten strong colours come first.
    picture = palette[classes % len(palette)]
    if image is not None:
        pixels = np.atleast_3d(np.asarray(image)).clip(0, 1)
        if pixels.shape not in ((*classes.shape, 1), (*classes.shape, 3)):
            raise ValueError(
                f"`image` must be {classes.shape} with 1 or 3 channels: {pixels.shape}."
            )
        picture = _TINT * picture + (1 - _TINT) * pixels
    ax = labelled_axes(ax, "", "")
    ax.imshow(np.where(classes[..., None] < 0, 1, picture), interpolation="nearest")
    ax.set(xticks=[], yticks=[])
    if class_names is not None:
        _add_class_legend(ax, classes, class_names, palette)
    return ax


def _add_class_legend(
    ax: Axes, classes: np.ndarray, class_names: Sequence[str], palette: np.ndarray
) -> None:
    patch = import_extra("matplotlib.patches", "examples").Patch
    handles = [
        patch(facecolor=palette[label % len(palette)], label=literal(class_names[label]))
        for label in np.unique(classes[classes >= 0])
    ]
    if classes.min() < 0:
        handles.append(patch(facecolor="white", edgecolor="grey", label="none"))
    ax.legend(handles=handles, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
