"""The pictures of votes and lengths, which any input has, and those of an image."""

from collections.abc import Sequence

import numpy as np

from smoothjax._certification.certificate import ABSTAIN
from smoothjax._display import format_radius
from smoothjax._explore.attacker import Attack
from smoothjax._explore.canvas import BLUE, GREY, INK, RED, Drawing, short_label
from smoothjax._explore.gradient import Gradient
from smoothjax._explore.subject import Subject, Verdict, least_scale
from smoothjax._explore.wording import format_length
from smoothjax._noise.ablation import MOST_CHANNELS

_MOST_BARS = 6
_IMAGES_HEIGHT = 1.9  # In inches.
_LENGTHS_HEIGHT = 1.9


def votes_panel(subject: Subject, verdict: Verdict, attack: Attack | None) -> Drawing:
    """The classes with the most votes, before and after any attack, and the bound."""
    title = "Votes" if attack is None else "Votes before and after the attack"
    drawing = Drawing(title, left=1.3, has_legend=True)
    ax = drawing.ax
    most = verdict.votes if attack is None else np.maximum(verdict.votes, attack.after.votes)
    count = np.clip(np.count_nonzero(most), 2, _MOST_BARS)
    shown = np.argsort(-most, kind="stable")[:count]
    shown = shown[np.argsort(-verdict.votes[shown], kind="stable")]
    lines = np.arange(len(shown))
    total = verdict.choice.num_samples
    if attack is None:
        colours = [BLUE if label == verdict.prediction else GREY for label in shown]
        ax.barh(lines, verdict.votes[shown] / total, 0.7, color=colours)
    else:
        ax.barh(lines - 0.2, verdict.votes[shown] / total, 0.4, color=BLUE, label="before")
        ax.barh(lines + 0.2, attack.after.votes[shown] / total, 0.4, color=RED, label="after")
    ax.axvline(0.5, color=INK, linestyle=":", linewidth=1, label="a majority")
    if verdict.prediction != ABSTAIN:
        # The bound is of the input itself, so it crosses only the bar that it belongs to.
        line = shown.tolist().index(verdict.prediction)
        bottom = line + 0.45 if attack is None else line
        ax.plot([verdict.bound] * 2, [line - 0.5, bottom], color=INK, label="lower bound")
    ax.set_yticks(lines, [short_label(subject.name(label)) for label in shown.tolist()])
    ax.set(xlim=(0, 1.02), xlabel="share of the samples", ylim=(max(len(shown), 3) - 0.4, -0.6))
    drawing.add_legend()
    return drawing


def lengths_panel(attack: Attack) -> Drawing:
    """The certified radius beside the length of the attack."""
    drawing = Drawing("The radius and the attack", height=_LENGTHS_HEIGHT, left=1.3)
    before = attack.before
    name = "attack"
    if attack.was_searched:
        name = "shortest attack\nfound" if attack.has_changed_answer else "longest attack\ntried"
    outcome = RED if attack.has_changed_answer else GREY
    bars = drawing.ax.barh([0, 1], [before.radius, attack.length], 0.55, color=[BLUE, outcome])
    figures = [format_radius(before.radius), format_length(attack.length)]
    drawing.ax.bar_label(bars, figures, padding=3, color=INK, fontsize="small")
    drawing.ax.set_yticks([0, 1], ["certified radius", name])
    unit = " in sigmas" if before.in_sigmas else ""
    drawing.ax.set(
        xlim=(0, 1.25 * max(before.radius, attack.length) or 1),
        ylim=(1.6, -0.6),
        xlabel=f"l{before.noise.norm:g} length{unit}",
    )
    return drawing


