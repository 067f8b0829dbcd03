"""Figures that suit any theme. They use no pyplot, so any thread may draw them.

Nothing has a background, and all text and lines are in one grey, `INK`. In the widget a figure is
an SVG, in which the page's own text colour takes the place of that grey. A saved PNG keeps the
grey, which can be read on white and on black.
"""

import functools
import io
import math
from collections.abc import Sequence

from matplotlib.figure import Figure
from PIL import Image

from smoothjax.plot._style import LEGEND_LOOK, Axes, colour, literal

INK = "#808081"
BLUE = "#2B8CCC"  # Lighter than the plots' blue, which is lost on a dark page.
RED = colour(1)
GREY = "#999999"

_WIDTH = 4.4  # In inches.
_USUAL_HEIGHT = 2.3
_ABOVE = 0.3  # The room for the title, in inches. A legend needs `_LEGEND` more.
_LEGEND = 0.22
_DPI = 110
_LONGEST_NAME = 18


class Drawing:
    """One pair of axes under a title.

    Its margins are fixed, in inches, since an automatic layout would draw everything twice.
    """

    def __init__(
        self,
        title: str,
        *,
        height: float = _USUAL_HEIGHT,
        left: float = 0.6,
        bottom: float = 0.45,
        has_legend: bool = False,
    ) -> None:
        self.title = title
        self._figure = Figure((_WIDTH, height), _DPI)
        self._figure.set_layout_engine("none")
        self._figure.text(0.5, 1 - 0.18 / height, literal(title), ha="center", color=INK)
        above = _ABOVE + _LEGEND if has_legend else _ABOVE
        box = (left / _WIDTH, bottom / height, 0.97 - left / _WIDTH, 1 - (above + bottom) / height)
        self.ax: Axes = self._figure.add_axes(box)
        self.ax.grid(False)  # The user's own style may have one.
        self.ax.tick_params(labelsize="small", colors=INK)
        self.ax.spines[["top", "right"]].set_visible(False)
        self.ax.spines[:].set_color(INK)
        for axis in (self.ax.xaxis, self.ax.yaxis):
            axis.label.set(color=INK, fontsize="small")

    def add_legend(self) -> None:
        """In one row between the title and the axes."""
        handles, _ = self.ax.get_legend_handles_labels()
        self._figure.legend(
            handles=handles,
            loc="center",
            bbox_to_anchor=(0.5, 1 - (_ABOVE + _LEGEND / 3) / self._figure.get_figheight()),
            ncols=max(len(handles), 1),
            labelcolor=INK,
            columnspacing=0.9,
            handlelength=1.1,
            handletextpad=0.4,
            **LEGEND_LOOK,
        )

    def svg(self) -> str:
        """For use inside a page."""
        text = self._saved("svg").decode()
        text = text[text.index("<svg") :].replace(INK, "currentColor")
        # Matplotlib's one rule of style would otherwise apply to the whole page.
        return text.replace(">*{", ">.smoothjax-picture *{")

    @functools.cached_property
    def pixels(self) -> Image.Image:
        return Image.open(io.BytesIO(self._saved("png")))

    def _saved(self, kind: str) -> bytes:
        file = io.BytesIO()
        whole = self._figure.bbox_inches  # The user's own style may crop figures.
        self._figure.savefig(file, format=kind, transparent=True, dpi=_DPI, bbox_inches=whole)
        return file.getvalue()


def in_two_columns(drawings: Sequence[Drawing]) -> bytes:
    """All drawings as one PNG, row by row."""
    pictures = [drawing.pixels for drawing in drawings]
    rows = [pictures[2 * row : 2 * row + 2] for row in range(math.ceil(len(pictures) / 2))]
    heights = [max(picture.height for picture in row) for row in rows]
    width = pictures[0].width
    whole = Image.new("RGBA", (2 * width, sum(heights)))
    for number, row in enumerate(rows):
        for column, picture in enumerate(row):
            whole.paste(picture, (column * width, sum(heights[:number])))
    file = io.BytesIO()
    whole.save(file, "png")
    return file.getvalue()


def short_label(name: str) -> str:
    """A user's name for a class or a column, cut to fit beside an axis."""
    if len(name) > _LONGEST_NAME:
        name = name[: _LONGEST_NAME - 1] + "…"
    return literal(name)
