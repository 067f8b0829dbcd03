"""Pictures of inputs with two features: the regions of the classes, and those that are certified.

The explorer draws its plane from the same parts.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from smoothjax._backend.differentiable import run_frozen
from smoothjax._certification.certificate import ABSTAIN, Certificate
from smoothjax._certification.predict import sample_counts
from smoothjax._data.intake import columns_of, intake_of
from smoothjax._data.matching import in_model_order
from smoothjax._noise.base import Noise
from smoothjax._program.modules import Model
from smoothjax._validation import check_one_array
from smoothjax.plot._style import Axes, colour, labelled_axes, literal

_GRID_SIZE = 120  # Points along each side of the plane.
_MARGIN = 0.2  # Around the points, as a share of their extent.
_MOST_UNEQUAL = 5  # If one feature spreads so much more than the other, their units must differ.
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
    inputs = in_model_order(model, inputs)
    points = _planar(inputs)
    ax = _named_axes(ax, inputs)
    grid = grid_between(*extent_of(points), _GRID_SIZE)
    flat = jnp.asarray(grid.reshape(-1, 2))
    if noise is None:
        support = jax.nn.log_softmax(run_frozen(model, flat))
    else:
        # With the same noise at every point, the borders come out smooth.
        key = jax.random.key(0)
        support = sample_counts(key, model, flat, noise, num_samples=num_samples, share_noise=True)
    fill_classes(ax, grid, np.asarray(support))
    if labels is not None:
        colours = [colour(label) for label in np.asarray(labels)]
        ax.scatter(*points.T, s=6, c=colours, linewidth=0)
    ax.set_aspect("equal" if share_a_unit(points) else "auto")
    return ax


def certified_regions(cert: Certificate, inputs: ArrayLike, *, ax: Axes = None) -> Axes:
    """The region that each two-dimensional input is certified in. A cross marks an abstention."""
    points = _planar(inputs)
    ax = _named_axes(ax, inputs)
    predictions = np.asarray(cert.prediction)
    edges = region_edges(cert)
    for point, label, edge in zip(points, predictions, edges, strict=True):
        if label != ABSTAIN:
            ax.plot(*(point + edge).T, color=colour(label), linewidth=1.2)
        ax.plot(*point, "x" if label == ABSTAIN else ".", color="black", markersize=5)
    reach = np.abs(edges).max(axis=1)
    ax.set_aspect("equal" if share_a_unit(np.vstack([points - reach, points + reach])) else "auto")
    return ax


def fill_classes(ax: Axes, grid: np.ndarray, support: np.ndarray, line: str | None = None) -> None:
    """Colours each part of a grid by the class with the most support there.

    Args:
        support: Votes or logits, with a row for each point of the grid.
        line: The colour of a line between the classes.
    """
    by_class = support.astype(float).reshape(*grid.shape[:2], -1)
    # The contour of a class's lead runs between the grid's points. `argmax` would give steps.
    for label in range(by_class.shape[-1]):
        lead = by_class[..., label] - np.delete(by_class, label, axis=-1).max(axis=-1)
        ax.contourf(*grid.T, lead.T, [0, np.inf], colors=[colour(label)], alpha=0.2)
        if line is not None and lead.min() < 0 < lead.max():
            ax.contour(*grid.T, lead.T, [0], colors=[line], linewidths=0.8)


def region_edges(cert: Certificate) -> np.ndarray:
    """The longest shift that is covered in each direction, as `[inputs, directions, 2]`.

    Every region is star-shaped about its input, so bisection along each ray finds its edge.
    """
    angles = np.linspace(0, 2 * np.pi, _RAYS + 1)  # The last is the first, to close the curve.
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=-1)[:, None]
    # The rays are stretched as the noise is. Evenly spread ones would miss the tips of a long
    # ellipse, and all of the line that is certified where one feature may not change.
    scales = np.asarray(cert._noise.scale_as_given).reshape(len(cert.radius), -1)
    rays = circle * scales / scales.min(axis=1, keepdims=True, where=scales > 0, initial=np.inf)
    # Correlated noise still reaches far beyond the radius of its inner ball.
    step = _FARTHEST * np.asarray(cert.radius)[:, None]
    covered_length = np.zeros((len(angles), len(step), 1))
    for _ in range(_BISECTIONS):
        longer = covered_length + step
        is_covered = np.asarray(_covers_each(cert, longer * rays))[..., None]
        covered_length = np.where(is_covered, longer, covered_length)
        step = step / 2
    return (covered_length * rays).swapaxes(0, 1)


@jax.jit
def _covers_each(cert: Certificate, shifts: jax.Array) -> jax.Array:
    return jax.vmap(cert.covers)(shifts)


def share_a_unit(points: np.ndarray) -> bool:
    """Whether both axes can have one scale, on which a circle looks like a circle."""
    spreads = np.ptp(points, axis=0)
    return spreads.min() == 0 or spreads.max() <= _MOST_UNEQUAL * spreads.min()


def extent_of(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest corner of a box around these points, with a margin."""
    spreads = np.ptp(points, axis=0)
    if share_a_unit(points):
        spreads = spreads.max() or 1
    return points.min(axis=0) - _MARGIN * spreads, points.max(axis=0) + _MARGIN * spreads


def grid_between(low: np.ndarray, high: np.ndarray, size: int) -> np.ndarray:
    """Points from one corner of a box to the other, as `[size, size, 2]`."""
    sides = np.linspace(low, high, size, dtype=np.float32).T
    return np.stack(np.meshgrid(*sides, indexing="ij"), axis=-1)


def _named_axes(ax: Axes, inputs: object) -> Axes:
    titles = columns_of(inputs) or ("feature 0", "feature 1")
    return labelled_axes(ax, *map(literal, titles))


def _planar(inputs: ArrayLike) -> np.ndarray:
    check_one_array(inputs)
    points = np.asarray(inputs)
    if points.shape[1:] != (2,):
        raise ValueError(f"`inputs` must be shaped [batch, 2] to be drawn, not {points.shape}.")
    return points