def sweep_panel(here: Verdict, sweep: Sequence[Verdict]) -> Drawing:
    """The radius at each scale. Another class than that of the chosen scale is marked."""
    name = here.noise.scale_field_name
    samples = sweep[0].choice.num_samples
    drawing = Drawing(f"The radius against {name}, at {samples:,} samples", has_legend=True)
    ax = drawing.ax
    factors = np.array([verdict.choice.factor for verdict in sweep])
    scales = np.array([least_scale(verdict.noise) for verdict in sweep])
    radii = np.array([verdict.radius for verdict in sweep])
    ceilings = np.array([verdict.ceiling for verdict in sweep])
    classes = np.array([verdict.prediction for verdict in sweep])
    ax.set(xlabel=name, ylabel="radius")
    if np.ndim(here.noise.scale_as_given):
        scales = factors
        ax.set_xlabel(f"factor on each {name}")
    if here.in_sigmas:  # A unit that grows with the noise would hide the gain from more of it.
        radii = radii * factors
        ceilings = ceilings * factors
        ax.set_ylabel("in sigmas at factor 1")

    ax.plot(scales, ceilings, ":", color=INK, label="ceiling")
    ax.plot(scales, radii, ".-", color=BLUE, label="radius")
    is_other = (classes != ABSTAIN) & (classes != here.leader)
    if is_other.any():
        ax.plot(scales[is_other], radii[is_other], "s", color=RED, label="another class")
    is_here = factors == here.choice.factor
    ax.plot(scales[is_here], radii[is_here], "o", color=INK, fillstyle="none", markersize=9)
    top = 1.15 * max(radii.max(), ceilings[is_here].max() / 2)
    ax.set(xlim=(0, None), ylim=(-0.04 * top, top))
    drawing.add_legend()
    return drawing


def copies_panel(subject: Subject, verdict: Verdict) -> Drawing:
    images = [subject.input(verdict.choice.index), *subject.copies(verdict.choice, 2)]
    return _images("The input and noisy copies", images, ["input", "noisy", "noisy"])


def image_gradient_panel(gradient: Gradient) -> Drawing:
    caption = "adding this enlarges the radius" if gradient.values.any() else "it is 0 here"
    return _images(f"Gradient of the {gradient.of}", [_around_grey(gradient.values)], [caption])


def perturbation_panel(attack: Attack) -> Drawing:
    largest = np.abs(attack.shift).max()
    magnified = f"perturbation × {0.5 / largest:.3g}" if largest else "no perturbation"  # noqa: RUF001
    images = [attack.moved - attack.shift, _around_grey(attack.shift), attack.moved]
    return _images("The attack", images, ["input", magnified, "attacked"])


def _images(title: str, images: Sequence[np.ndarray], captions: Sequence[str]) -> Drawing:
    """Side by side, each over its caption."""
    drawing = Drawing(title, height=_IMAGES_HEIGHT, left=0.12, bottom=0.28)
    ax = drawing.ax
    look = {"cmap": "gray", "vmin": 0, "vmax": 1, "interpolation": "nearest"}
    pictures = [_channels_last(image).clip(0, 1) for image in images]
    height, width, _ = pictures[0].shape
    starts = 1.04 * width * np.arange(len(pictures))
    for start, picture in zip(starts, pictures, strict=True):
        ax.imshow(picture, extent=(start, start + width, height, 0), **look)
    ax.set(xlim=(0, starts[-1] + width), yticks=[], frame_on=False)
    ax.set_xticks(starts + width / 2, captions)
    ax.tick_params(length=0)
    return drawing


def _around_grey(values: np.ndarray) -> np.ndarray:
    """Brings values of either sign to [0, 1], with 0 in the middle."""
    return 0.5 + values / (2 * np.abs(values).max() or 1)


def _channels_last(image: np.ndarray) -> np.ndarray:
    """With one channel or three."""
    pixels = np.atleast_3d(image).astype(float)
    if pixels.shape[2] > MOST_CHANNELS:
        pixels = np.moveaxis(pixels, 0, 2)
    channels = 3 if pixels.shape[2] >= 3 else 1
    return pixels[..., :channels]
