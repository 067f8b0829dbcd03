"""Pictures of the Gaussian shift bound."""

import numpy as np
from jax.scipy.special import ndtri
from jax.scipy.stats import norm as normal

from smoothjax._bounds.shift import certified_radius, gaussian_shift_bound
from smoothjax._display import format_radius
from smoothjax.plot._style import LEGEND_LOOK, Axes, colour, labelled_axes, line_style


def shifted_gaussians(p: float, distance: float, sigma: float, *, ax: Axes = None) -> Axes:
    """The noise along a shift, before and after, and the set of mass `p` that loses the most."""
    lower = float(gaussian_shift_bound(p, distance, sigma).lower)
    ax = labelled_axes(ax, "position along the shift", "density")
    x = np.linspace(-4 * sigma, distance + 4 * sigma, 600)
    edge = sigma * float(ndtri(p))

    def draw(number: int, label: str, centre: float, mass: float) -> float:
        """Draws one density, shades the set, and returns the height of the peak."""
        density = np.asarray(normal.pdf(x, centre, sigma))
        ax.plot(x, density, label=f"{label}: mass {mass:.3f} in the set", **line_style(number))
        ax.fill_between(x, density, where=x <= edge, color=colour(number), alpha=0.25, lw=0)
        return density.max()

    draw(0, "before", centre=0, mass=p)
    peak = draw(1, "after", centre=distance, mass=lower)
    ax.axvline(edge, ymax=0.72, color="black", linewidth=1, label="edge of the worst set")
    ax.set_ylim(0, 1.45 * peak)  # This leaves room for the legend.
    ax.legend(loc="upper left", **LEGEND_LOOK)
    return ax


def shift_bound(
    p_top: float, sigma: float, *, p_runner_up: float | None = None, ax: Axes = None
) -> Axes:
    """Bounds on the top class and its rival as the input moves. They cross at the radius."""
    rival = 1 - p_top if p_runner_up is None else p_runner_up
    radius = float(certified_radius(p_top, sigma, p_runner_up=rival))
    ax = labelled_axes(ax, "l2 length of the shift", "probability")
    distances = np.linspace(0, 4 * sigma, 200)
    least = gaussian_shift_bound(p_top, distances, sigma).lower
    most = gaussian_shift_bound(rival, distances, sigma).upper
    ax.plot(distances, least, label="top class, at least", **line_style(0))
    ax.plot(distances, most, label="runner-up, at most", **line_style(1))
    ax.axvline(radius, color="black", linewidth=1, label=f"radius {format_radius(radius, 3)}")
    ax.set(xlim=(0, distances[-1]), ylim=(0, 1))
    ax.legend(**LEGEND_LOOK)
    return ax
