"""The widget's four pictures, as PNG files. They use no pyplot, so any thread may draw them."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from smoothjax._explore.subject import Choice, Subject, Verdict
from smoothjax.plot._style import LEGEND_LOOK, Axes, colour, literal

_MOST_BARS = 8
_MOST_POINTS = 500
_DPI = 120


def input_panel(subject: Subject, choice: Choice, verdict: Verdict, shift: np.ndarray) -> bytes:
    """The input and its noisy copies, with the attacked input if there is one."""
    x = subject.input(choice.row)[0][0]
    if _is_image(x):
        ax, copies = _axes("The input and noisy copies", 0.02, 0.1), subject.copies(choice, 2)
        pictures, titles = [x, *copies, x + shift], ["input", "noisy", "noisy", "attacked"]
        tiles = [_pixels(picture) for picture in pictures[: 3 + bool(shift.any())]]
        strip = np.hstack([np.pad(t, [(0, 0), (0, 1), (0, 0)], constant_values=1) for t in tiles])
        ax.imshow(strip[:, :-1].clip(0, 1), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        centres = (np.arange(len(tiles)) + 0.5) * strip.shape[1] / len(tiles) - 1
        ax.set(yticks=[], frame_on=False)
        ax.set_xticks(centres, titles[: len(tiles)])
    elif x.shape == (2,):
        ax = _plane(subject, "Noisy copies and the certified ball")
        ax.scatter(*subject.copies(choice, 150).T, s=5, color=colour(5), linewidths=0)
        rays = np.stack([f(np.linspace(0, 2 * np.pi, 121)) for f in (np.cos, np.sin)], 1)
        ball = verdict.radius * rays / np.linalg.norm(rays, subject.noise.norm or 2, 1)[:, None]
        ax.plot(*(x + ball * bool(subject.noise.norm)).T, color=colour(0))
        ax.plot(*x, "o", color="black", markersize=4)
        ax.plot(*(x + shift)[:, None][:, : int(shift.any())], "x", color=colour(1))
    else:
        copies = subject.copies(choice, 30).reshape(30, -1)
        ax, shown = _features(subject, "The input and noisy copies", np.arange(x.size))
        places = np.arange(len(shown))
        ax.scatter(copies[:, shown], np.tile(places, (30, 1)), 5, colour(5), linewidths=0)
        ax.plot(x.ravel()[shown], places, "o", color="black", markersize=4)
        if shift.any():
            ax.plot((x + shift).ravel()[shown], places, "x", color=colour(1))
    return _png(ax)


def votes_panel(subject: Subject, choice: Choice, verdict: Verdict) -> bytes:
    """The classes with the most votes, and the bound on the certified one."""
    ax = _axes("Votes", 0.3)
    top = np.argsort(-verdict.votes, kind="stable")[:_MOST_BARS]
    colours = [colour(0 if label == verdict.prediction else 6) for label in top]
    ax.barh(range(len(top)), verdict.votes[top] / choice.num_samples, color=colours)
    ax.set_yticks(range(len(top)), [_short(subject.name(label)) for label in top.tolist()])
    ax.axvline(0.5, color=colour(6), linestyle=":", label="a majority")
    if verdict.bound:
        ax.axvline(verdict.bound, color=colour(1), label="lower bound")
    ax.set(xlim=(0, 1.02), xlabel="share of the samples", ylim=(max(len(top), 4) - 0.5, -0.5))
    ax.legend(loc="lower left", handlelength=1.2, **LEGEND_LOOK)
    return _png(ax)


def gradient_panel(subject: Subject, choice: Choice, slope: np.ndarray | None) -> bytes:
    """Where a change of the input would move its radius the most."""
    title, x = "Gradient of the radius", subject.input(choice.row)[0][0]
    if slope is None or not slope.any():
        ax = _axes(title)
        ax.text(0.5, 0.5, "None here", ha="center", transform=ax.transAxes)
        ax.set_axis_off()
    elif _is_image(x):
        ax, pixels = _axes(title, 0.02, 0.1), _pixels(slope)
        ax.imshow(0.5 + pixels / (2 * np.abs(pixels).max()), cmap="gray", vmin=0, vmax=1)
        ax.set(xticks=[], yticks=[], xlabel="adding this enlarges the radius")
    elif x.shape == (2,):
        ax = _plane(subject, title)
        ax.quiver(*x, *slope, color=colour(1), angles="xy", scale=6)
    else:
        ax, shown = _features(subject, title, np.argsort(-np.abs(slope.ravel())))
        ax.barh(range(len(shown)), slope.ravel()[shown], color=colour(0))
    return _png(ax)


def sweep_panel(subject: Subject, choice: Choice, found: Sequence[tuple[float, Verdict]]) -> bytes:
    """The radius at each scale. Another class than the chosen scale's is marked."""
    name = subject.noise.scale_field_name
    ax, here = _axes(f"The radius against {name}", top=0.78), dict(found)[choice.factor]
    scales, radii, ceilings, classes = np.array(
        [(subject.scale_at(factor), v.radius, v.ceiling, v.prediction) for factor, v in found]
    ).T
    ax.plot(scales, ceilings, ":", color=colour(6), label="ceiling")
    ax.plot(scales, radii, ".-", color=colour(0), label="radius")
    if (other := (classes >= 0) & (classes != here.votes.argmax())).any():
        ax.plot(scales[other], radii[other], "s", color=colour(1), label="another class")
    ax.plot(subject.scale_at(choice.factor), here.radius, "o", color="black", fillstyle="none")
    top = 1.15 * max(radii.max(), here.ceiling / 2)
    ax.set(xlabel=name, xlim=(0, None), ylim=(-0.04 * top, top))
    ax.legend(loc=(0, 1), ncols=3, columnspacing=1, **LEGEND_LOOK)
    return _png(ax)


