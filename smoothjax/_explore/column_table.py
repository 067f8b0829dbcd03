"""An input's columns as a table in HTML, each on its own scale, ranked by their effect.

A gradient is per unit of its column, so a column in cents would rank below the same one in dollars.
A column's *effect* is the gradient times the column's spread over the inputs. No unit changes that.
"""

import html
from collections.abc import Sequence

import numpy as np

from smoothjax._certification.allowances import why_no_sigmas
from smoothjax._certification.certificate import ABSTAIN
from smoothjax._data.categories import Categories
from smoothjax._display import format_amount
from smoothjax._explore.attacker import Attack
from smoothjax._explore.gradient import Gradient
from smoothjax._explore.markup import small_print
from smoothjax._explore.subject import Subject, Verdict
from smoothjax._noise.by_feature import is_clean

_MOST_COLUMNS = 300  # More make a browser slow.
_CLEAR_OF_CHANCE = 3  # In standard errors. A smaller gradient from votes counts as none.
Cells = list[str]  # As HTML, with one for each column of the input.


class ColumnTable:
    """Tells of the inputs of one model. Features of any shape count as columns."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._inputs, _ = subject.some_inputs()

    def html(self, verdict: Verdict, gradient: Gradient | None, attack: Attack | None) -> str:
        x = self._subject.input(verdict.choice.index).ravel()
        is_fixed = np.asarray(is_clean(verdict.noise, self._subject.shape)).ravel()
        effects = np.zeros(x.size) if gradient is None else self._effects(verdict, gradient)
        shown = np.lexsort([-np.abs(effects), is_fixed])[:_MOST_COLUMNS].tolist()
        has_allowances = verdict.prediction != ABSTAIN and not why_no_sigmas(verdict.noise)
        alone = np.zeros(x.size)
        if has_allowances:
            alone = np.asarray(verdict.certificate.allowances()).ravel()
        moved = None if attack is None else attack.moved.ravel()

        table: dict[str, Cells] = {
            "column": [html.escape(self._subject.title(place)) for place in shown],
            "value": [self._value(place, x[place]) for place in shown],
            "on its own scale": [self._strip(place, x, alone, moved) for place in shown],
        }
        if has_allowances:
            together = np.asarray(verdict.certificate.allowances(at_once=True)).ravel()
            table["may move by,<br>one at a time"] = _allowances(alone[shown])
            table["may move by,<br>all at once"] = _allowances(together[shown])
        if gradient is not None:
            table["effect"] = _effect_bars(effects[shown])
        if attack is not None:
            shifts = attack.shift.ravel()[shown]
            table["the attack<br>moves it by"] = [_number(shift, "+", 3) for shift in shifts]
        notes = _notes(x.size, has_allowances, gradient, attack)
        return f'<div class="smoothjax-scroll">{_as_table(table)}</div>{small_print(notes)}'

    def _categories(self, place: int) -> Categories:
        return self._subject.categories[place] if self._subject.categories else ()

    def _value(self, place: int, value: float) -> str:
        categories = self._categories(place)
        return html.escape(categories[int(value)]) if categories else _number(value)

    def _effects(self, verdict: Verdict, gradient: Gradient) -> np.ndarray:
        is_clear = np.abs(gradient.values) > _CLEAR_OF_CHANCE * gradient.errors
        slopes = np.where(is_clear, gradient.values, 0).ravel()
        spreads = self._inputs.std(axis=0) if len(self._inputs) > 1 else 0
        # A column that is the same in all inputs has only its noise to go by.
        scales = np.broadcast_to(verdict.noise.scale_as_given, self._subject.shape).ravel()
        return slopes * np.where(spreads > 0, spreads, scales)

    def _strip(self, place: int, x: np.ndarray, alone: np.ndarray, moved: np.ndarray | None) -> str:
        """The range of the inputs, the allowance, the value and the attacked value, as marks."""
        if self._categories(place):  # They have no order.
            return ""
        value = float(x[place])
        seen = np.append(self._inputs[:, place], value)
        marks = {
            "range": (seen.min(), seen.max()),
            "allowed": (value - alone[place], value + alone[place]),
        }
        if moved is not None:
            marks["attacked"] = (moved[place], moved[place])
        marks["value"] = (value, value)
        low = np.min(list(marks.values()))
        width = np.ptp(list(marks.values())) or 1
        spans = [
            _span(kind, (start - low) / width, (end - start) / width)
            for kind, (start, end) in marks.items()
        ]
        hint = f"The inputs run from {_number(seen.min())} to {_number(seen.max())}"
        return f'<span class="smoothjax-strip" title="{hint}">{"".join(spans)}</span>'


def _allowances(amounts: np.ndarray) -> Cells:
    return [f"± {format_amount(amount)}" if amount > 0 else "may not change" for amount in amounts]


def _effect_bars(effects: np.ndarray) -> Cells:
    """An arrow for the direction that enlarges the radius, and a bar for the size."""
    cells = []
    for share in effects / (np.abs(effects).max() or 1):
        arrow = {1: "↑", 0: "", -1: "↓"}[int(np.sign(share))]
        bar = _span("size", 0, abs(share))
        cells.append(f'{arrow} <span class="smoothjax-strip effect">{bar}</span>')
    return cells


def _notes(
    size: int, has_allowances: bool, gradient: Gradient | None, attack: Attack | None
) -> str:
    notes = ["Each strip has the range of the inputs in grey, and a mark at this one."]
    if has_allowances:
        notes.append("Blue is how far the column may move, if no other does.")
    if attack is not None:
        notes.append("Orange is the attacked value.")
    if gradient is not None:
        notes.append(
            f"The effect is the gradient of the {gradient.of} times the column's spread, and its "
            "arrow points to a larger radius."
        )
    if size > _MOST_COLUMNS:
        notes.append(f"These are the first {_MOST_COLUMNS} of {size:,} columns.")
    return " ".join(notes)


def _span(kind: str, start: float, width: float) -> str:
    extent = f"; width: {width:.1%}" if width else ""
    return f'<span class="{kind}" style="left: {start:.1%}{extent}"></span>'


def _number(value: float, sign: str = "", digits: int = 6) -> str:
    """Without an exponent, unless it is tiny."""
    if value == 0:
        return "0"
    if abs(value) >= 10**digits:
        return f"{value:{sign},.0f}"
    return f"{float(f'{value:.{digits}g}'):{sign},.12g}"


def _as_table(table: dict[str, Cells]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(row("td", cells) for cells in zip(*table.values(), strict=True))
    head = row("th", list(table))
    return f'<table class="smoothjax-columns"><thead>{head}</thead><tbody>{body}</tbody></table>'
