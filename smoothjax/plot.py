"""Pictures of bounds, votes, regions and runs. They need the `examples` extra.

Each function draws on the Matplotlib axes `ax`, or on a new figure, and returns the axes.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jax.scipy.stats import norm as normal
from jax.typing import ArrayLike

from smoothjax._bounds.shift import certified_radius, gaussian_shift_bound
from smoothjax._certification.certificate import ABSTAIN, Certificate
from smoothjax._certification.predict import sample_counts
from smoothjax._display import format_radius
from smoothjax._evaluation.report import ENVELOPE, Runs, comparable, on_equal_terms, upper_envelope
from smoothjax._noise.base import Noise
from smoothjax._sampling.model import Model, evaluation_copy
from smoothjax._training.noisy import noisy_copies
from smoothjax._validation import check_one_array, import_extra

__all__ = [
    "certified_accuracy",
    "certified_regions",
    "decision_regions",
    "noisy_images",
    "shift_bound",
    "shifted_gaussians",
    "top_probability",
    "votes",
]

Axes = Any

# The palette of Okabe and Ito, which is safe for colour-blind readers.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#666666")
_DASHES = ("-", "--", "-.", ":")


def certified_accuracy(runs: Runs, *, envelope: bool = False, ax: Axes = None) -> Axes:
    """Certified accuracy by radius, with the ceiling that each run's samples allow.

    Args:
        runs: A run, several, or a dictionary that names them.
        envelope: Also draws the `upper_envelope`.
    """
    listed = comparable(runs)
    ax = _axes(ax, f"l{listed[0].norm:g} radius", "certified accuracy")
    ceilings = sorted({run.settings["ceiling"] for run in listed if run.settings})
    end = 1.04 * max([*ceilings, *(run.radius.max(initial=0) for run in listed)]) or 1
    radii = np.linspace(0, end, 1000)
    for number, run in enumerate(listed):
        run._warn_of(None)
        ax.plot(radii, run._hits(radii) / run._size, label=_literal(run.name), **_style(number))
    if envelope:
        best = upper_envelope(listed, radii)
        ax.plot(radii, best, color="black", alpha=0.2, linewidth=6, label=ENVELOPE, zorder=1)
    if ceilings:
        ax.vlines(ceilings, 0, 1, "grey", ":", linewidth=1, label="most that the samples allow")
    ax.set(xlim=(0, end), ylim=(0, 1))
    return _legend(ax)


def top_probability(runs: Runs, *, ax: Axes = None) -> Axes:
    """The share of inputs that are correct with at least each probability of the top class.

    Beside a published log, which has no votes, every run gives the lower bound behind its radii.
    """
    ax = _axes(ax, "probability of the top class", "share correct, with at least that")
    levels = 1 - np.geomspace(0.5, 1e-4, 400)
    for number, run in enumerate(on_equal_terms(comparable(runs))):
        ordered = np.sort(run.top_probability()[run.correct])
        shares = (len(ordered) - np.searchsorted(ordered, levels)) / run._size
        ax.plot(levels, shares, label=_literal(run.name), **_style(number))
    ticks = [0.5, 0.9, 0.99, 0.999, 0.9999]
    ax.set(xscale="logit", xlim=(levels[0], levels[-1]), ylim=(0, 1))
    ax.set_xticks(ticks, map(str, ticks))
    ax.minorticks_off()
    return _legend(ax)


def shifted_gaussians(p: float, distance: float, sigma: float, *, ax: Axes = None) -> Axes:
    """The noise along a shift, before and after, and the set of mass `p` that loses the most."""
    lower = float(gaussian_shift_bound(p, distance, sigma).lower)
    ax = _axes(ax, "position along the shift", "density")
    x = np.linspace(-4 * sigma, distance + 4 * sigma, 600)
    edge = sigma * float(ndtri(p))
    for number, (label, centre, mass) in enumerate([("before", 0, p), ("after", distance, lower)]):
        density = np.asarray(normal.pdf(x, centre, sigma))
        ax.plot(x, density, label=f"{label}: mass {mass:.3f} in the set", **_style(number))
        ax.fill_between(x, density, where=x <= edge, color=_COLOURS[number], alpha=0.25, lw=0)
    ax.axvline(edge, color="black", linewidth=1, label="edge of the worst set")
    ax.set_ylim(0, 1.45 * density.max())
    return _legend(ax, loc="upper left")


def shift_bound(
    p_top: float, sigma: float, *, p_runner_up: float | None = None, ax: Axes = None
) -> Axes:
    """The least the top class can keep and the most a rival can gain. They cross at the radius."""
    rival = 1 - p_top if p_runner_up is None else p_runner_up
    radius = float(certified_radius(p_top, sigma, p_runner_up=rival))
    ax = _axes(ax, "l2 length of the shift", "probability")
    distances = np.linspace(0, 4 * sigma, 200)
    least, most = (gaussian_shift_bound(p, distances, sigma) for p in (p_top, rival))
    ax.plot(distances, least.lower, label="top class, at least", **_style(0))
    ax.plot(distances, most.upper, label="runner-up, at most", **_style(1))
    ax.axvline(radius, color="black", linewidth=1, label=f"radius {format_radius(radius, 3)}")
    ax.set(xlim=(0, distances[-1]), ylim=(0, 1))
    return _legend(ax)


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
    points, ax = _planar(inputs), _axes(ax, "feature 0", "feature 1")
    margin = 0.2 * np.ptp(points, axis=0).max() or 1
    grid = _grid(points.min(0) - margin, points.max(0) + margin, 120)
    flat = jnp.asarray(grid.reshape(-1, 2))
    if noise is None:
        scores = jax.nn.log_softmax(evaluation_copy(model)(flat))
    else:
        key = jax.random.key(0)
        scores = sample_counts(key, model, flat, noise, num_samples=num_samples, share_noise=True)
    field = np.asarray(scores, float).reshape(*grid.shape[:2], -1)
    for label in range(field.shape[-1]):
        lead = field[..., label] - np.delete(field, label, axis=-1).max(-1)
        ax.contourf(*grid.T, lead.T, [0, np.inf], colors=[_colour(label)], alpha=0.2)
    if labels is not None:
        ax.scatter(*points.T, s=6, c=[_colour(label) for label in np.asarray(labels)], lw=0)
    ax.set_aspect("equal")
    return ax


def certified_regions(cert: Certificate, inputs: ArrayLike, *, ax: Axes = None) -> Axes:
    """The region that each two-dimensional input is certified in. A cross marks an abstention."""
    points, ax = _planar(inputs), _axes(ax, "feature 0", "feature 1")
    angles = np.linspace(0, 2 * np.pi, 241)
    rays = np.stack([np.cos(angles), np.sin(angles)], axis=-1)[:, None]
    # Every region is star-shaped about its input, so bisection along each ray finds its edge.
    inside = np.zeros((len(angles), len(points), 1))
    step = 1024 * np.asarray(cert.radius)[:, None]
    covers = jax.jit(jax.vmap(cert.covers))
    for _ in range(22):
        inside += step * np.asarray(covers((inside + step) * rays))[..., None]
        step = step / 2
    for point, label, edge in zip(
        points, np.asarray(cert.prediction), (inside * rays).swapaxes(0, 1), strict=True
    ):
        if label != ABSTAIN:
            ax.plot(*(point + edge).T, color=_colour(label), linewidth=1.2)
        ax.plot(*point, "x" if label == ABSTAIN else ".", color="black", markersize=5)
    ax.set_aspect("equal")
    return ax


def votes(counts: ArrayLike, *, class_names: Sequence[str] | None = None, ax: Axes = None) -> Axes:
    """One input's row of `sample_counts`, as bars."""
    heights = np.asarray(counts)
    if heights.ndim != 1:
        raise ValueError(f"`counts` must be the votes of one input, not shaped {heights.shape}.")
    ax, classes = _axes(ax, "class", "votes"), range(len(heights))
    ax.bar(classes, heights, color=_COLOURS[0])
    names = [_literal(name) for name in class_names or classes]
    ax.set_xticks(classes, names, rotation=90 if max(map(len, names)) > 3 else 0)
    return ax


