"""The picture of a segmentation."""

from collections.abc import Sequence

import numpy as np
from jax.typing import ArrayLike

from smoothjax._validation import import_extra
from smoothjax.plot._style import Axes, labelled_axes, literal

_TINT = 0.6  # The share of a class's colour over the image.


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
        patch = import_extra("matplotlib.patches", "examples").Patch
        keys = [
            patch(facecolor=palette[c % len(palette)], label=literal(class_names[c]))
            for c in np.unique(classes[classes >= 0])
        ]
        keys += [patch(facecolor="white", edgecolor="grey", label="none")] * bool(classes.min() < 0)
        ax.legend(handles=keys, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return ax
