"""The widget's four pictures, as PNG files. They use no pyplot, so any thread may draw them."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from smoothjax._explore.subject import Choice, Subject, Verdict
from smoothjax._noise.by_feature import is_clean
from smoothjax.plot._style import LEGEND_LOOK, Axes, colour, literal

_MOST_BARS = 8
_MOST_FEATURES = 12
_MOST_POINTS = 500
_MOST_CHANNELS = 4
_LONGEST_NAME = 16
_WIDTH = 3.8  # In inches.
_HEIGHT = 2.4
_DPI = 120
_USUAL_TOP = 0.88  # Of the axes, as a share of the height.

_BLUE = colour(0)
_RED = colour(1)
_LIGHT_BLUE = colour(5)
_GREY = colour(6)


def input_panel(subject: Subject, choice: Choice, verdict: Verdict, shift: np.ndarray) -> bytes:
    """The input and its noisy copies, with the attacked input if there is one."""
    x = subject.input(choice.row)
    attacked = x + shift if shift.any() else None
    if _is_image(x):
        return _png(_image_with_copies(subject, choice, x, attacked))
    if x.shape == (2,):
        return _png(_point_with_copies(subject, choice, x, attacked, verdict.radius))
    return _png(_features_with_copies(subject, choice, x, attacked))


def _image_with_copies(
    subject: Subject, choice: Choice, x: np.ndarray, attacked: np.ndarray | None
) -> Axes:
    ax = _axes("The input and noisy copies", left=0.02, bottom=0.1)
    pictures = [x, *subject.copies(choice, 2)]
    titles = ["input", "noisy", "noisy"]
    if attacked is not None:
        pictures.append(attacked)
        titles.append("attacked")
    white_column = [(0, 0), (0, 1), (0, 0)]
    strip = np.hstack([np.pad(_pixels(p), white_column, constant_values=1) for p in pictures])
    ax.imshow(strip[:, :-1].clip(0, 1), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    centres = (np.arange(len(pictures)) + 0.5) * strip.shape[1] / len(pictures) - 1
    ax.set(yticks=[], frame_on=False)
    ax.set_xticks(centres, titles)
    return ax


def _point_with_copies(
    subject: Subject, choice: Choice, x: np.ndarray, attacked: np.ndarray | None, radius: float
) -> Axes:
    ax = _plane(subject, "Noisy copies and the certified ball")
    ax.scatter(*subject.copies(choice, 150).T, s=5, color=_LIGHT_BLUE, linewidths=0)
    if subject.noise.norm != 0:  # A number of features is no ball in the plane.
        angles = np.linspace(0, 2 * np.pi, 121)
        rays = np.stack([np.cos(angles), np.sin(angles)], axis=1)
        ball = radius * rays / np.linalg.norm(rays, subject.noise.norm, axis=1)[:, None]
        ball = np.where(is_clean(subject.noise, ball.shape), 0, ball)
        ax.plot(*(x + ball).T, color=_BLUE)
    ax.plot(*x, "o", color="black", markersize=4)
    if attacked is not None:
        ax.plot(*attacked, "x", color=_RED)
    return ax


def _features_with_copies(
    subject: Subject, choice: Choice, x: np.ndarray, attacked: np.ndarray | None
) -> Axes:
    number = 30
    copies = subject.copies(choice, number).reshape(number, -1)
    shown = np.arange(min(x.size, _MOST_FEATURES))
    ax = _feature_axes(subject, "The input and noisy copies", shown)
    lines = np.tile(shown, (number, 1))
    ax.scatter(copies[:, shown], lines, s=5, color=_LIGHT_BLUE, linewidths=0)
    ax.plot(x.ravel()[shown], shown, "o", color="black", markersize=4)
    if attacked is not None:
        ax.plot(attacked.ravel()[shown], shown, "x", color=_RED)
    return ax


def votes_panel(subject: Subject, choice: Choice, verdict: Verdict) -> bytes:
    """The classes with the most votes, and the bound on the certified one."""
    ax = _axes("Votes", left=0.3)
    top = np.argsort(-verdict.votes, kind="stable")[:_MOST_BARS]
    colours = [_BLUE if label == verdict.prediction else _GREY for label in top]
    ax.barh(range(len(top)), verdict.votes[top] / choice.num_samples, color=colours)
    ax.set_yticks(range(len(top)), [_short(subject.name(label)) for label in top.tolist()])
    ax.axvline(0.5, color=_GREY, linestyle=":", label="a majority")
    if verdict.bound:
        ax.axvline(verdict.bound, color=_RED, label="lower bound")
    lines = max(len(top), 4)  # With few classes, the legend goes under their bars.
    ax.set(xlim=(0, 1.02), xlabel="share of the samples", ylim=(lines - 0.5, -0.5))
    ax.legend(loc="lower left", handlelength=1.2, **LEGEND_LOOK)
    return _png(ax)


def gradient_panel(subject: Subject, choice: Choice, slope: np.ndarray | None) -> bytes:
    """Where a change of the input would move its radius the most."""
    title = "Gradient of the radius"
    x = subject.input(choice.row)
    if slope is None or not slope.any():
        ax = _axes(title)
        ax.text(0.5, 0.5, "None here", ha="center", transform=ax.transAxes)
        ax.set_axis_off()
    elif _is_image(x):
        ax = _axes(title, left=0.02, bottom=0.1)
        pixels = _pixels(slope)
        ax.imshow(0.5 + pixels / (2 * np.abs(pixels).max()), cmap="gray", vmin=0, vmax=1)
        ax.set(xticks=[], yticks=[], xlabel="adding this enlarges the radius")
    elif x.shape == (2,):
        ax = _plane(subject, title)
        ax.quiver(*x, *slope, color=_RED, angles="xy", scale=6)
    else:
        shown = np.argsort(-np.abs(slope.ravel()))[:_MOST_FEATURES]
        ax = _feature_axes(subject, title, shown)
        ax.barh(range(len(shown)), slope.ravel()[shown], color=_BLUE)
    return _png(ax)


def sweep_panel(subject: Subject, choice: Choice, by_factor: Mapping[float, Verdict]) -> bytes:
    """The radius at each scale. Another class than the chosen scale's is marked."""
    name = subject.noise.scale_field_name
    ax = _axes(f"The radius against {name}", top=0.78)
    here = by_factor[choice.factor]
    scales = np.array([subject.scale_at(factor) for factor in by_factor])
    radii = np.array([verdict.radius for verdict in by_factor.values()])
    ceilings = np.array([verdict.ceiling for verdict in by_factor.values()])
    classes = np.array([verdict.prediction for verdict in by_factor.values()])
    ax.plot(scales, ceilings, ":", color=_GREY, label="ceiling")
    ax.plot(scales, radii, ".-", color=_BLUE, label="radius")
    other = (classes >= 0) & (classes != here.votes.argmax())
    if other.any():
        ax.plot(scales[other], radii[other], "s", color=_RED, label="another class")
    ax.plot(subject.scale_at(choice.factor), here.radius, "o", color="black", fillstyle="none")
    top = 1.15 * max(radii.max(), here.ceiling / 2)
    ax.set(xlabel=name, xlim=(0, None), ylim=(-0.04 * top, top))
    ax.legend(loc=(0, 1), ncols=3, columnspacing=1, **LEGEND_LOOK)
    return _png(ax)