def side_by_side(pictures: Sequence[bytes]) -> bytes:
    """Four panels as one picture."""
    a, b, c, d = (np.asarray(Image.open(io.BytesIO(picture))) for picture in pictures)
    whole = Image.fromarray(np.vstack([np.hstack([a, b]), np.hstack([c, d])]))
    whole.save(file := io.BytesIO(), "png", optimize=True)
    return file.getvalue()


def _axes(title: str, left: float = 0.14, bottom: float = 0.2, top: float = 0.88) -> Axes:
    """Margins are fixed, since an automatic layout would draw everything twice."""
    (figure := Figure((3.8, 2.4), _DPI)).set_layout_engine("none")
    ax = figure.add_axes((left, bottom, 0.97 - left, top - bottom))
    ax.set_title(literal(title), fontsize="medium", pad=6 + 173 * (0.88 - top))
    ax.tick_params(labelsize="small")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _plane(subject: Subject, title: str) -> Axes:
    ax = _axes(title, bottom=0.12)
    points = subject.data.take(np.arange(min(len(subject.data), _MOST_POINTS))).inputs
    ax.scatter(*points.T, s=4, color="0.8", linewidths=0)
    ax.set_aspect("equal", "datalim")
    return ax


def _features(subject: Subject, title: str, order: np.ndarray) -> tuple[Axes, np.ndarray]:
    """Axes with a line for each of the first features in this order."""
    ax, shown = _axes(title, 0.36, 0.12), order[: _MOST_BARS + 4]
    names = dict(enumerate(subject.columns))
    ax.set_yticks(range(len(shown)), [_short(names.get(i, f"feature {i}")) for i in shown.tolist()])
    ax.set_ylim(len(shown) - 0.5, -0.5)
    return ax, shown


def _is_image(x: np.ndarray) -> bool:
    return x.ndim == 2 or (x.ndim == 3 and min(x.shape[0], x.shape[2]) <= 4)


def _pixels(image: np.ndarray) -> np.ndarray:
    """With one or three channels, last."""
    pixels = np.atleast_3d(image).astype(float)
    pixels = np.moveaxis(pixels, 0, 2) if pixels.shape[2] > 4 else pixels
    return pixels[..., : 3 if pixels.shape[2] >= 3 else 1]


def _short(name: str) -> str:
    return literal(name if len(name) <= 16 else name[:15] + "…")


def _png(ax: Axes) -> bytes:
    ax.figure.savefig(file := io.BytesIO(), format="png", pil_kwargs={"compress_level": 1})
    return file.getvalue()
