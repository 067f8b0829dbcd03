"""Pictures of single inputs: their regions, votes, noisy copies and segmentations."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from smoothjax._backend.differentiable import run_frozen
from smoothjax._certification.certificate import ABSTAIN, Certificate
from smoothjax._certification.predict import sample_counts
from smoothjax._data.intake import in_model_order, intake_of
from smoothjax._noise.base import Noise
from smoothjax._program.modules import Model
from smoothjax._training.noisy import noisy_copies
from smoothjax._validation import check_one_array, import_extra
from smoothjax.plot._style import Axes, colour, labelled_axes, literal

_TINT = 0.6  # The share of a class's colour over an image.
_GRID_SIZE = 120  # Points along each side of the plane.
_RAYS = 240  # Directions in which the edge of a region is found.
_FARTHEST = 1024  # The first step of the search for an edge, in radii.
_BISECTIONS = 22  # They bring that step down to a 2,000th of the radius.


def decision_regions(
    model: Model,
    inputs: ArrayLike,
    *,
    labels: ArrayLike | None = None,
    noise: Noise | None = None,
    num_samples: int = 1000,
    ax: Axes = None,
) -> Axes:
    """The classes of a model on the plane around two-dimensional inputs.

    Args:
        model: A classifier of `[batch, 2]`. It runs on a grid, not on the inputs, so there is no
            `context`. For a model that needs one, fix a single row of it for the whole plane.
        inputs: Points that set the extent of the picture.
        labels: If given, the points are drawn in the colours of these classes.
        noise: If given, the regions are the smoothed classifier's, from `num_samples` votes.
        num_samples: The votes at each point of the grid.
    """
    if intake_of(model).categories:
        raise ValueError("The model has a categorical column, whose codes do not fill a plane.")
    points = _planar(in_model_order(model, inputs))
    ax = labelled_axes(ax, "feature 0", "feature 1")
    grid = _grid_around(points)
    flat = jnp.asarray(grid.reshape(-1, 2))
    if noise is None:
        support = jax.nn.log_softmax(run_frozen(model, flat))
    else:
        # With the same noise at every point, the borders come out smooth.
        key = jax.random.key(0)
        support = sample_counts(key, model, flat, noise, num_samples=num_samples, share_noise=True)
    by_class = np.asarray(support, float).reshape(_GRID_SIZE, _GRID_SIZE, -1)

    # The contour of a class's lead runs between the grid's points. `argmax` would give steps.
    for label in range(by_class.shape[-1]):
        lead = by_class[..., label] - np.delete(by_class, label, axis=-1).max(axis=-1)
        ax.contourf(*grid.T, lead.T, [0, np.inf], colors=[colour(label)], alpha=0.2)
    if labels is not None:
        colours = [colour(label) for label in np.asarray(labels)]
        ax.scatter(*points.T, s=6, c=colours, linewidth=0)
    ax.set_aspect("equal")
    return ax


def certified_regions(cert: Certificate, inputs: ArrayLike, *, ax: Axes = None) -> Axes:
    """The region that each two-dimensional input is certified in. A cross marks an abstention."""
    points = _planar(inputs)
    ax = labelled_axes(ax, "feature 0", "feature 1")
    predictions = np.asarray(cert.prediction)
    for point, label, edge in zip(points, predictions, _edges(cert), strict=True):
        if label != ABSTAIN:
            ax.plot(*(point + edge).T, color=colour(label), linewidth=1.2)
        ax.plot(*point, "x" if label == ABSTAIN else ".", color="black", markersize=5)
    ax.set_aspect("equal")
    return ax


def _edges(cert: Certificate) -> np.ndarray:
    """The longest shift that is covered in each direction, as `[inputs, directions, 2]`.

    Every region is star-shaped about its input, so bisection along each ray finds its edge.
    """
    angles = np.linspace(0, 2 * np.pi, _RAYS + 1)  # The last is the first, to close the curve.
    # Rounding puts four rays exactly on the axes. If a feature is clean, no others are covered.
    rays = np.stack([np.cos(angles), np.sin(angles)], axis=-1).round(12)[:, None]
    # With a scale for each feature, a region reaches far beyond the radius of its inner ball.
    step = _FARTHEST * np.asarray(cert.radius)[:, None]
    covered_length = np.zeros((len(angles), len(step), 1))
    covers = jax.jit(jax.vmap(cert.covers))
    for _ in range(_BISECTIONS):
        longer = covered_length + step
        is_covered = np.asarray(covers(longer * rays))[..., None]
        covered_length = np.where(is_covered, longer, covered_length)
        step = step / 2
    return (covered_length * rays).swapaxes(0, 1)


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


def _planar(inputs: ArrayLike) -> np.ndarray:
    check_one_array(inputs)
    points = np.asarray(inputs)
    if points.shape[1:] != (2,):
        raise ValueError(f"`inputs` must be shaped [batch, 2] to be drawn, not {points.shape}.")
    return points


def _grid_around(points: np.ndarray) -> np.ndarray:
    """Points that cover these and a margin, as `[size, size, 2]`."""
    extent = np.ptp(points, axis=0).max()
    margin = 0.2 * extent if extent > 0 else 1
    low = points.min(axis=0) - margin
    high = points.max(axis=0) + margin
    sides = np.linspace(low, high, _GRID_SIZE, dtype=np.float32).T
    return np.stack(np.meshgrid(*sides, indexing="ij"), axis=-1)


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
