"""The pictures of an input with two features: the whole plane, and a close-up of the input.

Both show the classes of the smoothed classifier, from votes on a grid. Those are an estimate. The
certified region is the certificate's own, whatever its shape.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._certification.certificate import ABSTAIN
from smoothjax._explore.attacker import Attack
from smoothjax._explore.canvas import GREY, INK, Drawing, short_label
from smoothjax._explore.gradient import Gradient
from smoothjax._explore.subject import Subject, Tick, Verdict
from smoothjax._noise.base import Noise, is_added, is_built_in
from smoothjax._training.noisy import Noised, logits_of
from smoothjax._validation import Context
from smoothjax.plot._plane import extent_of, fill_classes, grid_between, region_edges, share_a_unit
from smoothjax.plot._style import colour

_GRID_SIZE = 44
_VOTES = 200  # At each point of the grid.
_COPIES_SHOWN = 150
_ATTACK_COLOUR = "#E020C0"  # No class has it.
_HEIGHT = 3.5  # In inches.
_WIDTH_OVER_HEIGHT = 1.42  # Of the axes, within the margins of such a drawing.
_CLOSE_UP = 2.5  # The least reach of the close-up, in deviations of the noise.


class _VotedGrid(NamedTuple):
    """Points as `[size, size, 2]`, and the votes of each class at them."""

    points: np.ndarray
    votes: np.ndarray

    @property
    def classes(self) -> np.ndarray:
        return self.votes.argmax(axis=1).reshape(self.points.shape[:2])

    def classes_near(self, points: np.ndarray) -> np.ndarray:
        """Those of the nearest grid points, for points that the grid covers."""
        low = self.points[0, 0]
        high = self.points[-1, -1]
        cells = np.rint((points - low) / (high - low) * (_GRID_SIZE - 1)).astype(int)
        return self.classes[cells[:, 0], cells[:, 1]]


class Plane:
    """Draws the inputs of one model. It keeps the votes on the whole plane for the next input."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._points, self._labels = subject.some_inputs()
        self._last_grids: dict[object, _VotedGrid] = {}
        self._votes_at = jax.jit(self._count_votes)

    def whole(self, verdict: Verdict, tick: Tick) -> Drawing:
        x = self._subject.input(verdict.choice.index)
        low, high = extent_of(np.vstack([self._points, x]))
        grid = self._voted_grid(verdict, low, high, tick)
        drawing = self._draw("Classes of the smoothed classifier", verdict, grid)
        # An input without a label takes the class of the place where it lies.
        labels = np.where(self._labels >= 0, self._labels, grid.classes_near(self._points))
        for label in np.unique(labels).tolist():
            drawing.ax.plot(
                *self._points[labels == label].T, ".", markersize=3, color=colour(label)
            )
        meaning = "inputs, by label" if (self._labels >= 0).any() else "inputs"
        drawing.ax.plot([], [], ".", color=INK, label=meaning)
        self._name_regions(drawing, grid)
        drawing.add_legend()
        return drawing

    def close_up(
        self, verdict: Verdict, gradient: Gradient | None, attack: Attack | None, tick: Tick
    ) -> Drawing:
        x = self._subject.input(verdict.choice.index)
        copies = self._subject.copies(verdict.choice, _COPIES_SHOWN)
        reach = np.maximum(_CLOSE_UP * copies.std(axis=0), 1.2 * np.abs(_edge(verdict)).max(axis=0))
        if attack is not None:
            reach = np.maximum(reach, 1.2 * np.abs(attack.shift))
        # A feature without noise has no reach of its own.
        low, high = extent_of(np.vstack([self._points, x]))
        reach = np.where(np.ptp(copies, axis=0) > 0, reach, (high - low) / 4)

        grid = self._voted_grid(verdict, x - reach, x + reach, tick)
        drawing = self._draw("Around the input", verdict, grid)
        ax = drawing.ax
        ax.plot(*copies.T, ".", color=GREY, markersize=2, label="noisy copies", zorder=1)
        if gradient is not None:
            # Each feature counts by its noise, so that the arrow does not depend on their units.
            direction = gradient.values * np.square(verdict.noise.scale_as_given, dtype=float)
            if direction.any():
                tip = x + 0.6 * direction / np.linalg.norm(direction / reach)
                _add_arrow(drawing, x, tip, INK, "gradient")
        if attack is not None and attack.length:
            _add_arrow(drawing, x, attack.moved, _ATTACK_COLOUR, "attack")
        drawing.add_legend()
        return drawing

    def _name_regions(self, drawing: Drawing, grid: _VotedGrid) -> None:
        """Writes each class's name at its point that is nearest to its middle."""
        classes = grid.classes
        for label in np.unique(classes).tolist():
            cells = np.argwhere(classes == label)
            middle = cells[np.square(cells - cells.mean(axis=0)).sum(axis=1).argmin()]
            name = short_label(self._subject.name(label))
            look = {"ha": "center", "va": "center", "fontsize": "small", "fontweight": "bold"}
            drawing.ax.text(*grid.points[tuple(middle)], name, color=INK, zorder=6, **look)

    def _draw(self, title: str, verdict: Verdict, grid: _VotedGrid) -> Drawing:
        """The classes on a grid, and the input in its certified region."""
        subject = self._subject
        drawing = Drawing(title, height=_HEIGHT, left=0.7, has_legend=True)
        ax = drawing.ax
        fill_classes(ax, grid.points, grid.votes, line=INK)
        x = subject.input(verdict.choice.index)
        if verdict.prediction != ABSTAIN and verdict.noise.norm != 0:
            edge = x + _edge(verdict)
            look = {"color": colour(verdict.prediction), "zorder": 3}
            ax.fill(*edge.T, alpha=0.25, linewidth=0, **look)
            ax.plot(*edge.T, label="certified", gid="certified-region", **look)
        ax.plot(*x, "o", color=INK, markersize=5, zorder=5)
        ax.set(xlim=grid.points[[0, -1], 0, 0], ylim=grid.points[0, [0, -1], 1])
        ax.set(xlabel=short_label(subject.title(0)), ylabel=short_label(subject.title(1)))
        ax.locator_params(nbins=5)
        ax.ticklabel_format(scilimits=(-3, 6))
        return drawing

    def _voted_grid(
        self, verdict: Verdict, low: np.ndarray, high: np.ndarray, tick: Tick
    ) -> _VotedGrid:
        """A grid that covers the box between two corners."""
        corners = np.stack([low, high])
        if share_a_unit(corners) and share_a_unit(np.vstack([self._points, corners])):
            low, high = _to_scale(low, high)
        choice = verdict.choice
        _, context = self._subject.batch(choice.index)
        # Each input's own context holds for the whole plane.
        identity = (choice.factor, *low, *high, None if context is None else choice.index)
        grid = self._last_grids.pop(identity, None)
        if grid is None:
            points = grid_between(low, high, _GRID_SIZE)
            votes = []
            for number, line in enumerate(points):
                tick(number / _GRID_SIZE)
                votes.append(np.asarray(self._votes_at(line, context, verdict.noise)))
            grid = _VotedGrid(points, np.concatenate(votes))
        newest = list(self._last_grids.items())[-2:]  # The other picture's is among them.
        self._last_grids = dict([*newest, (identity, grid)])
        return grid

    def _count_votes(self, points: jax.Array, context: Context, noise: Noise) -> jax.Array:
        """With the same noise at every point, the boundary comes out smooth."""
        subject = self._subject
        drawn = Noised.of(subject.key, subject.model, points[:1], noise, _VOTES, None).drawn
        if is_added(noise) and is_built_in(type(noise)):
            # Such noise is symmetric. In mirrored pairs it leaves a straight boundary where it is.
            # Otherwise chance would move that, perhaps into the certified region.
            half = drawn[:, : _VOTES // 2]
            drawn = jnp.concatenate([half, -half], axis=1)
        copies = noise.add_to_inputs(points[:, None], drawn).reshape(1, -1, 2)
        logits = logits_of(subject.model, copies, context, frozen=True)
        chosen = jnp.where(jnp.isnan(logits).any(-1), -1, logits.argmax(-1))  # -1 is no class.
        votes = jax.nn.one_hot(chosen, logits.shape[-1])
        return votes.reshape(len(points), _VOTES, -1).sum(1)


def _edge(verdict: Verdict) -> np.ndarray:
    """That of the certified region, as shifts. A number of features is no region in the plane."""
    if verdict.noise.norm == 0:
        return np.zeros((1, 2))
    return region_edges(verdict.certificate)[0]


def _to_scale(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Widens a box to the shape of the axes, so that a circle looks like one."""
    shape = np.array([_WIDTH_OVER_HEIGHT, 1])
    half = shape * ((high - low) / shape).max() / 2
    centre = (low + high) / 2
    return centre - half, centre + half


def _add_arrow(drawing: Drawing, start: np.ndarray, tip: np.ndarray, ink: str, name: str) -> None:
    look = {"arrowstyle": "-|>", "color": ink, "mutation_scale": 14, "shrinkA": 0, "shrinkB": 0}
    arrow = drawing.ax.annotate("", tip, start, arrowprops=look, zorder=4)
    arrow.arrow_patch.set_gid(f"{name}-arrow")
    drawing.ax.plot([], [], ">", color=ink, markersize=5, label=name)  # For the legend.