def side_by_side(pictures: Sequence[bytes]) -> bytes:
    """Four panels as one picture, in two rows."""
    panels = [np.asarray(Image.open(io.BytesIO(picture))) for picture in pictures]
    whole = np.vstack([np.hstack(panels[:2]), np.hstack(panels[2:])])
    file = io.BytesIO()
    Image.fromarray(whole).save(file, "png", optimize=True)
    return file.getvalue()


def _axes(title: str, *, left: float = 0.14, bottom: float = 0.2, top: float = _USUAL_TOP) -> Axes:
    """Margins are fixed, since an automatic layout would draw everything twice."""
    figure = Figure((_WIDTH, _HEIGHT), _DPI)
    figure.set_layout_engine("none")
    ax = figure.add_axes((left, bottom, 0.97 - left, top - bottom))
    # Every title is at the same height, even if a legend is between it and the axes.
    lowered_by = round(72 * _HEIGHT) * (_USUAL_TOP - top)  # In points, of which an inch has 72.
    ax.set_title(literal(title), fontsize="medium", pad=6 + lowered_by)
    ax.tick_params(labelsize="small")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _plane(subject: Subject, title: str) -> Axes:
    """Axes with the other inputs in light grey."""
    ax = _axes(title, bottom=0.12)
    points = subject.data.take(np.arange(min(len(subject.data), _MOST_POINTS))).inputs
    ax.scatter(*points.T, s=4, color="0.8", linewidths=0)
    ax.set_aspect("equal", "datalim")
    return ax


def _feature_axes(subject: Subject, title: str, shown: np.ndarray) -> Axes:
    """Axes with a line for each of these features, from the top down."""
    ax = _axes(title, left=0.36, bottom=0.12)
    columns = dict(enumerate(subject.columns))
    names = [_short(columns.get(feature, f"feature {feature}")) for feature in shown.tolist()]
    ax.set_yticks(range(len(shown)), names)
    ax.set_ylim(len(shown) - 0.5, -0.5)
    return ax


def _is_image(x: np.ndarray) -> bool:
    if x.ndim == 3:
        return min(x.shape[0], x.shape[2]) <= _MOST_CHANNELS
    return x.ndim == 2


def _pixels(image: np.ndarray) -> np.ndarray:
    """With one or three channels, last."""
    pixels = np.atleast_3d(image).astype(float)
    if pixels.shape[2] > _MOST_CHANNELS:
        pixels = np.moveaxis(pixels, 0, 2)
    channels = 3 if pixels.shape[2] >= 3 else 1
    return pixels[..., :channels]


def _short(name: str) -> str:
    if len(name) > _LONGEST_NAME:
        name = name[: _LONGEST_NAME - 1] + "…"
    return literal(name)


def _png(ax: Axes) -> bytes:
    file = io.BytesIO()
    ax.figure.savefig(file, format="png", pil_kwargs={"compress_level": 1})  # The quickest.
    return file.getvalue()
