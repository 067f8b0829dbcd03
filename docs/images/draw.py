"""Draws the pictures that explain smoothing, beside this file: `python docs/images/draw.py`.

The classifier in them is made by hand, so nothing is trained. Its votes and its radius are real.
`curves.png` is not drawn here, but by the code in `tutorials/pytorch-to-table.md`.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax.scipy.special import ndtri
from matplotlib.figure import Figure

import smoothjax as sj

KEY = jax.random.key(0)
SIGMA = 0.5
NOISE = sj.Gaussian(SIGMA)
INPUT = jnp.zeros((1, 2))
CORNERS = np.array([[-1.15, -1.15], [1.15, 1.15]])  # The plots add a margin around them.
CLASS_NAMES = ["cat", "dog", "fox"]
CLASS_COLOURS = np.array(["#0072B2", "#D55E00", "#009E73"])  # Those of `sj.plot`.


def classifier(points: jax.Array) -> jax.Array:
    """Three classes with ragged borders, and a small island of the second close to the input."""
    x = points[:, 0]
    y = points[:, 1]
    island = 3 * jnp.exp(-((x - 0.2) ** 2 + (y - 0.08) ** 2) / 0.012)
    dog = 0.8 * x + 0.6 * y - 1 + 0.22 * jnp.sin(7 * (y - x)) + island
    fox = 0.2 * x - y - 1.15 + 0.2 * jnp.sin(8 * x)
    return jnp.stack([jnp.zeros_like(x), dog, fox], axis=-1)


def overview() -> Figure:
    figure, (copies_ax, votes_ax, radius_ax) = plt.subplots(
        1, 3, figsize=(10.5, 3.1), width_ratios=[1, 0.85, 1]
    )
    sj.plot.decision_regions(classifier, CORNERS, ax=copies_ax)
    copies = SIGMA * jax.random.normal(KEY, (250, 2))
    copies_ax.autoscale(False)
    copies_ax.scatter(*copies.T, s=7, c=CLASS_COLOURS[classifier(copies).argmax(axis=1)], lw=0)
    _label_plane(copies_ax, "1. Classify noisy copies of the input")

    cert = sj.certify(KEY, classifier, INPUT, NOISE)
    votes = sj.sample_counts(KEY, classifier, INPUT, NOISE, num_samples=100_000)[0]
    shares = np.asarray(votes / votes.sum())
    bars = votes_ax.bar(CLASS_NAMES, shares, color=CLASS_COLOURS)
    votes_ax.bar_label(bars, fmt="{:.1%}", padding=2)
    votes_ax.set(title="2. Count their votes", yticks=[], ylim=(0, 1.05))
    votes_ax.spines[["left", "top", "right"]].set_visible(False)

    sj.plot.decision_regions(classifier, CORNERS, noise=NOISE, num_samples=4000, ax=radius_ax)
    sj.plot.certified_regions(cert, INPUT, ax=radius_ax)
    radius = float(cert.radius[0])
    radius_ax.annotate("", (-radius, 0), (0, 0), arrowprops={"arrowstyle": "->", "shrinkB": 0})
    radius_ax.text(0, -radius - 0.08, "certified radius", ha="center", va="top")
    _label_plane(radius_ax, "3. In the circle, the winner stays")
    return figure


def _label_plane(ax: plt.Axes, title: str) -> None:
    ax.plot(0, 0, "o", color="black", markeredgecolor="white", markersize=8)
    ax.set(title=title, xlabel="", ylabel="", xticks=[], yticks=[])
    places = [(-1.5, 1.35), (1.1, 1.35), (1.1, -1.5)]
    for name, colour, place in zip(CLASS_NAMES, CLASS_COLOURS, places, strict=True):
        ax.text(*place, name, color=colour, weight="bold")


def worst_case() -> Figure:
    figure, (densities_ax, bounds_ax) = plt.subplots(1, 2, figsize=(10, 3.6))
    sj.plot.shifted_gaussians(0.9, distance=0.4, sigma=SIGMA, ax=densities_ax)
    densities_ax.set_title("The worst case, for a shift of 0.4")
    sj.plot.shift_bound(0.9, SIGMA, ax=bounds_ax)
    bounds_ax.set_title("The worst case, for every shift")
    return figure


def cost_of_sampling() -> Figure:
    figure, ax = plt.subplots(figsize=(7, 3.6))
    misses = np.geomspace(0.5, 1e-5, 200)
    ax.plot(misses, -ndtri(misses), "--", color="black", label="if p were known")
    for num_samples in [100_000, 10_000, 1000, 100]:
        votes = num_samples * (1 - misses)
        radii = sj.radius_from_counts(votes, num_samples, sj.Gaussian(1.0))
        ax.plot(misses, radii, label=f"from {num_samples:,} samples")
    ax.set(xscale="log", xlim=(0.5, 1e-5), ylim=(0, 4.5))
    ax.set(xlabel="share of the votes for the top class", ylabel="radius, in sigmas")
    ticks = [0.5, 0.1, 1e-2, 1e-3, 1e-4, 1e-5]
    ax.set_xticks(ticks, [f"{100 * (1 - miss):g}%" for miss in ticks])
    ax.minorticks_off()
    ax.legend(frameon=False)
    return figure


def noisy_digit() -> Figure:
    figure, ax = plt.subplots(figsize=(7, 1.5))
    sj.plot.noisy_images(KEY, sj.datasets.digits().test.inputs[0], sj.Gaussian(0.25), ax=ax)
    ax.set(ylabel="", yticks=[])
    return figure


if __name__ == "__main__":
    plt.style.use(["tableau-colorblind10", {"figure.constrained_layout.use": True}])
    for draw in [overview, worst_case, cost_of_sampling, noisy_digit]:
        name = draw.__name__.replace("_", "-")
        draw().savefig(Path(__file__).with_name(f"{name}.png"), dpi=150, bbox_inches="tight")
