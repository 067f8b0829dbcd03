"""Pictures of the Gaussian shift bound."""

import numpy as np
from jax.scipy.special import ndtri
from jax.scipy.stats import norm as normal

from smoothjax._bounds.shift import certified_radius, gaussian_shift_bound
from smoothjax._display import format_radius
from smoothjax.plot._style import LOOK, Axes, colour, labelled_axes, line_style


def shifted_gaussians(p: float, distance: float, sigma: float, *, ax: Axes = None) -> Axes:
    """The noise along a shift, before and after, and the set of mass `p` that loses the most."""
    lower = float(gaussian_shift_bound(p, distance, sigma).lower)
    ax = labelled_axes(ax, "position along the shift", "density")
    x = np.linspace(-4 * sigma, distance + 4 * sigma, 600)
    edge = sigma * float(ndtri(p))
    for number, (label, centre, mass) in enumerate([("before", 0, p), ("after", distance, lower)]):
        density = np.asarray(normal.pdf(x, centre, sigma))
        ax.plot(x, density, label=f"{label}: mass {mass:.3f} in the set", **line_style(number))
        ax.fill_between(x, density, where=x <= edge, color=colour(number), alpha=0.25, lw=0)
    ax.axvline(edge, ymax=0.72, color="black", linewidth=1, label="edge of the worst set")
    ax.set_ylim(0, 1.45 * density.max())
    ax.legend(loc="upper left", **LOOK)
    return ax


def shift_bound(
    p_top: float, sigma: float, *, p_runner_up: float | None = None, ax: Axes = None
) -> Axes:
    """The least the top class can keep and the most a rival can gain. They cross at the radius."""
    rival = 1 - p_top if p_runner_up is None else p_runner_up
    radius = float(certified_radius(p_top, sigma, p_runner_up=rival))
    ax = labelled_axes(ax, "l2 length of the shift", "probability")
    distances = np.linspace(0, 4 * sigma, 200)
    least, most = (gaussian_shift_bound(p, distances, sigma) for p in (p_top, rival))
    ax.plot(distances, least.lower, label="top class, at least", **line_style(0))
    ax.plot(distances, most.upper, label="runner-up, at most", **line_style(1))
    ax.axvline(radius, color="black", linewidth=1, label=f"radius {format_radius(radius, 3)}")
    ax.set(xlim=(0, distances[-1]), ylim=(0, 1))
    ax.legend(**LOOK)
    return ax