def noisy_images(
    key: jax.Array, image: ArrayLike, noise: Noise, *, num_samples: int = 7, ax: Axes = None
) -> Axes:
    """An image in [0, 1], shaped `[height, width, channels]`, beside noisy copies of it."""
    pixels, ax = np.atleast_3d(np.asarray(image)), _axes(ax, "noisy copy", "row")
    copies = np.asarray(noisy_copies(key, pixels[None], noise, num_samples)[0])
    gapped = np.pad([pixels, *copies], [(0, 0), (0, 0), (0, 1), (0, 0)], constant_values=1)
    ax.imshow(np.hstack(list(gapped))[:, :-1].clip(0, 1), cmap="gray", vmin=0, vmax=1)
    centres = np.arange(num_samples + 1) * (pixels.shape[1] + 1) + (pixels.shape[1] - 1) / 2
    ax.set_xticks(centres, ["clean", *range(1, num_samples + 1)])
    return ax


def _axes(ax: Axes, xlabel: str, ylabel: str) -> Axes:
    if ax is None:
        pyplot = import_extra("matplotlib.pyplot", "examples")
        _, ax = pyplot.subplots(figsize=(6, 4), layout="constrained")
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return ax


def _legend(ax: Axes, **options: Any) -> Axes:
    ax.legend(frameon=False, fontsize="small", **options)
    return ax


def _colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def _style(number: int) -> dict[str, str]:
    return {"color": _colour(number), "linestyle": _DASHES[number % len(_DASHES)]}


def _literal(name: object) -> str:
    """Matplotlib reads `$` as mathematics, and hides labels that start with `_`."""
    text = str(name).replace("$", r"\$")
    return " " + text if text.startswith("_") else text


def _planar(inputs: ArrayLike) -> np.ndarray:
    check_one_array(inputs)
    points = np.asarray(inputs)
    if points.shape[1:] != (2,):
        raise ValueError(f"`inputs` must be shaped [batch, 2] to be drawn, not {points.shape}.")
    return points


def _grid(low: np.ndarray, high: np.ndarray, size: int) -> np.ndarray:
    sides = np.linspace(low, high, size, dtype=np.float32).T
    return np.stack(np.meshgrid(*sides, indexing="ij"), axis=-1)
